-- Each town has 60 residents, and as many different illnesses and faiths as its number. Groups need three.
CREATE TABLE residents (id int PRIMARY KEY, town int);
CREATE TABLE cases (resident_id int REFERENCES residents, clinic int, illness text);
CREATE TABLE beliefs (resident_id int REFERENCES residents, parish int, faith int);
INSERT INTO residents SELECT n, 1 + n / 60 FROM generate_series(0, 239) n;
INSERT INTO cases SELECT id, town, 'illness ' || id % town FROM residents;
INSERT INTO beliefs SELECT id, town, id % town FROM residents;
-- Neither NULL nor one person with many values makes a group diverse.
INSERT INTO beliefs SELECT 0, 1, generate_series(1, 9);
UPDATE beliefs SET faith = NULL WHERE resident_id BETWEEN 60 AND 79;
CREATE TABLE meals AS SELECT id AS resident_id, town AS canteen, dish FROM residents, generate_series(1, 2) dish;
ALTER TABLE meals ADD FOREIGN KEY (resident_id) REFERENCES residents;
CREATE VIEW case_list AS SELECT resident_id, clinic FROM cases;
SELECT pgveil.protect('residents', person => 'id'), pgveil.declare_view('case_list'), pgveil.hide('beliefs', 'faith');
SELECT pgveil.set_sensitive('cases', 'illness', 3), pgveil.set_sensitive('beliefs', 'faith', 3);
SELECT pgveil.set_sensitive('meals', 'dish', 2);
