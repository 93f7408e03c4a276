ALTER TABLE pgveil._declarations
    ADD time_column text,  -- It says when a row happened.
    ADD closes_after interval,  -- How late a row may arrive.
    ADD reopenings jsonb NOT NULL DEFAULT '[]';  -- Only ever appended to. Each is [since, until].

-- A measurement of time that has closed outlives the refresh period. It reads nothing from this day on.
ALTER TABLE pgveil._measurements ADD closed_until date;
ALTER TABLE pgveil._holdings ADD closed_until date;
CREATE INDEX ON pgveil._holdings (analyst, topic, first_filter, closed_until) WHERE closed_until IS NOT NULL;
ALTER TABLE pgveil._purchases ADD is_permanent boolean NOT NULL DEFAULT false;  -- It has such a measurement.
