"""Grouping, for numpy arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]


def renumber(keys: Ints) -> Ints:
    """From 0 without gaps, in the same order. Requires: no key is negative."""
    if keys.max(initial=0) > 4 * len(keys):
        return np.unique(keys, return_inverse=True)[1]
    return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]


def combine(columns: Iterable[Ints]) -> Ints:
    """A number for each distinct combination, in lexicographic order."""
    keys: Ints = np.zeros(1, np.int64)
    room = 1
    for column in columns:
        size = int(column.max()) + 1
        if room * size >= 2**62:
            keys, room = renumber(keys), len(keys)
        keys, room = keys * size + column, room * size
    return renumber(keys)


def run_starts(keys: Ints) -> Ints:
    """Where each run of equal keys begins."""
    changes = np.ones(len(keys), bool)
    changes[1:] = keys[1:] != keys[:-1]
    return np.flatnonzero(changes)


def places_in_runs(keys: Ints) -> Ints:
    """How many equal keys come straight before each."""
    starts = run_starts(keys)
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))
