"""Respond to a prepared statement: plan it, then explain or answer it, unless it is ended first."""

import asyncio
from collections.abc import Coroutine, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from cachetools import TTLCache

from pgveil.engine.answer import answer, answer_again
from pgveil.engine.explain import explain, explain_stream
from pgveil.engine.holds import Watch, held_error
from pgveil.engine.locales import Locales
from pgveil.engine.presentation import Presentation, check_before_charge
from pgveil.engine.saved_answers import Sealing
from pgveil.engine.source import Source, hiding_errors
from pgveil.engine.stage_session import StageSession
from pgveil.engine.statement import ExecutionPlan, PrivateStatement, plan_execution
from pgveil.engine.streaming import Streamed, plan_stream
from pgveil.model.errors import Cancelled, TooLarge
from pgveil.model.policy import Name
from pgveil.rewriter.syntax.delivery import Streaming

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Response:
    sql: str  # For the stage to run in the statement's place. It holds only public and noisy rows.
    notice: str | None = None
    sealing: Sealing | None = None  # For the table that the SQL makes.
    sizes: Sequence[tuple[Name, int]] = ()  # The tables' row counts that it tells.
    streamed: Streamed | None = None  # Then the rows come from this, and `sql` only stands in for them.


class _Replay(NamedTuple):
    """What a stored answer was made into, so that a repeat only has to find that it still stands."""

    body: bytes
    response: Response  # Its notice lacks the line on the cost.

    @property
    def size(self) -> int:
        return len(self.body) + len(self.response.sql) + _REPLAY_OVERHEAD


_REPLAY_BYTES, _REPLAY_OVERHEAD, _LARGEST_REPLAY = 32 << 20, 2000, 1 << 20
_REPLAY_SECONDS = 600  # The collations that it was checked against can be upgraded.
_replays: MutableMapping[str, _Replay] = TTLCache(
    _REPLAY_BYTES, _REPLAY_SECONDS, getsizeof=lambda each: each.size
)


async def respond(
    statement: PrivateStatement,
    source: Source,
    stage: StageSession,
    cancelled: asyncio.Future[None],
    streaming: Streaming = Streaming.NEVER,
) -> Response:
    with source.holds.watching(statement.analyst) as watch:
        work = _stream_or_respond(statement, source, stage, watch, streaming)
        return await unless_ended(work, statement.timeout, cancelled, watch)


async def unless_ended(
    work: Coroutine[Any, Any, _T],
    timeout: float | None,
    cancelled: asyncio.Future[None],
    watch: Watch | None = None,
) -> _T:
    """A hold, a request to cancel or statement_timeout ends it, even while the source is stuck."""
    task = asyncio.create_task(work)
    try:
        endings: list[asyncio.Future[Any]] = [task, cancelled, watch.ended] if watch else [task, cancelled]
        await asyncio.wait(endings, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if watch and watch.ended.done():
            raise held_error(watch.analyst)
        if task.done():
            return task.result()
        reason = "user request" if cancelled.done() else "statement timeout"
        raise Cancelled(f"canceling statement due to {reason}", hint="A charge that was made stays.")
    finally:
        if task.cancel():
            await asyncio.sleep(0)  # Lets it stop using the stage. It finishes with the source by itself.


async def _stream_or_respond(
    statement: PrivateStatement, source: Source, stage: StageSession, watch: Watch, streaming: Streaming
) -> Response:
    if streaming is Streaming.NEVER or not (streamed := await plan_stream(statement, stage)):
        return await _respond(statement, source, stage, watch)
    if statement.request.explain:
        return Response(explain_stream(streamed.sql))
    if streaming is Streaming.IF_LARGE:
        with suppress(TooLarge):
            return await _respond(statement, source, stage, watch)
    with hiding_errors():
        await Locales(statement, source, stage).check_zones()
    return Response(statement.request.wrap(streamed.stand_in), streamed=streamed)


async def _respond(
    statement: PrivateStatement, source: Source, stage: StageSession, watch: Watch
) -> Response:
    with hiding_errors():
        plan = await plan_execution(statement, source)
        check_before_charge(statement, plan)
        await (locales := Locales(statement, source, stage)).check_zones()
        if statement.request.explain:
            return Response(await explain(statement, plan, source, watch))
        replay = _replays.get(statement.identity)
        if replay and (cost := await answer_again(replay.body, statement, plan, source, stage, watch)):
            return replace(replay.response, notice=f"{cost}{replay.response.notice}")
        inputs, cost = await answer(statement, plan, source, stage, watch)
        await locales.check_collations(inputs.rows)
    presentation = Presentation(statement, plan, inputs, stage)
    presentation.check_coverage()
    sql, sealing = (
        await presentation.to_save() if statement.request.saves else (await presentation.sql(), None)
    )
    notice = cost and presentation.notice(cost)
    if statement.query.rows_withheld:
        notice = "The rows are private, so this shows only the columns. Ask for aggregates to see data."
    if notice and statement.rounded_limits:
        limits = ", ".join(statement.rounded_limits)
        notice += f"\nTime limits are rounded down to the start of their refresh period: {limits}."
    response = Response(statement.request.wrap(sql), notice, sealing, presentation.sizes())
    if inputs.replayed and cost and notice and _has_only_releases(statement, plan):
        replay = _Replay(inputs.replayed, replace(response, notice=notice.removeprefix(cost)))
        if statement.identity and replay.size <= _LARGEST_REPLAY:
            _replays[statement.identity] = replay
    return response


def _has_only_releases(statement: PrivateStatement, plan: ExecutionPlan) -> bool:
    """Then its stored answer decides its whole response. Any other input is read afresh each time."""
    return len(plan.private) == len(statement.query.inputs) and not statement.query.rows_withheld
