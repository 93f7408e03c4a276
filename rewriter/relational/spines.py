"""Find a block's spine: public rows that an outer join keeps, whether or not private rows match them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.relational.blocks import Binder
from pgveil.rewriter.relational.clauses import conjuncts
from pgveil.rewriter.relational.names import Ctes
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.relational.unmatched import Unmatched
from pgveil.rewriter.scalar.expressions import bind_condition
from pgveil.rewriter.syntax.tree import clone, parse_one, strings


@dataclass(frozen=True, slots=True)
class SpineJoin:
    """A FROM that is a chain of joins, of which one keeps public rows that private ones may not match."""

    beside: Sequence[pb.Node]  # Further public items of the FROM list.
    joins: Sequence[pb.JoinExpr]  # That one, as an inner join with the spine on its left, and the later ones.

    def matched(self, select: pb.SelectStmt) -> pb.SelectStmt:
        """The block without the unmatched rows."""
        inner = clone(select)
        del inner.from_clause[:]
        inner.from_clause.extend([*self.beside, pb.Node(join_expr=self.joins[-1])])
        return inner


@dataclass(frozen=True, slots=True)
class Spine:
    rows: pb.SelectStmt  # Its FROM and WHERE.
    unmatched: Unmatched  # In the numbers that a new Binder gives the tables of the matched rows.


def find_spine_join(select: pb.SelectStmt, is_private: Callable[[pb.Node], bool]) -> SpineJoin | None:
    chains = [(item, joins) for item in select.from_clause if (joins := _chain(item, is_private))]
    if len(chains) != 1:
        return None
    ((chain, joins),) = chains
    beside = [clone(item) for item in select.from_clause if item is not chain]
    has_star = any(strings(node.res_target.val.column_ref.fields) == ("",) for node in select.target_list)
    return None if has_star or any(map(is_private, beside)) else SpineJoin(beside, joins)


def _chain(item: pb.Node, is_private: Callable[[pb.Node], bool]) -> list[pb.JoinExpr]:
    join = item.join_expr
    if not item.HasField("join_expr") or join.HasField("alias") or join.is_natural:
        return []
    kept, optional = (join.rarg, join.larg) if join.jointype == pb.JOIN_RIGHT else (join.larg, join.rarg)
    if join.jointype in (pb.JOIN_LEFT, pb.JOIN_RIGHT) and not is_private(kept) and is_private(optional):
        inner = _joined(kept, join, optional)
        inner.jointype = pb.JOIN_INNER
        return [inner]
    earlier = _chain(join.larg, is_private) if join.jointype in (pb.JOIN_INNER, pb.JOIN_LEFT) else []
    return [*earlier, _joined(pb.Node(join_expr=earlier[-1]), join, join.rarg)] if earlier else []


def _joined(left: pb.Node, how: pb.JoinExpr, right: pb.Node) -> pb.JoinExpr:
    join = clone(how)
    join.larg.CopyFrom(left)
    join.rarg.CopyFrom(right)
    return join


def spine_of(
    select: pb.SelectStmt, found: SpineJoin, ctes: Ctes, new_binder: Callable[[], Binder]
) -> Spine | None:
    """None if a later join or the WHERE drops every unmatched row, so that an inner join means the same."""

    def bound(item: pb.Node) -> tuple[Binder, Rows]:
        binder = new_binder()
        return binder, binder.source(_select_from([*found.beside, item]), ctes)

    spine = found.joins[0].larg
    binder, rows = bound(pb.Node(join_expr=found.joins[0]))
    private = rows.scans - bound(spine)[1].scans
    for join in found.joins[1:]:
        before, (binder, rows) = rows, bound(pb.Node(join_expr=join))
        tests = [binder.scope(before, ctes).column([name]) for name in strings(join.using_clause)]
        is_strict = any(map(Unmatched(private).is_null, tests))
        if join.HasField("quals"):
            tests = [bind_condition(join.quals, binder.scope(rows, ctes))]
            is_strict = Unmatched(private).fails(tests[0])
        if is_strict and join.jointype == pb.JOIN_INNER:
            return None
        if is_strict:
            private |= rows.scans - before.scans
        elif Unmatched(private).is_read_by(*tests) or join.rarg.range_subselect.lateral:
            raise _tells_who_is_missing("a later join", "Join it by a plain = to one side or the other.")
        else:
            spine = pb.Node(join_expr=_joined(spine, join, join.rarg))
    unmatched, conditions = Unmatched(private), conjuncts(select.where_clause)
    tests = [bind_condition(each, binder.scope(rows, ctes)) for each in conditions]
    if any(map(unmatched.fails, tests)):
        return None
    if unmatched.is_read_by(*tests):
        raise _tells_who_is_missing(
            "this WHERE", "Move the conditions on private columns into the join's ON."
        )
    spine_rows = _select_from([*found.beside, spine])
    if conditions:
        spine_rows.where_clause.CopyFrom(select.where_clause)
    return Spine(spine_rows, unmatched)


def _tells_who_is_missing(what: str, hint: str) -> Unsupported:
    return Unsupported(
        f"{what} can depend on which public rows nobody matches, and that is private", hint=hint
    )


def _select_from(items: Sequence[pb.Node]) -> pb.SelectStmt:
    select = parse_one("SELECT").select_stmt
    select.from_clause.extend(items)
    return select
