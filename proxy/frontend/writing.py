"""What comes before and after a statement that writes to the analyst's own tables and views."""

import json

from pgveil.model.errors import Forbidden
from pgveil.proxy.stage.relay import Relay
from pgveil.proxy.stage.workspaces import Workspaces
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.syntax.writes import Write


class Writer:
    """Not a security boundary: the stage's privileges and triggers hold without it."""

    def __init__(self, analyst: str, relay: Relay, workspaces: Workspaces) -> None:
        self._analyst, self._relay, self._workspaces = analyst, relay, workspaces
        self._discards = 0  # The schema's, when this session began to change it.

    async def before(self, write: Write) -> None:
        schema = None if write.schema is None else write.schema or self._analyst
        targets = f"ARRAY[{', '.join(map(literal, write.targets))}]::text[]"
        turn = await self._relay.ask(f"SELECT pgveil.before_write({targets}, {literal(schema)})")
        if turn is None:
            raise Forbidden(
                "pgveil is read-only, but for your own tables and views",
                hint=f"Make them with CREATE TEMP, or in your schema {identifier(self._analyst)}.",
            )
        self._workspaces.note_write()
        if (discards := json.loads(turn)["discards"]) is not None and not self._relay.before_idle:
            self._discards, self._relay.before_idle = discards, self._keep
        if schema and not write.is_of_schema:
            self._relay.run_hidden(
                f"CREATE SCHEMA IF NOT EXISTS {identifier(schema)}".encode(self._relay.codec)
            )
        if write.schema == "" and not write.is_of_schema:
            await self._check_search_path()

    async def _check_search_path(self) -> None:
        """PostgreSQL would only say that permission is denied."""
        first = (await self._relay.ask("SELECT current_schema") or b"").decode(self._relay.codec)
        if first != self._analyst and not first.startswith("pg_temp"):
            schema = identifier(self._analyst)
            raise Forbidden(
                "you can create things only in your own schema, which is not first in search_path",
                hint=f"Write {schema}. before the name, or SET search_path = {schema}, public.",
            )

    async def _keep(self) -> None:
        """The client hears that its transaction is over only once the source has the changes."""
        await self._workspaces.keep(self._analyst, self._discards)
