"""What makes two statements the same question: equal releases, however they are spelt.

Ensures: releases with one digest compute the same outputs, in the order of their `layout`. Some that are
alike have different digests, which only costs budget.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pgveil.model.policy import Name, Ownership, Table
from pgveil.model.release import Row
from pgveil.rewriter.bounded.totals import PersonTotal
from pgveil.rewriter.constants import reads_clock
from pgveil.rewriter.digests import digest, rows_digest
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    FromItem,
    Injected,
    Input,
    Join,
    JoinKind,
    Node,
    NoRows,
    OutputAggregate,
    Over,
    OwnView,
    Relation,
    Release,
    Scan,
    Select,
    SensitiveColumn,
    SetOperation,
    Sort,
    Staged,
    Subquery,
    Unnested,
    UpFront,
    Values,
)
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.trees import is_call, nodes, operands, part_names
from pgveil.rewriter.types import INTEGERS, UNKNOWN

_ARRAY_ELEMENT = re.compile(rb'"(?:[^"\\]|\\.)*"|[^,{}]+', re.DOTALL)
_ANYONE = ColumnValue(-1, "", UNKNOWN)
# What each kind of node is called in a digest.
_TAGS: dict[type, str] = {
    Scan: "table",
    Derived: "subquery",
    Injected: "injected",
    UpFront: "up front",
    Unnested: "unnested",
    Join: "join",
    Select: "select",
    SetOperation: "set operation",
    Subquery: "sublink",
    ExactAggregate: "exact aggregate",
    Over: "window",
    Sort: "sort",
    OutputAggregate: "output",
    SensitiveColumn: "sensitive",
    Release: "release",
}
_MIRRORED = {"=": "=", "<>": "<>", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True, slots=True)
class Fingerprint:
    digest: str
    layout: tuple[int, ...]  # The columns of its noisy rows, in an order that spelling cannot change.


class SessionDigests(NamedTuple):
    """Digests of what a constant's text leaves open."""

    parameters: str
    styles: str  # The settings by which values are read and written.


class Fingerprints:
    """`known` has the rows of inputs that need no release."""

    def __init__(
        self,
        inputs: Mapping[int, Input],
        values: Values,
        known: Mapping[int, Sequence[Row]],
        session: SessionDigests,
    ) -> None:
        self._inputs, self._values, self._known, self._session = inputs, values, known, session
        self._releases: dict[int, Fingerprint] = {}

    def of_release(self, at: int) -> Fingerprint:
        if at not in self._releases:
            release = self._inputs[at].origin
            assert isinstance(release, Release)
            self._releases[at] = self._release(release)
        return self._releases[at]

    def parts(self, names: Mapping[int, str], values: Values | None = None) -> "PartDigests":
        return PartDigests(names, values or self._values, self._session, self._input)

    def of_contributions(self, release: Release, totals: Sequence[PersonTotal]) -> list[str]:
        """A digest for each of the counts and sums that the release's outputs are made of."""
        return list(map(self.parts(labels(release)).of_total, totals))

    def _release(self, release: Release) -> Fingerprint:
        of = self.parts(labels(release)).of
        keys = [of(key) for key in release.keys or ()]
        outputs = [] if release.mode else [of(each) for each in release.aggregates]
        # The last key of a mode is the value that it chooses.
        key_order = sorted(range(len(keys)), key=lambda at: (release.mode and at == len(keys) - 1, keys[at]))
        output_order = sorted(range(len(outputs)), key=outputs.__getitem__)
        # Which column names the owner depends on the order of FROM. The tables' paths say who it is.
        rest = replace(release, person=_ANYONE, keys=None, aggregates=(), margins=())
        blocks = (0, len(outputs), 2 * len(outputs))  # Values, margins, and whether each is rough.
        return Fingerprint(
            digest([keys[at] for at in key_order], sorted(outputs), of(rest)),
            (*key_order, *(len(keys) + shift + at for shift in blocks for at in output_order)),
        )

    def _input(self, at: int) -> str:
        if at in self._known:
            return rows_digest(self._known[at])
        match origin := self._inputs[at].origin:
            case Release():
                return digest(self.of_release(at), origin.margins)
            case Staged(query):
                pieces = [each if isinstance(each, str) else self._input(each) for each in query.pieces]
                return digest(pieces, any("$" in each for each in pieces) and self._session.parameters)
            case OwnView(table):
                return digest("own view", table.name)
            case NoRows():
                return digest("no rows")
        raise AssertionError("public rows are read first")


class PartDigests:
    """Of the parts of one release. `labels` names its tables, and `of_input` the rows that it is given."""

    def __init__(
        self,
        labels: Mapping[int, str],
        values: Values,
        session: SessionDigests,
        of_input: Callable[[int], str],
    ) -> None:
        self._labels, self._values, self._session, self._input = labels, values, session, of_input

    def of_total(self, total: PersonTotal) -> str:
        scaled_with = sorted(map(self.of_total, total.scaled_with))
        return digest(total.kind, self.of(total.value), total.bound, total.position, scaled_with)

    def of(self, part: object) -> str:
        match part:
            case tuple():
                return digest(*map(self.of, part))
            case ColumnValue(scan, name, kind):
                return digest(self._labels.get(scan, scan), name, kind, part.range)
            case Constant(sql, kind) if reads_clock(part):
                # Its value moves on, so the key has all that the value depends on but the clock.
                parameters = "$" in sql and self._session.parameters
                return digest("clock", sql, kind, parameters, self._session.styles)
            case Constant(_, kind):
                return digest("constant", "integer" if kind.kind in INTEGERS else kind, self._values[part])
            case Call():
                return self._call(part)
            case Filter() | Join(kind=JoinKind.INNER):
                tables, conditions = flatten(part)
                tests = {self.of(each) for each in conditions if not is_call(each, Form.HAS_OWNER)}
                return digest("rows", sorted(map(self.of, tables)), sorted(tests))
            case Scan(number) | Derived(number) | Unnested(number):
                return digest(self._labels[number], self._fields(replace(part, number=0)))
            case Injected(number, at, types):
                return digest(self._labels[number], self._input(at), types)
            case Node():
                return self._fields(part)
        return digest(part)

    def _fields(self, node: Node) -> str:
        compared = (name for name in part_names(node) if name != "block")
        return digest(_TAGS[type(node)], *(self.of(getattr(node, name)) for name in compared))

    def _call(self, call: Call) -> str:
        function, name = call.function, call.function.name
        if name is Form.AND or name is Form.OR:
            return digest(name, sorted(set(map(self.of, operands(name, call)))))
        arguments = [self.of(each) for each in call.arguments]
        if name in _MIRRORED and len(arguments) == 2:
            return digest(min((name, arguments), (_MIRRORED[name], arguments[::-1])))
        if name in (Form.IN, Form.QUANTIFIED) and isinstance(array := call.arguments[-1], Constant):
            text = self._values[array]
            if text and not reads_clock(array):
                arguments[-1] = digest(array.type, sorted(set(_ARRAY_ELEMENT.findall(text))))
        return digest(name, function.sql, function.total, call.type, arguments)


def _tables_behind(root: object, tables: Mapping[Name, Table]) -> list[Table]:
    """Those that a plan reads, and those on the way to their people."""
    names = {node.table for node in nodes(root) if isinstance(node, Scan)}
    names |= {link.table for name in names if (owned := tables[name].ownership) for link in owned.path}
    return [tables[name] for name in sorted(names)]


def ownerships(root: object, tables: Mapping[Name, Table]) -> list[tuple[Ownership | None, str]]:
    """Whose the rows are that a plan reads, and the editions of their tables."""
    return [(table.ownership, table.edition) for table in _tables_behind(root, tables)]


def reopenings(root: object, tables: Mapping[Name, Table]) -> list[tuple[Name, int]]:
    """It changes whenever the steward throws away what has been measured of a plan's tables."""
    return [(table.name, len(table.reopenings)) for table in _tables_behind(root, tables) if table.reopenings]


def labels(release: Release) -> dict[int, str]:
    """A name for each table's number that does not depend on where in FROM it stands."""
    names, seen = dict[int, str](), Counter[str]()
    for node in nodes(release):
        if isinstance(node, FromItem) and node.number not in names:
            kind = identifier(*node.table) if isinstance(node, Scan) else _TAGS[type(node)]
            seen[kind] += 1
            names[node.number] = f"{kind} {seen[kind]}"
    return names


def flatten(relation: Relation) -> tuple[list[Relation], list[Expr]]:
    """Inner joins and filters, as tables and conditions in no particular order."""
    match relation:
        case Filter(inner, condition):
            tables, conditions = flatten(inner)
            return tables, conditions + operands(Form.AND, condition)
        case Join(left, right, on, JoinKind.INNER):
            (tables, conditions), (more_tables, more) = flatten(left), flatten(right)
            return tables + more_tables, conditions + more + (operands(Form.AND, on) if on else [])
    return [relation], []
