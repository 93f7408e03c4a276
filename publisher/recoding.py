"""What a search decides: the class of each combination, and the labels of each class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pgveil.publisher.arrays import Floats, Ints
from pgveil.publisher.domains import Label

SUPPRESSED = -1


@dataclass(frozen=True, slots=True)
class Recoding:
    classes: Ints  # For each combination, or SUPPRESSED.
    labels: list[tuple[Label, ...]]  # For each class. No two are the same.
    penalties: Floats  # A line for each quasi-identifier, and a column for each class.

    def losses(self, rows: Ints) -> Floats:
        """Each quasi-identifier's penalty, given each combination's rows. A suppressed row loses all."""
        sizes = np.bincount(self.classes - SUPPRESSED, rows)
        return np.asarray(np.sum(self.penalties * sizes[1:], axis=1) + sizes[0])

    @staticmethod
    def of(classes: Ints, labels: Sequence[Sequence[Label]], penalties: Sequence[Floats]) -> "Recoding":
        """From each quasi-identifier's labels. Classes that read the same are one class."""
        numbers: dict[tuple[Label, ...], int] = {}
        found = (numbers.setdefault(each, len(numbers)) for each in zip(*labels, strict=True))
        merged = np.fromiter(found, np.int32)
        return Recoding(
            np.where(classes == SUPPRESSED, SUPPRESSED, merged[classes]),
            list(numbers),
            np.array(penalties)[:, np.unique(merged, return_index=True)[1]],
        )
