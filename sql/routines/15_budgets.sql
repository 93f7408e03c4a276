-- What each analyst and the whole database have left.

-- The latest renewal (NULL before the first) or, with `ahead` = 1, the next.
-- In UTC, so that the session's time zone cannot move it.
CREATE OR REPLACE FUNCTION pgveil._renewal(renews_from timestamptz, renews interval, ahead int) RETURNS timestamptz
STABLE STRICT LANGUAGE plpgsql AS $$
DECLARE
    origin timestamp := renews_from AT TIME ZONE 'UTC';
    moment timestamp := pgveil._now() AT TIME ZONE 'UTC';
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

CREATE OR REPLACE FUNCTION pgveil._period_start(a pgveil._analysts) RETURNS timestamptz STABLE LANGUAGE sql
RETURN coalesce(pgveil._renewal(a.renews_from, a.renews, 0), a.renewed_earlier);

-- What an analyst could still spend up to a moment, renewals included: on any one of `periods`, if budgets have them.
CREATE OR REPLACE FUNCTION pgveil._rho_promised(a pgveil._analysts, until timestamptz,
                                                periods daterange DEFAULT pgveil._running_period()) RETURNS numeric
STABLE LANGUAGE plpgsql AS $$
DECLARE
    spent numeric := (SELECT period_rho FROM pgveil._analyst_spend
                      WHERE analyst = a.name AND charged_at >= pgveil._period_start(a));
    renewals numeric := ceil(extract(epoch FROM until - pgveil._renewal(a.renews_from, a.renews, 1))
                             / extract(epoch FROM a.renews));
BEGIN
    IF periods IS NOT NULL THEN
        spent := (SELECT sum(rho) FROM pgveil._span_spend
                  WHERE analyst = a.name AND charged_at >= pgveil._period_start(a) AND span @> periods);
    END IF;
    RETURN CASE WHEN a.verifier IS NULL OR a.expires <= pgveil._now() THEN 0
                ELSE greatest(0, a.rho_limit - coalesce(spent, 0)) + a.rho_limit * greatest(0, renewals) END;
END $$;

-- Without an expiry, only the running period can be set aside.
CREATE OR REPLACE FUNCTION pgveil._rho_reserved(periods daterange DEFAULT pgveil._running_period()) RETURNS numeric
STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT coalesce(sum(pgveil._rho_promised(a, a.expires, periods)), 0) FROM pgveil._analysts a WHERE reserved);
END $$;

-- For the whole person. `_in_periods` gives what holds under budget periods.
CREATE OR REPLACE VIEW pgveil._accounts AS
SELECT a.name AS analyst, a.epsilon_limit, a.rho_limit, a.renews, a.renews_from, a.expires, a.suspended, a.reserved,
       a.default_epsilon, a.max_epsilon, a.refresh, a.round_times, a.shares,
       CASE WHEN s.charged_at >= pgveil._period_start(a) THEN s.period_rho ELSE 0 END AS rho_spent,
       CASE WHEN s.charged_at >= pgveil._period_start(a) THEN s.period_kinds ELSE '{}' END AS rho_by_kind,
       coalesce(s.lifetime_rho, 0) AS lifetime_rho,
       c.delta,
       c.rho_limit - t.rho AS database_rho_left,
       CASE WHEN a.reserved THEN 0 ELSE pgveil._rho_reserved(NULL) END AS reserved_for_others,
       c.delta * 0.5 - t.delta AS database_delta_left,
       a.rough_figures, a.target_error,
       c.budget_months, pgveil._period_start(a) AS renewed, NULL::daterange AS periods, 1 AS weight
FROM pgveil._analysts a
LEFT JOIN pgveil._analyst_spend s ON s.analyst = a.name
-- The limits tell the planner what these tables' statistics may not.
CROSS JOIN (SELECT * FROM pgveil._config LIMIT 1) c
CROSS JOIN (SELECT * FROM pgveil._total_spend LIMIT 1) t
WHERE a.verifier IS NOT NULL;

-- The account as the fullest of the periods that a charge would fall on has it. Without a charge, the running period.
CREATE OR REPLACE FUNCTION pgveil._in_periods(account pgveil._accounts, charge pgveil.ledger DEFAULT NULL)
RETURNS pgveil._accounts STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF account.budget_months IS NULL THEN
        RETURN account;
    END IF;
    account.periods := CASE WHEN charge.charges_all THEN '(,)' ELSE coalesce(charge.periods, pgveil._running_period()) END;
    account.weight := coalesce(charge.weight, 1);
    account.rho_spent := (pgveil._fullest(account.periods, account.analyst, account.renewed)).rho;
    account.rho_by_kind := (
        SELECT coalesce(jsonb_object_agg(kind, (pgveil._fullest(account.periods, account.analyst, account.renewed, kind)).rho), '{}')
        FROM jsonb_object_keys(account.shares) AS kind);
    SELECT c.rho_limit - spent.rho, c.delta * 0.5 - spent.delta INTO account.database_rho_left, account.database_delta_left
    FROM pgveil._config c, pgveil._fullest(account.periods) AS spent;
    IF NOT account.reserved THEN
        account.reserved_for_others := pgveil._rho_reserved(account.periods);
    END IF;
    RETURN account;
END $$;

-- Of an analyst's budget, since its last renewal.
CREATE OR REPLACE FUNCTION pgveil._fullest_rho(account pgveil._accounts) RETURNS numeric STABLE LANGUAGE sql
RETURN CASE WHEN account.budget_months IS NULL THEN account.rho_spent
            ELSE (pgveil._fullest('(,)', account.analyst, account.renewed)).rho END;

-- Rounding up must not make a budget that was kept look overspent.
CREATE OR REPLACE FUNCTION pgveil._epsilon_spent(rho numeric, rho_limit numeric, epsilon_limit numeric, delta numeric)
RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN least(pgveil.epsilon(rho, delta), CASE WHEN rho <= rho_limit THEN epsilon_limit END);

-- As its owner: a view calls functions as its user, and these read the internal tables.
CREATE OR REPLACE FUNCTION pgveil._all_accounts() RETURNS SETOF pgveil._accounts
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 20 LANGUAGE sql
AS 'SELECT running.* FROM pgveil._accounts whole, pgveil._in_periods(whole) AS running';

CREATE OR REPLACE VIEW pgveil.budgets AS
SELECT analyst, epsilon_limit,
       pgveil._epsilon_spent(rho_spent, rho_limit, epsilon_limit, delta) AS epsilon_spent,
       renews, pgveil._renewal(renews_from, renews, 1) AS renews_at,
       pgveil._epsilon_spent(lifetime_rho, rho_limit, epsilon_limit, delta) AS lifetime_epsilon,
       rho_limit, rho_spent, lifetime_rho,
       expires, suspended, reserved, default_epsilon, max_epsilon, refresh, round_times, shares, rho_by_kind,
       rough_figures, target_error,
       pgveil._epsilon_spent(pgveil._fullest_rho(a), rho_limit, epsilon_limit, delta) AS fullest_epsilon
FROM pgveil._all_accounts() a;

CREATE OR REPLACE VIEW pgveil.settings AS
SELECT c.min_group_size, c.total_epsilon, c.delta,
       pgveil._epsilon_spent(spent.rho, c.rho_limit, c.total_epsilon, c.delta) AS epsilon_spent,
       c.rho_limit, spent.rho AS rho_spent, spent.delta AS delta_spent, c.reader, c.store_size,
       make_interval(months => c.budget_months) AS budget_period,
       pgveil._epsilon_spent(spent.fullest_rho, c.rho_limit, c.total_epsilon, c.delta) AS fullest_epsilon,
       pgveil._epsilon_spent(t.rho, c.rho_limit, c.total_epsilon, c.delta) AS lifetime_epsilon,
       t.rho AS lifetime_rho, t.delta AS lifetime_delta
FROM pgveil._config c, pgveil._total_spend t,
LATERAL (SELECT t.rho, t.delta, t.rho WHERE c.budget_months IS NULL
         UNION ALL
         SELECT running.*, (pgveil._fullest('(,)')).rho
         FROM pgveil._fullest(pgveil._period_of((pgveil._now() AT TIME ZONE 'UTC')::date, c.budget_months)) AS running
         WHERE c.budget_months IS NOT NULL) AS spent (rho, delta, fullest_rho);

CREATE OR REPLACE FUNCTION pgveil._account(name text, rho numeric, charge pgveil.ledger DEFAULT NULL)
RETURNS pgveil._accounts
STABLE LANGUAGE plpgsql AS $$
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
    RETURN pgveil._in_periods(account, charge);
END $$;

-- Three limits stand between an analyst and a charge. NULL is none.
CREATE OR REPLACE FUNCTION pgveil._left_of_cap(account pgveil._accounts) RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN account.database_rho_left - account.reserved_for_others;

CREATE OR REPLACE FUNCTION pgveil._left_of_budget(account pgveil._accounts) RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN account.rho_limit - account.rho_spent;

CREATE OR REPLACE FUNCTION pgveil._left_of_share(account pgveil._accounts, kind text) RETURNS numeric
IMMUTABLE LANGUAGE sql
RETURN account.rho_limit * (account.shares -> kind)::numeric - coalesce((account.rho_by_kind -> kind)::numeric, 0);

CREATE OR REPLACE FUNCTION pgveil._rho_left(account pgveil._accounts, kind text DEFAULT NULL) RETURNS numeric
STABLE LANGUAGE sql
RETURN CASE WHEN account.suspended OR account.expires <= pgveil._now() THEN 0 ELSE greatest(0, least(
    pgveil._left_of_cap(account), pgveil._left_of_budget(account), pgveil._left_of_share(account, kind))) END;

-- The largest rho that so much pays for. It multiplies, since a division would round.
CREATE OR REPLACE FUNCTION pgveil._pays_for(account pgveil._accounts, rho_left numeric) RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN CASE account.weight WHEN 1 THEN rho_left WHEN 4 THEN trim_scale(rho_left * 0.25) END;

CREATE OR REPLACE FUNCTION pgveil._how_many_fit(rho numeric, rho_left numeric) RETURNS bigint IMMUTABLE LANGUAGE sql
RETURN least(div(rho_left, rho), 9223372036854775807);

-- What a notice says of the budget.
CREATE OR REPLACE FUNCTION pgveil._balance(
    account pgveil._accounts, rho numeric,
    OUT epsilon_limit numeric, OUT epsilon_spent numeric, OUT queries_left bigint, OUT rho_limit numeric, OUT rho_left numeric
) STABLE LANGUAGE plpgsql AS $$
BEGIN
    epsilon_limit := account.epsilon_limit;
    epsilon_spent := pgveil._epsilon_spent(account.rho_spent, account.rho_limit, epsilon_limit, account.delta);
    rho_limit := account.rho_limit;
    rho_left := pgveil._rho_left(account);
    queries_left := pgveil._how_many_fit(rho * account.weight, rho_left);
END $$;

-- The largest epsilon of three digits that costs at most `rho_left`, if an analyst may set one so small.
CREATE OR REPLACE FUNCTION pgveil._largest_epsilon(rho_left numeric, delta numeric) RETURNS numeric
IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
    epsilon numeric := pgveil.epsilon(rho_left, delta);
BEGIN
    WHILE epsilon >= pgveil._least_epsilon() LOOP
        epsilon := trunc(epsilon, 2 - floor(log(epsilon))::int);
        IF pgveil.rho(epsilon, delta) <= rho_left THEN
            RETURN trim_scale(epsilon);
        END IF;
        epsilon := epsilon * 0.9999;
    END LOOP;
    RETURN NULL;
END $$;

-- What a statement's thresholds may use: at most half of what is left, so some always remains for a raised cap.
CREATE OR REPLACE FUNCTION pgveil._delta_for(account pgveil._accounts, rho numeric) RETURNS numeric STABLE LANGUAGE sql
RETURN pgveil._twelve_digits(account.database_delta_left * rho
                             / (2 * greatest(rho * account.weight, account.database_rho_left)));

-- `queries_left` counts charges of `rho`, and `delta` is what one would get now. `ceiling_epsilon` is what a
-- statement with a target would reserve, shares aside.
CREATE OR REPLACE FUNCTION pgveil.balance(analyst text, rho numeric)
RETURNS TABLE (epsilon_limit numeric, epsilon_spent numeric, queries_left bigint, lifetime_epsilon numeric,
               renews_at timestamptz, expires timestamptz, delta numeric, percent_left numeric, ceiling_epsilon numeric,
               budget_period text, fullest_epsilon numeric)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    account pgveil._accounts := pgveil._account(analyst, rho);
BEGIN
    SELECT b.epsilon_limit, b.epsilon_spent, b.queries_left, coalesce(trunc(100 * rho_left / nullif(rho_limit, 0), 2), 0)
    INTO epsilon_limit, epsilon_spent, queries_left, percent_left FROM pgveil._balance(account, rho) b;
    ceiling_epsilon := pgveil.epsilon(pgveil._ceiling(account, rho, NULL), account.delta);
    lifetime_epsilon := pgveil._epsilon_spent(account.lifetime_rho, account.rho_limit, epsilon_limit, account.delta);
    renews_at := pgveil._renewal(account.renews_from, account.renews, 1);
    expires := account.expires;
    budget_period := account.budget_months || CASE account.budget_months WHEN 1 THEN ' month' ELSE ' months' END;
    fullest_epsilon := pgveil._epsilon_spent(pgveil._fullest_rho(account), account.rho_limit, epsilon_limit, account.delta);
    delta := pgveil._delta_for(account, rho);
    RETURN NEXT;
END $$;

CREATE OR REPLACE FUNCTION pgveil.history(analyst text, most int)
RETURNS TABLE (at timestamptz, query text, epsilon numeric, rho numeric, kind text, tables text, reused boolean,
               ceiling_rho numeric)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
SELECT at, left(query, 10000), epsilon, rho, kind, array_to_string(tables, ', '), reused_from IS NOT NULL, ceiling_rho
FROM pgveil.statements WHERE analyst = history.analyst ORDER BY id DESC LIMIT most
$$;
