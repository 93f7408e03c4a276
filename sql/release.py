"""What this release installs in schema `pgveil`, and whether a database has just that."""

from hashlib import sha256
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

import psycopg
from psycopg.rows import tuple_row

# A comment, so that it is dumped and restored with the routines and can be asked of every version.
INSTALLED_CHECKSUM = "obj_description(to_regprocedure('pgveil.schema_version()'), 'pg_proc')"
INSTALLED = f"SELECT pgveil.schema_version(), {INSTALLED_CHECKSUM}"

_NOT_INSTALLED = "pgveil is not installed in this database: run `pgveil init` first"

# What it means when INSTALLED fails, by SQLSTATE.
UNREADABLE: dict[str | None, str] = {
    "3F000": _NOT_INSTALLED,
    "42883": _NOT_INSTALLED,
    "42501": "this role may not use schema pgveil: make it a member of pgveil_proxy, "
    "or of pgveil_admin if it is a steward's",
}


def _sql_files(folder: str) -> list[Traversable]:
    found = (file for file in (files(__package__) / folder).iterdir() if file.name.endswith(".sql"))
    return sorted(found, key=lambda file: file.name)


def migrations() -> dict[int, Traversable]:
    """The changes to tables and data, in order, by the version that their names start with."""
    found = _sql_files("migrations")
    by_version = {int(file.name.partition("_")[0]): file for file in found}
    if len(by_version) != len(found):
        raise ValueError("two migrations have the same number")
    return by_version


def routines() -> list[Traversable]:
    """The functions, views, types and triggers, in the order in which they are installed."""
    return _sql_files("routines")


def latest_version() -> int:
    return max(migrations())


def checksum() -> str:
    """Of the routines. They are read as text, so that a checkout's line endings do not count."""
    return sha256("".join(file.read_text("utf-8") for file in routines()).encode()).hexdigest()


def mismatch(version: int, installed_checksum: str | None) -> str | None:
    """Why this release cannot use a schema, given the row that INSTALLED returned."""
    latest = latest_version()
    if version != latest:
        remedy = "run `pgveil init`" if version < latest else "upgrade pgveil"
        return f"schema pgveil is at version {version}, not {latest}: {remedy}"
    if installed_checksum != checksum():
        return (
            "schema pgveil has the routines of another release of pgveil: "
            "use the newer of the two everywhere, and run `pgveil init`"
        )
    return None


def schema_problem(connection: psycopg.Connection[Any]) -> str | None:
    """Why this release cannot use the connection's database, if it cannot."""
    try:
        with connection.cursor(row_factory=tuple_row) as cursor:
            [(version, installed_checksum)] = cursor.execute(INSTALLED)
    except psycopg.Error as error:
        if error.sqlstate in UNREADABLE:
            return UNREADABLE[error.sqlstate]
        raise
    return mismatch(version, installed_checksum)
