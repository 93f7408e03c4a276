"""Give a row to every known key, so that whether the HAVING kept its group cannot show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import isqrt, prod

from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.domains import MAX_KNOWN_KEYS, KeyDomain, KeyValues
from pgveil.model.exact import ExactGroup
from pgveil.model.release import UNIT, Value

Key = tuple[Value, ...]

_YEAR_IN_USE = 3.5  # In σ.


def flatten(numbers: Sequence[int], radius: int) -> list[int]:
    """Move a group's numbers towards zero by `radius`, and no further.

    Ensures: numbers within the radius give zeros, as those of a withheld group do. Two inputs come no
    further apart in the L2 norm, but for rounding of under 2 in each number.
    """
    norm = isqrt(sum(number**2 for number in numbers))
    return [number * (norm - radius) // norm if norm > radius else 0 for number in numbers]


def known_keys(
    domain: KeyDomain,
    groups: Sequence[ExactGroup],
    min_group_size: int,
    looks: Sequence[Gaussian],
    odometer: Odometer,
) -> set[Key]:
    """Each open calendar takes one of the looks. Ensures: nothing else about `groups` shows."""
    unused = iter(looks)
    factors = [
        _years_in_use(factor, groups, min_group_size, next(unused), odometer) if factor.is_open else factor
        for factor in domain.factors
    ]
    if prod(len(factor.rows) for factor in factors) > MAX_KNOWN_KEYS:
        return set()
    positions = [position for factor in factors for position in factor.positions]
    order = sorted(range(len(positions)), key=positions.__getitem__)
    combinations = ([value for row in rows for value in row] for rows in product(*(f.rows for f in factors)))
    return {tuple(values[at] for at in order) for values in combinations}


def _years_in_use(
    calendar: KeyValues,
    groups: Sequence[ExactGroup],
    min_group_size: int,
    noise: Gaussian,
    odometer: Odometer,
) -> KeyValues:
    """Ensures: `noise.rho`-zCDP, since one person's shares add up to at most 1."""
    (position,), people = calendar.positions, Counter[bytes]()
    for group in groups:
        people[(group.key[position] or b"")[:4]] += flatten([group.share], (min_group_size - 1) * UNIT)[0]
    years = sorted({value[:4] for (value,) in calendar.rows if value})
    noisy = odometer.add_noise(noise, [people[year] for year in years], UNIT)
    # Data that begins in December shows only in the year after.
    kept = {
        int(year) + step
        for year, count in zip(years, noisy, strict=True)
        if count > _YEAR_IN_USE * noise.sigma
        for step in (-1, 0, 1)
    }
    return replace(
        calendar, rows=[(value,) for (value,) in calendar.rows if not value or int(value[:4]) in kept]
    )
