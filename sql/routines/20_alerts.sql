-- Alerts, and what the console reads.

-- The ledger in the summary's shape. A cost or a time that no charge can have comes from an altered row. It must
-- not stop the pages and reports that tell of the damage.
-- A settlement counts at its charge's time, so that no minute's sum is negative.
CREATE OR REPLACE VIEW pgveil._costs AS
SELECT id, at, analyst, tables, charges, rho,
       CASE WHEN reused_from IS NULL THEN rho ELSE 0 END AS cap_rho,
       CASE WHEN reused_from IS NULL THEN delta ELSE 0 END AS cap_delta,
       kind = 'recorded' AS is_recorded, charge
FROM (SELECT l.id, coalesce(c.id, l.id) AS charge,
             least(greatest(coalesce(c.at, l.at), '1970-01-01Z'), '9000-01-01Z') AS at,
             coalesce(c.analyst, l.analyst) AS analyst, coalesce(c.tables, l.tables) AS tables, l.kind,
             coalesce(c.reused_from, l.reused_from) AS reused_from, (l.settles IS NULL)::int::bigint AS charges,
             CASE WHEN l.rho BETWEEN 1e-250 AND 1e200 OR c.rho <= 1e200 AND c.rho + l.rho BETWEEN 1e-250 AND c.rho
                  THEN l.rho ELSE 0 END AS rho,
             CASE WHEN l.delta BETWEEN 0 AND 1 OR c.delta <= 1 AND c.delta + l.delta BETWEEN 0 AND c.delta
                  THEN l.delta ELSE 0 END AS delta
      FROM pgveil.ledger l LEFT JOIN pgveil.ledger c ON c.id = l.settles) AS possible;

-- All that was spent, however far behind the summary is. The upper bound keeps the planner on the index.
CREATE OR REPLACE VIEW pgveil._spend AS
SELECT at, analyst, tables, charges, rho, cap_rho, cap_delta FROM pgveil._summary
UNION ALL
SELECT at, analyst, tables, charges, rho, cap_rho, cap_delta FROM pgveil._costs
WHERE id > (SELECT last_id FROM pgveil._summarised) AND id <= (SELECT max(id) FROM pgveil.ledger);

-- Charges commit in the order of their ids, so none can turn up below `last_id` later.
CREATE OR REPLACE FUNCTION pgveil._summarise() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    done bigint := (SELECT last_id FROM pgveil._summarised);
    last bigint := (SELECT max(id) FROM pgveil.ledger);
    yesterday timestamptz := date_trunc('day', pgveil._now(), 'UTC') - interval '24 hours';
BEGIN
    WITH aged AS (
        DELETE FROM pgveil._summary WHERE by_minute AND at < yesterday
        RETURNING at, analyst, tables, charges, rho, cap_rho, cap_delta
    )
    INSERT INTO pgveil._summary AS s
    SELECT at >= yesterday,
           date_bin(CASE WHEN at >= yesterday THEN interval '1 minute' ELSE '24 hours' END, at, '2001-01-01Z'),
           analyst, tables, sum(charges), sum(rho), sum(cap_rho), sum(cap_delta)
    FROM (TABLE aged UNION ALL
          SELECT at, analyst, tables, charges, rho, cap_rho, cap_delta FROM pgveil._costs
          WHERE id > done AND id <= last) AS costs
    GROUP BY 1, 2, 3, 4
    ON CONFLICT (by_minute, at, analyst, pgveil._digest(tables)) DO UPDATE
    SET charges = s.charges + excluded.charges, rho = s.rho + excluded.rho,
        cap_rho = s.cap_rho + excluded.cap_rho, cap_delta = s.cap_delta + excluded.cap_delta;
    UPDATE pgveil._summarised SET last_id = last WHERE last_id < last;
END $$;

-- The analysts who cannot pay for a statement, by the limit that is hardest to lift. With a target, the least cost is
-- enough, unless a refusal shows that they ask for more.
-- A share of nothing is the steward's choice, so it counts only once the analyst has run into it.
CREATE OR REPLACE VIEW pgveil._blocks (analyst, reason, explanation, was_refused) AS
WITH refusals AS MATERIALIZED (
    SELECT actor AS analyst, max(at) AS last,
           array_agg(DISTINCT substring(message FROM '^the share of .* that is for (\w+) is too small')) AS kinds
    FROM pgveil.events
    WHERE kind = 'refusal' AND at > pgveil._now() - interval '24 hours' AND detail ->> 'sqlstate' = '53400'
    GROUP BY actor
), limits AS (
    SELECT a.*, needed, pgveil._left_of_cap(a) AS cap_left, pgveil._left_of_budget(a) AS budget_left,
           r.last IS NOT NULL AS was_refused,
           (SELECT string_agg(key, ' and ' ORDER BY key) FROM jsonb_each(a.shares)
            WHERE pgveil._left_of_share(a, key) < needed AND (value::numeric > 0 OR key = ANY (r.kinds))) AS spent_kinds
    FROM pgveil._all_accounts() a LEFT JOIN refusals r USING (analyst) LEFT JOIN pgveil._analyst_spend s USING (analyst),
    pgveil.rho(a.default_epsilon, a.delta) AS ceiling,
    LATERAL (SELECT CASE WHEN a.target_error = 'off' OR r.last >= coalesce(s.charged_at, r.last) THEN ceiling
                         ELSE pgveil._least_cost(ceiling) END) AS statement (needed)
    WHERE NOT suspended AND (expires <= pgveil._now()) IS NOT TRUE
)
SELECT analyst, reason, CASE reason
    WHEN 'cap' THEN 'too little of the database''s budget is left. Raise total_epsilon'
    WHEN 'reserved' THEN 'the rest of the database''s budget is reserved for others. '
                         'Raise total_epsilon, or end a reservation'
    WHEN 'budget' THEN 'too little of their budget is left. ' || coalesce(
        'It renews at ' || pgveil._in_utc(pgveil._renewal(renews_from, renews, 1)) || ', or raise',
        'It does not renew: raise') || ' it with pgveil.set_budget'
    ELSE format('too little of their share for %s is left. Move some to it with pgveil.rebalance or pgveil.set_shares',
                spent_kinds) END, was_refused
FROM limits,
LATERAL (SELECT CASE WHEN database_rho_left < needed THEN 'cap' WHEN cap_left < needed THEN 'reserved'
                     WHEN budget_left < needed THEN 'budget' WHEN spent_kinds IS NOT NULL THEN 'share' END) AS why (reason)
WHERE reason IS NOT NULL;

-- `verify_ledger`, which also raises or clears the alert. Every proxy calls it from time to time.
CREATE OR REPLACE FUNCTION pgveil.check_ledger()
RETURNS TABLE (ok boolean, charges bigint, head text, first_bad_id bigint, problem text)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
BEGIN
    SELECT v.ok, v.charges, v.head, v.first_bad_id, v.problem INTO ok, charges, head, first_bad_id, problem
    FROM pgveil.verify_ledger() v;
    IF ok THEN
        DELETE FROM pgveil._ledger_fault;
    ELSIF NOT EXISTS (SELECT FROM pgveil._ledger_fault f WHERE f.problem = check_ledger.problem) THEN
        INSERT INTO pgveil._ledger_fault VALUES (true, first_bad_id, problem)
        ON CONFLICT (only_row) DO UPDATE SET first_bad_id = excluded.first_bad_id, problem = excluded.problem;
    END IF;
    RETURN NEXT;
END $$;

-- What is wrong now. `level` orders the states of one alert, so that its record keeps the worst.
CREATE OR REPLACE VIEW pgveil._troubles (kind, subject, level, message) AS
WITH accounts AS MATERIALIZED (
    SELECT * FROM pgveil._all_accounts() WHERE rho_limit > 0
), recent AS (
    SELECT analyst, at > pgveil._now() - interval '1 hour' AS is_last_hour, date_trunc('day', at, 'UTC') AS day,
           sum(rho) AS rho
    FROM pgveil._spend WHERE at > pgveil._now() - interval '720 hours' GROUP BY 1, 2, 3
), paces AS (
    SELECT analyst, sum(rho) FILTER (WHERE is_last_hour) AS last_hour,
           avg(rho) FILTER (WHERE day < date_trunc('day', pgveil._now() - interval '1 hour', 'UTC')) AS usual_day
    FROM recent GROUP BY analyst
)
SELECT 'budget', analyst, rho_spent / rho_limit,
       format('analyst "%s" has used %s%% of their budget', analyst, floor(100 * rho_spent / rho_limit))
FROM accounts
WHERE rho_spent >= 0.8 * rho_limit AND NOT suspended AND (expires <= pgveil._now()) IS NOT TRUE
UNION ALL
SELECT 'cap', 'database', rho_spent / rho_limit,
       format('%s%% of the whole database''s budget %s', floor(100 * rho_spent / rho_limit),
              CASE WHEN budget_period IS NULL THEN 'is used, and it does not renew' ELSE 'for the running period is used' END)
FROM pgveil.settings WHERE rho_spent >= 0.8 * rho_limit AND rho_limit > 0
UNION ALL
-- The cap has its own alert, which one for each analyst would bury.
SELECT 'blocked', analyst, 0, format('analyst "%s" is blocked: %s', analyst, explanation) FROM pgveil._blocks
WHERE reason <> 'cap' OR was_refused
UNION ALL
SELECT 'fast_spending', analyst, last_hour / rho_limit,
       format('analyst "%s" used %s%% of their budget within an hour', analyst, floor(100 * last_hour / rho_limit))
           || coalesce(', ' || round(last_hour / usual_day) || ' times their usual day', '')
FROM paces JOIN accounts USING (analyst)
WHERE last_hour >= 0.1 * rho_limit AND last_hour >= coalesce(3 * usual_day, 0.25 * rho_limit)
UNION ALL
SELECT 'refusals', actor, sum(times), format('analyst "%s" was refused %s times in 10 minutes', actor, sum(times))
FROM pgveil.events, coalesce((detail ->> 'times')::int, 1) AS times
WHERE kind = 'refusal' AND at > pgveil._now() - interval '10 minutes'
GROUP BY actor HAVING sum(times) >= 10
UNION ALL
SELECT 'hold', analyst, count(*),
       format('analyst "%s" is on hold, since a private read failed: %s. Look into it, then run '
              'SELECT pgveil.lift_hold(%L)', analyst,
              string_agg(format('charge %s with SQLSTATE %s', charge, sqlstate), ', ' ORDER BY charge), analyst)
FROM pgveil._incidents GROUP BY analyst
UNION ALL
SELECT 'noise_drift', sampler, 0, message FROM pgveil._drift WHERE reported_at > pgveil._now() - interval '10 minutes'
UNION ALL
SELECT 'ledger_check', 'ledger', 0,
       format('the ledger failed its check: %s. Keep a copy of it as it is, and compare that row with a backup', problem)
FROM pgveil._ledger_fault
UNION ALL
SELECT 'closed', name, 0, format('%s is closed to analysts: %s', name, reason) FROM pgveil._closures
UNION ALL
SELECT 'rollback', 'ledger', 0,
       'the ledger has gone backwards: private answers resume after SELECT pgveil.record_missing_spend()'
WHERE EXISTS (SELECT FROM pgveil._rollbacks WHERE NOT recorded);

CREATE OR REPLACE FUNCTION pgveil._current_troubles() RETURNS SETOF pgveil._troubles
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off ROWS 5 LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY TABLE pgveil._troubles;
END $$;

-- The record, brought up to this moment. So it is right even while no proxy runs.
CREATE OR REPLACE VIEW pgveil.alerts AS
SELECT coalesce(a.raised_at, pgveil._now()) AS raised_at,
       CASE WHEN t.kind IS NULL THEN pgveil._now() END AS cleared_at,
       t.kind IS NOT NULL AS active, kind, subject, coalesce(t.message, a.message) AS message
FROM (SELECT * FROM pgveil._alerts WHERE cleared_at IS NULL) a FULL JOIN pgveil._current_troubles() t USING (kind, subject)
UNION ALL
SELECT raised_at, cleared_at, false, kind, subject, message FROM pgveil._alerts WHERE cleared_at IS NOT NULL;

-- Every proxy calls this every few seconds, with a message for each sampler of its own that has drifted.
-- Returns the alerts that are active.
CREATE OR REPLACE FUNCTION pgveil.check_alerts(drift jsonb DEFAULT '{}')
RETURNS TABLE (id bigint, kind text, message text)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    INSERT INTO pgveil._drift SELECT key, value, pgveil._now() FROM jsonb_each_text(drift)
    ON CONFLICT (sampler) DO UPDATE SET message = excluded.message, reported_at = excluded.reported_at;
    -- One proxy at a time does the work for all. A row lock would write to the log even when nothing changes.
    IF pg_try_advisory_xact_lock('pgveil._alerts'::regclass::oid::int, 0) THEN
        PERFORM pgveil._summarise();
        WITH troubles AS MATERIALIZED (
            TABLE pgveil._troubles
        ), cleared AS (
            UPDATE pgveil._alerts SET cleared_at = pgveil._now()
            WHERE cleared_at IS NULL AND (kind, subject) NOT IN (SELECT kind, subject FROM troubles)
        )
        INSERT INTO pgveil._alerts (kind, subject, level, message)
        SELECT * FROM troubles t WHERE NOT EXISTS (
            SELECT FROM pgveil._alerts a
            WHERE cleared_at IS NULL AND (a.kind, a.subject) = (t.kind, t.subject) AND a.level >= t.level)
        ON CONFLICT (kind, subject) WHERE cleared_at IS NULL
        DO UPDATE SET level = excluded.level, message = excluded.message;
    END IF;
    RETURN QUERY SELECT id, kind, message FROM pgveil._alerts WHERE cleared_at IS NULL ORDER BY id;
END $$;

-- The console may run as a mere member of pgveil_proxy. These show it the steward's views and nothing behind them.
CREATE OR REPLACE VIEW pgveil._charges AS TABLE pgveil.ledger;

CREATE OR REPLACE FUNCTION pgveil._read_budgets() RETURNS SETOF pgveil.budgets
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS 'TABLE pgveil.budgets';

CREATE OR REPLACE FUNCTION pgveil._read_blocks() RETURNS SETOF pgveil._blocks
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS 'TABLE pgveil._blocks';

CREATE OR REPLACE FUNCTION pgveil._read_reserved() RETURNS numeric
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql RETURN pgveil._rho_reserved();

CREATE OR REPLACE FUNCTION pgveil._read_fault() RETURNS TABLE (first_bad_id bigint, problem text)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
AS 'SELECT first_bad_id, problem FROM pgveil._ledger_fault';

-- The settings without the running totals, which may be what is damaged.
CREATE OR REPLACE FUNCTION pgveil._read_limits()
RETURNS TABLE (min_group_size int, total_epsilon numeric, delta numeric, budget_months int)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
AS 'SELECT min_group_size, total_epsilon, delta, budget_months FROM pgveil._config';

CREATE OR REPLACE FUNCTION pgveil._read_settings() RETURNS SETOF pgveil.settings
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS 'TABLE pgveil.settings';

CREATE OR REPLACE FUNCTION pgveil._read_tables() RETURNS SETOF pgveil.tables
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS 'TABLE pgveil.tables';
