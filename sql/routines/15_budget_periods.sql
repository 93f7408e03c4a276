-- Budgets for each period of the data: what a charge costs which periods, and what each has spent.
-- docs/guarantee.md has the argument. Periods are whole months in UTC, counted from January.

CREATE OR REPLACE FUNCTION pgveil._budget_months() RETURNS int STABLE LANGUAGE sql
RETURN (SELECT budget_months FROM pgveil._config);

CREATE OR REPLACE FUNCTION pgveil._period_of(day date, months int) RETURNS daterange IMMUTABLE STRICT LANGUAGE sql
RETURN (SELECT daterange(first, (first + make_interval(months => months))::date)
        FROM make_date(extract(year FROM day)::int, (extract(month FROM day)::int - 1) / months * months + 1, 1) AS first);

CREATE OR REPLACE FUNCTION pgveil._running_period() RETURNS daterange STABLE LANGUAGE sql
RETURN pgveil._period_of((pgveil._now() AT TIME ZONE 'UTC')::date, pgveil._budget_months());

-- The periods that hold some days. A row whose time is still far off counts to tomorrow's period: tomorrow's, since
-- a read takes time, and a column without a zone may be ahead of UTC.
CREATE OR REPLACE FUNCTION pgveil._periods(days daterange, at timestamptz, months int) RETURNS daterange
IMMUTABLE LANGUAGE sql
RETURN (SELECT CASE WHEN isempty(days) THEN days ELSE daterange(
                   CASE WHEN NOT lower_inf(days) THEN lower(pgveil._period_of(least(lower(days), tomorrow), months)) END,
                   upper(pgveil._period_of(least(upper(days) - 1, tomorrow), months))) END
        FROM (SELECT (at AT TIME ZONE 'UTC')::date + 1) AS clock (tomorrow));

CREATE OR REPLACE FUNCTION pgveil._name_periods(periods daterange) RETURNS text STABLE STRICT LANGUAGE sql
RETURN (SELECT CASE WHEN last IS NULL THEN 'every period' WHEN first IS NULL THEN 'every period up to ' || last
                    WHEN first = last THEN last ELSE first || ' to ' || last END
        FROM to_char(lower(periods)::timestamp, 'YYYY-MM') AS first, to_char((upper(periods) - 1)::timestamp, 'YYYY-MM') AS last);

-- A charge with its periods and weight. Whatever is not known of it is taken at the worst.
CREATE OR REPLACE FUNCTION pgveil._placed(entry pgveil.ledger, months int) RETURNS pgveil.ledger
IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    entry.periods := pgveil._periods(coalesce(entry.periods, '(,)'), entry.at, months);
    entry.weight := CASE WHEN isempty(entry.periods) THEN 1
                         WHEN entry.weight = 1 AND entry.periods = pgveil._period_of(lower(entry.periods), months) THEN 1
                         ELSE 4 END;
    entry.charges_all := coalesce(entry.charges_all, true);
    RETURN entry;
END $$;

-- The start of a new charge's row. `reach` is as accountant/ledger/client.py writes it.
CREATE OR REPLACE FUNCTION pgveil._reaching(reach jsonb) RETURNS pgveil.ledger STABLE LANGUAGE plpgsql AS $$
DECLARE
    months int := pgveil._budget_months();
    entry pgveil.ledger;
BEGIN
    IF months IS NULL THEN
        RETURN entry;
    END IF;
    entry.at := pgveil._now();
    entry.periods := reach ->> 'days';
    entry.weight := CASE WHEN reach -> 'replaces' = 'false' THEN 1 END;
    entry.charges_all := reach ->> 'charges_all';
    RETURN pgveil._placed(entry, months);
END $$;

-- Whether a charge would cost the periods what an earlier one did, so that it may buy what that one measured.
CREATE OR REPLACE FUNCTION pgveil._reaches_alike(entry pgveil.ledger, earlier bigint) RETURNS boolean STABLE LANGUAGE sql
RETURN entry.periods IS NULL OR EXISTS (
    SELECT FROM pgveil.ledger l
    WHERE l.id = earlier AND (l.periods, l.weight, l.charges_all) = (entry.periods, entry.weight, entry.charges_all));

-- How many times a charge's rho and delta each span pays. Its settlement gives back in the same proportions.
CREATE OR REPLACE FUNCTION pgveil._spans(charge pgveil.ledger, months int)
RETURNS TABLE (span daterange, rho_times int, delta_times int) STABLE ROWS 2 LANGUAGE plpgsql AS $$
DECLARE
    everywhere int;
BEGIN
    IF EXISTS (SELECT FROM pgveil._retimed r WHERE r.last_charge >= charge.id AND r.tables && charge.tables) THEN
        charge.periods := NULL;
    END IF;
    charge := pgveil._placed(charge, months);
    everywhere := charge.charges_all::int;
    IF charge.charges_all THEN
        RETURN QUERY VALUES ('(,)'::daterange, 1, 1);
    END IF;
    IF NOT isempty(charge.periods) THEN
        RETURN QUERY VALUES (charge.periods, charge.weight - everywhere, least(charge.weight, 2) - everywhere);
    END IF;
END $$;

-- Adds a row of the ledger to the running totals. `renewed` is the start of its analyst's running budget.
CREATE OR REPLACE FUNCTION pgveil._add_to_spans(entry pgveil.ledger, renewed timestamptz, months int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    charge pgveil.ledger := entry;
    on_cap int := (entry.reused_from IS NULL)::int;
BEGIN
    IF entry.settles IS NOT NULL THEN
        SELECT * INTO charge FROM pgveil.ledger WHERE id = entry.settles;
    END IF;
    INSERT INTO pgveil._span_spend AS s
    SELECT entry.analyst, entry.kind, span, entry.at, entry.rho * rho_times, entry.rho * rho_times * on_cap,
           entry.delta * delta_times * on_cap
    FROM pgveil._spans(charge, months)
    ON CONFLICT (analyst, kind, span) DO UPDATE
    SET charged_at = excluded.charged_at, rho = excluded.rho + CASE WHEN s.charged_at >= renewed THEN s.rho ELSE 0 END,
        cap_rho = s.cap_rho + excluded.cap_rho, cap_delta = s.cap_delta + excluded.cap_delta;
END $$;

-- The same totals, from the ledger alone.
CREATE OR REPLACE FUNCTION pgveil._spans_of_ledger() RETURNS SETOF pgveil._span_spend STABLE SET jit = off
LANGUAGE plpgsql AS $$
DECLARE
    months int := pgveil._budget_months();
BEGIN
    RETURN QUERY
    WITH renewals AS MATERIALIZED (SELECT name, pgveil._period_start(a) AS renewed FROM pgveil._analysts a)
    SELECT c.analyst, c.kind, span, max(c.at),
           coalesce(sum(net.rho * rho_times) FILTER (WHERE c.at >= renewed), 0),
           coalesce(sum(net.rho * rho_times) FILTER (WHERE c.reused_from IS NULL), 0),
           coalesce(sum(net.delta * delta_times) FILTER (WHERE c.reused_from IS NULL), 0)
    FROM pgveil.ledger c LEFT JOIN pgveil.ledger s ON s.settles = c.id LEFT JOIN renewals ON name = c.analyst,
         LATERAL (SELECT c.rho + coalesce(s.rho, 0), c.delta + coalesce(s.delta, 0)) AS net (rho, delta),
         pgveil._spans(c, months)
    WHERE c.settles IS NULL AND months IS NOT NULL GROUP BY 1, 2, 3;
END $$;

-- For when the periods, or the rows that they hold, have changed.
CREATE OR REPLACE FUNCTION pgveil._recount_spans() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._lock_spend();
    DELETE FROM pgveil._span_spend;
    INSERT INTO pgveil._span_spend SELECT * FROM pgveil._spans_of_ledger();
END $$;

-- The most that any of these periods has spent: of the cap or, given an analyst, of their budget since `renewed`.
CREATE OR REPLACE FUNCTION pgveil._fullest(
    periods daterange, spender text DEFAULT NULL, renewed timestamptz DEFAULT NULL, of_kind text DEFAULT NULL,
    OUT rho numeric, OUT delta numeric
) STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    SELECT coalesce(max(level.rho), 0), coalesce(max(level.delta), 0) INTO rho, delta
    FROM (SELECT sum(sum(sign * CASE WHEN spender IS NULL THEN s.cap_rho ELSE s.rho END)) OVER by_day AS rho,
                 sum(sum(sign * s.cap_delta)) OVER by_day AS delta
          FROM pgveil._span_spend s,
               LATERAL (VALUES (coalesce(lower(span * periods), '-infinity'), 1),
                               (coalesce(upper(span * periods), 'infinity'), -1)) AS edge (day, sign)
          WHERE span && periods AND (spender IS NULL OR analyst = spender AND charged_at >= renewed)
            AND kind = coalesce(of_kind, kind)
          GROUP BY day WINDOW by_day AS (ORDER BY day)) AS level;
END $$;

-- Requires: the lock on the configuration, and that the table's time column is about to change.
CREATE OR REPLACE FUNCTION pgveil._retime(target regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    changed text[];
    last_charge bigint;
BEGIN
    WITH RECURSIVE above (relation, ancestor) AS (
        SELECT relation, relation FROM pgveil._declarations
        UNION SELECT a.relation, d.parent FROM above a JOIN pgveil._declarations d ON d.relation = a.ancestor
        WHERE d.parent IS NOT NULL
    ), timed AS (
        SELECT relation FROM pgveil._declarations WHERE time_column IS NOT NULL
    ), tops AS (
        -- A timed table's rows may stay when their period is removed, once it has another below it.
        SELECT ancestor FROM above own WHERE relation = target AND (ancestor = target OR ancestor IN (TABLE timed) AND NOT EXISTS (
            SELECT FROM above JOIN timed USING (relation) WHERE ancestor = own.ancestor AND relation <> ancestor))
    )
    SELECT array_agg(DISTINCT spelt) INTO changed
    FROM above JOIN tops USING (ancestor) JOIN pgveil._names n USING (relation),
         unnest(ARRAY[n.schema || '.' || n.name, last_schema || '.' || last_name]) AS spelt;
    PERFORM pgveil._lock_spend() WHERE pgveil._budget_months() IS NOT NULL;  -- Or a charge could slip in before the commit.
    SELECT max(id) INTO last_charge FROM pgveil.ledger WHERE periods IS NOT NULL AND tables && changed;
    IF last_charge IS NOT NULL THEN
        INSERT INTO pgveil._retimed VALUES (changed, (pgveil._lock_spend()).charges);
        PERFORM pgveil._recount_spans();
        IF pgveil._budget_months() IS NOT NULL THEN
            RAISE WARNING 'the rows of % change their periods, so earlier statements on them now count for every period so far', target
                USING HINT = 'pgveil.settings and pgveil.budgets show what is spent.';
        END IF;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._months_in(value text) RETURNS int IMMUTABLE STRICT LANGUAGE plpgsql AS $$
DECLARE
    months int;
BEGIN
    BEGIN
        -- As text, because '1 month' = '30 days'.
        SELECT each INTO months FROM unnest('{1, 2, 3, 4, 6, 12}'::int[]) AS each
        WHERE make_interval(months => each)::text = value::interval::text;
    EXCEPTION WHEN data_exception THEN
        months := NULL;
    END;
    IF months IS NULL AND lower(value) <> 'off' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'budget_period must be whole months that divide a year, or off',
            HINT = 'Give 1, 2, 3, 4 or 6 months, or 1 year. For example: ''1 month''.';
    END IF;
    RETURN months;
END $$;

CREATE OR REPLACE FUNCTION pgveil._set_budget_period(value text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    config pgveil._config := pgveil._lock_config();
    months int := pgveil._months_in(value);
    settings record;
BEGIN
    IF months IS NOT DISTINCT FROM config.budget_months THEN
        RETURN;
    END IF;
    UPDATE pgveil._config SET budget_months = months;
    PERFORM pgveil._recount_spans();
    SELECT * INTO settings FROM pgveil.settings;
    IF months IS NULL THEN
        RAISE NOTICE 'budgets are for the whole person again, who has lost epsilon % of %',
            round(settings.lifetime_epsilon, 2), config.total_epsilon;
        RETURN;
    END IF;
    RAISE WARNING USING
        MESSAGE = format(
            'budgets now protect one person''s rows in %s, which is weaker than protecting the person. '
            'Someone who is there for three years can lose epsilon %s to an analyst with a budget of 4 '
            '(%s in one year), and %s to all analysts (%s in one year), where the cap was %s',
            CASE months WHEN 1 THEN 'one month' ELSE months || ' months' END,
            pgveil._over_periods(4, 36 / months), pgveil._over_periods(4, 12 / months),
            pgveil._over_periods(config.total_epsilon, 36 / months), pgveil._over_periods(config.total_epsilon, 12 / months),
            config.total_epsilon),
        DETAIL = format('Earlier spend stays: the fullest period has used epsilon %s of the cap.', round(settings.fullest_epsilon, 2)),
        HINT = CASE WHEN EXISTS (SELECT FROM pgveil._declarations WHERE time_column IS NOT NULL)
                    THEN 'lifetime_epsilon, in pgveil.settings and pgveil.budgets, is the loss of someone who was there throughout.'
                    ELSE 'No table has a time yet, so every statement is charged to every period. Call pgveil.set_time.' END;
END $$;

-- The epsilon of so many budgets together.
CREATE OR REPLACE FUNCTION pgveil._over_periods(epsilon numeric, periods int) RETURNS numeric STABLE LANGUAGE sql
RETURN (SELECT trim_scale(round(pgveil.epsilon(periods * pgveil.rho(epsilon, delta), delta), 1)) FROM pgveil._config);
