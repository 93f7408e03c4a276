"""Make a block of the outer query read one input in place of its FROM and WHERE."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.plan import Expr, Node
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.relational.clauses import GroupBy, Target, is_aggregate, named_output, output_clauses
from pgveil.rewriter.relational.layers import not_grouped
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.scalar.expressions import bind, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import (
    children,
    column_reference,
    parse_one,
    strings,
    unwrap,
    walk,
    without_positions,
)

INPUT = "pgveil input"


class Split:
    """Changes `select` in place, so give it a copy where a refusal is not the end.

    With a GroupBy the input holds groups: `keys`, then `aggregates`. Without one it holds rows, whose
    columns are the `keys`, and aggregates are left to the stage.
    """

    def __init__(
        self,
        select: pb.SelectStmt,
        outputs: Sequence[Target],
        rows: Rows,
        scope: Scope,
        context: Context,
        by: GroupBy | None = None,
        aggregate: Callable[[Message], str] = str,
    ) -> None:
        self._select, self._rows, self._scope, self._context = select, rows, scope, context
        self._by, self._aggregate = by, aggregate
        self.keys: list[Expr] = list(by.keys if by else ())
        self.aggregates: list[str | tuple[Expr, ...]] = []  # SQL, or the keys in a GROUPING().
        self._exposed: dict[str, dict[str, str]] = {}
        spellings = [(target.value, key) for target, key in (by.written if by else ())]
        self._spellings = [
            (without_positions(node), key) for node, key in spellings if not isinstance(node, Node)
        ]
        self._key_kinds = {type(unwrap(node)) for node, _ in self._spellings} - {pb.A_Const, pb.ColumnRef}
        self._rewrite(outputs)

    def read_from(self, sql: str) -> None:
        """`sql` yields the keys and then the aggregates."""
        names = [
            *(f"key {at}" for at in range(len(self.keys))),
            *(f"aggregate {at}" for at in range(len(self.aggregates))),
        ]
        items = [f"({sql}) {identifier(INPUT)}" + (f"({', '.join(map(identifier, names))})" if names else "")]
        # Subqueries in the select list find the block's columns under their old names.
        for alias, columns in self._exposed.items():
            renamed = (f"{identifier(INPUT, new)} AS {identifier(old)}" for old, new in columns.items())
            items.append(f"LATERAL (SELECT {', '.join(renamed)}) {identifier(alias)}")
        del self._select.from_clause[:]
        self._select.from_clause.extend(parse_one(f"SELECT FROM {', '.join(items)}").select_stmt.from_clause)

    def _rewrite(self, outputs: Sequence[Target]) -> None:
        select = self._select
        del select.target_list[:]
        for name, value in outputs:
            target = select.target_list.add().res_target
            target.name = name
            if isinstance(value, Node):
                target.val.CopyFrom(column_reference(INPUT, self._key_column(value)))
            else:
                target.val.CopyFrom(value)
                self._redirect([target.val])
        orderings = [*(sort.sort_by.node for sort in select.sort_clause), *select.distinct_clause]
        self._redirect(node for node in orderings if named_output(node, outputs) is None)
        self._redirect(
            [*select.window_clause, *([select.having_clause] if select.HasField("having_clause") else [])]
        )
        select.ClearField("where_clause")
        if self._by is None:
            self._redirect(select.group_clause)
            return
        if select.HasField("having_clause"):
            select.where_clause.CopyFrom(select.having_clause)
        for clause in ("group_clause", "group_distinct", "having_clause"):
            select.ClearField(clause)

    def _redirect(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if isinstance(message, pb.Node) and (name := self._column_for(message)):
                message.CopyFrom(column_reference(INPUT, name))
            elif isinstance(message, pb.SelectStmt):
                self._expose_to(message)
            else:
                self._redirect(children(message))

    def _column_for(self, node: pb.Node) -> str | None:
        syntax = unwrap(node)
        if isinstance(syntax, pb.ColumnRef):
            value = self._find(strings(syntax.fields))
            return self._key_column(value) if value else None
        if self._by and is_aggregate(syntax):
            return self._aggregate_column(self._aggregate(syntax))
        if self._by and isinstance(syntax, pb.GroupingFunc):
            return self._aggregate_column(
                tuple(known(bind(argument, self._scope)) for argument in syntax.args)
            )
        if type(syntax) in self._key_kinds:
            bare = without_positions(node)
            value = next((key for spelling, key in self._spellings if spelling == bare), None)
            with suppress(Unsupported):
                if (value := value or known(bind(node, self._scope))) in self.keys:
                    return self._key_column(value)
        return None

    def _find(self, names: Sequence[str]) -> Expr | None:
        """None for a name from a query around this one."""
        if (value := self._scope.find(names)) is None and names[-2:][0] in self._scope.tables:
            self._scope.column(names)  # A whole row, which this refuses.
        return value

    def _is_available(self, value: Expr) -> bool:
        """PostgreSQL also allows a column that the keys fix."""
        if self._by is None or value in self.keys:
            return True
        return len(self._by.sets) == 1 and bool(self._by.keys) and value in self._rows.given(self._by.keys)

    def _key_column(self, value: Expr) -> str:
        if not self._is_available(value):
            raise not_grouped()
        if value not in self.keys:
            self.keys.append(value)
        return f"key {self.keys.index(value)}"

    def _aggregate_column(self, aggregate: str | tuple[Expr, ...]) -> str:
        if aggregate not in self.aggregates:
            self.aggregates.append(aggregate)
        return f"aggregate {self.aggregates.index(aggregate)}"

    def _expose_to(self, subquery: pb.SelectStmt) -> None:
        messages = list(walk(subquery))
        own = {each.aliasname for each in messages if isinstance(each, pb.Alias)}
        own |= {
            each.relname for each in messages if isinstance(each, pb.RangeVar) and not each.HasField("alias")
        }
        for names in (strings(each.fields) for each in messages if isinstance(each, pb.ColumnRef)):
            value = self._scope.find(names) if names[-2:][0] in own else self._find(names)
            if value and self._is_available(value):
                tables = (
                    alias for alias, columns in self._scope.tables.items() if (names[0], value) in columns
                )
                alias = names[-2] if len(names) > 1 else next(tables, "")
                self._exposed.setdefault(alias or "pgveil columns", {})[names[-1]] = self._key_column(value)
        if self._by and any(self._may_borrow(each) for each in messages if isinstance(each, pb.SelectStmt)):
            raise Unsupported(
                "an aggregate in a subquery may belong to the query around it",
                hint="Give the subquery's table an alias, and put it before each aggregated column.",
            )

    def _may_borrow(self, block: pb.SelectStmt) -> bool:
        """PostgreSQL gives an aggregate to the query whose columns it takes, even from inside a subquery."""
        inside = [each for item in block.from_clause for each in walk(item, stop_at=pb.SelectStmt)]
        references = [each for each in inside if isinstance(each, pb.RangeVar)]
        provided = {(each.aliasname,) for each in inside if isinstance(each, pb.Alias)}
        provided |= {(each.relname,) for each in references if not each.HasField("alias")}
        columns = {
            column.name
            for each in references
            if (table := self._context.table(each))
            for column in table.columns
        }
        clauses = [*output_clauses(block), block.where_clause, *block.from_clause]
        for call in (
            each for clause in clauses for each in walk(clause, stop_at=pb.SelectStmt) if is_aggregate(each)
        ):
            used = [strings(each.fields) for each in walk(call) if isinstance(each, pb.ColumnRef)]
            outside = [
                names
                for names in used
                if (names[:-1] not in provided if names[1:] else names[0] not in columns)
            ]
            if used and used == outside and any(self._scope.find(names) for names in used):
                return True
        return False
