"""Stall a private read after its charge. A lock on its table would stall it before."""

from contextlib import contextmanager

# The steward has redefined a cast, so that it waits for a lock at one person's row.
_GATE = """
CREATE FUNCTION gate(number int2) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(7) WHERE number = 1000;
    RETURN concat(number);
END $$;
CREATE CAST (int2 AS text) WITH FUNCTION gate(int2);
"""
GATED_COUNT = "SELECT count(*) FROM staff WHERE id::int2::text <> ''"


def install_gate(steward):
    steward.execute(_GATE)


@contextmanager
def closed_gate(server, deployment):
    """It gives a way to ask how many reads wait at it."""
    waiting = """SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = database
                 WHERE (locktype, objid, granted, datname) = ('advisory', 7, false, current_database())"""
    with server.connect(deployment.database) as keeper, keeper.transaction():
        keeper.execute("SELECT pg_advisory_xact_lock(7)")
        yield lambda: deployment.steward.execute(waiting).fetchone()[0]
