-- What the steward declared, and what still holds of it in the live catalog.

-- A regclass follows a rename, and is dumped as a name. A linked table stores only its first step.
CREATE TABLE pgveil._declarations (
    relation regclass PRIMARY KEY,
    declared_oid oid NOT NULL,  -- Differs from `relation` after a restore.
    declared_name text NOT NULL,
    kind text NOT NULL CHECK (kind IN ('public', 'person', 'rows', 'linked')),
    person text CHECK ((person IS NOT NULL) = (kind = 'person')),
    parent regclass CHECK ((parent IS NOT NULL) = (kind = 'linked')),
    columns text[],
    referenced text[],
    picked boolean NOT NULL DEFAULT false  -- The steward chose this link among several.
);

CREATE TABLE pgveil._declared_columns (
    relation regclass REFERENCES pgveil._declarations ON DELETE CASCADE,
    name text,
    number int2 NOT NULL,
    hidden boolean,  -- NULL: only while it is part of a key to other people.
    PRIMARY KEY (relation, name)
);

-- Private tables, undeclared ones that a person column refers to, and undeclared ones that lead to either.
CREATE RECURSIVE VIEW pgveil._personal (relation) AS
SELECT relation FROM pgveil._declarations WHERE kind <> 'public'
UNION
SELECT r.parent FROM pgveil._declarations d JOIN pgveil._references r USING (relation)
WHERE r.columns = ARRAY[d.person] AND r.parent NOT IN (SELECT relation FROM pgveil._declarations)
UNION
SELECT r.relation FROM _personal p JOIN pgveil._references r ON r.parent = p.relation
WHERE r.relation NOT IN (SELECT relation FROM pgveil._declarations);

-- The declared columns that are still there. The number tells a column from another that took its name,
-- but a restore renumbers them.
CREATE VIEW pgveil._columns AS
WITH keys_to_people AS MATERIALIZED (
    SELECT relation, unnest(columns) AS name FROM pgveil._references WHERE parent IN (TABLE pgveil._personal)
)
SELECT a.*, key.to_people,
       CASE WHEN d.kind = 'public' THEN c.hidden IS NOT TRUE
            -- It is computed when read, so one person's row could make a query fail.
            WHEN a.is_virtual THEN false
            ELSE coalesce(NOT c.hidden, NOT key.to_people OR a.name = ANY (coalesce(d.columns, ARRAY[d.person])), false)
       END AS visible
FROM pgveil._declarations d
JOIN pgveil._declared_columns c USING (relation)
JOIN pgveil._attributes a ON a.relation = c.relation AND a.name = c.name
                         AND (a.number = c.number OR d.relation <> d.declared_oid),
LATERAL (SELECT (c.relation, c.name) IN (TABLE keys_to_people) AS to_people) AS key;

CREATE FUNCTION pgveil._link_json(link pgveil._link) RETURNS jsonb STABLE LANGUAGE sql
RETURN jsonb_build_object('columns', link.columns, 'table', pgveil._table_name(link.parent),
                          'referenced', link.referenced, 'operator_schemas', link.operator_schemas,
                          'validated', link.validated);

CREATE FUNCTION pgveil._column_json(col pgveil._columns) RETURNS jsonb STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'name', col.name, 'type', pgveil._name(typnamespace, typname), 'typmod', col.typmod,
            'labels', CASE WHEN typtype = 'e' THEN
                ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = col.type ORDER BY enumsortorder) END,
            'collation', (SELECT pgveil._name(collnamespace, collname) FROM pg_collation
                          WHERE oid = col.collation_oid AND collprovider <> 'd'),
            'not_null', col.not_null, 'comment', col_description(col.relation, col.number))
        FROM pg_type WHERE oid = col.type);
END $$;

CREATE FUNCTION pgveil._can_read(reader regrole, relation regclass) RETURNS boolean STABLE LANGUAGE sql
RETURN (SELECT has_table_privilege(reader, oid, 'SELECT') AND has_schema_privilege(reader, relnamespace, 'USAGE')
        FROM pg_class WHERE oid = relation) IS TRUE;

-- Each declared table as it is now. A private table has a population only while its whole path holds.
CREATE FUNCTION pgveil._resolve() RETURNS TABLE (
    relation regclass, kind text, visible text[], columns jsonb, links pgveil._link[], problem text,
    population regclass, person text, path pgveil._link[], one_row_each boolean, all_owned boolean
) STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
WITH RECURSIVE columns AS MATERIALIZED (
    SELECT relation, array_agg(name) FILTER (WHERE NOT is_virtual) AS stored,
           array_agg(name) FILTER (WHERE visible) AS visible,
           array_agg(name) FILTER (WHERE not_null) AS not_null,
           bool_or(visible AND to_people) AS shows_people,
           jsonb_agg(pgveil._column_json(c) ORDER BY number) FILTER (WHERE visible) AS json
    FROM pgveil._columns c GROUP BY relation
), links AS MATERIALIZED (
    SELECT * FROM pgveil._links(ARRAY(SELECT relation FROM pgveil._declarations))
), tables AS MATERIALIZED (
    SELECT d.relation, d.kind, d.person, d.parent, c.visible, c.json, link::pgveil._link AS link,
           coalesce(
               (pgveil._obstacle(d.relation)).problem,
               CASE WHEN NOT pgveil._can_read(to_regrole(config.reader), d.relation)
                        THEN 'pgveil has lost the right to read it'
                    WHEN d.kind = 'public' AND c.shows_people
                        THEN 'it is public but has a foreign key to people'
                    WHEN d.kind = 'person' AND (d.person = ANY (c.stored) AND (
                        SELECT pgveil._compares_as(a.type) IS NOT NULL FROM pgveil._attributes a
                        WHERE a.relation = d.relation AND a.name = d.person)) IS NOT TRUE
                        THEN 'its person column has changed'
                    WHEN d.kind = 'linked' AND (link.columns <@ c.stored) IS NOT TRUE
                        THEN 'the foreign key that leads to its person has changed'
               END) AS problem,
           d.kind = 'rows' OR EXISTS (SELECT FROM pgveil._unique_keys k WHERE k.relation = d.relation
                                      AND k.columns <@ coalesce(d.columns, ARRAY[d.person])) AS is_unique,
           d.kind = 'rows' OR (coalesce(d.columns, ARRAY[d.person]) <@ c.not_null
                               AND link.validated IS NOT FALSE) IS TRUE AS is_total
    FROM pgveil._declarations d
    JOIN pg_class ON oid = d.relation
    CROSS JOIN (SELECT reader FROM pgveil._config LIMIT 1) AS config
    LEFT JOIN columns c ON c.relation = d.relation
    LEFT JOIN links link
        ON (link.relation, link.columns, link.parent, link.referenced) = (d.relation, d.columns, d.parent, d.referenced)
), paths AS (
    SELECT relation, relation AS population, person, '{}'::pgveil._link[] AS path, is_unique, is_total
    FROM tables WHERE kind IN ('person', 'rows') AND problem IS NULL
    UNION ALL
    SELECT t.relation, p.population, p.person, t.link || p.path, t.is_unique AND p.is_unique, t.is_total AND p.is_total
    FROM paths p JOIN tables t ON t.parent = p.relation AND t.problem IS NULL
)
SELECT t.relation, t.kind, coalesce(t.visible, '{}'), coalesce(t.json, '[]'),
       ARRAY(SELECT l::pgveil._link FROM links l JOIN columns parent ON parent.relation = l.parent
             WHERE l.relation = t.relation AND l.columns <@ t.visible AND l.referenced <@ parent.visible
             ORDER BY l.columns, l.parent, l.referenced),
       coalesce(t.problem, CASE WHEN t.kind <> 'public' AND p.relation IS NULL
                                THEN 'a table on the path to its person has changed' END),
       p.population, p.person, p.path, p.is_unique, p.is_total
FROM tables t LEFT JOIN paths p USING (relation)
$$;

CREATE VIEW pgveil.tables AS
SELECT relation AS name, kind <> 'public' AS private, population, person,
       (SELECT string_agg(format('%s (%s)', step.relation, array_to_string(step.columns, ', ')), ' -> '
                          ORDER BY ordinality) || ' -> ' || population
        FROM unnest(path) WITH ORDINALITY AS step) AS path,
       one_row_each,
       ARRAY(SELECT a.name FROM pgveil._attributes a WHERE a.relation = t.relation AND a.name <> ALL (visible)
             ORDER BY a.number) AS hidden_columns,
       problem
FROM pgveil._resolve() t
ORDER BY relation::text;

-- A digest of everything that `policy` reads, without the work of interpreting it.
CREATE FUNCTION pgveil.policy_version() RETURNS text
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
        ), types AS (
            SELECT atttypid AS oid FROM columns
            UNION SELECT (SELECT typbasetype FROM pg_type t WHERE t.oid = types.oid) FROM types
        ), names AS (
            SELECT oid, relname AS name, relnamespace AS namespace FROM pg_class WHERE oid = ANY (declared)
            UNION ALL SELECT oid, typname, typnamespace FROM pg_type WHERE oid = ANY (ARRAY(TABLE types))
            UNION ALL SELECT oid, collname, collnamespace FROM pg_collation
                      WHERE oid = ANY (ARRAY(SELECT DISTINCT attcollation FROM columns))
        ), facts (hash) AS (
            SELECT hash_record_extended((c.reader, min_group_size, delta), 0) FROM pgveil._config c
            UNION ALL SELECT hash_record_extended((name, verifier), 0) FROM pgveil._analysts
            UNION ALL SELECT hash_record_extended(d, 0) FROM pgveil._declarations d
            UNION ALL SELECT hash_record_extended(c, 0) FROM pgveil._declared_columns c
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
CREATE FUNCTION pgveil.policy() RETURNS jsonb
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
SELECT jsonb_build_object(
    'version', pgveil.policy_version(), 'reader', reader, 'min_group_size', min_group_size, 'delta', delta,
    'verifiers', (SELECT coalesce(jsonb_object_agg(name, verifier), '{}') FROM pgveil._analysts
                  WHERE verifier IS NOT NULL),
    'tables', ARRAY(
        SELECT jsonb_build_object(
            'name', pgveil._table_name(relation),
            'columns', t.columns,
            -- A private table with a problem must not look public.
            'ownership', CASE WHEN kind <> 'public' THEN jsonb_build_object(
                'population', pgveil._table_name(coalesce(population, relation)), 'person', person,
                'path', ARRAY(SELECT pgveil._link_json(step) FROM unnest(path) AS step),
                'one_row_each', one_row_each IS TRUE) END,
            'primary_key', coalesce(keys.primary_key, '[]'),
            'unique_keys', coalesce(keys.others, '[]'),
            'foreign_keys', ARRAY(SELECT pgveil._link_json(link) FROM unnest(links) AS link),
            'comment', obj_description(relation, 'pg_class'),
            'problem', problem)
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

CREATE FUNCTION pgveil.schema_version() RETURNS int
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN (SELECT max(version) FROM pgveil._migrations);
