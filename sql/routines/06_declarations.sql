-- What the steward declared, and which columns that makes visible.

-- A restore closes the gaps that dropped columns left, so only names and order tell a restored table's columns.
-- They do while every marked column is there, and none has moved back or changed places.
CREATE OR REPLACE FUNCTION pgveil._is_unrecognised(target regclass) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pgveil._declarations WHERE relation = target AND relation <> declared_oid) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (
        SELECT FROM (
            SELECT place, new_place, marked, max(new_place) OVER (ORDER BY place) AS furthest
            FROM (SELECT name, rank() OVER (ORDER BY number) AS place, hidden OR diversity IS NOT NULL AS marked
                  FROM pgveil._declared_columns WHERE relation = target) AS declared
            LEFT JOIN (SELECT name, rank() OVER (ORDER BY number) AS new_place
                       FROM pgveil._attributes WHERE relation = target) AS live USING (name)
        ) AS columns
        WHERE marked AND new_place IS NULL OR new_place > place OR new_place < furthest);
END $$;

-- Takes up the numbers that a restore gave, after which renames are followed again.
CREATE OR REPLACE FUNCTION pgveil._renumber_restored() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    restored regclass[] := ARRAY(SELECT relation FROM pgveil._declarations
                                 WHERE relation <> declared_oid AND NOT pgveil._is_unrecognised(relation));
BEGIN
    DELETE FROM pgveil._declared_columns c WHERE relation = ANY (restored)
       AND NOT EXISTS (SELECT FROM pgveil._attributes a WHERE (a.relation, a.name) = (c.relation, c.name));
    UPDATE pgveil._declared_columns c SET number = a.number FROM pgveil._attributes a
    WHERE c.relation = ANY (restored) AND (a.relation, a.name) = (c.relation, c.name);
    UPDATE pgveil._declarations SET declared_oid = relation WHERE relation = ANY (restored);
    RETURN NULL;
END $$;

-- `pgveil init` and every declaring function begin by deleting the declarations of dropped tables.
CREATE TRIGGER renumber_restored AFTER DELETE ON pgveil._declarations EXECUTE FUNCTION pgveil._renumber_restored();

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

-- The declared columns that are still there. The number tells a column from another that took its name,
-- but a restore renumbers them.
CREATE OR REPLACE VIEW pgveil._columns AS
WITH keys_to_people AS MATERIALIZED (
    SELECT relation, unnest(columns) AS name FROM pgveil._references WHERE parent IN (TABLE pgveil._personal)
), keys_to_owner AS MATERIALIZED (
    SELECT relation, unnest(coalesce(columns, ARRAY[person])) AS name FROM pgveil._declarations
    UNION ALL SELECT relation, unnest(columns) FROM pgveil._agreeing
)
SELECT a.*, c.range, c.diversity, key.to_people,
       -- A virtual column is computed when read, so one person's row could make a query fail.
       NOT (d.private AND a.is_virtual)
           AND coalesce(NOT c.hidden, key.to_owner OR NOT (key.ignored OR d.private AND key.to_people)) AS visible,
       c.listed_values, c.belongs_to_person
FROM pgveil._declarations d
JOIN pgveil._declared_columns c USING (relation)
JOIN pgveil._attributes a ON a.relation = c.relation AND a.name = c.name
                         AND (a.number = c.number OR d.relation <> d.declared_oid),
LATERAL (
    SELECT (c.relation, c.name) IN (TABLE keys_to_people) AS to_people,
           (c.relation, c.name) IN (SELECT * FROM keys_to_owner WHERE name IS NOT NULL) AS to_owner,
           (c.relation, c.name) IN (SELECT relation, unnest(columns) FROM pgveil._ignored) AS ignored
) AS key;

-- What each declared view reads that analysts cannot. Without a `number`, the relation is not declared.
CREATE OR REPLACE VIEW pgveil._unseen_reads AS
SELECT DISTINCT r.view, r.relation, CASE WHEN source.relation IS NOT NULL THEN r.number END AS number
FROM pgveil._declarations d
CROSS JOIN pgveil._reads(d.relation) r
LEFT JOIN pgveil._declarations source ON source.relation = r.relation
WHERE d.kind = 'view' AND (
    source.relation IS NULL
    OR r.number <> 0 AND (r.relation, r.number) NOT IN (SELECT relation, number FROM pgveil._columns WHERE visible));
