"""The roles, types and empty tables that mirror a policy on the stage."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from pgveil.model.policy import Column, Link, Name, Table
from pgveil.rewriter.catalog import typed_columns
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.types import column_type

_NAME_BYTES = 64
_BUILT_IN_SCHEMAS = ("public", "pgveil", "pg_catalog")


@dataclass(frozen=True, slots=True)
class StageObject:
    """Two are equal only if what they stand on is too, so a change rebuilds just what depends on it."""

    create: str
    drop: str
    stands_on: tuple["StageObject", ...] = ()


def stage_objects(
    analysts: Iterable[str], tables: Mapping[Name, Table], collations: Container[str]
) -> list[StageObject]:
    """In the order of creation."""
    columns = [column for table in tables.values() for column in typed_columns(table)]
    enums = {column.type: _enum(column) for column in columns if column.labels is not None}
    enums |= {column.type: _citext(column) for column in columns if column_type(column).kind == "citext"}
    schemas = sorted({name.schema for name in (*tables, *enums)}.difference(_BUILT_IN_SCHEMAS))
    created = {name: _table(table, enums, collations) for name, table in tables.items()}
    links = [
        StageObject(*_foreign_key(table, position), stands_on=(created[name], created[link.table]))
        for name, table in tables.items()
        for position, link in enumerate(table.foreign_keys)
        if _can_mirror(link, table, tables[link.table])
    ]
    # Analysts' own views and tables go with what they stand on, and are then made again.
    repair = StageObject("SELECT pgveil.repair_workspaces()", "SELECT", (*created.values(), *enums.values()))
    return [*map(_role, analysts), *map(_schema, schemas), *enums.values(), *created.values(), *links, repair]


def _role(analyst: str) -> StageObject:
    role = identifier(analyst)
    return StageObject(f"CREATE ROLE {role} LOGIN", f"SELECT pgveil.drop_analyst({literal(analyst)})")


def _schema(name: str) -> StageObject:
    schema = identifier(name)
    create = [
        f"SELECT pgveil.drop_workspace({literal(name)})",  # An analyst may have this name.
        f"CREATE SCHEMA {schema}",
        f"GRANT USAGE ON SCHEMA {schema} TO PUBLIC",
    ]
    return StageObject("; ".join(create), f"DROP SCHEMA {schema}")


def _enum(column: Column) -> StageObject:
    name, labels = identifier(*column.type), ", ".join(map(literal, column.labels or ()))
    return StageObject(
        f"CREATE TYPE {name} AS ENUM ({labels})", f"{_clearing('pg_type', name)}; DROP TYPE {name} CASCADE"
    )


def _clearing(catalog: str, name: str) -> str:
    return f"SELECT pgveil.clear_the_way('{catalog}', ARRAY[{literal(name)}::reg{catalog[3:]}::oid])"


def _citext(column: Column) -> StageObject:
    """Without the extension it shows as text, and the rewriter refuses to compare it."""
    name, schema = identifier(*column.type), identifier(column.type.schema)
    create = f"""BEGIN
        IF EXISTS (SELECT FROM pg_available_extensions WHERE name = 'citext')
        THEN CREATE EXTENSION citext SCHEMA {schema}; ELSE CREATE DOMAIN {name} AS text; END IF;
    END"""
    return StageObject(
        f"DO {literal(create)}", f"DROP EXTENSION IF EXISTS citext; DROP DOMAIN IF EXISTS {name}"
    )


def _table(table: Table, enums: Mapping[Name, StageObject], collations: Container[str]) -> StageObject:
    name = identifier(*table.name)
    create = [
        f"CREATE TABLE {name} ({', '.join(_table_parts(table, collations))})",
        f"COMMENT ON TABLE {name} IS {literal(table.comment)}",
        *(
            f"COMMENT ON COLUMN {name}.{identifier(c.name)} IS {literal(c.comment)}"
            for c in table.columns
            if c.comment
        ),
        f"GRANT SELECT, REFERENCES ON {name} TO PUBLIC",  # Tools list keys only with REFERENCES.
        f"ALTER TABLE {name} ENABLE ROW LEVEL SECURITY",
        f"CREATE POLICY pgveil ON {name} USING (pgveil.no_rows_here())",
    ]
    types = tuple(enums[column.type] for column in table.columns if column.type in enums)
    return StageObject("; ".join(create), f"{_clearing('pg_class', name)}; DROP TABLE {name} CASCADE", types)


def _table_parts(table: Table, collations: Container[str]) -> Iterator[str]:
    for column in table.columns:
        kind = column_type(column)
        collate = kind.collate if kind.collation and kind.collation.name in collations else ""
        not_null = " NOT NULL" if column.not_null else ""
        yield f"{identifier(column.name)} {kind.sql}{collate}{not_null}"
    if table.primary_key:
        yield f"PRIMARY KEY ({_names(table.primary_key)})"
    yield from (f"UNIQUE ({_names(key)})" for key in (*table.unique_keys, *table.checked_keys))


def _can_mirror(link: Link, child: Table, parent: Table) -> bool:
    """A type that shows as text might no longer compare with the other end."""
    ends = [(child, link.columns), (parent, link.referenced)]
    return not any(column_type(c).opaque for table, names in ends for c in table.columns if c.name in names)


def _foreign_key(table: Table, position: int) -> tuple[str, str]:
    names = [f"{table.name.name}_{'_'.join(each.columns)}_fkey" for each in table.foreign_keys]
    usable = names.count(names[position]) == 1 and len(names[position].encode()) < _NAME_BYTES
    alter, name = (
        f"ALTER TABLE {identifier(*table.name)}",
        identifier(names[position] if usable else f"fkey{position + 1}"),
    )
    link = table.foreign_keys[position]
    target = f"{identifier(*link.table)} ({_names(link.referenced)})"
    return (
        f"{alter} ADD CONSTRAINT {name} FOREIGN KEY ({_names(link.columns)}) REFERENCES {target}",
        f"{alter} DROP CONSTRAINT {name}",
    )


def _names(columns: Iterable[str]) -> str:
    return ", ".join(map(identifier, columns))
