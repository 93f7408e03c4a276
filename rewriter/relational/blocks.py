"""Turn a query block into rows: private ones below a release, or public ones."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import coalesce
from pgveil.rewriter.plan import (
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Injected,
    SetOperator,
    Sort,
    written,
)
from pgveil.rewriter.relational import joins, layers
from pgveil.rewriter.relational.across import Across
from pgveil.rewriter.relational.aggregates import bind_aggregate, bind_over, check_orderable
from pgveil.rewriter.relational.clauses import (
    GroupBy,
    direction,
    groups_rows,
    is_aggregate,
    is_plain_distinct,
    named_output,
    targets,
)
from pgveil.rewriter.relational.correlations import GROUPS, aggregate_name, correlation, gives_one_row
from pgveil.rewriter.relational.dependencies import TableGroup
from pgveil.rewriter.relational.gathering import check_gathering
from pgveil.rewriter.relational.lookups import Answer
from pgveil.rewriter.relational.names import Ctes, Definition, look_up, with_ctes
from pgveil.rewriter.relational.rank_steps import RankSteps, Steps
from pgveil.rewriter.relational.repeats import with_repeats
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.relational.sessions import within_person
from pgveil.rewriter.relational.subqueries import bind_sublink, reads_sensitive
from pgveil.rewriter.relational.unions import combine
from pgveil.rewriter.relational.unnesting import listed_element, unnest_in_from, with_listed_unnest
from pgveil.rewriter.relational.windows import bind_shared
from pgveil.rewriter.scalar.calls import call, cast, construct, placeholders, unify
from pgveil.rewriter.scalar.expressions import bind, bind_condition, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import parse_one, strings, unwrap
from pgveil.rewriter.trees import nodes, outside_columns, substitute
from pgveil.rewriter.types import BOOL, INT8, INTEGERS, Type

CLAMPED_COUNT = "count"  # A LIMIT or an OFFSET that is 0 where it would be negative.

# Has the stage compute a subquery first. Gives that input's number and columns, or None for private rows.
Stager = Callable[[pb.SelectStmt, Ctes], tuple[int, Sequence[tuple[str, Type]]] | None]


class AcrossPeople(Unsupported):
    """The block is a release. Whatever reads it gets its noisy rows."""

    def __init__(self) -> None:
        super().__init__("an aggregate across people cannot be used here", hint="Ask for it separately.")


class Binder:
    """Serves one input. Without a `stager` it reads public tables only.

    `ask` releases aggregates of rows that it has bound. `steps` are those of its ranks across people.
    """

    def __init__(
        self,
        context: Context,
        stager: Stager | None,
        noisy: Container[int] = (),
        ask: Callable[["Binder", Rows, pb.SelectStmt, Fraction], Answer] | None = None,
        steps: Steps | None = None,
    ) -> None:
        self._context, self._stager, self._ask = context, stager, ask
        self._noisy = noisy  # The inputs that the stage computes from releases.
        self.scanner = Scanner(context)
        self.rank_steps = RankSteps(steps)
        self._across = ask and Across(self.scanner, partial(ask, self), self.rank_steps)
        self.remarks: set[str] = set()  # For the notice.
        self._has_sorted = False
        self.hides_sensitive = False  # In a subquery, where its diversity cannot be counted.

    def scope(self, rows: Rows, ctes: Ctes, parent: Scope | None = None) -> Scope:
        owners = (*rows.owners, *rows.tied, *(parent.owners if parent else ()))
        enums, special = self._context.catalog.enums, partial(self._sublink, ctes)
        return Scope(rows.columns, rows.tables, self._context.parameters, enums, owners, parent, special)

    def source(self, select: pb.SelectStmt, ctes: Ctes, parent: Scope | None = None) -> Rows:
        """FROM and WHERE. Ensures: no row mixes people."""
        rows = self._from(select, ctes, parent)
        if select.HasField("where_clause"):
            rows = rows.where(bind_condition(select.where_clause, self.scope(rows, ctes, parent)))
        rows = with_listed_unnest(select, rows, self.scope(rows, ctes, parent), self.scanner)
        rows = joins.settle_owner(rows, parent.owners if parent else (), self.scanner)
        rows, cap = joins.cap_rows(rows, self.scanner)
        if cap:
            self.remarks.add(
                f"People with over {cap:,} rows on one side of a many-to-many join are left out."
            )
        return rows

    def names_in(self, select: pb.SelectStmt, ctes: Ctes) -> Scope:
        """Those that its FROM brings."""
        return self.scope(self._from(select, ctes, None), ctes)

    def _from(self, select: pb.SelectStmt, ctes: Ctes, parent: Scope | None) -> Rows:
        rows = (
            self._item(select.from_clause[0], ctes, parent, parent) if select.from_clause else self._one_row()
        )
        for item in select.from_clause[1:]:
            rows = joins.inner(rows, self._item(item, ctes, parent, self.scope(rows, ctes, parent)))
        return rows

    def subquery(self, select: pb.SelectStmt, ctes: Ctes, parent: Scope | None) -> Rows:
        """What the plan cannot express, the stage computes first, as long as it is not private rows."""
        try:
            rows = self._block(select, ctes, parent)
            staged = self._stager(select, ctes) if self._stager and self._only_reads_answers(rows) else None
        except Unsupported as refusal:
            is_across = isinstance(refusal, AcrossPeople)
            try:
                if is_across and parent and (looked_up := self._correlated(select, ctes, parent)):
                    return looked_up
                staged = self._stager and self._stager(select, ctes)
            except Unsupported as other:
                raise (other if is_across else refusal) from None
            if not staged:
                raise
        return self._injected(*staged) if staged else rows

    def _correlated(self, select: pb.SelectStmt, around: Ctes, parent: Scope) -> Rows | None:
        """The one row of an aggregate across people, if it is for a group that the block around names."""
        if not (self._across and gives_one_row(select)):
            return None
        ctes = with_ctes(select, around)
        inner = Binder(self._context, self._stager, self._noisy, self._ask).names_in(select, ctes)
        if (found := correlation(select, inner)) is None:
            return None
        figures = self._across.correlated(found, inner, parent, partial(self._groups, ctes))
        columns = [(aggregate_name(at), figure) for at, figure in enumerate(figures)]
        rows = self._one_row()
        scope = self.scope(replace(rows, tables={GROUPS: columns}), ctes, parent)
        if found.result.HasField("where_clause"):
            rows = rows.where(bind_condition(found.result.where_clause, scope))
        return replace(rows, columns=[(each.name, each.bind(scope)) for each in targets(found.result, scope)])

    def _groups(self, ctes: Ctes, select: pb.SelectStmt) -> Answer:
        if not (staged := self._stager and self._stager(select, ctes)):
            raise Unsupported(
                "this subquery could give a row the aggregates of another person",
                hint="Equate the person's key on both sides, or a key that many people share.",
            )
        return Answer(staged[0], [kind for _, kind in staged[1]])

    def _only_reads_answers(self, rows: Rows) -> bool:
        """Then it belongs on the stage, where rough figures and withheld groups can be followed."""
        if not any(isinstance(node, Injected) and node.input in self._noisy for node in nodes(rows.relation)):
            return False
        return not rows.owner and not outside_columns((rows.relation, *(value for _, value in rows.columns)))

    def _injected(self, at: int, columns: Sequence[tuple[str, Type]]) -> Rows:
        number = self.scanner.number()
        values = [
            (name, ColumnValue(number, f"c{place}", kind)) for place, (name, kind) in enumerate(columns)
        ]
        return Rows(
            Injected(number, at, tuple(kind for _, kind in columns)),
            values,
            (TableGroup(frozenset({number})),),
        )

    def _one_row(self) -> Rows:
        return Rows(
            Derived(number := self.scanner.number(), None),
            [],
            (TableGroup(frozenset({number}), (frozenset(),)),),
        )

    def _block(self, select: pb.SelectStmt, around: Ctes, parent: Scope | None) -> Rows:
        ctes = with_ctes(select, around)
        if select.values_lists:
            raise Unsupported("VALUES cannot refer to private rows", hint="Use UNION ALL.")
        if select.op == pb.SETOP_NONE:
            return self._outputs(select, self.source(select, ctes, parent), ctes, parent)
        operator = SetOperator[
            pb.SetOperation.Name(select.op).removeprefix("SETOP_") + ("_ALL" if select.all else "")
        ]
        left, right = (self.subquery(side, ctes, parent) for side in (select.larg, select.rarg))
        rows = combine(operator, left, right, self.scanner)
        whole = parse_one("SELECT *").select_stmt
        whole.sort_clause.extend(select.sort_clause)
        for clause in ("limit_count", "limit_offset"):
            if select.HasField(clause):
                getattr(whole, clause).CopyFrom(getattr(select, clause))
        whole.limit_option = select.limit_option
        return self._outputs(whole, rows, ctes, parent)

    def _outputs(self, select: pb.SelectStmt, rows: Rows, ctes: Ctes, parent: Scope | None) -> Rows:
        """Everything after WHERE, in PostgreSQL's order: groups, HAVING, windows, DISTINCT, LIMIT."""
        plain, block = self.scope(rows, ctes, parent), self.scanner.number()
        outputs, grouped = targets(select, plain), groups_rows(select)
        keys = (
            self._keys(select, rows, plain) if grouped or (rows.owner and is_plain_distinct(select)) else ()
        )
        scope = replace(plain, bind_special=partial(self._aggregate_or_sublink, select, rows, block, ctes))
        values = tuple(target.bind(scope) for target in outputs)

        def ordering(node: pb.Node) -> Expr:
            return known(bind(node, scope) if (at := named_output(node, outputs)) is None else values[at])

        order = tuple(
            Sort(ordering(each.sort_by.node), direction(each.sort_by)) for each in select.sort_clause
        )
        distinct = tuple(
            map(known, values) if is_plain_distinct(select) else map(ordering, select.distinct_clause)
        )
        check_orderable(*keys, *distinct, *(sort.value for sort in order))
        above = values, order, distinct
        if grouped:
            having = (
                (bind_condition(select.having_clause, scope),) if select.HasField("having_clause") else ()
            )
            check_gathering(rows, (above, having), block, after_sort=self._has_sorted)
            rows, owner = within_person(rows, keys, self.scanner, self.remarks)
            rows, (above, having) = layers.group(rows, (*keys, *owner), block, (above, having), self.scanner)
            rows = rows.where(*having)
        check_gathering(rows, above, block, after_sort=self._has_sorted)
        self._has_sorted |= bool(order)
        for window in layers.aggregates_in(above, block):
            rows, replacement = self._of_one_person(rows, window)
            above = substitute(above, {window: replacement})
        rows, above = layers.window(rows, block, above, self.scanner)
        rows, (values, order, distinct) = self._across.windows(rows, above) if self._across else (rows, above)
        rows, owner = within_person(rows, distinct, self.scanner, self.remarks) if distinct else (rows, ())
        order, distinct = (*map(Sort, owner), *order), (*owner, *distinct)
        rows = replace(
            rows, columns=[(target.name, value) for target, value in zip(outputs, values, strict=True)]
        )
        limit, offset = (_count(select, clause, plain) for clause in ("limit_count", "limit_offset"))
        return (
            layers.pick(rows, distinct, order, limit, offset, self.scanner)
            if distinct or limit or offset
            else rows
        )

    def _of_one_person(self, rows: Rows, window: ExactAggregate) -> tuple[Rows, Expr]:
        """What takes the place of a window, so that it reads one person's rows at a time."""
        assert window.over is not None
        rows, owner = within_person(rows, window.over.partition, self.scanner, self.remarks)
        return rows, replace(window, over=replace(window.over, partition=(*window.over.partition, *owner)))

    def _keys(self, select: pb.SelectStmt, rows: Rows, scope: Scope) -> tuple[Expr, ...]:
        by = GroupBy(select, targets(select, scope), scope)
        if crosses_people(rows, by):
            raise AcrossPeople
        if len(by.sets) > 1:
            raise Unsupported("grouping sets are not supported within one person", hint="Use UNION ALL.")
        return by.keys

    def _aggregate_or_sublink(
        self, select: pb.SelectStmt, rows: Rows, block: int, ctes: Ctes, node: pb.Node, scope: Scope
    ) -> Expr | None:
        call, windows = node.func_call, [each.window_def for each in select.window_clause]
        if not (is_aggregate(call) or call.HasField("over")):
            return self._sublink(ctes, node, scope)
        if call.HasField("over") and self._across:
            over = bind_over(call.over, windows, scope)
            if not _is_one_persons(rows, over.partition) and (
                shared := bind_shared(call, over, scope, windows)
            ):
                return shared
        return bind_aggregate(call, scope, block, windows)

    def _sublink(self, ctes: Ctes, node: pb.Node, scope: Scope) -> Expr | None:
        if not node.HasField("sub_link"):
            return listed_element(node, scope)
        link = node.sub_link
        rows = self.subquery(link.subselect.select_stmt, ctes, scope)
        # Released groups may be withheld. The rows behind them are all there, if they are the same person's.
        if isinstance(rows.relation, Injected) and (ungrouped := with_repeats(link)):
            with suppress(Unsupported):
                if (own := self._block(ungrouped, ctes, scope)).owner:
                    return self._bind_sublink(link, own, scope)
        return self._bind_sublink(link, rows, scope)

    def _bind_sublink(self, link: pb.SubLink, rows: Rows, scope: Scope) -> Expr:
        sublink = bind_sublink(link, rows, scope, self.scanner, guarded=self._stager is not None)
        self.hides_sensitive |= reads_sensitive(sublink)
        return sublink

    def _item(self, item: pb.Node, ctes: Ctes, parent: Scope | None, lateral: Scope | None) -> Rows:
        """`lateral` also sees the items to the left."""
        found, name = look_up(item, ctes, self._context), item.range_var.relname
        if item.HasField("join_expr"):
            rows = self._join(item.join_expr, ctes, parent, lateral)
            if not item.join_expr.HasField("alias"):
                return rows
        elif item.HasField("range_subselect"):
            is_lateral = item.range_subselect.lateral
            inner = self.subquery(
                item.range_subselect.subquery.select_stmt, ctes, lateral if is_lateral else parent
            )
            rows = layers.project(inner, self.scanner, lateral=is_lateral)
        elif isinstance(found, Definition):
            rows = layers.project(
                self.subquery(found.select, found.ctes, None).named("", found.columns), self.scanner
            )
        elif found and found.name.schema != "pgveil" and (self._stager or not found.ownership):
            rows = self.scanner.scan(found, only=not item.range_var.inh)
        elif elements := unnest_in_from(item, lateral, self.scanner):
            rows, name = elements, "unnest"
        else:
            rows = self._computed_by_stage(item, ctes)
            name = name or "".join(column for column, _ in rows.columns[:1])
        alias = getattr(unwrap(item), "alias", pb.Alias())
        return rows.named(alias.aliasname or name, strings(alias.colnames))

    def _computed_by_stage(self, item: pb.Node, ctes: Ctes) -> Rows:
        """A function, such as generate_series, or a catalog table."""
        whole = parse_one("SELECT *").select_stmt
        whole.from_clause.append(item)
        if not (staged := self._stager and self._stager(whole, ctes)):
            raise Unsupported("this kind of FROM item is left to the stage")
        return self._injected(*staged)

    def _join(self, join: pb.JoinExpr, ctes: Ctes, parent: Scope | None, lateral: Scope | None) -> Rows:
        left = self._item(join.larg, ctes, parent, lateral)
        right = self._item(join.rarg, ctes, parent, self.scope(left, ctes, lateral))
        on_left, on_right = dict(left.columns[::-1]), dict(right.columns[::-1])
        shared = (
            [name for name, _ in left.columns if name in on_right]
            if join.is_natural
            else strings(join.using_clause)
        )
        if join.HasField("quals"):
            condition = bind_condition(join.quals, self.scope(joins.inner(left, right), ctes, parent))
        else:
            tests = [call("=", on_left[name], on_right[name]) for name in shared] or [Constant("true", BOOL)]
            condition = construct(Form.AND, placeholders(len(tests), " AND "), tests, BOOL)
        match join.jointype:
            case pb.JOIN_LEFT:
                rows = joins.outer(left, right, condition, self.scanner)
            case pb.JOIN_RIGHT:
                rows = joins.outer(right, left, condition, self.scanner)
                rows = replace(
                    rows, columns=[*rows.columns[len(right.columns) :], *rows.columns[: len(right.columns)]]
                )
            case pb.JOIN_FULL:
                rows = joins.full(left, right, condition, self.scanner)
            case _:
                rows = joins.inner(left, right, condition)
        merged = [(name, _merge(join.jointype, on_left[name], on_right[name])) for name in shared]
        return replace(
            rows, columns=[*merged, *(column for column in rows.columns if column[0] not in shared)]
        )


def crosses_people(rows: Rows, by: GroupBy) -> bool:
    return bool(rows.owner) and not all(keys and _is_one_persons(rows, keys) for keys in by.sets)


def _is_one_persons(rows: Rows, keys: Sequence[Expr]) -> bool:
    """Whether each group by these keys is, once `within_person` has added to them."""
    return rows.confined_by(keys) or bool(rows.sessions_among(keys))


def _merge(kind: int, left: Expr, right: Expr) -> Expr:
    """The one column that USING makes of two."""
    (left, right), _ = unify("USING", [left, right])
    return coalesce(left, right) if kind == pb.JOIN_FULL else right if kind == pb.JOIN_RIGHT else left


def _count(select: pb.SelectStmt, clause: str, scope: Scope) -> Expr | None:
    if not select.HasField(clause) or getattr(select, clause).a_const.isnull:
        return None
    count = bind(getattr(select, clause), scope)
    if not isinstance(count, Constant) or select.limit_option == pb.LIMIT_OPTION_WITH_TIES:
        raise Unsupported("this LIMIT or OFFSET is not supported on private rows", hint="Give a constant.")
    # A negative one would fail only once a row ran the subquery.
    if count.sql.isdigit() and count.type.kind in INTEGERS:
        return count
    return written(CLAMPED_COUNT, "CASE WHEN {0} < 0 THEN 0 ELSE {0} END", (cast(count, INT8),), INT8)
