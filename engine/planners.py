"""Choose who plans a release."""

from collections.abc import AsyncIterator
from fractions import Fraction

from pgveil.engine.closed import ClosedPlanner
from pgveil.engine.desk import Desk
from pgveil.engine.planner import Planner, name_release
from pgveil.engine.turns import in_turn
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.sharing.timeline import find_timeline

AnyPlanner = Planner | ClosedPlanner


async def planners(bounded: BoundedQuery, desk: Desk, share: Fraction) -> AsyncIterator[AnyPlanner]:
    """The first that does not give way answers. `share` is the release's, of the ceiling."""
    statement = desk.statement
    naming = await in_turn(statement.analyst, name_release, bounded, statement, desk.inputs)
    timeline = await in_turn(statement.analyst, find_timeline, naming, statement.policy.tables)
    if timeline and statement.reuse:
        await (closed := ClosedPlanner(bounded, naming, timeline, desk)).consult(share)
        if not closed.gives_way:
            yield closed
    await (planner := Planner(bounded, naming, desk)).consult(share)
    yield planner
