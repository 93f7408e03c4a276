"""Brief work runs on the event loop, where no analyst may keep the others waiting."""

import asyncio

import pytest

from pgveil.engine.turns import in_brief_turn
from support.engine import planned
from support.proxy import deploy


def test_an_analyst_with_many_statements_has_one_turn_in_each_round():
    done = []

    async def three_steps():
        for _ in range(3):
            await in_brief_turn("bob", done.append, "bob")

    async def scenario():
        await asyncio.gather(*(in_brief_turn("ana", done.append, "ana") for _ in range(50)), three_steps())

    asyncio.run(scenario())
    assert (len(done), done[:6].count("bob")) == (53, 3)


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        deployed.steward.execute("""
            CREATE TABLE staff AS SELECT 1 AS pay, 'a' AS name;
            SELECT pgveil.protect_rows('staff')
        """)
        yield deployed.steward


def tripled(times):
    return f"(SELECT pay + pay + pay AS pay FROM {tripled(times - 1)}) s" if times else "staff"


@pytest.mark.parametrize(
    ("sql", "is_small"),
    [
        ("SELECT name, count(*), avg(pay) FROM staff WHERE pay > 5 GROUP BY 1", True),
        (f"SELECT sum(pay) FROM {tripled(1)}", True),
        (f"SELECT sum(pay) FROM {tripled(5)}", False),
        (f"SELECT {', '.join(f'sum(pay + {n})' for n in range(50))} FROM staff", False),
        (f"SELECT count(*) FROM staff WHERE name = '{'x' * 2000}'", False),
        ("SELECT count(*) FROM staff WHERE pay > (SELECT avg(pay) FROM staff)", False),
    ],
    ids=["everyday", "subquery", "nested", "wide", "long constant", "earlier answer"],
)
def test_only_a_small_plan_is_worked_on_outside_the_analysts_thread(steward, sql, is_small):
    statement, _ = planned(steward, sql, 5)
    assert statement.is_small == is_small
