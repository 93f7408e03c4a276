"""What one connection may take. docs/limits.md states each."""

MAX_LOGIN_MESSAGE = 10_000
MAX_MESSAGE = 2**24  # From a client, and from the stage: a row is one message.
MAX_KEPT_BYTES = 2**28  # In the reply to one hidden statement.
MAX_PREPARED, MAX_PREPARED_CHARACTERS = 10_000, 8_000_000
MAX_LOGGING_IN = 1000
STAGE_MEGABYTES = 1024  # For each of its processes, which holds the portals and cursors.

LOGIN_SECONDS = 60
STATEMENT_SECONDS = 1800
GRACE_SECONDS = 10  # For a cancelled statement to end, and its client to read that.
