"""Round the times that rows are compared with, so that a dashboard's moving window stays one question."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta

from pgveil.rewriter.constants import reads_clock
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, Constant, Origin, Release, Values
from pgveil.rewriter.trees import is_call, nodes
from pgveil.rewriter.types import MOMENTS

_ORIGIN = datetime(2001, 1, 1)  # As in pgveil._is_current.


def round_time_limits(origins: Iterable[Origin], values: Values, period: timedelta) -> dict[Constant, bytes]:
    """The new values: each is the start of its period on the session's clock.

    None change if two different limits would meet, which would leave a short window empty.
    """
    origins = tuple(origins)
    parts = list(nodes(tuple(each for each in origins if isinstance(each, Release))))
    # The steward's filters and public subqueries keep their constants, which may be spelt like a limit.
    exact: list[object] = [each for each in origins if not isinstance(each, Release)]
    exact += [node for node in parts if is_call(node, Form.ROW_FILTER)]
    kept = {node for node in nodes(tuple(exact)) if isinstance(node, Constant)}
    kinds = MOMENTS if period >= timedelta(days=1) else ("timestamp", "timestamptz")
    # What reads the clock is one question as it stands.
    uses = Counter(
        n for n in parts if isinstance(n, Constant) and n.type.kind in kinds and not reads_clock(n)
    )
    as_limit = Counter(
        argument
        for node in parts
        if isinstance(node, Call) and node.function.name in ("<", "<=", ">", ">=")
        for argument in node.arguments
        if isinstance(argument, Constant)
    )
    moments = {}
    for constant in (each for each, count in uses.items() if as_limit[each] == count and each not in kept):
        with suppress(ValueError):  # NULL, infinite, or outside the years 1 to 9999.
            moments[constant] = datetime.fromisoformat((values[constant] or b"").decode()).replace(
                tzinfo=None
            )
    starts = {
        moment: moment - min((moment - _ORIGIN) % period, moment - datetime.min)
        for moment in moments.values()
    }
    if len(set(starts.values())) < len(starts):
        return {}
    # A time without an offset is read in the session's zone. Even an unchanged one is respelt so, to match.
    return {
        constant: str(starts[moment].date() if constant.type.kind == "date" else starts[moment]).encode()
        for constant, moment in moments.items()
    }
