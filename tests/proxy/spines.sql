-- Outer joins that keep public rows. Each equals PostgreSQL's answer, or is refused if its title says so.

-- a calendar, by ranges
SELECT d, count(o.id), count(*), sum(total), coalesce(sum(total), 0), avg(total)
FROM generate_series(date '2023-12-30', '2024-01-06', '1 day') d
LEFT JOIN orders o ON d <= placed AND placed < d + interval '1 day' AND total > 10 GROUP BY d ORDER BY d;

-- a table, with several rows in a group
SELECT tier, count(o.id), sum(total * price), sum(CASE WHEN total > 20 THEN 1 ELSE 0 END), sum(coalesce(total, 0)),
       count(*) FILTER (WHERE total IN (10, 20)), count(DISTINCT o.person), count(DISTINCT p.id), max(p.name)
FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY 1 ORDER BY 1;

-- aggregates that take in the unmatched row
SELECT name, count(*), count(p.id), sum(price), avg(price), bool_or(o.id IS NULL), sum(CASE WHEN o.id IS NULL THEN 1 END)
FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY name ORDER BY 1;

-- a right join, and columns that the key fixes
SELECT p.id, name, price, count(o.id) FROM people JOIN orders o ON person = people.id RIGHT JOIN plans p ON plan = p.id GROUP BY p.id ORDER BY 1;

-- VALUES in a CTE, widened by USING
WITH wanted(plan) AS (VALUES (1::int2), (5::int2), (NULL)) SELECT plan, count(*), count(id) FROM wanted LEFT JOIN orders USING (plan) GROUP BY 1 ORDER BY 1;

-- further joins on each side
SELECT n, p.name, count(u.id), count(q.id) FROM generate_series(3, 6) n LEFT JOIN orders o ON plan = n LEFT JOIN people u ON u.id = person AND vip
LEFT JOIN plans p ON p.id = n LEFT JOIN plans q ON q.id = o.plan + 1 GROUP BY 1, 2 ORDER BY 1;

-- two spines, and a WHERE on them
SELECT name, day, count(o.id) FROM generate_series(3, 5) day, plans p LEFT JOIN orders o ON plan = p.id WHERE p.id > 2 AND day <> 4 GROUP BY 1, 2 ORDER BY 1, 2;

-- a WHERE that drops the unmatched rows
SELECT tier, count(*) FROM plans p LEFT JOIN orders o ON plan = p.id WHERE total > 10 OR total = 0 GROUP BY 1 ORDER BY 1;

-- a later inner join that drops them
SELECT tier, count(*) FROM plans p LEFT JOIN orders o ON plan = p.id JOIN people u ON u.id = person GROUP BY 1 ORDER BY 1;

-- a private key as well
SELECT name, total, count(*) FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY 1, 2 ORDER BY 1, 2;

-- grouping sets
SELECT tier, name, GROUPING(tier, name), count(o.id) FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY ROLLUP (1, 2) ORDER BY 1, 2, 3;

-- no GROUP BY
SELECT count(o.id), count(DISTINCT p.id) FROM plans p LEFT JOIN orders o ON plan = p.id;

-- HAVING and a running total
SELECT name, sum(count(o.id)) OVER (ORDER BY name) FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY 1 HAVING count(o.id) > 0 ORDER BY 1;

-- refused: count(*) of a group with several rows of the spine
SELECT tier, count(*) FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY 1;

-- refused: a sum of the spine's column there
SELECT tier, sum(price) FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY 1;

-- refused: a private key there
SELECT tier, total, count(o.id) FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY 1, 2;

-- refused: a key that merges matched and unmatched rows
SELECT name, coalesce(total, 0), count(o.id) FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY 1, 2;

-- refused: a WHERE that keeps unmatched rows
SELECT name, count(o.id) FROM plans p LEFT JOIN orders o ON plan = p.id WHERE total > 10 OR o.id IS NULL GROUP BY 1;

-- refused: ALL of an array that may be empty
SELECT name, count(o.id) FROM plans p LEFT JOIN orders o ON plan = p.id WHERE total > ALL ('{}') GROUP BY 1;

-- refused: a later join that unmatched rows can pass
SELECT p.name, count(o.id) FROM plans p LEFT JOIN orders o ON plan = p.id JOIN plans q ON q.id = coalesce(plan, 1) GROUP BY 1;

-- refused: a test for empty groups
SELECT name FROM plans p LEFT JOIN orders o ON plan = p.id GROUP BY 1 HAVING count(o.id) = 0;
