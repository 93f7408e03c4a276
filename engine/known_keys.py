"""Have the source list the keys that a release can have, without reading a private row."""

import logging
import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Protocol

from cachetools import LRUCache, TTLCache

from pgveil.engine.readers import DRIVER_ERRORS
from pgveil.engine.statement import PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.domains import MAX_KNOWN_KEYS, KeyDomain, KeyValues
from pgveil.model.errors import ClientError
from pgveil.model.release import Row, key_order
from pgveil.rewriter.bounded.keys import KeySpelling
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.digests import digest
from pgveil.rewriter.domains.keys import Factor, key_factors
from pgveil.rewriter.plan import ColumnValue, Expr, Release, Scan
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.sharing.buckets import UNIT_VALUES
from pgveil.rewriter.trees import nodes

log = logging.getLogger(__name__)

_MOST_CANDIDATES = 250_000  # That the source looks at for one factor, repeats included.
_MOST_OPEN_VALUES = 75_000  # Every day of two centuries.
_OPEN_YEARS = 5  # About what the noisy look leaves of an open calendar.
_YEARS = frozenset(b"%d" % year for year in range(1890, 2111))


@dataclass(frozen=True, slots=True)
class _Query:
    factor: Factor
    sql: str
    digest: str
    reads_tables: bool


@dataclass(frozen=True, slots=True)
class _Listed:
    values: Sequence[Row]
    size: int  # About its bytes in memory.


# A public table is read each time: a key that was added since would be missing from a complete domain.
_listed: MutableMapping[str, _Listed] = LRUCache(maxsize=100_000_000, getsizeof=lambda each: each.size)
_useless: MutableMapping[str, bool] = TTLCache(maxsize=1000, ttl=300)
_MOST_CACHED_BYTES = 20_000_000


class PublicReader(Protocol):
    async def read_public(self, sql: str) -> list[tuple[Any, ...]]: ...


async def key_domain(
    bounded: BoundedQuery,
    statement: PrivateStatement,
    reader: PublicReader,
    inputs: Mapping[int, Sequence[Row]],
) -> KeyDomain | None:
    """None unless every key is known and there are few enough."""
    factors = await list_keys(bounded.release, statement, reader, inputs, all_or_none=True)
    return domain_of(factors, len(bounded.release.keys or ()))


def domain_of(factors: Sequence[KeyValues], keys: int) -> KeyDomain | None:
    if not factors or sum(len(each.positions) for each in factors) < keys:
        return None
    if not 0 < math.prod(map(_count, factors)) <= MAX_KNOWN_KEYS:
        return None
    return KeyDomain(tuple(factors), all(each.is_complete for each in factors))


def _count(factor: KeyValues) -> int:
    """Of its rows, or of those that a noisy look is likely to leave."""
    if not factor.is_open:
        return len(factor.rows)
    years = (
        int((factor.rows[-1][0] or factor.rows[-2][0] or b"")[:4]) - int((factor.rows[0][0] or b"")[:4]) + 1
    )
    return min(len(factor.rows), math.ceil(len(factor.rows) * _OPEN_YEARS / years))


async def list_keys(
    release: Release,
    statement: PrivateStatement,
    reader: PublicReader,
    inputs: Mapping[int, Sequence[Row]],
    *,
    all_or_none: bool = False,
) -> list[KeyValues]:
    """The values of those of its keys that are known. It asks the source once at most.

    Ensures: it depends only on the plan, its constants, the policy, public rows and `inputs`, and it raises
    nothing that the source or those rows could cause.
    """
    if not release.keys:
        return []
    try:
        queries = await in_turn(statement.analyst, _queries, release, statement, inputs)
    except Exception:  # A fault of ours must not cost a paid answer, which a threshold can still give.
        log.exception("could not work out the keys of a query, so it uses a threshold")
        return []
    queries = [query for query in queries if query.digest not in _useless]
    if all_or_none and sum(len(query.factor.positions) for query in queries) < len(release.keys):
        return []
    found = {query.digest: _listed[query.digest] for query in queries if query.digest in _listed}
    if missing := list({query.digest: query for query in queries if query.digest not in found}.values()):
        found |= await _read(missing, statement, reader)
    return [
        KeyValues(
            each.factor.positions, found[each.digest].values, each.factor.is_open, each.factor.is_complete
        )
        for each in queries
        if each.digest in found
    ]


def _queries(
    release: Release, statement: PrivateStatement, inputs: Mapping[int, Sequence[Row]]
) -> list[_Query]:
    policy, zone, values = statement.policy, statement.timezone, {**statement.values, **UNIT_VALUES}
    now = (
        None if statement.clock is None else datetime.fromtimestamp(statement.clock, UTC).replace(tzinfo=None)
    )
    queries = []
    for factor in key_factors(release, values, policy.tables, inputs, zone, now):
        sql = _sql(factor, release.keys or (), Renderer(values, guarded=True, inputs=inputs))
        reads_tables = any(isinstance(node, Scan) for node in nodes(factor.select))
        # The reader's name tells databases apart, and the version changes with an enum's labels.
        queries.append(_Query(factor, sql, digest(policy.reader, policy.version, zone, sql), reads_tables))
    return queries


def _sql(factor: Factor, keys: Sequence[Expr], render: Renderer) -> str:
    """Each combination as the bounded SQL prints it, and how many candidates gave it."""
    columns = [ColumnValue(0, f"c{at}", each.type) for at, each in enumerate(factor.select.columns)]
    printed = ", ".join(
        KeySpelling(render).printed(keys[at], column)
        for at, column in zip(factor.positions, columns, strict=True)
    )
    return (
        f"SELECT ARRAY[{printed}]::bytea[] AS key, count(*) AS candidates\n"
        f"FROM ({render.query(factor.select)} LIMIT {_MOST_CANDIDATES}) t0\n"
        f"GROUP BY {', '.join(column.name for column in columns)} LIMIT {_most_values(factor) + 1}"
    )


def _most_values(factor: Factor) -> int:
    return _MOST_OPEN_VALUES if factor.is_open else MAX_KNOWN_KEYS


async def _read(
    queries: Sequence[_Query], statement: PrivateStatement, reader: PublicReader
) -> dict[str, _Listed]:
    """Without those that are of no use."""
    sql = "\nUNION ALL\n".join(
        f"SELECT {at}, key, candidates FROM ({query.sql}) factor" for at, query in enumerate(queries)
    )
    try:
        records = await reader.read_public(sql)
    except (ClientError, *DRIVER_ERRORS) as error:
        log.warning("could not list the keys of a query, so it uses a threshold: %s", type(error).__name__)
        return {}
    found = {}
    for at, query in enumerate(queries):
        if listed := await in_turn(statement.analyst, _collect, query.factor, records, at):
            found[query.digest] = listed
            if not query.reads_tables and listed.size <= _MOST_CACHED_BYTES:
                _listed[query.digest] = listed
        else:
            _useless[query.digest] = True
    return found


def _collect(factor: Factor, records: Sequence[tuple[int, Row, int]], number: int) -> _Listed | None:
    """None if the list was cut short, or if an open calendar's values do not begin with their years."""
    own = [(tuple(key), candidates) for at, key, candidates in records if at == number]
    if len(own) > _most_values(factor) or sum(candidates for _, candidates in own) >= _MOST_CANDIDATES:
        return None
    values = sorted({key for key, _ in own}, key=key_order)
    if factor.is_open:
        years = {value[:4] for (value,) in values if value is not None}
        if not years or not years <= _YEARS:
            return None
    return _Listed(tuple(values), 200 + sum(100 + len(each or b"") for key in values for each in key))
