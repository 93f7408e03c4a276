-- Protecting a table, and giving an owner to every table whose foreign keys lead to it.

-- `start`, and the tables that reach it by `links` without passing through `avoiding`.
CREATE FUNCTION pgveil._reach(start regclass[], links pgveil._link[], avoiding regclass DEFAULT NULL)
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
-- public one whose key is hidden stays public.
CREATE FUNCTION pgveil._possible_links(skip regclass[]) RETURNS pgveil._link[] STABLE LANGUAGE sql AS $$
    WITH visible AS MATERIALIZED (
        SELECT relation, array_agg(name) AS names FROM pgveil._columns WHERE visible GROUP BY relation
    )
    SELECT coalesce(array_agg(link), '{}')
    FROM pgveil._links(ARRAY(SELECT relation FROM pgveil._references WHERE relation <> ALL (skip))) AS link
    LEFT JOIN pgveil._declarations d USING (relation)
    LEFT JOIN visible USING (relation)
    WHERE link.parent <> link.relation
      AND (d.kind IS NULL OR d.kind = 'linked' OR d.kind = 'public' AND link.columns && visible.names)
$$;

-- How `via` names a link: by its column where that is enough, or else by its constraint.
CREATE FUNCTION pgveil._link_label(link pgveil._link, links pgveil._link[]) RETURNS text STABLE LANGUAGE sql
RETURN format('%s.%I', link.relation, CASE
    WHEN (SELECT count(*) FROM unnest(links) AS l WHERE l.relation = link.relation AND l.columns = link.columns[:1]) = 1
         AND cardinality(link.columns) = 1
    THEN link.columns[1] ELSE link.name END);

CREATE FUNCTION pgveil._find_link(label text, links pgveil._link[]) RETURNS pgveil._link STABLE LANGUAGE plpgsql AS $$
DECLARE
    parts text[] := parse_ident(label);
    last int := cardinality(parts);
    found pgveil._link[] := ARRAY(
        SELECT link FROM unnest(links) AS link
        WHERE (link.name = parts[last] OR link.columns = parts[last:])
          AND to_jsonb(parts[:last - 1]) IN (pgveil._table_name(link.relation), pgveil._table_name(link.relation) - 0));
BEGIN
    IF cardinality(found) <> 1 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%L does not name exactly one foreign key that leads to people', label),
            HINT = 'Write table.column or table.constraint, after the schema if two tables share a name.';
    END IF;
    RETURN found[1];
END $$;

-- The steward's choices: those in `via`, and earlier ones for the other tables.
CREATE FUNCTION pgveil._picks(via text[], links pgveil._link[]) RETURNS pgveil._link[] STABLE LANGUAGE plpgsql AS $$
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

-- One link for each table that has any. A key that leads to people only by coming back through its own
-- table is no path.
CREATE FUNCTION pgveil._choose_links(anchors regclass[], links pgveil._link[], picks pgveil._link[])
RETURNS pgveil._link[] STABLE LANGUAGE plpgsql AS $$
DECLARE
    allowed pgveil._link[] := picks || ARRAY(
        SELECT link FROM unnest(links) AS link WHERE relation NOT IN (SELECT relation FROM unnest(picks)));
    chosen pgveil._link[];
    listing text;
    example text[];
    detail text;
BEGIN
    chosen := ARRAY(
        WITH without AS MATERIALIZED (
            SELECT relation, pgveil._reach(anchors, allowed, avoiding => relation) AS reached
            FROM unnest(allowed) GROUP BY relation
        )
        SELECT link FROM unnest(allowed) AS link JOIN without USING (relation) WHERE link.parent = ANY (reached));

    SELECT string_agg(pgveil._link_label(pick, links), ', ') INTO listing
    FROM unnest(picks) AS pick WHERE pick <> ALL (chosen);
    IF listing IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'the picked keys go round in a circle: ' || listing,
            HINT = 'Pick a key that leads out of it, toward the person.';
    END IF;

    SELECT string_agg(relation::text, ', ' ORDER BY relation::text),
           array_agg(first ORDER BY relation::text), string_agg(options, E'\n' ORDER BY relation::text)
    INTO listing, example, detail
    FROM (SELECT relation, min(label) AS first,
                 string_agg(format('%s (to %s)', label, parent), ' or ' ORDER BY label) AS options
          FROM unnest(chosen) AS link, pgveil._link_label(link, links) AS label
          GROUP BY relation HAVING count(*) > 1) AS ambiguous;
    IF listing IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'more than one path leads to people from ' || listing, DETAIL = detail,
            HINT = format('Pick the key to each table''s owner, as in via => %L, '
                          'or leave a table out with skip => ''{name}''.', example);
    END IF;
    RETURN chosen;
END $$;

CREATE FUNCTION pgveil._check_reached(relations regclass[]) RETURNS void STABLE LANGUAGE plpgsql AS $$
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

CREATE FUNCTION pgveil._check_person(root regclass, person text) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    attribute pgveil._attributes := pgveil._attribute(root, person);
BEGIN
    IF attribute.is_virtual OR pgveil._compares_as(attribute.type) IS NULL THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('column %L of %s cannot tell people apart', person, root),
            HINT = 'Use a stored column of a scalar type with an equality operator, such as bigint, text or uuid.';
    END IF;
END $$;

CREATE FUNCTION pgveil._check_choices(via text[], skip regclass[]) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    listing text := (SELECT string_agg(relation::text, ', ') FROM pgveil._declarations
                     WHERE relation = ANY (skip) AND private);
BEGIN
    IF via IS NULL OR skip IS NULL OR array_position(skip, NULL) IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'via and skip must not be NULL or hold NULL', HINT = 'Leave them out if there is nothing to say.';
    ELSIF listing IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'skip names a private table: ' || listing, HINT = 'Take a table out with pgveil.undeclare.';
    END IF;
END $$;

-- Declares the tables that lead to `root`, and returns them.
CREATE FUNCTION pgveil._declare_linked(root regclass, via text[], skip regclass[]) RETURNS regclass[]
LANGUAGE plpgsql AS $$
DECLARE
    links pgveil._link[] := pgveil._possible_links(skip);
    below regclass[] := pgveil._reach(ARRAY[root], links);
    -- Other populations count: a key to any of them is a path to people.
    anchors regclass[] := root || ARRAY(SELECT relation FROM pgveil._declarations
                                        WHERE private AND relation <> ALL (below));
    picks pgveil._link[];
    link pgveil._link;
BEGIN
    links := ARRAY(SELECT l FROM unnest(links) AS l WHERE relation = ANY (below) AND parent = ANY (below || anchors));
    picks := pgveil._picks(via, links);
    PERFORM pgveil._check_reached(below);
    FOREACH link IN ARRAY pgveil._choose_links(anchors, links, picks) LOOP
        PERFORM pgveil._warn_if_public(link.relation),
                pgveil._declare(link.relation, 'linked', link => link, picked => link = ANY (picks));
    END LOOP;
    RETURN below;
END $$;

CREATE FUNCTION pgveil._warn_if_public(target regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pgveil._declarations WHERE relation = target AND kind = 'public') THEN
        RAISE WARNING '% was public and is now private', target
            USING HINT = 'Analysts may already have read its rows exactly.';
    END IF;
END $$;

CREATE FUNCTION pgveil._report_protected(relations regclass[]) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    listing text;
BEGIN
    RAISE NOTICE 'protected %', array_to_string(relations, ', ');
    SELECT string_agg(format('%s.%I', c.relation, c.name), ', ' ORDER BY c.relation::text, c.number) INTO listing
    FROM pgveil._columns c WHERE c.to_people AND NOT c.visible AND c.relation = ANY (relations);
    IF listing IS NOT NULL THEN
        RAISE NOTICE 'hidden keys to people: %', listing USING HINT = 'pgveil.show makes a column visible.';
    END IF;
    SELECT string_agg(relation::text, ', ' ORDER BY relation::text) INTO listing
    FROM (TABLE pgveil._personal EXCEPT SELECT relation FROM pgveil._declarations) AS left_out;
    IF listing IS NOT NULL THEN
        RAISE NOTICE 'left undeclared, though they hold or lead to people: %', listing;
    END IF;
    PERFORM pgveil._warn_of_closed();
END $$;

-- SQL for the rows of a table that have an owner.
CREATE FUNCTION pgveil._owned_rows(population regclass, person text, path pgveil._link[]) RETURNS text
STABLE LANGUAGE plpgsql AS $$
DECLARE
    link pgveil._link := path[1];
BEGIN
    IF path = '{}' THEN
        RETURN format('SELECT * FROM %s', population)
            || coalesce(' WHERE ' || quote_ident(person) || ' IS NOT NULL', '');
    END IF;
    RETURN format('SELECT * FROM %s child WHERE EXISTS (SELECT FROM (%s) parent WHERE %s)',
        link.relation, pgveil._owned_rows(population, person, path[2:]),
        (SELECT string_agg(format('parent.%I OPERATOR(%I.=) child.%I', referenced, namespace, name), ' AND ')
         FROM unnest(link.referenced, link.operator_schemas, link.columns) AS pair (referenced, namespace, name)));
END $$;

-- Returns, for each table where constraints allow rows without an owner, SQL that counts them.
CREATE FUNCTION pgveil._protect(root regclass, kind text, person text, via text[], skip regclass[])
RETURNS TABLE (name regclass, count_ownerless text)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    relations regclass[];
BEGIN
    PERFORM pgveil._begin_declaring(root), pgveil._check_table(root);
    IF kind = 'person' THEN
        PERFORM pgveil._check_person(root, person);
    END IF;
    PERFORM pgveil._warn_if_public(root), pgveil._declare(root, kind, person);
    PERFORM pgveil._check_choices(via, skip);
    relations := pgveil._declare_linked(root, via, skip);
    PERFORM pgveil._let_reader_in(relations);
    PERFORM pgveil._report_protected(relations);

    RETURN QUERY
    SELECT t.relation, format('SELECT (SELECT count(*) FROM %s) - count(*) FROM (%s) owned',
                              t.relation, pgveil._owned_rows(t.population, t.person, t.path))
    FROM pgveil._resolve() t WHERE t.relation = ANY (relations) AND NOT t.all_owned ORDER BY t.relation::text;
END $$;

-- Reading a table can run its owner's code, so that is done as the reader and never as a SECURITY DEFINER.
-- The SET clause puts the caller's role back.
CREATE FUNCTION pgveil._report_ownerless(reader text, relation regclass, counting text) RETURNS void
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

CREATE FUNCTION pgveil.protect("table" regclass, person text, via text[] DEFAULT '{}', skip regclass[] DEFAULT '{}')
RETURNS void SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._report_ownerless((SELECT reader FROM pgveil.settings), name, count_ownerless)
    FROM pgveil._protect("table", 'person', person, via, skip);
END $$;

CREATE FUNCTION pgveil.protect_rows("table" regclass, via text[] DEFAULT '{}', skip regclass[] DEFAULT '{}')
RETURNS void SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._report_ownerless((SELECT reader FROM pgveil.settings), name, count_ownerless)
    FROM pgveil._protect("table", 'rows', NULL, via, skip);
END $$;
