"""The SQL that reads private rows: per-person totals, scaled to a norm of at most 1, summed by group.

It has four steps. `per_person` totals each person's rows in each group. `cells` pools people whose norms
are alike. `scaled` divides each pool by its cell's edge. The last step gives one row for each group that
passes the HAVING, and one more with the census of everyone.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import log
from typing import Any

from pgveil.model.errors import Unsupported
from pgveil.model.release import UNIT, ZERO_CELL, ExactGroup, ExactTotals, ReleaseSpec, Resolution, edge
from pgveil.rewriter.guards import MAX_STRING_BYTES, when
from pgveil.rewriter.measures import MAX_MEASURE_DIGITS, Decomposition, Total
from pgveil.rewriter.plan import Expr, Release, Values
from pgveil.rewriter.precision import precision
from pgveil.rewriter.render import Renderer, printed
from pgveil.rewriter.types import FLOATS, STRINGS

# Without it, float error could lift a norm of exactly 2 into the next cell. SENSITIVITY allows for it.
_EDGE_SLACK = 1e-9


@dataclass(frozen=True, slots=True)
class BoundedQuery:
    sql: str
    spec: ReleaseSpec

    def totals(self, records: Iterable[Iterable[Any]]) -> ExactTotals:
        groups, census = [], Counter[tuple[int, int]]()
        for key, weight, cells, *entries in records:
            if key is not None:
                groups.append(ExactGroup(key, weight, [each or () for each in entries]))
            for part, cell, people in cells or ():
                census[part, cell] += people
        return ExactTotals(groups, census)


def bound(release: Release, values: Values, min_group_size: int, resolution: Resolution) -> BoundedQuery:
    decomposition = Decomposition(release, values, min_group_size, resolution)
    writer = _Writer(release, decomposition.totals, decomposition.spec, values)
    return BoundedQuery(writer.sql(), decomposition.spec)


def _select(columns: Iterable[str], source: str, group_by: Sequence[str] = ()) -> str:
    return f"SELECT {', '.join(columns)}\n{source}" + (
        f"\nGROUP BY {', '.join(group_by)}" if group_by else ""
    )


def _nested(sql: str) -> str:
    return f"(\n{sql}\n)"


def _from(sql: str, alias: str) -> str:
    return f"FROM {_nested(sql)} {alias}"


class _Writer:
    def __init__(self, release: Release, totals: Sequence[Total], spec: ReleaseSpec, values: Values) -> None:
        self._release, self._totals, self._spec, self._values = release, totals, spec, values
        self._render = Renderer(values, guarded=True)
        self._keys = {f"key{at}": key for at, key in enumerate(release.aggregation.keys or ())}
        self._inputs = {value: f"value{at}" for at, total in enumerate(totals) if (value := total.value)}
        self._learned = [at for at, part in enumerate(spec.parts) if part.grid]
        self._several_groups = spec.max_groups > 1

    def sql(self) -> str:
        steps = f"WITH cells AS MATERIALIZED {_nested(self._cells())}, scaled AS {_nested(self._scaled())}"
        return "\n".join([steps, self._groups(), *(["UNION ALL", self._census()] if self._learned else [])])

    def _rows(self) -> str:
        person = self._release.owner.person
        columns = [f"{self._render.expression(person)} AS person"] if person else []
        columns += [f"{self._groupable(key)} AS {name}" for name, key in self._keys.items()]
        columns += [f"{self._render.expression(value)} AS {name}" for value, name in self._inputs.items()]
        rows = _select(columns, self._render.relation(self._release.aggregation.rows))
        if self._several_groups:
            # One parallel sort serves both the grouping and the window, and beats hashing so many pairs.
            rows += f"\nORDER BY person, {', '.join(self._keys)} OFFSET 0"
        return _from(rows, "owned_rows")

    def _per_person(self) -> str:
        one_row, columns = self._release.owner.one_row_each, []
        for at, total in enumerate(self._totals):
            value = self._inputs[total.value] if total.value else "*"
            if one_row:
                sql = value if total.function == "sum" else f"num_nonnulls({value})" if total.value else "1"
            else:
                sql = (
                    f"LEAST(count({value}), 1)"
                    if total.function == "people"
                    else f"{total.function}({value})"
                )
            columns.append(f"{sql} AS part{at}")
        group_by = [] if one_row else ["person", *self._keys]
        return _from(_select([*(group_by or self._keys), *columns], self._rows(), group_by), "per_person")

    def _norms(self) -> str:
        """Each person's squared norms, over all their groups, whether or not those pass the HAVING."""
        columns = [*self._keys, *(f"part{at}" for at in range(len(self._totals)))]
        if not self._several_groups:
            norms = [f"{self._square(at)} AS norm{at}" for at in self._learned]
            return _from(_select([*columns, "1 AS groups", *norms], self._per_person()), "norms")
        norms = [f"sum({self._square(at)}) OVER person AS norm{at}" for at in self._learned]
        select = _select([*columns, "count(*) OVER person AS groups", *norms], self._per_person())
        # The order fixes how the float sum rounds, so that no one else's rows can.
        frame = f"ORDER BY {', '.join(self._keys)} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
        select += f"\nWINDOW person AS (PARTITION BY person {frame})"
        return f"{_from(select, 'norms')}\nWHERE groups <= {self._spec.max_groups}"

    def _square(self, at: int) -> str:
        total = self._totals[at]
        scale = precision(total.value, self._values).scale if total.function == "sum" and total.value else 0
        if scale is None or scale > MAX_MEASURE_DIGITS:  # It could underflow a float8.
            return f"GREATEST(abs(part{at}), 1e-{MAX_MEASURE_DIGITS})::float8 ^ 2"
        return f"part{at}::float8 ^ 2"

    def _cells(self) -> str:
        lowest, per_log = f"'{edge(ZERO_CELL) ** 2!r}'::float8", 1 / log(2)
        cells = [
            f"ceil(ln(GREATEST(norm{at}, {lowest})) * {per_log!r} - {_EDGE_SLACK})::int AS cell{at}"
            for at in self._learned
        ]
        sums = [f"sum(part{at}) AS part{at}" for at in range(len(self._totals))]
        group_by = [*self._keys, "groups", *(f"cell{at}" for at in self._learned)]
        return _select([*self._keys, "groups", *cells, "count(*) AS people", *sums], self._norms(), group_by)

    def _scaled(self) -> str:
        weight = f"floor({UNIT} * LEAST(1, {self._spec.spread} / sqrt(groups::float8)))::int8"
        columns = ["NULL::int AS measure", "people", f"people * {weight} AS weight", "NULL::int8[] AS entry"]
        selects = [_select([*self._keys, *columns], "FROM cells")]
        for number, measure in enumerate(self._spec.measures):
            cells = [f"cell{at}" if at in self._learned else "0" for at in measure.parts]
            totals = [
                f"round(COALESCE(sum(part{at}), 0) * ({UNIT} * 2 ^ ({cell} / -2::float8))::numeric)::int8"
                for at, cell in zip(measure.parts, cells, strict=True)
            ]
            entry = f"ARRAY[{', '.join([*cells, *totals])}]"
            group_by = [*self._keys, *(cell for cell in cells if cell != "0")]
            selects.append(_select([*self._keys, str(number), "0", "0", entry], "FROM cells", group_by))
        return "\nUNION ALL\n".join(selects)

    def _groups(self) -> str:
        keys = ", ".join(printed(self._normalised(key, name)) for name, key in self._keys.items())
        entries = [
            f"array_agg(entry) FILTER (WHERE measure = {at})" for at in range(len(self._spec.measures))
        ]
        columns = [f"ARRAY[{keys}]::bytea[]", "sum(weight)::int8", "NULL::int8[]", *entries]
        having = f"\nHAVING sum(people) >= {self._spec.min_group_size}" if self._spec.min_group_size else ""
        return _select(columns, "FROM scaled", list(self._keys)) + having

    def _census(self) -> str:
        """Someone in t groups has been counted t times."""
        counts = [
            _select(
                [f"ARRAY[{at}, cell{at}, sum(people)::int8 / groups]"], "FROM cells", [f"cell{at}", "groups"]
            )
            for at in self._learned
        ]
        census = "ARRAY" + _nested("\nUNION ALL\n".join(counts))
        return "SELECT " + ", ".join(["NULL", "NULL", census, *["NULL"] * len(self._spec.measures)])

    def _groupable(self, key: Expr) -> str:
        sql = self._render.expression(key)
        if key.type.kind in ("opaque", "interval"):
            raise Unsupported(
                f"grouping private rows by a value of type {key.type.name} is not supported",
                hint="Group by a number, text or date made from it. Its spelling could single someone out.",
            )
        short = when(f"octet_length({sql}) <= {MAX_STRING_BYTES}", sql)
        # Deterministic collations agree on equality, and this one sorts fastest.
        return f'{short} COLLATE "C"' if key.type.kind in STRINGS else sql

    def _normalised(self, key: Expr, name: str) -> str:
        """A group's key is one member's spelling of it, such as 1.00 or -0, until it is made the same."""
        if key.type.kind == "numeric" and precision(key, self._values).scale is None:
            return f"trim_scale({name})"
        if key.type.kind in FLOATS:
            return f"{name} + 0::{key.type.kind}"
        return f"{name}::text" if key.type.kind == "bpchar" else name
