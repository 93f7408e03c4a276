"""What two counts of an event prove about the privacy of whatever produced them."""

from math import log
from typing import NamedTuple

import numpy as np
from scipy import stats

_ORDERS = 1 + np.geomspace(1e-3, 30, 60)  # Of the Rényi divergence.


class Loss(NamedTuple):
    epsilon: float
    rho: float

    def exceeds(self, claimed):
        return self.epsilon > claimed.epsilon or self.rho > claimed.rho


def least_loss(hits, other_hits, samples, delta, risk):
    """Lower bounds, from an event's count in that many independent answers on each of two neighbours.

    Ensures: both are right, except with probability `risk`.
    """
    (_, rare), (common, _) = (_interval(count, samples, risk / 2) for count in sorted((hits, other_hits)))
    if common - delta <= rare + delta:
        return Loss(0, 0)
    # The event's absence is an event too.
    pairs = (common, rare), (1 - rare, 1 - common)
    return Loss(
        max(log((p - delta) / q) for p, q in pairs), max(_rho(p - delta, q + delta) for p, q in pairs)
    )


def _interval(hits, samples, risk):
    return stats.binomtest(hits, samples).proportion_ci(1 - risk, method="exact")


def _rho(p, q):
    """ρ-zCDP keeps the divergence of order α under αρ, and reducing an answer to one bit cannot raise it."""
    both = (_ORDERS * log(a) + (1 - _ORDERS) * log(b) for a, b in ((p, q), (1 - p, 1 - q)))
    return float(np.max(np.logaddexp(*both) / (_ORDERS - 1) / _ORDERS))
