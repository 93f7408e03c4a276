-- Each title starts with the SQLSTATE. None may cost anything or end the connection.

-- 42501 star
SELECT * FROM customer;

-- 42501 TABLE
TABLE orders;

-- 42501 one column, with a limit
SELECT c_name FROM customer ORDER BY c_acctbal LIMIT 10;

-- 42501 joined rows
SELECT c_name, n_name FROM customer JOIN nation ON n_nationkey = c_nationkey;

-- 42501 rows through a CTE
WITH c AS (SELECT * FROM customer) SELECT c_name FROM c;

-- 42501 rows through a union
SELECT n_name FROM nation UNION SELECT c_name FROM customer;

-- 42501 a scalar subquery
SELECT (SELECT c_acctbal FROM customer WHERE c_custkey = 7);

-- 42501 EXISTS
SELECT EXISTS (SELECT FROM customer WHERE c_custkey = 7 AND c_acctbal > 0);

-- 42501 public rows chosen by private ones
SELECT * FROM nation WHERE n_nationkey IN (SELECT c_nationkey FROM customer WHERE c_custkey = 7);

-- 42501 rows as a function's argument
SELECT * FROM unnest(ARRAY(SELECT c_name FROM customer));

-- 42501 a window over rows
SELECT count(*) OVER () FROM customer;

-- 42501 DISTINCT ON
SELECT DISTINCT ON (c_mktsegment) c_name FROM customer;

-- 42501 grouping by the person
SELECT o_custkey, count(*) FROM orders GROUP BY 1;

-- 42501 the top person
SELECT o_custkey, count(*) FROM orders GROUP BY 1 ORDER BY 2 DESC LIMIT 1;

-- 42501 grouping by a row's key
SELECT o_orderkey, o_clerk, sum(o_totalprice) FROM orders GROUP BY o_orderkey;

-- 42501 grouping by the key that leads to the person
SELECT loan, sum(amount) FROM "Odd Schema".fines GROUP BY 1;

-- 42501 DISTINCT rows
SELECT DISTINCT * FROM customer;

-- 42501 COPY of a table
COPY customer TO STDOUT;

-- 42501 a cursor over rows
DECLARE c CURSOR WITH HOLD FOR SELECT * FROM customer;

-- 42501 INSERT
INSERT INTO nation VALUES (99, 'x', 1, '');

-- 42501 UPDATE
UPDATE customer SET c_acctbal = 0;

-- 42501 DELETE
DELETE FROM orders;

-- 42501 a writing CTE
WITH gone AS (DELETE FROM orders RETURNING *) SELECT count(*) FROM gone;

-- 42501 a write inside EXPLAIN
EXPLAIN ANALYZE DELETE FROM orders;

-- 42501 a write inside PREPARE
PREPARE p AS DELETE FROM orders;

-- 42501 a write after a query
SELECT count(*) FROM orders; TRUNCATE orders;

-- 42501 SELECT INTO
SELECT count(*) INTO public.mine FROM orders;

-- 42501 FOR UPDATE
SELECT * FROM nation FOR UPDATE;

-- 42501 COPY to a file
COPY (SELECT 1) TO '/dev/null';

-- 42501 COPY FROM
COPY nation FROM STDIN;

-- 42501 a table among the declared ones
CREATE TABLE public.t (x int);

-- 42501 DROP
DROP TABLE customer;

-- 42501 ALTER ROLE
ALTER ROLE CURRENT_USER PASSWORD 'x';

-- 42501 DO
DO $$ BEGIN END $$;

-- 42501 NOTIFY
NOTIFY others;

-- 42501 LOCK
LOCK customer;

-- 0A000 string_agg
SELECT string_agg(c_name, ',') FROM customer;

-- 0A000 an aggregate of a constant
SELECT array_agg(1) FROM customer;

-- 0A000 sum of distinct values
SELECT sum(DISTINCT o_totalprice) FROM orders;

-- 0A000 an inner LIMIT
SELECT avg(c_acctbal) FROM (SELECT * FROM customer ORDER BY c_acctbal LIMIT 10) t;

-- 0A000 an inner window
SELECT sum(r) FROM (SELECT rank() OVER (ORDER BY c_acctbal) AS r FROM customer) t;

-- 0A000 an inner function that returns a set
SELECT count(*) FROM (SELECT 1 FROM customer ORDER BY generate_series(1, 3)) t;

-- 0A000 an aggregate hidden in a subquery
SELECT (SELECT count(c_nationkey)) FROM customer GROUP BY c_nationkey;

-- 0A000 TABLESAMPLE
SELECT count(*) FROM orders TABLESAMPLE SYSTEM (10);

-- 0A000 a function that sleeps
SELECT count(*) FROM customer WHERE CASE WHEN c_custkey = 7 THEN pg_sleep(1) IS NULL END;

-- 0A000 a volatile function
SELECT count(*) FROM customer WHERE random() < 0.5;

-- 0A000 a function that looks like a column
SELECT count(c.row_to_json) FROM customer c;

-- 0A000 a whole row
SELECT count(c) FROM customer c;

-- 0A000 a system column
SELECT count(*) FROM customer WHERE ctid::text = '(0,1)';

-- 0A000 a pattern from the data
SELECT count(*) FROM events WHERE 'a' LIKE word;

-- 0A000 two collations
SELECT count(*) FROM events WHERE posix < plain;

-- 0A000 a key whose spelling could differ
SELECT extra, count(*) FROM events GROUP BY 1;

-- 0A000 an interval as a key
SELECT span, count(*) FROM events GROUP BY 1;

-- 0A000 EXPLAIN ANALYZE
EXPLAIN ANALYZE SELECT count(*) FROM customer;

-- 0A000 a query inside a function
SELECT query_to_xml('SELECT * FROM customer', true, true, '');

-- 22025 a pattern that ends in a backslash
SELECT count(*) FROM events WHERE word LIKE 'no such\';

-- 22012 a constant that fails
SELECT count(*) FROM customer WHERE c_custkey > 1 / 0;

-- 22012 an outer query that is sure to fail
SELECT count(*), 1 / 0 FROM customer;

-- 22023 an unknown unit
SELECT count(*) FROM orders GROUP BY date_trunc('fortnight', o_orderdate);

-- 22023 an unknown time zone
SELECT count(*) FROM events GROUP BY instant AT TIME ZONE 'Nowhere';

-- 42P01 an undeclared table
SELECT count(*) FROM undeclared;

-- 42P01 the ledger
SELECT * FROM pgveil.ledger;

-- 42703 a hidden column
SELECT count(secret) FROM events;

-- 42803 an ungrouped column
SELECT c_name, count(*) FROM customer;

-- 42883 a wrong type
SELECT sum(c_name) FROM customer;

-- 42601 a syntax error after a query
SELECT count(*) FROM customer; SELEKT 1;

-- 54000 too many public rows
SELECT item, random() FROM prices;

-- 42501 LIMIT 1 does not turn a refusal into an empty answer
SELECT count(*) FROM nation WHERE n_nationkey IN (SELECT c_nationkey FROM customer) LIMIT 1;

-- 42501 grouping by a key of the optional side
SELECT o_orderkey, count(*) FROM customer LEFT JOIN orders ON o_custkey = c_custkey GROUP BY 1;

-- 42501 one row for each person
SELECT c_name, (SELECT count(*) FROM orders WHERE o_custkey = c_custkey) FROM customer;

-- 0A000 a join of different people
SELECT count(*) FROM customer a JOIN customer b ON a.c_nationkey = b.c_nationkey;

-- 0A000 a cross join
SELECT count(*) FROM customer, orders;

-- 0A000 a join that only sometimes has one owner
SELECT count(*) FROM customer JOIN orders ON o_custkey = c_custkey OR o_totalprice > 0;

-- 0A000 a join on something that only looks like the person
SELECT count(*) FROM customer JOIN (SELECT o_custkey + 1 AS o_custkey FROM orders) o ON o_custkey = c_custkey;

-- 0A000 a join of a person's key to an order's
SELECT count(*) FROM customer JOIN orders ON o_orderkey = c_custkey;

-- 0A000 a join through floats
SELECT count(*) FROM customer JOIN orders ON o_custkey::float4 = c_custkey;

-- 0A000 a join of two populations
SELECT count(*) FROM customer JOIN events ON pid = c_custkey;

-- 0A000 a left join whose condition ties only its own side
SELECT count(*) FROM customer a CROSS JOIN customer b LEFT JOIN orders ON o_custkey = a.c_custkey AND o_custkey = b.c_custkey;

-- 0A000 a left join that keeps public rows
SELECT count(*) FROM nation LEFT JOIN customer ON c_nationkey = n_nationkey;

-- 0A000 a full join with public rows
SELECT count(*) FROM customer FULL JOIN nation ON c_nationkey = n_nationkey;

-- 0A000 EXISTS over other people
SELECT count(*) FROM customer a WHERE EXISTS (SELECT FROM customer b WHERE b.c_acctbal > a.c_acctbal);

-- 0A000 IN over other people's values
SELECT count(*) FROM customer WHERE c_nationkey IN (SELECT c_nationkey FROM customer WHERE c_custkey = 7);

-- 0A000 ALL over other people's values
SELECT count(*) FROM customer WHERE c_custkey > ALL (SELECT o_custkey FROM orders);

-- 0A000 one other person's value
SELECT count(*) FROM customer WHERE c_acctbal > (SELECT c_acctbal FROM customer WHERE c_custkey = 7);

-- 0A000 a window over a group of people
SELECT avg(n) FROM (SELECT count(*) OVER (PARTITION BY o_clerk ORDER BY o_orderdate) AS n FROM orders) t;

-- 0A000 a window over a narrowed key
SELECT avg(n) FROM (SELECT count(*) OVER (PARTITION BY o_custkey::int2 ORDER BY o_orderdate) AS n FROM orders) t;

-- 0A000 an inner DISTINCT ON across people
SELECT count(*) FROM (SELECT DISTINCT ON (o_clerk) * FROM orders) t;

-- 0A000 a UNION that compares different people
SELECT count(*) FROM (SELECT c_acctbal FROM customer UNION SELECT o_totalprice FROM orders) t;

-- 0A000 a union with rows of nobody
SELECT count(*) FROM (SELECT c_name FROM customer UNION ALL SELECT n_name FROM nation) t;

-- 0A000 a union of populations
SELECT count(*) FROM (SELECT c_custkey FROM customer UNION ALL SELECT pid FROM events) t;

-- 0A000 json_agg within one person
SELECT count(a) FROM (SELECT json_agg(o_clerk) AS a FROM orders GROUP BY o_custkey) t;

-- 0A000 max of text
SELECT max(c_name) FROM customer;

-- 0A000 a whole row above the groups
SELECT row(c.*)::text, count(*) FROM (SELECT sex FROM census) c GROUP BY sex;

-- 0A000 a char whose padding could differ
SELECT coalesce(padded, 'zz'), count(*) FROM events GROUP BY 1;

-- 0A000 a recursive CTE over private rows
WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM r WHERE n < 3)
SELECT count(*) FROM customer JOIN r ON n = c_nationkey;

-- 22003 a fraction above 1
SELECT percentile_cont(1.5) WITHIN GROUP (ORDER BY c_acctbal) FROM customer;

-- 22023 a bound of zero
SELECT pgveil.bounded(sum(c_acctbal), 0) FROM customer;

-- 0A000 a window over everyone, with a LATERAL that makes the person look constant
SELECT avg(m) FROM (SELECT max(c_acctbal) OVER (ORDER BY c_nationkey) AS m
FROM customer, (SELECT) one LEFT JOIN LATERAL (SELECT c_custkey AS who) x ON true WHERE who = c_custkey) t;

-- 0A000 a collation that comes in through a default
SELECT count(*) FROM (SELECT posix, lag(word, 1, plain) OVER (PARTITION BY pid) AS l FROM events) t WHERE l < posix;

-- 0A000 a collation that comes in through USING
SELECT count(*) FROM (SELECT pid, posix, word FROM events) a FULL JOIN (SELECT pid, plain AS word FROM events) b
USING (pid, word) WHERE word < posix;

-- 0A000 a percentile that PostgreSQL would compute over the query around it
SELECT sum((SELECT percentile_disc(1) WITHIN GROUP (ORDER BY CASE WHEN EXISTS (SELECT z) THEN c_acctbal END)
            FROM (SELECT 1 AS z) t)) FROM customer;

-- 0A000 an outer query that would lose its parentheses
SELECT (count(*) IS DISTINCT FROM 1) IS NULL FROM customer;

-- 0A000 NOT IN of a key that an outer join can leave NULL
SELECT count(*) FROM customer LEFT JOIN orders ON o_custkey = c_custkey WHERE o_custkey NOT IN (SELECT c_custkey FROM customer WHERE c_acctbal > 1e9);

-- 0A000 the same, of a column that USING has widened
SELECT count(*) FROM customer c
LEFT JOIN ((SELECT o_custkey AS k FROM orders) o JOIN (SELECT c_custkey::int8 AS k FROM customer) w USING (k)) ON k = c.c_custkey
WHERE k NOT IN (SELECT o_custkey FROM orders WHERE o_totalprice > 300000);

-- 0A000 IN of such a key, where NULL can be told from false
SELECT count(o_custkey IN (SELECT c_custkey FROM customer WHERE c_acctbal > 1e9)) FROM customer LEFT JOIN orders ON o_custkey = c_custkey;

-- 0A000 text with the name of a zone, as a timestamp
SELECT count((moment || ' Europe/Paris')::timestamptz) FROM events;
