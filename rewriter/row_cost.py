"""What one row costs the source, from the plan alone. The constants are generous for a current processor."""

from collections.abc import Iterable

from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Expr,
    Fold,
    Join,
    Select,
    SetOperation,
    Subquery,
    Values,
    nodes,
)
from pgveil.rewriter.scalar.guards import MAX_STRING_BYTES
from pgveil.rewriter.scalar.text_functions import PADS, PATTERN_MATCHES, REGEX_MATCHES
from pgveil.rewriter.types import STRINGS

JOIN_SECONDS, SORT_SECONDS = 100e-9, 1e-6

# For a call, and for a byte. Text functions allocate, and go character by character.
_QUICK, _ON_TEXT = (40e-9, 2e-9), (400e-9, 12e-9)
_ORDINARY_BYTES = {**dict.fromkeys((*STRINGS, "jsonb"), 50), "numeric": 8}
_GROWING = (*PADS, "round", "trunc")  # To a length that a constant gives.
_QUADRATIC = (*PATTERN_MATCHES, *REGEX_MATCHES, "replace", "translate", "btrim", "ltrim", "rtrim", *"*/%")


class RowCost:
    def __init__(self, values: Values) -> None:
        self._values, self._lengths = values, dict[int, int]()

    def seconds(self, parts: Iterable[object]) -> float:
        return sum(map(self._own_seconds, parts))

    def _own_seconds(self, node: object) -> float:
        match node:
            case Call(function, arguments):
                lengths = sorted(map(self._length, arguments))
                is_quadratic = function.name in _QUADRATIC and len(lengths) > 1
                pairs = lengths[-1] * lengths[-2] // 16 if is_quadratic else 0
                call, byte = _ON_TEXT if _is_text_function(node) else _QUICK
                return call + byte * (sum(lengths) + self._length(node)) + _QUICK[1] * pairs
            case ColumnValue(definition=Call() as definition):  # It is written out again at each use.
                return self.seconds(nodes(definition))
            case Join() | Subquery():
                return JOIN_SECONDS
            case Fold() | SetOperation():
                return SORT_SECONDS
            case Select():
                return SORT_SECONDS * bool(node.keys or node.order)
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


def _is_text_function(call: Call) -> bool:
    """Not an operator, a cast or a construct such as CASE, which only compare or copy."""
    name = call.function.name
    return (
        name.islower()
        and name != "cast"
        and any(each.type.kind in STRINGS for each in (call, *call.arguments))
    )
