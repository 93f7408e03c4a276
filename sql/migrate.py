"""Install schema `pgveil` in the source database, or bring it up to date."""

from importlib.resources.abc import Traversable
from typing import Any

import psycopg
from psycopg import errors
from psycopg.rows import tuple_row

from pgveil.sql import release
from pgveil.sql.reinstall import Cursor, reinstalling

_LOCK = int.from_bytes(b"pgveil")
_MARK = "pgveil: policy, budgets and ledger"

_CREATE_SCHEMA = f"""
CREATE SCHEMA pgveil;
CREATE TABLE pgveil._migrations (
    version int PRIMARY KEY,
    name text NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE pgveil._migrations IS '{_MARK}';
"""

_FIND_SCHEMA = """
SELECT pg_get_userbyid(nspowner), pg_has_role(nspowner, 'USAGE'), obj_description(c.oid, 'pg_class')
FROM pg_namespace n LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = '_migrations'
WHERE nspname = 'pgveil'
"""

_KEYLESS = """
SELECT oid::regclass::text FROM pg_class c
WHERE relnamespace = 'pgveil'::regnamespace AND relkind = 'r' AND relreplident = 'd'
  AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
"""


def migrate(connection: psycopg.Connection[Any]) -> list[str]:
    """Apply the missing migrations and reinstall stale routines, all or none.

    Returns the names of the migrations and then "routines", or nothing if all was up to date.
    Also puts back the roles and grants that a restored dump lacks. An error's text is one line.
    """
    try:
        with connection.transaction(), connection.cursor(row_factory=tuple_row) as cursor:
            return _migrate(cursor)
    except psycopg.Error as error:
        if not error.diag.message_primary:
            raise
        parts = (error.diag.message_primary, error.diag.message_hint)
        raise type(error)(". ".join(filter(None, parts))) from error


def _migrate(cursor: Cursor) -> list[str]:
    # Whoever waits for the lock must then see what its holder did.
    cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
    cursor.execute("SET LOCAL search_path = pg_catalog, pg_temp")
    cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])

    if cursor.execute(_FIND_SCHEMA).fetchone() is None:
        cursor.execute(_CREATE_SCHEMA)
    [(owner, acts_as_owner, mark)] = cursor.execute(_FIND_SCHEMA)
    if mark != _MARK:
        raise errors.DuplicateSchema(
            "this database has a schema called pgveil that pgveil did not make: rename or drop it"
        )

    version, checksum = _installed(cursor, acts_as_owner=acts_as_owner)
    known = release.migrations()
    if version > max(known):
        raise errors.ObjectNotInPrerequisiteState(str(release.mismatch(version, checksum)))
    if 0 < version < min(known):
        raise errors.ObjectNotInPrerequisiteState(
            f"schema pgveil is at version {version}, which was never released and cannot be upgraded"
        )

    pending = {number: file for number, file in known.items() if number > version}
    is_current = not pending and checksum == release.checksum()
    if not acts_as_owner:
        if is_current:
            return []
        raise errors.InsufficientPrivilege(f'only its owner can upgrade schema pgveil: connect as "{owner}"')

    done = [] if is_current else _upgrade(cursor, pending, owner)
    cursor.execute("SELECT pgveil._set_privileges()")
    if pending:
        cursor.execute("SELECT pgveil._close_details()")  # An earlier release may have let one be exposed.
    return done


def _identify_rows(cursor: Cursor) -> None:
    """Under a publication FOR ALL TABLES, a table without a key or this setting refuses every change."""
    for (table,) in cursor.execute(_KEYLESS).fetchall():
        cursor.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL")


def _installed(cursor: Cursor, *, acts_as_owner: bool) -> tuple[int, str | None]:
    """The schema's version, which is 0 while it is empty, and its routines' checksum."""
    if acts_as_owner:
        # From the table, since a new schema has no routines yet.
        query = f"SELECT coalesce(max(version), 0), {release.INSTALLED_CHECKSUM} FROM pgveil._migrations"
    else:
        query = release.INSTALLED
    [(version, checksum)] = cursor.execute(query)
    return version, checksum


def _upgrade(cursor: Cursor, pending: dict[int, Traversable], owner: str) -> list[str]:
    """As the schema's owner, whose functions could not use a table that someone else had made."""
    [(caller,)] = cursor.execute("SELECT current_setting('role')")
    cursor.execute("SELECT set_config('role', %s, true)", [owner])
    with reinstalling(cursor):
        _identify_rows(cursor)
        for version, file in pending.items():
            cursor.execute(file.read_bytes())
            _identify_rows(cursor)
            cursor.execute("INSERT INTO pgveil._migrations VALUES (%s, %s)", [version, file.name])
    cursor.execute("SELECT set_config('role', %s, true)", [caller])
    return [*(file.name.removesuffix(".sql") for file in pending.values()), "routines"]
