-- Declaring single tables and columns.

CREATE OR REPLACE FUNCTION pgveil._begin_declaring(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF relation IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the table must not be NULL', HINT = 'Name a table.';
    END IF;
    PERFORM pgveil._lock_config(), pgveil._renumber_restored();
    IF pgveil._follow_names() THEN
        PERFORM pgveil._admit_rebuilt();
    END IF;
END $$;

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

-- A table's columns as they are now, each with all that was said of its name. A column that was hidden or sensitive
-- stays so, renamed or replaced, and so does a hidden name that is missing for now.
CREATE OR REPLACE FUNCTION pgveil._columns_to_declare(target regclass, by_number boolean, hide_new boolean)
RETURNS pgveil._declared_columns[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT jsonb_populate_record(namesake, jsonb_build_object(
            'relation', target, 'name', a.name, 'number', a.number, 'type', pgveil._type_text(a),
            'hidden', CASE WHEN former.hidden OR hide_new AND namesake.name IS NULL THEN true ELSE namesake.hidden END,
            'diversity', greatest(namesake.diversity, former.diversity)))
        FROM pgveil._attributes a
        LEFT JOIN pgveil._declared_columns namesake ON namesake.relation = target AND namesake.name = a.name,
        LATERAL (SELECT bool_or(hidden) AS hidden, max(diversity) AS diversity FROM pgveil._declared_columns
                 WHERE by_number AND relation = target AND number = a.number) AS former
        WHERE a.relation = target
        UNION ALL
        SELECT jsonb_populate_record(NULL::pgveil._declared_columns,
                                     jsonb_build_object('relation', target, 'name', name, 'number', 0, 'hidden', true))
        FROM pgveil._declared_columns
        WHERE relation = target AND hidden AND name NOT IN (SELECT name FROM pgveil._attributes WHERE relation = target));
END $$;

-- The hidden and sensitive columns that a replacement lacks. Any of its new columns could be one of them, renamed.
CREATE OR REPLACE FUNCTION pgveil._lost_in_rebuild(target regclass) RETURNS text STABLE LANGUAGE sql
RETURN (SELECT string_agg(quote_ident(name), ', ' ORDER BY name) FROM pgveil._declared_columns
        WHERE relation = target AND type IS NOT NULL
          AND name NOT IN (SELECT name FROM pgveil._attributes WHERE relation = target)
          AND (hidden OR diversity IS NOT NULL OR hidden IS NULL AND name IN (
              SELECT unnest(columns) FROM pgveil._references
              WHERE relation = target AND parent IN (TABLE pgveil._personal))));

-- Declares a table with the columns it has now, under the name it has now. All else that was said of it stays.
CREATE OR REPLACE FUNCTION pgveil._declare(
    target regclass, kind text, person text DEFAULT NULL, link pgveil._link DEFAULT NULL, picked boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old pgveil._declarations;
    lost text;
    columns pgveil._declared_columns[];
    means_the_same boolean;
BEGIN
    PERFORM pgveil._record_name(target, settle => true);
    SELECT * INTO old FROM pgveil._declarations WHERE relation = target;
    IF old.rebuilt THEN
        lost := pgveil._lost_in_rebuild(target);
    END IF;
    columns := pgveil._columns_to_declare(target, by_number => old.declared_oid = target, hide_new => lost IS NOT NULL);
    IF lost IS NOT NULL THEN
        RAISE WARNING 'since its rebuild % lacks %, so any new columns are hidden', target, lost
            USING HINT = 'One of them may be the same column under another name. pgveil.show makes a column visible.';
    END IF;
    means_the_same := NOT old.rebuilt AND old.declared_name = target::text AND NOT EXISTS (
        SELECT FROM pgveil._declared_columns c JOIN unnest(columns) AS now USING (relation, name)
        WHERE c.relation = target AND now.number NOT IN (0, c.number));
    DELETE FROM pgveil._declarations WHERE relation = target;
    INSERT INTO pgveil._declarations (relation, declared_oid, declared_name, kind, person, parent, columns, referenced,
                                      picked, people_id, row_limit, row_filter, filter_columns,
                                      owner, allow_rebuilds, edition, time_column, closes_after, reopenings)
    VALUES (target, target, target::text, kind, person, link.parent, link.columns, link.referenced,
            picked, CASE WHEN person = old.person THEN old.people_id END, old.row_limit, old.row_filter,
            coalesce(old.filter_columns, '{}'),
            (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = target),
            (kind = 'public' AND old.allow_rebuilds) IS TRUE,
            CASE WHEN means_the_same THEN old.edition ELSE gen_random_uuid() END,
            old.time_column, old.closes_after, coalesce(old.reopenings, '[]'));
    INSERT INTO pgveil._declared_columns SELECT * FROM unnest(columns);
    PERFORM pgveil._inherit(target);
END $$;

-- Before a table is made public, or a view is declared: either would do without a private table's restrictions.
CREATE OR REPLACE FUNCTION pgveil._check_was_not_private(target regclass) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pgveil._declarations WHERE relation = target AND private) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s is private', target),
            HINT = 'To make every row of it public, call pgveil.undeclare first.';
    ELSIF pgveil._was_private(target) IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s was private, as %s', target, pgveil._was_private(target)),
            HINT = format('To make every row of it public, call pgveil.forget(%L) first.', target);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._warn_of_closed() RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    listing text := (SELECT string_agg(format('%s (%s)', relation, problem), ', ' ORDER BY relation::text)
                     FROM pgveil._resolve() WHERE problem IS NOT NULL);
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
    PERFORM pgveil._check_was_not_private("table");
    PERFORM pgveil._declare("table", 'public'), pgveil._remember_keys(ARRAY["table"]);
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
    DELETE FROM pgveil._seen_keys WHERE relation = ANY (relations) AND NOT inherited;
    DELETE FROM pgveil._left_behind WHERE relation = ANY (relations);
    PERFORM pgveil._shut_reader_out(relations), pgveil._warn_of_closed_views(relations);
    IF cardinality(relations) > 1 THEN
        RAISE NOTICE 'also undeclared, as their paths led through %: %', pgveil._label("table"),
            (SELECT string_agg(pgveil._label(relation), ', ') FROM unnest(relations[2:]) AS relation);
    END IF;
    -- Declared tables may still lead through these.
    PERFORM pgveil._remember_keys(ARRAY(SELECT parent FROM pgveil._seen_keys WHERE parent = ANY (relations)));
    PERFORM pgveil._forget_unused();
END $$;
