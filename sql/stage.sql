-- The stage's own objects. It runs analysts' SQL, so they get nothing that lasts or reaches another session.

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

-- No SET clause: it reports the caller's own settings, and finds tables by the caller's search_path.
CREATE FUNCTION pgveil.session_state(tables text[], settings text[]) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_object(
        'settings', (SELECT json_object_agg(name, current_setting(name)) FROM unnest(settings) AS name),
        'timeout', nullif(extract(epoch FROM current_setting('statement_timeout')::interval), 0),
        'schemas', (
            SELECT json_object_agg(name, (
                SELECT nspname
                FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
                WHERE c.oid = to_regclass(quote_ident(name))))
            FROM unnest(tables) AS name));
END $$;

CREATE FUNCTION pgveil.prepared(text) RETURNS json LANGUAGE sql STABLE
RETURN (SELECT json_build_array(statement, parameter_types::text[]) FROM pg_prepared_statements WHERE name = $1);

-- A constant as the source will read it, whatever the session's formats and encoding.
CREATE FUNCTION pgveil.printed(value anyelement) RETURNS text LANGUAGE plpgsql STRICT
SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres SET extra_float_digits = 3 AS $$
BEGIN
    RETURN encode(convert_to(concat(value), getdatabaseencoding()), 'hex');
END $$;

-- The analyst's aggregates. Only their signatures matter here: the rewriter takes them out of the query.
CREATE FUNCTION pgveil.bounded(aggregate anyelement, total float8, rows float8 DEFAULT NULL) RETURNS anyelement
LANGUAGE sql IMMUTABLE AS 'SELECT aggregate';

-- As with no_rows_here, a margin that is left in a query fails at planning, and so before any charge.
CREATE FUNCTION pgveil.no_margin_here() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = 'pgveil.margin is for an aggregate of private rows',
        HINT = 'Put it beside that aggregate, as in SELECT sum(x), pgveil.margin(sum(x)). Public figures are exact.';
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

DO $$
DECLARE
    harmful regprocedure;
BEGIN
    EXECUTE format('REVOKE TEMPORARY ON DATABASE %I FROM PUBLIC', current_database());
    FOR harmful IN
        SELECT oid FROM pg_proc
        WHERE proname ~ '^(lo_|lo(read|write)$|pg_(try_)?advisory_|pg_notify$|pg_logical_emit_message$)'
          AND proname <> 'pg_advisory_unlock_all'  -- Pools call it.
    LOOP
        EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', harmful);
    END LOOP;
END $$;

REVOKE USAGE ON LANGUAGE plpgsql, sql FROM PUBLIC;
