"""The groups that a release could show, and which of them it does."""

from collections.abc import Sequence, Set
from dataclasses import replace
from math import copysign, tanh

from pgveil.accountant.measurements import ClippingBound, Measurement, joined
from pgveil.accountant.mechanisms.known_keys import Key, flatten
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.model.exact import ExactGroup, ExactTotals
from pgveil.model.release import UNIT, key_order


class Candidates:
    """The groups that passed the HAVING, and an empty one for each other known key.

    Until a group has passed, its noisy numbers are private unless its key is known, and so is how many
    such groups there are. The order is that of the keys, since the source's could depend on withheld groups.
    """

    _selection: Selection
    _flat_weights: list[Measurement]  # Before their flat zones are added back.
    _counted: dict[tuple[int, ...], list[Measurement]]  # By the groups that had passed.

    def __init__(
        self,
        exact: ExactTotals,
        known: Set[Key],
        selection: Selection,
        odometer: Odometer,
        earlier: "Candidates | None" = None,
    ) -> None:
        """`earlier` is the last round's, with the same known keys. Each round's test has its own δ."""
        if earlier:
            selection = replace(selection, earlier_sigma=earlier._selection.sigma)
        self._everyone, self._selection, self._odometer = exact.people, selection, odometer
        self.known, self._flat_weights = known, earlier._flat_weights if earlier else []
        self._counted = earlier._counted if earlier else {}
        by_key = {key: ExactGroup(key) for key in known} | {tuple(group.key): group for group in exact.groups}
        keys = sorted(by_key, key=key_order)
        self.groups = [by_key[key] for key in keys]
        self._is_known = [key in known for key in keys]
        self._hiding_sigmas = selection.hiding_sigmas(len(known))
        # By group, how many people's worth is taken off its numbers before the noise.
        self.flat_zones = [selection.min_group_size - 1 if is_known else 0 for is_known in self._is_known]
        self._passed: set[int] = set()
        self._least_weight = selection.threshold  # That the easiest way of passing takes. For the notice.
        if known:
            self._least_weight = selection.sigma * self._hiding_sigmas + selection.min_group_size - 1
        self.weights = self._weigh()

    def _weigh(self) -> list[Measurement]:
        selection = self._selection
        self._odometer.spend(delta=selection.delta)
        exact = [
            flatten([group.weight], zone * UNIT)[0]
            for group, zone in zip(self.groups, self.flat_zones, strict=True)
        ]
        noisy = self._odometer.add_noise(selection.noise, exact, selection.sensitivity)
        people, bound = selection.sensitivity / UNIT, ClippingBound(0, selection.weight_norm)
        fresh = [Measurement(value * people, selection.fresh_sigma, bound, None) for value in noisy]
        self._flat_weights = joined(self._flat_weights, fresh)
        sigma, threshold, weights = selection.sigma, selection.threshold, []
        for at, weight in enumerate(self._flat_weights):
            level = sigma * self._hiding_sigmas if self._is_known[at] else threshold
            if weight.value > level:
                self._passed.add(at)
            weights.append(self._restored(at, weight, level))
        return weights

    def gate(self, totals: Sequence[Measurement]) -> list[Measurement]:
        """Pass the groups whose total stands out. It counts as two gates if it has an excess."""
        gated, levels = [], []
        for at, total in enumerate(totals):
            level = total.sigma * self._hiding_sigmas
            if total.sensitivity and not self._is_known[at]:
                level = self._selection.gate_level(total.sigma / total.sensitivity) * total.sensitivity
            levels.append(level + self.flat_zones[at] * total.sensitivity)
            had_passed = at in self._passed
            if max(abs(total.value), abs(total.excess or 0)) > level:
                self._passed.add(at)
            gated.append(self._restored(at, total, 0 if had_passed else level))
        if in_all := sum(abs(gated[at].value) for at in self._passed):
            per_weight = in_all / max(
                self._selection.sigma, sum(self.weights[at].value for at in self._passed)
            )
            self._least_weight = min(self._least_weight, min(levels[at] for at in self._passed) / per_weight)
        return gated

    def restore(self, totals: Sequence[Measurement]) -> list[Measurement]:
        """For totals that are no gates."""
        return [self._restored(at, total, 0) for at, total in enumerate(totals)]

    def _restored(self, at: int, flattened: Measurement, level: float) -> Measurement:
        """With its flat zone added back, as far as the noise lets its sign be told."""
        value, excess, sigma = flattened.value, flattened.excess, flattened.sigma
        zone = self.flat_zones[at] * (flattened.sensitivity if flattened.of else 1)
        if zone:
            excess = excess and excess * (1 + zone / max(abs(value), 3 * sigma))
            value += copysign(zone, value) * tanh(abs(value) / sigma)
        return flattened._replace(value=value, excess=excess, level=level and level + zone)

    @property
    def passed(self) -> list[int]:
        return sorted(self._passed)

    @property
    def hidden(self) -> list[int]:
        """The known keys that have not passed."""
        return [at for at, is_known in enumerate(self._is_known) if is_known and at not in self._passed]

    @property
    def _public_weights(self) -> list[float]:
        return [
            each.value for at, each in enumerate(self.weights) if self._is_known[at] or at in self._passed
        ]

    def extent(self, people: float) -> tuple[int, float]:
        """Roughly how many groups that many people are in, and their weight in all, before any gate."""
        weights, sigma = self._public_weights, self._selection.sigma
        in_all = max(people, sum(weights))
        # Groups that have not passed are taken to be half way there, unless the known ones tell otherwise.
        rest = [each for each in weights if each < self._least_weight]
        in_rest, squares = sum(rest), sum(each**2 - sigma**2 for each in rest)
        is_clear = in_rest > 3 * sigma * len(rest) ** 0.5 and squares > 0
        typical = squares / in_rest if is_clear else self._least_weight / 2
        hidden = min(in_rest / typical, len(rest)) if is_clear else 0
        return max(1, round(len(self._passed) + hidden) or round(people / typical)), in_all

    def people_needed(self, people: float) -> float:
        """For a group to pass, if `people` are in those that have. One who is in t groups weighs 1/√t."""
        weight = sum(self.weights[at].value for at in self._passed)
        spread = min(max(1, weight / max(1, people)), len(self._passed) ** 0.5) if self._passed else 1
        return max(
            self._selection.min_group_size,
            self._least_weight * spread if self._selection.max_groups > 1 else self._least_weight,
        )

    def count_people(self, noise: Gaussian) -> tuple[float, Measurement]:
        """Those in the groups that passed, and the rest. Someone in t groups counts 1/t in each.

        Ensures: `noise.rho`-zCDP, since one person raises both, by at most 1 in all.
        """
        inside = sum(max(self.groups[at].share, self.flat_zones[at] * UNIT) for at in self._passed)
        noisy = self._odometer.add_noise(noise, [inside, self._everyone - inside], UNIT)
        fresh, passed = (
            [Measurement(each, noise.sigma, ClippingBound(0), None) for each in noisy],
            (*self.passed,),
        )
        counted = self._counted[passed] = joined(self._counted.get(passed, ()), fresh)
        shown, withheld = (each.value for each in counted)
        # Flat zones overstate `inside` where people are in very many groups. The weights then know better.
        hidden = [
            each.value
            for at, each in enumerate(self.weights)
            if self.flat_zones[at] and at not in self._passed
        ]
        if sum(hidden) > 3 * self._selection.sigma * len(hidden) ** 0.5:
            everyone = shown + withheld
            withheld = max(withheld, everyone * sum(hidden) / max(sum(hidden), sum(self._public_weights)))
            shown = everyone - withheld
        return max(0, shown), counted[1]._replace(value=withheld)
