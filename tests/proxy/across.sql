-- On schemas/across.sql. Those marked `exact` need every group, and so are refused unless noise is negligible.

-- above their group's average
SELECT count(*) FROM members m WHERE age > (SELECT avg(age) FROM members WHERE branch = m.branch);

-- the same condition inside and outside
SELECT level, count(*) FROM members m WHERE age < 50 AND weight > (SELECT 1.1 * avg(o.weight) FROM members o
WHERE m.level = o.level AND o.age < 50) GROUP BY 1 ORDER BY 1;

-- the key by way of a public table
SELECT name, count(*) FROM members JOIN branches b ON b.id = branch WHERE age > (SELECT avg(age) FROM
members WHERE branch = b.id) GROUP BY 1 ORDER BY 1;

-- NULL matches NULL, in a group key
SELECT age > (SELECT avg(age) FROM members WHERE level IS NOT DISTINCT FROM m.level), count(*) FROM members
m GROUP BY 1 ORDER BY 1;

-- over each person's totals
WITH totals AS (SELECT branch, sum(minutes) AS total FROM members JOIN workouts ON member = id GROUP BY id)
SELECT count(*) FROM totals a WHERE total > (SELECT 1.2 * avg(total) FROM totals b WHERE a.branch =
b.branch);

-- LATERAL, with two aggregates
SELECT count(*) FROM members m, LATERAL (SELECT avg(age) AS mean, count(*) AS n FROM members WHERE branch =
m.branch) b WHERE age > mean AND n > 100;

-- a window's average
SELECT count(*) FROM (SELECT age, avg(age) OVER (PARTITION BY branch, level) AS mean FROM members) t WHERE
age > mean;

-- a share of everyone's total
SELECT kind, sum(share) FROM (SELECT kind, 100.0 * minutes / sum(minutes) OVER () AS share FROM workouts) t
GROUP BY 1 ORDER BY 1;

-- a window over each person's groups
SELECT count(*) FROM (SELECT sum(minutes) - avg(sum(minutes)) OVER (PARTITION BY kind) AS above FROM
workouts GROUP BY member, kind) t WHERE above > 0;

-- ntile
SELECT tile, count(*), avg(weight) FROM (SELECT weight, ntile(4) OVER (ORDER BY weight) AS tile FROM
members) t GROUP BY 1 ORDER BY 1;

-- ntile of heavy ties, descending
SELECT tile, count(*), avg(fee) FROM (SELECT fee, ntile(3) OVER (ORDER BY fee DESC NULLS LAST) AS tile FROM
members WHERE fee IS NOT NULL) t GROUP BY 1 ORDER BY 1;

-- ntile of each person's count
SELECT tile, count(*), avg(n) FROM (SELECT count(*) AS n, ntile(4) OVER (ORDER BY count(*)) AS tile FROM
workouts GROUP BY member) t GROUP BY 1 ORDER BY 1;

-- ntile by two keys, in partitions
SELECT tile, count(*), avg(age) FROM (SELECT age, ntile(2) OVER (PARTITION BY level ORDER BY joined, id
DESC) AS tile FROM members) t GROUP BY 1 ORDER BY 1;

-- percent_rank
SELECT count(*), avg(weight) FROM (SELECT *, percent_rank() OVER (ORDER BY weight) AS r FROM members) t
WHERE r >= 0.8;

-- percent_rank of heavy ties
SELECT count(*) FROM (SELECT percent_rank() OVER (ORDER BY fee) AS r FROM members) t WHERE r > 0.3;

-- cume_dist of timestamps
SELECT count(*) FROM (SELECT cume_dist() OVER (ORDER BY seen DESC) AS r FROM members) t WHERE r <= 0.25;

-- a count for each public row
SELECT name, (SELECT count(*) FROM members WHERE branch = b.id) FROM branches b WHERE id < 4 ORDER BY 1;

-- a range for each public row
SELECT name, (SELECT avg(age) FROM members WHERE age BETWEEN low AND high) FROM branches WHERE id < 3 ORDER
BY 1;

-- LATERAL for each public row
SELECT name, n, mean FROM branches b, LATERAL (SELECT count(*) AS n, avg(minutes) AS mean FROM members m
JOIN workouts ON member = m.id WHERE branch = b.id) t WHERE n > 0 ORDER BY 1;

-- a filter on public rows
SELECT name FROM branches b WHERE (SELECT count(*) FROM members WHERE branch = b.id AND age > 25) > 100
ORDER BY 1;

-- a share of a released group
SELECT branch, level, count(*) * 100.0 / (SELECT count(*) FROM members WHERE branch = m.branch) FROM members
m WHERE branch < 2 GROUP BY 1, 2 ORDER BY 1, 2;

-- a public row without a group
SELECT name, (SELECT count(*) + b.low FROM members m WHERE m.branch = b.id) FROM branches b ORDER BY 1;

-- a total of the counts
SELECT sum((SELECT count(*) FROM members WHERE branch = b.id)) FROM branches b;

-- exact: a count of zero
SELECT name FROM branches b WHERE (SELECT count(*) FROM members WHERE branch = b.id) = 0;

-- exact: outer values in FILTER and in a condition of their own, and HAVING
SELECT name, n FROM branches b LEFT JOIN LATERAL (SELECT count(*) FILTER (WHERE age > low) AS n FROM members
WHERE b.id > 0 HAVING count(*) > 5) t ON true ORDER BY 1;

-- a CTE inside
SELECT name, (WITH old AS (SELECT * FROM members WHERE age > 60) SELECT count(*) FROM old WHERE branch =
b.id) FROM branches b ORDER BY 2 DESC, 1;

-- exact: another column as the key
SELECT sum((SELECT count(*) FROM members WHERE branch = m.age % 7)) FROM members m;

-- HAVING on private rows
SELECT count((SELECT avg(age) FROM members WHERE branch = m.branch HAVING avg(age) > 47)) FROM members m;

-- exact: a key of another type
SELECT count(*) FROM members m WHERE age > (SELECT avg(age) FROM members WHERE branch = m.branch *
1.0::float8);

-- exact: another table
SELECT count(*) FROM workouts w WHERE minutes > (SELECT avg(age) FROM members WHERE age / 10 * 10 = minutes);

-- inside a person's total
SELECT sum(n) FROM (SELECT sum(minutes - (SELECT count(*) FROM workouts WHERE kind = w.kind)) AS n FROM
workouts w GROUP BY member) t;

-- in a join's condition
SELECT count(*) FROM members m JOIN workouts ON member = id AND minutes > (SELECT avg(age) FROM members
WHERE branch = m.branch);

-- several windows, one of them within a person
SELECT count(*) FROM (SELECT (weight - avg(weight) OVER w) / stddev(weight) OVER w AS z, count(*) FILTER
(WHERE age > 30) OVER w AS n, row_number() OVER (PARTITION BY id) AS one FROM members WINDOW w AS (PARTITION
BY fee)) t WHERE z > 1 AND n > 700 AND one = 1;

-- two ntiles, rolled up
SELECT a, b, count(*) FROM (SELECT ntile(3) OVER (ORDER BY weight) AS a, ntile(2) OVER (ORDER BY seen DESC)
AS b FROM members) t GROUP BY ROLLUP (1, 2) ORDER BY 1, 2;

-- ntile of identical rows
SELECT tile, count(*), sum(minutes) FROM (SELECT minutes, ntile(3) OVER (PARTITION BY kind ORDER BY minutes)
AS tile FROM workouts) t GROUP BY 1 ORDER BY 1;

-- ntile with NULLs first
SELECT tile, count(fee) FROM (SELECT fee, ntile(4) OVER (ORDER BY fee DESC) AS tile FROM members) t GROUP
BY 1 ORDER BY 1;

-- ntile where rows are people
SELECT tile, sum(age) FROM (SELECT age, ntile(2) OVER (ORDER BY age) AS tile FROM guests) t GROUP BY 1 ORDER
BY 1;

-- one tile
SELECT sum(tile) FROM (SELECT ntile(1) OVER (ORDER BY age) AS tile FROM members) t;

-- floor of percent_rank
SELECT least(floor(r * 5), 4), count(*) FROM (SELECT percent_rank() OVER (PARTITION BY level ORDER BY age) AS r FROM
members) t GROUP BY 1 ORDER BY 1;

-- percent_rank times 100, by two keys
SELECT count(*) FILTER (WHERE r BETWEEN 0 AND 10), count(*) FILTER (WHERE 95 < r) FROM (SELECT 100 *
percent_rank() OVER (ORDER BY age DESC, weight) AS r FROM members) t;

-- ceil of cume_dist
SELECT ceil(4 * r), count(*) FROM (SELECT cume_dist() OVER (ORDER BY joined) AS r FROM members) t GROUP BY 1
ORDER BY 1;

-- values that two sets of people share
SELECT age / 10 FROM members WHERE branch = 0 INTERSECT SELECT minutes / 10 FROM workouts INTERSECT
SELECT id FROM branches ORDER BY 1;

-- exact: values that only one set of people has
SELECT sum(n) FROM (SELECT age / 20 AS n FROM members EXCEPT SELECT branch FROM members WHERE branch < 2) t;

-- a partition by an array
SELECT count(*) FROM (SELECT age, avg(age) OVER (PARTITION BY ARRAY[level::text]) AS mean FROM members) t
WHERE age > mean + 0.01;

-- a partition by a bytea
SELECT count(*) FROM (SELECT age, avg(age) OVER (PARTITION BY code) AS mean
FROM (SELECT age, CASE WHEN branch = 0 THEN 'a'::bytea WHEN branch = 1 THEN ''::bytea END AS code FROM members) m) t
WHERE age > mean + 0.01;
