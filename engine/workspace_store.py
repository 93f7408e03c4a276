"""The images of analysts' own schemas in the source, which holds them as data and never runs them."""

import json
from collections.abc import Collection, Sequence

from pgveil.engine.pool import Pool
from pgveil.model.policy import Name
from pgveil.rewriter.quoting import identifier


class WorkspaceStore:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def states(self, analysts: Collection[str]) -> str:
        """Each one's quota, sizes and version, in JSON."""
        return str(await self._pool.fetchval("SELECT pgveil.workspace_states($1)", list(analysts)))

    async def keep_sizes(self, analyst: str, sizes: Sequence[tuple[Name, int]]) -> None:
        by_table = {identifier(*table): rows for table, rows in sizes}
        await self._pool.fetch("SELECT pgveil.keep_sizes($1, $2)", analyst, json.dumps(by_table))

    async def fetch(self, analyst: str) -> tuple[str | None, str]:
        """The image and its version."""
        ((image, version),) = await self._pool.fetch("SELECT * FROM pgveil.fetch_workspace($1)", analyst)
        return image, version

    async def keep(self, analyst: str, image: str | None, version: str, replaces: str) -> bool:
        """False if the source's version is no longer `replaces`."""
        sql = "SELECT pgveil.keep_workspace($1, $2, $3, $4)"
        return bool(await self._pool.fetchval(sql, analyst, image, version, replaces))
