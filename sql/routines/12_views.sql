-- Declaring views. A proxy compiles a view's definition like an analyst's subquery, so the reader gets no grant on it.

CREATE OR REPLACE FUNCTION pgveil._check_reads(target regclass) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    unseen record;
BEGIN
    SELECT string_agg(relation::text, ', ' ORDER BY relation::text) FILTER (WHERE number IS NULL) AS relations,
           string_agg(format('%s.%I', relation, attname), ', ' ORDER BY relation::text, number)
               FILTER (WHERE number IS NOT NULL) AS columns
    INTO unseen FROM pgveil._unseen_reads LEFT JOIN pg_attribute ON attrelid = relation AND attnum = number
    WHERE view = target;
    IF unseen.relations IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s reads what is not declared: %s', target, unseen.relations),
            HINT = 'Declare each first, with pgveil.protect, pgveil.expose or pgveil.declare_view.';
    ELSIF unseen.columns IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s reads columns that analysts cannot see: %s', target, unseen.columns),
            HINT = 'Make them visible with pgveil.show, or leave them out of the view.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil._check_unfiltered(view regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (pgveil._declaration(view)).row_filter IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('a table called %s had a row filter', view),
            HINT = format('A view has no filter of its own. To give it up, call pgveil.forget(%L) first.', view);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil.declare_view(view regclass) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._begin_declaring(view), pgveil._check_table(view, as_view => true);
    IF EXISTS (SELECT FROM pgveil._declarations WHERE relation = view AND kind <> 'view') THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s was declared as a table', view),
            HINT = 'A view has no person, filter or limits of its own. To give those up, call pgveil.undeclare first.';
    END IF;
    PERFORM pgveil._check_was_not_private(view), pgveil._declare(view, 'view'), pgveil._check_unfiltered(view);
    PERFORM pgveil._check_reads(view), pgveil._record_view_texts(), pgveil._warn_of_closed();
END $$;
