"""Bound the bytes of a statement's exact inputs, before they reach the proxy."""

from operator import itemgetter
from typing import Any

from pgveil.model.errors import TooLarge
from pgveil.model.release import Row
from pgveil.rewriter.render import printed

MAX_INPUT_BYTES = 2**26  # Of all of a statement's public and computed inputs.


def within_bytes(query: str, columns: int, room: int, *, is_printed: bool) -> str:
    """The query's rows, each with the bytes so far in front. The first to overflow is NULLs, and the last."""
    names = [f"c{position}" for position in range(columns)]
    texts = names if is_printed else [printed(name) for name in names]
    # As they will be written into SQL, where a byte outside ASCII takes four.
    lengths = (f"coalesce(octet_length(encode({text}, 'escape')), 0)" for text in texts)
    size = " + ".join(["0::int8", *lengths])
    aliases = f"({', '.join(names)})" if names else ""
    # OFFSET keeps the planner from computing a value once for its size and again for the row.
    given = f"SELECT * FROM ({query}) q{aliases} OFFSET 0"
    kept = [f"CASE WHEN so_far <= {room} THEN {name} END" for name in names]
    return (
        f"SELECT {', '.join(['so_far', *kept])}\n"
        f"FROM (SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING)::int8 AS so_far\n"
        f"      FROM (SELECT *, {size} AS size FROM ({given}) given) sized) summed\n"
        f"WHERE so_far - size <= {room}"
    )


def taken_apart(records: list[Any], room: int) -> tuple[list[Row], int]:
    """The rows that `within_bytes` gave, and their bytes."""
    size = max(map(int, map(itemgetter(0), records)), default=0)
    if size > room:
        records.clear()  # The error's traceback would keep them until the next full collection.
        raise TooLarge(
            f"the query needs more than {MAX_INPUT_BYTES // 2**20} MB of public or computed rows at once",
            hint="A public table that is joined to an answer is read whole. Join to a subquery of just the "
            "columns and rows that you need, such as (SELECT id, name FROM t WHERE ...).",
        )
    return [record[1:] for record in records], size
