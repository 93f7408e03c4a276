"""What a figure loses by sharing its people's bound with rows that it does not ask about."""

from collections.abc import Collection, Iterable
from math import hypot, sqrt
from statistics import median

from pgveil.accountant.store.tables import Cell

_OF_A_BOUND = 1.5  # Times what a person adds on average, for each unit of their weight.
_FAR = 5


def is_far_noisier(cells: Collection[Cell], numbers: Iterable[str]) -> bool:
    """Whether a bound for just these cells would be far lower, as for a cheap product among dear ones."""
    weight = sum(cell.weight for cell in cells)
    for name in numbers:
        numbered = (cell.numbers[name] for cell in cells if name in cell.numbers)
        stored = [each for each in numbered if each.estimate.is_usable]  # The others had too few people.
        bound = median([each.noise * sqrt(2 * each.rho) for each in stored] or [0])
        size = sum(max(each.estimate.value, each.estimate.spread) for each in stored)
        size = max(abs(size), hypot(*(each.noise for each in stored)))
        if bound * weight > _FAR * _OF_A_BOUND * size:
            return True
    return False


def own_share(withheld: float, own: Collection[Cell], everyones: Collection[Cell]) -> float:
    """Of the people in no cell that is shown: those of its hidden cells, and its share of the rest."""
    share = sum(each.people for each in own) / max(1, sum(each.people for each in everyones))
    unlisted = withheld - sum(each.people for each in everyones if not each.is_shown)
    return min(withheld, sum(each.people for each in own if not each.is_shown) + max(0, unlisted) * share)
