"""The stage's machine has other time zone data and collations than the source's."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from pgveil.proxy.stage.cluster import find_binaries
from support.answers import assert_same_answer
from support.proxy import PGVEIL, deploy, sqlstate

MONTHS = "SELECT date_trunc('month', hired), count(*) FROM staff GROUP BY 1 ORDER BY 1"
STAFF = """
    DROP COLLATION pg_catalog."de-x-icu";
    CREATE COLLATION pg_catalog."de-x-icu" (provider = icu, locale = 'tr-u-kn');
    CREATE COLLATION pg_catalog.only_there (provider = icu, locale = 'en');
    CREATE TABLE staff AS
    SELECT id, timestamptz '2020-01-15Z' + id % 2 * interval '6 months' AS hired,
           (ARRAY['room 9', 'room 10', 'kiosk'])[id % 3 + 1] COLLATE "de-x-icu" AS room,
           (ARRAY['red', 'Green'])[id % 2 + 1] COLLATE "de-x-icu" AS team,
           'x' COLLATE only_there AS grade
    FROM generate_series(1, 601) id;
    SELECT pgveil.protect('staff', 'id')
"""


@pytest.fixture(scope="module")
def other_machine():
    """The environment for a copy of PostgreSQL in which Denver has no summer time and Rome does not exist."""
    binaries = find_binaries()
    program = (binaries / "postgres").read_bytes()
    if not (built_with := re.search(rb"--with-system-tzdata=([^']+)", program)):
        pytest.skip("this PostgreSQL has time zone data of its own")
    zones = built_with[1].decode()
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        shutil.copytree(
            zones, ours := folder / "z", ignore=shutil.ignore_patterns("posix", "right", "localtime")
        )
        shutil.copy(ours / "America/Phoenix", ours / "America/Denver")
        (ours / "Europe/Rome").unlink()
        (folder / "bin").mkdir()
        (folder / "lib").symlink_to(binaries.parent / "lib")
        shutil.copy(binaries / "initdb", folder / "bin")
        moved = program.replace(zones.encode(), str(ours).ljust(len(zones), "/").encode())
        (folder / "bin/postgres").write_bytes(moved)
        (folder / "bin/postgres").chmod(0o755)
        yield os.environ | {"PGVEIL_POSTGRES_BIN": str(folder / "bin")}


@pytest.fixture(scope="module")
def apart(server, other_machine):
    with deploy(server) as deployed:
        deployed.steward.execute(STAFF)
        with deployed.serving(env=other_machine):
            yield deployed


@pytest.mark.parametrize(
    ("zone", "sql", "parameters"),
    [
        ("America/Denver", MONTHS, None),
        ("America/Denver", "SELECT count(*) FROM staff WHERE hired < '2020-07-14 17:30'", None),
        ("UTC", "SELECT count(*) FROM staff WHERE hired < '2020-07-14 17:30 America/Denver'", None),
        ("UTC", "SELECT max(hired) AT TIME ZONE %s FROM staff", ["america/denver"]),
    ],
)
def test_a_zone_whose_rules_differ_is_refused_for_free(apart, zone, sql, parameters):
    with apart.connect() as analyst:
        analyst.execute(f"SET TimeZone = '{zone}'")
        with pytest.raises(psycopg.errors.FeatureNotSupported, match='"america/denver", from 1970-04-26'):
            analyst.execute(sql, parameters)
        assert apart.charges(analyst) == 0


@pytest.mark.parametrize(
    ("zone", "sql"),
    [
        ("America/Denver", "SELECT count(*) FROM staff WHERE team <> 'Europe/Rome'"),
        ("America/Chicago", MONTHS),
        ("UTC", "SELECT team, count(*) FROM staff GROUP BY 1 ORDER BY 1"),
        (
            "UTC",
            "SELECT room, count(*) FROM staff GROUP BY 1 HAVING room = 'kiosk'",
        ),
        ("UTC", "SELECT room, sum(id) AS room_ids FROM staff GROUP BY 1 ORDER BY room_ids"),
        ("UTC", 'SELECT room, count(*) FROM staff GROUP BY 1 ORDER BY room COLLATE "C"'),
        ("UTC", "SELECT upper(room), count(*) FROM staff WHERE room > 'room 9' GROUP BY 1"),
    ],
)
def test_what_the_difference_does_not_touch_is_answered(server, apart, zone, sql):
    with apart.connect() as analyst, server.connect(apart.database) as truth:
        for each in (analyst, truth):
            each.execute(f"SET TimeZone = '{zone}'")
        assert_same_answer(analyst.execute(sql), truth.execute(sql))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT room, count(*) FROM staff GROUP BY 1 ORDER BY 1",
        "SELECT count(*) FROM staff GROUP BY room ORDER BY room || '' LIMIT 2",
        "SELECT *, rank() OVER (ORDER BY r) FROM (SELECT room, count(*) FROM staff GROUP BY 1) t(r, n)",
        "SELECT upper(room), n FROM (SELECT room, count(*) AS n FROM staff GROUP BY 1) t",
        "SELECT room < 'room 9' FROM (SELECT room, count(*) FROM staff WHERE id % 3 = 1 GROUP BY 1) t",
    ],
)
def test_text_that_the_stage_would_order_or_change_differently_is_refused(apart, sql):
    with apart.connect() as analyst, pytest.raises(psycopg.errors.FeatureNotSupported, match="differently"):
        analyst.execute(sql)


def test_a_collation_that_the_stage_lacks_is_named_for_free(apart):
    with apart.connect() as analyst:
        with pytest.raises(psycopg.errors.FeatureNotSupported, match='lacks collation "only_there"'):
            analyst.execute("SELECT grade, count(*) FROM staff GROUP BY 1")
        assert apart.charges(analyst) == 0
        assert sqlstate(analyst, "SELECT count(*) FROM staff WHERE grade > 'a'") is None


def test_a_default_zone_that_the_stage_lacks_is_one_line(deployment, other_machine):
    deployment.steward.execute(f"ALTER DATABASE {deployment.database} SET TimeZone = 'Europe/Rome'")
    command = [PGVEIL, "serve", "--listen", "127.0.0.1:0", "--database", deployment.dsn]
    result = subprocess.run(command, env=other_machine, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, 'TimeZone, "Europe/Rome": install' in line) == (1, True)
