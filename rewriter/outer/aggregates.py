"""Turn aggregate calls across people into the outputs of a release."""

from collections.abc import Callable
from dataclasses import replace

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.model.release import Statistic
from pgveil.rewriter.function import Form
from pgveil.rewriter.outer.combinations import combination
from pgveil.rewriter.outer.wording import Wording, spelling
from pgveil.rewriter.ownership import sure, uncast
from pgveil.rewriter.plan import AggregateKind, Call, ColumnValue, Constant, Expr, OutputAggregate, written
from pgveil.rewriter.relational.aggregates import SPREADS, filtered, result_type
from pgveil.rewriter.relational.intervals import DURATIONS, as_seconds, from_seconds
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.scalar.calls import cast
from pgveil.rewriter.scalar.expressions import bind, bind_condition, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name, parse_one
from pgveil.rewriter.trees import columns_in, is_call
from pgveil.rewriter.types import BOOL, FLOAT8, INT4, INT8, INTEGERS, MOMENTS, NUMBERS, NUMERIC, Type

_PAIRED = (
    *("covar_pop", "covar_samp", "corr", "regr_slope", "regr_r2", "regr_sxx", "regr_syy", "regr_sxy"),
    *("regr_count", "regr_avgx", "regr_avgy", "regr_intercept"),
)

_SYNONYMS = {"variance": "var_samp", "stddev": "stddev_samp"}
_BOUNDABLE = ("count", "sum", "avg", "min", "max", "percentile_cont", "percentile_disc")
_WITH_MARGINS = ("count", "sum", "avg", "percentile_cont", "percentile_disc", *SPREADS, "pgveil.bounded")
_MOST_CANDIDATES = 8  # Each takes a share of the cost.
_TRUE, _FALSE = Constant("true", BOOL), Constant("false", BOOL)


class OutputAggregates:
    """Collects what one block asks for.

    `add` gives SQL for the stage, over columns a0, a1 and so on, and their margins e0, e1 and so on.
    """

    def __init__(self, rows: Rows, scope: Scope, centre: Callable[[Expr], Expr], wording: Wording) -> None:
        self._rows, self._scope, self._centre, self._wording = rows, scope, centre, wording
        self._name = ""  # Of the call that is being added.
        self._numbers: dict[OutputAggregate, int] = {}
        self._read: dict[str, list[OutputAggregate]] = {"a": [], "e": []}
        self._reading = "a"
        self.modes: list[Expr] = []  # Each needs a release of its own, whose column is m0, m1 and so on.
        self.remarks: set[str] = set()

    @property
    def aggregates(self) -> tuple[OutputAggregate, ...]:
        """Asking for the margin of one of them does not change their order."""
        return tuple(dict.fromkeys([*self._read["a"], *self._read["e"]]))

    @property
    def margins(self) -> tuple[int, ...]:
        return tuple(at for at, each in enumerate(self.aggregates) if each in self._read["e"])

    @property
    def columns(self) -> list[str]:
        numbers = [self._numbers[each] for each in self.aggregates]
        return [*(f"a{number}" for number in numbers), *(f"e{numbers[at]}" for at in self.margins)]

    def add(self, call: Message, bounds: tuple[Constant, ...] = ()) -> str:
        if not isinstance(call, pb.FuncCall):
            raise _refusal("a JSON aggregate")
        name = builtin_name(call.funcname)
        if bounds and name not in _BOUNDABLE:
            raise Unsupported(
                f"pgveil.bounded does not take {name}", hint=f"It takes {', '.join(_BOUNDABLE)}."
            )
        if self._reading == "e" and (name not in _WITH_MARGINS or call.HasField("over")):
            raise _no_margin()
        if name == "pgveil.margin":
            return self._margin(call)
        if name == "pgveil.bounded":
            return self.add(
                call.args[0].func_call if call.args[0].HasField("func_call") else _not_aggregate(),
                self._bounds(call),
            )
        self._name = self._wording.alias(call) or spelling(call)
        if name == "pgveil.vector_sum":
            return self._vector(call)
        inputs = [sort.sort_by.node for sort in call.agg_order] if call.agg_within_group else call.args
        values = tuple(self._value(node, call) for node in inputs) or (self._value(None, call),)
        label = f"{name}({'DISTINCT ' if call.agg_distinct else ''}{_label(values)})"
        if call.HasField("agg_filter"):
            label += " FILTER (...)"
        asked = OutputAggregate(AggregateKind.COUNT, values, NUMERIC, bounds=bounds, label=label)
        if call.agg_distinct and name not in ("min", "max", "bool_or", "bool_and", "every"):
            asked = replace(asked, kind=self._distinct(name, self._argument(call.args[0], call)))
        return self._dispatch(name, asked, call)

    def _dispatch(self, name: str, asked: OutputAggregate, call: pb.FuncCall) -> str:
        """`asked` comes as a count. Each other aggregate gives it its own kind and type."""
        value = asked.arguments[0]
        if value.type.kind == "money" and name in ("sum", "min", "max", "percentile_disc"):
            amount = self._dispatch(name, replace(asked, arguments=(cast(value, NUMERIC),)), call)
            return f"({amount})::money[]" if _elements(call.args[0]) else f"({amount})::money"
        match name:
            case "count":
                return self._output(replace(asked, type=INT8))
            case "sum" | "avg":
                kind = AggregateKind.SUM if name == "sum" else AggregateKind.AVG
                if value.type.kind in DURATIONS:
                    seconds = self._output(replace(asked, kind=kind, arguments=(as_seconds(value),)))
                    return from_seconds(seconds, value)
                return self._output(replace(asked, kind=kind, type=result_type(name, value.type)))
            case "bool_or" | "bool_and" | "every":
                candidates = (_TRUE, _FALSE) if name == "bool_or" else (_FALSE, _TRUE)
                asked = replace(asked, kind=AggregateKind.FIRST_PRESENT, parameters=candidates)
                return self._output(replace(asked, arguments=(cast(value, BOOL),), type=BOOL))
            case "min" | "max":
                return self._extreme(asked, result_type(name, value.type), is_max=name == "max")
            case "percentile_cont":
                return self._percentiles(replace(asked, kind=AggregateKind.PERCENTILE_CONT), call)
            case "percentile_disc":
                return self._percentiles(replace(asked, kind=AggregateKind.PERCENTILE_DISC), call)
            case "mode":
                if value not in self.modes:
                    self.modes.append(value)
                return f"m{self.modes.index(value)}"
            case _ if name in SPREADS:
                return self._moment(
                    asked, Statistic(_SYNONYMS.get(name, name)), result_type(name, value.type)
                )
            case _ if name in _PAIRED:
                return self._paired(name, asked)
        raise _refusal(name)

    def _margin(self, call: pb.FuncCall) -> str:
        self._reading = "e"
        try:
            return self.add(call.args[0].func_call)
        finally:
            self._reading = "a"

    def _output(self, aggregate: OutputAggregate) -> str:
        self._read[self._reading].append(replace(aggregate, name=self._name))
        return f"{self._reading}{self._numbers.setdefault(aggregate, len(self._numbers))}"

    def _value(self, node: pb.Node | None, call: pb.FuncCall) -> Expr:
        value = _TRUE if node is None else self._argument(node, call)
        return (
            filtered(value, bind_condition(call.agg_filter, self._scope))
            if call.HasField("agg_filter")
            else value
        )

    def _argument(self, node: pb.Node, call: pb.FuncCall) -> Expr:
        if node.row_expr.args and call.agg_distinct and builtin_name(call.funcname) == "count":
            return combination([known(bind(each, self._scope)) for each in node.row_expr.args])
        return known(bind(node, self._scope))

    def _constant(self, node: pb.Node, what: str) -> Constant:
        if not isinstance(value := cast(bind(node, self._scope), FLOAT8), Constant):
            raise Unsupported(f"{what} must be a constant", hint="Give a literal or a parameter.")
        return value

    def _bounds(self, call: pb.FuncCall) -> tuple[Constant, ...]:
        return tuple(self._constant(node, "a bound") for node in call.args[1:])

    def _distinct(self, name: str, value: Expr) -> AggregateKind:
        """The kind of a count of distinct values. Other aggregates take only a DISTINCT that is idle."""
        ids = {each.values for each in sure(self._rows.owner) if each.final or not each.key}
        if name == "count" and (uncast(value),) in ids:
            return AggregateKind.COUNT_PEOPLE
        if self._rows.given([value]).everything and isinstance(value, ColumnValue):
            return AggregateKind.COUNT
        if name != "count":
            raise Unsupported(
                f"{name}(DISTINCT ...) is not supported on private rows",
                hint="To avoid a join's duplicates, aggregate the joined table first, or use EXISTS.",
            )
        return AggregateKind.COUNT_DISTINCT

    def _extreme(self, asked: OutputAggregate, result: Type, *, is_max: bool) -> str:
        if 0 < len(candidates := _few_constants(asked.arguments[0])) <= _MOST_CANDIDATES:
            kind = AggregateKind.GREATEST_PRESENT if is_max else AggregateKind.LEAST_PRESENT
            return self._output(replace(asked, kind=kind, type=result, parameters=candidates))
        self.remarks.add("min and max are extreme quantiles here: the true ones are single people's values.")
        asked = replace(asked, kind=AggregateKind.PERCENTILE_DISC, descending=is_max)
        return self._quantile(replace(asked, parameters=(Constant("0", FLOAT8),)), result)

    def _percentiles(self, asked: OutputAggregate, call: pb.FuncCall) -> str:
        (value,), order = asked.arguments, call.agg_order[0].sort_by
        if order.sortby_dir == pb.SORTBY_USING:
            raise Unsupported("ORDER BY ... USING is not supported on private rows", hint="Use ASC or DESC.")
        is_number = asked.kind is AggregateKind.PERCENTILE_CONT and value.type.kind in NUMBERS
        asked = replace(asked, descending=order.sortby_dir == pb.SORTBY_DESC)
        fractions = _elements(call.args[0])
        outputs = [
            self._quantile(
                replace(asked, parameters=(self._constant(node, "a fraction"),)),
                FLOAT8 if is_number else value.type.bare,
            )
            for node in fractions or call.args
        ]
        return (
            f"CASE WHEN {outputs[0]} IS NOT NULL THEN ARRAY[{', '.join(outputs)}] END"
            if fractions
            else outputs[0]
        )

    def _quantile(self, asked: OutputAggregate, result: Type) -> str:
        """The output is a number: for a date, of days, and for a timestamp or interval, of seconds."""
        (value,), kind = asked.arguments, result.kind
        if value.type.kind not in (*NUMBERS, *MOMENTS, "interval"):
            raise Unsupported(
                f"{asked.label} of {value.type.label} is not supported: it would be one person's value",
                hint="GROUP BY the value, and take the first of the groups that are shown. Or use mode().",
            )
        output = self._output(asked)
        if kind in INTEGERS:
            most = 2 ** (8 * int(kind[-1]) - 1) - 1
            return f"CASE WHEN abs({output}) > {most} THEN sign({output}) * {most} ELSE {output} END::{kind}"
        if kind in MOMENTS:
            return self._moment_in_time(output, kind)
        if kind == "interval":
            return f"pg_catalog.justify_hours({output} * interval '1 second')"
        return f"{output}::{kind}"

    def _moment_in_time(self, output: str, kind: str) -> str:
        length = f"{output}::int" if kind == "date" else f"{output} * interval '1 second'"
        if self._reading == "e":
            return length
        infinities = f"WHEN 'Infinity' THEN {kind} 'infinity' WHEN '-Infinity' THEN {kind} '-infinity'"
        return f"CASE {output} {infinities} ELSE {kind} '2000-01-01 00:00+00' + {length} END"

    def _moment(self, asked: OutputAggregate, statistic: Statistic, result: Type) -> str:
        """Far from zero, squares would drown the spread in noise. So an earlier release finds the centre."""
        asked = replace(asked, kind=AggregateKind.MOMENT, statistic=statistic, type=result)
        return self._output(replace(asked, parameters=tuple(map(self._centre, asked.arguments))))

    def _paired(self, name: str, asked: OutputAggregate) -> str:
        y, x = (cast(each, FLOAT8) if each.type.kind not in NUMBERS else each for each in asked.arguments)
        both = written("pair", "num_nulls({0}, {1}) = 0", (y, x), BOOL)

        def plain(kind: AggregateKind, value: Expr, result: Type) -> str:
            label = f"{kind.name.lower()}({_label([value])})"
            return self._output(OutputAggregate(kind, (filtered(value, both),), result, label=label))

        def mean(value: Expr) -> str:
            return plain(AggregateKind.AVG, value, FLOAT8)

        def moment(statistic: Statistic) -> str:
            return self._moment(replace(asked, arguments=(x, y)), statistic, FLOAT8)

        match name:
            case "regr_count":
                return plain(AggregateKind.COUNT, x, INT8)
            case "regr_avgx" | "regr_avgy":
                return mean(x if name == "regr_avgx" else y)
            case "regr_intercept":
                return f"{mean(y)} - {moment(Statistic.REGR_SLOPE)} * {mean(x)}"
        return moment(Statistic(name))

    def _vector(self, call: pb.FuncCall) -> str:
        if not (elements := _elements(call.args[0])) or call.agg_distinct:
            raise Unsupported(
                "pgveil.vector_sum needs a vector of fixed length", hint="Write it as ARRAY[...]."
            )
        values = tuple(self._value(node, call) for node in elements)
        values = tuple(each if each.type.kind in NUMBERS else cast(each, FLOAT8) for each in values)
        asked = OutputAggregate(
            AggregateKind.VECTOR_SUM, values, FLOAT8, bounds=self._bounds(call), label="the vector's norm"
        )
        return f"ARRAY[{', '.join(self._output(replace(asked, position=at)) for at in range(len(values)))}]"


def _refusal(name: str) -> Unsupported:
    return Unsupported(
        f"{name} is not supported on private rows: it would show or depend on single people's values",
        hint="GROUP BY the value, and apply it to the groups that are shown. Or use count, sum, avg or mode.",
    )


def _no_margin() -> Unsupported:
    return Unsupported(
        "pgveil.margin takes one count, sum, avg, variance, stddev or percentile",
        hint="Write the aggregate itself inside it, and any arithmetic outside: 100 * pgveil.margin(avg(x)).",
    )


def _not_aggregate() -> pb.FuncCall:
    raise Unsupported("pgveil.bounded takes an aggregate", hint="Write pgveil.bounded(sum(x), 100).")


def _elements(node: pb.Node) -> list[pb.Node]:
    """Of an array that is written out. Empty for anything else."""
    if node.type_cast.type_name.array_bounds:
        node = node.type_cast.arg
    text = node.a_const.sval.sval.strip()
    if text.startswith("{") and not set(text[1:-1]) - set("0123456789.,eE+- "):
        node = parse_one(f"SELECT ARRAY[{text[1:-1]}]").select_stmt.target_list[0].res_target.val
    return list(node.a_array_expr.elements)


def _few_constants(value: Expr) -> tuple[Expr, ...]:
    """All the numbers that an expression can give, if it is a CASE that chooses among constants."""
    if not isinstance(value, Call) or value.type.kind not in NUMBERS:
        return ()
    if value.function.name is Form.CAST and value.arguments[0].type == BOOL:
        return Constant("0", INT4), Constant("1", INT4)
    results = value.arguments[: len(value.arguments) // 2 + 1] if value.function.name is Form.CASE else ()
    return tuple(dict.fromkeys(results)) if all(isinstance(each, Constant) for each in results) else ()


def _label(values: tuple[Expr, ...] | list[Expr]) -> str:
    def one(value: Expr) -> str:
        if is_call(value, Form.FILTER):
            value = value.arguments[0]
        names = ", ".join(dict.fromkeys(column.label for column in columns_in(value)))
        return "*" if value == _TRUE else names if isinstance(value, ColumnValue) else f"...{names}..."

    return ", ".join(map(one, values))
