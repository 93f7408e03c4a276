"""For EXPLAIN: what the analyst already has, and what a statement with a target would buy.

It uses only what this analyst has paid for, so it is free.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from fractions import Fraction

from pgveil.accountant.cost import Cost
from pgveil.engine.answer_cache import cache_for
from pgveil.engine.desk import Desk
from pgveil.engine.holdings import Holdings
from pgveil.engine.known_keys import PublicReader
from pgveil.engine.planner import Order
from pgveil.engine.planners import AnyPlanner, planners
from pgveil.engine.source import Source
from pgveil.engine.statement import ExecutionPlan, PrivateStatement
from pgveil.model.errors import ClientError
from pgveil.model.reach import Reach
from pgveil.model.spans import BEGINNING, END, Span
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.plan import Injected
from pgveil.rewriter.trees import columns_in, nodes


@dataclass(slots=True)
class Forecast:
    most: Fraction = Fraction()  # The ρ that it can cost.
    lines: dict[int, list[str]] = field(default_factory=dict)  # By input.
    bought: dict[int, BoundedQuery] = field(default_factory=dict)  # The releases that would be read.


async def forecast(
    statement: PrivateStatement, plan: ExecutionPlan, source: Source, reader: PublicReader
) -> Forecast:
    with suppress(ClientError):  # Someone who is suspended, or whose budget has expired, holds nothing.
        return await _from_holdings(statement, plan, source, reader)
    return Forecast(Fraction(plan.rho), bought=dict(plan.private))


async def _from_holdings(
    statement: PrivateStatement, plan: ExecutionPlan, source: Source, reader: PublicReader
) -> Forecast:
    if await _is_stored(statement, plan, source):
        return Forecast(
            lines={input_id: ["Already paid for: this very answer."] for input_id in plan.private}
        )
    found, holdings = Forecast(), Holdings(statement, plan, source)
    for input_id, bounded in plan.private.items():
        if any(isinstance(node, Injected) for node in nodes(bounded.release)):
            found.lines[input_id] = ["Would buy what is missing, which depends on the rows that it is given."]
            found.bought[input_id] = bounded
            continue
        share = plan.share(bounded, Cost(Fraction(1), Fraction())).rho
        planner = await anext(planners(bounded, Desk(statement, reader, {}, holdings), share))
        order = (
            None
            if planner.wanting is None
            else await _first_order(planner, statement, plan.reaches[input_id])
        )
        found.lines[input_id] = list(_describe(bounded, order))
        if order:
            found.bought[input_id] = order.recipe.bounded
    if found.bought:
        found.most = holdings.usable_ceiling
    return found


async def _first_order(planner: AnyPlanner, statement: PrivateStatement, asked: Reach) -> Order | None:
    """As in `Buyer.guard`, no filter is lifted into other budget periods."""
    async for order in planner.orders():
        if order.is_search:
            continue
        if not order.recipe.lifts or asked.covers(statement.reach(order.recipe.bounded)):
            return order
    return None


async def _is_stored(statement: PrivateStatement, plan: ExecutionPlan, source: Source) -> bool:
    if not statement.reuse or plan.private.keys() != statement.query.inputs.keys():
        return False
    key, lag = cache_for(statement, plan, {}).key, statement.clock_lag()
    stored = await source.ledger.recall(statement.analyst, plan.rho, key, statement.timezone, lag)
    return bool(stored and stored.is_current)


def _describe(bounded: BoundedQuery, order: Order | None) -> Iterator[str]:
    names = [each.name or each.label for each in bounded.release.aggregates]
    missing = order.outputs if order else ()
    if held := [name for at, name in enumerate(names) if at not in missing and (missing or not order)]:
        yield f"Already paid for: {', '.join(held)}."
    if not order:
        yield from () if names else ["Already paid for: the groups."]
        return
    if order.spans:
        yield f"Time that is not at hand: {', '.join(map(_describe_span, order.spans))}."
    labels = [each.label for each in order.recipe.bounded.release.aggregates]
    yield f"Would {'top up' if order.aim.held else 'buy'}: {', '.join(labels) or 'the groups'}."
    if columns := [
        column.label or column.name for each in order.recipe.lifts for column in columns_in(each.view.key)
    ]:
        yield f"The same read measures the other values of {' and '.join(columns)}, for later statements."


def _describe_span(span: Span) -> str:
    start = "the start" if span.start == BEGINNING else span.start
    end = "on" if span.end == END else f"to {span.end - timedelta(1)}"
    return f"from {start} {end} ({'closed, and then kept' if span.is_closed else 'open'})"
