"""How accurate a statement's figures are to be."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Target:
    error: float  # The margin to aim for, as a fraction of each figure. At 0, the whole ceiling is spent.
    minds_sampling: bool  # Also keep the noise under half of the sampling error, where the ceiling allows.
