-- The stage's own objects. It runs analysts' SQL, so they get nothing that reaches another's session.

CREATE SCHEMA pgveil;
GRANT USAGE ON SCHEMA pgveil TO PUBLIC;

-- Every table's row policy. Being IMMUTABLE, it is called at planning: Parse and Describe still work, and a
-- statement that reaches the stage by mistake fails instead of returning no rows.
CREATE FUNCTION pgveil.no_rows_here() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = 'pgveil cannot read a declared table through this kind of statement',
        HINT = 'Send the SELECT itself.';
END $$;

-- With no rows, a foreign key needs no triggers. PostgreSQL rereads all those of the table that it points at for each
-- new key, which takes seconds once there are thousands.
CREATE FUNCTION pgveil.drop_key_triggers(parent regclass) RETURNS void SET enable_seqscan = off LANGUAGE plpgsql AS $$
BEGIN
    WITH dropped AS (DELETE FROM pg_trigger WHERE tgrelid = parent AND tgconstraint <> 0 RETURNING oid)
    DELETE FROM pg_depend WHERE classid = 'pg_trigger'::regclass AND objid = ANY (ARRAY(TABLE dropped));
END $$;
REVOKE EXECUTE ON FUNCTION pgveil.drop_key_triggers FROM PUBLIC;

-- In a portal whose rows come straight from the source. See proxy/stream/portals.py.
CREATE FUNCTION pgveil.rows_are_streamed() RETURNS SETOF boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = 'pgveil streams the rows of this cursor, and cannot give them here',
        HINT = 'Use FETCH, or declare the cursor with SCROLL.';
END $$;

-- In seconds, or NULL for none.
CREATE FUNCTION pgveil.timeout() RETURNS numeric LANGUAGE plpgsql AS $$
BEGIN
    RETURN nullif(extract(epoch FROM current_setting('statement_timeout')::interval), 0);
END $$;

-- No SET clause: it reports the caller's own settings, and finds tables by the caller's search_path.
-- Every statement on declared tables calls it, and loops take a fraction of the time that subqueries would.
CREATE FUNCTION pgveil.session_state(tables text[], settings text[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    name text;
    chosen text[] := '{}';
    schemas text[] := '{}';
BEGIN
    FOREACH name IN ARRAY settings LOOP
        chosen := pg_catalog.array_append(chosen, current_setting(name));
    END LOOP;
    FOREACH name IN ARRAY tables LOOP
        schemas := pg_catalog.array_append(schemas, (pg_identify_object_as_address(
            'pg_catalog.pg_class'::regclass, to_regclass(quote_ident(name)), 0)).object_names[1]);
    END LOOP;
    RETURN json_build_object(
        'settings', json_object(settings, chosen),
        'transaction_began', extract(epoch FROM pg_catalog.now()),
        'statement_began', extract(epoch FROM pg_catalog.statement_timestamp()),
        'timeout', pgveil.timeout(),
        'schemas', json_object(tables, schemas),
        'relations', CASE WHEN pg_my_temp_schema() <> 0 OR to_regnamespace(quote_ident(session_user)) IS NOT NULL
                          THEN pgveil.own_relations(tables) END);
END $$;

-- set_config must change a setting's shadow with it, as SET does. See proxy/frontend/setting_sources.py.
ALTER FUNCTION pg_catalog.set_config RENAME TO pgveil_set_config;
CREATE FUNCTION pg_catalog.set_config(text, text, boolean) RETURNS text LANGUAGE sql
RETURN CASE WHEN lower($1) IN ('pgveil.epsilon', 'pgveil.target_error')
            THEN left(pgveil_set_config($1 || '_set_by', CASE WHEN $2 IS NOT NULL THEN 'session' END, $3), 0)
            ELSE '' END || pgveil_set_config($1, $2, $3);

CREATE FUNCTION pgveil.prepared(text) RETURNS json LANGUAGE sql STABLE
RETURN (SELECT json_build_array(statement, parameter_types::text[]) FROM pg_prepared_statements WHERE name = $1);

-- A constant as the source will read it, whatever the session's formats and encoding.
CREATE FUNCTION pgveil.printed(value anyelement) RETURNS text LANGUAGE plpgsql STRICT
SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' AS $$
BEGIN
    RETURN encode(convert_to(concat(value), getdatabaseencoding()), 'hex');
END $$;

-- For the steward's row filters, which the analyst's zone must not move.
CREATE FUNCTION pgveil.shifted(timestamptz, interval) RETURNS timestamptz LANGUAGE sql STABLE
SET TimeZone FROM CURRENT RETURN $1 + $2;

-- The analyst's aggregates. Only their signatures matter here: the rewriter takes them out of the query.
CREATE FUNCTION pgveil.bounded(aggregate anyelement, total float8, rows float8 DEFAULT NULL) RETURNS anyelement
LANGUAGE sql IMMUTABLE AS 'SELECT aggregate';

-- As with no_rows_here, a margin that is left in a query fails at planning, and so before any charge.
CREATE FUNCTION pgveil.no_margin_here() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = 'pgveil.margin is for an aggregate of private rows',
        HINT = 'Put it beside that aggregate, as in SELECT sum(x), pgveil.margin(sum(x)). Aggregates of public tables are exact.';
END $$;
CREATE FUNCTION pgveil.margin(aggregate anyelement) RETURNS anyelement
LANGUAGE sql AS 'SELECT CASE WHEN pgveil.no_margin_here() THEN aggregate END';
CREATE FUNCTION pgveil.margin(aggregate date) RETURNS int
RETURN CASE WHEN pgveil.no_margin_here() THEN 0 END;
CREATE FUNCTION pgveil.margin(aggregate timestamp) RETURNS interval
RETURN CASE WHEN pgveil.no_margin_here() THEN interval '0' END;
CREATE FUNCTION pgveil.margin(aggregate timestamptz) RETURNS interval
RETURN CASE WHEN pgveil.no_margin_here() THEN interval '0' END;

CREATE FUNCTION pgveil.only_on_private_rows(float8[], float8[], float8) RETURNS float8[] LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = 'pgveil.vector_sum is for private rows', HINT = 'Sum each element with sum().';
END $$;
CREATE AGGREGATE pgveil.vector_sum(vector float8[], clip float8) (SFUNC = pgveil.only_on_private_rows, STYPE = float8[]);

-- Only the rows of a spine show whether rewriter/outer/spines.py can answer. This runs before the charge.
CREATE FUNCTION pgveil.several_spine_rows() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = 'a group has several public rows, and its figures would tell which of them nobody matches',
        HINT = 'Count a column of the private side in place of *, group by each public row, or use an inner join.';
END $$;

-- For following rough figures through the outer query. rewriter/outer/doubts.py says what a doubt is.

-- NULL for what has no size. That of an interval is in seconds.
CREATE FUNCTION pgveil.number(value anycompatible) RETURNS numeric LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    IF pg_typeof(value) = ANY ('{int2,int4,int8,numeric,float4,float8}'::regtype[]) THEN
        RETURN value::text::numeric;
    ELSIF pg_typeof(value) = 'interval'::regtype THEN
        RETURN extract(epoch FROM value::text::interval);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION pgveil.unbounded_doubt(doubt numeric) RETURNS numeric LANGUAGE sql IMMUTABLE
RETURN CASE WHEN doubt > 0 THEN numeric 'Infinity' ELSE 0 END;

-- A total is rough while its parts' doubts come to over half of it.
CREATE FUNCTION pgveil.settled_doubt(doubt numeric, total numeric) RETURNS numeric LANGUAGE sql IMMUTABLE
RETURN CASE WHEN doubt > coalesce(abs(total) / 2, 0) THEN greatest(doubt, abs(total)) ELSE 0 END;

CREATE FUNCTION pgveil.scaled_doubt(doubt numeric, factor numeric) RETURNS numeric LANGUAGE sql IMMUTABLE
RETURN CASE WHEN doubt > 0 THEN doubt * coalesce(nullif(abs(factor), 0), 1) ELSE 0 END;

-- A comparison is rough unless its sides are further apart than their doubts.
CREATE FUNCTION pgveil.crossing_doubt(doubt numeric, one numeric, other numeric) RETURNS numeric LANGUAGE sql IMMUTABLE
RETURN CASE WHEN doubt < abs(one - other) THEN 0 ELSE pgveil.unbounded_doubt(doubt) END;

-- The most that a rough value could be. NULL for any other.
CREATE FUNCTION pgveil.reach(doubt numeric, value numeric) RETURNS numeric LANGUAGE sql IMMUTABLE
RETURN CASE WHEN doubt > 0 THEN coalesce(value + doubt, 'Infinity') END;

DO $$
DECLARE
    harmful regprocedure;
BEGIN
    FOR harmful IN
        SELECT oid FROM pg_proc
        WHERE proname ~ '^(lo_|lo(read|write)$|pg_(try_)?advisory_|pg_notify$|pg_logical_emit_message$)'
          AND proname <> 'pg_advisory_unlock_all'  -- Pools call it.
    LOOP
        EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', harmful);
    END LOOP;
END $$;

-- Analysts see only their own sessions. PostgreSQL shows everyone's, through functions that cannot be redefined.
-- So each is renamed and revoked, and one of ours takes its name and its place in the views.

-- Afresh, since another analyst's session may by now have a number that a transaction remembers.
CREATE FUNCTION pgveil.visible_pids() RETURNS int[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_stat_clear_snapshot();
    RETURN ARRAY(SELECT pid FROM pgveil_pg_stat_get_activity(NULL) WHERE pgveil.may_see(usesysid));
END $$;

CREATE FUNCTION pgveil.may_see(role oid) RETURNS boolean LANGUAGE sql STABLE
RETURN pg_has_role(session_user, role, 'MEMBER');

-- A session that waits for the source is idle here, so the proxy must cancel it. The client never sees this message.
CREATE FUNCTION pgveil.tell_of_cancel(pid int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE INFO SQLSTATE 'PV002' USING MESSAGE = pid;
    RETURN true;
END $$;
REVOKE EXECUTE ON FUNCTION pgveil.tell_of_cancel FROM PUBLIC;

-- What stands in for the function `name`, given a call of it. One that is not listed gives nothing.
CREATE FUNCTION pgveil.stand_in(name text, call text, result regtype, is_set boolean) RETURNS text LANGUAGE sql
RETURN CASE
    WHEN name = 'pg_stat_get_activity' THEN format('SELECT * FROM %s WHERE pgveil.may_see(usesysid)', call)
    WHEN name IN ('pg_lock_status', 'pg_stat_get_progress_info')
        THEN format('SELECT * FROM %s WHERE pid IN (SELECT unnest(pgveil.visible_pids()))', call)
    WHEN name = 'pg_blocking_pids'
        THEN format('SELECT ARRAY(SELECT pid FROM unnest(%s) pid WHERE ARRAY[pid, $1] <@ pgveil.visible_pids())', call)
    WHEN name = 'pg_cancel_backend'
        THEN format('SELECT CASE WHEN $1 = ANY (pgveil.visible_pids()) THEN pgveil.tell_of_cancel($1) AND %s ELSE false END', call)
    WHEN name = 'pg_terminate_backend'
        THEN format('SELECT CASE WHEN $1 = ANY (pgveil.visible_pids()) THEN %s ELSE false END', call)
    WHEN name = 'pg_stat_get_backend_idset'
        THEN format('SELECT id FROM %s id WHERE pgveil.may_see(pgveil_pg_stat_get_backend_userid(id))', call)
    WHEN name ~ '^pg_stat_get_backend_' AND result <> 'record'::regtype
        THEN format('SELECT %s WHERE pgveil.may_see(pgveil_pg_stat_get_backend_userid($1))', call)
    WHEN result IN ('int', 'bigint', 'float8') AND NOT is_set THEN format('SELECT 0::%s', result)
    ELSE format('SELECT * FROM %s WHERE false', call)
END;

DO $$
DECLARE
    -- Sessions, locks, and the counters of everyone's work. Those of tables stay at 0, as track_counts is off.
    shared CONSTANT text := 'pg_(stat_get_(activity|progress_info|backend_\w+|db_\w+|io|slru|wal|buf_\w+)'
                            '|lock_status|\w*blocking_pids|isolation_test_\w+|(cancel|terminate)_backend)';
    views text[] := ARRAY(
        SELECT format('CREATE OR REPLACE VIEW pg_catalog.%I AS %s', viewname, definition) FROM pg_views
        WHERE CASE WHEN viewname ~ '^pg_(stat_|locks)' THEN definition ~ (shared || '\(') END);
    original record;
    statement text;
BEGIN
    SET LOCAL allow_system_table_mods = on;
    SET LOCAL check_function_bodies = off;
    FOR original IN
        SELECT oid::regprocedure AS signature, proname AS name, prorettype, proretset,
               pg_get_function_arguments(oid) AS parameters, pg_get_function_result(oid) AS result,
               (SELECT string_agg('$' || n, ', ') FROM generate_series(1, pronargs) n) AS arguments
        FROM pg_proc WHERE proname ~ ('^' || shared || '$')
    LOOP
        EXECUTE format('REVOKE EXECUTE ON FUNCTION %1$s FROM PUBLIC; ALTER FUNCTION %1$s RENAME TO %2$I',
                       original.signature, 'pgveil_' || original.name);
        EXECUTE format(
            'CREATE FUNCTION pg_catalog.%I(%s) RETURNS %s LANGUAGE sql '
            'SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %L',
            original.name, original.parameters, original.result,
            pgveil.stand_in(original.name, format('pgveil_%s(%s)', original.name, original.arguments),
                             original.prorettype, original.proretset));
    END LOOP;
    FOREACH statement IN ARRAY views LOOP
        EXECUTE statement;
    END LOOP;
END $$;
DROP FUNCTION pgveil.stand_in;

REVOKE USAGE ON LANGUAGE plpgsql, sql FROM PUBLIC;
