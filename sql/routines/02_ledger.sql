-- The two append-only records, the ledger and the events, and the ledger's hash chain.

CREATE OR REPLACE FUNCTION pgveil._refuse_edit() RETURNS trigger LANGUAGE plpgsql AS $$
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

-- A stored format: every ledger holds these hashes and auditors keep them, so the bytes that are hashed must never
-- change, even if the ledger gains a column. No setting changes how these values are spelt.
CREATE OR REPLACE FUNCTION pgveil._chained(previous bytea, entry pgveil.ledger) RETURNS bytea STABLE LANGUAGE sql
RETURN sha256(previous || convert_to((jsonb_build_array(
    entry.id, extract(epoch FROM entry.at), entry.analyst, entry.query, entry.rho, entry.delta, entry.epsilon,
    entry.kind, entry.address, entry.tables, entry.mechanisms, entry.reused_from)
    || CASE WHEN entry.settles IS NULL THEN '[]' ELSE jsonb_build_array(entry.settles) END
    || CASE WHEN num_nonnulls(entry.periods, entry.weight, entry.charges_all) = 0 THEN '[]'
            ELSE jsonb_build_array(lower(entry.periods), upper(entry.periods), isempty(entry.periods), entry.weight,
                                   entry.charges_all) END)::text, 'UTF8'));

-- One row for each charge, at its net cost. `epsilon` is that of its ceiling: what a statement settles for depends on
-- its noisy figures, so that is no guarantee for the statement taken alone.
CREATE OR REPLACE VIEW pgveil.statements AS
SELECT c.id, c.at, c.analyst, c.query, c.rho + coalesce(s.rho, 0) AS rho, c.delta + coalesce(s.delta, 0) AS delta,
       c.epsilon, c.kind, c.address, c.tables, c.mechanisms, c.reused_from,
       coalesce(original.rho, c.rho) AS ceiling_rho, s.id AS settled_by, c.periods, c.weight, c.charges_all
FROM pgveil.ledger c
LEFT JOIN pgveil.ledger s ON s.settles = c.id
LEFT JOIN pgveil.ledger original ON original.id = c.reused_from
WHERE c.settles IS NULL;

-- Whether the running totals by budget period are the ledger's. An altered row may make that impossible to work out.
CREATE OR REPLACE FUNCTION pgveil._spans_agree() RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN pgveil._budget_months() IS NULL OR NOT EXISTS (
        SELECT FROM pgveil._span_spend kept FULL JOIN pgveil._spans_of_ledger() counted USING (analyst, kind, span)
        WHERE (kept.cap_rho, kept.cap_delta) IS DISTINCT FROM (counted.cap_rho, counted.cap_delta));
EXCEPTION WHEN data_exception THEN
    RETURN false;
END $$;

-- `first_bad_id` and `problem` are NULL if the ledger is whole.
CREATE OR REPLACE FUNCTION pgveil.verify_ledger()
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
), tails AS (
    SELECT analyst, sum(rho) OVER (own ORDER BY id DESC) AS rho, sum(rho) OVER own AS in_all
    FROM pgveil.ledger WINDOW own AS (PARTITION BY analyst)
), accounts AS (
    -- A period's spend is that of the analyst's latest rows, however the budget has been renewed.
    SELECT bool_or(period_rho = rho AND lifetime_rho = in_all) AS agrees
    FROM tails LEFT JOIN pgveil._analyst_spend USING (analyst) GROUP BY analyst
), faults (id, problem) AS (
    SELECT least(id, expected_id), CASE WHEN id > expected_id THEN 'is missing' ELSE 'was altered' END
    FROM entries WHERE id <> expected_id OR NOT is_intact
    UNION ALL
    SELECT least(w.last_id + (w.last_id < t.charges)::int, t.charges + 1),
           CASE WHEN w.last_id < t.charges THEN 'is missing' ELSE 'does not agree with the running totals' END
    FROM whole w, pgveil._total_spend t WHERE (w.last_id, w.head, w.rho, w.delta) <> (t.charges, t.head, t.rho, t.delta)
    UNION ALL
    SELECT last_id, 'does not agree with the running totals' FROM whole w, pgveil._total_spend t
    WHERE NOT pgveil._spans_agree()
       OR w.last_id = t.charges AND EXISTS (SELECT FROM accounts WHERE agrees IS NOT TRUE)
)
SELECT first.id IS NULL, charges, encode(head, 'hex'), first.id, 'row ' || first.id || ' ' || first.problem
FROM whole LEFT JOIN (SELECT * FROM faults ORDER BY id, problem DESC LIMIT 1) AS first ON true
$$;
