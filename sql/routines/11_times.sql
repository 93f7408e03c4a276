-- When a table's rows happened, and which of its finished times are to be measured again.

CREATE OR REPLACE FUNCTION pgveil._add_reopening(target regclass, since jsonb, until jsonb) RETURNS void LANGUAGE sql AS $$
    UPDATE pgveil._declarations SET reopenings = reopenings || jsonb_build_array(jsonb_build_array(since, until))
    WHERE relation = target
$$;

-- NULL for the column removes it.
CREATE OR REPLACE FUNCTION pgveil.set_time("table" regclass, "column" text, closes_after interval DEFAULT '1 day')
RETURNS void SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    attribute pgveil._attributes;
BEGIN
    PERFORM pgveil._begin_limiting("table"), pgveil._check_private("table");
    IF "column" IS NOT NULL THEN
        attribute := pgveil._declared_column("table", "column");
        IF attribute.is_virtual OR NOT pgveil._is_time(attribute.type) THEN
            RAISE datatype_mismatch USING
                MESSAGE = format('column %L of %s is not a stored date or timestamp', "column", "table"),
                HINT = 'Name the column that says when a row happened.';
        ELSIF (closes_after BETWEEN '0' AND '3650 days') IS NOT TRUE THEN
            RAISE invalid_parameter_value USING
                MESSAGE = 'closes_after must be from 0 to 3650 days',
                HINT = 'It says how late a row may arrive. For example: closes_after => ''6 hours''.';
        END IF;
    END IF;
    PERFORM pgveil._retime("table") FROM pgveil._declarations
    WHERE relation = "table" AND time_column IS DISTINCT FROM "column";
    PERFORM pgveil._add_reopening("table", NULL, NULL) FROM pgveil._declarations
    WHERE relation = "table" AND time_column IS NOT NULL AND time_column IS DISTINCT FROM "column";
    UPDATE pgveil._declarations
    SET time_column = "column", closes_after = CASE WHEN "column" IS NOT NULL THEN set_time.closes_after END
    WHERE relation = "table";
END $$;

-- In ISO 8601. A column without a zone is compared with the caller's local time.
CREATE OR REPLACE FUNCTION pgveil._spell_moment(moment timestamptz, type regtype) RETURNS jsonb STABLE LANGUAGE sql
RETURN CASE WHEN type = 'timestamptz'::regtype THEN to_jsonb(moment) ELSE to_jsonb(moment::timestamp) END;

-- What was stored of the rows from `since`, and before `until`, serves no more. NULL is no limit.
CREATE OR REPLACE FUNCTION pgveil.reopen("table" regclass, since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS void SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    type regtype;
BEGIN
    PERFORM pgveil._begin_limiting("table"), pgveil._check_private("table");
    since := nullif(since, '-infinity');
    until := nullif(until, 'infinity');
    IF since >= until OR EXISTS (SELECT FROM unnest(ARRAY[since, until]) AS moment
                                 WHERE moment NOT BETWEEN '0002-01-01' AND '9999-01-01') THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'since must be before until, and both in the years 2 to 9998',
            HINT = 'The range ends just before until. For one day, give that day and the next.';
    END IF;
    SELECT a.type INTO type FROM pgveil._declarations d JOIN pgveil._attributes a USING (relation)
    WHERE relation = "table" AND a.name = d.time_column;
    IF NOT FOUND AND coalesce(since, until) IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s has no time column', "table"),
            HINT = 'Reopen that range of the table that has the time, or leave out since and until.';
    END IF;
    PERFORM pgveil._add_reopening("table", pgveil._spell_moment(since, type), pgveil._spell_moment(until, type));
    PERFORM pgveil._log_table("table"::text, concat(
        'was reopened', ' from ' || (pgveil._spell_moment(since, type) #>> '{}'),
        ' until ' || (pgveil._spell_moment(until, type) #>> '{}')));
END $$;
