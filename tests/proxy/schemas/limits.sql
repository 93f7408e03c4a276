CREATE TABLE tips AS
SELECT pid, CASE pid WHEN 1 THEN 5000 WHEN 2 THEN -5000 WHEN 3 THEN NULL ELSE pid END AS amount, pid AS unranged
FROM generate_series(1, 60) pid, generate_series(1, CASE WHEN pid = 7 THEN 40 ELSE 1 + pid % 3 END);
CREATE TABLE wages AS SELECT n * 10 - 100 AS wage FROM generate_series(1, 60) n;
SELECT pgveil.protect('tips', person => 'pid'), pgveil.protect_rows('wages');
SELECT pgveil.set_range('tips', 'amount', -10, 100), pgveil.set_row_limit('tips', 4);
SELECT pgveil.set_range('wages', 'wage', 0, 300);
