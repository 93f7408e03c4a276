"""The full-domain generalisations. A point of the lattice gives each quasi-identifier a level."""

from collections.abc import Sequence

import numpy as np

from pgveil.publisher.arrays import Floats, Ints, combine, places_in_runs, renumber
from pgveil.publisher.cells import Cells
from pgveil.publisher.domains import Domain, Tree

Point = Sequence[int]
_PER_BAND = 16


class Lattice:
    def __init__(self, domains: Sequence[Domain], cells: Cells) -> None:
        self.trees = [
            domain
            if isinstance(domain, Tree)
            else domain.halved(np.bincount(leaves, cells.rows, len(domain)))
            for domain, leaves in zip(domains, cells.leaves, strict=True)
        ]
        self.shape = tuple(len(tree.nodes) for tree in self.trees)
        self._nodes = [
            tree.nodes if tree is domain else tree.nodes[:, tree.leaves]
            for tree, domain in zip(self.trees, domains, strict=True)
        ]
        self._numbers = [[renumber(level).astype(np.int32) for level in nodes] for nodes in self._nodes]

    def classes(self, point: Point, cells: Cells) -> Ints:
        return combine(
            numbers[level].take(leaves)
            for numbers, level, leaves in zip(self._numbers, point, cells.leaves, strict=True)
        )

    def nodes(self, point: Point, leaves: Ints) -> list[Ints]:
        return [nodes[level][each] for nodes, level, each in zip(self._nodes, point, leaves, strict=True)]

    def losses(self, leaves: Ints, weights: Ints) -> list[Floats]:
        """For each quasi-identifier and level, the total penalty of these cells."""
        return [
            np.array([tree.penalties[level[each]] @ weights for level in nodes])
            for tree, nodes, each in zip(self.trees, self._nodes, leaves, strict=True)
        ]

    def ascent(self, cells: Cells, most: int) -> list[Point]:
        """Points from the least loss up to the top.

        Of a lattice with over `most` points, it takes from each band of loss those that leave least entropy.
        """
        points, loss, entropy = np.zeros((1, 0), int), np.zeros(1), np.zeros(1)
        losses = self.losses(cells.leaves, np.ones(len(cells), int))
        for own, numbers, leaves in zip(losses, self._numbers, cells.leaves, strict=True):
            old, level = np.divmod(np.arange(len(points) * len(own)), len(own))
            points, loss = np.column_stack([points[old], level]), loss[old] + own[level]
            entropy = entropy[old] + np.array([_entropy(each[leaves]) for each in numbers])[level]
            if len(points) > most:
                bands = (np.sqrt(loss / (loss.max() or 1)) * (most // _PER_BAND)).astype(int)
                order = np.lexsort((entropy, bands))
                kept = order[np.argsort(places_in_runs(bands[order]), kind="stable")[:most]]
                points, loss, entropy = points[kept], loss[kept], entropy[kept]
        return [*points[np.argsort(loss, kind="stable")].tolist(), [height - 1 for height in self.shape]]


def _entropy(numbers: Ints) -> float:
    shares = np.bincount(numbers) / len(numbers)
    return float(-shares @ np.log(shares, where=shares > 0, out=np.zeros(len(shares))))
