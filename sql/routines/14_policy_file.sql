-- What `pgveil policy` needs beyond the steward's functions. A file says each table's place in full, so it
-- declares tables one by one where `protect` would search.

-- All keys of tables that the policy names. `origin` is link, foreign key, or inherited.
CREATE OR REPLACE VIEW pgveil._keys_on_file AS
WITH keys AS (
    SELECT relation, columns, parent, referenced, 'link' AS origin FROM pgveil._declared_links
    UNION ALL SELECT relation, columns, parent, referenced, 'foreign key' FROM pgveil._foreign_keys
    UNION ALL SELECT relation, columns, parent, referenced, 'inherited' FROM pgveil._inherited_links
), roles AS (
    SELECT relation, columns, parent, referenced, CASE role WHEN 'agreeing' THEN 'same_person' ELSE role END AS role
    FROM pgveil._key_roles
    UNION ALL SELECT relation, columns, parent, referenced, 'owner' FROM pgveil._declarations WHERE kind = 'linked'
    UNION ALL SELECT parent, referenced, relation, columns, 'details' FROM pgveil._declarations WHERE kind = 'details'
)
SELECT relation, columns, parent, referenced, max(origin) AS origin, min(role) AS role
FROM keys FULL JOIN roles USING (relation, columns, parent, referenced) GROUP BY 1, 2, 3, 4;

-- The tables as cli/policy/state.py reads them: those that the policy names, and the `wanted` ones, as [schema, name].
-- Whole rows are passed on, so a new mark or setting needs no change here.
CREATE OR REPLACE FUNCTION pgveil._tables_on_file(wanted jsonb) RETURNS SETOF jsonb
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
WITH tables AS MATERIALIZED (
    SELECT relation, coalesce(CASE WHEN NOT vacant THEN pgveil._table_name(relation) END, jsonb_build_array(schema, name)) AS name,
           vacant
    FROM pgveil._names
    UNION
    SELECT c.oid, pair, false FROM jsonb_array_elements(wanted) AS pair
    JOIN pg_namespace n ON nspname = (pair ->> 0)::name
    JOIN pg_class c ON relnamespace = n.oid AND relname = (pair ->> 1)::name AND relkind IN ('r', 'p', 'v', 'm', 'f')
), columns AS (
    SELECT relation, jsonb_agg(to_jsonb(m) || jsonb_build_object('visible', coalesce(c.visible, rebuilt AND shown),
                                                                 'present', c.name IS NOT NULL OR rebuilt AND m.type IS NOT NULL)
                               ORDER BY m.number, name) AS columns
    FROM pgveil._marked_columns m JOIN pgveil._declarations USING (relation) LEFT JOIN pgveil._columns c USING (relation, name)
    GROUP BY relation
), keys AS (
    SELECT k.relation, jsonb_agg(jsonb_build_object(
               'columns', columns, 'to', coalesce(target.name, pgveil._table_name(parent)), 'to_columns', referenced,
               'origin', origin, 'role', role) ORDER BY columns, target.name, referenced) AS keys
    FROM pgveil._keys_on_file k LEFT JOIN tables target ON target.relation = parent GROUP BY k.relation
)
SELECT jsonb_build_object(
    'name', t.name, 'number', relation::oid::bigint, 'exists', NOT vacant,
    'declaration', CASE WHEN d.relation IS NOT NULL THEN to_jsonb(d) END,
    'columns', coalesce(c.columns, '[]'), 'keys', coalesce(k.keys, '[]'), 'problem', reason,
    'live_columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
                          ORDER BY attnum),
    'primary_key', (SELECT pgveil._column_names(relation, conkey) FROM pg_constraint WHERE conrelid = relation AND contype = 'p'))
FROM tables t LEFT JOIN pgveil._declarations d USING (relation) LEFT JOIN columns c USING (relation)
LEFT JOIN keys k USING (relation)
LEFT JOIN (SELECT name, min(reason) AS reason FROM pgveil._closed GROUP BY name) AS closed
    ON closed.name = format('%I.%I', t.name ->> 0, t.name ->> 1)
ORDER BY t.name
$$;

CREATE OR REPLACE FUNCTION pgveil._analysts_on_file() RETURNS SETOF jsonb
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
    SELECT to_jsonb(a) - 'verifier' || jsonb_build_object('epsilon', epsilon_limit, 'workspace_quota', quota)
    FROM pgveil._analysts a LEFT JOIN pgveil._workspaces ON analyst = name WHERE verifier IS NOT NULL ORDER BY name
$$;

CREATE OR REPLACE FUNCTION pgveil._hold_policy() RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
AS 'SELECT pgveil._begin_declaring(''pgveil._config'')';

CREATE OR REPLACE FUNCTION pgveil._is_declared(target regclass) RETURNS boolean
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN target IN (SELECT relation FROM pgveil._declarations);

CREATE OR REPLACE FUNCTION pgveil._drop_link(target regclass, names text[], goal regclass, goal_names text[]) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
    SELECT pgveil._lock_config();
    DELETE FROM pgveil._declared_links WHERE (relation, columns, parent, referenced) = (target, names, goal, goal_names);
$$;

CREATE OR REPLACE FUNCTION pgveil._usable_key(target regclass, names text[], goal regclass, goal_names text[])
RETURNS pgveil._link STABLE LANGUAGE plpgsql AS $$
DECLARE
    link pgveil._link := (SELECT l FROM pgveil._links(ARRAY[target]) l
                          WHERE (columns, parent, referenced) = (names, goal, goal_names));
BEGIN
    IF link IS NULL THEN
        RAISE invalid_foreign_key USING
            MESSAGE = format('the key %s of %s cannot be used', pgveil._key_text(names, goal), target),
            HINT = 'It must point at columns in which no value is there twice, and both sides must compare alike.';
    END IF;
    RETURN link;
END $$;

-- `holder` and the rest give the key of a linked table, or the key that points at a table of details.
CREATE OR REPLACE FUNCTION pgveil._declare_as(
    target regclass, kind text, person text, holder regclass, names text[], goal regclass, goal_names text[]
) RETURNS void SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
DECLARE
    key pgveil._link;
BEGIN
    PERFORM pgveil._lock_config(), pgveil._check_table(target, as_view => kind = 'view');
    IF kind IN ('public', 'view') THEN
        PERFORM pgveil._check_was_not_private(target);
    ELSIF kind = 'person' THEN
        PERFORM pgveil._check_person(target, person);
    ELSIF kind IN ('linked', 'details') THEN
        key := pgveil._usable_key(holder, names, goal, goal_names);
    END IF;
    PERFORM pgveil._declare(target, kind, person, CASE kind WHEN 'details' THEN pgveil._backward(key) ELSE key END,
                            picked => kind = 'linked');
    PERFORM pgveil._let_reader_in(ARRAY[target]) WHERE kind <> 'view';
    PERFORM pgveil._check_unfiltered(target) WHERE kind = 'view';
END $$;

CREATE OR REPLACE FUNCTION pgveil._give_role(target regclass, names text[], goal regclass, goal_names text[], role text)
RETURNS void SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    SELECT pgveil._lock_config();
    SELECT pgveil._set_role(
        CASE WHEN role IS NULL THEN (target, NULL, names, goal, goal_names, NULL, NULL)::pgveil._link
             ELSE pgveil._usable_key(target, names, goal, goal_names) END,
        CASE role WHEN 'same_person' THEN 'agreeing' ELSE role END);
$$;

-- Without `hidden`, a column is visible unless it is a key to other people.
CREATE OR REPLACE FUNCTION pgveil._set_hidden(target regclass, names text[], hidden boolean) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
    SELECT pgveil._lock_config();
    INSERT INTO pgveil._declared_columns (relation, name, number, hidden)
    SELECT relation, name, number, hidden FROM unnest(names) AS wanted, pgveil._attribute(target, wanted)
    ON CONFLICT (relation, name) DO UPDATE SET hidden = excluded.hidden;
$$;

CREATE OR REPLACE FUNCTION pgveil._set_about_nobody(target regclass, about_nobody boolean) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
    SELECT pgveil._lock_config();
    UPDATE pgveil._declarations SET about = CASE WHEN about_nobody THEN 'nobody' END WHERE relation = target AND kind = 'public';
$$;

-- The checks that need every table in its place. Whatever else is wrong closes a table, which the caller sees.
CREATE OR REPLACE FUNCTION pgveil._finish_declaring(agreeing jsonb) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
    SELECT pgveil._check_paths_keep_their_keys('{}');
    SELECT pgveil._check_agrees(pgveil._usable_key(relation, columns, parent, referenced))
    FROM jsonb_to_recordset(agreeing) AS key (relation oid, columns text[], parent oid, referenced text[]);
    SELECT pgveil._remember_keys(ARRAY(SELECT relation FROM pgveil._declarations)), pgveil._record_view_texts();
    SELECT pgveil._forget_unused();
$$;
