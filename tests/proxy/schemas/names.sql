CREATE SCHEMA "Crm";
CREATE SCHEMA sales;
CREATE TYPE "Crm"."Stage" AS ENUM ('won', 'it''s lost');
CREATE TABLE "Crm"."User" ("Id" int PRIMARY KEY, "group" int, "Group" "Crm"."Stage");
CREATE TABLE sales."Order" ("User's %s $1\" int REFERENCES "Crm"."User", "Net ""€"" {0}" int);
CREATE TABLE "Crm"."Order" ("group" int, "Name" text);
INSERT INTO "Crm"."User" SELECT n, n % 3, (enum_range(NULL::"Crm"."Stage"))[1 + n % 2] FROM generate_series(1, 90) n;
INSERT INTO sales."Order" SELECT "Id", "Id" + n FROM "Crm"."User", generate_series(0, "group") n;
INSERT INTO "Crm"."Order" SELECT n, 'Rank ' || n FROM generate_series(0, 2) n;
SELECT pgveil.protect('"Crm"."User"', person => 'Id'), pgveil.expose('"Crm"."Order"');

-- Names that the generated SQL uses too.
CREATE TABLE cells AS SELECT n AS t1, n % 2 AS person, n % 3 AS groups, n AS part0, -n AS c0 FROM generate_series(1, 90) n;
SELECT pgveil.protect('cells', person => 't1');
