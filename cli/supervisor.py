"""Keep a child process running: a worker, or the console."""

import asyncio
import logging
import pickle
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

_POLL_SECONDS, _RESTART_SECONDS = 0.1, 1


@dataclass(frozen=True, slots=True)
class Child:
    name: str  # For the log.
    command: Sequence[str]
    # Pickled to its standard input, where `ps` does not show a password or a token. The pipe then stays
    # open, so the child can tell that we have gone even if we are killed outright.
    orders: object = field(repr=False)
    descriptors: Sequence[int]  # Those that it inherits.
    stop_signal: signal.Signals


class Supervisor:
    def __init__(self, next_child: Callable[[], Child]) -> None:
        """Each start gets fresh orders: the stage may have moved."""
        self._next_child = next_child
        self._process: subprocess.Popen[bytes] | None = None
        self._is_retiring = False

    async def run(self) -> None:
        """Until the child is retired, or this is cancelled, which stops the child."""
        while not self._is_retiring:
            child = self._next_child()
            status = await self._run_once(child)
            if not self._is_retiring:
                log.warning("%s ended with status %d: starting a new one", child.name, status)
                await asyncio.sleep(_RESTART_SECONDS)

    def send(self, number: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(number)

    async def retire(self) -> None:
        """Ask the child to finish, and wait until it has."""
        self._is_retiring = True
        self.send(signal.SIGTERM)
        if self._process:
            await _ended(self._process)

    async def _run_once(self, child: Child) -> int:
        with subprocess.Popen(
            child.command,
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds=child.descriptors,
            start_new_session=True,
        ) as process:
            self._process = process
            try:
                assert process.stdin
                with suppress(BrokenPipeError):  # It has ended already.
                    process.stdin.write(pickle.dumps(child.orders))
                return await _ended(process)
            finally:
                process.send_signal(child.stop_signal)
                await _ended(process)


async def _ended(process: "subprocess.Popen[bytes]") -> int:
    while (status := process.poll()) is None:
        await asyncio.sleep(_POLL_SECONDS)
    return status
