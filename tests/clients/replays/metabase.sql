-- Metabase, on pgjdbc.

-- free: ping
SELECT 1;

-- free: database
SELECT current_catalog;

-- free: isolation
SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL READ UNCOMMITTED;

-- free: the report's time zone
SET SESSION TIMEZONE TO 'Europe/Lisbon';

-- free: time zone
SHOW timezone;

-- free: relations that may be read
SELECT r.schemaname, r.name, obj_description(s.relid, 'pg_class'), s.n_live_tup IS NOT NULL
FROM (SELECT schemaname, tablename FROM pg_tables
      UNION ALL SELECT schemaname, viewname FROM pg_views
      UNION ALL SELECT schemaname, matviewname FROM pg_matviews) r (schemaname, name)
LEFT JOIN pg_stat_user_tables s ON (s.schemaname, s.relname) = (r.schemaname, r.name)
WHERE r.schemaname = 'public' AND has_schema_privilege(r.schemaname, 'usage')
  AND has_table_privilege(format('%I.%I', r.schemaname, r.name), 'select')
  AND has_any_column_privilege(format('%I.%I', r.schemaname, r.name), 'select')
ORDER BY 2;

-- free: enums
SELECT enumtypid::regtype, enumlabel FROM pg_enum ORDER BY enumsortorder;

-- free: fields
SELECT c.table_name, c.column_name, c.udt_name, c.is_nullable, k.constraint_name IS NOT NULL,
       col_description(format('%I.%I', c.table_schema, c.table_name)::regclass, c.ordinal_position)
FROM information_schema.columns c
LEFT JOIN (information_schema.key_column_usage k
           JOIN information_schema.table_constraints t USING (constraint_schema, constraint_name))
  ON t.constraint_type = 'PRIMARY KEY' AND (k.table_name, k.column_name) = (c.table_name, c.column_name)
WHERE c.table_schema = 'public' ORDER BY c.table_name, c.ordinal_position;

-- free: foreign keys
SELECT conrelid::regclass, attname, confrelid::regclass
FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
WHERE contype = 'f' ORDER BY attname;

-- free: access check
SELECT TRUE AS "_" FROM "public"."members" WHERE 1 <> 1 LIMIT 0;

-- 42501: fingerprint
SELECT "public"."loans"."fee", SUBSTRING("public"."loans"."genre", 1, 100) FROM "public"."loans" LIMIT 10000;

-- paid: a filter's values
SELECT "public"."loans"."genre" AS "genre" FROM "public"."loans"
GROUP BY "public"."loans"."genre" ORDER BY "public"."loans"."genre" ASC LIMIT 1000;

-- paid: bins of a fixed width, under a comment
/* a question */ SELECT FLOOR(("public"."loans"."days" - 1.0) / 7.0) * 7.0 + 1.0 AS "days", COUNT(*) AS "count"
FROM "public"."loans" GROUP BY FLOOR(("public"."loans"."days" - 1.0) / 7.0) * 7.0 + 1.0
ORDER BY FLOOR(("public"."loans"."days" - 1.0) / 7.0) * 7.0 + 1.0 ASC;

-- paid: a condition on the clock
SELECT SUM(CASE WHEN "public"."loans"."taken_at" < DATE_TRUNC('month', NOW() + INTERVAL '1 century')
                THEN "public"."loans"."days" ELSE 0 END) AS "so_far"
FROM "public"."loans";
