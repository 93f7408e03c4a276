-- Opening replaced tables once their declaration's checks pass again, and checking keys that have no index.
--
-- A proxy takes these steps one transaction at a time (engine/rebuilds.py), so that no count of rows holds the
-- stewards' lock. Rows are read only as the reader, and never in a SECURITY DEFINER.

CREATE OR REPLACE FUNCTION pgveil._returning() RETURNS SETOF pgveil._declarations STABLE LANGUAGE sql AS $$
    SELECT d.* FROM pgveil._declarations d JOIN pgveil._names USING (relation)
    WHERE CASE WHEN rebuilt AND NOT vacant THEN (pgveil._misfit(d)).problem IS NULL END
$$;

-- Whether only a count can tell that a public table does not hold people's details.
CREATE OR REPLACE FUNCTION pgveil._needs_count(d pgveil._declarations) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF d.kind <> 'public' OR d.about IS NOT NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM pgveil._references k JOIN pgveil._declarations child USING (relation)
                   WHERE k.parent = d.relation AND child.private);
END $$;

CREATE OR REPLACE FUNCTION pgveil._reopen(target regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._inherit(target);
    UPDATE pgveil._declarations SET rebuilt = false WHERE relation = target;
    PERFORM pgveil._log_table(target::text, 'has its policy back');
END $$;

-- Requires: the lock on the configuration.
CREATE OR REPLACE FUNCTION pgveil._admit_rebuilt() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    d pgveil._declarations;
BEGIN
    PERFORM pgveil._number_columns(ARRAY(SELECT relation FROM pgveil._declarations WHERE rebuilt));
    FOR d IN SELECT * FROM pgveil._returning() LOOP
        IF d.kind <> 'view' AND EXISTS (SELECT FROM pgveil._lacking_grants(d.relation)) THEN
            CONTINUE WHEN NOT pgveil._try_lock(d.relation);
            PERFORM pgveil._grant_reading(d.relation);
        END IF;
        PERFORM pgveil._reopen(d.relation) WHERE NOT pgveil._needs_count(d);
    END LOOP;
    PERFORM pgveil._add_checked_keys();
END $$;

CREATE OR REPLACE FUNCTION pgveil._has_moved() RETURNS boolean
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgveil._moves);
END $$;

-- All that needs no rows. It takes the lock, which is a write, only if there is something to do.
CREATE OR REPLACE FUNCTION pgveil._follow_rebuilds() RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET client_min_messages = error LANGUAGE plpgsql AS $$
BEGIN
    IF pgveil._has_moved() OR EXISTS (SELECT FROM pgveil._returning()) OR EXISTS (SELECT FROM pgveil._unchecked_keys)
       OR EXISTS (SELECT FROM pgveil._declared_columns JOIN pg_attribute ON attrelid = relation AND attname = name
                  WHERE number = 0 AND relation = ANY (ARRAY(SELECT relation FROM pgveil._declarations WHERE rebuilt)))
    THEN
        PERFORM pgveil._lock_config(), pgveil._follow_names(), pgveil._admit_rebuilt();
    END IF;
END $$;

CREATE OR REPLACE VIEW pgveil._unchecked_keys AS
SELECT DISTINCT parent AS relation, pgveil._sorted(referenced) AS columns FROM pgveil._stated_links
EXCEPT SELECT relation, columns FROM pgveil._checked_keys;

CREATE OR REPLACE FUNCTION pgveil._add_checked_keys() RETURNS void LANGUAGE sql
AS 'INSERT INTO pgveil._checked_keys TABLE pgveil._unchecked_keys ON CONFLICT DO NOTHING';

-- TRUNCATE changes it, and so does a change to one of the columns.
CREATE OR REPLACE FUNCTION pgveil._key_storage(target regclass, names text[]) RETURNS text
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT concat_ws(' ', pg_relation_filenode(target),
                             string_agg(concat_ws(':', attnum, atttypid, attcollation), ' ' ORDER BY attnum))
            FROM pg_attribute WHERE attrelid = target AND attname = ANY (names::name[]));
END $$;

CREATE OR REPLACE FUNCTION pgveil._can_count(target regclass, names text[]) RETURNS boolean STABLE LANGUAGE sql
RETURN (pgveil._obstacle(target)).problem IS NULL AND names <@ ARRAY(
    SELECT name FROM pgveil._attributes WHERE relation = target AND NOT is_virtual AND pgveil._compares_as(type) IS NOT NULL);

CREATE OR REPLACE FUNCTION pgveil._writes(target regclass) RETURNS bigint
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
    WITH RECURSIVE parts (oid) AS (SELECT target::oid UNION SELECT inhrelid FROM parts JOIN pg_inherits ON inhparent = oid)
    SELECT sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid))
    FROM parts
$$;

-- Keys that were never checked, or whose rows were replaced since. One that repeated or had no rows is due again
-- after any write. With `everything`, so is every other.
CREATE OR REPLACE FUNCTION pgveil._due_keys(everything boolean DEFAULT false, target regclass DEFAULT NULL)
RETURNS TABLE (relation regclass, columns text[], is_readable boolean)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    SELECT relation, columns, pgveil._can_read(to_regrole(reader), relation)
    FROM pgveil._checked_keys JOIN pgveil._names USING (relation), pgveil._config
    WHERE CASE WHEN vacant OR relation <> target THEN false
               WHEN everything OR is_unique IS NULL OR rest_until <= clock_timestamp() AND (
                        storage <> pgveil._key_storage(relation, columns)
                        OR (is_empty OR NOT is_unique) AND writes <> pgveil._writes(relation))
               THEN NOT pgveil._is_unique_key(relation, columns) AND pgveil._can_count(relation, columns) END
$$;

-- Reads as the reader, like `_report_ownerless`. It locks first, so that the verdict is about the table that has the name.
CREATE OR REPLACE FUNCTION pgveil._count_key(reader text, target regclass, columns text[],
                                             OUT is_unique boolean, OUT is_empty boolean)
SET role = 'none' SET row_security = off SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    name text := target::text;
    key text := (SELECT string_agg(quote_ident(col), ', ') FROM unnest(columns) AS col);
BEGIN
    PERFORM set_config('role', reader, true);
    EXECUTE format('LOCK TABLE %s IN ACCESS SHARE MODE', name);
    IF to_regclass(name) = target THEN
        EXECUTE format('SELECT coalesce(max(n), 0) <= 1, max(n) IS NULL FROM ('
                       'SELECT count(*) FROM %1$s WHERE num_nulls(%2$s) = 0 GROUP BY %2$s) AS counts (n)', name, key)
        INTO is_unique, is_empty;
    END IF;
END $$;

-- A key that took long to count rests ten times as long.
CREATE OR REPLACE FUNCTION pgveil._record_count(
    target regclass, names text[], was_unique boolean, was_empty boolean, its_storage text, its_writes bigint, took interval
) RETURNS void SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
    UPDATE pgveil._checked_keys
    SET (is_unique, is_empty, storage, writes, rest_until)
        = (was_unique, was_empty, its_storage, its_writes, clock_timestamp() + 10 * took)
    WHERE relation = target AND columns = names AND was_unique IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION pgveil._reader() RETURNS text
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql RETURN (SELECT reader FROM pgveil._config);

-- With `lend`, which only a steward may ask, the reader is let in for the count alone.
CREATE OR REPLACE FUNCTION pgveil._check_key(target regclass, columns text[], lend boolean DEFAULT false) RETURNS void
SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := clock_timestamp();
    storage text := pgveil._key_storage(target, columns);
    writes bigint := pgveil._writes(target);
    verdict record;
BEGIN
    BEGIN
        IF lend THEN
            PERFORM pgveil._lend_to_reader(ARRAY[target]);
        END IF;
        verdict := pgveil._count_key(pgveil._reader(), target, columns);
        RAISE SQLSTATE 'PV000';  -- Undoes the block.
    EXCEPTION WHEN SQLSTATE 'PV000' THEN
        PERFORM pgveil._record_count(target, columns, verdict.is_unique, verdict.is_empty, storage, writes,
                                     clock_timestamp() - started);
    END;
END $$;

-- For a steward. A key that pgveil may not read stays unchecked, and so is no key.
CREATE OR REPLACE FUNCTION pgveil._check_keys(everything boolean DEFAULT false) RETURNS void
SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    key record;
BEGIN
    PERFORM pgveil._follow_rebuilds();
    FOR key IN SELECT * FROM pgveil._due_keys(everything) LOOP
        BEGIN
            PERFORM pgveil._check_key(key.relation, key.columns, lend => NOT key.is_readable);
        EXCEPTION WHEN insufficient_privilege THEN
            RAISE WARNING 'pgveil cannot tell whether (%) is unique in %: %',
                array_to_string(key.columns, ', '), key.relation, SQLERRM;
        END;
    END LOOP;
END $$;

-- Replaced public tables that wait only for the count of who points at them.
CREATE OR REPLACE FUNCTION pgveil._due_public_tables() RETURNS SETOF regclass
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    SELECT relation FROM pgveil._returning() d
    WHERE pgveil._needs_count(d) AND pgveil._can_read(to_regrole(pgveil._reader()), relation)
      AND relation NOT IN (SELECT relation FROM pgveil._due_keys(target => d.relation))
$$;

-- For each key of an open private table that points at `target`, SQL that counts. NULL where the key is unique.
CREATE OR REPLACE FUNCTION pgveil._pointer_counts(target regclass) RETURNS SETOF text
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    SELECT CASE WHEN NOT pgveil._is_one_to_one(step) THEN pgveil._count_pointers((target, step || path, population, person)) END
    FROM unnest(pgveil._keys_toward(ARRAY[target])) AS step
    JOIN pgveil._resolve() t ON t.relation = step.parent
    WHERE step.relation = target AND population IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION pgveil._judge_public_table(target regclass, holds_details boolean) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._lock_config();
    IF target IN (SELECT relation FROM pgveil._returning() WHERE kind = 'public') THEN
        PERFORM pgveil._mark_as_details(target) WHERE holds_details;
        PERFORM pgveil._reopen(target);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_public_table(target regclass) RETURNS void
SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._judge_public_table(target, EXISTS (
        SELECT FROM pgveil._pointer_counts(target) AS counting
        WHERE CASE WHEN counting IS NULL THEN true ELSE pgveil._has_a_row_per_person(pgveil._reader(), target, counting) END));
END $$;

-- What is closed or gone, with the remedy. A table that only waits for its checks is left out.
CREATE OR REPLACE VIEW pgveil._closed (name, reason) AS
SELECT t.relation::text,
       concat_ws('. ', t.problem, CASE WHEN d.rebuilt THEN (pgveil._misfit(d)).remedy END, (
           SELECT format('In %s, (%s) has a value twice', k.relation, array_to_string(k.columns, ', '))
           FROM pgveil._checked_keys k WHERE pgveil._is_path_key(d, k) AND NOT k.is_unique))
FROM pgveil._resolve() t LEFT JOIN pgveil._declarations d USING (relation)
WHERE t.problem IS NOT NULL AND t.problem <> pgveil._being_checked()
UNION ALL
SELECT pgveil._label(relation),
       format('no table has that name. If none will, call pgveil.forget(%L)', pgveil._label(relation))
FROM pgveil._declarations JOIN pgveil._names USING (relation) WHERE vacant;

CREATE OR REPLACE FUNCTION pgveil._note_closures() RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    WITH closed AS MATERIALIZED (
        SELECT DISTINCT ON (name) * FROM pgveil._closed
    ), opened AS (
        DELETE FROM pgveil._closures WHERE name NOT IN (SELECT name FROM closed)
    )
    INSERT INTO pgveil._closures (TABLE closed EXCEPT TABLE pgveil._closures)
    ON CONFLICT (name) DO UPDATE SET reason = excluded.reason
$$;

-- What a proxy does after any change of policy: it notes new foreign keys, views' definitions and what is closed.
-- False if it must be done again.
CREATE OR REPLACE FUNCTION pgveil._take_stock() RETURNS boolean
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    declared regclass[] := ARRAY(SELECT relation FROM pgveil._declarations);
BEGIN
    IF EXISTS (SELECT FROM pgveil._unseen_keys(declared)) THEN
        PERFORM pgveil._lock_config(), pgveil._follow_names();
        PERFORM pgveil._remember_keys(ARRAY(SELECT relation FROM pgveil._declarations));
    END IF;
    PERFORM pgveil._note_closures();
    RETURN pgveil._record_view_texts();
END $$;

CREATE OR REPLACE FUNCTION pgveil._closed_tables() RETURNS SETOF pgveil._closures
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS 'SELECT * FROM pgveil._closures ORDER BY name';

-- Does at once what a proxy does by itself, and counts every key that has no index. Returns what is closed.
CREATE OR REPLACE FUNCTION pgveil.recheck() RETURNS TABLE ("table" text, reason text)
SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._check_keys(everything => true);
    PERFORM pgveil._check_public_table(target) FROM pgveil._due_public_tables() AS target;
    PERFORM pgveil._take_stock();
    RETURN QUERY SELECT * FROM pgveil._closed_tables();
END $$;

CREATE OR REPLACE FUNCTION pgveil.allow_rebuilds("table" regclass, allowed boolean DEFAULT true) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_declaring("table");
    IF (pgveil._declaration("table")).kind <> 'public' THEN
        RAISE wrong_object_type USING
            MESSAGE = format('%s is not a public table', "table"),
            HINT = 'Private tables and views come back after a rebuild without it.';
    END IF;
    UPDATE pgveil._declarations SET allow_rebuilds = allowed IS TRUE WHERE relation = "table";
    PERFORM pgveil._admit_rebuilt();
END $$;

-- `undeclare` for a name whose table is gone, or for a table that only has restrictions left behind.
CREATE OR REPLACE FUNCTION pgveil.forget(name text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    parts name[] := parse_ident(name);
    target regclass;
    had_restrictions boolean;
BEGIN
    PERFORM pgveil._lock_config(), pgveil._follow_names();
    target := (SELECT relation FROM pgveil._names n WHERE vacant AND ARRAY[schema, n.name] = parts);
    DELETE FROM pgveil._left_behind kept
    WHERE to_jsonb(parts) = coalesce(pgveil._table_name(relation), jsonb_build_array(schema, kept.name));
    had_restrictions := FOUND;
    IF target IS NULL AND NOT had_restrictions THEN
        RAISE undefined_object USING
            MESSAGE = format('no policy waits for a table called %s', name),
            HINT = 'Write schema.table. For a table that exists and is declared, call pgveil.undeclare.';
    END IF;
    PERFORM pgveil.undeclare(relation) FROM pgveil._declarations WHERE relation = target;
    DELETE FROM pgveil._declared_links WHERE target IN (relation, parent);
    DELETE FROM pgveil._key_roles WHERE target IN (relation, parent);
    DELETE FROM pgveil._seen_keys WHERE target IN (relation, parent);
    PERFORM pgveil._log_table(name, 'was forgotten'), pgveil._forget_unused(), pgveil._note_closures();
END $$;
