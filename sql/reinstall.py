"""Replace the functions, views, types and triggers of schema `pgveil` with this release's.

Nothing is dropped with CASCADE, which would take columns of our tables and the steward's own views along.
A routine that something else depends on stays, and CREATE OR REPLACE changes it in place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import errors, sql

from pgveil.sql import release

Cursor = psycopg.Cursor[tuple[Any, ...]]

# Each routine as DROP names it, newest first, and where its definition is stored. Replacing it moves that.
_ROUTINES = """
SELECT name, definition::text FROM (
    SELECT oid, 'FUNCTION ' || oid::regprocedure, ctid FROM pg_proc
    WHERE pronamespace = 'pgveil'::regnamespace
    UNION ALL
    SELECT c.oid, CASE relkind WHEN 'v' THEN 'VIEW ' ELSE 'TYPE ' END || c.oid::regclass, r.ctid
    FROM pg_class c LEFT JOIN pg_rewrite r ON ev_class = c.oid AND ev_type = '1'
    WHERE relnamespace = 'pgveil'::regnamespace AND relkind IN ('v', 'c')
    UNION ALL
    SELECT t.oid, format('TRIGGER %I ON %s', tgname, tgrelid::regclass), t.ctid
    FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid JOIN pg_class c ON c.oid = tgrelid
    WHERE pronamespace = 'pgveil'::regnamespace AND relnamespace = pronamespace
) AS routines (oid, name, definition) ORDER BY oid DESC
"""

# For each view, a statement that keeps its columns and makes it read nothing.
_EMPTY_VIEWS = """
SELECT format('CREATE OR REPLACE VIEW %s AS SELECT %s', c.oid::regclass, string_agg(
           format('NULL::%s %s AS %I', format_type(atttypid, atttypmod),
                  'COLLATE ' || nullif(attcollation, 0)::regcollation, attname),
           ', ' ORDER BY attnum))
FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
WHERE relnamespace = 'pgveil'::regnamespace AND relkind = 'v' GROUP BY c.oid
"""

# What the steward has built on the routines that are left.
_DEPENDENTS = """
SELECT string_agg(DISTINCT replace(own.identity, '"_RETURN" on ', '') || ' uses ' || used.identity, ', ')
FROM pg_depend, pg_identify_object(refclassid, refobjid, 0) used, pg_identify_object(classid, objid, 0) own
WHERE deptype = 'n' AND used.schema = 'pgveil' AND used.type IN ('function', 'view', 'type')
  AND own.identity !~ '(^| )pgveil[.]'
"""


@contextmanager
def reinstalling(cursor: Cursor) -> Iterator[None]:
    """Take the old routines out, let the block change the tables, and put the new routines in.

    Requires: a transaction, with only pg_catalog on the search path.
    """
    # A view that must stay would otherwise keep all that it reads from being dropped.
    for (statement,) in cursor.execute(_EMPTY_VIEWS).fetchall():
        cursor.execute(statement)
    _drop_unused(cursor, list(_definitions(cursor)))
    kept = _definitions(cursor)
    [(dependents,)] = cursor.execute(_DEPENDENTS)

    basics, *others = release.routines()
    with _blaming(dependents):
        cursor.execute(basics.read_text("utf-8"))
        yield
        for file in others:
            cursor.execute(file.read_text("utf-8"))
        removed = [name for name, place in _definitions(cursor).items() if (name, place) in kept.items()]
        if in_use := _drop_unused(cursor, removed):
            raise errors.DependentObjectsStillExist(f"this release has no {', '.join(in_use)}")
    cursor.execute(sql.SQL("COMMENT ON FUNCTION pgveil.schema_version IS {}").format(release.checksum()))


def _definitions(cursor: Cursor) -> dict[str, str | None]:
    return dict(cursor.execute(_ROUTINES).fetchall())


def _drop_unused(cursor: Cursor, names: list[str]) -> list[str]:
    """Drop the routines that nothing else depends on, and return the others."""
    while True:
        in_use = []
        for name in names:
            try:
                with cursor.connection.transaction():
                    cursor.execute(f"DROP {name} RESTRICT")
            except errors.DependentObjectsStillExist:
                in_use.append(name)
        if in_use == names:
            return in_use
        names = in_use


@contextmanager
def _blaming(dependents: str | None) -> Iterator[None]:
    """Tell the steward which of their objects may keep a routine from changing its type or going."""
    try:
        yield
    except (
        errors.DependentObjectsStillExist,
        errors.DuplicateObject,
        errors.InvalidFunctionDefinition,
        errors.InvalidTableDefinition,
    ) as error:
        if dependents is None:
            raise
        raise errors.DependentObjectsStillExist(
            f"an object of yours stands in the way of the upgrade ({error.diag.message_primary or error}): "
            f"{dependents}. Drop it, run `pgveil init` and create it again"
        ) from error
