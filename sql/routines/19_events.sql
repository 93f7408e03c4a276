-- What goes into pgveil.events: changes of policy, and refusals.

-- A name without a table is stored as a number, which would tell a reader of the record nothing.
CREATE OR REPLACE FUNCTION pgveil._with_names(fields jsonb) RETURNS jsonb STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(fields, '{}') || (
        SELECT coalesce(jsonb_object_agg(key, pgveil._label((fields ->> key)::oid)), '{}')
        FROM unnest('{relation, parent}'::text[]) AS key WHERE fields ->> key ~ '^[0-9]+$');
END $$;

-- Triggers, so that no way of changing the policy escapes the record. The argument says what a row is.
CREATE OR REPLACE FUNCTION pgveil._log_change() RETURNS trigger
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    internal CONSTANT text[] := '{only_row, reader, rho_limit, renews_from, renewed_earlier, declared_oid,
                                  declared_name, number, filter_columns, verifier, owner, type, rebuilt, edition,
                                  reopenings}';
    before jsonb := pgveil._with_names(to_jsonb(OLD));
    after jsonb := pgveil._with_names(to_jsonb(NEW));
    subject jsonb := before || after;
    verb text := CASE WHEN TG_OP = 'DELETE' OR after -> 'verifier' = 'null' AND before ->> 'verifier' IS NOT NULL THEN 'removed'
                      WHEN TG_OP = 'INSERT' OR before -> 'verifier' = 'null' AND after ->> 'verifier' IS NOT NULL THEN 'added'
                      ELSE 'changed' END;
    changes jsonb := (
        SELECT jsonb_object_agg(key, value) FROM jsonb_each(subject - internal - '{relation, name}'::text[])
        WHERE value <> CASE WHEN TG_OP = 'UPDATE' THEN before -> key ELSE 'null' END
          -- Only a rebuild updates it, and that has an event of its own.
          AND NOT (TG_OP = 'UPDATE' AND key = 'parent'));
BEGIN
    IF verb = 'changed' AND before ->> 'verifier' <> after ->> 'verifier' THEN
        changes := coalesce(changes, '{}') || '{"password": "replaced"}';
    END IF;
    INSERT INTO pgveil.events (kind, message, detail)
    SELECT 'policy',
           concat_ws(' ', verb, TG_ARGV[0], nullif(concat_ws('.', subject ->> 'relation', subject ->> 'name'), ''))
               || coalesce(': ' || string_agg(key || ' = ' || coalesce(value, 'NULL'), ', ' ORDER BY key)
                                   FILTER (WHERE verb = 'changed' OR subject ? 'relation'), ''),
           jsonb_build_object('before', before - internal, 'after', after - internal)
    FROM jsonb_each_text(changes) HAVING verb <> 'changed' OR changes IS NOT NULL;
    RETURN NULL;
END $$;

CREATE TRIGGER log_change AFTER UPDATE ON pgveil._config
FOR EACH ROW EXECUTE FUNCTION pgveil._log_change('settings');
CREATE TRIGGER log_change AFTER INSERT OR UPDATE OR DELETE ON pgveil._analysts
FOR EACH ROW EXECUTE FUNCTION pgveil._log_change('analyst');
CREATE TRIGGER log_change AFTER INSERT OR UPDATE OR DELETE ON pgveil._declarations
FOR EACH ROW EXECUTE FUNCTION pgveil._log_change('table');
CREATE TRIGGER log_change AFTER INSERT OR UPDATE OR DELETE ON pgveil._key_roles
FOR EACH ROW EXECUTE FUNCTION pgveil._log_change('the role of a key of');
CREATE TRIGGER log_change AFTER INSERT OR UPDATE OR DELETE ON pgveil._declared_links
FOR EACH ROW EXECUTE FUNCTION pgveil._log_change('a link from');
CREATE TRIGGER log_change AFTER UPDATE ON pgveil._declared_columns
FOR EACH ROW EXECUTE FUNCTION pgveil._log_change('column');

-- A table's columns come many at a time.
CREATE OR REPLACE FUNCTION pgveil._log_columns() RETURNS trigger
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgveil.events (kind, message, detail)
    SELECT 'policy',
           format('added columns of %s: %s', relation,
                  string_agg(name || CASE WHEN hidden THEN ' (hidden)' ELSE '' END, ', ' ORDER BY number)),
           jsonb_build_object('after', jsonb_agg(to_jsonb(added) - 'number' ORDER BY number))
    FROM added GROUP BY relation;
    RETURN NULL;
END $$;

CREATE TRIGGER log_columns AFTER INSERT ON pgveil._declared_columns
REFERENCING NEW TABLE AS added EXECUTE FUNCTION pgveil._log_columns();

-- What an analyst was told does not exist, though it does: a hidden column or an undeclared table.
-- `error` is PostgreSQL's text, and `relations` are the bare names in the query. No row for a mere slip.
CREATE OR REPLACE FUNCTION pgveil._withheld_name(state text, error text, relations text[])
RETURNS TABLE (message text, "table" text) STABLE SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    candidate record;
BEGIN
    IF (state IN ('42703', '42P01')) IS NOT TRUE THEN
        RETURN;
    END IF;
    FOR candidate IN
        SELECT c.oid::regclass AS relation, nspname || '.' || relname AS name, attname::text AS column
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid
        WHERE state = '42703' AND relname = ANY (relations::name[]) AND attnum > 0 AND NOT attisdropped
          AND (strpos(error, '"' || attname || '"') > 0 OR strpos(error, '.' || attname || ' ') > 0)
          AND c.oid IN (SELECT relation FROM pgveil._declarations)
        ORDER BY 2, 3
    LOOP
        IF NOT EXISTS (SELECT FROM pgveil._columns c
                       WHERE c.relation = candidate.relation AND c.name = candidate.column AND visible) THEN
            RETURN QUERY SELECT format('asked for %s.%I, which is hidden', candidate.relation, candidate.column),
                                candidate.name;
            RETURN;
        END IF;
    END LOOP;
    -- If a declared table has the name too, only the search path was wrong.
    RETURN QUERY
    SELECT format('asked for %s, which is not declared', min(c.oid::regclass::text)), min(nspname || '.' || relname)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE state = '42P01' AND relname = ANY (relations::name[]) AND relkind IN ('r', 'p', 'v', 'm', 'f')
      AND nspname !~ '^(pg_|information_schema$)'
      AND error IN (format('relation "%s" does not exist', relname),
                    format('relation "%s.%s" does not exist', nspname, relname))
    HAVING bool_and(c.oid NOT IN (SELECT relation FROM pgveil._declarations));
END $$;

-- `times` is how many refusals the row stands for: past a rate, a proxy only counts them.
CREATE OR REPLACE FUNCTION pgveil.record_refusals(refusals jsonb) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
INSERT INTO pgveil.events (kind, actor, address, message, detail)
SELECT 'refusal', analyst, address, coalesce(withheld.message, r.message),
       jsonb_build_object('sqlstate', sqlstate, 'query', query, 'times', times, 'tables', ARRAY(
           SELECT nspname || '.' || relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
           WHERE relname = ANY (relations::name[]) AND c.oid IN (SELECT relation FROM pgveil._declarations)
           UNION SELECT withheld.table WHERE withheld.table IS NOT NULL ORDER BY 1))
FROM jsonb_to_recordset(refusals)
     AS r (analyst text, address text, message text, sqlstate text, query text, times int, relations text[])
LEFT JOIN pgveil._withheld_name(sqlstate, r.message, relations) AS withheld ON true
WHERE withheld.message IS NOT NULL OR (sqlstate IN ('42703', '42P01')) IS NOT TRUE
$$;

CREATE OR REPLACE FUNCTION pgveil._log_publication() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgveil.events (kind, message, detail)
    VALUES ('publication', format('published %s as %s, with k = %s', NEW.source, NEW.copy, NEW.k),
            jsonb_build_object('publication', NEW.id));
    RETURN NULL;
END $$;

CREATE TRIGGER log_publication AFTER INSERT ON pgveil.publications
FOR EACH ROW EXECUTE FUNCTION pgveil._log_publication();

-- The tables that an event is about, spelt as in the ledger.
CREATE OR REPLACE FUNCTION pgveil._event_tables(kind text, detail jsonb) RETURNS text[]
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    names text[];  -- As SQL spells them.
BEGIN
    IF detail ? 'tables' THEN
        RETURN ARRAY(SELECT jsonb_array_elements_text(detail -> 'tables'));
    ELSIF kind = 'incident' THEN
        RETURN (SELECT tables FROM pgveil.ledger WHERE id = (detail -> 'charge')::bigint);
    ELSIF kind = 'publication' THEN
        names := (SELECT ARRAY[source, copy] FROM pgveil.publications WHERE id = (detail -> 'publication')::bigint);
    ELSIF detail ? 'table' THEN
        names := ARRAY[detail ->> 'table'];
    ELSE
        names := ARRAY(SELECT DISTINCT name #>> '{}' FROM jsonb_path_query(detail, 'lax $.*.relation') AS name);
    END IF;
    -- A table that had been dropped is only a number.
    RETURN ARRAY(SELECT array_to_string(parse_ident(name), '.') FROM unnest(names) AS name WHERE name ~ '[.]');
END $$;
