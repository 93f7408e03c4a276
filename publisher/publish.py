"""Publishing, from the specification to the commit. It is one transaction, so a failure leaves nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psycopg

from pgveil.model.policy import Name, Policy
from pgveil.publisher.encoding import encode_table
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.search import search
from pgveil.publisher.source import (
    Connection,
    SourceTable,
    dropped_columns,
    find_source,
    read_rows,
    with_declared_diversity,
)
from pgveil.publisher.specification import Specification
from pgveil.publisher.summary import Summary, summarise
from pgveil.publisher.target import drop_earlier, name_target, obstacle, record, write_copy
from pgveil.publisher.verification import Attained, verify
from pgveil.sql.release import schema_problem

Progress = Callable[[str, float], None]  # A step, and the share of it that is done.

_SETTINGS = {
    "search_path": "pg_catalog, pg_temp",
    "row_security": "off",  # A row policy could drop rows silently. This makes it an error.
    "idle_in_transaction_session_timeout": "0",  # The search runs between two statements.
    # How labels are spelled, and row filters read.
    "DateStyle": "ISO, MDY",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "standard_conforming_strings": "on",
    "jit": "off",
    "work_mem": "64MB",
}
# The temporary tables have no statistics, and every join of them reads all rows.
_PLANNER_SETTINGS = {"enable_nestloop": "off", "enable_mergejoin": "off"}

_EARLIER = """
SELECT pgveil._table_name(source_relation), source = %s::oid::regclass::text,
       format('%%s (%%s)', copy, to_char(at, 'YYYY-MM-DD'))
FROM pgveil.publications ORDER BY id
"""


@dataclass(frozen=True, slots=True)
class Publication:
    specification: Specification  # With the l that the policy adds.
    copy: Name
    summary: Summary
    left_out: int  # Rows that are filtered or have no owner.
    dropped: tuple[str, ...]  # The source's columns that the copy lacks.
    measured: Attained | None  # None: a dry run.
    warnings: tuple[str, ...]


def publish(
    connection: Connection,
    specification: Specification,
    *,
    replace: bool = False,
    dry_run: bool = False,
    progress: Progress = lambda step, share: None,
) -> Publication:
    """Requires: the connection is in no transaction."""
    with connection.transaction(force_rollback=dry_run):
        policy, oid, copy = _begin(connection, specification)
        source = find_source(connection, policy, oid, specification)
        specification = with_declared_diversity(specification, source)
        warnings = list(_warnings(connection, policy, source, specification))
        if problem := obstacle(connection, policy, copy, replace=replace):
            if not dry_run:
                raise CannotPublish(problem)
            warnings.append(f"A real run would stop: {problem}.")
        elif copy in policy.tables:
            warnings.append(f"The earlier {copy.name} was exposed. The new one is not, until you expose it.")

        dropped = dropped_columns(connection, source)
        progress("Reading", 0)
        left_out = read_rows(connection, policy, source)
        _set(connection, _PLANNER_SETTINGS)
        progress("Counting", 0)
        encoded = encode_table(connection, source, specification)
        warnings += encoded.warnings
        progress("Searching", 0)
        recoding = search(encoded, source, specification, lambda share: progress("Searching", share))
        summary, measured = summarise(encoded.frequencies, recoding), None
        if not dry_run:
            progress("Writing", 0)
            if replace:
                drop_earlier(connection, copy)
            write_copy(connection, copy, source, encoded, recoding)
            progress("Verifying", 0)
            measured = verify(connection, copy, source, specification)
            record(connection, copy, source, specification, summary)
    return Publication(specification, copy, summary, left_out, dropped, measured, tuple(warnings))


def _begin(connection: Connection, specification: Specification) -> tuple[Policy, int, Name]:
    """The policy, the source's OID and the copy's name."""
    connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    _check_schema(connection)
    try:
        [(oid,)] = connection.execute("SELECT to_regclass(%s)::oid", [specification.table])
    except (psycopg.errors.InvalidName, psycopg.errors.SyntaxError):
        oid = None
    if oid is None:
        raise CannotPublish(f"there is no table {specification.table}: name it as in SQL")
    copy = name_target(connection, specification.into)
    _set(connection, _SETTINGS)
    [(policy,)] = connection.execute("SELECT pgveil.policy()::text")
    return Policy.from_json(policy), oid, copy


def _set(connection: Connection, settings: dict[str, str]) -> None:
    connection.execute(
        "SELECT set_config(name, value, true) FROM unnest(%s::text[], %s::text[]) AS each (name, value)",
        [list(settings), list(settings.values())],
    )


def _check_schema(connection: Connection) -> None:
    if problem := schema_problem(connection):
        raise CannotPublish(problem)
    try:
        connection.execute("SELECT pgveil._table_name(NULL)")  # A proxy's role may not.
    except psycopg.errors.InsufficientPrivilege:
        raise CannotPublish("only the database's owner and members of pgveil_admin may publish") from None


def _warnings(
    connection: Connection, policy: Policy, source: SourceTable, specification: Specification
) -> Iterator[str]:
    people = source.ownership.people
    related = {
        name for name, table in policy.tables.items() if table.ownership and table.ownership.people == people
    }
    earlier = [
        copy
        for name, same_name, copy in connection.execute(_EARLIER, [source.oid])
        if same_name or (name and Name(*name) in related)
    ]
    if earlier:
        yield (
            f"These people were already published, in {', '.join(dict.fromkeys(earlier))}. Two copies can be "
            "linked: whoever has both may narrow a class down to one person."
        )
    if specification.k < policy.min_group_size:
        yield f"k is below the {policy.min_group_size} people that min_group_size asks of analysts' groups."
    if specification.keep:
        yield (
            f"Kept columns are not protected ({', '.join(specification.keep)}): "
            "whoever knows a person's value may find their row."
        )
