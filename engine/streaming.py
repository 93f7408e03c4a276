"""Decide whether a statement's rows can go from the source to the client untouched, and write its SQL."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cachetools import LRUCache

from pgveil.engine.stage_session import StageSession
from pgveil.engine.statement import REMEMBERED_STATEMENTS, PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.errors import ClientError
from pgveil.rewriter.constants import trials
from pgveil.rewriter.outer.whole import depends_on_styles
from pgveil.rewriter.plan import Expr, Public, Select
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.scalar.guards import when
from pgveil.rewriter.types import UNKNOWN, parameter_type


@dataclass(frozen=True, slots=True)
class Streamed:
    sql: str  # For the source. Its columns have the types that the client is told of.
    settings: Mapping[str, str]  # What the source must set, to print them as the session would.
    stand_in: str  # For the stage. It has the same columns, and fails if it is run.


_planned: LRUCache[str, Streamed | None] = LRUCache(REMEMBERED_STATEMENTS)


async def plan_stream(statement: PrivateStatement, stage: StageSession) -> Streamed | None:
    """None if it must pass through the stage."""
    if (whole := statement.query.whole) is None:
        return None
    if statement.identity in _planned:
        return _planned[statement.identity]
    streamed = await in_turn(statement.analyst, _plan, statement, whole, stage.result_types)
    if statement.identity:
        _planned[statement.identity] = streamed
    return streamed


def _plan(statement: PrivateStatement, whole: Select, result_types: Sequence[int]) -> Streamed | None:
    if len(whole.columns) != len(result_types) or not all(map(_has_type, whole.columns, result_types)):
        return None
    styles = _unusual_styles(statement.printing)
    if styles and depends_on_styles(whole):  # Or a session could move the steward's row filter.
        return None
    with suppress(ClientError):
        trials([Public(whole)], statement.values)  # It refuses what the source would compute otherwise.
        rows = Renderer(statement.values, guarded=False).statement(whole)
        columns = ", ".join(_sent(f"c{at}", column) for at, column in enumerate(whole.columns))
        outer = statement.query.fill(statement.query.outer, {})
        return Streamed(
            f"SELECT {columns}\nFROM ({rows}) streamed",
            {"client_encoding": statement.printing["client_encoding"], **styles},
            f"SELECT q.* FROM pgveil.rows_are_streamed() LEFT JOIN ({outer}) q ON true",
        )
    return None


def _has_type(column: Expr, oid: int) -> bool:
    """An enum or a citext has another OID on each server, but only an array's binary form holds that."""
    kind, described = column.type, parameter_type(oid)
    if kind.enum_schema:
        return described == UNKNOWN and not kind.is_array
    return kind.opaque or kind.bare == described


def _sent(name: str, column: Expr) -> str:
    if column.type.opaque and column.type.name == "text":  # The stage lacks its type.
        return when(f"num_nonnulls({name}) = 1", f"concat({name})")
    return f"{name}::{column.type.bare.sql}"


def _unusual_styles(printing: Mapping[str, str]) -> dict[str, str]:
    """Those under which a session prints otherwise than the readers do."""
    is_usual = {
        "DateStyle": printing["DateStyle"].startswith("ISO"),
        "IntervalStyle": printing["IntervalStyle"] == "postgres",
        "extra_float_digits": int(printing["extra_float_digits"]) > 0,
        "bytea_output": printing["bytea_output"] == "hex",
    }
    return {name: printing[name] for name in is_usual if not is_usual[name]}
