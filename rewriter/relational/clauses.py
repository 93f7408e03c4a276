"""Read a block's select list, GROUP BY and ORDER BY as PostgreSQL does."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import TooLarge, Unsupported
from pgveil.rewriter.plan import Expr, Node
from pgveil.rewriter.scalar.expressions import bind, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name, children, clone, integer, output_name, strings, walk

MAX_GROUPING_SETS = 16

# Every built-in one. The stage has no others.
AGGREGATE_NAMES = frozenset(
    """any_value array_agg avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp
    cume_dist dense_rank every json_agg json_agg_strict json_object_agg json_object_agg_strict
    json_object_agg_unique json_object_agg_unique_strict jsonb_agg jsonb_agg_strict jsonb_object_agg
    jsonb_object_agg_strict jsonb_object_agg_unique jsonb_object_agg_unique_strict max min mode percent_rank
    percentile_cont percentile_disc range_agg range_intersect_agg rank regr_avgx regr_avgy regr_count
    regr_intercept regr_r2 regr_slope regr_sxx regr_sxy regr_syy stddev stddev_pop stddev_samp string_agg sum
    var_pop var_samp variance xmlagg pgveil.vector_sum pgveil.bounded
    pgveil.margin""".split()  # noqa: SIM905
)


class Target(NamedTuple):
    name: str
    value: pb.Node | Expr  # A star's columns are bound already.

    def bind(self, scope: Scope) -> Expr:
        return self.value if isinstance(self.value, Node) else bind(self.value, scope)


def is_aggregate(message: Message) -> bool:
    match message:
        case pb.FuncCall():
            return not message.HasField("over") and builtin_name(message.funcname) in AGGREGATE_NAMES
        case pb.JsonArrayAgg() | pb.JsonObjectAgg():
            return not message.constructor.HasField("over")
    return False


def aggregate_calls(messages: Iterable[Message]) -> list[pb.Node]:
    """The outermost ones, but none in a subquery."""
    found = []
    for message in messages:
        if isinstance(message, pb.Node) and any(map(is_aggregate, children(message))):
            found.append(message)
        elif not isinstance(message, pb.SelectStmt):
            found += aggregate_calls(children(message))
    return found


def conjuncts(condition: pb.Node) -> list[pb.Node]:
    if condition.bool_expr.boolop == pb.AND_EXPR:
        return [each for part in condition.bool_expr.args for each in conjuncts(part)]
    return [condition] if condition.WhichOneof("node") else []


def output_clauses(select: pb.SelectStmt) -> Iterator[pb.Node]:
    """The clauses that are evaluated after grouping."""
    yield from (*select.target_list, *select.sort_clause, *select.distinct_clause, *select.window_clause)
    if select.HasField("having_clause"):
        yield select.having_clause


def groups_rows(select: pb.SelectStmt) -> bool:
    messages = (each for clause in output_clauses(select) for each in walk(clause, stop_at=pb.SelectStmt))
    return bool(select.group_clause) or select.HasField("having_clause") or any(map(is_aggregate, messages))


def is_plain_distinct(select: pb.SelectStmt) -> bool:
    """SELECT DISTINCT, which is a GROUP BY on the select list. DISTINCT ON picks single rows."""
    return [node.WhichOneof("node") for node in select.distinct_clause] == [None]


def targets(select: pb.SelectStmt, scope: Scope) -> list[Target]:
    found = []
    for target in (node.res_target for node in select.target_list):
        names = strings(target.val.column_ref.fields)
        if names[-1:] != ("",) and not any(
            each.HasField("a_star") for each in target.val.a_indirection.indirection
        ):
            found.append(Target(output_name(target), clone(target.val)))
        elif names and (columns := scope.candidates(names)) is not None:
            found += [Target(*column) for column in columns]
        else:
            raise Unsupported("this * is not supported here", hint="List the columns.")
    return found


def named_output(node: pb.Node, outputs: Sequence[Target]) -> int | None:
    """The select list's column that an ORDER BY or DISTINCT ON item names by position or by name."""
    if (position := integer(node)) is not None:
        return position - 1
    names = strings(node.column_ref.fields)
    return next((at for at, target in enumerate(outputs) if (target.name,) == names), None)


def direction(sort: pb.SortBy) -> str:
    if sort.sortby_dir == pb.SORTBY_USING:
        raise Unsupported("ORDER BY ... USING is not supported on private rows", hint="Use ASC or DESC.")
    nulls = {pb.SORTBY_NULLS_FIRST: " NULLS FIRST", pb.SORTBY_NULLS_LAST: " NULLS LAST"}
    return ("DESC" if sort.sortby_dir == pb.SORTBY_DESC else "ASC") + nulls.get(sort.sortby_nulls, "")


class GroupBy:
    """A block's keys, and the sets of them that it groups by. Without GROUP BY that is the empty set."""

    def __init__(self, select: pb.SelectStmt, outputs: Sequence[Target], scope: Scope) -> None:
        self._outputs, self._scope = outputs, scope
        self.written: list[tuple[Target, Expr]] = []
        if groups_rows(select):
            self.sets = self._all_of(select.group_clause)
        else:
            self.sets = [tuple(map(self._key, outputs))]
        self.keys = tuple(dict.fromkeys(key for each in self.sets for key in each))
        self.sets = [tuple(key for key in self.keys if key in each) for each in self.sets]
        if select.group_distinct:
            self.sets = list(dict.fromkeys(self.sets))

    def _all_of(self, nodes: Iterable[pb.Node]) -> list[tuple[Expr, ...]]:
        sets: list[tuple[Expr, ...]] = [()]
        for node in nodes:
            sets = _few([one + other for one, other in product(sets, self._sets(node))])
        return sets

    def _sets(self, node: pb.Node) -> list[tuple[Expr, ...]]:
        if node.row_expr.row_format == pb.COERCE_IMPLICIT_CAST:
            return self._all_of(node.row_expr.args)
        if not node.HasField("grouping_set"):
            names = strings(node.column_ref.fields)
            # Here an input column's name comes before an output's.
            at = None if names and self._scope.find(names) else named_output(node, self._outputs)
            return [(self._key(Target("", clone(node)) if at is None else self._outputs[at]),)]
        items = _few([each for item in node.grouping_set.content for each in self._sets(item)])
        match node.grouping_set.kind:
            case pb.GROUPING_SET_ROLLUP:
                return [sum(items[:count], ()) for count in range(len(items), -1, -1)]
            case pb.GROUPING_SET_CUBE:
                return [
                    sum(some, ())
                    for count in range(len(items), -1, -1)
                    for some in combinations(items, count)
                ]
        return items or [()]

    def _key(self, target: Target) -> Expr:
        earlier = (key for written, key in self.written if written.value is target.value)
        self.written.append((target, key := next(earlier, None) or known(target.bind(self._scope))))
        return key


def _few(sets: list[tuple[Expr, ...]]) -> list[tuple[Expr, ...]]:
    if len(sets) > MAX_GROUPING_SETS:
        raise TooLarge(f"a query may have {MAX_GROUPING_SETS} grouping sets", hint="Split it up.")
    return sets
