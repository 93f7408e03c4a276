-- Limits, what has been spent, and the two append-only records: the ledger and the events.
--
-- Stewards write the limits and `charge` writes the spend, in separate tables, so that a steward's open
-- transaction does not hold up queries.

CREATE FUNCTION pgveil._now() RETURNS timestamptz STABLE LANGUAGE sql RETURN statement_timestamp();

CREATE TABLE pgveil._config (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- Roles belong to the whole cluster and outlive a database, so neither its name nor its OID would do.
    reader text NOT NULL DEFAULT 'pgveil_reader_' || right(gen_random_uuid()::text, 12),
    min_group_size int NOT NULL DEFAULT 5,
    total_epsilon numeric NOT NULL DEFAULT 10,
    delta numeric NOT NULL DEFAULT 1e-6,
    rho_limit numeric NOT NULL GENERATED ALWAYS AS (pgveil.rho(total_epsilon, delta)) STORED
);
INSERT INTO pgveil._config DEFAULT VALUES;

CREATE TABLE pgveil._analysts (
    name text PRIMARY KEY,
    verifier text,  -- NULL once dropped. The row stays, and with it the period that is running.
    epsilon_limit numeric NOT NULL,
    rho_limit numeric NOT NULL,
    renews interval,
    renews_from timestamptz NOT NULL DEFAULT pgveil._now(),
    renewed_earlier timestamptz NOT NULL DEFAULT '-infinity',  -- The last renewal of any earlier schedule.
    expires timestamptz,
    suspended boolean NOT NULL DEFAULT false,
    reserved boolean NOT NULL DEFAULT false,
    default_epsilon numeric NOT NULL DEFAULT 0.5,
    max_epsilon numeric,
    refresh interval NOT NULL DEFAULT '1 day',
    round_times boolean NOT NULL DEFAULT false,
    shares jsonb  -- Of the budget, by kind of query.
);
CREATE INDEX ON pgveil._analysts (name) WHERE reserved;

-- Running totals of the ledger. Every charge locks this one row first.
CREATE TABLE pgveil._total_spend (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    charges bigint NOT NULL DEFAULT 0,
    charged_at timestamptz NOT NULL DEFAULT '-infinity',
    head bytea NOT NULL DEFAULT '',  -- The last row's hash.
    rho numeric NOT NULL DEFAULT 0,
    delta numeric NOT NULL DEFAULT 0
);
INSERT INTO pgveil._total_spend DEFAULT VALUES;

CREATE TABLE pgveil._analyst_spend (
    analyst text PRIMARY KEY,
    charged_at timestamptz NOT NULL,
    period_rho numeric NOT NULL,  -- In the period that holds `charged_at`.
    period_kinds jsonb NOT NULL,  -- The same, by kind of query.
    lifetime_rho numeric NOT NULL
) WITH (fillfactor = 50);

CREATE TABLE pgveil.ledger (
    id bigint PRIMARY KEY,  -- From 1, without gaps.
    at timestamptz NOT NULL,
    analyst text NOT NULL,
    query text NOT NULL,
    rho numeric NOT NULL,
    delta numeric NOT NULL,
    epsilon numeric,  -- Of the statement, taken alone.
    kind text NOT NULL,
    address text,
    tables text[] NOT NULL,
    mechanisms text[] NOT NULL,
    reused_from bigint,  -- The charge that paid for the noise. This one is then not on the database's cap.
    hash bytea NOT NULL
);
CREATE INDEX ON pgveil.ledger (analyst, id);

CREATE TABLE pgveil.events (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT pgveil._now(),
    kind text NOT NULL,
    actor text NOT NULL DEFAULT session_user,
    address text DEFAULT host(inet_client_addr()),
    message text NOT NULL,
    detail jsonb NOT NULL DEFAULT '{}'
);
CREATE INDEX ON pgveil.events (kind, at);

CREATE FUNCTION pgveil._refuse_edit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE insufficient_privilege USING
        MESSAGE = format('pgveil.%s is append-only', TG_TABLE_NAME),
        HINT = 'It is a record for auditors. To allow more queries, raise a budget with pgveil.set_budget.';
END $$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON pgveil.ledger
EXECUTE FUNCTION pgveil._refuse_edit();
ALTER TABLE pgveil.ledger ENABLE ALWAYS TRIGGER append_only;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON pgveil.events
EXECUTE FUNCTION pgveil._refuse_edit();
ALTER TABLE pgveil.events ENABLE ALWAYS TRIGGER append_only;

-- No setting changes how these values are spelt.
CREATE FUNCTION pgveil._chained(previous bytea, entry pgveil.ledger) RETURNS bytea STABLE LANGUAGE sql
RETURN sha256(previous || convert_to(jsonb_build_array(
    entry.id, extract(epoch FROM entry.at), entry.analyst, entry.query, entry.rho, entry.delta, entry.epsilon,
    entry.kind, entry.address, entry.tables, entry.mechanisms, entry.reused_from)::text, 'UTF8'));

-- `first_bad_id` and `problem` are NULL if the ledger is whole.
CREATE FUNCTION pgveil.verify_ledger()
RETURNS TABLE (ok boolean, charges bigint, head text, first_bad_id bigint, problem text)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off ROWS 1 LANGUAGE sql AS $$
WITH entries AS (
    SELECT id, coalesce(lag(id) OVER chain, 0) + 1 AS expected_id,
           hash = pgveil._chained(coalesce(lag(hash) OVER chain, ''), l) AS is_intact
    FROM pgveil.ledger l WINDOW chain AS (ORDER BY id)
), whole AS (
    SELECT count(*) AS charges, coalesce(max(id), 0) AS last_id,
           coalesce(sum(rho) FILTER (WHERE reused_from IS NULL), 0) AS rho,
           coalesce(sum(delta) FILTER (WHERE reused_from IS NULL), 0) AS delta,
           coalesce((SELECT hash FROM pgveil.ledger ORDER BY id DESC LIMIT 1), '') AS head
    FROM pgveil.ledger
), faults (id, problem) AS (
    SELECT least(id, expected_id), CASE WHEN id > expected_id THEN 'is missing' ELSE 'was altered' END
    FROM entries WHERE id <> expected_id OR NOT is_intact
    UNION ALL
    SELECT least(w.last_id + (w.last_id < t.charges)::int, t.charges + 1),
           CASE WHEN w.last_id < t.charges THEN 'is missing' ELSE 'does not agree with the running totals' END
    FROM whole w, pgveil._total_spend t WHERE (w.last_id, w.head, w.rho, w.delta) <> (t.charges, t.head, t.rho, t.delta)
)
SELECT first.id IS NULL, charges, encode(head, 'hex'), first.id, 'row ' || first.id || ' ' || first.problem
FROM whole LEFT JOIN (SELECT * FROM faults ORDER BY id, problem DESC LIMIT 1) AS first ON true
$$;
