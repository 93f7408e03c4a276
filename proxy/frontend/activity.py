"""Follow a session by the replies that its client is sent, to log and count its statements.

A statement's text is never logged, and nor is an error's: an analyst may type a person's name in it.
"""

import logging
from collections.abc import Collection
from time import monotonic

from pgveil.model.logs import log_event
from pgveil.proxy.frontend.meters import Meters
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel

log = logging.getLogger(__name__)


class Activity:
    def __init__(self, analyst: str, session: str, client: Channel, meters: Meters) -> None:
        self._analyst, self._session, self._client, self._meters = analyst, session, client, meters
        self._tables: Collection[str] = ()
        self._began: float | None = None
        self._last_ended = 0.0
        self.statements = 0
        self.is_settled = True  # It is ready for a query, and in no transaction.

    def note_tables(self, tables: Collection[str]) -> None:
        """The next statement to end has named these declared tables."""
        self._tables, self._began = tables, self._arrival()

    def note_reply(self, message: bytes) -> None:
        self.is_settled = message == wire.READY_AND_IDLE
        match message[:1]:
            case b"C":
                self._end(command=message[5:-1].rstrip(b"0123456789 ").decode())
            case b"s":  # The portal has more rows, for a later Execute.
                self._end(command="FETCH")
            case b"E":
                self._end(sqlstate=wire.read_error(message, "ascii").sqlstate)
            case b"Z":
                self._tables, self._began = (), None

    def _arrival(self) -> float:
        """In a pipeline, a statement's time begins when the one before it ends."""
        return self._began or max(self._client.heard_at, self._last_ended)

    def _end(self, command: str | None = None, sqlstate: str | None = None) -> None:
        now = monotonic()
        seconds = now - self._arrival()
        self._meters.statements.labels("declared" if self._tables else "none").observe(seconds)
        if sqlstate:
            self._meters.errors.labels(sqlstate).inc()
        level = logging.INFO if self._tables or sqlstate else logging.DEBUG
        if log.isEnabledFor(level):
            log_event(
                log,
                level,
                "statement",
                analyst=self._analyst,
                session=self._session,
                tables=",".join(sorted(self._tables)) or None,
                command=command,
                sqlstate=sqlstate,
                seconds=round(seconds, 4),
            )
        self._tables, self._began, self._last_ended = (), None, now
        self.statements += 1
