"""EXPLAIN of a query on declared tables. It is free, and reads no data."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

from pgveil.accountant.cost import Cost
from pgveil.accountant.estimates.coverage import describe_reliance
from pgveil.accountant.estimates.notice import describe_threshold
from pgveil.accountant.mechanisms.calibration import Calibration, calibrate, mechanism_name
from pgveil.accountant.mechanisms.noise import Laplace, Noise
from pgveil.engine.statement import ExecutionPlan, PrivateStatement
from pgveil.model.release import ReleaseSpec
from pgveil.rewriter.quoting import literal


def explain(statement: PrivateStatement, plan: ExecutionPlan, cost: Cost) -> str:
    """SQL that yields the explanation. `cost` is what the statement would be charged now."""
    lines = ", ".join(map(literal, _lines(statement, plan, cost)))
    return f'SELECT pg_catalog.unnest(ARRAY[{lines}]) AS "QUERY PLAN"'


def _lines(statement: PrivateStatement, plan: ExecutionPlan, cost: Cost) -> Iterator[str]:
    delta = f", delta {float(cost.delta):.3g}" if plan.thresholds and cost.delta else ""
    yield (
        f"Cost: epsilon {statement.epsilon:g} (rho {plan.rho:.4g}{delta})"
        if plan.private
        else "Cost: nothing"
    )
    for sql in plan.public.values():
        yield "Public, exact:"
        yield from _indented(sql)
    for input_id, bounded in plan.private.items():
        yield "Private:"
        is_negligible = bounded.spec.noise_level.is_negligible
        greatest = next((each for each in statement.query.reliances if each.input == input_id), None)
        if line := greatest and describe_reliance(greatest, is_noise_negligible=is_negligible):
            yield f"  {line}"
        yield from _mechanisms(bounded.spec, calibrate(bounded.spec, plan.share(bounded, cost)), cost.rho)
        yield from _indented(bounded.sql({}))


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
        if selection.delta:
            yield f"    {describe_threshold(selection.threshold, spec.max_groups)}"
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
