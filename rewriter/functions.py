"""The allow-list: every operator, function and cast that may run on private rows, each with its guard.

Where PostgreSQL has an overload that could win against ours, it is listed too, for constants only.
Otherwise we would pick a different one than PostgreSQL does.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from pgveil.rewriter.guards import (
    addable,
    divisor,
    fit_float,
    fit_integer,
    float_product_fits,
    in_calendar,
    modest,
    shift_fits,
    short,
    spelt_as,
    subtractable,
    when,
)
from pgveil.rewriter.plan import Function
from pgveil.rewriter.types import FLOATS, INTEGERS, MOMENTS, NUMBERS, STRINGS

COMPARISONS = ("=", "<>", "<", "<=", ">", ">=")
PATTERN_MATCHES = ("~~", "!~~", "~~*", "!~~*")

_SAFE = ""
_CONSTANTS_ONLY = None
_WIDER = {"int2": "int4", "int4": "int8", "int8": "numeric"}
_TIMESTAMPS = ("timestamp", "timestamptz")


def _define(
    name: str,
    parameters: str,
    result: str,
    total: str | None = _SAFE,
    *,
    only_if: str = "",
    sql: str = "",
    fixed: tuple[int, ...] = (),
) -> Function:
    """`total` is a template that replaces the call; `only_if` is a condition to put around it."""
    kinds = tuple(parameters.split())
    if not sql and name[0].isalpha():
        sql = f"pg_catalog.{name}({', '.join(f'{{{at}}}' for at in range(len(kinds)))})"
    sql = sql or (f"{{0}} {name} {{1}}" if len(kinds) == 2 else f"{name} {{0}}")
    if total == _SAFE:
        total = when(only_if, sql) if only_if else sql
    return Function(name, kinds, result, sql, total, fixed)


def _comparisons() -> Iterator[Function]:
    alone = ("numeric", "text", "bpchar", "bool", "uuid", "time", "interval", "enum")
    for name, family in product(COMPARISONS, (INTEGERS, FLOATS, MOMENTS, *((kind,) for kind in alone))):
        for left, right in product(family, family):
            yield _define(name, f"{left} {right}", "bool")


def _integers() -> Iterator[Function]:
    for left, right in product(INTEGERS, INTEGERS):
        both, result = f"{left} {right}", max(left, right)
        wide = f"{{0}}::{_WIDER[result]}"
        for name in "+-*":
            yield _define(name, both, result, fit_integer(f"{wide} {name} {{1}}", result))
        quotient = f"div({wide}, NULLIF({{1}}, 0))" if result == "int8" else f"{wide} / NULLIF({{1}}, 0)"
        yield _define("/", both, result, fit_integer(quotient, result))
    for kind in INTEGERS:
        for name in ("%", "mod"):
            yield _define(name, f"{kind} {kind}", kind, "{0} % NULLIF({1}, 0)")
        for name in ("-", "abs"):
            yield _define(name, kind, kind, fit_integer(f"{name}({{0}}::{_WIDER[kind]})", kind))
    for kind in NUMBERS:
        yield _define("+", kind, kind)


def _numerics() -> Iterator[Function]:
    one, both = modest("{0}"), f"{modest('{0}')} AND {modest('{1}')}"
    for name in "+-*":
        yield _define(name, "numeric numeric", "numeric", only_if=both)
    for name, operator in (("/", "/"), ("%", "%"), ("mod", "%")):
        yield _define(
            name, "numeric numeric", "numeric", when(one, f"{{0}} {operator} {divisor('{0}', '{1}')}")
        )
    for name in ("-", "abs", "sign"):
        yield _define(name, "numeric", "numeric")
    for name in ("round", "trunc", "floor", "ceil", "ceiling"):
        yield _define(name, "numeric", "numeric", only_if=one)
    for name in ("round", "trunc"):
        yield _define(name, "numeric int4", "numeric", only_if=one, fixed=(1,))


def _floats() -> Iterator[Function]:
    for left, right in product(FLOATS, FLOATS):
        both, a, b = f"{left} {right}", "{0}::float8", "{1}::float8"
        results = {"+": f"{a} + {b}", "-": f"{a} - {b}", "*": f"{a} * {b}", "/": f"{a} / {divisor(a, b)}"}
        guards = dict.fromkeys("+-", f"{addable(a)} AND {addable(b)}")
        guards |= {"*": float_product_fits(a, "+", b), "/": float_product_fits(a, "-", b)}
        for name, result in results.items():
            if "float8" in (left, right):
                yield _define(name, both, "float8", when(guards[name], result))
            else:  # float8 holds any result of two float4s, and rounding twice changes none.
                yield _define(name, both, "float4", fit_float(result, "float4"))
    for name, kind in product(("-", "abs"), FLOATS):
        yield _define(name, kind, kind)
    for name in ("round", "trunc", "floor", "ceil", "ceiling", "sign"):
        yield _define(name, "float8", "float8")


def _strings() -> Iterator[Function]:
    for name, kind in product(PATTERN_MATCHES, ("text", "bpchar")):
        # ILIKE makes a lower-case copy.
        yield _define(name, f"{kind} text", "bool", only_if=short("{0}") if "*" in name else "", fixed=(1,))
    yield _define("like_escape", "text text", "text", _CONSTANTS_ONLY)
    yield _define("||", "text text", "text", only_if=short("{0}", "{1}"))
    for name in ("lower", "upper", "btrim", "ltrim", "rtrim"):
        yield _define(name, "text", "text", only_if=short("{0}"))
    for name, kind in product(("length", "char_length", "character_length"), ("text", "bpchar")):
        yield _define(name, kind, "int4")
    for name in ("left", "right", "substr", "substring"):
        yield _define(name, "text int4", "text")
    for name in ("substr", "substring"):
        yield _define(name, "text int4 int4", "text", only_if="{2} >= 0")
    yield _define("substring", "text text", "text", _CONSTANTS_ONLY)
    yield _define("substring", "text text text", "text", _CONSTANTS_ONLY)


def _date_arithmetic() -> Iterator[Function]:
    for sign, (date, days) in (("+", "01"), ("+", "10"), ("-", "01")):
        day = f"({{{date}}} - date '2000-01-01')::int8 {sign} {{{days}}}"
        fits = f"CASE WHEN isfinite({{{date}}}) THEN {day} BETWEEN -2451545 AND 2145031948 ELSE true END"
        yield _define(sign, "date int4" if date == "0" else "int4 date", "date", only_if=fits)
    yield _define("-", "date date", "int4", only_if="isfinite({0}) AND isfinite({1})")
    for kind in MOMENTS:
        result = "timestamp" if kind == "date" else kind
        for sign in "+-":
            yield _define(sign, f"{kind} interval", result, only_if=shift_fits("{0}", sign, "{1}"))
        yield _define("+", f"interval {kind}", result, only_if=shift_fits("{1}", "+", "{0}"))
    for kind in _TIMESTAMPS:
        yield _define("-", f"{kind} {kind}", "interval", only_if=subtractable("{0}", "{1}"))
        yield _define("age", f"{kind} {kind}", "interval", only_if=subtractable("{0}", "{1}"))
        yield _define("age", kind, "interval", only_if=subtractable("{0}", "current_date"))
    for name, parameters, result in (
        *(("+", pair, "timestamp") for pair in ("date time", "time date")),
        *(("+", pair, "time") for pair in ("time interval", "interval time")),
        *((name, "interval interval", "interval") for name in "+-"),
        *(("*", pair, "interval") for pair in ("interval float8", "float8 interval")),
        *(("/", "interval float8", "interval"), ("-", "interval", "interval")),
        *(("-", "time time", "interval"), ("-", "time interval", "time")),
    ):
        yield _define(name, parameters, result, _CONSTANTS_ONLY)


def _calendar() -> Iterator[Function]:
    for kind in (*MOMENTS, "time", "interval"):
        yield _define("extract", f"text {kind}", "numeric", fixed=(0,))
        in_range = in_calendar("{1}") if kind == "date" else ""  # This one goes through a timestamp.
        yield _define("date_part", f"text {kind}", "float8", only_if=in_range, fixed=(0,))
    for kind, other in (_TIMESTAMPS, _TIMESTAMPS[::-1]):
        yield _define("date_trunc", f"text {kind}", kind, only_if=in_calendar("{1}"), fixed=(0,))
        yield _define("timezone", f"text {kind}", other, only_if=in_calendar("{1}"), fixed=(0,))
        yield _define("to_char", f"{kind} text", "text", only_if=in_calendar("{0}"), fixed=(1,))
    yield _define("date_trunc", "text interval", "interval", _CONSTANTS_ONLY)
    for name in ("now", "transaction_timestamp"):
        yield _define(name, "", "timestamptz", _CONSTANTS_ONLY)
    yield _define("to_date", "text text", "date", _CONSTANTS_ONLY)
    yield _define("to_timestamp", "text text", "timestamptz", _CONSTANTS_ONLY)
    yield _define("to_timestamp", "float8", "timestamptz", _CONSTANTS_ONLY)
    yield _define("make_date", "int4 int4 int4", "date", _CONSTANTS_ONLY)


def _cast(source: str, target: str, total: str = _SAFE, *, only_if: str = "") -> Function:
    return _define("cast", source, target, total, only_if=only_if, sql=f"{{0}}::{target}")


def _number_casts() -> Iterator[Function]:
    for source, target in product(NUMBERS, NUMBERS):
        if target in INTEGERS and NUMBERS.index(source) > NUMBERS.index(target):
            value = "{0}::float8" if source in FLOATS else "{0}"
            yield _cast(source, target, fit_integer(value, target, "" if source in INTEGERS else "round"))
        elif target in FLOATS and source in ("numeric", "float8") and source != target:
            yield _cast(source, target, fit_float("{0}", target))
        else:
            yield _cast(source, target)
    yield from (_cast("bool", "int4"), _cast("int4", "bool"))


def _other_casts() -> Iterator[Function]:
    for source, target in product(MOMENTS, MOMENTS):
        yield _cast(source, target, only_if=in_calendar("{0}"))
    for source in _TIMESTAMPS:
        yield _cast(source, "time", only_if=in_calendar("{0}"))
    for source, target in product((*STRINGS, *INTEGERS, "numeric", "bool", "uuid"), STRINGS):
        yield _cast(source, target)
    for target in STRINGS:
        yield _cast("enum", target, f"textin(enum_out({{0}}))::{target}")  # Not through a steward's cast.
    whole, decimal = (
        spelt_as("{0}", "[0-9]+"),
        spelt_as("{0}", "([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9][0-9]?)?"),
    )
    for source in STRINGS:
        for target in INTEGERS:
            yield _cast(source, target, fit_integer(when(whole, "{0}::numeric"), target))
        for target in ("numeric", "float8"):
            yield _cast(source, target, only_if=decimal)


def _by_name(*families: Iterator[Function]) -> dict[str, list[Function]]:
    overloads = defaultdict(list)
    for family in families:
        for function in family:
            overloads[function.name].append(function)
    return dict(overloads)


FUNCTIONS = _by_name(
    _comparisons(), _integers(), _numerics(), _floats(), _strings(), _date_arithmetic(), _calendar()
)
CASTS = {(cast.parameters[0], cast.result): cast for cast in (*_number_casts(), *_other_casts())}
