-- Tableau, on pgjdbc.

-- free: a temporary table
CREATE LOCAL TEMPORARY TABLE "#trial" ("n" INTEGER) ON COMMIT PRESERVE ROWS;

-- free: the same by SELECT INTO
SELECT * INTO TEMPORARY "#copy" FROM (SELECT 1 AS "n") "one" LIMIT 1;

-- free: the values of a large filter
INSERT INTO "#trial" ("n") VALUES (7), (14), (21);

-- free: reading them back
SELECT "n" FROM "#trial" ORDER BY 1;

-- free: dropping it
DROP TABLE "#trial";

-- free: whether GROUP BY takes a position
SELECT "n" FROM (SELECT 1 AS "n") "one" GROUP BY 1;

-- 42P10: whether it takes a constant
SELECT "n" FROM (SELECT 1 AS "n") "one" GROUP BY 2;

-- free: the columns of custom SQL
SELECT * FROM (SELECT genre, plan FROM loans JOIN members m ON m.id = member_id) "custom" LIMIT 0;

-- paid: a grand total
SELECT SUM(1) AS "cnt:loans:ok", SUM("loans"."days") AS "sum:days:ok" FROM "public"."loans" "loans" HAVING (COUNT(1) > 0);

-- paid: weeks, from the day of the week
SELECT CAST(CAST("l"."taken_at" AS DATE) + (-EXTRACT(DOW FROM "l"."taken_at") * INTERVAL '1 DAY') AS DATE) AS "week",
       CAST(TRUNC(EXTRACT(QUARTER FROM "l"."taken_at")) AS INTEGER) AS "quarter", COUNT(1) AS "loans"
FROM "public"."loans" "l" WHERE "l"."taken_at" < TIMESTAMP '2024-02-01 00:00:00.000' GROUP BY 1, 2 ORDER BY 1;

-- paid: a top-N filter that keeps NULL
SELECT CAST("l"."genre" AS TEXT), ROUND(CAST(AVG(CAST("l"."days" AS DOUBLE PRECISION)) AS NUMERIC), 2)
FROM "public"."loans" "l"
INNER JOIN (SELECT CAST("genre" AS TEXT) AS "genre", COUNT(1) AS "$n" FROM "public"."loans"
            GROUP BY 1 ORDER BY 2 DESC NULLS LAST LIMIT 2) "top"
  ON CAST("l"."genre" AS TEXT) IS NOT DISTINCT FROM "top"."genre"
GROUP BY 1 ORDER BY 1;

-- 42501: an extract
SELECT "loans"."id", "loans"."fee" FROM "public"."loans" "loans";
