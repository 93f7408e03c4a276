-- What PostgreSQL's catalog proves about a table, whether or not it is declared.

CREATE FUNCTION pgveil._name(namespace oid, name name) RETURNS jsonb STABLE LANGUAGE sql
RETURN (SELECT jsonb_build_array(nspname, name) FROM pg_namespace WHERE oid = namespace);

CREATE FUNCTION pgveil._table_name(relation regclass) RETURNS jsonb STABLE LANGUAGE sql
RETURN (SELECT pgveil._name(relnamespace, relname) FROM pg_class WHERE oid = relation);

CREATE FUNCTION pgveil._column_names(relation oid, numbers int2[]) RETURNS text[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT attname FROM unnest(numbers) WITH ORDINALITY AS key (number, place)
                 JOIN pg_attribute ON attrelid = relation AND attnum = number ORDER BY place);
END $$;

CREATE FUNCTION pgveil._base_type(INOUT type oid, INOUT typmod int) STABLE LANGUAGE plpgsql AS $$
DECLARE
    domain record;
BEGIN
    LOOP
        SELECT typbasetype, typtypmod INTO domain FROM pg_type WHERE oid = type AND typtype = 'd';
        EXIT WHEN NOT FOUND;
        type := domain.typbasetype;
        typmod := domain.typtypmod;
    END LOOP;
END $$;

CREATE VIEW pgveil._attributes AS
SELECT attrelid::regclass AS relation, attnum AS number, attname::text COLLATE "default" AS name,
       base.type, base.typmod, attcollation AS collation_oid,
       attgenerated = 'v' AS is_virtual,
       attnotnull
           -- From version 18 on, NOT NULL can be NOT VALID.
           AND NOT EXISTS (SELECT FROM pg_constraint
                           WHERE conrelid = attrelid AND contype = 'n' AND conkey[1] = attnum AND NOT convalidated)
           -- Nothing enforces it on a foreign partition.
           AND NOT EXISTS (SELECT FROM pg_foreign_table WHERE pg_partition_root(ftrelid) = attrelid) AS not_null
FROM pg_attribute, pgveil._base_type(atttypid, atttypmod) AS base
WHERE attnum > 0 AND NOT attisdropped;

-- The types whose default B-tree class defines equality on this one: itself, or else what it is stored as.
CREATE FUNCTION pgveil._compares_as(type oid) RETURNS oid[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN bool_or(opcintype = type) THEN ARRAY[type] ELSE array_agg(opcintype) END
        FROM pg_opclass JOIN pg_am am ON am.oid = opcmethod
        WHERE amname = 'btree' AND opcdefault AND opcintype IN (
            SELECT type
            UNION ALL SELECT 'anyenum'::regtype FROM pg_type WHERE oid = type AND typtype = 'e'
            UNION ALL SELECT casttarget FROM pg_cast
                      WHERE castsource = type AND castmethod = 'b' AND castcontext = 'i'));
END $$;

-- Unique over all rows, under each column's own equality.
CREATE VIEW pgveil._unique_keys AS
SELECT indrelid::regclass AS relation, indexrelid AS index, indisprimary AS is_primary,
       pgveil._column_names(indrelid, (indkey::int2[])[:indnkeyatts - 1]) AS columns
FROM pg_index
WHERE indisunique AND indisvalid AND NOT indisexclusion AND indpred IS NULL AND indexprs IS NULL
  AND indnkeyatts = (
      SELECT count(*) FROM generate_series(0, indnkeyatts - 1) AS place
      JOIN pgveil._attributes a ON a.relation = indrelid AND a.number = indkey[place]
      JOIN pg_opclass class ON class.oid = indclass[place]
      WHERE opcdefault AND opcintype = ANY (pgveil._compares_as(a.type)) AND indcollation[place] = a.collation_oid);

-- Whether a plain `=` between two columns means what each column's own equality means. It does not between
-- char and varchar, for one, where a row could match two rows of a unique key.
CREATE FUNCTION pgveil._compare_alike(child pgveil._attributes, parent pgveil._attributes) RETURNS boolean
STABLE LANGUAGE sql
RETURN (child.type = parent.type
        OR ARRAY[child.type, parent.type]::regtype[] <@ '{int2, int4, int8, numeric}'
        OR ARRAY[child.type, parent.type]::regtype[] <@ '{text, varchar}')
   AND (child.collation_oid = parent.collation_oid
        OR (SELECT bool_and(collisdeterministic) AND bool_or(collprovider = 'd') FROM pg_collation
            WHERE oid IN (child.collation_oid, parent.collation_oid)));

-- Every foreign key, with a partition standing for its whole table.
CREATE VIEW pgveil._references AS
SELECT oid AS id, coalesce(pg_partition_root(conrelid), conrelid::regclass) AS relation,
       pgveil._column_names(conrelid, conkey) AS columns,
       coalesce(pg_partition_root(confrelid), confrelid::regclass) AS parent
FROM pg_constraint WHERE contype = 'f' AND conparentid = 0;

-- Triggers enforce a foreign key, and they can be switched off, on a partition too.
CREATE VIEW pgveil._unenforced AS
SELECT coalesce(pg_partition_root(tgrelid), tgrelid::regclass) AS relation
FROM pg_trigger WHERE tgisinternal AND tgenabled IN ('D', 'R');

CREATE TYPE pgveil._link AS (
    relation regclass, name text, columns text[], parent regclass, referenced text[],
    operator_schemas text[], validated boolean
);

-- The foreign keys of these tables that lead each row to at most one row. Duplicates count once.
CREATE FUNCTION pgveil._links(relations regclass[]) RETURNS SETOF pgveil._link STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT ON (conrelid, conkey, confrelid, confkey)
           r.relation, conname::text COLLATE "default", r.columns, r.parent,
           pgveil._column_names(confrelid, confkey), pairs.schemas,
           convalidated AND NOT ARRAY[r.relation, r.parent] && ARRAY(TABLE pgveil._unenforced)
    FROM pg_constraint fk
    JOIN pgveil._references r ON r.id = fk.oid AND r.relation = conrelid AND r.parent = confrelid,
    LATERAL (
        SELECT array_agg(nspname::text COLLATE "default" ORDER BY place) AS schemas,
               bool_and(oprname = '=' AND pgveil._compare_alike(c, p)) AS alike
        FROM generate_subscripts(conkey, 1) AS place
        JOIN pgveil._attributes c ON c.relation = conrelid AND c.number = conkey[place]
        JOIN pgveil._attributes p ON p.relation = confrelid AND p.number = confkey[place]
        JOIN pg_operator operator ON operator.oid = conpfeqop[place]
        JOIN pg_namespace namespace ON namespace.oid = oprnamespace
    ) AS pairs
    WHERE conrelid = ANY (relations) AND pairs.alike
      AND (SELECT true FROM pgveil._unique_keys WHERE index = conindid)
    ORDER BY conrelid, conkey, confrelid, confkey, convalidated DESC, conname;
END $$;

-- Why a relation cannot be served, if it cannot. Analysts may see `problem`; `remedy` is for the steward.
CREATE FUNCTION pgveil._obstacle(relation regclass, OUT problem text, OUT remedy text) STABLE LANGUAGE plpgsql AS $$
DECLARE
    class record;
    reader text := (SELECT reader FROM pgveil._config);
BEGIN
    SELECT relkind, relispartition, relrowsecurity, nspname INTO class
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = relation;
    IF NOT FOUND THEN
        problem := 'it does not exist';
        remedy := 'Name a table.';
    ELSIF class.nspname ~ '^(pg_|pgveil$|information_schema$)' THEN
        problem := 'it is in a system or temporary schema';
        remedy := 'Only your own permanent tables can be declared.';
    ELSIF class.relkind NOT IN ('r', 'p') THEN
        problem := 'it is not an ordinary or partitioned table';
        remedy := 'Views and foreign tables are not supported. Declare the tables that hold the data.';
    ELSIF class.relispartition THEN
        problem := 'it is a partition';
        remedy := format('Declare %s, which covers its partitions.', pg_partition_root(relation));
    ELSIF class.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE relation IN (inhrelid, inhparent)) THEN
        problem := 'it shares rows with another table by inheritance';
        remedy := 'Keys do not hold across inheritance. Use declarative partitioning, or NO INHERIT.';
    ELSIF class.relrowsecurity AND NOT EXISTS (SELECT FROM pg_roles WHERE rolname = reader AND rolbypassrls) THEN
        problem := 'row-level security would filter its rows';
        remedy := format('Run ALTER TABLE %s DISABLE ROW LEVEL SECURITY or, as a superuser, ALTER ROLE %I BYPASSRLS.',
                         relation, reader);
    END IF;
END $$;
