"""Queries that list the values of a release's keys. They name no private table."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

from pgveil.model.errors import ClientError
from pgveil.model.policy import Name, Table
from pgveil.rewriter.domains.calendar import Calendar
from pgveil.rewriter.domains.facts import Facts, TooIntricate
from pgveil.rewriter.domains.finder import Finder, Search
from pgveil.rewriter.domains.known import Known
from pgveil.rewriter.lineage import reads_private
from pgveil.rewriter.plan import Release, Select, Values


@dataclass(frozen=True, slots=True)
class Factor:
    positions: tuple[int, ...]  # Among the keys.
    select: Select  # A column for each. Its rows can repeat.
    is_complete: bool
    is_open: bool


def key_factors(
    release: Release,
    values: Values,
    tables: Mapping[Name, Table],
    inputs: Collection[int],
    zone: str,
    now: datetime | None = None,
) -> list[Factor]:
    """For the keys that are known. `now` is the time in UTC, if the constants have read it."""
    search = Search(values, tables, inputs, Calendar(values, zone, now))
    try:
        finder = Finder(search, Facts(values, release.rows))
        keys = [finder.find(finder.facts.written_out(key)) for key in release.keys or ()]
        known = {at: key for at, key in enumerate(keys) if key}
        factors = [
            Factor(
                positions,
                search.pools.select([known[at] for at in positions], finder.narrow),
                all(known[at].is_complete for at in positions),
                any(known[at].is_open for at in positions),
            )
            for positions in _together(known, finder)
        ]
    except (
        TooIntricate,
        RecursionError,
        ClientError,
    ):  # The last from a cast or a call that we put together.
        return []
    assert not any(reads_private(factor.select, tables) for factor in factors)
    return factors


def _together(keys: Mapping[int, Known], finder: Finder) -> list[tuple[int, ...]]:
    """Keys that share a pool. An open calendar stands alone."""
    groups = list[tuple[set[int], tuple[int, ...]]]()
    for at, key in keys.items():
        pools, positions = set[int]() if key.is_open else finder.narrow({*key.pools})[0], [at]
        for group in [group for group in groups if group[0] & pools]:
            groups.remove(group)
            pools, positions = pools | group[0], [*positions, *group[1]]
        groups.append((pools, tuple(sorted(positions))))
    return sorted(positions for _, positions in groups)
