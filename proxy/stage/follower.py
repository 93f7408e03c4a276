"""Keep the proxy and its stage in step with the steward's policy."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from pgveil.engine.source import DRIVER_ERRORS, Source
from pgveil.model.errors import ClientError, SetupError, SourceUnavailable
from pgveil.model.policy import Policy
from pgveil.proxy.stage.awaited import Awaited
from pgveil.proxy.stage.client import StageClient
from pgveil.rewriter.catalog import Catalog

log = logging.getLogger(__name__)

_POLL_SECONDS, _HOUSEKEEPING_SECONDS, _LOGIN_SECONDS, _STUCK_SECONDS = 0.1, 0.2, 5, 30
_NO_POLICY = "pgveil cannot read its policy from the source database"
_TRY_AGAIN = "Try again, and tell the steward if it goes on."
# A half-restored policy has any shape.
_FAULTS = (*DRIVER_ERRORS, SetupError, ValueError, TypeError, KeyError, AttributeError)


class Follower:
    def __init__(self, source: Source, stage: StageClient, policy: Policy) -> None:
        self._source, self.stage = source, stage
        self.policy, self.catalog = policy, Catalog(policy)
        self.on_change: Callable[[Policy], None] = lambda _: None
        self._reader = policy.reader  # The role that our connections have taken.
        self._mirrored: Catalog | None = None
        self._awaited = Awaited()
        self._trouble: str | None = None
        self._lock = asyncio.Lock()
        self._looking_since: float | None = None
        self._confirmed_at = monotonic()
        self._next: asyncio.Task[None] | None = None

    @property
    def policy_age(self) -> float:
        """The seconds since the source last confirmed the policy that is in force."""
        return monotonic() - self._confirmed_at

    @property
    def trouble(self) -> str | None:
        """Why statements on declared tables are refused, if they are. It holds no private value."""
        if self._looking_since and monotonic() - self._looking_since > _STUCK_SECONDS:
            return self._trouble or f"no new policy in {_STUCK_SECONDS} seconds"
        return self._trouble

    def current(self) -> tuple[Policy, Catalog]:
        """A policy that may be out of date is not used."""
        if self.trouble:
            raise SourceUnavailable(_NO_POLICY, hint=_TRY_AGAIN)
        return self.policy, self.catalog

    async def follow(self) -> None:
        """Separate loops, since a stuck ledger must not hold up the others."""
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._housekeep())
            loops.create_task(self._source.holds.follow())
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await self.refresh()

    async def policy_for_login(self) -> Policy:
        """Read after this call, so that a new password works at once and an old one never does."""
        with suppress(TimeoutError):  # A new analyst needs a role on the stage.
            async with asyncio.timeout(_LOGIN_SECONDS):
                await self.refresh()
                if not self._trouble:
                    return self.policy
        with suppress(*_FAULTS):  # The trouble may be only with the stage.
            async with asyncio.timeout(_LOGIN_SECONDS):
                return await self._source.policy()
        raise ClientError(_NO_POLICY, hint=_TRY_AGAIN, sqlstate="57P03")

    async def refresh(self) -> None:
        """Wait for a look at the source that begins after this call. Callers share it, so no queue forms.

        Shielded, so that a client who leaves while logging in does not interrupt a rebuild.
        """
        self._next = self._next or asyncio.create_task(self._refresh())
        await asyncio.shield(self._next)

    async def _refresh(self) -> None:
        async with self._lock:
            self._next, self._looking_since = None, monotonic()
            try:
                await self.catch_up()
                trouble = None
            except _FAULTS as error:
                trouble = str(error) or type(error).__name__
            if trouble != self._trouble:
                log.warning(
                    f"cannot follow the policy: {trouble}" if trouble else "following the policy again"
                )
            self._trouble, self._looking_since = trouble, None

    async def catch_up(self) -> None:
        if not self.stage.is_running:
            self._mirrored = None
            await self.stage.restart()
        while True:
            asked_at = monotonic()
            policy = await self._source.policy()
            if policy.version != self.policy.version or self._awaited.has_expired:
                self.policy, self.catalog = policy, Catalog(self._awaited.added_to(policy, self.policy))
                self.on_change(policy)
            if self._mirrored is self.catalog or await self.stage.mirror(self.policy, self.catalog):
                break
            await asyncio.sleep(_POLL_SECONDS / 10)  # The stage's owner is behind us, or ahead.
        self._mirrored, self._confirmed_at = self.catalog, asked_at
        await self.stage.finish_mirroring()
        if self.policy.reader != self._reader:
            raise SetupError(
                "schema pgveil was installed afresh, with a reader of its own: restart the proxy"
            )

    async def _housekeep(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            with suppress(*DRIVER_ERRORS, ClientError):  # `refresh` reports a source that is down.
                await self._source.housekeep()
