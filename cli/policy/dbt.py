"""Follow a dbt project's models back to their sources, and report where that goes against the policy."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pgveil.cli.policy.document import TablePolicy, label
from pgveil.cli.policy.fields import PRIVATE_KINDS
from pgveil.cli.policy.lineage import Lineage, Output, Stored, Untraceable, trace
from pgveil.cli.policy.state import Connection
from pgveil.model.errors import SetupError
from pgveil.model.files import read_text
from pgveil.model.policy import Name

_T = TypeVar("_T")
_CATALOG = """
SELECT nspname, relname, relkind IN ('v', 'm'), c.oid, array_agg(attname::text ORDER BY attnum)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't' AND attnum > 0 AND NOT attisdropped
GROUP BY 1, 2, 3, 4
"""


@dataclass(frozen=True, slots=True)
class Model:
    sql: str | None  # None if it was not compiled.
    is_reviewed: bool
    reviewed_columns: frozenset[str]


def read_manifest(path: Path) -> dict[Name, Model | None]:
    """The project's tables. Sources and seeds have no model."""
    try:
        manifest = json.loads(read_text(path).text)
        nodes = [*manifest["sources"].values(), *manifest["nodes"].values()]
        return {
            Name(node["schema"], node.get("alias") or node["identifier"]): _model(node)
            for node in nodes
            if node["resource_type"] in ("source", "seed", "model", "snapshot")
            and node["config"].get("materialized") != "ephemeral"
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SetupError(
            f"{path} is not a dbt manifest: give the target/manifest.json of `dbt compile`"
        ) from None


def _model(node: Mapping[str, Any]) -> Model | None:
    if node["resource_type"] in ("source", "seed"):
        return None
    columns = frozenset(name for name, column in node["columns"].items() if _is_reviewed(column))
    return Model(node.get("compiled_code"), _is_reviewed(node), columns)


def _is_reviewed(node: Mapping[str, Any]) -> bool:
    metas = (node.get("meta"), (node.get("config") or {}).get("meta"))
    return any(meta and meta.get("pgveil_reviewed") is True for meta in metas)


def _closure(start: Iterable[_T], step: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """All that one or more steps lead to, the nearest first."""
    found = dict.fromkeys(each for origin in start for each in step(origin))
    pending = list(found)
    for origin in pending:  # It grows meanwhile.
        news = [each for each in step(origin) if each not in found]
        found.update(dict.fromkeys(news))
        pending += news
    return pending


class _Warehouse:
    """Lineage from the project's SQL or, for a view that dbt does not build, from the database."""

    def __init__(self, connection: Connection, project: Mapping[Name, Model | None]) -> None:
        self._connection, self._project = connection, project
        rows = connection.execute(_CATALOG).fetchall()
        self._columns = {Name(schema, name): columns for schema, name, _, _, columns in rows}
        self._views = {Name(schema, name): oid for schema, name, is_view, oid, _ in rows if is_view}
        [(self._search_path,)] = connection.execute("SELECT current_schemas(true)::text[]")
        self._lineages: dict[Name, Lineage | None] = {}
        self.untraceable: dict[Name, str] = {}

    def tables_of(self, table: Name) -> list[Name]:
        lineage = self._lineage(table)
        return sorted(lineage.tables - {table}) if lineage else []

    def made_from(self, column: Stored) -> list[Stored]:
        return sorted(self._output(column).made_from)

    def copy_of(self, column: Stored) -> list[Stored]:
        return sorted(self._output(column).copy_of)

    def _output(self, column: Stored) -> Output:
        table, name = column
        if not (lineage := self._lineage(table)):
            return Output(name)
        if found := next((each for each in lineage.outputs if each.name == name), None):
            return found
        if name.startswith("dbt_"):  # A snapshot's own.
            return Output(name)
        # The table is older than its model, or a hook has added the column.
        self.untraceable.setdefault(table, f'its SQL gives no column "{name}"')
        return Output(name)

    def _lineage(self, table: Name) -> Lineage | None:
        if table not in self._lineages:
            self._lineages[table] = None  # An incremental model reads itself.
            try:
                if sql := self._sql(table):
                    self._lineages[table] = trace(sql, self._find)
            except Untraceable as reason:
                self.untraceable[table] = str(reason)
            except RecursionError:
                self.untraceable[table] = "its SQL is nested too deeply"
        return self._lineages[table]

    def _sql(self, table: Name) -> str | None:
        if model := self._project.get(table):
            if not model.sql:
                raise Untraceable("the manifest has no compiled SQL for it. Run `dbt compile`")
            return model.sql
        if table in self._views and table.schema not in ("pg_catalog", "information_schema"):
            [(sql,)] = self._connection.execute("SELECT pg_get_viewdef(%s::oid)", [self._views[table]])
            return str(sql)
        return None

    def _find(self, schema: str, name: str) -> tuple[Name, Sequence[str]]:
        for table in (Name(each, name) for each in ([schema] if schema else self._search_path)):
            if self._project.get(table) and (lineage := self._lineage(table)):  # It may not be built yet.
                columns = [each.name for each in lineage.outputs]
                return table, columns + [each for each in self._columns.get(table, ()) if each not in columns]
            if table in self._columns:
                return table, self._columns[table]
        raise Untraceable(f"it reads {'.'.join(filter(None, (schema, name)))}, which does not exist")


def findings(
    connection: Connection,
    project: Mapping[Name, Model | None],
    declared: Mapping[Name, TablePolicy],
) -> list[str]:
    if declared and not declared.keys() & project.keys():
        raise SetupError(
            "the manifest has none of the declared tables: compile it for this database's target"
        )
    warehouse = _Warehouse(connection, project)
    checked = {
        name: model
        for name in sorted(declared)
        if not (model := project.get(name) or Model(None, False, frozenset())).is_reviewed
    }
    found = [
        *_public_from_private(warehouse, declared, checked),
        *_visible_from_hidden(warehouse, declared, checked),
    ]
    needed = {*checked, *_closure(checked, warehouse.tables_of)}
    return found + [
        f"{label(name)} cannot be followed: {reason}"
        for name, reason in sorted(warehouse.untraceable.items())
        if name in needed and not ((own := project.get(name)) and own.is_reviewed)
    ]


def _public_from_private(
    warehouse: _Warehouse, declared: Mapping[Name, TablePolicy], checked: Iterable[Name]
) -> Iterator[str]:
    private = {name: "is private" for name, table in declared.items() if table.kind in PRIVATE_KINDS}
    # Raw sources are usually not declared. Those that an owner's id is copied from hold people too.
    for name, table in declared.items():
        owners = [table.person] if table.person else []
        owners += [column for key, role in table.keys.items() if role == "owner" for column in key.columns]
        holders = [each for each, _ in _closure([(name, column) for column in owners], warehouse.copy_of)]
        if table.kind in ("rows", "details"):
            holders = _closure([name], warehouse.tables_of)
        for holder in holders:
            if holder not in declared:
                private.setdefault(holder, f"holds the people of {label(name)}")
    for name in checked:
        if declared[name].kind == "public":
            sources = [each for each in _closure([name], warehouse.tables_of) if each in private]
            if source := next((each for each in sources if each in declared), next(iter(sources), None)):
                yield f"{label(name)} is public, but is built from {label(source)}, which {private[source]}"


def _visible_from_hidden(
    warehouse: _Warehouse, declared: Mapping[Name, TablePolicy], checked: Mapping[Name, Model]
) -> Iterator[str]:
    def spelt(column: Stored) -> str:
        return f"{label(column[0])}.{column[1]}"

    def is_hidden(column: Stored) -> bool:
        return column[0] in declared and column[1] not in (declared[column[0]].visible or ())

    # A hidden column's values are hidden in the undeclared tables that it is copied from too.
    originals = defaultdict[Stored, list[Stored]](list)
    for name, table in sorted(declared.items()):
        for hidden in ((name, column) for column in table.hidden):
            for original in _closure([hidden], warehouse.copy_of):
                if original[0] not in declared:
                    originals[original].append(hidden)
    for name, model in checked.items():
        for column in (
            (name, each) for each in declared[name].visible or () if each not in model.reviewed_columns
        ):
            sources = _closure([column], warehouse.made_from)
            if source := next(filter(is_hidden, sources), None):
                yield f"{spelt(column)} is visible, but is made from {spelt(source)}, which is hidden"
            elif source := next((each for each in sources if each in originals), None):
                yield (
                    f"{spelt(column)} is visible, but is made from {spelt(source)}, "
                    f"which is hidden as {spelt(originals[source][0])}"
                )
