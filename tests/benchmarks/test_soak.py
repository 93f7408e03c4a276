"""A short soak, in which each kind of load runs beside busy analysts."""

import asyncio
import runpy
from pathlib import Path
from types import SimpleNamespace

from support.proxy import deploy

soak = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/soak.py")))


def test_loads_cost_no_connection_and_no_charge_and_open_nothing(server):
    async def until(tally):
        async with asyncio.timeout(120):
            while not tally.faults and (
                len(tally.loads) < len(soak.LOADS) or soak.STATEMENTS.keys() - set(tally.done)
            ):
                await asyncio.sleep(0.1)

    with deploy(server) as deployment:
        tally = soak.soak(deployment, connections=12, busy=6, pause=0.5, until=until)
    assert tally.faults == {}
