"""TPC-H, generated on the spot."""

import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import duckdb

_MONEY = "numeric(15, 2)"
_TABLES = {
    "nation": "n_nationkey int PRIMARY KEY, n_name text, n_regionkey int, n_comment text",
    "customer": f"""c_custkey int PRIMARY KEY, c_name text, c_address text, c_nationkey int, c_phone text,
        c_acctbal {_MONEY}, c_mktsegment text, c_comment text""",
    "orders": f"""o_orderkey int PRIMARY KEY, o_custkey int, o_orderstatus text, o_totalprice {_MONEY},
        o_orderdate date, o_orderpriority text, o_clerk text, o_shippriority int, o_comment text""",
    "lineitem": f"""l_orderkey int, l_partkey int, l_suppkey int, l_linenumber int, l_quantity {_MONEY},
        l_extendedprice {_MONEY}, l_discount {_MONEY}, l_tax {_MONEY}, l_returnflag text, l_linestatus text,
        l_shipdate date, l_commitdate date, l_receiptdate date, l_shipinstruct text, l_shipmode text,
        l_comment text, PRIMARY KEY (l_orderkey, l_linenumber)""",
    "region": "r_regionkey int PRIMARY KEY, r_name text, r_comment text",
    "part": f"""p_partkey int PRIMARY KEY, p_name text, p_mfgr text, p_brand text, p_type text, p_size int,
        p_container text, p_retailprice {_MONEY}, p_comment text""",
    "supplier": f"""s_suppkey int PRIMARY KEY, s_name text, s_address text, s_nationkey int, s_phone text,
        s_acctbal {_MONEY}, s_comment text""",
    "partsupp": f"""ps_partkey int, ps_suppkey int, ps_availqty int, ps_supplycost {_MONEY}, ps_comment text,
        PRIMARY KEY (ps_partkey, ps_suppkey)""",
}
_KEYS = """
ALTER TABLE customer ADD FOREIGN KEY (c_nationkey) REFERENCES nation;
ALTER TABLE orders ADD FOREIGN KEY (o_custkey) REFERENCES customer;
ALTER TABLE lineitem ADD FOREIGN KEY (l_orderkey) REFERENCES orders;
CREATE INDEX ON orders (o_custkey);
"""
_POLICY = """
SELECT pgveil.expose(name) FROM unnest('{nation, region, part, supplier, partsupp}'::regclass[]) AS name;
SELECT pgveil.protect('customer', person => 'c_custkey');
"""


def tpch_queries():
    """By number, as DuckDB's extension carries them."""
    (extension,) = Path(str(files("duckdb_extension_tpch"))).glob("**/tpch.duckdb_extension")
    with duckdb.connect() as connection:
        connection.load_extension(str(extension))
        return dict(connection.sql("FROM tpch_queries()").fetchall())


def peers_queries():
    """The seven on which the benchmarks compare pgveil with other tools."""
    numbered = tpch_queries()
    return {
        "A": "SELECT count(*) FROM orders",
        "B": "SELECT o_orderpriority, count(*), sum(o_totalprice), avg(o_totalprice) FROM orders GROUP BY 1",
        "C": """SELECT extract(year FROM o_orderdate), extract(month FROM o_orderdate), count(*)
                FROM orders GROUP BY 1, 2""",
        "D": "SELECT c_mktsegment, count(*), avg(c_acctbal) FROM customer GROUP BY 1",
        "E": numbered[1],
        "F": numbered[6],
        "G": """SELECT n_name, sum(o_totalprice)
                FROM orders JOIN customer ON c_custkey = o_custkey JOIN nation ON n_nationkey = c_nationkey
                GROUP BY 1""",
    }


def load_tpch(connection, scale):
    """And declare it, with the customer as the person."""
    generator = Path(sys.executable).with_name("tpchgen-cli")
    with tempfile.TemporaryDirectory() as folder:
        options = ["--scale-factor", str(scale), "--output-dir", folder]
        subprocess.run([generator, "csv", *options], check=True, capture_output=True)
        for table, columns in _TABLES.items():
            connection.execute(f"CREATE TABLE {table} ({columns})")
            with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER)") as copy:
                copy.write(Path(folder, f"{table}.csv").read_bytes())
    connection.execute(_KEYS)
    connection.execute("VACUUM ANALYZE")
    connection.execute(_POLICY)
