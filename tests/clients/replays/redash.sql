-- Redash, on psycopg2.

-- free: ping
SELECT 1;

-- free: the schema browser
SELECT table_name::text, column_name::text FROM information_schema.columns WHERE table_schema = 'public'
UNION
SELECT relname, attname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid
WHERE nspname = 'public' AND relkind = 'r' AND attnum > 0 AND has_schema_privilege(nspname, 'usage')
  AND has_table_privilege(quote_ident(nspname) || '.' || quote_ident(relname), 'select')
ORDER BY 1, 2;

-- paid: a query under its annotation, with the automatic limit
/* Username: ana@example.org, Queue: queries */ SELECT plan, count(*) FROM members GROUP BY 1 ORDER BY 1 LIMIT 1000;

-- paid: the number of groups, for paging
SELECT count(*) FROM (SELECT days, count(*) FROM loans GROUP BY 1 LIMIT 1000) pages;
