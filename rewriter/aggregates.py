"""Recognise aggregate calls, and type the ones that can be answered."""

from collections.abc import Iterator
from dataclasses import replace

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.calls import construct
from pgveil.rewriter.expressions import bind, bind_condition, known
from pgveil.rewriter.plan import Aggregate, ColumnValue, Constant, Expr, subexpressions
from pgveil.rewriter.rows import Rows
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax import builtin_name, walk
from pgveil.rewriter.types import BOOL, FLOAT8, FLOATS, INT8, NUMBERS, NUMERIC, Type

# Every built-in one. The stage has no others.
AGGREGATE_NAMES = frozenset(
    """any_value array_agg avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp
    cume_dist dense_rank every json_agg json_agg_strict json_object_agg json_object_agg_strict
    json_object_agg_unique json_object_agg_unique_strict jsonb_agg jsonb_agg_strict jsonb_object_agg
    jsonb_object_agg_strict jsonb_object_agg_unique jsonb_object_agg_unique_strict max min mode percent_rank
    percentile_cont percentile_disc range_agg range_intersect_agg rank regr_avgx regr_avgy regr_count
    regr_intercept regr_r2 regr_slope regr_sxx regr_sxy regr_syy stddev stddev_pop stddev_samp string_agg sum
    var_pop var_samp variance xmlagg""".split()  # noqa: SIM905
)
_INSTEAD = "Use count, count(DISTINCT person), sum or avg."


def is_aggregate(message: Message) -> bool:
    match message:
        case pb.FuncCall():
            return not message.HasField("over") and builtin_name(message.funcname) in AGGREGATE_NAMES
        case pb.JsonArrayAgg() | pb.JsonObjectAgg():
            return not message.constructor.HasField("over")
    return False


def output_clauses(select: pb.SelectStmt) -> Iterator[pb.Node]:
    """The clauses that are evaluated after grouping."""
    yield from (*select.target_list, *select.sort_clause, *select.distinct_clause, *select.window_clause)
    if select.HasField("having_clause"):
        yield select.having_clause


def groups_rows(select: pb.SelectStmt) -> bool:
    messages = (each for clause in output_clauses(select) for each in walk(clause, stop_at=pb.SelectStmt))
    return bool(select.group_clause) or select.HasField("having_clause") or any(map(is_aggregate, messages))


def bind_aggregate(call: Message, rows: Rows, scope: Scope) -> Aggregate:
    name = builtin_name(call.funcname) if isinstance(call, pb.FuncCall) else "a JSON aggregate"
    allowed = ("count", "sum", "avg") if rows.owner else ("count", "sum", "avg", "min", "max")
    if not isinstance(call, pb.FuncCall) or name not in allowed:
        raise Unsupported(f"{name} is not supported on private rows", hint=_INSTEAD)
    if call.agg_order:
        raise Unsupported(f"ORDER BY inside {name} is not supported", hint="Remove it: it changes nothing.")
    argument = known(bind(call.args[0], scope)) if call.args else None
    label = f"{name}({'DISTINCT ' * call.agg_distinct}{_label(argument)})"
    function, distinct, result = name, call.agg_distinct, _result_type(name, argument)
    if distinct and rows.owner:
        function, distinct = _without_distinct(name, argument, rows), False
    if call.HasField("agg_filter"):
        value = argument or Constant("true", BOOL)
        condition = bind_condition(call.agg_filter, scope)
        argument = construct("FILTER", "CASE WHEN {1} THEN {0} END", [value, condition], value.type)
        label += " FILTER (...)"
    elif function == "people":
        argument = None
    return Aggregate(function, argument, result, distinct, label)


def _without_distinct(name: str, argument: Expr | None, rows: Rows) -> str:
    if name == "count" and argument in rows.person_ids:
        return "people"
    if frozenset({argument}) in rows.unique_keys:
        return name
    raise Unsupported(
        f"{name}(DISTINCT ...) is supported only for the person or a unique key",
        hint="To count values, count the groups of a GROUP BY on them; rare ones are then withheld.",
    )


def _result_type(name: str, argument: Expr | None) -> Type:
    if name == "count" or argument is None:
        return INT8
    kind = argument.type.kind
    if name in ("min", "max") and kind != "opaque":
        return replace(argument.type, name="text" if kind == "varchar" else argument.type.name, modifiers=())
    if kind not in NUMBERS:
        raise Unsupported(
            f"{name} of {argument.type.name} is not supported on private rows",
            hint="Turn it into a number first, as in extract(epoch FROM ...).",
        )
    if kind in FLOATS:
        return FLOAT8 if name == "avg" else argument.type
    return INT8 if name == "sum" and kind in ("int2", "int4") else NUMERIC


def _label(argument: Expr | None) -> str:
    if argument is None or isinstance(argument, ColumnValue):
        return argument.name if argument else "*"
    names = dict.fromkeys(each.name for each in subexpressions(argument) if isinstance(each, ColumnValue))
    return f"...{', '.join(names)}..." if names else "..."
