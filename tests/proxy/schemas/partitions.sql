CREATE TABLE meters (id int PRIMARY KEY, zone int) PARTITION BY HASH (id);
CREATE TABLE meters_0 PARTITION OF meters FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE meters_1 PARTITION OF meters FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE readings (meter_id int REFERENCES meters, day date, kwh int) PARTITION BY RANGE (day);
CREATE TABLE readings_old PARTITION OF readings FOR VALUES FROM (MINVALUE) TO ('2024-01-01');
CREATE TABLE readings_new PARTITION OF readings DEFAULT;
INSERT INTO meters SELECT n, n % 4 FROM generate_series(1, 80) n;
INSERT INTO readings SELECT id, date '2023-12-30' + n, id + n FROM meters, generate_series(0, zone + 1) n;

CREATE TABLE ballots (ward int, vote int) PARTITION BY LIST (ward);
CREATE TABLE ballots_0 PARTITION OF ballots FOR VALUES IN (0);
CREATE TABLE ballots_1 PARTITION OF ballots FOR VALUES IN (1);
INSERT INTO ballots SELECT n % 2, (n <= 8)::int FROM generate_series(1, 40) n;
SELECT pgveil.protect('meters', person => 'id'), pgveil.protect_rows('ballots');
