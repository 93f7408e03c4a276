"""Measure k, l and t on the written copy in SQL, using nothing that the search worked out."""

from dataclasses import dataclass

from psycopg.sql import SQL, Composable, Identifier

from pgveil.model.policy import Name
from pgveil.publisher.columns import is_number
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.source import ROWS, SENSITIVE, Connection, SourceTable
from pgveil.publisher.specification import Specification
from pgveil.publisher.target import RECODED

_ROUNDING = 1e-9

_CLASSES = (
    "SELECT ARRAY[{labels}] AS labels, count(*) AS rows, {diversity} AS l FROM {copy} GROUP BY {labels}"
)
_ONE_ROW_EACH = "SELECT sum(rows), min(rows), min(l) FROM ({classes}) AS classes"
# The copy holds no person, so people are counted beside it. A class whose rows do not add up counts as empty.
_SEVERAL_ROWS_EACH = """
SELECT sum(classes.rows), min(CASE WHEN classes.rows = owned.rows THEN people ELSE 0 END), min(l)
FROM ({classes}) AS classes
LEFT JOIN (SELECT labels, count(*) AS rows, count(DISTINCT person) AS people
           FROM {recoded} GROUP BY labels) AS owned USING (labels)
"""

# `entries` has a row for each value of each class, with the value's rank in the reference table.
_ENTRIES = """
WITH counted AS MATERIALIZED (
    SELECT labels, rows::float8, dense_rank() OVER (ORDER BY value) AS value
    FROM (SELECT ARRAY[{labels}], {sensitive}, count(*) FROM {copy} GROUP BY {labels}, {sensitive}
          UNION ALL SELECT NULL, {column}, count(*) FROM {reference} GROUP BY {column}
    ) AS both_tables (labels, value, rows)
), reference AS MATERIALIZED (
    SELECT value, rank() OVER (ORDER BY value)::int AS rank, rows / sum(rows) OVER () AS share,
           sum(rows) OVER (ORDER BY value) / sum(rows) OVER () AS height
    FROM counted WHERE labels IS NULL
), entries AS (
    SELECT labels, rank, share AS expected, rows / sum(rows) OVER class AS share,
           sum(rows) OVER upward / sum(rows) OVER class AS height,
           lag(rank) OVER upward AS previous, lead(rank) OVER upward AS next
    FROM counted JOIN reference USING (value) WHERE labels IS NOT NULL
    WINDOW class AS (PARTITION BY labels), upward AS (class ORDER BY rank)
)
"""
_UNORDERED = """
SELECT max(distance) FROM (
    SELECT (sum(abs(share - expected)) + 1 - sum(expected)) / 2 AS distance FROM entries GROUP BY labels
) AS classes
"""
# A class's cumulative share is `height` for ranks from `low` up to but not `high`. The reference's passes it
# at `crossing`, and area[r] sums the reference's over the ranks before r.
_ORDERED = """
, curve AS MATERIALIZED (
    SELECT array_agg(height ORDER BY rank) AS heights, 0::float8 || array_agg(area ORDER BY rank) AS area
    FROM (SELECT rank, height, sum(height) OVER (ORDER BY rank) AS area FROM reference) AS summed
), stretches AS (
    SELECT labels, height, rank AS low, high, previous IS NULL AS first,
           least(greatest(width_bucket(height, (SELECT heights FROM curve)) + 1, rank), high) AS crossing
    FROM entries, coalesce(next, (SELECT count(*)::int + 1 FROM reference)) AS high
)
SELECT max(moved) / greatest((SELECT count(*) - 1 FROM reference), 1) FROM (
    SELECT sum(height * (crossing - low) - ({area}[crossing] - {area}[low])
               + ({area}[high] - {area}[crossing]) - height * (high - crossing)
               + CASE WHEN first THEN {area}[low] ELSE 0 END) AS moved
    FROM stretches GROUP BY labels
) AS classes
"""


@dataclass(frozen=True, slots=True)
class Attained:
    """The worst class's k, l and t. The last two are measured only if they were asked for."""

    k: int
    l: int | None  # noqa: E741
    t_source: float | None
    t_copy: float | None


def verify(connection: Connection, copy: Name, source: SourceTable, specification: Specification) -> Attained:
    labels = SQL(", ").join(
        SQL('{} COLLATE "C"').format(Identifier("copy", column.name)) for column in source.quasi_identifiers
    )
    parts: dict[str, Composable] = {"labels": labels, "copy": SQL("{} AS copy").format(Identifier(*copy))}
    sensitive = Identifier("copy", specification.sensitive or "")
    diversity = SQL("count(DISTINCT {})").format(sensitive) if specification.l else SQL("NULL::int")
    query = SQL(_ONE_ROW_EACH if source.ownership.one_row_each else _SEVERAL_ROWS_EACH)
    classes = SQL(_CLASSES).format(diversity=diversity, **parts)
    [(rows, k, diverse)] = connection.execute(query.format(classes=classes, recoded=RECODED))
    [(source_rows,)] = connection.execute(SQL("SELECT count(*) FROM {}").format(ROWS))
    distances: list[float] = []
    if specification.t is not None:
        query = SQL(_ENTRIES + (_ORDERED if is_number(source.unchanged[0]) else _UNORDERED))
        parts |= {"sensitive": sensitive, "area": SQL("(SELECT area FROM curve)")}
        for reference, column in ((ROWS, SENSITIVE), (parts["copy"], sensitive)):
            [(distance,)] = connection.execute(query.format(reference=reference, column=column, **parts))
            distances.append(distance)
    if not rows or not 0 <= source_rows - rows <= specification.suppress * source_rows:
        raise _failure(f"it has {rows or 0} of the source's {source_rows} rows")
    if k < specification.k:
        raise _failure(f"a class has {k} people")
    if specification.l and diverse < specification.l:
        raise _failure(f"a class has {diverse} sensitive values")
    if distances and max(distances) > float(specification.t or 0) + _ROUNDING:
        raise _failure(f"a class is at distance {max(distances):.4f}")
    return Attained(k, diverse, *(distances or (None, None)))


def _failure(finding: str) -> CannotPublish:
    return CannotPublish(
        f"the copy failed verification and was not kept: {finding}. This is a fault in pgveil"
    )
