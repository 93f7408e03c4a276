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
SELECT count(*) INTO mine FROM orders;

-- 42501 FOR UPDATE
SELECT * FROM nation FOR UPDATE;

-- 42501 COPY to a file
COPY (SELECT 1) TO '/dev/null';

-- 42501 COPY FROM
COPY nation FROM STDIN;

-- 42501 a temporary table
CREATE TEMP TABLE t (x int);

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

-- 0A000 max
SELECT max(c_acctbal) FROM customer;

-- 0A000 distinct values
SELECT count(DISTINCT o_clerk) FROM orders;

-- 0A000 an alias that only looks like the person
SELECT count(DISTINCT pid) FROM (SELECT pid % 7 AS pid FROM events) t;

-- 0A000 sum of distinct values
SELECT sum(DISTINCT o_totalprice) FROM orders;

-- 0A000 a join
SELECT count(*) FROM orders JOIN customer ON c_custkey = o_custkey;

-- 0A000 a second table
SELECT count(*) FROM orders, nation;

-- 0A000 an inner LIMIT
SELECT avg(c_acctbal) FROM (SELECT * FROM customer ORDER BY c_acctbal LIMIT 10) t;

-- 0A000 an inner window
SELECT sum(r) FROM (SELECT rank() OVER (ORDER BY c_acctbal) AS r FROM customer) t;

-- 0A000 an inner function that returns a set
SELECT count(*) FROM (SELECT 1 FROM customer ORDER BY generate_series(1, 3)) t;

-- 0A000 aggregates of each person's aggregates
SELECT avg(n) FROM (SELECT count(*) AS n FROM orders GROUP BY o_custkey) t;

-- 0A000 a subquery in WHERE
SELECT count(*) FROM customer WHERE c_nationkey IN (SELECT n_nationkey FROM nation);

-- 0A000 a release that depends on the query around it
SELECT n_name, (SELECT count(*) FROM customer WHERE c_nationkey = n_nationkey) FROM nation;

-- 0A000 an aggregate hidden in a subquery
SELECT (SELECT count(c_nationkey)) FROM customer GROUP BY c_nationkey;

-- 0A000 ROLLUP
SELECT o_orderstatus, count(*) FROM orders GROUP BY ROLLUP (o_orderstatus);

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
SELECT sum(item) OVER () FROM prices;
