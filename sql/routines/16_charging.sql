-- The charge: what every statement must pass, and the exact cost of one that has no target.

-- Whether the ledger still has a row that a proxy saw, or the steward has made up for its loss.
CREATE OR REPLACE FUNCTION pgveil._remembers(seen jsonb) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
    seen_head bytea := decode(seen ->> 'head', 'hex');
BEGIN
    IF coalesce(seen_head, '') = '' OR EXISTS (
        SELECT FROM pgveil.ledger WHERE id = (seen -> 'charges')::bigint AND hash = seen_head) THEN
        RETURN true;
    END IF;
    RETURN EXISTS (SELECT FROM pgveil._rollbacks WHERE head = seen_head AND recorded);
END $$;

CREATE OR REPLACE FUNCTION pgveil._in_utc(moment timestamptz) RETURNS text STABLE LANGUAGE sql
RETURN to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS "UTC"');

CREATE OR REPLACE FUNCTION pgveil._refuse_backwards() RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'the ledger has gone backwards, as it does when a backup is restored',
        HINT = 'Private answers resume once the steward runs SELECT pgveil.record_missing_spend().';
END $$;

-- Whether the analyst may have any private answer, even a stored one.
CREATE OR REPLACE FUNCTION pgveil._check_standing(account pgveil._accounts, seen jsonb) RETURNS void
STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._check_hold(account.analyst);
    IF account.suspended THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('analyst "%s" is suspended', account.analyst), HINT = 'Ask the steward.';
    ELSIF account.expires <= pgveil._now() THEN
        RAISE configuration_limit_exceeded USING
            MESSAGE = format('the privacy budget of analyst "%s" expired at %s',
                             account.analyst, pgveil._in_utc(account.expires)),
            HINT = 'The steward can extend it.';
    ELSIF EXISTS (SELECT FROM pgveil._rollbacks WHERE NOT recorded) OR NOT pgveil._remembers(seen) THEN
        PERFORM pgveil._refuse_backwards();
    END IF;
END $$;

-- Names the limit that is hardest to lift: neither a renewal nor a larger budget gets past the cap.
CREATE OR REPLACE FUNCTION pgveil._refuse_charge(account pgveil._accounts, rho numeric, kind text, on_cap boolean)
RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    fits numeric := pgveil._largest_epsilon(pgveil._pays_for(account, pgveil._rho_left(account, kind)), account.delta);
    advice text := coalesce('SET pgveil.epsilon = ' || fits || ' or less would still fit.',
                            'No pgveil.epsilon is small enough for what is left.');
    budget record;
BEGIN
    advice := advice || CASE
        WHEN pgveil._ceiling(account, rho, kind) > 0
        THEN ' With SET pgveil.target_error = 0.05, a statement takes only what it needs of what is left.'
        ELSE ' Stored answers are still free.' END;
    IF account.periods IS NOT NULL THEN
        advice := format('Each period of the data has a budget, and the statement is charged to %s%s. '
                         'Limit its time column to a period that has some left. %s',
                         pgveil._name_periods(account.periods), CASE WHEN account.weight > 1 THEN ', four times over' END, advice);
    END IF;
    rho := rho * account.weight;
    IF on_cap AND rho > pgveil._left_of_cap(account) THEN
        SELECT total_epsilon, pgveil._epsilon_spent(rho_limit - account.database_rho_left, rho_limit, total_epsilon, delta)
               AS epsilon_spent INTO budget FROM pgveil._config;
        RAISE configuration_limit_exceeded USING
            MESSAGE = format('the whole database''s privacy budget is too small for this statement: '
                             'epsilon %s of %s is spent%s', budget.epsilon_spent, budget.total_epsilon,
                             CASE WHEN rho <= account.database_rho_left THEN ', and the rest is reserved' END),
            HINT = advice || ' This budget does not renew; the steward can raise total_epsilon.';
    ELSIF rho <= pgveil._left_of_budget(account) THEN
        RAISE configuration_limit_exceeded USING
            MESSAGE = format('the share of analyst "%s"''s budget that is for %s is too small for this statement',
                             account.analyst, kind),
            HINT = advice || ' The steward can move unused share to it, with pgveil.rebalance.';
    END IF;
    RAISE configuration_limit_exceeded USING
        MESSAGE = format(
            'the privacy budget of analyst "%s" is too small for this statement: epsilon %s of %s is spent',
            account.analyst,
            pgveil._epsilon_spent(account.rho_spent, account.rho_limit, account.epsilon_limit, account.delta),
            account.epsilon_limit),
        HINT = advice || coalesce(
            ' The budget renews at ' || pgveil._in_utc(pgveil._renewal(account.renews_from, account.renews, 1))
                || ', or the steward can raise it.',
            ' The budget does not renew; the steward can raise it.');
END $$;

CREATE OR REPLACE FUNCTION pgveil._commit_durably() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- `on` waits until this server and its synchronous standbys have flushed the commit, so that a failover keeps
    -- the charge. Only `remote_apply` waits longer. Not a SET clause, which would be undone before the commit.
    IF current_setting('synchronous_commit') <> 'remote_apply' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    SET LOCAL pgveil.is_durable = on;
END $$;

-- Calls can share a transaction. It is durable if any of them needs that, whatever their order.
CREATE OR REPLACE FUNCTION pgveil._commit_lazily() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('pgveil.is_durable', true) IS DISTINCT FROM 'on'
        AND current_setting('synchronous_commit') <> 'remote_apply'
    THEN
        SET LOCAL synchronous_commit = off;
    END IF;
END $$;

-- Locks the running totals until the transaction ends, and makes its commit durable.
CREATE OR REPLACE FUNCTION pgveil._lock_spend() RETURNS pgveil._total_spend LANGUAGE plpgsql AS $$
DECLARE
    total pgveil._total_spend;
BEGIN
    PERFORM pgveil._commit_durably();
    SELECT * INTO total FROM pgveil._total_spend FOR UPDATE;
    RETURN total;
END $$;

-- Waits or fails wherever a charge would. The block is undone, so a checker that stalls afterwards holds no lock.
CREATE OR REPLACE FUNCTION pgveil._probe_ledger() RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE pgveil.ledger IN ROW EXCLUSIVE MODE;
    PERFORM pgveil._lock_spend();
    RAISE raise_exception;
EXCEPTION WHEN raise_exception THEN
    RETURN;
END $$;

-- The only writer of the ledger and its running totals. `total` is what `_lock_spend` gave.
CREATE OR REPLACE FUNCTION pgveil._append(entry pgveil.ledger, total pgveil._total_spend, account pgveil._accounts)
RETURNS pgveil._total_spend LANGUAGE plpgsql AS $$
DECLARE
    months int := pgveil._budget_months();
    kinds jsonb;
    on_cap int := (entry.reused_from IS NULL)::int;
BEGIN
    entry.id := total.charges + 1;
    entry.at := greatest(pgveil._now(), total.charged_at);
    entry.hash := pgveil._chained(total.head, entry);
    IF months IS NOT NULL THEN
        PERFORM pgveil._add_to_spans(entry, account.renewed, months);
        -- The totals for the whole person go on beside those.
        SELECT * INTO account FROM pgveil._accounts WHERE analyst = entry.analyst;
    END IF;
    kinds := coalesce(account.rho_by_kind, '{}');
    kinds := kinds || jsonb_build_object(entry.kind, coalesce((kinds -> entry.kind)::numeric, 0) + entry.rho);
    WITH entered AS (
        INSERT INTO pgveil.ledger SELECT entry.*
    ), own AS (
        INSERT INTO pgveil._analyst_spend AS s
        VALUES (entry.analyst, entry.at, coalesce(account.rho_spent, 0) + entry.rho, kinds, entry.rho)
        ON CONFLICT (analyst) DO UPDATE
        SET charged_at = excluded.charged_at, period_rho = excluded.period_rho, period_kinds = excluded.period_kinds,
            lifetime_rho = s.lifetime_rho + entry.rho
    )
    UPDATE pgveil._total_spend t
    SET charges = entry.id, charged_at = entry.at, head = entry.hash,
        rho = t.rho + entry.rho * on_cap, delta = t.delta + entry.delta * on_cap
    RETURNING t.* INTO total;
    RETURN total;
END $$;

-- An account's totals of rho once `entry` is appended.
CREATE OR REPLACE FUNCTION pgveil._after(account pgveil._accounts, entry pgveil.ledger) RETURNS pgveil._accounts
STABLE LANGUAGE plpgsql AS $$
BEGIN
    account.rho_spent := account.rho_spent + entry.rho;
    account.lifetime_rho := account.lifetime_rho + entry.rho;
    IF account.periods IS NOT NULL THEN  -- Another period may be the fullest now.
        entry.periods := account.periods;
        entry.weight := account.weight;
        RETURN pgveil._in_periods(account, entry);
    ELSIF entry.reused_from IS NULL THEN
        account.database_rho_left := account.database_rho_left - entry.rho;
    END IF;
    RETURN account;
END $$;

-- How far the ledger has come, for a proxy to remember.
CREATE OR REPLACE FUNCTION pgveil._mark(total pgveil._total_spend, lifetimes jsonb) RETURNS jsonb STABLE LANGUAGE sql
RETURN jsonb_build_object('charges', total.charges, 'at', total.charged_at, 'head', encode(total.head, 'hex'),
                          'rho', total.rho::text, 'delta', total.delta::text, 'analysts', lifetimes);

-- Periods are counted on the session's clock, so that a day starts at its midnight and a week on Monday.
CREATE OR REPLACE FUNCTION pgveil._is_current(answered timestamptz, refresh interval, zone text) RETURNS boolean
STABLE LANGUAGE sql
RETURN answered AT TIME ZONE zone >= date_bin(refresh, pgveil._now() AT TIME ZONE zone, '2001-01-01');

CREATE OR REPLACE FUNCTION pgveil._check_charge(query text, thresholds boolean, kind text) RETURNS void
IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    IF query IS NULL OR thresholds IS NULL OR (kind = ANY (pgveil._kinds())) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a charge needs a query, a kind, and thresholds or none';
    END IF;
END $$;

-- Checks and charges the analyst and the whole database. `delta` is what the statement's thresholds may use.
-- Given a question that someone else has a current answer to, it charges the analyst alone and returns that answer.
-- Call it at READ COMMITTED: at stricter levels, concurrent callers get serialization failures.
CREATE OR REPLACE FUNCTION pgveil.charge(
    analyst text, query text, rho numeric, thresholds boolean,
    epsilon numeric DEFAULT NULL, kind text DEFAULT 'counts', address text DEFAULT NULL,
    tables text[] DEFAULT '{}', mechanisms text[] DEFAULT '{}',
    question bytea DEFAULT NULL, zone text DEFAULT 'UTC', seen jsonb DEFAULT NULL, reach jsonb DEFAULT NULL
) RETURNS TABLE (delta numeric, epsilon_limit numeric, epsilon_spent numeric, queries_left bigint,
                 mark jsonb, answered_at timestamptz, body bytea, rho_limit numeric, rho_left numeric,
                 periods text, weight int)
SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    total pgveil._total_spend := pgveil._lock_spend();
    entry pgveil.ledger := pgveil._reaching(reach);
    account pgveil._accounts := pgveil._account(analyst, rho, entry);
    stored pgveil._answers;
BEGIN
    PERFORM pgveil._check_charge(query, thresholds, kind), pgveil._check_standing(account, seen);
    IF account.max_epsilon IS NOT NULL AND rho > pgveil.rho(account.max_epsilon, account.delta) THEN
        RAISE configuration_limit_exceeded USING
            MESSAGE = format('analyst "%s" may spend at most epsilon %s on one statement', analyst, account.max_epsilon),
            HINT = format('SET pgveil.epsilon = %s or less.', account.max_epsilon);
    END IF;
    IF question IS NOT NULL THEN
        -- An answer from a clock that stood still counts later rows than that time had. It stays its buyer's.
        SELECT * INTO stored FROM pgveil._answers a
        WHERE a.question = charge.question AND a.is_shared AND a.clock_lag < interval '1 second'
          AND pgveil._is_current(a.at - a.clock_lag, account.refresh, zone) AND pgveil._reaches_alike(entry, a.charge)
        ORDER BY a.charge DESC LIMIT 1;
    END IF;
    IF rho * account.weight > least(pgveil._left_of_budget(account), pgveil._left_of_share(account, kind),
                                    CASE WHEN stored.charge IS NULL THEN pgveil._left_of_cap(account) END) THEN
        PERFORM pgveil._refuse_charge(account, rho, kind, on_cap => stored.charge IS NULL);
    END IF;

    delta := coalesce(stored.delta, CASE WHEN thresholds THEN pgveil._delta_for(account, rho) ELSE 0 END);
    entry := ROW(NULL, NULL, analyst, query, rho, delta, epsilon, kind, address, tables, mechanisms, stored.charge,
                 NULL, NULL, entry.periods, entry.weight, entry.charges_all);
    total := pgveil._append(entry, total, account);
    IF stored.charge IS NULL THEN
        INSERT INTO pgveil._unsettled VALUES (total.charges, false);
    ELSE
        PERFORM pgveil._give_receipt(question, account, stored.id);
    END IF;

    account := pgveil._after(account, entry);
    mark := pgveil._mark(total, jsonb_build_object(analyst, account.lifetime_rho::text));
    SELECT * INTO epsilon_limit, epsilon_spent, queries_left, rho_limit, rho_left FROM pgveil._balance(account, rho);
    answered_at := stored.at - stored.clock_lag;
    body := stored.body;
    periods := pgveil._name_periods(account.periods);
    weight := account.weight;
    RETURN NEXT;
END $$;
