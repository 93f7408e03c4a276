"""How numbers, times and other people's text are written."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import MAX_PREC, ROUND_CEILING, Context, Decimal

# Control characters, and those that would make text read in another order than it has.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def rounded_up(value: Decimal | float) -> Decimal:
    """To three digits: a privacy loss must not look smaller than it is."""
    return Context(prec=3, rounding=ROUND_CEILING).normalize(Decimal(str(value)))


def number(value: Decimal | float) -> str:
    return exact(rounded_up(value), plain_digits=6)


def exact(value: Decimal | float, plain_digits: int = 30) -> str:
    """With every digit, as the steward chose it."""
    value = Context(prec=MAX_PREC).normalize(Decimal(str(value)))
    return f"{value:,f}" if -5 < value.adjusted() < plain_digits else f"{value:e}".replace("+", "")


def setting(value: Decimal | float) -> str:
    return exact(value, plain_digits=12)


def period_length(months: int) -> str:
    return {1: "month", 3: "quarter", 12: "year"}.get(months, f"period of {months} months")


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{int(100 * share + 1e-9):,}%"


def moment(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def day(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listing(items: Iterable[str], most: int = 12) -> str:
    """As in "a, b and c", or "a, b and 5 more"."""
    *first, last = every = list(items)
    if len(every) > most:
        first, last = every[:most], f"{len(every) - most:,} more"
    return f"{', '.join(first)} and {last}" if first else last


def sentence(text: str) -> str:
    """Of one of PostgreSQL's messages, which have no capital and no full stop."""
    starts_with_name = re.match(r"\w*[_(.]\w", text)
    return f"{text if starts_with_name else text[:1].upper() + text[1:]}".removesuffix(".") + "."
