"""The allow-list's functions of money, which is a count of its least unit.

The source's reader is in the C locale, and so takes that unit for a hundredth. The session's lc_monetary
says what it really is.
"""

from collections.abc import Iterator

from pgveil.rewriter.function import Form, Function
from pgveil.rewriter.plan import Constant
from pgveil.rewriter.scalar.signatures import define
from pgveil.rewriter.types import FLOATS, INT4, INTEGERS, STRINGS

CONVERT_MONEY = "convert money"
SESSION_DECIMALS = Constant("pg_catalog.scale(0::money::numeric)", INT4)

_MOST = "9.2233720368e16"  # In the C locale, with room for a float's rounding.


def money_functions() -> Iterator[Function]:
    for sign in "+-":
        yield define(sign, "money money", "money", only_if=_fits(f"{{0}}::numeric {sign} {{1}}::numeric"))
    yield define("/", "money money", "float8", only_if="{1}::numeric <> 0")
    for kind in (*INTEGERS, *FLOATS):
        for parameters, amount, number in ((f"money {kind}", "{0}", "{1}"), (f"{kind} money", "{1}", "{0}")):
            product = f"{amount}::numeric * {_exact(number, kind)}"
            fits = f"abs({product}) < {_MOST}" if kind in FLOATS else _fits(product)
            yield define("*", parameters, "money", only_if=fits)
        divisor = f"NULLIF({_exact('{1}', kind)}, 'NaN')"
        yield define("/", f"money {kind}", "money", only_if=f"abs({{0}}::numeric) < {_MOST} * abs({divisor})")


def money_casts() -> Iterator[Function]:
    """Between money and a number, the second argument is the session's number of decimals."""
    yield define(
        CONVERT_MONEY, "money int4", "numeric", sql=_shifted("{0}::numeric", "2 - {1}", "{1}"), fixed=(1,)
    )
    fits = f"abs({{0}}) < {_MOST} * 10::numeric ^ (2 - {{1}})"
    sql = f"{_shifted('{0}', '{1} - 2', '2')}::money"
    yield define(CONVERT_MONEY, "numeric int4", "money", only_if=fits, sql=sql, fixed=(1,))
    for target in STRINGS:
        yield define(Form.CAST, "money", target, sql=f"{{0}}::{target}")


def _shifted(number: str, places: str, decimals: str) -> str:
    return f"round({number} * 10::numeric ^ ({places}), {decimals})"


def _exact(number: str, kind: str) -> str:
    return f"{number}::float8::numeric" if kind in FLOATS else f"{number}::numeric"


def _fits(amount: str) -> str:
    return f"{amount} BETWEEN -92233720368547758.08 AND 92233720368547758.07"
