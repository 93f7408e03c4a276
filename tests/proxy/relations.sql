-- Joins, subqueries and windows below a release. As in answered.sql, each equals PostgreSQL's answer.

-- a join along the path
SELECT c_mktsegment, count(*), count(DISTINCT c_custkey) FROM orders JOIN customer ON c_custkey = o_custkey GROUP BY 1 ORDER BY 1;

-- a comma join to public tables
SELECT r_name, avg(c_acctbal) FROM customer, nation, region WHERE c_nationkey = n_nationkey AND n_regionkey = r_regionkey GROUP BY 1 ORDER BY 1;

-- a cross join to a public table
SELECT r_name, count(*) FROM customer, region GROUP BY 1 ORDER BY 1;

-- left joins as BI tools write them
SELECT nation.n_name AS "nation.name", coalesce(sum(orders.o_totalprice), 0), count(nation.n_nationkey) FROM public.orders AS orders
LEFT JOIN public.customer AS customer ON orders.o_custkey = customer.c_custkey
LEFT JOIN public.nation AS nation ON customer.c_nationkey = nation.n_nationkey AND n_regionkey > 0 GROUP BY 1 ORDER BY 1;

-- people without a match
SELECT count(*), count(o_orderkey), count(*) FILTER (WHERE o_orderkey IS NULL) FROM customer LEFT JOIN orders ON c_custkey = o_custkey;

-- a right join
SELECT o_orderstatus, count(*) FROM orders RIGHT JOIN customer ON c_custkey = o_custkey AND o_totalprice > 200000 GROUP BY 1 ORDER BY 1;

-- a constant on the optional side
SELECT flag, count(*) FROM customer LEFT JOIN (SELECT DISTINCT o_custkey, 1 AS flag FROM orders) o ON o_custkey = c_custkey GROUP BY 1 ORDER BY 1;

-- a full join of per-person totals
SELECT count(*), count(f.n), count(p.n), count(DISTINCT o_custkey)
FROM (SELECT o_custkey, count(*) AS n FROM orders WHERE o_totalprice > 350000 GROUP BY 1) f
FULL JOIN (SELECT o_custkey, count(*) AS n FROM orders WHERE o_orderstatus = 'P' GROUP BY 1) p USING (o_custkey);

-- USING and NATURAL on composite keys
SELECT region, count(*) FROM "Odd Schema"."Members" JOIN "Odd Schema"."lo""ans" USING (region, number)
NATURAL JOIN (SELECT loan AS id, amount FROM "Odd Schema".fines) f GROUP BY 1 ORDER BY 1;

-- a self-join on a key that is not the person
SELECT count(*) FROM lineitem a JOIN lineitem b ON a.l_orderkey = b.l_orderkey AND a.l_linenumber < b.l_linenumber;

-- a funnel
SELECT count(DISTINCT a.pid), count(DISTINCT b.pid), count(*) FROM events a
LEFT JOIN events b ON b.pid = a.pid AND b.word = 'Bee' AND b.moment > a.moment WHERE a.word = 'ant';

-- the average of each person's total
SELECT avg(total), avg(n) FROM (SELECT sum(o_totalprice) AS total, count(*) AS n FROM orders GROUP BY o_custkey) t;

-- the average of each order's total
SELECT avg(total) FROM (SELECT l_orderkey, sum(l_quantity) AS total FROM lineitem GROUP BY 1 HAVING count(*) > 2) t;

-- exact aggregates within a person
SELECT avg(a), avg(b), avg(c), avg(d), avg(e::int), count(*) FILTER (WHERE f = 'żółw'), avg(g), avg(h)
FROM (SELECT sum(double) a, avg(single) b, count(DISTINCT word) c, stddev(ratio) d, bool_and(whole < 6) e, max(word) f,
             percentile_cont(0.5) WITHIN GROUP (ORDER BY whole) g, sum(whole) FILTER (WHERE flag) h
      FROM events GROUP BY pid) t;

-- columns that the person's key fixes
SELECT c_mktsegment, avg(n) FROM (SELECT c_mktsegment, count(o_orderkey) AS n FROM customer
LEFT JOIN orders ON o_custkey = c_custkey GROUP BY c_custkey) t GROUP BY 1 ORDER BY 1;

-- retention by cohort
WITH firsts AS (SELECT o_custkey, date_trunc('year', min(o_orderdate)) AS cohort FROM orders GROUP BY 1)
SELECT cohort, extract(year FROM o_orderdate) - extract(year FROM cohort) AS age, count(DISTINCT o_custkey)
FROM orders JOIN firsts USING (o_custkey) WHERE cohort < '1994-01-01' GROUP BY 1, 2 ORDER BY 1, 2;

-- each person's latest row
SELECT o_orderpriority, count(*) FROM (SELECT DISTINCT ON (o_custkey) * FROM orders ORDER BY o_custkey, o_orderdate DESC, o_orderkey) t
GROUP BY 1 ORDER BY 1;

-- windows within a person
SELECT n, avg(gap), avg(running), avg(share) FROM (
    SELECT row_number() OVER w AS n, o_orderdate - lag(o_orderdate) OVER w AS gap,
           sum(o_totalprice) OVER (w ROWS BETWEEN 2 PRECEDING AND CURRENT ROW) AS running,
           o_totalprice / sum(o_totalprice) OVER (PARTITION BY o_custkey) AS share
    FROM orders WINDOW w AS (PARTITION BY o_custkey ORDER BY o_orderdate, o_orderkey)) t
WHERE n <= 4 GROUP BY 1 ORDER BY 1;

-- two windows over rows without a key
SELECT sum(a), sum(b), sum(r) FROM (SELECT row_number() OVER (PARTITION BY pid ORDER BY day) a,
ntile(2) OVER (PARTITION BY pid ORDER BY word) b, rank() OVER (PARTITION BY pid ORDER BY small) r FROM events) t;

-- a window over one person's groups
SELECT o_orderstatus, count(*) FROM (SELECT o_orderstatus, rank() OVER (PARTITION BY o_custkey ORDER BY count(*) DESC) AS place
FROM orders GROUP BY o_custkey, o_orderstatus) t WHERE place = 1 AND o_orderstatus <> 'P' GROUP BY 1 ORDER BY 1;

-- EXISTS and NOT EXISTS
SELECT EXISTS (SELECT 1 FROM orders WHERE o_custkey = c_custkey AND o_orderstatus = 'P'), count(*) FROM customer
WHERE NOT EXISTS (SELECT * FROM orders JOIN lineitem ON l_orderkey = o_orderkey WHERE o_custkey = c_custkey AND l_extendedprice > 90000)
GROUP BY 1 ORDER BY 1;

-- IN and NOT IN over the person's own rows
SELECT count(*) FROM customer WHERE c_custkey IN (SELECT o_custkey FROM orders GROUP BY 1 HAVING count(*) > 10)
AND c_custkey NOT IN (SELECT o_custkey FROM orders WHERE o_orderstatus = 'P');

-- IN, ANY and ALL over public rows and one's own
SELECT count(*) FILTER (WHERE c_nationkey IN (SELECT n_nationkey FROM nation WHERE n_regionkey = 1)),
       count(*) FILTER (WHERE c_nationkey NOT IN (SELECT nullif(n_nationkey, 3) FROM nation WHERE n_regionkey = 1)),
       count(*) FILTER (WHERE c_acctbal < ALL (SELECT o_totalprice FROM orders WHERE o_custkey = c_custkey)),
       count(*) FILTER (WHERE 'P' = ANY (SELECT o_orderstatus FROM orders WHERE o_custkey = c_custkey))
FROM customer;

-- correlated scalar subqueries
SELECT (SELECT r_name FROM nation JOIN region ON r_regionkey = n_regionkey WHERE n_nationkey = c_nationkey) AS region,
       avg((SELECT count(*) FROM orders WHERE o_custkey = c_custkey)),
       avg((SELECT o_totalprice FROM orders WHERE o_custkey = c_custkey ORDER BY o_orderdate, o_orderkey LIMIT 1))
FROM customer GROUP BY 1 ORDER BY 1;

-- a scalar subquery with two rows counts as NULL
SELECT count((SELECT o_orderkey FROM orders WHERE o_custkey = c_custkey AND o_orderstatus = 'P')) FROM customer;
SELECT count(*) FROM (SELECT FROM orders WHERE o_orderstatus = 'P' GROUP BY o_custkey HAVING count(*) = 1) t;

-- LATERAL
SELECT c_mktsegment, count(*), avg(o_totalprice) FROM customer LEFT JOIN LATERAL (
    SELECT o_totalprice FROM orders WHERE o_custkey = c_custkey ORDER BY 1 DESC LIMIT 2) top ON true GROUP BY 1 ORDER BY 1;

-- UNION ALL
SELECT kind, count(*), sum(amount) FROM (
    SELECT 'balance' AS kind, c_acctbal AS amount FROM customer UNION ALL SELECT 'order', o_totalprice FROM orders
    UNION ALL SELECT NULL, 1 FROM lineitem) t GROUP BY 1 ORDER BY 1;

-- UNION ALL of rows that are people
SELECT count(*), sum(age) FROM (SELECT age FROM census UNION ALL SELECT sex FROM census) t;

-- EXCEPT and UNION on the person
SELECT count(*) FROM (SELECT c_custkey FROM customer EXCEPT SELECT o_custkey FROM orders
                      UNION SELECT o_custkey FROM orders WHERE o_orderstatus = 'P') t;

-- a release that uses an earlier one
SELECT c_mktsegment, count(*) FROM customer WHERE c_acctbal > (SELECT round(avg(c_acctbal), -2) FROM customer) GROUP BY 1 ORDER BY 1;

-- a top-N join
SELECT CASE WHEN top.p IS NOT NULL THEN o_orderpriority ELSE 'Others' END, count(*) FROM orders
LEFT JOIN (SELECT o_orderpriority AS p, count(*) AS n FROM orders GROUP BY 1 ORDER BY n DESC LIMIT 2) top ON o_orderpriority = p
GROUP BY 1 ORDER BY 1;

-- one answer, used above and below
WITH moods AS (SELECT mood, count(*) AS n FROM events WHERE whole > 0 GROUP BY 1)
SELECT mood, count(*), (SELECT max(n) FROM moods) FROM events WHERE mood IN (SELECT mood FROM moods WHERE mood > 'sad') GROUP BY 1 ORDER BY 1;

-- VALUES and functions as public rows
SELECT band, step, count(*) FROM customer JOIN (VALUES ('low', -1000, 3000), ('high', 3000, 10000)) v (band, a, b)
ON c_acctbal >= a AND c_acctbal < b JOIN generate_series(0, 20, 10) step ON c_nationkey >= step GROUP BY 1, 2 ORDER BY 1, 2;

-- a public subquery that only the stage can run
SELECT count(*) FROM customer WHERE c_nationkey IN (SELECT n_nationkey FROM nation WHERE regexp_replace(n_name, '(?=[AEIOU])\w', '', 'g') LIKE 'R%');

-- distinct values, counted as groups
SELECT count(*) FROM (SELECT DISTINCT c_nationkey FROM customer) t;

-- IN with NULL beside the person
SELECT (pid, small) IN (SELECT pid, whole FROM events WHERE word = 'ant' AND day > '2024-01-05'), count(*) FROM events GROUP BY 1 ORDER BY 1;

-- IN with a key that an outer join left NULL
SELECT (o_orderkey IN (SELECT l_orderkey FROM lineitem WHERE l_quantity > 49)) IS TRUE, o_orderkey IS NULL, count(*)
FROM customer LEFT JOIN orders ON o_custkey = c_custkey GROUP BY 1, 2 ORDER BY 1, 2;

-- a collation that the stage computed
SELECT count(*) FROM events WHERE word < (SELECT 'B' COLLATE "und-x-icu");

-- keys of different widths still name the person
WITH wide AS (SELECT o_custkey::int8 AS c_custkey FROM orders WHERE o_orderstatus = 'P')
SELECT (SELECT count(*) FROM (SELECT c_custkey FROM customer FULL JOIN wide USING (c_custkey) GROUP BY 1) t),
       (SELECT count(*) FROM (SELECT c_custkey FROM (SELECT c_custkey FROM customer JOIN wide USING (c_custkey)) s GROUP BY 1) t),
       (SELECT count(*) FROM (SELECT DISTINCT coalesce(w.c_custkey, c.c_custkey) FROM customer c FULL JOIN wide w ON c.c_custkey = w.c_custkey) t);

-- an earlier answer's key keeps its length
SELECT p, count(*) FROM events JOIN (SELECT padded AS p FROM events GROUP BY 1) t ON p = padded GROUP BY 1 ORDER BY 1;

-- an aggregate of a subquery that stands alone
SELECT sum(m) FROM (SELECT min((SELECT max(n_regionkey) FROM nation)) AS m FROM orders GROUP BY o_custkey) t;

-- NOT IN of a key that an outer join can leave NULL, once the NULLs are settled
SELECT count(*) FILTER (WHERE o_orderkey IS NOT NULL AND o_orderkey NOT IN (SELECT l_orderkey FROM lineitem WHERE l_quantity > 40)),
       count(*) FILTER (WHERE o_custkey IS NULL OR o_custkey NOT IN (SELECT c_custkey FROM customer WHERE c_acctbal > 1e9)),
       sum(CASE WHEN o_custkey IN (SELECT c_custkey FROM customer WHERE c_acctbal > 0) THEN 1 ELSE 0 END)
FROM customer LEFT JOIN orders ON o_custkey = c_custkey;

-- a column that USING has widened is NULL after an outer join
SELECT count(*), count(k) FROM customer c
LEFT JOIN ((SELECT o_custkey AS k FROM orders) o JOIN (SELECT c_custkey::int8 AS k FROM customer) w USING (k)) ON k = c.c_custkey
WHERE k IS NULL OR k NOT IN (SELECT o_custkey FROM orders WHERE o_totalprice > 300000);

-- text in the usual spellings of dates and numbers
SELECT count(*) FILTER (WHERE to_char(day, 'MM/DD/YYYY')::date = day), count(*) FILTER (WHERE to_char(day, 'YYYYMMDD')::date = day),
       count(*) FILTER (WHERE to_char(moment, 'Dy, DD Mon YY HH12:MI AM "EST"')::timestamptz > instant),
       count((digits::char(300))::int), count((digits || 'e100')::numeric) FILTER (WHERE digits = '3'), count(digits::float4)
FROM events WHERE digits <> ' -7 ';

-- powers of numerics are exact
SELECT count(*) FROM events WHERE (big + 1000003)::numeric ^ 2 = (big + 1000003)::numeric * (big + 1000003);
