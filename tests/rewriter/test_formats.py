"""to_date, to_timestamp and to_number against PostgreSQL, on well-formed text and on damaged text."""

import random

import psycopg
import pytest

from pgveil.model.errors import Unsupported
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.scalar.formats import reading

MOMENT_FORMATS = [
    *(
        "YYYY-MM-DD",
        "YYYYMMDD",
        "DD/MM/YYYY",
        "MM/DD/YY",
        "YYMMDD",
        "dd.mm.yyyy",
        "YYYY-MM",
        "YYYY",
        "DD Mon",
    ),
    *("DD-MON-YY", "DDMonYYYY", "Mon DD, YYYY", "FMMonth FMDD, YYYY", "Dy, DD Mon YYYY HH24:MI:SS", "HH24MI"),
    *("YYYY-MM-DD HH24:MI:SS.US", 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"', "MM/DD/YYYY HH:MI AM", "YYYYMMDDHH24MISS"),
    *("YYYY-MM-DD HH24:MI:SS.FF3TZH:TZM", 'Day DD Month YYYY "at" HH12PM', "YYYY-MM-DD HH24:MI TZHTZM"),
]
NUMBER_FORMATS = [
    *("999999", "999,999", "999,999.99", "FM999990.00", "$999,999.99", "S999999.9", "999999.99MI"),
    *("999999PR", "999999S", "999999.9%", "999999."),
]
MOMENTS = """unnest('{2024-02-29 13:05:09.123456, 2023-02-28, 2000-02-29 12:00, 1900-02-28 00:30, 0004-02-29,
    2023-12-31 23:59:59.999999, 2021-04-30 09:00, 0001-01-01, 9999-10-31}'::timestamptz[])"""
NUMBERS = "unnest('{0, 7, 12.5, -3.25, 1234.56, -99999.99, 654321, 0.05}'::numeric[])"
CASES = [
    *((name, written) for name in ("to_date", "to_timestamp") for written in MOMENT_FORMATS),
    *(("to_number", written) for written in NUMBER_FORMATS),
]


@pytest.fixture(scope="module")
def postgres(server):
    with server.database() as database, server.connect(database) as connection:
        connection.execute("SET jit = off; SET TimeZone = 'America/St_Johns'")
        for name in ("to_date", "to_timestamp", "to_number"):
            connection.execute(f"""
                CREATE FUNCTION try_{name}(text, text) RETURNS text LANGUAGE plpgsql AS $$
                BEGIN RETURN {name}($1, $2); EXCEPTION WHEN data_exception THEN RETURN NULL; END $$""")
        yield connection


def well_formed(postgres, name, written):
    values = NUMBERS if name == "to_number" else MOMENTS
    printed = postgres.execute(f"SELECT to_char(v, %s) FROM {values} v", [written])
    return [text.strip() for (text,) in printed]


def damaged(text, rng):
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(text) + 1)
        new = rng.choice([*"00112233456789", *" -/.,:+$<Tzé\n", "", "", "  ", "Feb", "pm", "999"])
        text = text[:at] + new + rng.choice([text[at + 1 :]] * 4 + [text[at:]] * 2 + [""])
    return text


def read(postgres, name, written, texts, *, guarded=True):
    """Each text, our value and PostgreSQL's."""
    sql = f"{name}({{0}}, {{1}})"
    ours = (reading(name, sql, written.encode()) if guarded else sql).format("v", literal(written))
    query = f"SELECT v, ({ours})::text, try_{name}(v, {literal(written)}) FROM unnest($1::text[]) v"
    return psycopg.RawCursor(postgres).execute(query, [texts]).fetchall()


@pytest.mark.parametrize(("name", "written"), CASES)
def test_what_to_char_writes_is_read_as_postgresql_reads_it(postgres, name, written):
    rows = read(postgres, name, written, well_formed(postgres, name, written))
    assert [row for row in rows if row[1] != row[2]] == []
    assert any(ours for _, ours, _ in rows)


@pytest.mark.parametrize(("name", "written"), CASES)
def test_damaged_text_never_fails(postgres, name, written, request):
    rng, copies = random.Random(written), 3000 if request.config.getoption("--full") else 60
    texts = [damaged(text, rng) for text in well_formed(postgres, name, written) * copies]
    assert all(ours in (None, theirs) for _, ours, theirs in read(postgres, name, written, texts))
    with pytest.raises(psycopg.DataError):
        read(postgres, name, written, texts, guarded=False)


@pytest.mark.parametrize("written", ["YYYY-MM-DD", "DD/MM/YY", "YYYYMMDD"])
def test_just_the_days_of_the_calendar_are_read(postgres, written):
    texts = [
        written.replace("YYYY", year)
        .replace("YY", year[2:])
        .replace("MM", f"{month:02}")
        .replace("DD", f"{day:02}")
        for year in ("1900", "2000", "2023", "2024", "0400", "0100", "1996")
        for month in range(1, 14)
        for day in (1, 28, 29, 30, 31, 32)
    ]
    assert [row for row in read(postgres, "to_date", written, texts) if row[1] != row[2]] == []


@pytest.mark.parametrize(
    ("name", "written", "text"),
    [
        ("to_date", "YYYY-MM-DD", "2024-3-9"),
        ("to_date", "YYYY-MM-DD", " 2024/03/09 10:00:00"),
        ("to_date", "YYYY-MM-DD", "2024-03"),
        ("to_date", "YYYY-MM-DD", "0000-00-00"),
        ("to_date", "MM/DD/YY", "2/29/2024"),
        ("to_date", "DD Mon YYYY", "9MAR2024"),
        ("to_timestamp", "YYYY-MM-DD HH24:MI:SS", "2024-03-09"),
        ("to_timestamp", 'YYYY-MM-DD"T"HH24:MI', "2024-03-09 13:05"),
        ("to_number", "999,999.99", "$1,234.5"),
        ("to_number", "9999.99", "12 kg"),
        ("to_number", "9.99", ".5"),
    ],
)
def test_loose_spellings_are_read(postgres, name, written, text):
    ((_, ours, theirs),) = read(postgres, name, written, [text])
    assert ours == theirs is not None


@pytest.mark.parametrize(
    "written",
    [
        *(
            "",
            "J",
            "YYYY-DDD",
            "IYYY-IW",
            "YYY",
            "DDth",
            "DD-MM-DD",
            "MM Mon",
            "YYYY-MM-DDTHH24",
            "AM HH",
            "SSSS",
        ),
        *("FXYYYY", "YYYY BC", "TMMonth", "FMDDMM", "YYYY1MM", 'YYYY"1"MM', "YYYY TZ", "YYYY" + " " * 100),
    ],
)
def test_other_formats_of_moments_are_refused(written):
    with pytest.raises(Unsupported):
        reading("to_date", "", written.encode())


@pytest.mark.parametrize(
    "written", ["", "9G999D99", "L999", "RN", "9V9", "9.9EEEE", "9.9.9", "S9PR", "9" * 101]
)
def test_other_formats_of_numbers_are_refused(written):
    with pytest.raises(Unsupported):
        reading("to_number", "", written.encode())
