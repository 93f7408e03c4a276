-- What the latest check of the ledger found wrong. It has no row while the ledger is whole.
CREATE TABLE pgveil._ledger_fault (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    first_bad_id bigint NOT NULL,
    problem text NOT NULL
);
