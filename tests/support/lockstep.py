"""Run a whole release on two neighbours with the same noisy outputs, as the proof by composition does.

Every mechanism's input may then differ by at most its sensitivity, and the results must be the same.
"""

from dataclasses import replace
from fractions import Fraction

from pgveil.accountant.cost import Cost
from pgveil.accountant.mechanisms.calibration import calibrate
from pgveil.accountant.mechanisms.noise import Laplace
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.release import release
from pgveil.model.domains import KeyDomain, KeyValues

COST = Cost(Fraction(1, 200), Fraction(1, 10**8))
CROWD = 3000  # Each person looks like so many, so that bounds are learned and groups pass.


class Recorder(Odometer):
    def __init__(self):
        super().__init__(COST)
        self.calls = []

    def add_noise(self, kind, exact, sensitivity):
        self.spend(rho=kind.rho)
        # Every other empty group passes too. The sensitivity of a histogram is 1.
        outputs = [
            CROWD * value / sensitivity + (CROWD if sensitivity > 1 and at % 2 else 0)
            for at, value in enumerate(exact)
        ]
        self.calls.append((list(exact), outputs))
        return outputs

    def choose(self, rho, contests, _sensitivity):
        self.spend(rho=rho)
        self.calls.append(([score for scores in contests for score in scores], [0] * len(contests)))
        return self.calls[-1][1]


class Replayer(Odometer):
    def __init__(self, recorder):
        super().__init__(COST)
        self._calls, self.squared_moves = iter(recorder.calls), [0]

    def add_noise(self, kind, exact, sensitivity):
        recorded, outputs = next(self._calls)
        moves = [abs(now - was) for was, now in zip(recorded, exact, strict=True)]
        square = sum(moves) ** 2 if isinstance(kind, Laplace) else sum(move**2 for move in moves)
        self.squared_moves.append(Fraction(square, sensitivity**2))
        return outputs

    def choose(self, _rho, contests, sensitivity):
        recorded, outputs = next(self._calls)
        scores = iter(recorded)
        moves = [[score - next(scores) for score in contest] for contest in contests]
        self.squared_moves.append(
            Fraction(sum((max(*each, 0) - min(*each, 0)) ** 2 for each in moves), sensitivity**2)
        )
        return outputs


def all_keys(*neighbours, is_open=False):
    keys = list(dict.fromkeys(tuple(group.key) for exact in neighbours for group in exact.groups))
    return (
        KeyDomain((KeyValues(tuple(range(len(keys[0]))), keys, is_open),), True) if keys and keys[0] else None
    )


def largest_squared_move(spec, before, after, domain=None):
    """As a multiple of the sensitivity. Without known keys, it leaves out the new groups, which δ covers."""
    calibration = calibrate(spec, COST, domain)
    if not calibration.domain:
        old = {tuple(group.key) for group in before.groups}
        after = replace(after, groups=[group for group in after.groups if tuple(group.key) in old])
    without = release(spec, calibration, before, recorder := Recorder())
    with_them = release(spec, calibration, after, replayer := Replayer(recorder))
    assert repr(with_them) == repr(without)
    return max(replayer.squared_moves)


def assert_in_lockstep(spec, before, after):
    assert largest_squared_move(spec, before, after) <= 1
    assert largest_squared_move(spec, before, after, all_keys(before, after)) <= 1
