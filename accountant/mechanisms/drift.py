"""Check that the samplers keep to theory, on spare samples that go into no answer."""

from collections.abc import Callable
from dataclasses import dataclass
from math import pi, sqrt

import numpy as np

from pgveil.accountant.mechanisms import noise

PERIOD_SECONDS = 30.0
SAMPLES = 2000  # Of each sampler, in each period.
WEIGHT = 0.2  # Of the newest period in the average.
LIMIT = 2.5  # In σ, the standard error of one period's moment.
PATIENCE = 3  # Periods in a row.

MOMENTS = ("mean", "mean absolute value", "mean square")


@dataclass(frozen=True, slots=True)
class Law:
    """A sampler, and E|x|, E x² and E x⁴ at scale 1. On its fine grid they are the continuous law's."""

    name: str
    draw: Callable[[int], list[int]]
    absolute: float
    square: float
    fourth: float


def laws() -> list[Law]:
    return [Law("Gaussian", noise.draw, sqrt(2 / pi), 1, 3), Law("Laplace", noise.draw_laplace, 1, 2, 24)]


class Monitor:
    """An exponentially weighted average of each moment's distance from theory."""

    def __init__(self, law: Law) -> None:
        self.law = law
        self._expected = np.array([0, law.absolute, law.square])
        self._sigma = np.sqrt((np.array([law.square, law.square, law.fourth]) - self._expected**2) / SAMPLES)
        self._average = np.zeros(len(MOMENTS))
        self._periods_beyond = np.zeros(len(MOMENTS), int)

    def check(self) -> str | None:
        """Draw one period's samples, and say what has drifted, if anything."""
        x = np.array(self.law.draw(SAMPLES), float) / noise.SCALE
        moments = np.array([x.mean(), np.abs(x).mean(), np.square(x).mean()])
        self._average += WEIGHT * ((moments - self._expected) / self._sigma - self._average)
        self._periods_beyond = np.where(np.abs(self._average) <= LIMIT, 0, self._periods_beyond + 1)
        drifted = [
            f"its {moment} is {abs(average):.1f}σ too {'high' if average > 0 else 'low'}"
            for moment, average, periods in zip(MOMENTS, self._average, self._periods_beyond, strict=True)
            if periods >= PATIENCE
        ]
        return ", ".join(drifted) or None
