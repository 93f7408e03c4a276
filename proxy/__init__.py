"""The wire protocol, sessions, the stage and the source."""
