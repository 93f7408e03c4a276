"""Read the policy from the source. Callers share each look, and each change is loaded once."""

import asyncio
from collections.abc import Mapping, Sequence

from pgveil.accountant.ledger.batches import Batches
from pgveil.engine.pool import Pool
from pgveil.model.policy import Policy, Table, read_update

_VERSION_SECONDS = 10
# The version takes time in a large catalog, and cannot change unless some transaction has ended.
_VERSION = """
SELECT moment, CASE WHEN moment <> $1 THEN pgveil.policy_version() END
FROM concat(pg_postmaster_start_time(), ' ', pg_current_snapshot()) AS moment
"""


class Policies:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._versions = Batches[None, str](self._version)
        self._loads = Batches[Policy | None, Policy](self._load)
        self._seen = ("", "")  # A moment, and the version then.
        self._policy: Policy | None = None
        self._tables: Mapping[str, Table] = {}  # By digest.
        self._loading = asyncio.Lock()

    async def latest(self) -> Policy:
        """As it was at some time after this call."""
        version = await self._versions.submit(None)
        if self._policy and self._policy.version == version:
            return self._policy
        return await self._loads.submit(self._policy)

    async def _version(self, callers: Sequence[None]) -> list[str]:
        last_moment, last_version = self._seen
        async with asyncio.timeout(_VERSION_SECONDS):
            ((moment, version),) = await self._pool.fetch(_VERSION, last_moment)
        if moment == last_moment:
            version = last_version
        self._seen = moment, version
        return [version] * len(callers)

    async def _load(self, outdated: Sequence[Policy | None]) -> list[Policy]:
        """One at a time, so that an older policy never follows a newer."""
        async with self._loading:
            policy, known = self._policy, self._tables
            # Those who waited behind a load usually want just what it brought.
            if not policy or policy is outdated[-1] or policy.version != await self._versions.submit(None):
                text = await self._pool.fetchval("SELECT pgveil.policy_update($1)::text", list(known))
                policy, self._tables = await asyncio.to_thread(read_update, text, known)
                self._policy = policy
        return [policy] * len(outdated)
