"""The stage, a local PostgreSQL with no private data, and the connections to it."""
