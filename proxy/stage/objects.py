"""The roles, types and empty tables that mirror a policy on the stage."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from pgveil.model.policy import Column, Link, Name, Table
from pgveil.rewriter.catalog import typed_columns
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.types import column_type

_NAME_BYTES = 64
_BUILT_IN_SCHEMAS = ("public", "pgveil", "pg_catalog")


@dataclass(frozen=True)
class StageObject:
    """Two are equal only if what they stand on is too, so a change rebuilds just what depends on it."""

    definition: str
    drop: str
    stands_on: tuple["StageObject", ...] = ()
    table: Name | None = None
    part_of: "StageObject | None" = None  # The table whose creation makes this too.
    with_parts: str | None = field(default=None, compare=False)  # That statement.
    can_wait: bool = False  # It only informs tools, so it is not worth ending a session for.
    is_columns: bool = False
    is_link: bool = False  # It stands last on the key that it points at.

    @property
    def create(self) -> str:
        return self.with_parts or self.definition

    @cached_property
    def _hash(self) -> int:
        return hash((self.definition, self.stands_on))

    def __hash__(self) -> int:
        return self._hash


class _TableObjects(NamedTuple):
    table: Table
    types: dict[Name, StageObject]
    columns: list[StageObject]  # The table with its first column, and then any other columns.
    keys: dict[frozenset[str], StageObject]
    others: list[StageObject]
    links: list[tuple[Link, str, str]]  # With the statements that add and drop each.
    opaque: set[str]  # Columns that show as text, and so might no longer compare with a link's other end.


class StageObjects:
    """It remembers each table's, since a change of policy leaves most tables as they are."""

    def __init__(self, collations: Container[str]) -> None:
        self._collations = collations
        self._tables: dict[Name, _TableObjects] = {}

    def wanted(self, analysts: Iterable[str], tables: Mapping[Name, Table]) -> list[StageObject]:
        """In the order of creation."""
        self._tables = made = {name: self._objects_of(table) for name, table in tables.items()}
        types = {name: kind for each in made.values() for name, kind in each.types.items()}
        schemas = sorted({name.schema for name in (*tables, *types)}.difference(_BUILT_IN_SCHEMAS))
        columns = [part for each in made.values() for part in each.columns]
        parts = [part for each in made.values() for part in (*each.others, *each.keys.values())]
        links = [
            StageObject(add, drop, (*each.columns, key), table=name, can_wait=True, is_link=True)
            for name, each in made.items()
            for link, add, drop in each.links
            if (key := made[link.table].keys.get(frozenset(link.referenced)))
            and made[link.table].opaque.isdisjoint(link.referenced)
        ]
        # Analysts' own views and tables go with what they stand on, and are then made again.
        repair = StageObject("SELECT pgveil.repair_workspaces()", "SELECT", (*columns, *types.values()))
        return [
            *map(_role, analysts),
            *map(_schema, schemas),
            *types.values(),
            *columns,
            *parts,
            *links,
            repair,
        ]

    def _objects_of(self, table: Table) -> _TableObjects:
        known = self._tables.get(table.name)
        return known if known and known.table is table else _table_objects(table, self._collations)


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


def _table_objects(table: Table, collations: Container[str]) -> _TableObjects:
    name, typed = identifier(*table.name), typed_columns(table)
    types = {column.type: _enum(column) for column in typed if column.labels is not None}
    types |= {column.type: _citext(column) for column in typed if column_type(column).kind == "citext"}
    definitions = {column.name: _column(column, collations) for column in table.columns}
    keys = _keys(table)

    def types_of(columns: Sequence[Column]) -> tuple[StageObject, ...]:
        return tuple(types[column.type] for column in columns if column.type in types)

    first, rest = table.columns[:1], table.columns[1:]
    clearing = _clearing("pg_class", name)
    head = StageObject(
        f"CREATE TABLE {name} ({', '.join(definitions[column.name] for column in first)})",
        f"{clearing}; DROP TABLE {name} CASCADE",
        types_of(first),
        with_parts=_whole_table(table, definitions, keys),
    )
    part = partial(StageObject, table=table.name, part_of=head)
    pieces = {head: first}
    if rest:
        add = _alter(name, (f"ADD {definitions[column.name]}" for column in rest))
        drop = _alter(name, (f"DROP {identifier(column.name)} CASCADE" for column in rest))
        pieces[part(add, f"{clearing}; {drop}", (head, *types_of(rest)), is_columns=True)] = rest

    others = [part(add, drop, (head,)) for add, drop in _comment(f"TABLE {name}", table.comment)]
    for piece, columns in pieces.items():
        for column in columns:
            comments = _comment(f"COLUMN {name}.{identifier(column.name)}", column.comment)
            others += [part(add, drop, (piece,)) for add, drop in comments]
        if required := [identifier(column.name) for column in columns if column.not_null]:
            add, drop = (
                _alter(name, (f"ALTER {each} {verb} NOT NULL" for each in required))
                for verb in ("SET", "DROP")
            )
            others.append(part(add, drop, (piece,), can_wait=True))
    key_objects = {}
    for key, kind in keys.items():
        supports = tuple(
            piece for piece, columns in pieces.items() if any(each.name in key for each in columns)
        )
        add = _alter(name, [f"ADD {kind} ({_names(key)})"])
        key_objects[frozenset(key)] = part(add, _drop_key(name, key, kind), supports, can_wait=True)

    opaque = {column.name for column in table.columns if column_type(column).opaque}
    links = [
        (link, *_foreign_key(table, position))
        for position, link in enumerate(table.foreign_keys)
        if opaque.isdisjoint(link.columns)
    ]
    return _TableObjects(table, types, list(pieces), key_objects, others, links, opaque)


def _keys(table: Table) -> dict[tuple[str, ...], str]:
    """One for each set of columns, with its kind."""
    keys: dict[tuple[str, ...], str] = {table.primary_key: "PRIMARY KEY"} if table.primary_key else {}
    for key in (*table.unique_keys, *table.visible_checked_keys):
        if set(key) not in map(set, keys):
            keys[key] = "UNIQUE"
    return keys


def _whole_table(table: Table, definitions: Mapping[str, str], keys: Mapping[tuple[str, ...], str]) -> str:
    name = identifier(*table.name)
    parts = [definitions[column.name] + (" NOT NULL" if column.not_null else "") for column in table.columns]
    parts += [f"{kind} ({_names(key)})" for key, kind in keys.items()]
    comments = _comment(f"TABLE {name}", table.comment)
    for column in table.columns:
        comments += _comment(f"COLUMN {name}.{identifier(column.name)}", column.comment)
    statements = [
        f"CREATE TABLE {name} ({', '.join(parts)})",
        *(add for add, _ in comments),
        f"GRANT SELECT, REFERENCES ON {name} TO PUBLIC",  # Tools list keys only with REFERENCES.
        f"ALTER TABLE {name} ENABLE ROW LEVEL SECURITY",
        f"CREATE POLICY pgveil ON {name} USING (pgveil.no_rows_here())",
    ]
    return "; ".join(statements)


def _column(column: Column, collations: Container[str]) -> str:
    kind = column_type(column)
    collate = kind.collate if kind.collation and kind.collation.name in collations else ""
    return f"{identifier(column.name)} {kind.sql}{collate}"


def _alter(table: str, actions: Iterable[str]) -> str:
    return f"ALTER TABLE {table} {', '.join(actions)}"


def _comment(subject: str, text: str | None) -> list[tuple[str, str]]:
    """The statements that add and drop it, if there is one. Neither waits for those who read the table."""
    return [(f"COMMENT ON {subject} IS {literal(text)}", f"COMMENT ON {subject} IS NULL")] if text else []


def _drop_key(table: str, key: Sequence[str], kind: str) -> str:
    """PostgreSQL chose its name."""
    columns = ", ".join(map(literal, key))
    block = f"""BEGIN EXECUTE (
        SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname) FROM pg_constraint
        WHERE conrelid = {literal(table)}::regclass AND contype = '{kind[0].lower()}' AND conkey = ARRAY(
            SELECT attnum FROM unnest(ARRAY[{columns}]) WITH ORDINALITY AS key (name, place)
            JOIN pg_attribute ON attrelid = conrelid AND attname = name ORDER BY place));
    END"""
    return f"DO {literal(block)}"


def _foreign_key(table: Table, position: int) -> tuple[str, str]:
    names = [f"{table.name.name}_{'_'.join(each.columns)}_fkey" for each in table.foreign_keys]
    usable = names.count(names[position]) == 1 and len(names[position].encode()) < _NAME_BYTES
    alter, name = (
        f"ALTER TABLE {identifier(*table.name)}",
        identifier(names[position] if usable else f"fkey{position + 1}"),
    )
    link = table.foreign_keys[position]
    parent = identifier(*link.table)
    key = f"FOREIGN KEY ({_names(link.columns)}) REFERENCES {parent} ({_names(link.referenced)})"
    return (
        f"{alter} ADD CONSTRAINT {name} {key}; SELECT pgveil.drop_key_triggers({literal(parent)})",
        f"{alter} DROP CONSTRAINT {name}",
    )


def _names(columns: Iterable[str]) -> str:
    return ", ".join(map(identifier, columns))
