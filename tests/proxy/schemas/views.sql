CREATE TYPE payment AS ENUM ('paid', 'due', 'waived');
CREATE TABLE hotels (id int PRIMARY KEY, region varchar(20), beds int);
CREATE TABLE guests (id int PRIMARY KEY, segment int, phone text);
CREATE TABLE stays (guest_id int REFERENCES guests, hotel_id int, day date, state payment, total int);
INSERT INTO hotels SELECT n, 'region ' || n % 2, n * 100 FROM generate_series(0, 3) n;
INSERT INTO guests SELECT n, n % 3, 'phone ' || n FROM generate_series(1, 100) n;
INSERT INTO stays
SELECT 1 + n % 91, n % 4, date '2024-01-01' + n, (enum_range(NULL::payment))[1 + n % 3], n % 50 FROM generate_series(1, 400) n;
SELECT pgveil.protect('guests', person => 'id'), pgveil.expose('hotels');

CREATE VIEW settled AS SELECT guest_id, hotel_id, total FROM stays WHERE state IN ('paid', 'waived');
CREATE VIEW bookings (who, segment, region, amount) AS
SELECT g.id, segment, region, total FROM guests g JOIN settled ON guest_id = g.id JOIN hotels h ON h.id = hotel_id
WHERE region LIKE 'region%' AND region NOT IN ('north', 'south');
CREATE VIEW spending AS SELECT guest_id, count(*) AS nights, sum(total) AS spent FROM settled GROUP BY guest_id;
CREATE VIEW last_stays AS
SELECT DISTINCT ON (guest_id) guest_id, CASE state WHEN 'due' THEN 'open' ELSE 'closed' END AS account
FROM stays ORDER BY guest_id, day DESC;
CREATE VIEW takings AS SELECT hotel_id, count(*) AS nights, sum(total) AS taken FROM settled GROUP BY hotel_id;
CREATE VIEW regions AS SELECT region, sum(beds) AS beds, min(id) AS first_hotel FROM hotels GROUP BY region;
CREATE VIEW contacts AS SELECT id, phone, segment FROM guests;
CREATE VIEW scores AS
SELECT guest_id, hotel_id, cbrt(total * 0.3 + hotel_id * 1.5 + extract(month FROM day) - 2) AS score FROM stays;
CREATE VIEW undeclared AS SELECT * FROM hotels;
SELECT pgveil.declare_view(name)
FROM unnest('{settled, bookings, spending, last_stays, takings, regions, contacts, scores}'::regclass[]) name;
SELECT pgveil.hide('contacts', 'phone'), pgveil.hide('regions', 'first_hotel');
