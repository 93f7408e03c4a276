"""First classes for local recoding: climb the lattice, and set each class aside as soon as it passes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgveil.publisher.arrays import Ints, places_in_runs
from pgveil.publisher.criteria import Criteria
from pgveil.publisher.domains import Domain, Tree
from pgveil.publisher.frequencies import FrequencySet
from pgveil.publisher.lattice import Lattice

_PER_BAND = 16
_REORDER_EVERY = 10


def climb(domains: Sequence[Domain], frequencies: FrequencySet, criteria: Criteria, most_points: int) -> Ints:
    """Each combination's class. Ranges are left whole. If nothing else passes, there is one class."""
    classes, waiting, count = np.zeros(len(frequencies), int), np.arange(len(frequencies)), 1
    trees = {column: domain for column, domain in enumerate(domains) if isinstance(domain, Tree)}
    if not trees:
        return classes
    lattice, rest = (
        Lattice(list(trees.values())),
        replace(frequencies, leaves=frequencies.leaves[list(trees)]),
    )
    points = _points(lattice, rest, most_points)
    for step in range(len(points)):
        if step % _REORDER_EVERY == 0:  # By what each point loses on the combinations that still wait.
            losses = zip(lattice.losses(rest.leaves, rest.rows), points[step:].T, strict=True)
            points[step:] = points[step:][
                np.argsort(sum(loss[levels] for loss, levels in losses), kind="stable")
            ]
        groups = lattice.classes(points[step].tolist(), rest)
        passing = criteria.met(rest, groups)
        if passing.any():
            settled = passing[groups]
            classes[waiting[settled]] = count + np.cumsum(passing)[groups[settled]] - 1
            count += int(passing.sum())
            if settled.all():
                return classes - 1
            waiting, rest = waiting[~settled], rest.take(np.flatnonzero(~settled))
    # What is left is class 0. It takes in the latest classes, which lose most already, until it passes.
    latest = 1
    while latest < 2 * count and not criteria.met(frequencies, classes)[0]:
        classes[classes >= count - latest] = 0
        latest *= 2
    return classes


def _points(lattice: Lattice, frequencies: FrequencySet, most: int) -> Ints:
    """All of them or, where there are too many, those in each band of loss that leave the least entropy."""
    points, loss, entropy = np.zeros((1, 0), int), np.zeros(1), np.zeros(1)
    losses = lattice.losses(frequencies.leaves, frequencies.rows)
    for own, tree, leaves in zip(losses, lattice.trees, frequencies.leaves, strict=True):
        old, level = np.divmod(np.arange(len(points) * len(own)), len(own))
        points, loss = np.column_stack([points[old], level]), loss[old] + own[level]
        entropy = entropy[old] + np.array([_entropy(nodes[leaves]) for nodes in tree.nodes])[level]
        if len(points) > most:
            bands = (np.sqrt(loss / (loss.max() or 1)) * (most // _PER_BAND)).astype(int)
            order = np.lexsort((entropy, bands))
            kept = order[np.argsort(places_in_runs(bands[order]), kind="stable")[:most]]
            points, loss, entropy = points[kept], loss[kept], entropy[kept]
    return points


def _entropy(nodes: Ints) -> float:
    shares = np.bincount(nodes) / len(nodes)
    return float(-np.sum(shares * np.log(shares, where=shares > 0, out=np.zeros(len(shares)))))
