-- A row that gives back what a reservation did not use. Its rho and delta are negative or zero.
ALTER TABLE pgveil.ledger ADD settles bigint;
CREATE UNIQUE INDEX ON pgveil.ledger (settles) WHERE settles IS NOT NULL;

-- The charges whose statements are running, or have failed.
CREATE TABLE pgveil._unsettled (charge bigint PRIMARY KEY, is_reservation boolean NOT NULL);

-- An answer that was derived from stored measurements has no charge.
ALTER TABLE pgveil._receipts DROP CONSTRAINT _receipts_answer_fkey;
ALTER TABLE pgveil._answers DROP CONSTRAINT _answers_pkey;
ALTER TABLE pgveil._answers
    ALTER charge DROP NOT NULL,
    ADD id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    ADD is_shared boolean NOT NULL DEFAULT true,  -- Other analysts may buy it.
    ADD rho numeric NOT NULL DEFAULT 0,
    ADD uses bigint NOT NULL DEFAULT 0,
    ADD used_at timestamptz NOT NULL DEFAULT pgveil._now(),
    ADD serves_until timestamptz NOT NULL DEFAULT pgveil._now();  -- By then, its holders' refresh periods have ended.
UPDATE pgveil._receipts r SET answer = a.id FROM pgveil._answers a WHERE a.charge = r.answer;
UPDATE pgveil._answers a SET rho = l.rho, serves_until = l.at + buyer.refresh
FROM pgveil.ledger l JOIN pgveil._analysts buyer ON buyer.name = l.analyst WHERE l.id = a.charge;
ALTER TABLE pgveil._receipts ADD FOREIGN KEY (answer) REFERENCES pgveil._answers ON DELETE CASCADE;

-- The measurements of one charge are paid for, adopted and forgotten together.
CREATE TABLE pgveil._purchases (
    charge bigint PRIMARY KEY,
    recipe bytea,  -- Says what was measured, and how. NULL: nobody else may adopt it.
    parents bigint[] NOT NULL,  -- The purchases that shaped it.
    holders text[] NOT NULL,  -- The analysts who have paid for it.
    ceiling numeric NOT NULL,
    rho numeric NOT NULL,  -- These two as settled.
    delta numeric NOT NULL,
    at timestamptz NOT NULL,  -- The charge's, less the lag of the statement's clock.
    bytes bigint NOT NULL,
    uses bigint NOT NULL DEFAULT 0,
    used_at timestamptz NOT NULL DEFAULT pgveil._now(),
    serves_until timestamptz NOT NULL
);
CREATE INDEX ON pgveil._purchases (recipe, at);

-- `body` holds only noisy values. It, `topic` and `filters` are the proxy's to read.
CREATE TABLE pgveil._measurements (
    key uuid PRIMARY KEY DEFAULT gen_random_uuid(),  -- Random, so that a restore cannot give it to another body.
    charge bigint NOT NULL REFERENCES pgveil._purchases ON DELETE CASCADE,
    place int NOT NULL,
    topic bytea NOT NULL,
    filters bytea[] NOT NULL,  -- That a statement must have to be given it. None if it teaches.
    body bytea NOT NULL
);
CREATE INDEX ON pgveil._measurements (charge);

-- Each measurement once for each holder, so that a search reads nothing of other analysts'.
CREATE TABLE pgveil._holdings (
    analyst text NOT NULL,
    topic bytea NOT NULL,
    first_filter bytea NOT NULL,  -- Empty if it has none.
    at timestamptz NOT NULL,
    filters bytea[] NOT NULL,
    charge bigint NOT NULL REFERENCES pgveil._purchases ON DELETE CASCADE,
    place int NOT NULL,
    key uuid NOT NULL
);
CREATE INDEX ON pgveil._holdings (analyst, topic, first_filter, at);
CREATE INDEX ON pgveil._holdings (charge);

ALTER TABLE pgveil._config ADD store_size bigint NOT NULL DEFAULT 1073741824;

-- No less than the store holds. It is counted afresh only when it passes the limit.
CREATE TABLE pgveil._stored_bytes (only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row), bytes bigint NOT NULL);
INSERT INTO pgveil._stored_bytes (bytes) SELECT coalesce(sum(octet_length(body) + 500), 0) FROM pgveil._answers;

CREATE TABLE pgveil._free_answers (day date, analyst text, statements bigint NOT NULL, PRIMARY KEY (day, analyst));
