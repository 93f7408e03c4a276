"""What declarations would have saved. It is gathered here and sent in passing."""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pgveil.accountant.ledger.database import Connection
from pgveil.model.policy import Name


class Saving(NamedTuple):
    declaration: Literal["range", "values"]
    table: Name
    column: str
    rho: float


class Savings:
    def __init__(self, database: Connection) -> None:
        self._database = database
        self._waiting: list[Saving] = []

    def note(self, savings: Iterable[Saving]) -> None:
        self._waiting += savings

    async def record(self) -> None:
        """If it fails, those are lost."""
        taken, self._waiting = self._waiting, []
        if taken:
            rows = json.dumps([each._asdict() for each in taken])
            await self._database.fetch("SELECT pgveil.record_savings($1)", rows)
