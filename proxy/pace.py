"""Keep a release's response time from telling whether one person matched. See docs/timing.md."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from time import perf_counter

import asyncpg

from pgveil.accountant.release import NoisyRelease
from pgveil.accountant.timing import delay, is_nearly_empty
from pgveil.model.errors import TooLarge
from pgveil.model.release import Row
from pgveil.proxy.question import Question
from pgveil.proxy.readers import Planner, Reader
from pgveil.rewriter.effort import Effort
from pgveil.rewriter.person_work import person_seconds
from pgveil.rewriter.plan import Release, Select
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.render import Renderer

MAX_PERSON_SECONDS = 10

_SCANS_PER_TABLE = 3  # One may be the measurement itself. Another is room for a slower or serial plan.


class Pace:
    def __init__(self, release: Release, effort: Effort, question: Question, reader: Reader) -> None:
        self._release, self._effort, self._question, self._reader = release, effort, question, reader
        self._one_person = self._started = 0.0

    async def weigh(self, inputs: Mapping[int, Sequence[Row]]) -> None:
        """It reads only public and noisy rows, so it can refuse before the charge."""
        values, known = self._question.values, dict[Select, int]()
        estimate = partial(person_seconds, self._release, values, self._question.policy.tables)
        self._one_person = estimate(lambda match: known.setdefault(match, 1))
        if known:
            render = Renderer(values, guarded=True, inputs=inputs)
            for match in known:
                known[match] = (await self._reader.measure(render.query(match))).number
            self._one_person = estimate(known.__getitem__)
        if self._one_person > MAX_PERSON_SECONDS:
            raise TooLarge(
                "this query could take so long on one person's rows that the time would show",
                hint="Join public tables by their keys, and aggregate each side of a self-join first.",
            )

    async def read(self, sql: str, *, by_shard: bool) -> list[asyncpg.Record]:
        """Requires: it has been weighed."""
        # A nested loop would repeat the optional part's few rows, or none, for each row of the large part.
        loops = self._effort.hides_skips or not self._effort.has_optional_part
        self._started = perf_counter()
        return await self._reader.read_private(sql, Planner(loops, by_shard))

    async def wait(self, noisy: NoisyRelease) -> None:
        may_have_skipped = self._effort.hides_skips or (self._effort.can_skip and is_nearly_empty(noisy))
        deadline = await self._full_work() if may_have_skipped else 0
        await asyncio.sleep(delay(perf_counter() - self._started, deadline, self._one_person))

    async def _full_work(self) -> float:
        """From the time that reading each table takes, which one ordinary person hardly moves."""
        tables = (identifier(*scan.table) for scan in self._effort.scans)
        scans = [await self._reader.measure(f"SELECT count(ctid) FROM {table}") for table in tables]
        most_rows = max(scan.number for scan in scans)
        return _SCANS_PER_TABLE * sum(scan.seconds for scan in scans) + most_rows * self._effort.below_seconds
