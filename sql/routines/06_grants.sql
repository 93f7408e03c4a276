-- The reader's grants, which follow from the declarations.

-- A type's schema is also where its operators are.
CREATE OR REPLACE FUNCTION pgveil._schemas_used(target regclass) RETURNS SETOF regnamespace STABLE LANGUAGE sql AS $$
    SELECT relnamespace::regnamespace FROM pg_class WHERE oid = target
    UNION SELECT typnamespace FROM pgveil._attributes JOIN pg_type ON oid = type WHERE relation = target
    UNION SELECT collnamespace FROM pgveil._attributes JOIN pg_collation ON oid = collation_oid WHERE relation = target
    UNION SELECT oprnamespace FROM pg_constraint JOIN pg_operator o ON o.oid = ANY (conpfeqop) WHERE conrelid = target
$$;

-- What the reader lacks, and whether we may grant it.
CREATE OR REPLACE FUNCTION pgveil._lacking_grants(target regclass) RETURNS TABLE (statement text, allowed boolean)
STABLE LANGUAGE plpgsql AS $$
DECLARE
    reader regrole := (SELECT to_regrole(reader) FROM pgveil._config);
BEGIN
    RETURN QUERY
    SELECT format('GRANT USAGE ON SCHEMA %s TO %s;', namespace, reader),
           has_schema_privilege(namespace, 'USAGE WITH GRANT OPTION')
    FROM pgveil._schemas_used(target) AS namespace WHERE NOT has_schema_privilege(reader, namespace, 'USAGE')
    UNION ALL
    SELECT format('GRANT SELECT ON %s TO %s;', target, reader),
           has_table_privilege(target, 'SELECT WITH GRANT OPTION') AND has_schema_privilege(relnamespace, 'USAGE')
    FROM pg_class WHERE oid = target AND NOT has_table_privilege(reader, target, 'SELECT');
END $$;

-- Grants the reader what it lacks, as far as we may. Returns the statements that are left to the owners.
CREATE OR REPLACE FUNCTION pgveil._grant_reading(target regclass) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    lacking record;
BEGIN
    FOR lacking IN SELECT * FROM pgveil._lacking_grants(target) LOOP
        IF lacking.allowed THEN
            EXECUTE lacking.statement;
        ELSE
            RETURN NEXT lacking.statement;
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgveil._let_reader_in(relations regclass[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    statements text := (SELECT string_agg(DISTINCT statement, ' ')
                        FROM unnest(relations) AS relation, pgveil._grant_reading(relation) AS statement);
BEGIN
    IF statements IS NOT NULL THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('pgveil, which acts as "%s", may not grant its reader access', current_user),
            HINT = 'Have their owners run this, and try again: ' || statements;
    END IF;
END $$;

-- With `schemas`, also out of those that no declared table uses.
CREATE OR REPLACE FUNCTION pgveil._shut_reader_out(relations regclass[], schemas boolean DEFAULT true) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    reader regrole := (SELECT to_regrole(reader) FROM pgveil._config);
    extra record;
BEGIN
    FOR extra IN
        SELECT format('REVOKE SELECT ON %s FROM %s;', oid::regclass, reader) AS statement,
               pg_has_role(acl.grantor, 'USAGE') AND has_schema_privilege(relnamespace, 'USAGE') AS allowed
        FROM pg_class, aclexplode(relacl) AS acl WHERE oid = ANY (relations) AND acl.grantee = reader
        UNION ALL
        SELECT format('REVOKE USAGE ON SCHEMA %I FROM %s;', nspname, reader), pg_has_role(acl.grantor, 'USAGE')
        FROM pg_namespace, aclexplode(nspacl) AS acl
        WHERE schemas AND acl.grantee = reader AND nspname <> 'pgveil'
          AND oid NOT IN (SELECT pgveil._schemas_used(relation) FROM pgveil._declarations WHERE kind <> 'view')
    LOOP
        IF extra.allowed THEN
            EXECUTE extra.statement;
        ELSE
            RAISE WARNING 'pgveil may not take back a grant that someone else made'
                USING HINT = 'Have them run this: ' || extra.statement;
        END IF;
    END LOOP;
END $$;
