"""Answers a statement on declared tables. It knows nothing of the wire protocol."""
