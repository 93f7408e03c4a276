-- Protecting a table, and giving an owner to every table whose foreign keys lead to it.

-- `start`, and the tables that reach it by `links` without passing through `avoiding`.
CREATE OR REPLACE FUNCTION pgveil._reach(start regclass[], links pgveil._link[], avoiding regclass DEFAULT NULL)
RETURNS regclass[] IMMUTABLE LANGUAGE sql AS $$
    WITH RECURSIVE reached (relation) AS (
        SELECT unnest(start)
        UNION
        SELECT link.relation FROM reached JOIN unnest(links) AS link ON link.parent = reached.relation
        WHERE link.relation IS DISTINCT FROM avoiding
    )
    SELECT array_agg(relation) FROM reached
$$;

-- The links by which a table could get its owner. A table that was given to `protect` needs none, and a
-- public one whose key is hidden stays public. A table of details is no way to people, as they may share its rows.
CREATE OR REPLACE FUNCTION pgveil._possible_links(skip regclass[]) RETURNS pgveil._link[] STABLE LANGUAGE sql AS $$
    WITH visible AS MATERIALIZED (
        SELECT relation, array_agg(name) AS names FROM pgveil._columns WHERE visible GROUP BY relation
    )
    SELECT coalesce(array_agg(link), '{}')
    FROM pgveil._links(ARRAY(SELECT relation FROM pgveil._references WHERE relation <> ALL (skip))) AS link
    LEFT JOIN pgveil._declarations d USING (relation)
    LEFT JOIN visible USING (relation)
    WHERE link.parent <> link.relation AND pgveil._role(link) IS NULL
      AND link.parent NOT IN (SELECT relation FROM pgveil._declarations WHERE kind = 'details')
      AND (d.kind IS NULL OR d.kind = 'linked' OR d.kind = 'public' AND link.columns && visible.names)
$$;

-- Remembers the keys in `ignore` and `same_person`, frees those in `via`, and returns those in `same_person`.
CREATE OR REPLACE FUNCTION pgveil._assign_roles(via text[], ignore text[], same_person text[]) RETURNS pgveil._link[]
LANGUAGE plpgsql AS $$
DECLARE
    links pgveil._link[] := ARRAY(SELECT pgveil._links(ARRAY(SELECT relation FROM pgveil._references))
                                  WHERE via || ignore || same_person <> '{}');
    key record;
BEGIN
    FOR key IN
        SELECT pgveil._find_link(label, links) AS link, array_agg(DISTINCT role) AS roles
        FROM (SELECT unnest(via), NULL UNION SELECT unnest(ignore), 'ignored'
              UNION SELECT unnest(same_person), 'agreeing') AS named (label, role)
        GROUP BY 1
    LOOP
        IF cardinality(key.roles) > 1 THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('%s is in more than one of via, ignore and same_person', pgveil._link_label(key.link)),
                HINT = 'Name it in one of them.';
        END IF;
        PERFORM pgveil._set_role(key.link, key.roles[1]);
    END LOOP;
    RETURN ARRAY(SELECT pgveil._find_link(label, links) FROM unnest(same_person) AS label);
END $$;

-- The steward's choices: those in `via`, and earlier ones for the other tables.
CREATE OR REPLACE FUNCTION pgveil._picks(via text[], links pgveil._link[]) RETURNS pgveil._link[]
STABLE LANGUAGE plpgsql AS $$
DECLARE
    picks pgveil._link[] := ARRAY(SELECT DISTINCT pgveil._find_link(label, links) FROM unnest(via) AS label);
    twice text := (SELECT relation FROM unnest(picks) GROUP BY relation HAVING count(*) > 1 LIMIT 1);
BEGIN
    IF twice IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('via names two keys of %s', twice), HINT = 'A row has one owner: pick one key.';
    END IF;
    RETURN picks || ARRAY(
        SELECT link FROM unnest(links) AS link JOIN pgveil._declarations d USING (relation, columns, parent, referenced)
        WHERE d.picked AND relation NOT IN (SELECT relation FROM unnest(picks)));
END $$;

-- The links that are left for each table. A key that leads to people only by coming back through its own
-- table is no path.
CREATE OR REPLACE FUNCTION pgveil._candidates(anchors regclass[], links pgveil._link[], picks pgveil._link[])
RETURNS pgveil._link[] STABLE LANGUAGE plpgsql AS $$
DECLARE
    allowed pgveil._link[] := picks || ARRAY(
        SELECT link FROM unnest(links) AS link WHERE relation NOT IN (SELECT relation FROM unnest(picks)));
    candidates pgveil._link[] := ARRAY(
        WITH without AS MATERIALIZED (
            SELECT relation, pgveil._reach(anchors, allowed, avoiding => relation) AS reached
            FROM unnest(allowed) GROUP BY relation
        )
        SELECT link FROM unnest(allowed) AS link JOIN without USING (relation) WHERE link.parent = ANY (reached));
    circle text := (SELECT string_agg(pgveil._link_label(pick), ', ') FROM unnest(picks) AS pick
                    WHERE pick <> ALL (candidates));
BEGIN
    IF circle IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'the picked keys go round in a circle: ' || circle,
            HINT = 'Pick a key that leads out of it, toward the person.';
    END IF;
    RETURN candidates;
END $$;

-- The tables that lead to `root`, and the links by which each could.
CREATE OR REPLACE FUNCTION pgveil._survey(
    root regclass, via text[], skip regclass[],
    OUT below regclass[], OUT picks pgveil._link[], OUT candidates pgveil._link[]
) STABLE LANGUAGE plpgsql AS $$
DECLARE
    links pgveil._link[] := pgveil._possible_links(skip);
    anchors regclass[];
BEGIN
    below := pgveil._reach(ARRAY[root], links);
    PERFORM pgveil._check_paths_keep_their_keys(renewed => below);
    -- Other populations count: a key to any of them is a path to people.
    anchors := root || ARRAY(SELECT relation FROM pgveil._declarations WHERE private AND relation <> ALL (below));
    links := ARRAY(SELECT l FROM unnest(links) AS l WHERE relation = ANY (below) AND parent = ANY (below || anchors));
    picks := pgveil._picks(via, links);
    candidates := pgveil._candidates(anchors, links, picks);
END $$;

CREATE OR REPLACE FUNCTION pgveil._ambiguous(candidates pgveil._link[])
RETURNS TABLE (relation regclass, first text, options text) STABLE LANGUAGE sql AS $$
    SELECT relation, min(label), string_agg(format('%s (to %s)', label, parent), ' or ' ORDER BY label)
    FROM unnest(candidates) AS link, pgveil._link_label(link) AS label
    WHERE relation IN (SELECT relation FROM unnest(candidates) GROUP BY relation HAVING count(*) > 1)
    GROUP BY relation ORDER BY relation::text
$$;

CREATE OR REPLACE FUNCTION pgveil._check_unambiguous(candidates pgveil._link[]) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    ambiguous record;
BEGIN
    SELECT string_agg(relation::text, ', ') AS listing, array_agg(first) AS example,
           string_agg(options, E'\n') AS detail
    INTO ambiguous FROM pgveil._ambiguous(candidates);
    IF ambiguous.listing IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'more than one path leads to people from ' || ambiguous.listing, DETAIL = ambiguous.detail,
            HINT = format('Pick the key to each table''s owner, as in via => %L. Or rule keys out with ignore or '
                          'same_person, or tables with skip. dry_run => true shows every path.', ambiguous.example);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_reached(relations regclass[]) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    unfit record;
BEGIN
    SELECT array_agg(relation) AS relations, string_agg(format('%s (%s)', relation, problem), ', ') AS problems,
           string_agg(DISTINCT remedy, ' ') AS remedies
    INTO unfit FROM unnest(relations) AS relation, pgveil._obstacle(relation) WHERE problem IS NOT NULL;
    IF unfit.relations IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'tables that lead to these people cannot be declared: ' || unfit.problems,
            HINT = format('%s Or leave them out with skip => %L.', unfit.remedies, unfit.relations);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_person(root regclass, person text) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    attribute pgveil._attributes := pgveil._attribute(root, person);
BEGIN
    IF attribute.is_virtual OR pgveil._compares_as(attribute.type) IS NULL THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('column %L of %s cannot tell people apart', person, root),
            HINT = 'Use a stored column of a scalar type with an equality operator, such as bigint, text or uuid.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_choices(via text[], skip regclass[], ignore text[], same_person text[])
RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    listing text := (SELECT string_agg(relation::text, ', ') FROM pgveil._declarations
                     WHERE relation = ANY (skip) AND private);
BEGIN
    IF num_nulls(via, skip, ignore, same_person) > 0 OR array_position(skip, NULL) IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'via, skip, ignore and same_person must not be NULL or hold NULL',
            HINT = 'Leave them out if there is nothing to say.';
    ELSIF listing IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'skip names a private table: ' || listing, HINT = 'Take a table out with pgveil.undeclare.';
    END IF;
END $$;

-- Declares `root` and the keys' roles. Returns the keys in `same_person`, which are checked once all paths are known.
CREATE OR REPLACE FUNCTION pgveil._declare_root(
    root regclass, kind text, person text, via text[], skip regclass[], ignore text[], same_person text[]
) RETURNS pgveil._link[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._check_table(root);
    IF kind = 'person' THEN
        PERFORM pgveil._check_person(root, person);
    END IF;
    PERFORM pgveil._declare(root, kind, person);
    PERFORM pgveil._check_choices(via, skip, ignore, same_person);
    RETURN pgveil._assign_roles(via, ignore, same_person);
END $$;

-- A table's path as far as it is certain.
CREATE OR REPLACE FUNCTION pgveil._path_text(start regclass, candidates pgveil._link[]) RETURNS text
STABLE LANGUAGE plpgsql AS $$
DECLARE
    next pgveil._link[] := ARRAY(SELECT link FROM unnest(candidates) AS link WHERE relation = start);
BEGIN
    RETURN CASE cardinality(next)
        WHEN 0 THEN start::text
        WHEN 1 THEN format('%s (%s) -> %s', start, array_to_string(next[1].columns, ', '),
                           pgveil._path_text(next[1].parent, candidates))
        ELSE format('%s -> ?', start) END;
END $$;

-- Why a key does not give its table an owner. `private` are the tables that have one.
CREATE OR REPLACE FUNCTION pgveil._why_no_path(target regclass, names text[], goal regclass, private regclass[])
RETURNS text STABLE LANGUAGE sql
RETURN format('its key %s ', pgveil._key_text(names, goal)) || CASE
    WHEN (target, names, goal) IN (TABLE pgveil._ignored) THEN 'is ignored'
    WHEN goal <> ALL (private) THEN 'leads to a table that is left out too'
    WHEN EXISTS (SELECT FROM pgveil._links(ARRAY[target]) l WHERE (l.columns, l.parent) = (names, goal) AND pgveil._role(l) IS NULL)
        THEN 'leads to other people: protect their table again'
    WHEN EXISTS (SELECT FROM pgveil._links(ARRAY[target]) l WHERE (l.columns, l.parent) = (names, goal))
        THEN 'is in same_person, and so is no path'
    WHEN EXISTS (SELECT FROM pgveil._foreign_keys k JOIN pg_constraint ON oid = constraint_oid
                 WHERE (relation, columns, parent) = (target, names, goal) AND confrelid <> parent)
        THEN 'points at a single partition'
    WHEN EXISTS (SELECT FROM (SELECT relation, columns, parent, referenced FROM pgveil._foreign_keys
                              UNION ALL SELECT relation, columns, parent, referenced FROM pgveil._stated_links) AS k
                 WHERE (relation, columns, parent) = (target, names, goal) AND pgveil._is_key(parent, referenced))
        THEN 'has columns that do not compare alike'
    WHEN (target, names, goal) IN (SELECT relation, columns, parent FROM pgveil._foreign_keys
                                   UNION ALL SELECT relation, columns, parent FROM pgveil._stated_links)
        THEN 'does not point at a unique key'
    ELSE 'was dropped' END;

-- The undeclared tables that hold or lead to people, and why `protect` does not reach each.
CREATE OR REPLACE FUNCTION pgveil._left_out(reached regclass[], skip regclass[]) RETURNS TABLE (relation regclass, reason text)
STABLE LANGUAGE sql AS $$
    WITH personal AS MATERIALIZED (
        TABLE pgveil._personal
    ), keys AS MATERIALIZED (
        SELECT * FROM pgveil._references
        WHERE parent IN (TABLE personal) AND parent <> relation
          AND parent NOT IN (SELECT relation FROM pgveil._declarations WHERE kind = 'details')
    ), left_out AS (
        (TABLE personal UNION SELECT relation FROM keys)
        EXCEPT SELECT relation FROM pgveil._declarations EXCEPT SELECT unnest(reached)
    )
    SELECT relation, CASE WHEN relation = ANY (skip) THEN 'it is in skip' ELSE coalesce(
        (SELECT string_agg(pgveil._why_no_path(relation, columns, parent,
                                               reached || ARRAY(SELECT relation FROM pgveil._declarations WHERE private)),
                           ', and ' ORDER BY columns, parent::text)
         FROM keys WHERE relation = left_out.relation),
        'a person column refers to it, and keys are followed only toward the person') END
    FROM left_out JOIN pg_class ON oid = relation
$$;

-- What `_protect` would do, a line for each table. The caller must undo it.
CREATE OR REPLACE FUNCTION pgveil._rehearse(
    root regclass, kind text, person text, via text[], skip regclass[], ignore text[], same_person text[]
) RETURNS text SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    exposed regclass[] := ARRAY(SELECT relation FROM pgveil._declarations WHERE NOT private);
    survey record;
    report text;
BEGIN
    PERFORM pgveil._begin_declaring(root), pgveil._declare_root(root, kind, person, via, skip, ignore, same_person);
    survey := pgveil._survey(root, via, skip);
    SELECT string_agg(concat_ws('; ',
               CASE WHEN relation = root THEN format('%s: %s', root, coalesce('person ' || person, 'a person per row'))
                    WHEN options IS NOT NULL THEN format('%s: AMBIGUOUS: %s', relation, options)
                    ELSE pgveil._path_text(relation, survey.candidates) END,
               CASE WHEN relation = ANY (exposed) THEN 'now public' END,
               'REFUSED: ' || (pgveil._obstacle(relation)).problem
           ), E'\n' ORDER BY relation <> root, options IS NULL, relation::text)
    INTO report
    FROM unnest(survey.below) AS relation LEFT JOIN pgveil._ambiguous(survey.candidates) USING (relation);
    RETURN concat_ws(E'\n', report, (
        SELECT string_agg(format('%s: LEFT OUT: %s', relation, reason), E'\n' ORDER BY relation::text)
        FROM pgveil._left_out(survey.below, skip)));
END $$;

CREATE OR REPLACE FUNCTION pgveil._warn_if_public(target regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pgveil._declarations WHERE relation = target AND kind = 'public') THEN
        RAISE WARNING '% was public and is now private', target
            USING HINT = 'Analysts may already have read its rows exactly.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._report_protected(relations regclass[], skip regclass[]) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    listing text;
BEGIN
    RAISE NOTICE 'protected %', array_to_string(relations, ', ');
    SELECT string_agg(format('%s.%I', c.relation, c.name), ', ' ORDER BY c.relation::text, c.number) INTO listing
    FROM pgveil._columns c WHERE c.to_people AND NOT c.visible AND c.relation = ANY (relations);
    IF listing IS NOT NULL THEN
        RAISE NOTICE 'hidden keys to people: %', listing USING HINT = 'pgveil.show makes a column visible.';
    END IF;
    SELECT string_agg(format('%s (%s)', relation, reason), ', ' ORDER BY relation::text) INTO listing
    FROM pgveil._left_out(relations, skip);
    IF listing IS NOT NULL THEN
        RAISE NOTICE 'left undeclared, though they hold or lead to people: %', listing;
    END IF;
    PERFORM pgveil._warn_of_closed();
END $$;

CREATE OR REPLACE FUNCTION pgveil._link_condition(link pgveil._link, child text, parent text) RETURNS text
STABLE LANGUAGE sql
RETURN (SELECT string_agg(format('%I.%I OPERATOR(%I.=) %I.%I', parent, referenced, namespace, child, name), ' AND ')
        FROM unnest(link.referenced, link.operator_schemas, link.columns) AS pair (referenced, namespace, name));

-- SQL for the rows of a table that have an owner.
CREATE OR REPLACE FUNCTION pgveil._owned_rows(population regclass, person text, path pgveil._link[]) RETURNS text
STABLE LANGUAGE plpgsql AS $$
DECLARE
    link pgveil._link := path[1];
BEGIN
    IF path = '{}' THEN
        RETURN format('SELECT * FROM %s', population)
            || coalesce(' WHERE ' || quote_ident(person) || ' IS NOT NULL', '');
    END IF;
    RETURN format('SELECT * FROM %s child WHERE EXISTS (SELECT FROM (%s) parent WHERE %s)',
        link.relation, pgveil._owned_rows(population, person, path[2:]), pgveil._link_condition(link, 'child', 'parent'));
END $$;

CREATE OR REPLACE FUNCTION pgveil._count_ownerless(relation regclass, population regclass, person text, path pgveil._link[])
RETURNS text STABLE LANGUAGE sql
RETURN format('SELECT (SELECT count(*) FROM %s) - count(*) FROM (%s) owned',
              relation, pgveil._owned_rows(population, person, path));

-- Returns, for each table where constraints allow rows without an owner, SQL that counts them.
CREATE OR REPLACE FUNCTION pgveil._protect(
    root regclass, kind text, person text, via text[], skip regclass[], ignore text[], same_person text[]
) RETURNS TABLE (name regclass, count_ownerless text)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    agreeing pgveil._link[];
    survey record;
    link pgveil._link;
BEGIN
    PERFORM pgveil._begin_declaring(root), pgveil._warn_if_public(root);
    agreeing := pgveil._declare_root(root, kind, person, via, skip, ignore, same_person);
    survey := pgveil._survey(root, via, skip);
    PERFORM pgveil._check_reached(survey.below), pgveil._check_unambiguous(survey.candidates);
    FOREACH link IN ARRAY survey.candidates LOOP
        PERFORM pgveil._warn_if_public(link.relation),
                pgveil._declare(link.relation, 'linked', link => link, picked => link = ANY (survey.picks));
    END LOOP;
    PERFORM pgveil._check_agrees(key) FROM unnest(agreeing) AS key;
    PERFORM pgveil._let_reader_in(survey.below), pgveil._remember_keys(survey.below);
    PERFORM pgveil._report_protected(survey.below, skip);

    RETURN QUERY
    SELECT t.relation, pgveil._count_ownerless(t.relation, t.population, t.person, t.path)
    FROM pgveil._resolve() t
    WHERE t.relation = ANY (survey.below) AND NOT t.all_owned ORDER BY t.relation::text;
END $$;

-- Reading a table can run its owner's code, so that is done as the reader and never as a SECURITY DEFINER.
-- The SET clause puts the caller's role back.
CREATE OR REPLACE FUNCTION pgveil._report_ownerless(reader text, relation regclass, counting text) RETURNS void
SET role = 'none' SET row_security = off LANGUAGE plpgsql AS $$
DECLARE
    ownerless bigint;
BEGIN
    PERFORM set_config('role', reader, true);
    EXECUTE counting INTO ownerless;
    IF ownerless > 0 THEN
        RAISE NOTICE 'rows of % that have no owner, and are left out of every answer: %', relation, ownerless;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._protect_or_rehearse(
    root regclass, kind text, person text, via text[], skip regclass[], ignore text[], same_person text[],
    dry_run boolean
) RETURNS text SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    report text;
BEGIN
    IF dry_run IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'dry_run must not be NULL', HINT = 'Give true or false.';
    ELSIF dry_run THEN
        BEGIN
            PERFORM pgveil._check_keys();
            report := pgveil._rehearse(root, kind, person, via, skip, ignore, same_person);
            RAISE SQLSTATE 'PV000';  -- Undoes the block.
        EXCEPTION WHEN SQLSTATE 'PV000' THEN
            RETURN report;
        END;
    END IF;
    PERFORM pgveil._check_keys();
    PERFORM pgveil._report_ownerless((SELECT reader FROM pgveil.settings), name, count_ownerless)
    FROM pgveil._protect(root, kind, person, via, skip, ignore, same_person);
    PERFORM pgveil._close_details();
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION pgveil.protect(
    "table" regclass, person text, via text[] DEFAULT '{}', skip regclass[] DEFAULT '{}',
    ignore text[] DEFAULT '{}', same_person text[] DEFAULT '{}', dry_run boolean DEFAULT false
) RETURNS text LANGUAGE sql
RETURN pgveil._protect_or_rehearse("table", 'person', person, via, skip, ignore, same_person, dry_run);

CREATE OR REPLACE FUNCTION pgveil.protect_rows(
    "table" regclass, via text[] DEFAULT '{}', skip regclass[] DEFAULT '{}',
    ignore text[] DEFAULT '{}', same_person text[] DEFAULT '{}', dry_run boolean DEFAULT false
) RETURNS text LANGUAGE sql
RETURN pgveil._protect_or_rehearse("table", 'rows', NULL, via, skip, ignore, same_person, dry_run);
