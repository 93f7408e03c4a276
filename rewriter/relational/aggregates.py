"""Exact aggregates and window functions: over one person's rows, or over public ones. None can fail."""

from collections.abc import Sequence
from dataclasses import replace

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Form, Function, Guard
from pgveil.rewriter.plan import Call, ExactAggregate, Expr, Over, Sort, Ties, written
from pgveil.rewriter.relational import intervals
from pgveil.rewriter.relational.clauses import direction
from pgveil.rewriter.relational.gathering import GATHERERS, bind_gathering, extreme_citext, row_of
from pgveil.rewriter.relational.range_frames import with_range_offsets
from pgveil.rewriter.scalar.calls import apply, cast, placeholders, unify
from pgveil.rewriter.scalar.expressions import bind, bind_condition, known
from pgveil.rewriter.scalar.guards import fit_float, modest, when
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name, integer
from pgveil.rewriter.types import (
    BOOL,
    FLOAT8,
    FLOATS,
    INT8,
    NUMBERS,
    NUMERIC,
    STRINGS,
    Type,
    collated,
)

SPREADS = ("variance", "var_samp", "var_pop", "stddev", "stddev_samp", "stddev_pop")
_RANKS = {"row_number": INT8, "rank": INT8, "dense_rank": INT8, "percent_rank": FLOAT8, "cume_dist": FLOAT8}
_ORDERED = {
    *NUMBERS,
    *STRINGS,
    "date",
    "timestamp",
    "timestamptz",
    "time",
    "interval",
    "enum",
    "inet",
    "money",
}

# Bits of WindowDef.frameOptions, in PostgreSQL's parsenodes.h.
_MODES = {0x2: "RANGE", 0x4: "ROWS", 0x8: "GROUPS"}
_STARTS = {0x20: "UNBOUNDED PRECEDING", 0x200: "CURRENT ROW", 0x800: "{} PRECEDING", 0x2000: "{} FOLLOWING"}
_ENDS = {0x100: "UNBOUNDED FOLLOWING", 0x400: "CURRENT ROW", 0x1000: "{} PRECEDING", 0x4000: "{} FOLLOWING"}
_EXCLUSIONS = 0x8000 | 0x10000 | 0x20000


def result_type(name: str, argument: Type) -> Type:
    """Of count, sum, avg, min, max and the spreads."""
    kind = argument.kind
    if name == "count":
        return INT8
    if name in ("min", "max") and kind in (*_ORDERED, "citext"):
        return replace(argument, name="text" if kind == "varchar" else argument.name, modifiers=())
    if name in ("sum", "avg") and kind in intervals.DURATIONS:
        return intervals.INTERVAL
    if name == "sum" and kind == "money":
        return argument
    if kind not in NUMBERS:
        raise Unsupported(
            f"{name} of {argument.label} is not supported on private rows",
            hint="Turn it into a number first, as in extract(epoch FROM ...).",
        )
    if kind in FLOATS:
        return argument.bare if name == "sum" else FLOAT8
    return INT8 if name == "sum" and kind in ("int2", "int4") else NUMERIC


def filtered(value: Expr, condition: Expr) -> Expr:
    """Every aggregate here skips NULL, so this is FILTER."""
    return written(Form.FILTER, "CASE WHEN {1} THEN {0} END", (value, condition), value.type)


def bind_aggregate(call: pb.FuncCall, scope: Scope, block: int, windows: Sequence[pb.WindowDef]) -> Expr:
    name = builtin_name(call.funcname)
    over = bind_over(call.over, windows, scope) if call.HasField("over") else None
    if name in GATHERERS:
        gathered = bind_gathering(name, call, scope, block, over)
        check_orderable(*gathered.arguments)
        return gathered
    arguments = [_row(node, scope) if name == "count" else bind(node, scope) for node in call.args]
    if over and (positional := _positional(name, call, arguments, over)):
        return replace(positional, block=block)
    value = known(arguments[0]) if arguments else written("row", "true", (), BOOL)
    if call.HasField("agg_filter"):
        value = filtered(value, bind_condition(call.agg_filter, scope))
    if call.agg_within_group:
        return _percentile(name, call, value, scope, block)
    template = f"pg_catalog.{name}({'DISTINCT ' if call.agg_distinct else ''}{{0}})"
    aggregate = ExactAggregate(template, (value,), BOOL, _ties(name, call.agg_distinct, over), block, over)
    if name in ("bool_or", "bool_and", "every"):
        return replace(aggregate, arguments=(cast(value, BOOL),))
    if name not in ("count", "sum", "avg", "min", "max", *SPREADS) or (
        call.agg_distinct and value.type.kind == "opaque"
    ):
        raise Unsupported(
            f"{name} is not supported on private rows",
            hint="Within one person, use count, sum, avg, min, max, bool_or, variance, a percentile, "
            "string_agg or array_agg.",
        )
    result = result_type(name, value.type)
    if value.type.kind == "citext" and name != "count":
        return extreme_citext(aggregate)
    if value.type.kind == "money" and name == "sum":  # PostgreSQL's could overflow.
        return cast(_through_numeric(aggregate, cast(value, NUMERIC), NUMERIC), result)
    if name in ("sum", "avg") and result == intervals.INTERVAL:
        if call.agg_distinct:
            raise Unsupported(
                f"{name}(DISTINCT ...) of intervals is not supported on private rows",
                hint="Turn them into numbers first, as in extract(epoch FROM ...).",
            )
        return intervals.within_person(name, aggregate)
    if name in ("count", "min", "max") or value.type.kind not in ("numeric", *FLOATS):
        return replace(aggregate, type=result)
    return _through_numeric(aggregate, value, result)


def _row(node: pb.Node, scope: Scope) -> Expr:
    if not node.HasField("row_expr"):
        return bind(node, scope)
    fields = [known(bind(each, scope)) for each in node.row_expr.args]
    check_orderable(*fields)
    return row_of(fields)


def _ties(name: str, distinct: bool, over: Over | None) -> Ties:
    if over and over.frame.startswith("ROWS"):
        return Ties.POSITIONAL
    if name in ("min", "max"):
        return Ties.PICKS
    return Ties.COMPUTES if distinct and name != "count" else Ties.IGNORED


def _through_numeric(aggregate: ExactAggregate, value: Expr, result: Type) -> Expr:
    """Float sums overflow, and depend on the order of rows. Public ones are left as they are."""
    if value.type.kind == "numeric":
        total, guard = when(modest("{0}"), "{0}"), Guard.OVERFLOW
    else:
        total, guard = "{0}::float8::numeric", Guard.CLAMP
    exact = Call(
        Function(Form.EXACT, (value.type.kind,), "numeric", "{0}", total, guard=guard),
        (value,),
        NUMERIC,
        value.size + 1,
    )
    aggregate = replace(aggregate, arguments=(exact,), type=NUMERIC)
    if result == NUMERIC:
        return aggregate
    return apply(
        Function("inexact", ("numeric",), result.kind, "{0}", fit_float("{0}", result.kind)),
        [aggregate],
        result,
    )


def _percentile(name: str, call: pb.FuncCall, fraction: Expr, scope: Scope, block: int) -> Expr:
    order = call.agg_order[0].sort_by
    value = known(bind(order.node, scope))
    given = call.args[0] if call.args else pb.Node()
    # PostgreSQL prints a view's fraction with this cast.
    literal = (
        given.type_cast.arg if builtin_name(given.type_cast.type_name.names) == "float8" else given
    ).a_const
    valid = (literal.HasField("fval") or literal.HasField("ival")) and 0 <= float(
        literal.fval.fval or literal.ival.ival
    ) <= 1
    kinds = {"percentile_cont": NUMBERS, "percentile_disc": _ORDERED}.get(name, ())
    if not valid or value.type.kind not in kinds or call.HasField("agg_filter"):
        raise Unsupported(
            f"this use of {name} is not supported on private rows",
            hint="Within one person, give percentile_cont or percentile_disc a plain fraction and no FILTER.",
        )
    value = cast(value, FLOAT8) if name == "percentile_cont" else value
    sql = f"pg_catalog.{name}({{0}}) WITHIN GROUP (ORDER BY {{1}} {direction(order)})"
    ties = Ties.COMPUTES if name == "percentile_cont" else Ties.PICKS
    return ExactAggregate(
        sql, (cast(fraction, FLOAT8), value), replace(value.type, modifiers=()), ties, block
    )


def _positional(name: str, call: pb.FuncCall, arguments: list[Expr], over: Over) -> ExactAggregate | None:
    """The window functions that are not aggregates."""
    if over.offsets and not name.endswith("_value"):  # These ignore the frame, and may sort by more keys.
        over = replace(over, frame="", offsets=())
    if name in _RANKS:
        ties = Ties.POSITIONAL if name == "row_number" else Ties.IGNORED
        return ExactAggregate(f"pg_catalog.{name}()", (), _RANKS[name], ties, over=over)
    if name not in ("ntile", "lag", "lead", "first_value", "last_value", "nth_value"):
        return None
    if not all((integer(node) or 0) > 0 for node in call.args[name != "ntile" :][:1]):
        raise Unsupported(f"the number in {name} must be a positive literal", hint="Write it out.")
    # Breaking ties would move the edges of any other frame.
    steady = (
        "ROWS",
        "RANGE BETWEEN UNBOUNDED PRECEDING" + (" AND UNBOUNDED" if name != "first_value" else ""),
    )
    if name.endswith("_value") and (over.offsets or not over.frame.startswith(steady)):
        raise Unsupported(
            f"{name} over this frame is not supported on private rows", hint="Use a ROWS frame."
        )
    if len(arguments) == 3:
        arguments[0], arguments[2] = unify(name, arguments[::2])[0]
    values = tuple(map(known, arguments))
    sql = f"pg_catalog.{name}({placeholders(len(values))})"
    result = collated(values[0].type.bare, (value.type for value in values))
    return ExactAggregate(sql, values, result, Ties.POSITIONAL, over=over)


def bind_over(window: pb.WindowDef, windows: Sequence[pb.WindowDef], scope: Scope) -> Over:
    named = {each.name: each for each in windows}
    chain = [named[window.name] if window.name else window]
    while chain[-1].refname:
        chain.append(named[chain[-1].refname])
    partition = tuple(known(bind(node, scope)) for each in chain for node in each.partition_clause)
    sorts = [node.sort_by for each in chain for node in each.order_clause]
    order = tuple(Sort(known(bind(sort.node, scope)), direction(sort)) for sort in sorts)
    check_orderable(*partition, *(sort.value for sort in order))
    return with_range_offsets(Over(partition, order, *_frame(chain[0])), chain[0], scope)


def _frame(window: pb.WindowDef) -> tuple[str, int | None]:
    """Its SQL, and the most rows that it can make PostgreSQL read again for each row."""
    mode, start, end = (
        next(text for bit, text in table.items() if window.frame_options & bit)
        for table in (_MODES, _STARTS, _ENDS)
    )
    offsets = [
        integer(getattr(window, side)) for side in ("start_offset", "end_offset") if window.HasField(side)
    ]
    if window.frame_options & _EXCLUSIONS or (mode != "RANGE" and any(n is None or n < 0 for n in offsets)):
        raise Unsupported(
            "this window frame is not supported on private rows",
            hint="Give ROWS and GROUPS literal offsets, and use no EXCLUDE.",
        )
    sql = f"{mode} BETWEEN {start} AND {end}".format(*(("{0}", "{1}") if mode == "RANGE" else offsets))
    if start == "UNBOUNDED PRECEDING":
        return sql, 0
    is_bounded = mode == "ROWS" and end != "UNBOUNDED FOLLOWING"
    return sql, 1 + sum(filter(None, offsets)) if is_bounded else None


def check_orderable(*values: Expr) -> None:
    """On the stage such a column is text. Its own comparison could be anyone's code, or fail on a value."""
    for value in values:
        if value.type.kind == "opaque":
            raise Unsupported(
                f"private rows cannot be grouped or sorted by this {value.type.label} column",
                hint="Use a column of a built-in scalar type.",
            )
