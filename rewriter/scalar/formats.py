"""to_date, to_timestamp and to_number, whose guards depend on the format.

A format is turned into a regular expression that matches only text on which PostgreSQL cannot fail.
PostgreSQL then reads that text itself, so a mistake here can give a NULL, but no other value.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from pgveil.model.errors import Unsupported
from pgveil.rewriter.plan import Call, Constant, Values
from pgveil.rewriter.scalar.guards import MAX_CAST_BYTES, pattern_literal, when
from pgveil.rewriter.scalar.signatures import BY_FORMAT

MAX_FORMAT_BYTES = 100
# Text that each function reads under any format, and so serves to try one.
ALWAYS_READ = {"to_date": "''", "to_timestamp": "''", "to_number": "'00'"}

_MONTHS = """january february march april may june july august september october november
    december""".split()  # noqa: SIM905
_WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")

# The digits of each field: the most that it takes, and its values when it has as many. PostgreSQL takes
# a month or a day of 0 for a missing one.
_NUMBERS = {
    "YYYY": (4, "[0-9]{4}"),
    "YY": (2, "[0-9]{2}"),
    "MM": (2, "0[0-9]|1[0-2]"),
    "DD": (2, "[0-2][0-9]|3[01]"),
    "HH24": (2, "[01][0-9]|2[0-3]"),
    "HH12": (2, "0[1-9]|1[0-2]"),
    "MI": (2, "[0-5][0-9]"),
    "SS": (2, "[0-5][0-9]"),
    "MS": (3, "[0-9]{3}"),
    "US": (6, "[0-9]{6}"),
    **{f"FF{digits}": (digits, f"[0-9]{{{digits}}}") for digits in range(1, 7)},
    "TZH": (2, "0[0-9]|1[0-5]"),
    "TZM": (2, "[0-5][0-9]"),
}
_WORDS = {
    "DAY": "|".join(_WEEKDAYS),
    "DY": "|".join(name[:3] for name in _WEEKDAYS),
    "AM": "[ap]m",
}
# Fields that say the same thing may not come twice.
_MEANINGS = {"YY": "YYYY", "MON": "MM", "MONTH": "MM", "DY": "DAY", "HH12": "HH24", "US": "MS"}
_MEANINGS |= {f"FF{digits}": "MS" for digits in range(1, 7)}
_SYNONYMS = {"HH": "HH12", "PM": "AM"}
_FIELDS = [*_NUMBERS, *_WORDS, *_SYNONYMS, "MON", "MONTH"]
_SPELLINGS = {spelling for name in _FIELDS for spelling in (name, name.lower())} | {
    "Mon",
    "Month",
    "Dy",
    "Day",
}
_FIELD = re.compile(f"(FM|fm)?({'|'.join(sorted(_SPELLINGS, key=len, reverse=True))})")
_GAP = re.compile(r' ?(?P<word>"[A-Za-z]+"|Z$) ?|[-/.,:;_ ]{0,4}')
# These begin like a field above, but are others.
_OTHER_FIELDS = re.compile("(?i)DDD|SSSS|YYY(?!Y)")

_LEAP_YY = "[02468][048]|[13579][26]"
_LEAP_YYYY = f"[0-9]{{2}}(0[48]|[2468][048]|[13579][26])|({_LEAP_YY})00"
# The same without their leading zeros.
_SHORT_LEAP_YEARS = {"YYYY": "[0-9]?(0[48]|[2468][048]|[13579][26])|[48]00|[048]", "YY": "[048]"}
# Every day of the calendar is in one of these: its months, its days, and whether it needs a leap year.
_DAYS = (
    (range(1, 13), "[01][0-9]|2[0-8]", False),
    ((1, *range(3, 13)), "29|30", False),
    ((1, 3, 5, 7, 8, 10, 12), "31", False),
    ((2,), "29", True),
)

_NUMBER_FORMAT = re.compile(
    r"(?i)(FM)?(?P<currency>\$?)(?P<sign>S)?(?P<whole>[90][90,]*)(?P<point>\.[90]*)?%?(?(sign)|(MI|PR|S)?)"
)


def guarded_template(call: Call, values: Values) -> str | None:
    """The function's `total`, completed for the format that it is called with."""
    function = call.function
    if function.total != BY_FORMAT:
        return function.total
    written = call.arguments[1]
    assert isinstance(written, Constant)
    value = values[written]
    return function.sql if value is None else reading(function.name, function.sql, value)


@lru_cache(maxsize=256)
def reading(name: str, sql: str, written: bytes) -> str:
    """A template that gives NULL where `sql` could fail."""
    text = written.decode("latin-1")
    pattern = _number_pattern(text) if name == "to_number" else _moment_pattern(text)
    matches = f'{{0}} COLLATE "C" ~* {pattern_literal(pattern)}'
    return when(when(f"octet_length({{0}}) <= {MAX_CAST_BYTES}", matches), sql)


def _number_pattern(written: str) -> str:
    """PostgreSQL fails if it reads no digit, or more before the point than the format has.

    A $ passes over any one character. So does each 9, after a space and a sign if they are there.
    """
    if len(written) > MAX_FORMAT_BYTES or not (parts := _NUMBER_FORMAT.fullmatch(written)):
        raise Unsupported(
            "this format for to_number is not supported on private rows",
            hint="Use FM, a leading $, 9, 0, commas, one point, S, MI and PR. "
            "Write G as a comma, and D as a point.",
        )
    digits, other = len(parts["whole"].replace(",", "")), "[^0-9.]"
    currency = other if parts["currency"] else ""
    start = f"{currency}({other}{{0,{digits - 1}}}| {{0,{2 * digits - 1}}}[-+]?)"
    if not parts["point"]:
        return f"^{start}[0-9]"
    fraction_only = "|[.][0-9].*" if len(parts["point"]) > 1 else ""
    return f"^{start}(([0-9]{other}*){{1,{digits}}}([.].*)?{fraction_only})$"


def _moment_pattern(written: str) -> str:
    fields, gaps = _parse(written)
    alternatives = []
    for months, days, is_leap in _DAYS:
        values = {"DD": days, "MM": "|".join(f"{month:02}" for month in months)}
        values["MM"] += "|00" if len(months) == len(_MONTHS) else ""
        values["MONTH"] = "|".join(_MONTHS[month - 1] for month in months)
        values["MON"] = "|".join(_MONTHS[month - 1][:3] for month in months)
        if is_leap:
            values |= {"YYYY": _LEAP_YYYY, "YY": _LEAP_YY}
        alternatives.append(_sequence(fields, gaps, values))
    return f"^({'|'.join(dict.fromkeys(alternatives))})$"


def _parse(written: str) -> tuple[list[tuple[str, bool]], list[re.Match[str]]]:
    """Each field with whether it has FM, and what follows each."""
    fields, gaps, at = [], [], 0
    while at < len(written) and (field := _FIELD.match(written, at)):
        gap = _GAP.match(written, field.end())
        assert gap is not None
        if _OTHER_FIELDS.match(written, field.start(2)):
            raise _unsupported_moment()
        fields.append((_SYNONYMS.get(field[2].upper(), field[2].upper()), bool(field[1])))
        gaps.append(gap)
        at = gap.end()
    names = [name for name, _ in fields]
    meanings = {_MEANINGS.get(name, name) for name in names}
    has_hour_first = "AM" not in names or "HH24" in {
        _MEANINGS.get(name, name) for name in names[: names.index("AM")]
    }
    if (
        not fields
        or at < len(written)
        or at > MAX_FORMAT_BYTES
        or len(meanings) < len(names)
        or not has_hour_first
    ):
        raise _unsupported_moment()
    return fields, gaps


def _sequence(
    fields: Sequence[tuple[str, bool]], gaps: Sequence[re.Match[str]], values: Mapping[str, str]
) -> str:
    """The text may end after any field, and what follows the last is ignored."""
    names = [name for name, _ in fields]
    if "AM" in names:
        values = {**values, "HH24": _NUMBERS["HH12"][1]}
    rest = "([^0-9].*)?"
    for at in reversed(range(len(fields))):
        (name, has_fm), gap = fields[at], gaps[at]
        follower = names[at + 1] if at + 1 < len(names) else None
        between_numbers = name in _NUMBERS and follower in _NUMBERS
        if follower:
            rest = (
                f"({_gap(gap, between_numbers and follower != 'TZH' and (has_fm or bool(gap[0])))}{rest}| *)"
            )
        # A number takes all the digits that there are, unless another must follow at once.
        is_fixed = between_numbers and not gap[0] and not has_fm
        if between_numbers and not gap[0] and has_fm:
            raise _unsupported_moment()
        rest = f"({_field(name, values, is_fixed)}){rest}"
    return f" *{rest}"


def _field(name: str, values: Mapping[str, str], is_fixed: bool) -> str:
    if name not in _NUMBERS:
        return values.get(name) or _WORDS[name]
    width, usual = _NUMBERS[name]
    pattern = values.get(name, usual)
    if not is_fixed and pattern != usual and name in _SHORT_LEAP_YEARS:
        pattern += f"|{_SHORT_LEAP_YEARS[name]}"
    elif not is_fixed and usual == f"[0-9]{{{width}}}":
        pattern = f"[0-9]{{1,{width}}}"
    elif not is_fixed:
        pattern += "".join(f"|{digit}" for digit in range(10) if re.fullmatch(pattern, f"0{digit}"))
    if not is_fixed and name == "YY":  # It takes a year in full too.
        pattern += f"|{values.get('YYYY', _NUMBERS['YYYY'][1])}"
    return f"[-+]({pattern})" if name == "TZH" else pattern


def _gap(gap: re.Match[str], is_needed: bool) -> str:
    """Each separator of the format passes over any one separator, or none. A letter passes over anything."""
    if gap["word"]:
        return "[t ]" if gap[0] == '"T"' else gap[0].replace('"', "")
    return f" *[-/.,:;_ ]{{{int(is_needed)},{len(gap[0])}}} *"


def _unsupported_moment() -> Unsupported:
    return Unsupported(
        "this format for to_date or to_timestamp is not supported on private rows",
        hint="Use YYYY, YY, MM, Mon, Month, DD, Dy, Day, HH24, HH12, MI, SS, MS, US, FF1 to FF6, AM, "
        "TZH and TZM, "
        'each once, with separators or quoted letters such as "T" between them.',
    )
