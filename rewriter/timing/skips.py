"""Find, from the plan alone, where the source could skip work because of one person. See docs/timing.md."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from string import Formatter

from pgveil.model.policy import Name, Table
from pgveil.rewriter.function import Form
from pgveil.rewriter.lineage import Lineage, reads_private
from pgveil.rewriter.plan import (
    Call,
    Constant,
    Derived,
    Expr,
    Filter,
    Injected,
    Join,
    JoinKind,
    Release,
    Scan,
    SetOperation,
    Subquery,
    UpFront,
)
from pgveil.rewriter.safety.up_front import joined_subqueries
from pgveil.rewriter.trees import is_call, nodes, operands, outside_columns


@dataclass(frozen=True, slots=True)
class Skips:
    scans: tuple[Scan, ...]
    can_skip: bool  # If few rows get through, the source may leave a table unread.
    has_optional_part: bool  # The rows of some part can vanish while the answer stays large.
    hides_skips: bool  # And then a table may be left unread.


def find_skips(release: Release, tables: Mapping[Name, Table]) -> Skips:
    parts = list(nodes(release, stop_at=UpFront))
    optional = [part for node in parts for part in _optional_parts(node)]
    # Only nested loops can run a correlated join, and without an optional part they do no harm.
    looped = (n for n in parts if isinstance(n, Subquery) or (isinstance(n, Derived) and n.lateral))
    can_skip = _count_tables(release) > 1
    hides = can_skip and (
        any(_count_tables(part) > 1 and reads_private(part, tables) for part in optional)
        or (bool(optional) and any(_count_tables(each) > 1 and outside_columns(each) for each in looped))
        or _gates_a_scan(release)
    )
    return Skips(
        tuple(_scans(release)),
        can_skip=can_skip,
        has_optional_part=bool(optional),
        hides_skips=hides,
    )


def _count_tables(root: object) -> int:
    return len({item.number for item in joined_tables(root)} | {scan.number for scan in _scans(root)})


def _scans(root: object) -> list[Scan]:
    return [node for node in nodes(root, stop_at=UpFront) if isinstance(node, Scan)]


def joined_tables(root: object) -> list[Scan | Injected | UpFront]:
    """All but those in a subquery that runs by itself, whose whole cost counts as one person's."""
    found = []
    for node in nodes(root, stop_at=(Subquery, UpFront)):
        if isinstance(node, Scan | Injected | UpFront):
            found.append(node)
        elif isinstance(node, Filter | Join):
            found += joined_tables(tuple(each.select for each in joined_subqueries(node.condition)))
    return found


def _optional_parts(node: object) -> tuple[object, ...]:
    match node:
        case Join(left, right, _, JoinKind.FULL) | SetOperation(_, left, right):
            return left, right
        case Join(_, right, _, JoinKind.LEFT):
            return (right,)
        case Filter(_, condition) | Join(_, _, condition) if condition:
            # A row must pass a plain EXISTS, so that is as an inner join.
            tests = (test for test in operands(Form.AND, condition) if not is_call(test, Form.EXISTS))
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
    lineage = Lineage(release)
    lazy = (_lazy_arguments(node) for node in nodes(release, stop_at=UpFront) if id(node) not in conjuncts)
    return any(_scans(lineage.written_out(values)) for values in lazy if values)


def _connectives(condition: Expr) -> Iterator[Call]:
    if is_call(condition, Form.AND):
        yield condition
        for argument in condition.arguments:
            yield from _connectives(argument)


def _lazy_arguments(node: object) -> tuple[Expr, ...]:
    """Those after the first column in a template that can stop early."""
    if not isinstance(node, Call) or not node.function.may_skip_arguments:
        return ()
    places = dict.fromkeys(int(at) for _, at, _, _ in Formatter().parse(node.function.total or "") if at)
    return tuple(node.arguments[at] for at in places if not isinstance(node.arguments[at], Constant))[1:]
