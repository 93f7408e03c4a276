"""The SQL that reads private rows: per-person totals, scaled to a norm of at most 1, summed by group.

`norms` has a row for each person and group. `cells` pools people whose norms are alike. `scaled` divides
each pool by its cell's edge. The last step gives one row for each group that passes the HAVING, and one
more with the census of everyone.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import log
from typing import Any

from pgveil.model.policy import Name, Table
from pgveil.model.release import (
    UNIT,
    ZERO_CELL,
    DistinctValues,
    ExactGroup,
    ExactTotals,
    Measure,
    Quantiles,
    ReleaseSpec,
    Resolution,
    Row,
    Totals,
    edge,
)
from pgveil.rewriter.bounded.measures import Decomposition
from pgveil.rewriter.bounded.per_person import PerPerson, nested, select
from pgveil.rewriter.plan import Release, Scan, Values, nodes
from pgveil.rewriter.render import Renderer, printed
from pgveil.rewriter.safety.harden import harden

# Without it, float error could lift a norm of exactly 2 into the next cell. SENSITIVITY allows for it.
_EDGE_SLACK = 1e-9


class BoundedQuery:
    def __init__(
        self,
        release: Release,
        values: Values,
        min_group_size: int,
        resolution: Resolution,
        tables: Mapping[Name, Table],
        zone: str,
    ) -> None:
        self.release, self._values = release, values
        self.hardened = harden(release, values, tables, zone)
        self.sharded = any(tables[node.table].sharded for node in nodes(release) if isinstance(node, Scan))
        decomposition = Decomposition(self.hardened, values, min_group_size, resolution)
        self.spec, self.parts = decomposition.spec, decomposition.totals
        self.sql({})  # Whatever it refuses, it must refuse before the charge.

    def sql(self, inputs: Mapping[int, Sequence[Row]]) -> str:
        render = Renderer(self._values, guarded=True, inputs=inputs)
        people = PerPerson(self.hardened, self.parts, self.spec, render, self.sharded)
        return _Writer(people, self.spec, render).sql()

    def totals(self, records: Iterable[Iterable[Any]]) -> ExactTotals:
        groups, census = [], Counter[tuple[int, int]]()
        for key, weight, cells, *entries in records:
            if key is not None:
                groups.append(ExactGroup(key, weight, [each or () for each in entries]))
            for part, cell, people in cells or ():
                census[part, cell] += people
        return ExactTotals(groups, census)


def _cell(norm: str) -> str:
    return f"ceil(ln(GREATEST({norm}, {_float(edge(ZERO_CELL))})) * {2 / log(2)!r} - {_EDGE_SLACK})::int"


def _float(number: float) -> str:
    return f"'{number!r}'::float8"


class _Writer:
    def __init__(self, people: PerPerson, spec: ReleaseSpec, render: Renderer) -> None:
        self._people, self._spec, self._render = people, spec, render
        self._keys, self._totals = list(people.keys), people.totals
        self._learned = [at for at, part in enumerate(spec.parts) if part.grid]
        # The others are at most their bound by now: proven to be, or scaled down to it.
        self._celled = [at for at in people.normed if at in self._learned or not self._factor(at)]

    def sql(self) -> str:
        reread = any(total.keeps_values for total in self._totals)
        steps = [
            f"norms AS {'' if reread else 'NOT '}MATERIALIZED {nested(self._people.sql())}",
            f"cells AS MATERIALIZED {nested(self._cells())}",
            f"scaled AS {nested(self._scaled())}",
        ]
        return "\n".join(
            [
                f"WITH {', '.join([*self._render.ctes(), *steps])}",
                self._groups(),
                *(["UNION ALL", self._census()] if self._learned else []),
            ]
        )

    def _factor(self, at: int) -> str | None:
        """What brings a person within the stated bounds of a part's measure."""
        stated = self._totals[at].scaled_with
        norms = [f"norm{self._totals.index(replace(each, scaled_with=stated))}" for each in stated]
        if stated and stated[0].position is not None:
            squares = " + ".join(f"COALESCE({norm}, 0) ^ 2" for norm in norms)
            norms, stated = [f"sqrt({squares})"], stated[:1]
        ratios = [
            f"{_float(each.bound or 1)} / GREATEST({norm}, 1e-35)"
            for each, norm in zip(stated, norms, strict=True)
        ]
        return f"LEAST(1, {', '.join(ratios)})" if ratios else None

    def _cell_of(self, at: int, times: str = "") -> str:
        if at not in self._celled:
            return "0"
        factor, unit = self._factor(at), self._spec.parts[at].bound
        times += f" * {factor}" if factor else f" / {_float(unit)}" if unit != 1 else ""
        return _cell(f"norm{at}{times}")

    def _cells(self) -> str:
        group_by = [*self._keys, *self._people.secrets, "groups"]
        cells = [f"{self._cell_of(at)} AS cell{at}" for at in self._celled]
        factors = [
            f" * {factor}::numeric" if (factor := self._factor(at)) else "" for at in range(len(self._totals))
        ]
        sums = [f"sum(part{at}{factor}) AS part{at}" for at, factor in enumerate(factors)]
        clamped = [each.parts[0] for each in self._spec.measures if isinstance(each, Totals) and each.clamped]
        signs = [f"count(*) - 2 * count(*) FILTER (WHERE part{at} < 0) AS signs{at}" for at in clamped]
        columns = [*group_by, *cells, "count(*) AS people", *sums, *signs]
        return select(columns, "FROM norms", [*group_by, *(f"cell{at}" for at in self._celled)])

    def _scaled(self) -> str:
        """Each row is a weight, an entry of a measure, or the weight that a sensitive value has."""
        weight = (
            f"people * floor({UNIT} * LEAST(1, {self._spec.resolution.spread} / sqrt(groups::float8)))::int8"
        )
        selects = [
            select(
                [
                    *self._keys,
                    "NULL::int AS measure",
                    "people",
                    f"{weight} AS weight",
                    "NULL::int8[] AS entry",
                ],
                "FROM cells",
            )
        ]
        for number, measure in enumerate(self._spec.measures):
            entry, source, group_by = self._entries(measure)
            columns = [*self._keys, str(number), "0", "0", f"ARRAY[{', '.join(entry)}]"]
            selects.append(select(columns, source, [*self._keys, *group_by]))
        for number, (secret, diversity) in enumerate(self._people.secrets.items()):
            place = f"row_number() OVER (PARTITION BY {', '.join(self._keys)} ORDER BY sum({weight}) DESC)"
            columns = [
                *self._keys,
                str(-1 - number),
                "0",
                f"CASE WHEN {place} >= {diversity} THEN sum({weight}) END",
                "NULL",
            ]
            selects.append(select(columns, f"FROM cells WHERE {secret} IS NOT NULL", [*self._keys, secret]))
        return "\nUNION ALL\n".join(selects)

    def _entries(self, measure: Measure) -> tuple[list[str], str, list[str]]:
        """An entry's numbers, what they are read from, and what they are grouped by."""
        at = measure.parts[0]
        if isinstance(measure, Quantiles):
            values = select(
                [*self._keys, f"{self._cell_of(at)} AS cell", f"unnest(values{at}) AS bucket"], "FROM norms"
            )
            return (
                ["cell", "count(*)", "bucket"],
                f"FROM {nested(values)} v",
                ["cell", "bucket"],
            )
        if isinstance(measure, DistinctValues):
            # Under a bound, each person keeps the first of their values. The start varies, to avoid overlap.
            place = f"(n + abs(start % part{at})) % part{at} + 1"
            first_kept = f"min({self._cell_of(at, f' * (({place})::float8 / part{at})')}) AS cell"
            source = (
                f"FROM norms, hash_array(values{at}) start, unnest(values{at}) WITH ORDINALITY v(value, n)"
            )
            return (
                ["cell", "count(*)"],
                f"FROM {nested(select([*self._keys, first_kept], source, [*self._keys, 'value']))} v",
                ["cell"],
            )
        cells = [f"cell{at}" if at in self._celled else "0" for at in measure.parts]
        totals = [
            self._in_units(f"COALESCE(sum(part{at}), 0)", at, cell)
            for at, cell in zip(measure.parts, cells, strict=True)
        ]
        signs = [f"sum(signs{at})::int8"] * (isinstance(measure, Totals) and measure.clamped)
        return [*cells, *totals, *signs], "FROM cells", [cell for cell in cells if cell != "0"]

    def _in_units(self, total: str, at: int, cell: str) -> str:
        per_unit = f"{_float(UNIT / self._spec.parts[at].bound)} * 2 ^ ({cell} / -2::float8)"
        return f"round({total} * ({per_unit})::numeric)::int8"

    def _groups(self) -> str:
        k, keys = self._spec.min_group_size, ", ".join(map(printed, self._people.shown_keys()))
        # What is left of a group's weight without the commonest sensitive values. See docs/guarantee.md.
        rests = [
            f"COALESCE(sum(weight) FILTER (WHERE measure = {-1 - at}), 0)"
            for at in range(len(self._people.secrets))
        ]
        weights = [
            "sum(weight) FILTER (WHERE measure IS NULL)",
            *(f"{rest} + {((k or 1) - 1) * UNIT}" for rest in rests),
        ]
        entries = [
            f"array_agg(entry) FILTER (WHERE measure = {at})" for at in range(len(self._spec.measures))
        ]
        columns = [f"ARRAY[{keys}]::bytea[]", f"LEAST({', '.join(weights)})::int8", "NULL::int8[]", *entries]
        having = (
            " AND ".join([f"\nHAVING sum(people) >= {k}", *(f"{rest} > 0" for rest in rests)]) if k else ""
        )
        # Conditions that read no row are tested first, and these run each public CTE to its end.
        forced = " AND ".join(
            f"(SELECT count(*) FROM {name}) >= 0" for name in self._render.up_front.values()
        )
        return (
            select(columns, f"FROM scaled WHERE {forced}" if forced else "FROM scaled", self._keys) + having
        )

    def _census(self) -> str:
        """Someone in t groups has been counted t times."""
        counts = [
            select(
                [f"ARRAY[{at}, cell{at}, sum(people)::int8 / groups]"], "FROM cells", [f"cell{at}", "groups"]
            )
            for at in self._learned
        ]
        census = "ARRAY" + nested("\nUNION ALL\n".join(counts))
        return "SELECT " + ", ".join(["NULL", "NULL", census, *["NULL"] * len(self._spec.measures)])
