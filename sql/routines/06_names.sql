-- Policy belongs to names: when another table takes a name, all that was said of the name moves over to it.
-- It arrives closed, and 12_rebuilds.sql opens it.

-- The names whose table has been replaced, renamed or dropped. `own` is their table if it is still there.
-- A renamed table's new name counts too, but gives way to any other claim.
CREATE OR REPLACE VIEW pgveil._moves AS
WITH tables AS NOT MATERIALIZED (
    SELECT c.oid::regclass AS relation, nspname AS schema, relname AS name
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
), astray AS MATERIALIZED (
    SELECT n.*, own.relation AS own, (own.schema, own.name) <> (n.last_schema, n.last_name) AS is_renamed
    FROM pgveil._names n LEFT JOIN tables own ON own.relation = n.relation AND NOT n.vacant
    WHERE own.relation IS NULL OR (own.schema, own.name) <> (n.schema, n.name)
       OR (own.schema, own.name) <> (n.last_schema, n.last_name)
), claims AS (
    SELECT a.relation, t.relation AS successor, 1 AS rank FROM astray a JOIN tables t USING (schema, name)
    UNION ALL
    SELECT a.relation, t.relation, 2 FROM astray a JOIN tables t ON (t.schema, t.name) = (a.last_schema, a.last_name)
    WHERE NOT EXISTS (SELECT FROM pgveil._names n WHERE n.relation = t.relation OR (n.schema, n.name) = (t.schema, t.name))
), won AS MATERIALIZED (
    SELECT DISTINCT ON (successor) *
    FROM (SELECT DISTINCT ON (relation) * FROM claims ORDER BY relation, rank) AS best
    WHERE successor IS DISTINCT FROM (SELECT own FROM astray WHERE relation = best.relation)
    ORDER BY successor, rank, relation
), fates AS (
    SELECT a.*, successor, own IS NULL OR successor IS NOT NULL OR own IN (SELECT successor FROM won) AS loses_table
    FROM astray a LEFT JOIN won USING (relation)
)
SELECT relation, own, successor, loses_table FROM fates
WHERE CASE WHEN vacant THEN successor IS NOT NULL OR relation IN (SELECT oid FROM pg_class)
           ELSE loses_table OR is_renamed END;

CREATE OR REPLACE FUNCTION pgveil._vacant_name(target regclass) RETURNS text
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN (SELECT format('%I.%I', schema, name) FROM pgveil._names WHERE relation = target AND vacant);

-- As the steward would write it, whether or not a table has the name just now.
CREATE OR REPLACE FUNCTION pgveil._label(target regclass) RETURNS text STABLE LANGUAGE sql
RETURN coalesce(pgveil._vacant_name(target), target::text);

-- Rewrites every regclass in the policy's tables, so a new table of policy is covered without a word here.
-- In one statement, which lets foreign keys between them hold.
CREATE OR REPLACE FUNCTION pgveil._rebind(olds regclass[], news regclass[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE (
        SELECT 'WITH ' || string_agg(format('%I AS (UPDATE %s SET %s WHERE %s)', relname, relation, changes, matches), ', ')
               || ' SELECT'
        FROM (
            SELECT relname, c.oid::regclass AS relation,
                   string_agg(format('%1$I = coalesce($2[array_position($1, %1$I)], %1$I)', attname), ', ') AS changes,
                   string_agg(format('%I = ANY ($1)', attname), ' OR ') AS matches
            FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
            WHERE relnamespace = 'pgveil'::regnamespace AND relkind = 'r' AND atttypid = 'regclass'::regtype
              AND relname LIKE '\_%' AND relname <> '_left_behind'
            GROUP BY c.oid, relname
        ) AS tables
    ) USING olds, news;
END $$;

-- Numbers to stand for vacant names. A dropped table's own OID is soon another's in a restored database.
CREATE OR REPLACE FUNCTION pgveil._stand_ins(wanted int) RETURNS regclass[] STABLE LANGUAGE sql
RETURN ARRAY(
    WITH taken AS (SELECT oid FROM pg_class UNION ALL SELECT relation FROM pgveil._names)
    SELECT (4294967295 - step)::oid::regclass
    FROM generate_series(1, wanted + (SELECT count(*) FROM taken WHERE oid > 2147483647)) AS step
    WHERE (4294967295 - step)::oid NOT IN (TABLE taken) LIMIT wanted);

CREATE OR REPLACE FUNCTION pgveil._log_table(name text, what text) RETURNS void LANGUAGE sql AS $$
    INSERT INTO pgveil.events (kind, message, detail)
    VALUES ('policy', format('table %s %s', name, what), jsonb_build_object('table', name))
$$;

-- Keeps the restrictions of these tables: for each table itself, or else for the name that it was declared under.
CREATE OR REPLACE FUNCTION pgveil._leave_behind(relations regclass[], with_table boolean) RETURNS void
SET jit = off LANGUAGE sql AS $$
    WITH seen AS MATERIALIZED (SELECT relation, name FROM pgveil._marked_columns WHERE relation = ANY (relations) AND shown)
    INSERT INTO pgveil._left_behind
    SELECT CASE WHEN with_table THEN relation END, schema, name, private, row_limit, row_filter, filter_columns,
           (SELECT coalesce(jsonb_agg(jsonb_build_object('name', c.name, 'number', CASE WHEN with_table THEN number END,
                                                         'hidden', unseen, 'diversity', diversity)), '[]')
            FROM pgveil._declared_columns c, LATERAL (SELECT (c.relation, c.name) NOT IN (TABLE seen)) AS _ (unseen)
            WHERE c.relation = d.relation AND (unseen OR diversity IS NOT NULL))
    FROM pgveil._declarations d JOIN pgveil._names USING (relation) WHERE relation = ANY (relations)
$$;

CREATE OR REPLACE FUNCTION pgveil._awaits(kept pgveil._left_behind, target regclass) RETURNS boolean STABLE LANGUAGE sql
RETURN coalesce(kept.relation = target, jsonb_build_array(kept.schema, kept.name) = pgveil._table_name(target));

-- The name under which a table, or an earlier one of its name, was private.
CREATE OR REPLACE FUNCTION pgveil._was_private(target regclass) RETURNS text STABLE LANGUAGE sql
RETURN (SELECT min(format('%I.%I', schema, name)) FROM pgveil._left_behind kept
        WHERE private AND pgveil._awaits(kept, target));

-- Adds to a declaration the restrictions that were left behind for its table or its name.
CREATE OR REPLACE FUNCTION pgveil._inherit(target regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    kept pgveil._left_behind;
BEGIN
    FOR kept IN DELETE FROM pgveil._left_behind k WHERE pgveil._awaits(k, target) RETURNING * LOOP
        UPDATE pgveil._declarations d
        SET row_limit = least(row_limit, kept.row_limit), edition = DEFAULT,
            row_filter = CASE WHEN row_filter <> kept.row_filter THEN format('(%s AND %s)', row_filter, kept.row_filter)
                              ELSE coalesce(row_filter, kept.row_filter) END,
            filter_columns = ARRAY(SELECT DISTINCT unnest(filter_columns || kept.filter_columns))
        WHERE relation = target;
        INSERT INTO pgveil._declared_columns AS c (relation, name, number, hidden, diversity)
        SELECT target, coalesce(attname, k.name), coalesce(attnum, 0), nullif(bool_or(hidden), false), max(diversity)
        FROM jsonb_to_recordset(kept.columns) AS k (name text, number int2, hidden boolean, diversity int)
        LEFT JOIN pg_attribute ON attrelid = target AND (attname = k.name OR attnum = k.number) AND NOT attisdropped
        GROUP BY 2, 3
        ON CONFLICT (relation, name) DO UPDATE
        SET hidden = coalesce(excluded.hidden, c.hidden), diversity = greatest(excluded.diversity, c.diversity);
        RAISE NOTICE '% keeps the hidden and sensitive columns, filter and row limit that %.% had',
            target, quote_ident(kept.schema), quote_ident(kept.name);
    END LOOP;
END $$;

-- So that a grant or a revoke never meets the ETL's own DDL, which would fail. It does not wait.
CREATE OR REPLACE FUNCTION pgveil._try_lock(target regclass) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    name text := target::text;
BEGIN
    IF pgveil._table_name(target) IS NULL THEN
        RETURN false;
    END IF;
    EXECUTE format('LOCK TABLE ONLY %s IN ACCESS SHARE MODE NOWAIT', name);
    RETURN to_regclass(name) = target;
EXCEPTION WHEN lock_not_available OR undefined_table OR invalid_schema_name
               OR insufficient_privilege OR wrong_object_type THEN
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION pgveil._vacate(olds regclass[], news regclass[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgveil._seen_keys SET inherited = true WHERE ARRAY[relation, parent] && olds AND NOT inherited;
    UPDATE pgveil._checked_keys SET is_unique = NULL, rest_until = DEFAULT WHERE relation = ANY (olds);
    UPDATE pgveil._declared_columns SET number = 0 WHERE relation = ANY (olds);
    UPDATE pgveil._declarations SET rebuilt = true WHERE relation = ANY (olds);
    UPDATE pgveil._names SET vacant = true WHERE relation = ANY (olds);
    PERFORM pgveil._rebind(olds, news);
END $$;

-- Finds by name the columns of replaced tables. After that their numbers tell them from later namesakes.
CREATE OR REPLACE FUNCTION pgveil._number_columns(relations regclass[]) RETURNS void LANGUAGE sql AS $$
    UPDATE pgveil._declared_columns c SET number = attnum FROM pg_attribute
    WHERE relation = ANY (relations) AND number = 0 AND attrelid = relation AND attname = name AND attnum > 0
      AND NOT EXISTS (SELECT FROM pgveil._declared_columns WHERE relation = c.relation AND number = attnum)
$$;

CREATE OR REPLACE FUNCTION pgveil._occupy(olds regclass[], news regclass[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._rebind(olds, news);
    UPDATE pgveil._names SET vacant = false WHERE relation = ANY (news);
    UPDATE pgveil._declarations SET declared_oid = relation, declared_name = relation::text WHERE relation = ANY (news);
    PERFORM pgveil._number_columns(news);
    -- A table that comes back to its own name brings nothing that the name does not have.
    DELETE FROM pgveil._left_behind kept USING pgveil._names n JOIN pgveil._declarations USING (relation)
    WHERE n.relation = ANY (news) AND (kept.relation, kept.schema, kept.name) = (n.relation, n.schema, n.name);
END $$;

-- Whether anything moved. Requires: the lock on the configuration.
CREATE OR REPLACE FUNCTION pgveil._follow_names() RETURNS boolean SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    moves pgveil._moves[] := ARRAY(SELECT m FROM pgveil._moves m);
    lost pgveil._moves[] := ARRAY(SELECT m FROM unnest(moves) m WHERE loses_table);
    stand_ins regclass[];
    displaced regclass[];
BEGIN
    IF moves = '{}' THEN
        RETURN false;
    END IF;
    stand_ins := pgveil._stand_ins(cardinality(lost));
    displaced := ARRAY(SELECT own FROM unnest(lost) JOIN pgveil._declarations USING (relation) WHERE own IS NOT NULL);
    PERFORM pgveil._log_table(format('%I.%I', schema, name), CASE
                WHEN successor IS NOT NULL THEN 'was replaced'
                WHEN loses_table THEN 'is gone, and its policy waits for a table of that name'
                ELSE format('was renamed to %s', relation) END)
    FROM unnest(moves) JOIN pgveil._declarations USING (relation) JOIN pgveil._names USING (relation)
    WHERE successor IS NOT NULL OR NOT vacant;

    DELETE FROM pgveil._left_behind WHERE relation IS NOT NULL AND pgveil._table_name(relation) IS NULL;
    PERFORM pgveil._leave_behind(displaced, with_table => true) WHERE displaced <> '{}';
    -- An undeclared table that was made to take a name brings its foreign keys, which are recorded anew.
    DELETE FROM pgveil._seen_keys USING unnest(lost) AS staged
    WHERE staged.own IN (_seen_keys.relation, parent) AND NOT inherited
      AND staged.own IN (SELECT successor FROM unnest(lost)) AND staged.own <> ALL (displaced)
      AND (_seen_keys.relation, columns, parent) IN (SELECT relation, columns, parent FROM pgveil._foreign_keys);
    -- In two steps, since two tables may have swapped names.
    PERFORM pgveil._vacate(ARRAY(SELECT relation FROM unnest(lost)), stand_ins);
    PERFORM pgveil._occupy(array_agg(stand_ins[ordinality]), array_agg(successor))
    FROM unnest(lost) WITH ORDINALITY WHERE successor IS NOT NULL HAVING count(*) > 0;
    UPDATE pgveil._names SET last_schema = nspname, last_name = relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = relation AND relation IN (SELECT coalesce(successor, own) FROM unnest(moves));

    displaced := ARRAY(SELECT own FROM unnest(displaced) AS own
                       WHERE CASE WHEN own NOT IN (SELECT relation FROM pgveil._declarations) THEN pgveil._try_lock(own) END);
    PERFORM pgveil._shut_reader_out(displaced, schemas => false);
    PERFORM pgveil._remember_keys(ARRAY(SELECT relation FROM pgveil._declarations)) WHERE lost <> '{}';
    RETURN true;
END $$;

-- Makes sure that a table's name is on record. Without `settle`, a renamed table keeps its claim to the old name.
CREATE OR REPLACE FUNCTION pgveil._record_name(target regclass, settle boolean DEFAULT false) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    live jsonb := pgveil._table_name(target);
    live_schema name := live ->> 0;
    live_name name := live ->> 1;
BEGIN
    IF live IS NULL THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM pgveil._names WHERE relation <> target AND (
        (schema, name) = (live_schema, live_name) OR (last_schema, last_name) = (live_schema, live_name)
    )) THEN
        PERFORM pgveil._follow_names();  -- It took the name while this call ran.
    END IF;
    IF settle AND EXISTS (SELECT FROM pgveil._names
                          WHERE relation = target AND (schema, name) <> (live_schema, live_name)) THEN
        PERFORM pgveil._leave_behind(ARRAY[target], with_table => false);
        DELETE FROM pgveil._names WHERE relation = target;
    END IF;
    INSERT INTO pgveil._names VALUES (target, live_schema, live_name, live_schema, live_name)
    ON CONFLICT (relation) DO NOTHING;
END $$;

-- The foreign keys that lead out of these tables, and on from there. A partition stands for its whole table.
CREATE OR REPLACE FUNCTION pgveil._unseen_keys(relations regclass[]) RETURNS SETOF pgveil._seen_keys
STABLE SET jit = off LANGUAGE sql AS $$
    WITH RECURSIVE above (relation) AS (
        SELECT unnest(relations)
        UNION SELECT parent FROM above JOIN pgveil._foreign_keys USING (relation)
    )
    SELECT DISTINCT ON (1, 2, 3, 4) relation, columns, parent, referenced, name, false
    FROM pgveil._foreign_keys k JOIN above USING (relation)
    WHERE NOT EXISTS (SELECT FROM pgveil._seen_keys seen
                      WHERE (seen.relation, seen.columns, seen.parent, seen.referenced)
                          = (k.relation, k.columns, k.parent, k.referenced))
      -- After a swap a foreign key points at the backup, while the key on record has stayed with the name.
      AND (parent IN (SELECT relation FROM pgveil._declarations)
           OR (relation, columns) NOT IN (SELECT relation, columns FROM pgveil._seen_keys WHERE inherited))
    ORDER BY 1, 2, 3, 4, 5
$$;

CREATE OR REPLACE FUNCTION pgveil._remember_keys(relations regclass[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    keys pgveil._seen_keys[] := ARRAY(SELECT k FROM pgveil._unseen_keys(relations) k);
BEGIN
    -- Before the names, whose recording may rewrite them.
    INSERT INTO pgveil._seen_keys SELECT * FROM unnest(keys) ON CONFLICT DO NOTHING;
    PERFORM pgveil._record_name(relation)
    FROM (SELECT unnest(ARRAY[relation, parent]) AS relation FROM unnest(keys)
          EXCEPT SELECT relation FROM pgveil._names) AS unnamed;
END $$;

-- After the steward has taken something back.
CREATE OR REPLACE FUNCTION pgveil._forget_unused() RETURNS void LANGUAGE sql AS $$
    DELETE FROM pgveil._checked_keys
    WHERE (relation, columns) NOT IN (SELECT parent, pgveil._sorted(referenced) FROM pgveil._stated_links);
    DELETE FROM pgveil._names WHERE relation NOT IN (
        SELECT relation FROM pgveil._declarations
        UNION SELECT parent FROM pgveil._declarations WHERE parent IS NOT NULL
        UNION SELECT unnest(ARRAY[relation, parent]) FROM pgveil._declared_links
        UNION SELECT unnest(ARRAY[relation, parent]) FROM pgveil._key_roles
        UNION SELECT unnest(ARRAY[relation, parent]) FROM pgveil._seen_keys);
$$;

-- Why a replaced table cannot take up its declaration, if it cannot. As in `_obstacle`, analysts may see `problem`.
CREATE OR REPLACE FUNCTION pgveil._misfit(d pgveil._declarations, OUT problem text, OUT remedy text)
STABLE LANGUAGE plpgsql AS $$
DECLARE
    again CONSTANT text := 'If that is intended, declare it again.';
    owner name := (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = d.relation);
    changes text := (
        SELECT string_agg(format('%I was %s and is %s', c.name, c.type, coalesce(pgveil._type_text(a), 'missing')),
                          ', ' ORDER BY c.name)
        FROM pgveil._declared_columns c
        LEFT JOIN (SELECT a, name, number FROM pgveil._attributes a WHERE relation = d.relation) AS live USING (name, number)
        WHERE c.relation = d.relation AND c.type IS NOT NULL AND c.type IS DISTINCT FROM pgveil._type_text(a));
    grants text;
BEGIN
    SELECT * INTO problem, remedy FROM pgveil._obstacle(d.relation, as_view => d.kind = 'view');
    IF problem IS NOT NULL THEN
        problem := 'it was replaced, and ' || problem;
    ELSIF owner IS DISTINCT FROM d.owner THEN
        problem := 'it was replaced, and has another owner';
        remedy := format('Its owner was %s and is %s. %s', coalesce(d.owner, 'not recorded'), owner, again);
    ELSIF changes IS NOT NULL THEN
        problem := 'it was replaced, and its columns have changed';
        remedy := format('Column %s. %s', changes, again);
    ELSIF NOT d.private AND pgveil._was_private(d.relation) IS NOT NULL THEN
        problem := 'it was replaced by a table that was private';
        remedy := format('That was %s. Give it another name, or undeclare it.', pgveil._was_private(d.relation));
    ELSIF d.kind = 'public' AND NOT d.allow_rebuilds THEN
        problem := 'it is public and was replaced';
        remedy := format('Expose it again, or call pgveil.allow_rebuilds(%L) for this and every later time.', d.relation);
    ELSIF d.kind <> 'view' THEN
        grants := (SELECT string_agg(statement, ' ') FROM pgveil._lacking_grants(d.relation) WHERE NOT allowed);
        problem := CASE WHEN grants IS NOT NULL THEN 'it was replaced, and pgveil may not read it' END;
        remedy := 'Have its owner run this after each rebuild, or set default privileges: ' || grants;
    END IF;
END $$;
