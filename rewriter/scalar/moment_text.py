"""Read text as a date or a timestamp, without failing.

Text is cast only once it matches `_ISO`, which nothing invalid does. Other spellings are first rewritten
towards that. So a mistake in the rewriting cannot cause an error.
"""

from pgveil.rewriter.function import Function
from pgveil.rewriter.plan import Constant
from pgveil.rewriter.scalar.guards import MAX_CAST_BYTES, pattern_literal, when
from pgveil.rewriter.types import TEXT

READ_MOMENT = "read moment"

# How 01/02/03 is read. The source's own DateStyle is fixed.
SESSION_ORDER = Constant("pg_catalog.right(pg_catalog.current_setting('DateStyle'), 3)", TEXT)
NO_ORDER = Constant("'none'", TEXT)  # Such text is not read.

# Each has a fixed offset, and so needs no file of zone data.
ZONES = """z zulu ut utc uct gmt bst wet cet cest met mest mez mesz eet eest wat eat sast ist idt pkt npt
    ict myt hkt pht jst kst awst acst acdt aest aedt nzst nzdt hst akst akdt pst pdt mst mdt cst cdt est edt
    ast adt nst ndt brt brst cot pet""".split()  # noqa: SIM905
_MONTHS = """january february march april may june july august september october november
    december""".split()  # noqa: SIM905
_WEEKDAY = "(sun|mon|tues?|wed(nes)?|weds|thu(rs?)?|fri|sat(ur)?)(day)?"

_MONTH_AND_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = f"(?!0000)([0-9]{{4}}-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_FRACTION = "([.][0-9]{1,12})?"
_MINUTES = f":[0-5]?[0-9](:[0-5]?[0-9]{_FRACTION})?"
_CLOCK = f"(t|,? +)(([01]?[0-9]|2[0-3])({_MINUTES}|:[0-5][0-9]:60)|24:00(:00)?)"
_COMPACT = f"(t| +)([01][0-9]|2[0-3])[0-5][0-9]([0-5][0-9]{_FRACTION})?(?!-)"
_HALF_DAY = f",? +(0?[0-9]|1[0-2]){_MINUTES} *[ap]m(?![-a-z])"
_OFFSET = "[-+]((0?[0-9]|1[0-5])(:[0-5][0-9]){0,2}|(0[0-9]|1[0-5])[0-5][0-9])"
_ZONE = f"{'|'.join(ZONES)}|{_OFFSET}|(utc|gmt)[-+](0?[0-9]|1[0-5])(:[0-5][0-9])?"
_MOMENT = f"{_DATE}(({_CLOCK}|{_COMPACT}|{_HALF_DAY}| )( *({_ZONE}))?|z)?|-?infinity|epoch"
# Without groups, `substring` gives the whole match.
_ISO = f"^[[:space:]]*({_MOMENT})[[:space:]]*$".replace("(", "(?:").replace("(?:?", "(?")

# While it is rewritten, # marks a month that was named, and = a date that is in order.
_NUMBER, _NAMED, _EITHER = "[0-9][0-9]?", "#[0-9][0-9]", "#?[0-9][0-9]?"
_LONG_YEAR, _ANY_YEAR = "[0-9]{4}", "[0-9]{4}|[0-9][0-9]?"


def read_moment(source: str, target: str) -> Function:
    """Its second argument is the order of day, month and year."""
    text, iso = 'lower({0} COLLATE "C")', pattern_literal(_ISO)
    valid = f"CASE WHEN {text} ~ {iso} THEN {text} ELSE substring({_towards_iso(text)} FROM {iso}) END"
    total = when(f"octet_length({{0}}) <= {MAX_CAST_BYTES}", f"{valid}::{target}")
    # On public rows the source reads what is left, or fails. A year in full leaves it no wrong order.
    rest = f"CASE WHEN {text} ~ {pattern_literal(_LONG_YEAR)} THEN {text} ELSE {_towards_iso(text)} END"
    return Function(READ_MOMENT, (source, "text"), target, f"COALESCE({total}, {rest}::{target})", total)


def _towards_iso(text: str) -> str:
    text = f"translate({text}, '#=', '!!')"
    for pattern, replacement in (
        (pattern_literal(f"^[[:space:]]*({_WEEKDAY}[ ,]+)?"), ""),
        # As in Mar 09 10:00:00 UTC 2024.
        (
            pattern_literal("^([a-z]+ +[0-9]+|[0-9]+ [a-z]+) ([0-9]+:[^ ]+(?: [^ ]+)?) ([0-9]{4})"),
            r"\1 \3 \2",
        ),
    ):
        text = _replace(text, pattern, replacement)
    for number, month in enumerate(_MONTHS, 1):
        for name in dict.fromkeys((month, *(["sept"] if number == 9 else []), month[:3])):
            text = f"replace({text}, '{name}', '#{number:02}')"
    for pattern, replacement in _reorderings():
        text = _replace(text, pattern, replacement)
    text = _replace(text, pattern_literal("([-=])([0-9])(?![0-9])"), r"\10\2", "g")  # Pad with a 0.
    text = _replace(text, pattern_literal("^=([0-6][0-9]-)"), r"20\1")
    text = _replace(text, pattern_literal("^=([7-9][0-9]-)"), r"19\1")
    return f"translate({text}, '=#', '')"


def _reorderings() -> list[tuple[str, str]]:
    """A year in full or a named month settles the order. Otherwise the second argument does."""

    def by_order(patterns: dict[str, str], otherwise: str) -> str:
        arms = " ".join(f"WHEN '{order}' THEN {pattern}" for order, pattern in patterns.items())
        return f"CASE {{1}} {arms} ELSE {otherwise} END"

    month_first = {
        "MDY": _fields(_EITHER, _NUMBER, _ANY_YEAR),
        "DMY": _fields(_NAMED, _NUMBER, _ANY_YEAR),
    }
    day_first = {
        "DMY": _fields(_NUMBER, _EITHER, _ANY_YEAR),
        "MDY": _fields(_NUMBER, _NAMED, _ANY_YEAR),
    }
    year_first = {"YMD": _fields(_ANY_YEAR, _EITHER, _NUMBER)}
    return [
        (by_order(year_first, _fields(_LONG_YEAR, _EITHER, _NUMBER)), r"=\1-\2-\3"),
        (by_order(month_first, _fields(_NAMED, _NUMBER, _LONG_YEAR)), r"=\3-\1-\2"),
        (by_order(day_first, _fields(_NUMBER, _NAMED, _LONG_YEAR)), r"=\3-\2-\1"),
        (pattern_literal("^([0-9]{4}|[0-9]{2})([0-9]{2})([0-9]{2})(?![0-9])"), r"=\1-\2-\3"),
    ]


def _fields(first: str, second: str, third: str) -> str:
    """Three fields, with the same separator twice, or none around a named month."""
    alike = "|".join(f"[#0-9]+{each}[#0-9]+{each}[0-9]" for each in ("-", "/", "[.]", "[ ,]+"))
    between = "(?:[-/., ]+|(?=#)|(?<=#..))"
    return pattern_literal(
        f"^(?={alike}|[0-9]+#[0-9]+)({first}){between}({second}){between}({third})(?![0-9])"
    )


def _replace(text: str, pattern: str, replacement: str, flags: str = "") -> str:
    escaped = replacement.replace("\\", "\\\\")
    return f"regexp_replace({text}, {pattern}, E'{escaped}', '{flags}')"
