"""Rewrite the outer query so that every step computes on raw figures, and only a rough result is NULL.

Each column with figures in it gets a second one, for its doubt, at the end of its select list.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.model.release import Row
from pgveil.rewriter.outer.doubts import Doubt, Doubts, greatest, or_zero
from pgveil.rewriter.outer.flow import Flow
from pgveil.rewriter.outer.steps import Column, Item, Scope, Step, clauses
from pgveil.rewriter.plan import Release
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.relational.clauses import groups_rows, is_plain_distinct
from pgveil.rewriter.render import constant_rows
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.template import Template
from pgveil.rewriter.syntax.tree import clone, column_reference, deparse, parse_one, unwrap, walk
from pgveil.rewriter.types import NUMERIC

_LARGEST_TREE = 2_000_000  # In bytes. A subquery is repeated for its doubt, so nested ones keep doubling.

# For a withheld group's figure. Alone it is blank, and in a total it weighs nothing: that has its own test.
_GAP = "1e-30"


@dataclass(frozen=True, slots=True)
class Unknowns:
    """Which NULLs in an answer mean "too few to tell", and not "none"."""

    figures: bool  # Some in the releases themselves.
    gaps: bool  # Those that an outer join puts in the place of a group.


class CannotFollow(Unsupported):
    def __init__(self, construct: str, remedy: str) -> None:
        super().__init__(
            f"some figures are mostly noise, and pgveil cannot follow them through {construct} to blank them",
            hint=f"{remedy} Or SET pgveil.rough_figures = show. The answer is stored, so a repeat is free.",
        )


class Blanker:
    """Changes the flow's syntax in place."""

    def __init__(self, flow: Flow, unknowns: Unknowns) -> None:
        self._flow, self._unknowns = flow, unknowns
        self._doubts: dict[Step, list[list[Doubt]]] = {}  # By row and column, once a step is rewritten.
        self._numbers: dict[Item, int] = {}

    def outer(self) -> Template:
        step, noisy = self._flow.outer, _noisy(self._flow.outer)
        # Unlike CASE, a subquery keeps a column's modifiers.
        shown = (
            f"(SELECT c{at} WHERE COALESCE(d{at}, 0) = 0)" if at in noisy else f"c{at}"
            for at in range(len(step.names))
        )
        outputs = ", ".join(
            f"{sql} AS {identifier(name)}" for sql, name in zip(shown, step.names, strict=True)
        )
        return _template(_select_from(outputs, self._with_doubts(step, noisy), step, noisy))

    def raw(self) -> Template:
        """For an answer that is saved: its columns as they are, and then the doubts of those with figures."""
        step, noisy = self._flow.outer, _noisy(self._flow.outer)
        outputs = [f"c{at} AS {identifier(name)}" for at, name in enumerate(step.names)]
        outputs += [f'COALESCE(d{at}, 0)::numeric AS "pgveil doubt {at}"' for at in noisy]
        return _template(_select_from(", ".join(outputs), self._with_doubts(step, noisy), step, noisy))

    def staged(self, at: int) -> Template:
        """One row, that says for each of a staged input's columns whether it has a rough value."""
        step = self._flow.staged[at]
        noisy = _noisy(step)
        outputs = (
            f"pg_catalog.bool_or(d{at} > 0)" if at in noisy else "false" for at in range(len(step.names))
        )
        return _template(_select_from(", ".join(outputs), self._with_doubts(step, noisy), step, noisy))

    def _with_doubts(self, step: Step, positions: Sequence[int]) -> pb.SelectStmt:
        """A copy of the step that also yields the doubts of these columns."""
        self._rewrite(step)
        select = clone(step.select)
        if step.input is not None or not positions:
            return select
        select = (self._set_operation if step.sides else self._block)(step, select, positions)
        if select.ByteSize() > _LARGEST_TREE:
            raise CannotFollow("so many nested subqueries", "Use CTEs and joins in their place.")
        return select

    def _block(self, step: Step, select: pb.SelectStmt, positions: Sequence[int]) -> pb.SelectStmt:
        if is_plain_distinct(select):  # Rows that differ only in doubt are still one.
            del select.distinct_clause[:]
            select.distinct_clause.extend(expression(str(at + 1)) for at in range(len(step.names)))
        for row, doubts in enumerate(self._doubts[step]):
            added = [or_zero(doubts[at]) for at in positions]
            if select.values_lists:
                select.values_lists[row].list.items.extend(added)
            else:
                select.target_list.extend(_target("pgveil doubt", doubt) for doubt in added)
        return select

    def _set_operation(self, step: Step, plain: pb.SelectStmt, positions: Sequence[int]) -> pb.SelectStmt:
        if plain.op == pb.SETOP_UNION and plain.all:
            plain.larg.CopyFrom(self._with_doubts(step.sides[0], positions))
            plain.rarg.CopyFrom(self._with_doubts(step.sides[1], positions))
            return plain
        # Doubts must not decide which rows match. So a value is rough if it is rough in any row that has it.
        both = self._all_rows(step, positions)
        plain.ClearField("with_clause")
        outputs = ", ".join(f"c{at} AS {identifier(name)}" for at, name in enumerate(step.names))
        select = _select_from(outputs, plain, step, ())
        for at in positions:
            same = f'WHERE d{at} > 0 AND c{at} IS NOT DISTINCT FROM "pgveil rows".c{at}'
            doubt = _select_from(f"COALESCE(pg_catalog.max(d{at}), 0)", both, step, positions, "sides", same)
            select.target_list.append(_target("pgveil doubt", _scalar(doubt)))
        if step.select.HasField("with_clause"):
            select.with_clause.CopyFrom(step.select.with_clause)
        return select

    def _all_rows(self, step: Step, positions: Sequence[int]) -> pb.SelectStmt:
        """Of both sides of a set operation, and of those inside it."""
        left, right = (
            self._all_rows(side, positions)
            if side.sides and not side.ctes
            else self._with_doubts(side, positions)
            for side in step.sides
        )
        return pb.SelectStmt(
            op=pb.SETOP_UNION, all=True, larg=left, rarg=right, limit_option=pb.LIMIT_OPTION_DEFAULT
        )

    def _rewrite(self, step: Step) -> None:
        """Have it read its sources with their doubts, and yield the same columns as before."""
        if step in self._doubts:
            return
        self._doubts[step] = []
        scope, select = step.scope, step.select
        if step.is_opaque and (any(step.figures) or any(map(_has_doubts, scope.items))):
            raise CannotFollow("a recursive CTE, or columns that it does not know", "Name each column.")
        for inner in (*step.ctes, *step.sides, *step.subqueries):
            self._rewrite(inner)
        for item in scope.items:
            self._read_with_doubts(item)
        _check_no_whole_rows(step)
        if self._unknowns.figures or self._unknowns.gaps:
            _sort_unknowns_last(step)
        doubts = self._in(scope, is_grouped=groups_rows(select))
        self._doubts[step] = [[doubts.of(value) for value in row] for row in step.rows]
        if any(isinstance(value, Column) for row in step.rows for value in row) and not step.is_opaque:
            values = [
                _reference(value, scope) if isinstance(value, Column) else value for value in step.rows[0]
            ]
            targets = list(map(_target, step.names, values))
            del select.target_list[:]
            select.target_list.extend(targets)
        for cte in step.ctes:
            cte.select.CopyFrom(self._with_doubts(cte, _noisy(cte)))

    def _read_with_doubts(self, item: Item) -> None:
        if item.step is None:
            return
        noisy = _noisy(item.step)
        if item.node.HasField("range_subselect"):
            item.step.select.CopyFrom(self._with_doubts(item.step, noisy))
        if not item.step.is_opaque:
            names = [*map(_unique_name, item.columns), *(self._doubt_name(item, at) for at in noisy)]
            colnames = [pb.Node(string=pb.String(sval=name)) for name in names]
            item.alias = item.alias or self._doubt_name(item, -1)
            getattr(unwrap(item.node), "alias").CopyFrom(pb.Alias(aliasname=item.alias, colnames=colnames))  # noqa: B009

    def _doubt_name(self, item: Item, position: int) -> str:
        """No other item has it, so that a natural join ignores it and an alias of a join does not hide it."""
        return f"pgveil doubt {self._numbers.setdefault(item, len(self._numbers))} {position}"

    def _in(self, scope: Scope, *, is_grouped: bool = False) -> Doubts:
        return Doubts(scope, self._of_column, self._of_subquery, is_grouped=is_grouped)

    def _of_column(self, column: Column) -> Doubt:
        item = column.item
        if column.merged or not column.figures:
            return greatest(map(self._of_column, column.merged))
        if item.step is None:
            calls = (each.list.items[0] for each in item.node.range_function.functions)
            return self._in(item.around).of_any(calls if item.node.range_function.functions else [item.node])
        doubt = column_reference(self._doubt_name(item, column.position))
        is_gap = item.is_optional and self._may_be_withheld(item.step)
        return expression(f"COALESCE($1, {_GAP})", doubt) if is_gap else doubt

    def _of_subquery(self, step: Step) -> pb.Node:
        noisy = _noisy(step)
        worst = f"pg_catalog.max(GREATEST({', '.join(f'd{at}' for at in noisy)}))"
        worst = f"COALESCE({worst}, {_GAP if self._may_be_withheld(step) else 0})"
        return _scalar(_select_from(worst, self._with_doubts(step, noisy), step, noisy))

    def _may_be_withheld(self, step: Step) -> bool:
        releases = (self._flow.release(figure.input) for figures in step.figures for figure in figures)
        return self._unknowns.gaps and any(release.keys for release in releases)


def fill(
    flow: Flow, template: Template, rows: Mapping[int, Sequence[Row]], doubts: Mapping[int, Sequence[Row]]
) -> str:
    """`doubts` has a row for each of a release's rows, with a doubt for each of its columns."""

    def subquery(at: int) -> str:
        each, own = flow.inputs[at], rows.get(at, ())
        if not isinstance(each.origin, Release):
            return constant_rows(each.types, own)
        noisy = [position for position, figures in enumerate(flow.figures[at]) if figures]
        pairs = zip(own, doubts.get(at, ()), strict=True)
        longer = [[*row, *(doubt[position] for position in noisy)] for row, doubt in pairs]
        return constant_rows([*each.types, *(NUMERIC for _ in noisy)], longer)

    return template.fill(subquery)


def _noisy(step: Step) -> list[int]:
    return [at for at, figures in enumerate(step.figures) if figures]


def _has_doubts(item: Item) -> bool:
    return item.step is not None and any(item.step.figures)


def _check_no_whole_rows(step: Step) -> None:
    """A whole row would show its doubts."""
    stars = [node.res_target.val.column_ref for node in step.select.target_list]
    stars = [each for each in stars if each.fields and each.fields[-1].HasField("a_star")]
    sorted_by = [node.sort_by.node for node in step.select.sort_clause]
    outputs = [node.column_ref for node in sorted_by if step.ordered_by(node) is not None]
    for root in (*clauses(step.select), *step.select.from_clause):
        for each in walk(root, stop_at=pb.SelectStmt):
            if not isinstance(each, pb.ColumnRef) or any(each is other for other in (*stars, *outputs)):
                continue
            if not step.scope.column(each) and any(column.figures for column in step.scope.whole_row(each)):
                raise CannotFollow("a whole row", "Name its columns.")


def _sort_unknowns_last(step: Step) -> None:
    for sort in _sorts(step.select):
        at = (
            step.ordered_by(sort.node)
            if any(sort is each.sort_by for each in step.select.sort_clause)
            else None
        )
        figures = step.scope.figures(sort.node) if at is None else step.figures[at]
        if figures and sort.sortby_nulls == pb.SORTBY_NULLS_DEFAULT:
            sort.sortby_nulls = pb.SORTBY_NULLS_LAST


def _sorts(select: pb.SelectStmt) -> Iterator[pb.SortBy]:
    for clause in clauses(select):
        yield from (each for each in walk(clause, stop_at=pb.SelectStmt) if isinstance(each, pb.SortBy))


def _unique_name(column: Column) -> str:
    """Only a star can reach two columns of one name, so the second may as well have another."""
    earlier = column.item.columns[: column.position]
    return (
        f"pgveil column {column.position}"
        if any(each.name == column.name for each in earlier)
        else column.name
    )


def _reference(column: Column, scope: Scope) -> pb.Node:
    """To one of a star's columns."""
    for table, columns in scope.tables.items():
        if column in columns and columns is column.item.columns:
            return column_reference(column.item.alias or table, _unique_name(column))
    if column not in scope.columns and not column.merged and scope.parent:
        return _reference(column, scope.parent)
    if sum(each.name == column.name for each in scope.columns) > 1:
        raise CannotFollow("a * over two columns of one name", "Name each column.")
    return column_reference(column.name)


def _select_from(
    outputs: str,
    source: pb.SelectStmt,
    step: Step,
    positions: Sequence[int],
    alias: str = "pgveil rows",
    rest: str = "",
) -> pb.SelectStmt:
    """The source's columns are c0, c1 and so on, and their doubts d0, d1 and so on."""
    names = [*(f"c{at}" for at in range(len(step.names))), *(f"d{at}" for at in positions)]
    sql = f"SELECT {outputs} FROM (SELECT) {identifier(alias)}({', '.join(names)}) {rest}"
    select = parse_one(sql).select_stmt
    select.from_clause[0].range_subselect.subquery.select_stmt.CopyFrom(source)
    return select


def _scalar(select: pb.SelectStmt) -> pb.Node:
    link = pb.SubLink(sub_link_type=pb.EXPR_SUBLINK, subselect=pb.Node(select_stmt=select))
    return pb.Node(sub_link=link)


def _target(name: str, value: pb.Node) -> pb.Node:
    return pb.Node(res_target=pb.ResTarget(name=name, val=value))


def _template(select: pb.SelectStmt) -> Template:
    try:
        return Template.of(deparse(pb.Node(select_stmt=select)))
    except Unsupported:
        raise CannotFollow("this syntax", "Write the part above the aggregates more plainly.") from None
