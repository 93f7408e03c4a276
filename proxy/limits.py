"""What one connection may take. docs/limits.md states each."""

from dataclasses import dataclass

from pgveil.engine.readers import MAX_READERS

MAX_LOGIN_MESSAGE = 10_000
MAX_MESSAGE = 2**24  # From a client, and from the stage: a row is one message.
MAX_KEPT_BYTES = 2**28  # In the reply to one hidden statement.
MAX_PREPARED, MAX_PREPARED_CHARACTERS = 10_000, 8_000_000
MAX_LOGGING_IN = 1000
MAX_WORKERS = 64

MAX_STREAMS = 4  # That a session has not read to the end.
READ_AHEAD = 2**26  # The bytes of a stream that may wait for its client.
STALL_SECONDS = 30  # For which the source then waits too.

GRACE_SECONDS = 10  # For a cancelled statement to end, and its client to read that.


@dataclass(frozen=True, slots=True)
class Limits:
    """Those that the operator can set. Each is named as its option is."""

    max_connections: int = 500
    max_analyst_connections: int = 400
    max_readers: int = MAX_READERS
    connection_memory: int = 1024  # In megabytes, for the stage's process, which holds portals and cursors.
    login_timeout: float = 60  # These are in seconds.
    statement_timeout: float = 1800
    idle_timeout: float = 0  # 0 is none.
    drain_timeout: float = 25  # Kubernetes kills after 30.

    @property
    def stage_connections(self) -> int:
        """With our own, and room for the sessions that are still ending."""
        return self.max_connections + MAX_WORKERS + 16
