CREATE TABLE clicks AS SELECT uid, n AS page FROM generate_series(1, 80) uid, generate_series(0, uid % 3) n;
CREATE TABLE members AS SELECT n::bigint AS id, n % 2 AS plan FROM generate_series(41, 120) n;
ALTER TABLE members ADD PRIMARY KEY (id);
CREATE TABLE dues AS SELECT id AS member_id, n * 5 AS fee FROM members, generate_series(1, 2) n;
ALTER TABLE dues ADD FOREIGN KEY (member_id) REFERENCES members;
SELECT pgveil.protect('clicks', person => 'uid'), pgveil.protect('members', person => 'id');
SELECT pgveil.same_people('clicks', 'members');

CREATE TABLE strangers AS SELECT generate_series(1, 80) AS id;
SELECT pgveil.protect('strangers', person => 'id');

-- Every tenth patient has a prescription that names the next patient's visit.
CREATE TABLE patients AS SELECT n AS id FROM generate_series(1, 100) n;
CREATE TABLE visits AS SELECT id + 1000 AS id, id AS patient_id, id % 3 AS ward FROM patients;
CREATE TABLE prescriptions AS
SELECT id AS patient_id, CASE WHEN n = 1 THEN id + 1000 + (id % 10 = 1)::int END AS visit_id, id % 7 + n AS days
FROM patients, generate_series(1, 2) n;
ALTER TABLE patients ADD PRIMARY KEY (id);
ALTER TABLE visits ADD PRIMARY KEY (id), ADD FOREIGN KEY (patient_id) REFERENCES patients;
ALTER TABLE prescriptions ADD FOREIGN KEY (patient_id) REFERENCES patients, ADD FOREIGN KEY (visit_id) REFERENCES visits;
SELECT pgveil.protect('patients', person => 'id',
                      via => '{prescriptions.patient_id}', same_person => '{prescriptions.visit_id}');
