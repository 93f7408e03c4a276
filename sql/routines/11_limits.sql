-- Ranges, lists of values, row limits, sensitive columns and row filters. NULL removes each.

CREATE OR REPLACE FUNCTION pgveil._begin_limiting(target regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_declaring(target);
    IF (pgveil._declaration(target)).kind = 'view' THEN
        RAISE wrong_object_type USING
            MESSAGE = format('%s is a view', target), HINT = 'Declare this on the table that it reads.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil.set_range("table" regclass, "column" text, low numeric, high numeric) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    type oid;
    ends numeric[] := nullif(ARRAY[low, high], '{NULL, NULL}');
BEGIN
    PERFORM pgveil._begin_limiting("table");
    type := (pgveil._declared_column("table", "column")).type;
    IF ends IS NOT NULL AND NOT pgveil._is_number(type) THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('column %L of %s is not a number', "column", "table"),
            HINT = 'Only integer, numeric and floating-point columns have a range.';
    ELSIF ends IS NOT NULL AND (-1e30 < low AND low < high AND high < 1e30) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a range needs low below high, and both under 1e30 in size',
            HINT = 'To remove the range, give NULL for both.';
    END IF;
    UPDATE pgveil._declared_columns SET range = ends WHERE relation = "table" AND name = "column";
END $$;

-- Reads a list as values of a column, in the caller's zone and date style. JSON spells each in one way.
-- A literal goes through the type's own input function, and so through nobody's cast.
CREATE OR REPLACE FUNCTION pgveil._read_values(attribute pgveil._attributes, list text) RETURNS text[]
SET extra_float_digits = 1 LANGUAGE plpgsql AS $$
DECLARE
    spelt text[];
    unfit text;
BEGIN
    EXECUTE format($query$
        SELECT array_agg(to_jsonb(stored) #>> '{}' ORDER BY stored),
               min(to_jsonb(given) #>> '{}') FILTER (WHERE stored <> given)
        FROM (SELECT DISTINCT given, given::%s AS stored FROM unnest(%L::%s[]) AS given WHERE given IS NOT NULL) AS each
    $query$, format_type(attribute.type, attribute.typmod), list, format_type(attribute.type, -1)) INTO spelt, unfit;
    IF unfit IS NOT NULL THEN
        RAISE data_exception USING MESSAGE = format('%L would be cut or rounded', unfit);
    END IF;
    RETURN spelt;
EXCEPTION WHEN data_exception THEN
    RAISE invalid_parameter_value USING
        MESSAGE = format('these are not values of column %L: %s', attribute.name, SQLERRM),
        HINT = format('Give an array of values of type %s.', format_type(attribute.type, attribute.typmod));
END $$;

-- This one takes a bare literal, such as '{a, b}', and NULL.
CREATE OR REPLACE FUNCTION pgveil.set_values("table" regclass, "column" text, "values" text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    attribute pgveil._attributes;
    spelt text[];
BEGIN
    PERFORM pgveil._begin_limiting("table"), pgveil._check_private("table");
    attribute := pgveil._declared_column("table", "column");
    IF "values" IS NOT NULL THEN
        IF NOT pgveil._is_listable(attribute.type) THEN
            RAISE datatype_mismatch USING
                MESSAGE = format('analysts cannot group by column %L of %s', "column", "table"),
                HINT = 'List the values of a text, number, date, time or uuid column.';
        END IF;
        spelt := pgveil._read_values(attribute, "values");
        IF spelt IS NULL OR cardinality(spelt) > 10000 OR octet_length(spelt::text) > 1000000 THEN
            RAISE invalid_parameter_value USING
                MESSAGE = 'a list has 1 to 10,000 values other than NULL, and at most 1 MB',
                HINT = 'To remove the list, give NULL. Put a longer one in a public table, with a foreign key to it.';
        END IF;
    END IF;
    UPDATE pgveil._declared_columns SET listed_values = spelt WHERE relation = "table" AND name = "column";
END $$;

CREATE OR REPLACE FUNCTION pgveil.set_values("table" regclass, "column" text, "values" anyarray) RETURNS void
SET search_path = pg_catalog, pg_temp SET extra_float_digits = 1 LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil.set_values("table", "column", CASE WHEN "values" IS NOT NULL THEN concat("values") END);
END $$;

CREATE OR REPLACE FUNCTION pgveil.set_row_limit("table" regclass, rows int) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_limiting("table"), pgveil._check_private("table");
    IF rows < 1 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a row limit is at least 1', HINT = 'To remove it, give NULL.';
    END IF;
    UPDATE pgveil._declarations SET row_limit = rows WHERE relation = "table";
END $$;

CREATE OR REPLACE FUNCTION pgveil.set_sensitive("table" regclass, "column" text, l int) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    attribute pgveil._attributes;
BEGIN
    PERFORM pgveil._begin_limiting("table"), pgveil._check_private("table");
    UPDATE pgveil._declared_columns SET diversity = l WHERE relation = "table" AND name = "column";
    IF FOUND AND l IS NULL THEN
        RETURN;  -- Even if the column has gone.
    END IF;
    attribute := pgveil._declared_column("table", "column");
    IF l < 2 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'l is at least 2', HINT = 'To remove it, give NULL.';
    ELSIF attribute.is_virtual OR pgveil._compares_as(attribute.type) IS NULL THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('the different values of column %L of %s cannot be counted', "column", "table"),
            HINT = 'Use a stored column of a scalar type with an equality operator.';
    END IF;
END $$;

-- Takes the filter from the one check on `probe`. Nothing here evaluates it.
CREATE OR REPLACE FUNCTION pgveil._store_filter(target regclass, probe regclass) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    condition pg_constraint := (SELECT c FROM pg_constraint c WHERE conrelid = probe AND contype = 'c');
    needed text[] := pgveil._column_names(probe, condition.conkey);
    own_function regprocedure := (
        SELECT min(refobjid) FROM pg_depend
        WHERE classid = 'pg_constraint'::regclass AND objid = condition.oid AND refclassid = 'pg_proc'::regclass);
BEGIN
    PERFORM pgveil._begin_limiting(target);
    IF own_function IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('a row filter cannot call %s', own_function), HINT = 'Use built-in functions only.';
    ELSIF 1 > ANY (condition.conkey)
          OR EXISTS (SELECT FROM unnest(needed) AS wanted, pgveil._declared_column(target, wanted)
                     WHERE is_virtual) THEN
        RAISE feature_not_supported USING
            MESSAGE = 'a row filter cannot use a whole row, a system column or a virtual column',
            HINT = 'Name stored columns of the table.';
    END IF;
    UPDATE pgveil._declarations SET row_filter = pgveil._spelling(probe), filter_columns = needed
    WHERE relation = target;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_filterable(target regclass) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
AS 'SELECT pgveil._begin_limiting(target)';

-- An empty temporary table with the same name and columns, as their base types.
CREATE OR REPLACE FUNCTION pgveil._create_probe(target regclass) RETURNS regclass
SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    name text := format('pg_temp.%I', pgveil._table_name(target) ->> 1);
BEGIN
    EXECUTE format('CREATE TABLE %s (%s)', name, (
        SELECT string_agg(format('%I %s', attname, format_type(base.type, base.typmod)), ', ')
        FROM pg_attribute, pgveil._base_type(atttypid, atttypmod) AS base
        WHERE attrelid = target AND attnum > 0 AND NOT attisdropped));
    RETURN name;
END $$;

-- PostgreSQL parses the condition with the caller's own rights and search path, as a check on an empty table.
-- That rules out subqueries, aggregates and other tables' columns.
CREATE OR REPLACE FUNCTION pgveil.set_filter("table" regclass, condition text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    probe regclass;
    unread refcursor;
BEGIN
    PERFORM pgveil._check_filterable("table");
    IF condition IS NOT NULL THEN
        probe := pgveil._create_probe("table");
        BEGIN
            -- A cursor takes a single statement. Text that parses both bare and in brackets is one expression.
            OPEN unread FOR EXECUTE format(E'SELECT FROM %s WHERE %s\n', probe, condition);
            CLOSE unread;
            EXECUTE format(E'ALTER TABLE %s ADD CHECK (%s\n) NOT VALID', probe, condition);
        EXCEPTION WHEN syntax_error_or_access_rule_violation OR feature_not_supported OR data_exception THEN
            RAISE USING
                ERRCODE = CASE SQLSTATE WHEN '42P11' THEN '42601' ELSE SQLSTATE END,
                MESSAGE = 'this is no row filter: ' || CASE SQLSTATE WHEN '42P11' THEN 'it has a second statement'
                                                       ELSE replace(SQLERRM, 'check constraint', 'row filter') END,
                HINT = 'Write one condition on the table''s own columns, such as deleted_at IS NULL.';
        END;
    END IF;
    PERFORM pgveil._store_filter("table", probe);
    IF probe IS NOT NULL THEN
        EXECUTE format('DROP TABLE %s', probe);
    END IF;
END $$;
