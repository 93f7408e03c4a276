"""Measure the people whom a filter leaves out. That costs nothing more, since nobody is measured twice."""

from fractions import Fraction

from pgveil.accountant.cost import Cost
from pgveil.accountant.estimates.history import History
from pgveil.accountant.measurements import ClippingBound, Measurement, NoisySlices, Outcome
from pgveil.accountant.mechanisms.calibration import calibrate
from pgveil.accountant.mechanisms.candidates import Candidates
from pgveil.accountant.mechanisms.learning import Hints
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.release import Rounds
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.accountant.mechanisms.steering import Aim, measure_to_target
from pgveil.model.domains import KeyDomain
from pgveil.model.exact import ExactGroup, ExactSlices, ExactTotals
from pgveil.model.release import MAX_SLICES, UNIT, ReleaseSpec

_FOR_SELECTION = Fraction(1, 16)


def measure_slices(
    spec: ReleaseSpec,
    ceiling: Cost,
    domains: tuple[KeyDomain | None, KeyDomain | None],
    exact: ExactSlices,
    aim: Aim,
    min_group_size: int,
    odometer: Odometer,
) -> tuple[Outcome, NoisySlices | None]:
    """The slice that is asked about, and then the others at the cost that it took. Each has its domain.

    Ensures: it spends at most `ceiling`.
    """
    before = odometer.spent
    asked = measure_to_target(spec, ceiling, domains[0], exact.asked, aim, odometer)
    if asked.is_hopeless:
        return asked, None
    spent = odometer.spent - before
    cost = ceiling * (spent.rho / ceiling.rho)
    odometer.spend(delta=cost.delta - spent.delta)  # The others have a threshold even if it had none.
    return asked, _measure_others(spec, cost, domains[1], exact, aim, min_group_size, odometer)


def _measure_others(
    spec: ReleaseSpec,
    cost: Cost,
    domain: KeyDomain | None,
    exact: ExactSlices,
    aim: Aim,
    min_group_size: int,
    odometer: Odometer,
) -> NoisySlices:
    """The slices that pass a threshold are each measured alone, and the people of the rest are counted.

    Requires: each person is in one slice, and `exact.others` has exactly those of `min_group_size` people.
    Ensures: it costs each of those people at most `cost`, and the people of `exact.asked` nothing.
    """
    theirs = odometer.for_other_people(cost)
    selection = Selection(Gaussian(cost.rho * _FOR_SELECTION), cost.delta / 2, min_group_size, 1, 1)
    sizes = ExactTotals([ExactGroup(key, each.people) for key, each in exact.others.items()], {})
    candidates = Candidates(sizes, set(), selection, theirs)
    largest = sorted(candidates.passed, key=lambda at: -candidates.weights[at].value)[:MAX_SLICES]
    people = {tuple(candidates.groups[at].key): candidates.weights[at] for at in sorted(largest)}
    left, measured = cost - theirs.spent, {}
    history = {at: History(models=each.models) for at, each in aim.history.items()}
    for key, size in people.items():
        rounds = Rounds(
            spec,
            exact.others[key],
            odometer.for_other_people(left),
            Hints({}, history, aim.familiar(size.value)),
        )
        measured[key] = Outcome(rounds.run(calibrate(spec, left, domain)), size, float(left.rho))
    noise, unmeasured = (
        Gaussian(left.rho),
        exact.other_people - sum(exact.others[key].people for key in people),
    )
    (rest,) = theirs.add_noise(noise, [unmeasured], UNIT)
    return NoisySlices(measured, Measurement(rest, noise.sigma, ClippingBound(0), None))
