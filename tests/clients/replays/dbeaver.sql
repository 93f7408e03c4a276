-- DBeaver, on pgjdbc.

-- free: who and where
SELECT current_schema(), session_user;

-- free: search path
SHOW search_path;

-- free: settings
SELECT name, setting FROM pg_catalog.pg_settings WHERE name IN ('standard_conforming_strings', 'server_version') ORDER BY 1;

-- free: databases, with every column and the size
SELECT datname, size > 0 FROM (SELECT d.*, pg_database_size(d.oid) AS size FROM pg_catalog.pg_database d
                               WHERE datname = current_database()) whole;

-- free: schemas
SELECT nspname FROM (SELECT n.* FROM pg_catalog.pg_namespace n) whole WHERE nspname = 'public';

-- free: whether the catalog has a column
SELECT reltype FROM pg_catalog.pg_class WHERE 1 <> 1 LIMIT 1;

-- free: types
SELECT typname, typtype FROM (SELECT t.*, format_type(t.oid, NULL) FROM pg_catalog.pg_type t) whole
WHERE typnamespace = 'public'::regnamespace ORDER BY 1;

-- free: tables, with every column and the size
SELECT relname, relkind, description, size >= 0
FROM (SELECT c.*, description, pg_total_relation_size(c.oid) AS size, pg_get_partkeydef(c.oid)
      FROM pg_catalog.pg_class c LEFT JOIN pg_catalog.pg_description ON objoid = c.oid AND objsubid = 0) whole
WHERE relnamespace = 'public'::regnamespace ORDER BY 1;

-- free: a public table's Data tab
SELECT b.* FROM public.branches AS b ORDER BY id LIMIT 200;

-- 42501: a private table's Data tab
SELECT m.* FROM public.members AS m LIMIT 200;

-- paid: its row count
SELECT COUNT(*) FROM public.members;
