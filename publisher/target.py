"""The copy's table: where it may go, what it may replace, and writing it."""

import psycopg
from psycopg.sql import SQL, Composable, Identifier

from pgveil.model.policy import Name, Policy
from pgveil.publisher.encoding import COMBINATIONS, EncodedTable
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.recoding import Recoding
from pgveil.publisher.source import ROWS, Connection, SourceTable
from pgveil.publisher.specification import Specification
from pgveil.publisher.summary import Summary

RECODED = Identifier("pg_temp", "pgveil_recoded")  # `ROWS` without the suppressed ones, and with `labels`.
_CLASSES, _MEMBERS = Identifier("pg_temp", "pgveil_classes"), Identifier("pg_temp", "pgveil_members")

_EXISTING = """
SELECT EXISTS (SELECT FROM pgveil.publications WHERE copy_relation = found AND copy = found::text)
FROM to_regclass(%s) AS found WHERE found IS NOT NULL
"""


def name_target(connection: Connection, into: str) -> Name:
    """As `CREATE TABLE` would read it, on the steward's own search path."""
    try:
        [(parts, schema)] = connection.execute("SELECT parse_ident(%s), current_schema()", [into])
    except psycopg.errors.InvalidParameterValue:
        parts = []
    if len(parts) not in (1, 2):
        raise CannotPublish(f"into must be a table's name as in SQL, such as shared.patients_k10, not {into}")
    if len(parts) == 1 and schema is None:
        raise CannotPublish(f"the search path has no schema for {into}: write into as schema.table")
    name = Name(*[schema, *parts][-2:])
    if name.schema.startswith("pg_") or name.schema in ("pgveil", "information_schema"):
        raise CannotPublish(f"a copy cannot go into schema {name.schema}")
    if any(len(part.encode()) > 63 for part in name):
        raise CannotPublish(f"{into} is longer than the 63 bytes that PostgreSQL keeps of a name")
    return name


def obstacle(connection: Connection, policy: Policy, target: Name, *, replace: bool) -> str | None:
    """Why the copy cannot be written there, if it cannot."""
    shown = ".".join(target)
    query = "SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = %s"
    match connection.execute(query, [target.schema]).fetchone():
        case None:
            return f"schema {target.schema} does not exist"
        case (False,):
            return f"you may not create tables in schema {target.schema}: have its owner grant CREATE on it"
    match connection.execute(_EXISTING, [Identifier(*target).as_string()]).fetchone():
        case (False,):
            return (
                f"{shown} exists and is not a published copy, so not even --replace drops it: "
                "choose another name, or drop it yourself"
            )
        case (True,) if target in policy.tables and policy.tables[target].ownership:
            return f"{shown} has been declared private: choose another name, or undeclare it"
        case (True,) if not replace:
            return f"{shown} exists: choose another name, or give --replace"
    return None


def drop_earlier(connection: Connection, target: Name) -> None:
    """Looks again under a lock, since another table may have taken the name during the search."""
    table = Identifier(*target)
    if connection.execute(_EXISTING, [table.as_string()]).fetchone():
        connection.execute(SQL("LOCK TABLE {}").format(table))
        if connection.execute(_EXISTING, [table.as_string()]).fetchone() == (True,):
            connection.execute(SQL("DROP TABLE {}").format(table))


def write_copy(
    connection: Connection, target: Name, source: SourceTable, encoded: EncodedTable, recoding: Recoding
) -> None:
    _upload(connection, encoded, recoding)
    columns: dict[str, Composable] = {
        column.name: SQL('labels[{}] COLLATE "default"').format(place)
        for place, column in enumerate(source.quasi_identifiers, 1)
    }
    columns |= source.unchanged_names
    listing = SQL(", ").join(
        SQL("{} AS {}").format(columns[column.name], Identifier(column.name))
        for column in source.table.columns
        if column.name in columns
    )
    connection.execute(
        SQL("CREATE TABLE {} AS SELECT {} FROM {} ORDER BY random()").format(
            Identifier(*target), listing, RECODED
        )
    )


def _upload(connection: Connection, encoded: EncodedTable, recoding: Recoding) -> None:
    connection.execute(
        SQL("""
            CREATE TEMPORARY TABLE {classes} (class int, labels text[] COLLATE "C") ON COMMIT DROP;
            CREATE TEMPORARY TABLE {members} (id int, class int) ON COMMIT DROP;
            CREATE TEMPORARY VIEW {recoded} AS SELECT labels, source_rows.* FROM {rows} AS source_rows
                JOIN ({combinations} JOIN {members} USING (id) JOIN {classes} USING (class))
                USING (combination)
        """).format(classes=_CLASSES, members=_MEMBERS, recoded=RECODED, rows=ROWS, combinations=COMBINATIONS)
    )
    with connection.cursor().copy(SQL("COPY {} FROM STDIN (FORMAT binary)").format(_CLASSES)) as upload:
        upload.set_types(["int4", "text[]"])
        for number, labels in enumerate(recoding.labels):
            upload.write_row((number, list(labels)))
    with connection.cursor().copy(SQL("COPY {} FROM STDIN").format(_MEMBERS)) as upload:
        for member in zip(map(int, encoded.ids), map(int, recoding.classes), strict=True):
            upload.write_row(member)


def record(
    connection: Connection, target: Name, source: SourceTable, specification: Specification, summary: Summary
) -> None:
    connection.execute(
        SQL("COMMENT ON TABLE {} IS {}").format(
            Identifier(*target), f"A {specification.k}-anonymous copy. It is not differentially private."
        )
    )
    connection.execute(
        "SELECT pgveil._record_publication(%s::oid, %s::regclass, %s::jsonb, %s, %s, %s, %s)",
        [
            source.oid,
            Identifier(*target).as_string(),
            specification.to_json(),
            *(summary.rows, summary.suppressed, summary.classes, summary.ncp),
        ],
    )
