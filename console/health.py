"""Whether the proxy can answer: its processes say so, and the source can record a charge."""

import threading
from typing import Any, NamedTuple

import psycopg
from cachetools import TTLCache

from pgveil.model.status import StatusBoard

_PATIENCE_SECONDS = 3
# A check that hung on a silent network would keep us down after the source was back.
_IMPATIENT: dict[str, Any] = {"connect_timeout": _PATIENCE_SECONDS, "tcp_user_timeout": 5000}
_SOURCE = """
SELECT true, EXISTS (SELECT FROM pgveil.alerts WHERE active AND kind = 'rollback')
FROM pgveil._probe_ledger()
"""


class SourceState(NamedTuple):
    is_up: bool = False  # It could record a charge, as a standby or a locked ledger cannot.
    is_rolled_back: bool = False  # Its ledger went backwards, so every private answer is refused.


class Health:
    def __init__(self, dsn: str, board: StatusBoard) -> None:
        self._dsn, self._board = dsn, board
        self._source: TTLCache[None, SourceState] = TTLCache(1, ttl=1)
        self._checking = threading.Lock()

    def is_up(self) -> bool:
        return self._board.can_answer() and (source := self.source()).is_up and not source.is_rolled_back

    def source(self) -> SourceState:
        """Anyone may ask, so the database is asked at most once a second."""
        if not self._checking.acquire(timeout=_PATIENCE_SECONDS):
            return SourceState()
        try:
            if (state := self._source.get(None)) is None:
                state = self._source[None] = self._ask_source()
            return state
        finally:
            self._checking.release()

    def _ask_source(self) -> SourceState:
        try:
            with (
                psycopg.connect(self._dsn, **_IMPATIENT) as connection,
                connection.transaction(force_rollback=True),  # A commit would wait for standbys.
            ):
                connection.execute(f"SET LOCAL statement_timeout = '{_PATIENCE_SECONDS}s'")
                return SourceState(*connection.execute(_SOURCE, prepare=False).fetchone() or ())
        except psycopg.Error:
            return SourceState()
