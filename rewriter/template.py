"""SQL with holes where subqueries go. It is deparsed once, and filled with however many rows."""

from collections.abc import Sequence

from postgast import pg_query_pb2 as pb

from pgveil.rewriter.syntax import deparse, parameter_spans

# A hole is `SELECT $n`, with an n that no statement can bind.
_FIRST_HOLE = 1_000_000
_SELECT = b"SELECT "


def hole(index: int) -> pb.Node:
    marker = pb.ResTarget(val=pb.Node(param_ref=pb.ParamRef(number=_FIRST_HOLE + index)))
    select = pb.SelectStmt(
        target_list=[pb.Node(res_target=marker)], limit_option=pb.LIMIT_OPTION_DEFAULT, op=pb.SETOP_NONE
    )
    return pb.Node(select_stmt=select)


class Template:
    def __init__(self, statement: pb.Node) -> None:
        sql, done = deparse(statement).encode(), 0
        self._pieces: list[str | int] = []
        for start, end in parameter_spans(sql):
            if (index := int(sql[start + 1 : end]) - _FIRST_HOLE) >= 0:
                self._pieces += [sql[done:start].removesuffix(_SELECT).decode(), index]
                done = end
        self._pieces.append(sql[done:].decode())

    def fill(self, subqueries: Sequence[str]) -> str:
        return "".join(piece if isinstance(piece, str) else subqueries[piece] for piece in self._pieces)
