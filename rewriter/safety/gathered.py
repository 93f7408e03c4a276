"""Cap what string_agg, array_agg and unnest can make of one person's rows."""

from dataclasses import replace

from pgveil.model.errors import TooLarge
from pgveil.rewriter.plan import (
    Derived,
    ExactAggregate,
    Expr,
    Node,
    Over,
    Release,
    Select,
    SetOperation,
    Subquery,
    Ties,
    Unnested,
    written,
)
from pgveil.rewriter.scalar.guards import MAX_ARRAY_ELEMENTS, MAX_TEXT_BYTES
from pgveil.rewriter.trees import (
    from_items,
    nodes,
    output_column,
    outside_columns,
    part_names,
    rewrite,
    substitute,
    unused_numbers,
)
from pgveil.rewriter.types import BOOL, INT8, STRINGS

MAX_MULTIPLYING_UNNESTS = 2
MAX_WINDOW_BYTES = 64 * MAX_TEXT_BYTES  # A window gives a copy for each of its rows.


def cap_gathered(release: Release) -> Release:
    """Ensures: string_agg and array_agg are NULL for a group with too many values or bytes, and read none.

    An aggregate cannot stop halfway, so a window below it measures the group first.
    """
    if _multiplying_unnests(release) > MAX_MULTIPLYING_UNNESTS:
        raise TooLarge(
            f"at most {MAX_MULTIPLYING_UNNESTS} unnests can multiply each other's rows",
            hint="Test the other arrays with ANY or &&.",
        )
    numbers = unused_numbers(release)

    def cap(node: Node) -> Node:
        return _measured(node, next(numbers)) if isinstance(node, Select) and gatherers(node) else node

    return rewrite(release, cap)


def gatherers(select: Select) -> list[ExactAggregate]:
    parts = nodes(select.columns, stop_at=Subquery)
    return [node for node in parts if isinstance(node, ExactAggregate) and node.gathers]


def gathered_values(aggregate: ExactAggregate) -> tuple[Expr, ...]:
    """The value, and any separator."""
    return aggregate.arguments[-1:] if aggregate.type.is_array else aggregate.arguments[-2:]


def _measured(select: Select, number: int) -> Select:
    own = {item.number for item in from_items(select.rows)}
    read = [column for column in outside_columns((select.columns, select.row_key)) if column.scan in own]
    fits = {each: _fits(each, select) for each in gatherers(select)}
    columns = tuple(dict.fromkeys([*read, *fits.values()]))
    outputs = {value: output_column(number, at, value) for at, value in enumerate(columns)}
    moved = {column: outputs[column] for column in read}
    capped = {}
    for aggregate, test in fits.items():
        new = substitute(aggregate, moved)
        taken = written("fits", "{0} AND {1}", (new.arguments[0], outputs[test]), BOOL)
        capped[aggregate] = replace(new, arguments=(taken, *new.arguments[1:]))
    return replace(
        select,
        rows=Derived(number, Select(select.rows, columns)),
        columns=substitute(select.columns, {**moved, **capped}),
        row_key=substitute(select.row_key, moved),
    )


def _fits(aggregate: ExactAggregate, select: Select) -> Expr:
    taken = aggregate.arguments[0]
    over = Over(aggregate.over.partition if aggregate.over else select.columns[: select.keys], (), "")
    long = tuple(value for value in gathered_values(aggregate) if value.type.kind in (*STRINGS, "numeric"))
    sizes = [
        f"COALESCE(octet_length({{{1 + at}}}{'::text' if value.type.kind == 'numeric' else ''}), 0)"
        for at, value in enumerate(long)
    ]
    size = written(
        "size", f"CASE WHEN {{0}} THEN {' + '.join(['1::int8', *sizes])} END", (taken, *long), INT8
    )
    values, total, rows = (
        ExactAggregate(sql, arguments, INT8, Ties.IGNORED, over=over)
        for sql, arguments in (("count({0})", (size,)), ("sum({0})", (size,)), ("count(*)", ()))
    )
    sql = f"{{0}} <= {MAX_ARRAY_ELEMENTS} AND {{1}} <= {MAX_TEXT_BYTES}"
    if not aggregate.over:
        return written("fits", sql, (values, total), BOOL)
    return written(
        "fits", f"{sql} AND ({{1}} + 16 * {{0}}) * {{2}} <= {MAX_WINDOW_BYTES}", (values, total, rows), BOOL
    )


def _multiplying_unnests(root: object) -> int:
    """The sides of a union add their rows up. Any other two parts may multiply them."""
    if not any(isinstance(node, Unnested) for node in nodes(root)):
        return 0
    match root:
        case SetOperation(_, left, right):
            return max(_multiplying_unnests(left), _multiplying_unnests(right))
        case Unnested():
            return 1 + _multiplying_unnests(root.array)
    parts = root if isinstance(root, tuple) else tuple(getattr(root, name) for name in part_names(root))
    counts = list(map(_multiplying_unnests, parts))
    return max(counts) if isinstance(root, tuple) else sum(counts)
