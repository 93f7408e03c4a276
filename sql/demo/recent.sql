-- The clinic's visits and prescriptions from 2025 until now. It follows clinic.sql, and changes no row.
--
-- Each later year repeats a third of the visits of 2022 to 2024, drawn afresh and moved by up to two weeks.
-- That keeps the pace, the seasons and each patient's conditions. A year of 52 weeks keeps the weekday.

-- Uniform in (0, 1), and the same on every load.
CREATE FUNCTION pg_temp.draw(key bigint, purpose text) RETURNS float8 LANGUAGE sql IMMUTABLE
RETURN ((hashint8extended(key, hashtextextended(purpose, /* seed */ 2025)) & 4294967295) + 0.5::float8)
       / 4294967296;

CREATE TEMPORARY TABLE repeats AS
SELECT (SELECT max(id) FROM visits) + row_number() OVER (ORDER BY moved, key) AS id, v.id AS original,
       patient_id, clinic_id, moved AS visited_at, department, diagnosis,
       -- Prices still rise by 6% of 2022's each year, and a long visit costs more.
       cost * length * (1 + 0.06::float8 * year) / (1 + 0.06::float8 * (date_part('year', visited_at) - 2022))
           AS cost,
       greatest(1, round(duration_minutes * length)) AS duration_minutes
FROM visits AS v,
     generate_series(3, (current_date - date '2022-01-01') / 364) AS year,
     LATERAL (SELECT v.id * 1000::bigint + year AS key) AS keyed,
     LATERAL (
         SELECT 0.8::float8 + 0.4::float8 * pg_temp.draw(key, 'length') AS length,
                visited_at::date - date '2022-01-01'
                    + 7 * floor(5 * pg_temp.draw(key, 'week') - 2)::integer AS day
     ) AS drawn,
     LATERAL (SELECT date '2022-01-01' + 364 * year + (364 + day) % 364 + visited_at::time AS moved) AS dated
WHERE pg_temp.draw(key, 'repeated') < 1 / 3::float8 AND moved >= '2025-01-01' AND moved <= localtimestamp;
ANALYZE repeats;

-- Checking rows in bulk is much faster than one by one.
ALTER TABLE visits DROP CONSTRAINT visits_patient_id_fkey, DROP CONSTRAINT visits_clinic_id_fkey;
ALTER TABLE prescriptions DROP CONSTRAINT prescriptions_visit_id_fkey;

INSERT INTO visits
SELECT id, patient_id, clinic_id, visited_at, department, diagnosis, cost, duration_minutes
FROM repeats ORDER BY id;

INSERT INTO prescriptions
SELECT (SELECT max(id) FROM prescriptions) + row_number() OVER (ORDER BY r.id, p.id), r.id, drug, days_supply,
       p.cost * (0.8::float8 + 0.4::float8 * pg_temp.draw(r.id, 'price of ' || drug))
FROM repeats AS r JOIN prescriptions AS p ON p.visit_id = r.original;

ALTER TABLE visits ADD FOREIGN KEY (patient_id) REFERENCES patients,
    ADD FOREIGN KEY (clinic_id) REFERENCES clinics;
ALTER TABLE prescriptions ADD FOREIGN KEY (visit_id) REFERENCES visits;
COMMENT ON COLUMN visits.visited_at IS 'Local time, from 2022 until the demo started';

DROP TABLE repeats;
DROP FUNCTION pg_temp.draw;
ANALYZE visits, prescriptions;
