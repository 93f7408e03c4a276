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
    spent, promised = (_together(snapshot, each, threshold_delta) for each in (rho, limit))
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
        note += "Until a statement chooses groups by their size, n people have n² times the ρ and the same δ."
    columns = ["People", "ε spent", "δ", "ε at the limit", "δ"]
    return Section(
        "What it means for a household", [table(columns, rows), Paragraph(note, "quiet")], half=True
    )


def _together(snapshot: Snapshot, rho: Decimal, threshold_delta: Decimal) -> dict[int, list[Cell]]:
    """Group privacy. n people cost n² ρ under zCDP, but group thresholds make it only approximate zCDP.

    That has no such rule, which leaves the one for any (ε, δ).
    """
    delta, epsilons = snapshot.limits.delta, snapshot.epsilons([rho * people**2 for people in _HOUSEHOLDS])
    cells = {}
    for people, without_thresholds in zip(_HOUSEHOLDS, epsilons, strict=True):
        bound = chained(people, epsilons[0], delta) if threshold_delta else (without_thresholds, delta)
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
