-- With negligible noise, each equals PostgreSQL's answer. A second statement is the query to compare with.

-- count
SELECT count(*) FROM orders;

-- count, sum and average by a column
SELECT o_orderpriority, count(*), sum(o_totalprice), avg(o_totalprice) FROM orders GROUP BY 1 ORDER BY 1;

-- one row for each person
SELECT c_mktsegment, count(*), avg(c_acctbal), sum(c_acctbal) FROM customer GROUP BY c_mktsegment ORDER BY 2 DESC, 1;

-- distinct people
SELECT o_orderstatus, count(DISTINCT o_custkey), count(DISTINCT o_orderkey) FROM orders GROUP BY 1 ORDER BY 1;

-- distinct people overall
SELECT count(DISTINCT o_custkey), count(DISTINCT o_custkey) FILTER (WHERE o_totalprice > 300000) FROM orders;

-- year and month
SELECT extract(year FROM o_orderdate) AS y, extract(month FROM o_orderdate) AS m, count(*)
FROM orders WHERE o_orderdate < '1998-08-01' GROUP BY y, m ORDER BY y, m;

-- an alias that shadows its column
SELECT date_trunc('QUARTER', o_orderdate) AS o_orderdate, sum(o_totalprice) AS "SUM(o_totalprice)"
FROM public.orders GROUP BY date_trunc('QUARTER', o_orderdate) ORDER BY o_orderdate DESC;

-- GROUP BY prefers the input column, ORDER BY the output
SELECT -o_shippriority - length(o_orderpriority) AS o_orderpriority, count(*)
FROM orders GROUP BY o_orderpriority, o_shippriority ORDER BY o_orderpriority, 2;

-- three-part names
SELECT CAST(date_trunc('year', "public"."orders"."o_orderdate") AS date), count(*)
FROM "public"."orders" GROUP BY CAST(date_trunc('year', public.orders.o_orderdate) AS date)
ORDER BY CAST(date_trunc('year', orders.o_orderdate) AS date);

-- a key inside a larger expression
SELECT 'bin ' || floor((c_acctbal - -1000.0) / 1000.0) * 1000.0 + -1000.0, count(*)
FROM customer GROUP BY floor((c_acctbal - -1000.0) / 1000.0) ORDER BY floor((c_acctbal - -1000.0) / 1000.0);

-- constants that the stage evaluates
SELECT count(*) FROM orders
WHERE o_orderdate >= to_date('1995-01-01', 'YYYY-MM-DD') AND o_orderdate < date '1995-01-01' + interval '1' year
  AND o_orderstatus IN ('F', 'O') AND o_orderdate < now() - interval '1 day 02:00:00' AND o_orderdate < current_date;

-- intervals that lose their meaning easily
SELECT count(*) FILTER (WHERE moment > timestamp '2024-03-09 21:30' + interval '1 day 02:00:00') AS a,
       count(*) FILTER (WHERE moment > timestamp '2024-03-11 09:00' + interval '1 day ago') AS b,
       count(*) FILTER (WHERE moment > timestamp '2024-03-09 21:30' + interval '1.5' day) AS c
FROM events;

-- expressions that lose their meaning easily, above the aggregates
SELECT d + interval '1 day 02:00:00', d + interval '2 days 03:00', d + interval '1 day ago', d + interval '1.5' day,
       to_char(d, 'YYYY "odd"'), to_char(d, 'YYYY "%m"'), to_char(d, 'Mm-Dd'), substr(s, '2'),
       i NOT IN (1, 2) > (i > 100), |/ i, |/ 4, log10(i), log10(i::float8), date_trunc(unit, d),
       date_bin('15 minutes', d, '2000-01-01'), '{1}'::oid[], i ^ 2, mod(i, 7), ceiling(i / 3.0), strpos(s, 'U'),
       char_length(s), variance(i) OVER ()
FROM (SELECT date_trunc('year', o_orderdate) AS d, o_orderpriority AS s, count(*)::int AS i, 'month' AS unit
      FROM orders GROUP BY 1, 2) t
ORDER BY i USING >, d, s;

-- the same in the grouped block itself
SELECT substr(o_orderpriority, '2'), count(*) NOT IN (1, 2) > true, |/ count(*), log10(count(*)), count(*) ^ 2,
       interval '1 day ago' * count(*), - count(*) ^ 2, (- count(*))::text, - count(*)::int, 2 - (3 - count(*))
FROM orders GROUP BY o_orderpriority ORDER BY count(*) USING >;

-- implied column names
SELECT count(*)::int, CASE WHEN count(*) > 1 THEN 1 ELSE count(*) END, CASE WHEN count(*) > 1 THEN 1 END,
       coalesce(count(*), 0), nullif(count(*), 0), greatest(count(*), 1), (ARRAY[count(*)])[1], (count(*) + 1)::text,
       (SELECT 1 AS one), EXISTS (SELECT), current_date, trim('a '), count(*) IS NULL, ROW(count(*))::text
FROM customer;

-- HAVING, LIMIT and OFFSET
SELECT c_nationkey, count(*) AS n FROM customer GROUP BY 1
HAVING count(*) > 55 AND avg(c_acctbal) > 4000 AND c_nationkey <> 3 ORDER BY n DESC, 1 LIMIT 5 OFFSET 2;

-- HAVING without GROUP BY
SELECT sum(1), count(1) FROM orders HAVING count(1) > 0;

-- HAVING that removes the only row
SELECT count(*) FROM orders HAVING count(*) < 0;

-- windows and ratios
SELECT o_orderpriority, count(*) * 1.0 / sum(count(*)) OVER () AS share, rank() OVER w
FROM orders GROUP BY 1 WINDOW w AS (ORDER BY count(*) DESC, o_orderpriority) ORDER BY 1;

-- DISTINCT ON over groups
SELECT DISTINCT ON (o_orderstatus) o_orderstatus, o_orderpriority FROM orders GROUP BY 1, 2
ORDER BY o_orderstatus, count(*) DESC, o_orderpriority;

-- keys without an aggregate
SELECT o_orderpriority FROM orders GROUP BY 1 ORDER BY 1;

-- SELECT DISTINCT
SELECT DISTINCT c_mktsegment AS segment, c_acctbal > 0 FROM customer ORDER BY 1, 2;

-- an answer joined to a public table
SELECT n_name, t.n FROM (SELECT c_nationkey, count(*) AS n FROM customer GROUP BY 1) t
JOIN nation ON n_nationkey = c_nationkey ORDER BY n_name;

-- a subquery that reads a group key
SELECT (SELECT n_name FROM nation WHERE n_nationkey = c.c_nationkey), count(*) FROM customer c
GROUP BY c_nationkey ORDER BY 1;

-- aggregates of an answer
WITH by_clerk (clerk, n) AS (SELECT right(o_clerk, 2), count(*) FROM orders GROUP BY 1)
SELECT count(*), max(n), percentile_cont(0.5) WITHIN GROUP (ORDER BY n), string_agg(clerk, '' ORDER BY clerk) FROM by_clerk;

-- several releases
SELECT 'orders' AS what, count(*) FROM orders UNION ALL SELECT 'customers', count(*) FROM customer ORDER BY 1;

-- a release inside HAVING
SELECT o_orderpriority FROM orders GROUP BY 1 HAVING count(*) > (SELECT count(*) / 5 FROM orders) ORDER BY 1;

-- a subquery of rows
SELECT status, sum(twice) FROM (SELECT o_orderstatus, o_totalprice * 2, * FROM orders WHERE o_totalprice > 1000
                                ORDER BY o_orderdate) AS t (status, twice)
WHERE o_orderpriority LIKE '%H' GROUP BY status ORDER BY 1;

-- CTEs of rows, one of them named like a table
WITH finished AS (SELECT o_custkey AS who, o_totalprice FROM orders WHERE o_orderstatus = 'F'),
     customer AS (SELECT * FROM finished WHERE o_totalprice > 200000)
SELECT count(*), count(DISTINCT who) FROM customer;

-- a CTE that hides a private table
WITH orders AS (SELECT 1 AS x) SELECT * FROM orders;

-- a recursive query over an answer
WITH RECURSIVE halves (n) AS (SELECT count(*) FROM customer UNION ALL SELECT n / 2 FROM halves WHERE n > 1)
SELECT n FROM halves ORDER BY n;

-- NULL keys and NULL values
SELECT small, count(*), count(whole), sum(whole), avg(whole), count(extra) FROM events GROUP BY 1 ORDER BY 1 NULLS FIRST;

-- a sum of nothing is NULL
SELECT pid % 2 AS odd, count(only_even), sum(only_even), avg(only_even) FROM events GROUP BY 1 ORDER BY 1;

-- a sum of zeros is zero
SELECT sum(whole * 0), avg(ratio * 0) FROM events;

-- no rows at all
SELECT count(*), sum(o_totalprice), avg(o_totalprice), count(DISTINCT o_custkey) FROM orders WHERE o_totalprice < 0;

-- no groups at all
SELECT o_orderstatus, count(*) FROM orders WHERE o_totalprice < 0 GROUP BY 1;

-- constant keys
SELECT 'all' AS label, 1 + 1, count(*) FROM customer GROUP BY 1, 2;

-- an empty grouping set
SELECT count(*) FROM customer GROUP BY ();

-- every type of measure
SELECT sum(small), sum(big), sum(ratio), sum(share), sum(single), sum(double),
       avg(small), avg(big), avg(ratio), avg(share), avg(single), avg(double) FROM events;

-- text keys stay text
SELECT word, count(*) FROM events GROUP BY word ORDER BY word;

-- keys with modifiers
SELECT padded, digits, share, count(*) FROM events GROUP BY (padded, digits, share) ORDER BY 1, 2, 3;

-- collations
SELECT posix, count(*) FROM events WHERE posix < 'z' GROUP BY 1 ORDER BY 1;

-- enums
SELECT mood, mood::text AS name, count(*) FROM events
WHERE mood > 'sad' OR mood IS NULL OR mood IN ('sad'::mood, 'glad') GROUP BY 1 ORDER BY 1;

-- floats, booleans and uuids as keys
SELECT single, flag, token, count(*) FROM events GROUP BY 1, 2, 3 ORDER BY 1, 2, 3;

-- dates and times as keys
SELECT day + 1, date_trunc('hour', instant) > '2024-03-10 12:00Z', count(*) FROM events GROUP BY 1, 2 ORDER BY 1, 2;

-- time zones
SELECT (instant AT TIME ZONE 'America/New_York')::date, to_char(moment, 'Dy "odd" HH12'), count(*)
FROM events GROUP BY 1, 2 ORDER BY 1, 2;

-- ages
SELECT extract(year FROM age(date '2030-01-01', day)), extract(epoch FROM span) / 3600 AS hours, count(*)
FROM events GROUP BY 1, 2 ORDER BY 1, 2;

-- CASE, COALESCE and NULLIF
SELECT CASE WHEN whole < 0 THEN 'debt' WHEN whole IS NULL THEN NULL ELSE 'fine' END,
       CASE small WHEN 1 THEN 1.5 WHEN 2 THEN 2 END, sum(coalesce(whole, 100)), count(nullif(pid, 7)),
       sum(greatest(whole, ratio)), sum(CASE WHEN flag THEN share ELSE 0 END)
FROM events GROUP BY 1, 2 ORDER BY 1, 2;

-- conditions
SELECT count(*) FILTER (WHERE whole NOT IN (1, 2, NULL)) AS a, count(*) FILTER (WHERE whole IN (1, 2.0, small)) AS b,
       count(*) FILTER (WHERE single IN (0.25, 0.1)) AS c, count(*) FILTER (WHERE whole BETWEEN SYMMETRIC 3 AND -1) AS d,
       count(*) FILTER (WHERE whole NOT BETWEEN 0 AND 2) AS e, count(*) FILTER (WHERE flag IS NOT TRUE) AS f,
       count(*) FILTER (WHERE whole IS DISTINCT FROM small) AS g, count(*) FILTER (WHERE word ILIKE 'b%') AS h,
       count(*) FILTER (WHERE word NOT LIKE 'a#\%' ESCAPE '#') AS i, count(*) FILTER (WHERE whole > ALL (ARRAY[1, 2])) AS j,
       count(*) FILTER (WHERE word = ANY ('{ant,żółw}')) AS k, count(*) FILTER (WHERE padded = 'a') AS l,
       count(*) FILTER (WHERE whole NOT IN (1, 2) > flag) AS m, count(*) FILTER (WHERE NOT flag OR word = E'a\\b') AS n,
       count(*) FILTER (WHERE word = 'it''s' AND '1') AS o, count(*) FILTER (WHERE big = 3000000000) AS p
FROM events;

-- arithmetic and casts
SELECT sum(whole / 2), sum(whole % 3), sum(-whole * small), sum(digits::int), sum(ratio::int), sum(ratio::numeric(3, 1)),
       sum(round(ratio, 1)), sum(double * 2 - single), sum(flag::int), sum(abs(whole) + length(word)), sum(day - '2023-01-01')
FROM events;

-- text functions
SELECT upper(substring(word FROM 1 FOR 2)) || '-' || trim(padded), whole::varchar(1), count(*)
FROM events GROUP BY 1, 2 ORDER BY 1, 2;

-- deep nesting
SELECT sum(((((((((((double * 2) * 0.5) * 2) * 0.5) * 2) * 0.5) * 2) * 0.5) * 2) * 0.5) + ratio * ratio * ratio / 3)
FROM events;

-- what would fail counts as NULL
SELECT count(*), count(1 / whole), sum(60 / whole), count(word::int), count(whole * 1000000000) FROM events;
SELECT count(*), count(nullif(whole, 0)), sum(60 / nullif(whole, 0)), count(NULL), count(*) FILTER (WHERE abs(whole) < 3) FROM events;

-- groups of k people or fewer are withheld
SELECT c_nationkey, c_acctbal > 9000, count(*) FROM customer GROUP BY 1, 2 ORDER BY 1, 2;
SELECT c_nationkey, c_acctbal > 9000, count(*) FROM customer GROUP BY 1, 2 HAVING count(*) > 5 ORDER BY 1, 2;

-- each row a person
SELECT sex, age / 20 AS band, count(*), count(income), avg(income) FROM census GROUP BY 1, 2 ORDER BY 1, 2;

-- composite keys and odd names
SELECT "{0} %s $1", count(*) FROM "Odd Schema"."lo""ans" GROUP BY 1 ORDER BY 1;

-- a path of two keys
SELECT amount, count(*), sum(amount) FROM "Odd Schema".fines GROUP BY 1 ORDER BY 1;

-- public rows
SELECT * FROM nation ORDER BY n_name;

-- any SQL on public tables
SELECT a.n_regionkey, string_agg(initcap(b.n_name), ', ' ORDER BY b.n_name), to_json(min(a::text))
FROM nation a JOIN nation b USING (n_regionkey) WHERE a.n_name ~ '^[A-C]' GROUP BY 1 ORDER BY 1;

-- aggregates of a large public table
SELECT shelf, count(*), count(DISTINCT item % 7), sum(price), avg(price), min(price) FROM prices GROUP BY 1 ORDER BY 1;

-- a few rows of a large public table
SELECT * FROM prices AS p (id) WHERE id BETWEEN 5 AND 9 ORDER BY codes DESC;

-- the first rows of a large public table
SELECT count(*) FROM (SELECT item FROM prices LIMIT 10) t;

-- only the columns
SELECT * FROM orders o JOIN customer ON c_custkey = o_custkey LIMIT 0;

-- a WHERE that is never true
SELECT true AS "_", o.* FROM orders o WHERE 1 <> 1;

-- a public table grouped by its primary key
SELECT n_nationkey, n_name, (SELECT n_regionkey), count(*) FROM nation GROUP BY n_nationkey ORDER BY 1;

-- whole public rows
SELECT to_json(j)::text, n.to_json::text FROM (region r CROSS JOIN (SELECT 1 AS z) b) j, region n WHERE n.r_name = j.r_name ORDER BY 1;

-- the top of a large public table
SELECT item, price FROM prices ORDER BY shelf DESC, 1 LIMIT 5 OFFSET 2;

-- an aggregate in a subquery that belongs to the public query around it
SELECT (SELECT sum(n_nationkey)) FROM nation WHERE false;

-- an answer joined to part of a public table that is too large to read whole
SELECT item, price, n FROM prices, (SELECT c_nationkey, count(*) AS n FROM customer GROUP BY 1) c
WHERE item = c_nationkey AND prices.item < 9 AND shelf <> 3 AND n > 10 ORDER BY 1;
