"""Find the later steps that would pass off the groups that are shown as all the groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.reliance import Need, Reliance, Use
from pgveil.rewriter.outer.equalities import check_equality, equated
from pgveil.rewriter.outer.flow import Flow
from pgveil.rewriter.outer.later import later_reliances
from pgveil.rewriter.outer.saved import layout
from pgveil.rewriter.outer.steps import Column, Scope, Step, Value, clauses
from pgveil.rewriter.own_relations import Saved
from pgveil.rewriter.ownership import first_session_advice
from pgveil.rewriter.plan import AggregateKind, Release
from pgveil.rewriter.relational.clauses import conjuncts, groups_rows, is_aggregate
from pgveil.rewriter.relational.correlations import GROUPS
from pgveil.rewriter.syntax.tree import builtin_name, integer, unwrap, walk

_TOTALS = (AggregateKind.COUNT, AggregateKind.COUNT_PEOPLE, AggregateKind.COUNT_DISTINCT, AggregateKind.SUM)
_KEEP_SIZE = ("round", "trunc", "floor", "ceil", "ceiling", "abs")
_LISTS = ("array_agg", "string_agg", "json_agg", "jsonb_agg", "json_object_agg", "jsonb_object_agg")
_RANKS = ("rank", "dense_rank", "row_number")
_NEIGHBOURS = ("lag", "lead", "first_value", "last_value", "nth_value")

# By release: what it takes to trust that a row is absent, when that release's withheld groups could be why.
Gaps = Mapping[int, Need]


@dataclass(slots=True)
class _Rows:
    """What withheld groups do to a step's rows."""

    gaps: Gaps = field(default_factory=dict)
    is_part: bool = False  # Some of the groups that are shown have been left out too.
    totals: list[bool] = field(default_factory=list)  # By column: it is small where the group is.
    nulls: list[Gaps] = field(default_factory=list)  # By column: it is NULL where an outer join met a gap.
    joined_outer: frozenset[int] = frozenset()  # The releases whose gaps cost it no row, but only values.


def outer_rows(flow: Flow) -> _Rows:
    return _Tracer(flow).rows(flow.outer)


def reliances(flow: Flow, of_later_statements: Sequence[Reliance] = ()) -> tuple[Reliance, ...]:
    """The greatest needs first. Raises if the text alone decides on a refusal."""
    tracer = _Tracer(flow)
    tracer.rows(flow.outer)
    gaps = {}
    for at, step in flow.staged.items():
        rows = tracer.rows(step)
        tracer.rely(_joined(*rows.nulls), Use.FILTERS)
        gaps[at] = rows.gaps
    found = later_reliances(flow, gaps, [*tracer.found, *of_later_statements])
    found = [_with_advice(each, flow) for each in found]
    return tuple(sorted(dict.fromkeys(found), key=lambda each: -each.need))


def _with_advice(reliance: Reliance, flow: Flow) -> Reliance:
    """Groups by a session would be no release at all, if the steward had said what it is."""
    keys = flow.release(reliance.input).keys or ()
    return reliance if reliance.use is Use.EQUATES else reliance._replace(advice=first_session_advice(keys))


class _Tracer:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._rows = flow, dict[Step, _Rows]()
        self.found: list[Reliance] = []

    def rely(self, gaps: Gaps, use: Use, need: Need | None = None) -> None:
        self.found += [Reliance(at, need or own, use) for at, own in gaps.items()]

    def rows(self, step: Step) -> _Rows:
        if step not in self._rows:
            if step.input is not None:
                rows = self._input(step.input)
            else:
                rows = self._set_operation(step) if step.sides else self._block(step)
                self._limit(step, rows)
            if step.is_opaque:
                rows.totals, rows.nulls = [False] * len(step.names), [_joined(*rows.nulls)] * len(step.names)
            self._rows[step] = rows
        return self._rows[step]

    def _input(self, at: int) -> _Rows:
        if at in self._flow.staged:
            return self.rows(self._flow.staged[at])
        if at in self._flow.saved:
            return _saved_rows(at, self._flow.saved[at])
        origin, totals = self._flow.inputs[at].origin, []
        for figures in self._flow.figures[at]:
            aggregates = map(self._flow.aggregate, figures)
            totals.append(any(each is not None and each.kind in _TOTALS for each in aggregates))
        has_groups = isinstance(origin, Release) and bool(origin.keys) and not origin.mode
        return _Rows({at: Need.EVERY_GROUP} if has_groups else {}, False, totals, [{}] * len(totals))

    def _set_operation(self, step: Step) -> _Rows:
        left, right = map(self.rows, step.sides)
        if step.select.op == pb.SETOP_EXCEPT:
            self.rely(right.gaps, Use.NEGATES)
        if step.select.op != pb.SETOP_UNION:
            for ours, theirs in zip(*(side.figures for side in step.sides), strict=False):
                self.found += check_equality(self._flow, ours, theirs)
        return _Rows(
            _joined(left.gaps, right.gaps),
            left.is_part or right.is_part or step.select.op != pb.SETOP_UNION,
            [all(pair) for pair in zip(left.totals, right.totals, strict=False)],
            [_joined(*pair) for pair in zip(left.nulls, right.nulls, strict=False)],
        )

    def _block(self, step: Step) -> _Rows:
        select, scope = step.select, step.scope
        rows = self._from(step)
        self._join_lookups(_per_row_parts(select), scope, rows)
        self._filter(select.where_clause, step, rows)
        for clause in clauses(select):
            if clause is not select.where_clause:
                self._expression(clause, scope, step, rows, is_condition=clause is select.having_clause)
        self._join_lookups(clauses(select), scope, rows)
        if groups_rows(select) and not select.group_clause:
            rows.gaps, rows.is_part = {}, False
        self._keep_large(select.having_clause, scope, rows)
        if any(node.WhichOneof("node") for node in select.distinct_clause):
            self.rely(
                rows.gaps, Use.RANKS, max(Need.PARTS, self._order_need(step, len(select.distinct_clause)))
            )
        columns = list(zip(*step.rows, strict=True))
        rows.totals = [all(self._is_total(value, scope) for value in column) for column in columns]
        rows.nulls = [_joined(*(self._nulls(value, scope) for value in column)) for column in columns]
        return rows

    def _from(self, step: Step) -> _Rows:
        scope = step.scope
        sources = [self.rows(item.step) for item in scope.items if item.step]
        rows = _Rows(_joined(*(each.gaps for each in sources)), any(each.is_part for each in sources))
        if any(item.alias == GROUPS for item in scope.items):
            self.rely(rows.gaps, Use.LISTS, Need.MOST)
        required = set[int]()
        for item in scope.items:
            if item.step and not item.is_optional:
                required |= self.rows(item.step).gaps.keys() - self.rows(item.step).joined_outer
        rows.joined_outer = frozenset(rows.gaps.keys() - required)
        for item in scope.items:
            if item.step is None:
                self._expression(item.node, item.around, step, rows, is_condition=True)
        for condition, sides in scope.conditions:
            self._expression(condition, sides, step, rows, is_condition=True)
        for left, right in scope.using:
            self.found += check_equality(self._flow, left.figures, right.figures)
        return rows

    def _join_lookups(self, parts: Iterable[Message], scope: Scope, rows: _Rows) -> None:
        """A scalar subquery that finds each row's group is an outer join to the groups."""
        for syntax in (each for part in parts for each in walk(part, stop_at=pb.SelectStmt)):
            if isinstance(syntax, pb.SubLink) and syntax.sub_link_type == pb.EXPR_SUBLINK:
                inner = scope.subquery(syntax)
                gaps = self.rows(inner).gaps if _is_correlated(inner) else {}
                rows.joined_outer |= gaps.keys() - rows.gaps.keys()
                rows.gaps = {**gaps, **rows.gaps}

    def _filter(self, condition: pb.Node, step: Step, rows: _Rows) -> None:
        """A plain IN or EXISTS is a join: it loses the rows of withheld groups, and invents none."""
        for test in conjuncts(condition):
            rows.is_part = True
            link = test.sub_link
            if test.HasField("sub_link") and link.sub_link_type in (pb.ANY_SUBLINK, pb.EXISTS_SUBLINK):
                gaps = self.rows(step.scope.subquery(link)).gaps
                rows.gaps, rows.joined_outer = _joined(rows.gaps, gaps), rows.joined_outer.difference(gaps)
                self._compare(link, step.scope)
                self._expression(link.testexpr, step.scope, step, rows, is_condition=True)
            else:
                self._expression(test, step.scope, step, rows, is_condition=True)
                if not _needs_someone(test.a_expr):
                    self.rely(self._filled(test, step.scope), Use.NEGATES)
        self._keep_large(condition, step.scope, rows)

    def _filled(self, value: Value, scope: Scope) -> Gaps:
        """The gaps in whose place an earlier step has put a value, such as the 0 of a spine's count."""
        found = []
        for source in scope.reads(value):
            step, position = (
                (source.item.step, source.position) if isinstance(source, Column) else (source, 0)
            )
            if step and not step.is_opaque:
                for earlier in (row[position] for row in step.rows):
                    found.append(self._filled(earlier, step.scope))
                    parts = walk(earlier) if isinstance(earlier, pb.Node) else ()
                    if any(tested for part in parts for tested in _tested_for_null(part)):
                        found.append(self._nulls(earlier, step.scope))
        return _joined(*found)

    def _keep_large(self, condition: pb.Node, scope: Scope, rows: _Rows) -> None:
        """Withheld groups are small, so few of them would pass a test such as count(*) > 1000."""
        for test in (each.a_expr for each in conjuncts(condition)):
            operator = builtin_name(test.name) if test.kind == pb.AEXPR_OP else ""
            if operator in (">", ">=", "<", "<="):
                larger, smaller = (test.lexpr, test.rexpr) if ">" in operator else (test.rexpr, test.lexpr)
                if self._is_total(larger, scope) and integer(smaller) not in (0, 1):
                    releases = {figure.input for figure in scope.figures(larger)}
                    rows.gaps = {
                        at: need.for_large_groups if at in releases else need
                        for at, need in rows.gaps.items()
                    }

    def _limit(self, step: Step, rows: _Rows) -> None:
        """Showing the first groups needs nothing. Computing with them needs that they be the first."""
        if step.select.HasField("limit_count") or step.select.HasField("limit_offset"):
            rows.is_part = True
            if step.select.sort_clause and not step.sides:
                rows.gaps = dict.fromkeys(rows.gaps, self._order_need(step, 0))

    def _order_need(self, step: Step, at: int) -> Need:
        """Of taking the first rows by this item of ORDER BY."""
        if at >= len(step.select.sort_clause):
            return Need.PARTS
        sort = step.select.sort_clause[at].sort_by
        position = step.ordered_by(sort.node)
        return self._rank_need(sort, sort.node if position is None else step.rows[0][position], step.scope)

    def _rank_need(self, sort: pb.SortBy, value: Value, scope: Scope) -> Need:
        if not self._is_total(value, scope):
            return Need.SMALLEST if self._shifts_total(value, scope) else Need.PARTS
        # The smallest groups are the very ones that are withheld.
        return Need.WHOLE if sort.sortby_dir == pb.SORTBY_DESC else Need.SMALLEST

    def _expression(
        self, node: Message, scope: Scope, step: Step, rows: _Rows, *, is_condition: bool
    ) -> None:
        for syntax in walk(node, stop_at=pb.SelectStmt):
            self._compare(syntax, scope)
            if isinstance(syntax, pb.SubLink):
                self._sublink(syntax, scope)
            elif is_aggregate(syntax) or (isinstance(syntax, pb.FuncCall) and syntax.HasField("over")):
                self._across_rows(syntax, step, rows)
            elif isinstance(syntax, pb.JsonAggConstructor) and syntax.HasField("over"):
                self.rely(rows.gaps, Use.COUNTS, Need.EVERY_GROUP)
            for value in _tested_for_null(syntax):
                if is_condition or not scope.figures(value):
                    self.rely(self._nulls(value, scope), Use.NEGATES)
                else:
                    self.rely(self._nulls(value, scope), Use.FILLS, Need.BLANKS)

    def _compare(self, syntax: Message, scope: Scope) -> None:
        for one, other in equated(syntax, scope):
            self.found += check_equality(self._flow, one, other)

    def _sublink(self, link: pb.SubLink, scope: Scope) -> None:
        inner = scope.subquery(link)
        gaps = self.rows(inner).gaps
        if link.sub_link_type != pb.EXPR_SUBLINK:
            self.rely(gaps, Use.FILTERS)
        elif inner.select.HasField("limit_count"):
            self.rely(gaps, Use.RANKS)

    def _across_rows(self, call: Message, step: Step, rows: _Rows) -> None:
        if not rows.gaps:
            return
        if not isinstance(call, pb.FuncCall) or builtin_name(call.funcname) in _LISTS:
            shown = (unwrap(value) for value in step.rows[0] if isinstance(value, pb.Node))
            if step is not self._flow.outer or not any(call is each for each in shown):
                self.rely(rows.gaps, Use.COUNTS, Need.EVERY_GROUP)
            return
        name, scope = builtin_name(call.funcname), step.scope
        read = self._nulls(call, scope) if rows.joined_outer else {}
        gaps = {at: need for at, need in rows.gaps.items() if at in read or at not in rows.joined_outer}
        windows = scope.window(call)
        is_grouped = any(each.partition_clause for each in windows) or (
            not call.HasField("over") and bool(step.select.group_clause)
        )
        is_total = bool(call.args) and self._is_total(call.args[0], scope)
        if name == "sum" and is_total and not call.agg_distinct:
            is_part = rows.is_part or is_grouped or call.HasField("agg_filter") or _chooses(call)
            for at, need in gaps.items():
                # The total of some groups is as sure as their choice.
                self.rely({at: need.for_large_groups if is_part else Need.WHOLE}, Use.TOTALS)
        elif name == "max" and is_total:
            self.rely(gaps, Use.RANKS, Need.PARTS if is_grouped else Need.WHOLE)
        elif name in _RANKS and call.HasField("over"):
            sorts = [node.sort_by for each in windows for node in each.order_clause]
            need = self._rank_need(sorts[0], sorts[0].node, scope) if sorts else Need.PARTS
            self.rely(gaps, Use.RANKS, max(need, Need.PARTS) if is_grouped else need)
        elif name in _NEIGHBOURS or (name in ("min", "max") and not self._shifts_total(call.args[0], scope)):
            self.rely(gaps, Use.RANKS, Need.PARTS)
        else:
            self.rely(rows.gaps, Use.RANKS if name in ("min", "max") else Use.COUNTS, Need.EVERY_GROUP)

    def _is_total(self, value: Value, scope: Scope) -> bool:
        """Whether it grows with its group as a count or a sum does, so that few people add little."""

        def is_total(part: pb.Node) -> bool:
            return self._is_total(part, scope)

        def adds_little(part: pb.Node) -> bool:
            return not part.WhichOneof("node") or part.a_const.isnull or integer(part) == 0 or is_total(part)

        match syntax := value if isinstance(value, Column) else unwrap(value):
            case Column(merged=[]):
                return syntax.item.step is not None and self.rows(syntax.item.step).totals[syntax.position]
            case pb.ColumnRef():
                return (column := scope.column(syntax)) is not None and self._is_total(column, scope)
            case pb.SubLink(sub_link_type=pb.EXPR_SUBLINK) if _is_correlated(scope.subquery(syntax)):
                return self.rows(scope.subquery(syntax)).totals[0]
            case pb.TypeCast(arg=inner):
                return is_total(inner)
            case pb.FuncCall(args=[first, *_]) if builtin_name(syntax.funcname) in (
                *_KEEP_SIZE,
                "sum",
                "max",
            ):
                return is_total(first)
            case pb.CoalesceExpr(args=parts):
                return all(map(adds_little, parts))
            case pb.CaseExpr():
                return all(
                    map(adds_little, [syntax.defresult, *(each.case_when.result for each in syntax.args)])
                )
            case pb.A_Expr(kind=pb.AEXPR_NULLIF, lexpr=left):
                return is_total(left)
            case pb.A_Expr(kind=pb.AEXPR_OP, lexpr=left, rexpr=right) if syntax.HasField("lexpr"):
                match builtin_name(syntax.name):
                    case "+" | "-":
                        return is_total(left) and is_total(right)
                    case "*":
                        return is_total(left) or is_total(right)
                    case "/":  # A total over its own group's total is an average.
                        return is_total(left) and (_has_window(right) or not is_total(right))
        return False

    def _shifts_total(self, value: Value, scope: Scope) -> bool:
        """Whether it is a total but for its sign and a constant, so that small groups are at one end."""
        if isinstance(value, pb.Node) and builtin_name(value.a_expr.name) in ("+", "-"):
            sides = [side for side in (value.a_expr.lexpr, value.a_expr.rexpr) if scope.figures(side)]
            if len(sides) == 1:
                return self._shifts_total(sides[0], scope)
        return self._is_total(value, scope)

    def _nulls(self, value: Message | Column, scope: Scope) -> Gaps:
        found = []
        for source in scope.reads(value):
            if isinstance(source, Step):
                found += [self.rows(source).gaps, *self.rows(source).nulls]
            elif source.merged:
                found += [self._nulls(source.merged[0], scope)] if len(source.merged) == 1 else []
            elif source.item.step:
                rows = self.rows(source.item.step)
                is_optional = source.item.is_optional and source.item not in scope.matched
                found += [rows.nulls[source.position], rows.gaps if is_optional else {}]
        return _joined(*found)


def _saved_rows(at: int, origin: Saved) -> _Rows:
    """As they were when the answer was saved."""
    traits = origin.answer.traits
    columns = [None if place is None else traits.columns[place] for place in layout(origin)]
    columns += [None for _ in traits.figures]  # Their doubts.
    return _Rows(
        {at: traits.gaps} if traits.gaps else {},
        traits.is_part,
        [bool(column and column.is_total) for column in columns],
        [{at: column.nulls} if column and column.nulls else {} for column in columns],
        frozenset([at] if traits.is_joined_outer else []),
    )


def _joined(*all_gaps: Gaps) -> Gaps:
    joined = dict[int, Need]()
    for gaps in all_gaps:
        for at, need in gaps.items():
            joined[at] = max(need, joined.get(at, need))
    return joined


def _per_row_parts(select: pb.SelectStmt) -> list[Message]:
    """Those that are evaluated before any step across rows."""
    messages = (each for clause in clauses(select) for each in walk(clause, stop_at=pb.SelectStmt))
    calls = (
        each
        for each in messages
        if is_aggregate(each) or (isinstance(each, pb.FuncCall) and each.HasField("over"))
    )
    return [select.where_clause, *select.group_clause, *select.window_clause, *calls]


def _is_correlated(step: Step) -> bool:
    scope = step.scope
    read = (
        each
        for test, where in [(step.select.where_clause, scope), *scope.conditions]
        for each in where.reads(test)
    )
    return any(isinstance(each, Column) and each.item not in scope.items for each in read)


def _needs_someone(test: pb.A_Expr) -> bool:
    """Whether it is a test such as n > 0, which a filled gap fails as a withheld group would."""
    least = {">": 0, ">=": 1}.get(builtin_name(test.name)) if test.kind == pb.AEXPR_OP else None
    return least is not None and (number := integer(test.rexpr)) is not None and number >= least


def _chooses(call: pb.FuncCall) -> bool:
    return any(isinstance(each, pb.CaseExpr) for each in walk(call.args[0]))


def _has_window(node: pb.Node) -> bool:
    return any(isinstance(each, pb.WindowDef) for each in walk(node))


def _tested_for_null(syntax: Message) -> Iterator[pb.Node]:
    """The parts from whose NULL it makes a value."""
    match syntax:
        case pb.NullTest(arg=tested) | pb.BooleanTest(arg=tested):
            yield tested
        case pb.CoalesceExpr(args=parts) if not all(part.HasField("column_ref") for part in parts):
            yield from parts[:-1]
        case pb.MinMaxExpr(args=parts):
            yield from parts
        case pb.FuncCall(args=parts) if builtin_name(syntax.funcname) in ("num_nulls", "num_nonnulls"):
            yield from parts
        case pb.A_Expr(kind=pb.AEXPR_DISTINCT | pb.AEXPR_NOT_DISTINCT):
            yield from (syntax.lexpr, syntax.rexpr)
        case pb.CaseExpr() if syntax.HasField("defresult"):
            yield from (syntax.arg, *(each.case_when.expr for each in syntax.args))
