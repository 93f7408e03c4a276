"""What an answer must remember when it is saved, for later steps to be judged as if they stood above it."""

from collections.abc import Iterable
from typing import NamedTuple

from pgveil.model.errors import Unsupported
from pgveil.model.policy import Name
from pgveil.model.reliance import Need, Reliance, Use
from pgveil.model.saved import Exactness, SavedColumn, Traits
from pgveil.rewriter.outer.equalities import check_equality
from pgveil.rewriter.outer.flow import Flow
from pgveil.rewriter.outer.later import conditions_of, is_unchanged
from pgveil.rewriter.outer.steps import Figures
from pgveil.rewriter.outer.withheld import outer_rows, reliances
from pgveil.rewriter.plan import Release, Scan
from pgveil.rewriter.trees import nodes


class Outline(NamedTuple):
    """All that the query's text decides."""

    traits: Traits
    incomplete: list[int]  # The inputs whose withheld groups may be missing from it.
    put_off: list[Reliance]  # Those that were waived because its groups were only shown.


def outline(flow: Flow) -> Outline:
    rows = outer_rows(flow)
    incomplete = sorted({*rows.gaps, *(input_id for nulls in rows.nulls for input_id in nulls)})
    releases = [flow.release(input_id) for input_id in incomplete]
    columns = (
        SavedColumn(
            _exactness(flow, figures),
            rows.totals[position],
            _is_extreme(flow, position),
            max(rows.nulls[position].values(), default=None),
        )
        for position, figures in enumerate(flow.outer.figures)
    )
    traits = Traits(
        columns=tuple(columns),
        gaps=max(rows.gaps.values(), default=None),
        is_part=rows.is_part,
        is_joined_outer=bool(rows.gaps) and rows.joined_outer >= rows.gaps.keys(),
        keys=max((len(release.keys or ()) for release in releases), default=0),
        whole_tables=() if any(map(conditions_of, releases)) else _tables(releases),
    )
    later = [Reliance(input_id, Need.BLANKS, Use.FILLS) for input_id in incomplete]
    known = {*reliances(flow), *later}
    return Outline(traits, incomplete, [each for each in reliances(flow, later) if each not in known])


def _exactness(flow: Flow, figures: Figures) -> Exactness | None:
    if not figures:
        return None
    try:
        return Exactness.WHOLE if check_equality(flow, figures, Figures()) else Exactness.CHOSEN
    except Unsupported:
        return Exactness.ESTIMATE


def _is_extreme(flow: Flow, position: int) -> bool:
    aggregates = filter(None, map(flow.aggregate, flow.outer.figures[position]))
    has_extreme = any(each.label.startswith(("min(", "max(")) for each in aggregates)
    return has_extreme and is_unchanged(flow.outer, position)


def _tables(releases: Iterable[Release]) -> tuple[Name, ...]:
    return tuple(sorted({node.table for node in nodes(tuple(releases)) if isinstance(node, Scan)}))
