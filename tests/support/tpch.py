"""TPC-H's customers and orders, generated on the spot."""

import subprocess
import sys
import tempfile
from pathlib import Path

_TABLES = {
    "nation": "n_nationkey int, n_name text, n_regionkey int, n_comment text",
    "customer": """c_custkey int, c_name text, c_address text, c_nationkey int, c_phone text,
        c_acctbal numeric(15, 2), c_mktsegment text, c_comment text""",
    "orders": """o_orderkey int, o_custkey int, o_orderstatus text, o_totalprice numeric(15, 2),
        o_orderdate date, o_orderpriority text, o_clerk text, o_shippriority int, o_comment text""",
}
_KEYS = """
ALTER TABLE nation ADD PRIMARY KEY (n_nationkey);
ALTER TABLE customer ADD PRIMARY KEY (c_custkey), ADD FOREIGN KEY (c_nationkey) REFERENCES nation;
ALTER TABLE orders ADD PRIMARY KEY (o_orderkey), ADD FOREIGN KEY (o_custkey) REFERENCES customer;
CREATE INDEX ON orders (o_custkey);
"""


def load_tpch(connection, scale):
    """And declare it, with the customer as the person."""
    generator = Path(sys.executable).with_name("tpchgen-cli")
    with tempfile.TemporaryDirectory() as folder:
        options = ["--scale-factor", str(scale), "--tables", ",".join(_TABLES), "--output-dir", folder]
        subprocess.run([generator, "csv", *options], check=True, capture_output=True)
        for table, columns in _TABLES.items():
            connection.execute(f"CREATE TABLE {table} ({columns})")
            with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER)") as copy:
                copy.write(Path(folder, f"{table}.csv").read_bytes())
    connection.execute(_KEYS)
    connection.execute("VACUUM ANALYZE")
    connection.execute("SELECT pgveil.protect('customer', person => 'c_custkey'), pgveil.expose('nation')")
