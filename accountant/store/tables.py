"""A stored table: the noisy numbers of one release, in terms that any statement can read."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgveil.accountant.estimates.history import is_model
from pgveil.accountant.estimates.margins import Estimate
from pgveil.accountant.measurements import NoisyHistogram
from pgveil.model.question import Axis, Key
from pgveil.model.release import Mechanism, Value
from pgveil.model.spans import Span

FORMAT = 2  # Raise it when a table's fields or their meaning change. Older tables then match no question.

Shape = tuple[frozenset[str], tuple[str, ...]]  # A table's tests, and the names of its axes.
Pins = tuple[tuple[str, Value], ...]  # The values of some axes, by their names.


class Stored(NamedTuple):
    """One number of one cell."""

    estimate: Estimate
    rho: float  # That it took.
    sampling: float = 0  # Its deviation among other samples of as many people. 0: unknown.
    counted_by: str | None = None  # The count that the estimate's centre is multiplied by.
    noise: float = 0  # The part of the estimate's deviation that is no doubt about clipping.


class Cell(NamedTuple):
    is_shown: bool  # It passed the tests for a group. Any other has a known key, or is a release without one.
    people: float  # Roughly. Someone in t cells counts 1/t in each.
    numbers: Mapping[str, Stored]
    weight: float = 0  # As the selection measured it. Someone in t cells counts 1/√t in each.


class Gap(NamedTuple):
    """The people who are in no cell that is shown."""

    pins: Pins | None  # Of their slice. None: those of all the slices that were too small to measure.
    people: float
    sigma: float
    is_listed: bool = False  # Each possible key has a cell, so they are all in those that are not shown.
    is_empty: bool = False  # They are too few for any release to show.


class Timed(NamedTuple):
    """The time that a table is of."""

    spans: Sequence[Span]
    reopenings: int  # How many the steward had made when it was measured.
    asked: Pins  # The values of its lifted axes that it was bought for.
    is_full: bool  # It took its whole ceiling.


class AxisValues(NamedTuple):
    of_all: frozenset[Value]
    of_shown: frozenset[Value]


@dataclass(frozen=True, eq=False)
class Table:
    tests: frozenset[str]
    axes: tuple[Axis, ...]  # In the order of their names.
    cells: Mapping[Key, Cell]
    gaps: Sequence[Gap]
    rhos: Mapping[str, float]  # What each of its numbers took, in the slice that was asked about.
    rho: float  # And all of them together.
    people: float
    threshold: float | None = None  # About how many people a group needed. None: they are not groups.
    spelt: Mapping[str, Mapping[Value, Value]] = field(default_factory=dict)  # Each bucket, by its first day.
    # The axes of which a dearer release would have found no more values, with the tests that narrow each.
    searched: Mapping[str, Sequence[str]] = field(default_factory=dict)
    without_outliers: Sequence[str] = ()  # Numbers.
    histograms: Mapping[tuple[Pins, str], NoisyHistogram] = field(
        default_factory=dict
    )  # By slice and number.
    is_hopeless: bool = False
    timed: Timed | None = None
    allowed: float = 1  # The part of a ceiling that it was held to, as one of many siblings.

    def relabelled(self, axis: Axis, name: str, tests: frozenset[str], timed: Timed) -> "Table":
        """With that axis under another name, as the labels of its spans."""
        axes = [each._replace(name=name) if each.spelling == axis.spelling else each for each in self.axes]
        order = sorted(range(len(axes)), key=lambda at: axes[at].name)
        cells = {tuple(key[at] for at in order): cell for key, cell in self.cells.items()}
        return replace(self, tests=tests, axes=tuple(axes[at] for at in order), cells=cells, timed=timed)

    @property
    def shape(self) -> Shape:
        return self.tests, tuple(axis.name for axis in self.axes)

    @cached_property
    def values(self) -> Sequence[AxisValues]:
        """Those that its cells have, for each axis. Every statement on its topic asks for them."""
        shown = [key for key, cell in self.cells.items() if cell.is_shown]
        return [
            AxisValues(frozenset(key[at] for key in self.cells), frozenset(key[at] for key in shown))
            for at in range(len(self.axes))
        ]

    @cached_property
    def people_by_value(self) -> Sequence[Mapping[Value, float]]:
        """In the cells that are shown, for each axis."""
        people = [defaultdict[Value, float](float) for _ in self.axes]
        for key, cell in self.cells.items():
            for by_value, value in zip(people, key if cell.is_shown else (), strict=False):
                by_value[value] += max(0, cell.people)
        return people

    @cached_property
    def models(self) -> Mapping[str, NoisyHistogram]:
        """By number, a histogram that could stand for other people's."""
        first = self.gaps[0].pins if self.gaps else None
        return {
            name: each for (pins, name), each in self.histograms.items() if pins == first and is_model(each)
        }

    @cached_property
    def hides_cells(self) -> bool:
        return not all(cell.is_shown for cell in self.cells.values())

    @property
    def size(self) -> int:
        return 1 + len(self.cells) * (1 + len(self.rhos)) + 10 * len(self.histograms)

    def pack(self) -> bytes:
        fields = {
            "tests": sorted(self.tests),
            "axes": self.axes,
            "cells": [*self.cells.items()],
            "gaps": self.gaps,
            "timed": self.timed,
            "spelt": {name: [*each.items()] for name, each in self.spelt.items()},
            "histograms": [
                [*place, each.grid.start, each.grid.step, each.people.round(3).tolist(), each.sigma]
                for place, each in self.histograms.items()
            ],
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
        }
        text = json.dumps(fields, separators=(",", ":"), default=_as_text)
        return zlib.compress(text.encode(), 1)

    @staticmethod
    def unpack(body: bytes) -> "Table":
        fields = json.loads(zlib.decompress(body))
        return Table(
            tests=frozenset(fields["tests"]),
            axes=tuple(Axis(*each) for each in fields["axes"]),
            cells={tuple(map(_value, key)): _cell(*cell) for key, cell in fields["cells"]},
            gaps=[Gap(None if pins is None else _pins(pins), *rest) for pins, *rest in fields["gaps"]],
            spelt={
                name: {_value(day): _value(printed) for day, printed in pairs}
                for name, pairs in fields["spelt"].items()
            },
            histograms={
                (_pins(pins), name): NoisyHistogram(
                    range(start, start + step * len(people), step), np.array(people), sigma
                )
                for pins, name, start, step, people, sigma in fields["histograms"]
            },
            timed=fields["timed"] and _timed(*fields["timed"]),
            **{name: fields[name] for name in _PLAIN_FIELDS},
        )


_PLAIN_FIELDS = (
    "rhos",
    "rho",
    "people",
    "threshold",
    "searched",
    "without_outliers",
    "is_hopeless",
    "allowed",
)


def _as_text(value: bytes | date) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value.isoformat()


def _timed(spans: Sequence[Any], reopenings: int, asked: Sequence[Any], is_full: bool) -> Timed:
    read = [Span(date.fromisoformat(start), date.fromisoformat(end), *rest) for start, end, *rest in spans]
    return Timed(read, reopenings, _pins(asked), is_full)


def _value(text: str | None) -> Value:
    return None if text is None else text.encode("latin-1")


def _pins(pairs: Sequence[Any]) -> Pins:
    return tuple((name, _value(value)) for name, value in pairs)


def _cell(is_shown: bool, people: float, numbers: Mapping[str, Any], weight: float) -> Cell:
    stored = {
        name: Stored(Estimate(value, sigma, is_usable, Mechanism(law), *more), *rest)
        for name, ((value, sigma, is_usable, law, *more), *rest) in numbers.items()
    }
    return Cell(is_shown, people, stored, weight)
