-- Tables of people's details, such as their addresses. People point at them, so `protect` does not reach them.

-- The steward's choice among the keys by which private tables point at a table.
CREATE OR REPLACE FUNCTION pgveil._key_to_details(target regclass, via text) RETURNS pgveil._link
STABLE LANGUAGE plpgsql AS $$
DECLARE
    keys pgveil._link[] := ARRAY(
        SELECT link FROM pgveil._links(ARRAY(SELECT relation FROM pgveil._references WHERE parent = target)) AS link
        WHERE link.parent = target AND link.relation <> ALL (pgveil._below(target)));
    private_keys pgveil._link[] := ARRAY(
        SELECT link FROM unnest(keys) AS link JOIN pgveil._declarations d USING (relation)
        WHERE d.private AND pgveil._role(link) IS DISTINCT FROM 'ignored');
BEGIN
    IF via IS NOT NULL THEN
        RETURN pgveil._find_link(via, keys);
    ELSIF private_keys = '{}' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('no private table points at %s', target),
            HINT = 'Protect the table that does first. If it has no foreign key, declare one with pgveil.link. '
                   'If its key is ignored, name it in via.';
    ELSIF cardinality(private_keys) > 1 THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('more than one key of private tables points at %s', target),
            HINT = format('Pick one with via: %s.', (SELECT string_agg(quote_literal(label), ' or ' ORDER BY label)
                                                     FROM unnest(private_keys) AS link, pgveil._link_label(link) AS label));
    END IF;
    RETURN private_keys[1];
END $$;

-- A store may point at the same table as its customers. It stays public, and so cannot show that key.
CREATE OR REPLACE FUNCTION pgveil._hide_public_keys(target regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    key record;
BEGIN
    FOR key IN
        SELECT DISTINCT relation, c.name
        FROM pgveil._references k JOIN pgveil._declarations d USING (relation) JOIN pgveil._columns c USING (relation)
        WHERE k.parent = target AND d.kind = 'public' AND c.visible AND c.name = ANY (k.columns) ORDER BY 1, 2
    LOOP
        PERFORM pgveil.hide(key.relation, key.name);
        RAISE WARNING '% stays public, and its key % is now hidden', key.relation, quote_ident(key.name)
            USING HINT = 'If its rows are about people, take it out with pgveil.undeclare.';
    END LOOP;
END $$;

-- Returns SQL that counts the rows that nobody points at.
CREATE OR REPLACE FUNCTION pgveil._protect_details(target regclass, via text) RETURNS text
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    key pgveil._link;
BEGIN
    PERFORM pgveil._begin_declaring(target), pgveil._check_table(target);
    IF EXISTS (SELECT FROM pgveil._declarations WHERE relation = target AND private AND kind <> 'details') THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s is already private, with a path of its own', target),
            HINT = 'To give its rows to those who point at them, call pgveil.undeclare first.';
    END IF;
    key := pgveil._key_to_details(target, via);
    PERFORM pgveil._check_private(key.relation);
    PERFORM pgveil._declared_column(key.relation, name) FROM unnest(key.columns) AS name;
    PERFORM pgveil._warn_if_public(target), pgveil._set_role(key, NULL);
    PERFORM pgveil._declare(target, 'details', link => pgveil._backward(key)), pgveil._remember_keys(ARRAY[target, key.relation]);
    PERFORM pgveil._let_reader_in(ARRAY[target]), pgveil._hide_public_keys(target);
    PERFORM pgveil._report_protected(ARRAY[target], skip => '{}');
    RETURN (SELECT pgveil._count_ownerless(relation, population, person, path)
            FROM pgveil._resolve() WHERE relation = target AND population IS NOT NULL);
END $$;

CREATE OR REPLACE FUNCTION pgveil.protect_details("table" regclass, via text DEFAULT NULL) RETURNS void
SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    counting text;
BEGIN
    PERFORM pgveil._check_keys();
    counting := pgveil._protect_details("table", via);
    PERFORM pgveil._report_ownerless(reader, "table", counting) FROM pgveil.settings WHERE counting IS NOT NULL;
    PERFORM pgveil._close_details();
END $$;
