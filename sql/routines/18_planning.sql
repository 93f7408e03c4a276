-- Sizing budgets: what the cap must hold, what a dashboard needs, and shares by kind of query.

-- The epsilon of three digits that buys at least `rho`.
CREATE OR REPLACE FUNCTION pgveil._epsilon_for(rho numeric) RETURNS numeric STABLE LANGUAGE sql AS $$
SELECT trim_scale(trunc(least_epsilon * 1.000001, places) + ('1e' || -places)::numeric)
FROM pgveil._config, greatest(pgveil.epsilon(rho, delta), 1e-3) AS least_epsilon,
     CAST(2 - floor(log(least_epsilon)) AS int) AS places
$$;

-- Refuses reservations that the cap cannot hold, and warns of other budgets that it cannot.
CREATE OR REPLACE FUNCTION pgveil._check_cap(is_reserving boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    cap pgveil.settings;
    reserved numeric := pgveil._rho_reserved();
    promised numeric := (SELECT sum(pgveil._rho_promised(a, coalesce(a.expires, pgveil._now() + '1 year')))
                         FROM pgveil._analysts a);
    remedy text := 'SELECT pgveil.configure(''total_epsilon'', %s) would hold them%s.';
BEGIN
    SELECT * INTO cap FROM pgveil.settings;
    IF is_reserving AND reserved > greatest(0, cap.rho_limit - cap.rho_spent) THEN
        RAISE configuration_limit_exceeded USING
            MESSAGE = format('total_epsilon = %s cannot hold the reserved budgets', cap.total_epsilon),
            HINT = format(remedy, pgveil._epsilon_for(cap.rho_spent + reserved), '');
    ELSIF promised > greatest(0, cap.rho_limit - cap.rho_spent) THEN
        RAISE WARNING USING
            MESSAGE = format('the analysts'' budgets need total_epsilon = %s, and it is %s: some may be refused early',
                             pgveil._epsilon_for(cap.rho_spent + promised), cap.total_epsilon),
            HINT = format(remedy, pgveil._epsilon_for(cap.rho_spent + promised),
                          ', with their renewals until they expire, or for a year');
    END IF;
END $$;

-- The z beyond which the normal distribution has the small probability p.
CREATE OR REPLACE FUNCTION pgveil._normal_tail(p float8) RETURNS float8 IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
    z float8 := sqrt(-2 * ln(p));
BEGIN
    FOR step IN 1..4 LOOP
        z := sqrt(-2 * ln(p * sqrt(2 * pi()) * (z + 1 / z)));
    END LOOP;
    RETURN z;
END $$;

CREATE OR REPLACE FUNCTION pgveil._has_times() RETURNS boolean STABLE LANGUAGE sql
RETURN EXISTS (SELECT FROM pgveil._declarations WHERE time_column IS NOT NULL);

-- How many loads of a dashboard one budget pays for. The days can start and end inside a refresh period.
-- A budget period pays for its own, and four times for the two at each edge, which may read its neighbour too.
CREATE OR REPLACE FUNCTION pgveil._loads(refresh interval, days int) RETURNS numeric STABLE LANGUAGE sql
RETURN (SELECT CASE WHEN months IS NULL OR NOT pgveil._has_times() THEN ceil(days / refresh_days) + 1
                    ELSE ceil(least(days, 31 * months) / refresh_days) + 14 * ceil(1 / refresh_days) END
        FROM pgveil._budget_months() AS months, LATERAL (SELECT extract(epoch FROM refresh) / 86400) AS _ (refresh_days));

-- What it takes for each analyst to keep a dashboard fresh, on top of what the database has spent, if every
-- statement spends all of `epsilon`. The `likely` budgets go by what the ledger's latest statements cost.
CREATE OR REPLACE FUNCTION pgveil._plan_budgets(analysts int, charts int, refresh interval, days int, epsilon float8,
                                                same_charts boolean)
RETURNS TABLE (statements bigint, analyst_epsilon numeric, total_epsilon numeric, count_noise numeric, least_group bigint,
               likely_analyst_epsilon numeric, likely_total_epsilon numeric)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    cap pgveil.settings;
    rho numeric;
    on_one_budget numeric;
    needed numeric;
    sigma float8;
    likely_part numeric;
BEGIN
    IF (analysts > 0 AND charts > 0 AND days > 0 AND same_charts IS NOT NULL) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'analysts, charts and days must be at least 1',
            HINT = 'For example: pgveil.plan(analysts => 3, charts => 12, refresh => ''1 day'', days => 365).';
    END IF;
    PERFORM pgveil._check_refresh(refresh), pgveil._check_statement_epsilon('epsilon', epsilon::numeric);
    SELECT * INTO cap FROM pgveil.settings;
    rho := pgveil.rho(epsilon::numeric, cap.delta);
    statements := charts * (ceil(days * 86400.0 / extract(epoch FROM refresh)) + 1);
    on_one_budget := charts * pgveil._loads(refresh, days);
    needed := rho * on_one_budget * CASE WHEN same_charts THEN 1 ELSE analysts END;
    analyst_epsilon := pgveil._epsilon_for(rho * on_one_budget);
    total_epsilon := pgveil._epsilon_for(cap.rho_spent + needed);
    count_noise := round(1 / sqrt(2 * rho), 1);
    -- As in accountant/mechanisms/selection.py, for a chart with two figures, keys that are not known and people who may be in many groups.
    sigma := 1 / sqrt(2 * rho * 0.42);
    least_group := ceil(cap.min_group_size + sigma * pgveil._normal_tail(
        ((cap.delta / 2 - cap.delta_spent) * rho / (2 * needed))::float8 / 100000 / 16));
    -- Half as much again, so that ceilings shrink little before the end.
    SELECT least(1, 1.5 * avg(least(1, latest.cost / rho))) INTO likely_part
    FROM (SELECT s.rho AS cost FROM pgveil.statements s WHERE kind <> 'recorded' ORDER BY id DESC LIMIT 1000) AS latest
    HAVING count(*) > 0;
    IF FOUND THEN
        likely_analyst_epsilon := pgveil._epsilon_for(likely_part * rho * on_one_budget);
        likely_total_epsilon := pgveil._epsilon_for(cap.rho_spent + likely_part * needed);
    END IF;
    RETURN NEXT;
END $$;

-- How many statements that each spend all of their ceiling a budget pays for, as `_ceiling` tapers it: first at `rho`,
-- then in proportion to what is left, and at last at the floor.
CREATE OR REPLACE FUNCTION pgveil._statements_in(rho_limit numeric, rho numeric) RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN (rho_limit + pgveil._taper_start(rho_limit, rho) * ln(rho / pgveil._taper_floor(rho))) / rho;

-- The tightest target at which charts of so many people cost at most `allowed` on average, and what the finest needs.
-- A sum has about 2.7 times the margin of a count of people. A chart spends about three quarters of what a sum needs.
CREATE OR REPLACE FUNCTION pgveil._target_within(allowed numeric, people float8, groups int[])
RETURNS TABLE (target_error numeric, most numeric, usual numeric) IMMUTABLE STRICT LANGUAGE sql AS $$
SELECT error, max(needed), avg(greatest(0.75 * needed, pgveil._least_cost(1))) AS usual
FROM generate_series(0.02, 0.33, 0.01) AS error, unnest(groups) AS in_chart,
     CAST((2.7 * 1.96 * in_chart / (error * people)) ^ 2 / 2 AS numeric) AS needed
GROUP BY error HAVING avg(greatest(0.75 * needed, pgveil._least_cost(1))) <= allowed ORDER BY error LIMIT 1
$$;

-- The settings with which a new analyst's `budget` lasts, even if every statement spends all that it may. Given
-- `people`, they count on the charts with few groups to spend less, and let the others spend more.
CREATE OR REPLACE FUNCTION pgveil._plan_settings(analysts int, charts int, wanted interval, days int, same_charts boolean,
                                                 budget float8, window_days int, people float8, groups int[])
RETURNS TABLE (default_epsilon numeric, first_epsilon numeric, target_error numeric, round_times boolean,
               refresh interval, lasts_days bigint)
STABLE ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    cap pgveil.settings;
    has_times boolean := pgveil._has_times();
    is_endless boolean := has_times AND pgveil._budget_months() IS NOT NULL;
    -- The first load reads the whole window, and each later one only what is new.
    first_loads int := CASE WHEN has_times THEN window_days ELSE 1 END;
    available numeric;
    rho numeric;
    room numeric;  -- For each chart, in statements.
    first_rho numeric;
    sized record;
BEGIN
    PERFORM pgveil._check_epsilon(budget::numeric);
    IF (window_days > 0) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'window_days must be at least 1', HINT = 'It is the number of days that a chart shows.';
    END IF;
    IF people < 1 OR people >= 'Infinity' OR (cardinality(groups) > 0 AND 0 < ALL (groups)) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'people and each of groups must be at least 1', HINT = 'For example: people => 7000, groups => ''{1,8}''.';
    END IF;
    SELECT * INTO cap FROM pgveil.settings;
    target_error := 0.05;
    available := greatest(0, least(pgveil.rho(budget::numeric, cap.delta),
                                   (cap.rho_limit - cap.rho_spent) / CASE WHEN same_charts THEN 1 ELSE analysts END));
    refresh := wanted;
    LOOP
        rho := available / charts / (pgveil._loads(refresh, days) + CASE WHEN is_endless THEN 4 ELSE first_loads END);
        SELECT * INTO sized FROM pgveil._target_within(rho, people, groups);
        IF FOUND THEN
            -- Twice, for the first days, which also learn the bounds, and for those on which the noise is unlucky.
            default_epsilon := coalesce(pgveil._largest_epsilon(greatest(rho, 2 * sized.most), cap.delta), pgveil._least_epsilon());
            SELECT sized.target_error, sized.usual, available / charts / sized.usual INTO target_error, rho, room;
            EXIT;
        END IF;
        default_epsilon := coalesce(pgveil._largest_epsilon(rho, cap.delta), pgveil._least_epsilon());
        rho := pgveil.rho(default_epsilon, cap.delta);
        -- The cap has no taper.
        room := least(pgveil._statements_in(pgveil.rho(budget::numeric, cap.delta), rho),
                      (cap.rho_limit - cap.rho_spent) / CASE WHEN same_charts THEN 1 ELSE analysts END / rho) / charts;
        EXIT WHEN room >= pgveil._loads(refresh, days) + 1 OR refresh >= make_interval(days => least(days, 3650));
        refresh := CASE WHEN refresh < '12 hours' THEN refresh * 2
                        ELSE make_interval(days => floor(extract(epoch FROM refresh) / 86400)::int + 1) END;
    END LOOP;
    -- It may take half of the room that is to spare. Under budget periods it reads several, so it costs four times.
    first_rho := rho * least(first_loads, 1 + (room - pgveil._loads(refresh, days)) / 2 / CASE WHEN is_endless THEN 4 ELSE 1 END);
    first_epsilon := greatest(default_epsilon, pgveil._largest_epsilon(greatest(0, first_rho), cap.delta));
    round_times := true;
    IF NOT is_endless OR room < pgveil._loads(refresh, days) THEN
        lasts_days := least(1e18, greatest(0, floor(room - pgveil.rho(first_epsilon, cap.delta) / rho))
                                  * extract(epoch FROM refresh) / 86400);
    END IF;
    RETURN NEXT;
END $$;

-- Both ways round: the budgets that statements of `epsilon` need, and the settings that `budget` allows.
CREATE OR REPLACE FUNCTION pgveil.plan(analysts int, charts int, refresh interval, days int, epsilon float8 DEFAULT 0.5,
                                       same_charts boolean DEFAULT false, budget float8 DEFAULT 4, window_days int DEFAULT 30,
                                       people float8 DEFAULT NULL, groups int[] DEFAULT '{1}')
RETURNS TABLE (statements bigint, analyst_epsilon numeric, total_epsilon numeric, count_noise numeric, least_group bigint,
               likely_analyst_epsilon numeric, likely_total_epsilon numeric,
               default_epsilon numeric, first_epsilon numeric, target_error numeric, round_times boolean,
               refresh interval, lasts_days bigint)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE sql AS $$
-- The first checks the arguments that both take.
SELECT * FROM pgveil._plan_budgets(analysts, charts, refresh, days, epsilon, same_charts) AS budgets,
     pgveil._plan_settings(CASE WHEN budgets.statements > 0 THEN analysts END, charts, refresh, days, same_charts,
                           budget, window_days, people, groups)
$$;

CREATE OR REPLACE FUNCTION pgveil._kinds() RETURNS text[]
IMMUTABLE LANGUAGE sql RETURN ARRAY['counts', 'sums', 'quantiles', 'vectors'];

-- Weights, which need not add up to 1. With none, the budget is undivided again.
CREATE OR REPLACE FUNCTION pgveil.set_shares(name text, counts float8 DEFAULT 0, sums float8 DEFAULT 0,
                                             quantiles float8 DEFAULT 0, vectors float8 DEFAULT 0) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    weights numeric[] := ARRAY[counts, sums, quantiles, vectors];
    total numeric := (SELECT sum(weight) FROM unnest(weights) AS weight);
BEGIN
    PERFORM pgveil._check_analyst(name);
    IF (0 <= ALL (weights) AND total < 'Infinity') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'shares must be finite and not negative',
            HINT = 'For example: pgveil.set_shares(''ana'', counts => 0.7, sums => 0.3).';
    END IF;
    UPDATE pgveil._analysts a
    SET shares = (SELECT jsonb_object_agg(kind, trim_scale(round(weight / total, 6)))
                  FROM unnest(pgveil._kinds(), weights) AS s (kind, weight) WHERE total > 0)
    WHERE a.name = set_shares.name;
END $$;

-- Each kind keeps what it has spent and a quarter of what it has not. The rest goes to the kinds in proportion to
-- how much of their share they have used.
CREATE OR REPLACE FUNCTION pgveil.rebalance(name text) RETURNS jsonb
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    account pgveil._accounts;
    weights float8[];
BEGIN
    PERFORM pgveil._check_analyst(name);
    SELECT * INTO account FROM pgveil._all_accounts() WHERE analyst = name;
    IF account.shares IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('the budget of analyst "%s" has no shares', name), HINT = 'Give it some with pgveil.set_shares.';
    END IF;
    WITH kinds AS (
        SELECT place, spent, greatest(0, share - spent) AS unused,
               CASE WHEN share > 0 THEN least(1, spent / share) ELSE 0 END AS demand
        FROM unnest(pgveil._kinds()) WITH ORDINALITY AS k (kind, place),
             CAST(account.shares -> kind AS numeric) AS share,
             coalesce((account.rho_by_kind -> kind)::numeric / account.rho_limit, 0) AS spent
    ), totals AS (
        SELECT sum(unused) AS all_unused, nullif(sum(demand), 0) AS all_demand FROM kinds
    )
    SELECT array_agg(spent + coalesce(unused / 4 + all_unused * 3 / 4 * demand / all_demand, unused) ORDER BY place)
    INTO weights FROM kinds, totals;
    PERFORM pgveil.set_shares(name, weights[1], weights[2], weights[3], weights[4]);
    RETURN (SELECT shares FROM pgveil._analysts a WHERE a.name = rebalance.name);
END $$;
