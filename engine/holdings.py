"""The tables that an analyst has paid for, and those that their statement is buying."""

from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from datetime import date, datetime
from fractions import Fraction
from typing import NamedTuple

from cachetools import LRUCache

from pgveil.accountant.ledger.records import Balance, HeldMeasurement, NewMeasurement
from pgveil.accountant.store.tables import Table
from pgveil.engine.source import Source
from pgveil.engine.statement import ExecutionPlan, PrivateStatement, charge_for
from pgveil.engine.turns import in_turn

_LARGEST_STORED = 100_000  # In numbers. The answer of a larger table is stored all the same.
_unpacked: MutableMapping[Hashable, Table] = LRUCache(
    maxsize=3 * _LARGEST_STORED, getsizeof=lambda each: each.size
)


class _Bought(NamedTuple):
    topic: str
    table: Table
    teaches: bool
    closed_until: date | None


class Holdings:
    """Serves one statement. `balance`, `usable_ceiling` and `local_now` are as of its first look."""

    balance: Balance
    local_now: datetime

    def __init__(self, statement: PrivateStatement, plan: ExecutionPlan, source: Source) -> None:
        self._statement, self._plan, self._ledger = statement, plan, source.ledger
        self.database_zone = source.database.settings["TimeZone"]
        self._held: dict[Table, HeldMeasurement] = {}
        self._earlier: set[Table] = set()  # Those from before the running refresh period.
        self._bought: list[_Bought] = []
        self._has_looked = False
        self.usable_ceiling = Fraction(plan.rho)  # What stored tables are judged by, even if nothing is left.

    async def tables(
        self, topics: Sequence[str], tests: Iterable[str], since: date | None = None
    ) -> list[Table]:
        """Those that could bear on rows with these tests. Without reuse, only the statement's own."""
        statement, kind = self._statement, charge_for(self._statement, self._plan).kind
        found = await self._ledger.holdings(
            statement.analyst,
            self._plan.rho,
            list(map(bytes.fromhex, topics if statement.reuse else ())),
            list(map(bytes.fromhex, tests)),
            statement.timezone,
            kind=kind,
            since=since,
        )
        if not self._has_looked:
            self.balance, self.local_now, self._has_looked = found.balance, found.local_now, True
            self.usable_ceiling = found.ceiling or self.usable_ceiling
        tables = [_unpacked.get(each.key) for each in found.measurements]
        if None in tables:
            tables = await in_turn(statement.analyst, _unpack, found.measurements, tables)
        for table, each in zip(filter(None, tables), found.measurements, strict=True):
            self._held[table], _unpacked[each.key] = each, table
            if each.key not in found.current:
                self._earlier.add(table)
        return [*filter(None, tables), *(each.table for each in self._bought if each.topic in topics)]

    @property
    def is_lowered(self) -> bool:
        return self.usable_ceiling < Fraction(self._plan.rho) * Fraction(99, 100)

    def is_current(self, table: Table) -> bool:
        return table not in self._earlier

    def add(
        self, topic: str, tables: Sequence[Table], *, teaches: bool = False, closed_until: date | None = None
    ) -> None:
        self._bought += [_Bought(topic, table, teaches, closed_until) for table in tables]

    def charges(self, tables: Iterable[Table]) -> list[int]:
        """The earlier ones that measured any of these."""
        return sorted({self._held[each].charge for each in tables if each in self._held})

    def oldest(self, tables: Iterable[Table], *, is_current: bool = False) -> datetime | None:
        held = (each for each in tables if each in self._held and (self.is_current(each) or not is_current))
        return min((self._held[each].at for each in held), default=None)

    def packed(self) -> list[NewMeasurement]:
        return [
            NewMeasurement(
                bytes.fromhex(topic), list(map(bytes.fromhex, table.tests)), teaches, table.pack(), until
            )
            for topic, table, teaches, until in self._bought
            if table.size <= _LARGEST_STORED and not table.is_hopeless
        ]


def _unpack(held: Sequence[HeldMeasurement], cached: Sequence[Table | None]) -> list[Table | None]:
    return [table or Table.unpack(each.body) for each, table in zip(held, cached, strict=True)]
