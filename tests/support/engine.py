"""Call the engine in this process, with no proxy and no stage."""

import asyncio
import copy
import sys
import time
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from unittest import mock

from cachetools import Cache
from psycopg.conninfo import make_conninfo

from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.engine import answer, known_keys, purchase
from pgveil.engine.prepare import Caller, prepare
from pgveil.engine.respond import respond
from pgveil.engine.settings import DEFAULTS, SHADOWS, SetBy
from pgveil.engine.source import Database, open_source
from pgveil.engine.stage_session import ResultColumn, SessionState
from pgveil.engine.statement import write_sql
from pgveil.model.exact import ExactTotals
from pgveil.model.policy import Name, Policy
from pgveil.model.release import Mechanism, key_order
from pgveil.rewriter.catalog import Catalog
from pgveil.rewriter.plan import Injected, Subquery
from pgveil.rewriter.render import printed
from pgveil.rewriter.syntax.statements import split
from pgveil.rewriter.timing.person_work import estimate_time
from pgveil.rewriter.timing.public_sizes import PublicSizes
from pgveil.rewriter.trees import nodes

ANALYST = "in_process"
# About what a statement gets under the default cap. Under the tests' huge one it would get almost none.
DELTA = Fraction(1, 10**8)


class SourceAsStage:
    """A `StageSession` on a connection to the source, for a plain SELECT. It checks nothing."""

    parameters, parameter_types = b"", ()

    def __init__(self, connection, **settings):
        self._connection = connection
        self._settings = DEFAULTS | {f"pgveil.{name}": str(value) for name, value in settings.items()}
        for name, shadow in SHADOWS.items():
            self._settings[shadow] = (
                SetBy.SESSION if name.removeprefix("pgveil.") in settings else SetBy.DEFAULT
            )

    async def session_state(self, tables, settings):
        query = "SELECT name, current_setting(name, true) FROM unnest(%s::text[]) name"
        found = dict(self._connection.execute(query, [list(settings)]).fetchall())
        now = time.time()
        return SessionState(found | self._settings, now, now, None, dict.fromkeys(tables, "public"))

    async def columns_of(self, subquery):
        result = self._connection.execute(f"SELECT * FROM ({subquery}) q LIMIT 0").pgresult
        return [
            ResultColumn(
                result.fname(n).decode(), result.ftype(n), result.fmod(n), self._enum(result.ftype(n))
            )
            for n in range(result.nfields)
        ]

    def _enum(self, oid):
        query = (
            "SELECT typnamespace::regnamespace::text, typname FROM pg_type WHERE oid = %s AND typtype = 'e'"
        )
        found = self._connection.execute(query, [oid]).fetchone()
        return found and Name(*found)

    async def evaluate(self, query, columns, most_rows):
        names = [f"c{position}" for position in range(columns)]
        sql = (
            f"SELECT {', '.join(map(printed, names))} FROM ({query}) q({', '.join(names)}) LIMIT {most_rows}"
        )
        return self._connection.execute(sql).fetchall()

    async def rehearse(self, _outer, constants):
        return {
            each: self._connection.execute(f"SELECT {printed(f'({each.sql})::{each.type.sql}')}").fetchone()[
                0
            ]
            for each in constants
        }


def policy_of(steward):
    return Policy.from_json(steward.execute("SELECT pgveil.policy()::text").fetchone()[0])


def forget_statements():
    """Empty the engine's caches, or a patch would miss what was compiled before it, and outlive its test."""
    modules = [module for name, module in sys.modules.items() if name.startswith("pgveil.engine.")]
    modules.remove(known_keys)  # It holds the source's answers, by their SQL.
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, Cache):
                value.clear()


async def _prepare(steward, sql, stage):
    forget_statements()
    policy, zone = policy_of(steward), steward.info.parameter_status("TimeZone")
    database = Database(steward.info.dbname, {}, "UTF8", {"TimeZone": zone}, frozenset([zone.lower()]))
    return await prepare(
        split(sql)[0], Caller(ANALYST, "127.0.0.1", stage), policy, Catalog(policy), database
    )


def _plan(steward, sql, k, rho, mechanism):
    statement = asyncio.run(_prepare(steward, sql, SourceAsStage(steward, mechanism=mechanism)))
    statement = replace(statement, policy=replace(statement.policy, min_group_size=k))
    return statement, write_sql(replace(statement, target=None), Decimal(rho))  # All of `rho` is spent.


def planned(steward, sql, k):
    """The statement, and the engine's plan for it."""
    return _plan(steward, sql, k, 1, Mechanism.GAUSSIAN)


def compile_releases(steward, sql, k, rho=1, mechanism=Mechanism.GAUSSIAN):
    """The query's releases, as the engine plans them for a minimum group size and a cost."""
    _, plan = _plan(steward, sql, k, rho, mechanism)
    return list(plan.private.values())


def made_up_answers(bounded, numbers):
    """Rows for each earlier answer that a release reads. Noise could make them anything."""
    spellings = {"date": "20{:0>2}-01-01", "timestamp": "2024-03-01 00:00:00.{}", "bool": "t"}
    spellings |= {"array": "{{{}}}", "inet": "10.0.0.{}", "cidr": "10.0.0.{}"}
    return {
        node.input: [
            [number and spellings.get(kind.kind, "{}").format(number).encode() for kind in node.types]
            for number in (numbers if _has_groups(node, bounded) else numbers[-1:])
        ]
        for node in nodes(bounded.release)
        if isinstance(node, Injected) and all(kind.kind not in ("enum", "opaque") for kind in node.types)
    }


def _has_groups(answer, bounded):
    """Otherwise it is read as a scalar subquery."""
    return not any(
        isinstance(node, Subquery) and node.select.rows == answer for node in nodes(bounded.release)
    )


def time_estimate(steward, sql, answers=None):
    """`answers` collects what the source was asked about public tables."""
    statement, plan = _plan(steward, sql, 5, 1, Mechanism.GAUSSIAN)
    (bounded,) = plan.private.values()
    sizes = PublicSizes(statement.values, {})
    sizes.answers = {} if answers is None else answers
    while True:
        estimate = estimate_time(
            bounded.hardened, bounded.spec, statement.values, statement.policy.tables, sizes
        )
        if not sizes.unanswered:
            return estimate
        sizes.answers |= {sql: steward.execute(sql).fetchone()[0] for sql in sizes.unanswered}


def many_answers(steward, sql, runs, epsilon=1, mechanism=Mechanism.GAUSSIAN):
    """The query's last release, with fresh noise `runs` times.

    The engine answers once: it charges, reads, adds noise and waits. Its last call to the accountant is then
    repeated. Earlier releases, such as a variance's centre, are drawn only that once.
    """
    release, calls = answer.release, []

    def release_again(*arguments):
        return release(*(copy.copy(each) if isinstance(each, Odometer) else each for each in arguments))

    def record(*arguments):
        for each in arguments:
            if isinstance(each, ExactTotals):  # So that a seed means the same under any plan.
                each.groups.sort(key=lambda group: key_order(group.key))
        calls.append((arguments, release_again(*arguments)))
        return calls[-1][1]

    stage = SourceAsStage(steward, epsilon=epsilon, mechanism=mechanism, reuse="off")
    with mock.patch.object(answer, "release", record):
        asyncio.run(_answer(steward, sql, stage))
    arguments, first = calls[-1]
    return [first, *(release_again(*arguments) for _ in range(runs - 1))]


async def _answer(steward, sql, stage):
    if ANALYST not in policy_of(steward).verifiers:
        steward.execute("SELECT pgveil.create_analyst(%s, 'never logs in', 1e20)", [ANALYST])
    login = {name: getattr(steward.info, name) for name in ("host", "port", "dbname", "user", "password")}
    async with open_source(make_conninfo(**login)) as source:
        charge = source.ledger.charge

        async def charge_with_usual_delta(*arguments):
            receipt = await charge(*arguments)
            return replace(receipt, cost=replace(receipt.cost, delta=DELTA))

        source.ledger.charge = charge_with_usual_delta
        following = asyncio.create_task(source.holds.follow())  # Or a read that failed would wait for ever.
        try:
            await respond(await _prepare(steward, sql, stage), source, stage, asyncio.Future())
        finally:
            following.cancel()


def many_purchases(steward, sql, runs, **settings):
    """For the last purchase of a statement with a target: its outcome, with fresh noise `runs` times.

    Nothing is stored before it, so it pays for its keys and its bounds.
    """
    measure, calls = purchase.measure_to_target, []

    def record(*arguments):
        calls.append(arguments)
        return measure(*arguments)

    with mock.patch.object(purchase, "measure_to_target", record):
        asyncio.run(_answer(steward, sql, SourceAsStage(steward, reuse="off", **settings)))
    spec, ceiling, *rest, _ = calls[-1]
    ceiling = replace(ceiling, delta=DELTA)
    return [measure(spec, ceiling, *rest, Odometer(ceiling)) for _ in range(runs)]
