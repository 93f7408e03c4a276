"""Every entry of the allow-list against PostgreSQL. Driven by the table, so none can be left out."""

import importlib
import itertools
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from pgveil.model.errors import ClientError, Unsupported
from pgveil.rewriter import scalar
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.relational.clauses import AGGREGATE_NAMES
from pgveil.rewriter.scalar.array_functions import among_elements, array_of
from pgveil.rewriter.scalar.calls import resolve
from pgveil.rewriter.scalar.citext import OVERLOADED
from pgveil.rewriter.scalar.functions import CASTS, FUNCTIONS
from pgveil.rewriter.scalar.money_functions import CONVERT_MONEY
from pgveil.rewriter.scalar.patterns import check_regex
from pgveil.rewriter.scalar.signatures import BY_FORMAT
from pgveil.rewriter.scalar.text_functions import PADS, PATTERN_MATCHES, REGEX_MATCHES, concatenation
from pgveil.rewriter.types import CATEGORIES, ELEMENTS, NUMBERS, STRINGS, Type, coerces
from support.extremes import ARRAYS, BEYOND, LONG_TEXT, ORDINARY

UNITS = ["microseconds", "second", "hour", "day", "week", "month", "quarter", "year", "century", "millennium"]
FIELDS = [*UNITS, "epoch", "dow", "doy", "isodow", "isoyear", "julian", "timezone"]
ZONES = ("UTC", "Pacific/Kiritimati", "America/New_York", "MSK", "UTC+167")
STRIDES = ("1 microsecond", "15 minutes", "180000 days")
# By name, or by name and parameters. A tuple holds several arguments.
FIXED = {
    **dict.fromkeys(PATTERN_MATCHES, ("%", "_%a", "\\\\", "%\\%")),
    **dict.fromkeys(REGEX_MATCHES, ("", "^(a|ż)+\\y", "[[:digit:]]{2,9}$")),
    **dict.fromkeys(("round", "trunc"), ("0", "2", "-3", "2147483647", "-2147483648")),
    **dict.fromkeys(("extract", "date_part"), FIELDS),
    **dict.fromkeys(PADS, ("-2147483648", "3", "1000")),
    **dict.fromkeys(("->", "->>", "?"), ("a", "")),
    **dict.fromkeys(
        ("-> jsonb int4", "->> jsonb int4", "-> json int4", "->> json int4"),
        ("0", "-1", "2147483647", "-2147483648"),
    ),
    **dict.fromkeys(("#>", "#>>", "?|", "?&"), ("{}", "{a,a}", "{3,a,-2147483648}", "{NULL}", "{{a},{b}}")),
    "encode": ("hex", "base64", "escape"),
    **dict.fromkeys(("substring", "regexp_like", "regexp_match"), ("", "^(a|ż)(b*)", "([0-9]+)-")),
    **{f"{name} text text text": [("[A-Z]", "i")] for name in ("regexp_like", "regexp_match")},
    "regexp_replace": [("(a)", "\\1\\&\\")],
    "regexp_replace text text text text": [("", "ab", "g"), ("[^0-9]", "", "gi")],
    CONVERT_MONEY: ("2",),
    "@>": ("1", "[[[]]]", '{"a": {"a": 1}}'),
    "date_trunc": UNITS,
    "date_trunc text timestamptz text": list(itertools.product(("hour", "week", "millennium"), ZONES)),
    "date_bin": list(itertools.product(STRIDES, ("2001-01-01", "3990-01-02 BC", "279999-01-01"))),
    "timezone": ZONES,
    **{f"timezone interval {kind}": ("-09:30", "500000 hours") for kind in ("timestamp", "timestamptz")},
    "to_char": ("YYYY-MM-DD HH24:MI:SS.US TZ", "Y,YYY IYYY IW Q J CC RM Month DAY DDDth BC"),
    **{
        f"to_char {kind} text": ("", "FM$9,990.00", "9PR", ".9MI", "9" * 400 + "." + "0" * 400)
        for kind in NUMBERS
    },
    "to_char interval text": ('YYYY-MM FMDD "days" HH24 HH12:MI:SS.MS US',),
    "width_bucket": [("0", "10", "5"), ("1e300", "-1e300", "2147483646"), ("0", "1e-300", "1")],
    **{f"width_bucket {kind} {kind}[]": ("{}", "{-1,0,7}", "{7,0}") for kind in NUMBERS},
}
TABLE = {
    # test_formats.py has those whose guards depend on a format.
    **{
        name: [each for each in overloads if each.total != BY_FORMAT] for name, overloads in FUNCTIONS.items()
    },
    "ANY": [among_elements("=", "ANY", "text", "text"), among_elements("<", "ALL", "int8", "int2")],
    "ARRAY": [array_of("text", 2), array_of("numeric", 2)],
    "cast": list(CASTS.values()),
    "concat": [concatenation("concat", ["bpchar", "bool"]), concatenation("concat", ["bool"])],
    "concat_ws": [concatenation("concat_ws", ["text", "bool", "bpchar"])],
}
THROUGH_FLOAT8 = ("exp", "ln", "log", "log10", "^", "power", "pow")
AS_NEAR_AS_FLOAT8 = """
    abs(ours::numeric - theirs::numeric) <= 1e-13 * abs(theirs::numeric) + 1e-15
    OR ours IS NULL AND abs(theirs::numeric) > 1e308"""


@pytest.fixture(scope="module")
def postgres(server):
    with server.database() as database, server.connect(database) as connection:
        connection.execute("SET jit = off; CREATE TYPE enum AS ENUM ('sad', 'glad'); CREATE EXTENSION citext")
        for kind in CATEGORIES:
            connection.execute(f"CREATE TABLE of_{kind} (v {kind}, ordinary bool)")
            values = [(v, True) for v in (*ORDINARY[kind], None)] + [(v, False) for v in BEYOND.get(kind, ())]
            if kind == "interval" and connection.info.server_version >= 170000:
                values += [("infinity", False), ("-infinity", False)]
            connection.cursor().executemany(f"INSERT INTO of_{kind} VALUES (%s, %s)", values)
        for kind in ELEMENTS:
            elements = [f"{literal(each)}::{kind}" for each in ORDINARY[kind][-2:]]
            rows = [
                f"(({sql.format(*elements)})::{kind}[], {sql != ARRAYS[-1]})" for sql in ("NULL", *ARRAYS)
            ]
            connection.execute(f"CREATE TABLE {table(f'{kind}[]')} (v, ordinary) AS VALUES {', '.join(rows)}")
        for kind in STRINGS:
            longs = ", ".join(f"({sql}::{kind})" for sql in ("''", "'a'", *LONG_TEXT))
            connection.execute(f"CREATE TABLE long_{kind} (v) AS VALUES {longs}")
        yield connection


def table(kind):
    return f"arrays_of{kind[:-2]}" if kind.endswith("[]") else f"of_{kind}"


def calls(postgres, function):
    """Each way to call it: the arguments, and the FROM that supplies those which are not fixed."""
    columns = {at: kind for at, kind in enumerate(function.parameters) if at not in function.fixed}
    choices = FIXED.get(" ".join([function.name, *function.parameters])) or FIXED.get(function.name)
    for fixed in choices if function.fixed else [()]:
        constants = dict(zip(function.fixed, fixed if isinstance(fixed, tuple) else [fixed], strict=True))
        arguments = [
            f"t{at}.v" if at in columns else f"({literal(constants[at])}::{kind})"
            for at, kind in enumerate(function.parameters)
        ]
        tables = ", ".join(f"{table(kind)} t{at}" for at, kind in columns.items())
        if fixed and function.name in ("extract", "date_part", "date_trunc"):
            try:  # As is done before the charge.
                first = f"(SELECT * FROM of_{function.parameters[1]} LIMIT 1) t1"
                postgres.execute(f"SELECT {function.sql.format(*arguments)} FROM {first}")
            except (psycopg.DataError, psycopg.NotSupportedError):
                continue
        ordinary = [f"t{at}.ordinary" for at in columns]
        if function.name == "age" and postgres.info.server_version < 170000:
            ordinary += [f"isfinite(t{at}.v)" for at in columns]  # It gave a meaningless finite age.
        yield arguments, tables, " AND ".join(ordinary)


def as_text(function, sql):
    """One of the jsonb values is too long to print."""
    return f"jsonb_hash_extended({sql}, 0)::text" if function.result == "jsonb" else f"({sql})::text"


def define_attempt(postgres, function):
    """PostgreSQL's own value as text, or NULL where it fails."""
    arguments = [f"${at + 1}" for at in range(len(function.parameters))]
    postgres.execute(f"""
        CREATE OR REPLACE FUNCTION attempt({", ".join(function.parameters)}) RETURNS text
        LANGUAGE plpgsql AS $$
        BEGIN
            RETURN {as_text(function, function.sql.format(*arguments))};
        EXCEPTION WHEN data_exception OR feature_not_supported THEN
            RETURN NULL;
        END $$
    """)


def differences(postgres, function, total):
    define_attempt(postgres, function)
    rounded = function.name in THROUGH_FLOAT8 and function.result == "numeric"
    for arguments, tables, ordinary in calls(postgres, function):
        expected = f"attempt({', '.join(arguments)})"
        if rounded:
            ordinary += "".join(
                f" AND (abs({each}) BETWEEN 1e-307 AND 1e15 OR {each} = 0)" for each in arguments
            )
        shown = ", ".join(f"left({each}::text, 50)" for each in arguments)
        yield from postgres.execute(f"""
            SELECT concat_ws(', ', {shown}),
                   left(ours, 100), left(theirs, 100)
            FROM {tables}, LATERAL (SELECT {as_text(function, total.format(*arguments))} AS ours OFFSET 0) o,
                 LATERAL (SELECT CASE WHEN ours IS NOT NULL OR {ordinary} THEN {expected} END AS theirs
                          OFFSET 0) t
            WHERE ours IS DISTINCT FROM theirs {f"AND ({AS_NEAR_AS_FLOAT8}) IS NOT TRUE" * rounded}
        """)


@pytest.mark.parametrize("name", TABLE)
def test_guarded_call_never_fails_and_is_postgresqls_value_or_null_where_that_fails(postgres, name):
    for function in (each for each in TABLE[name] if each.total):
        for zone in ("Pacific/Kiritimati", "America/Adak")[: 1 + ("timestamptz" in str(function))]:
            postgres.execute(f"SET TimeZone = '{zone}'")
            assert not list(differences(postgres, function, function.total)), function.parameters


@pytest.mark.parametrize("name", TABLE)
def test_no_entry_is_left_untried(postgres, name):
    """Its values, and the constants that FIXED has for it, must reach the call and not only its guard."""
    for function in (each for each in TABLE[name] if each.total):
        reached = (
            postgres.execute(
                f"SELECT FROM {tables} WHERE num_nonnulls({function.total.format(*arguments)}) = 1 LIMIT 1"
            ).rowcount
            for arguments, tables, _ in calls(postgres, function)
        )
        assert any(reached), function.parameters


@pytest.mark.parametrize("name", THROUGH_FLOAT8)
def test_powers_and_logarithms_of_ordinary_numerics_are_exact(postgres, name):
    numbers = "unnest(ARRAY[0.001, 0.5, 1.0000000000000000000001, 2, 3.25, 7, 1 / 3.0])"
    for function in (each for each in TABLE[name] if each.result == "numeric"):
        ours, theirs = (sql.format("(a * 3)", "b") for sql in (function.total, function.sql))
        rows = postgres.execute(f"SELECT ({ours})::text, ({theirs})::text FROM {numbers} a, {numbers} b")
        assert all(our == their for our, their in rows)


def test_the_table_has_every_family_of_functions():
    names = [each.name for each in pkgutil.iter_modules(scalar.__path__) if each.name.endswith("_functions")]
    families = [getattr(importlib.import_module(f"{scalar.__name__}.{name}"), name) for name in names]
    defined = {function for family in families for function in family()}
    assert defined
    untried = defined.union(*FUNCTIONS.values()).difference(*TABLE.values())
    assert {each.total for each in untried} == {BY_FORMAT}


@pytest.mark.parametrize(
    "name", [name for name in TABLE if any({*STRINGS} & {*f.parameters} for f in TABLE[name])]
)
def test_guarded_call_never_fails_on_very_long_text_nor_passes_its_stated_length(postgres, name):
    for function in (each for each in TABLE[name] if each.total):
        for arguments, tables, _ in calls(postgres, function):
            if (longs := re.sub(f"of_(?={'|'.join(STRINGS)})", "long_", tables)) != tables:
                call = function.total.format(*arguments)
                query = f"SELECT count(*), max(octet_length(concat({call}))) FROM {longs}"
                rows, longest = postgres.execute(query).fetchone()
                assert rows > len(LONG_TEXT)
                assert function.longest is None or longest <= function.longest


@pytest.mark.parametrize(
    "name",
    [
        "+",
        "*",
        "/",
        "abs",
        "date_trunc",
        "substr",
        "age",
        "cast",
        "sqrt",
        "exp",
        "ln",
        "div",
        "width_bucket",
        "split_part",
        "make_date",
        "to_timestamp",
        "jsonb_array_length",
        "->",
        "json_array_length",
        "get_byte",
        "set_masklen",
        "array_position",
        "array_remove",
    ],
)
def test_the_same_values_break_the_calls_without_their_guards(postgres, name):
    with pytest.raises((psycopg.DataError, psycopg.NotSupportedError)):
        [list(differences(postgres, function, function.sql)) for function in TABLE[name] if function.total]


@pytest.mark.parametrize("name", TABLE)
def test_guards_keep_the_declared_result_type(postgres, name):
    for function in TABLE[name]:
        arguments = [f"(NULL::{kind})" for kind in function.parameters]
        for template in filter(None, (function.sql, function.total)):
            query = f"SELECT pg_typeof({template.format(*arguments)}) = '{function.result}'::regtype"
            assert postgres.execute(query).fetchone() == (True,), function


@pytest.mark.parametrize("name", FUNCTIONS)
def test_overload_is_the_one_that_postgresql_chooses(postgres, name):
    kinds = [*(kind for kind in CATEGORIES if kind != "enum"), "unknown", "int4[]", "int8[]", "text[]"]
    for arity, template in {len(each.parameters): each.sql for each in FUNCTIONS[name]}.items():
        template = template.replace("pg_catalog.", "") if name in OVERLOADED else template
        # Where no overload takes a kind, `resolve` refuses it.
        places = zip(
            *(each.parameters for each in FUNCTIONS[name] if len(each.parameters) == arity), strict=True
        )
        takes = [[kind for kind in kinds if any(coerces(kind, each) for each in place)] for place in places]
        combinations = list(itertools.product(*takes))
        for given in combinations[:: 1 if arity < 4 else 7]:
            try:
                ours = resolve(name, [as_type(kind) for kind in given])
            except Unsupported:
                continue
            as_given = ["NULL" if kind == "unknown" else f"(SELECT NULL::{kind})" for kind in given]
            as_chosen = [f"({sql})::{kind}" for sql, kind in zip(as_given, ours.parameters, strict=True)]
            try:
                theirs = resolution(postgres, template.format(*as_given))
            except psycopg.ProgrammingError:
                continue  # The stage refuses it before the rewriter sees it.
            assert resolution(postgres, template.format(*as_chosen)) == theirs, given


def as_type(kind):
    if kind.endswith("[]"):
        return Type(kind[:-2]).array
    return Type(kind, enum_schema="public" if kind == "citext" else None)


def resolution(postgres, call):
    """The function that a call ends up at."""
    with postgres.transaction(force_rollback=True):
        postgres.execute(f"CREATE VIEW chosen AS SELECT {call}")
        return postgres.execute("""
            SELECT substring(ev_action::text FROM ':(?:opno|funcid) ([0-9]+)')
            FROM pg_rewrite WHERE ev_class = 'chosen'::regclass
        """).fetchone()[0]


@pytest.mark.parametrize(
    "pattern",
    [
        r"",
        r"(?i)^żółw$",
        r"^[\w.+-]+@[a-z]+(\.[a-z]{2,6})+$",
        r"[]a][^]]",
        r"\m(?:ant|bee)s??\M",
        r"[à-ÿ]\d{90}",
    ],
)
def test_plain_regular_expressions_are_allowed(pattern):
    check_regex(pattern.encode())


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            r"(a*)\1",
            r"(?=a)",
            r"(?<!a)",
            r"(?x)a",
            r"***:a",
            r"(?#[)(a*)\1]",
            r"[[.a.]]",
            r"[[:<:]]",
            r"\u0041",
        ),
        *(r"a{101}", r"(a{11}){11}", r"((){20}){20}", r"(^|a)*", r"(\y|\Y){2}", r"(^|$)" * 4, "[a-\uffff]"),
        *(r"[^]](a)\1[a]", r"[\]](a)\1[a]", "a" * 101, "|" * 40, r"(\w?\d?){15}", "(" * 101 + ")" * 101),
    ],
)
def test_regular_expressions_that_could_be_slow_are_refused(pattern):
    with pytest.raises(ClientError):
        check_regex(pattern.encode())


def test_reference_page_is_up_to_date():
    root = Path(__file__).parents[2]
    page = subprocess.check_output([sys.executable, root / "scripts/function_reference.py"], encoding="utf-8")
    assert page == (root / "docs/functions.md").read_text(encoding="utf-8")


def test_every_aggregate_of_postgresql_is_known_as_one(postgres):
    names = {name for (name,) in postgres.execute("SELECT proname FROM pg_proc WHERE prokind = 'a'")}
    assert names <= AGGREGATE_NAMES
