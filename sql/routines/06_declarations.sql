-- What the steward declared, and which columns that makes visible.

-- A restore closes the gaps that dropped columns left, so only names and order tell a restored table's columns.
-- They do while every marked column is there, and none has moved back or changed places.
CREATE OR REPLACE FUNCTION pgveil._is_unrecognised(target regclass) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pgveil._declarations WHERE relation = target AND relation <> declared_oid
                                                     AND NOT rebuilt) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (
        SELECT FROM (
            SELECT place, new_place, marked, max(new_place) OVER (ORDER BY place) AS furthest
            FROM (SELECT name, rank() OVER (ORDER BY number) AS place, hidden OR diversity IS NOT NULL AS marked
                  FROM pgveil._declared_columns WHERE relation = target AND number > 0) AS declared
            LEFT JOIN (SELECT name, rank() OVER (ORDER BY number) AS new_place
                       FROM pgveil._attributes WHERE relation = target) AS live USING (name)
        ) AS columns
        WHERE marked AND new_place IS NULL OR new_place > place OR new_place < furthest);
END $$;

-- Takes up the numbers that a restore gave, after which renames are followed again.
-- A restore may also have given the tables another owner.
CREATE OR REPLACE FUNCTION pgveil._renumber_restored() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    restored regclass[] := ARRAY(
        SELECT relation FROM pgveil._declarations
        WHERE relation <> declared_oid AND pgveil._table_name(relation) IS NOT NULL AND NOT pgveil._is_unrecognised(relation));
BEGIN
    IF restored = '{}' THEN
        RETURN;
    END IF;
    UPDATE pgveil._declared_columns c
    SET number = coalesce((SELECT number FROM pgveil._attributes a WHERE (a.relation, a.name) = (c.relation, c.name)), 0)
    WHERE relation = ANY (restored) AND number > 0;
    UPDATE pgveil._declarations
    SET declared_oid = relation, owner = CASE WHEN rebuilt THEN owner ELSE pg_get_userbyid(relowner) END
    FROM pg_class WHERE oid = relation AND relation = ANY (restored);
END $$;

CREATE OR REPLACE VIEW pgveil._ignored AS SELECT relation, columns, parent FROM pgveil._key_roles WHERE role = 'ignored';

-- Private tables, undeclared ones that a person column refers to, and undeclared ones that lead to either.
-- To point at a table of details is not to lead to its people: a store has an address too.
CREATE OR REPLACE RECURSIVE VIEW pgveil._personal (relation) AS
WITH keys AS MATERIALIZED (SELECT relation, columns, parent FROM pgveil._references)
SELECT relation FROM pgveil._declarations WHERE private
UNION
SELECT k.parent FROM pgveil._declarations d JOIN keys k USING (relation)
WHERE k.columns = ARRAY[d.person] AND k.parent NOT IN (SELECT relation FROM pgveil._declarations)
UNION
SELECT k.relation FROM _personal p JOIN keys k ON k.parent = p.relation
WHERE k.relation NOT IN (SELECT relation FROM pgveil._declarations)
  AND (k.relation, k.columns, k.parent) NOT IN (TABLE pgveil._ignored)
  AND k.parent NOT IN (SELECT relation FROM pgveil._declarations WHERE kind = 'details');

-- The pairs of populations that were declared the same people, though their person columns do not compare alike.
CREATE OR REPLACE VIEW pgveil._unlike_people AS
WITH members AS MATERIALIZED (
    SELECT d.relation, people_id, a AS person
    FROM pgveil._declarations d JOIN pgveil._attributes a ON a.relation = d.relation AND a.name = d.person
    WHERE people_id IS NOT NULL
)
SELECT one.relation, other.relation AS other FROM members one JOIN members other USING (people_id)
WHERE pgveil._compare_alike(one.person, other.person) IS NOT TRUE;

-- Whose rows each private table holds. Populations that are the same people go by the first of their names.
CREATE OR REPLACE RECURSIVE VIEW pgveil._people (relation, people) AS
SELECT relation,
       CASE WHEN people_id IS NULL OR relation IN (SELECT relation FROM pgveil._unlike_people) THEN relation
            ELSE (SELECT relation FROM pgveil._declarations JOIN pg_class ON oid = relation
                  WHERE people_id = d.people_id AND relation NOT IN (SELECT relation FROM pgveil._unlike_people)
                  ORDER BY relation::text LIMIT 1) END
FROM pgveil._declarations d WHERE kind IN ('person', 'rows')
UNION ALL
SELECT d.relation, p.people FROM _people p JOIN pgveil._declarations d ON d.parent = p.relation;

-- A key agrees only while both of its tables hold the same people. The key to a table of details always does.
CREATE OR REPLACE VIEW pgveil._agreeing AS
WITH people AS MATERIALIZED (TABLE pgveil._people)
SELECT k.relation, k.columns, k.parent, k.referenced
FROM pgveil._key_roles k JOIN people own USING (relation) JOIN people other ON other.relation = k.parent
WHERE role = 'agreeing' AND own.people = other.people
  AND (k.relation, k.columns, k.parent) IN (TABLE pgveil._references)
UNION
SELECT parent, referenced, relation, columns FROM pgveil._declarations WHERE kind = 'details';

-- The declared columns, and whether the policy shows each.
CREATE OR REPLACE VIEW pgveil._marked_columns AS
WITH keys_to_people AS MATERIALIZED (
    SELECT relation, unnest(columns) AS name FROM pgveil._references WHERE parent IN (TABLE pgveil._personal)
), keys_to_owner AS MATERIALIZED (
    SELECT relation, unnest(coalesce(columns, ARRAY[person])) AS name FROM pgveil._declarations
    UNION ALL SELECT relation, unnest(columns) FROM pgveil._agreeing
)
SELECT c.*, d.private, d.relation <> d.declared_oid AND c.number > 0 AS is_restored, key.to_people,
       coalesce(NOT c.hidden, key.to_owner OR NOT (key.ignored OR d.private AND key.to_people)) AS shown
FROM pgveil._declarations d JOIN pgveil._declared_columns c USING (relation),
LATERAL (
    SELECT (c.relation, c.name) IN (TABLE keys_to_people) AS to_people,
           (c.relation, c.name) IN (SELECT * FROM keys_to_owner WHERE name IS NOT NULL) AS to_owner,
           (c.relation, c.name) IN (SELECT relation, unnest(columns) FROM pgveil._ignored) AS ignored
) AS key;

-- Those that are still there. The number tells a column from another that took its name, but a restore renumbers them.
CREATE OR REPLACE VIEW pgveil._columns AS
SELECT a.*, range, diversity, to_people,
       -- A virtual column is computed when read, so one person's row could make a query fail.
       shown AND NOT (private AND a.is_virtual) AS visible,
       listed_values, belongs_to_person
FROM pgveil._marked_columns c
JOIN pgveil._attributes a ON a.relation = c.relation AND a.name = c.name AND (a.number = c.number OR is_restored);

-- What each declared view reads that analysts cannot. Without a `number`, the relation is not declared.
CREATE OR REPLACE VIEW pgveil._unseen_reads AS
SELECT DISTINCT r.view, r.relation, CASE WHEN source.relation IS NOT NULL THEN r.number END AS number
FROM pgveil._declarations d
CROSS JOIN pgveil._reads(d.relation) r
LEFT JOIN pgveil._declarations source ON source.relation = r.relation
WHERE d.kind = 'view' AND (
    source.relation IS NULL
    OR r.number <> 0 AND (r.relation, r.number) NOT IN (SELECT relation, number FROM pgveil._columns WHERE visible));
