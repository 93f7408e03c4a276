"""The tables that an analyst has paid for, and those that their statement is buying."""

from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from datetime import datetime
from fractions import Fraction

from cachetools import LRUCache

from pgveil.accountant.ledger.records import Balance, HeldMeasurement, NewMeasurement
from pgveil.accountant.store.memory import Memory
from pgveil.accountant.store.tables import Table
from pgveil.engine.source import Source
from pgveil.engine.statement import ExecutionPlan, PrivateStatement, charge_for
from pgveil.engine.turns import in_turn
from pgveil.model.question import Question

_LARGEST_STORED = 100_000  # In numbers. The answer of a larger table is stored all the same.
_unpacked: MutableMapping[Hashable, Table] = LRUCache(
    maxsize=3 * _LARGEST_STORED, getsizeof=lambda each: each.size
)


class Holdings:
    """Serves one statement. `balance` and `usable_ceiling` are as of its first look."""

    balance: Balance

    def __init__(self, statement: PrivateStatement, plan: ExecutionPlan, source: Source) -> None:
        self._statement, self._plan, self._ledger = statement, plan, source.ledger
        self._held: dict[Table, HeldMeasurement] = {}
        self._bought: list[tuple[str, Table, bool]] = []  # With its topic, and whether it teaches.
        self._has_looked = False
        self.usable_ceiling = Fraction(plan.rho)  # What stored tables are judged by, even if nothing is left.

    async def tables(self, question: Question) -> list[Table]:
        """Those that could bear on it. Without reuse, only what the statement has bought itself."""
        statement, topics = self._statement, [bytes.fromhex(question.topic)] if self._statement.reuse else []
        tests, kind = list(map(bytes.fromhex, question.tests)), charge_for(statement, self._plan).kind
        found = await self._ledger.holdings(
            statement.analyst, self._plan.rho, topics, tests, statement.timezone, kind=kind
        )
        if not self._has_looked:
            self.balance, self._has_looked = found.balance, True
            self.usable_ceiling = found.ceiling or self.usable_ceiling
        tables = []
        for each in found.measurements:
            if (table := _unpacked.get(each.key)) is None:
                table = _unpacked[each.key] = await in_turn(statement.analyst, Table.unpack, each.body)
            self._held[table] = each
            tables.append(table)
        return tables + [table for topic, table, _ in self._bought if topic == question.topic]

    def add(self, question: Question, tables: Sequence[Table], memory: Memory) -> None:
        self._bought += [(question.topic, table, memory.learns_from(table)) for table in tables]

    def charges(self, tables: Iterable[Table]) -> list[int]:
        """The earlier ones that measured any of these."""
        return sorted({self._held[each].charge for each in tables if each in self._held})

    def oldest(self, tables: Iterable[Table]) -> datetime | None:
        return min((self._held[each].at for each in tables if each in self._held), default=None)

    def packed(self) -> list[NewMeasurement]:
        return [
            NewMeasurement(bytes.fromhex(topic), list(map(bytes.fromhex, table.tests)), teaches, table.pack())
            for topic, table, teaches in self._bought
            if table.size <= _LARGEST_STORED and not table.is_hopeless
        ]
