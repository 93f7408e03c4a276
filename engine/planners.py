"""Choose who plans a release."""

from collections.abc import AsyncIterator
from contextlib import suppress
from fractions import Fraction

from pgveil.engine.closed import ClosedPlanner
from pgveil.engine.desk import Desk
from pgveil.engine.planner import Planner, naming_of
from pgveil.engine.turns import in_turn
from pgveil.model.errors import ClientError
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.plan import Derived, Injected
from pgveil.rewriter.sharing.plain import plainly
from pgveil.rewriter.sharing.timeline import find_timeline
from pgveil.rewriter.trees import from_items

AnyPlanner = Planner | ClosedPlanner


async def planners(bounded: BoundedQuery, desk: Desk, share: Fraction) -> AsyncIterator[AnyPlanner]:
    """The first that does not give way answers. `share` is the release's, of the ceiling."""
    if desk.statement.reuse and any(
        isinstance(each, Derived | Injected) for each in from_items(bounded.release.rows)
    ):
        bounded, desk = await in_turn(desk.statement.analyst, _plainly, bounded, desk)
    statement = desk.statement
    naming = await naming_of(bounded, statement, desk.inputs)
    timeline = await statement.work_on_plan(find_timeline, naming, statement.policy.tables)
    if timeline and statement.reuse:
        await (closed := ClosedPlanner(bounded, naming, timeline, desk)).consult(share)
        if not closed.gives_way:
            yield closed
    await (planner := Planner(bounded, naming, desk)).consult(share)
    yield planner


def _plainly(bounded: BoundedQuery, desk: Desk) -> tuple[BoundedQuery, Desk]:
    release, values = plainly(bounded.release, desk.statement.values, desk.inputs)
    if release is not bounded.release:
        with suppress(ClientError):  # Merged expressions can pass a limit that the statement's own kept to.
            plain, own = desk.rewritten(bounded, release, values)
            if plain.spec == bounded.spec:
                return plain, own
    return bounded, desk
