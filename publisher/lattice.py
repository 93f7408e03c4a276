"""The full-domain generalisations. A point of the lattice gives each quasi-identifier a level."""

import math
from collections.abc import Sequence

import numpy as np

from pgveil.publisher.arrays import Floats, Ints, combine, renumber
from pgveil.publisher.domains import Tree
from pgveil.publisher.frequencies import FrequencySet

Point = Sequence[int]


class Lattice:
    def __init__(self, trees: Sequence[Tree]) -> None:
        self.trees = trees
        self.shape = tuple(len(tree.nodes) for tree in trees)
        self.size = math.prod(self.shape)
        self._numbers = [[renumber(level).astype(np.int32) for level in tree.nodes] for tree in trees]

    def classes(self, point: Point, frequencies: FrequencySet) -> Ints:
        return combine(
            numbers[level].take(leaves)
            for numbers, level, leaves in zip(self._numbers, point, frequencies.leaves, strict=True)
        )

    def nodes(self, point: Point, frequencies: FrequencySet, classes: Ints) -> list[tuple[Tree, Ints]]:
        """Each tree, with each class's node in it. Negative classes are passed over."""
        members = np.flatnonzero(classes >= 0)
        examples = np.empty(classes.max() + 1, int)
        examples[classes[members]] = members
        return [
            (tree, tree.nodes[level][leaves[examples]])
            for tree, level, leaves in zip(self.trees, point, frequencies.leaves, strict=True)
        ]

    def losses(self, leaves: Ints, weights: Ints) -> list[Floats]:
        """For each quasi-identifier and level, the total penalty of these combinations."""
        return [
            np.sum(tree.penalties[tree.nodes] * np.bincount(each, weights, len(tree)), axis=1)
            for tree, each in zip(self.trees, leaves, strict=True)
        ]
