-- Paid reads that failed in a way that data could cause, until the steward lifts the hold. pgveil.events keeps them.
-- By name and without a key to the analyst, so that dropping them lifts nothing.
CREATE TABLE pgveil._incidents (
    charge bigint PRIMARY KEY,
    analyst text NOT NULL,
    sqlstate text NOT NULL
);
