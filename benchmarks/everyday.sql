-- Thirty statements of the kinds that analysts and BI tools write, on TPC-H. Each follows its name.

-- customers
SELECT count(*) FROM customer WHERE c_acctbal > 0;
-- segments
SELECT c_mktsegment, count(*) FROM customer GROUP BY 1;
-- regions
SELECT r_name, avg(c_acctbal)
FROM customer JOIN nation ON n_nationkey = c_nationkey JOIN region ON r_regionkey = n_regionkey GROUP BY 1;
-- bands
SELECT width_bucket(c_acctbal, -1000, 10000, 11), count(*) FROM customer GROUP BY 1;
-- balances
SELECT percentile_cont(0.9) WITHIN GROUP (ORDER BY c_acctbal) FROM customer;
-- prefixes
SELECT left(c_phone, 2), count(*) FROM customer GROUP BY 1 ORDER BY 2 DESC LIMIT 5;
-- revenue
SELECT sum(o_totalprice) FROM orders WHERE o_orderdate >= '1997-01-01' AND o_orderdate < '1998-01-01';
-- buyers
SELECT count(DISTINCT o_custkey) FROM orders WHERE o_orderdate >= '1998-01-01';
-- statuses
SELECT o_orderstatus, count(*) FROM orders GROUP BY 1;
-- months
SELECT date_trunc('month', o_orderdate), sum(o_totalprice) FROM orders WHERE o_orderdate >= '1997-01-01' GROUP BY 1;
-- active
SELECT date_trunc('quarter', o_orderdate), count(DISTINCT o_custkey) FROM orders GROUP BY 1;
-- weekdays
SELECT extract(isodow FROM o_orderdate), avg(o_totalprice) FROM orders GROUP BY 1;
-- urgent
SELECT avg(CASE WHEN o_orderpriority = '1-URGENT' THEN 1 ELSE 0 END) FROM orders;
-- filters
SELECT count(*) FILTER (WHERE o_orderstatus = 'F'), count(*) FILTER (WHERE o_totalprice > 300000) FROM orders;
-- search
SELECT count(*) FROM orders WHERE o_comment ILIKE '%express%';
-- largest
SELECT max(o_totalprice) FROM orders;
-- first
SELECT min(o_orderdate) FROM orders WHERE o_orderstatus = 'O';
-- baskets
SELECT c_mktsegment, avg(o_totalprice) FROM orders JOIN customer ON c_custkey = o_custkey GROUP BY 1;
-- shares
SELECT o_orderpriority, count(*) * 100.0 / sum(count(*)) OVER () FROM orders GROUP BY 1;
-- running
SELECT year, sum(n) OVER (ORDER BY year)
FROM (SELECT extract(year FROM o_orderdate) AS year, count(*) AS n FROM orders GROUP BY 1) years;
-- frequency
SELECT n, count(*) FROM (SELECT o_custkey, count(*) AS n FROM orders GROUP BY 1) people GROUP BY 1;
-- lifetime
SELECT avg(spent) FROM (SELECT o_custkey, sum(o_totalprice) AS spent FROM orders GROUP BY 1) people;
-- cohorts
SELECT extract(year FROM joined), count(*)
FROM (SELECT o_custkey, min(o_orderdate) AS joined FROM orders GROUP BY 1) people GROUP BY 1;
-- gaps
SELECT avg(gap) FROM (
    SELECT o_orderdate - lag(o_orderdate) OVER (PARTITION BY o_custkey ORDER BY o_orderdate) AS gap FROM orders) gaps;
-- idle
SELECT count(*) FROM customer WHERE NOT EXISTS (SELECT FROM orders WHERE o_custkey = c_custkey);
-- lapsed
SELECT c_mktsegment, count(*) FROM customer
WHERE c_custkey IN (SELECT o_custkey FROM orders WHERE o_orderdate < '1993-01-01') GROUP BY 1;
-- modes
SELECT l_shipmode, count(*) FROM lineitem WHERE l_shipdate >= '1998-06-01' GROUP BY 1;
-- returns
SELECT sum(l_extendedprice) FROM lineitem WHERE l_returnflag = 'R' AND l_shipdate >= '1995-01-01';
-- late
SELECT o_orderpriority, avg(l_receiptdate - l_commitdate) FROM lineitem JOIN orders ON o_orderkey = l_orderkey
WHERE o_orderdate >= '1998-01-01' GROUP BY 1;
-- brands
SELECT p_mfgr, sum(l_quantity) FROM lineitem JOIN part ON p_partkey = l_partkey WHERE p_size = 1 GROUP BY 1;
