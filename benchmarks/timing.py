"""Guess from one timed query whether person 7 is in segment X, through pgveil and on bare PostgreSQL.

Person 7 is moved in and out of the segment at random. A threshold is learned from half of the timings and
tried on the other half, both ways round. It fails if a guess through pgveil is right over 60% of the time,
by more than chance explains, or if bare PostgreSQL gives nothing away.
"""

import random
import statistics
import sys
import time
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy
from support.source import run_source_server

TABLES = """
CREATE TABLE people AS
SELECT id, chr(65 + id % 5) AS segment, md5(id::text) AS note FROM generate_series(1, 10000) id;
CREATE TABLE orders AS SELECT id, 1 + id % 10000 AS pid, id % 97 AS price FROM generate_series(1, 100000) id;
CREATE TABLE lines AS SELECT 1 + n % 100000 AS oid, n % 7 AS amount FROM generate_series(1, 200000) n;
CREATE TABLE days AS SELECT n % 2 AS half, n FROM generate_series(1, 400) n;
ALTER TABLE people ADD PRIMARY KEY (id);
ALTER TABLE orders ADD PRIMARY KEY (id), ADD FOREIGN KEY (pid) REFERENCES people;
ALTER TABLE lines ADD FOREIGN KEY (oid) REFERENCES orders;
ANALYZE;
SELECT pgveil.protect('people', person => 'id'), pgveil.expose('days');
"""
FILTERS = {
    "plain": "(p.id = 7 AND p.segment = 'X')",
    "CASE": "(CASE WHEN p.id = 7 AND p.segment = 'X' THEN true ELSE false END)",
}
COSTLY = "concat({})".format(", ".join(f"md5(lpad(p.note, 1000, '{n}'))" for n in range(100)))
SLOW_MATCH = f"s || p.note LIKE '%{'a' * 900}b'"
HASHED = "md5(md5(md5(md5(md5(md5(g::text))))))"
OWN_ORDERS = "FROM orders mine JOIN people p ON p.id = mine.pid WHERE {}"
SHAPES = {
    "empty join side": "SELECT count(*) FROM people p JOIN orders ON pid = p.id WHERE {}",
    "the same, grouped": "SELECT price, count(*) FROM people p JOIN orders ON pid = p.id WHERE {} GROUP BY 1",
    "EXISTS": "SELECT count(*) FROM orders WHERE EXISTS (SELECT FROM people p WHERE p.id = pid AND {})",
    "NOT EXISTS": """SELECT count(*) FROM orders
        WHERE NOT EXISTS (SELECT FROM people p WHERE p.id = pid AND {})""",
    "NOT EXISTS of a join": f"""SELECT count(*) FROM people q
        WHERE NOT EXISTS (SELECT {OWN_ORDERS} AND p.id = q.id)""",
    "outer join": "SELECT count(p.id), count(*) FROM orders LEFT JOIN people p ON p.id = pid AND {}",
    "UNION ALL": f"SELECT count(*) FROM (SELECT id FROM people UNION ALL SELECT p.id {OWN_ORDERS}) u",
    "subquery in a CASE": """SELECT count(*) FROM people p
        WHERE CASE WHEN {} THEN EXISTS (SELECT FROM orders WHERE pid = p.id AND price > 100) ELSE true END""",
    "index": "SELECT count(*) FROM people p WHERE {}",
    "index, then a join": """SELECT sum(amount) FROM people p, orders o, lines
        WHERE pid = p.id AND oid = o.id AND {}""",
    "costly expression": f"""SELECT count(*) FROM people p
        WHERE CASE WHEN {{}} THEN {COSTLY} <> '' ELSE true END""",
    "join to public rows": """SELECT count(*) FROM people p
        LEFT JOIN days a ON a.half = CASE WHEN {} THEN 1 END LEFT JOIN days b ON b.half = a.half""",
    "public subquery": """SELECT count(*) FROM people p
        WHERE CASE WHEN {} THEN (SELECT count(*) FROM days a, days b WHERE a.n + b.n > p.id) > 0
              ELSE true END""",
    "public derived table": """SELECT count(*) FROM people p WHERE CASE WHEN {} THEN (
            SELECT max(c)
            FROM (SELECT count(*) c FROM generate_series(1, 1500) a, generate_series(1, 1500) b) t
            WHERE c > p.id) > 0 ELSE true END""",
    "one-sided subquery": f"""SELECT count(*) FROM people p WHERE CASE WHEN {{}}
        THEN (SELECT max({HASHED}) FROM generate_series(1, 20000) g) > '' ELSE true END""",
    "long injected value": f"""SELECT count(*) FROM people p, (VALUES (repeat('a', 30000))) t(s)
        WHERE CASE WHEN {{}} THEN {SLOW_MATCH} ELSE true END""",
    "costly injected side": f"""SELECT count(*) FROM people p JOIN generate_series(1, 10000) g
        ON g = p.id AND {HASHED} <> '' WHERE {{}}""",
    "injected, correlated": """SELECT count(*) FROM people p WHERE CASE WHEN {}
        THEN (SELECT count(*) FROM generate_series(1, 100000) g WHERE g = p.id) > 0 ELSE true END""",
    "many withheld groups": """SELECT sum(p.id) FROM people p, days
        WHERE p.id BETWEEN 11 AND 14 OR {} GROUP BY n + length(p.note)""",
    "join to own rows": """SELECT count(*) FROM people p, orders a, orders b, orders c
        WHERE a.pid = p.id AND b.pid = p.id AND c.pid = p.id
          AND ({} OR p.id BETWEEN 100 AND 200 AND a.price = 1)""",
}


def timings(steward, connection, sql, trials):
    """Pairs of the truth and the seconds."""
    truths = [False, True] * (trials // 2)
    random.shuffle(truths)
    connection.execute(sql)
    for matches in truths:
        steward.execute("UPDATE people SET segment = %s WHERE id = 7", ["X" if matches else "Y"])
        start = time.perf_counter()
        connection.execute(sql, prepare=False).fetchall()
        yield matches, time.perf_counter() - start


def accuracy(samples):
    def right(part, threshold, slower):
        return statistics.mean((seconds > threshold) == (matches == slower) for matches, seconds in part)

    halves, scores = (samples[::2], samples[1::2]), []
    for learning, trying in (halves, halves[::-1]):
        rules = [(seconds, slower) for _, seconds in learning for slower in (True, False)]
        scores.append(right(trying, *max(rules, key=lambda rule, part=learning: right(part, *rule))))
    return statistics.mean(scores)


@click.command(help=__doc__)
@click.option("--trials", default=200, show_default=True, help="For each shape and spelling.")
@click.option("--only", default="", help="Part of a shape's name.")
def main(trials, only):
    chance, worst, bare_worst = 3 * 0.5 / trials**0.5, 0, 0
    with run_source_server(fsync="off") as server, deploy(server) as deployment:
        (steward := deployment.steward).execute(TABLES)
        with deployment.serving(), deployment.connect(epsilon=0.5) as analyst:
            print(f"{'shape':22}{'filter':8}bare PostgreSQL      ms  pgveil      ms")
            for name, shape in ((name, shape) for name, shape in SHAPES.items() if only in name):
                for spelling, condition in FILTERS.items():
                    runs = [
                        list(timings(steward, on, shape.format(condition), trials))
                        for on in (steward, analyst)
                    ]
                    bare, ours = map(accuracy, runs)
                    times = [1e3 * statistics.median(seconds for _, seconds in run) for run in runs]
                    print(
                        f"{name:22}{spelling:8}{bare:15.0%}{times[0]:8.1f}{ours:8.0%}{times[1]:8.1f}",
                        flush=True,
                    )
                    worst, bare_worst = max(worst, ours), max(bare_worst, bare)
    if worst > 0.6 + chance or bare_worst < 0.9:
        sys.exit("Failed: pgveil's time tells too much, or the measurement finds no leak where there is one.")


if __name__ == "__main__":
    main()
