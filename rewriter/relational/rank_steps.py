"""Find the steps at which a query tells the values of a percent_rank or a cume_dist apart.

A row's exact rank among people would take every other row's value. `rank >= 0.9` takes one percentile.
"""

import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from math import ceil

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Form
from pgveil.rewriter.lineage import Lineage
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr, Node, Release, Select, Subquery
from pgveil.rewriter.relational.ranks import HAIR, MAX_CUTS
from pgveil.rewriter.trees import is_call, nodes, with_parts

_LITERAL = re.compile(r"\(*(-?[0-9]*\.?[0-9]+)(\)+(::(numeric|float8|int[248]))?)*")
# The side of a constant on which a comparison with it changes.
_SIDES = {">": HAIR, "<=": HAIR, ">=": -HAIR, "<": -HAIR}

Steps = Mapping[int, frozenset[Fraction]]  # By rank.


class MoreSteps(Exception):
    """The release must be built again, with these steps for each of its ranks."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps


class RankSteps:
    """Serves one input. Its ranks are numbered in the order in which they are bound."""

    def __init__(self, known: Steps | None) -> None:
        """None: the rows are bound only to be looked at, and no release of them is kept."""
        self._known, self._is_kept = known or {}, known is not None
        self._ranks: list[tuple[Expr, str]] = []  # Each one's column and function.

    def of_next(self) -> list[Fraction]:
        return sorted(self._known.get(len(self._ranks), ()))

    def add(self, column: Expr, name: str) -> None:
        self._ranks.append((column, name))

    def check(self, release: Release) -> None:
        """Ensures: the release can tell no two values of a rank apart that lie between the same steps."""
        if not self._is_kept:
            return
        needed = {
            at: self._known.get(at, frozenset()) | frozenset(_Uses(release, column, name).steps())
            for at, (column, name) in enumerate(self._ranks)
        }
        if any(steps != self._known.get(at, frozenset()) for at, steps in needed.items()):
            raise MoreSteps({**self._known, **needed})


class _Uses:
    def __init__(self, release: Release, rank: Expr, name: str) -> None:
        self._release, self._rank, self._name, self._lineage = release, rank, name, Lineage(release)
        self._factors: dict[Node, Fraction | None] = {}

    def steps(self) -> Iterator[Fraction]:
        for node in nodes(self._release):
            if self._factor(node) is None and any(map(self._factor, _read_by(node))):
                for step in self._steps_of(node):
                    if abs(step - Fraction(1, 2)) == Fraction(1, 2) - HAIR:
                        raise self._refusal()  # It singles out the first row or the last.
                    if 0 < step < 1:
                        yield step

    def _steps_of(self, node: Node) -> list[Fraction]:
        if not isinstance(node, Call):
            raise self._refusal()
        factors, numbers = list(map(self._factor, node.arguments)), list(map(_number, node.arguments))
        # Only the first row has a percent_rank of 0, and all the last rows have a cume_dist of 1.
        rounding, side = (
            (("floor", "trunc"), -HAIR) if self._name == "percent_rank" else (("ceil", "ceiling"), HAIR)
        )
        match node.function.name, factors, numbers:
            case name, [Fraction() as factor, None], [None, Fraction() as number] if name in _SIDES:
                return [number / factor + _SIDES[name]]
            case name, [None, Fraction() as factor], [Fraction() as number, None] if name in _SIDES:
                return [number / factor - _SIDES[name]]
            case name, [Fraction() as factor], _ if name in rounding:
                return [at / factor + side for at in range(1, min(ceil(factor), MAX_CUTS + 1))]
            case "width_bucket", [Fraction() as factor, *_], [None, 0, top, Fraction() as count] if (
                top == factor and side < 0
            ):
                return [at / count + side for at in range(1, min(ceil(count), MAX_CUTS + 1))]
        raise self._refusal()

    def _factor(self, node: Node) -> Fraction | None:
        """If it is the rank times a positive number, that number."""
        if not isinstance(node, ColumnValue | Call):
            return None
        if node not in self._factors:
            self._factors[node] = Fraction(1) if node == self._rank else self._computed_factor(node)
        return self._factors[node]

    def _computed_factor(self, value: ColumnValue | Call) -> Fraction | None:
        if isinstance(value, ColumnValue):
            factors = set(filter(None, map(self._factor, self._lineage.definitions(value))))
            if len(factors) > 1:
                raise self._refusal()
            return next(iter(factors), None)
        if is_call(value, Form.CAST) and value.type.kind in ("numeric", "float8"):
            return self._factor(value.arguments[0])
        if value.function.name == "*":
            for one, other in (value.arguments, value.arguments[::-1]):
                if (factor := self._factor(one)) and (number := _number(other)) and number > 0:
                    return factor * number
        return None

    def _refusal(self) -> Unsupported:
        rounding = "floor" if self._name == "percent_rank" else "ceil"
        return Unsupported(
            f"the exact {self._name} of a row among people would depend on every other row",
            hint=f"Compare it with a literal between 0 and 1, take {rounding}(10 * it), or use ntile.",
        )


def _read_by(node: Node) -> list[Node]:
    """The values that it does more with than hand on."""
    if isinstance(node, Subquery):
        return list(node.select.columns)
    if isinstance(node, Select):
        compared = [*range(max(node.keys or 0, node.distinct_on)), *(at for at, _ in node.order)]
        return [node.columns[at] for at in compared]
    parts: list[Node] = []

    def note(part: Node) -> Node:
        parts.append(part)
        return part

    with_parts(node, note)
    return parts


def _number(value: Expr) -> Fraction | None:
    literal = _LITERAL.fullmatch(value.sql) if isinstance(value, Constant) else None
    return Fraction(literal[1]) if literal and ("." not in literal[1] or "::int" not in literal[0]) else None
