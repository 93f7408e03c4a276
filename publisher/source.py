"""The table to be copied: what the policy allows, and one reading of its rows into temporary table `ROWS`."""

from dataclasses import dataclass, replace
from typing import Any

import psycopg
from psycopg.sql import SQL, Composable, Composed, Identifier

from pgveil.model.policy import Column, Name, Ownership, Policy, Table
from pgveil.publisher.columns import as_text
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.rules import check_rule
from pgveil.publisher.specification import Specification

Connection = psycopg.Connection[tuple[Any, ...]]

# person: an opaque number, or NULL where each row is a different person.
# combination: the quasi-identifiers' texts.
# unchanged_0 and so on: the sensitive column, if any, and the kept ones.
ROWS = Identifier("pg_temp", "pgveil_rows")
SENSITIVE = Identifier("unchanged_0")

_IDENTIFIERS = "SELECT coalesce(jsonb_object_agg(name, reason), '{}') FROM pgveil._identifiers(%s::oid)"


@dataclass(frozen=True, slots=True)
class SourceTable:
    table: Table
    ownership: Ownership
    oid: int
    quasi_identifiers: tuple[Column, ...]
    unchanged: tuple[Column, ...]  # The sensitive column first.

    @property
    def unchanged_names(self) -> dict[str, Identifier]:
        """The columns of `ROWS` that hold the unchanged ones."""
        return {column.name: Identifier(f"unchanged_{place}") for place, column in enumerate(self.unchanged)}


def find_source(
    connection: Connection, policy: Policy, oid: int, specification: Specification
) -> SourceTable:
    [(name,)] = connection.execute("SELECT pgveil._table_name(%s::oid)", [oid])
    table = policy.tables.get(Name(*name))
    if table is None or table.ownership is None:
        raise CannotPublish(
            f"{specification.table} is not a private table: "
            "declare it with pgveil.protect or pgveil.protect_rows, which say who a person is"
        )
    if table.problem:
        raise CannotPublish(f"{specification.table} is closed, because {table.problem}: declare it again")
    if table.ownership.details:
        raise CannotPublish(
            f"{specification.table} holds details, whose rows several people can share: "
            "join its columns to the people in a table of your own, and protect and publish that"
        )
    [(identifiers,)] = connection.execute(_IDENTIFIERS, [oid])
    source = SourceTable(
        table,
        table.ownership,
        oid,
        tuple(_column(table, name, identifiers) for name in specification.quasi_identifiers),
        tuple(_column(table, name, identifiers) for name in specification.unchanged),
    )
    for column in source.quasi_identifiers:
        check_rule(column, specification.quasi_identifiers[column.name])
    for key in filter(None, (table.primary_key, *table.unique_keys)):
        if set(key) <= set(specification.unchanged):
            raise CannotPublish(f"{' and '.join(key)} cannot all be copied unchanged: they are a unique key")
    return source


def _column(table: Table, name: str, identifiers: dict[str, str]) -> Column:
    if name in identifiers:
        raise CannotPublish(f'"{name}" can never be copied: {identifiers[name]}')
    if any(column.name == name for column in table.hidden_columns):
        raise CannotPublish(f'"{name}" is hidden: leave it out, or make it visible with pgveil.show')
    for column in table.columns:
        if column.name == name:
            return column
    usable = ", ".join(column.name for column in table.columns if column.name not in identifiers)
    raise CannotPublish(f'{table.name.name} has no declared column "{name}": it has {usable}')


def dropped_columns(connection: Connection, source: SourceTable) -> tuple[str, ...]:
    """Hidden and undeclared ones too."""
    copied = {column.name for column in (*source.quasi_identifiers, *source.unchanged)}
    query = """SELECT attname FROM pg_attribute
               WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
    return tuple(name for (name,) in connection.execute(query, [source.oid]) if name not in copied)


def with_declared_diversity(specification: Specification, source: SourceTable) -> Specification:
    """What `pgveil.set_sensitive` asks of a query's groups, it asks of a copy's classes."""
    for column in source.unchanged:
        if column.diversity is None:
            continue
        declared = f'"{column.name}" is declared sensitive with l = {column.diversity}'
        if column.name != specification.sensitive:
            raise CannotPublish(f"{declared}: name it as sensitive, or leave it out of keep")
        if specification.l and specification.l < column.diversity:
            raise CannotPublish(f"{declared}: l cannot be less")
        specification = replace(specification, l=specification.l or column.diversity)
    return specification


def read_rows(connection: Connection, policy: Policy, source: SourceTable) -> int:
    """Fill `ROWS`. Returns how many rows are left out, as filtered or without an owner."""
    connection.execute(
        SQL("CREATE TEMPORARY TABLE {} ({}) ON COMMIT DROP; GRANT INSERT ON {} TO {}").format(
            ROWS, _definitions(connection, source), ROWS, Identifier(policy.reader)
        )
    )
    # A steward need not have the right to read the table, and its owner's code must not run as the steward.
    [(steward,)] = connection.execute("SELECT current_setting('role')")
    connection.execute("SELECT set_config('role', %s, true)", [policy.reader])
    source_rows = connection.execute(
        SQL("INSERT INTO {} {}").format(ROWS, _owned_rows(policy, source))
    ).rowcount
    [(stored,)] = connection.execute(SQL("SELECT count(*) FROM {}").format(Identifier(*source.table.name)))
    connection.execute("SELECT set_config('role', %s, true)", [steward])
    return int(stored) - source_rows


def _definitions(connection: Connection, source: SourceTable) -> Composed:
    definitions: list[Composable] = [SQL("person bigint"), SQL('combination text[] COLLATE "C"')]
    for column in source.unchanged:
        [(spelling,)] = connection.execute(
            "SELECT format_type(%s::regtype, %s)", [Identifier(*column.type).as_string(), column.typmod]
        )
        collation = SQL("COLLATE {}").format(Identifier(*column.collation)) if column.collation else SQL("")
        definitions.append(
            SQL("{} {} {}").format(source.unchanged_names[column.name], SQL(spelling), collation)
        )
    return SQL(", ").join(definitions)


def _owned_rows(policy: Policy, source: SourceTable) -> Composed:
    """Table `step_0` is the source, and each later one is a step along the path to the person."""
    ownership, comma = source.ownership, SQL(", ")
    tables = [SQL("{} AS step_0").format(_filtered(source.table))]
    for step, link in enumerate(ownership.path, 1):
        pairs = (
            SQL("{} OPERATOR({}.=) {}").format(_at(step, key), Identifier(schema), _at(step - 1, name))
            for name, schema, key in zip(link.columns, link.operator_schemas, link.referenced, strict=True)
        )
        parent = _filtered(policy.tables[link.table])
        tables.append(
            SQL("{} AS {} ON {}").format(parent, Identifier(f"step_{step}"), SQL(" AND ").join(pairs))
        )
    last = len(ownership.path)
    person: Composable = SQL("NULL")
    if not ownership.one_row_each:
        names = (ownership.person,) if ownership.person else ownership.path[-1].referenced
        person = SQL("dense_rank() OVER (ORDER BY {})").format(comma.join(_at(last, name) for name in names))
    combination = comma.join(as_text(column, _at(0, column.name)) for column in source.quasi_identifiers)
    return SQL("SELECT {} FROM {} WHERE {}").format(
        comma.join(
            [person, SQL("ARRAY[{}]").format(combination), *(_at(0, each.name) for each in source.unchanged)]
        ),
        SQL(" JOIN ").join(tables),
        SQL("{} IS NOT NULL").format(_at(last, ownership.person)) if ownership.person else True,
    )


def _at(step: int, column: str) -> Identifier:
    return Identifier(f"step_{step}", column)


def _filtered(table: Table) -> Composable:
    name = Identifier(*table.name)
    # PostgreSQL spelled the filter itself, from one parsed condition.
    return (
        SQL("(SELECT * FROM {} WHERE {})").format(name, SQL(table.row_filter)) if table.row_filter else name
    )
