-- Renters, branches and clerks all point at addresses. The last 20 renters live with the first 20, and ten have no address.
CREATE SCHEMA rentals;
CREATE TABLE rentals.areas (area_id int PRIMARY KEY, area text);
CREATE TABLE rentals.spots (spot_id int PRIMARY KEY, altitude int);
CREATE TABLE rentals.homes (
    home_id int PRIMARY KEY, area_id int NOT NULL REFERENCES rentals.areas, spot_id int REFERENCES rentals.spots,
    floor int, phone text UNIQUE);
CREATE TABLE rentals.branches (branch_id int PRIMARY KEY, home_id int REFERENCES rentals.homes);
CREATE TABLE rentals.clerks (clerk_id int PRIMARY KEY, home_id int REFERENCES rentals.homes);
CREATE TABLE rentals.renters (
    renter_id int PRIMARY KEY, home_id smallint REFERENCES rentals.homes, branch_id int REFERENCES rentals.branches);
CREATE TABLE rentals.depots (zone text, no int, lift boolean, PRIMARY KEY (zone, no));
CREATE TABLE rentals.hires (
    hire_id serial PRIMARY KEY, renter_id int NOT NULL REFERENCES rentals.renters, fee int, depot_no int, zone text);
INSERT INTO rentals.areas SELECT n, 'area ' || n FROM generate_series(0, 3) n;
INSERT INTO rentals.spots SELECT n, n % 5 FROM generate_series(1, 206) n;
INSERT INTO rentals.homes SELECT n, n % 4, n, n % 7, '555-' || n FROM generate_series(1, 206) n;
INSERT INTO rentals.branches VALUES (0, 201), (1, 202);
INSERT INTO rentals.clerks VALUES (0, 203), (1, 1);
INSERT INTO rentals.renters SELECT n, CASE WHEN n <= 220 THEN 1 + (n - 1) % 200 END, n % 2 FROM generate_series(1, 230) n;
INSERT INTO rentals.depots SELECT zone, no, no % 3 = 0 FROM unnest('{a, b}'::text[]) zone, generate_series(1, 150) no;
INSERT INTO rentals.hires (renter_id, fee, depot_no, zone)
SELECT renter_id, n + renter_id % 9, 1 + renter_id % 150, CASE WHEN n < 3 THEN 'a' ELSE 'b' END
FROM rentals.renters, generate_series(1, 1 + renter_id % 4) n;
CREATE VIEW rentals.residents AS SELECT renter_id, floor, area_id FROM rentals.renters JOIN rentals.homes USING (home_id);

SELECT pgveil.link('rentals.hires', '{depot_no, zone}', 'rentals.depots', '{no, zone}');
SELECT pgveil.protect('rentals.renters', person => 'renter_id');
SELECT pgveil.protect_details('rentals.homes'), pgveil.protect_details('rentals.spots'), pgveil.protect_details('rentals.depots');
SELECT pgveil.expose('rentals.areas'), pgveil.expose('rentals.branches', hide => '{home_id}');
SELECT pgveil.declare_view('rentals.residents');

-- Each row is a person, with a filter on either side.
CREATE TABLE rentals.cars (plate text PRIMARY KEY, seats int, scrapped boolean);
CREATE TABLE rentals.drivers (plate varchar(9) REFERENCES rentals.cars, age int, banned boolean);
INSERT INTO rentals.cars SELECT n, 2 + n % 3, n % 10 = 0 FROM generate_series(1, 100) n;
INSERT INTO rentals.drivers SELECT 1 + n % 100, 20 + n % 2, n % 7 = 0 FROM generate_series(1, 150) n;
SELECT pgveil.protect_rows('rentals.drivers'), pgveil.protect_details('rentals.cars');
SELECT pgveil.set_filter('rentals.drivers', 'NOT banned'), pgveil.set_filter('rentals.cars', 'NOT scrapped');
