-- What the catalog cannot tell about keys: links that it lacks, keys that are no path, and who is the same person.

-- How the steward names a key: by its column where that is enough, or else by its constraint.
CREATE OR REPLACE FUNCTION pgveil._link_label(link pgveil._link) RETURNS text STABLE LANGUAGE sql
RETURN format('%s.%I', link.relation, CASE
    WHEN cardinality(link.columns) = 1
         AND (SELECT count(*) FROM pgveil._links(ARRAY[link.relation]) WHERE columns = link.columns) = 1
    THEN link.columns[1] ELSE link.name END);

CREATE OR REPLACE FUNCTION pgveil._find_link(label text, links pgveil._link[]) RETURNS pgveil._link
STABLE LANGUAGE plpgsql AS $$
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
            MESSAGE = format('%L does not name exactly one foreign key that can lead to people', label),
            HINT = 'Write table.column or table.constraint, after the schema if two tables share a name.';
    END IF;
    RETURN found[1];
END $$;

-- Where the table is known, the label may leave it out.
CREATE OR REPLACE FUNCTION pgveil._find_key(target regclass, label text) RETURNS pgveil._link STABLE LANGUAGE sql
RETURN pgveil._find_link(
    CASE WHEN cardinality(parse_ident(label)) = 1 THEN format('%s.%s', target, label) ELSE label END,
    ARRAY(SELECT pgveil._links(ARRAY[target])));

CREATE OR REPLACE FUNCTION pgveil._role(link pgveil._link) RETURNS text STABLE LANGUAGE sql
RETURN (SELECT role FROM pgveil._key_roles
        WHERE (relation, columns, parent, referenced) = (link.relation, link.columns, link.parent, link.referenced));

-- Without a role, a key can be a path.
CREATE OR REPLACE FUNCTION pgveil._set_role(link pgveil._link, new_role text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._record_name(link.relation), pgveil._record_name(link.parent);
    DELETE FROM pgveil._key_roles
    WHERE (relation, columns, parent, referenced) = (link.relation, link.columns, link.parent, link.referenced);
    INSERT INTO pgveil._key_roles SELECT link.relation, link.columns, link.parent, link.referenced, new_role
    WHERE new_role IS NOT NULL;
    -- An earlier `show` must not keep an ignored key in sight.
    UPDATE pgveil._declared_columns SET hidden = NULL
    WHERE new_role = 'ignored' AND relation = link.relation AND name = ANY (link.columns) AND NOT hidden;
END $$;

CREATE OR REPLACE FUNCTION pgveil._end_role(target regclass, label text, role text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    link pgveil._link := pgveil._find_key(target, label);
BEGIN
    IF pgveil._role(link) IS DISTINCT FROM role THEN
        RAISE undefined_object USING
            MESSAGE = format('%s is not %s', pgveil._link_label(link),
                             CASE role WHEN 'ignored' THEN role ELSE 'declared to lead to the same person' END),
            HINT = 'pgveil.tables lists such keys, in ignored_keys and same_person.';
    END IF;
    PERFORM pgveil._set_role(link, NULL), pgveil._warn_of_closed();
END $$;

-- A path has no role. `renewed` are the tables that are about to get a new path.
CREATE OR REPLACE FUNCTION pgveil._check_paths_keep_their_keys(renewed regclass[]) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    listing text := (
        SELECT string_agg(format('%s (%s)', relation, array_to_string(columns, ', ')), ', ')
        FROM (SELECT relation, columns, parent, referenced FROM pgveil._declarations
              WHERE kind = 'linked' AND relation <> ALL (renewed)
              UNION ALL
              SELECT parent, referenced, relation, columns FROM pgveil._declarations WHERE kind = 'details') AS steps
        JOIN pgveil._key_roles USING (relation, columns, parent, referenced));
BEGIN
    IF listing IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'these keys are how their private tables reach the person: ' || listing,
            HINT = 'Pick another key with via or, if the rows are about nobody, call pgveil.undeclare first.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_agrees(link pgveil._link) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF (link.relation, link.columns, link.parent, link.referenced) NOT IN (TABLE pgveil._agreeing) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s cannot lead to the same person: %s and %s are not private tables of the same people',
                             pgveil._link_label(link), link.relation, link.parent),
            HINT = 'Each needs a path of its own to one population, or to two that pgveil.same_people has joined.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil.same_person("table" regclass, key text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    link pgveil._link;
BEGIN
    PERFORM pgveil._begin_declaring("table"), pgveil._check_private("table");
    link := pgveil._find_key("table", key);
    PERFORM pgveil._declared_column("table", name) FROM unnest(link.columns) AS name;
    PERFORM pgveil._set_role(link, 'agreeing');
    PERFORM pgveil._check_paths_keep_their_keys('{}'), pgveil._check_agrees(link);
END $$;

CREATE OR REPLACE FUNCTION pgveil.not_same_person("table" regclass, key text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_declaring("table"), pgveil._end_role("table", key, 'agreeing');
END $$;

CREATE OR REPLACE FUNCTION pgveil.unignore("table" regclass, key text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_declaring("table"), pgveil._end_role("table", key, 'ignored');
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_two_populations(table_a regclass, table_b regclass) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    member regclass;
BEGIN
    FOREACH member IN ARRAY ARRAY[table_a, table_b] LOOP
        IF (pgveil._declaration(member)).kind <> 'person' THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('%s has no person column of its own', member),
                HINT = 'Name two tables that were given to pgveil.protect.';
        END IF;
    END LOOP;
    IF table_a = table_b THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is named twice', table_a), HINT = 'Name two tables that were given to pgveil.protect.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil.same_people(table_a regclass, table_b regclass) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    shared uuid := gen_random_uuid();
    unlike record;
BEGIN
    PERFORM pgveil._begin_declaring(table_a), pgveil._begin_declaring(table_b);
    PERFORM pgveil._check_two_populations(table_a, table_b);
    UPDATE pgveil._declarations SET people_id = shared
    WHERE relation IN (table_a, table_b)
       OR people_id IN (SELECT people_id FROM pgveil._declarations WHERE relation IN (table_a, table_b));
    SELECT relation, other INTO unlike FROM pgveil._unlike_people JOIN pgveil._declarations USING (relation)
    WHERE people_id = shared;
    IF FOUND THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('the person columns of %s and %s do not compare alike', unlike.relation, unlike.other),
            HINT = 'Give them one type and collation.';
    END IF;
END $$;

-- `table_a` stays with any others that are the same people.
CREATE OR REPLACE FUNCTION pgveil.separate_people(table_a regclass, table_b regclass) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_declaring(table_a), pgveil._begin_declaring(table_b);
    PERFORM pgveil._check_two_populations(table_a, table_b);
    UPDATE pgveil._declarations SET people_id = NULL
    WHERE relation = table_b AND people_id = (SELECT people_id FROM pgveil._declarations WHERE relation = table_a);
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('%s and %s were not declared the same people', table_a, table_b),
            HINT = 'pgveil.tables.people tells which tables are.';
    END IF;
    PERFORM pgveil._warn_of_closed();
END $$;

CREATE OR REPLACE FUNCTION pgveil._key_columns(target regclass, names text[]) RETURNS text[]
STABLE LANGUAGE plpgsql AS $$
DECLARE
    columns text[] := ARRAY(SELECT a.name FROM unnest(names) AS wanted, pgveil._attribute(target, wanted) a
                            WHERE NOT a.is_virtual);
BEGIN
    IF columns = '{}' OR cardinality(names) <> (SELECT count(DISTINCT name) FROM unnest(columns) AS name) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('a link needs stored columns of %s, each named once', target),
            HINT = 'Name one column, or several as in ''{tenant_id, user_id}''.';
    END IF;
    RETURN columns;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_link(link pgveil._declared_links, warn boolean DEFAULT true) RETURNS void
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pgveil._is_key(link.parent, link.referenced) THEN
        RAISE invalid_foreign_key USING
            MESSAGE = format('(%s) is not a unique key of %s', array_to_string(link.referenced, ', '), link.parent),
            HINT = 'A row could otherwise have two owners. Name columns in which no value is there twice.';
    ELSIF NOT EXISTS (SELECT FROM pgveil._links(ARRAY[link.relation])
                      WHERE (columns, parent, referenced) = (link.columns, link.parent, link.referenced)) THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('the columns of %s and %s do not compare alike', link.relation, link.parent),
            HINT = 'Give each pair one type and collation.';
    END IF;
    -- Only a key to people can close anything, and the check reads the whole policy.
    PERFORM pgveil._warn_of_closed() WHERE warn AND EXISTS (SELECT FROM pgveil._declarations WHERE NOT private)
                                                AND EXISTS (SELECT FROM pgveil._declarations WHERE private);
END $$;

CREATE OR REPLACE FUNCTION pgveil._add_link("table" regclass, columns text[], to_table regclass, to_columns text[])
RETURNS pgveil._declared_links SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    link pgveil._declared_links;
BEGIN
    PERFORM pgveil._begin_declaring("table"), pgveil._begin_declaring(to_table);
    PERFORM pgveil._check_table("table"), pgveil._check_table(to_table);
    to_columns := coalesce(to_columns, (SELECT k.columns FROM pgveil._unique_keys k
                                        WHERE relation = to_table AND is_primary));
    IF to_columns IS NULL THEN
        RAISE invalid_foreign_key USING
            MESSAGE = format('%s has no primary key', to_table), HINT = 'Name its key in to_columns. It needs no index.';
    END IF;
    link := ("table", pgveil._key_columns("table", columns), to_table, pgveil._key_columns(to_table, to_columns));
    IF cardinality(link.columns) <> cardinality(link.referenced) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('(%s) cannot be paired with (%s)',
                             array_to_string(link.columns, ', '), array_to_string(link.referenced, ', ')),
            HINT = 'Name as many columns on each side.';
    END IF;
    PERFORM pgveil._record_name("table"), pgveil._record_name(to_table);
    INSERT INTO pgveil._declared_links VALUES (link.*) ON CONFLICT DO NOTHING;
    INSERT INTO pgveil._checked_keys VALUES (to_table, pgveil._sorted(link.referenced)) ON CONFLICT DO NOTHING;
    PERFORM pgveil._remember_keys(ARRAY[to_table]);
    RETURN link;
END $$;

CREATE OR REPLACE FUNCTION pgveil.link("table" regclass, columns text[], to_table regclass, to_columns text[] DEFAULT NULL)
RETURNS void SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    link pgveil._declared_links := pgveil._add_link("table", columns, to_table, to_columns);
BEGIN
    PERFORM pgveil._check_key(link.parent, key.columns, lend => NOT is_readable)
    FROM pgveil._due_keys(everything => true, target => link.parent) AS key
    WHERE key.columns = pgveil._sorted(link.referenced);
    PERFORM pgveil._check_link(link);
    PERFORM pgveil._close_details();
END $$;

CREATE OR REPLACE FUNCTION pgveil.unlink("table" regclass, columns text[], to_table regclass DEFAULT NULL) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    was_lost boolean;
BEGIN
    PERFORM pgveil._begin_declaring("table");
    -- A foreign key that is no longer there.
    DELETE FROM pgveil._seen_keys k
    WHERE relation = "table" AND k.columns = unlink.columns AND parent = coalesce(to_table, parent)
      AND (relation, k.columns, parent) NOT IN (SELECT relation, live.columns, parent FROM pgveil._foreign_keys live);
    was_lost := FOUND;
    DELETE FROM pgveil._declared_links l
    WHERE relation = "table" AND l.columns = unlink.columns AND parent = coalesce(to_table, parent);
    IF NOT (FOUND OR was_lost) THEN
        RAISE undefined_object USING
            MESSAGE = format('%s has no such declared link', "table"),
            HINT = format('Its declared links are: %s.', (
                SELECT coalesce(string_agg(pgveil._key_text(l.columns, parent), ', '), 'none')
                FROM pgveil._stated_links l WHERE relation = "table"));
    END IF;
    DELETE FROM pgveil._key_roles k
    WHERE relation = "table" AND k.columns = unlink.columns
      AND (relation, k.columns, parent) NOT IN (TABLE pgveil._references);
    PERFORM pgveil._forget_unused(), pgveil._warn_of_closed();
END $$;

-- A literal such as '{a, b}' also arrives as text.
CREATE OR REPLACE FUNCTION pgveil._as_array(names text) RETURNS text[] STABLE STRICT LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN names LIKE '{%}' THEN names::text[] ELSE ARRAY[names] END;
END $$;

CREATE OR REPLACE FUNCTION pgveil.link("table" regclass, columns text, to_table regclass, to_columns text DEFAULT NULL)
RETURNS void LANGUAGE sql
RETURN pgveil.link("table", pgveil._as_array(columns), to_table, pgveil._as_array(to_columns));

CREATE OR REPLACE FUNCTION pgveil.unlink("table" regclass, columns text, to_table regclass DEFAULT NULL) RETURNS void
LANGUAGE sql
RETURN pgveil.unlink("table", pgveil._as_array(columns), to_table);
