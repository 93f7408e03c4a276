"""What the analyst calls an aggregate."""

from postgast import pg_query_pb2 as pb

from pgveil.rewriter.relational.clauses import is_aggregate
from pgveil.rewriter.relational.repeats import HIDDEN_KEY
from pgveil.rewriter.syntax.tree import builtin_name, deparse_unchecked, walk

_LONGEST = 60


class Wording:
    def __init__(self, select: pb.SelectStmt) -> None:
        # A call's place in the statement tells it from any other.
        self._aliases: dict[int, str] = {}
        for target in (node.res_target for node in select.target_list if node.res_target.name):
            calls = [
                each
                for each in walk(target.val, stop_at=pb.SelectStmt)
                if isinstance(each, pb.FuncCall) and is_aggregate(each)
                if builtin_name(each.funcname) != "pgveil.bounded"
            ]
            if len(calls) == 1:
                self._aliases[calls[0].location] = target.name

    def alias(self, call: pb.FuncCall) -> str | None:
        """Of the column that has this aggregate and no other."""
        return self._aliases.get(call.location)


def spelling(call: pb.FuncCall) -> str:
    target = pb.Node(res_target=pb.ResTarget(val=pb.Node(func_call=call)))
    select = pb.SelectStmt(target_list=[target], op=pb.SETOP_NONE, limit_option=pb.LIMIT_OPTION_DEFAULT)
    text = deparse_unchecked(pb.Node(select_stmt=select)).removeprefix("SELECT ")
    if HIDDEN_KEY in text:
        return "the count of groups"
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."
