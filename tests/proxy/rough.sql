-- Each follows a CTE t(team, total) of four teams, in which only team 0's total is rough. A title ends in a word for
-- each row, with x for a value that is shown as it is and _ for one that is blanked.

-- a star: x_ xx xx xx
SELECT * FROM t ORDER BY team;

-- sorting on the raw value: xx xx xx x_
SELECT team, total FROM t ORDER BY total DESC;

-- functions of it: ____ xxxx
SELECT coalesce(total, 0), round(total)::numeric(12, 1), total::text, -total FROM t ORDER BY team LIMIT 2;

-- aggregates: xx__
SELECT sum(total), max(total), min(least(total, 1e9)), sum(total) FILTER (WHERE team = 0) FROM t;

-- a running total and a share: __ xx xx xx
SELECT sum(total) OVER (ORDER BY team), total / sum(total) OVER () FROM t ORDER BY team;

-- neighbours: x_ __ xx xx
SELECT lag(total, 1, 7) OVER w, total / nullif(lag(total, 1, 7) OVER w, 0) FROM t WINDOW w AS (ORDER BY team) ORDER BY team;

-- operators: x_x_x
SELECT total + 1e7, total * 1e7, total > 1e6, total > 0, total IS NULL FROM t WHERE team = 0;

-- CASE: x_
SELECT CASE WHEN team > 0 THEN total ELSE 5 END, CASE team WHEN 0 THEN total END FROM t WHERE team = 0;

-- ranks: _ x x x
SELECT rank() OVER w FROM t WINDOW w AS (ORDER BY total DESC) ORDER BY team;

-- USING: x__ xxx
SELECT * FROM t a JOIN t b USING (team) ORDER BY 1 LIMIT 2;

-- an alias of a natural join: x_x xxx
SELECT j.* FROM (t NATURAL JOIN (SELECT team, 1 AS one FROM t) u) j ORDER BY 1 LIMIT 2;

-- columns of one name: __x xxx
SELECT * FROM (SELECT total, total, team FROM t) u ORDER BY 3 LIMIT 2;

-- column aliases: _x xx
SELECT b, a FROM t u(a, b), generate_series(1, 1) ORDER BY a LIMIT 2;

-- DISTINCT: _x xx xx xx
SELECT DISTINCT total, team / 2 FROM t, generate_series(1, 2) ORDER BY 1;

-- a group key: _x xx xx xx
SELECT total, max(team) FROM t GROUP BY 1 ORDER BY 2;

-- UNION ALL: x_ xx xx xx xx
SELECT team, total FROM t UNION ALL SELECT 9, 9 ORDER BY team;

-- UNION: _x xx xx xx
SELECT total, team FROM t UNION SELECT total, team FROM t ORDER BY team;

-- a long chain of UNION: _x_ xxx xxx xxx
SELECT total, team, -total FROM t UNION SELECT total, team, -total FROM t UNION SELECT total, team, -total FROM t
UNION SELECT total, team, -total FROM t UNION SELECT total, team, -total FROM t UNION SELECT total, team, -total FROM t ORDER BY team;

-- INTERSECT: _x xx
SELECT total, team FROM t INTERSECT SELECT total, team FROM t WHERE team < 2 ORDER BY team;

-- a scalar subquery: _ x
SELECT (SELECT total FROM t WHERE team = n) FROM generate_series(0, 1) n ORDER BY n;

-- VALUES: x_ xx
SELECT v.* FROM t, LATERAL (VALUES (1, total), (2, team)) v WHERE team = 0 ORDER BY 1;

-- a function in FROM: _ x
SELECT x FROM t, unnest(ARRAY[total]) x ORDER BY team LIMIT 2;

-- arrays: _xx
SELECT array_agg(total), array_agg(total) FILTER (WHERE team > 0), array_agg(team) FROM t;

-- filters use the raw value: x
SELECT team FROM t WHERE total < 1e6 AND EXISTS (SELECT * FROM t);

-- a later release that uses it: _
SELECT count(*) FROM staff WHERE pay > (SELECT pgveil.bounded(sum(pay), 1000) FROM staff WHERE team = 0) / 1e6;

-- a later release that uses only the keys: x
SELECT count(*) FROM staff JOIN (SELECT * FROM t ORDER BY total DESC LIMIT 9) top USING (team);

-- a later release that uses a sound result: x
SELECT count(*) FROM staff WHERE pay > (SELECT max(total) / 1e4 FROM t);

-- a later release's key: __
SELECT (SELECT pgveil.bounded(sum(pay), 1000) FROM staff WHERE team = 0) AS k, count(*) FROM staff GROUP BY 1;

-- with its margin: xx
SELECT pgveil.bounded(sum(pay), 1000), pgveil.margin(pgveil.bounded(sum(pay), 1000)) FROM staff WHERE team = 0;

-- a vector: x
SELECT pgveil.vector_sum(ARRAY[pay], 1000) FROM staff WHERE team = 0;
