-- What PostgreSQL's catalog proves about a table, whether or not it is declared.

CREATE OR REPLACE FUNCTION pgveil._name(namespace oid, name name) RETURNS jsonb STABLE LANGUAGE sql
RETURN (SELECT jsonb_build_array(nspname, name) FROM pg_namespace WHERE oid = namespace);

CREATE OR REPLACE FUNCTION pgveil._table_name(relation regclass) RETURNS jsonb STABLE LANGUAGE sql
RETURN (SELECT pgveil._name(relnamespace, relname) FROM pg_class WHERE oid = relation);

CREATE OR REPLACE FUNCTION pgveil._column_names(relation oid, numbers int2[]) RETURNS text[]
STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(numbers) = 1 THEN  -- Most keys, at a third of the cost.
        RETURN ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = relation AND attnum = numbers[array_lower(numbers, 1)]);
    END IF;
    RETURN ARRAY(SELECT attname FROM unnest(numbers) WITH ORDINALITY AS key (number, place)
                 JOIN pg_attribute ON attrelid = relation AND attnum = number ORDER BY place);
END $$;

CREATE OR REPLACE FUNCTION pgveil._base_type(INOUT type oid, INOUT typmod int) STABLE LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE VIEW pgveil._attributes AS
SELECT attrelid::regclass AS relation, attnum AS number, attname::text COLLATE "default" AS name,
       CASE WHEN EXISTS (SELECT FROM pg_type WHERE oid = atttypid AND typtype = 'd')
            THEN (pgveil._base_type(atttypid, atttypmod)).type ELSE atttypid END AS type,
       CASE WHEN EXISTS (SELECT FROM pg_type WHERE oid = atttypid AND typtype = 'd')
            THEN (pgveil._base_type(atttypid, atttypmod)).typmod ELSE atttypmod END AS typmod,
       attcollation AS collation_oid,
       attgenerated = 'v' AS is_virtual,
       attnotnull
           -- From version 18 on, NOT NULL can be NOT VALID.
           AND NOT EXISTS (SELECT FROM pg_constraint
                           WHERE conrelid = attrelid AND contype = 'n' AND conkey[1] = attnum AND NOT convalidated)
           -- Nothing enforces it on a foreign partition.
           AND NOT EXISTS (SELECT FROM pg_foreign_table WHERE pg_partition_root(ftrelid) = attrelid) AS not_null
FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped;

-- By name, since a rebuild may make an enum anew.
CREATE OR REPLACE FUNCTION pgveil._type_text(a pgveil._attributes) RETURNS text STABLE LANGUAGE sql
RETURN format_type(a.type, a.typmod) || coalesce(' COLLATE ' || nullif(nullif(a.collation_oid, 0), 100)::regcollation, '');

CREATE OR REPLACE FUNCTION pgveil._sorted(names text[]) RETURNS text[] IMMUTABLE LANGUAGE sql
RETURN ARRAY(SELECT name FROM unnest(names) AS name ORDER BY name COLLATE "C");

-- The type whose default B-tree class GROUP BY uses for this one: itself, or else what it is stored as.
-- Among several it is the preferred type: varchar compares as text, never as char.
CREATE OR REPLACE FUNCTION pgveil._compares_as(type oid) RETURNS oid STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF type = ANY ('{int2, int4, int8, numeric, text, bpchar, uuid, date}'::regtype[]) THEN
        RETURN type;  -- The usual keys, without a search.
    END IF;
    RETURN (
        SELECT min(opcintype)
        FROM pg_opclass JOIN pg_am am ON am.oid = opcmethod
        JOIN pg_type candidate ON candidate.oid = opcintype JOIN pg_type own ON own.oid = type,
        LATERAL (SELECT CASE WHEN opcintype = type THEN 1
                             WHEN candidate.typispreferred AND candidate.typcategory = own.typcategory THEN 2
                             ELSE 3 END) AS fit (rank)
        WHERE amname = 'btree' AND opcdefault AND opcintype = ANY (ARRAY(
            SELECT type
            UNION ALL SELECT 'anyenum'::regtype FROM pg_type WHERE oid = type AND typtype = 'e'
            UNION ALL SELECT casttarget FROM pg_cast
                      WHERE castsource = type AND castmethod = 'b' AND castcontext = 'i'))
        GROUP BY rank HAVING count(*) = 1 ORDER BY rank LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION pgveil._equality(type oid) RETURNS oid STABLE LANGUAGE sql
RETURN (SELECT amopopr FROM pg_opclass JOIN pg_am am ON am.oid = opcmethod
        JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
        WHERE amname = 'btree' AND opcdefault AND opcintype = (SELECT pgveil._compares_as(type)));

CREATE OR REPLACE FUNCTION pgveil._is_number(type regtype) RETURNS boolean IMMUTABLE LANGUAGE sql
RETURN type = ANY ('{int2, int4, int8, numeric, float4, float8}'::regtype[]);

-- Whether analysts can group by a column of this type.
CREATE OR REPLACE FUNCTION pgveil._is_listable(type regtype) RETURNS boolean STABLE LANGUAGE sql
RETURN pgveil._is_number(type) OR EXISTS (SELECT FROM pg_enum WHERE enumtypid = type)
       OR type = ANY ('{text, varchar, bpchar, date, time, timestamp, timestamptz, bool, uuid}'::regtype[]);

-- Unique over all rows, under each column's own equality.
CREATE OR REPLACE VIEW pgveil._unique_keys AS
SELECT indrelid::regclass AS relation, indexrelid AS index, indisprimary AS is_primary,
       pgveil._column_names(indrelid, (indkey::int2[])[:indnkeyatts - 1]) AS columns
FROM pg_index
WHERE indisunique AND indisvalid AND NOT indisexclusion AND indpred IS NULL AND indexprs IS NULL
  AND indnkeyatts = (
      SELECT count(*) FROM generate_series(0, indnkeyatts - 1) AS place
      WHERE (SELECT pgveil._compares_as(a.type) FROM pgveil._attributes a
             WHERE a.relation = indrelid AND a.number = indkey[place] AND a.collation_oid = indcollation[place])
          = (SELECT opcintype FROM pg_opclass WHERE oid = indclass[place] AND opcdefault));

-- Whether a plain `=` between two columns means what each column's own equality means. It does not between
-- char and varchar, for one, where a row could match two rows of a unique key.
CREATE OR REPLACE FUNCTION pgveil._compare_alike(child pgveil._attributes, parent pgveil._attributes) RETURNS boolean
STABLE LANGUAGE sql
RETURN (child.type = parent.type
        OR ARRAY[child.type, parent.type]::regtype[] <@ '{int2, int4, int8, numeric}'
        OR ARRAY[child.type, parent.type]::regtype[] <@ '{text, varchar}')
   AND (child.collation_oid = parent.collation_oid
        OR (SELECT bool_and(collisdeterministic) AND bool_or(collprovider = 'd') FROM pg_collation
            WHERE oid IN (child.collation_oid, parent.collation_oid)));

-- The foreign keys of permanent tables, with a partition standing for its whole table.
CREATE OR REPLACE VIEW pgveil._foreign_keys AS
SELECT coalesce(pg_partition_root(conrelid), conrelid::regclass) AS relation,
       pgveil._column_names(conrelid, conkey) AS columns,
       coalesce(pg_partition_root(confrelid), confrelid::regclass) AS parent,
       pgveil._column_names(confrelid, confkey) AS referenced,
       conname::text COLLATE "default" AS name, oid AS constraint_oid
FROM pg_constraint
WHERE contype = 'f' AND conparentid = 0
  AND NOT pg_is_other_temp_schema(connamespace) AND connamespace <> pg_my_temp_schema();

-- The keys that no constraint stands behind: the steward's links, and foreign keys that a rebuild left out.
CREATE OR REPLACE VIEW pgveil._stated_links AS
SELECT relation, columns, parent, referenced, NULL::text AS name FROM pgveil._declared_links
UNION ALL
SELECT relation, columns, parent, referenced, name FROM pgveil._seen_keys WHERE inherited;

CREATE OR REPLACE VIEW pgveil._inherited_links AS
SELECT relation, columns, parent, referenced FROM pgveil._seen_keys WHERE inherited
EXCEPT SELECT relation, columns, parent, referenced FROM pgveil._foreign_keys;

-- Every key that can hide a column, whether or not its tables exist just now. A foreign key that was dropped still
-- counts, since a load often drops one. But dropping it is a way to put right a public table that it closed.
CREATE OR REPLACE VIEW pgveil._references AS
SELECT relation, columns, parent FROM pgveil._foreign_keys
UNION
SELECT coalesce(pg_partition_root(relation), relation), columns, coalesce(pg_partition_root(parent), parent)
FROM pgveil._declared_links
UNION
SELECT relation, columns, parent FROM pgveil._seen_keys
WHERE inherited OR relation NOT IN (SELECT relation FROM pgveil._declarations WHERE kind = 'public');

-- Triggers enforce a foreign key, and they can be switched off, on a partition too.
CREATE OR REPLACE VIEW pgveil._unenforced AS
SELECT coalesce(pg_partition_root(tgrelid), tgrelid::regclass) AS relation
FROM pg_trigger WHERE tgisinternal AND tgenabled IN ('D', 'R');

CREATE TYPE pgveil._link AS (
    relation regclass, name text, columns text[], parent regclass, referenced text[],
    operator_schemas text[], validated boolean
);

-- The same key, as a step from the table that it points at.
CREATE OR REPLACE FUNCTION pgveil._backward(link pgveil._link) RETURNS pgveil._link IMMUTABLE LANGUAGE sql
RETURN (link.parent, link.name, link.referenced, link.relation, link.columns, link.operator_schemas, false)::pgveil._link;

CREATE OR REPLACE FUNCTION pgveil._is_unique_key(target regclass, names text[]) RETURNS boolean STABLE LANGUAGE sql
RETURN EXISTS (SELECT FROM pgveil._unique_keys WHERE relation = target AND columns <@ names AND columns @> names);

-- By an index, or as of the last count.
CREATE OR REPLACE FUNCTION pgveil._is_key(target regclass, names text[]) RETURNS boolean STABLE LANGUAGE sql
RETURN EXISTS (SELECT FROM pgveil._checked_keys WHERE relation = target AND columns = pgveil._sorted(names) AND is_unique)
    OR pgveil._is_unique_key(target, names);

-- The keys of these tables that lead each row to at most one row. Duplicates count once.
CREATE OR REPLACE FUNCTION pgveil._links(relations regclass[]) RETURNS SETOF pgveil._link
STABLE SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH wanted AS MATERIALIZED (
        SELECT DISTINCT unnest(relations) AS relation
    ), constraints AS MATERIALIZED (
        SELECT k.*, conindid, conpfeqop,
               -- On a partition it says nothing of the other partitions.
               convalidated AND conrelid = k.relation
                   AND NOT ARRAY[k.relation, parent] && ARRAY(TABLE pgveil._unenforced) AS validated
        FROM pgveil._foreign_keys k JOIN wanted USING (relation) JOIN pg_constraint ON oid = constraint_oid
        WHERE confrelid = parent
    ), stated AS MATERIALIZED (
        SELECT * FROM pgveil._stated_links JOIN wanted USING (relation)
    ), indexes AS MATERIALIZED (
        SELECT conindid FROM (SELECT DISTINCT conindid FROM constraints) AS used
        WHERE (SELECT true FROM pgveil._unique_keys WHERE index = conindid)
    ), targets AS MATERIALIZED (
        SELECT parent, referenced, pgveil._is_key(parent, referenced) AS is_key FROM stated GROUP BY parent, referenced
    ), keys (relation, name, columns, parent, referenced, operators, validated) AS MATERIALIZED (
        SELECT relation, name, columns, parent, referenced, conpfeqop, validated FROM constraints JOIN indexes USING (conindid)
        UNION ALL
        SELECT relation, coalesce(name, array_to_string(columns, '_') || '_to_' || (pgveil._table_name(parent) ->> 1)),
               columns, parent, referenced, NULL, false
        FROM stated JOIN targets USING (parent, referenced) WHERE is_key
    )
    SELECT DISTINCT ON (k.relation, columns, parent, referenced)
           k.relation, k.name, columns, parent, referenced, pairs.schemas, validated
    FROM keys k, LATERAL (
        SELECT array_agg(nspname::text COLLATE "default" ORDER BY place) AS schemas
        FROM generate_subscripts(columns, 1) AS place,
        -- The limits keep the planner on the indexes.
        LATERAL (SELECT a AS c FROM pgveil._attributes a
                 WHERE a.relation = k.relation AND a.name = columns[place] LIMIT 1) AS child,
        LATERAL (SELECT a AS p FROM pgveil._attributes a
                 WHERE a.relation = parent AND a.name = referenced[place] LIMIT 1) AS target,
        LATERAL (SELECT nspname FROM pg_operator o JOIN pg_namespace n ON n.oid = oprnamespace
                 WHERE o.oid = (SELECT coalesce(operators[place], pgveil._equality((p).type))) AND oprname = '='
                 LIMIT 1) AS equality
        WHERE ((c).type, (c).collation_oid) = ((p).type, (p).collation_oid) OR pgveil._compare_alike(c, p)
    ) AS pairs
    WHERE cardinality(pairs.schemas) = cardinality(columns)
      AND NOT EXISTS (SELECT FROM pg_class WHERE oid = k.relation AND relispartition)
      AND NOT EXISTS (SELECT FROM pg_class WHERE oid = parent AND relispartition)
    ORDER BY k.relation, columns, parent, referenced, validated DESC, k.name;
END $$;

-- The relations that a view reads, with column number 0, and their columns.
CREATE OR REPLACE FUNCTION pgveil._reads(target regclass) RETURNS TABLE (view regclass, relation regclass, number int)
STABLE ROWS 10 LANGUAGE sql AS $$
    SELECT target, source, number FROM pg_rewrite rule, LATERAL (
        SELECT refobjid, refobjsubid FROM pg_depend
        WHERE classid = 'pg_rewrite'::regclass AND objid = rule.oid AND refclassid = 'pg_class'::regclass
        -- pg_depend leaves out the system catalogs.
        UNION SELECT match[1]::oid, 0 FROM regexp_matches(ev_action, ' :relid ([1-9]\d*)', 'g') AS match
    ) AS read (source, number)
    WHERE ev_class = target AND ev_type = '1' AND source <> target
$$;

-- A view's query or a check's condition, spelled the same whatever the session's settings.
CREATE OR REPLACE FUNCTION pgveil._spelling(relation regclass) RETURNS text STABLE
SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET standard_conforming_strings = on
SET datestyle = 'ISO, MDY' SET intervalstyle = postgres SET timezone = 'UTC' SET extra_float_digits = 1
SET bytea_output = hex LANGUAGE sql
RETURN coalesce(btrim(pg_get_viewdef(relation), ' ;'),
                (SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint WHERE conrelid = relation AND contype = 'c'));

-- Why a relation cannot be served, if it cannot. Analysts may see `problem`; `remedy` is for the steward.
CREATE OR REPLACE FUNCTION pgveil._obstacle(relation regclass, as_view boolean DEFAULT false, OUT problem text, OUT remedy text)
STABLE LANGUAGE plpgsql AS $$
DECLARE
    class record;
BEGIN
    SELECT relkind, relispartition, relrowsecurity, nspname INTO class
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = relation;
    IF NOT FOUND THEN
        problem := 'it does not exist';
        remedy := 'Name a table.';
    ELSIF class.nspname ~ '^(pg_|pgveil$|information_schema$)' THEN
        problem := 'it is in a system or temporary schema';
        remedy := 'Only your own permanent tables can be declared.';
    ELSIF class.relkind NOT IN ('r', 'p', 'v') THEN
        problem := 'it is not an ordinary table, a partitioned table or an ordinary view';
        remedy := 'Materialized views and foreign tables are not supported. Declare the tables that hold the data.';
    ELSIF class.relkind = 'v' AND NOT as_view THEN
        problem := 'it is a view';
        remedy := format('Declare the tables that it reads, then call pgveil.declare_view(%L).', relation);
    ELSIF class.relkind <> 'v' AND as_view THEN
        problem := 'it is not a view';
        remedy := 'Declare a table with pgveil.protect or pgveil.expose.';
    -- pg_depend does not tell which columns a whole row brings along.
    ELSIF as_view AND EXISTS (SELECT FROM pg_rewrite
                              WHERE ev_class = relation AND ev_type = '1' AND ev_action LIKE '% :varattno 0 %') THEN
        problem := 'it uses a whole row as a value';
        remedy := 'Name the columns that it needs.';
    ELSIF pgveil._is_unrecognised(relation) THEN
        problem := 'its columns have changed since a dump, so pgveil cannot tell which is which';
        remedy := format('Give them back their names and run pgveil init. Or call pgveil.undeclare(%L), '
                         'declare it again, and hide and mark its columns again.', relation);
    ELSIF class.relispartition THEN
        problem := 'it is a partition';
        remedy := format('Declare %s, which covers its partitions.', pg_partition_root(relation));
    ELSIF class.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE relation IN (inhrelid, inhparent)) THEN
        problem := 'it shares rows with another table by inheritance';
        remedy := 'Keys do not hold across inheritance. Use declarative partitioning, or NO INHERIT.';
    ELSIF class.relrowsecurity AND NOT EXISTS (SELECT FROM pg_roles WHERE rolname = pgveil._reader() AND rolbypassrls) THEN
        problem := 'row-level security would filter its rows';
        remedy := format('Leave it on, and have a superuser run ALTER ROLE %I BYPASSRLS. From PostgreSQL 16 on, so may '
                         'a role that has BYPASSRLS, CREATEROLE and ADMIN OPTION on that role.', pgveil._reader());
    END IF;
END $$;
