"""Tell the plans on which every later pass is brief."""

from collections.abc import Iterable

from pgveil.rewriter.plan import ColumnValue, Injected, Origin, Select, Values
from pgveil.rewriter.trees import nodes

_MOST_NODES, _MOST_SELECTS, _MOST_BYTES = 150, 3, 1000


def is_small(origins: Iterable[Origin], values: Values) -> bool:
    """Not if it reads an earlier input, which can have any number of rows."""
    size = selects = 0
    for node in nodes(tuple(origins)):
        size += node.size if isinstance(node, ColumnValue) else 1
        if isinstance(node, Select):  # Each can multiply the work on those below it.
            selects += 1
        if size > _MOST_NODES or selects > _MOST_SELECTS or isinstance(node, Injected):
            return False
    return sum(len(value or b"") for value in values.values()) <= _MOST_BYTES
