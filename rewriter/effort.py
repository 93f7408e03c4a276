"""Find, from the plan alone, where the source could skip work because of one person. See docs/timing.md."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from string import Formatter

from pgveil.model.policy import Name, Table
from pgveil.rewriter.plan import (
    Call,
    Constant,
    Derived,
    Expr,
    Filter,
    Join,
    Release,
    Scan,
    SetOperation,
    Subquery,
    Values,
    columns_in,
    is_call,
    nodes,
    operands,
    outside_columns,
)
from pgveil.rewriter.row_cost import RowCost


@dataclass(frozen=True, slots=True)
class Effort:
    scans: tuple[Scan, ...]
    below_seconds: float  # For one row, up to the per-person step.
    can_skip: bool  # If few rows get through, the source may leave a table unread.
    has_optional_part: bool  # The rows of some part can vanish while the answer stays large.
    hides_skips: bool  # And then a table may be left unread.


def effort(release: Release, values: Values, tables: Mapping[Name, Table]) -> Effort:
    parts = list(nodes(release))
    scans = tuple(node for node in parts if isinstance(node, Scan))
    private = {scan.number for scan in scans if tables[scan.table].ownership}
    optional = [part for node in parts for part in _optional_parts(node)]
    # Only nested loops can run a correlated join, and without an optional part they do no harm.
    looped = (n for n in parts if isinstance(n, Subquery) or (isinstance(n, Derived) and n.lateral))
    hides = len(scans) > 1 and (
        any(len(_scans(part)) > 1 and _scans(part) & private for part in optional)
        or (bool(optional) and any(len(_scans(each)) > 1 and outside_columns(each) for each in looped))
        or _gates_a_scan(release)
    )
    return Effort(
        scans,
        RowCost(values).seconds(nodes(release.rows)),
        can_skip=len(scans) > 1,
        has_optional_part=bool(optional),
        hides_skips=hides,
    )


def _scans(root: object) -> set[int]:
    return {node.number for node in nodes(root) if isinstance(node, Scan)}


def _optional_parts(node: object) -> tuple[object, ...]:
    match node:
        case Join(left, right, _, "FULL") | SetOperation(_, left, right):
            return left, right
        case Join(_, right, _, "LEFT"):
            return (right,)
        case Filter(_, condition) | Join(_, _, condition) if condition:
            # A row must pass a plain EXISTS, so that is as an inner join.
            tests = (test for test in operands("AND", condition) if not is_call(test, "EXISTS"))
            return tuple(each for test in tests for each in nodes(test) if isinstance(each, Subquery))
    return ()


def _gates_a_scan(release: Release) -> bool:
    """Whether a subquery stands where a row's values decide if it runs, as in a CASE."""
    conjuncts = {
        id(test)
        for node in nodes(release)
        if isinstance(node, Filter | Join) and node.condition
        for test in _connectives(node.condition)
    }
    return any(_runs_a_scan(_lazy_arguments(node)) for node in nodes(release) if id(node) not in conjuncts)


def _runs_a_scan(values: tuple[Expr, ...]) -> bool:
    definitions = tuple(
        each.definition for each in columns_in(values) if isinstance(each.definition, Call | Subquery)
    )
    return bool(_scans(values)) or (bool(definitions) and _runs_a_scan(definitions))


def _connectives(condition: Expr) -> Iterator[Call]:
    if isinstance(condition, Call) and condition.function.name == "AND":
        yield condition
        for argument in condition.arguments:
            yield from _connectives(argument)


def _lazy_arguments(node: object) -> tuple[Expr, ...]:
    """Those after the first column in a template that can stop early."""
    sql = (node.function.total or "") if isinstance(node, Call) else ""
    if not isinstance(node, Call) or not any(word in sql for word in ("CASE", "COALESCE", " OR ", " AND ")):
        return ()
    places = dict.fromkeys(int(at) for _, at, _, _ in Formatter().parse(sql) if at)
    return tuple(node.arguments[at] for at in places if not isinstance(node.arguments[at], Constant))[1:]
