"""SQL with holes where subqueries go. It is deparsed once, and filled with however many rows."""

from collections.abc import Callable
from dataclasses import dataclass

from postgast import pg_query_pb2 as pb

from pgveil.rewriter.syntax.tree import parameter_spans

# A hole is `SELECT $n`, with an n that no statement can bind.
_FIRST_HOLE = 1_000_000
_SELECT = b"SELECT "


def hole(index: int) -> str:
    return f"SELECT ${_FIRST_HOLE + index}"


def input_of(select: pb.SelectStmt) -> int | None:
    """None if it is not a hole."""
    number = select.target_list[0].res_target.val.param_ref.number if select.target_list else 0
    return number - _FIRST_HOLE if number >= _FIRST_HOLE else None


@dataclass(frozen=True, slots=True)
class Template:
    pieces: tuple[str | int, ...]

    @staticmethod
    def of(text: str) -> "Template":
        sql, done, pieces = text.encode(), 0, list[str | int]()
        for start, end in parameter_spans(sql):
            if (index := int(sql[start + 1 : end]) - _FIRST_HOLE) >= 0:
                pieces += [sql[done:start].removesuffix(_SELECT).decode(), index]
                done = end
        return Template((*pieces, sql[done:].decode()))

    @property
    def holes(self) -> set[int]:
        return {piece for piece in self.pieces if isinstance(piece, int)}

    def fill(self, subquery: Callable[[int], str]) -> str:
        return "".join(piece if isinstance(piece, str) else subquery(piece) for piece in self.pieces)
