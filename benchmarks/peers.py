"""Time SmartNoise SQL and Qrlew for speed.py. It runs in their own environment, which `make peers` sets up.

Each line of input names a query, and is answered with a line of JSON: the seconds that each peer took.
Both are given exact ranges, row limits, key lists and, for SmartNoise, joined views.
"""

import json
import sys
import time
import warnings

import psycopg2
import pyqrlew
import snsql
import sqlalchemy

PRIVACY = {"epsilon": 1.0, "delta": 1e-6}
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
            "rebate": ("l_extendedprice * l_discount", 10_500),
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


def run(connection, sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


def smartnoise(connection):
    def table(person, rows, plain, numbers):
        columns = {name: {"type": "datetime" if name.endswith("date") else "string"} for name in plain}
        columns |= {
            name: {"type": "float", "lower": low, "upper": high} for name, (low, high) in numbers.items()
        }
        return {"max_ids": MOST_ROWS[rows], person: {"type": "int", "private_id": True}, **columns}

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
    return snsql.from_connection(
        connection, privacy=snsql.Privacy(**PRIVACY), metadata=metadata, engine="postgres"
    ).execute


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

    def rewrite(sql):
        most = next(rows for table, rows in MOST_ROWS.items() if table in sql)
        private = data.relation(sql).rewrite_with_differential_privacy(
            data, (owners, False), PRIVACY, max_multiplicity=float(most), max_multiplicity_share=1.0
        )
        return private.relation().to_query()

    return rewrite


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def main(dsn):
    warnings.simplefilter("ignore")
    connection = psycopg2.connect(dsn)
    connection.autocommit = True
    rewrite = qrlew(connection, dsn)
    peers = {"SmartNoise": smartnoise(connection), "Qrlew": lambda sql: run(connection, rewrite(sql))}
    run(connection, "SET statement_timeout = '5min'")
    for line in sys.stdin:
        if spellings := QUERIES.get(line.strip()):
            times = {
                name: seconds(ask, sql) for (name, ask), sql in zip(peers.items(), spellings, strict=True)
            }
        else:  # SQL, only to be rewritten.
            times = {"Qrlew": seconds(rewrite, line)}
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
