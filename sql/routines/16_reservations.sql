-- A statement with a target reserves a ceiling before it reads, and settles for what it used before it replies.

-- However little a scan measures, it costs this much: cheap scans would buy a stopwatch many samples.
CREATE OR REPLACE FUNCTION pgveil._least_cost(rho numeric) RETURNS numeric IMMUTABLE LANGUAGE sql RETURN least(rho, 3e-5);

-- Once less than this is left of a budget, a ceiling of `rho` shrinks with what is left, down to the floor. So one hard
-- statement does not take what would answer many easy ones.
CREATE OR REPLACE FUNCTION pgveil._taper_start(rho_limit numeric, rho numeric) RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN least(rho_limit / 2, 24 * rho);
CREATE OR REPLACE FUNCTION pgveil._taper_floor(rho numeric) RETURNS numeric IMMUTABLE LANGUAGE sql
RETURN greatest(rho / 128, pgveil._least_cost(rho));

-- What a statement that wants `rho` may reserve now, or 0.
CREATE OR REPLACE FUNCTION pgveil._ceiling(account pgveil._accounts, rho numeric, kind text, on_cap boolean DEFAULT true)
RETURNS numeric STABLE LANGUAGE plpgsql AS $$
DECLARE
    budget_left numeric := pgveil._left_of_budget(account);
    available numeric := pgveil._pays_for(account, least(budget_left, pgveil._left_of_share(account, kind),
                                                         CASE WHEN on_cap THEN pgveil._left_of_cap(account) END));
BEGIN
    IF account.max_epsilon IS NOT NULL THEN
        rho := least(rho, pgveil.rho(account.max_epsilon, account.delta));
    END IF;
    IF available < pgveil._least_cost(rho) OR account.suspended OR account.expires <= pgveil._now() THEN
        RETURN 0;
    ELSIF budget_left >= pgveil._taper_start(account.rho_limit, rho) THEN
        RETURN least(rho, available);
    END IF;
    RETURN least(rho, available, pgveil._twelve_digits(
        greatest(pgveil._taper_floor(rho), rho * budget_left / pgveil._taper_start(account.rho_limit, rho))));
END $$;

-- Charges a ceiling of at most `rho`. `epsilon` is what `rho` was converted from.
-- If the analyst can adopt another's purchase of the recipe, it charges them alone for that, and nothing is to be read.
-- Call it at READ COMMITTED, like `charge`.
CREATE OR REPLACE FUNCTION pgveil.reserve(
    analyst text, query text, rho numeric, thresholds boolean,
    epsilon numeric DEFAULT NULL, kind text DEFAULT 'counts', address text DEFAULT NULL,
    tables text[] DEFAULT '{}', mechanisms text[] DEFAULT '{}',
    recipe bytea DEFAULT NULL, zone text DEFAULT 'UTC', seen jsonb DEFAULT NULL, reach jsonb DEFAULT NULL
) RETURNS TABLE (id bigint, charged_rho numeric, delta numeric, is_adopted boolean, mark jsonb,
                 epsilon_limit numeric, epsilon_spent numeric, queries_left bigint, rho_limit numeric, rho_left numeric,
                 periods text, weight int)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    total pgveil._total_spend := pgveil._lock_spend();
    entry pgveil.ledger := pgveil._reaching(reach);
    account pgveil._accounts := pgveil._account(analyst, rho, entry);
    adopted pgveil._purchases;
    ceiling numeric;
BEGIN
    PERFORM pgveil._check_charge(query, thresholds, kind), pgveil._check_standing(account, seen);
    IF recipe IS NOT NULL THEN
        adopted := pgveil._adoptable(account, recipe, pgveil._ceiling(account, rho, kind, on_cap => false), zone, entry);
    END IF;
    is_adopted := adopted.charge IS NOT NULL;
    ceiling := coalesce(adopted.ceiling, pgveil._ceiling(account, rho, kind));
    IF ceiling = 0 THEN
        PERFORM pgveil._refuse_charge(account, pgveil._least_cost(rho), kind, on_cap => true);
    ELSIF ceiling <> rho THEN
        epsilon := pgveil.epsilon(ceiling, account.delta);
    END IF;

    charged_rho := coalesce(adopted.rho, ceiling);
    delta := coalesce(adopted.delta, CASE WHEN thresholds THEN pgveil._delta_for(account, ceiling) ELSE 0 END);
    entry := ROW(NULL, NULL, analyst, query, charged_rho, delta, epsilon, kind, address, tables, mechanisms,
                 adopted.charge, NULL, NULL, entry.periods, entry.weight, entry.charges_all);
    total := pgveil._append(entry, total, account);
    id := total.charges;
    periods := pgveil._name_periods(account.periods);
    weight := account.weight;
    IF is_adopted THEN
        PERFORM pgveil._add_holder(adopted.charge, account);
    ELSE
        INSERT INTO pgveil._unsettled VALUES (id, true);
    END IF;

    account := pgveil._after(account, entry);
    mark := pgveil._mark(total, jsonb_build_object(analyst, account.lifetime_rho::text));
    SELECT * INTO epsilon_limit, epsilon_spent, queries_left, rho_limit, rho_left FROM pgveil._balance(account, rho);
    RETURN NEXT;
END $$;

-- The row that gives back what a reservation did not use. NULL for `rho` or `delta` means all of it.
CREATE OR REPLACE FUNCTION pgveil._settlement(reservation pgveil.ledger, rho numeric, delta numeric)
RETURNS pgveil.ledger IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    rho := least(reservation.rho, greatest(coalesce(rho, reservation.rho), pgveil._least_cost(reservation.rho)));
    RETURN ROW(NULL, NULL, reservation.analyst, '', rho - reservation.rho,
               least(delta, reservation.delta) - reservation.delta, NULL, reservation.kind, NULL, reservation.tables,
               '{}', NULL, NULL, reservation.id, reservation.periods, reservation.weight,
               reservation.charges_all)::pgveil.ledger;
END $$;

-- Ends a charge, once: releases what a reservation did not use, and stores what was bought.
-- `head` is the charge's hash, since after a restore its id may be another's. `wanted` is for `queries_left`.
CREATE OR REPLACE FUNCTION pgveil.settle(
    charge bigint, rho numeric DEFAULT NULL, delta numeric DEFAULT NULL, head bytea DEFAULT NULL,
    wanted numeric DEFAULT NULL, purchase jsonb DEFAULT NULL, bodies bytea[] DEFAULT '{}',
    question bytea DEFAULT NULL, body bytea DEFAULT NULL, oldest timestamptz DEFAULT NULL,
    clock_lag interval DEFAULT '0', is_shared boolean DEFAULT false
) RETURNS TABLE (mark jsonb,
                 epsilon_limit numeric, epsilon_spent numeric, queries_left bigint, rho_limit numeric, rho_left numeric)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    total pgveil._total_spend := pgveil._lock_store();
    entry pgveil.ledger := (SELECT l FROM pgveil.ledger l WHERE id = charge AND hash = coalesce(head, hash));
    net pgveil.ledger := entry;
    settlement pgveil.ledger;
    account pgveil._accounts;
    may_release boolean;
BEGIN
    IF rho < 0 OR delta < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'what a statement used cannot be negative';
    ELSIF entry.id IS NULL THEN
        PERFORM pgveil._refuse_backwards();
    END IF;
    PERFORM pgveil._check_hold(entry.analyst);
    DELETE FROM pgveil._unsettled u WHERE u.charge = entry.id RETURNING is_reservation INTO may_release;
    IF NOT FOUND THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format('charge %s is already settled', charge);
    END IF;
    account := pgveil._account(entry.analyst, entry.rho, entry);

    settlement := pgveil._settlement(entry, rho, delta);
    -- A renewal since the reservation has given the analyst all of it back already.
    IF may_release AND (settlement.rho, settlement.delta) <> (0, 0)
        AND entry.at >= (SELECT pgveil._period_start(a) FROM pgveil._analysts a WHERE name = entry.analyst)
    THEN
        PERFORM pgveil._commit_durably();  -- A proxy that had seen the row would take its loss for a restore.
        total := pgveil._append(settlement, total, account);
        account := pgveil._after(account, settlement);
        mark := pgveil._mark(total, jsonb_build_object(entry.analyst, account.lifetime_rho::text));
        net.rho := entry.rho + settlement.rho;
        net.delta := entry.delta + settlement.delta;
    END IF;

    IF purchase IS NOT NULL THEN
        PERFORM pgveil._store_purchase(account, net, entry.rho, purchase, bodies);
    END IF;
    IF question IS NOT NULL THEN
        PERFORM pgveil._store_answer(account, net, question, body, oldest, clock_lag, is_shared);
    END IF;
    PERFORM pgveil._trim_store();
    SELECT * INTO epsilon_limit, epsilon_spent, queries_left, rho_limit, rho_left
    FROM pgveil._balance(account, coalesce(wanted, entry.rho));
    RETURN NEXT;
END $$;
