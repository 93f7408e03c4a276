"""Whether the proxy can answer: its processes say so, and the source takes connections and writes."""

import threading

import psycopg
from cachetools import TTLCache

from pgveil.model.status import StatusBoard

_PATIENCE_SECONDS = 3
# A standby, or a database that is set to read only, can record no charge.
_CAN_CHARGE = "SELECT NOT current_setting('transaction_read_only')::bool FROM pgveil._read_settings()"


class Health:
    def __init__(self, dsn: str, board: StatusBoard) -> None:
        self._dsn, self._board = dsn, board
        self._source_is_up: TTLCache[None, bool] = TTLCache(1, ttl=1)
        self._checking = threading.Lock()

    def is_up(self) -> bool:
        return self._board.can_answer() and self.source_is_up()

    def source_is_up(self) -> bool:
        """Anyone may ask, so the database is asked at most once a second."""
        if not self._checking.acquire(timeout=_PATIENCE_SECONDS):
            return False
        try:
            if (is_up := self._source_is_up.get(None)) is None:
                is_up = self._source_is_up[None] = self._ask_source()
            return is_up
        finally:
            self._checking.release()

    def _ask_source(self) -> bool:
        try:
            with psycopg.connect(self._dsn, connect_timeout=_PATIENCE_SECONDS) as connection:
                connection.execute(f"SET LOCAL statement_timeout = '{_PATIENCE_SECONDS}s'")
                return connection.execute(_CAN_CHARGE, prepare=False).fetchone() == (True,)
        except psycopg.Error:
            return False
