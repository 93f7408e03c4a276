"""Do an analyst's parsing and compiling in a thread, so that the event loop goes on serving the others."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

_threads = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1))
_turns = WeakValueDictionary[str, asyncio.Lock]()


async def in_turn(analyst: str, work: Callable[..., _T], *arguments: object) -> _T:
    """Each analyst has one thread, however many connections they open."""
    return await asyncio.get_running_loop().run_in_executor(_threads[analyst], work, *arguments)


async def in_brief_turn(analyst: str, work: Callable[..., _T], *arguments: object) -> _T:
    """For work that a trip to the thread would double. It runs here, and then everyone else has a turn."""
    async with _turns.setdefault(analyst, asyncio.Lock()):
        result = work(*arguments)
        await asyncio.sleep(0)
    return result
