"""Keep a child process running: a worker, or the console."""

import asyncio
import logging
import pickle
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

log = logging.getLogger(__name__)

_POLL_SECONDS, _RESTART_SECONDS = 0.1, 1


@dataclass(frozen=True, slots=True)
class Child:
    name: str  # For the log.
    command: Sequence[str]
    # Pickled to its standard input, where `ps` does not show a password or a token. The pipe then stays
    # open, so the child can tell that we have gone even if we are killed outright.
    orders: object = field(repr=False)
    socket: int  # The descriptor of the listening socket that it inherits.
    stop_signal: signal.Signals


async def keep_running(next_child: Callable[[], Child]) -> NoReturn:
    """Until cancelled, which stops the child. Each start gets fresh orders: the stage may have moved."""
    while True:
        child = next_child()
        status = await _run_once(child)
        log.warning("%s ended with status %d: starting a new one", child.name, status)
        await asyncio.sleep(_RESTART_SECONDS)


async def _run_once(child: Child) -> int:
    with subprocess.Popen(
        child.command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[child.socket], start_new_session=True
    ) as process:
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
