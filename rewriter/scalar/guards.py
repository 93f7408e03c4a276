"""Pieces of SQL that keep an expression from failing, whatever is stored.

Even a hidden error would tell that some row reached it. So where PostgreSQL would raise, these give NULL.
Every test in a guard must itself be unable to fail: PostgreSQL evaluates AND and OR in any order.
The planner evaluates a part that has only constants at once, unless its CASE arm is plainly dead.
"""

_INTEGER_BITS = {"int2": 15, "int4": 31, "int8": 63}
_FLOAT_RANGES = {"float4": ("1.5e-45", "3.4028234e38"), "float8": ("5e-324", "1.7976931348623157e308")}

_NAN = "'NaN'"

MAX_TEXT_BYTES = 2**20  # That a function may copy.
MAX_VALUE_BYTES = 3 * MAX_TEXT_BYTES  # That it may give, since `upper` can triple a text.
MAX_STRING_BYTES = 10_000  # In a constant or a group key.
MAX_NUMERIC_DIGITS = 1000
MAX_EXACT_DIGITS = 60  # On each side of the point, for an exact power or logarithm.
MAX_EXACT_EXPONENT = 140  # A power of e with about as many digits.
MAX_PADDED_LENGTH = 1000
MAX_CAST_BYTES = 1000  # In text that is read as another type.
MAX_FIXED_BYTES = 1000  # In a pattern or a format.
MAX_FORMATTED_BYTES = 12 * MAX_FIXED_BYTES  # PostgreSQL allows as much for `to_char`.
MAX_ARRAY_ELEMENTS = 10_000
MAX_JSON_CONTAINERS = 2000  # Arrays and objects in one json. They could all be nested.
CHARACTER_BYTES = 4  # In any encoding.

EXPONENTS = (-708, 709.78)  # The powers of e that are normal float8s.
_VERSION = "current_setting('server_version_num')::int"
INFINITE_INTERVALS = f"{_VERSION} >= 170000"


def when(condition: str, value: str) -> str:
    return f"CASE WHEN {condition} THEN {value} END"


def strictly_between(value: str, below: object, above: object, rounding: str = "") -> str:
    """Clamp, then drop both ends. `value` is evaluated once, and NULL and NaN land on an end."""
    return f"NULLIF(NULLIF({rounding}(LEAST(GREATEST({value}, {below}), {above})), {below}), {above})"


def fit_integer(value: str, kind: str, rounding: str = "") -> str:
    above = 2 ** _INTEGER_BITS[kind]
    return f"{strictly_between(value, -above - 1, above, rounding)}::{kind}"


def fit_float(value: str, kind: str) -> str:
    return when(fits_float(value, kind), f"({value})::{kind}")


def fits_float(value: str, kind: str) -> str:
    least, most = _FLOAT_RANGES[kind]
    return f"abs({value}) BETWEEN {least} AND {most} OR {value} = 0 OR {not_finite(value)}"


def not_finite(number: str) -> str:
    return f"abs({number}) >= 'Infinity'"  # NaN sorts above infinity.


def modest(number: str) -> str:
    """A numeric so far from overflow that one operation cannot get there."""
    return f"(abs({number}) < 1e{MAX_NUMERIC_DIGITS} OR {not_finite(number)})"


def divisor(dividend: str, number: str) -> str:
    """Only NaN may be divided by zero."""
    return f"NULLIF({number}, {when(f'{dividend} <> {_NAN}', '0')})"


def addable(number: str) -> str:
    return f"abs({number}) NOT BETWEEN 8.98e307 AND {_FLOAT_RANGES['float8'][1]}"


def _magnitude(number: str) -> str:
    """NULL for zero, infinity and NaN."""
    return f"ln(NULLIF(NULLIF(NULLIF(abs({number}), 0), 'Infinity'), 'NaN'))"


def float_product_fits(left: str, sign: str, right: str) -> str:
    """Whether left * right (sign +) or left / right (sign -) neither overflows nor underflows."""
    return f"COALESCE({_magnitude(left)} {sign} {_magnitude(right)} BETWEEN -744.4 AND 709.78, true)"


def tame(number: str) -> str:
    """A numeric that is a normal, finite float8 too."""
    return f"(abs({number}) BETWEEN 1e-307 AND 1e308 OR {number} = 0)"


def few_digits(number: str) -> str:
    return f"abs({number}) < 1e{MAX_EXACT_DIGITS} AND scale({number}) <= {MAX_EXACT_DIGITS}"


def real_power(base: str, power: str) -> str:
    return f"({base} > 0 OR {base} = 0 AND {power} >= 0 OR {base} < 0 AND floor({power}) = {power})"


def power_exponent(base: str, power: str) -> str:
    """The logarithm of abs(base ^ power), where that is near the limits of a float8."""
    return f"COALESCE({_magnitude(base)} * sign({power}) * LEAST(GREATEST(abs({power}), 1e-99), 1e99), 0)"


def short(*texts: str) -> str:
    return " AND ".join(f"octet_length({text}) <= {MAX_TEXT_BYTES}" for text in texts)


def searchable(text: str, other: str) -> str:
    """At worst, a search compares every byte of one with every byte of the other."""
    return f"(octet_length({text})::int8 + 1) * (octet_length({other}) + 1) <= {MAX_TEXT_BYTES}"


def array_bytes(array: str) -> str:
    """A slice of everything undoes compression."""
    return f"pg_column_size(({array})[:])"


def small_array(array: str) -> str:
    return when(f"cardinality({array}) <= {MAX_ARRAY_ELEMENTS}", f"{array_bytes(array)} <= {MAX_TEXT_BYTES}")


def pattern_literal(regex: str) -> str:
    """For a template. Requires: it has no quote or backslash."""
    return "'" + regex.replace("{", "{{").replace("}", "}}") + "'"


def spelt_as(text: str, form: str, *, since_16: str = "", padding: str = "[[:space:]]*") -> str:
    """Whether text has that form, in any case. PostgreSQL 16 and later may read a wider one."""
    pattern, wider = (pattern_literal(f"^{padding}({each}){padding}$") for each in (form, since_16))
    if since_16:
        pattern = f"CASE WHEN {_VERSION} >= 160000 THEN {wider} ELSE {pattern} END"
    return when(f"octet_length({text}) <= {MAX_CAST_BYTES}", f'{text} COLLATE "C" ~* {pattern}')


def printable(jsonb: str) -> str:
    """A number stored in 16 bytes can print as 131,072, so a large array could outgrow any text."""
    return f"pg_column_size({jsonb}) <= {MAX_STRING_BYTES} OR jsonb_typeof({jsonb}) = 'string'"


def in_calendar(moment: str) -> str:
    """Far enough inside the range of timestamps for any time zone and any truncation."""
    return f"({moment} BETWEEN '3990-01-01 BC' AND '280000-01-01' OR NOT isfinite({moment}))"


def subtractable(one: str, other: str) -> str:
    infinite = f"{one} <> {other} AND {INFINITE_INTERVALS}"
    finite = f"isfinite({one}) AND isfinite({other})"
    return f"{in_calendar(one)} AND {in_calendar(other)} AND ({finite} OR {infinite})"


def fullness(interval: str) -> str:
    """Below 1, an interval's months, days and time each fit their field. NULL if it is infinite."""
    year, month, day, hour, minute, second = (
        f"date_part('{unit}', {interval})" for unit in ("year", "month", "day", "hour", "minute", "second")
    )
    seconds = f"{hour} * 3600 + {minute} * 60 + {second}"
    return f"((abs({year} * 12 + {month}) + abs({day})) / 2.1e9 + abs({seconds}) / 9.2e12)"


def shift_fits(moment: str, sign: str, interval: str) -> str:
    """Whether every step of adding an interval's months, days and time stays in range."""
    per_year = {"year": 1, "day": 365, "hour": 8760}
    years = [f"{sign}date_part('{unit}', {interval}) / {count}" for unit, count in per_year.items()]
    back = " + ".join(f"LEAST({step}, 0)" for step in years)
    ahead = " + ".join(f"GREATEST({step}, 0)" for step in years)
    year = f"extract(year FROM {moment})"
    in_range = (
        f"{year} > -4700 AND {year} < 294000 AND {year} > -4700 - ({back}) AND {year} < 294000 - ({ahead})"
    )
    return f"isfinite({interval}) AND {ahead} - ({back}) < 290000 AND (NOT isfinite({moment}) OR {in_range})"
