"""Keep a release's response time from telling whether one person matched. See docs/timing.md."""

import asyncio
from collections.abc import Mapping, Sequence
from time import perf_counter
from weakref import WeakKeyDictionary

import asyncpg

from pgveil.accountant.estimates.delay import delay, is_nearly_empty
from pgveil.accountant.measurements import NoisyRelease
from pgveil.engine.parallel import in_workers
from pgveil.engine.readers import Planner, Reader, TimedCount
from pgveil.engine.split_read import SplitRead
from pgveil.engine.statement import PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.release import Row
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.constants import injected_trial
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.timing.person_work import TimeEstimate, estimate_time
from pgveil.rewriter.timing.public_sizes import PublicSizes
from pgveil.rewriter.timing.skips import Skips

_SCANS_PER_TABLE = 3  # One may be the measurement itself. Another is room for a slower or serial plan.
_estimates = WeakKeyDictionary[BoundedQuery, TimeEstimate]()  # Those that no public or noisy row bears on.


class TimingGuard:
    def __init__(
        self, query: BoundedQuery, skips: Skips, statement: PrivateStatement, reader: Reader
    ) -> None:
        self._query, self._release, self._spec = query, query.hardened, query.spec
        self._skips, self._statement, self._reader = skips, statement, reader
        self._is_sharded, self._split = query.sharded, SplitRead(query, skips, statement, reader)
        self._estimate, self._started = TimeEstimate(0, 0, 0, 0), 0.0
        self._slices = 1  # Each scans the tables, and they take turns if no worker is free.

    async def weigh(self, inputs: Mapping[int, Sequence[Row]]) -> None:
        """It reads only public and noisy rows, so it can refuse before the charge."""
        if inputs and (
            trial := await in_turn(self._statement.analyst, injected_trial, self._release, inputs)
        ):
            await self._reader.read_public(trial)
        self._estimate = (not inputs and _estimates.get(self._query)) or await self._estimated(inputs)
        self._estimate.check()

    async def _estimated(self, inputs: Mapping[int, Sequence[Row]]) -> TimeEstimate:
        statement, sizes = self._statement, PublicSizes(self._statement.values, inputs)
        while True:
            estimate = await statement.work_on_plan(
                estimate_time,
                self._release,
                self._spec,
                statement.values,
                statement.policy.tables,
                sizes,
            )
            if not sizes.unanswered:
                break
            for sql in sizes.unanswered:
                sizes.answers[sql] = (await self._reader.measure(sql)).number
        if not (inputs or sizes.answers):
            _estimates[self._query] = estimate
        return estimate

    async def read(self, sql: str, inputs: Mapping[int, Sequence[Row]]) -> list[asyncpg.Record]:
        """Requires: it has been weighed."""
        # A nested loop would repeat the optional part's few rows, or none, for each row of the large part.
        loops = self._skips.hides_skips or not self._skips.has_optional_part
        self._started = perf_counter()
        if (records := await self._split.read(inputs, Planner(loops))) is not None:
            return records
        if sliced := await in_workers(self._query, self._skips, self._statement.analyst, self._reader):
            sql, self._slices = sliced
        return await self._reader.read_private(sql, Planner(loops, self._is_sharded))

    async def wait(self, noisy: NoisyRelease, rows: Sequence[Row], rounds: int = 1) -> None:
        # One shard may have found nobody, however large the answer is.
        may_have_skipped = self._skips.hides_skips or (
            self._skips.can_skip and (self._split.was_split or is_nearly_empty(noisy, rows))
        )
        deadline = await self._full_work() if may_have_skipped else 0
        one_person = self._estimate.one_person + (rounds - 1) * self._estimate.each_round
        await asyncio.sleep(delay(perf_counter() - self._started, deadline, one_person))

    async def _full_work(self) -> float:
        """From the time that reading each table takes, which one ordinary person hardly moves."""
        if places := await self._split.full_scans():
            return max(map(self._work_on, places))
        tables = (identifier(*scan.table) for scan in self._skips.scans)
        return self._work_on(
            [await self._reader.measure(f"SELECT count(ctid) FROM {table}") for table in tables]
        )

    def _work_on(self, scans: Sequence[TimedCount]) -> float:
        most_rows = max(scan.number for scan in scans)
        reading = self._slices * _SCANS_PER_TABLE * sum(scan.seconds for scan in scans)
        return reading + most_rows * self._estimate.one_row + self._estimate.public_work
