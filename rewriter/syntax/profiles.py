"""Find `FROM pgveil.profile('table', 'column', ...)` in a statement."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.rewriter.syntax.tree import children, strings

_PART = r'\s*("(?:[^"]|"")+"|[^."\s]+)\s*'
_NAME = re.compile(rf"(?:{_PART}\.)?{_PART}")


class ProfileCall(NamedTuple):
    item: pb.Node  # In FROM.
    table: pb.RangeVar
    columns: tuple[str, ...]  # None are named: all of them.


def profile_calls(message: Message) -> Iterator[ProfileCall]:
    """Any other use of the function is left to the stage, where it fails with a hint."""
    if isinstance(message, pb.Node) and (call := _call(message)):
        yield call
    else:
        for child in children(message):
            yield from profile_calls(child)


def _call(item: pb.Node) -> ProfileCall | None:
    function = item.range_function
    if len(function.functions) != 1 or function.ordinality:
        return None
    call = function.functions[0].list.items[0].func_call
    constants = [(each.type_cast.arg if each.HasField("type_cast") else each).a_const for each in call.args]
    if strings(call.funcname) != ("pgveil", "profile") or not all(
        each.HasField("sval") for each in constants
    ):
        return None
    if not constants or not (name := _NAME.fullmatch(constants[0].sval.sval)):
        return None
    schema, table = (_unquoted(part or "") for part in name.groups())
    reference = pb.RangeVar(schemaname=schema, relname=table)
    return ProfileCall(item, reference, tuple(each.sval.sval for each in constants[1:]))


def _unquoted(part: str) -> str:
    """As regclass reads it, which folds only ASCII letters."""
    return part[1:-1].replace('""', '"') if part.startswith('"') else part.encode().lower().decode()
