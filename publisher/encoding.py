"""Have PostgreSQL count the rows. Only distinct values and numbered combinations reach Python."""

from dataclasses import dataclass, replace

import numpy as np
from psycopg.sql import SQL, Composable, Identifier

from pgveil.model.policy import Column
from pgveil.publisher.arrays import Ints, combine
from pgveil.publisher.columns import is_date, is_number
from pgveil.publisher.domains import Domain, ValueDictionary
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.frequencies import Contingency, FrequencySet
from pgveil.publisher.rules import domain
from pgveil.publisher.source import ROWS, SENSITIVE, Connection, SourceTable
from pgveil.publisher.specification import Specification

COMBINATIONS = Identifier("pg_temp", "pgveil_combinations")  # id, combination, rows
MOST_VALUES = 2_000_000
_VALUES = Identifier("pg_temp", "pgveil_values")


@dataclass(frozen=True, slots=True)
class EncodedTable:
    domains: list[Domain]
    frequencies: FrequencySet
    ids: Ints  # Each combination's id in `COMBINATIONS`.
    null: int  # The sensitive value that is NULL, or -1.
    warnings: list[str]  # About the hierarchies.


def encode_table(connection: Connection, source: SourceTable, specification: Specification) -> EncodedTable:
    count = connection.execute(
        SQL("""CREATE TEMPORARY TABLE {} ON COMMIT DROP AS
               SELECT row_number() OVER ()::int - 1 AS id, combination, count(*)::int AS rows
               FROM {} GROUP BY combination
            """).format(COMBINATIONS, ROWS)
    ).rowcount
    if not count:
        raise CannotPublish(f"{specification.table} has no rows that have an owner and pass its filter")
    domains, leaves = [], np.empty((len(source.quasi_identifiers), count), np.int32)
    warnings: list[str] = []
    for place, column in enumerate(source.quasi_identifiers):
        values, ids, codes = _values(connection, column, SQL("combination[{}]").format(place + 1))
        domains.append(domain(column, specification.quasi_identifiers[column.name], values, warnings))
        leaves[place, ids] = domains[-1].leaves[codes]
    ids, counts = _fetch(connection, SQL("SELECT id, rows FROM {}").format(COMBINATIONS), 2)
    frequencies, null = FrequencySet(leaves, counts[np.argsort(ids)], None, None), -1
    if not source.ownership.one_row_each:
        frequencies = replace(frequencies, people=_contingency(connection, Identifier("person")))
    if specification.l or specification.t is not None:
        frequencies = replace(frequencies, sensitive=(sensitive := _contingency(connection, SENSITIVE)))
        query = SQL("SELECT EXISTS (SELECT FROM {} WHERE num_nulls({}) = 1)").format(ROWS, SENSITIVE)
        [(has_null,)] = connection.execute(query)
        null = int(sensitive.value.max()) if has_null else -1
    # In an order of their own, so that the result does not depend on how the rows are stored.
    order = np.argsort(combine(leaves))
    return EncodedTable(domains, frequencies.take(order), order, null, warnings)


def _values(connection: Connection, column: Column, text: Composable) -> tuple[ValueDictionary, Ints, Ints]:
    """A column's distinct values, the combinations' ids, and which value each of those has."""
    ordered = is_number(column) or is_date(column)
    typed = SQL("text::{}").format(Identifier(*column.type)) if ordered else SQL("text")
    place = SQL("extract(epoch FROM {})::float8 / 86400").format(typed) if is_date(column) else SQL("NULL")
    # Values that no range can hold come last, side by side, and NULL is the very last.
    count = connection.execute(
        SQL("""CREATE TEMPORARY TABLE {} AS
               SELECT row_number() OVER (ORDER BY lower(text) = '-infinity', {}, text)::int - 1 AS code, text
               FROM (SELECT DISTINCT {} AS text FROM {} LIMIT {}) AS found
            """).format(_VALUES, typed, text, COMBINATIONS, MOST_VALUES + 1)
    ).rowcount
    if count > MOST_VALUES:
        raise CannotPublish(
            f'"{column.name}" has over {MOST_VALUES:,} distinct values: round it in a column of its own'
        )
    listing = SQL("SELECT text, {} FROM {} ORDER BY code").format(place, _VALUES)
    texts, places = zip(*connection.execute(listing), strict=True)
    coding = SQL("SELECT id, coalesce(code, {}) FROM {} LEFT JOIN {} ON text = {}")
    ids, codes = _fetch(connection, coding.format(count - 1, COMBINATIONS, _VALUES, text), 2)
    connection.execute(SQL("DROP TABLE {}").format(_VALUES))
    if not ordered:
        return ValueDictionary(texts, None), ids, codes
    positions = np.array(places if is_date(column) else texts, float)
    return ValueDictionary(texts, np.where(np.isfinite(positions), positions, np.nan)), ids, codes


def _contingency(connection: Connection, column: Identifier) -> Contingency:
    """Values are numbered in their own order, with NULL last."""
    query = SQL("""
        SELECT id, dense_rank() OVER (ORDER BY {column})::int - 1, count(*)::int
        FROM {rows} JOIN {combinations} USING (combination) GROUP BY id, {column}
    """).format(column=column, rows=ROWS, combinations=COMBINATIONS)
    return Contingency(*_fetch(connection, query, 3))


def _fetch(connection: Connection, query: Composable, width: int) -> Ints:
    """Columns of integers, packed by the server: as Python objects they would take ten times the memory."""
    names = [Identifier(f"column_{place}") for place in range(width)]
    packing = SQL("SELECT string_agg({}, '') FROM ({}) AS result ({})").format(
        SQL(" || ").join(SQL("int4send({})").format(name) for name in names), query, SQL(", ").join(names)
    )
    [(packed,)] = connection.execute(packing, binary=True)
    return np.frombuffer(packed, ">i4").reshape(-1, width).T.astype(np.int32, order="C")
