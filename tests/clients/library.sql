-- A lending library, as analysts should see it.

CREATE TYPE plan AS ENUM ('child', 'adult', 'senior');
CREATE TABLE branches (id int PRIMARY KEY, city varchar(30) NOT NULL UNIQUE);
CREATE TABLE members (id int PRIMARY KEY, branch_id int REFERENCES branches, plan plan, born date);
CREATE TABLE loans (
    id int PRIMARY KEY, member_id int NOT NULL REFERENCES members,
    genre text, taken_at timestamptz, days int, fee numeric(6, 2));
COMMENT ON TABLE loans IS 'One row for each book lent';
COMMENT ON COLUMN loans.fee IS 'In euros';

INSERT INTO branches VALUES (1, 'Łódź'), (2, 'Ghent'), (3, 'Porto');
INSERT INTO members
SELECT n, 1 + n % 3, (enum_range(NULL::plan))[1 + n % 7 % 3], date '1950-01-01' + n * 37
FROM generate_series(1, 600) n;
INSERT INTO loans
SELECT n, 1 + n % 600, (ARRAY['crime', 'history', 'poetry', 'travel'])[1 + n % 13 % 7 % 4],
       timestamptz '2024-01-01 00:00Z' + n * interval '1 hour', 1 + n % 29, n % 11 * 0.25
FROM generate_series(1, 3000) n;
