"""Cut a query into inputs, which the proxy computes, and the outer query, which the stage runs over them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Forbidden, TooLarge, Unsupported
from pgveil.model.policy import Table
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.outer.correlated import key_by_outer_rows, look_up_group
from pgveil.rewriter.outer.public import push_down, push_filters
from pgveil.rewriter.outer.releases import Releaser, single_people
from pgveil.rewriter.outer.saved import reading, saved_input
from pgveil.rewriter.outer.spines import SpineRewriter
from pgveil.rewriter.own_relations import Saved
from pgveil.rewriter.plan import Input, NoRows, Origin, OwnView, Public, Release, Select, Staged
from pgveil.rewriter.relational.blocks import Binder, crosses_people
from pgveil.rewriter.relational.clauses import GroupBy, groups_rows, is_plain_distinct, targets
from pgveil.rewriter.relational.correlations import correlation, gives_one_row
from pgveil.rewriter.relational.lookups import Answer
from pgveil.rewriter.relational.names import Ctes, Definition, look_up, with_ctes
from pgveil.rewriter.relational.rank_steps import MoreSteps, Steps
from pgveil.rewriter.relational.repeats import count_as_distinct, distinct_rows, subquery_in
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.relational.spines import SpineJoin, find_spine_join, spine_of
from pgveil.rewriter.relational.unknowns import check_unknowns
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.template import Template, hole
from pgveil.rewriter.syntax.tree import children, clone, deparse, parse_one, strings, walk
from pgveil.rewriter.types import INT8, Type, column_type

MAX_INPUTS = 100
_MAX_STEPS = 5000  # CTEs and views that are used twice can double the work at each level.
_COMPARING = (pb.SETOP_INTERSECT, pb.SETOP_EXCEPT)


class RowsRequested(Forbidden):
    def __init__(self, table: str) -> None:
        super().__init__(
            f'rows of "{table}" are private',
            hint="Ask for aggregates across people, such as count(*), sum or avg, with or without GROUP BY.",
        )


class Cutter:
    """Changes the trees that it cuts in place: each input becomes a hole."""

    def __init__(self, context: Context, *, without_rows: bool = False) -> None:
        self.inputs: list[Input] = []  # Each reads only earlier ones.
        self._context, self._without_rows = context, without_rows
        self._steps = 0
        self._noisy: set[int] = set()  # The staged inputs that read releases.

    def cut(self, select: pb.SelectStmt, around: Ctes) -> None:
        # The sides of a set operation are tested as they are cut. Testing here too would be quadratic.
        if select.op == pb.SETOP_NONE and (refusal := self.private_rows(select, around)):
            raise refusal
        ctes = with_ctes(select, around, on_stage=True)
        if self._count_distinct_keys(select, ctes, around):
            return
        if select.op != pb.SETOP_NONE:
            for side in self._private_sides(select, ctes)[1] if select.op in _COMPARING else ():
                side.CopyFrom(distinct_rows(side))
            self._visit([select.larg, select.rarg], ctes)
        elif not (self._private_source(select, ctes) and self._release_unless_correlated(select, ctes)):
            key_by_outer_rows(select, lambda inner: self._scope_of_one_row(inner, with_ctes(inner, ctes)))
            if self._without_rows or not push_down(select, ctes, self._context, self._add):
                if not self._without_rows:
                    push_filters(select, ctes, self._context)
                for item in select.from_clause:
                    self._from(item, ctes)
        for field, value in select.ListFields():
            if field.message_type and field.name not in ("with_clause", "from_clause", "larg", "rarg"):
                self._visit([value] if isinstance(value, Message) else value, ctes)
        self._cut_ctes(select, ctes)

    def private_rows(self, select: pb.SelectStmt, around: Ctes) -> Forbidden | None:
        """If the block's rows are single people's, the refusal to show them."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise TooLarge(
                "the query is too large once its CTEs and views are written out", hint="Simplify it."
            )
        ctes = with_ctes(select, around)
        if select.op != pb.SETOP_NONE:
            return self._private_sides(select, ctes)[0]
        refusal = self._private_source(select, ctes)
        if not refusal or not (groups_rows(select) or is_plain_distinct(select)):
            return refusal
        if not select.group_clause and groups_rows(select):
            return None
        binder, join = self._binder(), self._spine_join(select, ctes)
        rows = binder.source(join.matched(select) if join else select, ctes)
        scope = binder.scope(rows, ctes)
        return (
            None if crosses_people(rows, GroupBy(select, targets(select, scope), scope)) else single_people()
        )

    def _private_sides(
        self, select: pb.SelectStmt, ctes: Ctes
    ) -> tuple[Forbidden | None, list[pb.SelectStmt]]:
        """The refusal to show a set operation's rows, or else those of its sides that need a DISTINCT.

        INTERSECT and EXCEPT drop repeats anyway, so a side whose rows name no person can be released.
        """
        if select.op == pb.SETOP_UNION or select.all:
            return self.private_rows(select.larg, ctes) or self.private_rows(select.rarg, ctes), []
        refusals = [(side, self.private_rows(side, ctes)) for side in (select.larg, select.rarg)]
        sides = [side for side, refusal in refusals if refusal]
        with suppress(Unsupported):
            if not any(
                side.op in _COMPARING or self.private_rows(distinct_rows(side), ctes) for side in sides
            ):
                return None, sides
        return refusals[0][1] or refusals[1][1], []

    def _count_distinct_keys(self, select: pb.SelectStmt, ctes: Ctes, around: Ctes) -> bool:
        """A count of groups would miss the withheld ones. If it can be a distinct count, cut it as that."""
        if len(select.from_clause) != 1 or not groups_rows(select) or self._private_source(select, ctes):
            return False
        found = subquery_in(select.from_clause[0], ctes, self._context)
        inside = with_ctes(found.select, ctes) if found else {}
        if not found or not self._private_source(found.select, inside):
            return False
        with suppress(Unsupported, Forbidden):
            binder = self._binder()
            scope = binder.scope(binder.source(found.select, inside), inside)
            if counting := count_as_distinct(select, found, scope):
                self.cut(counting, around)
                select.CopyFrom(counting)
                return True
        return False

    def _scope_of_one_row(self, select: pb.SelectStmt, ctes: Ctes) -> Scope | None:
        """If the block is one row of aggregates across people, the names that its FROM brings."""
        if not gives_one_row(select) or not self._private_source(select, ctes):
            return None
        join = self._spine_join(select, ctes)
        return self._binder().names_in(join.matched(select) if join else select, ctes)

    def _release_unless_correlated(self, select: pb.SelectStmt, ctes: Ctes) -> bool:
        """A block that refers to the query around it is made to look up its row among groups instead."""
        try:
            self._release(attempt := clone(select), ctes)
        except Unsupported:
            scope = self._scope_of_one_row(select, ctes)
            if not scope or not (found := correlation(select, scope)):
                raise
            look_up_group(select, found)
            return False
        select.CopyFrom(attempt)
        return True

    def _release(self, select: pb.SelectStmt, ctes: Ctes) -> None:
        spine = None
        if join := self._spine_join(select, ctes):
            spine = spine_of(select, join, ctes, self._binder)
            select.CopyFrom(join.matched(select))
        if spine is None:
            select.CopyFrom(self._released(select, ctes, {}))
        else:
            rewriter = SpineRewriter(select, spine, ctes, self._binder(), self._context)
            rewriter.finish(partial(self.cut, around=ctes), partial(self._stage_count, ctes=ctes))

    def _released(self, select: pb.SelectStmt, ctes: Ctes, steps: Steps) -> pb.SelectStmt:
        """Only the finished release shows which steps its ranks need."""
        attempt, binder = clone(select), self._binder(steps)
        try:
            Releaser(attempt, binder.source(attempt, ctes), ctes, binder, self._context, self._add)
        except MoreSteps as more:
            return self._released(select, ctes, more.steps)
        return attempt

    def _ask(self, binder: Binder, rows: Rows, select: pb.SelectStmt, share: Fraction) -> Answer:
        """It goes through the stage, where rough figures and withheld groups can be followed."""
        Releaser(select, rows, {}, binder, self._context, self._add, share)
        at, columns = self._add_staged(Template.of(deparse(pb.Node(select_stmt=select))))
        return Answer(at, [kind for _, kind in columns])

    def _spine_join(self, select: pb.SelectStmt, ctes: Ctes) -> SpineJoin | None:
        return find_spine_join(select, lambda item: self._private_item(item, ctes) is not None)

    def _private_source(self, select: pb.SelectStmt, ctes: Ctes) -> Forbidden | None:
        return next(filter(None, (self._private_item(item, ctes) for item in select.from_clause)), None)

    def _private_item(self, item: pb.Node, ctes: Ctes) -> Forbidden | None:
        if item.HasField("join_expr"):
            return self._private_item(item.join_expr.larg, ctes) or self._private_item(
                item.join_expr.rarg, ctes
            )
        if item.HasField("range_subselect"):
            return self.private_rows(item.range_subselect.subquery.select_stmt, ctes)
        if isinstance(found := look_up(item, ctes, self._context), Definition):
            return self.private_rows(found.select, found.ctes)
        return (
            RowsRequested(found.name.name) if found and found.ownership and not self._without_rows else None
        )

    def _binder(self, steps: Steps | None = None) -> Binder:
        return Binder(self._context, self._stage, self._noisy, self._ask, steps)

    def _add(self, new: Input) -> int:
        if isinstance(new.origin, Release):
            check_unknowns(new.origin)
        if new not in self.inputs:
            self.inputs.append(new)
        if len(self.inputs) > MAX_INPUTS:
            raise TooLarge(f"a statement may have {MAX_INPUTS} aggregations and tables", hint="Split it up.")
        return self.inputs.index(new)

    def _stage(self, select: pb.SelectStmt, ctes: Ctes) -> tuple[int, Sequence[tuple[str, Type]]] | None:
        """The input's number and its columns. None if its rows are private."""
        if self.private_rows(select, ctes):
            return None
        return self._add_staged(self._cut_alone(select, ctes))

    def _add_staged(self, query: Template) -> tuple[int, Sequence[tuple[str, Type]]]:
        columns = self._context.describe(query, self.inputs)
        at = self._add(Input(Staged(query), tuple(kind for _, kind in columns)))
        if any(isinstance(self.inputs[read].origin, Release | Saved) for read in query.holes):
            self._noisy.add(at)
        return at, columns

    def _stage_count(self, select: pb.SelectStmt, ctes: Ctes) -> int:
        return self._add(Input(Staged(self._cut_alone(select, ctes)), (INT8,)))

    def _cut_alone(self, select: pb.SelectStmt, ctes: Ctes) -> Template:
        """It runs apart from the outer query, so CTEs from around it are written into it."""
        self.cut(alone := clone(select), _inlined(ctes))
        return Template.of(deparse(pb.Node(select_stmt=alone)))

    def _visit(self, messages: Iterable[Message], ctes: Ctes) -> None:
        for message in messages:
            if isinstance(message, pb.SelectStmt):
                self.cut(message, ctes)
            else:
                self._visit(children(message), ctes)

    def _cut_ctes(self, select: pb.SelectStmt, ctes: Ctes) -> None:
        """Keep those that the outer query still reads. The others have gone into its inputs."""
        clause = clone(select.with_clause)
        select.ClearField("with_clause")
        used = _relation_names(select)
        for at, cte in reversed(list(enumerate(node.common_table_expr for node in clause.ctes))):
            if (definition := ctes[cte.ctename]) and cte.ctename not in used:
                del clause.ctes[at]
                continue
            self.cut(cte.ctequery.select_stmt, definition.ctes if definition else ctes)
            used |= _relation_names(cte)
        if clause.ctes:
            select.with_clause.CopyFrom(clause)

    def _from(self, item: pb.Node, ctes: Ctes) -> None:
        found = look_up(item, ctes, self._context)
        if item.HasField("join_expr"):
            self._from(item.join_expr.larg, ctes)
            self._from(item.join_expr.rarg, ctes)
            self._visit([item.join_expr.quals], ctes)
        elif isinstance(found, Table):
            _replace(
                item,
                self._whole_table(found, only=not item.range_var.inh),
                [each.name for each in found.columns],
            )
        elif found and not found.on_stage:
            self.cut(query := clone(found.select), _inlined(found.ctes))
            _replace(item, pb.Node(select_stmt=query), found.columns)
        elif saved := self._context.saved(item.range_var, ctes):
            step = saved_input(saved)
            input_id = self._add(replace(step, origin=NoRows()) if self._without_rows else step)
            _replace(item, parse_one(reading(saved, input_id)), ())
        elif self._context.table(item.range_table_sample.relation.range_var):
            raise Unsupported("TABLESAMPLE is not supported", hint="Use WHERE.")
        else:
            self._visit([item], ctes)

    def _whole_table(self, table: Table, *, only: bool) -> pb.Node:
        origin: Origin = NoRows() if self._without_rows else OwnView(table)
        if not self._without_rows and table.name.schema != "pgveil":
            rows = Scanner(self._context).scan(table, only)
            origin = Public(Select(rows.relation, tuple(value for _, value in rows.columns)))
        return parse_one(hole(self._add(Input(origin, tuple(map(column_type, table.columns))))))


def _replace(item: pb.Node, query: pb.Node, columns: Sequence[str]) -> None:
    """A table's name by a subquery, under the same alias."""
    reference = item.range_var
    given = strings(reference.alias.colnames)
    names = [pb.Node(string=pb.String(sval=name)) for name in (*given, *columns[len(given) :])]
    alias = pb.Alias(aliasname=reference.alias.aliasname or reference.relname, colnames=names)
    item.CopyFrom(pb.Node(range_subselect=pb.RangeSubselect(subquery=query, alias=alias)))


def _inlined(ctes: Ctes) -> Ctes:
    return {name: definition and replace(definition, on_stage=False) for name, definition in ctes.items()}


def _relation_names(root: Message) -> set[str]:
    return {each.relname for each in walk(root) if isinstance(each, pb.RangeVar)}
