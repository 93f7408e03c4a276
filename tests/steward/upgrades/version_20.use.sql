-- What was done to the database in version_20.dump.gz, after `pgveil init` at schema version 20.
CREATE TYPE mood AS ENUM ('low', 'high');
CREATE TABLE regions (id int PRIMARY KEY, name text, retired boolean);
CREATE TABLE people (gone int, id int PRIMARY KEY, region int REFERENCES regions, mood mood, phone text);
ALTER TABLE people DROP gone;
CREATE TABLE visits (id int PRIMARY KEY, pid int NOT NULL REFERENCES people, cost numeric);
CREATE TABLE notes (pid int, visit int REFERENCES visits, typist int REFERENCES people, stars int);
CREATE TABLE accounts (person int PRIMARY KEY, plan text);
CREATE TABLE readings (value float8);
CREATE TABLE people_k5 (region int, mood mood);
CREATE VIEW moods AS SELECT mood FROM people;
INSERT INTO regions VALUES (1, 'north', false), (2, 'south', false);
INSERT INTO people SELECT n, 1 + n % 2, 'low', '555-' || n FROM generate_series(1, 20) AS n;
INSERT INTO visits SELECT n, 1 + n % 20, n FROM generate_series(1, 40) AS n;

SELECT pgveil.configure('total_epsilon', 30), pgveil.configure('min_group_size', 7), pgveil.configure('delta', 1e-7);
SELECT pgveil.expose('regions'), pgveil.link('notes', 'pid', 'people');
SELECT pgveil.protect('people', 'id', via => '{notes.pid}', ignore => '{notes.typist}', same_person => '{notes.visit}');
SELECT pgveil.protect('accounts', 'person'), pgveil.same_people('people', 'accounts'), pgveil.protect_rows('readings');
SELECT pgveil.hide('people', 'phone'), pgveil.show('notes', 'typist'), pgveil.set_sensitive('people', 'mood', 2);
SELECT pgveil.set_range('notes', 'stars', 1, 5), pgveil.set_row_limit('visits', 10);
SELECT pgveil.set_filter('notes', 'stars > 0'), pgveil.set_filter('regions', 'NOT retired'), pgveil.declare_view('moods');

SELECT pgveil.create_analyst('ana', 'pw', renews => '50 years'), pgveil.set_shares('ana', counts => 3, sums => 1);
SELECT pgveil.create_analyst('bo', 'pw'), pgveil.configure_analyst('bo', 'reserved', true);
SELECT pgveil.create_analyst('cy', 'pw', 0.5), pgveil.create_analyst('gone', 'pw');
SELECT pgveil.charge('ana', 'SELECT ''é'', count(*) FROM people', pgveil.rho(0.5, 1e-7), true, 0.5, 'counts',
                     '192.0.2.1', '{public.people}', '{gaussian}', question => 'q');
SELECT pgveil.store_answer(1, 'q', 'an old answer');
SELECT pgveil.charge('bo', 'the same', pgveil.rho(0.5, 1e-7), true, question => 'q');
SELECT pgveil.charge('cy', 'all of it', pgveil.rho(0.5, 1e-7), false, kind => 'sums');
SELECT pgveil.charge('gone', 'q', 0.001, false);
SELECT pgveil.drop_analyst('gone'), pgveil.record_spend('bo', 0.002, 'a clone');
SELECT pgveil.witness('{"charges": 9, "at": "2100-01-01Z", "head": "ab", "rho": "0.1", "delta": "0", "analysts": {}}');
SELECT pgveil.record_missing_spend();
SELECT pgveil.record_refusals('[{"analyst": "ana", "message": "no", "sqlstate": "0A000", "query": "TABLE people", "times": 1}]');
SELECT pgveil._record_publication('people', 'people_k5', '{"method": "mondrian", "k": 5}', 20, 0, 2, 0.25);
SELECT pgveil.expose('people_k5');
SELECT pgveil.check_alerts('{"gaussian": "too narrow"}');

-- The steward's own, on top of pgveil's.
CREATE VIEW our_tables AS SELECT name, private, problem FROM pgveil.tables;
CREATE VIEW our_budgets AS SELECT analyst, epsilon_spent, pgveil.epsilon(rho_limit, 1e-9) AS strictly FROM pgveil.budgets;
