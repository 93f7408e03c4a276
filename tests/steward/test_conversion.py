from decimal import Decimal, localcontext

import opendp.prelude as dp
import pytest

DELTAS = ["1e-100", "1e-12", "1e-6", "0.01", "0.99"]


def opendp_epsilon(rho, delta):
    dp.enable_features("contrib", "honest-but-curious")
    space = dp.atom_domain(T=int), dp.absolute_distance(T=int)
    measurement = dp.m.make_user_measurement(
        *space, dp.zero_concentrated_divergence(), int, lambda _: float(rho)
    )
    return dp.c.make_zCDP_to_approxDP(measurement).map(1).epsilon(float(delta) / 2)


def exact_epsilon(rho, delta):
    """The bound as its authors state it, at the best order, with 300 digits."""
    with localcontext(prec=300):
        cost, low, high = (2 / delta).ln(), Decimal("1e-70"), Decimal("1e110")
        for _ in range(70):
            t = (low * high).sqrt()
            with localcontext(prec=40):
                low, high = (t, high) if rho * t * t + (1 + t).ln() < cost else (low, t)
        alpha = 1 + t
        return alpha * rho + (cost + alpha * (1 - 1 / alpha).ln() - t.ln()) / t


def test_a_statement_at_epsilon_one_costs_the_documented_rho(steward):
    assert round(steward.value("SELECT pgveil.rho(1, 1e-6)"), 5) == Decimal("0.02294")


@pytest.mark.parametrize("delta", ["1e-12", "1e-6", "0.001"])
def test_both_directions_agree_with_opendp(steward, delta):
    for epsilon in ("0.05", "0.5", "1", "4", "10", "100"):
        rho = steward.value("SELECT pgveil.rho(%s, %s)", epsilon, delta)
        assert opendp_epsilon(rho, delta) == pytest.approx(float(epsilon), rel=1e-8)
    for rho in ("0.0001", "0.123", "7"):
        shown = float(steward.value("SELECT pgveil.epsilon(%s, %s)", rho, delta))
        assert 1 <= shown / opendp_epsilon(rho, delta) <= 1 + 1e-5


@pytest.mark.parametrize("delta", DELTAS)
def test_rho_is_just_below_the_true_value_over_the_whole_range(steward, delta):
    for epsilon in map(Decimal, ["1e-400", "1e-99", "1e-9", "1e-6", "0.05", "1", "1e9", "1e12", "1e100"]):
        rho = steward.value("SELECT pgveil.rho(%s, %s)", epsilon, delta)
        assert exact_epsilon(rho, Decimal(delta)) <= epsilon
        assert exact_epsilon(rho * Decimal("1.0000000001"), Decimal(delta)) > epsilon


@pytest.mark.parametrize("delta", DELTAS)
def test_round_figures_survive_the_round_trip(steward, delta):
    for epsilon in map(Decimal, ["0.05", "0.5", "1", "4", "1e9", "1e100"]):
        assert (
            steward.value("SELECT pgveil.epsilon(pgveil.rho(%s, %s), %s)", epsilon, delta, delta) == epsilon
        )


@pytest.mark.parametrize("arguments", ["0, 1e-6", "'NaN', 1e-6", "NULL, 1e-6", "2e100, 1e-6", "1, 0", "1, 1"])
def test_rho_refuses_what_is_out_of_range(steward, arguments):
    steward.refused("22023", f"SELECT pgveil.rho({arguments})")
