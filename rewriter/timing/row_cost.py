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
    Unnested,
    UpFront,
    Values,
)
from pgveil.rewriter.safety.gathered import gathered_values
from pgveil.rewriter.safety.up_front import is_merged
from pgveil.rewriter.safety.widths import chosen_from
from pgveil.rewriter.scalar.array_functions import ARRAY_MATCHES, ARRAY_OF, ARRAY_SEARCHES
from pgveil.rewriter.scalar.citext import searches_by_regex
from pgveil.rewriter.scalar.guards import (
    MAX_ARRAY_ELEMENTS,
    MAX_STRING_BYTES,
    MAX_TEXT_BYTES,
    MAX_VALUE_BYTES,
)
from pgveil.rewriter.scalar.moment_text import READ_MOMENT
from pgveil.rewriter.scalar.money_functions import CONVERT_MONEY
from pgveil.rewriter.scalar.regex_functions import takes_regex
from pgveil.rewriter.scalar.signatures import BY_FORMAT
from pgveil.rewriter.scalar.text_functions import PADS, PATTERN_MATCHES, REGEX_MATCHES, SEARCHES
from pgveil.rewriter.timing.public_sizes import PublicSizes
from pgveil.rewriter.trees import is_call, nodes
from pgveil.rewriter.types import FLOATS, STRINGS, UNBOUNDED

JOIN_SECONDS, SORT_SECONDS = 100e-9, 1e-6

# For a call, and for a byte. Text functions allocate, and go character by character.
_QUICK, _ON_TEXT = (40e-9, 2e-9), (400e-9, 14e-9)
_SERIES_SECONDS, _WHOLE_POWER_SECONDS, _MOMENT_SECONDS = 25e-6, 2e-6, 20e-6
_ORDINARY_TEXT = 50
_ORDINARY_BYTES = {**dict.fromkeys(UNBOUNDED, _ORDINARY_TEXT), "numeric": 8}
_ORDINARY_ELEMENTS, _ELEMENT_BYTES = 10, 8
_ELEMENT_PAIR = 10  # Comparing two elements counts as this many pairs of bytes.
# For a call, and for a byte. The matcher starts afresh for each match, and builds its states anew.
_ON_REGEX = (5e-6, 500e-9)
_SHORT_LIST, _ENTRY_BYTES = 1000, 40
_FLOAT_DIGITS = 330
_READ_IN_FULL = ("json", "citext", "bytea")  # Each call parses, folds or encodes them.
_GROWING = (*PADS, "round", "trunc")  # To a length that a constant gives.
_PRINTS = (Form.CAST, "encode", "spelt once")
_SWELLS = {"bytea": 4, "array": 3, "json": 6}  # How many times as long a value can be once it is converted.
_THROUGH_FLOATS = ("exp", "^", "power", "pow")


class RowCost:
    def __init__(
        self, release: Release, values: Values, tables: Mapping[Name, Table], sizes: PublicSizes
    ) -> None:
        self._values, self._tables, self._sizes = values, tables, sizes
        self.lineage, self._lengths, self._merged = Lineage(release), dict[int, int](), dict[int, float]()
        self._elements: dict[int, float] = {}
        self.gathered: dict[ExactAggregate, float] = {}  # How many values each string_agg or array_agg takes.

    def seconds(self, parts: Iterable[object]) -> float:
        return sum(map(self._own_seconds, parts))

    def bytes_made(self, parts: Iterable[object]) -> int:
        """PostgreSQL frees what a row's expressions compute only once it is done with the row."""
        return sum(self._length(node) + self._discarded(node) for node in parts if isinstance(node, Call))

    def _discarded(self, call: Call) -> int:
        """The guard of a replacement by regular expression makes it in full, to see how long it is."""
        is_replacement = call.function.name == "regexp_replace" or (
            call.function.name == "replace" and searches_by_regex(call.function)
        )
        return self._length(call.arguments[0]) * self._length(call.arguments[2]) if is_replacement else 0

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

    def elements(self, array: Expr) -> float:
        """Like a length, their number is an ordinary one if the array is stored in a private row."""
        if id(array) not in self._elements:
            self._elements[id(array)] = self._count_elements(array)
        return self._elements[id(array)]

    def _count_elements(self, array: Expr) -> float:
        match array:
            case Constant():
                return 1 + (self._values[array] or b"").count(b",")
            case ExactAggregate(gathers=True):
                return min(self.gathered.get(array, 1), MAX_ARRAY_ELEMENTS)
            case Call(function, (text, *_)) if function.name == "string_to_array":
                return min(self._length(text), MAX_ARRAY_ELEMENTS)
            case Call(function, arguments) if function.name == ARRAY_OF:
                return len(arguments)
            case Call(function) if function.name == "regexp_match":
                return self._length(array.arguments[1])
            case Call(_, arguments) | ExactAggregate(_, arguments):
                return max((self.elements(each) for each in arguments if each.type.is_array), default=1)
            case Subquery(select):
                return max(map(self.elements, select.columns))
        item = self.lineage.item(array)
        if isinstance(item, Scan) and self._tables[item.table].ownership:
            return _ORDINARY_ELEMENTS
        if isinstance(item, Scan | Injected):
            return self._sizes.most_elements(item, array)
        return max(map(self.elements, self.lineage.definitions(array)), default=1)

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
        each_call += _series_seconds(call) + (_MOMENT_SECONDS if _reads_text(call) else 0)
        if takes_regex(call.function) or searches_by_regex(call.function):
            each_call += _ON_REGEX[0] + _ON_REGEX[1] * lengths[0]
        pairs = _pairs(call, lengths) + self._element_pairs(call)
        return each_call + each_byte * (sum(lengths) + self._length(call)) + _QUICK[1] * pairs

    def _element_pairs(self, call: Call) -> float:
        """A search of an array compares each element with all that it looks for."""
        arrays = [each for each in call.arguments if each.type.is_array]
        if not arrays or call.function.name not in (*ARRAY_MATCHES, *ARRAY_SEARCHES):
            return 0
        one, other = call.arguments
        counts = [self.elements(each) if each.type.is_array else 1 for each in (one, other)]
        compared = min(counts[0] * self._length(other), counts[1] * self._length(one))
        return _ELEMENT_PAIR * prod(counts) + compared

    def _length(self, value: Expr) -> int:
        """In bytes, of a value whose type does not fix it."""
        if isinstance(value, Constant):
            is_sized = value.type.is_array or value.type.kind in _ORDINARY_BYTES
            return len(self._values[value] or b"") if is_sized else 0
        if value.type.kind not in (*_ORDINARY_BYTES, "record"):
            return 0
        if id(value) not in self._lengths:
            self._lengths[id(value)] = self._grown(value) or _ORDINARY_BYTES.get(value.type.kind, 0)
        return self._lengths[id(value)]

    def _grown(self, value: ColumnValue | Call | ExactAggregate | Subquery) -> int:
        match value:
            case ColumnValue():
                match item := self.lineage.item(value):
                    case Scan() if self._tables[item.table].ownership:
                        return 0
                    case Scan() | Injected():
                        return self._sizes.longest(item, value)
                    case Unnested(_, array):
                        return self._length(array)
                return max(map(self._length, self.lineage.definitions(value)))
            case Subquery(select):
                return max(map(self._length, select.columns))
            case ExactAggregate(_, arguments, gathers=True):
                each = _ELEMENT_BYTES + sum(map(self._length, gathered_values(value)))
                return min(round(self.elements(value) * each), MAX_VALUE_BYTES)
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
        if name == "array_to_string":
            return 3 * lengths[0] + round(self.elements(call.arguments[0]) * lengths[1])
        if name in ("string_to_array", ARRAY_OF, "regexp_match"):
            copies = self.elements(call) if name == "regexp_match" else 1  # Groups can nest.
            return round(copies * sum(lengths) + self.elements(call) * _ELEMENT_BYTES)
        if (
            name in _PRINTS
            and call.type.kind in (*STRINGS, "jsonb")
            and (swell := _SWELLS.get(call.arguments[0].type.kind))
        ):
            return swell * lengths[0]
        if name in ("replace", "regexp_replace"):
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
    if call.function.name == CONVERT_MONEY:
        return _WHOLE_POWER_SECONDS
    if call.type.kind != "numeric" or call.function.name not in (*_THROUGH_FLOATS, "ln", "log", "log10"):
        return 0
    exponent = call.arguments[-1]
    is_whole = isinstance(exponent, Constant) and exponent.sql.removesuffix("::numeric").strip("()").isdigit()
    return _WHOLE_POWER_SECONDS if is_whole and call.function.name in _THROUGH_FLOATS else _SERIES_SECONDS


def _reads_text(call: Call) -> bool:
    """Whether its guard is a large regular expression."""
    function = call.function
    is_address = (
        function.name is Form.CAST and function.result == "inet" and function.parameters[0] in STRINGS
    )
    return function.name == READ_MOMENT or function.total == BY_FORMAT or is_address


def _is_hashed(membership: Call) -> bool:
    """PostgreSQL hashes a list only if both sides are of one type, and never one of money."""
    value, *_, listed = membership.arguments
    is_alike = isinstance(listed, Constant) and value.type.bare == listed.type.element.bare
    return is_alike and value.type.kind != "money"


def _pairs(call: Call, lengths: list[int]) -> float:
    """How often a function of quadratic cost compares or multiplies."""
    name = call.function.name
    if name in ("*", "/", "%", "mod", "div"):
        return prod(lengths) / 16  # A numeric has four digits to a word.
    if takes_regex(call.function) or searches_by_regex(call.function) or call.function.total == BY_FORMAT:
        return lengths[0] * sum(lengths[1:])  # Each character can be matched, and replaced.
    if name in ("#>", "#>>") and call.function.parameters[0] == "json":
        return 2 * prod(lengths)  # A step from the end of an array parses all of it again.
    if name not in (*PATTERN_MATCHES, *REGEX_MATCHES, *SEARCHES, "string_to_array") or len(lengths) < 2:
        return 0
    # Ordinary text seldom starts to match. A longer one may have been made to, at every byte.
    text, sought = lengths[:2]
    pairs = sought * (min(text, _ORDINARY_TEXT) / 16 + max(0, text - _ORDINARY_TEXT))
    return min(pairs, MAX_TEXT_BYTES) if name in SEARCHES else pairs


def _is_text_function(call: Call) -> bool:
    """Not a cast, a construct such as CASE, or most operators, which only compare or copy."""
    name = call.function.name
    if any(each.type.kind in _READ_IN_FULL for each in call.arguments):
        return True
    if not any(each.type.kind in STRINGS for each in (call, *call.arguments)):
        return False
    return (name.islower() and not isinstance(name, Form)) or name in REGEX_MATCHES or name.endswith("~~*")
