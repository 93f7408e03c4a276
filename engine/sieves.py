"""Find out what a release's tests and keys make of stored values. It reads nothing private, and is free."""

import logging
from collections.abc import Collection, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from pgveil.accountant.store.memory import Memory
from pgveil.engine.desk import Desk
from pgveil.engine.known_keys import list_keys
from pgveil.engine.source import Source
from pgveil.engine.statement import PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.domains import MAX_KNOWN_KEYS
from pgveil.model.errors import ClientError
from pgveil.model.question import Sieve
from pgveil.model.release import Value
from pgveil.rewriter.digests import digest
from pgveil.rewriter.sharing.buckets import all_around
from pgveil.rewriter.sharing.naming import Naming, View
from pgveil.rewriter.sharing.sieve import Sifting

log = logging.getLogger(__name__)

_sifted: MutableMapping[str, Sequence[tuple[Any, ...]]] = LRUCache(
    maxsize=200_000, getsizeof=lambda rows: 10 + len(rows)
)


class BorrowedReader:
    """Takes a connection only for as long as it reads, which most free answers never do."""

    def __init__(self, statement: PrivateStatement, source: Source) -> None:
        self._statement, self._source = statement, source

    async def read_public(self, sql: str) -> list[tuple[Any, ...]]:
        async with self._statement.public_reader(self._source) as reader:
            return await reader.read_public(sql)


class SieveFinder:
    """Serves one release. `sieves` has those that have been found."""

    def __init__(self, naming: Naming, desk: Desk) -> None:
        self._naming, self._statement, self._reader, self._inputs = (
            naming,
            desk.statement,
            desk.reader,
            desk.inputs,
        )
        self.sieves: dict[str, Sieve] = {}

    async def cover(self, memory: Memory) -> None:
        """Find one for each axis that the release could read, in any of these tables."""
        question, views = self._naming.question, self._naming.views
        usable = [table for table in memory.tables if table.tests <= question.tests]
        names = {axis.name for table in usable for axis in table.axes}
        names |= {axis.name for axis in question.axes if memory.values(axis.name)}
        for name in sorted(names & views.keys()):
            places = [
                (table, at) for table in usable for at, axis in enumerate(table.axes) if axis.name == name
            ]
            values = memory.values(name).union(*(table.values[at].of_all for table, at in places))
            spellings = {table.axes[at].spelling for table, at in places}
            has_hidden = any(table.hides_cells for table, _ in places)
            await self.find(views[name], values, spellings, must_list=has_hidden)

    async def find(
        self,
        view: View,
        values: Collection[Value] = (),
        spellings: Collection[str] = (),
        *,
        must_list: bool = False,
    ) -> Sieve:
        sifting, axes = Sifting(self._naming, view), self._naming.question.axes
        is_needed = bool(sifting.tests) or any(
            {axes[at].spelling} != spellings for at in sifting.keys if spellings
        )
        possible = await self._possible(view) if is_needed or must_list else None
        values = {*values, *(possible or ())}
        if view.bucket and any(axes[at].name != view.axis.name for at in sifting.keys):
            values |= all_around(values, view.bucket.unit)
        sieve = Sieve(possible=possible)
        if is_needed and 0 < len(values) <= MAX_KNOWN_KEYS:
            candidates = sifting.candidates(values)
            sql = await in_turn(self._statement.analyst, sifting.sql, candidates)
            sieve = sifting.sieve(candidates, await self._read(sql), possible)
        self.sieves[view.axis.name] = sieve
        return sieve

    async def _possible(self, view: View) -> set[Value] | None:
        alone = replace(self._naming.release, keys=(view.key,))
        for listed in await list_keys(alone, self._statement, self._reader, self._inputs):
            if listed.is_complete:
                return {view.axis.stored(value) for (value,) in listed.rows}
        return None

    async def _read(self, sql: str) -> Sequence[tuple[Any, ...]]:
        policy = self._statement.policy
        key = digest(policy.reader, policy.version, self._statement.timezone, sql)
        if (rows := _sifted.get(key)) is None:
            try:
                rows = _sifted[key] = await self._reader.read_public(sql)
            except ClientError as error:
                if not error.sqlstate.startswith("22"):
                    raise
                log.warning("could not read a stored key, so its table is passed over: %s", error.sqlstate)
                return ()
        return rows
