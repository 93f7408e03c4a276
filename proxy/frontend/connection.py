"""One client's connection, from its first byte: who it is, how it is ended, and the log of that."""

import asyncio
import logging
import secrets
from dataclasses import dataclass, field
from time import monotonic

from pgveil.model.errors import ClientError
from pgveil.model.logs import log_event
from pgveil.proxy.frontend.activity import Activity
from pgveil.proxy.frontend.meters import Meters
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel

log = logging.getLogger(__name__)

# Why a login failed, by SQLSTATE. The error's own words quote what the client sent.
_REASONS = {
    "28P01": "password",
    "28000": "tls",
    "3D000": "database",
    "53300": "connections",
    "57014": "timeout",
    "57P01": "unavailable",
    "57P03": "unavailable",
    "08P01": "protocol",
    "0A000": "protocol",
    "54000": "protocol",
}


@dataclass(slots=True)
class Connection:
    client: Channel
    meters: Meters
    task: "asyncio.Task[None]" = field(init=False)
    # The name that it gave, if an analyst has that name. Any other could be a misplaced password.
    claims_to_be: str | None = None
    analyst: str | None = None  # Once it has proved that.
    activity: Activity | None = None  # Once it is served.
    _session: str = field(default_factory=lambda: secrets.token_hex(4))
    _began: float = field(default_factory=monotonic)
    _ending: str | None = None  # The SQLSTATE that we ended it with.

    @property
    def idle_seconds(self) -> float | None:
        """None unless it is served, has been sent all its replies, and the next move is the client's."""
        since = self.client.waiting_since
        if self.activity is None or since is None or self.client.has_unsent:
            return None
        return monotonic() - since

    def note_opening(self, message: bytes) -> None:
        """The stage too can refuse a login, as for a setting that it does not know."""
        if message[:1] == b"E":
            self._note_failed_login(wire.read_error(message, "ascii").sqlstate)

    def begin(self, analyst: str, *, tls: bool) -> Activity:
        self.activity = Activity(analyst, self._session, self.client, self.meters)
        self.client.on_send = self.activity.note_reply
        self.meters.logins.labels("accepted").inc()
        fields = {"analyst": analyst, "session": self._session, "address": self.client.peer}
        log_event(log, logging.INFO, "login", **fields, tls="on" if tls else "off")
        return self.activity

    def fail(self, error: ClientError) -> None:
        """Send the error that the connection ends with."""
        self.client.on_send = None
        self.client.send(wire.error(error, severity="FATAL"))
        if self.activity is None:
            self._note_failed_login(error.sqlstate)
        else:
            self.meters.errors.labels(error.sqlstate).inc()
            self._ending = error.sqlstate

    def _note_failed_login(self, sqlstate: str) -> None:
        reason = _REASONS.get(sqlstate, "other")
        self.meters.logins.labels(reason).inc()
        fields = {"analyst": self.claims_to_be, "address": self.client.peer}
        log_event(log, logging.WARNING, "login_failed", **fields, reason=reason, sqlstate=sqlstate)

    def end(self, reason: str, sqlstate: str = "57P01") -> None:
        if not self.task.cancelling():
            self.fail(ClientError(f"terminating connection because {reason}", sqlstate=sqlstate))
            self.task.cancel()

    def hang_up(self) -> None:
        if not self.task.cancelling():
            self.task.cancel()

    def close(self) -> None:
        self.client.close()
        if self.activity:
            log_event(
                log,
                logging.INFO,
                "logout",
                analyst=self.analyst,
                session=self._session,
                statements=self.activity.statements,
                sqlstate=self._ending,
                seconds=round(monotonic() - self._began, 1),
            )
