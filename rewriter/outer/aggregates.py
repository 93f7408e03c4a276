"""Turn aggregate calls across people into the figures of a release."""

from collections.abc import Callable
from dataclasses import replace

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.ownership import sure, uncast
from pgveil.rewriter.plan import Aggregate, Call, ColumnValue, Constant, Expr, columns_in, written
from pgveil.rewriter.relational.folds import SPREADS, filtered, result_type
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.scalar.calls import cast
from pgveil.rewriter.scalar.expressions import bind, bind_condition, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax import builtin_name, parse_one
from pgveil.rewriter.types import BOOL, FLOAT8, INT4, INT8, INTEGERS, MOMENTS, NUMBERS, NUMERIC, Type

PAIRED = ("covar_pop", "covar_samp", "corr", "regr_slope", "regr_r2", "regr_sxx", "regr_syy", "regr_sxy")

_BOUNDABLE = ("count", "sum", "avg", "min", "max", "percentile_cont", "percentile_disc")
_WITH_MARGINS = ("count", "sum", "avg", "percentile_cont", "percentile_disc", *SPREADS, "pgveil.bounded")
_MOST_CANDIDATES = 8  # Each takes a share of the cost.
_TRUE, _FALSE = Constant("true", BOOL), Constant("false", BOOL)


class Figures:
    """Collects what one block asks for.

    `add` gives SQL for the stage, over columns a0, a1 and so on, and their margins e0, e1 and so on.
    """

    def __init__(self, rows: Rows, scope: Scope, centre: Callable[[Expr], Expr]) -> None:
        self._rows, self._scope, self._centre = rows, scope, centre
        self._numbers: dict[Aggregate, int] = {}
        self._read: dict[str, list[Aggregate]] = {"a": [], "e": []}
        self._reading = "a"
        self.modes: list[Expr] = []  # Each needs a release of its own, whose column is m0, m1 and so on.
        self.remarks: set[str] = set()

    @property
    def aggregates(self) -> tuple[Aggregate, ...]:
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
        if name == "pgveil.vector_sum":
            return self._vector(call)
        inputs = [sort.sort_by.node for sort in call.agg_order] if call.agg_within_group else call.args
        values = tuple(self._value(node, call) for node in inputs) or (self._value(None, call),)
        label = (
            f"{name}({'DISTINCT ' * call.agg_distinct}{_label(values)})"
            + " FILTER (...)" * call.HasField("agg_filter")
        )
        asked = Aggregate(name, values, NUMERIC, bounds=bounds, label=label)
        if call.agg_distinct and name not in ("min", "max", "bool_or", "bool_and", "every"):
            asked = self._distinct(asked, known(bind(call.args[0], self._scope)))
        return self._dispatch(asked, call)

    def _dispatch(self, asked: Aggregate, call: pb.FuncCall) -> str:
        name, value = asked.function, asked.arguments[0]
        match name:
            case "count" | "people" | "distinct":
                return self._figure(replace(asked, type=INT8))
            case "sum" | "avg":
                return self._figure(replace(asked, type=result_type(name, value.type)))
            case "bool_or" | "bool_and" | "every":
                candidates = (_TRUE, _FALSE) if name == "bool_or" else (_FALSE, _TRUE)
                return self._figure(
                    replace(
                        asked,
                        function="first",
                        arguments=(cast(value, BOOL),),
                        type=BOOL,
                        parameters=candidates,
                    )
                )
            case "min" | "max":
                return self._extreme(asked)
            case "percentile_cont" | "percentile_disc":
                return self._percentiles(asked, call)
            case "mode":
                self.modes += [value] * (value not in self.modes)
                return f"m{self.modes.index(value)}"
            case _ if name in SPREADS:
                return self._moment(asked, result_type(name, value.type))
            case _ if name in PAIRED or name.startswith("regr_"):
                return self._paired(asked)
        raise _refusal(name)

    def _margin(self, call: pb.FuncCall) -> str:
        self._reading = "e"
        try:
            return self.add(call.args[0].func_call)
        finally:
            self._reading = "a"

    def _figure(self, aggregate: Aggregate) -> str:
        self._read[self._reading].append(aggregate)
        return f"{self._reading}{self._numbers.setdefault(aggregate, len(self._numbers))}"

    def _value(self, node: pb.Node | None, call: pb.FuncCall) -> Expr:
        value = _TRUE if node is None else known(bind(node, self._scope))
        return (
            filtered(value, bind_condition(call.agg_filter, self._scope))
            if call.HasField("agg_filter")
            else value
        )

    def _constant(self, node: pb.Node, what: str) -> Constant:
        if not isinstance(value := cast(bind(node, self._scope), FLOAT8), Constant):
            raise Unsupported(f"{what} must be a constant", hint="Give a literal or a parameter.")
        return value

    def _bounds(self, call: pb.FuncCall) -> tuple[Constant, ...]:
        return tuple(self._constant(node, "a bound") for node in call.args[1:])

    def _distinct(self, asked: Aggregate, value: Expr) -> Aggregate:
        ids = {anchor.values for anchor in sure(self._rows.party) if anchor.final or not anchor.key}
        if asked.function == "count" and (uncast(value),) in ids:
            return replace(asked, function="people")
        if self._rows.given([value]).everything and isinstance(value, ColumnValue):
            return asked
        if asked.function != "count":
            raise Unsupported(
                f"{asked.function}(DISTINCT ...) is not supported on private rows",
                hint="To avoid a join's duplicates, aggregate the joined table first, or use EXISTS.",
            )
        return replace(asked, function="distinct")

    def _extreme(self, asked: Aggregate) -> str:
        (value,) = asked.arguments
        result = result_type(asked.function, value.type)
        if 0 < len(candidates := _few_constants(value)) <= _MOST_CANDIDATES:
            return self._figure(replace(asked, type=result, parameters=candidates))
        self.remarks.add("min and max are extreme quantiles here: the true ones are single people's values.")
        function = "percentile_disc" + " descending" * (asked.function == "max")
        return self._quantile(replace(asked, function=function, parameters=(Constant("0", FLOAT8),)), result)

    def _percentiles(self, asked: Aggregate, call: pb.FuncCall) -> str:
        (value,), order = asked.arguments, call.agg_order[0].sort_by
        if order.sortby_dir == pb.SORTBY_USING:
            raise Unsupported("ORDER BY ... USING is not supported on private rows", hint="Use ASC or DESC.")
        is_number = asked.function == "percentile_cont" and value.type.kind in NUMBERS
        asked = replace(asked, function=asked.function + " descending" * (order.sortby_dir == pb.SORTBY_DESC))
        fractions = _elements(call.args[0])
        figures = [
            self._quantile(
                replace(asked, parameters=(self._constant(node, "a fraction"),)),
                FLOAT8 if is_number else value.type.bare,
            )
            for node in fractions or call.args
        ]
        return (
            f"CASE WHEN {figures[0]} IS NOT NULL THEN ARRAY[{', '.join(figures)}] END"
            if fractions
            else figures[0]
        )

    def _quantile(self, asked: Aggregate, result: Type) -> str:
        """The figure is a number: for a date, of days, and for a timestamp, of hours."""
        (value,), kind = asked.arguments, result.kind
        if value.type.kind not in (*NUMBERS, *MOMENTS, "interval"):
            raise Unsupported(
                f"{asked.label} of {value.type.name} is not supported: it would be one person's value",
                hint="GROUP BY the value, and take the first of the groups that are shown. Or use mode().",
            )
        if kind == "interval":
            asked = replace(
                asked, arguments=(written("seconds", "extract(epoch FROM {0})", (value,), NUMERIC),)
            )
        figure = self._figure(asked)
        if kind in INTEGERS:
            most = 2 ** (8 * int(kind[-1]) - 1) - 1
            return f"CASE WHEN abs({figure}) > {most} THEN sign({figure}) * {most} ELSE {figure} END::{kind}"
        if self._reading == "e" and kind in MOMENTS:
            # A timestamp's bucket is the hour in which it lies.
            return f"{figure}::int" if kind == "date" else f"({figure} + 1) * interval '1 hour'"
        return {
            "date": f"date '2000-01-01' + {figure}::int",
            "timestamp": f"timestamp '2000-01-01' + {figure} * interval '1 hour'",
            "timestamptz": f"timestamptz '2000-01-01 00:00+00' + {figure} * interval '1 hour'",
            "interval": f"pg_catalog.justify_hours({figure} * interval '1 second')",
        }.get(kind, f"{figure}::{kind}")

    def _moment(self, asked: Aggregate, result: Type) -> str:
        """Far from zero, squares would drown the spread in noise. So an earlier release finds the centre."""
        return self._figure(replace(asked, type=result, parameters=tuple(map(self._centre, asked.arguments))))

    def _paired(self, asked: Aggregate) -> str:
        y, x = (cast(each, FLOAT8) if each.type.kind not in NUMBERS else each for each in asked.arguments)
        both = written("pair", "num_nulls({0}, {1}) = 0", (y, x), BOOL)

        def plain(function: str, value: Expr) -> str:
            arguments, kind = (filtered(value, both),), INT8 if function == "count" else FLOAT8
            return self._figure(Aggregate(function, arguments, kind, label=f"{function}({_label([value])})"))

        def moment(function: str) -> str:
            return self._moment(replace(asked, function=function, arguments=(x, y)), FLOAT8)

        match asked.function:
            case "regr_count":
                return plain("count", x)
            case "regr_avgx" | "regr_avgy":
                return plain("avg", x if asked.function == "regr_avgx" else y)
            case "regr_intercept":
                return f"{plain('avg', y)} - {moment('regr_slope')} * {plain('avg', x)}"
        return moment(asked.function)

    def _vector(self, call: pb.FuncCall) -> str:
        if not (elements := _elements(call.args[0])) or call.agg_distinct:
            raise Unsupported(
                "pgveil.vector_sum needs a vector of fixed length", hint="Write it as ARRAY[...]."
            )
        values = tuple(self._value(node, call) for node in elements)
        values = tuple(each if each.type.kind in NUMBERS else cast(each, FLOAT8) for each in values)
        asked = Aggregate("vector", values, FLOAT8, bounds=self._bounds(call), label="the vector's norm")
        return f"ARRAY[{', '.join(self._figure(replace(asked, position=at)) for at in range(len(values)))}]"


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
    if value.function.name == "cast" and value.arguments[0].type == BOOL:
        return Constant("0", INT4), Constant("1", INT4)
    results = value.arguments[: len(value.arguments) // 2 + 1] if value.function.name == "CASE" else ()
    return tuple(dict.fromkeys(results)) if all(isinstance(each, Constant) for each in results) else ()


def _label(values: tuple[Expr, ...] | list[Expr]) -> str:
    def one(value: Expr) -> str:
        if isinstance(value, Call) and value.function.name == "FILTER":
            value = value.arguments[0]
        names = ", ".join(dict.fromkeys(column.label for column in columns_in(value)))
        return "*" if value == _TRUE else names if isinstance(value, ColumnValue) else f"...{names}..."

    return ", ".join(map(one, values))
