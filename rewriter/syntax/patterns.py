"""Build syntax trees from SQL of our own, with other trees in the places of $1, $2 and so on."""

from collections.abc import Sequence

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.rewriter.syntax.tree import children, parse_one


def expression(sql: str, *parts: pb.Node) -> pb.Node:
    node = parse_one(f"SELECT {sql}").select_stmt.target_list[0].res_target.val
    _fill(node, parts)
    return node


def _fill(message: Message, parts: Sequence[pb.Node]) -> None:
    if isinstance(message, pb.Node) and message.HasField("param_ref"):
        message.CopyFrom(parts[message.param_ref.number - 1])
    else:
        for child in children(message):
            _fill(child, parts)
