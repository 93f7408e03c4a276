-- Beside TPC-H: every supported type, NULLs everywhere, odd names, and each way of reaching a person.

CREATE TYPE mood AS ENUM ('sad', 'fine', 'glad');
CREATE DOMAIN percent AS numeric(5, 2);

CREATE TABLE events AS
SELECT n % 400 AS pid,
       nullif(n % 7, 6)::int2 AS small,
       nullif(n % 11, 3) - 4 AS whole,
       (n % 5)::int8 * 3000000000 AS big,
       nullif(n % 13, 5) / 8.0 AS ratio,
       (n % 9 * 2.5)::percent AS share,
       (nullif(n % 6, 2) / 4.0 - 0.5)::float4 AS single,
       (nullif(n % 17, 9) * 0.1)::float8 AS double,
       (ARRAY['ant', 'Bee', 'it''s', 'a\b', 'żółw', '', '"q", {x}', 'NULL', NULL])[1 + n % 9] AS word,
       (ARRAY['a', 'bc'])[1 + n % 3]::char(3) AS padded,
       (ARRAY['12', ' -7 ', '3'])[1 + n % 3]::varchar(8) AS digits,
       (ARRAY['x', 'Y', 'z'])[1 + n % 3] COLLATE "POSIX" AS posix,
       (ARRAY['x', 'Y'])[1 + n % 2] COLLATE "C" AS plain,
       nullif(n % 3, 2)::bool AS flag,
       (enum_range(NULL::mood))[n % 4] AS mood,
       date '2023-12-25' + nullif(n % 19, 4) AS day,
       timestamp '2024-03-09 21:30' + n % 23 * interval '97 minutes' AS moment,
       timestamptz '2024-03-09 21:30Z' + n % 23 * interval '97 minutes' AS instant,
       n % 3 * interval '36 hours' AS span,
       md5((n % 3)::text)::uuid AS token,
       jsonb_build_object('n', n % 2) AS extra,
       CASE WHEN n % 2 = 0 THEN n END AS only_even,
       'secret' || n AS secret
FROM generate_series(1, 6000) n;
SELECT pgveil.protect('events', person => 'pid'), pgveil.hide('events', 'secret');

CREATE TABLE census AS
SELECT 18 + n * 7 % 60 AS age, n % 2 AS sex, nullif(n * 37 % 1000, 0) * 100.0 AS income
FROM generate_series(1, 1000) n;
SELECT pgveil.protect_rows('census');

CREATE SCHEMA "Odd Schema";
CREATE TABLE "Odd Schema"."Members" (region text, number int, "E-mail" text UNIQUE, PRIMARY KEY (region, number));
CREATE TABLE "Odd Schema"."lo""ans" (
    id int PRIMARY KEY, region text, number int, "{0} %s $1" text,
    FOREIGN KEY (region, number) REFERENCES "Odd Schema"."Members");
CREATE TABLE "Odd Schema".fines (loan int REFERENCES "Odd Schema"."lo""ans", amount int NOT NULL);
INSERT INTO "Odd Schema"."Members" SELECT 'r' || n % 2, n / 2, n || '@example.org' FROM generate_series(0, 199) n;
INSERT INTO "Odd Schema"."lo""ans" SELECT n, 'r' || n % 2, n % 200 / 2, 'k' || n % 3 FROM generate_series(1, 600) n;
INSERT INTO "Odd Schema".fines SELECT 1 + n % 600, n % 5 FROM generate_series(1, 900) n;
SELECT pgveil.protect('"Odd Schema"."Members"', person => 'E-mail');

CREATE TABLE prices AS
SELECT n AS item, n % 10 AS shelf, (n * 1.25)::numeric(12, 2) AS price, ARRAY[n, 1] AS codes
FROM generate_series(1, 200001) n;
SELECT pgveil.expose('prices');

CREATE TABLE undeclared AS SELECT 1 AS x;
ANALYZE;
