-- Each analyst's own catalog: without the others' tables and views, and with the sizes that they were told.
-- rewriter/syntax/catalog_filter.py does for the catalog's tables what this does for its views.

SET search_path = pg_catalog, information_schema, pg_temp;

CREATE FUNCTION pgveil.others_schemas() RETURNS SETOF oid LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT oid FROM pg_namespace
    WHERE pg_is_other_temp_schema(oid) OR (pg_get_userbyid(nspowner) = nspname AND NOT pgveil.may_see(nspowner));
END;

-- Those schemas, and the relations and types in them.
CREATE FUNCTION pgveil.others_objects() RETURNS SETOF oid LANGUAGE plpgsql STABLE ROWS 10
SET search_path FROM CURRENT AS $$
DECLARE
    schemas oid[] := ARRAY(SELECT pgveil.others_schemas());
BEGIN
    IF schemas <> '{}' THEN
        RETURN QUERY
        WITH relations AS (SELECT oid, reltoastrelid FROM pg_class WHERE relnamespace = ANY (schemas))
        SELECT unnest(schemas)
        UNION ALL SELECT unnest(ARRAY[oid, reltoastrelid]) FROM relations
        UNION ALL SELECT indexrelid FROM pg_index JOIN relations ON indrelid = reltoastrelid
        UNION ALL SELECT oid FROM pg_type WHERE typnamespace = ANY (schemas)
        EXCEPT SELECT 0;
    END IF;
END $$;

-- NULL unless a profile has told this analyst.
CREATE FUNCTION pgveil.released_rows(relation oid) RETURNS bigint LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (
        SELECT sizes ->> format('"%s"."%s"', replace(nspname, '"', '""'), replace(relname, '"', '""'))
        FROM pgveil_workspaces, pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE analyst = session_user AND c.oid = relation);
END $$;

CREATE FUNCTION pgveil.reltuples(relation oid, stored real) RETURNS real LANGUAGE sql STABLE
RETURN coalesce(pgveil.released_rows(relation)::real, stored);

-- The rewriter writes a profile out. As with no_rows_here, one that is left fails at planning, before any charge.
CREATE FUNCTION pgveil.no_profile_here() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = 'pgveil.profile is for the FROM of a query, with the name of a declared table or of a view of one',
        HINT = 'Write the names out, as in SELECT * FROM pgveil.profile(''visits'').';
END $$;

CREATE FUNCTION pgveil.profile("table" regclass, VARIADIC columns text[] DEFAULT '{}')
RETURNS TABLE (column_name text, fact text, value text, share numeric) LANGUAGE sql STABLE
AS 'SELECT NULL, NULL, NULL, NULL::numeric WHERE pgveil.no_profile_here()';

-- Analysts read only their own views' definitions. As in stage.sql, functions of ours take the others' names.
DO $$
DECLARE
    views text[] := ARRAY(
        SELECT format('CREATE OR REPLACE VIEW %I.%I AS %s', schemaname, viewname, definition) FROM pg_views
        WHERE CASE WHEN viewname IN ('pg_views', 'pg_matviews', 'pg_rules', 'views')
                   THEN definition ~ 'pg_get_(view|rule)def' END);
    original record;
    statement text;
BEGIN
    SET LOCAL allow_system_table_mods = on;
    FOR original IN
        SELECT oid::regprocedure AS signature, proname AS name, pg_get_function_arguments(oid) AS parameters,
               (SELECT string_agg('$' || n, ', ') FROM generate_series(1, pronargs) n) AS arguments,
               CASE proname WHEN 'pg_get_viewdef' THEN '$1::regclass'
                            ELSE '(SELECT ev_class FROM pg_rewrite r WHERE r.oid = $1)' END AS relation
        FROM pg_proc WHERE proname ~ '^pg_get_(view|rule)def$'
    LOOP
        EXECUTE format('REVOKE EXECUTE ON FUNCTION %1$s FROM PUBLIC; ALTER FUNCTION %1$s RENAME TO %2$I',
                       original.signature, 'pgveil_' || original.name);
        -- No SET clause: the text qualifies names by the caller's search_path. The body is resolved here and now.
        EXECUTE format(
            'CREATE FUNCTION pg_catalog.%1$I(%2$s) RETURNS text LANGUAGE sql STABLE STRICT SECURITY DEFINER '
            'RETURN (SELECT pgveil_%1$s(%3$s) FROM pg_class c '
            'WHERE c.oid = %4$s AND (pgveil.may_see(relowner) OR pg_get_userbyid(relowner) = current_user))',
            original.name, original.parameters, original.arguments, original.relation);
    END LOOP;
    FOREACH statement IN ARRAY views LOOP
        EXECUTE statement;
    END LOOP;
END $$;
REVOKE SELECT ON pg_rewrite FROM PUBLIC;
GRANT SELECT (tableoid, xmin, oid, rulename, ev_class, ev_type, ev_enabled, is_instead) ON pg_rewrite TO PUBLIC;

DO $$
DECLARE
    listing name;
BEGIN
    SET LOCAL allow_system_table_mods = on;
    FOREACH listing IN ARRAY '{pg_tables, pg_views, pg_indexes, pg_policies, pg_stat_all_tables, pg_stat_all_indexes,
                               pg_stat_xact_all_tables, pg_statio_all_tables, pg_statio_all_indexes}'::name[]
    LOOP
        EXECUTE format(
            'CREATE OR REPLACE VIEW pg_catalog.%I AS SELECT * FROM (%s) listed WHERE schemaname NOT IN '
            '(SELECT nspname FROM pg_namespace WHERE oid IN (SELECT pgveil.others_schemas()))',
            listing,
            replace(rtrim(pg_get_viewdef(listing::regclass), ';'),
                    'pg_stat_get_live_tuples(c.oid)', 'coalesce(pgveil.released_rows(c.oid), 0)'));
    END LOOP;
END $$;
