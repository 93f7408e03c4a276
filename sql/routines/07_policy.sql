-- What still holds of the declarations in the live catalog.

CREATE OR REPLACE FUNCTION pgveil._key_text(columns text[], parent regclass) RETURNS text STABLE LANGUAGE sql
RETURN format('(%s) -> %s', array_to_string(columns, ', '), pgveil._label(parent));

CREATE OR REPLACE FUNCTION pgveil._being_checked() RETURNS text IMMUTABLE LANGUAGE sql
RETURN 'it or a table that it needs was just rebuilt, and is being checked';

CREATE OR REPLACE FUNCTION pgveil._is_time(type regtype) RETURNS boolean IMMUTABLE LANGUAGE sql
RETURN type IN ('date'::regtype, 'timestamp'::regtype, 'timestamptz'::regtype);

-- Whether a table's first step toward its person rests on this key.
CREATE OR REPLACE FUNCTION pgveil._is_path_key(d pgveil._declarations, k pgveil._checked_keys) RETURNS boolean
IMMUTABLE LANGUAGE sql
RETURN d.kind = 'linked' AND k.relation = d.parent AND k.columns <@ d.referenced AND k.columns @> d.referenced
    OR d.kind = 'details' AND k.relation = d.relation AND k.columns <@ d.columns AND k.columns @> d.columns;

-- Why a table's first step is no link any more.
CREATE OR REPLACE FUNCTION pgveil._path_problem(d pgveil._declarations) RETURNS text STABLE LANGUAGE sql
RETURN coalesce(
    (SELECT CASE WHEN NOT is_unique THEN 'the key that leads to its person is no longer unique'
                 WHEN is_unique IS NULL AND pgveil._table_name(k.relation) IS NOT NULL
                      AND NOT pgveil._is_unique_key(k.relation, k.columns) THEN pgveil._being_checked() END
     FROM pgveil._checked_keys k WHERE k.relation IN (d.relation, d.parent) AND pgveil._is_path_key(d, k)),
    'the foreign key that leads to its person has changed');

CREATE OR REPLACE FUNCTION pgveil._can_read(reader regrole, relation regclass) RETURNS boolean STABLE LANGUAGE sql
RETURN (SELECT has_table_privilege(reader, oid, 'SELECT') AND has_schema_privilege(reader, relnamespace, 'USAGE')
        FROM pg_class WHERE oid = relation) IS TRUE;

-- These two are seldom needed, and as functions they are planned only then.
CREATE OR REPLACE FUNCTION pgveil._views_of_unseen() RETURNS SETOF regclass STABLE SET jit = off LANGUAGE sql
AS 'SELECT view FROM pgveil._unseen_reads';

-- So that analysts hear that a replaced table is closed, and not that its columns do not exist.
CREATE OR REPLACE FUNCTION pgveil._successors_columns() RETURNS SETOF pgveil._columns
STABLE SET jit = off ROWS 10 LANGUAGE sql AS $$
    SELECT c.* FROM pgveil._moves JOIN pgveil._marked_columns m USING (relation)
    JOIN pgveil._attributes a ON a.relation = successor AND a.name = m.name,
    jsonb_populate_record(NULL::pgveil._columns, to_jsonb(a) || '{"visible": true}') AS c
    WHERE shown AND NOT a.is_virtual
$$;

-- Each declared table as it is now. A private table has a population only while its whole path holds.
-- A table that has taken a declared name is there too, closed, until `_follow_names` has run.
CREATE OR REPLACE FUNCTION pgveil._resolve() RETURNS TABLE (
    relation regclass, kind text, private boolean, row_limit int, row_filter text, problem text,
    visible text[], columns pgveil._columns[],
    links pgveil._link[], agreeing_links pgveil._link[],
    population regclass, people regclass, person text, path pgveil._link[], one_row_each boolean, all_owned boolean,
    edition uuid, time_column text, closes_after interval, reopenings jsonb
) STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
WITH RECURSIVE moves AS MATERIALIZED (
    SELECT * FROM pgveil._moves WHERE loses_table
), present AS MATERIALIZED (
    SELECT d.*, d AS declaration FROM pgveil._declarations d JOIN pg_class ON oid = d.relation
    WHERE relation NOT IN (SELECT relation FROM moves)
), declared_columns AS (
    SELECT c.*, c AS whole FROM pgveil._columns c WHERE relation NOT IN (SELECT relation FROM moves)
    UNION ALL
    SELECT c.*, c FROM pgveil._successors_columns() c WHERE EXISTS (SELECT FROM moves)
), columns AS MATERIALIZED (
    SELECT relation, array_agg(name) FILTER (WHERE NOT is_virtual) AS stored,
           array_agg(name ORDER BY number) FILTER (WHERE visible) AS visible,
           array_agg(name) FILTER (WHERE not_null) AS not_null,
           array_agg(name) FILTER (WHERE pgveil._is_time(type) AND NOT is_virtual) AS times,
           bool_or(visible AND to_people) AS shows_people,
           count(*) FILTER (WHERE diversity IS NOT NULL AND pgveil._compares_as(type) IS NOT NULL) AS sensitive,
           array_agg(whole ORDER BY number) AS columns
    FROM declared_columns GROUP BY relation
), links AS MATERIALIZED (
    -- Between declared columns.
    SELECT l.*, l.columns <@ own.visible AND l.referenced <@ parent.visible AS visible, l AS link
    FROM pgveil._links(ARRAY(SELECT relation FROM present)) l
    JOIN columns own USING (relation) LEFT JOIN columns parent ON parent.relation = l.parent
    WHERE l.columns <@ own.stored AND (l.referenced <@ parent.stored OR parent.relation IS NULL)
), steps AS MATERIALIZED (
    SELECT 'linked' AS kind, (link).*, link FROM links
    UNION ALL SELECT 'details', step.*, step FROM links, pgveil._backward(link) AS step
    WHERE EXISTS (SELECT FROM present WHERE kind = 'details')
), tables AS MATERIALIZED (
    SELECT d.*, c.visible, c.columns AS all_columns, l.link,
           coalesce(
               CASE WHEN d.rebuilt THEN coalesce((pgveil._misfit(declaration)).problem, pgveil._being_checked()) END,
               (pgveil._obstacle(d.relation, as_view => d.kind = 'view')).problem,
               CASE WHEN d.parent IN (SELECT relation FROM moves WHERE successor IS NOT NULL)
                        THEN pgveil._being_checked()
                    WHEN d.kind = 'view' AND d.relation IN (SELECT pgveil._views_of_unseen())
                        THEN 'it reads a table or column that analysts cannot see'
                    WHEN d.kind <> 'view' AND NOT pgveil._can_read(to_regrole(config.reader), d.relation)
                        THEN 'pgveil has lost the right to read it'
                    WHEN d.kind = 'public' AND c.shows_people
                        THEN 'it is public but has a foreign key to people'
                    WHEN d.about = 'people'
                        THEN 'it is public but looks like people''s own details'
                    WHEN d.kind = 'person' AND (d.person = ANY (c.stored) AND (
                        SELECT pgveil._compares_as(a.type) IS NOT NULL FROM pgveil._attributes a
                        WHERE a.relation = d.relation AND a.name = d.person)) IS NOT TRUE
                        THEN 'its person column has changed'
                    WHEN d.parent IS NOT NULL AND l.relation IS NULL
                        THEN pgveil._path_problem(declaration)
                    WHEN NOT d.filter_columns <@ coalesce(c.stored, '{}')
                        THEN 'a column that its row filter needs has changed'
                    WHEN d.time_column IS NOT NULL AND d.time_column <> ALL (coalesce(c.times, '{}'))
                        THEN 'its time column has changed'
                    WHEN coalesce(c.sensitive, 0) < (SELECT count(diversity) FROM pgveil._declared_columns
                                                     WHERE relation = d.relation)
                        THEN 'a sensitive column has changed'
                    -- A link does not follow a rename, so under its new name the key would not be hidden.
                    WHEN EXISTS (SELECT FROM pgveil._declared_links k
                                 WHERE k.relation = d.relation AND NOT k.columns <@ ARRAY(
                                     SELECT name FROM pgveil._attributes WHERE relation = d.relation))
                        THEN 'a column of a declared link has changed'
               END) AS problem,
           d.kind = 'rows' OR EXISTS (SELECT FROM pgveil._unique_keys k WHERE k.relation = d.relation
                                      AND k.columns <@ coalesce(d.columns, ARRAY[d.person])) AS is_unique,
           d.kind = 'rows' OR (coalesce(d.columns, ARRAY[d.person]) <@ c.not_null
                               AND l.validated IS NOT FALSE) IS TRUE AS is_total
    FROM present d
    CROSS JOIN (SELECT reader FROM pgveil._config LIMIT 1) AS config
    LEFT JOIN columns c ON c.relation = d.relation
    LEFT JOIN steps l ON (l.kind, l.relation, l.columns, l.parent, l.referenced)
                       = (d.kind, d.relation, d.columns, d.parent, d.referenced)
), paths AS (
    SELECT relation, relation AS population, people, person, '{}'::pgveil._link[] AS path, is_unique, is_total
    FROM tables JOIN pgveil._people USING (relation) WHERE kind IN ('person', 'rows') AND problem IS NULL
    UNION ALL
    SELECT t.relation, p.population, p.people, p.person, t.link || p.path,
           t.is_unique AND p.is_unique, t.is_total AND p.is_total
    FROM paths p JOIN tables t ON t.parent = p.relation AND t.problem IS NULL
), needs (relation, needed) AS MATERIALIZED (
    SELECT r.view, r.relation FROM tables t, pgveil._reads(t.relation) r WHERE t.kind = 'view'
    UNION SELECT relation, parent FROM tables WHERE parent IS NOT NULL
), closed AS (
    SELECT relation, (problem = pgveil._being_checked()) AS for_now FROM tables WHERE problem IS NOT NULL
    UNION SELECT relation, NULL FROM tables WHERE private AND relation NOT IN (SELECT relation FROM paths)
    UNION SELECT relation, successor IS NOT NULL FROM moves
    UNION SELECT needs.relation, for_now FROM closed JOIN needs ON needed = closed.relation
), agreeing AS MATERIALIZED (
    SELECT relation, array_agg(link ORDER BY columns, parent, referenced) AS links
    FROM links JOIN pgveil._agreeing USING (relation, columns, parent, referenced)
    WHERE relation NOT IN (SELECT relation FROM closed) AND parent NOT IN (SELECT relation FROM closed)
    GROUP BY relation
)
SELECT t.relation, t.kind, t.private, t.row_limit, t.row_filter,
       CASE WHEN t.problem IS NOT NULL OR closed.relation IS NULL THEN t.problem
            WHEN closed.for_now THEN pgveil._being_checked()
            WHEN t.private THEN 'a table on the path to its person has changed'
            ELSE 'a table that it reads has changed' END,
       coalesce(t.visible, '{}'), coalesce(t.all_columns, '{}'),
       coalesce(shown.links, '{}'), coalesce(agreeing.links, '{}'),
       p.population, p.people, p.person, p.path, p.is_unique, p.is_total, t.edition,
       t.time_column, t.closes_after, t.reopenings
FROM tables t LEFT JOIN paths p USING (relation) LEFT JOIN agreeing USING (relation)
LEFT JOIN (SELECT relation, bool_and(for_now) AS for_now FROM closed GROUP BY relation) AS closed USING (relation)
LEFT JOIN (SELECT relation, array_agg(link ORDER BY columns, parent, referenced) AS links FROM links WHERE visible
           GROUP BY relation) AS shown USING (relation)
UNION ALL
SELECT successor, kind, private, row_limit, row_filter, pgveil._being_checked(),
       coalesce(c.visible, '{}'), coalesce(c.columns, '{}'), '{}', '{}', NULL, NULL, NULL, NULL, NULL, NULL, edition,
       time_column, closes_after, reopenings
FROM moves JOIN pgveil._declarations USING (relation) LEFT JOIN columns c ON c.relation = successor
WHERE successor IS NOT NULL
$$;

CREATE OR REPLACE VIEW pgveil.tables AS
SELECT relation AS name, private, population, person,
       (SELECT string_agg(format('%s (%s) %s ', step.relation, array_to_string(step.columns, ', '),
                                 CASE d.kind WHEN 'details' THEN format('<- (%s)', array_to_string(step.referenced, ', '))
                                             ELSE '->' END), '' ORDER BY ordinality) || population
        FROM unnest(path) WITH ORDINALITY AS step JOIN pgveil._declarations d USING (relation)) AS path,
       one_row_each,
       ARRAY(SELECT a.name FROM pgveil._attributes a WHERE a.relation = t.relation AND a.name <> ALL (visible)
             ORDER BY a.number) AS hidden_columns,
       problem, kind = 'view' AS is_view, people,
       coalesce(notes.links, '{}') AS links, coalesce(notes.ignored_keys, '{}') AS ignored_keys,
       ARRAY(SELECT pgveil._key_text(k.columns, k.parent) FROM unnest(agreeing_links) AS k
             JOIN pgveil._key_roles USING (relation, columns, parent, referenced)) AS same_person,
       row_filter, row_limit, marks.ranges, marks.sensitive,
       relation IN (SELECT relation FROM pgveil._declarations WHERE about = 'nobody') AS about_nobody,
       marks.listed_values, coalesce(marks.belongs_to_person, '{}') AS belongs_to_person,
       relation IN (SELECT relation FROM pgveil._declarations WHERE allow_rebuilds) AS allow_rebuilds,
       time_column, closes_after
FROM pgveil._resolve() t
LEFT JOIN (
    SELECT relation, array_agg(note ORDER BY columns, parent) FILTER (WHERE is_link) AS links,
           array_agg(note ORDER BY columns, parent) FILTER (WHERE NOT is_link) AS ignored_keys
    FROM (SELECT relation, columns, parent, true FROM pgveil._declared_links
          UNION SELECT relation, columns, parent, true FROM pgveil._inherited_links
          UNION SELECT *, false FROM pgveil._ignored) AS keys (relation, columns, parent, is_link),
         pgveil._key_text(columns, parent) AS note
    GROUP BY relation
) AS notes USING (relation),
LATERAL (
    SELECT jsonb_object_agg(name, range) FILTER (WHERE range IS NOT NULL) AS ranges,
           jsonb_object_agg(name, diversity) FILTER (WHERE diversity IS NOT NULL) AS sensitive,
           jsonb_object_agg(name, listed_values) FILTER (WHERE listed_values IS NOT NULL) AS listed_values,
           array_agg(name ORDER BY number) FILTER (WHERE belongs_to_person) AS belongs_to_person
    FROM pgveil._declared_columns c WHERE c.relation = t.relation
) AS marks
ORDER BY relation::text;
