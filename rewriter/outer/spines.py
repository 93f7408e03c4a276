"""Answer `spine LEFT JOIN private ... GROUP BY`, whose unmatched rows would tell who is missing.

The inner join's groups are released, and the spine's own groups are joined to them above the release.
A group that was not released gets what PostgreSQL gives an unmatched one. As after any outer join to
released groups, such a value is blanked if the group may only have been withheld.
"""

from collections.abc import Callable, Iterable, Sequence

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.outer.split import Split
from pgveil.rewriter.plan import Expr, Node
from pgveil.rewriter.relational.blocks import Binder
from pgveil.rewriter.relational.clauses import GroupBy, targets
from pgveil.rewriter.relational.layers import not_grouped
from pgveil.rewriter.relational.names import Ctes
from pgveil.rewriter.relational.spines import Spine
from pgveil.rewriter.scalar.expressions import bind, bind_condition, known
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.template import hole
from pgveil.rewriter.syntax.tree import (
    builtin_name,
    children,
    clone,
    column_reference,
    deparse,
    parse_one,
    strings,
    walk,
)

_IGNORE_REPEATS = ("min", "max", "bool_or", "bool_and", "every", "bit_or", "bit_and")
_OF_ONE_ROW = ("avg", "mode", "percentile_cont", "percentile_disc")  # However often that is repeated.
_COUNTS = ("count", "regr_count")


class SpineRewriter:
    """Changes `select` in place. Requires: its FROM is that of the matched rows."""

    def __init__(
        self, select: pb.SelectStmt, spine: Spine, ctes: Ctes, binder: Binder, context: Context
    ) -> None:
        self._spine, self._unmatched = spine, spine.unmatched
        self._matched = clone(spine.rows)
        del self._matched.from_clause[:]
        self._matched.from_clause.extend(select.from_clause)
        rows = binder.source(select, ctes)
        self._scope = scope = binder.scope(rows, ctes)
        outputs = targets(select, scope)
        self._by = GroupBy(select, outputs, scope)
        self._own: list[pb.Node] = []  # The aggregates of the spine alone, s0, s1 and so on.
        self._released: list[pb.Node] = []  # Those of the matched rows, r0, r1 and so on.
        self._needs_single_rows = False
        self._split = Split(select, outputs, rows, scope, context, self._by, self._aggregate)
        self._keys = [key for key in self._split.keys if not self._unmatched.is_read_by(key)]
        self._private_keys = [key for key in self._split.keys if key not in self._keys]
        self._check_keys()

    def finish(self, cut: Callable[[pb.SelectStmt], None], stage: Callable[[pb.SelectStmt], int]) -> None:
        """`cut` cuts a block in place, and `stage` makes a count an input that the stage computes first."""

        def subquery(select: pb.SelectStmt) -> str:
            cut(select)
            return f"({deparse(pb.Node(select_stmt=select))})"

        shown = [
            *map(self._key_column, self._split.keys),
            *map(self._aggregate_column, self._split.aggregates),
        ]
        source = f"{subquery(self._groups(self._spine.rows, self._keys, 's', self._own))} spine"
        if self._released or self._private_keys:
            groups = self._groups(self._matched, [*self._keys, *self._private_keys], "r", self._released)
            # Arrays compare NULL as a value, and can be hashed.
            same = [
                f"ARRAY[spine.k{at}::{key.type.bare.sql}] = ARRAY[released.k{at}]"
                for at, key in enumerate(self._keys)
            ]
            # In an array of arrays, NULL is the same as an empty one.
            arrays = (at for at, key in enumerate(self._keys) if key.type.is_array)
            same += [f"(spine.k{at} IS NULL) = (released.k{at} IS NULL)" for at in arrays]
            same += ["spine.set = released.set"] if len(self._by.sets) > 1 else []
            source += f" LEFT JOIN {subquery(groups)} released ON {' AND '.join(same) or 'true'}"
        if self._needs_single_rows:
            source += f", ({hole(stage(self._single_rows_check()))}) checked"
        self._split.read_from(f"SELECT {', '.join(shown)} FROM {source}")

    def _check_keys(self) -> None:
        """With a private key, whether a group has a row of NULLs depends on each of its spine's rows."""
        sets = self._by.sets
        self._needs_single_rows |= bool(self._private_keys)
        if len(sets) > 1 and (self._private_keys or len(set(sets)) < len(sets)):
            raise Unsupported(
                "these grouping sets are not supported over an outer join that keeps public rows",
                hint="Use an inner join, or only the public side's columns, each set once.",
            )
        if not all(map(self._unmatched.is_null, self._private_keys)):
            raise Unsupported(
                "a group key would put the public rows that nobody matches among those that people do",
                hint="Group by the private column itself, and use coalesce or CASE in the select list.",
            )
        if self._needs_single_rows and not all(set(keys) & set(self._keys) for keys in sets):
            raise Unsupported(
                "this would count the public rows that nobody matches, and which they are is private",
                hint="Use an inner join, or count a column of the private side in place of *.",
            )

    def _aggregate(self, call: Message) -> str:
        """SQL for its value, over the spine's groups and the released ones."""
        if not isinstance(call, pb.FuncCall):
            raise Unsupported(
                "a JSON aggregate is not supported on private rows", hint="Use count, sum or avg."
            )
        inner = call
        while builtin_name(inner.funcname) in ("pgveil.margin", "pgveil.bounded"):
            inner = inner.args[0].func_call if inner.args[0].HasField("func_call") else pb.FuncCall()
        name = builtin_name(inner.funcname)
        inputs = [sort.sort_by.node for sort in inner.agg_order] if inner.agg_within_group else inner.args
        parts = [
            part for node in inputs for part in node.a_array_expr.elements or node.row_expr.args or [node]
        ]
        values = [known(bind(node, self._scope)) for node in parts]
        conditions = [bind_condition(inner.agg_filter, self._scope)] if inner.HasField("agg_filter") else []
        if inner is call and not self._unmatched.is_read_by(*values, *conditions):
            if name in _IGNORE_REPEATS or call.agg_distinct:
                return self._of_spine(call)
            if name in _OF_ONE_ROW:
                self._needs_single_rows = True
                return self._of_spine(call)
        # A row or a vector is not NULL just because one of its parts is.
        nulls = [self._unmatched.is_null(value) for value in values]
        is_null = any(nulls) if len(parts) == len(inputs) else name == "pgveil.vector_sum" and all(nulls)
        is_skipped = is_null or any(map(self._unmatched.fails, conditions))
        if not (is_skipped or (name == "sum" and self._unmatched.adds_nothing(values[0]))):
            self._needs_single_rows = True
        self._released.append(pb.Node(func_call=call))
        released = f"released.r{len(self._released) - 1}"
        if builtin_name(call.funcname) == "pgveil.margin":
            return released
        if is_skipped:
            return f"COALESCE({released}, 0)" if name in _COUNTS else released
        if name in _COUNTS:
            return f"COALESCE({released}, {self._of_spine(inner)}::int8)"
        # In an array, a released NULL is not taken for a missing group.
        return self._boxed(released, inner)

    def _boxed(self, released: str, call: pb.FuncCall) -> str:
        name = builtin_name(call.funcname)
        is_array = call.agg_within_group and (
            _is_array(call.args[0])
            if call.args
            else bind(call.agg_order[0].sort_by.node, self._scope).type.is_array
        )
        if name == "pgveil.vector_sum" or is_array:
            raise Unsupported(
                f"this {name} would take in the public rows that nobody matches", hint="Use an inner join."
            )
        self._released[-1] = expression("ARRAY[$1]", self._released[-1])
        return f"(SELECT COALESCE({released}, ARRAY[{self._of_spine(call)}]))[1]"

    def _of_spine(self, call: pb.FuncCall) -> str:
        """The aggregate's value if no row of the spine is matched."""
        node = pb.Node(func_call=call)
        if any(isinstance(each, pb.SubLink) for each in walk(node)):
            raise Unsupported(
                "an aggregate with a subquery could take in the public rows that nobody matches",
                hint="Use an inner join, or add FILTER (WHERE a private column IS NOT NULL).",
            )
        self._blank_private_columns([node])
        self._own.append(node)
        return f"spine.s{len(self._own) - 1}"

    def _blank_private_columns(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if not (isinstance(message, pb.Node) and message.HasField("column_ref")):
                self._blank_private_columns(children(message))
            elif self._unmatched.is_read_by(column := self._scope.column(strings(message.column_ref.fields))):
                message.CopyFrom(expression(f"NULL::{column.type.sql}"))

    def _key_column(self, key: Expr) -> str:
        if key in self._keys:
            return f"spine.k{self._keys.index(key)}::{key.type.sql}"  # USING may have widened it.
        return f"released.k{len(self._keys) + self._private_keys.index(key)}"

    def _aggregate_column(self, aggregate: str | tuple[Expr, ...]) -> str:
        if isinstance(aggregate, str):
            return aggregate
        if len(self._by.sets) == 1:
            return "0"
        self._own.append(self._grouping(aggregate))
        return f"spine.s{len(self._own) - 1}"

    def _groups(
        self, rows: pb.SelectStmt, keys: Sequence[Expr], prefix: str, aggregates: Sequence[pb.Node]
    ) -> pb.SelectStmt:
        """The keys are k0, k1 and so on. With several grouping sets, `set` tells them apart."""
        select = clone(rows)
        columns = [(f"k{at}", self._spelling(key)) for at, key in enumerate(keys)]
        columns += [(f"{prefix}{at}", aggregate) for at, aggregate in enumerate(aggregates)]
        if len(self._by.sets) > 1:
            columns.append(("set", self._grouping(keys)))
            sets = (", ".join(str(keys.index(key) + 1) for key in each) for each in self._by.sets)
            by = f"GROUPING SETS ({', '.join(f'({each})' for each in sets)})"
        else:
            by = ", ".join(str(at + 1) for at in range(len(keys))) or "()"
        select.target_list.extend(
            pb.Node(res_target=pb.ResTarget(name=name, val=val)) for name, val in columns
        )
        select.group_clause.extend(parse_one(f"SELECT GROUP BY {by}").select_stmt.group_clause)
        return select

    def _single_rows_check(self) -> pb.SelectStmt:
        """It fails, before the charge, if a group has several of the spine's rows."""
        groups = self._groups(self._spine.rows, self._keys, "s", ())
        groups.having_clause.CopyFrom(expression("pg_catalog.count(*) > 1"))
        check = parse_one(
            "SELECT pg_catalog.count(pgveil.several_spine_rows()) FROM (SELECT) several"
        ).select_stmt
        check.from_clause[0].range_subselect.subquery.select_stmt.CopyFrom(groups)
        return check

    def _grouping(self, keys: Sequence[Expr]) -> pb.Node:
        return pb.Node(grouping_func=pb.GroupingFunc(args=map(self._spelling, keys)))

    def _spelling(self, key: Expr) -> pb.Node:
        """As it was written. Any other key is a column that those fix."""
        for target, value in self._by.written:
            if value == key and not isinstance(target.value, Node):
                return target.value
        for alias, columns in self._scope.tables.items():
            for name, value in columns:
                if value == key:
                    return column_reference(*filter(None, (alias, name)))
        raise not_grouped()


def _is_array(fractions: pb.Node) -> bool:
    is_cast = bool(fractions.type_cast.type_name.array_bounds)
    return is_cast or fractions.HasField("a_array_expr") or "{" in fractions.a_const.sval.sval
