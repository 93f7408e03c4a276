"""The notice that goes with each private answer. It reads only noisy and public values."""

from collections.abc import Iterator, Sequence
from datetime import UTC
from decimal import Decimal
from math import ceil
from typing import NamedTuple

from pgveil.accountant.ledger.client import Balance, StoredAnswer
from pgveil.accountant.measurements import NoisyRelease
from pgveil.model.release import ZERO_BIN, ReleaseSpec, bin_edge

_NOTABLE_LOSS = 0.01


class Clipping(NamedTuple):
    """What was learned of one contribution."""

    bound: float | None  # On what one person adds. None: too few people to learn it. 0: nobody adds anything.
    unseen: int
    loss: float


class Findings(NamedTuple):
    """What a notice tells of one release. It has no words, since whoever shares the answer has their own."""

    threshold: float | None
    has_rows: bool
    # Each with its place in the specification, if the reader's has it.
    contributions: Sequence[tuple[int | None, Clipping]]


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


def findings(release: NoisyRelease) -> Findings:
    contributions = []
    for at, (contribution, bound) in enumerate(zip(release.spec.contributions, release.bounds, strict=True)):
        if bound is None:
            clipping = Clipping(None, 0, 0)
        elif bound.bin == ZERO_BIN:
            clipping = Clipping(0, 0, bound.loss)
        else:
            clipping = Clipping(bin_edge(bound.bin) * contribution.bound, bound.unseen, bound.loss)
        contributions.append((at, clipping))
    return Findings(release.threshold, bool(release.groups), contributions)


def remarks(releases: Sequence[tuple[ReleaseSpec, Findings]]) -> list[str]:
    """The findings, in the words of the statement whose specifications these are."""
    return list(dict.fromkeys(line for spec, found in releases for line in _explain(spec, found)))


def _notice(opening: str, balance: Balance, remarks: Sequence[str], totals_groups: bool) -> str:
    spent = f"You have spent {_number(balance.epsilon_spent)} of {_number(balance.epsilon_limit)}"
    lines = [f"{opening} {spent}; {balance.queries_left:,} more like it would fit.", *remarks]
    if totals_groups:
        lines.append("Warning: the query totals or ranks groups, and some groups may be withheld.")
    return "\n".join(lines)


def _explain(spec: ReleaseSpec, found: Findings) -> Iterator[str]:
    if found.threshold is not None:
        yield describe_threshold(found.threshold, spec.max_groups)
    yield from spec.remarks
    if not found.has_rows:
        return
    contributions = [
        ("an aggregate" if at is None else spec.contributions[at].label, each)
        for at, each in found.contributions
    ]
    bounds = dict.fromkeys(
        f"{_number(each.bound, 3)} to {label}" for label, each in contributions if each.bound
    )
    if bounds or not contributions:
        yield f"One person adds at most {', '.join(bounds) or '1 to a group'}."
    if unseen := max((each.unseen for _, each in contributions), default=0):
        yield f"Up to about {unseen:,} people could lie far above that, unseen."
    for label, each in contributions:
        if each.bound is None:
            yield (
                f"Warning: too few people to learn a bound for {label}, so what needs it is NULL "
                "(0 for a count that looks empty). Widen the query, raise epsilon or use pgveil.bounded."
            )
        elif each.loss >= _NOTABLE_LOSS:
            yield f"Warning: clipping may have taken about {each.loss:.0%} off {label}."


def _number(value: float | Decimal, digits: int = 4) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if 1000 <= rounded < 1e12 else f"{rounded:g}"
