"""The client of the ledger, which lives in the source database."""
