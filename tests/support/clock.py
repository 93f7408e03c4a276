"""Move the ledger's clock."""

from psycopg.sql import SQL


def set_clock(connection, moment):
    function = "CREATE OR REPLACE FUNCTION pgveil._now() RETURNS timestamptz STABLE LANGUAGE sql RETURN {}"
    connection.execute(SQL(function).format(moment))
