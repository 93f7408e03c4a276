"""Answer a Bind whose statement reads declared tables."""

import asyncio
import re
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from cachetools import LRUCache

from pgveil.engine import settings
from pgveil.engine.answer import answer
from pgveil.engine.explain import explain
from pgveil.engine.holds import Watch, held_error
from pgveil.engine.source import Source, hiding_errors
from pgveil.engine.statement import PrivateStatement, plan_execution
from pgveil.engine.turns import in_turn
from pgveil.model.errors import Cancelled, ClientError, Unsupported
from pgveil.model.policy import Name, Preferences
from pgveil.proxy.stage.follower import Follower
from pgveil.proxy.stage.probe import Probe, SessionState
from pgveil.proxy.stage.relay import Relay
from pgveil.proxy.wire import messages as wire
from pgveil.rewriter.catalog import Context, Undescribed
from pgveil.rewriter.constants import constants, reads_clock
from pgveil.rewriter.digests import digest
from pgveil.rewriter.fingerprint import SessionDigests
from pgveil.rewriter.plan import Constant, Values
from pgveil.rewriter.query import Query, Request, compile_query, open_request
from pgveil.rewriter.row_filters import check_filters, filters_in
from pgveil.rewriter.syntax.statements import Statement
from pgveil.rewriter.time_limits import round_time_limits
from pgveil.rewriter.types import CATEGORIES, STRINGS, TEXT, Type, parameter_type

# Set otherwise, these change what SQL means in ways that the rewriter does not follow.
_ASSUMED = {
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "transform_null_equals": "off",
    "timezone_abbreviations": "Default",
}

# These decide what names and literals mean.
_STYLES = ("DateStyle", "IntervalStyle")
_READING = ("search_path", "client_encoding", *_STYLES)
# These decide what casts to text and to_char give.
_WRITING = ("extra_float_digits", "lc_monetary", "lc_numeric", "lc_time")

_LONGEST_REMEMBERED = 4000
_compiled: LRUCache[str, tuple[Request, Query]] = LRUCache(maxsize=512)

# A zone of the analyst's own making could have a name that breaks to_char, and in summer only.
_OFFSET = re.compile(r"(<[-+][0-9:]{1,6}>|UTC|GMT)?[-+]?(0?[0-9]|1[0-5])(:[0-5]?[0-9]){0,2}")


class Interceptor:
    def __init__(self, analyst: str, address: str, relay: Relay, source: Source, follower: Follower) -> None:
        self._analyst, self._address = analyst, address
        self._relay, self._source, self._follower = relay, source, follower
        self._cancelled: asyncio.Future[None] | None = None

    def wants(self, statement: Statement) -> bool:
        """Not a security boundary: a statement that wrongly goes to the stage finds no data there."""
        names_one = not statement.relations.isdisjoint(self._follower.catalog.bare_names)
        return bool(statement.executes) or (names_one and not statement.prepares)

    def cancel(self) -> bool:
        """Stop waiting for the source. False if it is the stage that is working."""
        if self._cancelled is None or self._relay.is_waiting:
            return False
        if not self._cancelled.done():
            self._cancelled.set_result(None)
        return True

    def note_refusal(self, sql: str, refusal: ClientError) -> None:
        self._source.refusals.note(self._analyst, self._address, sql, refusal)

    async def bind(self, statement: Statement, bind: wire.Bind, *, keep: bytes = b"") -> None:
        try:
            await self._bind(statement, bind, keep)
        except ClientError as refusal:
            self.note_refusal(statement.text.strip(), refusal)
            raise

    async def _bind(self, statement: Statement, bind: wire.Bind, keep: bytes) -> None:
        policy, catalog = self._follower.current()
        probe = Probe(self._relay, bind)
        if statement.executes and (prepared := await probe.prepared(statement.executes)):
            written_out = await in_turn(self._analyst, statement.written_out, *prepared)
            statement = written_out or statement
        state = await probe.session_state(statement.relations, ["TimeZone", *_READING, *_WRITING, *_ASSUMED])
        context = Context(catalog, state.schemas, [parameter_type(oid) for oid in probe.parameter_types])
        reading = (*probe.parameter_types, *(state.settings[name] for name in _READING))
        key = digest(policy.version, self._analyst, statement.text, state.schemas, reading)
        if key not in _compiled and not await in_turn(self._analyst, context.tables_in, statement.tree):
            self._relay.send(bind.encode(), keep=keep)
            return
        _check_settings(state, self._source.database.time_zones)
        request, query = _compiled.get(key) or (await in_turn(self._analyst, open_request, statement), None)
        if request.text:
            await probe.check(request.text)
        if query is None:
            query = await self._compile(request, context, probe)
            if len(statement.text) <= _LONGEST_REMEMBERED:
                _compiled[key] = request, query
        check_filters(
            query.inputs.values(), state.settings["TimeZone"], self._source.database.settings["TimeZone"]
        )
        needed = constants(each.origin for each in query.inputs.values())
        values = await probe.rehearse(query.fill(query.outer, {}), needed)
        rounded, remark = _rounded(query, values, policy.preferences.get(self._analyst, Preferences()))
        is_small = (
            key in _compiled and sum(len(each or b"") for each in values.values()) <= _LONGEST_REMEMBERED
        )
        private = PrivateStatement(
            self._analyst,
            self._address,
            statement.text.strip(),
            query,
            values | rounded,
            policy,
            settings.epsilon(state.settings["pgveil.epsilon"]),
            settings.mechanism(state.settings["pgveil.mechanism"]),
            reuse=state.settings["pgveil.reuse"].lower() in ("on", "true", "yes", "1"),
            timezone=state.settings["TimeZone"],
            session=SessionDigests(digest(reading, bind.parameters), _styles(state)),
            identity=digest(key, [*values.values()], state.settings, bind.parameters) if is_small else "",
            clock=_clock(query, needed, state),
        )
        with self._source.holds.watching(self._analyst) as watch:
            final = self._final_sql(request, private, probe, remark, watch)
            sql = await self._interruptible(final, state.timeout, watch)
        probe.bind_to(sql, keep=keep)

    async def _compile(self, request: Request, context: Context, probe: Probe) -> Query:
        while True:
            try:
                return await in_turn(self._analyst, compile_query, request.query, context)
            except Undescribed as needed:
                columns = await self._columns_of(needed.sql, context, probe)
                context = replace(context, descriptions={**context.descriptions, needed.sql: columns})

    async def _columns_of(self, sql: str, context: Context, probe: Probe) -> list[tuple[str, Type]]:
        described = await probe.columns_of(sql)
        enums = self._follower.stage.enums
        types = [
            context.catalog.enums.get(enums.get(oid, ())) or parameter_type(oid, typmod)
            for _, oid, typmod in described
        ]
        types = [each if each.kind in CATEGORIES else replace(TEXT, opaque=True) for each in types]
        if strings := [at for at, each in enumerate(types) if each.kind in STRINGS]:
            for at, name in zip(strings, await probe.collations_of(sql, len(types), strings), strict=True):
                types[at] = replace(
                    types[at], collation=None if name == "default" else Name("pg_catalog", name)
                )
        return [
            (column.name.decode(self._relay.codec), kind)
            for column, kind in zip(described, types, strict=True)
        ]

    async def _final_sql(
        self, request: Request, private: PrivateStatement, probe: Probe, remark: str, watch: Watch
    ) -> str:
        with hiding_errors():
            plan = await plan_execution(private, self._source)
            if request.explain:
                return explain(private, plan, await self._source.ledger.quote(self._analyst, plan.rho))
            rows, notice = await answer(private, plan, self._source, probe.evaluate, watch)
        if private.query.rows_withheld:
            notice = "The rows are private, so this shows only the columns. Ask for aggregates to see data."
        if notice:
            self._relay.notify(notice + remark)
        return request.wrap(private.query.fill(private.query.outer, rows))

    async def _interruptible(
        self, final: Coroutine[None, None, str], seconds: float | None, watch: Watch
    ) -> str:
        """Cancel requests and statement_timeout are ours to honour, even while the source is stuck."""
        task = asyncio.create_task(final)
        self._cancelled = asyncio.get_running_loop().create_future()
        try:
            endings: list[asyncio.Future[Any]] = [task, self._cancelled, watch.ended]
            await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if watch.ended.done():
                raise held_error(self._analyst)
            if task.done():
                return task.result()
            reason = "user request" if self._cancelled.done() else "statement timeout"
            raise Cancelled(f"canceling statement due to {reason}", hint="A charge that was made stays.")
        finally:
            self._cancelled = None
            task.cancel()
            await asyncio.sleep(0)  # Lets it stop using the stage. It can finish with the source by itself.


def _styles(state: SessionState) -> str:
    styles = {name: state.settings[name] for name in (*_STYLES, *_WRITING)}
    # Drivers ask for 1, 2 or 3, which all mean the shortest exact form.
    return digest(styles | {"extra_float_digits": min(1, int(styles["extra_float_digits"]))})


def _clock(query: Query, needed: Sequence[Constant], state: SessionState) -> float | None:
    """The earliest time that a constant may have read. The steward's filters read the statement's."""
    if not (clocks := set(filter(reads_clock, needed))):
        return None
    only_in_filters = clocks <= set(constants(filters_in(query.inputs.values())))
    return state.statement_began if only_in_filters else state.transaction_began


def _rounded(query: Query, values: Values, preferences: Preferences) -> tuple[dict[Constant, bytes], str]:
    """The time limits that the steward has rounded for this analyst, and the line that says so."""
    if not preferences.round_seconds:
        return {}, ""
    period = timedelta(seconds=float(preferences.round_seconds))
    rounded = round_time_limits((each.origin for each in query.inputs.values()), values, period)
    limits = ", ".join(sorted({each.decode() for each in rounded.values()}))
    return (
        rounded,
        limits and f"\nTime limits are rounded down to the start of their refresh period: {limits}.",
    )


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
