"""The policy that the database has, in a file's terms."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, LiteralString

import psycopg

from pgveil.cli.policy import fields
from pgveil.cli.policy.document import Document, Key, TablePolicy, Values
from pgveil.cli.policy.fields import Field
from pgveil.model.policy import Name

Connection = psycopg.Connection[tuple[Any, ...]]


@dataclass(slots=True)
class TableState:
    policy: TablePolicy
    number: int = 0  # Its OID or, while no table has the name, what stands for it.
    exists: bool = False
    live_columns: tuple[str, ...] = ()
    primary_key: tuple[str, ...] = ()
    origins: dict[Key, str | None] = field(default_factory=dict)  # Of every key, in `policy` or not.
    marked: dict[str, bool] = field(default_factory=dict)  # Columns that were hidden, or shown, by name.
    problem: str | None = None

    @property
    def is_declared(self) -> bool:
        return self.policy.kind != "undeclared"


def read_tables(connection: Connection, wanted: Iterable[Name] = ()) -> dict[Name, TableState]:
    """Those that the policy names, and those of `wanted` that exist."""
    query = "SELECT pgveil._tables_on_file(%s::jsonb)::text"
    rows = _rows(connection, query, json.dumps(list(wanted)))
    tables = {Name(*row["name"]): _table(row) for row in rows}
    first: dict[str, Name] = {}
    for row in sorted(rows, key=lambda row: row["name"]):
        name, people = Name(*row["name"]), (row["declaration"] or {}).get("people_id")
        if people and first.setdefault(people, name) != name:
            tables[name].policy.same_people_as = first[people]
    return tables


def read_settings(connection: Connection) -> Values:
    [row] = _rows(connection, "SELECT to_jsonb(s)::text FROM pgveil.settings s")
    return _values(row, fields.SETTINGS)


def read_analysts(connection: Connection) -> dict[str, Values]:
    rows = _rows(connection, "SELECT pgveil._analysts_on_file()::text")
    return {row["name"]: _values(row, fields.ANALYST) for row in rows}


@dataclass(frozen=True, slots=True)
class State:
    settings: Values
    tables: Mapping[Name, TableState]
    analysts: Mapping[str, Values]

    @staticmethod
    def read(connection: Connection) -> "State":
        return State(read_settings(connection), read_tables(connection), read_analysts(connection))

    def document(self) -> Document:
        tables = {
            name: each.policy for name, each in self.tables.items() if each.is_declared or each.policy.keys
        }
        return Document(self.settings, tables, self.analysts)


def _rows(connection: Connection, query: LiteralString, *arguments: object) -> list[Any]:
    return [json.loads(text, parse_float=Decimal) for (text,) in connection.execute(query, arguments)]


def _values(row: Mapping[str, Any], known: Iterable[Field]) -> Values:
    return {each.name: value for each in known if (value := each.of_row(row)) != each.default}


def _table(row: Mapping[str, Any]) -> TableState:
    table = TableState(
        TablePolicy("undeclared"),
        row["number"],
        row["exists"],
        tuple(row["live_columns"]),
        tuple(row["primary_key"] or ()),
        problem=row["problem"],
    )
    policy = table.policy
    for each in row["keys"]:
        key = Key(tuple(each["columns"]), Name(*each["to"]), tuple(each["to_columns"]))
        table.origins[key] = each["origin"]
        if each["role"] or each["origin"] == "link" or (each["origin"] == "inherited" and row["declaration"]):
            policy.keys[key] = each["role"]
    if declaration := row["declaration"]:
        columns = [each for each in row["columns"] if each["present"]]
        policy.kind, policy.person = declaration["kind"], declaration["person"]
        policy.visible = tuple(each["name"] for each in columns if each["visible"])
        policy.hidden = tuple(each["name"] for each in columns if not each["visible"])
        policy.values = _values(declaration, fields.TABLE)
        policy.columns = {each["name"]: marks for each in columns if (marks := _values(each, fields.COLUMN))}
        table.marked = {each["name"]: each["hidden"] for each in row["columns"] if each["hidden"] is not None}
    return table
