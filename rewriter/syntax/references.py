"""Tell the names of tables and views in a statement from those of its CTEs."""

from collections.abc import Iterator

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.rewriter.syntax.tree import unwrap, walk


def table_references(root: Message, ctes: frozenset[str] = frozenset()) -> Iterator[pb.RangeVar]:
    for message in walk(root, stop_at=pb.SelectStmt):
        if isinstance(message, pb.RangeVar) and (message.schemaname or message.relname not in ctes):
            yield message
        elif isinstance(message, pb.SelectStmt):
            yield from _in_select(message, ctes)


def _in_select(select: pb.SelectStmt, ctes: frozenset[str]) -> Iterator[pb.RangeVar]:
    own = [node.common_table_expr for node in select.with_clause.ctes]
    if select.with_clause.recursive:
        ctes |= {cte.ctename for cte in own}
    for cte in own:
        yield from table_references(unwrap(cte.ctequery), ctes)
        ctes |= {cte.ctename}
    for field, value in select.ListFields():
        if field.message_type and field.name not in ("with_clause", "into_clause"):
            for part in [value] if isinstance(value, Message) else value:
                yield from table_references(part, ctes)
