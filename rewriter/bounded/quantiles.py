"""The bounded SQL's part in quantiles, min and max."""

from pgveil.model.errors import ClientError
from pgveil.model.grid import COARSE_BITS, MOST_PEOPLE_BEYOND, Axis, Grid
from pgveil.model.release import UNIT, Estimator, Measured, Quantile, Quantiles, QuantileTarget
from pgveil.rewriter.bounded.builder import SpecBuilder
from pgveil.rewriter.bounded.kept import Kept
from pgveil.rewriter.bounded.per_person import nested, select
from pgveil.rewriter.bounded.totals import MAX_MEASURE_DIGITS, PersonTotal, TotalKind, declared_range
from pgveil.rewriter.plan import AggregateKind, Expr, OutputAggregate, Values, written
from pgveil.rewriter.scalar.guards import strictly_between
from pgveil.rewriter.scalar.precision import precision
from pgveil.rewriter.types import FLOAT8, FLOATS, INTEGERS, MOMENTS

_PERCENTILES = (AggregateKind.PERCENTILE_CONT, AggregateKind.PERCENTILE_DISC)

_LARGEST = 10.0**MAX_MEASURE_DIGITS
_MOST_DECIMALS = 15  # Of a decimal grid. Beyond that a float8 cannot keep to it.
# Since 2000: what PostgreSQL's types hold, but for the last few thousand years of a timestamp.
_FIRST_DAY, _LAST_DAY, _LAST_SECOND = -2_451_545, 2_145_031_948, 9e12
_SECONDS_TO_2000 = 946_684_800


def decompose(aggregate: OutputAggregate, builder: SpecBuilder) -> Estimator:
    (value,), target, bound = (
        aggregate.arguments,
        _target(aggregate, builder),
        builder.stated_bound(aggregate, 0),
    )
    family = [
        each
        for each in builder.release.aggregates
        if each.kind in _PERCENTILES and each.arguments == (value,)
    ]
    is_extreme = target.fraction == 0
    grid = _grid(value, builder.values, is_fine=is_extreme or builder.noise_level.is_negligible)
    units = _in_units(value, grid, builder.values)
    targets: tuple[QuantileTarget, ...]
    if is_extreme:
        kind = TotalKind.GREATEST if target.descending else TotalKind.LEAST
        total, targets = PersonTotal(kind, units, aggregate.label, bound=1), (target,)
    else:
        total = builder.count(units, f"the values in {aggregate.label}", TotalKind.VALUES, bound)
        asked = (_target(each, builder) for each in family if each.bounds == aggregate.bounds)
        targets = tuple(dict.fromkeys(each for each in asked if each.fraction))
    measure = builder.measure(Quantiles((builder.contribution(total),), targets, grid))
    decimals = (
        None if aggregate.kind is AggregateKind.PERCENTILE_CONT else precision(value, builder.values).scale
    )
    return Quantile(
        Measured(measure, targets.index(target)), decimals, builder.release.aggregates.index(family[0])
    )


def _target(aggregate: OutputAggregate, builder: SpecBuilder) -> QuantileTarget:
    """A minimum or maximum, however it is asked for, has the fraction 0."""
    fraction = builder.number(aggregate.parameters[0])
    if not 0 <= fraction <= 1:
        raise ClientError(f"percentile value {fraction:g} is not between 0 and 1", sqlstate="22003")
    if fraction in (0, 1):
        return QuantileTarget(0, interpolate=False, descending=aggregate.descending != (fraction == 1))
    return QuantileTarget(fraction, aggregate.kind is AggregateKind.PERCENTILE_CONT, aggregate.descending)


def _grid(value: Expr, values: Values, *, is_fine: bool) -> Grid:
    if value.type.kind == "date":
        return Grid(Axis.DAYS, _FIRST_DAY, _LAST_DAY, 0, is_fine)
    if value.type.kind in MOMENTS:
        return Grid(Axis.SECONDS, _FIRST_DAY * 86400, _LAST_SECOND, 6, is_fine)
    if value.type.kind == "interval":  # In seconds.
        return Grid(Axis.NUMBERS, -_LAST_SECOND, _LAST_SECOND, 6 if is_fine else None, is_fine)
    scale = precision(value, values).scale
    decimals = scale if scale is not None and scale <= _MOST_DECIMALS else None
    return Grid(Axis.NUMBERS, *(declared_range(value) or (-_LARGEST, _LARGEST)), decimals, is_fine)


def _in_units(value: Expr, grid: Grid, values: Values) -> Expr:
    """A float8. A number that is NaN, infinite or out of range is NULL, but a time may be infinite."""
    kind, digits, limit = value.type.kind, precision(value, values).digits, f"1e{MAX_MEASURE_DIGITS}"
    if kind == "date":  # Subtracting an infinite date fails, and so does casting a far one.
        sql = "CASE WHEN isfinite({0}) THEN ({0} - date '2000-01-01')::float8 "
        sql += (
            "WHEN {0} > date '2000-01-01' THEN 'Infinity' WHEN {0} < date '2000-01-01' THEN '-Infinity' END"
        )
    elif kind in MOMENTS:
        sql = f"(date_part('epoch', {{0}}) - {_SECONDS_TO_2000})"
    elif kind == "interval":
        sql = strictly_between("date_part('epoch', {0})", f"-{limit}", limit)
    elif kind in INTEGERS:
        sql = "{0}::float8"
    elif kind in FLOATS:
        sql = strictly_between("{0}::float8", f"-{limit}", limit)
    elif digits is not None and digits <= MAX_MEASURE_DIGITS and grid.decimals is not None:
        sql = "NULLIF({0}::float8, 'NaN')"
    else:  # A numeric that is too near 0 fails as a float8 too.
        sql = f"round({strictly_between('{0}', f'-{limit}', limit)}, {2 * MAX_MEASURE_DIGITS})::float8"
    return written("units", f"{sql} * '{grid.units_in_one!r}'::float8", (value,), FLOAT8)


def entries(measure: Quantiles, kept: Kept) -> tuple[list[str], str, list[str]]:
    """An entry's numbers, what they are read from, and what they are grouped by."""
    if measure.is_extreme:
        source = _ends(kept, is_max=measure.targets[0].descending)
        return ["0", "sum(weight)", _bits("value")], f"FROM {nested(source)} v", ["value"]
    values = select(
        [*kept.keys, f"{kept.bin_of('')} AS bin", f"unnest(values{kept.at}) AS value"], "FROM norms"
    )
    pooled = _pooled("value", measure.grid)
    return ["bin", "count(*)", _bits(pooled)], f"FROM {nested(values)} v", ["bin", pooled]


def _pooled(value: str, grid: Grid) -> str:
    """The nearest value of the grid, so that there are fewer entries."""
    if grid.is_fine:
        return value
    if grid.axis is not Axis.NUMBERS:
        return f"round({value})"
    spread = f"{value} * {2 ** (52 - COARSE_BITS) + 1}::float8"  # Veltkamp's split keeps the leading bits.
    return f"({spread} - ({spread} - {value}))"


def _ends(kept: Kept, *, is_max: bool) -> str:
    """People's own extremes. Those that no search counts as far as are pooled at the other end."""
    value, order, far_end = f"values{kept.at}", *(("DESC", "-Infinity") if is_max else ("ASC", "Infinity"))
    partition = f"PARTITION BY {', '.join(kept.keys)} " if kept.keys else ""
    # Rows that tie in the order are alike, so it does not matter which comes first.
    window = f"{partition}ORDER BY {value} {order}"
    if kept.spec.max_groups == 1:
        weight, is_near = str(UNIT), f"row_number() OVER ({window} ROWS CURRENT ROW) <= {MOST_PEOPLE_BEYOND}"
    else:
        weight = f"floor({UNIT} * LEAST(1, {kept.spec.noise_level.weight_norm} / sqrt(groups::float8)))::int"
        before = f"sum({weight}) OVER ({window}, groups ROWS UNBOUNDED PRECEDING) - {weight}"
        is_near = f"{before} < {MOST_PEOPLE_BEYOND * UNIT}"
    near = f"CASE WHEN {is_near} THEN {value} ELSE '{far_end}' END AS value"
    return select([*kept.keys, near, f"{weight} AS weight"], f"FROM norms WHERE {value} IS NOT NULL")


def _bits(value: str) -> str:
    """Adding 0 turns -0 into 0, either of which could stand for both."""
    return f"('x' || encode(float8send({value} + 0), 'hex'))::bit(64)::int8"
