"""Move noisy whole numbers as little as their variances ask, so that parts add up to their totals.

Weighted least squares, by ascent on the dual one block of constraints at a time, and then rounding.
"""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from pgveil.accountant.measurements import Floats

_MOST_SWEEPS, _MOST_REPAIRS = 200, 8
_SETTLED = 1e-3  # In σ, of the largest step in a sweep.


class Cell(NamedTuple):
    """A figure, in units of its last printed digit."""

    value: int
    variance: float  # Positive.
    low: int
    high: int

    def clamp(self, value: int) -> int:
        return min(max(self.low, value), self.high)


class Addition(NamedTuple):
    """Cells, by position, that add up to another."""

    total: int
    parts: Sequence[int]
    is_whole: bool  # Or else some parts are missing, and these add up to no more than the total.


def adjusted(cells: Sequence[Cell], blocks: Sequence[Sequence[Addition]]) -> list[int]:
    """Requires: no cell is twice in a block, and a cell is a total in blocks before it is a part."""
    blocks = [block for block in blocks if block]
    if not blocks:
        return [cell.clamp(cell.value) for cell in cells]
    values, carried = [], 0.0
    # Each rounding makes up for the last, or those of many parts would add up in their total.
    for cell, shift in zip(cells, _least_squares(cells, blocks).tolist(), strict=True):
        step = round(shift + carried) if abs(shift) > sqrt(cell.variance) * _SETTLED**2 else 0
        carried += shift - step
        values.append(cell.clamp(cell.value + step))
    _repair(values, cells, [addition for block in blocks for addition in block])
    return values


class _Block:
    """Additions that share no cell, so that one step meets them all."""

    def __init__(self, additions: Sequence[Addition], cells: Sequence[Cell], variances: Floats) -> None:
        self._cells = np.array([cell for each in additions for cell in (each.total, *each.parts)])
        self._additions = np.repeat(np.arange(len(additions)), [1 + len(each.parts) for each in additions])
        self._signs = np.array([sign for each in additions for sign in (-1, *(1 for _ in each.parts))])
        self._variances = variances[self._cells]
        self._excess = np.array(
            [float(sum(cells[at].value for at in each.parts) - cells[each.total].value) for each in additions]
        )
        self._excess_variance = np.bincount(self._additions, self._variances)
        self._least = np.array([-np.inf if each.is_whole else 0 for each in additions])
        self._multipliers = np.zeros(len(additions))

    def meet(self, shifts: Floats) -> float:
        """Changes `shifts`, and returns the largest step in σ."""
        excess = self._excess + np.bincount(self._additions, self._signs * shifts[self._cells])
        steps = np.maximum(excess / self._excess_variance, self._least - self._multipliers)
        self._multipliers += steps
        shifts[self._cells] -= self._signs * self._variances * steps[self._additions]
        return float((abs(steps) * np.sqrt(self._excess_variance)).max())


def _least_squares(cells: Sequence[Cell], additions: Sequence[Sequence[Addition]]) -> Floats:
    """How far to move each cell."""
    variances = np.array([cell.variance for cell in cells])
    lows = np.array([float(cell.low - cell.value) for cell in cells])
    highs = np.array([float(cell.high - cell.value) for cell in cells])
    blocks = [_Block(each, cells, variances) for each in additions]
    shifts, cut_off = np.zeros(len(cells)), np.zeros(len(cells))
    for _ in range(_MOST_SWEEPS):
        largest = max(block.meet(shifts) for block in blocks)
        wanted = shifts + cut_off
        clamped = wanted.clip(lows, highs)
        largest = max(largest, float((abs(clamped - shifts) / np.sqrt(variances)).max()))
        shifts, cut_off = clamped, wanted - clamped
        if largest < _SETTLED:
            break
    return shifts


def _repair(values: list[int], cells: Sequence[Cell], additions: Sequence[Addition]) -> None:
    """Remove what rounding left. A total follows its first whole set of parts, and other sets follow it."""
    defined_by: dict[int, Addition] = {}
    for addition in additions:
        if addition.is_whole:
            defined_by.setdefault(addition.total, addition)

    def move(parts: Sequence[int], amount: int) -> int:
        """Returns what there was no room for. It begins with the parts that nothing else depends on."""
        # Always in one order, so that a table's rows and columns settle in one corner of it.
        for part in sorted(parts, key=lambda at: (at in defined_by, at)):
            if not amount:
                break
            step = cells[part].clamp(values[part] + amount) - values[part]
            if part in defined_by:
                step -= move(defined_by[part].parts, step)
            values[part] += step
            amount -= step
        return amount

    for _ in range(_MOST_REPAIRS):
        before = list(values)
        for addition in sorted(additions, key=lambda each: not each.is_whole):
            total, in_all = addition.total, sum(values[at] for at in addition.parts)
            if in_all == values[total] or (in_all < values[total] and not addition.is_whole):
                continue
            if defined_by.get(total) is addition:
                values[total] = cells[total].clamp(in_all)
            move(addition.parts, values[total] - in_all)
        if values == before:
            return
