"""Casts of text to dates and timestamps against PostgreSQL's own, under each order of day, month and year."""

import itertools
import random

import pytest

from pgveil.rewriter.scalar.moment_text import ZONES, read_moment
from pgveil.rewriter.types import MOMENTS

DATES = """{Y}-{m}-{d}|{Y}/{m}/{d}|{Y}.{m}.{d}|{Y} {m} {d}|{Y}{mm}{dd}|{y}{mm}{dd}|{m}/{d}/{Y}|{d}.{m}.{Y}
|{m}-{d}-{y}|{y}/{m}/{d}|{M} {d}, {Y}
|{M} {d} {Y}|{d} {M} {Y}|{d}-{M}-{Y}|{d}-{M}-{y}|{d} {M} {y}|{Y}-{M}-{d}|{M}-{d}-{Y}
|{d}/{M}/{Y}|{d}{M}{Y}|{W}, {d} {M} {Y}|{W} {M} {d} {Y}|{W}, {M} {d}, {Y}""".replace("\n", "").split("|")
MONTHS = ["Jan", "february", "FEB", "March", "Apr", "May", "June", "Jul", "Sep", "Sept", "September", "Dec"]
TIMES = ["", "", " 0:00", " 13:05", " 9:5:7", " 23:59:59.9999999", " 24:00", " 24:01", " 23:59:60", " 12:60"]
TIMES += [" 1:05 PM ", " 12:30:01am ", ", 11:00 pm ", " 13:05 PM ", " 101500", " 1015"]
OFFSETS = ["", "", "", " +01", "+1", "-08:00", " -0330", "+15:59", "+16", " UTC+2", " nowhere"]
WHOLE = ["infinity", " -Infinity ", "epoch", "2024-03-09T10:15:00Z", "20240309T101500Z", "2024-03-09Z"]
WHOLE += ["Sat Mar 09 10:00:00 2024", "Sat Mar  9 10:00:00 UTC 2024", "Sat Mar 09 10:00:00.5 2024 PST"]
WHOLE += ["2024-03-09 UTC", "\t2024-3-9\n", *(f"2024-03-09 10:00 {zone.upper()}" for zone in ZONES)]


def spelling(rng):
    year = rng.choice([69, 1900, 1970, 2000, 2012, 2023, 2024, 9999])
    month, day = rng.choice([0, 1, 2, 2, 4, 9, 12, 13]), rng.choice([0, 1, 9, 12, 13, 28, 29, 30, 31, 32])
    width, time = rng.choice([1, 2]), rng.choice(TIMES)
    date = rng.choice(DATES).format(
        Y=f"{year:04}",
        y=f"{year % 100:02}",
        m=f"{month:0{width}}",
        d=f"{day:0{width}}",
        mm=f"{month:02}",
        dd=f"{day:02}",
        M=rng.choice(MONTHS),
        W=rng.choice(["Mon", "Tues", "Wednesday", "THU", "Saturday"]),
    )
    return date + time + (rng.choice(OFFSETS) if ":" in time else "")


def damaged(text, rng):
    at = rng.randrange(len(text))
    return text[:at] + rng.choice(["", *"0123456789 -+/.,:#=tzé"]) + text[at + rng.choice([0, 1]) :]


@pytest.fixture(scope="module")
def postgres(server):
    rng = random.Random(1)
    usual = [*WHOLE, *(spelling(rng) for _ in range(3000))]
    with server.database() as database, server.connect(database) as connection:
        connection.execute(
            "SET jit = off; SET TimeZone = 'America/Adak'; CREATE TABLE texts (v text, usual bool)"
        )
        connection.execute("INSERT INTO texts SELECT unnest(%s::text[]), true", [usual])
        connection.execute(
            "INSERT INTO texts SELECT unnest(%s::text[]), false", [[damaged(t, rng) for t in usual * 2]]
        )
        for kind in MOMENTS:
            connection.execute(f"""
                CREATE FUNCTION as_{kind}(text, style text) RETURNS {kind}
                LANGUAGE plpgsql SET DateStyle = ISO AS $$
                BEGIN
                    PERFORM set_config('DateStyle', style, true);
                    RETURN $1::{kind};
                EXCEPTION WHEN data_exception THEN
                    RETURN NULL;
                END $$""")
        connection.execute("SET DateStyle = 'ISO, YMD'")  # As on the source.
        yield connection


@pytest.mark.parametrize("order", ["MDY", "DMY", "YMD"])
@pytest.mark.parametrize("kind", MOMENTS)
def test_usual_spellings_are_read_and_none_is_misread_or_fails(postgres, kind, order):
    ours = read_moment("text", kind).total.format("v", f"'{order}'")
    rows = postgres.execute(
        f"SELECT v, usual, ({ours})::text, as_{kind}(v, '{order}')::text FROM texts"
    ).fetchall()
    assert sum(our is not None for _, _, our, _ in rows) > 1000
    assert [row for row in rows if row[1] and row[2] != row[3]] == []
    assert [row for row in rows if None not in row and row[2] != row[3]] == []


@pytest.mark.parametrize("kind", MOMENTS)
def test_no_sequence_of_the_parts_of_a_time_fails(postgres, kind):
    parts = [
        ["0001-01-01", "9999-12-31"],
        ["", "t", " ", ",  "],
        [
            "",
            "0:0",
            "12:59",
            "23:59:60",
            "24:00:00",
            "9:59:59.999999999999",
            "0000",
            "235959",
            "235959.9999999",
        ],
        ["", "am", " pm"],
        ["", " "],
        [
            "",
            "z",
            "est",
            "+0",
            "-15",
            "-15:59",
            "+15:59:59",
            "-1559",
            "+0000",
            "utc+15:59",
            "gmt-0",
            "utc-15",
        ],
    ]
    ours = read_moment("text", kind).total.format("v", "'MDY'")
    query = f"SELECT v, ({ours})::text, as_{kind}(v, 'MDY')::text FROM unnest(%s::text[]) v"
    rows = postgres.execute(query, [list(map("".join, itertools.product(*parts)))])
    read = [row for row in rows if row[1] is not None]
    assert len(read) > 1000
    assert [row for row in read if row[1] != row[2]] == []
