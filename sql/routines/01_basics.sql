-- The functions that the tables' own definitions call, so this file alone is installed before the migrations.
-- `_config.rho_limit` stores a result of `rho`, and an index stores those of `_digest`. Whoever changes what either
-- returns must add a migration that computes them again.
--
-- In every file, a name that starts with an underscore is internal.

CREATE OR REPLACE FUNCTION pgveil._now() RETURNS timestamptz STABLE LANGUAGE sql RETURN statement_timestamp();

-- Hashed, since a long list of tables would not fit in an index.
CREATE OR REPLACE FUNCTION pgveil._digest(names text[]) RETURNS bytea IMMUTABLE LANGUAGE sql
RETURN sha256(convert_to(names::text, 'UTF8'));

-- Between (epsilon, delta) and zCDP's rho (Canonne, Kamath and Steinke 2020).
--
-- Half of delta pays for the conversion. With L = ln(2 / delta) and the Renyi order 1 + t, every t > 0 gives
--
--     epsilon = rho (1 + t) + (L - ln(1 + t)) / t - ln(1 + 1/t)
--
-- and the best t has rho t^2 = L - ln(1 + t). Both functions search for it and then use the line above,
-- so a search that ends early errs on the safe side.

-- ln(1 + x), accurate for tiny x too.
CREATE OR REPLACE FUNCTION pgveil._log1p(x float8) RETURNS float8 IMMUTABLE LANGUAGE sql
RETURN 2 * asinh(x / (2 * sqrt(1 + x)));

CREATE OR REPLACE FUNCTION pgveil._twelve_digits(x numeric) RETURNS numeric STABLE LANGUAGE sql
RETURN trim_scale(to_char(x, '9.99999999999EEEE')::numeric);

CREATE OR REPLACE FUNCTION pgveil._check_epsilon(epsilon numeric) RETURNS void IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    -- NaN sorts above every number.
    IF (epsilon > 0 AND epsilon <= 1e100) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'epsilon must be above 0 and at most 1e100',
            HINT = 'Budgets between 1 and 10 are usual.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_delta(delta numeric) RETURNS void IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    IF (delta >= 1e-100 AND delta < 1) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'delta must be at least 1e-100 and below 1',
            HINT = 'Keep it well under one over the number of people. The default is 1e-6.';
    END IF;
END $$;

-- The cost of a statement that is (epsilon, delta)-DP taken alone. Twelve digits, never above the true value.
CREATE OR REPLACE FUNCTION pgveil.rho(epsilon numeric, delta numeric) RETURNS numeric
IMMUTABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    target float8;
    l float8;
    low float8 := 1e-60;
    high float8 := 1e101;
    t float8;
BEGIN
    PERFORM pgveil._check_epsilon(epsilon), pgveil._check_delta(delta);
    target := trunc(epsilon, 200);
    l := ln(2 / delta::float8);
    FOR step IN 1..36 LOOP
        t := sqrt(low * high);
        IF (l - pgveil._log1p(t)) * (1 + 2 * t) / (t * t) - pgveil._log1p(1 / t) > target THEN
            low := t;
        ELSE
            high := t;
        END IF;
    END LOOP;
    -- The last factor outweighs both the float error and the rounding.
    RETURN pgveil._twelve_digits(
        ((target - (l - pgveil._log1p(t)) / t + pgveil._log1p(1 / t)) / (1 + t) * (1 - 1e-11))::numeric);
END $$;

-- The inverse, for display: six digits, rounded up.
CREATE OR REPLACE FUNCTION pgveil.epsilon(rho numeric, delta numeric) RETURNS numeric
IMMUTABLE STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    cost float8 := rho;
    l float8 := ln(2 / delta::float8);
    t float8;
    step float8;
    epsilon float8;
    places int;
BEGIN
    IF cost = 0 THEN
        RETURN 0;
    END IF;
    -- Newton's method on ln t, in which the equation is convex. So from above it comes straight down, in a few steps.
    t := least(sqrt(l / cost), exp(l));
    LOOP
        step := (cost * t * t + pgveil._log1p(t) - l) / (2 * cost * t * t + t / (1 + t));
        t := t * exp(-step);
        EXIT WHEN (step > 1e-7::float8 AND step < 'Infinity') IS NOT TRUE;
    END LOOP;
    epsilon := (cost * (1 + t) + (l - pgveil._log1p(t)) / t - pgveil._log1p(1 / t)) * (1 + 1e-13::float8);
    IF epsilon <= 0 THEN
        RETURN 0;
    END IF;
    places := 5 - floor(log(epsilon));
    RETURN trim_scale((ceil(epsilon * 10::float8 ^ places) || 'e' || -places)::numeric);
END $$;

-- A dump has grants to our roles, but not the roles, which belong to the cluster. A check on `_config` calls this,
-- so that a restore makes them as it loads that row, which is before it grants. It never fails the row.
CREATE OR REPLACE FUNCTION pgveil._bring_roles(reader text) RETURNS boolean SET search_path = pg_catalog, pg_temp
LANGUAGE plpgsql AS $$
DECLARE
    owner name := (SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = 'pgveil');
    administrator text := '';
    missing text;
BEGIN
    -- From version 16 on, only a role's administrator can grant it, as `pgveil init` must.
    IF owner <> current_user AND current_setting('server_version_num')::int >= 160000 THEN
        administrator := format('ADMIN %I', owner);
    END IF;
    FOR missing IN SELECT name FROM unnest(ARRAY['pgveil_admin', 'pgveil_proxy', reader]) AS name
                   WHERE name ~ '^pgveil_' AND NOT EXISTS (SELECT FROM pg_roles WHERE rolname = name) LOOP
        BEGIN
            EXECUTE format('CREATE ROLE %I NOLOGIN NOINHERIT %s', missing, administrator);
        EXCEPTION WHEN insufficient_privilege OR duplicate_object OR unique_violation THEN
            NULL;  -- `pgveil init` says what is needed.
        END;
    END LOOP;
    RETURN true;
END $$;
