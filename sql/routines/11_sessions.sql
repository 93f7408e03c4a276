-- Ids of sessions, baskets and the like: each value is one person's, though it repeats and is no foreign key.
-- Nothing here checks the rows. The rewriter adds the owner wherever it relies on the declaration.

CREATE OR REPLACE FUNCTION pgveil.belongs_to_person("table" regclass, "column" text, belongs boolean DEFAULT true)
RETURNS void SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    attribute pgveil._attributes;
BEGIN
    PERFORM pgveil._begin_limiting("table"), pgveil._check_private("table");
    UPDATE pgveil._declared_columns SET belongs_to_person = nullif(belongs, false)
    WHERE relation = "table" AND name = "column";
    IF FOUND AND belongs IS NOT TRUE THEN
        RETURN;  -- Even if the column has gone.
    END IF;
    attribute := pgveil._declared_column("table", "column");
    IF (pgveil._declaration("table")).kind = 'details' THEN
        RAISE wrong_object_type USING
            MESSAGE = format('several people can share a row of %s', "table"),
            HINT = 'Name a table that pgveil.protect reached.';
    ELSIF coalesce(pgveil._compares_as(attribute.type), 'bool'::regtype) IN ('bool'::regtype, 'anyenum'::regtype) THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('column %L of %s cannot hold an id', "column", "table"),
            HINT = 'Name the id of a session, a basket or the like: a number, a text or a uuid.';
    END IF;
END $$;
