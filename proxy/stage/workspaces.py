"""Keep analysts' own schemas the same on the stage and in the source, where they last."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from time import monotonic

import asyncpg

from pgveil.engine.pool import DRIVER_ERRORS
from pgveil.engine.workspace_store import WorkspaceStore
from pgveil.model.errors import ClientError, SourceUnavailable
from pgveil.model.policy import Name
from pgveil.proxy.stage.client import StageClient

log = logging.getLogger(__name__)

_POLL_SECONDS, _TIDY_SECONDS = 0.5, 10
_LOGIN_PATIENCE, _LOCK_PATIENCE = 2, 10  # In seconds.

_STATE = "SELECT image::text, version, kept_version FROM pgveil_workspaces WHERE analyst = $1"
_KEPT = "UPDATE pgveil_workspaces SET kept_version = $2 WHERE analyst = $1"
_REPLACE = """UPDATE pgveil_workspaces SET image = $2::text::json, version = $3, kept_version = $3,
                                           discards = discards + (version <> kept_version)::int
              WHERE analyst = $1"""
# The stage has no autovacuum, which needs the counters that would show analysts each other's work.
_VACUUM = """VACUUM (SKIP_LOCKED, TRUNCATE false) pgveil_workspaces, pgveil_saved_answers, pgveil_changes,
             pgveil_unreadable_views, pgveil_temporary_schemas, pg_class, pg_attribute, pg_type, pg_depend,
             pg_shdepend, pg_rewrite, pg_trigger, pg_policy, pg_index, pg_constraint, pg_namespace"""


class Workspaces:
    def __init__(self, store: WorkspaceStore, stage: StageClient) -> None:
        self._store, self._stage = store, stage
        self._connected = Counter[str]()
        self._unkept: set[str] = set()  # Analysts with changes that the source may not have yet.
        self._troubled: set[str] = set()  # Those whose last failure is in the log already.
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._settling: dict[str, asyncio.Task[None]] = {}
        self._written_at: float | None = None  # Of the first write since the stage was last tidied.

    @asynccontextmanager
    async def open(self, analyst: str) -> AsyncIterator[None]:
        """Around a session. While the source is out of reach, it begins without the schema."""
        self._connected[analyst] += 1
        try:
            with suppress(*DRIVER_ERRORS):
                if await self._unsettled({analyst}, _LOGIN_PATIENCE):
                    await asyncio.shield(self._settle_soon(analyst))
            yield
        finally:
            self._connected -= Counter([analyst])
            self._unkept.add(analyst)  # It may have ended just after a commit.

    async def follow(self) -> None:
        """Brings the changes made through other proxies, and takes ours to a source that was away."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(*DRIVER_ERRORS):  # The follower reports a source that is down.
                if analysts := self._connected.keys() | self._unkept:
                    unsettled = await self._unsettled(analysts)
                    self._unkept -= analysts - unsettled
                    for analyst in unsettled:
                        self._settle_soon(analyst)
                if self._written_at and monotonic() - self._written_at > _TIDY_SECONDS:
                    await self._tidy()

    def note_write(self) -> None:
        self._written_at = self._written_at or monotonic()

    async def keep(self, analyst: str, discards: int) -> None:
        """After a transaction that may have changed the schema, when it had so many discards."""
        try:
            is_lost = await self._settle(analyst) != discards
        except DRIVER_ERRORS:
            raise SourceUnavailable(
                "the change to your schema is made, but the source database could not store it yet",
                hint="pgveil goes on trying. If the proxy stops first, the change is lost.",
            ) from None
        if is_lost:
            raise ClientError(
                "your schema was changed through another proxy meanwhile, so this change is undone",
                hint="Run the transaction again.",
                sqlstate="40001",
            )

    async def keep_sizes(self, analyst: str, sizes: Sequence[tuple[Name, int]]) -> None:
        """For the analyst's catalog. A failure must not cost them the answer that they have paid for."""
        with suppress(*DRIVER_ERRORS):
            await self._store.keep_sizes(analyst, sizes)
            await self._unsettled({analyst})

    async def _unsettled(self, analysts: set[str], patience: float | None = None) -> set[str]:
        async with asyncio.timeout(patience):
            states = await self._store.states(analysts)
        return set(await self._stage.ask("SELECT ARRAY(SELECT pgveil.unsettled_workspaces($1))", states))

    def _settle_soon(self, analyst: str) -> asyncio.Task[None]:
        """In a task of its own, since one analyst's open transaction must not hold up the others."""

        async def settle() -> None:
            try:
                await self._settle(analyst)
                self._troubled.discard(analyst)
            except DRIVER_ERRORS as error:
                if analyst not in self._troubled:
                    log.warning("cannot update the schema of analyst %s: %s", analyst, type(error).__name__)
                self._troubled.add(analyst)
            finally:
                del self._settling[analyst]

        if analyst not in self._settling:
            self._settling[analyst] = asyncio.create_task(settle())
        return self._settling[analyst]

    async def _settle(self, analyst: str) -> int:
        """Take our changes to the source, or else its version from it. Returns the number of discards."""
        async with self._turns[analyst], self._stage.as_owner() as stage:
            await stage.execute("SELECT pg_advisory_lock(2, hashtext($1))", analyst)  # Among the workers.
            for image, version, kept_version in await stage.fetch(_STATE, analyst):
                if version != kept_version and await self._store.keep(analyst, image, version, kept_version):
                    await stage.execute(_KEPT, analyst, version)
                else:
                    await self._fetch(analyst, kept_version, stage)
            discards = await stage.fetchval(
                "SELECT discards FROM pgveil_workspaces WHERE analyst = $1", analyst
            )
        return int(discards or 0)

    async def _fetch(self, analyst: str, known: str, stage: "asyncpg.Connection[asyncpg.Record]") -> None:
        image, version = await self._store.fetch(analyst)
        if version != known:
            async with self._stage.ending_blockers(stage, _LOCK_PATIENCE), stage.transaction():
                await stage.execute("SELECT pgveil.lock_workspace($1)", analyst)
                await stage.execute(_REPLACE, analyst, image, version)
                await stage.execute("SELECT pgveil.build_workspace($1)", analyst)

    async def _tidy(self) -> None:
        self._written_at = None
        async with self._stage.as_owner() as stage:
            await stage.execute("SET lock_timeout = '1s'; SELECT pgveil.tidy_up()")
            await stage.execute(_VACUUM)
