"""Least squares and rounding, on seeded tables of up to three keys."""

from itertools import combinations, product

import numpy as np
import pytest

from pgveil.accountant.estimates.adjustment import Addition, Cell, adjusted

MOST = 10**30


def cube(sizes, random, *, hidden=0.0, scale=200):
    """The truth, noisy cells and the blocks of a CUBE. A share of the finest groups is not shown."""
    finest = random.integers(0, scale, sizes)
    axes = range(len(sizes))
    levels = [kept for count in range(len(sizes), -1, -1) for kept in combinations(axes, count)]
    truth, cells, places = [], [], {}
    for kept in levels:
        totals, sigma = finest.sum(tuple(set(axes) - set(kept))), random.uniform(3, 30)
        for key in product(*map(range, totals.shape)):
            if kept != levels[0] or random.random() >= hidden:
                places[kept, key] = len(cells)
                truth.append(int(totals[key]))
                cells.append(Cell(max(0, round(truth[-1] + random.normal(0, sigma))), sigma**2, 0, MOST))
    blocks = []
    for coarse, fine in product(levels, levels):
        if set(coarse) < set(fine):
            parts = {}
            for (kept, key), position in places.items():
                if kept == fine:
                    total = places[coarse, tuple(key[fine.index(axis)] for axis in coarse)]
                    parts.setdefault(total, []).append(position)
            is_whole = not (hidden and fine == levels[0])
            blocks.append([Addition(total, each, is_whole) for total, each in parts.items()])
    return np.array(truth), cells, blocks


@pytest.mark.parametrize("sizes", [(5,), (3, 4), (3, 2, 4)])
@pytest.mark.parametrize("hidden", [0, 0.1])
@pytest.mark.parametrize("scale", [10, 200])
def test_every_level_adds_up_exactly(sizes, hidden, scale):
    random = np.random.default_rng(1)
    for _ in range(20):
        _, cells, blocks = cube(sizes, random, hidden=hidden, scale=scale)
        values = adjusted(cells, blocks)
        assert min(values) >= 0
        for total, parts, is_whole in (each for block in blocks for each in block):
            gap = values[total] - sum(values[part] for part in parts)
            assert gap == 0 if is_whole else gap >= 0


def test_it_lowers_the_error():
    random, before, after = np.random.default_rng(2), 0, 0
    for _ in range(50):
        truth, cells, blocks = cube((3, 4), random)
        before += ((np.array([cell.value for cell in cells]) - truth) ** 2).sum()
        after += ((np.array(adjusted(cells, blocks)) - truth) ** 2).sum()
    assert after < 0.7 * before


def test_each_figure_moves_by_its_variance():
    cells = [Cell(10**25, 100, 0, MOST), Cell(200, 300, 0, MOST), Cell(10**25 + 250, 100, 0, MOST)]
    assert adjusted(cells, [[Addition(2, [0, 1], is_whole=True)]]) == [10**25 + 10, 230, 10**25 + 240]
    assert adjusted(cells, [[Addition(2, [0, 1], is_whole=False)]]) == [cell.value for cell in cells]


def test_a_part_stays_under_its_limit():
    cells = [Cell(100, 100, 0, 100), Cell(200, 100, 0, MOST), Cell(340, 100, 0, MOST)]
    assert adjusted(cells, [[Addition(2, [0, 1], is_whole=True)]]) == [100, 220, 320]
