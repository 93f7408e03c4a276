"""The rows of a declared table, joined to their owner if they have one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pgveil.model.errors import ClientError
from pgveil.model.policy import Link, Name, Table
from pgveil.rewriter.calls import construct, placeholders
from pgveil.rewriter.plan import ColumnValue, Expr, Filter, Join, Owner, Relation, Scan
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.types import BOOL, INTEGERS, Type, column_type

_HIDDEN = Type("hidden", opaque=True)


@dataclass(frozen=True, slots=True)
class Rows:
    relation: Relation
    alias: str
    columns: Sequence[tuple[str, Expr]]
    owner: Owner | None = None
    person_ids: frozenset[Expr] = frozenset()  # Each has one value for each person.
    unique_keys: tuple[frozenset[Expr], ...] = ()
    personal_keys: tuple[frozenset[Expr], ...] = ()  # Rows that agree on one of these have the same owner.


def scan(table: Table, only: bool, tables: Mapping[Name, Table], numbers: Iterator[int]) -> Rows:
    if table.problem:
        message = f'"{table.name.name}" cannot be queried: {table.problem}'
        raise ClientError(message, hint="Ask the steward to declare the table again.", sqlstate="55000")
    first = Scan(next(numbers), table.name, only)
    columns = [(column.name, _column(first, column.name, tables)) for column in table.columns]
    if table.ownership is None:
        return Rows(first, table.name.name, columns)

    def key(names: Sequence[str]) -> frozenset[Expr]:
        return frozenset(_column(first, name, tables) for name in names)

    relation, owner, person_ids = _reach_owner(first, tables, numbers)
    unique = tuple(key(names) for names in (table.primary_key, *table.unique_keys) if names)
    links = [key(link.columns) for link in table.ownership.path[:1]]
    personal = (*unique, *links, *(frozenset({person}) for person in person_ids))
    return Rows(relation, table.name.name, columns, owner, person_ids, unique, personal)


def _reach_owner(
    first: Scan, tables: Mapping[Name, Table], numbers: Iterator[int]
) -> tuple[Relation, Owner, frozenset[Expr]]:
    ownership = tables[first.table].ownership
    assert ownership is not None
    if ownership.person is None and not ownership.path:
        return first, Owner(None, one_row_each=True), frozenset()
    relation: Relation = first
    last, person_ids = first, list[Expr]()
    for link in ownership.path:
        parent = Scan(next(numbers), link.table)
        if (
            link is ownership.path[-1]
            and len(link.referenced) == 1
            and ownership.person in (None, *link.referenced)
        ):
            pointer = _column(last, link.columns[0], tables)
            if _same_equality(pointer.type, _column(parent, link.referenced[0], tables).type):
                person_ids.append(pointer)
                if link.validated:
                    break  # The key is the person, and no row dangles, so the last join adds nothing.
        relation, last = Join(relation, parent, _follow(link, last, parent, tables)), parent
    else:
        # Where each row is a person, the unique key that the path ends at stands for them.
        key = [
            _column(last, name, tables)
            for name in ([ownership.person] if ownership.person else link.referenced)
        ]
        person_ids.append(
            key[0] if len(key) == 1 else construct("ROW", f"ROW({placeholders(len(key))})", key, _HIDDEN)
        )
    person = person_ids[-1]
    if isinstance(person, ColumnValue) and person.nullable:
        relation = Filter(relation, construct("owned", "{0} IS NOT NULL", [person], BOOL))
    return relation, Owner(person, ownership.one_row_each), frozenset(person_ids)


def _same_equality(one: Type, other: Type) -> bool:
    """Whether values that point at one person are also equal to each other."""
    families = (INTEGERS, ("uuid",), ("text", "varchar"))
    return any(one.kind in family and other.kind in family for family in families)


def _follow(link: Link, child: Scan, parent: Scan, tables: Mapping[Name, Table]) -> Expr:
    pairs = []
    for column, referenced, schema in zip(link.columns, link.referenced, link.operator_schemas, strict=True):
        equals = f"OPERATOR({identifier(schema)}.=)".replace("{", "{{").replace("}", "}}")
        operands = [_column(child, column, tables), _column(parent, referenced, tables)]
        pairs.append(construct("link", f"{{0}} {equals} {{1}}", operands, BOOL))
    return construct("AND", placeholders(len(pairs), " AND "), pairs, BOOL)


def _column(of: Scan, name: str, tables: Mapping[Name, Table]) -> ColumnValue:
    for column in tables[of.table].columns:
        if column.name == name:
            return ColumnValue(of.number, name, column_type(column), nullable=not column.not_null)
    return ColumnValue(of.number, name, _HIDDEN)
