-- The record of k-anonymous copies, and what `pgveil publish` needs to know beyond the policy.

CREATE OR REPLACE FUNCTION pgveil._keep_publications() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE insufficient_privilege USING
        MESSAGE = 'the record of publications is append-only',
        HINT = 'To withdraw a copy, drop its table.';
END $$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON pgveil.publications
EXECUTE FUNCTION pgveil._keep_publications();
ALTER TABLE pgveil.publications ENABLE ALWAYS TRIGGER append_only;

CREATE OR REPLACE FUNCTION pgveil._record_publication(
    source regclass, copy regclass, specification jsonb, rows bigint, suppressed bigint, classes bigint, ncp float8
) RETURNS void SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
    -- A declaration belongs to the name, so the copy would be exposed as an earlier table of that name was.
    SELECT pgveil._begin_declaring(copy);
    SELECT pgveil.undeclare(name) FROM pgveil.tables WHERE name = copy AND NOT private;
    INSERT INTO pgveil.publications (source, copy, method, k, l, t, rows, suppressed, classes, ncp, specification,
                                     source_relation, copy_relation)
    VALUES (source::text, copy::text, specification ->> 'method', (specification ->> 'k')::int,
            (specification ->> 'l')::int, (specification ->> 't')::numeric, rows, suppressed, classes, ncp,
            specification, source, copy)
$$;

-- The columns that would tie a row of a copy to its person or to its source row.
CREATE OR REPLACE FUNCTION pgveil._identifiers(target regclass) RETURNS TABLE (name text, reason text)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    WITH defaults AS (
        SELECT (pgveil._column_names(target, ARRAY[adnum]))[1] AS name, refobjid, refobjsubid
        FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
        WHERE adrelid = target AND refclassid = 'pg_class'::regclass
    ), direct (rank, name, reason) AS (
        SELECT 1, person, 'it is the person column' FROM pgveil._declarations
        WHERE relation = target AND person IS NOT NULL
        UNION ALL
        SELECT 2, name, 'it is a key that leads to people' FROM pgveil._columns WHERE relation = target AND to_people
        UNION ALL
        SELECT 3, columns[1], 'it is a unique key' FROM pgveil._unique_keys
        WHERE relation = target AND cardinality(columns) = 1
        UNION ALL
        SELECT 3, columns[1], 'it is a unique key' FROM pgveil._checked_keys
        WHERE relation = target AND cardinality(columns) = 1 AND is_unique
        UNION ALL
        SELECT 4, attname, 'it numbers the rows' FROM pg_attribute WHERE attrelid = target AND attidentity <> ''
        UNION ALL
        SELECT 4, name, 'it numbers the rows' FROM defaults JOIN pg_class ON oid = refobjid WHERE relkind = 'S'
    )
    SELECT DISTINCT ON (name) name, reason FROM (
        TABLE direct
        UNION ALL
        SELECT 5, d.name, format('it is generated from %I', direct.name) FROM defaults d JOIN direct
            ON refobjid = target AND ARRAY[direct.name] = pgveil._column_names(target, ARRAY[refobjsubid::int2])
    ) AS found ORDER BY name, rank
$$;
