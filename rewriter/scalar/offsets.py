"""Which offsets a RANGE frame may have. PostgreSQL objects to one only once a row needs it."""

import re
from decimal import Decimal

from pgveil.model.errors import ClientError, TooLarge
from pgveil.rewriter.scalar.guards import MAX_NUMERIC_DIGITS

FRAME_OFFSET = "frame offset"
MAX_OFFSET_YEARS = 500  # The calendar has that much room on both sides.

# In an interval as PostgreSQL prints it: what follows each number, and how many of those make a year.
_PER_YEAR = {b" year": 1, b" mon": 12, b" day": 365, b":": 8760}


def check_offset(value: bytes | None, kind: str) -> None:
    if value is None:
        raise ClientError("frame offset must not be null", hint="Give it a value.", sqlstate="22004")
    if value == b"NaN" or re.search(rb"(?<!e)-", value):
        raise ClientError(
            "invalid preceding or following size in window function",
            hint="Give an offset with no negative part.",
            sqlstate="22013",
        )
    if kind == "interval":
        counts = ((re.search(rb"([0-9]+)" + unit, value), per_year) for unit, per_year in _PER_YEAR.items())
        years = sum(int(count[1]) / per_year for count, per_year in counts if count)
        is_huge = years > MAX_OFFSET_YEARS or value == b"infinity"
    else:
        is_huge = Decimal(value.decode()) >= Decimal(10) ** MAX_NUMERIC_DIGITS
    if is_huge:
        raise TooLarge("the offset of this frame is too large", hint="Use UNBOUNDED.")
