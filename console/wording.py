"""How numbers, times and other people's text are written."""

import re
from datetime import UTC, datetime
from decimal import ROUND_CEILING, Context, Decimal

# Control characters, and those that would make text read in another order than it has.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def number(value: Decimal | float) -> str:
    """Three digits, rounded up: a privacy loss must not look smaller than it is."""
    rounded = Context(prec=3, rounding=ROUND_CEILING).normalize(Decimal(str(value)))
    return f"{rounded:,f}" if -5 < rounded.adjusted() < 6 else f"{rounded:e}".replace("+", "")


def setting(value: Decimal) -> str:
    """In full, as the steward chose it."""
    return f"{float(value):.12g}".replace("e-0", "e-").replace("+", "")


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{int(100 * share + 1e-9):,}%"


def moment(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def day(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
