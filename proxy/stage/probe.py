"""Hidden statements that ask the stage about the analyst's session, inside the analyst's own transaction."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from time import monotonic
from typing import Any

from pgveil.engine.stage_session import ResultColumn, SessionState
from pgveil.model.errors import Unsupported
from pgveil.model.release import Row, Value
from pgveil.proxy.stage.client import StageClient
from pgveil.proxy.stage.relay import HIDDEN, Relay
from pgveil.proxy.wire import messages as wire
from pgveil.rewriter.plan import Constant
from pgveil.rewriter.quoting import literal

_NO_PARAMETERS = wire.Bind(HIDDEN, HIDDEN)


class Probe:
    """The engine's `StageSession` for one Bind of the client's, whose parameters hidden statements share."""

    def __init__(self, relay: Relay, bind: wire.Bind, stage: StageClient) -> None:
        self._relay, self._bind, self._stage = relay, bind, stage
        self.parameters = bind.parameters
        self._hidden = wire.Bind(HIDDEN, HIDDEN, bind.parameters)
        self.parameter_types: list[int] = []
        self._columns = b""
        self.began = monotonic()

    async def session_state(self, tables: Iterable[str], settings: Iterable[str]) -> SessionState:
        description = self._relay.send_hidden(wire.describe(b"S", self._bind.statement))
        state = await self._fetch(f"pgveil.session_state({_array(*tables)}, {_array(*settings)})")
        self.parameter_types, self._columns = wire.parameter_types(_only(b"t", description)), description[-1]
        self.began = monotonic()  # Only now have the earlier statements of a pipeline ended.
        return SessionState(**state)

    @property
    def column_names(self) -> list[str]:
        """Of the query that was last checked."""
        return [column.name.decode(self._relay.codec) for column in wire.columns(self._columns)]

    @property
    def result_types(self) -> list[int]:
        return [column.type for column in wire.columns(self._columns)]

    async def run(self, sql: str) -> None:
        self._prepare(sql, self._hidden, self.parameter_types)
        self._finish(wire.execute(HIDDEN))
        await self._relay.confirm()

    async def prepared(self, name: str) -> tuple[str, list[str]] | None:
        found = await self._fetch(f"pgveil.prepared({literal(name)})")
        return (found[0], found[1]) if found else None

    async def _fetch(self, call: str) -> Any:
        """What a function of the stage returns, in JSON."""
        self._prepare(f"SELECT {call}", _NO_PARAMETERS, ())
        reply = self._finish(wire.execute(HIDDEN))
        await self._relay.confirm()
        return json.loads((wire.values(_only(b"D", reply))[0] or b"null").decode(self._relay.codec))

    async def check(self, query: str) -> None:
        """Have PostgreSQL check the query inside a larger statement, and note its columns."""
        self._columns = await self._describe(query, None)

    async def columns_of(self, subquery: str) -> list[ResultColumn]:
        """The statement is valid, so a subquery can fail only for being alone."""
        refusal = Unsupported(
            "a subquery that pgveil must compute first refers to the query around it",
            hint="In place of a correlated aggregate, GROUP BY the key and join to that.",
        )
        return [
            ResultColumn(name.decode(self._relay.codec), oid, typmod, self._stage.enums.get(oid))
            for name, oid, typmod in wire.columns(await self._describe(subquery, refusal))
        ]

    async def _describe(self, query: str, refusal: Unsupported | None) -> bytes:
        self._relay.send_hidden(wire.close(b"S", HIDDEN))
        self._relay.send_hidden(wire.parse(HIDDEN, self._encode(query), self.parameter_types), refusal)
        description = self._relay.send_hidden(wire.describe(b"S", HIDDEN))
        await self._relay.confirm()
        return description[-1]

    async def evaluate(self, query: str, columns: int, most_rows: int) -> list[Row]:
        names = [f"c{position}" for position in range(columns)]
        printed = ", ".join(f"pgveil.printed({name})" for name in names)
        aliases = f"({', '.join(names)})" if names else ""
        sql = f"SELECT {printed} FROM ({query}) q{aliases} LIMIT {most_rows}"
        self._prepare(sql, self._hidden, self.parameter_types)
        reply = self._finish(wire.execute(HIDDEN))
        await self._relay.confirm()
        return _printed_rows(reply)

    async def rehearse(self, outer: str, constants: Sequence[Constant]) -> dict[Constant, Value]:
        """The outer query must have the columns that the statement itself has."""
        self._prepare(outer, self._hidden, self.parameter_types)
        description, reply = self._finish(wire.describe(b"P", HIDDEN)), []
        if constants:
            values = ", ".join(f"pgveil.printed(({each.sql})::{each.type.sql})" for each in constants)
            self._prepare(f"SELECT pg_catalog.unnest(ARRAY[{values}])", self._hidden, self.parameter_types)
            reply = self._finish(wire.execute(HIDDEN))
        await self._relay.confirm()
        ours, theirs = (
            [column[:2] for column in wire.columns(each)] for each in (description[-1], self._columns)
        )
        if ours != theirs:
            raise Unsupported(
                "pgveil cannot give this query the columns that PostgreSQL would",
                hint="Give each output column a name with AS, and an explicit cast.",
            )
        return {constant: value for constant, (value,) in zip(constants, _printed_rows(reply), strict=True)}

    def bind_to(self, sql: str, *, keep: bytes) -> None:
        """Bind the client's portal to our statement, which leaves formats and paging to the stage."""
        self._relay.send_hidden(wire.close(b"S", HIDDEN))
        self._relay.send_hidden(wire.parse(HIDDEN, self._encode(sql), self.parameter_types))
        self._relay.send(self._bind._replace(statement=HIDDEN).encode(), keep=keep, offset=None)
        self._relay.send_hidden(wire.close(b"S", HIDDEN))

    def _prepare(self, sql: str, bind: wire.Bind, types: Sequence[int]) -> None:
        for message in (
            wire.close(b"S", HIDDEN),
            wire.parse(HIDDEN, self._encode(sql), types),
            bind.encode(),
        ):
            self._relay.send_hidden(message)

    def _finish(self, message: bytes) -> list[bytes]:
        reply = self._relay.send_hidden(message)
        self._relay.send_hidden(wire.close(b"P", HIDDEN))
        return reply

    def _encode(self, sql: str) -> bytes:
        try:
            return sql.encode(self._relay.codec)
        except UnicodeEncodeError:
            raise Unsupported("the query needs a name that client_encoding lacks", hint="Use UTF8.") from None


@lru_cache
def _array(*names: str) -> str:
    """As one literal, which the stage reads quickest."""
    quoted = (name.replace("\\", "\\\\").replace('"', '\\"') for name in names)
    return literal("{" + ",".join(f'"{name}"' for name in quoted) + "}")


def _printed_rows(reply: Sequence[bytes]) -> list[Row]:
    rows = (wire.values(message) for message in reply if message[:1] == b"D")
    return [[None if digits is None else bytes.fromhex(digits.decode()) for digits in row] for row in rows]


def _only(kind: bytes, reply: Sequence[bytes]) -> bytes:
    return next(message for message in reply if message[:1] == kind)
