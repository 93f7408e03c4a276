-- Power BI, whose own driver is Npgsql.

-- free: version
SELECT version();

-- free: types, known by the function that receives them
SELECT t.typname, t.typtype, p.proname, format_type(r.rngsubtype, NULL), c.relkind
FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace LEFT JOIN pg_proc p ON p.oid = t.typreceive
LEFT JOIN pg_range r ON r.rngtypid = t.oid LEFT JOIN pg_class c ON c.oid = t.typrelid
WHERE n.nspname IN ('pg_catalog', 'public') ORDER BY 1;

-- free: fields of composite types
SELECT t.typname, attname, format_type(atttypid, atttypmod) FROM pg_type t JOIN pg_attribute ON attrelid = t.typrelid
WHERE t.typnamespace = 'public'::regnamespace AND attnum > 0 AND NOT attisdropped ORDER BY 1, attnum;

-- free: labels of enums
SELECT typname, enumlabel FROM pg_enum JOIN pg_type t ON t.oid = enumtypid ORDER BY enumsortorder;

-- free: encoding
SELECT character_set_name FROM information_schema.character_sets;

-- free: the navigator
SELECT table_name, table_type, column_name, is_nullable, data_type, numeric_precision
FROM information_schema.tables JOIN information_schema.columns USING (table_schema, table_name)
WHERE table_schema = 'public' ORDER BY table_name, ordinal_position;

-- free: keys
SELECT t.table_name, constraint_type, column_name
FROM information_schema.table_constraints t
JOIN information_schema.key_column_usage USING (constraint_schema, constraint_name)
WHERE constraint_schema = 'public' ORDER BY 1, 2, 3;

-- free: relationships
SELECT child.table_name, child.column_name, parent.table_name, parent.column_name
FROM information_schema.referential_constraints r
JOIN information_schema.key_column_usage child ON child.constraint_name = r.constraint_name
JOIN information_schema.key_column_usage parent ON parent.constraint_name = r.unique_constraint_name
ORDER BY 1;

-- 42501: the preview, and Import mode
select "$Table"."id", "$Table"."fee" from "public"."loans" "$Table" limit 4096;

-- paid: DirectQuery's three layers
select "_"."genre", "_"."a0" from (
    select "rows"."genre" as "genre", round(sum(cast("rows"."days" as decimal))) as "a0"
    from (select "_"."genre", "_"."days", "_"."fee" from "public"."loans" "_" where "_"."fee" >= 1) "rows"
    group by "genre") "_"
where not "_"."a0" is null order by 1 limit 1000001;

-- paid: a distinct count in which NULL is a value
select count(distinct("rows"."genre")) + max(case when "rows"."genre" is null then 1 else 0 end) as "a0"
from "public"."loans" "rows";

-- free: the pool's reset when statements are prepared
SET SESSION AUTHORIZATION DEFAULT; RESET ALL; CLOSE ALL; UNLISTEN *; SELECT pg_advisory_unlock_all(); DISCARD SEQUENCES; DISCARD TEMP;

-- free: the pool's usual reset
DISCARD ALL;

-- paid: the next visual
select count(1) as "a0" from "public"."members" "rows";
