-- The types that applications store. Accounts are keyed by citext, which each table spells in its own way.

CREATE SCHEMA "{ext}";
CREATE EXTENSION citext SCHEMA "{ext}";
CREATE SCHEMA forum;
CREATE TYPE forum.badge AS ENUM ('gold', 'tin');
CREATE TYPE forum.place AS (x int, y int);
CREATE DOMAIN forum.handle AS "{ext}".citext;

CREATE TABLE forum.members (email "{ext}".citext PRIMARY KEY, city forum.handle, bio json, status "{ext}".citext);
CREATE TABLE forum.posts (
    id int PRIMARY KEY, email "{ext}".citext NOT NULL REFERENCES forum.members, at timestamp, n int,
    topic "{ext}".citext, url text, day text, amount text, tags text[], labels varchar(9)[], scores int[],
    ratios numeric[], doc json, ip inet, net cidr, token bytea, fee money, badge forum.badge,
    badges forum.badge[], place forum.place, spot point);
CREATE TABLE forum.topics (name "{ext}".citext PRIMARY KEY, words text[], fee money, block cidr);

INSERT INTO forum.members
SELECT 'User' || n || (ARRAY['@Ant.org', '@bee.com'])[1 + n % 2], (ARRAY['Oslo', 'OSLO', 'oslo', 'Rome', NULL])[1 + n % 5],
       json_build_object('age', 20 + n % 3), (ARRAY['Active', 'ACTIVE'])[1 + n % 2]
FROM generate_series(0, 119) n;
INSERT INTO forum.posts
SELECT n, CASE WHEN n % 7 < 3 THEN upper(email) ELSE email END,
       timestamp '2024-02-27' + (n / 120 * (n / 120) * 11 + n % 2) * interval '1 hour', n / 120,
       (ARRAY['Cats', 'cats', 'CATS', 'Dogs', 'dogs', 'a_b', NULL])[1 + n % 7],
       (ARRAY['https://www.ant.org/a/12?utm=x', 'http://bee.com/b/7', 'ftp  x'])[1 + n / 120 % 3],
       (ARRAY['29/02/2024', '1/3/2024'])[1 + n % 2], (ARRAY['$1,234.50', '7', '-0.25'])[1 + n % 3],
       (ARRAY['{a,b}', '{b,"c d",b}', '{}', '{NULL,a}', NULL])[1 + n % 5]::text[],
       (ARRAY['{x}', '{x,y}'])[1 + n % 2]::varchar[],
       (ARRAY['{1,2,3}', '{{4,5},{6,1}}', '[0:1]={2,9}'])[1 + n % 3]::int[],
       (ARRAY['{1.0}', '{1.00}', '{2.5,1}'])[1 + n / 120 % 3]::numeric[],
       (ARRAY['{"k": "a", "v": [1, 2]}', '{"k":"\u00e9","v":{"w":2.50}}', '[7]', NULL])[1 + n % 4]::json,
       (ARRAY['10.0.0.1', '10.1.2.3/8', '192.168.0.7', '2001:db8::1', NULL])[1 + n % 5]::inet,
       (ARRAY['10.0.0.0/8', '192.168.0.0/24'])[1 + n % 2]::cidr,
       (ARRAY['\x00ff', '\x5c', '', NULL])[1 + n % 4]::bytea, (nullif(n % 4, 3) * 1250.25 - 3)::money,
       (enum_range(NULL::forum.badge))[1 + n / 120 % 2], '{gold}', (1, 2)::forum.place, '(1, 2)'
FROM generate_series(0, 719) n JOIN forum.members ON substring(email::text FROM '[0-9]+')::int = n % 120;
INSERT INTO forum.topics
VALUES ('CATS', '{a,z}', 1234.5, '10.0.0.0/8'), ('dogs', '{b,"c d"}', -0.01, '192.168.0.0/16'), ('Eels', NULL, NULL, NULL);

SELECT pgveil.expose('forum.topics'), pgveil.protect('forum.members', person => 'email');
SELECT pgveil.set_filter('forum.members', $$status OPERATOR("{ext}".=) 'active'$$);

SET search_path = forum, "{ext}";
CREATE VIEW ants AS
SELECT email, split_part(email, '@', 2) AS dom FROM members WHERE city IN ('oslo', 'Bern') AND email LIKE '%@ant%';
RESET search_path;
SELECT pgveil.declare_view('forum.ants');
