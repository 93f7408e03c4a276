"""When the groups that are shown may stand for all."""

import pytest

from pgveil.accountant.estimates.coverage import Coverage
from pgveil.model.reliance import Need

NEEDS = (Need.BLANKS, Need.WHOLE, Need.PARTS, Need.EVERY_GROUP)


@pytest.mark.parametrize(
    ("shown", "withheld", "sigma", "greatest"),
    [
        (50_000, -40, 30, Need.PARTS),  # It looks like nobody, but that proves nothing.
        (50_000, 300, 30, Need.PARTS),
        (50_000, 2_000, 30, Need.WHOLE),
        (50_000, 4_000, 30, Need.BLANKS),
        (600, 80, 30, Need.PARTS),  # Noise could explain it.
        (70, 20, 30, Need.BLANKS),  # Noise could hide most of the people.
        (0, 0, 30, Need.BLANKS),
    ],
)
def test_with_noise(shown, withheld, sigma, greatest):
    coverage = Coverage(shown, withheld, sigma)
    met = [need for need in NEEDS if coverage.meets(need, is_noise_negligible=False)]
    assert met == [need for need in NEEDS if need <= greatest]


@pytest.mark.parametrize(
    ("withheld", "sigma", "met"),
    [
        (0.001, 0.001, NEEDS),
        (0.1, 0.001, [Need.WHOLE]),  # One person, with one of ten groups withheld.
        (0, 0.3, [Need.WHOLE]),
        (200, 0.001, []),
    ],
)
def test_with_negligible_noise(withheld, sigma, met):
    coverage = Coverage(10_000, withheld, sigma)
    assert [need for need in NEEDS if coverage.meets(need, is_noise_negligible=True)] == list(met)
