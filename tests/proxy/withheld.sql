-- A title has what happens with negligible noise, and then at the default epsilon. `right` is PostgreSQL's answer and
-- `near` within 1% of its first rows. `refused` is free, and `unlucky` is refused once the noisy answer is known.

-- right answered: counting distinct values
SELECT count(*) FROM (SELECT DISTINCT cost FROM visits) s;

-- right answered: NULL is one of the groups
SELECT count(*), count(born) AS dated FROM (SELECT born FROM people GROUP BY 1) s;

-- right answered: counting combinations in a CTE
WITH pairs (a, b, c) AS (SELECT town, born, height, count(*) FROM people GROUP BY 1, 2, 3)
SELECT a, count(*) FROM pairs WHERE c > 160 GROUP BY a ORDER BY a;

-- right answered: counting pages
SELECT count(*) FROM (SELECT ward, count(*) FROM visits GROUP BY 1 LIMIT 4) s;

-- right answered: DISTINCT inside NOT IN
SELECT count(*) FROM visits WHERE id NOT IN (SELECT DISTINCT visit FROM doses);

-- right answered: GROUP BY inside IN
SELECT count(*) FROM visits WHERE id IN (SELECT visit FROM doses GROUP BY visit);

-- unlucky refused: NOT IN groups
SELECT count(*) FROM people WHERE born NOT IN (SELECT born FROM people WHERE smoker AND born IS NOT NULL GROUP BY born);

-- unlucky refused: IN groups of other rows
SELECT count(*) FROM visits WHERE cost IN (SELECT DISTINCT cost FROM visits WHERE ward = 1);

-- right refused: NOT IN groups of which none is withheld
SELECT count(*) FROM visits WHERE ward NOT IN (SELECT ward FROM visits WHERE id > 6 GROUP BY 1);

-- unlucky refused: an average of groups
SELECT avg(t) FROM (SELECT person::text k, sum(cost) t FROM visits GROUP BY 1) s;

-- unlucky refused: an average of groups that hold nearly everyone
SELECT avg(count(*)) OVER () FROM visits GROUP BY ward;

-- right refused: an average of groups of which none is withheld
SELECT avg(n) FROM (SELECT town, count(*) n FROM people GROUP BY 1) s;

-- unlucky refused: a sum that counts groups
SELECT sum(CASE WHEN n < 100 THEN 1 ELSE 0 END) FROM (SELECT ward, count(*) n FROM visits GROUP BY 1) s;

-- unlucky refused: the smallest group
SELECT min(n) FROM (SELECT ward, count(*) n FROM visits GROUP BY 1) s;

-- unlucky refused: ranks from the smallest
SELECT ward, rank() OVER (ORDER BY count(*)) FROM visits GROUP BY 1;

-- unlucky refused: the smallest groups as a filter
SELECT count(*) FROM visits JOIN (SELECT ward FROM visits GROUP BY 1 ORDER BY count(*) LIMIT 1) t USING (ward);

-- unlucky refused: public rows without a group
SELECT name FROM wards WHERE NOT EXISTS (SELECT FROM (SELECT ward FROM visits GROUP BY 1) t WHERE ward = id);

-- unlucky refused: the same by an outer join
SELECT name FROM wards LEFT JOIN (SELECT ward, count(*) n FROM visits GROUP BY 1) t ON ward = id WHERE n IS NULL;

-- unlucky refused: the same by EXCEPT
SELECT id FROM wards EXCEPT SELECT DISTINCT ward FROM visits;

-- unlucky refused: a recursive query that counts
WITH RECURSIVE t AS (SELECT DISTINCT ward FROM visits UNION SELECT ward + 10 FROM t WHERE ward < 10) SELECT count(*) FROM t;

-- unlucky answered: zero for a missing group
SELECT name, coalesce(n, 0) FROM wards LEFT JOIN (SELECT ward, count(*) n FROM visits GROUP BY 1) t ON ward = id;

-- unlucky unlucky: a total of groups that hold half of the people
SELECT sum(n) FROM (SELECT least(id, 3000), count(*) n FROM people GROUP BY 1) s;

-- unlucky unlucky: the top of groups that are all withheld
SELECT count(*) FROM people WHERE born IN (SELECT born FROM people WHERE born IS NOT NULL GROUP BY 1 ORDER BY count(*) DESC LIMIT 3);

-- near answered: percent of total
SELECT ward, 100.0 * count(*) / sum(count(*)) OVER () FROM visits GROUP BY 1 ORDER BY 1;

-- near answered: ranks from the largest
SELECT ward, rank() OVER (ORDER BY count(*) DESC) FROM visits GROUP BY 1 ORDER BY 1;

-- right answered: a top-N join
SELECT ward, count(*) FROM visits JOIN (SELECT ward FROM visits GROUP BY 1 ORDER BY count(*) DESC LIMIT 2) t USING (ward)
GROUP BY 1 ORDER BY 1;

-- right answered: the top, and the others
SELECT t.ward IS NULL, count(*) FROM visits v
LEFT JOIN (SELECT ward, count(*) n FROM visits GROUP BY 1 ORDER BY n DESC LIMIT 2) t ON t.ward = v.ward GROUP BY 1 ORDER BY 1;

-- right answered: the largest group, by equality
WITH t AS (SELECT ward, count(*) n FROM visits GROUP BY 1) SELECT ward FROM t WHERE n = (SELECT max(n) FROM t);

-- near answered: rows above their own group's average
SELECT count(*) FROM people JOIN (SELECT smoker, avg(height) a FROM people GROUP BY 1) t USING (smoker) WHERE height > a;

-- near answered: the first groups, only shown
SELECT * FROM (SELECT ward, count(*) FROM visits GROUP BY 1 ORDER BY 1 LIMIT 2) t;

-- refused refused: rows that equal an estimate
SELECT count(*) FROM visits WHERE cost = (SELECT max(cost) FROM visits);

-- refused refused: the same by >=
SELECT count(*) FROM visits, (SELECT max(cost) AS top FROM visits) t WHERE cost >= top;

-- refused refused: the same by IN
SELECT count(*) FROM visits WHERE cost IN (SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY cost) FROM visits);

-- refused refused: public rows that equal an estimate
SELECT name FROM wards WHERE id = (SELECT max(ward) FROM visits);

-- right refused: rows that equal a count
SELECT count(*) FROM visits WHERE id = (SELECT count(*) FROM people);

-- near answered: a range around an estimate
SELECT count(*) FROM people WHERE born < (SELECT max(born) - 1000 FROM people);

-- refused refused: whether there is such a row
SELECT 1 FROM people WHERE smoker LIMIT 1;

-- refused refused: the same in a subquery
SELECT * FROM (SELECT 1 FROM people JOIN visits ON person = people.id AND cost > 5) t LIMIT 1;

-- right answered: an outer join on keys that may be NULL, beside a rank of its other side
SELECT a.town, rank() OVER (ORDER BY a.town) FROM (SELECT town, count(*) n FROM people GROUP BY 1) a
LEFT JOIN (SELECT town, count(*) n FROM people WHERE id < 9 GROUP BY 1) b ON a.town IS NOT DISTINCT FROM b.town ORDER BY 1;

-- unlucky refused: an average of groups below a later release
WITH t AS (SELECT ward, count(*) n FROM visits GROUP BY 1) SELECT count(*) FROM visits WHERE id > (SELECT avg(n) FROM t);

-- right answered: a top-N join that only picks which groups are shown
SELECT least(id, 3000), count(*) FROM people
JOIN (SELECT least(id, 3000) k FROM people GROUP BY 1 ORDER BY count(*) DESC LIMIT 1) t ON k = least(id, 3000) GROUP BY 1;

-- unlucky unlucky: the same under a total
SELECT sum(count(*)) OVER () FROM people
JOIN (SELECT least(id, 3000) k FROM people GROUP BY 1 ORDER BY count(*) DESC LIMIT 9) t ON k = least(id, 3000) GROUP BY least(id, 3000);

-- unlucky unlucky: the same with other keys
SELECT smoker, count(*) FROM people
JOIN (SELECT least(id, 3000) k FROM people GROUP BY 1 ORDER BY count(*) DESC LIMIT 9) t ON k = least(id, 3000) GROUP BY 1;
