"""The SQL that the stage runs over inputs, with its names resolved: which released figures reach where."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.rewriter.syntax.tree import children, integer, strings, unwrap


class Figure(NamedTuple):
    """A column of a release that holds noisy values."""

    input: int
    position: int


Figures = frozenset[Figure]


@dataclass(eq=False, slots=True)
class Column:
    """Of an item in FROM."""

    name: str  # Empty: it stands for any number of columns, whose names only the stage knows.
    figures: Figures  # That it is computed from.
    item: "Item"
    position: int = 0
    merged: tuple["Column", ...] = ()  # The one or two whose value USING gives it.


@dataclass(eq=False, slots=True)
class Item:
    """A subquery, a CTE, a function or a catalog table in FROM."""

    node: pb.Node
    alias: str
    step: "Step | None"
    around: "Scope"  # What a function's arguments see.
    columns: list[Column] = field(default_factory=list)
    is_optional: bool = False  # An outer join can put NULLs in its place.


# What a select list gives for one column. A star gives the columns themselves.
Value = pb.Node | Column


@dataclass(eq=False, slots=True)
class Step:
    """An input, a set operation, VALUES or a SELECT."""

    select: pb.SelectStmt
    scope: "Scope"
    names: list[str] = field(default_factory=list)
    figures: list[Figures] = field(default_factory=list)  # By column.
    rows: list[list[Value]] = field(default_factory=list)  # A SELECT has one, and VALUES any number.
    input: int | None = None
    sides: tuple["Step", ...] = ()
    ctes: list["Step"] = field(default_factory=list)
    subqueries: list["Step"] = field(default_factory=list)  # In its expressions.
    is_opaque: bool = False  # It is recursive, or has columns that only the stage knows.

    def ordered_by(self, node: pb.Node) -> int | None:
        """The column that an item of ORDER BY names, by position or by name."""
        if (position := integer(node)) is not None:
            return position - 1 if position <= len(self.names) else None
        names = strings(node.column_ref.fields)
        return self.names.index(names[0]) if len(names) == 1 and names[0] in self.names else None


@dataclass(eq=False, slots=True)
class Scope:
    """What the names in one SELECT stand for. PostgreSQL has already accepted them."""

    parent: "Scope | None"
    ctes: Mapping[str, Step | None]  # None: a recursive one, inside itself.
    steps: dict[int, Step]  # All of the statement's, by the identity of their syntax.
    items: list[Item] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    tables: dict[str, list[Column]] = field(default_factory=dict)
    conditions: list[tuple[pb.Node, "Scope"]] = field(default_factory=list)  # Of its joins.
    using: list[tuple[Column, Column]] = field(default_factory=list)
    matched: Sequence[Item] = ()  # In a join's condition: those that no earlier join has made optional.
    windows: Sequence[pb.WindowDef] = ()

    def column(self, reference: pb.ColumnRef) -> Column | None:
        *table, name = strings(reference.fields)
        if table and table[-1] not in self.tables:
            return self.parent.column(reference) if self.parent else None
        candidates = self.tables[table[-1]] if table else self.columns
        found = next((column for column in candidates if name and column.name == name), None)
        if found is None and self.parent and not table:
            found = self.parent.column(reference)
        return found or next((column for column in candidates if name and not column.name), None)

    def whole_row(self, reference: pb.ColumnRef) -> list[Column]:
        """Requires: the reference is to no single column."""
        names = strings(reference.fields)
        if names == ("",):
            return self.columns
        if (table := names[-2:][0]) in self.tables:
            return self.tables[table]
        return self.parent.whole_row(reference) if self.parent else []

    def subquery(self, link: pb.SubLink) -> Step:
        return self.steps[id(link.subselect.select_stmt)]

    def window(self, call: pb.FuncCall) -> list[pb.WindowDef]:
        """The call's own definition, and the named ones that it builds on."""
        found, name = [call.over], call.over.name or call.over.refname
        for window in reversed(self.windows):
            if window.name == name:
                found.append(window)
                name = window.refname
        return found

    def reads(self, value: Message | Column) -> Iterator[Column | Step]:
        """The columns and the subqueries that a value is computed from."""
        match syntax := value if isinstance(value, Column) else unwrap(value):
            case Column():
                yield syntax
            case pb.ColumnRef():
                yield from [column] if (column := self.column(syntax)) else self.whole_row(syntax)
            case pb.SubLink():
                yield from self.reads(syntax.testexpr)
                if syntax.sub_link_type != pb.EXISTS_SUBLINK:
                    yield self.subquery(syntax)
            case _:
                named = self.window(syntax)[1:] if isinstance(syntax, pb.FuncCall) else ()
                for part in (*children(syntax), *named):
                    yield from self.reads(part)

    def figures(self, value: Message | Column) -> Figures:
        found = set[Figure]()
        for each in self.reads(value):
            found.update(*(each.figures if isinstance(each, Step) else [each.figures]))
        return frozenset(found)


def clauses(select: pb.SelectStmt) -> Iterator[Message]:
    """All but its CTEs, its FROM and the sides of a set operation."""
    for clause, value in select.ListFields():
        if clause.message_type and clause.name not in ("with_clause", "from_clause", "larg", "rarg"):
            yield from [value] if isinstance(value, Message) else value
