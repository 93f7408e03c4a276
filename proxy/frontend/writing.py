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

    async def _keep(self) -> None:
        """The client hears that its transaction is over only once the source has the changes."""
        await self._workspaces.keep(self._analyst, self._discards)
