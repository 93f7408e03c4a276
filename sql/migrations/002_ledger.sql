-- Limits, what has been spent, and the charge.
--
-- Stewards write the limits and `charge` writes the spend, in separate tables, so that a steward's open
-- transaction does not hold up queries.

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
    renews_from timestamptz NOT NULL DEFAULT statement_timestamp(),
    renewed_earlier timestamptz NOT NULL DEFAULT '-infinity'  -- The last renewal of any earlier schedule.
);

-- Running totals of the ledger. Every charge locks this one row first.
CREATE TABLE pgveil._total_spend (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    charges bigint NOT NULL DEFAULT 0,
    rho numeric NOT NULL DEFAULT 0,
    delta numeric NOT NULL DEFAULT 0
);
INSERT INTO pgveil._total_spend DEFAULT VALUES;

CREATE TABLE pgveil._analyst_spend (
    analyst text PRIMARY KEY,
    charged_at timestamptz NOT NULL,
    period_rho numeric NOT NULL,  -- In the period that holds `charged_at`.
    lifetime_rho numeric NOT NULL
) WITH (fillfactor = 50);

CREATE TABLE pgveil.ledger (
    id bigint PRIMARY KEY,  -- From 1, without gaps.
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    analyst text NOT NULL,
    query text NOT NULL,
    rho numeric NOT NULL,
    delta numeric NOT NULL
);

CREATE FUNCTION pgveil._refuse_edit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE insufficient_privilege USING
        MESSAGE = 'the ledger is append-only',
        HINT = 'To allow more queries, raise a budget with pgveil.set_budget.';
END $$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON pgveil.ledger
EXECUTE FUNCTION pgveil._refuse_edit();
ALTER TABLE pgveil.ledger ENABLE ALWAYS TRIGGER append_only;

-- The latest renewal (NULL before the first) or, with `ahead` = 1, the next.
-- In UTC, so that the session's time zone cannot move it.
CREATE FUNCTION pgveil._renewal(renews_from timestamptz, renews interval, ahead int) RETURNS timestamptz
STABLE STRICT LANGUAGE plpgsql AS $$
DECLARE
    origin timestamp := renews_from AT TIME ZONE 'UTC';
    moment timestamp := statement_timestamp() AT TIME ZONE 'UTC';
    periods bigint := greatest(0, floor(extract(epoch FROM moment - origin) / extract(epoch FROM renews)));
BEGIN
    -- Months differ in length, so that was an estimate.
    WHILE periods > 0 AND origin + periods * renews > moment LOOP
        periods := periods - 1;
    END LOOP;
    WHILE origin + (periods + 1) * renews <= moment LOOP
        periods := periods + 1;
    END LOOP;
    RETURN (origin + nullif(periods + ahead, 0) * renews) AT TIME ZONE 'UTC';
END $$;

CREATE VIEW pgveil._accounts AS
SELECT a.name AS analyst, a.epsilon_limit, a.rho_limit, a.renews, a.renews_from,
       CASE WHEN s.charged_at >= coalesce(pgveil._renewal(a.renews_from, a.renews, 0), a.renewed_earlier)
            THEN s.period_rho ELSE 0 END AS rho_spent,
       coalesce(s.lifetime_rho, 0) AS lifetime_rho,
       c.delta,
       c.rho_limit - t.rho AS database_rho_left,
       c.delta * 0.5 - t.delta AS database_delta_left
FROM pgveil._analysts a
LEFT JOIN pgveil._analyst_spend s ON s.analyst = a.name
-- The limits tell the planner what these tables' statistics may not.
CROSS JOIN (SELECT * FROM pgveil._config LIMIT 1) c
CROSS JOIN (SELECT * FROM pgveil._total_spend LIMIT 1) t
WHERE a.verifier IS NOT NULL;

-- Rounding up must not make a budget that was kept look overspent.
CREATE FUNCTION pgveil._epsilon_spent(rho numeric, rho_limit numeric, epsilon_limit numeric, delta numeric)
RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN least(pgveil.epsilon(rho, delta), CASE WHEN rho <= rho_limit THEN epsilon_limit END);

CREATE VIEW pgveil.budgets AS
SELECT analyst, epsilon_limit,
       pgveil._epsilon_spent(rho_spent, rho_limit, epsilon_limit, delta) AS epsilon_spent,
       renews, pgveil._renewal(renews_from, renews, 1) AS renews_at,
       pgveil._epsilon_spent(lifetime_rho, rho_limit, epsilon_limit, delta) AS lifetime_epsilon,
       rho_limit, rho_spent, lifetime_rho
FROM pgveil._accounts;

CREATE VIEW pgveil.settings AS
SELECT c.min_group_size, c.total_epsilon, c.delta,
       pgveil._epsilon_spent(t.rho, c.rho_limit, c.total_epsilon, c.delta) AS epsilon_spent,
       c.rho_limit, t.rho AS rho_spent, t.delta AS delta_spent, c.reader
FROM pgveil._config c, pgveil._total_spend t;

CREATE FUNCTION pgveil._account(name text, rho numeric) RETURNS pgveil._accounts STABLE LANGUAGE plpgsql AS $$
DECLARE
    account pgveil._accounts;
BEGIN
    -- Below this, a share of delta could round to zero. pgveil.rho stays well above it.
    IF (rho >= 1e-250 AND rho < 'Infinity') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'rho must be positive and finite', HINT = 'Compute it with pgveil.rho.';
    END IF;
    SELECT * INTO account FROM pgveil._accounts WHERE analyst = name;
    IF NOT FOUND THEN
        RAISE invalid_authorization_specification USING
            MESSAGE = format('analyst "%s" does not exist', name), HINT = 'Ask the steward for an account.';
    END IF;
    RETURN account;
END $$;

CREATE FUNCTION pgveil._rho_left(account pgveil._accounts) RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN greatest(0, least(account.rho_limit - account.rho_spent, account.database_rho_left));

CREATE FUNCTION pgveil._how_many_fit(rho numeric, rho_left numeric) RETURNS bigint IMMUTABLE LANGUAGE sql
RETURN least(div(rho_left, rho), 9223372036854775807);

-- The largest epsilon of three digits that costs at most `rho_left`, if an analyst may set one so small.
CREATE FUNCTION pgveil._largest_epsilon(rho_left numeric, delta numeric) RETURNS numeric
IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
    least_epsilon CONSTANT numeric := 0.05;
    epsilon numeric := pgveil.epsilon(rho_left, delta);
BEGIN
    WHILE epsilon >= least_epsilon LOOP
        epsilon := trunc(epsilon, 2 - floor(log(epsilon))::int);
        IF pgveil.rho(epsilon, delta) <= rho_left THEN
            RETURN trim_scale(epsilon);
        END IF;
        epsilon := epsilon * 0.9999;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION pgveil._refuse_charge(account pgveil._accounts, rho numeric) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    fits numeric := pgveil._largest_epsilon(pgveil._rho_left(account), account.delta);
    advice text := coalesce('SET pgveil.epsilon = ' || fits || ' or less would still fit.',
                            'No pgveil.epsilon is small enough for what is left.');
    budget record;
BEGIN
    -- The cap comes first: neither a renewal nor a larger budget of one's own gets past it.
    IF rho > account.database_rho_left THEN
        SELECT * INTO budget FROM pgveil.settings;
        RAISE configuration_limit_exceeded USING
            MESSAGE = format('the whole database''s privacy budget is too small for this statement: '
                             'epsilon %s of %s is spent', budget.epsilon_spent, budget.total_epsilon),
            HINT = advice || ' This budget does not renew; the steward can raise total_epsilon.';
    END IF;
    SELECT * INTO budget FROM pgveil.budgets WHERE analyst = account.analyst;
    RAISE configuration_limit_exceeded USING
        MESSAGE = format('the privacy budget of analyst "%s" is too small for this statement: '
                         'epsilon %s of %s is spent', budget.analyst, budget.epsilon_spent, budget.epsilon_limit),
        HINT = advice || coalesce(
            ' The budget renews at ' || to_char(budget.renews_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS')
                || ' UTC, or the steward can raise it.',
            ' The budget does not renew; the steward can raise it.');
END $$;

CREATE FUNCTION pgveil.balance(analyst text, rho numeric)
RETURNS TABLE (epsilon_limit numeric, epsilon_spent numeric, queries_left bigint)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    account pgveil._accounts := pgveil._account(analyst, rho);
BEGIN
    epsilon_limit := account.epsilon_limit;
    epsilon_spent := pgveil._epsilon_spent(account.rho_spent, account.rho_limit, epsilon_limit, account.delta);
    queries_left := pgveil._how_many_fit(rho, pgveil._rho_left(account));
    RETURN NEXT;
END $$;

-- Checks and charges the analyst and the whole database. `delta` is what the statement's thresholds may use.
-- Call it at READ COMMITTED: at stricter levels, concurrent callers get serialization failures.
CREATE FUNCTION pgveil.charge(analyst text, query text, rho numeric, thresholds boolean)
RETURNS TABLE (delta numeric, epsilon_limit numeric, epsilon_spent numeric, queries_left bigint)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    account pgveil._accounts;
    spent numeric;
BEGIN
    IF query IS NULL OR thresholds IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'query and thresholds must not be NULL';
    END IF;
    -- Not a SET clause, which would be undone before the commit.
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;

    PERFORM FROM pgveil._total_spend FOR UPDATE;
    account := pgveil._account(analyst, rho);
    IF rho > pgveil._rho_left(account) THEN
        PERFORM pgveil._refuse_charge(account, rho);
    END IF;

    spent := account.rho_spent + rho;
    -- At most half of what is left, so some always remains for a raised cap.
    delta := CASE WHEN thresholds
        THEN pgveil._twelve_digits(account.database_delta_left * rho / (2 * account.database_rho_left))
        ELSE 0 END;

    WITH total AS (
        UPDATE pgveil._total_spend t
        SET charges = t.charges + 1, rho = t.rho + charge.rho, delta = t.delta + charge.delta
        RETURNING t.charges
    ), own AS (
        INSERT INTO pgveil._analyst_spend AS s
        VALUES (charge.analyst, statement_timestamp(), spent, account.lifetime_rho + charge.rho)
        ON CONFLICT ON CONSTRAINT _analyst_spend_pkey DO UPDATE
        SET charged_at = greatest(s.charged_at, excluded.charged_at),
            period_rho = excluded.period_rho, lifetime_rho = excluded.lifetime_rho
    )
    INSERT INTO pgveil.ledger (id, analyst, query, rho, delta)
    SELECT total.charges, charge.analyst, charge.query, charge.rho, charge.delta FROM total;

    epsilon_limit := account.epsilon_limit;
    epsilon_spent := pgveil._epsilon_spent(spent, account.rho_limit, epsilon_limit, account.delta);
    queries_left := pgveil._how_many_fit(rho, pgveil._rho_left(account) - rho);
    RETURN NEXT;
END $$;
