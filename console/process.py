"""The console runs in a process of its own, so that drawing and exporting never hold up the proxy."""

import asyncio
import json
import logging
import subprocess
import sys
from dataclasses import asdict, dataclass, field

log = logging.getLogger(__name__)

_RESTART_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Console:
    socket: int  # The descriptor of a listening one.
    token: str = field(repr=False)
    certificate: str | None
    key: str | None

    async def run(self, dsn: str) -> None:
        """Until cancelled."""
        while True:
            status = await self._run_once(dsn)
            log.warning("the console ended with status %s: starting it again", status)
            await asyncio.sleep(_RESTART_SECONDS)

    async def _run_once(self, dsn: str) -> int:
        # Secrets go through the pipe, where `ps` does not show them. The child ends when the pipe closes,
        # even if we are killed.
        command = [sys.executable, "-P", "-m", "pgveil.console.server"]
        with subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[self.socket], start_new_session=True
        ) as child:
            try:
                assert child.stdin
                child.stdin.write(json.dumps([dsn, asdict(self)]).encode() + b"\n")
                while child.poll() is None:
                    await asyncio.sleep(0.5)
                return child.returncode
            finally:
                child.kill()  # It has nothing to save.
