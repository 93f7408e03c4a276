-- Aggregates beyond counts, sums and means. As in answered.sql, each equals PostgreSQL's answer.

-- distinct values
SELECT count(DISTINCT o_clerk), count(DISTINCT o_orderdate), count(DISTINCT o_custkey % 7) FROM orders;

-- distinct values by group
SELECT small, count(DISTINCT word), count(DISTINCT ratio) FILTER (WHERE flag), count(DISTINCT mood), count(*) FROM events GROUP BY 1 ORDER BY 1;

-- distinct values with one row each
SELECT c_mktsegment, count(DISTINCT c_nationkey) FROM customer GROUP BY 1 ORDER BY 1;

-- spreads
SELECT c_mktsegment, variance(c_acctbal), stddev(c_acctbal), var_pop(c_nationkey), stddev_pop(c_acctbal::float8) FROM customer GROUP BY 1 ORDER BY 1;

-- a small spread far from zero
SELECT stddev(extract(year FROM o_orderdate) + 1000000) FROM orders;

-- pairs
SELECT corr(l_extendedprice, l_quantity), covar_pop(l_extendedprice, l_quantity), covar_samp(l_extendedprice, l_quantity),
       regr_slope(l_extendedprice, l_quantity), regr_r2(l_extendedprice, l_quantity), regr_sxx(l_extendedprice, l_quantity),
       regr_syy(l_extendedprice, l_quantity), regr_sxy(l_extendedprice, l_quantity) FROM lineitem;

-- pairs with NULLs
SELECT regr_count(y, small), regr_avgx(y, small), regr_avgy(y, small), regr_intercept(y, small), regr_slope(y, small)
FROM (SELECT small, whole + 2 * small + 50 AS y FROM events) t;

-- a slope over a constant is NULL
SELECT regr_slope(age, 5), corr(age, 5), variance(income) FILTER (WHERE false) FROM census;

-- booleans
SELECT small, bool_or(small = 1), bool_and(flag), every(small < 3), bool_or(flag) FILTER (WHERE false) FROM events GROUP BY 1 ORDER BY 1;

-- extremes of a few constants
SELECT o_orderstatus, count(DISTINCT o_custkey) + max(CASE WHEN o_custkey IS NULL THEN 1 ELSE 0 END),
       min(CASE WHEN o_orderstatus = 'F' THEN -1.5 WHEN o_totalprice > 0 THEN 7 END), max((o_totalprice > 9)::int)
FROM orders GROUP BY 1 ORDER BY 1;

-- quantiles of small whole numbers and of dates
SELECT sex, min(age), max(age), percentile_disc(ARRAY[0.1, 0.5, 0.9]) WITHIN GROUP (ORDER BY age),
       percentile_cont(0.25) WITHIN GROUP (ORDER BY age DESC), percentile_disc(0.3) WITHIN GROUP (ORDER BY -age DESC)
FROM census GROUP BY 1 ORDER BY 1;

-- extremes of dates
SELECT min(o_orderdate), max(o_orderdate), percentile_disc('{0.5}'::float8[]) WITHIN GROUP (ORDER BY o_orderdate) FROM orders;

-- a median between two values
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY sex), max(income) FILTER (WHERE false) FROM census;

-- the mode
SELECT mode() WITHIN GROUP (ORDER BY o_orderpriority) FROM orders;

-- modes by group
SELECT nullif(o_orderstatus, 'F'), mode() WITHIN GROUP (ORDER BY o_orderpriority), count(*),
       mode() WITHIN GROUP (ORDER BY o_totalprice > 100000) FROM orders GROUP BY 1 ORDER BY 1;

-- ROLLUP
SELECT o_orderstatus, o_orderpriority, GROUPING(o_orderstatus, o_orderpriority), count(*), avg(o_totalprice)
FROM orders GROUP BY ROLLUP (1, 2) ORDER BY 1, 2;

-- CUBE beside a plain key
SELECT flag, mood, small > 2, count(*) FROM events GROUP BY flag, CUBE (mood, small > 2)
HAVING GROUPING(mood) = 0 OR flag ORDER BY 1, 2, 3, GROUPING(mood, small > 2);

-- GROUPING SETS
SELECT c_mktsegment, c_nationkey, count(DISTINCT c_custkey) FROM customer GROUP BY GROUPING SETS ((1), (c_nationkey), ()) ORDER BY 1, 2;

-- stated bounds clamp each person's total
SELECT pgveil.bounded(sum(o_totalprice), 1e6) AS s, pgveil.bounded(count(*), 10) AS n, count(*) FROM orders;
SELECT sum(least(s, 1e6)) AS s, sum(least(n, 10))::int8 AS n, sum(n)::int8 AS count
FROM (SELECT sum(o_totalprice) AS s, count(*) AS n FROM orders GROUP BY o_custkey) t;

-- a stated bound clamps one value
SELECT pgveil.bounded(avg(age), 50) AS a, pgveil.bounded(percentile_disc(0.5) WITHIN GROUP (ORDER BY age), 1) AS m FROM census;
SELECT avg(least(age, 50)) AS a, percentile_disc(0.5) WITHIN GROUP (ORDER BY age) AS m FROM census;

-- stated bounds that nobody reaches
SELECT o_orderstatus, pgveil.bounded(avg(o_totalprice), 1e7, 50) AS a, pgveil.bounded(count(DISTINCT o_clerk), 40) AS d FROM orders GROUP BY 1 ORDER BY 1;
SELECT o_orderstatus, avg(o_totalprice) AS a, count(DISTINCT o_clerk) AS d FROM orders GROUP BY 1 ORDER BY 1;

-- a vector is scaled as a whole
SELECT v[1] AS a, v[2] AS b FROM (SELECT pgveil.vector_sum(ARRAY[whole, double], 10) AS v FROM events) t;
SELECT sum(a * least(1, 10 / sqrt(a * a + b * b))) AS a, sum(b * least(1, 10 / sqrt(a * a + b * b))) AS b
FROM (SELECT sum(whole) AS a, sum(double) AS b FROM events GROUP BY pid) t;

-- aggregates of a group's own key
SELECT min(day), max(day), count(DISTINCT day), mode() WITHIN GROUP (ORDER BY day), max(extract(year FROM day)),
       percentile_disc(0.3) WITHIN GROUP (ORDER BY day), count(day)
FROM events GROUP BY day HAVING max(day) IS DISTINCT FROM '2024-01-01' ORDER BY min(day);

-- aggregates of keys keep PostgreSQL's types
SELECT max(digits), min(padded), max(mood), avg(share), min(share), sum(DISTINCT share), bool_or(flag), every(NOT flag),
       percentile_cont(ARRAY[0, 0.5]) WITHIN GROUP (ORDER BY share), min('x'::text)
FROM events GROUP BY digits, padded, mood, share, flag ORDER BY digits, padded, mood, share, flag;

-- aggregates of tests of a key
SELECT count(DISTINCT NOT flag), bool_or(flag IS NULL), every(flag IS TRUE), bool_and(flag IN (true, false)), count(*)
FROM events GROUP BY flag ORDER BY flag;

-- aggregates of what the keys fix
SELECT n_nationkey, max(n_name), min(n_name || '!'), avg(n_regionkey), count(*)
FROM customer JOIN nation ON c_nationkey = n_nationkey GROUP BY 1 ORDER BY max(n_name);

-- aggregates of a key that is an expression
SELECT max(date_trunc('hour', moment) + interval '1 second'), min(upper(word)) FROM events
GROUP BY date_trunc('hour', moment), upper(word) ORDER BY 1, 2;

-- aggregates of a key, with FILTER
SELECT max(word) FILTER (WHERE flag), count(DISTINCT word) FILTER (WHERE word > 'b'), min(word) FILTER (WHERE small > 9)
FROM events GROUP BY word ORDER BY word;

-- aggregates of a key that some grouping sets lack
SELECT small, avg(small), count(DISTINCT small) FROM events GROUP BY ROLLUP (small) ORDER BY 1, 2;

-- sums and averages of intervals
SELECT small, extract(epoch FROM sum(span)), extract(epoch FROM avg(moment - day)), extract(epoch FROM avg(moment::time)),
       extract(epoch FROM sum(-span) FILTER (WHERE flag)), pg_typeof(avg(span))::text
FROM events GROUP BY 1 ORDER BY 1;

-- an average age has years, and a sum of ages does not overflow
SELECT extract(year FROM avg(age('2050-03-01', o_orderdate))), extract(year FROM sum(age('2050-03-01', o_orderdate))) > 500000 FROM orders;

-- sums and averages of one person's intervals, to the letter
SELECT count(*), sum(length(total::text)), sum(length(mean::text)), sum(ascii(md5(total || ' ' || mean)))
FROM (SELECT pid, sum(age(moment, day - 400) + span * 1.000001) AS total, avg(moment - day) FILTER (WHERE flag) AS mean
      FROM events GROUP BY pid) t;

-- a running sum of one person's intervals
SELECT count(*) FROM (SELECT sum(span) OVER (PARTITION BY pid ORDER BY moment) AS so_far FROM events) t WHERE so_far > '10 days';

-- each group's spread is measured about its own centre
SELECT small, flag, stddev(coalesce(small, 9) * 1e4 + whole), corr(whole + coalesce(small, 9) * 1e4, whole + double)
FROM events GROUP BY ROLLUP (1, 2) HAVING GROUPING(small) = 0 ORDER BY 1, 2, 3;
