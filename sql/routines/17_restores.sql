-- A restored backup must not give budget back. Proxies remember how far the ledger had come, and the steward
-- enters what is missing.

-- Takes what a proxy remembers, and returns what it should remember from now on.
CREATE OR REPLACE FUNCTION pgveil.witness(seen jsonb) RETURNS jsonb
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    -- A restore loads the rows before it makes the keys. Until then none is lost, and a row of ours could break it.
    IF EXISTS (SELECT FROM pg_class WHERE relnamespace = 'pgveil'::regnamespace AND NOT relhasindex
                                      AND relname IN ('ledger', '_total_spend', '_rollbacks', 'events')) THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'schema pgveil is still being restored';
    ELSIF NOT pgveil._remembers(seen) THEN
        INSERT INTO pgveil._rollbacks VALUES (decode(seen ->> 'head', 'hex'), seen) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            INSERT INTO pgveil.events (kind, message, detail)
            VALUES ('rollback', format('the ledger has lost row %s, which a proxy had seen', seen -> 'charges'), seen);
        END IF;
        RETURN seen;
    END IF;
    RETURN (SELECT pgveil._mark(t, (SELECT coalesce(jsonb_object_agg(analyst, lifetime_rho::text), '{}')
                                    FROM pgveil._analyst_spend))
            FROM pgveil._total_spend t);
END $$;

CREATE OR REPLACE FUNCTION pgveil._enter_spend(name text, rho numeric, delta numeric, note text) RETURNS void
LANGUAGE sql AS $$
SELECT pgveil._append(ROW(NULL, NULL, name, note, rho, delta, NULL, 'recorded', NULL, '{}', '{}', NULL, NULL, NULL,
                          NULL, NULL, NULL),
                      pgveil._lock_spend(), (SELECT a FROM pgveil._accounts a WHERE analyst = name))
$$;

-- Spend that no proxy of this database saw: on a clone, or after the backup that was restored. No limit refuses it.
CREATE OR REPLACE FUNCTION pgveil.record_spend(analyst text, rho numeric, note text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    IF note IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'note must say where the spend happened';
    END IF;
    PERFORM pgveil._check_analyst(analyst), pgveil._lock_spend();
    PERFORM pgveil._enter_spend(analyst, rho, pgveil._delta_for(pgveil._account(analyst, rho, pgveil._reaching(NULL)), rho), note);
END $$;

-- Enters what proxies saw and the ledger has lost, and lets them answer again.
CREATE OR REPLACE FUNCTION pgveil.record_missing_spend() RETURNS TABLE (analyst text, rho numeric)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    lost jsonb;
    rest record;
BEGIN
    PERFORM pgveil._lock_spend();
    FOR lost IN SELECT seen FROM pgveil._rollbacks WHERE NOT recorded ORDER BY seen -> 'charges' DESC LOOP
        -- Charges since the restore are new spend. They make up for nothing.
        SELECT (lost ->> 'rho')::numeric - coalesce(sum(rho), 0) AS rho,
               greatest(0, (lost ->> 'delta')::numeric - coalesce(sum(delta), 0)) AS delta
        INTO rest FROM pgveil._making_up_for(lost) WHERE reused_from IS NULL;
        FOR analyst, rho IN
            SELECT key, value::numeric - coalesce(sum(l.rho), 0)
            FROM jsonb_each_text(lost -> 'analysts') LEFT JOIN pgveil._making_up_for(lost) l ON l.analyst = key
            GROUP BY key, value ORDER BY key
        LOOP
            CONTINUE WHEN rho <= 0;
            PERFORM pgveil._enter_spend(analyst, rho, rest.delta, pgveil._lost_note());
            rest.rho := rest.rho - rho;
            rest.delta := 0;
            RETURN NEXT;
        END LOOP;
        -- A reservation whose settlement was lost can make up for all of the lost rho, and for none of the delta.
        IF rest.rho > 0 OR rest.delta > 0 THEN
            analyst := 'pgveil_unknown';
            rho := greatest(0, rest.rho);
            PERFORM pgveil._enter_spend(analyst, rho, rest.delta, pgveil._lost_note());
            RETURN NEXT;
        END IF;
    END LOOP;
    UPDATE pgveil._rollbacks SET recorded = true WHERE NOT recorded;
END $$;

CREATE OR REPLACE FUNCTION pgveil._lost_note() RETURNS text
IMMUTABLE LANGUAGE sql RETURN 'lost when the ledger went backwards';

CREATE OR REPLACE FUNCTION pgveil._making_up_for(lost jsonb) RETURNS SETOF pgveil.ledger STABLE LANGUAGE sql AS $$
SELECT * FROM pgveil.ledger WHERE at <= (lost ->> 'at')::timestamptz OR (kind, query) = ('recorded', pgveil._lost_note())
$$;
