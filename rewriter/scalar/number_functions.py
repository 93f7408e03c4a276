"""The allow-list's arithmetic and mathematics."""

from collections.abc import Iterator
from itertools import product

from pgveil.rewriter.function import Function, Guard
from pgveil.rewriter.scalar.guards import (
    EXPONENTS,
    MAX_EXACT_EXPONENT,
    addable,
    divisor,
    few_digits,
    fit_float,
    fit_integer,
    float_product_fits,
    modest,
    not_finite,
    power_exponent,
    real_power,
    tame,
    when,
)
from pgveil.rewriter.scalar.signatures import CONSTANTS_ONLY, define
from pgveil.rewriter.types import FLOATS, INTEGERS, NUMBERS

_WIDER = {"int2": "int4", "int4": "int8", "int8": "numeric"}
_LOGARITHMS = ("ln", "log", "log10")
_POWERS = ("^", "power", "pow")


def number_functions() -> Iterator[Function]:
    for family in (_integers, _numerics, _floats, _float_powers, _numeric_powers, _buckets):
        yield from family()


def _integers() -> Iterator[Function]:
    for left, right in product(INTEGERS, INTEGERS):
        both, result = f"{left} {right}", max(left, right)
        wide = f"{{0}}::{_WIDER[result]}"
        for name in "+-*":
            yield define(name, both, result, fit_integer(f"{wide} {name} {{1}}", result), guard=Guard.CLAMP)
        quotient = f"div({wide}, NULLIF({{1}}, 0))" if result == "int8" else f"{wide} / NULLIF({{1}}, 0)"
        yield define("/", both, result, fit_integer(quotient, result), guard=Guard.CLAMP)
    for kind in INTEGERS:
        for name in ("%", "mod"):
            yield define(name, f"{kind} {kind}", kind, "{0} % NULLIF({1}, 0)", guard=Guard.CLAMP)
        for name in ("-", "abs"):
            yield define(
                name, kind, kind, fit_integer(f"{name}({{0}}::{_WIDER[kind]})", kind), guard=Guard.CLAMP
            )
    for kind in NUMBERS:
        yield define("+", kind, kind)


def _numerics() -> Iterator[Function]:
    one, both = modest("{0}"), f"{modest('{0}')} AND {modest('{1}')}"
    for name in "+-*":
        yield define(name, "numeric numeric", "numeric", only_if=both, guard=Guard.OVERFLOW)
    for name, operator in (("/", "/"), ("%", "%"), ("mod", "%")):
        yield define(
            name, "numeric numeric", "numeric", when(one, f"{{0}} {operator} {divisor('{0}', '{1}')}")
        )
    yield define("div", "numeric numeric", "numeric", when(one, f"div({{0}}, {divisor('{0}', '{1}')})"))
    yield define("sqrt", "numeric", "numeric", only_if=f"{one} AND {{0}} >= 0")
    for name in ("-", "abs", "sign"):
        yield define(name, "numeric", "numeric")
    for name in ("round", "trunc", "floor", "ceil", "ceiling"):
        yield define(name, "numeric", "numeric", only_if=one, guard=Guard.OVERFLOW)
    for name in ("round", "trunc"):
        yield define(name, "numeric int4", "numeric", only_if=one, guard=Guard.OVERFLOW, fixed=(1,))


def _floats() -> Iterator[Function]:
    for left, right in product(FLOATS, FLOATS):
        both, a, b = f"{left} {right}", "{0}::float8", "{1}::float8"
        results = {"+": f"{a} + {b}", "-": f"{a} - {b}", "*": f"{a} * {b}", "/": f"{a} / {divisor(a, b)}"}
        guards = dict.fromkeys("+-", f"{addable(a)} AND {addable(b)}")
        guards |= {"*": float_product_fits(a, "+", b), "/": float_product_fits(a, "-", b)}
        for name, result in results.items():
            if "float8" in (left, right):
                yield define(name, both, "float8", when(guards[name], result))
            else:  # float8 holds any result of two float4s, and rounding twice changes none.
                yield define(name, both, "float4", fit_float(result, "float4"))
    for name, kind in product(("-", "abs"), FLOATS):
        yield define(name, kind, kind)
    for name in ("round", "trunc", "floor", "ceil", "ceiling", "sign"):
        yield define(name, "float8", "float8")


def _float_powers() -> Iterator[Function]:
    least, most = EXPONENTS
    yield define("pi", "", "float8", CONSTANTS_ONLY)
    yield define("sqrt", "float8", "float8", only_if="{0} >= 0")
    yield define("cbrt", "float8", "float8")
    yield define(
        "exp", "float8", "float8", only_if=f"{{0}} BETWEEN {least} AND {most} OR {not_finite('{0}')}"
    )
    for name in _LOGARITHMS:
        yield define(name, "float8", "float8", only_if="{0} > 0")
    fits = f"{power_exponent('{0}', '{1}')} BETWEEN {least} AND {most} OR {not_finite('{1}')}"
    for name in _POWERS:
        yield define(name, "float8 float8", "float8", only_if=f"{real_power('{0}', '{1}')} AND ({fits})")


def _numeric_powers() -> Iterator[Function]:
    """With very many digits the exact ones take long enough to time. Those go through float8."""
    a, b = "{0}::float8", "{1}::float8"
    one, both = few_digits("{0}"), f"{few_digits('{0}')} AND {few_digits('{1}')}"

    def either(is_quick: str, exact: str, near: str) -> str:
        return f"CASE WHEN {is_quick} THEN {exact} ELSE {near}::numeric END"

    def bounded(exponent: str, is_short: str, exact: str, near: str) -> str:
        least, most = EXPONENTS
        value = either(f"{is_short} AND abs({exponent}) <= {MAX_EXACT_EXPONENT}", exact, near)
        return f"CASE WHEN {exponent} < {least} THEN 0 WHEN {exponent} <= {most} THEN {value} END"

    yield define("exp", "numeric", "numeric", when(tame("{0}"), bounded("{0}", one, "exp({0})", f"exp({a})")))
    positive = f"{tame('{0}')} AND {{0}} > 0"
    for name in _LOGARITHMS:
        yield define(
            name, "numeric", "numeric", when(positive, either(one, f"{name}({{0}})", f"{name}({a})"))
        )
    quotient = either(both, "log(NULLIF({0}, 1), {1})", f"(ln({b}) / NULLIF(ln({a}), 0))")
    yield define(
        "log", "numeric numeric", "numeric", when(f"{positive} AND {tame('{1}')} AND {{1}} > 0", quotient)
    )
    power = bounded(power_exponent(a, b), both, "power({0}, {1})", f"power({a}, {b})")
    exact_parity = "abs({1}) < 1e15"
    for name in _POWERS:
        total = when(
            f"{tame('{0}')} AND {tame('{1}')} AND {exact_parity}", when(real_power("{0}", "{1}"), power)
        )
        yield define(name, "numeric numeric", "numeric", total)


def _buckets() -> Iterator[Function]:
    # The bucket above the last needs a number too.
    countable = "{0} <> 'NaN' AND {3} < 2147483647"
    all_modest = " AND ".join(map(modest, ("{0}", "{1}", "{2}")))
    for kind, fits in (("numeric", all_modest), ("float8", f"{addable('{1}')} AND {addable('{2}')}")):
        parameters = f"{kind} {kind} {kind} int4"
        yield define("width_bucket", parameters, "int4", only_if=f"{countable} AND {fits}", fixed=(1, 2, 3))
    for kind in NUMBERS:
        yield define("width_bucket", f"{kind} {kind}[]", "int4", fixed=(1,))
