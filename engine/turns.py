"""Do an analyst's parsing and compiling in a thread, so that the event loop goes on serving the others."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

_threads = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1))


async def in_turn(analyst: str, work: Callable[..., _T], *arguments: object) -> _T:
    """Each analyst has one thread, however many connections they open."""
    return await asyncio.get_running_loop().run_in_executor(_threads[analyst], work, *arguments)
