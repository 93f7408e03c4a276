-- The steward's functions for analysts and settings.
--
-- They take epsilon as float8, to which integers, numerics and a driver's floats all cast by themselves.

-- Stewards change things one at a time.
CREATE OR REPLACE FUNCTION pgveil._lock_config() RETURNS pgveil._config LANGUAGE sql
AS 'SELECT * FROM pgveil._config FOR UPDATE';

CREATE OR REPLACE FUNCTION pgveil._check_analyst(name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._lock_config();
    IF NOT EXISTS (SELECT FROM pgveil._accounts WHERE analyst = name) THEN
        RAISE undefined_object USING
            MESSAGE = format('analyst "%s" does not exist', name), HINT = 'pgveil.budgets lists the analysts.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil.set_password(name text, password text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._check_analyst(name);
    UPDATE pgveil._analysts a SET verifier = pgveil._verifier(password) WHERE a.name = set_password.name;
END $$;

-- A new schedule starts now, and takes over what the running period has spent. NULL: never renews.
CREATE OR REPLACE FUNCTION pgveil.set_budget(name text, epsilon float8, renews interval) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    -- The parts of an interval have signs of their own.
    IF renews NOT BETWEEN '1 second' AND '100 years' OR date_trunc('month', renews) < '0'
        OR extract(day FROM renews) < 0 OR renews < date_trunc('day', renews)
    THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'renews must be between 1 second and 100 years, with no negative part',
            HINT = 'For example renews => ''30 days'', or NULL for a budget that never renews.';
    END IF;
    PERFORM pgveil._check_analyst(name), pgveil._check_epsilon(epsilon::numeric);
    UPDATE pgveil._analysts a SET epsilon_limit = epsilon, rho_limit = pgveil.rho(epsilon::numeric, c.delta)
    FROM pgveil._config c WHERE a.name = set_budget.name;
    UPDATE pgveil._analysts a
    SET renews = set_budget.renews, renews_from = pgveil._now(), renewed_earlier = pgveil._period_start(a)
    -- As text, because '1 month' = '30 days'.
    WHERE a.name = set_budget.name AND a.renews::text IS DISTINCT FROM set_budget.renews::text;
    PERFORM pgveil._check_cap(is_reserving => reserved) FROM pgveil._analysts a WHERE a.name = set_budget.name;
END $$;

CREATE OR REPLACE FUNCTION pgveil.set_budget(name text, epsilon float8) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN pgveil.set_budget(name, epsilon, (SELECT renews FROM pgveil._analysts a WHERE a.name = set_budget.name));

CREATE OR REPLACE FUNCTION pgveil.create_analyst(name text, password text, epsilon float8 DEFAULT 4, renews interval DEFAULT NULL)
RETURNS void SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    -- Each analyst becomes a role on the proxy's own PostgreSQL.
    IF (length(convert_to(name, 'UTF8')) BETWEEN 1 AND 63 AND name !~ '^(pg_|pgveil_|public$|none$)') IS NOT TRUE THEN
        RAISE invalid_name USING
            MESSAGE = format('%L cannot be the name of an analyst', name),
            HINT = 'A name has 1 to 63 bytes, does not start with pg_ or pgveil_, and is not public or none.';
    END IF;
    PERFORM pgveil._lock_config();
    INSERT INTO pgveil._analysts AS a (name, verifier, epsilon_limit, rho_limit)
    VALUES (create_analyst.name, pgveil._verifier(password), 0, 0)
    ON CONFLICT ON CONSTRAINT _analysts_pkey DO UPDATE SET verifier = excluded.verifier WHERE a.verifier IS NULL;
    IF NOT FOUND THEN
        RAISE duplicate_object USING
            MESSAGE = format('analyst "%s" already exists', name),
            HINT = 'Use pgveil.set_password or pgveil.set_budget.';
    END IF;
    PERFORM pgveil.set_budget(name, epsilon, renews);
END $$;

CREATE OR REPLACE FUNCTION pgveil.drop_analyst(name text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._check_analyst(name);
    UPDATE pgveil._analysts a
    SET verifier = NULL, expires = DEFAULT, suspended = DEFAULT, reserved = DEFAULT, default_epsilon = DEFAULT,
        max_epsilon = DEFAULT, refresh = DEFAULT, round_times = DEFAULT, rough_figures = DEFAULT, shares = DEFAULT,
        target_error = DEFAULT
    WHERE a.name = drop_analyst.name;
END $$;

-- Of a statement. It is LEAST_EPSILON in model/policy.py.
CREATE OR REPLACE FUNCTION pgveil._least_epsilon() RETURNS numeric IMMUTABLE LANGUAGE sql RETURN 0.05;

CREATE OR REPLACE FUNCTION pgveil._check_statement_epsilon(setting text, epsilon numeric) RETURNS void
IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    IF (epsilon BETWEEN pgveil._least_epsilon() AND 1e100) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s must be from %s to 1e100', setting, pgveil._least_epsilon()),
            HINT = 'It is for one statement. 0.5 is usual.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_refresh(refresh interval) RETURNS void IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    IF (refresh BETWEEN '1 second' AND '3650 days' AND date_trunc('month', refresh) = '0') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'refresh must be from 1 second to 3650 days, without months or years',
            HINT = 'For example ''1 hour'', ''1 day'' or ''30 days''.';
    END IF;
END $$;

-- NULL for text that is no number, which then fails its setting's own check.
CREATE OR REPLACE FUNCTION pgveil._number(value text) RETURNS numeric IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN value ~* '^ *[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)(e[-+]?[0-9]{1,3})? *$'
                THEN trim_scale(value::numeric) END;
END $$;

-- In the spelling that SHOW gives.
CREATE OR REPLACE FUNCTION pgveil._target_error(value text) RETURNS text IMMUTABLE STRICT LANGUAGE plpgsql AS $$
DECLARE
    number numeric := trim_scale(round(pgveil._number(value), 12));
BEGIN
    IF (lower(value) = 'off' OR number >= 0 AND number < 1) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'target_error must be from 0 to below 1, or off',
            HINT = '0.05 is a margin of 5%. NULL restores the built-in target.';
    END IF;
    RETURN coalesce(number::text, 'off');
END $$;

CREATE OR REPLACE FUNCTION pgveil.configure_analyst(name text, setting text, value text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    a pgveil._analysts;
BEGIN
    PERFORM pgveil._check_analyst(name);
    SELECT * INTO a FROM pgveil._analysts old WHERE old.name = configure_analyst.name;
    IF value IS NULL AND setting NOT IN ('expires', 'max_epsilon', 'target_error') THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s cannot be NULL', setting), HINT = 'Only expires, max_epsilon and target_error can.';
    END IF;
    CASE setting
    WHEN 'expires' THEN
        a.expires := nullif(greatest(value::timestamptz, CASE WHEN value IS NOT NULL THEN to_timestamp(0) END), 'infinity');
    WHEN 'suspended' THEN a.suspended := value;
    WHEN 'reserved' THEN a.reserved := value;
    WHEN 'round_times' THEN a.round_times := value;
    WHEN 'rough_figures' THEN
        a.rough_figures := lower(value);
        IF a.rough_figures NOT IN ('hide', 'show') THEN
            RAISE invalid_parameter_value USING
                MESSAGE = 'rough_figures must be hide or show', HINT = 'With hide, a figure that is mostly noise is NULL.';
        END IF;
    WHEN 'target_error' THEN a.target_error := pgveil._target_error(value);
    WHEN 'refresh' THEN
        a.refresh := value;
        PERFORM pgveil._check_refresh(a.refresh);
    WHEN 'default_epsilon' THEN
        a.default_epsilon := value;
        PERFORM pgveil._check_statement_epsilon(setting, a.default_epsilon);
        IF a.default_epsilon > a.max_epsilon THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('default_epsilon cannot be above max_epsilon, which is %s', a.max_epsilon),
                HINT = 'Raise max_epsilon first.';
        END IF;
    WHEN 'max_epsilon' THEN
        a.max_epsilon := value;
        IF value IS NOT NULL THEN  -- Under a WHERE, the planner would call the check all the same.
            PERFORM pgveil._check_statement_epsilon(setting, a.max_epsilon);
        END IF;
        a.default_epsilon := least(a.default_epsilon, a.max_epsilon);
    ELSE
        RAISE undefined_object USING
            MESSAGE = format('analysts have no setting called %L', setting),
            HINT = 'Theirs are expires, suspended, reserved, default_epsilon, max_epsilon, target_error, refresh, '
                   'round_times and rough_figures.';
    END CASE;
    UPDATE pgveil._analysts old
    SET (expires, suspended, reserved, round_times, refresh, default_epsilon, max_epsilon, rough_figures, target_error)
        = (a.expires, a.suspended, a.reserved, a.round_times, a.refresh, a.default_epsilon, a.max_epsilon, a.rough_figures,
           a.target_error)
    WHERE old.name = a.name;
    PERFORM pgveil._check_cap(is_reserving => a.reserved) WHERE setting IN ('expires', 'reserved');
END $$;

CREATE OR REPLACE FUNCTION pgveil.configure_analyst(name text, setting text, value float8) RETURNS void LANGUAGE sql
RETURN pgveil.configure_analyst(name, setting, value::numeric::text);

CREATE OR REPLACE FUNCTION pgveil.configure_analyst(name text, setting text, value boolean) RETURNS void LANGUAGE sql
RETURN pgveil.configure_analyst(name, setting, value::text);

CREATE OR REPLACE FUNCTION pgveil._set_delta(wanted numeric) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    config pgveil._config := pgveil._lock_config();
    spent pgveil._total_spend;
BEGIN
    PERFORM pgveil._check_delta(wanted);
    SELECT * INTO spent FROM pgveil._total_spend FOR UPDATE;
    IF config.budget_months IS NOT NULL THEN
        SELECT rho, delta INTO spent.rho, spent.delta FROM pgveil._fullest('(,)');
    END IF;
    IF wanted * 0.5 <= spent.delta THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'that delta is too small for what is already spent',
            HINT = format('Thresholds get half of delta, so it must be above %s.', (2 * spent.delta)::float8);
    ELSIF wanted < config.delta AND pgveil.rho(config.total_epsilon, wanted) < spent.rho THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'that delta is too small for what is already spent',
            HINT = format('Raise total_epsilon to %s first.', pgveil.epsilon(spent.rho, wanted));
    END IF;
    UPDATE pgveil._config SET delta = wanted;
    UPDATE pgveil._analysts SET rho_limit = pgveil.rho(epsilon_limit, wanted);
END $$;

CREATE OR REPLACE FUNCTION pgveil._store_size(value text) RETURNS bigint IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
    bytes bigint := CASE WHEN value ~* '^ *[0-9]+([.][0-9]+)? *(bytes|[kmgt]b)? *$' THEN pg_size_bytes(value) END;
BEGIN
    IF (bytes >= 1048576) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'store_size must be a size of at least 1MB', HINT = 'For example ''500MB''. The default is 1GB.';
    END IF;
    RETURN bytes;
END $$;

CREATE OR REPLACE FUNCTION pgveil.configure(name text, value text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    number numeric := pgveil._number(value);
BEGIN
    CASE name
    WHEN 'min_group_size' THEN
        IF (number BETWEEN 1 AND 1e9 AND number = trunc(number)) IS NOT TRUE THEN
            RAISE invalid_parameter_value USING
                MESSAGE = 'min_group_size must be a whole number from 1 to 1000000000',
                HINT = 'It counts people. The default is 5.';
        END IF;
        UPDATE pgveil._config SET min_group_size = number;
    WHEN 'total_epsilon' THEN
        PERFORM pgveil._check_epsilon(number);
        UPDATE pgveil._config SET total_epsilon = number;
        PERFORM pgveil._check_cap(is_reserving => false);
    WHEN 'delta' THEN
        PERFORM pgveil._set_delta(number);
    WHEN 'budget_period' THEN
        PERFORM pgveil._set_budget_period(value);
    WHEN 'store_size' THEN
        UPDATE pgveil._config SET store_size = pgveil._store_size(value);
    ELSE
        RAISE undefined_object USING
            MESSAGE = format('there is no setting called %L', name),
            HINT = 'The settings are min_group_size, total_epsilon, delta, budget_period and store_size.';
    END CASE;
END $$;

CREATE OR REPLACE FUNCTION pgveil.configure(name text, value float8) RETURNS void LANGUAGE sql
RETURN pgveil.configure(name, value::numeric::text);
