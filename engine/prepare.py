"""Turn an analyst's statement into a `PrivateStatement`: compile it, and evaluate its constants.

All of this is free, and none of it touches the source.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from cachetools import LRUCache

from pgveil.engine import settings
from pgveil.engine.source import Database
from pgveil.engine.stage_session import ResultColumn, SessionState, StageSession
from pgveil.engine.statement import REMEMBERED_STATEMENTS, PrivateStatement
from pgveil.engine.turns import in_brief_turn, in_turn
from pgveil.model.errors import Unsupported
from pgveil.model.policy import Name, Policy, Preferences
from pgveil.rewriter.catalog import Catalog, Context, Undescribed
from pgveil.rewriter.constants import constants, reads_clock
from pgveil.rewriter.digests import digest
from pgveil.rewriter.fingerprint import SessionDigests
from pgveil.rewriter.own_relations import OwnRelations
from pgveil.rewriter.plan import Constant, Values
from pgveil.rewriter.query import Query, Request, compile_request, open_request
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.row_filters import check_filters, filters_in
from pgveil.rewriter.small import is_small
from pgveil.rewriter.steady import is_steady
from pgveil.rewriter.syntax.statements import Statement
from pgveil.rewriter.time_limits import round_time_limits
from pgveil.rewriter.types import STRINGS, TEXT, Type, is_known, parameter_type

_STYLES = ("DateStyle", "IntervalStyle")
# These decide what names and literals mean.
_READING = ("search_path", "client_encoding", *_STYLES)
# These decide what casts to text and to_char give.
_WRITING = ("extra_float_digits", "lc_monetary", "lc_numeric", "lc_time")
# These decide how rows are printed.
_PRINTING = ("client_encoding", "TimeZone", *_STYLES, "extra_float_digits", "bytea_output")
_SETTINGS = tuple(dict.fromkeys((*settings.CHECKED, *_READING, *_WRITING, *_PRINTING)))

_LONGEST_REMEMBERED = 4000
_compiled: LRUCache[str, tuple[Request, Query]] = LRUCache(REMEMBERED_STATEMENTS)
_prepared: LRUCache[Hashable, PrivateStatement] = LRUCache(REMEMBERED_STATEMENTS)
_collations_here = set[Name]()


@dataclass(frozen=True, slots=True)
class Caller:
    analyst: str
    address: str
    stage: StageSession


async def prepare(
    statement: Statement, caller: Caller, policy: Policy, catalog: Catalog, database: Database
) -> PrivateStatement | None:
    """None if the statement reads no declared table or saved answer after all."""
    analyst, stage = caller.analyst, caller.stage
    statement = await _written_out(statement, caller)
    state = await stage.session_state(statement.relations, _SETTINGS)
    reading = (*stage.parameter_types, *(state.settings[name] for name in _READING))
    key = digest(policy.version, analyst, statement.text, state.schemas, state.relations, reading)
    occasion = (key, stage.parameters, caller.address, state.timeout, *state.settings.values())
    if repeat := _prepared.get(occasion):
        return repeat
    parameters = [parameter_type(oid) for oid in stage.parameter_types]
    context = Context(catalog, state.schemas, parameters, own=OwnRelations(state.relations or ()))
    if key not in _compiled and not await in_turn(analyst, context.needs_engine, statement.tree):
        return None
    settings.check_session(state.settings, database.time_zones)
    request, query = await _compile_once(key, statement, context, caller)
    check_filters(query.inputs.values(), state.settings["TimeZone"], database.settings["TimeZone"])
    await _check_collations(query, stage)
    needed = constants([*(each.origin for each in query.inputs.values()), *filter(None, [query.whole])])
    values = await stage.rehearse(query.fill(query.outer, {}), needed)
    rounded = _rounded_time_limits(query, values, policy.preferences.get(analyst, Preferences()))
    is_short = key in _compiled and sum(len(each or b"") for each in values.values()) <= _LONGEST_REMEMBERED
    prepared = PrivateStatement(
        analyst=analyst,
        address=caller.address,
        text=statement.text.strip(),
        request=request,
        query=query,
        values=values | rounded,
        rounded_limits=sorted({limit.decode() for limit in rounded.values()}),
        policy=policy,
        epsilon=settings.epsilon(state.settings["pgveil.epsilon"]),
        target=settings.target(state.settings),
        mechanism=settings.mechanism(state.settings["pgveil.mechanism"]),
        reuse=state.settings["pgveil.reuse"].lower() in ("on", "true", "yes", "1"),
        shows_rough=settings.shows_rough(state.settings["pgveil.rough_figures"]),
        timezone=state.settings["TimeZone"],
        timeout=state.timeout,
        printing={name: state.settings[name] for name in _PRINTING},
        session=SessionDigests(digest(reading, stage.parameters), _styles(state)),
        identity=digest(key, [*values.values()], state.settings, stage.parameters) if is_short else "",
        clock=_clock(query, needed, state),
        is_small=is_short and is_small((each.origin for each in query.inputs.values()), values),
    )
    if _may_remember(prepared, needed, stage.parameters):
        _prepared[occasion] = prepared
    return prepared


def _may_remember(statement: PrivateStatement, needed: Sequence[Constant], parameters: bytes) -> bool:
    """Whether a repeat, under the same policy and settings, has nothing more to learn from the stage."""
    is_short = bool(statement.identity) and len(parameters) <= _LONGEST_REMEMBERED
    return is_short and not statement.request.text and all(is_steady(each, parameters) for each in needed)


async def _check_collations(query: Query, stage: StageSession) -> None:
    """The outer query names those of its inputs, and the stage has only its own machine's."""
    named = {kind.collation for each in query.inputs.values() for kind in each.types if kind.collation}
    for collation in named - _collations_here:
        if not await stage.evaluate(
            f"SELECT 1 WHERE to_regcollation({literal(identifier(*collation))}) > 0", 1, 1
        ):
            raise Unsupported(
                f'pgveil\'s machine lacks collation "{collation.name}", which a column of this answer has',
                hint="Ask for that locale to be installed there, and pgveil restarted.",
            )
        _collations_here.add(collation)


async def _written_out(statement: Statement, caller: Caller) -> Statement:
    """An EXECUTE becomes the statement that it runs."""
    if statement.executes and (prepared := await caller.stage.prepared(statement.executes)):
        return await in_turn(caller.analyst, statement.written_out, *prepared) or statement
    return statement


async def _compile_once(
    key: str, statement: Statement, context: Context, caller: Caller
) -> tuple[Request, Query]:
    remembered = _compiled.get(key)
    request = remembered[0] if remembered else await _opened(statement, caller.analyst)
    if request.text:
        await caller.stage.check(request.text)
    if remembered:
        return remembered
    query = await _compile(request, context, caller)
    if len(statement.text) <= _LONGEST_REMEMBERED:
        _compiled[key] = request, query
    return request, query


async def _opened(statement: Statement, analyst: str) -> Request:
    """A bare query has nothing around it to take off."""
    return await (in_brief_turn if statement.is_query else in_turn)(analyst, open_request, statement)


async def _compile(request: Request, context: Context, caller: Caller) -> Query:
    """The rewriter has no I/O. When it needs a subquery's columns it stops, and we start it again."""
    while True:
        try:
            return await in_turn(caller.analyst, compile_request, request, context)
        except Undescribed as needed:
            columns = await _describe(needed.sql, context.catalog, caller.stage)
            context = replace(context, descriptions={**context.descriptions, needed.sql: columns})


async def _describe(subquery: str, catalog: Catalog, stage: StageSession) -> list[tuple[str, Type]]:
    columns = await stage.columns_of(subquery)
    types = [_type_of(column, catalog) for column in columns]
    if strings := [position for position, kind in enumerate(types) if kind.element.kind in STRINGS]:
        collations = await _collations(subquery, len(types), strings, stage)
        for position, collation in zip(strings, collations, strict=True):
            types[position] = replace(types[position], collation=collation)
    return [(column.name, kind) for column, kind in zip(columns, types, strict=True)]


def _type_of(column: ResultColumn, catalog: Catalog) -> Type:
    enum = catalog.enums.get(column.enum) if column.enum else None
    kind = enum or parameter_type(column.type_oid, column.typmod)
    return kind if is_known(kind) else replace(TEXT, opaque=True)


async def _collations(
    subquery: str, columns: int, wanted: Sequence[int], stage: StageSession
) -> list[Name | None]:
    """A description leaves them out. Joined to one row, the subquery need not give any."""
    aliases = ", ".join(f"c{position}" for position in range(columns))
    asked = ", ".join(f"COLLATION FOR (c{position})" for position in wanted)
    sql = f"SELECT {asked} FROM (SELECT) one LEFT JOIN ({subquery}) q({aliases}) ON false"
    (row,) = await stage.evaluate(sql, len(wanted), 1)
    names = [(name or b"default").decode().strip('"') for name in row]
    return [None if name == "default" else Name("pg_catalog", name) for name in names]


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


def _rounded_time_limits(query: Query, values: Values, preferences: Preferences) -> dict[Constant, bytes]:
    """Those that the steward has chosen to round for this analyst."""
    if not preferences.round_seconds:
        return {}
    period = timedelta(seconds=float(preferences.round_seconds))
    return round_time_limits((each.origin for each in query.inputs.values()), values, period)
