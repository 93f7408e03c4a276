"""What the ledger's client needs of its connections. Each call is a transaction at READ COMMITTED."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import asyncpg


class Connection(Protocol):
    async def fetch(self, sql: str, /, *arguments: object) -> list[asyncpg.Record]: ...


class Pool(Connection, Protocol):
    async def fetchval(self, sql: str, /, *arguments: object) -> Any: ...

    def acquire(self) -> AbstractAsyncContextManager[Connection]:
        """For calls that may wait for the ledger's lock. They cannot crowd out the others."""
