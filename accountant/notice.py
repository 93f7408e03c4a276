"""The notice that goes with each private answer. It reads only noisy and public values."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from math import ceil

from pgveil.accountant.ledger import Balance
from pgveil.accountant.release import NoisyRelease
from pgveil.model.release import ZERO_CELL, edge

_NOTABLE_LOSS = 0.01


def describe(
    epsilon: Decimal, balance: Balance, releases: Sequence[NoisyRelease], totals_groups: bool
) -> str:
    lines = [
        f"This answer cost epsilon {_number(epsilon)}. You have spent {_number(balance.epsilon_spent)} of "
        f"{_number(balance.epsilon_limit)}; {balance.queries_left:,} more like it would fit."
    ]
    for release in releases:
        lines += _explain(release)
    if totals_groups:
        lines.append("Warning: the query totals or ranks groups, and some groups may be withheld.")
    return "\n".join(dict.fromkeys(lines))


def _explain(release: NoisyRelease) -> Iterator[str]:
    if release.threshold is not None:
        several = ", more if they are also in other groups" if release.spec.max_groups > 1 else ""
        yield f"A group needs about {ceil(release.threshold):,} people to appear{several}."
    yield from release.spec.remarks
    if not release.rows:
        return
    parts = list(zip(release.spec.parts, release.bounds, strict=True))
    learned = [(part, bound) for part, bound in parts if bound and bound.cell != ZERO_CELL]
    limits = dict.fromkeys(
        f"{_number(edge(bound.cell) * part.bound, 3)} to {part.label}" for part, bound in learned
    )
    if limits or not parts:
        yield f"One person adds at most {', '.join(limits) or '1 to a group'}."
    if unseen := max((bound.unseen for _, bound in learned), default=0):
        yield f"Up to about {unseen:,} people could lie far above that, unseen."
    for part, bound in parts:
        if bound is None:
            yield (
                f"Warning: too few people to learn a bound for {part.label}, so what needs it is NULL "
                "(0 for a count that looks empty). Widen the query, raise epsilon or use pgveil.bounded."
            )
        elif bound.loss >= _NOTABLE_LOSS:
            yield f"Warning: clipping may have taken about {bound.loss:.0%} off {part.label}."


def _number(value: float | Decimal, digits: int = 4) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if 1000 <= rounded < 1e12 else f"{rounded:g}"
