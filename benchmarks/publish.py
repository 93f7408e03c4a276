"""Measure `pgveil publish` on the Adult census data: loss and time, or with --rows how it scales.

FOLDER holds adult.csv and the adult_hierarchy_*.csv files of ARX's repository.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import click
import psutil
import psycopg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pgveil.publisher.publish import publish
from pgveil.publisher.specification import read_specification
from pgveil.sql.migrate import migrate
from support.source import run_source_server

COLUMNS = ["sex", "age", "race", "marital-status", "education", "native-country", "workclass"]
CASES = {
    "k5": {"k": 5},
    "k10": {"k": 10},
    "k10l3": {"k": 10, "l": 3},
    "k10t0.2": {"k": 10, "t": 0.2},
}
METHODS = ("local", "full-domain")

# Run by another interpreter, since anjana pins old libraries. It times the call alone.
ANJANA = """
import contextlib, json, sys, time
import pandas
from anjana.anonymity import k_anonymity, l_diversity, t_closeness
folder, columns, case = json.loads(sys.argv[1])
def read(name, **options):
    return pandas.read_csv(f"{folder}/{name}.csv", sep=";", dtype=str, **options)
table = read("adult")[[*columns, "occupation"]]
trees = {column: dict(read(f"adult_hierarchy_{column}", header=None)) for column in columns}
call = l_diversity if "l" in case else t_closeness if "t" in case else k_anonymity
start = time.process_time()
with contextlib.redirect_stdout(None):
    call(table, [], columns, *["occupation"] * (len(case) - 1), *case.values(), 5, trees)
print(time.process_time() - start)
"""


def load(steward, folder):
    steward.execute("""
        CREATE TABLE adult (sex text, age int, race text, "marital-status" text, education text,
                            "native-country" text, workclass text, occupation text, "salary-class" text);
        SELECT pgveil.protect_rows('adult')
    """)
    with steward.cursor().copy("COPY adult FROM STDIN (FORMAT csv, DELIMITER ';', HEADER)") as copy:
        copy.write((folder / "adult.csv").read_bytes())


def enlarge(steward, rows):
    """Plain copies would be anonymous already, so ages move by up to 2 and a tenth of the rest changes."""
    redrawn = ", ".join(
        f"""CASE WHEN random() < 0.1
                 THEN (SELECT array_agg("{column}"::name) FROM adult)[1 + floor(random() * total)]::text
                 ELSE "{column}" END AS "{column}" """
        for column in COLUMNS
        if column != "age"
    )
    steward.execute(f"""
        DROP TABLE IF EXISTS large, copy; SELECT setseed(0);
        CREATE TABLE large AS
        SELECT least(greatest(age + floor(random() * 5)::int - 2, 17), 90) AS age, {redrawn}, occupation
        FROM (SELECT count(*)::int AS total FROM adult) AS size, generate_series(0, {rows} / total), adult
        LIMIT {rows};
        SELECT pgveil.protect_rows('large')
    """)
    steward.execute("VACUUM ANALYZE large")


def specify(path, folder, table, method, case, ranges):
    settings = {"table": table, "into": "copy", "method": method, "sensitive": "occupation", "suppress": 0.05}
    lines = [f"{key} = {json.dumps(value)}" for key, value in (settings | case).items()]
    lines.append("[quasi_identifiers]")
    for column in COLUMNS:
        rule = f"hierarchy = {json.dumps(str(folder / f'adult_hierarchy_{column}.csv'))}"
        lines.append(f"{column} = {{{'' if ranges and column == 'age' else rule}}}")
    path.write_text("\n".join(lines))


def measure(dsn, path):
    """The summary, CPU seconds of both processes, seconds by the clock, and each process's peak megabytes."""
    with psycopg.connect(dsn, autocommit=True) as connection:
        backend = psutil.Process(connection.info.backend_pid)
        cpu, clock = time.process_time(), time.perf_counter()
        summary = publish(connection, read_specification(path), replace=True).summary
        cpu, clock = time.process_time() - cpu + sum(backend.cpu_times()[:2]), time.perf_counter() - clock
        status = Path(f"/proc/{backend.pid}/status").read_text()
    peaks = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, int(status.split("VmHWM:")[1].split()[0])
    return summary, cpu, clock, *(peak // 1024 for peak in peaks)


def compare(steward, dsn, folder, path, *, ranges, anjana, out):
    print("case     method          NCP  suppressed  CPU s  clock s  anjana s  ratio")
    for name, case in CASES.items():
        peer = float("nan")
        if anjana:
            command = [anjana, "-c", ANJANA, json.dumps([str(folder), COLUMNS, case])]
            peer = median(float(subprocess.check_output(command)) for _ in range(3))
        for method in METHODS:
            specify(path, folder, "adult", method, case, ranges)
            (summary, *_), cpus, clocks, *_ = zip(*(measure(dsn, path) for _ in range(3)), strict=True)
            print(
                f"{name:8} {method:11} {summary.ncp:7.5f} {summary.suppressed:11} {median(cpus):6.2f} "
                f"{median(clocks):8.2f} {peer:9.2f} {median(cpus) / peer:6.2f}",
                flush=True,
            )
            if out:
                with steward.cursor().copy("COPY copy TO STDOUT (FORMAT csv, DELIMITER ';', HEADER)") as copy:
                    (out / f"{method}-{name}.csv").write_bytes(b"".join(copy))


def scale(steward, dsn, folder, path, *, ranges, sizes):
    print("      rows method          NCP   CPU s  clock s  pgveil MB  server MB")
    for rows in sizes:
        enlarge(steward, rows)
        for method in METHODS:
            specify(path, folder, "large", method, CASES["k10"], ranges)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # For a peak of its own.
                summary, cpu, clock, ours, server = fresh.submit(measure, dsn, path).result()
            print(
                f"{rows:10} {method:11} {summary.ncp:7.5f} {cpu:7.1f} {clock:8.1f} {ours:10} {server:10}",
                flush=True,
            )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--ranges", is_flag=True, help="Let the search pick the ranges of age.")
@click.option("--anjana", metavar="PYTHON", help="An interpreter that has anjana, to time beside pgveil.")
@click.option("--out", type=click.Path(exists=True, path_type=Path), help="A folder for the copies, as CSV.")
@click.option("--rows", type=int, multiple=True, help="Enlarge the data to this size. Can be repeated.")
def main(folder, ranges, anjana, out, rows):
    with (
        run_source_server() as server,
        server.database() as database,
        server.connect(database) as steward,
        tempfile.TemporaryDirectory() as scratch,
    ):
        migrate(steward)
        load(steward, folder)
        setting = steward, server.url(database), folder, Path(scratch, "adult.toml")
        if rows:
            scale(*setting, ranges=ranges, sizes=rows)
        else:
            compare(*setting, ranges=ranges, anjana=anjana, out=out)


if __name__ == "__main__":
    main()
