"""Print docs/functions.md, the reference page, from the allow-list."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pgveil.rewriter.constants import MAX_REGEXES
from pgveil.rewriter.function import Function
from pgveil.rewriter.safety.gathered import MAX_MULTIPLYING_UNNESTS
from pgveil.rewriter.scalar.functions import CASTS, FUNCTIONS
from pgveil.rewriter.scalar.guards import (
    MAX_ARRAY_ELEMENTS,
    MAX_CAST_BYTES,
    MAX_EXACT_DIGITS,
    MAX_FIXED_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_NUMERIC_DIGITS,
    MAX_PADDED_LENGTH,
    MAX_STRING_BYTES,
    MAX_TEXT_BYTES,
)
from pgveil.rewriter.scalar.patterns import MAX_ANCHORS, MAX_ATOMS
from pgveil.rewriter.types import ELEMENTS, FLOATS, INTEGERS, MOMENTS, NUMBERS, STRINGS

FAMILIES = {
    "array": tuple(f"{kind}[]" for kind in ELEMENTS),
    "number": NUMBERS,
    "integer": INTEGERS,
    "float": FLOATS,
    "string": STRINGS,
    "moment": MOMENTS,
}
LONG = "The text is long."
SEARCH = "The search is large."
FAR = "The moment is far off."
OVER = f"The text is over {MAX_STRING_BYTES:,} bytes."
LARGE = "The array is large."
UNREADABLE = "The json is unreadable."

# Each row: names that take the same types, and when their result is NULL.
TOPICS = {
    "Comparisons": [("= <> < <= > >=", "")],
    "Arithmetic": [
        ("+", f"It overflows. {FAR}"),
        ("-", "It overflows, or an infinite date is in a difference of dates."),
        ("*", "It overflows or underflows."),
        ("/", "The divisor is 0, or it overflows or underflows."),
        ("% mod", "The divisor is 0."),
        ("div", "The divisor is 0."),
        ("abs", "It overflows."),
        ("sign floor ceil ceiling", ""),
        ("round trunc", ""),
        ("sqrt", "The number is negative."),
        ("cbrt", ""),
        ("exp", "It overflows or underflows."),
        ("ln log10", "The number is not positive."),
        ("log", "A number is not positive, or the base is 1."),
        ("^ power pow", "The result is not real, or it overflows or underflows."),
        ("width_bucket", "The number is NaN, in the form with bounds."),
    ],
    "Text": [
        ("length octet_length", ""),
        ("char_length character_length", ""),
        ("lower upper initcap reverse", LONG),
        ("md5", LONG),
        ("||", LONG),
        ("left right", ""),
        ("substr", "The length is negative."),
        ("substring", f"The length is negative. With a regular expression: {OVER.lower()}"),
        ("btrim ltrim rtrim", f"{LONG} {SEARCH}"),
        ("lpad rpad", LONG),
        ("starts_with", ""),
        ("position", SEARCH),
        ("strpos", SEARCH),
        ("split_part", f"The position is 0. {SEARCH}"),
        ("replace", f"{SEARCH} It adds too much."),
        ("translate", SEARCH),
        ("ascii", "The character takes several bytes, and the encoding is not UTF8."),
        ("~~ !~~", ""),
        ("~~* !~~*", LONG),
        ("~ !~ ~* !~*", OVER),
        ("regexp_like regexp_match", OVER),
        ("regexp_replace", f"{OVER} {SEARCH} It adds too much."),
        ("to_number", "The text does not fit [the format](#formats)."),
    ],
    "Dates and times": [
        ("extract", ""),
        ("date_part", "The date is far off."),
        ("date_trunc", FAR),
        ("date_bin", f"{FAR} The stride is over 500 years."),
        ("timezone", FAR),
        ("age", f"{FAR} Before PostgreSQL 17, it is infinite."),
        ("isfinite", ""),
        ("justify_days justify_hours justify_interval", "It overflows."),
        ("make_date", "There is no such day."),
        ("to_date", "The text does not fit [the format](#formats)."),
        ("to_timestamp", "The number is NaN or out of range. The text does not fit the format."),
        ("to_char", FAR),
    ],
    "json and jsonb": [
        ("->", UNREADABLE),
        ("#>", UNREADABLE),
        ("->>", f"{UNREADABLE} The result is a large jsonb."),
        ("#>>", f"{UNREADABLE} The result is a large jsonb."),
        ("?", ""),
        ("?| ?&", ""),
        ("jsonb_typeof", ""),
        ("jsonb_array_length", "The value is not an array."),
        ("json_typeof", LONG),
        ("json_array_length", f"The value is not an array. {UNREADABLE}"),
    ],
    "Arrays": [
        ("cardinality array_ndims", ""),
        ("array_length array_lower array_upper", ""),
        ("&&", f"{LARGE} {SEARCH}"),
        ("@>", f"{LARGE} {SEARCH}"),
        ("<@", f"{LARGE} {SEARCH}"),
        ("array_position array_remove", f"{LARGE} It has several dimensions. {SEARCH}"),
        ("array_to_string", f"{LARGE} Its separators are long text."),
        ("string_to_array", f"{OVER} {SEARCH}"),
    ],
    "inet and cidr": [
        ("<< <<= >> >>= inet_same_family", ""),
        ("family masklen host network broadcast netmask hostmask", ""),
        ("abbrev", ""),
        ("set_masklen", "The length is out of range."),
    ],
    "bytea": [
        ("get_byte", "The position is out of range."),
        ("encode", "It is long."),
        ("sha256", "It is long."),
    ],
}

INTRODUCTION = """\
# Functions and operators

<!-- Made by `python scripts/function_reference.py > docs/functions.md`. Edit that script, not this page. -->

This page lists what may be computed from private rows: in `WHERE`, in `GROUP BY` and inside an aggregate.
Above the aggregates, all of PostgreSQL is available.

Each entry gives PostgreSQL's value and type. An error would tell that some row caused it, so where
PostgreSQL would raise one, the result is NULL for that row. A mistake in a constant is an ordinary error,
and costs no budget.

In the tables, an argument in *italics* must be a constant or a parameter. PostgreSQL's implicit
conversions apply, so `text` also takes `varchar` and `numeric` also takes an integer. `integer` is `int2`,
`int4` or `int8`, `float` is `float4` or `float8`, and `number` is any of those or `numeric`. `string` is
`text`, `varchar` or `bpchar`, and `moment` is `date`, `timestamp` or `timestamptz`. `inet` also takes `cidr`.
An `array` holds `element`s: numbers, strings, moments, `time`, `interval`, `bool`, `uuid`, `inet` or an enum.
A name is listed once, with all the types that it takes.

## Constructs

| Construct | Notes |
| --- | --- |
| `AND`, `OR`, `NOT`, `IS NULL`, `IS TRUE`, `IS DISTINCT FROM`, `BETWEEN` | Also negated. |
| `CASE`, `COALESCE`, `NULLIF`, `GREATEST`, `LEAST` | |
| `IN (...)`, `= ANY (array)`, `< ALL (array)` | Any comparison. NULL if an array column is large. |
| `tags[1]`, `tags[2:3]`, `ARRAY[a, b]` | `ARRAY` takes up to 100 columns. NULL if they are long text. |
| `unnest(tags)` | In `FROM`, also `WITH ORDINALITY`, or as a column. A large array gives no rows. |
| `json_extract_path`, `json_extract_path_text` | The operators `#>` and `#>>`. Also for `jsonb`. |
| `(a, b) < (c, d)`, `(a, b) IN ((1, 2), (3, 4))` | Any comparison. |
| `LIKE`, `ILIKE`, `SIMILAR TO` | The operators `~~`, `~~*` and `~`. Also with `ESCAPE`. |
| `LIKE ANY (ARRAY[...])` | Also `ILIKE`, `~` and `ALL`. The array is written out. |
| `AT TIME ZONE`, `trim(... FROM ...)` | The functions `timezone` and `btrim`, `ltrim` or `rtrim`. |
| `concat`, `concat_ws`, text `\\|\\|` any value | Any type that casts to text. NULL if the text is long. |
| `make_interval` | Also with named arguments, as in `days => n`. NULL if it overflows. |
| `current_date`, `current_timestamp`, `localtimestamp`, `localtime` | |
"""

CAST_NOTES = f"""\
A cast to `varchar(n)`, `numeric(p, s)` or `char(n)` is allowed too, the last up to {MAX_PADDED_LENGTH:,}
characters. A value that does not fit or cannot be read gives NULL.
So does text over {MAX_CAST_BYTES:,} bytes.

An integer casts to `money` too. Text is read as `inet` in the usual forms of IPv4 and IPv6.

A number is read as PostgreSQL reads it, unless it has an exponent over 999 or is a hexadecimal float.
A moment is `infinity`, `epoch`, or made of the parts below.
Other forms, such as `today` or `44 BC`, are NULL.

| Part of a moment | Forms |
| --- | --- |
| Date | `2024-03-09`, `2024/3/9`, `20240309`, `Mar 9, 2024`, `Sat, 09 March 2024`, `Mar 9 13:05 2024` |
| Date, by the session's `DateStyle` | `3/9/2024`, `09-Mar-24`. A steward's row filter does not read these |
| Time | `13:05`, `T13:05:09.5`, `1:05 PM`, `130509` |
| Zone | `Z`, `+01`, `-08:00`, `+0530`, `UTC+2`, and common abbreviations such as `UTC`, `CET` and `EST` |

For a zone such as `Europe/Paris`, cast to `timestamp` without it and use `AT TIME ZONE`.

A cast to text is refused unless the session prints that type as PostgreSQL does by default: `DateStyle` ISO
for a moment, `IntervalStyle` postgres for an interval, `extra_float_digits` above 0 for a float,
`bytea_output` hex, and `lc_monetary` C or en_US.
"""

NOTES = f"""\
## citext

Comparisons, `LIKE`, `~`, `min`, `max`, `GROUP BY`, `strpos`, `split_part`, `replace`, `translate`,
`regexp_match` and `regexp_replace` ignore case, as the extension's do. Anything else takes citext as text.
Its `split_part` and `replace` look for a constant, in up to {MAX_STRING_BYTES:,} bytes.

A group's key is shown in lower case, since any other spelling would be some member's own. A long value counts
as NULL. The extension's schema must be in your `search_path`, or the query is refused.

## Regular expressions

`~`, `SIMILAR TO` and `regexp_like` take one pass over the text. `substring`, `regexp_match` and
`regexp_replace` must also find the match, which for some patterns takes PostgreSQL quadratic time. They are
allowed where pgveil can prove that the time is linear. Their flags are `g` and `i`.

| Refused | Why | Allowed |
| --- | --- | --- |
| `^(.*)@`, `^(.*?)@` | The next character does not decide where a group ends | `^([^@]*)@` |
| `(,\\w+)+` | A group that captures is repeated | `((?:,\\w+)+)` |
| `\\w+@\\w+\\.com` | Each letter could start a match that fails late | `@\\w+\\.com`, or `^` first |

The first two rules do not apply to `regexp_replace` unless its replacement uses a group.
`python benchmarks/patterns.py URL` times random allowed patterns on texts that are made to be slow.

## Formats

- `to_date` and `to_timestamp` take `YYYY`, `YY`, `MM`, `Mon`, `Month`, `DD`, `Dy`, `Day`, `HH24`, `HH12`,
  `MI`, `SS`, `MS`, `US`, `FF1` to `FF6`, `AM`, `TZH` and `TZM`, each once, and `FM`. Between them stand
  separators, or quoted letters such as `"T"`.
- `to_number` takes `FM`, a leading `$`, `9`, `0`, commas, one point, `S`, `MI` and `PR`.

As in PostgreSQL, leading zeros and the last fields may be missing, any separator stands for any other, and
text after the last field is ignored. PostgreSQL also reads some text that gives NULL here: an empty string,
a field with a sign or too many digits, and a number that
starts only after more characters than its format has.
"""

LIMITS = f"""\
## Limits

These keep one person's values from causing an error or a delay. Past them, the result is NULL.

| Term | Limit |
| --- | --- |
| Long text | Over {MAX_TEXT_BYTES:,} bytes. |
| Large search | The lengths of two texts or two arrays, multiplied, are over about {MAX_TEXT_BYTES:,}. |
| Added text | Over {MAX_STRING_BYTES:,} bytes, from a replacement or the separators of `concat_ws`. |
| Large jsonb | An array or object of over {MAX_STRING_BYTES:,} bytes. It also applies to a cast to text. |
| Unreadable json | Long text, over {MAX_JSON_CONTAINERS:,} arrays and objects, or an escape like `\\u0000`. |
| Large array | Over {MAX_ARRAY_ELEMENTS:,} elements or {MAX_TEXT_BYTES:,} bytes. |
| `string_agg`, `array_agg` | As a large array, counting repeats. Over a window, 64 MB for all rows. |
| Far-off moment | Before 3990 BC or after the year 280000. |
| Overflow of a numeric | From 1e{MAX_NUMERIC_DIGITS}, in arithmetic, rounding, buckets and `to_char`. |
| Overflow of a float | From 8.98e307 in a sum or difference. `exp` and `power` underflow at 3.3e-308. |
| Overflow of an interval | An argument is infinite, or a field comes near its limit. |

`exp`, `ln`, `log`, `log10` and `power` of a numeric are exact, for arguments with up to
{MAX_EXACT_DIGITS} digits on each side of the point and results
between 1e-{MAX_EXACT_DIGITS} and 1e{MAX_EXACT_DIGITS}.
Beyond that the exact functions can be slow, so the
result has 15 significant digits. It is NULL if an argument is NaN, infinite or beyond the range of float8, or
if the exponent of `power` is 1e15 or more.

These are refused before the charge:

- A constant in italics that is longer than {MAX_FIXED_BYTES:,} bytes.
- A large array that is a constant beside `&&`, `@>` or `<@`.
- Padding to more than {MAX_PADDED_LENGTH:,} characters.
- A regular expression with back-references, lookaround, a repeated anchor or an option other than `(?i)`.
  With its bounds written out it may have {MAX_ATOMS} characters and {MAX_ANCHORS} anchors,
  where `|` or a repeat counts as three characters.
  A query may have {MAX_REGEXES} regular expressions and formats.
- More than {MAX_MULTIPLYING_UNNESTS} `unnest`s that multiply each other's rows.
- `to_char` of a number with other patterns than `FM`, `9`, `0`, the point, the comma, `MI` and `PR`.
- `to_char` of an interval with other patterns than `FM`, `YYYY`, `MM`, `DD`, `HH24`, `HH12`, `MI`, `SS`,
  `MS` and `US`.
"""


def family(kinds: Iterable[str]) -> list[str]:
    """The kinds, with each whole family under its name."""
    names = list(kinds)
    for name, members in FAMILIES.items():
        if {*members} <= {*names}:
            names = list(dict.fromkeys(name if each in members else each for each in names))
    return names


def signatures(functions: Iterable[Function]) -> str:
    rows = [
        tuple(f"*{kind}*" if at in each.fixed else kind for at, kind in enumerate(each.parameters))
        for each in functions
        if each.total
    ]
    for pair in (("{}[]", "{}[]"), ("{}[]", "{}")):
        each_element = [tuple(part.format(kind) for part in pair) for kind in ELEMENTS]
        if {*each_element} <= {*rows}:
            rows = [row for row in rows if row not in each_element]
            rows.append(("array", "array" if pair[1].endswith("[]") else "element"))
    for at in range(max(map(len, rows))):
        alike = defaultdict(list)
        for row in rows:
            alike[row[:at], row[at + 1 :], len(row)] += row[at : at + 1]
        rows = [
            (*before, *middle, *after)
            for (before, after, _), kinds in alike.items()
            for middle in [[kind] for kind in family(kinds)] or [[]]
        ]
    return " ".join(f"({', '.join(row)})" for row in sorted(rows, key=len))


def code(names: Iterable[str]) -> str:
    return " ".join(f"`{name}`".replace("|", "\\|") for name in names)


def topic(title: str) -> Iterator[str]:
    yield f"## {title}\n\n| Name | Arguments | NULL when |\n| --- | --- | --- |"
    for names, null_when in TOPICS[title]:
        (arguments,) = {signatures(FUNCTIONS[name]) for name in names.split()}
        yield f"| {code(names.split())} | {arguments} | {null_when} |"
    yield ""


def casts() -> Iterator[str]:
    targets, sources = defaultdict(list), defaultdict(list)
    for source, target in CASTS:
        targets[source].append(target)
    for source, kinds in targets.items():
        sources[", ".join(sorted(family(kinds)))].append(source)
    yield "## Casts\n\n| From | To |\n| --- | --- |"
    yield from (f"| {', '.join(family(kinds))} | {to} |" for to, kinds in sources.items())
    yield f"\n{CAST_NOTES}"


def constants_only() -> Iterator[str]:
    yield "## On constants only\n\n| Name | Arguments |\n| --- | --- |"
    for name, overloads in FUNCTIONS.items():
        if forms := [f"({', '.join(each.parameters)})" for each in overloads if not each.total]:
            yield f"| {code([name])} | {' '.join(forms)} |"
    yield ""


def page() -> str:
    listed = {name for rows in TOPICS.values() for names, _ in rows for name in names.split()}
    allowed = {name for name, overloads in FUNCTIONS.items() if any(each.total for each in overloads)}
    if listed != allowed:
        sys.exit(f"TOPICS and the allow-list differ in: {' '.join(sorted(listed ^ allowed))}")
    topics = (line for title in TOPICS for line in topic(title))
    return "\n".join([INTRODUCTION, *topics, *casts(), NOTES, *constants_only(), LIMITS])


if __name__ == "__main__":
    sys.stdout.write(page())
