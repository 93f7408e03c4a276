"""The SQL that reads private rows: per-person totals, scaled to a norm of at most 1, summed by group.

`norms` has a row for each person and group. `bins` pools people whose norms are alike. `scaled` divides
each pool by its bin's edge. The last step gives one row for each group that passes the HAVING, and one
more with the histogram of everyone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import log
from typing import Any, NamedTuple, assert_never

from pgveil.model.exact import (
    BinTotals,
    BucketCount,
    ExactGroup,
    ExactSlices,
    ExactTotals,
    KeptValues,
    Profile,
)
from pgveil.model.policy import Name, Table
from pgveil.model.release import (
    UNIT,
    ZERO_BIN,
    DistinctValues,
    Measure,
    Measured,
    Mode,
    NoiseLevel,
    Quantiles,
    ReleaseSpec,
    Row,
    Thresholded,
    Totals,
    Ungrouped,
    bin_edge,
)
from pgveil.rewriter.bounded import distinct, quantiles
from pgveil.rewriter.bounded.kept import Kept
from pgveil.rewriter.bounded.measures import Decomposition
from pgveil.rewriter.bounded.per_person import PerPerson, nested, select
from pgveil.rewriter.bounded.profiles import counts_followed, ratio_and_angle
from pgveil.rewriter.plan import Release, Scan, Values
from pgveil.rewriter.render import Renderer, printed
from pgveil.rewriter.safety.harden import harden
from pgveil.rewriter.trees import nodes

# Without it, float error could lift a norm of exactly 2 into the next bin. SENSITIVITY allows for it.
_EDGE_SLACK = 1e-9

_UNION = "\nUNION ALL\n"
_SHARE = f"people * ({UNIT} / groups)"


class _Slices(NamedTuple):
    keys: int
    min_group_size: int


class BoundedQuery:
    def __init__(
        self,
        release: Release,
        values: Values,
        min_group_size: int,
        noise_level: NoiseLevel,
        tables: Mapping[Name, Table],
        zone: str,
        slicing: int = 0,
    ) -> None:
        """The first `slicing` keys, if any, are of the person. The very first says who is asked about."""
        self.release, self.values = release, values
        self._slices = _Slices(slicing, min_group_size) if slicing else None
        self.hardened = harden(release, values, tables, zone)
        self.sharded = any(tables[node.table].sharded for node in nodes(release) if isinstance(node, Scan))
        one_slice = replace(self.hardened, keys=(self.hardened.keys or ())[slicing:] or None)
        decomposition = Decomposition(one_slice, values, min_group_size, noise_level)
        self.spec, self.contributions = decomposition.spec, decomposition.totals
        self._without_inputs = self._written({})  # Whatever it refuses, it must refuse before the charge.

    def sql(self, inputs: Mapping[int, Sequence[Row]]) -> str:
        return self._written(inputs) if inputs else self._without_inputs

    def _written(self, inputs: Mapping[int, Sequence[Row]]) -> str:
        render = Renderer(self.values, guarded=True, inputs=inputs)
        writer = self._writer(self.hardened, render, sharded=self.sharded)
        return writer.sql(writer.steps_to_bins())

    def steps_to_bins(self, part: Release, render: Renderer) -> list[str]:
        """CTEs that end in `bins`, for a part of the people. Those of `render` must come before them."""
        return self._writer(part, render, sharded=False).steps_to_bins()

    def sql_from_bins(self, bins: str) -> str:
        """The rest of `sql`, over a query that gives the bins of every part. Requires: no values are kept."""
        writer = self._writer(self.hardened, render := Renderer(self.values, guarded=True), sharded=False)
        render.up_front.clear()  # The parts have computed them.
        return writer.sql([f"bins AS MATERIALIZED {nested(bins)}"])

    def _writer(self, release: Release, render: Renderer, *, sharded: bool) -> "_Writer":
        people = PerPerson(release, self.contributions, self.spec, render, sharded)
        return _Writer(people, self.spec, render, self._slices)

    def slices(self, records: Iterable[Iterable[Any]]) -> ExactSlices:
        """As `totals`, for each slice apart."""
        if not self._slices:
            return ExactSlices(self.totals(records))
        width, by_slice, other_people = self._slices.keys, defaultdict[Row, list[Sequence[Any]]](list), 0
        for key, weight, share, *rest in records:
            if key is None:
                other_people = share or 0
            else:
                own_key = None if weight is None else key[width:]
                by_slice[tuple(key[:width])].append([own_key, weight, share, *rest])
        asked = self.totals(by_slice.pop((b"t", *[None] * (width - 1)), ()))
        others = {tuple(key[1:]): self.totals(rows) for key, rows in by_slice.items()}
        return ExactSlices(asked, others, other_people)

    def totals(self, records: Iterable[Iterable[Any]]) -> ExactTotals:
        """Give names to what the SQL returned."""
        groups, histograms, everyone = [], defaultdict[int, Counter[int]](Counter), 0
        profiles = {at: Counter[Profile]() for at in counts_followed(self.spec)}
        for key, weight, share, histogram, *entries in records:
            if key is None:
                everyone += share or 0
            else:
                groups.append(self._group(key, weight or 0, share or 0, entries))  # A sum of no rows is NULL.
            for contribution, bin, people, *profile in histogram or ():
                histograms[contribution][bin] += people
                if contribution in profiles:
                    profiles[contribution][Profile(bin, *profile)] += people
        if isinstance(self.spec.selection, Ungrouped):
            groups = groups or [self._group((), 0, 0, [None] * len(self.spec.measures))]
            everyone = groups[0].share or 0
        negatives = {~number: histograms.pop(number) for number in list(histograms) if number < 0}
        return ExactTotals(groups, histograms, everyone, negatives, profiles)

    def _group(
        self, key: Row, weight: int, share: int, entries: Sequence[Sequence[Sequence[int]] | None]
    ) -> ExactGroup:
        """Each entry's numbers stand in the order in which `_Writer._entries` puts them."""
        totals, kept_values, buckets = {}, {}, {}
        for number, (measure, found) in enumerate(zip(self.spec.measures, entries, strict=True)):
            width, rows = len(measure.contributions), found or ()
            match measure:
                case Totals(follows=Measured()):
                    totals[number] = [
                        BinTotals([bin], [total], signs[0] if signs else None, Profile(bin, *profile), count)
                        for (bin, total, *signs), (count, *profile) in ((row[:-4], row[-4:]) for row in rows)
                    ]
                case Totals(clamped=True):
                    totals[number] = [BinTotals([bin], [total], signs) for bin, total, signs in rows]
                case Totals() | Mode():
                    totals[number] = [BinTotals(row[:width], row[width:]) for row in rows]
                case DistinctValues():
                    kept_values[number] = [KeptValues(*row) for row in rows]
                case Quantiles():
                    buckets[number] = [BucketCount(*row) for row in rows]
                case _:
                    assert_never(measure)
        return ExactGroup(tuple(key), weight, totals, kept_values, buckets, share)


def _bin(norm: str) -> str:
    return f"ceil(ln(GREATEST({norm}, {_float(bin_edge(ZERO_BIN))})) * {2 / log(2)!r} - {_EDGE_SLACK})::int"


def _float(number: float) -> str:
    return f"'{number!r}'::float8"


def _enough_people(slices: _Slices) -> str:
    """The slice that is asked about is named by the statement, and so has no key to hide."""
    return f"\nHAVING sum(people) >= {slices.min_group_size} OR key0"


class _Writer:
    def __init__(
        self, people: PerPerson, spec: ReleaseSpec, render: Renderer, slices: _Slices | None
    ) -> None:
        self._people, self._spec, self._render, self._slices = people, spec, render, slices
        self._keys, self._totals = list(people.keys), people.totals
        self._learned = [at for at, contribution in enumerate(spec.contributions) if contribution.grid]
        self._centred = [
            each.contributions[0] for each in spec.measures if isinstance(each, Totals) and each.counted_by
        ]
        self._followed = counts_followed(spec)
        # The others are at most their bound by now: proven to be, or scaled down to it.
        self._binned = [at for at in people.normed if at in self._learned or not self._factor(at)]

    def steps_to_bins(self) -> list[str]:
        reread = any(total.keeps_values for total in self._totals)
        return [
            f"norms AS {'' if reread else 'NOT '}MATERIALIZED {nested(self._people.sql())}",
            f"bins AS MATERIALIZED {nested(self._bins())}",
        ]

    def sql(self, steps_to_bins: Sequence[str]) -> str:
        steps = [*steps_to_bins, f"scaled AS {nested(self._scaled())}"]
        everyone = self._everyone_by_slice(self._slices) if self._slices else self._everyone()
        return "\n".join(
            [
                f"WITH {', '.join([*self._render.ctes(), *steps])}",
                self._groups(),
                *(["UNION ALL", everyone] if self._learned or self._keys else []),
            ]
        )

    def _factor(self, at: int) -> str | None:
        """What brings a person within the stated bounds of a contribution's measure."""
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

    def _bin_of(self, at: int, times: str = "") -> str:
        if at not in self._binned:
            return "0"
        factor, unit = self._factor(at), self._spec.contributions[at].bound
        times += f" * {factor}" if factor else f" / {_float(unit)}" if unit != 1 else ""
        return _bin(f"norm{at}{times}")

    def _bins(self) -> str:
        group_by = [*self._keys, *self._people.sensitive_columns, "groups"]
        bins = [f"{self._bin_of(at)} AS bin{at}" for at in self._binned]
        factors = [
            f" * {factor}::numeric" if (factor := self._factor(at)) else "" for at in range(len(self._totals))
        ]
        sums = [f"sum(total{at}{factor}) AS total{at}" for at, factor in enumerate(factors)]
        clamped = [
            each.contributions[0] for each in self._spec.measures if isinstance(each, Totals) and each.clamped
        ]
        signs = [
            f"count(total{at}) - 2 * count(*) FILTER (WHERE total{at} < 0) AS signs{at}" for at in clamped
        ]
        bins += [f"total{at} < 0 AS negative{at}" for at in self._centred]
        for at, count in self._followed.items():
            bins += ratio_and_angle(at, count, one_group_each=self._spec.max_groups == 1)
        columns = [*group_by, *bins, "count(*) AS people", *sums, *signs]
        group_by += [f"{name}{at}" for at in self._followed for name in ("ratio", "angle")]
        group_by += [f"negative{at}" for at in self._centred]
        return select(columns, "FROM norms", [*group_by, *(f"bin{at}" for at in self._binned)])

    def _scaled(self) -> str:
        """Each row is a weight, an entry of a measure, or the weight that a sensitive value has."""
        norm = self._spec.noise_level.weight_norm
        weight = f"people * floor({UNIT} * LEAST(1, {norm} / sqrt(groups::float8)))::int8"
        selects = [
            select(
                [
                    *self._keys,
                    "NULL::int AS measure",
                    "people",
                    f"{weight} AS weight",
                    f"{_SHARE} AS share",
                    "NULL::int8[] AS entry",
                ],
                "FROM bins",
            )
        ]
        for number, measure in enumerate(self._spec.measures):
            entry, source, group_by = self._entries(measure)
            columns = [*self._keys, str(number), "0", "0", "0", f"ARRAY[{', '.join(entry)}]"]
            selects.append(select(columns, source, [*self._keys, *group_by]))
        for number, (sensitive, diversity) in enumerate(self._people.sensitive_columns.items()):
            place = f"row_number() OVER (PARTITION BY {', '.join(self._keys)} ORDER BY sum({weight}) DESC)"
            columns = [
                *self._keys,
                str(-1 - number),
                "0",
                f"CASE WHEN {place} >= {diversity} THEN sum({weight}) END",
                "0",
                "NULL",
            ]
            selects.append(
                select(columns, f"FROM bins WHERE {sensitive} IS NOT NULL", [*self._keys, sensitive])
            )
        return _UNION.join(selects)

    def _entries(self, measure: Measure) -> tuple[list[str], str, list[str]]:
        """An entry's numbers, what they are read from, and what they are grouped by."""
        if isinstance(measure, Quantiles):
            return quantiles.entries(measure, self._kept(measure))
        if isinstance(measure, DistinctValues):
            return distinct.entries(self._kept(measure))
        bins = [f"bin{at}" if at in self._binned else "0" for at in measure.contributions]
        totals = [
            self._in_units(f"COALESCE(sum(total{at}), 0)", at, bin)
            for at, bin in zip(measure.contributions, bins, strict=True)
        ]
        first = measure.contributions[0]
        signs = [f"sum(signs{first})::int8"] if isinstance(measure, Totals) and measure.clamped else []
        sides = [f"negative{first}"] if first in self._centred else []
        entry, profile = [*bins, *totals, *signs], self._profile(first)
        if profile:
            count = self._followed[first]
            entry += [self._in_units(f"sum(total{count})", count, f"bin{count}"), *profile]
        return entry, "FROM bins", [*(bin for bin in bins if bin != "0"), *sides, *profile]

    def _profile(self, at: int) -> list[str]:
        """Its columns beside the contribution's own bin."""
        return [f"bin{self._followed[at]}", f"ratio{at}", f"angle{at}"] if at in self._followed else []

    def _kept(self, measure: Measure) -> Kept:
        at = measure.contributions[0]
        return Kept(at, self._keys, partial(self._bin_of, at), self._spec)

    def _in_units(self, total: str, at: int, bin: str) -> str:
        per_unit = f"{_float(UNIT / self._spec.contributions[at].bound)} * 2 ^ ({bin} / -2::float8)"
        return f"round({total} * ({per_unit})::numeric)::int8"

    def _groups(self) -> str:
        k = self._spec.selection.min_group_size if isinstance(self._spec.selection, Thresholded) else None
        keys = ", ".join(map(printed, self._people.shown_keys()))
        # What is left of a group's weight without the commonest sensitive values. See docs/guarantee.md.
        rests = [
            f"COALESCE(sum(weight) FILTER (WHERE measure = {-1 - at}), 0)"
            for at in range(len(self._people.sensitive_columns))
        ]
        weights = [
            "sum(weight) FILTER (WHERE measure IS NULL)",
            *(f"{rest} + {((k or 1) - 1) * UNIT}" for rest in rests),
        ]
        entries = [
            f"array_agg(entry) FILTER (WHERE measure = {at})" for at in range(len(self._spec.measures))
        ]
        columns = [
            f"ARRAY[{keys}]::bytea[]",
            f"LEAST({', '.join(weights)})::int8",
            "sum(share)::int8",
            "NULL::int8[]",
            *entries,
        ]
        having = (
            " AND ".join([f"\nHAVING sum(people) >= {k}", *(f"{rest} > 0" for rest in rests)]) if k else ""
        )
        if self._slices and not k:
            having = _enough_people(self._slices)
        # Conditions that read no row are tested first, and these run each public CTE to its end.
        forced = " AND ".join(
            f"(SELECT count(*) FROM {name}) >= 0" for name in self._render.up_front.values()
        )
        return (
            select(columns, f"FROM scaled WHERE {forced}" if forced else "FROM scaled", self._keys) + having
        )

    def _histograms(self, keys: Sequence[str] = (), more: Sequence[str] = ()) -> list[str]:
        """Someone in t groups has been counted t times. Those below zero come again, under ~contribution."""
        counts, padding = [], ["0"] * 3 if self._followed else []
        for at in self._learned:
            entry = [str(at), f"bin{at}", "sum(people)::int8 / groups", *(self._profile(at) or padding)]
            group_by = [*keys, f"bin{at}", *self._profile(at), "groups"]
            counts.append(select([*keys, *more, f"ARRAY[{', '.join(entry)}]"], "FROM bins", group_by))
        return counts + [
            select(
                [*keys, *more, f"ARRAY[{~at}, bin{at}, sum(people)::int8]"],
                f"FROM bins WHERE negative{at}",
                [*keys, f"bin{at}"],
            )
            for at in self._centred
        ]

    def _everyone_by_slice(self, slices: _Slices) -> str:
        """A row for each slice, which has no weight, and one for all who are not asked about."""
        keys, no_entries = self._keys[: slices.keys], ["NULL"] * len(self._spec.measures)
        sizes = ["sum(people)::int8 / groups AS people", f"sum({_SHARE}) AS share", "NULL::int8[] AS entry"]
        counts = [
            select([*keys, *sizes], "FROM bins", [*keys, "groups"]),
            *self._histograms(keys, ["0", "0"]),
        ]
        columns = [
            f"ARRAY[{', '.join(map(printed, self._people.shown_keys()[: slices.keys]))}]::bytea[]",
            "NULL",
            "sum(share)::int8",
            "array_agg(entry) FILTER (WHERE entry IS NOT NULL)",
        ]
        by_slice = select([*columns, *no_entries], f"FROM {nested(_UNION.join(counts))} counts", keys)
        others = select(
            ["NULL", "NULL", f"sum({_SHARE})::int8", "NULL", *no_entries], "FROM bins WHERE NOT key0"
        )
        return by_slice + _enough_people(slices) + _UNION + others

    def _everyone(self) -> str:
        counts = self._histograms()
        histogram = "ARRAY" + nested(_UNION.join(counts)) if counts else "NULL"
        people = f"(SELECT sum({_SHARE}) FROM bins)::int8"
        return "SELECT " + ", ".join(
            ["NULL", "NULL", people, histogram, *["NULL"] * len(self._spec.measures)]
        )
