"""Who gets a reader, and which changes to a table end a statement."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from pgveil.engine.shares import Shares
from pgveil.engine.table_changes import still_fits
from pgveil.model.policy import Column, Link, Name, Ownership, Table

PEOPLE, TOWNS, INT = Name("public", "people"), Name("public", "towns"), Name("pg_catalog", "int4")
ID, WHO, TOWN = Column("id", INT, not_null=True), Column("who", INT), Column("town", INT)
TO_PERSON = Link(("who",), PEOPLE, ("id",), ("pg_catalog",), validated=True)
TO_TOWN = Link(("town",), TOWNS, ("id",), ("pg_catalog",), validated=True)
OWNERSHIP = Ownership(PEOPLE, "id", (TO_PERSON,), one_row_each=True)
VISITS = Table(
    Name("public", "visits"), (ID, WHO, TOWN), OWNERSHIP, ("id",), foreign_keys=(TO_PERSON, TO_TOWN)
)


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        ({"comment": "New", "columns": (replace(ID, comment="New"), WHO, TOWN)}, True),
        ({"columns": (TOWN, replace(WHO, not_null=True), ID, Column("new", INT))}, True),
        ({"primary_key": (), "unique_keys": (("id",), ("who",))}, True),
        ({"foreign_keys": (TO_PERSON,)}, True),
        ({"foreign_keys": (replace(TO_PERSON, validated=False), TO_TOWN)}, False),
        ({"columns": (ID, WHO), "hidden_columns": (TOWN,)}, False),
        ({"columns": (replace(ID, not_null=False), WHO, TOWN)}, False),
        ({"columns": (ID, WHO, replace(TOWN, diversity=2))}, False),
        ({"primary_key": (), "checked_keys": (("id",),)}, False),
        ({"ownership": replace(OWNERSHIP, one_row_each=False)}, False),
        ({"ownership": replace(OWNERSHIP, person="household")}, False),
        ({"ownership": None}, False),
        ({"row_filter": "id > 0"}, False),
        ({"problem": "closed"}, False),
        ({"edition": "another"}, False),
    ],
)
def test_a_statement_survives_only_changes_that_take_nothing_from_it(change, fits):
    assert still_fits(VISITS, replace(VISITS, **change), read={VISITS.name, PEOPLE}) == fits


def test_greedy_analysts_leave_readers_for_newcomers_and_for_public_tables():
    async def take_all(shares, held, analyst, is_paid):
        for taken in range(100):
            try:
                async with asyncio.timeout(0):  # Only one that is free at once.
                    await held.enter_async_context(shares.place(analyst, is_paid=is_paid))
            except TimeoutError:
                return taken
        return None

    async def share_out():
        shares = Shares(16)
        for _ in range(2):  # All places come back.
            async with AsyncExitStack() as held:
                assert [await take_all(shares, held, name, True) for name in "abcd"] == [8, 4, 2, 0]
                assert [await take_all(shares, held, name, False) for name in "def"] == [1, 1, 0]

    asyncio.run(share_out())
