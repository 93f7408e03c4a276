-- Telling a table of people's details from a lookup table, so that it is not made public by mistake.
--
-- The catalog seldom tells, so rows are counted. That happens only in a steward's call, and the verdict is stored:
-- what analysts are served never follows the data.

-- The steps from a table to the person. `person` is a column of `population`, or NULL if each row is a person.
CREATE TYPE pgveil._route AS (relation regclass, path pgveil._link[], population regclass, person text);

-- The keys, read backward, that point at these public tables or at undeclared and public ones on the way to them.
CREATE OR REPLACE FUNCTION pgveil._keys_toward(targets regclass[]) RETURNS pgveil._link[]
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    WITH RECURSIVE keys AS MATERIALIZED (
        SELECT DISTINCT relation, parent FROM pgveil._references
        WHERE relation <> parent
          AND parent NOT IN (SELECT relation FROM pgveil._declarations WHERE private OR about = 'nobody')
    ), on_the_way AS (
        SELECT * FROM keys WHERE parent = ANY (targets)
        UNION SELECT keys.* FROM on_the_way JOIN keys ON keys.parent = on_the_way.relation
    )
    SELECT coalesce(array_agg(pgveil._backward(link)), '{}')
    FROM pgveil._links(ARRAY(SELECT relation FROM on_the_way)) AS link
    WHERE (link.relation, link.parent) IN (TABLE on_the_way)
$$;

-- The routes of private tables, and the shortest of each undeclared table that leads to one.
CREATE OR REPLACE FUNCTION pgveil._routes_to_people() RETURNS SETOF pgveil._route
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    WITH RECURSIVE keys AS MATERIALIZED (
        SELECT link FROM pgveil._links(ARRAY(TABLE pgveil._personal EXCEPT SELECT relation FROM pgveil._declarations)) link
        WHERE pgveil._role(link) IS NULL
          AND link.parent NOT IN (SELECT relation FROM pgveil._declarations WHERE kind = 'details')
    ), routes AS (
        SELECT relation, path, population, person FROM pgveil._resolve() WHERE population IS NOT NULL
        UNION ALL
        SELECT DISTINCT ON ((link).relation) (link).relation, link || path, population, person
        FROM routes JOIN keys ON (link).parent = routes.relation
        WHERE (link).relation NOT IN (SELECT step.relation FROM unnest(path) AS step)
    )
    SELECT DISTINCT ON (relation) * FROM routes ORDER BY relation, cardinality(path)
$$;

-- SQL that counts pairs of a row and a person who points at it, and the rows and the people in those pairs.
-- It reads at most $1 joined rows.
CREATE OR REPLACE FUNCTION pgveil._count_pointers(route pgveil._route) RETURNS text STABLE LANGUAGE sql AS $$
    SELECT format(
        'SELECT count(*), count(DISTINCT place), count(DISTINCT person) '
        'FROM (SELECT DISTINCT * FROM (SELECT (t0.tableoid, t0.ctid), %s FROM %s t0 %s LIMIT $1) AS joined (place, person) '
              'WHERE person IS NOT NULL) AS pairs',
        CASE WHEN route.person IS NULL THEN format('(t%1$s.tableoid, t%1$s.ctid)', count(*))
             ELSE format('t%s.%I', count(*), route.person) END,
        route.relation,
        string_agg(format('JOIN %s t%s ON %s', (route.path[step]).parent, step,
                          pgveil._link_condition(route.path[step], 't' || step - 1, 't' || step)), ' ' ORDER BY step))
    FROM generate_subscripts(route.path, 1) AS step
$$;

-- Reads as the reader, like `_report_ownerless`.
CREATE OR REPLACE FUNCTION pgveil._has_a_row_per_person(reader text, relation regclass, counting text) RETURNS boolean
SET role = 'none' SET row_security = off LANGUAGE plpgsql AS $$
DECLARE
    total bigint;
    most bigint;
    pairs bigint;
    used bigint;
    people bigint;
BEGIN
    PERFORM set_config('role', reader, true);
    EXECUTE format('SELECT count(*) FROM %s', relation) INTO total;
    IF total < 30 THEN
        RETURN false;
    END IF;
    -- The first few rows of a large table are enough to clear most lookup tables.
    FOREACH most IN ARRAY ARRAY[4 * total, NULL] LOOP
        EXECUTE counting INTO pairs, used, people USING most;
        IF pairs > 3 * total THEN
            RETURN false;
        END IF;
    END LOOP;
    -- Rows are hardly shared. People who picked a fifth of a list at random would already share more.
    RETURN used >= 30 AND used >= 0.2 * total AND pairs <= 1.1 * used
        -- Or they are shared as by households: people have a row or two, and a row has up to three people.
        OR used >= 100 AND used >= 0.5 * total AND pairs <= 3 * used AND pairs <= 2 * people;
END $$;

CREATE OR REPLACE FUNCTION pgveil._is_one_to_one(step pgveil._link) RETURNS boolean
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN EXISTS (SELECT FROM pgveil._unique_keys WHERE relation = step.parent AND columns <@ step.referenced);

-- The caller must undo this.
CREATE OR REPLACE FUNCTION pgveil._lend_to_reader(relations regclass[]) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
    SELECT pgveil._let_reader_in(ARRAY(SELECT relation FROM unnest(relations) AS relation
                                       WHERE (pgveil._obstacle(relation)).problem IS NULL))
$$;

CREATE OR REPLACE FUNCTION pgveil._looks_like_details(route pgveil._route) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    verdict boolean;
BEGIN
    IF pgveil._is_one_to_one(route.path[1]) THEN
        RETURN true;
    END IF;
    PERFORM pgveil._lend_to_reader(ARRAY(SELECT step.relation FROM unnest(route.path) AS step));
    verdict := pgveil._has_a_row_per_person((SELECT reader FROM pgveil.settings), route.relation,
                                            pgveil._count_pointers(route));
    RAISE SQLSTATE 'PV000';  -- Undoes the block.
EXCEPTION
    WHEN SQLSTATE 'PV000' THEN
        RETURN verdict;
    WHEN insufficient_privilege THEN
        RAISE WARNING 'pgveil cannot tell whether % holds the details of the people who point at it: %',
            route.relation, SQLERRM USING HINT = 'If it does, keep it and the tables that it points at undeclared.';
        RETURN false;
END $$;

CREATE OR REPLACE FUNCTION pgveil._details_hint(step pgveil._link) RETURNS text
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN format('If its rows are about those people, %scall pgveil.protect_details(%L, via => %L). '
              'If they are about nobody, call pgveil.expose(%2$L, about_nobody => true).',
              CASE WHEN step.parent NOT IN (SELECT relation FROM pgveil._declarations WHERE private)
                   THEN format('make %s private first, and then ', step.parent) END,
              step.relation, pgveil._link_label(pgveil._backward(step)));

-- Those of `targets` that look like people's details. Details may point at further details.
CREATE OR REPLACE FUNCTION pgveil._find_details(targets regclass[]) RETURNS TABLE (relation regclass, finding text, hint text)
LANGUAGE plpgsql AS $$
DECLARE
    steps pgveil._link[] := pgveil._keys_toward(targets);
    pending pgveil._route[] := ARRAY(SELECT r FROM pgveil._routes_to_people() r WHERE steps <> '{}');
    seen regclass[] := '{}';
    route pgveil._route;
    longer pgveil._route;
    step pgveil._link;
BEGIN
    WHILE pending <> '{}' LOOP
        route := pending[1];
        pending := pending[2:];
        FOR step IN SELECT * FROM unnest(steps) WHERE parent = route.relation LOOP
            longer := (step.relation, step || route.path, route.population, route.person);
            CONTINUE WHEN step.relation = ANY (seen);
            CONTINUE WHEN NOT pgveil._looks_like_details(longer);
            seen := seen || step.relation;
            pending := pending || longer;
            CONTINUE WHEN step.relation <> ALL (targets);
            relation := step.relation;
            finding := format('it has about one row for each person who points at it, through %s (%s)',
                              step.parent, array_to_string(step.referenced, ', '));
            hint := pgveil._details_hint(step);
            RETURN NEXT;
        END LOOP;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_not_details(target regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    details record;
BEGIN
    FOR details IN SELECT * FROM pgveil._find_details(ARRAY[target]) LOOP
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s looks like people''s own details: %s', target, details.finding), HINT = details.hint;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgveil._unjudged() RETURNS regclass[]
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN ARRAY(SELECT relation FROM pgveil._declarations WHERE kind = 'public' AND about IS NULL AND NOT rebuilt);

CREATE OR REPLACE FUNCTION pgveil._mark_as_details(target regclass) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
AS $$ UPDATE pgveil._declarations SET about = 'people' WHERE relation = target AND kind = 'public' $$;

-- For tables that were exposed before it was known who points at them.
CREATE OR REPLACE FUNCTION pgveil._close_details() RETURNS void SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    details record;
BEGIN
    FOR details IN SELECT * FROM pgveil._find_details(pgveil._unjudged()) LOOP
        PERFORM pgveil._mark_as_details(details.relation);
        RAISE WARNING '% was public and is now closed, as it looks like people''s own details: %',
            details.relation, details.finding USING HINT = details.hint;
    END LOOP;
END $$;
