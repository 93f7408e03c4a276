"""What one row costs the source. The constants are generous for a current processor.

Constants, injected values and public columns count at their real lengths. A private value never does: it
counts as an ordinary one, or the estimate itself would tell of it.
"""

from collections.abc import Iterable, Mapping
from math import prod

from pgveil.model.policy import Name, Table
from pgveil.rewriter.function import Form
from pgveil.rewriter.lineage import Lineage
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Injected,
    Join,
    Release,
    Scan,
    Select,
    SetOperation,
    Subquery,
    UpFront,
    Values,
)
from pgveil.rewriter.safety.up_front import is_merged
from pgveil.rewriter.safety.widths import chosen_from
from pgveil.rewriter.scalar.guards import MAX_STRING_BYTES, MAX_TEXT_BYTES
from pgveil.rewriter.scalar.moment_text import READ_MOMENT
from pgveil.rewriter.scalar.text_functions import PADS, PATTERN_MATCHES, REGEX_MATCHES, SEARCHES
from pgveil.rewriter.timing.public_sizes import PublicSizes
from pgveil.rewriter.trees import is_call, nodes
from pgveil.rewriter.types import FLOATS, STRINGS

JOIN_SECONDS, SORT_SECONDS = 100e-9, 1e-6

# For a call, and for a byte. Text functions allocate, and go character by character.
_QUICK, _ON_TEXT = (40e-9, 2e-9), (400e-9, 14e-9)
_SERIES_SECONDS, _WHOLE_POWER_SECONDS, _MOMENT_SECONDS = 25e-6, 2e-6, 20e-6
_ORDINARY_TEXT = 50
_ORDINARY_BYTES = {**dict.fromkeys((*STRINGS, "jsonb"), _ORDINARY_TEXT), "numeric": 8}
_SHORT_LIST, _ENTRY_BYTES = 1000, 40
_FLOAT_DIGITS = 330
_GROWING = (*PADS, "round", "trunc")  # To a length that a constant gives.
_THROUGH_FLOATS = ("exp", "^", "power", "pow")


class RowCost:
    def __init__(
        self, release: Release, values: Values, tables: Mapping[Name, Table], sizes: PublicSizes
    ) -> None:
        self._values, self._tables, self._sizes = values, tables, sizes
        self.lineage, self._lengths, self._merged = Lineage(release), dict[int, int](), dict[int, float]()

    def seconds(self, parts: Iterable[object]) -> float:
        return sum(map(self._own_seconds, parts))

    def bytes_made(self, parts: Iterable[object]) -> int:
        """PostgreSQL frees what a row's expressions compute only once it is done with the row."""
        return sum(self._length(node) for node in parts if isinstance(node, Call))

    def hashing_seconds(self, parts: Iterable[object], rows: float) -> float:
        """For the hash tables of long lists, which are built only once a row needs them.

        The values can be chosen to collide, so the time is measured. A probe then takes its share of it.
        """
        lists = (node.arguments[-1] for node in parts if is_call(node, Form.IN) and _is_hashed(node))
        long = [each for each in lists if isinstance(each, Constant) and self._length(each) > _SHORT_LIST]
        entries = [self._length(each) / _ENTRY_BYTES for each in long]
        return sum(
            self._sizes.hashing_seconds(each) * (1 + rows / n) for each, n in zip(long, entries, strict=True)
        )

    def _own_seconds(self, node: object) -> float:
        match node:
            case Call():
                return self._call_seconds(node)
            case ColumnValue():
                item = self.lineage.item(node)
                if isinstance(item, Derived) and item.query and is_merged(item.query):
                    return sum(map(self._written_out_seconds, self.lineage.definitions(node)))
            case Join() | Subquery():
                return JOIN_SECONDS
            case ExactAggregate(_, arguments, over=over):
                sorted_by = (*over.partition, *(sort.value for sort in over.order)) if over else ()
                return self.sort_seconds((*arguments, *sorted_by))
            case SetOperation(_, left, right):
                return self.sort_seconds((*left.columns, *right.columns))
            case Select(_, columns) if not is_merged(node):
                return self.sort_seconds(columns)
        return 0

    def _written_out_seconds(self, definition: Expr) -> float:
        """The planner writes a merged subquery's column out again at each use."""
        if id(definition) not in self._merged:
            self._merged[id(definition)] = self.seconds(nodes(definition, stop_at=UpFront))
        return self._merged[id(definition)]

    def sort_seconds(self, values: Iterable[Expr]) -> float:
        return SORT_SECONDS + _ON_TEXT[1] * sum(
            max(0, self._length(each) - _ORDINARY_TEXT) for each in values
        )

    def _call_seconds(self, call: Call) -> float:
        lengths = [self._length(each) for each in call.arguments]
        if is_call(call, Form.IN) and _is_hashed(call):
            lengths[-1] = min(lengths[-1], _ORDINARY_TEXT)
        each_call, each_byte = _ON_TEXT if _is_text_function(call) else _QUICK
        each_call += _series_seconds(call) + (_MOMENT_SECONDS if call.function.name == READ_MOMENT else 0)
        return each_call + each_byte * (sum(lengths) + self._length(call)) + _QUICK[1] * _pairs(call, lengths)

    def _length(self, value: Expr) -> int:
        """In bytes, of a value whose type does not fix it."""
        if isinstance(value, Constant):
            is_sized = value.type.is_array or value.type.kind in _ORDINARY_BYTES
            return len(self._values[value] or b"") if is_sized else 0
        if isinstance(value, Call) and value.type.is_array:
            return sum(map(self._length, value.arguments))
        if value.type.element.kind not in _ORDINARY_BYTES:
            return 0
        if id(value) not in self._lengths:
            self._lengths[id(value)] = self._grown(value) or _ORDINARY_BYTES[value.type.element.kind]
        return self._lengths[id(value)]

    def _grown(self, value: ColumnValue | Call | ExactAggregate | Subquery) -> int:
        match value:
            case ColumnValue():
                match item := self.lineage.item(value):
                    case Scan() if self._tables[item.table].ownership:
                        return 0
                    case Scan() | Injected():
                        return self._sizes.longest(item, value)
                return max(map(self._length, self.lineage.definitions(value)))
            case Subquery(select):
                return max(map(self._length, select.columns))
            case ExactAggregate(_, arguments):
                return max(map(self._length, arguments), default=0)
        longest = value.function.longest
        return self._computed(value) if longest is None else min(self._computed(value), longest)

    def _computed(self, call: Call) -> int:
        name, lengths = call.function.name, [self._length(each) for each in call.arguments]
        if chosen_from(call):
            return max(lengths)
        match call.arguments:
            case (_, Constant() as length, *_) if name in _GROWING:
                return lengths[0] + min(abs(int(self._values[length] or 0)), 2 * MAX_STRING_BYTES)
            case (number,) if number.type.kind in FLOATS:
                return _FLOAT_DIGITS if call.type.kind == "numeric" else 0
        if name == "replace":
            return lengths[0] + min(lengths[0] * lengths[2], MAX_STRING_BYTES)
        if name == "concat_ws":
            return sum(lengths) + lengths[0] * len(lengths)
        return (
            _FLOAT_DIGITS
            if name in _THROUGH_FLOATS
            else min(sum(lengths), max(*lengths, 0, 2 * MAX_TEXT_BYTES))
        )


def _series_seconds(call: Call) -> float:
    """A numeric's logarithm or power is summed as a series, unless the exponent is whole."""
    if call.type.kind != "numeric" or call.function.name not in (*_THROUGH_FLOATS, "ln", "log", "log10"):
        return 0
    exponent = call.arguments[-1]
    is_whole = isinstance(exponent, Constant) and exponent.sql.removesuffix("::numeric").strip("()").isdigit()
    return _WHOLE_POWER_SECONDS if is_whole and call.function.name in _THROUGH_FLOATS else _SERIES_SECONDS


def _is_hashed(membership: Call) -> bool:
    """PostgreSQL hashes a list only if both sides are of one type."""
    value, *_, listed = membership.arguments
    return isinstance(listed, Constant) and value.type.bare == listed.type.element.bare


def _pairs(call: Call, lengths: list[int]) -> float:
    """How often a function of quadratic cost compares or multiplies."""
    name = call.function.name
    if name in ("*", "/", "%", "mod", "div"):
        return prod(lengths) / 16  # A numeric has four digits to a word.
    if name not in (*PATTERN_MATCHES, *REGEX_MATCHES, *SEARCHES) or len(lengths) < 2:
        return 0
    # Ordinary text seldom starts to match. A longer one may have been made to, at every byte.
    text, sought = lengths[:2]
    pairs = sought * (min(text, _ORDINARY_TEXT) / 16 + max(0, text - _ORDINARY_TEXT))
    return min(pairs, MAX_TEXT_BYTES) if name in SEARCHES else pairs


def _is_text_function(call: Call) -> bool:
    """Not a cast, a construct such as CASE, or most operators, which only compare or copy."""
    name = call.function.name
    if not any(each.type.kind in STRINGS for each in (call, *call.arguments)):
        return False
    return (name.islower() and not isinstance(name, Form)) or name in REGEX_MATCHES or name.endswith("~~*")
