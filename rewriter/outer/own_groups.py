"""Whether each row that looks up a group is itself one of the rows from which that group was made.

A row then misses its group only if that was withheld, and the earlier answer counts such people.
This decides between an answer and a refusal, and never touches privacy.
"""

from collections.abc import Hashable

from pgveil.rewriter.function import Form
from pgveil.rewriter.lineage import Lineage
from pgveil.rewriter.outer.centres import rows_before_centres
from pgveil.rewriter.ownership import Proof, equalities, uncast
from pgveil.rewriter.plan import Call, ColumnValue, Expr, Filter, Injected, Join, Node, Release, Scan
from pgveil.rewriter.trees import is_call, nodes, operands, part_names

# They follow from the tables.
_IMPLIED = (Form.HAS_OWNER, Form.ROW_FILTER, Form.LINK, Form.UNDER_CAP)


def lookup_keys(release: Release, answer: Injected) -> list[Expr]:
    """The values by which its rows look up that answer's groups."""
    lineage = Lineage(release)
    tests = (node.arguments for node in nodes(release) if is_call(node, Form.SAME_GROUP))
    return [
        text.arguments[0]
        for text, key in tests
        if isinstance(text, Call) and isinstance(key, ColumnValue) and answer in nodes(lineage.item(key))
    ]


def are_own_groups(earlier: Release, later: Release, keys: list[Expr]) -> bool:
    """Whether the later release has the earlier one's tables and conditions, and looks it up by its keys."""
    numbers = dict[Hashable, int]()
    there, here = _Shapes(earlier, numbers), _Shapes(later, numbers)
    proof = Proof(pair for test in _conditions(later) for pair in equalities(test))
    looked_up = {here.of(each) for key in keys for each in proof.equal_to(uncast(key))}
    return (
        {there.of(uncast(key)) for key in earlier.keys or ()} <= looked_up
        and _tables(earlier) <= _tables(later)
        and set(map(there.of, _conditions(earlier))) <= set(map(here.of, _conditions(later)))
    )


def _tables(release: Release) -> set[object]:
    return {node.table for node in nodes(release) if isinstance(node, Scan)}


def _conditions(release: Release) -> list[Expr]:
    steps = (node for node in nodes(rows_before_centres(release)) if isinstance(node, Filter | Join))
    tests = (test for step in steps if step.condition for test in operands(Form.AND, step.condition))
    return [test for test in tests if not is_call(test, *_IMPLIED)]


class _Shapes:
    """Numbers the parts of a plan, so that two which differ only in their tables' aliases get the same."""

    def __init__(self, release: Release, numbers: dict[Hashable, int]) -> None:
        self._lineage, self._numbers = Lineage(release), numbers
        self._columns: dict[ColumnValue, int] = {}

    def of(self, part: object) -> int:
        match part:
            case ColumnValue():
                if part not in self._columns:
                    self._columns[part] = self._of_column(part)
                return self._columns[part]
            case Call() if is_call(part, Form.EQUALS):
                return self._number(frozenset(map(self.of, part.arguments)))
            case Node():
                names = (name for name in part_names(part) if name not in ("number", "block"))
                return self._number((type(part), *(self.of(getattr(part, name)) for name in names)))
            case tuple():
                return self._number(tuple(map(self.of, part)))
        return self._number(("value", part))

    def _of_column(self, column: ColumnValue) -> int:
        match self._lineage.definitions(column):
            case []:
                return self._number((self.of(self._lineage.item(column)), column.name))
            case [definition, *others] if all(each == definition for each in others):
                return self.of(definition)
            case definitions:
                return self.of(tuple(definitions))

    def _number(self, shape: Hashable) -> int:
        return self._numbers.setdefault(shape, len(self._numbers))
