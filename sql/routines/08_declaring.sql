-- Declaring single tables and columns, and the reader's grants that follow from it.

CREATE OR REPLACE FUNCTION pgveil._begin_declaring(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF relation IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the table must not be NULL', HINT = 'Name a table.';
    END IF;
    PERFORM pgveil._lock_config(), pgveil._forget_dropped_tables();
END $$;

-- Before another table can get a dropped one's OID.
CREATE OR REPLACE FUNCTION pgveil._forget_dropped_tables() RETURNS void LANGUAGE sql AS $$
    DELETE FROM pgveil._declarations WHERE pgveil._table_name(relation) IS NULL;
    DELETE FROM pgveil._declared_links WHERE pgveil._table_name(relation) IS NULL OR pgveil._table_name(parent) IS NULL;
    DELETE FROM pgveil._key_roles WHERE pgveil._table_name(relation) IS NULL OR pgveil._table_name(parent) IS NULL;
$$;

CREATE OR REPLACE FUNCTION pgveil._check_table(relation regclass, as_view boolean DEFAULT false) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    obstacle record := pgveil._obstacle(relation, as_view);
BEGIN
    IF obstacle.problem IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s cannot be declared: %s', relation, obstacle.problem), HINT = obstacle.remedy;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._declaration(target regclass) RETURNS pgveil._declarations
STABLE LANGUAGE plpgsql AS $$
DECLARE
    declaration pgveil._declarations := (SELECT d FROM pgveil._declarations d WHERE relation = target);
BEGIN
    IF declaration IS NULL THEN
        RAISE undefined_object USING
            MESSAGE = format('%s is not declared', target), HINT = 'pgveil.tables lists the declared tables.';
    END IF;
    RETURN declaration;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_private(target regclass) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF NOT (pgveil._declaration(target)).private THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s is not a private table', target), HINT = 'Name a table that pgveil.protect reached.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._attribute(target regclass, wanted text) RETURNS pgveil._attributes
STABLE LANGUAGE plpgsql AS $$
DECLARE
    attribute pgveil._attributes := (SELECT a FROM pgveil._attributes a WHERE relation = target AND name = wanted);
BEGIN
    IF attribute IS NULL THEN
        RAISE undefined_column USING
            MESSAGE = format('%s has no column %L', target, wanted),
            HINT = format('Its columns are %s.', (SELECT string_agg(quote_literal(name), ', ' ORDER BY number)
                                                  FROM pgveil._attributes WHERE relation = target));
    END IF;
    RETURN attribute;
END $$;

CREATE OR REPLACE FUNCTION pgveil._declared_column(target regclass, wanted text) RETURNS pgveil._attributes
STABLE SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    attribute pgveil._attributes := pgveil._attribute(target, wanted);
BEGIN
    IF NOT EXISTS (SELECT FROM pgveil._columns WHERE relation = target AND name = wanted) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('column %L is newer than the declaration of %s', wanted, target),
            HINT = 'Declare it again, with pgveil.protect, pgveil.expose or pgveil.declare_view.';
    END IF;
    RETURN attribute;
END $$;

-- A type's schema is also where its operators are.
CREATE OR REPLACE FUNCTION pgveil._schemas_used(target regclass) RETURNS SETOF regnamespace STABLE LANGUAGE sql AS $$
    SELECT relnamespace::regnamespace FROM pg_class WHERE oid = target
    UNION SELECT typnamespace FROM pgveil._attributes JOIN pg_type ON oid = type WHERE relation = target
    UNION SELECT collnamespace FROM pgveil._attributes JOIN pg_collation ON oid = collation_oid WHERE relation = target
    UNION SELECT oprnamespace FROM pg_constraint JOIN pg_operator o ON o.oid = ANY (conpfeqop) WHERE conrelid = target
$$;

-- Grants the reader what it lacks, as far as we may. Returns the statements that are left to the owners.
CREATE OR REPLACE FUNCTION pgveil._grant_reading(target regclass) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    reader regrole := (SELECT reader FROM pgveil._config);
    lacking record;
BEGIN
    FOR lacking IN
        SELECT format('GRANT USAGE ON SCHEMA %s TO %s;', namespace, reader) AS statement,
               has_schema_privilege(namespace, 'USAGE WITH GRANT OPTION') AS allowed
        FROM pgveil._schemas_used(target) AS namespace WHERE NOT has_schema_privilege(reader, namespace, 'USAGE')
        UNION ALL
        SELECT format('GRANT SELECT ON %s TO %s;', target, reader),
               has_table_privilege(target, 'SELECT WITH GRANT OPTION') AND has_schema_privilege(relnamespace, 'USAGE')
        FROM pg_class WHERE oid = target AND NOT has_table_privilege(reader, target, 'SELECT')
    LOOP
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

CREATE OR REPLACE FUNCTION pgveil._shut_reader_out(relations regclass[]) RETURNS void LANGUAGE plpgsql AS $$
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
        WHERE acl.grantee = reader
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

-- Declares a table with the columns it has now, and keeps its limits. A column that was hidden or sensitive
-- stays so, renamed or replaced.
CREATE OR REPLACE FUNCTION pgveil._declare(
    target regclass, kind text, person text DEFAULT NULL, link pgveil._link DEFAULT NULL, picked boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old pgveil._declarations := (SELECT d FROM pgveil._declarations d WHERE relation = target);
    columns pgveil._declared_columns[] := ARRAY(
        SELECT (target, a.name, a.number, bool_or(c.hidden) FILTER (WHERE c.hidden OR c.name = a.name),
                min(c.range) FILTER (WHERE c.name = a.name), max(c.diversity),
                min(c.listed_values) FILTER (WHERE c.name = a.name),
                bool_or(c.belongs_to_person) FILTER (WHERE c.name = a.name))::pgveil._declared_columns
        FROM pgveil._attributes a
        LEFT JOIN pgveil._declared_columns c
            ON c.relation = target AND (c.name = a.name OR c.number = a.number AND old.declared_oid = target)
        WHERE a.relation = target GROUP BY a.name, a.number);
BEGIN
    DELETE FROM pgveil._declarations WHERE relation = target;
    INSERT INTO pgveil._declarations (relation, declared_oid, declared_name, kind, person, parent, columns, referenced,
                                      picked, people_id, row_limit, row_filter, filter_columns)
    VALUES (target, target, target::text, kind, person, link.parent, link.columns, link.referenced,
            picked, CASE WHEN person = old.person THEN old.people_id END, old.row_limit, old.row_filter,
            coalesce(old.filter_columns, '{}'));
    INSERT INTO pgveil._declared_columns SELECT * FROM unnest(columns);
END $$;

CREATE OR REPLACE FUNCTION pgveil._warn_of_closed() RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    listing text := (SELECT string_agg(format('%s (%s)', name, problem), ', ') FROM pgveil.tables
                     WHERE problem IS NOT NULL);
BEGIN
    IF listing IS NOT NULL THEN
        RAISE WARNING 'declared, but closed to analysts: %', listing
            USING HINT = 'Declare them again, or undeclare them.';
    END IF;
END $$;

-- Only if a view reads them: the check reads the whole policy, and `hide` is called column by column.
CREATE OR REPLACE FUNCTION pgveil._warn_of_closed_views(relations regclass[]) RETURNS void STABLE LANGUAGE sql AS $$
    SELECT pgveil._warn_of_closed()
    WHERE EXISTS (SELECT FROM pgveil._declarations d, pgveil._reads(d.relation) r
                  WHERE d.kind = 'view' AND r.relation = ANY (relations))
$$;

CREATE OR REPLACE FUNCTION pgveil._check_shows_no_people(target regclass) RETURNS void
STABLE SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(SELECT name FROM pgveil._columns
                         WHERE relation = target AND visible AND to_people ORDER BY number);
BEGIN
    IF keys <> '{}' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s cannot be public with a visible foreign key to people: %s',
                             target, array_to_string(keys, ', ')),
            HINT = format('If its rows are about those people, call pgveil.protect on the table of people. '
                          'If not, use pgveil.expose(%L, hide => %L).', target, keys);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil.hide("table" regclass, "column" text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_declaring("table"), pgveil._declaration("table");
    -- A column that was added since can be hidden before the table is declared again.
    INSERT INTO pgveil._declared_columns (relation, name, number, hidden)
    SELECT relation, name, number, true FROM pgveil._attribute("table", "column")
    ON CONFLICT (relation, name) DO UPDATE SET hidden = true;
    PERFORM pgveil._warn_of_closed_views(ARRAY["table"]);
END $$;

CREATE OR REPLACE FUNCTION pgveil.show("table" regclass, "column" text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_declaring("table"), pgveil._declaration("table"), pgveil._declared_column("table", "column");
    UPDATE pgveil._declared_columns SET hidden = false WHERE relation = "table" AND name = "column";
    IF (pgveil._declaration("table")).kind = 'public' THEN
        PERFORM pgveil._check_shows_no_people("table");
    ELSIF (pgveil._attribute("table", "column")).is_virtual THEN
        RAISE feature_not_supported USING
            MESSAGE = 'a virtual generated column of a private table cannot be shown',
            HINT = 'It is computed when read, so one person''s row could make a query fail. Make it STORED.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._expose("table" regclass, hide text[], about_nobody boolean) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    said_before boolean := (SELECT about = 'nobody' FROM pgveil._declarations WHERE relation = "table");
BEGIN
    PERFORM pgveil._begin_declaring("table"), pgveil._check_table("table");
    IF EXISTS (SELECT FROM pgveil._declarations WHERE relation = "table" AND private) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s is private', "table"),
            HINT = 'To make every row of it public, call pgveil.undeclare first.';
    END IF;
    PERFORM pgveil._declare("table", 'public');
    UPDATE pgveil._declarations SET about = 'nobody' WHERE relation = "table" AND coalesce(about_nobody, said_before);
    PERFORM pgveil.hide("table", name) FROM unnest(coalesce(hide, '{NULL}')) AS name;
    PERFORM pgveil._check_shows_no_people("table"), pgveil._let_reader_in(ARRAY["table"]);
END $$;

-- Not a SECURITY DEFINER, since it counts rows as the reader. Without `about_nobody`, the steward's last word holds.
CREATE OR REPLACE FUNCTION pgveil.expose("table" regclass, hide text[] DEFAULT '{}', about_nobody boolean DEFAULT NULL)
RETURNS void SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._expose("table", hide, about_nobody);
    PERFORM pgveil._check_not_details("table");
END $$;

-- A table, and then those that reach their person through it.
CREATE OR REPLACE FUNCTION pgveil._below(target regclass) RETURNS regclass[] STABLE LANGUAGE sql AS $$
    WITH RECURSIVE below (relation) AS (
        SELECT target
        UNION SELECT d.relation FROM below JOIN pgveil._declarations d ON d.parent = below.relation
    )
    SELECT array_agg(relation) FROM below
$$;

-- Like `protect`, it covers the tables that reach their person through this one.
CREATE OR REPLACE FUNCTION pgveil.undeclare("table" regclass) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    relations regclass[];
BEGIN
    PERFORM pgveil._begin_declaring("table"), pgveil._declaration("table");
    relations := pgveil._below("table");
    DELETE FROM pgveil._declarations WHERE relation = ANY (relations);
    DELETE FROM pgveil._key_roles WHERE relation = ANY (relations) AND role = 'agreeing';
    PERFORM pgveil._shut_reader_out(relations), pgveil._warn_of_closed_views(relations);
    IF cardinality(relations) > 1 THEN
        RAISE NOTICE 'also undeclared, as their paths led through %: %', "table", array_to_string(relations[2:], ', ');
    END IF;
END $$;
