"""Prove from the catalog that each shard has other people, and that it would read a query as we do."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import asyncpg

from pgveil.engine.address import Address, address, parse_dsn
from pgveil.model.errors import SetupError
from pgveil.model.policy import Name, Table
from pgveil.rewriter.bounded.parts import HASHES, Partition, hash_partition_test, holds_the_owner
from pgveil.rewriter.quoting import identifier, literal

# A row for each partition of a table. The key is NULL unless it is one column that is compared as usual.
_PARTITIONS = """
SELECT a.attname AS key, t.typname AS kind, partstrat::text AS strategy, c.relname AS name,
       pg_get_expr(c.relpartbound, c.oid) AS bound, pg_get_partition_constraintdef(c.oid) AS test,
       h.proname = 'postgres_fdw_handler' AND NOT inhdetachpending
           AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attfdwoptions IS NOT NULL)
           AS is_plain,
       (SELECT json_object_agg(option_name, option_value) FROM pg_options_to_table(srvoptions)) AS server,
       (SELECT json_object_agg(option_name, option_value) FROM pg_options_to_table(ftoptions)) AS options,
       n.nspname AS schema
FROM pg_partitioned_table p
JOIN pg_inherits ON inhparent = partrelid
JOIN pg_class c ON c.oid = inhrelid
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN (pg_attribute a JOIN pg_type t ON t.oid = atttypid AND typnamespace = 'pg_catalog'::regnamespace)
    ON attrelid = partrelid AND partnatts = 1 AND attnum = partattrs[0] AND attcollation = partcollation[0]
   AND partclass[0] IN (SELECT oid FROM pg_opclass WHERE opcdefault)
   AND attcollation NOT IN (SELECT oid FROM pg_collation WHERE NOT collisdeterministic)
LEFT JOIN (pg_foreign_table JOIN pg_foreign_server s ON s.oid = ftserver
           JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw JOIN pg_proc h ON h.oid = fdwhandler)
    ON ftrelid = c.oid
WHERE partrelid = {table}::regclass
"""
# All that decides what an expression gives, beside the settings that every reader has.
_SERVER_FACTS = """
SELECT concat_ws(' ', current_setting('server_version_num')::int / 10000, encoding, datlocprovider,
                 datcollate, datctype, to_jsonb(d) -> 'daticulocale', to_jsonb(d) -> 'datlocale',
                 to_jsonb(d) -> 'daticurules', pg_database_collation_actual_version(oid),
                 current_setting('lc_numeric'), current_setting('lc_time'), hashtextextended('byte order', 0))
FROM pg_database d WHERE datname = current_database()
"""
# NULL for a view or a table with row security, which could show our login other rows than the user mapping.
_COLUMN_FACTS = """
SELECT ARRAY(
    SELECT concat_ws(' ', attname, format_type(atttypid, atttypmod), format_type(typbasetype, typtypmod),
                     attgenerated = 'v', to_jsonb(o) - 'oid' - 'collnamespace' - 'collowner',
                     ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid IN (atttypid, typbasetype, typelem)
                           ORDER BY enumsortorder))
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_collation o ON o.oid = attcollation
    WHERE attrelid = c.oid AND attname = ANY (ARRAY[{columns}]::name[]) ORDER BY attname)::text
FROM pg_class c WHERE oid = {table}::regclass AND relkind IN ('r', 'p') AND NOT relrowsecurity
"""
_STRINGS = ("text", "varchar", "bpchar")


class Location(NamedTuple):
    """A database, as both a DSN and a foreign server's options name it."""

    host: str
    port: str
    dbname: str

    @staticmethod
    def of(options: Mapping[str, str]) -> "Location":
        host = options.get("hostaddr") or options.get("host", "")
        return Location(host, options.get("port") or "5432", options.get("dbname", ""))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.dbname}"


class CannotSplit(Exception):
    """Why a read goes through one server after all. It is for the log, and holds nothing of a row."""


def shard_addresses(dsns: Sequence[str]) -> dict[Location, Address]:
    found = {Location.of(parse_dsn(dsn, "--shard")): address(dsn, "--shard") for dsn in dsns}
    if not all(each.host and each.dbname for each in found):
        raise SetupError("--shard needs the host and the database, as its foreign server's options have them")
    return found


def partitions_sql(table: Name) -> str:
    return _PARTITIONS.format(table=literal(identifier(*table)))


def facts_sql(tables: Sequence[tuple[Name, Sequence[str]]]) -> str:
    """One row, which is the same on a shard as on the primary if these columns behave alike."""
    columns = (
        _COLUMN_FACTS.format(table=literal(identifier(*table)), columns=", ".join(map(literal, names)))
        for table, names in tables
    )
    return "SELECT " + ", ".join(f"({each})" for each in (_SERVER_FACTS, *columns))


def compare_facts(place: str, theirs: list[str | None], ours: list[str | None]) -> None:
    if theirs[0] != ours[0]:
        raise CannotSplit(f"{place} differs from the primary in its major version, encoding or locale")
    if theirs != ours or None in ours:
        raise CannotSplit(f"{place} has other column types, a view or row security behind a partition")


class Layout(NamedTuple):
    """How a table's people are shared out. Two tables with the same `rule` have each person at one place."""

    key: str
    rule: frozenset[tuple[str, str, Location]]  # The key's type, a bound, and where its rows are.
    partitions: Mapping[Location, Sequence[Partition]]


def layout(table: Table, rows: Sequence[asyncpg.Record]) -> Layout:
    """From the rows of `partitions_sql`. Ensures: no id passes the tests of two partitions."""
    name = identifier(*table.name)
    if not rows or not all(row["is_plain"] for row in rows):
        raise CannotSplit(f"not every partition of {name} is a postgres_fdw table without column options")
    key, kind, strategy = rows[0]["key"], rows[0]["kind"], rows[0]["strategy"]
    if not (kind in HASHES and holds_the_owner(table, key)):
        raise CannotSplit(f"{name} is not partitioned by its person alone, as a number, a string or a uuid")
    if strategy == "r" and kind in _STRINGS:  # Two servers could disagree on which range has a string.
        raise CannotSplit(f"{name} is partitioned by ranges of strings")
    rule, partitions = set(), defaultdict[Location, list[Partition]](list)
    for row in sorted(rows, key=lambda row: row["bound"]):
        location, options = Location.of(json.loads(row["server"] or "{}")), json.loads(row["options"] or "{}")
        test = row["test"] or "true"  # A default partition by itself has none.
        if strategy == "h":
            modulus, remainder = map(int, re.findall(r"\d+", row["bound"]))
            test = hash_partition_test(key, kind, modulus, remainder)
        remote = Name(options.get("schema_name", row["schema"]), options.get("table_name", row["name"]))
        partitions[location].append(Partition(remote, test))
        rule.add((kind, row["bound"], location))
    return Layout(key, frozenset(rule), partitions)
