"""Have the source list the keys that a release can have, without reading a private row."""

import logging
import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from cachetools import LRUCache, TTLCache

from pgveil.engine.readers import DRIVER_ERRORS, Reader
from pgveil.engine.statement import PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.domains import MAX_KNOWN_KEYS, KeyDomain, KeyValues
from pgveil.model.errors import ClientError
from pgveil.model.release import Row, key_order
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.digests import digest
from pgveil.rewriter.domains.keys import Factor, key_factors
from pgveil.rewriter.plan import ColumnValue, Scan
from pgveil.rewriter.render import Renderer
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
    count: int  # Towards MAX_KNOWN_KEYS.
    size: int  # About its bytes in memory.


# A public table is read each time: a key that was added since would be missing from a complete domain.
_listed: MutableMapping[str, _Listed] = LRUCache(maxsize=100_000_000, getsizeof=lambda each: each.size)
_useless: MutableMapping[str, bool] = TTLCache(maxsize=1000, ttl=300)
_MOST_CACHED_BYTES = 20_000_000


async def key_domain(
    bounded: BoundedQuery, statement: PrivateStatement, reader: Reader, inputs: Mapping[int, Sequence[Row]]
) -> KeyDomain | None:
    """None unless every key is known and there are few enough. It asks the source once at most.

    Ensures: it depends only on the plan, its constants, the policy, public rows and `inputs`, and it raises
    nothing that the source or those rows could cause.
    """
    if not bounded.release.keys:
        return None
    try:
        queries = await in_turn(statement.analyst, _queries, bounded, statement, inputs)
    except Exception:  # A fault of ours must not cost a paid answer, which a threshold can still give.
        log.exception("could not work out the keys of a query, so it uses a threshold")
        return None
    if not queries or any(query.digest in _useless for query in queries):
        return None
    found = {query.digest: _listed[query.digest] for query in queries if query.digest in _listed}
    if missing := list({query.digest: query for query in queries if query.digest not in found}.values()):
        found |= await _read(missing, statement, reader)
    if any(query.digest not in found for query in queries):
        return None
    if not 0 < math.prod(found[query.digest].count for query in queries) <= MAX_KNOWN_KEYS:
        return None
    factors = (
        KeyValues(each.factor.positions, found[each.digest].values, each.factor.is_open) for each in queries
    )
    return KeyDomain(tuple(factors), all(query.factor.is_complete for query in queries))


def _queries(
    bounded: BoundedQuery, statement: PrivateStatement, inputs: Mapping[int, Sequence[Row]]
) -> list[_Query]:
    policy, zone = statement.policy, statement.timezone
    now = (
        None if statement.clock is None else datetime.fromtimestamp(statement.clock, UTC).replace(tzinfo=None)
    )
    queries = []
    for factor in key_factors(bounded.release, statement.values, policy.tables, inputs, zone, now) or ():
        sql = _sql(factor, bounded, Renderer(statement.values, guarded=True, inputs=inputs))
        reads_tables = any(isinstance(node, Scan) for node in nodes(factor.select))
        # The reader's name tells databases apart, and the version changes with an enum's labels.
        queries.append(_Query(factor, sql, digest(policy.reader, policy.version, zone, sql), reads_tables))
    return queries


def _sql(factor: Factor, bounded: BoundedQuery, render: Renderer) -> str:
    """Each combination as the bounded SQL prints it, and how many candidates gave it."""
    columns = [ColumnValue(0, f"c{at}", each.type) for at, each in enumerate(factor.select.columns)]
    keys = ", ".join(
        bounded.printed_key(at, column) for at, column in zip(factor.positions, columns, strict=True)
    )
    return (
        f"SELECT ARRAY[{keys}]::bytea[] AS key, count(*) AS candidates\n"
        f"FROM ({render.query(factor.select)} LIMIT {_MOST_CANDIDATES}) t0\n"
        f"GROUP BY {', '.join(column.name for column in columns)} LIMIT {_most_values(factor) + 1}"
    )


def _most_values(factor: Factor) -> int:
    return _MOST_OPEN_VALUES if factor.is_open else MAX_KNOWN_KEYS


async def _read(queries: Sequence[_Query], statement: PrivateStatement, reader: Reader) -> dict[str, _Listed]:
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
    count = len(values)
    if factor.is_open:
        years = {value[:4] for (value,) in values if value is not None}
        if not years or not years <= _YEARS:
            return None
        count = min(count, math.ceil(count * _OPEN_YEARS / len(years)))
    return _Listed(tuple(values), count, 200 + sum(100 + len(each or b"") for key in values for each in key))
