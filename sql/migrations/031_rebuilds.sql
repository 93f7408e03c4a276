-- Policy belongs to names. The other tables still say regclass, and are rewritten when a name gets a new table.
CREATE TABLE pgveil._names (
    relation regclass PRIMARY KEY,
    schema name NOT NULL,
    name name NOT NULL,
    last_schema name NOT NULL,  -- Where a rename has taken the table since.
    last_name name NOT NULL,
    vacant boolean NOT NULL DEFAULT false,  -- No table has the name, and `relation` is a number that stands for it.
    UNIQUE (schema, name)
);
CREATE INDEX ON pgveil._names (last_schema, last_name);

ALTER TABLE pgveil._declarations
    ADD owner name,  -- As it was declared. A replacement must have the same, and the same column types.
    ADD rebuilt boolean NOT NULL DEFAULT false,  -- The table was replaced, and has not passed its checks yet.
    ADD allow_rebuilds boolean NOT NULL DEFAULT false,  -- The steward's standing consent, for a public table.
    ADD edition uuid NOT NULL DEFAULT gen_random_uuid();  -- New whenever the name comes to mean something else.
CREATE INDEX ON pgveil._declarations (parent);

-- A column that the table lacks has the number 0. One without a type need not be in a replacement.
ALTER TABLE pgveil._declared_columns ADD type text;

-- The foreign keys that lead out of declared tables. What one hid stays hidden when it is dropped. Once a table
-- at either end has been replaced it is `inherited`, and acts as a declared link.
CREATE TABLE pgveil._seen_keys (
    relation regclass,
    columns text[],
    parent regclass,
    referenced text[],
    name text NOT NULL,
    inherited boolean NOT NULL DEFAULT false,
    PRIMARY KEY (relation, columns, parent, referenced)
);

-- Keys that links point at, and that no index keeps unique. `columns` is sorted.
CREATE TABLE pgveil._checked_keys (
    relation regclass,
    columns text[],
    is_unique boolean,  -- NULL until this table's rows have been counted.
    is_empty boolean NOT NULL DEFAULT false,
    storage text,  -- What tells that the rows were replaced, or written to, since.
    writes bigint,
    rest_until timestamptz NOT NULL DEFAULT '-infinity',
    PRIMARY KEY (relation, columns)
);

-- The restrictions of a table that lost its name to another or, without a `relation`, of a name that its table
-- gave up. Nothing is served from them. They come back if that table or name is declared.
CREATE TABLE pgveil._left_behind (
    relation regclass,
    schema name NOT NULL,
    name name NOT NULL,
    private boolean NOT NULL,
    row_limit int,
    row_filter text,
    filter_columns text[] NOT NULL,
    columns jsonb NOT NULL
);

-- Spelling a view's definition waits for locks on its tables, so it is kept for as long as `digest` holds.
CREATE TABLE pgveil._view_texts (digest text PRIMARY KEY, definition text NOT NULL);

-- Why tables were closed when a proxy or the steward last looked, for the alerts.
CREATE TABLE pgveil._closures (name text PRIMARY KEY, reason text NOT NULL);

-- Of a table that was dropped already, only the declared name is known.
INSERT INTO pgveil._names (relation, schema, name, last_schema, last_name)
SELECT DISTINCT ON (parts) relation, parts[1] AS schema, parts[2] AS name, parts[1] AS last_schema, parts[2] AS last_name
FROM (SELECT relation FROM pgveil._declarations
      UNION SELECT unnest(ARRAY[relation, parent]) FROM pgveil._declared_links
      UNION SELECT unnest(ARRAY[relation, parent]) FROM pgveil._key_roles) AS named
LEFT JOIN pgveil._declarations USING (relation)
LEFT JOIN pg_class c ON c.oid = relation,
LATERAL parse_ident(CASE WHEN c.oid IS NULL THEN declared_name ELSE relation::text END) AS parsed (parts)
WHERE cardinality(parts) = 2 ORDER BY parts, c.oid NULLS LAST;

DELETE FROM pgveil._declarations WHERE relation NOT IN (SELECT relation FROM pgveil._names);
DELETE FROM pgveil._declared_links WHERE NOT ARRAY[relation, parent] <@ ARRAY(SELECT relation FROM pgveil._names);
DELETE FROM pgveil._key_roles WHERE NOT ARRAY[relation, parent] <@ ARRAY(SELECT relation FROM pgveil._names);
