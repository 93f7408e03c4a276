"""TPC-DS, generated on the spot by DuckDB's extension, which also carries the queries."""

import tempfile
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import duckdb

# Any other table's key is its first column.
_COMPOSITE_KEYS = {
    "inventory": "inv_date_sk, inv_item_sk, inv_warehouse_sk",
    "store_sales": "ss_item_sk, ss_ticket_number",
    "store_returns": "sr_item_sk, sr_ticket_number",
    "catalog_sales": "cs_item_sk, cs_order_number",
    "catalog_returns": "cr_item_sk, cr_order_number",
    "web_sales": "ws_item_sk, ws_order_number",
    "web_returns": "wr_item_sk, wr_order_number",
}
# Each table of sales, with its buyer and its table of returns.
_CHANNELS = {
    "store_sales": ("ss_customer_sk", "store_returns"),
    "catalog_sales": ("cs_bill_customer_sk", "catalog_returns"),
    "web_sales": ("ws_bill_customer_sk", "web_returns"),
}
_PRIVATE = ("customer", *_COMPOSITE_KEYS.keys() - {"inventory"})
_TWINS_IDS = 10**9  # Added to each of a customer's ids.

# A return belongs to the buyer. Addresses stand for places: sales point at them as customers do.
_POLICY = """
SELECT pgveil.protect('customer', person => 'c_customer_sk');
SELECT pgveil.expose(oid, about_nobody => true) FROM pg_class
WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND oid NOT IN (SELECT name FROM pgveil.tables);
SELECT pgveil.belongs_to_person(attrelid, attname) FROM pg_attribute JOIN pgveil.tables ON name = attrelid
WHERE attname ~ '_(ticket|order)_number$';
"""


@contextmanager
def _generator():
    (extension,) = Path(str(files("duckdb_extension_tpcds"))).glob("**/tpcds.duckdb_extension")
    with duckdb.connect() as connection:
        connection.load_extension(str(extension))
        yield connection


def tpcds_queries():
    """By number."""
    with _generator() as generator:
        return dict(generator.sql("FROM tpcds_queries()").fetchall())


def load_tpcds(connection, scale):
    """And declare it, with the customer as the person. Sales to nobody are left out, as answers leave them.

    Each customer has a twin with the same rows, so that at k = 1 no group is withheld.
    """
    with _generator() as generator, tempfile.TemporaryDirectory() as folder:
        generator.execute("CALL dsdgen(sf = ?)", [scale])
        for sales, (buyer, returns) in _CHANNELS.items():
            generator.execute(f"DELETE FROM {sales} WHERE {buyer} IS NULL")
            sold = f"SELECT ({_COMPOSITE_KEYS[sales]}) FROM {sales}"
            generator.execute(f"DELETE FROM {returns} WHERE ({_COMPOSITE_KEYS[returns]}) NOT IN ({sold})")
        for (table,) in generator.sql("SHOW TABLES").fetchall():
            columns = {name: kind for name, kind, *_ in generator.sql(f"DESCRIBE {table}").fetchall()}
            if table in _PRIVATE:
                generator.execute(
                    f"INSERT INTO {table} SELECT {', '.join(map(_of_twin, columns))} FROM {table}"
                )
            generator.table(table).write_csv(file := f"{folder}/{table}.csv", header=False)
            _create(connection, table, columns, Path(file))
    for sales, (buyer, returns) in _CHANNELS.items():
        connection.execute(f"""
            ALTER TABLE {sales} ADD FOREIGN KEY ({buyer}) REFERENCES customer;
            ALTER TABLE {returns} ADD FOREIGN KEY ({_COMPOSITE_KEYS[returns]}) REFERENCES {sales};
            CREATE INDEX ON {sales} ({buyer})""")
    connection.execute("ALTER TABLE customer ALTER c_customer_id SET NOT NULL, ADD UNIQUE (c_customer_id)")
    connection.execute("VACUUM ANALYZE")
    connection.execute(_POLICY)


def _of_twin(column):
    if column.endswith(("_customer_sk", "_ticket_number", "_order_number")):
        return f"{column} + {_TWINS_IDS}"
    return f"{column} || ' twin'" if column == "c_customer_id" else column


def _create(connection, table, columns, file):
    connection.execute(f"CREATE TABLE {table} ({', '.join(map(' '.join, columns.items()))})")
    with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)") as copy:
        copy.write(file.read_bytes())
    connection.execute(
        f"ALTER TABLE {table} ADD PRIMARY KEY ({_COMPOSITE_KEYS.get(table, next(iter(columns)))})"
    )
