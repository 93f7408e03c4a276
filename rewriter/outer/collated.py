"""Find where the stage applies a collation to the text in an input: to order it, or to change its case."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.policy import Name
from pgveil.rewriter.outer.flow import Flow
from pgveil.rewriter.outer.steps import Column, Figures, Step, clauses
from pgveil.rewriter.plan import Input
from pgveil.rewriter.syntax.template import Template
from pgveil.rewriter.syntax.tree import builtin_name, strings, unwrap, walk
from pgveil.rewriter.types import STRINGS


class Use(Enum):
    ORDER = "sorts"
    CASE = "changes the case of"


_BETWEEN = ("BETWEEN", "NOT BETWEEN", "BETWEEN SYMMETRIC", "NOT BETWEEN SYMMETRIC")
_USES = {
    **dict.fromkeys(("<", "<=", ">", ">=", *_BETWEEN, "min", "max"), Use.ORDER),
    **dict.fromkeys(("upper", "lower", "initcap", "casefold", "~~*", "!~~*", "~*", "!~*"), Use.CASE),
}


@dataclass(frozen=True, slots=True)
class Collated:
    use: Use
    collation: Name | None  # None: the database's.
    columns: Figures  # Of inputs. Their text meets here, and these constants do.
    constants: tuple[str, ...]


def collated_text(inputs: Mapping[int, Input], outer: Template) -> set[Collated]:
    """A value that is computed from text counts as that text."""
    flow = _TextFlow(inputs, outer)
    found = set[Collated]()
    for root in (*flow.staged.values(), flow.outer):
        for step in root.scope.steps.values():
            for use, operand, columns in _uses(step):
                parts = list(walk(operand)) if isinstance(operand, Message) else []
                named = {
                    Name("pg_catalog", strings(each.collname)[-1])
                    for each in parts
                    if isinstance(each, pb.CollateClause)
                }
                constants = tuple(
                    each.sval.sval for each in parts if isinstance(each, pb.A_Const) and each.sval.sval
                )
                own = {inputs[column.input].types[column.position].collation for column in columns}
                found.update(Collated(use, each, columns, constants) for each in named or own if columns)
    return found


class _TextFlow(Flow):
    """It follows text in place of noisy values."""

    def _followed(self, at: int) -> list[int]:
        return [position for position, kind in enumerate(self.inputs[at].types) if kind.name in STRINGS]


def _uses(step: Step) -> Iterator[tuple[Use, Message | Column, Figures]]:
    for node in step.select.sort_clause:
        if (position := step.ordered_by(node.sort_by.node)) is not None:
            yield Use.ORDER, step.rows[0][position] if step.rows else node, step.figures[position]
    by_output = [
        unwrap(node) for node in step.select.sort_clause if step.ordered_by(node.sort_by.node) is not None
    ]
    for clause, scope in (*((each, step.scope) for each in clauses(step.select)), *step.scope.conditions):
        for message in walk(clause, stop_at=pb.SelectStmt):
            if (use := _use_of(message)) and not any(message is each for each in by_output):
                yield use, message, scope.figures(message)


def _use_of(message: Message) -> Use | None:
    match message:
        case pb.SortBy() | pb.MinMaxExpr():
            return Use.ORDER
        case pb.A_Expr():
            return _USES.get(builtin_name(message.name))
        case pb.SubLink():
            return _USES.get(builtin_name(message.oper_name))
        case pb.FuncCall():
            return _USES.get(builtin_name(message.funcname))
    return None
