-- Grafana, whose own driver is Go's.

-- free: ping
-- ping

-- free: version
SELECT current_setting('server_version_num')::int / 100;

-- free: TimescaleDB
SELECT extversion FROM pg_extension WHERE extname = 'timescaledb';

-- free: schemas
SELECT quote_ident(schema_name) FROM information_schema.schemata WHERE schema_name = 'public';

-- free: tables on the search path
WITH path AS (SELECT string_to_array(current_setting('search_path'), ',') AS parts)
SELECT quote_ident(table_name) FROM information_schema.tables
WHERE table_schema IN (SELECT replace(trim(parts[at]), '"$user"', user)
                       FROM path, generate_series(array_lower(parts, 1), array_upper(parts, 1)) at)
ORDER BY 1;

-- free: columns
SELECT quote_ident(column_name), data_type FROM information_schema.columns, parse_ident('public.loans') name
WHERE table_name = name[array_length(name, 1)] ORDER BY ordinal_position;

-- paid: a variable's values
SELECT DISTINCT genre FROM loans ORDER BY 1;

-- paid: buckets of seconds, in a range of ISO instants
SELECT floor(extract(epoch FROM taken_at) / 864000) * 864000 AS "time", genre AS metric, count(*) AS loans
FROM loans WHERE taken_at BETWEEN '2024-01-14T06:30:11.482Z' AND '2024-03-02T06:30:11.482Z'
GROUP BY 1, 2 ORDER BY 1, 2;

-- 42501: a panel of raw points
SELECT taken_at AS "time", fee FROM loans ORDER BY 1 LIMIT 50;
