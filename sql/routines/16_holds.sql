-- Holds. That a private read failed can tell of one person, so its analyst gets no more until the steward has looked.

-- A proxy that cannot record an incident takes the lock instead, which needs no write. See engine/holds.py.
CREATE OR REPLACE FUNCTION pgveil._is_held(analyst text) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgveil._incidents i WHERE i.analyst = _is_held.analyst)
        OR NOT pg_try_advisory_xact_lock_shared(hashtext('pgveil hold'), hashtext(analyst));
END $$;

-- The proxy keeps this error to itself, and ends all of the analyst's statements together.
CREATE OR REPLACE FUNCTION pgveil._check_hold(analyst text) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF pgveil._is_held(analyst) THEN
        RAISE SQLSTATE 'PV001' USING MESSAGE = format('analyst "%s" is on hold', analyst);
    END IF;
END $$;

-- Those of the analysts who are on hold.
CREATE OR REPLACE FUNCTION pgveil.held(analysts text[]) RETURNS text[]
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
RETURN ARRAY(SELECT analyst FROM unnest(analysts) AS analyst WHERE pgveil._is_held(analyst));

-- Safe to repeat. It takes no text, since an error's can quote a private value.
CREATE OR REPLACE FUNCTION pgveil.record_incident(analyst text, charge bigint, state text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._commit_durably();
    INSERT INTO pgveil._incidents VALUES (charge, analyst, state) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        INSERT INTO pgveil.events (kind, actor, address, message, detail)
        SELECT 'incident', record_incident.analyst, l.address,
               format('the private read of charge %s failed with SQLSTATE %s', charge, state),
               jsonb_build_object('charge', charge, 'sqlstate', state, 'query', left(l.query, 2000))
        FROM (SELECT) AS one LEFT JOIN pgveil.ledger l ON l.id = charge;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgveil.lift_hold(name text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    charges bigint[];
BEGIN
    WITH lifted AS (DELETE FROM pgveil._incidents WHERE analyst = name RETURNING charge)
    SELECT array_agg(charge ORDER BY charge) INTO charges FROM lifted;
    IF charges IS NULL THEN
        RAISE undefined_object USING
            MESSAGE = format('no hold is recorded for analyst "%s"', name),
            HINT = 'SELECT subject FROM pgveil.alerts WHERE kind = ''hold'' AND active lists those who have one.';
    END IF;
    INSERT INTO pgveil.events (kind, message, detail)
    VALUES ('policy', format('lifted the hold on analyst %s', name), jsonb_build_object('charges', charges));
END $$;
