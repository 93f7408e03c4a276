"""Answer a Bind whose statement reads declared tables."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pgveil.model.errors import Cancelled, Unsupported
from pgveil.proxy import settings, wire
from pgveil.proxy.answer import Question, answer, plan
from pgveil.proxy.explain import explain
from pgveil.proxy.follower import Follower
from pgveil.proxy.probe import Probe, SessionState
from pgveil.proxy.relay import Relay
from pgveil.proxy.source import Source, hiding_errors
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.constants import constants
from pgveil.rewriter.query import compile_query, open_request
from pgveil.rewriter.statements import Statement
from pgveil.rewriter.types import parameter_type

# Set otherwise, these change what SQL means in ways that the rewriter does not follow.
_ASSUMED = {
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "transform_null_equals": "off",
    "timezone_abbreviations": "Default",
}

# A zone of the analyst's own making could have a name that breaks to_char, and in summer only.
_OFFSET = re.compile(r"(<[-+][0-9:]{1,6}>|UTC|GMT)?[-+]?[0-9:]+")


class Interceptor:
    def __init__(self, analyst: str, relay: Relay, source: Source, follower: Follower) -> None:
        self._analyst, self._relay, self._source, self._follower = analyst, relay, source, follower
        self._deadline: asyncio.Timeout | None = None
        self._cancelled = False

    def wants(self, statement: Statement) -> bool:
        """Not a security boundary: a statement that wrongly goes to the stage finds no data there."""
        return statement.reads_now and not statement.relations.isdisjoint(self._follower.catalog.bare_names)

    def cancel(self) -> bool:
        """Stop the work on the source, if there is any."""
        if self._deadline and not self._deadline.expired():
            self._cancelled = True
            self._deadline.reschedule(0)
        return self._deadline is not None

    async def bind(self, statement: Statement, bind: wire.Bind, *, keep: bytes = b"") -> None:
        policy, catalog = self._follower.current()
        probe = Probe(self._relay, bind)
        state = await probe.session_state(statement.relations, ["TimeZone", *_ASSUMED])
        context = Context(catalog, state.schemas, [parameter_type(oid) for oid in probe.parameter_types])
        if not context.tables_in(statement.tree):
            self._relay.send(bind.encode(), keep=keep)
            return
        _check_settings(state, self._source.database.time_zones)
        request = open_request(statement)
        if request.text:
            await probe.describe(request.text)
        query = compile_query(request.query, context)
        needed = constants(each.origin for each in query.inputs)
        values = await probe.rehearse(query.over([()] * len(query.inputs)), needed)
        epsilon, timezone = settings.epsilon(state.settings["pgveil.epsilon"]), state.settings["TimeZone"]
        question = Question(self._analyst, statement.text.strip(), query, values, policy, epsilon, timezone)
        async with self._interruptible(state.timeout):
            work = await plan(question, self._source)
            if request.explain:
                probe.bind_to(explain(question, work), keep=keep)
                return
            rows, notice = await answer(question, work, self._source)
        if query.rows_withheld:
            notice = "The rows are private, so this shows only the columns. Ask for aggregates to see data."
        if notice:
            self._relay.notify(notice)
        probe.bind_to(request.wrap(query.over(rows)), keep=keep)

    @asynccontextmanager
    async def _interruptible(self, seconds: float | None) -> AsyncIterator[None]:
        """The stage is idle meanwhile, so cancel requests and statement_timeout are ours to honour."""
        self._cancelled = False
        try:
            async with asyncio.timeout(seconds) as self._deadline:
                with hiding_errors():
                    yield
        except TimeoutError:
            reason = "user request" if self._cancelled else "statement timeout"
            raise Cancelled(
                f"canceling statement due to {reason}", hint="A charge that was made stays."
            ) from None
        finally:
            self._deadline = None


def _check_settings(state: SessionState, time_zones: frozenset[str]) -> None:
    if (zone := state.settings["TimeZone"]).lower() not in time_zones and not _OFFSET.fullmatch(zone):
        raise Unsupported(
            f'the source does not list time zone "{zone}"', hint="Use a name such as Europe/Rome."
        )
    for name in settings.DEFAULTS:
        settings.check(name, state.settings[name])
    for name, assumed in _ASSUMED.items():
        if state.settings[name] != assumed:
            raise Unsupported(f"queries on declared tables need {name} = {assumed}", hint=f"RESET {name}.")
