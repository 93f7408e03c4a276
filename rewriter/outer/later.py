"""How a later release uses the rows that the stage computed from earlier ones."""

from collections.abc import Iterator, Mapping, Sequence

from postgast import pg_query_pb2 as pb

from pgveil.model.reliance import Need, Reliance, Use
from pgveil.rewriter.function import Form
from pgveil.rewriter.outer.equalities import check_equality
from pgveil.rewriter.outer.flow import Flow
from pgveil.rewriter.outer.own_groups import are_own_groups, lookup_keys
from pgveil.rewriter.outer.split import INPUT
from pgveil.rewriter.outer.steps import Column, Figures, Step
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    Injected,
    Join,
    JoinKind,
    Relation,
    Release,
    Scan,
    Select,
    Subquery,
)
from pgveil.rewriter.trees import (
    columns_in,
    from_items,
    is_call,
    nodes,
    operands,
    outside_columns,
    substitute,
)
from pgveil.rewriter.types import BOOL

_EQUALITIES = (Form.EQUALS, Form.IN, "<>", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")


def later_reliances(
    flow: Flow, gaps: Mapping[int, Mapping[int, Need]], known: Sequence[Reliance]
) -> list[Reliance]:
    """Those that are `known` from the stage's own steps, and those of releases.

    `gaps`: by staged input, what it takes to trust that a row is absent from it, by release.
    """
    found = list(known)
    for later in sorted(flow.inputs, reverse=True):
        if isinstance(release := flow.inputs[later].origin, Release):
            is_only_shown = all(each.input != later for each in found)
            found += _of_release(flow, release, gaps, is_only_shown=is_only_shown)
    return found


def _of_release(
    flow: Flow, release: Release, gaps: Mapping[int, Mapping[int, Need]], *, is_only_shown: bool
) -> Iterator[Reliance]:
    staged = [node for node in nodes(release) if isinstance(node, Injected) and node.input in gaps]
    joined = set(_required(release.rows)) if staged else set()
    for node in staged:
        for at, need in gaps[node.input].items():
            earlier = flow.release(at)
            if keys := lookup_keys(release, node):
                is_own = are_own_groups(earlier, release, keys)
                yield (
                    Reliance(at, need.for_large_groups, Use.LOOKS_UP)
                    if is_own
                    else Reliance(at, need, Use.LOOKS_ACROSS)
                )
            elif node not in joined or need is Need.SMALLEST:
                yield Reliance(at, need, Use.FILTERS)
            # Otherwise a group that was withheld there is merely withheld here too.
            elif not (is_only_shown and _picks_whole_groups(node, earlier, release)):
                yield Reliance(at, need.for_large_groups if _covers(earlier, release) else need, Use.FILTERS)
    for call in (node for node in nodes(release) if staged and isinstance(node, Call)):
        yield from _compared(flow, release, call)


def _picks_whole_groups(staged: Injected, earlier: Release, later: Release) -> bool:
    """Whether the later release matches the staged rows by its own group keys alone."""
    holders = [item for item in from_items(later.rows) if staged in nodes(item)]
    if not later.keys or any(isinstance(node, Scan) for node in nodes(tuple(holders))):
        return False
    numbers, matched = {item.number for item in holders}, set[ColumnValue]()
    without_keys = dict.fromkeys(later.keys, Constant("NULL", BOOL))
    for test in _conditions(later.rows):
        if staged in nodes(test) or any(column.scan in numbers for column in columns_in(test)):
            matched.update(outside_columns(substitute(test, without_keys)))
    # Joined on fewer keys than its groups have, a row would count once for each that is shown.
    is_single = not holders or len(matched) >= len(earlier.keys or ())
    return is_single and all(column.scan in numbers for column in matched)


def _conditions(relation: Relation) -> list[Expr]:
    if isinstance(relation, Filter):
        return [*_conditions(relation.input), *operands(Form.AND, relation.condition)]
    if isinstance(relation, Join):
        own = operands(Form.AND, relation.condition) if relation.condition else []
        return [*_conditions(relation.left), *_conditions(relation.right), *own]
    return []


def figures_used(flow: Flow, release: Release) -> set[tuple[int, int]]:
    """The staged columns with figures that a release computes with, rather than only selects and drops."""
    used: list[Expr] = [*(release.keys or ())]
    used += [value for each in release.aggregates for value in each.arguments]
    for node in nodes(release):
        if isinstance(node, Filter | Join) and node.condition:
            used.append(node.condition)
        elif isinstance(node, Select):
            used += node.columns[: max(node.keys or 0, node.distinct_on)]
            used += [node.columns[at] for at, _ in node.order]
    # A subquery in a condition brings along all that its own FROM selects, which errs towards more.
    return flow.staged_columns(release, tuple(used))


def _compared(flow: Flow, release: Release, call: Call) -> list[Reliance]:
    name = call.function.name
    if name not in (*_EQUALITIES, "<", "<=", ">", ">=") or len(call.arguments) < 2:
        return []
    if any(isinstance(each, Constant) for each in call.arguments):
        return []
    *left, last = call.arguments
    right = last.select.columns if isinstance(last, Subquery) else (last,)
    found = []
    for pair in zip(left, right, strict=False):
        one, other = (_figures(flow, release, value) for value in pair)
        if name in _EQUALITIES:
            found += check_equality(flow, one, other)
        elif not (one and other):
            _check_not_extreme(flow, release, pair[0] if one else pair[1])
    return found


def _figures(flow: Flow, release: Release, value: Expr) -> Figures:
    values = value.select.columns if isinstance(value, Subquery) else (value,)
    columns = flow.staged_columns(release, values)
    return Figures().union(*(flow.figures[at][position] for at, position in columns))


def _check_not_extreme(flow: Flow, release: Release, value: Expr) -> None:
    """`x >= (SELECT max(x) ...)` asks for the same rows as `=` does. A range around the maximum is fine."""
    while is_call(value, Form.CAST) or isinstance(value, Subquery):
        value = value.select.columns[0] if isinstance(value, Subquery) else value.arguments[0]
    for at, position in flow.staged_columns(release, (value,)) if isinstance(value, ColumnValue) else ():
        for figure in flow.figures[at][position] if is_unchanged(flow.staged[at], position) else ():
            if (aggregate := flow.aggregate(figure)) and aggregate.label.startswith(("min(", "max(")):
                check_equality(flow, frozenset({figure}), Figures())


def is_unchanged(step: Step, position: int) -> bool:
    """Whether a column is an aggregate as the analyst asked for it, with nothing computed from it."""
    value = step.rows[0][position] if step.rows else None
    column = (
        step.scope.column(value.column_ref)
        if isinstance(value, pb.Node) and value.HasField("column_ref")
        else value
    )
    if not isinstance(column, Column) or column.item.step is None:
        return False
    return column.item.alias == INPUT or is_unchanged(column.item.step, column.position)


def _required(relation: Relation) -> Iterator[Injected]:
    """The inputs that each row must match, so that a row missing from one only takes rows away."""
    match relation:
        case Injected():
            yield relation
        case Derived(query=Select(rows=rows, limit=None, offset=None, distinct_on=0) as select):
            if not any(isinstance(node, ExactAggregate) for node in nodes(select.columns)):
                yield from _required(rows)
        case Join(left, right, _, kind) if kind is not JoinKind.FULL:
            yield from _required(left)
            if kind is JoinKind.INNER:
                yield from _required(right)
        case Filter(rows, condition):
            yield from _required(rows)
            for test in operands(Form.AND, condition):
                # A comparison with a scalar subquery that finds no row is not true either.
                is_strict = isinstance(test, Call) and test.function.name in ("=", "<", "<=", ">", ">=")
                if is_call(test, Form.IN, Form.EXISTS) or is_strict:
                    assert isinstance(test, Call)
                    for subquery in (each for each in test.arguments if isinstance(each, Subquery)):
                        yield from _required(subquery.select.rows)


def _covers(earlier: Release, later: Release) -> bool:
    """Whether the earlier one read all that the later does, so that its small groups are small there too."""

    def tables(release: Release) -> set[object]:
        return {node.table for node in nodes(release) if isinstance(node, Scan)}

    return tables(earlier) <= tables(later) and conditions_of(earlier) <= conditions_of(later)


def conditions_of(release: Release) -> set[Expr]:
    """Those that the analyst wrote."""
    filters = (node.condition for node in nodes(release) if isinstance(node, Filter))
    tests = (test for condition in filters for test in operands(Form.AND, condition))
    return {test for test in tests if not is_call(test, Form.HAS_OWNER, Form.ROW_FILTER)}
