"""EXPLAIN of a query on declared tables. It is free, and reads no private rows."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date, timedelta
from fractions import Fraction
from functools import reduce
from math import prod
from operator import or_

from pgveil.accountant.cost import Cost
from pgveil.accountant.estimates.coverage import describe_reliance, percent
from pgveil.accountant.estimates.notice import describe_threshold
from pgveil.accountant.mechanisms.calibration import Calibration, calibrate, is_gate, mechanism_name
from pgveil.accountant.mechanisms.noise import Laplace, Noise
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.engine.forecast import Forecast, forecast
from pgveil.engine.holds import Watch
from pgveil.engine.known_keys import key_domain
from pgveil.engine.source import Source
from pgveil.engine.statement import ExecutionPlan, PrivateStatement
from pgveil.model.domains import MAX_KNOWN_KEYS
from pgveil.model.reach import Reach
from pgveil.model.release import ReleaseSpec
from pgveil.rewriter.quoting import literal


async def explain(statement: PrivateStatement, plan: ExecutionPlan, source: Source, watch: Watch) -> str:
    """SQL that yields the explanation."""
    cost, calibrations = await source.ledger.quote(statement.analyst, plan.rho), {}
    async with statement.public_reader(source) as reader:
        foreseen = Forecast(cost.rho, bought=dict(plan.private))
        if statement.target and plan.private:
            async with watch.private():  # What an analyst holds would otherwise show when a hold began.
                foreseen = await forecast(statement, plan, source, reader)
        for input_id, bounded in plan.private.items():
            share = plan.share(bounded, cost)
            calibrations[input_id] = calibrate(
                bounded.spec, share, await key_domain(bounded, statement, reader, {})
            )
    return _as_rows(_lines(statement, plan, cost, calibrations, foreseen))


def explain_stream(sql: str) -> str:
    return _as_rows(["Cost: nothing", "Public, exact, streamed:", *_indented(sql)])


def _as_rows(lines: Iterable[str]) -> str:
    return f'SELECT pg_catalog.unnest(ARRAY[{", ".join(map(literal, lines))}]) AS "QUERY PLAN"'


def _lines(
    statement: PrivateStatement,
    plan: ExecutionPlan,
    cost: Cost,
    calibrations: Mapping[int, Calibration],
    foreseen: Forecast,
) -> Iterator[str]:
    yield f"Cost: {_cost(statement, plan, cost, foreseen)}"
    if statement.policy.budget_months and foreseen.bought:
        yield f"Periods: {_periods(reduce(or_, map(statement.reach, foreseen.bought.values())))}"
    if statement.target and plan.private:
        sampling = ", and noise under half of the sampling error" if statement.target.minds_sampling else ""
        yield f"Target: margins of {percent(statement.target.error)}{sampling}"
    for sql in plan.public.values():
        yield "Public, exact:"
        yield from _indented(sql)
    for input_id, bounded in plan.private.items():
        yield "Private:"
        is_negligible = bounded.spec.noise_level.is_negligible
        greatest = next((each for each in statement.query.reliances if each.input == input_id), None)
        if line := greatest and describe_reliance(greatest, is_noise_negligible=is_negligible):
            yield f"  {line}"
        yield from (f"  {line}" for line in foreseen.lines.get(input_id, ()))
        if bought := foreseen.bought.get(input_id):
            yield from _mechanisms(bounded.spec, calibrations[input_id], cost.rho)
            yield from _indented(bought.sql({}))


def _cost(statement: PrivateStatement, plan: ExecutionPlan, cost: Cost, foreseen: Forecast) -> str:
    if not foreseen.bought:
        return "nothing"
    if not statement.target:
        delta = f", delta {float(cost.delta):.3g}" if plan.thresholds and cost.delta else ""
        return f"epsilon {statement.epsilon:g} (rho {plan.rho:.4g}{delta})"
    if foreseen.most < cost.rho and not statement.policy.budget_months:  # Other periods may allow more.
        return f"at most rho {float(foreseen.most):.4g}, a lower ceiling since the budget is nearly spent"
    return f"at most epsilon {statement.epsilon:g} (rho {plan.rho:.4g}), and less if the target needs less"


def _periods(reach: Reach) -> str:
    if not reach.is_timed:
        return "every period pays, since it reads no table with a time"
    first = "the beginning" if reach.since == date.min else f"{reach.since:%Y-%m}"
    last = "the running period" if reach.until == date.max else f"{reach.until - timedelta(days=1):%Y-%m}"
    price = "four times" if reach.replaces else "four times if that is more than one period"
    others = ". Every other period pays once" if reach.charges_all else ""
    return f"from {first} to {last}. Each pays {price}{others}"


def _mechanisms(spec: ReleaseSpec, dearest: Calibration, rho: Fraction) -> Iterator[str]:
    """Bounds cost more on small tables than on large ones, so some shares are ranges."""
    cheapest = dearest
    for contribution in dearest.histograms:
        cheapest = cheapest.after_looks(spec, contribution, 1)

    def share(purpose: str, *extremes: Iterable[Noise]) -> str:
        shares = (float(100 * sum(noise.rho for noise in each) / rho) for each in extremes)
        return f"  {_range(shares)}% of the cost for {purpose}"

    if selection := dearest.selection:
        yield share("choosing groups: gaussian threshold", [selection.noise])
        if dearest.domain:
            yield "    Their keys are known, so the threshold only keeps empty groups from showing."
        if dearest.domain and not dearest.domain.is_complete:
            yield "    A group with another key needs more people."
        if selection.delta:
            yield f"    {describe_threshold(_fewest_people(spec, cheapest, selection), spec.max_groups)}"
        if selection.gates:
            yield "    Its totals can pass it too, so it needs more if its people add less than the bound."
    if dearest.calendars:
        yield share("finding the years in use: gaussian histogram", dearest.calendars)
    if dearest.withheld:
        yield share("counting the people whose groups are withheld: gaussian noise", [dearest.withheld])
    for contribution, looks in dearest.histograms.items():
        yield share(
            f"the bound on {spec.contributions[contribution].label}: gaussian histogram",
            cheapest.histograms[contribution],
            looks,
        )
    for measure, least, most in zip(spec.measures, dearest.measures, cheapest.measures, strict=True):
        labels = " and ".join(
            dict.fromkeys(spec.contributions[number].label for number in measure.contributions)
        )
        name, runs = mechanism_name(spec, measure), len(measure.contributions)
        if isinstance(least, Laplace) and isinstance(most, Laplace):
            name += f" at epsilon {_range(noise.split(runs).epsilon for noise in (least, most))}"
            if runs > 1:
                name += " each"
        yield share(f"{labels}: {name}", [least], [most])


def _fewest_people(spec: ReleaseSpec, calibration: Calibration, selection: Selection) -> float:
    sigmas = [
        noise.split(len(measure.contributions)).sigma
        for measure, noise in zip(spec.measures, calibration.measures, strict=True)
        if selection.gates and is_gate(spec, measure)
    ]
    if not calibration.domain:
        return min([selection.threshold, *map(selection.gate_level, sigmas)])
    keys = min(MAX_KNOWN_KEYS, prod(len(factor.rows) for factor in calibration.domain.factors))
    return min([selection.sigma, *sigmas]) * selection.hiding_sigmas(keys) + selection.min_group_size - 1


def _range(ends: Iterable[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in ends))


def _indented(sql: str) -> Iterator[str]:
    depth = 1
    for line in sql.split("\n"):
        if line.startswith(")"):
            depth -= 1
        yield "  " * depth + line
        if line.endswith("("):
            depth += 1
