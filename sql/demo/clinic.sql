-- An invented group of clinics: 50,000 patients and their visits and prescriptions from 2022 to 2024.

CREATE TABLE clinics (
    id     integer NOT NULL,
    name   text    NOT NULL,
    city   text    NOT NULL,
    kind   text    NOT NULL,
    opened date    NOT NULL
);
COMMENT ON TABLE clinics IS 'One row per site. Nothing here is about a person.';
COMMENT ON COLUMN clinics.kind IS 'hospital or practice';

CREATE TABLE patients (
    id         integer NOT NULL,
    name       text    NOT NULL,
    birth_date date    NOT NULL,
    sex        text    NOT NULL,
    city       text    NOT NULL,
    insurance  text,
    smoker     boolean,
    bmi        numeric(3, 1)
);
COMMENT ON TABLE patients IS 'One row per person. All of them are invented.';
COMMENT ON COLUMN patients.sex IS 'F or M';
COMMENT ON COLUMN patients.insurance IS 'public, employer, private or none; NULL if not recorded';
COMMENT ON COLUMN patients.smoker IS 'NULL if never asked';
COMMENT ON COLUMN patients.bmi IS 'Body mass index in kg/m2; NULL for children and if never measured';

CREATE TABLE visits (
    id               integer   NOT NULL,
    patient_id       integer   NOT NULL,
    clinic_id        integer   NOT NULL,
    visited_at       timestamp NOT NULL,
    department       text      NOT NULL,
    diagnosis        text,
    cost             numeric(10, 2),
    duration_minutes integer   NOT NULL
);
COMMENT ON TABLE visits IS 'One row per visit. Some patients have none, and a few have over a hundred.';
COMMENT ON COLUMN visits.visited_at IS 'Local time, from 2022 to 2024';
COMMENT ON COLUMN visits.diagnosis IS 'NULL for a check-up that found nothing';
COMMENT ON COLUMN visits.cost IS 'In dollars; NULL if not billed';

CREATE TABLE prescriptions (
    id          integer NOT NULL,
    visit_id    integer NOT NULL,
    drug        text    NOT NULL,
    days_supply integer NOT NULL,
    cost        numeric(10, 2)
);
COMMENT ON TABLE prescriptions IS 'One row per drug prescribed. It belongs to a patient through its visit.';
COMMENT ON COLUMN prescriptions.cost IS 'In dollars; NULL if never collected';


-- Uniform in (0, 1). A hash of the seed and the arguments, because random() would depend on the query plan.
CREATE FUNCTION pg_temp.draw(key bigint, purpose text) RETURNS float8 LANGUAGE sql IMMUTABLE
RETURN ((hashint8extended(key, hashtextextended(purpose, /* seed */ 6543)) & 4294967295) + 0.5::float8)
       / 4294967296;

-- A factor with median 1 and a power-law tail (log-logistic). The smaller the shape, the heavier the tail.
CREATE FUNCTION pg_temp.factor(key bigint, purpose text, shape float8) RETURNS float8 LANGUAGE sql IMMUTABLE
RETURN (1 / pg_temp.draw(key, purpose) - 1) ^ (1 / shape);

-- Earlier choices are likelier.
CREATE FUNCTION pg_temp.pick(key bigint, purpose text, choices text[]) RETURNS text LANGUAGE sql IMMUTABLE
RETURN choices[1 + floor(cardinality(choices) * pg_temp.draw(key, purpose) ^ 1.5)];

-- A common condition has a weight, which falls away from its typical age. A rare one has a head count.
CREATE TEMPORARY TABLE conditions (
    id serial, diagnosis text, department text, cost float8, minutes integer, chronic boolean,
    weight float8, age integer, age_spread integer, smoker_risk float8, peak_day integer, patients integer
);
INSERT INTO conditions
    (diagnosis, department, cost, minutes, chronic, weight, age, age_spread, smoker_risk, peak_day)
VALUES
    (NULL,                'general practice',   90,  20, false, 14,   40, 60, 1,   NULL),
    ('common cold',       'general practice',   70,  12, false, 16,    0, 45, 1.2,  350),
    ('influenza',         'general practice',  110,  15, false, 10,   20, 60, 1.2,   25),
    ('ear infection',     'general practice',   85,  15, false, 20,    2,  7, 1,     40),
    ('hay fever',         'general practice',   75,  12, false,  8,   25, 22, 1,    130),
    ('urinary infection', 'general practice',   95,  15, false,  4,   55, 35, 1,   NULL),
    ('hypertension',      'cardiology',        140,  20, true,  16,   72, 18, 1.4, NULL),
    ('heart failure',     'cardiology',        900,  60, true,   5,   88, 13, 1.8, NULL),
    ('type 2 diabetes',   'endocrinology',     180,  25, true,   8,   66, 16, 1.3, NULL),
    ('hypothyroidism',    'endocrinology',     130,  20, true,   2,   55, 20, 1,   NULL),
    ('asthma',            'pulmonology',       160,  25, true,   5,   12, 28, 1.5, NULL),
    ('COPD',              'pulmonology',       380,  35, true,   1.5, 74, 14, 8,     15),
    ('pneumonia',         'emergency',        1500, 180, false,  4,   95, 35, 2,     20),
    ('fracture',          'emergency',        1200, 140, false,  3,   12, 50, 1,    200),
    ('appendicitis',      'emergency',        7000, 300, false,  0.5, 20, 18, 1,   NULL),
    ('back pain',         'orthopedics',       170,  25, false, 10,   48, 17, 1.2, NULL),
    ('osteoarthritis',    'orthopedics',       260,  30, true,   7,   78, 14, 1,   NULL),
    ('depression',        'psychiatry',        150,  50, true,   5,   38, 15, 1.5, NULL),
    ('anxiety',           'psychiatry',        140,  45, true,   5,   29, 12, 1.3, NULL),
    ('migraine',          'neurology',         210,  30, true,   3,   35, 13, 1,   NULL),
    ('eczema',            'dermatology',       120,  15, true,   4,    3, 25, 1,   NULL),
    ('lung cancer',       'oncology',         4200,  90, true,   0.2, 72, 11, 12,  NULL),
    ('colon cancer',      'oncology',         3800,  90, true,   0.5, 72, 13, 1.3, NULL);
INSERT INTO conditions (diagnosis, department, cost, minutes, chronic, patients)
VALUES
    ('sarcoidosis',       'pulmonology',       600,  40, true, 60),
    ('myasthenia gravis', 'neurology',        1100,  45, true, 36),
    ('Addison disease',   'endocrinology',     450,  35, true, 24),
    ('Wilson disease',    'neurology',         900,  45, true,  4),
    ('Gaucher disease',   'endocrinology',    9000, 120, true,  3),
    ('Fabry disease',     'cardiology',      11000, 150, true,  2),
    ('Pompe disease',     'neurology',       16000, 240, true,  1);

CREATE TEMPORARY TABLE treatments (diagnosis text, drug text, share float8, days integer, cost float8);
INSERT INTO treatments VALUES
    ('common cold',       'paracetamol',         0.25,  5,    5),
    ('influenza',         'oseltamivir',         0.35,  5,   45),
    ('influenza',         'paracetamol',         0.40,  5,    5),
    ('ear infection',     'amoxicillin',         0.70,  7,   12),
    ('hay fever',         'cetirizine',          0.65, 30,    9),
    ('hay fever',         'fluticasone',         0.30, 30,   22),
    ('urinary infection', 'nitrofurantoin',      0.90,  5,   18),
    ('hypertension',      'lisinopril',          0.50, 90,   14),
    ('hypertension',      'amlodipine',          0.35, 90,   12),
    ('heart failure',     'furosemide',          0.70, 30,    8),
    ('heart failure',     'bisoprolol',          0.55, 90,   25),
    ('type 2 diabetes',   'metformin',           0.75, 90,   15),
    ('type 2 diabetes',   'insulin glargine',    0.20, 30,  190),
    ('hypothyroidism',    'levothyroxine',       0.90, 90,   16),
    ('asthma',            'salbutamol',          0.70, 30,   28),
    ('asthma',            'fluticasone',         0.40, 30,   95),
    ('COPD',              'tiotropium',          0.70, 30,  240),
    ('pneumonia',         'amoxicillin',         0.60,  7,   14),
    ('pneumonia',         'azithromycin',        0.45,  5,   20),
    ('fracture',          'ibuprofen',           0.60, 10,    7),
    ('back pain',         'ibuprofen',           0.50, 14,    7),
    ('osteoarthritis',    'naproxen',            0.55, 30,   13),
    ('depression',        'sertraline',          0.60, 30,   15),
    ('anxiety',           'escitalopram',        0.45, 30,   17),
    ('migraine',          'sumatriptan',         0.65, 30,   35),
    ('eczema',            'hydrocortisone',      0.70, 14,   11),
    ('lung cancer',       'osimertinib',         0.20, 30, 9000),
    ('colon cancer',      'capecitabine',        0.50, 14,  700),
    ('sarcoidosis',       'prednisone',          0.70, 30,   10),
    ('myasthenia gravis', 'pyridostigmine',      0.90, 30,   80),
    ('Addison disease',   'hydrocortisone',      0.95, 90,   60),
    ('Wilson disease',    'penicillamine',       0.90, 30, 1500),
    ('Gaucher disease',   'imiglucerase',        0.90, 14, 12000),
    ('Fabry disease',     'agalsidase beta',     0.90, 14, 11000),
    ('Pompe disease',     'alglucosidase alfa',  0.90, 14, 20000);


INSERT INTO clinics VALUES
    (1, 'Northport General Hospital', 'Northport',  'hospital', '1962-05-14'),
    (2, 'Lakeside Medical Center',    'Lakeside',   'hospital', '1978-09-01'),
    (3, 'Millbrook Health Center',    'Millbrook',  'practice', '1991-03-18'),
    (4, 'Fairview Family Practice',   'Fairview',   'practice', '1999-10-04'),
    (5, 'Oakdale Clinic',             'Oakdale',    'practice', '2004-01-12'),
    (6, 'Riverton Clinic',            'Riverton',   'practice', '2009-06-22'),
    (7, 'Westfield Health Center',    'Westfield',  'practice', '2015-02-02'),
    (8, 'Stonehaven Surgery',         'Stonehaven', 'practice', '2019-11-11');

INSERT INTO patients
SELECT id,
       pg_temp.pick(id, 'given name', CASE sex
           WHEN 'F' THEN '{Maria,Anna,Sara,Emma,Nina,Mei,Amina,Julia,Priya,Rosa,Hana,Clara,Iris,Zoe,Lena}'
           ELSE '{David,Omar,Leo,Daniel,Ivan,Wei,Lucas,Arjun,Noah,Hugo,Kofi,Tomas,Felix,Sam,Ken}' END::text[])
           || ' '
           || pg_temp.pick(id, 'name start', '{Ash,Black,Brook,Fern,Hart,Hazel,Marl,Moss,Stan,Thorn,Wil}')
           || pg_temp.pick(id, 'name end', '{ton,ley,ford,wood,field,well,by,worth,more,wick,dale,croft}'),
       date '2021-12-31' - (age * 365.25)::integer,
       sex,
       -- The last two are villages without a clinic, small enough to be near the threshold for groups.
       ('{Northport,Lakeside,Millbrook,Fairview,Oakdale,Riverton,Westfield,Stonehaven,Elm Hollow,Gull Point}'
           ::text[])[width_bucket(pg_temp.draw(id, 'city'),
                                  '{0,.31,.52,.66,.77,.86,.925,.97,.9965,.9995}'::float8[])],
       CASE WHEN pg_temp.draw(id, 'insurance recorded') < 0.03 THEN NULL
            WHEN pg_temp.draw(id, 'public insurance') < CASE WHEN age >= 65 THEN 0.85 ELSE 0.25 END
                THEN 'public'
            ELSE pg_temp.pick(id, 'insurance', '{employer,employer,employer,private,private,none}') END,
       CASE WHEN pg_temp.draw(id, 'asked') > 0.08
            THEN age >= 18
                 AND pg_temp.draw(id, 'smoker') < CASE sex WHEN 'M' THEN 0.29 ELSE 0.22 END - age / 600
       END,
       CASE WHEN age >= 18 AND pg_temp.draw(id, 'measured') > 0.15
            THEN least(14 + (9 + least(age, 60) / 15) * pg_temp.factor(id, 'bmi', 5), 70) END
FROM generate_series(1, 50000) AS id,
     -- Ages at the start of 2022 are spread evenly up to 60 and thin out towards 96.
     LATERAL (SELECT pg_temp.draw(id, 'age') * (60 + 36 * pg_temp.draw(id, 'life span')) AS age) AS born,
     LATERAL (SELECT CASE WHEN pg_temp.draw(id, 'sex') < 0.48 + age / 1200 THEN 'F' ELSE 'M' END) AS s (sex);

CREATE TEMPORARY TABLE people AS
SELECT p.id, 2021 - extract(year FROM birth_date)::integer AS age,
       smoker IS TRUE AS smoker, c.id AS clinic_id
FROM patients AS p LEFT JOIN clinics AS c USING (city);
ANALYZE people, conditions;

-- For each age and habit, the common conditions as consecutive slices of (0, 1).
CREATE TEMPORARY TABLE risks AS
SELECT age, smoker, array_agg(start ORDER BY id) AS starts
FROM (
    SELECT years AS age, smoker, id,
           (sum(risk) OVER (person ORDER BY id) - risk) / sum(risk) OVER person AS start
    FROM generate_series(0, 96) AS years, unnest('{false,true}'::boolean[]) AS smoker, conditions,
         LATERAL (SELECT weight * exp(-0.5 * ((years - age)::float8 / age_spread) ^ 2)
                         * CASE WHEN smoker THEN smoker_risk ELSE 1 END AS risk) AS weighed
    WHERE weight IS NOT NULL
    WINDOW person AS (PARTITION BY years, smoker)
) AS slices
GROUP BY age, smoker;
ANALYZE risks;

-- Who came with what. A visit's key is its patient's id followed by three digits of its own.
CREATE TEMPORARY TABLE cases AS
SELECT key, p.id AS patient_id, clinic_id,
       CASE WHEN usual.chronic AND pg_temp.draw(key, 'follow-up') < 0.5 THEN usual.id
            ELSE width_bucket(pg_temp.draw(key, 'condition'), starts) END AS condition_id
FROM people AS p
JOIN risks USING (age, smoker)
JOIN conditions AS usual ON usual.id = width_bucket(pg_temp.draw(p.id, 'usual condition'), starts),
generate_series(p.id * 1000 + 1, p.id * 1000 + floor(least(
    (1.8 + (p.age / 45.0::float8) ^ 2 + smoker::integer * 0.7) * pg_temp.factor(p.id, 'visits', 2.2), 400
))::integer) AS key
UNION ALL
SELECT p.id * 1000 + 500 + c.id * 10 + n, p.id, clinic_id, c.id
FROM conditions AS c,
     LATERAL (SELECT * FROM people ORDER BY pg_temp.draw(id, c.diagnosis), id LIMIT c.patients) AS p,
     generate_series(1, 2 + p.id % 7) AS n
WHERE c.patients IS NOT NULL;
ANALYZE cases;

INSERT INTO visits
SELECT row_number() OVER (ORDER BY visited_at, key),
       patient_id, clinic_id, visited_at, department, diagnosis, cost, duration_minutes
FROM (
    SELECT key, patient_id, department, diagnosis,
           CASE WHEN clinic_id IS NULL OR department IN ('emergency', 'oncology')
                     OR pg_temp.draw(key, 'referred') < 0.1
                THEN 1 + (pg_temp.draw(patient_id, 'hospital') < 0.4)::integer
                ELSE clinic_id END AS clinic_id,
           CASE WHEN department = 'emergency'
                THEN day + floor(1440 * pg_temp.draw(key, 'time')) * interval '1 minute'
                ELSE workday + (32 + floor(40 * pg_temp.draw(key, 'time'))) * interval '15 minutes'
           END AS visited_at,
           -- Prices rise by 6% a year, and a long visit costs more.
           CASE WHEN pg_temp.draw(key, 'billed') > 0.02
                THEN cost * (1 + 0.06::float8 * year) * length * pg_temp.factor(key, 'cost', 3) END AS cost,
           ceil(minutes * length) AS duration_minutes
    FROM cases JOIN conditions ON conditions.id = condition_id,
    LATERAL (
        SELECT floor(3 * pg_temp.draw(key, 'year') ^ 0.95)::integer AS year,
               pg_temp.factor(key, 'length', 5) AS length,
               CASE WHEN peak_day IS NOT NULL AND pg_temp.draw(key, 'in season') < 0.7
                    THEN (730 + peak_day + 20 * ln(pg_temp.factor(key, 'day', 1)))::integer % 365
                    ELSE floor(365 * pg_temp.draw(key, 'day'))::integer END AS day_of_year
        OFFSET 0  -- Computes each once, not once for every use.
    ) AS drawn,
    LATERAL (SELECT make_date(2022 + year, 1, 1) + day_of_year AS day) AS dated,
    -- Only the emergency department works at weekends: others move to a day of the next week.
    LATERAL (
        SELECT day + CASE WHEN date_part('isodow', day) < 6 THEN 0
                          ELSE 8 - date_part('isodow', day)::integer + (key + patient_id) % 5 END AS workday
    ) AS moved
) AS unnumbered
WHERE visited_at < '2025-01-01';

INSERT INTO prescriptions
SELECT row_number() OVER (ORDER BY v.id, drug COLLATE "C"), v.id, drug, days,
       CASE WHEN pg_temp.draw(v.id, 'collected') > 0.06
            THEN t.cost * pg_temp.factor(v.id, 'price of ' || drug, 4) END
FROM visits AS v JOIN treatments AS t USING (diagnosis)
WHERE pg_temp.draw(v.id, drug) < share;

DROP TABLE conditions, treatments, people, risks, cases;
DROP FUNCTION pg_temp.pick, pg_temp.factor, pg_temp.draw;


-- Keys come last, since checking rows in bulk is much faster than one by one.
ALTER TABLE clinics ADD PRIMARY KEY (id);
ALTER TABLE patients ADD PRIMARY KEY (id);
ALTER TABLE visits ADD PRIMARY KEY (id),
    ADD FOREIGN KEY (patient_id) REFERENCES patients,
    ADD FOREIGN KEY (clinic_id) REFERENCES clinics;
ALTER TABLE prescriptions ADD PRIMARY KEY (id), ADD FOREIGN KEY (visit_id) REFERENCES visits;
CREATE INDEX ON visits (patient_id);
CREATE INDEX ON visits (visited_at);
CREATE INDEX ON prescriptions (visit_id);

ANALYZE clinics, patients, visits, prescriptions;
