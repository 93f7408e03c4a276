"""Every entry of the allow-list against PostgreSQL. Driven by the table, so none can be left out."""

import itertools

import psycopg
import pytest

from pgveil.model.errors import Unsupported
from pgveil.rewriter.aggregates import AGGREGATE_NAMES
from pgveil.rewriter.calls import resolve
from pgveil.rewriter.functions import CASTS, FUNCTIONS, PATTERN_MATCHES
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.types import CATEGORIES, Type
from support.extremes import BEYOND, ORDINARY

UNITS = ["microseconds", "second", "hour", "day", "week", "month", "quarter", "year", "century", "millennium"]
FIELDS = [*UNITS, "epoch", "dow", "doy", "isodow", "isoyear", "julian", "timezone"]
FIXED = {
    **dict.fromkeys(PATTERN_MATCHES, ("%", "_%a", "\\\\", "%\\%")),
    **dict.fromkeys(("round", "trunc"), ("0", "2", "-3", "2147483647", "-2147483648")),
    **dict.fromkeys(("extract", "date_part"), FIELDS),
    "date_trunc": UNITS,
    "timezone": ("UTC", "Pacific/Kiritimati", "America/New_York", "MSK", "UTC+167"),
    "to_char": ("YYYY-MM-DD HH24:MI:SS.US TZ", "Y,YYY IYYY IW Q J CC RM Month DAY DDDth BC"),
}
TABLE = {**FUNCTIONS, "cast": list(CASTS.values())}


@pytest.fixture(scope="module")
def postgres(server):
    with server.database() as database, server.connect(database) as connection:
        connection.execute("""
            CREATE TYPE enum AS ENUM ('sad', 'glad');
            CREATE FUNCTION attempt(sql text, a anyelement, b anycompatible, c int) RETURNS text
            LANGUAGE plpgsql AS $$
            DECLARE result text;
            BEGIN
                EXECUTE sql INTO result USING a, b, c;
                RETURN result;
            EXCEPTION WHEN data_exception OR feature_not_supported THEN
                RETURN NULL;
            END $$
        """)
        for kind in CATEGORIES:
            connection.execute(f"CREATE TABLE of_{kind} (v {kind}, ordinary bool)")
            values = [(v, True) for v in (*ORDINARY[kind], None)] + [(v, False) for v in BEYOND.get(kind, ())]
            connection.cursor().executemany(f"INSERT INTO of_{kind} VALUES (%s, %s)", values)
        yield connection


def calls(postgres, function):
    """Each way to call it: the arguments, and the FROM that supplies those which are not fixed."""
    columns = {at: kind for at, kind in enumerate(function.parameters) if at not in function.fixed}
    for fixed in FIXED[function.name] if function.fixed else [None]:
        constant = f"{literal(fixed)}::{function.parameters[function.fixed[0]]}" if fixed else None
        arguments = [f"t{at}.v" if at in columns else constant for at in range(len(function.parameters))]
        tables = ", ".join(f"of_{kind} t{at}" for at, kind in columns.items())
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


def differences(postgres, function, total):
    for arguments, tables, ordinary in calls(postgres, function):
        plain = function.sql.format(*(f"${at + 1}" for at in range(len(arguments))))
        padded = ", ".join([*arguments, "0", "0"][:3])
        expected = f"attempt({literal(f'SELECT ({plain})::text')}, {padded})"
        yield from postgres.execute(f"""
            SELECT left(concat_ws(', ', {", ".join(arguments)}), 100), ours, theirs
            FROM {tables}, LATERAL (SELECT ({total.format(*arguments)})::text AS ours OFFSET 0) o,
                 LATERAL (SELECT CASE WHEN ours IS NOT NULL OR {ordinary} THEN {expected} END AS theirs
                          OFFSET 0) t
            WHERE ours IS DISTINCT FROM theirs
        """)


@pytest.mark.parametrize("name", TABLE)
def test_guarded_call_never_fails_and_is_postgresqls_value_or_null_where_that_fails(postgres, name):
    for function in (each for each in TABLE[name] if each.total):
        for zone in ("Pacific/Kiritimati", "America/Adak")[: 1 + ("timestamptz" in str(function))]:
            postgres.execute(f"SET TimeZone = '{zone}'")
            assert not list(differences(postgres, function, function.total)), function.parameters


@pytest.mark.parametrize("name", ["+", "*", "/", "abs", "date_trunc", "substr", "age", "cast"])
def test_the_same_values_break_the_calls_without_their_guards(postgres, name):
    with pytest.raises(psycopg.DataError):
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
    kinds = [*(kind for kind in CATEGORIES if kind != "enum"), "unknown"]
    for arity, template in {len(each.parameters): each.sql for each in FUNCTIONS[name]}.items():
        for given in itertools.product(kinds, repeat=arity):
            try:
                ours = resolve(name, [Type(kind) for kind in given])
            except Unsupported:
                continue
            as_given = ["NULL" if kind == "unknown" else f"(SELECT NULL::{kind})" for kind in given]
            as_chosen = [f"({sql})::{kind}" for sql, kind in zip(as_given, ours.parameters, strict=True)]
            try:
                theirs = resolution(postgres, template.format(*as_given))
            except psycopg.ProgrammingError:
                continue  # The stage refuses it before the rewriter sees it.
            assert resolution(postgres, template.format(*as_chosen)) == theirs, given


def resolution(postgres, call):
    """The function that a call ends up at."""
    with postgres.transaction(force_rollback=True):
        postgres.execute(f"CREATE VIEW chosen AS SELECT {call}")
        return postgres.execute("""
            SELECT substring(ev_action::text FROM ':(?:opno|funcid) ([0-9]+)')
            FROM pg_rewrite WHERE ev_class = 'chosen'::regclass
        """).fetchone()[0]


def test_every_aggregate_of_postgresql_is_known_as_one(postgres):
    names = {name for (name,) in postgres.execute("SELECT proname FROM pg_proc WHERE prokind = 'a'")}
    assert names <= AGGREGATE_NAMES
