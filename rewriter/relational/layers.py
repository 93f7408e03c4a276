"""Steps that put rows inside a subquery, and carry out what is known about them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

from pgveil.model.errors import Unsupported
from pgveil.rewriter.ownership import Equality, first_session_advice, session_advice, uncast
from pgveil.rewriter.plan import (
    FENCE,
    Call,
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Join,
    Over,
    Select,
    Sort,
    Subquery,
    Ties,
)
from pgveil.rewriter.relational.dependencies import TableGroup
from pgveil.rewriter.relational.rows import PrivateSide, Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.scalar.expressions import known
from pgveil.rewriter.scalar.spellings import as_text, from_observable, observable
from pgveil.rewriter.trees import columns_in, nodes, output_column, outside_columns, substitute
from pgveil.rewriter.types import INT8, TEXT

# Whatever holds the expressions that will read the new rows. Each step returns it pointed at them.
_Above = TypeVar("_Above")

_LARGEST_COPIED = 12  # Nodes. Up to here, copying costs less than a join.


def project(rows: Rows, scanner: Scanner, *, lateral: bool = False) -> Rows:
    """A block's rows, as an item in another block's FROM."""
    carried = _carried(rows, (known(value) for _, value in rows.columns))
    select = Select(rows.relation, carried)
    return _derive(rows, select, rows.unique_keys, scanner, lateral=lateral, mergeable=True)[0]


def group(
    rows: Rows, keys: Sequence[Expr], block: int, above: _Above, scanner: Scanner
) -> tuple[Rows, _Above]:
    """Requires: `rows.confined_by(keys)`."""
    aggregates = [each for each in aggregates_in(above, block) if not each.over]
    if any(outside_columns(aggregate) and not rows.own_columns(aggregate) for aggregate in aggregates):
        # PostgreSQL would compute it over the rows of that query, whoever's they are.
        raise Unsupported(
            "an aggregate in a subquery takes only columns of the query around it", hint="Move it out."
        )
    fixed = rows.given(keys)
    loose = rows.own_columns(substitute(above, dict.fromkeys([*keys, *aggregates], Constant("", TEXT))))
    if not all(keys and column in fixed for column in loose):
        raise not_grouped()
    owner_values = [value for owner_key in rows.owner for value in owner_key.values if value in fixed]
    stand_ins = {column: observable(column) for column in loose if column not in owner_values}
    all_keys = _distinct([*keys, *stand_ins.values(), *owner_values])
    sensitive_columns = tuple(
        each
        if each.column in all_keys
        else replace(each, column=ExactAggregate("min({0})", (as_text(each.column),), TEXT, Ties.PICKS))
        for each in rows.sensitive_columns
    )
    select = Select(
        rows.relation,
        _distinct([*all_keys, *aggregates, *(each.column for each in sensitive_columns)]),
        len(all_keys),
    )
    derived, outputs = _derive(replace(rows, sensitive_columns=sensitive_columns), select, [keys], scanner)
    restored = {column: from_observable(outputs[stand_in], column) for column, stand_in in stand_ins.items()}
    return derived, substitute(above, {**outputs, **restored})


def not_grouped() -> Unsupported:
    return Unsupported(
        "a column outside the aggregates is not one of the group keys",
        hint="Add it to GROUP BY, or write the key the same way in both places.",
    )


def window(rows: Rows, block: int, above: _Above, scanner: Scanner) -> tuple[Rows, _Above]:
    if not (aggregates := aggregates_in(above, block)):
        return rows, above
    if not all(rows.confined_by(aggregate.over.partition) for aggregate in aggregates if aggregate.over):
        raise Unsupported(
            "this window over the rows of several people is not supported",
            hint="Put the person in its PARTITION BY, or apply the window to the aggregated answer. "
            "Across people, use ntile, percent_rank, or an aggregate without ORDER BY."
            + first_session_advice(key for each in aggregates if each.over for key in each.over.partition),
        )
    carried, row_key = _carried(rows, rows.own_columns(above)), _row_key(rows)
    if (
        row_key is None
        and len({aggregate.over for aggregate in aggregates if aggregate.ties is Ties.POSITIONAL}) > 1
    ):
        # Two windows must agree on which of two identical rows comes first, so number the copies.
        alike = tuple(map(observable, carried))
        copy = ExactAggregate("row_number()", (), INT8, Ties.POSITIONAL, over=Over(alike, (), ""))
        select = Select(rows.relation, _distinct([*carried, *alike, copy]))
        numbered, outputs = _derive(rows, select, [(*alike, copy)], scanner)
        return window(numbered, block, substitute(above, outputs), scanner)
    select = Select(rows.relation, (*carried, *aggregates), row_key=row_key)
    derived, outputs = _derive(rows, select, rows.unique_keys, scanner)
    return derived, substitute(above, outputs)


def compute(rows: Rows, value: Expr, above: _Above, scanner: Scanner) -> tuple[Rows, _Above]:
    """Make a value a column."""
    kept = [
        *rows.own_columns(substitute(above, {value: Constant("", TEXT)})),
        *rows.own_columns(tuple(v for _, v in rows.columns)),
    ]
    select = Select(rows.relation, _distinct([*_carried(rows, kept), value]))
    derived, outputs = _derive(rows, select, rows.unique_keys, scanner)
    return derived, substitute(above, outputs)


def pick(
    rows: Rows,
    distinct_on: Sequence[Expr],
    order: Sequence[Sort],
    limit: Expr | None,
    offset: Expr | None,
    scanner: Scanner,
) -> Rows:
    """DISTINCT ON, LIMIT and OFFSET."""
    if rows.owner and (limit or offset):
        raise Unsupported(
            "LIMIT or OFFSET over the rows of several people is not supported: one could push out another",
            hint="Filter with WHERE, or limit the answer. For each person's first rows, use row_number()."
            + next((session_advice(pair) for pair in rows.equalities if _is_correlation(pair, rows)), ""),
        )
    if not rows.confined_by(distinct_on):
        raise Unsupported(
            "DISTINCT ON over the rows of several people is not supported",
            hint="Put the person among its expressions, or use GROUP BY." + first_session_advice(distinct_on),
        )
    carried = _carried(rows, (known(value) for _, value in rows.columns))
    sorts = [*order, *map(Sort, distinct_on)]
    columns = _distinct([*distinct_on, *carried, *(sort.value for sort in sorts)])
    positions = tuple((columns.index(sort.value), sort.direction) for sort in sorts)
    select = Select(
        rows.relation, columns, None, len(set(distinct_on)), positions, limit, offset, _row_key(rows)
    )
    keys: list[Iterable[Expr]] = [*rows.unique_keys, *filter(None, [distinct_on])]
    if isinstance(limit, Constant) and limit.sql == "1":
        keys.append(())
    return _derive(rows, select, keys, scanner)[0]


def _is_correlation(pair: Equality, rows: Rows) -> bool:
    return len(columns_in(pair)) == 2 and len(rows.own_columns(pair)) == 1


def _row_key(rows: Rows) -> tuple[Expr, ...] | None:
    """A unique key that can be sorted by."""
    keys = (key for key in rows.unique_keys if all(column.type.kind != "opaque" for column in key))
    return next((tuple(sorted(key, key=_place)) for key in keys), None)


def _place(column: ColumnValue) -> tuple[int, str]:
    return column.scan, column.name


def aggregates_in(root: object, block: int) -> tuple[ExactAggregate, ...]:
    return tuple(
        dict.fromkeys(
            node for node in nodes(root) if isinstance(node, ExactAggregate) and node.block == block
        )
    )


def _distinct(values: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(dict.fromkeys(values))


def _carried(rows: Rows, wanted: Iterable[Expr]) -> tuple[Expr, ...]:
    """With what names the owner, keys and sensitive columns. The planner drops those that nothing reads."""
    keys = sorted((column for key in rows.unique_keys for column in key), key=_place)
    owner_values = (value for owner_key in rows.owner for value in owner_key.values)
    return _distinct([*wanted, *owner_values, *keys, *(each.column for each in rows.sensitive_columns)])


def _computed_once(select: Select, scanner: Scanner) -> Select:
    """PostgreSQL copies a merged subquery's column to each use, and every guard uses it several times.

    So large ones go behind an OFFSET. That is in a join of its own, so that filters still reach the tables.
    """
    large = tuple(
        each for each in select.columns if isinstance(each, Call | Subquery) and each.size > _LARGEST_COPIED
    )
    if not large:
        return select
    number, one_row = scanner.number(), Derived(scanner.number(), None)
    fence = Derived(number, Select(one_row, large, offset=FENCE), lateral=True)
    outputs = {value: output_column(number, at, value) for at, value in enumerate(large)}
    return Select(Join(select.rows, fence, None), substitute(select.columns, outputs))


def _derive(
    rows: Rows,
    select: Select,
    keys: Sequence[Iterable[Expr]],
    scanner: Scanner,
    *,
    lateral: bool = False,
    mergeable: bool = False,
) -> tuple[Rows, dict[Expr, ColumnValue]]:
    """Requires: no two rows of `select` agree on one of `keys`, counting NULL as a value."""
    number = scanner.number()
    outputs = {value: output_column(number, at, value) for at, value in enumerate(select.columns)}
    # A key that was widened, as by USING, names its owner too.
    spellings = [(uncast(value), output) for value, output in outputs.items()]
    owner = tuple(
        dict.fromkeys(
            replace(owner_key, values=values)
            for owner_key in rows.owner
            for values in product(
                *([new for old, new in spellings if old == uncast(each)] for each in owner_key.values)
            )
        )
    )
    of_person = rows.given(person=True)
    table_group = TableGroup(
        frozenset({number}),
        tuple(frozenset(replace(outputs[value], nullable=False) for value in key) for key in keys),
        needs=frozenset(outside_columns(select) if lateral else ()),
        per_person=bool(owner)
        and (of_person.everything or any(all(v in of_person for v in key) for key in keys)),
    )
    relation = Derived(number, select, lateral)
    if mergeable and owner:
        relation = Derived(number, _computed_once(select, scanner), lateral, rows.owner_facts)
    derived = Rows(
        relation,
        [(name, outputs[known(value)]) for name, value in rows.columns if known(value) in outputs],
        (table_group,),
        owners=(owner,) if owner else (),
        private_sides=(PrivateSide(relation, table_group, owner, rows.row_limit),) if owner else (),
        sensitive_columns=tuple(
            replace(each, column=outputs[each.column]) for each in rows.sensitive_columns
        ),
    )
    return derived, {value: output for value, output in outputs.items() if not isinstance(value, Constant)}
