"""Run SmartNoise SQL and Qrlew for the benchmarks, in their own environment, which `make peers` sets up.

With `times`, each line of input names a query, and is answered with the seconds that each peer took.
With `answers`, each line asks in JSON for a query's noisy rows from each peer, so many times over.
Both peers are given exact ranges, row limits, key lists and, for SmartNoise, joined views.
"""

import json
import sys
import time
import warnings

import psycopg2
import pyqrlew
import snsql
import sqlalchemy

EPSILON, DELTA = 1.0, 1e-6
MOST_ROWS = {"lineitem": 287, "orders": 41, "customer": 1}
RANGES = {
    "customer": {"c_acctbal": (-1000, 10_000)},
    "orders": {"o_totalprice": (0, 600_000)},
    "lineitem": {
        "l_quantity": (0, 50),
        "l_extendedprice": (0, 105_000),
        "l_discount": (0, 0.1),
        "l_tax": (0, 0.08),
    },
}
KEYS = {
    "customer": ["c_mktsegment"],
    "orders": ["o_orderpriority"],
    "lineitem": ["l_returnflag", "l_linestatus"],
    "nation": ["n_name"],
}
UNIQUE = {"customer": "c_custkey", "orders": "o_orderkey", "nation": "n_nationkey"}

LINES = "lineitem JOIN orders ON l_orderkey = o_orderkey"
NATIONS = "orders JOIN customer ON c_custkey = o_custkey JOIN nation ON n_nationkey = c_nationkey"
NET = "l_extendedprice * (1 - l_discount)"
# SmartNoise takes neither joins nor expressions, and fails on large bounds. So money is in thousands.
# By view: its rows, the table that limits them, its plain columns, and each number with its largest value.
VIEWS = {
    "sales": ("orders", "orders", ["o_orderpriority"], {"price": ("o_totalprice / 1000", 600)}),
    "nations": (NATIONS, "orders", ["n_name"], {"price": ("o_totalprice / 1000", 600)}),
    "lines": (
        LINES,
        "lineitem",
        ["l_returnflag", "l_linestatus", "l_shipdate"],
        {
            "l_quantity": ("l_quantity", 50),
            "l_discount": ("l_discount", 0.1),
            "price": ("l_extendedprice / 1000", 105),
            "net": (f"{NET} / 1000", 105),
            "gross": (f"{NET} * (1 + l_tax) / 1000", 114),
            "rebate": ("l_extendedprice * l_discount / 1000", 10.5),
        },
    ),
}

MONTH = "extract(year FROM o_orderdate), extract(month FROM o_orderdate)"
BY_PRIORITY = (
    "SELECT o_orderpriority, count(*) AS n, sum({0}) AS s, avg({0}) AS a FROM {1} GROUP BY o_orderpriority"
)
Q1 = """SELECT l_returnflag, l_linestatus, sum(l_quantity) AS a, sum({0}) AS b, sum({1}) AS c, sum({2}) AS d,
               avg(l_quantity) AS e, avg({0}) AS f, avg(l_discount) AS g, count(*) AS n
        FROM {3} WHERE l_shipdate <= '1998-09-02' GROUP BY l_returnflag, l_linestatus"""
Q6 = """SELECT sum({}) AS s FROM {} WHERE l_shipdate >= '1994-01-01' AND l_shipdate < '1995-01-01'
        AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24"""
BY_NATION = "SELECT n_name, sum({}) AS s FROM {} GROUP BY n_name"
# As each one's parser takes it: SmartNoise's, and then Qrlew's.
QUERIES = {
    "A": ["SELECT count(*) AS n FROM orders"] * 2,
    "B": [BY_PRIORITY.format("price", "sales"), BY_PRIORITY.format("o_totalprice", "orders")],
    "C": [f"SELECT {MONTH.replace(',', ' AS y,')} AS m, count(*) AS n FROM orders GROUP BY {MONTH}"] * 2,
    "D": ["SELECT c_mktsegment, count(*) AS n, avg(c_acctbal) AS a FROM customer GROUP BY c_mktsegment"] * 2,
    "E": [
        Q1.format("price", "net", "gross", "lines"),
        Q1.format("l_extendedprice", NET, f"{NET} * (1 + l_tax)", "lineitem"),
    ],
    "F": [Q6.format("rebate", "lines"), Q6.format("l_extendedprice * l_discount", "lineitem")],
    "G": [BY_NATION.format("price", "nations"), BY_NATION.format("o_totalprice", NATIONS)],
}
# The columns that SmartNoise answers in thousands.
IN_THOUSANDS = {"B": (2, 3), "E": (3, 4, 5, 7), "F": (0,), "G": (1,)}
# Qrlew keeps only a few groups of each person's unless it is told otherwise, and C's people have many.
MOST_GROUPS = {"C": MOST_ROWS["orders"]}


def run(connection, sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


def smartnoise(connection, *, threshold):
    """A way to make its reader, for an ε and a δ. Without a threshold it takes the groups to be public."""

    def table(person, rows, plain, numbers):
        columns = {name: {"type": "datetime" if name.endswith("date") else "string"} for name in plain}
        columns |= {
            name: {"type": "float", "lower": low, "upper": high} for name, (low, high) in numbers.items()
        }
        return {
            "max_ids": MOST_ROWS[rows],
            "censor_dims": threshold,
            person: {"type": "int", "private_id": True},
            **columns,
        }

    tables = {
        "customer": table("c_custkey", "customer", KEYS["customer"], RANGES["customer"]),
        "orders": table("o_custkey", "orders", ["o_orderdate"], {}),
    }
    for view, (rows, limit, plain, numbers) in VIEWS.items():
        columns = ["o_custkey", *plain, *(f"{sql} AS {name}" for name, (sql, _) in numbers.items())]
        run(connection, f"CREATE TEMP VIEW {view} AS SELECT {', '.join(columns)} FROM {rows}")
        tables[view] = table(
            "o_custkey", limit, plain, {name: (0, most) for name, (_, most) in numbers.items()}
        )
    metadata = {"engine": "postgres", "db": {"": tables}}

    def reader(epsilon=EPSILON, delta=DELTA):
        privacy = snsql.Privacy(epsilon=epsilon, delta=delta)
        return snsql.from_connection(connection, privacy=privacy, metadata=metadata, engine="postgres")

    return reader


def qrlew(connection, dsn):
    """Its rewriter."""
    engine = sqlalchemy.create_engine("postgresql+psycopg2://", creator=lambda: psycopg2.connect(dsn))
    data = pyqrlew.Dataset.from_database("db", engine, "public")
    engine.dispose()
    for table, ranges in RANGES.items():
        for column, (low, high) in ranges.items():
            data = data.with_range("public", table, column, float(low), float(high))
    for table, columns in KEYS.items():
        for column in columns:
            values = [value for (value,) in run(connection, f"SELECT DISTINCT {column} FROM {table}")]
            data = data.with_possible_values("public", table, column, values)
    for table, column in UNIQUE.items():
        data = data.with_constraint("public", table, column, data.CONSTRAINT_UNIQUE)
    to_orders = [("l_orderkey", "orders", "o_orderkey")]
    owners = [
        ("customer", [], "c_custkey"),
        ("orders", [], "o_custkey"),
        ("lineitem", to_orders, "o_custkey"),
    ]

    def rewrite(sql, epsilon=EPSILON, most_groups=None):
        most = next(rows for table, rows in MOST_ROWS.items() if table in sql)
        private = data.relation(sql).rewrite_with_differential_privacy(
            data,
            (owners, False),
            {"epsilon": epsilon, "delta": DELTA},
            max_multiplicity=float(most),
            max_multiplicity_share=1.0,
            max_privacy_unit_groups=most_groups,
        )
        return private.relation().to_query()

    return rewrite


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def times(connection, rewrite):
    peers = {
        "SmartNoise": smartnoise(connection, threshold=True)().execute,
        "Qrlew": lambda sql: run(connection, rewrite(sql)),
    }

    def reply(line):
        if spellings := QUERIES.get(line):
            return {
                name: seconds(ask, sql) for (name, ask), sql in zip(peers.items(), spellings, strict=True)
            }
        return {"Qrlew": seconds(rewrite, line)}  # SQL, only to be rewritten.

    return reply


def answers(connection, rewrite):
    reader = smartnoise(connection, threshold=False)

    def from_smartnoise(name, epsilon):
        sql, thousands = QUERIES[name][0], IN_THOUSANDS.get(name, ())
        # Its ε is for each count and sum, so it is lowered until the whole query costs what was asked.
        spent, _ = reader(epsilon).get_privacy_cost(sql)
        _heading, *rows = reader(epsilon * epsilon / spent).execute(sql)
        return [
            [1000 * value if column in thousands else value for column, value in enumerate(row)]
            for row in rows
        ]

    def from_qrlew(name, epsilon):
        return run(connection, rewrite(QUERIES[name][1], epsilon, MOST_GROUPS.get(name)))

    peers = {"SmartNoise": from_smartnoise, "Qrlew": from_qrlew}

    def reply(line):
        asked = json.loads(line)
        return {
            peer: [peers[peer](asked["query"], epsilon) for _ in range(asked["runs"])]
            for peer, epsilon in asked["epsilons"].items()
        }

    return reply


def main(job, dsn):
    warnings.simplefilter("ignore")
    connection = psycopg2.connect(dsn)
    connection.autocommit = True
    reply = {"times": times, "answers": answers}[job](connection, qrlew(connection, dsn))
    run(connection, "SET statement_timeout = '5min'")
    for line in sys.stdin:
        print(json.dumps(reply(line.strip()), default=float), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
