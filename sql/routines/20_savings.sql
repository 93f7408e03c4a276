-- What declarations would have saved, as proxies estimate it from plans and noisy values. Only the console reads it.

CREATE OR REPLACE FUNCTION pgveil.record_savings(savings jsonb) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
INSERT INTO pgveil._savings AS s
SELECT (pgveil._now() AT TIME ZONE 'UTC')::date, declaration, format('%I.%I', "table" ->> 0, "table" ->> 1), "column",
       count(*), sum(rho)
FROM jsonb_to_recordset(savings) AS r (declaration text, "table" jsonb, "column" text, rho numeric)
GROUP BY 2, 3, 4 ORDER BY 2, 3, 4
ON CONFLICT (day, declaration, "table", "column") DO UPDATE SET reads = s.reads + excluded.reads, rho = s.rho + excluded.rho
$$;

CREATE OR REPLACE VIEW pgveil.savings AS SELECT day, declaration, "table", "column", reads, rho FROM pgveil._savings;
