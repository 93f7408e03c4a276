"""Where the columns of a plan come from."""

from collections import defaultdict
from collections.abc import Mapping

from pgveil.model.policy import Name, Table
from pgveil.rewriter.plan import ColumnValue, Derived, Expr, FromItem, Scan, UpFront
from pgveil.rewriter.trees import column_position, columns_in, nodes, selects_of


class Lineage:
    def __init__(self, root: object) -> None:
        self._items = defaultdict[int, list[FromItem]](list)  # One item can stand in several places.
        for node in nodes(root):
            if isinstance(node, FromItem):
                self._items[node.number].append(node)

    def item(self, column: ColumnValue) -> FromItem:
        return self._items[column.scan][0]

    def definitions(self, column: ColumnValue) -> list[Expr]:
        """What a subquery's column is, on each side of a set operation. A table's column has none."""
        queries = (item.query for item in self._items[column.scan] if isinstance(item, Derived | UpFront))
        selects = (select for query in queries if query for select in selects_of(query))
        return [select.columns[column_position(column)] for select in selects]

    def written_out(self, values: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The values, and the definitions of all the columns that they read, short of an `UpFront`."""
        found, seen = list(values), set[ColumnValue]()
        for value in found:
            for column in columns_in(value):
                if column not in seen and isinstance(self.item(column), Derived):
                    seen.add(column)
                    found += self.definitions(column)
        return tuple(found)


def reads_private(root: object, tables: Mapping[Name, Table]) -> bool:
    return any(isinstance(node, Scan) and tables[node.table].ownership for node in nodes(root))
