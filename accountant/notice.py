"""The notice that goes with each private answer. It reads only noisy and public values."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC
from decimal import Decimal
from math import ceil

from pgveil.accountant.ledger import Balance, StoredAnswer
from pgveil.accountant.release import NoisyRelease
from pgveil.model.release import ZERO_CELL, edge

_NOTABLE_LOSS = 0.01


def describe(epsilon: Decimal, balance: Balance, remarks: Sequence[str], totals_groups: bool) -> str:
    return _notice(f"This answer cost epsilon {_number(epsilon)}.", balance, remarks, totals_groups)


def describe_stored(
    stored: StoredAnswer, cost: Decimal | None, remarks: Sequence[str], totals_groups: bool
) -> str:
    opening = f"This answer was stored at {stored.at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC, and "
    opening += f"cost you epsilon {_number(cost)}." if cost else "is free."
    if not stored.is_current:
        opening = f"Warning: the budget is too small for a fresh answer. {opening}"
    return _notice(opening, stored.balance, remarks, totals_groups)


def describe_threshold(threshold: float, max_groups: int) -> str:
    several = ", more if they are also in other groups" if max_groups > 1 else ""
    return f"A group needs about {ceil(threshold):,} people to appear{several}."


def remarks(releases: Iterable[NoisyRelease]) -> list[str]:
    """The part of the notice that is stored with the answer."""
    return list(dict.fromkeys(line for release in releases for line in _explain(release)))


def _notice(opening: str, balance: Balance, remarks: Sequence[str], totals_groups: bool) -> str:
    spent = f"You have spent {_number(balance.epsilon_spent)} of {_number(balance.epsilon_limit)}"
    lines = [f"{opening} {spent}; {balance.queries_left:,} more like it would fit.", *remarks]
    if totals_groups:
        lines.append("Warning: the query totals or ranks groups, and some groups may be withheld.")
    return "\n".join(lines)


def _explain(release: NoisyRelease) -> Iterator[str]:
    if release.threshold is not None:
        yield describe_threshold(release.threshold, release.spec.max_groups)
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
