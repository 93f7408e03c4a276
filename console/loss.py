"""What the spend so far means: at other values of δ, and for several people together."""

from decimal import Decimal
from math import nan

from pgveil.console import charts
from pgveil.console.blocks import Cell, Chart, Paragraph, Section, table
from pgveil.console.snapshot import Snapshot
from pgveil.console.wording import number, setting

_EPSILON_STEPS = tuple(map(Decimal, ("0.1", "0.2", "0.4", "0.6", "0.8", "1", "1.5")))
_DELTA_DECADES = range(-2, 5)
_HOUSEHOLDS = (1, 2, 3, 4, 6)
_LEAST, _MOST = Decimal("1e-100"), Decimal("1e100")  # What pgveil.rho takes.


def heat_map(snapshot: Snapshot, rho: Decimal, threshold_delta: Decimal) -> Section:
    cap = snapshot.limits
    epsilons = [epsilon for step in _EPSILON_STEPS if (epsilon := cap.total_epsilon * step) <= _MOST]
    deltas = [delta for decade in _DELTA_DECADES if _LEAST <= (delta := cap.delta.scaleb(decade)) < 1]

    def shares(delta: Decimal) -> tuple[float, ...]:
        # pgveil.rho converts with half of its δ, and thresholds may have left less than that.
        usable = min(delta, 2 * (delta - threshold_delta))
        if usable < _LEAST:
            return (nan,) * len(epsilons)
        return tuple(float(rho / allowed) for allowed in snapshot.rhos(epsilons, usable))

    svg = charts.heat_map(
        tuple(map(setting, epsilons)),
        tuple(f"{delta.normalize():e}" for delta in deltas),
        tuple(map(shares, deltas)),
        (deltas.index(cap.delta), epsilons.index(cap.total_epsilon)),
    )
    note = (
        "For comparing with other standards. Each cell is a budget that could have been set, and the frame "
        "marks the one that was. A blue cell says how much of that budget the spend would fill. It would "
        "not fit a blank one."
    )
    return Section(
        "The spend against other budgets",
        [Chart(svg, "Heat map of ε against δ"), Paragraph(note, "quiet")],
        half=True,
    )


def household(snapshot: Snapshot, rho: Decimal, threshold_delta: Decimal, limit: Decimal) -> Section:
    """For the ρ that is spent, and for the ρ that the guarantee is about."""
    spent = _together(snapshot, rho, has_thresholds=threshold_delta > 0)
    promised = _together(snapshot, limit, has_thresholds=True)  # Any statement may use one.
    rows = [[Cell(str(people)), *spent[people], *promised[people]] for people in _HOUSEHOLDS]
    note = (
        "The guarantee is for one person. Several people who share a secret, as a household may, are "
        "covered less well. "
    )
    if threshold_delta:
        note += (
            "Together they can make a group appear. So for n people ε is n times as large, and δ grows "
            "about e^ε times with each person, until it promises nothing."
        )
    else:
        note += "No statement has chosen groups by their size, so n people have spent n² times the ρ."
    columns = ["People", "ε spent", "δ", "ε at the limit", "δ"]
    return Section(
        "What it means for a household", [table(columns, rows), Paragraph(note, "quiet")], half=True
    )


def _together(snapshot: Snapshot, rho: Decimal, *, has_thresholds: bool) -> dict[int, list[Cell]]:
    """Group privacy. n people cost n² ρ under zCDP, but group thresholds make it only approximate zCDP.

    That has no such rule, which leaves the one for any (ε, δ).
    """
    delta, epsilons = snapshot.limits.delta, snapshot.epsilons([rho * people**2 for people in _HOUSEHOLDS])
    cells = {}
    for people, without_thresholds in zip(_HOUSEHOLDS, epsilons, strict=True):
        bound = chained(people, epsilons[0], delta) if has_thresholds else (without_thresholds, delta)
        cells[people] = [Cell(text, "number") for text in (map(number, bound) if bound else ("no bound", ""))]
    return cells


def chained(people: int, epsilon: Decimal, delta: Decimal) -> tuple[Decimal, Decimal] | None:
    """The (ε, δ) for several people, from that for one. None once δ reaches 1.

    Take them out one at a time. Each step multiplies the chance so far by e^ε, δ included, and adds δ.
    """
    if (people - 1) * epsilon >= -delta.ln():
        return None
    delta *= sum((epsilon * step).exp() for step in range(people))
    return (people * epsilon, delta) if delta < 1 else None
