"""Put tables that were measured for different spans of time together into one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from math import hypot, inf

from pgveil.accountant.store.combining import added, decimals_of, rounded, together
from pgveil.accountant.store.series import Pick, Series
from pgveil.accountant.store.tables import Cell, Gap, Stored, Table
from pgveil.model.question import Axis, Key, Question
from pgveil.model.release import Value
from pgveil.model.spans import BEGINNING, END, Span, after, floor_to

_CLEARLY = 4.5  # In σ, for a sum of cells that were each too small to show.


def _day(label: Value) -> date | None:
    """None for NULL, and for a time that is infinite or far off."""
    return (
        date.fromisoformat(label.decode())
        if label and len(label) == 10 and label < b"9" and label[:4].isdigit()
        else None
    )


def _labels_in(pick: Pick) -> Iterator[Value]:
    """A time that is NULL, infinite or far off lies at an open end."""
    for label in pick.series.cells:
        if day := _day(label):
            is_inside = pick.span.start <= day < pick.span.end
        elif label and (label.startswith(b"-") or label.endswith(b"BC")):
            is_inside = pick.span.start == BEGINNING
        else:
            is_inside = pick.span.end == END
        if is_inside:
            yield label


def _bucket(label: Value, grain: str | None) -> Value:
    day = _day(label)
    return None if not grain else floor_to(day, grain).isoformat().encode() if day else label


def _parts_in(span: Span, bucket: Value, grain: str | None) -> float:
    """How many labels it has in that bucket."""
    part: Span | None = span
    if grain:
        first = _day(bucket)
        part = span.overlap(Span(first, after(first, grain))) if first else None
    if not part:
        return 0
    return inf if part.unit and (part.start == BEGINNING or part.end == END) else len([*part.labels()])


def stitch(
    picks: Mapping[str, Sequence[Pick]], question: Question, axes: Sequence[Axis], bucket_axis: Axis | None
) -> Table:
    """A table of the question's own rows. `picks` are by number, or under "" if there are only keys."""
    grain = bucket_axis.name.partition("/")[2] if bucket_axis else None
    decimals = decimals_of(question)
    numbers, cells_of = defaultdict[Key, dict[str, Stored]](dict), dict[Key, list[Cell]]()
    for name, own in picks.items():
        parts = defaultdict[Key, dict[int, list[Cell]]](lambda: defaultdict(list))
        for at, pick in enumerate(own):
            for label in _labels_in(pick):
                for key, cell in pick.series.cells[label].items():
                    parts[(*key, _bucket(label, grain))][at].append(cell)
        picks_in = {
            bucket: [
                (at, pick, count)
                for at, pick in enumerate(own)
                if (count := _parts_in(pick.span, bucket, grain))
            ]
            for bucket in {key[-1] for key in parts}
        }
        for key, by_pick in parts.items():
            cells = [cell for each in by_pick.values() for cell in each]
            cells_of.setdefault(key, cells)
            lacking = [
                pick.series for at, pick, count in picks_in[key[-1]] if len(by_pick.get(at, ())) < count
            ]
            if name:
                numbers[key][name] = _total(
                    cells, name, decimals.get(name), [each.gap for each in dict.fromkeys(lacking)]
                )
    names = [*filter(None, picks)]
    all_axes = (*axes, *filter(None, [bucket_axis]))
    order = sorted(range(len(all_axes)), key=lambda at: all_axes[at].name)
    stitched = {
        tuple(key[at] for at in order): _cell(cells, numbers[key])
        for key, cells in cells_of.items()
        if len(numbers[key]) == len(names)
    }
    some = next(iter(picks.values()))
    return Table(
        question.tests,
        tuple(all_axes[at] for at in order),
        stitched,
        [_gap(some)],
        {name: min(pick.series.table.rhos[name] for pick in picks[name]) for name in names},
        min(pick.series.table.rho for pick in some),
        sum(cell.people for cell in stitched.values()),
        max(pick.series.table.threshold or 0 for pick in some),
    )


def _total(cells: Sequence[Cell], name: str, decimals: int | None, gaps: Sequence[Gap]) -> Stored:
    """`gaps` are those of the tables that have no cell for some of its time."""
    total = added([rounded(cell.numbers[name], decimals) for cell in cells])
    if not (gaps := [each for each in gaps if not each.is_listed]):
        return total
    estimate, people = total.estimate, max(1, sum(cell.people for cell in cells))
    missed, doubt = (
        max(0, sum(each.people for each in gaps)) / people,
        hypot(*(each.sigma for each in gaps)) / people,
    )
    loss_sigma = hypot(estimate.loss_sigma, doubt * max(abs(estimate.value), estimate.spread))
    return total._replace(
        estimate=estimate._replace(loss=estimate.loss + missed * estimate.value, loss_sigma=loss_sigma)
    )


def _cell(cells: Sequence[Cell], numbers: Mapping[str, Stored]) -> Cell:
    stands_out = len(cells) > 1 and any(
        each.estimate.is_usable
        and abs(each.estimate.value) > _CLEARLY * each.estimate.sigma + 2 * each.estimate.loss_sigma
        for each in numbers.values()
    )
    merged = together(cells, numbers)
    return merged._replace(is_shown=merged.is_shown or stands_out)


def _gap(picks: Sequence[Pick]) -> Gap:
    """Each table's, as far as its labels are used."""
    used = defaultdict[Series, int](int)
    for pick in picks:
        used[pick.series] += len([*_labels_in(pick)])
    shares = {series: count / len(series.cells) if series.cells else 1 for series, count in used.items()}
    people = sum(series.gap.people * share for series, share in shares.items())
    sigma = hypot(*(series.gap.sigma * share for series, share in shares.items()))
    return Gap((), people, sigma, all(series.gap.is_listed for series in shares))
