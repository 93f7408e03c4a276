"""The noise has no seed, so the tests that draw real samples can fail by chance, though hardly ever."""

import os
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from pgveil.accountant.mechanisms import drift
from pgveil.accountant.mechanisms.noise import SCALE
from support.proxy import eventually

THEORY = {"Gaussian": stats.norm, "Laplace": stats.laplace}
FAULTS = {
    "no noise": lambda x: 0 * x,
    "scale too small": lambda x: 0.85 * x,
    "scale too large": lambda x: 1.15 * x,
    "one sign": np.abs,
    "biased": lambda x: x + 0.2,
    "two values": np.sign,
}
each_law = pytest.mark.parametrize("law", drift.laws(), ids=lambda law: law.name)


def exact(law):
    """Samples without sampling error: the law's quantiles."""
    return THEORY[law.name].ppf((np.arange(drift.SAMPLES) + 0.5) / drift.SAMPLES)


def verdicts(law, periods):
    samples = iter(periods)
    monitor = drift.Monitor(replace(law, draw=lambda _: next(samples) * SCALE))
    return [monitor.check() for _ in periods]


@each_law
def test_the_real_sampler_raises_no_alert(law):
    monitor = drift.Monitor(law)
    assert [monitor.check() for _ in range(10)] == [None] * 10


@each_law
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_sampler_is_found(law, fault):
    def broken(count):
        return FAULTS[fault](np.array(law.draw(count)) / SCALE) * SCALE

    monitor = drift.Monitor(replace(law, draw=broken))
    assert any(monitor.check() for _ in range(30))


@each_law
def test_it_takes_three_periods_in_a_row_and_clears_when_the_sampler_recovers(law):
    found = verdicts(law, [0 * exact(law)] * 3 + [exact(law)] * 15)
    assert found[:2] == [None, None]
    assert "mean absolute value" in found[2]
    assert "too low" in found[2]
    assert found[-1] is None


@each_law
def test_one_odd_period_is_not_enough(law):
    fourteen_sigma = 14 * np.sqrt(law.square / drift.SAMPLES)  # It takes the average to 2.8σ, once.
    assert not any(verdicts(law, [exact(law) + fourteen_sigma] + [exact(law)] * 5))


def chance_beyond_the_limit(law):
    """Chernoff's bound on any of the averages being beyond the limit in a given period."""
    edge, lags = 38, 200
    x = np.linspace(-edge, edge, 2001)
    mass = THEORY[law.name].pdf(x)
    mass /= mass.sum()
    weights = drift.WEIGHT * (1 - drift.WEIGHT) ** np.arange(lags)
    tilts = np.linspace(0.8, 1, 5) * drift.LIMIT / np.sum(weights**2)
    chance = 2 * THEORY[law.name].sf(edge) * drift.SAMPLES * lags
    for values in (x, np.abs(x), x**2):
        centred = values - mass @ values
        step = centred / np.sqrt(mass @ centred**2 * drift.SAMPLES)
        for sign in (1, -1):
            growth = [np.log(np.exp(np.outer(sign * tilt * weights, step)) @ mass).sum() for tilt in tilts]
            chance += np.exp(np.min(drift.SAMPLES * np.array(growth) - tilts * drift.LIMIT))
    return chance


def test_a_proxy_has_less_than_one_false_alarm_in_ten_thousand_years():
    for law in drift.laws():
        moments = [THEORY[law.name].expect(moment) for moment in (abs, np.square, lambda x: x**4)]
        assert [law.absolute, law.square, law.fourth] == pytest.approx(moments)
    each_period = sum(map(chance_beyond_the_limit, drift.laws()))
    print(f"At most {each_period:.1e} false alarms a period")
    assert each_period * 365.25 * 86400 / drift.PERIOD_SECONDS < 1e-4


def test_a_proxy_with_a_broken_sampler_says_so_in_the_view_and_its_log(deployment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from pgveil.accountant.mechanisms import drift, noise\n"
        "drift.PERIOD_SECONDS, real = 0.05, noise._add_laplace\n"
        "noise._add_laplace = lambda zeros: [sample // 2 for sample in real(zeros)]\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with deployment.serving(env=os.environ | {"PYTHONPATH": path}):
        eventually(lambda: "alert noise_drift: the Laplace noise" in deployment.proxy.log)
        [(kind, subject)] = deployment.steward.execute("SELECT kind, subject FROM pgveil.alerts WHERE active")
        assert kind == "noise_drift"
        assert f"127.0.0.1:{deployment.proxy.port}" in subject
