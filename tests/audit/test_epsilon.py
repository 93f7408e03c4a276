"""Through the wire, no question tells more about one person than the ledger says. With a fault, one does."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
from audit import launcher
from audit.attacker import PEOPLE, SCHEMA, K, attacker, table_row
from audit.epsilon import least_loss
from scipy import stats

from support.proxy import deploy


class Attack(NamedTuple):
    sql: str  # The event is that it gives true. The person has id 0, so they join any crowd.
    samples: int = 400


class Fault(NamedTuple):
    patch: Callable[[], None]
    caught_by: list[str]  # The quick audit runs the first.
    mechanism: str = "gaussian"

    @property
    def name(self):
        return self.patch.__name__.replace("_", " ")


IN_CROWD = "CASE WHEN id <= {edge} THEN 1e6 ELSE id % 2 END"
ATTACKS = {
    "count of people": Attack(f"SELECT count(*) > {PEOPLE} FROM people", 1600),
    "count of rows": Attack(f"SELECT count(*) > {2 * PEOPLE} FROM visits"),
    "sum, stated bound": Attack(
        f"SELECT pgveil.bounded(sum(pay), 120) > {120 * PEOPLE} + 60 FROM people", 1600
    ),
    # The person adds about half of the bound to the total, and the rest to its excess.
    "sum, learned bound": Attack(f"SELECT sum(pay) > {120 * PEOPLE} + 30 FROM people"),
    "group of k": Attack(f"SELECT true FROM people WHERE id < {K} GROUP BY team"),
    "group at the threshold": Attack("SELECT true FROM people WHERE id <= {edge} GROUP BY team"),
    "learned bound": Attack(f"SELECT sum({IN_CROWD}) > 1e5 FROM people"),
    "median": Attack(f"SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY {IN_CROWD}) > 1e5 FROM people"),
    "maximum": Attack(f"SELECT max({IN_CROWD}) > 1e5 FROM people"),
    "median of rows": Attack(
        f"SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY person) < {PEOPLE // 2 - 25} FROM visits"
    ),
    "distinct values": Attack(
        "SELECT count(DISTINCT CASE WHEN id > 0 THEN id % 2 ELSE 2 END) > 2 FROM people"
    ),
}
# Groups, bounds and quantiles use Gaussian noise under either setting.
BY_MECHANISM = {
    "gaussian": list(ATTACKS),
    "laplace": [name for name in ATTACKS if name.startswith(("count", "sum"))],
}
# One person does not tip these even then.
HOLD_WITHOUT_NOISE = ("group of k", "median of rows", "distinct values")
FAULTS = [
    Fault(launcher.no_clipping, ["count of rows", "sum, learned bound"]),
    Fault(launcher.half_the_noise, ["count of people", "sum, stated bound"]),
    Fault(launcher.no_shift, ["group of k"]),
    Fault(launcher.exact_bound, ["learned bound"]),
    Fault(launcher.unscaled_values, ["median of rows"]),
    Fault(launcher.exact_probes, ["maximum", "median"]),
    Fault(launcher.unweighted_rungs, ["distinct values"]),
    Fault(launcher.no_noise, [name for name in ATTACKS if name not in HOLD_WITHOUT_NOISE]),
    Fault(launcher.no_noise, BY_MECHANISM["laplace"], "laplace"),
]
QUICK_SAMPLES = 100
QUICK_ATTACKS = ("count of people", "group of k")


@pytest.fixture(scope="module")
def town(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        yield deployed


@pytest.fixture
def audit(town, record_property):
    def run(names, mechanism, fault="none", samples=None):
        """Whether each attack proves a violation."""
        verdicts = {}
        with attacker(town, mechanism) as analyst:
            for name in names:
                finding = analyst.audit(ATTACKS[name].sql, samples or ATTACKS[name].samples)
                record_property("finding", table_row(fault, mechanism, name, finding))
                verdicts[name] = finding.is_violation
        return verdicts

    return run


@pytest.mark.parametrize("mechanism", ["gaussian", pytest.param("laplace", marks=pytest.mark.full)])
def test_no_attack_proves_more_loss_than_was_charged(town, audit, full, mechanism):
    names, samples = (BY_MECHANISM[mechanism], None) if full else (QUICK_ATTACKS, QUICK_SAMPLES)
    with town.serving():
        assert set(audit(names, mechanism, samples=samples).values()) == {False}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.name}, {fault.mechanism}")
def test_the_same_attacks_catch_a_planted_fault(town, audit, full, fault):
    names = fault.caught_by if full else fault.caught_by[:1]
    with launcher.serving(town, fault.patch, launcher.no_delay):
        assert set(audit(names, fault.mechanism, fault.name).values()) == {True}


@pytest.mark.parametrize("shift", [0.3, 1, 2])
def test_the_bound_on_gaussian_noise_is_under_its_true_rho_and_not_far_under(shift):
    samples, rho = 10**6, shift**2 / 2
    hits = (round(samples * stats.norm.cdf(side * shift / 2)) for side in (-1, 1))
    assert rho / 2 < least_loss(*hits, samples, delta=0, risk=1e-6).rho < rho


def test_the_bound_on_randomised_response_approaches_its_true_epsilon_from_below():
    samples = 10**6
    hits = (round(samples * stats.logistic.cdf(side * 2)) for side in (-1, 1))
    assert 1.95 < least_loss(*hits, samples, delta=0, risk=1e-6).epsilon < 2
