"""An estimate equals no value of the data, so a search for one that does would find none."""

from collections.abc import Iterator

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.model.reliance import Need, Reliance, Use
from pgveil.rewriter.outer.flow import Flow
from pgveil.rewriter.outer.steps import Figures, Scope
from pgveil.rewriter.plan import AggregateKind, OutputAggregate
from pgveil.rewriter.syntax.tree import builtin_name
from pgveil.rewriter.types import INTEGERS

_CHOSEN = (AggregateKind.FIRST_PRESENT, AggregateKind.LEAST_PRESENT, AggregateKind.GREATEST_PRESENT)
_WHOLE = (AggregateKind.COUNT, AggregateKind.COUNT_PEOPLE, AggregateKind.COUNT_DISTINCT, AggregateKind.SUM)


def check_equality(flow: Flow, one: Figures, other: Figures) -> list[Reliance]:
    """Figures may be compared with each other, as in `n = (SELECT max(n) ...)`."""
    found = []
    for figure in sorted(() if one and other else one | other):
        aggregate = flow.aggregate(figure)
        if aggregate is None or aggregate.kind in _CHOSEN:
            continue
        if aggregate.kind not in _WHOLE or aggregate.type.kind not in INTEGERS:
            raise _not_a_value(aggregate)
        found.append(Reliance(figure.input, Need.NO_NOISE, Use.EQUATES))
    return found


def _not_a_value(aggregate: OutputAggregate) -> Unsupported:
    return Unsupported(
        f"{aggregate.name} is an estimate, so the query cannot look for the rows that have that very value",
        hint="Compare with a range around it, or with a percentile. For the last of a few values, such as "
        "years, use (SELECT x ... GROUP BY x ORDER BY x DESC LIMIT 1).",
    )


def equated(syntax: Message, scope: Scope) -> Iterator[tuple[Figures, Figures]]:
    """The figures on both sides of a test for equality. A test against a constant is left to the analyst."""
    match syntax:
        case pb.A_Expr(
            kind=pb.AEXPR_OP | pb.AEXPR_OP_ANY | pb.AEXPR_IN | pb.AEXPR_DISTINCT | pb.AEXPR_NOT_DISTINCT
        ):
            sides = syntax.lexpr, syntax.rexpr
            if builtin_name(syntax.name) in ("=", "<>") and all(any(scope.reads(side)) for side in sides):
                yield scope.figures(syntax.lexpr), scope.figures(syntax.rexpr)
        case pb.SubLink(sub_link_type=pb.ANY_SUBLINK | pb.ALL_SUBLINK):
            if builtin_name(syntax.oper_name) in ("", "=", "<>") and any(scope.reads(syntax.testexpr)):
                yield scope.figures(syntax.testexpr), Figures().union(*scope.subquery(syntax).figures)
