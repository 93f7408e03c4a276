-- 1,200 members in four branches, and one branch without any. Most values tie heavily, and some are NULL.
CREATE SCHEMA gym;
CREATE TABLE gym.branches (id int PRIMARY KEY, name text, low int, high int);
CREATE TABLE gym.members (
    id int PRIMARY KEY, branch int REFERENCES gym.branches, level char(5), age int NOT NULL, fee numeric(6, 2),
    weight float8, joined date, seen timestamp, locker int);
CREATE TABLE gym.workouts (member int NOT NULL REFERENCES gym.members, kind text, minutes int);
CREATE TABLE gym.guests (age int, spent int);

INSERT INTO gym.branches
VALUES (0, 'north', 0, 29), (1, 'east', 25, 44), (2, 'south', 45, 99), (3, 'west', 30, 30), (4, 'new', 100, NULL);
INSERT INTO gym.members
SELECT n, nullif(n % 5, 4), ('{gold, plain}'::text[])[n % 3], 18 + n * 7 % 53 + n % 5 * 3,
       ('{4.99, 29.99, 29.99, 29.99, 29.99, 1234.56}'::numeric[])[n % 7], 50 + n * 7919 % 6007 / 97.0,
       date '2020-01-01' + nullif(n * 13 % 41, 0) * 30, timestamp '2024-01-01' + n * 4999 % 6007 * interval '97 minutes',
       n / 2
FROM generate_series(1, 1200) n;
INSERT INTO gym.workouts
SELECT n, ('{run, swim}'::text[])[(n + copy / 3) % 3], 10 * (1 + n * (copy / 2) % 7)
FROM generate_series(1, 1200) n, generate_series(1, n % 4) copy;
INSERT INTO gym.guests SELECT n % 3, n * 7 % 1201 FROM generate_series(1, 1200) n;

SELECT pgveil.expose('gym.branches'), pgveil.protect('gym.members', person => 'id'), pgveil.protect_rows('gym.guests');
