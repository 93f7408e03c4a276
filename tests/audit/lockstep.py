"""Run a purchase on two neighbours with the same noisy outputs, and add up what it cost the one person.

A mechanism at ρ whose input they move by m sensitivities costs them ρm². The sum may not pass the charge,
and all that the purchase gives must be the same. Groups that only they bring in are given no output, which
is the event that δ does not have to cover.
"""

from fractions import Fraction
from random import Random
from typing import NamedTuple
from unittest import mock

from pgveil.accountant.cost import Cost
from pgveil.accountant.mechanisms.candidates import Candidates
from pgveil.accountant.mechanisms.noise import Laplace
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.release import key_order


class OutOfStep(Exception):
    """The person has changed something that is no mechanism's input."""


class Step(NamedTuple):
    noise: object
    sensitivity: int
    keys: list  # Of the groups that were on offer.
    exact: list
    outputs: list


class Tape:
    """It draws seeded noise until it is rewound, and then gives the same outputs again."""

    def __init__(self, seed):
        self._random, self.steps, self._replayed = Random(seed), [], None
        self.keys, self.min_group_size = [], 0
        self.loss, self.largest_move = Fraction(), Fraction()

    def rewind(self):
        self._replayed = iter(self.steps)

    def is_at_end(self):
        return next(self._replayed, None) is None

    def outputs(self, noise, exact, sensitivity):
        if self._replayed is None:
            outputs = [value / sensitivity + self._random.gauss(0, noise.sigma) for value in exact]
            self.steps.append(Step(noise, sensitivity, self.keys, list(exact), outputs))
            return outputs
        step = next(self._replayed, None)
        if not step or (step.noise, step.sensitivity) != (noise, sensitivity):
            raise OutOfStep("another mechanism ran")
        places = self._places(step, len(exact))
        pairs = list(zip(places, exact, strict=True))
        if any(at is None and abs(value) > self.min_group_size * sensitivity for at, value in pairs):
            raise OutOfStep("a new group has more than its threshold allows for")
        moves = [abs(value - step.exact[at]) for at, value in pairs if at is not None]
        square = sum(moves) ** 2 if isinstance(noise, Laplace) else sum(move**2 for move in moves)
        self.largest_move = max(self.largest_move, Fraction(square, sensitivity**2))
        self.loss += noise.rho * Fraction(square, sensitivity**2)
        return [0.0 if at is None else step.outputs[at] for at in places]

    def _places(self, step, count):
        """Where each input was among the recorded ones. None for those of a new group."""
        if count == len(step.exact):
            return range(count)
        width = count // max(1, len(self.keys))
        if (count, len(step.exact)) != (width * len(self.keys), width * len(step.keys)):
            raise OutOfStep("a mechanism has other inputs")
        old = {key: at for at, key in enumerate(step.keys)}
        return [old[key] * width + at if key in old else None for key in self.keys for at in range(width)]


class TapedOdometer(Odometer):
    def __init__(self, charge, tape):
        super().__init__(charge)
        self._tape = tape

    def add_noise(self, kind, exact, sensitivity):
        self.spend(rho=kind.rho)
        return self._tape.outputs(kind, exact, sensitivity)

    def for_other_people(self, cost):
        super().for_other_people(cost)
        return TapedOdometer(cost, self._tape)


class Run(NamedTuple):
    result: object
    charged: Cost
    loss: float  # The person's, as a multiple of the ρ that was charged.
    largest_move: float  # In sensitivities.


def in_lockstep(purchase, ceiling, before, after, seed):
    """`purchase` takes exact totals and an odometer."""
    tape, weigh = Tape(seed), Candidates._weigh

    def note_the_groups(candidates):
        tape.keys = sorted((tuple(group.key) for group in candidates.groups), key=key_order)
        tape.min_group_size = candidates._selection.min_group_size
        return weigh(candidates)

    first, second = TapedOdometer(ceiling, tape), TapedOdometer(ceiling, tape)
    with mock.patch.object(Candidates, "_weigh", note_the_groups):
        without = purchase(before, first)
        tape.rewind()
        with_them = purchase(after, second)
    if not tape.is_at_end() or first.spent != second.spent:
        raise OutOfStep("the cost differs")
    if repr(without) != repr(with_them):
        raise OutOfStep("the result differs")
    return Run(without, first.spent, float(tape.loss / first.spent.rho), float(tape.largest_move) ** 0.5)
