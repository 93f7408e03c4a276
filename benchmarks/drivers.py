"""Time each kind of statement through psql, JDBC and asyncpg, directly and through the proxy.

A figure is the median of the milliseconds that the client waits for all rows, after some runs to warm up.
"""

import asyncio
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pgveil.proxy.stage.cluster import find_binaries
from support.proxy import deploy
from support.source import run_source_server

JDBC = "/usr/share/java/postgresql.jar"
COPIED_ROWS = 10_000
SIZES = {"small": (5_000, 80_000), "large": (100_000, 800_000)}  # People, with ten events each, and codes.
DATA = """
SELECT setseed(0.18);
CREATE TABLE codes AS SELECT n, md5(n::text) AS code FROM generate_series(1, {codes}) n;
CREATE TABLE people AS
SELECT id, floor(4 * random())::int AS region, 18 + floor(60 * random())::int AS age
FROM generate_series(1, {people}) id;
ALTER TABLE people ADD PRIMARY KEY (id);
CREATE TABLE events AS
SELECT person, 3 * person + floor(3 * random())::int AS session_id,
       now() - random() * interval '60 days' AS at,
       (ARRAY['home', 'search', 'item', 'cart', 'thanks'])[1 + floor(5 * random() ^ 1.5)] AS page,
       '/shop/' || floor(1000 * random()) || '?from=' || md5(random()::text) AS url,
       round(100 * random() ^ 2)::int AS amount
FROM (SELECT 1 + floor({people} * random())::int AS person FROM generate_series(1, 10 * {people})) visitors
ORDER BY at;
ALTER TABLE events ADD FOREIGN KEY (person) REFERENCES people;
CREATE INDEX ON events (at);
SELECT pgveil.expose('codes'), pgveil.protect('people', person => 'id');
SELECT pgveil.belongs_to_person('events', 'session_id');
SELECT pgveil.set_time('events', 'at', closes_after => '1 hour');
"""
FRESH = "SET pgveil.reuse = off"
BY_PAGE = "SELECT page, count(*), avg(amount) FROM events GROUP BY 1"
BY_REGION = "SELECT region, count(*) FROM people GROUP BY 1"
DAILY = (
    "SELECT at::date, count(*) FROM events WHERE at >= current_date - {} AND at < current_date - 1 GROUP BY 1"
)


@dataclass(frozen=True)
class Case:
    sql: str  # With {run}, each run is a statement that has not been seen before.
    before: Sequence[str] = ()
    fetch_size: int = 0
    has_plain_form: bool = True


CASES = {
    "A catalog query": Case("SELECT relname FROM pg_class ORDER BY 1 LIMIT 100"),
    "100 public rows": Case("SELECT * FROM codes LIMIT 100"),
    "100 public rows, through the stage": Case("SELECT n, code, random() FROM codes LIMIT 100"),
    "All public rows": Case("SELECT * FROM codes"),
    "All public rows, 1,000 at a time": Case("SELECT * FROM codes", fetch_size=1000),
    "All public rows, by COPY": Case("COPY codes TO STDOUT"),
    "80,000 public rows, through the stage": Case("SELECT n, code, random() FROM codes LIMIT 80000"),
    "A fresh count": Case("SELECT count(*) FROM people", [FRESH]),
    "A fresh count and average by page": Case(BY_PAGE, [FRESH]),
    "The same, stored": Case(BY_PAGE),
    "A derived answer": Case("SELECT count(*) FROM people WHERE region IN (1, 2, 4 + {run})", [BY_REGION]),
    "A daily chart of closed days": Case(DAILY.format("30 - {run}"), [DAILY.format(50)]),
    "A fresh answer from a temporary view": Case(
        "SELECT page, count(*) FROM seen GROUP BY 1",
        [FRESH, "CREATE TEMP VIEW seen AS SELECT page FROM events JOIN people ON id = person WHERE age > 30"],
    ),
    "Saving a stored answer": Case(f"CREATE TEMP TABLE saved{{run}} AS {BY_PAGE}"),
    "Reading a saved answer": Case("SELECT * FROM saved", [f"CREATE TEMP TABLE saved AS {BY_PAGE}"]),
    "COPY FROM, 10,000 rows": Case("COPY mine FROM STDIN", ["CREATE TEMP TABLE mine (n int, code text)"]),
    "A fresh join by session": Case(
        "SELECT count(*) FROM events a JOIN events b USING (session_id) "
        "WHERE a.page = 'cart' AND b.page = 'thanks'",
        [FRESH],
    ),
    "A fresh regular expression": Case(
        "SELECT count(*) FROM events WHERE url ~ '/[0-9]*7[?]from=[a-f]'", [FRESH]
    ),
    "A fresh profile": Case("SELECT * FROM pgveil.profile('people')", [FRESH], has_plain_form=False),
}


def through_psql(folder, url, statements, fetch_size):
    script = [f"\\set FETCH_COUNT {fetch_size}", "\\timing on", "\\o /dev/null"]
    for sql in statements:
        script.append(
            "\\" + sql.lower().replace("stdin", str(folder / "rows")) if "STDIN" in sql else f"{sql};"
        )
    command = [find_binaries() / "psql", "-XAq", "-v", "ON_ERROR_STOP=1", url]
    return [float(each) for each in re.findall(r"Time: ([\d.]+)", output_of(command, "\n".join(script)))]


def through_jdbc(folder, url, statements, fetch_size):
    login = urlsplit(url)
    address = f"jdbc:postgresql://{login.hostname}:{login.port}{login.path}"
    command = ["java", "-cp", f"{JDBC}:{folder}", "Timed", address, login.username, login.password]
    printed = output_of([*command, str(fetch_size), folder / "rows"], "\0".join(statements))
    return [float(each) for each in printed.split()]


def output_of(command, text):
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    if done.returncode:
        raise click.ClickException(done.stderr)
    return done.stdout


def through_asyncpg(folder, url, statements, fetch_size):
    async def discard(_):
        pass

    async def run(connection, sql):
        if sql.endswith("FROM STDIN"):
            await connection.copy_to_table(sql.split()[1], source=folder / "rows")
        elif sql.endswith("TO STDOUT"):
            await connection.copy_from_table(sql.split()[1], output=discard)
        elif fetch_size:
            async with connection.transaction():
                cursor = await connection.cursor(sql)
                while await cursor.fetch(fetch_size):
                    pass
        else:
            await connection.fetch(sql)

    async def run_all():
        connection, times = await asyncpg.connect(url), []
        for sql in statements:
            start = time.perf_counter()
            await run(connection, sql)
            times.append(1e3 * (time.perf_counter() - start))
        await connection.close()
        return times

    return asyncio.run(run_all())


CLIENTS = {"psql": through_psql, "JDBC": through_jdbc, "asyncpg": through_asyncpg}


def milliseconds(client, folder, url, case, runs):
    statements = [*case.before, *(case.sql.format(run=run) for run in range(runs + (runs + 1) // 2))]
    times = client(folder, url, statements, case.fetch_size)
    assert len(times) == len(statements)
    median = statistics.median(times[-runs:])
    return f"{median:,.0f}" if median >= 10 else f"{median:.2g}"


def measure(deployment, folder, case, runs):
    """A cell for each client, and then how many statements each was charged for."""
    cells, charges = [], []
    for client in CLIENTS.values():
        analyst = deployment.create_analyst()
        direct = milliseconds(client, folder, deployment.dsn, case, runs) if case.has_plain_form else "none"
        cells.append(f"{direct} / {milliseconds(client, folder, deployment.url(analyst), case, runs)}")
        with deployment.connect(analyst) as connection:
            charges.append(str(deployment.charges(connection)))
    return [*cells, " ".join(charges)]


@click.command(help=__doc__)
@click.option("--size", "sizes", type=click.Choice(list(SIZES)), multiple=True, default=list(SIZES))
@click.option("--only", default="", help="A regular expression for the titles to run.")
@click.option("--runs", type=click.IntRange(1, 15), default=9, help="Half as many come first, to warm up.")
def main(sizes, only, runs):
    with run_source_server() as server, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(
            ["javac", "-cp", JDBC, "-d", folder, Path(__file__).with_name("Timed.java")], check=True
        )
        (folder / "rows").write_text("".join(f"{n}\tcode {n}\n" for n in range(COPIED_ROWS)))
        for size in sizes:
            people, codes = SIZES[size]
            with deploy(server) as deployment:
                deployment.steward.execute(DATA.format(people=people, codes=codes))
                deployment.steward.execute("VACUUM ANALYZE")
                print(
                    f"{people:,} people, {codes:,} public rows: direct / pgveil ms",
                    *CLIENTS,
                    "Charges",
                    sep=" | ",
                )
                with deployment.serving():
                    for title, case in CASES.items():
                        if re.search(only, title):
                            print(title, *measure(deployment, folder, case, runs), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
