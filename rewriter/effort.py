"""Estimate, from the plan alone, how much a release's running time could depend on one person.

docs/timing.md says how the proxy uses it. The constants are generous for a current processor.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from string import Formatter

from pgveil.model.policy import Name, Table
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Derived,
    Expr,
    Filter,
    Fold,
    Injected,
    Join,
    Relation,
    Release,
    Scan,
    Select,
    SetOperation,
    Subquery,
    Values,
    columns_in,
    is_call,
    nodes,
    operands,
    outside_columns,
    written,
)
from pgveil.rewriter.scalar.guards import MAX_STRING_BYTES
from pgveil.rewriter.scalar.text_functions import PADS, PATTERN_MATCHES, REGEX_MATCHES
from pgveil.rewriter.types import INT8, STRINGS

ORDINARY_ROWS = 30  # That a person of ordinary size has in one table.
_FURTHER_ROWS = 10  # Of those, on a fourth or later side of a join.

_ORDINARY_BYTES = {**dict.fromkeys((*STRINGS, "jsonb"), 50), "numeric": 8}
_CALL_SECONDS, _BYTE_SECONDS = 40e-9, 2e-9
_JOIN_SECONDS, _SUM_SECONDS, _SORT_SECONDS = 100e-9, 200e-9, 1e-6
_GROWING = (*PADS, "round", "trunc")  # To a length that a constant gives.
_QUADRATIC = (
    *PATTERN_MATCHES,
    *REGEX_MATCHES,
    "replace",
    "translate",
    "btrim",
    "ltrim",
    "rtrim",
    "*",
    "/",
    "%",
)

_Lookup = Scan | Derived | Injected


@dataclass(frozen=True, slots=True)
class Effort:
    scans: tuple[Scan, ...]
    below_seconds: float  # For one row, up to the per-person step.
    person_seconds: float  # For all the rows of an ordinary person, before `fan_outs` multiply them.
    fan_outs: tuple[Select, ...]  # Each gives the most rows that one joined public table can match.
    can_skip: bool  # If few rows get through, the source may leave a table unread.
    has_optional_part: bool  # The rows of some part can vanish while the answer stays large.
    hides_skips: bool  # And then a table may be left unread.


def effort(release: Release, values: Values, tables: Mapping[Name, Table]) -> Effort:
    parts = list(nodes(release))
    scans = tuple(node for node in parts if isinstance(node, Scan))
    private = {scan.number for scan in scans if tables[scan.table].ownership}
    optional = [part for node in parts for part in _optional_parts(node)]
    sides = sum(is_call(node, "cap") for node in parts)
    several = any(each and not each.one_row_each for each in (tables[scan.table].ownership for scan in scans))
    subqueries = tuple(node for node in parts if isinstance(node, Subquery))
    levels = max(sides, several) + _subquery_depth(subqueries, private)
    # Only nested loops can run a correlated join, and without an optional part they do no harm.
    looped = (n for n in parts if isinstance(n, Subquery) or (isinstance(n, Derived) and n.lateral))
    hides = len(scans) > 1 and (
        any(len(_scans(part)) > 1 and _scans(part) & private for part in optional)
        or (bool(optional) and any(len(_scans(each)) > 1 and outside_columns(each) for each in looped))
        or _gates_a_scan(release)
    )
    clock = _Clock(values)
    return Effort(
        scans,
        clock.seconds(release.rows),
        _joined_rows(levels) * clock.seconds(release, sorts=False) + ORDINARY_ROWS * clock.seconds(release),
        tuple(_fan_outs(release, private, tables)),
        can_skip=len(scans) > 1,
        has_optional_part=bool(optional),
        hides_skips=hides,
    )


def _joined_rows(levels: int) -> int:
    return int(ORDINARY_ROWS ** min(levels, 3) * _FURTHER_ROWS ** max(0, levels - 3))


class _Clock:
    def __init__(self, values: Values) -> None:
        self._values, self._lengths = values, dict[int, int]()

    def seconds(self, root: object, *, sorts: bool = True) -> float:
        """What one row costs. Joined rows are summed without the sorts of the subqueries below them."""
        counted = (
            node for node in nodes(root) if sorts or not isinstance(node, Fold | Select | SetOperation)
        )
        return _SUM_SECONDS + sum(map(self._own_seconds, counted))

    def _own_seconds(self, node: object) -> float:
        match node:
            case Call(function, arguments):
                lengths = sorted(map(self._length, arguments))
                is_quadratic = function.name in _QUADRATIC and len(lengths) > 1
                pairs = lengths[-1] * lengths[-2] // 16 if is_quadratic else 0
                return _CALL_SECONDS + _BYTE_SECONDS * (sum(lengths) + self._length(node) + pairs)
            case ColumnValue(definition=Call() as definition):  # It is written out again at each use.
                return self.seconds(definition)
            case Join() | Subquery():
                return _JOIN_SECONDS
            case Fold() | SetOperation():
                return _SORT_SECONDS
            case Select():
                return _SORT_SECONDS * bool(node.keys or node.order)
        return 0

    def _length(self, value: Expr) -> int:
        """In bytes, of a value whose type does not fix it."""
        if not (ordinary := _ORDINARY_BYTES.get(value.type.kind, 0)):
            return 0
        if id(value) not in self._lengths:
            self._lengths[id(value)] = min(self._grown(value) or ordinary, MAX_STRING_BYTES)
        return self._lengths[id(value)]

    def _grown(self, value: Expr) -> int:
        match value:
            case Constant():
                return len(self._values.get(value) or b"")
            case ColumnValue(definition=definition) if definition:
                return self._length(definition)
            case Call(function, (first, Constant() as length, *_)) if function.name in _GROWING:
                return self._length(first) + abs(int(self._values.get(length) or 0))
            case Call(function, (text, _, replacement)) if function.name == "replace":
                return self._length(text) * self._length(replacement)
            case Call(_, arguments) | Fold(_, arguments):
                return sum(map(self._length, arguments))
        return 0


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


def _subquery_depth(root: object, private: set[int]) -> int:
    """Each level of correlated subqueries can read all of a person's rows, for each of their rows."""
    inside = (node.select for node in nodes(root) if isinstance(node, Subquery))
    correlated = (each for each in inside if _scans(each) & private and outside_columns(each))
    return max((1 + _subquery_depth(each, private) for each in correlated), default=0)


def _fan_outs(release: Release, private: set[int], tables: Mapping[Name, Table]) -> Iterator[Select]:
    """Reach the public tables from the private ones, by keys wherever that is possible."""
    correlated = (n.select for n in nodes(release) if isinstance(n, Subquery) and outside_columns(n))
    pending = {
        each.number: each for root in (release.rows, *correlated) for each in _public_lookups(root, private)
    }
    if not pending:
        return
    equalities = [
        (column, {each.scan for each in columns_in(other)})
        for node in nodes(release)
        if isinstance(node, Filter | Join) and node.condition
        for test in operands("AND", node.condition)
        if isinstance(test, Call) and test.function.name == "="
        for column, other in (test.arguments, test.arguments[::-1])
        if _can_restrict(node, column)
    ]

    def fixed(lookup: _Lookup) -> tuple[Expr, ...]:
        return tuple(
            value
            for value, needs in equalities
            if {each.scan for each in columns_in(value)} == {lookup.number} and needs.isdisjoint(pending)
        )

    def is_keyed(lookup: _Lookup) -> bool:
        names = {value.name for value in fixed(lookup) if isinstance(value, ColumnValue)}
        table = tables[lookup.table] if isinstance(lookup, Scan) else None
        keys = (table.primary_key, *table.unique_keys) if table else ()
        return any(key and names.issuperset(key) for key in keys)

    while pending:
        lookup = max(pending.values(), key=lambda each: (is_keyed(each), len(fixed(each))))
        if not is_keyed(lookup):
            by = fixed(lookup)
            counts = Derived(0, Select(lookup, (*by, Fold("count(*)", (), INT8)), keys=len(by)))
            most = Fold("max({0})", (ColumnValue(0, f"c{len(by)}", INT8),), INT8)
            yield Select(counts, (written("most", "COALESCE({0}, 1)", (most,), INT8),))
        del pending[lookup.number]


def _can_restrict(node: Filter | Join, value: Expr) -> bool:
    """A condition drops rows only of the tables below it, and not of an outer join's kept side."""
    if isinstance(node, Join) and node.kind != "INNER":
        return node.kind == "LEFT" and _inside(node.right, value)
    return _inside(node, value)


def _inside(root: Relation, value: Expr) -> bool:
    numbers = {node.number for node in nodes(root) if isinstance(node, _Lookup)}
    return all(column.scan in numbers for column in columns_in(value))


def _public_lookups(
    relation: Relation | Select | SetOperation | None, private: set[int]
) -> Iterator[_Lookup]:
    """The largest joined parts that can be read alone and hold no private row."""
    match relation:
        case Scan() | Injected() | Derived() if private.isdisjoint(_scans(relation)) and not outside_columns(
            relation
        ):
            yield relation
        case Derived(_, inner) | Filter(inner) | Select(inner):
            yield from _public_lookups(inner, private)
        case Join(left, right) | SetOperation(_, left, right):
            yield from _public_lookups(left, private)
            yield from _public_lookups(right, private)
