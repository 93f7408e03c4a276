-- The policy as proxies read it.

-- A digest of everything that `policy` reads, without the work of interpreting it.
CREATE OR REPLACE FUNCTION pgveil.policy_version() RETURNS text
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET jit = off SET plan_cache_mode = force_generic_plan LANGUAGE plpgsql AS $$
DECLARE
    declared oid[] := ARRAY(SELECT relation FROM pgveil._declarations);
    reader oid := (SELECT to_regrole(reader) FROM pgveil._config);
BEGIN
    RETURN (
        WITH RECURSIVE columns AS (
            SELECT attrelid, attnum, attname, atttypid, atttypmod, attcollation, attnotnull, attgenerated
            FROM pg_attribute WHERE attrelid = ANY (declared) AND attnum > 0
        ), rules AS (
            SELECT oid, ev_action::text FROM pg_rewrite WHERE ev_class = ANY (declared) AND ev_type = '1'
        ), named_in_views AS (
            SELECT refclassid, refobjid, refobjsubid FROM pg_depend
            WHERE classid = 'pg_rewrite'::regclass AND objid = ANY (ARRAY(SELECT oid FROM rules))
        ), types AS (
            SELECT atttypid AS oid FROM columns
            UNION SELECT refobjid FROM named_in_views WHERE refclassid = 'pg_type'::regclass
            UNION SELECT (SELECT typbasetype FROM pg_type t WHERE t.oid = types.oid) FROM types
        ), names AS (
            SELECT oid, relname AS name, relnamespace AS namespace FROM pg_class WHERE oid = ANY (declared)
            UNION ALL SELECT oid, typname, typnamespace FROM pg_type WHERE oid = ANY (ARRAY(TABLE types))
            UNION ALL SELECT oid, collname, collnamespace FROM pg_collation
                      WHERE oid = ANY (ARRAY(SELECT DISTINCT attcollation FROM columns))
        ), keys AS MATERIALIZED (
            SELECT relation, parent, constraint_oid FROM pgveil._foreign_keys
        ), facts (hash) AS (
            SELECT hash_record_extended((c.reader, min_group_size, delta, budget_months), 0) FROM pgveil._config c
            UNION ALL SELECT hash_record_extended((name, verifier, default_epsilon, refresh, round_times, rough_figures,
                                                   target_error), 0)
                      FROM pgveil._analysts
            UNION ALL SELECT hash_record_extended(d, 0) FROM pgveil._declarations d
            UNION ALL SELECT hash_record_extended(c, 0) FROM pgveil._declared_columns c
            UNION ALL SELECT hash_record_extended(k, 0) FROM pgveil._key_roles k
            UNION ALL SELECT hash_record_extended(k, 0) FROM pgveil._seen_keys k
            UNION ALL SELECT hash_record_extended(ROW(digest), 0) FROM pgveil._view_texts
            UNION ALL SELECT hash_record_extended((relation, columns, is_unique), 0) FROM pgveil._checked_keys
            UNION ALL SELECT hash_record_extended((relation, schema, name), 0) FROM pgveil._left_behind
            UNION ALL SELECT hash_record_extended((relation, successor), 0) FROM pgveil._moves WHERE loses_table
            UNION ALL SELECT hash_record_extended((l, pgveil._table_name(relation), pgveil._table_name(parent),
                                                   pg_partition_root(relation), pg_partition_root(parent)), 0)
                      FROM pgveil._declared_links l
            -- Not pg_get_viewdef, which would wait for locks on the tables.
            UNION ALL SELECT hash_record_extended(r, 0) FROM rules r
            UNION ALL SELECT hash_record_extended((refobjid, refobjsubid, identity), 0)
                      FROM named_in_views, pg_identify_object(refclassid, refobjid, refobjsubid)
            UNION ALL SELECT hash_record_extended(c, 0) FROM columns c
            UNION ALL SELECT hash_record_extended((names.oid, name, nspname), 0)
                      FROM names JOIN pg_namespace n ON n.oid = namespace
            UNION ALL SELECT hash_record_extended((oid, rolbypassrls), 0) FROM pg_roles WHERE oid = reader
            UNION ALL SELECT hash_record_extended((oid, relkind, relowner, relrowsecurity, relispartition,
                                                   has_table_privilege(reader, oid, 'SELECT'),
                                                   has_schema_privilege(reader, relnamespace, 'USAGE')), 0)
                      FROM pg_class WHERE oid = ANY (declared)
            -- New partitions, which some tables get daily, change nothing.
            UNION ALL SELECT hash_record_extended((inhrelid, inhparent), 0) FROM pg_inherits
                      WHERE inhrelid = ANY (declared)
                         OR inhparent = ANY (declared) AND pg_partition_root(inhparent) IS NULL
            UNION ALL SELECT hash_record_extended((ftrelid, pg_partition_root(ftrelid)), 0) FROM pg_foreign_table
                      WHERE pg_partition_root(ftrelid) = ANY (declared)
            UNION ALL SELECT hash_record_extended((indexrelid, indisvalid, indisprimary), 0) FROM pg_index
                      WHERE indrelid = ANY (declared) AND indisunique
            -- Also the keys of undeclared tables that others point at: they decide which columns lead to people.
            UNION ALL SELECT hash_record_extended((oid, conindid, convalidated, relation, parent), 0)
                      FROM keys JOIN pg_constraint ON oid = constraint_oid
                      WHERE relation IN (
                          SELECT relation FROM pgveil._declarations UNION ALL SELECT parent FROM keys
                          UNION ALL SELECT parent FROM pgveil._declared_links
                          UNION ALL SELECT parent FROM pgveil._seen_keys)
            UNION ALL SELECT hash_record_extended(ROW(oid), 0) FROM pg_constraint
                      WHERE contype = 'n' AND NOT convalidated AND conrelid = ANY (declared)
            UNION ALL SELECT hash_record_extended(u, 0) FROM pgveil._unenforced u WHERE relation = ANY (declared)
            UNION ALL SELECT hash_record_extended((enumtypid, enumlabel, enumsortorder), 0) FROM pg_enum
                      WHERE enumtypid = ANY (ARRAY(TABLE types))
            UNION ALL SELECT hash_record_extended((objoid, objsubid, description), 0) FROM pg_description
                      WHERE objoid = ANY (declared) AND classoid = 'pg_class'::regclass
        )
        -- A record's hash is linear in its fields', so without a second round two swapped names would cancel.
        SELECT sum(hashint8extended(hash, hash))::text FROM facts);
END $$;

-- A digest of all that the spelling of a view's definition depends on. It takes no locks.
CREATE OR REPLACE FUNCTION pgveil._view_digest(view regclass) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT encode(sha256(convert_to(concat(ev_action,
            ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = view ORDER BY attnum),
            ARRAY(SELECT concat(refobjid, ' ', refobjsubid, ' ', identity,
                                ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = refobjid ORDER BY oid))
                  FROM pg_depend, pg_identify_object(refclassid, refobjid, refobjsubid)
                  WHERE classid = 'pg_rewrite'::regclass AND objid = rule.oid ORDER BY 1)), 'UTF8')), 'hex')
        FROM pg_rewrite rule WHERE ev_class = view AND ev_type = '1');
END $$;

-- NULL if it is not on record and one of its tables is locked.
CREATE OR REPLACE FUNCTION pgveil._view_text(view regclass) RETURNS text STABLE SET lock_timeout = '20ms' LANGUAGE plpgsql AS $$
DECLARE
    wanted text := pgveil._view_digest(view);
BEGIN
    RETURN coalesce((SELECT definition FROM pgveil._view_texts WHERE digest = wanted), pgveil._spelling(view));
EXCEPTION WHEN lock_not_available THEN
    RETURN NULL;
END $$;

-- Whether every declared view's is now on record.
CREATE OR REPLACE FUNCTION pgveil._record_view_texts() RETURNS boolean LANGUAGE sql AS $$
    WITH views AS MATERIALIZED (
        SELECT relation, pgveil._view_digest(relation) AS digest
        FROM pgveil._declarations JOIN pg_class ON oid = relation WHERE kind = 'view' AND relkind = 'v'
    ), unrecorded AS MATERIALIZED (
        SELECT digest, pgveil._view_text(relation) AS definition FROM views
        WHERE digest NOT IN (SELECT digest FROM pgveil._view_texts)
    ), removed AS (
        DELETE FROM pgveil._view_texts WHERE digest NOT IN (SELECT digest FROM views)
    ), added AS (
        INSERT INTO pgveil._view_texts SELECT * FROM unrecorded WHERE definition IS NOT NULL ON CONFLICT DO NOTHING
    )
    SELECT NOT EXISTS (SELECT FROM unrecorded WHERE definition IS NULL)
$$;

CREATE OR REPLACE FUNCTION pgveil._links_json(links pgveil._link[]) RETURNS json STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF (links <> '{}') IS NOT TRUE THEN
        RETURN '[]';
    END IF;
    RETURN (SELECT json_agg(json_build_object('columns', columns, 'table', ARRAY[nspname, relname], 'referenced', referenced,
                                              'operator_schemas', operator_schemas, 'validated', validated) ORDER BY ordinality)
            FROM unnest(links) WITH ORDINALITY JOIN pg_class c ON c.oid = parent JOIN pg_namespace n ON n.oid = relnamespace);
END $$;

-- The part of a column's JSON that its type and collation decide.
CREATE OR REPLACE FUNCTION pgveil._type_facts(
    type oid, collation_oid oid, OUT name jsonb, OUT labels name[], OUT "collation" jsonb, OUT deterministic boolean
) STABLE LANGUAGE sql AS $$
    SELECT pgveil._name(typnamespace, typname),
           CASE WHEN typtype = 'e' THEN ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = type ORDER BY enumsortorder) END,
           (SELECT pgveil._name(collnamespace, collname) FROM pg_collation WHERE oid = collation_oid AND collprovider <> 'd'),
           NOT EXISTS (SELECT FROM pg_collation WHERE oid = collation_oid AND NOT collisdeterministic)
    FROM pg_type WHERE oid = type
$$;

-- Each table in the shape of model/policy.py. JSON is slow to build and to read, so it is left out for a table
-- whose digest is among `known`. The digest is of `facts`, and the JSON is made of nothing else.
CREATE OR REPLACE FUNCTION pgveil._tables_json(known text[]) RETURNS TABLE (name name[], digest text, body json)
STABLE LANGUAGE sql AS $$
WITH tables AS MATERIALIZED (
    SELECT t.*, CASE WHEN kind = 'view' AND problem IS NULL THEN pgveil._view_text(relation) END AS definition
    FROM pgveil._resolve() t
), names AS MATERIALIZED (
    SELECT relation, ARRAY[nspname, relname] AS name
    FROM tables JOIN pg_class c ON c.oid = relation JOIN pg_namespace n ON n.oid = relnamespace
), typed AS MATERIALIZED (
    SELECT t.relation, type, collation_oid FROM tables t, unnest(columns)
), types AS MATERIALIZED (
    SELECT type, collation_oid, pgveil._type_facts(type, collation_oid) AS facts FROM typed GROUP BY 1, 2
), indexes AS MATERIALIZED (
    SELECT relation, k.columns, bool_or(is_primary) AS is_primary
    FROM tables JOIN pgveil._unique_keys k USING (relation) WHERE k.columns <@ visible GROUP BY 1, 2
), facts AS MATERIALIZED (
    SELECT t.*, names.name, keys.primary_key, keys.others AS unique_keys, counted.keys AS checked_keys,
           comments.by_number AS comments, used.types,
           EXISTS (SELECT FROM pg_foreign_table WHERE pg_partition_root(ftrelid) = t.relation) AS sharded
    FROM tables t JOIN names USING (relation)
    LEFT JOIN (SELECT relation, min(columns) FILTER (WHERE is_primary) AS primary_key,
                      json_agg(columns ORDER BY columns) FILTER (WHERE NOT is_primary) AS others
               FROM indexes GROUP BY relation) AS keys USING (relation)
    LEFT JOIN (SELECT relation, json_agg(k.columns ORDER BY k.columns) AS keys
               FROM pgveil._checked_keys k JOIN tables USING (relation)
               WHERE CASE WHEN is_unique THEN NOT pgveil._is_unique_key(relation, k.columns) END
               GROUP BY relation) AS counted USING (relation)
    LEFT JOIN (SELECT relation, jsonb_object_agg(objsubid, description) AS by_number
               FROM tables JOIN pg_description ON objoid = relation AND classoid = 'pg_class'::regclass
               GROUP BY relation) AS comments USING (relation)
    LEFT JOIN (SELECT relation, string_agg(text, ' ' ORDER BY type, collation_oid) AS types
               FROM typed JOIN (SELECT type, collation_oid, facts::text AS text FROM types OFFSET 0) AS spelt
                   USING (type, collation_oid)
               WHERE greatest(type, collation_oid) >= 10000  -- PostgreSQL's own do not change.
               GROUP BY relation) AS used USING (relation)
), digested AS MATERIALIZED (
    SELECT f.*, encode(sha256(convert_to(f::text, 'UTF8')), 'base64') AS digest FROM facts f
)
SELECT name, digest, CASE WHEN digest NOT IN (SELECT unnest(known)) THEN json_build_object(
    'name', name,
    'columns', coalesce(described.visible, '[]'),
    'hidden_columns', coalesce(described.hidden, '[]'),
    -- A private table with a problem must not look public.
    'ownership', CASE WHEN private THEN json_build_object(
        'population', pgveil._table_name(coalesce(population, relation)), 'person', person,
        'path', pgveil._links_json(path), 'one_row_each', one_row_each IS TRUE,
        'people', pgveil._table_name(coalesce(people, relation)), 'details', kind = 'details') END,
    'primary_key', coalesce(primary_key, '{}'),
    'unique_keys', coalesce(unique_keys, '[]'),
    'checked_keys', coalesce(checked_keys, '[]'),
    'foreign_keys', pgveil._links_json(links),
    'agreeing_links', pgveil._links_json(agreeing_links),
    'comment', comments -> '0',
    'problem', coalesce(problem, CASE WHEN kind = 'view' AND definition IS NULL THEN pgveil._being_checked() END),
    'row_limit', row_limit,
    'row_filter', row_filter,
    'time', CASE WHEN time_column IS NOT NULL
                 THEN json_build_object('column', time_column, 'closes_after', extract(epoch FROM closes_after)) END,
    'reopenings', reopenings,
    'sharded', sharded,
    'definition', definition,
    'edition', edition) END
FROM digested LEFT JOIN (
    SELECT relation, json_agg(json ORDER BY number) FILTER (WHERE visible) AS visible,
           json_agg(json ORDER BY number) FILTER (WHERE NOT (visible OR is_virtual)) AS hidden
    FROM (
        SELECT c.*, json_build_object(
            'name', c.name, 'type', (facts).name, 'typmod', typmod, 'labels', (facts).labels,
            'collation', (facts).collation, 'deterministic', (facts).deterministic, 'not_null', not_null,
            'comment', comments -> number::text, 'virtual', is_virtual, 'diversity', diversity,
            'range', CASE WHEN pgveil._is_number(type) THEN range END,
            'values', CASE WHEN listed_values IS NOT NULL AND pgveil._is_listable(type) THEN listed_values END,
            'belongs_to_person', belongs_to_person IS TRUE) AS json
        FROM digested t, unnest(t.columns) AS c JOIN types USING (type, collation_oid)
        WHERE digest NOT IN (SELECT unnest(known))
    ) AS columns GROUP BY relation
) AS described USING (relation)
$$;

CREATE OR REPLACE FUNCTION pgveil._policy_but_tables() RETURNS jsonb STABLE LANGUAGE sql AS $$
SELECT jsonb_build_object(
    'version', pgveil.policy_version(), 'reader', reader, 'min_group_size', min_group_size, 'delta', delta,
    'budget_months', budget_months,
    'verifiers', (SELECT coalesce(jsonb_object_agg(name, verifier), '{}') FROM pgveil._analysts
                  WHERE verifier IS NOT NULL),
    'preferences', (SELECT coalesce(jsonb_object_agg(name, jsonb_build_object(
                        'epsilon', default_epsilon, 'rough_figures', rough_figures, 'target_error', target_error,
                        'round_seconds', CASE WHEN round_times THEN extract(epoch FROM refresh) END)), '{}')
                    FROM pgveil._analysts WHERE verifier IS NOT NULL),
    'awaited', ARRAY(SELECT jsonb_build_array(schema, name) FROM pgveil._names JOIN pgveil._declarations USING (relation)
                     LEFT JOIN (pg_class c JOIN pg_namespace n ON n.oid = relnamespace) ON c.oid = relation
                     WHERE (schema, name) IS DISTINCT FROM (nspname, relname) ORDER BY 1))
FROM pgveil._config
$$;

CREATE OR REPLACE FUNCTION pgveil.policy() RETURNS jsonb
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
SELECT pgveil._policy_but_tables()
       || jsonb_build_object('tables', ARRAY(SELECT body FROM pgveil._tables_json('{}') ORDER BY name))
$$;

-- For a proxy that has the tables with these digests already: the rest, and a digest and a body for each table.
CREATE OR REPLACE FUNCTION pgveil.policy_update(known text[]) RETURNS json
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB' LANGUAGE sql AS $$
SELECT json_build_array(pgveil._policy_but_tables(),
                        ARRAY(SELECT json_build_array(digest, body) FROM pgveil._tables_json(known) ORDER BY name))
$$;

CREATE OR REPLACE FUNCTION pgveil.schema_version() RETURNS int
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN (SELECT max(version) FROM pgveil._migrations);

-- Runs a query of the reader's, with the reader's rights and in its caller's snapshot. PostgreSQL plans no window
-- into a parallel worker, but it gives each of several costly calls of this to a worker of its own.
CREATE OR REPLACE FUNCTION pgveil._in_worker(query text) RETURNS SETOF record
STABLE PARALLEL SAFE COST 100000000 LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY EXECUTE query;
END $$;
