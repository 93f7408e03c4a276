"""Install schema `pgveil` in the source database, or bring it up to date."""

from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

import psycopg
from psycopg import errors
from psycopg.rows import tuple_row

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


def _migrations() -> list[Traversable]:
    """In order. A migration's version is its place in the list, from 1."""
    found = (file for file in (files(__package__) / "migrations").iterdir() if file.name.endswith(".sql"))
    return sorted(found, key=lambda file: file.name)


def latest_version() -> int:
    return len(_migrations())


def version_problem(version: int) -> str | None:
    if version == latest_version():
        return None
    remedy = "run `pgveil init`" if version < latest_version() else "upgrade pgveil"
    return f"schema pgveil is at version {version}, not {latest_version()}: {remedy}"


def migrate(connection: psycopg.Connection[Any]) -> list[str]:
    """Apply the missing migrations, all or none, and return their names.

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


def _migrate(cursor: psycopg.Cursor[tuple[Any, ...]]) -> list[str]:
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

    query = "SELECT count(*) FROM pgveil._migrations" if acts_as_owner else "SELECT pgveil.schema_version()"
    [(version,)] = cursor.execute(query)
    if version > latest_version():
        raise errors.ObjectNotInPrerequisiteState(
            f"schema pgveil is at version {version}, and this pgveil knows only {latest_version()}: "
            "upgrade pgveil"
        )

    pending = _migrations()[version:]
    if acts_as_owner:
        _apply(cursor, pending, after=version, owner=owner)
        cursor.execute("SELECT pgveil._set_privileges()")
    elif pending:
        raise errors.InsufficientPrivilege(f'only its owner can upgrade schema pgveil: connect as "{owner}"')
    return [file.name.removesuffix(".sql") for file in pending]


def _apply(
    cursor: psycopg.Cursor[tuple[Any, ...]], pending: list[Traversable], *, after: int, owner: str
) -> None:
    """As the schema's owner, whose functions could not use a table that someone else had made."""
    [(caller,)] = cursor.execute("SELECT current_setting('role')")
    cursor.execute("SELECT set_config('role', %s, true)", [owner])
    for version, file in enumerate(pending, after + 1):
        cursor.execute(file.read_bytes())
        cursor.execute("INSERT INTO pgveil._migrations VALUES (%s, %s)", [version, file.name])
    cursor.execute("SELECT set_config('role', %s, true)", [caller])
