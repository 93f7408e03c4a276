"""What the spend so far means: at other values of δ, and for several people together."""

from decimal import Decimal
from math import nan

from pgveil.console import charts
from pgveil.console.blocks import Cell, Figure, Paragraph, Section, table
from pgveil.console.books import Books
from pgveil.console.wording import number, setting

_EPSILON_STEPS = tuple(map(Decimal, ("0.1", "0.2", "0.4", "0.6", "0.8", "1", "1.5")))
_DELTA_DECADES = range(-2, 5)
_HOUSEHOLDS = (1, 2, 3, 4, 6)
_LEAST, _MOST = Decimal("1e-100"), Decimal("1e100")  # What pgveil.rho takes.


def heat_map(books: Books, rho: Decimal, threshold_delta: Decimal) -> Section:
    cap = books.settings
    epsilons = [epsilon for step in _EPSILON_STEPS if (epsilon := cap.total_epsilon * step) <= _MOST]
    deltas = [delta for decade in _DELTA_DECADES if _LEAST <= (delta := cap.delta.scaleb(decade)) < 1]

    def shares(delta: Decimal) -> tuple[float, ...]:
        # pgveil.rho converts with half of its δ, and thresholds may have left less than that.
        usable = min(delta, 2 * (delta - threshold_delta))
        if usable < _LEAST:
            return (nan,) * len(epsilons)
        return tuple(float(rho / allowed) for allowed in books.rhos(epsilons, usable))

    svg = charts.heat_map(
        tuple(map(setting, epsilons)),
        tuple(f"{delta.normalize():e}" for delta in deltas),
        tuple(map(shares, deltas)),
        (deltas.index(cap.delta), epsilons.index(cap.total_epsilon)),
    )
    note = (
        "Each cell is the share of that (ε, δ) which is spent. The guarantee holds in every blue cell. "
        "The frame marks the database's budget. Grey is a δ that group thresholds have used up."
    )
    return Section(
        "ε against δ", [Figure(svg, "Heat map of ε against δ"), Paragraph(note, "quiet")], half=True
    )


def household(books: Books, rho: Decimal) -> Section:
    """Group privacy: n² ρ for zCDP, and (nε, δ (e^nε - 1) / (e^ε - 1)) for any (ε, δ)."""
    epsilons = books.epsilons([rho * people**2 for people in _HOUSEHOLDS])
    one, delta = epsilons[0], books.settings.delta
    rows = [
        [
            Cell(str(people)),
            Cell(number(epsilon), "number"),
            Cell(odds(epsilon), "number"),
            Cell(_whole_guarantee(people, one, delta), "number"),
        ]
        for people, epsilon in zip(_HOUSEHOLDS, epsilons, strict=True)
    ]
    note = (
        "The guarantee is for one person. Several people who share a secret, as a household may, are "
        "covered less well: the noise on figures covers n people at n² times the ρ, shown here at δ = "
        f"{setting(delta)}. Whether a group appears at all is covered only by the general bound in the last "
        "column."
    )
    columns = ["People", "ε of figures", "Factor on the odds", "(ε, δ) of everything"]
    return Section(
        "What it means for a household", [table(columns, rows), Paragraph(note, "quiet")], half=True
    )


def odds(epsilon: Decimal) -> str:
    return f"up to {number(epsilon.exp())}" if epsilon < 14 else "over a million"


def _whole_guarantee(people: int, epsilon: Decimal, delta: Decimal) -> str:
    if people > 1:
        if (people - 1) * epsilon >= -delta.ln():
            return "no bound"
        delta *= sum((epsilon * step).exp() for step in range(people))
    return f"({number(people * epsilon)}, {number(delta)})" if delta < 1 else "no bound"
