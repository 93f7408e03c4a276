-- What still holds of the declarations in the live catalog, for stewards and for proxies.

CREATE OR REPLACE FUNCTION pgveil._link_json(link pgveil._link) RETURNS jsonb STABLE LANGUAGE sql
RETURN jsonb_build_object('columns', link.columns, 'table', pgveil._table_name(link.parent),
                          'referenced', link.referenced, 'operator_schemas', link.operator_schemas,
                          'validated', link.validated);

CREATE OR REPLACE FUNCTION pgveil._key_text(columns text[], parent regclass) RETURNS text STABLE LANGUAGE sql
RETURN format('(%s) -> %s', array_to_string(columns, ', '), parent);

CREATE OR REPLACE FUNCTION pgveil._column_json(col pgveil._columns) RETURNS jsonb STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'name', col.name, 'type', pgveil._name(typnamespace, typname), 'typmod', col.typmod,
            'labels', CASE WHEN typtype = 'e' THEN
                ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = col.type ORDER BY enumsortorder) END,
            'collation', (SELECT pgveil._name(collnamespace, collname) FROM pg_collation
                          WHERE oid = col.collation_oid AND collprovider <> 'd'),
            'not_null', col.not_null, 'comment', col_description(col.relation, col.number),
            'deterministic', NOT EXISTS (SELECT FROM pg_collation
                                         WHERE oid = col.collation_oid AND NOT collisdeterministic),
            'range', CASE WHEN pgveil._is_number(col.type) THEN col.range END, 'diversity', col.diversity,
            'virtual', col.is_virtual, 'values', CASE WHEN pgveil._is_listable(col.type) THEN col.listed_values END,
            'belongs_to_person', col.belongs_to_person IS TRUE)
        FROM pg_type WHERE oid = col.type);
END $$;

CREATE OR REPLACE FUNCTION pgveil._can_read(reader regrole, relation regclass) RETURNS boolean STABLE LANGUAGE sql
RETURN (SELECT has_table_privilege(reader, oid, 'SELECT') AND has_schema_privilege(reader, relnamespace, 'USAGE')
        FROM pg_class WHERE oid = relation) IS TRUE;

-- Each declared table as it is now. A private table has a population only while its whole path holds.
CREATE OR REPLACE FUNCTION pgveil._resolve() RETURNS TABLE (
    relation regclass, kind text, private boolean, row_limit int, row_filter text, problem text,
    visible text[], columns jsonb, hidden_columns jsonb,
    links pgveil._link[], agreeing_links pgveil._link[],
    declared_links pgveil._declared_links[], ignored_keys pgveil._ignored[],
    population regclass, people regclass, person text, path pgveil._link[], one_row_each boolean, all_owned boolean
) STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
WITH RECURSIVE columns AS MATERIALIZED (
    SELECT relation, array_agg(name) FILTER (WHERE NOT is_virtual) AS stored,
           array_agg(name) FILTER (WHERE visible) AS visible,
           array_agg(name) FILTER (WHERE not_null) AS not_null,
           bool_or(visible AND to_people) AS shows_people,
           count(*) FILTER (WHERE diversity IS NOT NULL AND pgveil._compares_as(type) IS NOT NULL) AS sensitive,
           jsonb_agg(pgveil._column_json(c) ORDER BY number) FILTER (WHERE visible) AS json,
           jsonb_agg(pgveil._column_json(c) ORDER BY number) FILTER (WHERE NOT (visible OR is_virtual)) AS hidden_json
    FROM pgveil._columns c GROUP BY relation
), links AS MATERIALIZED (
    -- Between declared columns.
    SELECT l.*, l.columns <@ own.visible AND l.referenced <@ parent.visible AS visible, l AS link
    FROM pgveil._links(ARRAY(SELECT relation FROM pgveil._declarations)) l
    JOIN columns own USING (relation) LEFT JOIN columns parent ON parent.relation = l.parent
    WHERE l.columns <@ own.stored AND (l.referenced <@ parent.stored OR parent.relation IS NULL)
), steps AS MATERIALIZED (
    SELECT 'linked' AS kind, (link).*, link FROM links
    UNION ALL SELECT 'details', step.*, step FROM links, pgveil._backward(link) AS step
), tables AS MATERIALIZED (
    SELECT d.*, c.visible, c.json, c.hidden_json, l.link,
           coalesce(
               (pgveil._obstacle(d.relation, as_view => d.kind = 'view')).problem,
               CASE WHEN d.kind = 'view' AND d.relation IN (SELECT view FROM pgveil._unseen_reads)
                        THEN 'it reads a table or column that analysts cannot see'
                    WHEN d.kind <> 'view' AND NOT pgveil._can_read(to_regrole(config.reader), d.relation)
                        THEN 'pgveil has lost the right to read it'
                    WHEN d.kind = 'public' AND c.shows_people
                        THEN 'it is public but has a foreign key to people'
                    WHEN d.about = 'people'
                        THEN 'it is public but looks like people''s own details'
                    WHEN d.kind = 'person' AND (d.person = ANY (c.stored) AND (
                        SELECT pgveil._compares_as(a.type) IS NOT NULL FROM pgveil._attributes a
                        WHERE a.relation = d.relation AND a.name = d.person)) IS NOT TRUE
                        THEN 'its person column has changed'
                    WHEN d.parent IS NOT NULL AND l.relation IS NULL
                        THEN 'the foreign key that leads to its person has changed'
                    WHEN NOT d.filter_columns <@ coalesce(c.stored, '{}')
                        THEN 'a column that its row filter needs has changed'
                    WHEN coalesce(c.sensitive, 0) < (SELECT count(diversity) FROM pgveil._declared_columns
                                                     WHERE relation = d.relation)
                        THEN 'a sensitive column has changed'
                    -- A link does not follow a rename, so under its new name the key would not be hidden.
                    WHEN EXISTS (SELECT FROM pgveil._declared_links k JOIN pg_class ON oid = k.parent
                                 WHERE k.relation = d.relation AND NOT k.columns <@ ARRAY(
                                     SELECT name FROM pgveil._attributes WHERE relation = d.relation))
                        THEN 'a column of a declared link has changed'
               END) AS problem,
           d.kind = 'rows' OR EXISTS (SELECT FROM pgveil._unique_keys k WHERE k.relation = d.relation
                                      AND k.columns <@ coalesce(d.columns, ARRAY[d.person])) AS is_unique,
           d.kind = 'rows' OR (coalesce(d.columns, ARRAY[d.person]) <@ c.not_null
                               AND l.validated IS NOT FALSE) IS TRUE AS is_total
    FROM pgveil._declarations d
    JOIN pg_class ON oid = d.relation
    CROSS JOIN (SELECT reader FROM pgveil._config LIMIT 1) AS config
    LEFT JOIN columns c ON c.relation = d.relation
    LEFT JOIN steps l ON (l.kind, l.relation, l.columns, l.parent, l.referenced)
                       = (d.kind, d.relation, d.columns, d.parent, d.referenced)
), paths AS (
    SELECT relation, relation AS population, people, person, '{}'::pgveil._link[] AS path, is_unique, is_total
    FROM tables JOIN pgveil._people USING (relation) WHERE kind IN ('person', 'rows') AND problem IS NULL
    UNION ALL
    SELECT t.relation, p.population, p.people, p.person, t.link || p.path,
           t.is_unique AND p.is_unique, t.is_total AND p.is_total
    FROM paths p JOIN tables t ON t.parent = p.relation AND t.problem IS NULL
), reads AS MATERIALIZED (
    SELECT r.* FROM tables t, pgveil._reads(t.relation) r WHERE t.kind = 'view'
), closed AS (
    SELECT relation FROM tables WHERE problem IS NOT NULL OR private AND relation NOT IN (SELECT relation FROM paths)
    UNION SELECT view FROM closed JOIN reads USING (relation)
), agreeing AS MATERIALIZED (
    SELECT * FROM links JOIN pgveil._agreeing USING (relation, columns, parent, referenced)
    WHERE relation NOT IN (TABLE closed) AND parent NOT IN (TABLE closed)
)
SELECT t.relation, t.kind, t.private, t.row_limit, t.row_filter,
       CASE WHEN t.problem IS NOT NULL OR t.relation NOT IN (TABLE closed) THEN t.problem
            WHEN t.private THEN 'a table on the path to its person has changed'
            ELSE 'a table that it reads has changed' END,
       coalesce(t.visible, '{}'), coalesce(t.json, '[]'), coalesce(t.hidden_json, '[]'),
       ARRAY(SELECT link FROM links l WHERE l.relation = t.relation AND l.visible
             ORDER BY l.columns, l.parent, l.referenced),
       ARRAY(SELECT link FROM agreeing l WHERE l.relation = t.relation ORDER BY l.columns, l.parent, l.referenced),
       ARRAY(SELECT k FROM pgveil._declared_links k WHERE k.relation = t.relation ORDER BY k),
       ARRAY(SELECT k FROM pgveil._ignored k WHERE k.relation = t.relation ORDER BY k),
       p.population, p.people, p.person, p.path, p.is_unique, p.is_total
FROM tables t LEFT JOIN paths p USING (relation)
$$;

CREATE OR REPLACE VIEW pgveil.tables AS
SELECT relation AS name, private, population, person,
       (SELECT string_agg(format('%s (%s) %s ', step.relation, array_to_string(step.columns, ', '),
                                 CASE d.kind WHEN 'details' THEN format('<- (%s)', array_to_string(step.referenced, ', '))
                                             ELSE '->' END), '' ORDER BY ordinality) || population
        FROM unnest(path) WITH ORDINALITY AS step JOIN pgveil._declarations d USING (relation)) AS path,
       one_row_each,
       ARRAY(SELECT a.name FROM pgveil._attributes a WHERE a.relation = t.relation AND a.name <> ALL (visible)
             ORDER BY a.number) AS hidden_columns,
       problem, kind = 'view' AS is_view, people,
       ARRAY(SELECT pgveil._key_text(k.columns, k.parent) FROM unnest(declared_links) AS k) AS links,
       ARRAY(SELECT pgveil._key_text(k.columns, k.parent) FROM unnest(ignored_keys) AS k) AS ignored_keys,
       ARRAY(SELECT pgveil._key_text(k.columns, k.parent) FROM unnest(agreeing_links) AS k
             JOIN pgveil._key_roles USING (relation, columns, parent, referenced)) AS same_person,
       row_filter, row_limit, marks.ranges, marks.sensitive,
       relation IN (SELECT relation FROM pgveil._declarations WHERE about = 'nobody') AS about_nobody,
       marks.listed_values, coalesce(marks.belongs_to_person, '{}') AS belongs_to_person
FROM pgveil._resolve() t,
LATERAL (
    SELECT jsonb_object_agg(name, range) FILTER (WHERE range IS NOT NULL) AS ranges,
           jsonb_object_agg(name, diversity) FILTER (WHERE diversity IS NOT NULL) AS sensitive,
           jsonb_object_agg(name, listed_values) FILTER (WHERE listed_values IS NOT NULL) AS listed_values,
           array_agg(name ORDER BY number) FILTER (WHERE belongs_to_person) AS belongs_to_person
    FROM pgveil._declared_columns c WHERE c.relation = t.relation
) AS marks
ORDER BY relation::text;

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
        ), facts (hash) AS (
            SELECT hash_record_extended((c.reader, min_group_size, delta), 0) FROM pgveil._config c
            UNION ALL SELECT hash_record_extended((name, verifier, default_epsilon, refresh, round_times, rough_figures,
                                                   target_error), 0)
                      FROM pgveil._analysts
            UNION ALL SELECT hash_record_extended(d, 0) FROM pgveil._declarations d
            UNION ALL SELECT hash_record_extended(c, 0) FROM pgveil._declared_columns c
            UNION ALL SELECT hash_record_extended(k, 0) FROM pgveil._key_roles k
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
            UNION ALL SELECT hash_record_extended((oid, relkind, relrowsecurity, relispartition,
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
            -- Undeclared tables' keys too: they decide which columns lead to people.
            UNION ALL SELECT hash_record_extended((oid, conindid, convalidated, pg_partition_root(conrelid),
                                                   pg_partition_root(confrelid)), 0) FROM pg_constraint
                      WHERE contype = 'f' AND conparentid = 0 OR contype = 'n' AND NOT convalidated
            UNION ALL SELECT hash_record_extended(u, 0) FROM pgveil._unenforced u WHERE relation = ANY (declared)
            UNION ALL SELECT hash_record_extended((enumtypid, enumlabel, enumsortorder), 0) FROM pg_enum
                      WHERE enumtypid = ANY (ARRAY(TABLE types))
            UNION ALL SELECT hash_record_extended((objoid, objsubid, description), 0) FROM pg_description
                      WHERE objoid = ANY (declared) AND classoid = 'pg_class'::regclass
        )
        -- A record's hash is linear in its fields', so without a second round two swapped names would cancel.
        SELECT sum(hashint8extended(hash, hash))::text FROM facts);
END $$;

-- The shape of model/policy.py.
CREATE OR REPLACE FUNCTION pgveil.policy() RETURNS jsonb
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
SELECT jsonb_build_object(
    'version', pgveil.policy_version(), 'reader', reader, 'min_group_size', min_group_size, 'delta', delta,
    'verifiers', (SELECT coalesce(jsonb_object_agg(name, verifier), '{}') FROM pgveil._analysts
                  WHERE verifier IS NOT NULL),
    'preferences', (SELECT coalesce(jsonb_object_agg(name, jsonb_build_object(
                        'epsilon', default_epsilon, 'rough_figures', rough_figures, 'target_error', target_error,
                        'round_seconds', CASE WHEN round_times THEN extract(epoch FROM refresh) END)), '{}')
                    FROM pgveil._analysts WHERE verifier IS NOT NULL),
    'tables', ARRAY(
        SELECT jsonb_build_object(
            'name', pgveil._table_name(relation),
            'columns', t.columns,
            -- A private table with a problem must not look public.
            'ownership', CASE WHEN private THEN jsonb_build_object(
                'population', pgveil._table_name(coalesce(population, relation)), 'person', person,
                'path', ARRAY(SELECT pgveil._link_json(step) FROM unnest(path) AS step),
                'one_row_each', one_row_each IS TRUE, 'people', pgveil._table_name(coalesce(people, relation)),
                'details', kind = 'details') END,
            'primary_key', coalesce(keys.primary_key, '[]'),
            'unique_keys', coalesce(keys.others, '[]'),
            'foreign_keys', ARRAY(SELECT pgveil._link_json(link) FROM unnest(links) AS link),
            'comment', obj_description(relation, 'pg_class'),
            'problem', problem,
            'hidden_columns', hidden_columns,
            'row_limit', row_limit,
            'sharded', EXISTS (SELECT FROM pg_foreign_table WHERE pg_partition_root(ftrelid) = relation),
            'row_filter', row_filter,
            'agreeing_links', ARRAY(SELECT pgveil._link_json(link) FROM unnest(agreeing_links) AS link),
            'definition', CASE WHEN kind = 'view' THEN pgveil._spelling(relation) END)
        FROM pgveil._resolve() t,
        LATERAL (
            SELECT jsonb_agg(columns) FILTER (WHERE is_primary) -> 0 AS primary_key,
                   jsonb_agg(columns ORDER BY columns) FILTER (WHERE NOT is_primary) AS others
            FROM (SELECT k.columns, bool_or(is_primary) AS is_primary FROM pgveil._unique_keys k
                  WHERE k.relation = t.relation AND k.columns <@ visible GROUP BY k.columns) AS distinct_keys
        ) AS keys
        ORDER BY relation::text))
FROM pgveil._config
$$;

CREATE OR REPLACE FUNCTION pgveil.schema_version() RETURNS int
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN (SELECT max(version) FROM pgveil._migrations);
