"""The arithmetic of stored numbers: averages of the same one, and sums over cells."""

from collections.abc import Mapping, Sequence
from math import hypot

from pgveil.accountant.estimates.margins import Estimate, margin
from pgveil.accountant.store.tables import Cell, Stored
from pgveil.model.question import Adding, Number, Question
from pgveil.model.release import Count, Sum


def of_one_cell(cells: Sequence[Cell], number: Number) -> Stored:
    """From several measurements of it. Requires: each has the number."""
    measured = [_recounted(cell, number.name, cells) for cell in cells]
    if number.adding is Adding.NONE:  # A search or a count of values may be off in the same way twice.
        return max(measured, key=lambda each: each.rho)
    return _averaged(measured)


def count_behind(cells: Sequence[Cell], stored: Stored) -> Estimate | None:
    """That a centred total includes."""
    if not (stored.counted_by and stored.estimate.centre):
        return None
    return _averaged(
        [cell.numbers[stored.counted_by] for cell in cells if stored.counted_by in cell.numbers]
    ).estimate


def _recounted(cell: Cell, name: str, cells: Sequence[Cell]) -> Stored:
    """A centred total includes its own count's noise. It is given the best count's in its place."""
    stored = cell.numbers[name]
    if not (stored.counted_by and (best := count_behind(cells, stored))):
        return stored
    shift = stored.estimate.centre * (best.value - cell.numbers[stored.counted_by].estimate.value)
    return stored._replace(estimate=stored.estimate._replace(value=stored.estimate.value + shift))


def _averaged(measured: Sequence[Stored]) -> Stored:
    """By precision. What clipping takes is much the same each time, so it does not average out."""
    if len(measured) == 1:
        return measured[0]
    rho = sum(each.rho for each in measured)
    usable = [each for each in measured if each.estimate.is_usable] or measured
    best = min(usable, key=lambda each: margin((1, each.estimate)))
    if not (best.estimate.is_usable and best.estimate.sigma):
        return best._replace(rho=rho)
    estimates = [each.estimate for each in usable]
    precisions = [hypot(each.sigma, each.loss, each.loss_sigma) ** -2 for each in estimates]
    weighted = [
        (precision / sum(precisions), each) for precision, each in zip(precisions, estimates, strict=True)
    ]
    average = best.estimate._replace(
        value=sum(weight * each.value for weight, each in weighted),
        sigma=hypot(*(weight * each.sigma for weight, each in weighted)),
        loss=sum(weight * each.loss for weight, each in weighted),
        loss_sigma=sum(weight * each.loss_sigma for weight, each in weighted),
        centre=sum(weight * each.centre for weight, each in weighted),
        luck=sum(weight * each.luck for weight, each in weighted),
    )
    counted_by = next((each.counted_by for each in usable if each.counted_by), None)
    if margin((1, average)) >= margin((1, best.estimate)):
        return best._replace(rho=rho)
    noise = hypot(*(weight * each.noise for (weight, _), each in zip(weighted, usable, strict=True)))
    return Stored(average, rho, best.sampling, counted_by, noise)


def added(parts: Sequence[Stored]) -> Stored:
    """Noise is drawn for each cell apart, but the same people may be clipped in all."""
    if len(parts) == 1:
        return parts[0]
    estimates = [each.estimate for each in parts]
    total = Estimate(
        sum(each.value for each in estimates),
        hypot(*(each.sigma for each in estimates)),
        all(each.is_usable for each in estimates),
        loss=sum(each.loss for each in estimates),
        loss_sigma=sum(each.loss_sigma for each in estimates),
        spread=sum(each.spread for each in estimates),
        centre=sum(each.centre for each in estimates) / len(estimates),
        luck=max(each.luck for each in estimates),
    )
    sampling, noise = hypot(*(each.sampling for each in parts)), hypot(*(each.noise for each in parts))
    return Stored(total, min(each.rho for each in parts), sampling, parts[0].counted_by, noise)


def overlap(parts: Sequence[Stored]) -> float:
    """Of counts of people, who may be in several: the deviation of what all but the largest add."""
    return sum(sorted(max(0, each.estimate.value) for each in parts)[:-1]) / 3


def overlapping(parts: Sequence[Stored]) -> Stored:
    """Half way between the largest of such counts and their sum."""
    total, doubt = added(parts), overlap(parts)
    value, loss_sigma = total.estimate.value - 1.5 * doubt, hypot(total.estimate.loss_sigma, doubt)
    return total._replace(estimate=total.estimate._replace(value=value, loss_sigma=loss_sigma))


def together(cells: Sequence[Cell], numbers: Mapping[str, Stored]) -> Cell:
    """The cell that they make up, which has these numbers."""
    people, weight = sum(cell.people for cell in cells), sum(cell.weight for cell in cells)
    return Cell(any(cell.is_shown for cell in cells), people, numbers, weight)


def decimals_of(question: Question) -> dict[str, int]:
    """Of the counts and sums. Cells are rounded first, so that the figures of any two statements add up."""
    counts = {each.count: 0 for each in question.spec.outputs if isinstance(each, Count)}
    sums = {each.total: each.decimals for each in question.spec.outputs if isinstance(each, Sum)}
    found = counts | sums
    return {question.numbers[at].name: decimals for at, decimals in found.items() if decimals is not None}


def rounded(stored: Stored, decimals: int | None) -> Stored:
    if decimals is None:
        return stored
    return stored._replace(estimate=stored.estimate._replace(value=round(stored.estimate.value, decimals)))
