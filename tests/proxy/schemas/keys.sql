-- A uuid, then text, then a composite key that holds the text one.
CREATE TABLE accounts (id uuid PRIMARY KEY, tier int);
CREATE TABLE devices (serial text PRIMARY KEY, account_id uuid REFERENCES accounts, kind text);
CREATE TABLE trips (serial varchar(20) REFERENCES devices, no int, km int, PRIMARY KEY (serial, no));
CREATE TABLE stops (trip_no int NOT NULL, serial varchar(20), minutes int, FOREIGN KEY (serial, trip_no) REFERENCES trips);
INSERT INTO accounts SELECT md5(n::text)::uuid, n % 3 FROM generate_series(1, 120) n;
INSERT INTO devices
SELECT format('%s''s %s', n, kind), md5(n::text)::uuid, kind
FROM generate_series(1, 120) n, unnest('{phone, watch}'::text[]) kind WHERE kind = 'phone' OR n % 4 = 0;
INSERT INTO trips SELECT serial, no, no * length(serial) FROM devices, generate_series(1, 3) no;
INSERT INTO stops SELECT no, serial, minutes FROM trips, generate_series(2, no) minutes;
SELECT pgveil.protect('accounts', person => 'id');

-- No one column names a pupil.
CREATE TABLE pupils (school int, no int, year int, PRIMARY KEY (school, no));
CREATE TABLE marks (school int, pupil_no int, mark int, FOREIGN KEY (school, pupil_no) REFERENCES pupils);
INSERT INTO pupils SELECT n % 3, n / 3, n % 2 FROM generate_series(1, 90) n;
INSERT INTO marks SELECT school, no, no + n FROM pupils, generate_series(0, school) n;
SELECT pgveil.protect_rows('pupils');

-- Every key starts with the tenant. Notes and calls each have ten rows whose key matches no client.
CREATE TABLE clients (tenant int, id int, plan int, PRIMARY KEY (tenant, id));
CREATE TABLE invoices (tenant int NOT NULL, client_id int, due int, FOREIGN KEY (tenant, client_id) REFERENCES clients);
CREATE TABLE notes (tenant int, client_id int, FOREIGN KEY (tenant, client_id) REFERENCES clients);
CREATE TABLE calls (tenant int NOT NULL, client_id int);
INSERT INTO clients SELECT n % 3, n, n % 2 FROM generate_series(1, 90) n;
INSERT INTO invoices SELECT tenant, id, id + n FROM clients, generate_series(0, tenant) n;
INSERT INTO notes SELECT CASE WHEN id > 10 THEN tenant END, id FROM clients;
INSERT INTO calls SELECT CASE WHEN id > 10 THEN tenant ELSE 9 END, id FROM clients;
ALTER TABLE calls ADD FOREIGN KEY (tenant, client_id) REFERENCES clients NOT VALID;
SELECT pgveil.protect('clients', person => 'id');

-- As in a warehouse, with no foreign keys. Some receipts name a buyer who does not exist.
CREATE TABLE buyers (id int PRIMARY KEY, segment int);
CREATE TABLE receipts (store int, no int, buyer int, PRIMARY KEY (store, no));
CREATE TABLE lines (store int, receipt_no int, units int);
INSERT INTO buyers SELECT n, n % 3 FROM generate_series(1, 100) n;
INSERT INTO receipts SELECT n % 4, n / 4, 1 + n % 110 FROM generate_series(1, 400) n;
INSERT INTO lines SELECT store, no, units FROM receipts, generate_series(1, 1 + no % 3) units;
SELECT pgveil.link('receipts', 'buyer', 'buyers'), pgveil.link('lines', '{store, receipt_no}', 'receipts', '{store, no}');
SELECT pgveil.protect('buyers', person => 'id');
