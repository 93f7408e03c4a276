"""The notice that goes with each private answer: its cost, how far to trust it, and what would help.

It reads only noisy and public values.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from math import ceil
from statistics import median
from typing import NamedTuple

from pgveil.accountant.estimates.coverage import Coverage, percent
from pgveil.accountant.estimates.outputs import Shown
from pgveil.accountant.ledger.records import Balance, StoredAnswer
from pgveil.accountant.measurements import NoisyRelease
from pgveil.model.release import WEIGHT, Count, Mean, ReleaseSpec, Sum

_NOTABLE_LOSS = 0.05
_MOST_NAMED = 3


class Clipping(NamedTuple):
    """What was learned of one contribution."""

    is_unbounded: bool  # There were too few people to learn a bound on what one of them adds.
    loss: float


class Findings(NamedTuple):
    """What is known of one release beside its rows. It has no words: whoever shares it has their own."""

    threshold: float | None
    coverage: Coverage | None
    # Each with its place in the specification, if the reader's has it.
    contributions: Sequence[tuple[int | None, Clipping]]


class Output(NamedTuple):
    """One of the analyst's aggregates."""

    label: str
    figures: Sequence[Shown]  # By group.
    has_size: bool = True  # A date has none, so its margin is no share of it.


class Reported(NamedTuple):
    """A release, in the words of the statement that reads it."""

    spec: ReleaseSpec
    findings: Findings
    outputs: Sequence[Output]


def findings(release: NoisyRelease) -> Findings:
    clippings = (Clipping(bound is None, bound.loss if bound else 0) for bound in release.bounds)
    return Findings(release.threshold, Coverage.of(release), list(enumerate(clippings)))


def describe_cost(epsilon: Decimal, balance: Balance) -> str:
    return f"This answer cost epsilon {_number(epsilon)}.{_charged_to(balance)} {_describe_balance(balance)}"


def describe_settled(rho: Fraction, balance: Balance, *, is_lowered: bool, is_hopeless: bool) -> str:
    """As a share of the budget, since a cost that noisy values chose is no ε by itself."""
    share = rho * balance.weight / Fraction(balance.rho_limit)
    opening = f"This answer took {percent(float(share))} of your budget"
    opening += ", and stopped early: there are too few people." if is_hopeless else "."
    if is_lowered:
        opening += " It was allowed less than usual, to make the budget last."
    return f"{opening}{_charged_to(balance)} {_describe_left(balance)}"


def _charged_to(balance: Balance) -> str:
    if not balance.periods:
        return ""
    why = ", at four times the price of rows that all lie in one period" if balance.weight > 1 else ""
    return f" It is charged to {balance.periods}{why}."


def describe_derived(oldest: datetime, balance: Balance, *, is_short: bool) -> str:
    opening = f"This answer comes from measurements stored since {_moment(oldest)}, and is free."
    if is_short:
        opening = f"Warning: the budget is too small to meet the target. {opening}"
    return f"{opening} {_describe_left(balance)}"


def _describe_left(balance: Balance) -> str:
    spent = f"You have spent epsilon {_number(balance.epsilon_spent)} of {_number(balance.epsilon_limit)}"
    return f"{spent}; {percent(float(balance.rho_left / balance.rho_limit))} of the budget is left."


def _moment(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def describe_stored(stored: StoredAnswer, cost: Decimal | None, *, has_target: bool) -> str:
    opening = f"This answer was stored at {_moment(stored.at)}, and "
    opening += f"cost you epsilon {_number(cost)}." if cost else "is free."
    if not stored.is_current:
        opening = f"Warning: the budget is too small for a fresh answer. {opening}"
    return f"{opening} {(_describe_left if has_target else _describe_balance)(stored.balance)}"


def describe_threshold(threshold: float, max_groups: int = 1) -> str:
    several = ", more if they are also in other groups" if max_groups > 1 else ""
    return f"A group needs about {ceil(threshold):,} people to appear{several}."


def notice(cost: str, releases: Sequence[Reported], *, shows_rough: bool) -> str:
    outputs = [output for release in releases for output in release.outputs]
    trust = [*_margins(outputs), *_rough(outputs, shows_rough), *_clipping(releases)]
    trust += dict.fromkeys(remark for release in releases for remark in release.spec.remarks)
    advice = [*_groups(releases), *_remedies(releases, outputs, shows_rough)]
    return "\n".join(filter(None, [cost, " ".join(trust), " ".join(advice)]))


def _describe_balance(balance: Balance) -> str:
    spent = f"You have spent {_number(balance.epsilon_spent)} of {_number(balance.epsilon_limit)}"
    return f"{spent}; {balance.queries_left:,} more like it would fit."


def _margins(outputs: Sequence[Output]) -> Iterator[str]:
    """Of the aggregates whose margins are widest."""
    widest = dict[str, tuple[float, str]]()
    for output in (each for each in outputs if each.has_size):
        pairs = [
            (float(each.margin), abs(float(each.value)))
            for each in output.figures
            if each.value and each.margin and not each.is_rough
        ]
        if pairs:
            shares = [margin / size if size else 1 for margin, size in pairs]
            share, worst = median(shares), max(shares)
            size = percent(share) if share < 0.5 else _number(median(margin for margin, _ in pairs), 2)
            words = f"{'under 0.01%' if share < 0.0001 else size} for {output.label}"
            if max(0.01, 2 * share) < worst < 1:
                words += f" (at most {percent(worst)})"
            widest[output.label] = max((share, words), widest.get(output.label, (0, "")))
    named = sorted(widest, key=widest.__getitem__, reverse=True)[:_MOST_NAMED]
    if parts := [words for label, (_, words) in widest.items() if label in named]:
        rest = ["less for the rest"] if len(widest) > len(named) else []
        typically = "typically " if any(len(output.figures) > 1 for output in outputs) else ""
        yield f"The 95% margin is {typically}{_listed([*parts, *rest])}."


def _rough(outputs: Sequence[Output], shows_rough: bool) -> Iterator[str]:
    parts = []
    for label in dict.fromkeys(output.label for output in outputs):
        figures = [each for output in outputs if output.label == label for each in output.figures]
        if count := sum(each.is_rough for each in figures):
            parts.append(
                label if count == len(figures) else f"{count:,} of {len(figures):,} figures of {label}"
            )
    if parts:
        named = parts if len(parts) <= _MOST_NAMED else [*parts[:_MOST_NAMED], "more"]
        yield f"Mostly noise or clipping, {'but shown' if shows_rough else 'and so NULL'}: {_listed(named)}."


def _clipping(releases: Sequence[Reported]) -> Iterator[str]:
    losses = []
    for release in releases:
        by_place = dict(release.findings.contributions)
        for output, estimator in zip(release.outputs, release.spec.outputs, strict=False):
            if isinstance(estimator, Count | Sum | Mean) and not all(
                each.is_rough for each in output.figures
            ):
                total = estimator.count if isinstance(estimator, Count) else estimator.total
                if total == WEIGHT:
                    continue
                clipping = by_place.get(release.spec.measures[total.measure].contributions[total.position])
                if clipping and clipping.loss >= _NOTABLE_LOSS:
                    losses.append((clipping.loss, output.label))
    if losses:
        loss, label = max(losses)
        yield f"A few people have far more than the rest, so clipping may have taken {loss:.0%} off {label}."


def _groups(releases: Sequence[Reported]) -> Iterator[str]:
    if thresholds := [each.findings.threshold for each in releases if each.findings.threshold is not None]:
        needed = describe_threshold(max(thresholds))
        shares = [each.withheld / each.everyone for each in _partial(releases)]
        yield (
            f"{needed[:-1]}; {percent(max(shares))} of the people are in smaller ones." if shares else needed
        )


def _remedies(releases: Sequence[Reported], outputs: Sequence[Output], shows_rough: bool) -> Iterator[str]:
    is_rough = any(each.is_rough for output in outputs for each in output.figures)
    if not (is_rough or _partial(releases)):
        return
    is_grouped = any(release.findings.threshold is not None for release in releases)
    remedies = ["use coarser groups" if is_grouped else "widen the query", "raise pgveil.epsilon"]
    if any(each.is_unbounded for release in releases for _, each in release.findings.contributions):
        yield f"There are too few people to learn a bound: {', '.join(remedies)} or use pgveil.bounded."
    else:
        yield f"To see more, {' or '.join(remedies)}."
    has_raw = any(each.is_rough and each.value for output in outputs for each in output.figures)
    if has_raw and not shows_rough:
        yield "SET pgveil.rough_figures = show gives the raw figures."


def _partial(releases: Sequence[Reported]) -> list[Coverage]:
    coverages = (release.findings.coverage for release in releases)
    return [each for each in coverages if each and each.is_clearly_partial]


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _number(value: float | Decimal, digits: int = 4) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if 1000 <= rounded < 1e12 else f"{rounded:g}"
