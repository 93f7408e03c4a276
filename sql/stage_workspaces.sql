-- Analysts' own tables and views on the stage. The proxy allows the statements, and these triggers keep the rules.
--
-- A transaction that changes an analyst's lasting schema leaves an *image* of all of it, which the proxy takes to the
-- source. Any stage can build the schema again from that. It does so as a superuser, which is why an analyst's table
-- has no default, check or index that could run an expression.

DO $$ BEGIN
    EXECUTE format('GRANT CREATE, TEMPORARY ON DATABASE %I TO PUBLIC', current_database());
END $$;

-- Tools and pg_dump pass over information_schema, which is the only reason why these are there.
SET search_path = pg_catalog, information_schema, pg_temp;

CREATE TABLE information_schema.pgveil_workspaces (
    analyst name PRIMARY KEY,
    quota bigint NOT NULL DEFAULT 0,  -- For the image, in bytes.
    sizes jsonb NOT NULL DEFAULT '{}',  -- The row counts that the analyst was told, by table.
    image json,  -- NULL: there is no schema.
    version text NOT NULL DEFAULT '',  -- The image's digest.
    kept_version text NOT NULL DEFAULT '',  -- That of the source's image, when we last heard.
    discards int NOT NULL DEFAULT 0,  -- How often changes were given up, since the source had others.
    is_damaged boolean NOT NULL DEFAULT false,  -- A change of policy has dropped a part of the schema.
    has_unreadable boolean NOT NULL DEFAULT false
);

-- The table itself stays empty, so that only the engine can read an answer.
CREATE TABLE information_schema.pgveil_saved_answers (relation oid PRIMARY KEY, analyst name, traits json, rows json);
CREATE TABLE information_schema.pgveil_unreadable_views (relation oid PRIMARY KEY, analyst name, item json);
CREATE TABLE information_schema.pgveil_temporary_schemas (pid int, schema oid);
CREATE TABLE information_schema.pgveil_changes (analyst name);  -- Of transactions that are still open.

CREATE FUNCTION pgveil.own_schema(analyst name) RETURNS oid LANGUAGE sql STABLE
RETURN (SELECT oid FROM pg_namespace WHERE nspname = analyst AND pg_get_userbyid(nspowner) = analyst);

-- One transaction at a time changes a schema, so each image has all the earlier changes.
CREATE FUNCTION pgveil.lock_workspace(analyst name) RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock(1, hashtext(analyst));

-- Values are kept as text that reads the same in any session. A cast to text would drop a char's padding.
CREATE FUNCTION pgveil.rows_of(relation regclass) RETURNS json LANGUAGE plpgsql
SET search_path FROM CURRENT SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres
SET extra_float_digits = 3 SET TimeZone = UTC SET bytea_output = hex AS $$
DECLARE
    rows json;
BEGIN
    EXECUTE format('SELECT coalesce(json_agg(ARRAY[%s]::text[]), ''[]'') FROM %s', (
        SELECT string_agg(format('CASE WHEN num_nonnulls(%1$I) = 1 THEN concat(%1$I) END', attname), ', ' ORDER BY attnum)
        FROM pg_attribute
        WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped), relation)
    INTO rows;
    RETURN rows;
END $$;

-- What the proxy calls before a statement that writes. `targets` are the relations that it names, and `creates` the
-- schema in which it would make something. NULL: it is none of the analyst's business.
CREATE FUNCTION pgveil.before_write(targets text[], creates name) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    relations oid[] := ARRAY(SELECT to_regclass(target) FROM unnest(targets) AS target);
    is_lasting boolean := creates IS NOT NULL OR EXISTS (
        SELECT FROM pg_catalog.pg_class WHERE oid = ANY (relations) AND relpersistence <> 't');
BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = ANY (relations) AND NOT pgveil.may_see(relowner))
        OR creates <> session_user
        OR EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = creates AND NOT pgveil.may_see(nspowner))
    THEN
        RETURN NULL;
    END IF;
    -- The lock comes before any on a table, or two of the analyst's connections could deadlock.
    RETURN json_build_object('discards', CASE WHEN is_lasting THEN pgveil.wait_for_turn() END);
END $$;

CREATE FUNCTION pgveil.wait_for_turn() RETURNS int SECURITY DEFINER SET search_path FROM CURRENT
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil.lock_workspace(session_user);
    RETURN coalesce((SELECT discards FROM pgveil_workspaces WHERE analyst = session_user), 0);
END $$;

-- The rules

CREATE FUNCTION pgveil.check_relations(schema oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    culprit text;
BEGIN
    -- A relation is also a type, and would hide the built-in one from the SQL that pgveil writes.
    SELECT relname INTO culprit FROM pg_class
    WHERE relnamespace = schema AND relkind IN ('r', 'v') AND (relname ~ '^pg_' OR EXISTS (
        SELECT FROM pg_type WHERE typname = relname AND (typnamespace = 'pg_catalog'::regnamespace OR typtype = 'e')));
    IF FOUND THEN
        RAISE reserved_name USING
            MESSAGE = format('"%s" is the name of a type, or starts with pg_', culprit), HINT = 'Choose another name.';
    END IF;
    SELECT format_type(atttypid, NULL) INTO culprit
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid
    WHERE relnamespace = schema AND relkind = 'r' AND typnamespace <> 'pg_catalog'::regnamespace
      AND NOT EXISTS (SELECT FROM pg_type e WHERE e.oid IN (t.oid, t.typelem) AND e.typtype = 'e');
    IF FOUND THEN
        RAISE feature_not_supported USING
            MESSAGE = format('a table cannot have a column of type %s', culprit), HINT = 'Use a built-in type.';
    END IF;
    -- The proxy refuses the others by their syntax. Nothing that a superuser runs may rest on that alone.
    IF EXISTS (
        SELECT FROM pg_class c WHERE relnamespace = schema AND (
            relkind NOT IN ('r', 'v', 'i') OR relchecks > 0 OR EXISTS (SELECT FROM pg_attrdef WHERE adrelid = c.oid)
            OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND num_nonnulls(indexprs, indpred) > 0)))
    THEN
        RAISE feature_not_supported USING
            MESSAGE = 'a table cannot have a serial column, or anything else that it computes',
            HINT = 'Use a plain column, and fill it yourself.';
    END IF;
    -- A constant such as '16384'::regclass needs no privilege, and would keep its owner from dropping that table.
    IF EXISTS (
        SELECT FROM pg_class c JOIN pg_rewrite r ON ev_class = c.oid
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid
        WHERE relnamespace = schema AND refobjid IN (SELECT pgveil.others_objects()))
    THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'a view cannot refer to another analyst''s objects', HINT = 'Write the number as an oid.';
    END IF;
    IF (SELECT count(*) FROM pg_class WHERE relnamespace = schema) > 500 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = 'a schema holds at most 500 tables, views and indexes', HINT = 'Drop some.';
    END IF;
END $$;

-- The room on this machine's disk, which dead rows and indexes take too. The quota is checked at commit.
CREATE FUNCTION pgveil.check_room(schema oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT sum(pg_total_relation_size(c.oid) + coalesce(pg_column_size(rows), 0))
        FROM pg_class c LEFT JOIN pgveil_saved_answers ON relation = c.oid
        WHERE relnamespace = schema AND relkind = 'r') > pg_size_bytes('256 MB')
    THEN
        RAISE program_limit_exceeded USING
            MESSAGE = 'the tables of one schema may take 256 MB of disk, deleted rows included',
            HINT = 'Drop or truncate some, or save less.';
    END IF;
END $$;

CREATE FUNCTION pgveil.note_change(is_temporary boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF is_temporary THEN
        INSERT INTO pgveil_temporary_schemas SELECT pg_backend_pid(), pg_my_temp_schema()
        EXCEPT TABLE pgveil_temporary_schemas;
    ELSE
        PERFORM pgveil.lock_workspace(session_user);
        INSERT INTO pgveil_changes SELECT session_user EXCEPT TABLE pgveil_changes;
    END IF;
    PERFORM pgveil.check_room(CASE WHEN is_temporary THEN pg_my_temp_schema() ELSE pgveil.own_schema(session_user) END);
END $$;

CREATE FUNCTION pgveil.when_rows_change() RETURNS trigger SECURITY DEFINER SET search_path FROM CURRENT
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pgveil_saved_answers WHERE relation = TG_RELID) THEN
        PERFORM pgveil.is_saved_answer();
    END IF;
    PERFORM pgveil.note_change(is_temporary => TG_TABLE_SCHEMA ~ '^pg_temp_');
    RETURN NULL;
END $$;

CREATE FUNCTION pgveil.watch_rows(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Before too, since the rows of a statement that failed still take room.
    EXECUTE format('CREATE TRIGGER pgveil_before BEFORE INSERT OR UPDATE ON %1$s EXECUTE FUNCTION %2$s;'
                   'CREATE TRIGGER pgveil_after AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON %1$s EXECUTE FUNCTION %2$s',
                   relation, 'pgveil.when_rows_change()');
    UPDATE pg_trigger SET tgisinternal = true WHERE tgrelid = relation;  -- So that \d omits them.
END $$;

CREATE FUNCTION pgveil.after_definition() RETURNS event_trigger SECURITY DEFINER
SET search_path FROM CURRENT LANGUAGE plpgsql AS $$
DECLARE
    made record;
BEGIN
    IF session_user = current_user OR TG_TAG IN ('CREATE TRIGGER', 'CREATE POLICY') THEN
        RETURN;  -- It is our own.
    END IF;
    FOR made IN
        SELECT objid, command_tag, object_type, schema_name IS NOT DISTINCT FROM 'pg_temp' AS is_temporary
        FROM pg_event_trigger_ddl_commands()
    LOOP
        IF made.object_type = 'schema' AND made.objid IS DISTINCT FROM pgveil.own_schema(session_user) THEN
            RAISE insufficient_privilege USING MESSAGE = format('your only schema is "%s"', session_user);
        END IF;
        PERFORM pgveil.note_change(made.is_temporary), pgveil.check_relations(
            CASE WHEN made.is_temporary THEN pg_my_temp_schema() ELSE pgveil.own_schema(session_user) END);
        IF made.command_tag IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO') THEN
            PERFORM pgveil.watch_rows(made.objid);
        ELSIF made.command_tag = 'CREATE VIEW' THEN
            DELETE FROM pgveil_unreadable_views WHERE relation = made.objid;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pgveil.after_drop() RETURNS event_trigger SECURITY DEFINER SET search_path FROM CURRENT
LANGUAGE plpgsql AS $$
DECLARE
    dropped oid[] := ARRAY(SELECT objid FROM pg_event_trigger_dropped_objects()
                           WHERE classid = 'pg_class'::regclass AND objsubid = 0);
BEGIN
    DELETE FROM pgveil_saved_answers WHERE relation = ANY (dropped);
    DELETE FROM pgveil_unreadable_views WHERE relation = ANY (dropped);
    IF session_user <> current_user
        AND EXISTS (SELECT FROM pg_event_trigger_dropped_objects() WHERE original AND NOT is_temporary)
    THEN
        PERFORM pgveil.lock_workspace(session_user);
        INSERT INTO pgveil_changes SELECT session_user EXCEPT TABLE pgveil_changes;
    END IF;
END $$;

-- Saved answers

-- Their row policy. As with no_rows_here, it fails at planning.
CREATE FUNCTION pgveil.is_saved_answer() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = 'a saved answer cannot be changed, or read through this kind of statement',
        HINT = 'Read it with SELECT, and make another table from it with CREATE TABLE ... AS.';
END $$;

CREATE FUNCTION pgveil.make_saved(relation regclass, analyst name, traits json, rows json) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE POLICY pgveil ON %1$s USING (pgveil.is_saved_answer());'
                   'ALTER TABLE %1$s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', relation);
    INSERT INTO pgveil_saved_answers VALUES (relation, analyst, traits, rows);
END $$;

-- For a table that has just been made from an answer, with so many columns of doubts at its end.
CREATE FUNCTION pgveil.seal(relation regclass, traits json, doubts int) RETURNS void SECURITY DEFINER
SET search_path FROM CURRENT LANGUAGE plpgsql AS $$
DECLARE
    rows json;
    doubt name;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = relation AND relkind = 'r' AND pgveil.may_see(relowner)) THEN
        RAISE insufficient_privilege USING MESSAGE = 'that is no table of yours';
    END IF;
    rows := pgveil.rows_of(relation);
    EXECUTE format('TRUNCATE %s', relation);
    FOR doubt IN
        SELECT attname FROM pg_attribute WHERE attrelid = relation AND attnum > 0 ORDER BY attnum DESC LIMIT doubts
    LOOP
        EXECUTE format('ALTER TABLE %s DROP %I', relation, doubt);
    END LOOP;
    PERFORM pgveil.make_saved(relation, session_user, traits, rows);
    PERFORM pgveil.note_change(relpersistence = 't') FROM pg_class WHERE oid = relation;
END $$;

CREATE FUNCTION pgveil.saved_rows(relation oid) RETURNS SETOF json SECURITY DEFINER
SET search_path FROM CURRENT LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT json_array_elements(rows) FROM pgveil_saved_answers s
    WHERE s.relation = saved_rows.relation AND analyst = session_user;
END;

-- For the rewriter: the analyst's relations that have these names, and those that they read.
CREATE FUNCTION pgveil.own_relations(names text[]) RETURNS json SECURITY DEFINER
SET search_path FROM CURRENT SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres
SET extra_float_digits = 3 SET standard_conforming_strings = on SET plan_cache_mode = force_generic_plan
LANGUAGE plpgsql AS $$
DECLARE
    schemas oid[] := ARRAY[pg_my_temp_schema(), pgveil.own_schema(session_user)];
BEGIN
    RETURN (
        WITH RECURSIVE reached (relation) AS (
            SELECT oid FROM pg_class WHERE relname = ANY (names::name[]) AND relnamespace = ANY (schemas)
            UNION
            SELECT c.oid FROM reached, pgveil.read_by(relation) AS read JOIN pg_class c ON c.oid = read
            WHERE relnamespace = ANY (schemas)
        )
        SELECT json_agg(json_build_object(
            'oid', c.oid::bigint,
            'name', ARRAY[CASE relpersistence WHEN 't' THEN 'pg_temp' ELSE session_user END, relname],
            'columns', ARRAY(
                SELECT json_build_object(
                    'name', attname, 'type', ARRAY[nspname, typname], 'typmod', atttypmod, 'is_enum', typtype = 'e',
                    'collation', (SELECT nullif(collname, 'default') FROM pg_collation WHERE oid = attcollation))
                FROM pg_attribute JOIN pg_type t ON t.oid = atttypid JOIN pg_namespace n ON n.oid = typnamespace
                WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
            'definition', CASE relkind WHEN 'v' THEN rtrim(pg_get_viewdef(c.oid), ';') END,
            'reads', ARRAY(
                SELECT ARRAY[CASE r.relpersistence WHEN 't' THEN 'pg_temp' ELSE nspname END, r.relname]
                FROM pgveil.read_by(c.oid) AS read JOIN pg_class r ON r.oid = read
                JOIN pg_namespace n ON n.oid = r.relnamespace ORDER BY r.oid),
            'traits', traits) ORDER BY c.oid)
        FROM reached JOIN pg_class c ON c.oid = relation LEFT JOIN pgveil_saved_answers s ON s.relation = c.oid);
END $$;

CREATE FUNCTION pgveil.read_by(view oid) RETURNS SETOF oid LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT DISTINCT refobjid FROM pg_rewrite r JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid
    WHERE ev_class = view AND refclassid = 'pg_class'::regclass AND refobjid <> view;
END;

-- Images

-- A definition can name columns by position, so after a change to a table the same text could mean others.
CREATE FUNCTION pgveil.columns_used(view oid) RETURNS text LANGUAGE sql STABLE
RETURN (
    SELECT string_agg(DISTINCT format('%s.%I', attrelid::regclass, attname), ', ')
    FROM pg_rewrite r JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid
    JOIN pg_attribute ON refclassid = 'pg_class'::regclass AND (attrelid, attnum) = (refobjid, refobjsubid)
    WHERE ev_class = view);

CREATE FUNCTION pgveil.image_of(analyst name) RETURNS json
SET search_path FROM CURRENT SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres
SET extra_float_digits = 3 SET standard_conforming_strings = on LANGUAGE sql
RETURN (
    SELECT coalesce(json_agg(json_strip_nulls(json_build_object(
        'name', relname,
        'columns', ARRAY(
            SELECT json_build_object(
                'name', attname, 'type', format_type(atttypid, atttypmod), 'not_null', attnotnull,
                'collation', nullif(attcollation, 0)::regcollation)
            FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        'definition', CASE relkind WHEN 'v' THEN coalesce(u.item ->> 'definition', pg_get_viewdef(c.oid)) END,
        'uses', coalesce(u.item ->> 'uses', pgveil.columns_used(c.oid)),
        'keys', ARRAY(
            SELECT coalesce(
                'ALTER TABLE ' || c.oid::regclass || ' ADD CONSTRAINT ' || quote_ident(conname) || ' '
                    || pg_get_constraintdef(k.oid),
                pg_get_indexdef(indexrelid))
            FROM pg_index LEFT JOIN pg_constraint k ON conindid = indexrelid WHERE indrelid = c.oid ORDER BY indexrelid),
        'traits', traits::text,
        'rows', CASE relkind WHEN 'r' THEN coalesce(s.rows, pgveil.rows_of(c.oid)) END)) ORDER BY c.oid)
        FILTER (WHERE c.oid IS NOT NULL), '[]')
    FROM pg_namespace n LEFT JOIN pg_class c ON relnamespace = n.oid AND relkind IN ('r', 'v')
    LEFT JOIN pgveil_saved_answers s ON s.relation = c.oid LEFT JOIN pgveil_unreadable_views u ON u.relation = c.oid
    WHERE n.oid = pgveil.own_schema(image_of.analyst) GROUP BY n.oid);

CREATE FUNCTION pgveil.version_of(image json) RETURNS text LANGUAGE sql STABLE
RETURN coalesce(encode(sha256(convert_to(image::text, getdatabaseencoding())), 'hex'), '');

CREATE FUNCTION pgveil.before_commit() RETURNS trigger SECURITY DEFINER SET search_path FROM CURRENT
LANGUAGE plpgsql AS $$
DECLARE
    latest json := pgveil.image_of(NEW.analyst);
    size bigint := octet_length(latest::text);
    earlier pgveil_workspaces;
BEGIN
    DELETE FROM pgveil_changes WHERE analyst = NEW.analyst;
    SELECT * INTO earlier FROM pgveil_workspaces WHERE analyst = NEW.analyst;
    IF NOT FOUND THEN
        RAISE system_error USING
            MESSAGE = 'pgveil has not been able to fetch your schema from the source database', HINT = 'Try again.';
    -- Whoever is over a lowered quota can still clear up.
    ELSIF size > greatest(earlier.quota, octet_length(earlier.image::text)) THEN
        RAISE configuration_limit_exceeded USING
            MESSAGE = format('your schema would hold %s, and its quota is %s',
                             pg_size_pretty(size), pg_size_pretty(earlier.quota)),
            HINT = 'Drop something, use a temporary table, or ask the steward for more.';
    END IF;
    UPDATE pgveil_workspaces SET image = latest, version = pgveil.version_of(latest) WHERE analyst = NEW.analyst;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER before_commit AFTER INSERT ON pgveil_changes INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION pgveil.before_commit();

-- The column's type, or text if the steward has since withdrawn that enum or one of these labels.
CREATE FUNCTION pgveil.fitting_type(wanted json, rows json, place int) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT count((stored ->> $2)::%s) FROM json_array_elements($1) stored', wanted ->> 'type')
    USING rows, place;
    RETURN concat(wanted ->> 'type', ' COLLATE ' || to_regcollation(wanted ->> 'collation'));
EXCEPTION WHEN data_exception OR syntax_error_or_access_rule_violation OR invalid_schema_name OR feature_not_supported THEN
    RETURN 'text';
END $$;

CREATE FUNCTION pgveil.build_table(analyst name, item json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    target text := format('%I.%I', analyst, item ->> 'name');
    rows json := item -> 'rows';
    columns text;
    casts text;
    key text;
BEGIN
    SELECT string_agg(format('%I %s %s', name, type, CASE WHEN not_null THEN 'NOT NULL' END), ', ' ORDER BY place),
           string_agg(format('(stored ->> %s)::%s', place, type), ', ' ORDER BY place)
    INTO columns, casts
    FROM (SELECT value ->> 'name', (value ->> 'not_null')::boolean, number - 1, pgveil.fitting_type(value, rows, number::int - 1)
          FROM json_array_elements(item -> 'columns') WITH ORDINALITY AS listed (value, number)
    ) AS typed (name, not_null, place, type);
    EXECUTE format('CREATE TABLE %1$s (%2$s); ALTER TABLE %1$s OWNER TO %3$I', target, columns, analyst);
    IF item ->> 'traits' IS NULL THEN
        EXECUTE format('INSERT INTO %s SELECT %s FROM json_array_elements($1) stored', target, casts) USING rows;
    ELSE
        PERFORM pgveil.make_saved(target::regclass, analyst, (item ->> 'traits')::json, rows);
    END IF;
    FOR key IN SELECT json_array_elements_text(item -> 'keys') LOOP
        EXECUTE key;
    END LOOP;
    PERFORM pgveil.watch_rows(target::regclass);
END $$;

-- NULL, or else why PostgreSQL would not have it.
CREATE FUNCTION pgveil.build_view(analyst name, item json, definition text, uses text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE OR REPLACE VIEW %1$I.%2$I %3$s AS %4$s; ALTER VIEW %1$I.%2$I OWNER TO %1$I',
                   analyst, item ->> 'name',
                   (SELECT '(' || string_agg(quote_ident(value ->> 'name'), ', ') || ')'
                    FROM json_array_elements(item -> 'columns')),
                   definition);
    IF uses <> coalesce(pgveil.columns_used(format('%I.%I', analyst, item ->> 'name')::regclass), '') THEN
        RAISE undefined_column USING MESSAGE = 'its names would now mean other columns';
    END IF;
    RETURN NULL;
EXCEPTION WHEN data_exception OR syntax_error_or_access_rule_violation OR invalid_schema_name OR feature_not_supported THEN
    RETURN SQLERRM;
END $$;

CREATE FUNCTION pgveil.unreadable(view text, reason text) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('view "%s" cannot be read since the steward changed the tables: %s', view, reason),
        HINT = 'Drop it and define it again. It also comes back by itself if the steward undoes the change.';
END $$;

-- A view that no longer fits the declared tables keeps its name and its columns, and fails at planning.
CREATE FUNCTION pgveil.build_views(analyst name, pending json[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    failed json[];
    item json;
    reason text;
BEGIN
    LOOP  -- One may read another that comes later.
        failed := ARRAY(SELECT view FROM unnest(pending) AS view
                        WHERE pgveil.build_view(analyst, view, view ->> 'definition', view ->> 'uses') IS NOT NULL);
        EXIT WHEN cardinality(failed) = cardinality(pending);
        pending := failed;
    END LOOP;
    FOREACH item IN ARRAY failed LOOP
        reason := pgveil.build_view(analyst, item, item ->> 'definition', item ->> 'uses');
        CONTINUE WHEN reason IS NULL;  -- It reads an unreadable one.
        PERFORM pgveil.build_view(analyst, item, format(
            'SELECT %s WHERE pgveil.unreadable(%L, %L)',
            (SELECT string_agg('NULL::' || pgveil.fitting_type(value, '[]', 0), ', ')
             FROM json_array_elements(item -> 'columns')),
            item ->> 'name', reason), uses => NULL);
        INSERT INTO pgveil_unreadable_views
        VALUES (format('%I.%I', analyst, item ->> 'name')::regclass, analyst, item);
    END LOOP;
END $$;

-- Ends the sessions whose temporary tables and views would go with these objects. One that lost them in silence
-- could read a declared table of the same name in their place.
CREATE FUNCTION pgveil.clear_the_way(catalog regclass, objects oid[]) RETURNS void SET search_path FROM CURRENT
LANGUAGE plpgsql AS $$
DECLARE
    schemas oid[] := ARRAY(
        WITH RECURSIVE doomed (catalog, object) AS (
            SELECT catalog::oid, unnest(objects)
            UNION
            SELECT CASE WHEN ev_class IS NULL THEN classid ELSE 'pg_class'::regclass END, coalesce(ev_class, objid)
            FROM doomed JOIN pg_depend ON (refclassid, refobjid) = (doomed.catalog, object)
            LEFT JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid
        )
        SELECT relnamespace FROM doomed JOIN pg_class c ON doomed.catalog = 'pg_class'::regclass AND c.oid = object);
BEGIN
    PERFORM pg_terminate_backend(pid, 5000) FROM pgveil_temporary_schemas
    WHERE schema = ANY (schemas) AND pid = ANY (pgveil.visible_pids());
    UPDATE pgveil_workspaces SET is_damaged = true WHERE pgveil.own_schema(analyst) = ANY (schemas);
END $$;

CREATE FUNCTION pgveil.drop_workspace(analyst name) RETURNS void SET client_min_messages = warning
LANGUAGE plpgsql AS $$
BEGIN
    IF pgveil.own_schema(analyst) IS NOT NULL THEN
        PERFORM pgveil.lock_workspace(analyst);
        PERFORM pgveil.clear_the_way('pg_namespace', ARRAY[pgveil.own_schema(analyst)]);
        EXECUTE format('DROP SCHEMA %I CASCADE', analyst);
    END IF;
END $$;

CREATE FUNCTION pgveil.drop_outdated(owner name, items json) RETURNS void SET client_min_messages = warning
LANGUAGE plpgsql AS $$
DECLARE
    outdated record;
BEGIN
    FOR outdated IN
        SELECT c.oid, relname, CASE relkind WHEN 'v' THEN 'VIEW' ELSE 'TABLE' END AS kind
        FROM json_array_elements(pgveil.image_of(owner)) item
        JOIN pg_class c ON relnamespace = pgveil.own_schema(owner) AND relname = item ->> 'name'
        WHERE item::text NOT IN (SELECT json_array_elements(items)::text)
           OR c.oid IN (SELECT relation FROM pgveil_unreadable_views)
    LOOP
        PERFORM pgveil.clear_the_way('pg_class', ARRAY[outdated.oid]);
        EXECUTE format('DROP %s IF EXISTS %I.%I CASCADE', outdated.kind, owner, outdated.relname);
    END LOOP;
END $$;

-- Make the schema match its image. What does so already is left alone, since sessions may be reading it.
CREATE FUNCTION pgveil.build_workspace(owner name) RETURNS void
SET search_path FROM CURRENT SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres LANGUAGE plpgsql AS $$
DECLARE
    items json;
    missing json[];
BEGIN
    PERFORM pgveil.lock_workspace(owner);
    items := (SELECT image FROM pgveil_workspaces WHERE analyst = owner);
    IF items IS NULL THEN
        PERFORM pgveil.drop_workspace(owner);
    ELSIF to_regnamespace(quote_ident(owner)) IS NULL THEN
        EXECUTE format('CREATE SCHEMA %1$I AUTHORIZATION %1$I', owner);
    END IF;
    -- A schema of the steward's goes before an analyst's of the same name, which waits in its image.
    IF pgveil.own_schema(owner) IS NOT NULL THEN
        PERFORM pgveil.drop_outdated(owner, items);
        missing := ARRAY(SELECT item FROM json_array_elements(items) item
                         WHERE to_regclass(format('%I.%I', owner, item ->> 'name')) IS NULL);
        PERFORM pgveil.build_table(owner, item) FROM unnest(missing) item WHERE item -> 'rows' IS NOT NULL;
        PERFORM pgveil.build_views(owner, ARRAY(SELECT item FROM unnest(missing) item WHERE item -> 'rows' IS NULL));
    END IF;
    UPDATE pgveil_workspaces
    SET is_damaged = items IS NOT NULL AND pgveil.own_schema(owner) IS NULL,
        has_unreadable = EXISTS (SELECT FROM pgveil_unreadable_views WHERE analyst = owner)
    WHERE analyst = owner;
END $$;

-- After a change to the declared tables.
CREATE FUNCTION pgveil.repair_workspaces() RETURNS void SET search_path FROM CURRENT LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil.build_workspace(analyst)
    FROM unnest(ARRAY(SELECT analyst FROM pgveil_workspaces WHERE is_damaged OR has_unreadable)) AS analyst;
END $$;

CREATE FUNCTION pgveil.drop_analyst(role name) RETURNS void SET search_path FROM CURRENT LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil.drop_workspace(role), pgveil.clear_the_way('pg_class', ARRAY(
        SELECT oid FROM pg_class WHERE pg_get_userbyid(relowner) = role));
    DELETE FROM pgveil_workspaces WHERE analyst = role;
    EXECUTE format('DROP OWNED BY %1$I CASCADE; DROP ROLE %1$I', role);
END $$;

-- Notes the source's quotas and sizes, and gives the analysts whose schema differs between here and there.
CREATE FUNCTION pgveil.unsettled_workspaces(states json) RETURNS SETOF name LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO pgveil_workspaces (analyst, quota, sizes)
    SELECT analyst, quota, sizes FROM json_to_recordset(states) AS source (analyst name, quota bigint, sizes jsonb)
    WHERE to_regrole(quote_ident(analyst)) IS NOT NULL
    EXCEPT SELECT analyst, quota, sizes FROM pgveil_workspaces
    ON CONFLICT (analyst) DO UPDATE SET quota = excluded.quota, sizes = excluded.sizes;

    SELECT analyst FROM json_to_recordset(states) AS source (analyst name, version text)
    JOIN pgveil_workspaces here USING (analyst) WHERE source.version <> here.version OR kept_version <> here.version;
END;

-- What temporary tables leave behind when their session ends.
CREATE FUNCTION pgveil.tidy_up() RETURNS void LANGUAGE sql
BEGIN ATOMIC
    DELETE FROM pgveil_saved_answers WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = relation);
    DELETE FROM pgveil_temporary_schemas WHERE pid <> ALL (pgveil.visible_pids());
END;

CREATE EVENT TRIGGER pgveil_after_definition ON ddl_command_end EXECUTE FUNCTION pgveil.after_definition();
CREATE EVENT TRIGGER pgveil_after_drop ON sql_drop EXECUTE FUNCTION pgveil.after_drop();

REVOKE EXECUTE ON FUNCTION
    pgveil.lock_workspace, pgveil.rows_of, pgveil.check_relations, pgveil.check_room, pgveil.note_change,
    pgveil.watch_rows, pgveil.make_saved, pgveil.columns_used,
    pgveil.image_of, pgveil.fitting_type, pgveil.build_table, pgveil.build_view,
    pgveil.build_views, pgveil.clear_the_way, pgveil.drop_workspace, pgveil.drop_outdated, pgveil.build_workspace,
    pgveil.repair_workspaces, pgveil.drop_analyst, pgveil.unsettled_workspaces, pgveil.tidy_up
FROM PUBLIC;
