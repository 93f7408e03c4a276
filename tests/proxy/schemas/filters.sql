CREATE TYPE standing AS ENUM ('active', 'frozen', 'banned');
CREATE TYPE "Fine ""state""" AS ENUM ('open', 'paid', 'void');
CREATE TYPE stand AS ENUM ('front', 'back');  -- No filter needs it, but its name is part of one.
CREATE TABLE genres (id int PRIMARY KEY, name text, secret bool);
CREATE TABLE readers (id int PRIMARY KEY, branch int, deleted_at date);
CREATE TABLE loans (id int PRIMARY KEY, reader_id int REFERENCES readers, genre_id int, standing standing, stand stand);
CREATE TABLE fines (loan_id int REFERENCES loans, amount int, state "Fine ""state""");
INSERT INTO genres SELECT n, 'genre ' || n, n = 3 FROM generate_series(0, 3) n;
INSERT INTO readers SELECT n, n % 2, CASE WHEN n % 5 = 0 THEN date '2024-01-01' END FROM generate_series(1, 150) n;
INSERT INTO loans SELECT n, 1 + n % 150, n % 4, (enum_range(NULL::standing))[n % 7] FROM generate_series(1, 600) n;
INSERT INTO fines
SELECT id, id % 9 + n, (enum_range(NULL::"Fine ""state"""))[n] FROM loans, generate_series(1, id % 4) n;
SELECT pgveil.protect('readers', person => 'id'), pgveil.expose('genres', hide => '{secret}');
SELECT pgveil.hide('readers', 'deleted_at'), pgveil.hide('loans', 'standing'), pgveil.hide('loans', 'stand'),
       pgveil.hide('fines', 'state');
SELECT pgveil.set_filter('readers', 'deleted_at IS NULL'), pgveil.set_filter('genres', 'NOT secret'),
       pgveil.set_filter('loans', $$standing < 'banned'$$), pgveil.set_filter('fines', $$state IN ('open', 'paid')$$);

-- With filters that an analyst could not write.
CREATE TABLE shelves AS SELECT n AS id, ARRAY[n] AS floors FROM generate_series(1, 50) n;
CREATE TABLE donors AS TABLE shelves;
SELECT pgveil.expose('shelves'), pgveil.protect('donors', person => 'id');
SELECT pgveil.set_filter('shelves', 'array_dims(floors) > ''['''), pgveil.set_filter('donors', 'array_dims(floors) > ''[''');

-- With a filter that reads text as a date.
CREATE TABLE cards AS SELECT n AS id, (ARRAY['01/02/2024', '2024-01-02', 'Jan 2, 2024'])[1 + n % 3] AS issued FROM generate_series(1, 90) n;
SELECT pgveil.protect('cards', person => 'id'), pgveil.set_filter('cards', $$issued::date < '2024-01-15'$$);
