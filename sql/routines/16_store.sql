-- The store: the answers and measurements that analysts have paid for. It holds only noisy values.

-- The ledger's lock, which all who add to the store or remove from it take, so that they cannot deadlock.
-- Their commit need not wait for the disk: losing it would cost budget, not privacy.
CREATE OR REPLACE FUNCTION pgveil._lock_store() RETURNS pgveil._total_spend LANGUAGE plpgsql AS $$
DECLARE
    total pgveil._total_spend;
BEGIN
    PERFORM pgveil._commit_lazily();
    SELECT * INTO total FROM pgveil._total_spend FOR UPDATE;
    RETURN total;
END $$;

-- With an allowance for its rows and their indexes.
CREATE OR REPLACE FUNCTION pgveil._size(body bytea) RETURNS bigint IMMUTABLE LANGUAGE sql RETURN octet_length(body) + 500;

-- No later than the start of the running refresh period in any zone. Unlike `_is_current`, it can use an index.
CREATE OR REPLACE FUNCTION pgveil._before_period(refresh interval) RETURNS timestamptz STABLE LANGUAGE sql
RETURN pgveil._now() - refresh - interval '3 hours';

-- Answers

CREATE OR REPLACE FUNCTION pgveil._give_receipt(question bytea, account pgveil._accounts, answer bigint) RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    superseded bigint := (SELECT answer FROM pgveil._receipts
                          WHERE question = _give_receipt.question AND analyst = account.analyst);
BEGIN
    INSERT INTO pgveil._receipts VALUES (_give_receipt.question, account.analyst, _give_receipt.answer)
    ON CONFLICT (question, analyst) DO UPDATE SET answer = excluded.answer;
    UPDATE pgveil._answers SET serves_until = at + account.refresh
    WHERE id = _give_receipt.answer AND serves_until < at + account.refresh;
    IF superseded IS NOT NULL THEN
        DELETE FROM pgveil._answers
        WHERE id = superseded AND NOT EXISTS (SELECT FROM pgveil._receipts WHERE answer = superseded);
    END IF;
END $$;

-- `paid` is its charge at the net cost, or NULL. It is as old as the statement's clock or its oldest measurement.
CREATE OR REPLACE FUNCTION pgveil._store_answer(account pgveil._accounts, paid pgveil.ledger, question bytea, body bytea,
                                                oldest timestamptz, clock_lag interval, is_shared boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    asked timestamptz := coalesce(paid.at, pgveil._now());
    measured timestamptz := least(oldest, asked);
    size bigint := pgveil._size(body);
    answer bigint;
BEGIN
    INSERT INTO pgveil._answers (charge, question, at, clock_lag, rho, delta, body, is_shared, serves_until)
    VALUES (paid.id, question, measured, greatest(measured - (asked - clock_lag), '0'), coalesce(paid.rho, 0),
            coalesce(paid.delta, 0), body, is_shared, measured + account.refresh)
    RETURNING id INTO answer;
    PERFORM pgveil._give_receipt(question, account, answer);
    UPDATE pgveil._stored_bytes SET bytes = bytes + size;
END $$;

-- Stores an answer that was derived, for free, from measurements that the analyst holds. Nobody else can buy it.
CREATE OR REPLACE FUNCTION pgveil.keep(analyst text, question bytea, body bytea, oldest timestamptz,
                                       clock_lag interval DEFAULT '0') RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._lock_store(), pgveil._check_hold(analyst);
    PERFORM pgveil._store_answer(pgveil._account(analyst, 1), NULL, question, body, oldest, clock_lag, is_shared => false);
    PERFORM pgveil._trim_store();
END $$;

-- The newest answer that the analyst has paid for, if any.
CREATE OR REPLACE FUNCTION pgveil.recall(analyst text, rho numeric, question bytea, zone text, seen jsonb,
                                         clock_lag interval DEFAULT '0')
RETURNS TABLE (epsilon_limit numeric, epsilon_spent numeric, queries_left bigint,
               answered_at timestamptz, body bytea, is_current boolean, rho_limit numeric, rho_left numeric)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    account pgveil._accounts;
    charged_at timestamptz;
BEGIN
    SELECT a.at, a.at - a.clock_lag, a.body INTO charged_at, answered_at, body
    FROM pgveil._receipts r JOIN pgveil._answers a ON a.id = r.answer
    WHERE r.question = recall.question AND r.analyst = recall.analyst;
    IF FOUND THEN
        account := pgveil._account(analyst, rho);
        PERFORM pgveil._check_standing(account, seen);
        SELECT * INTO epsilon_limit, epsilon_spent, queries_left, rho_limit, rho_left FROM pgveil._balance(account, rho);
        -- A clock from an earlier period serves only a caller whose own clock is still there.
        is_current := pgveil._is_current(charged_at, account.refresh, zone)
                      AND (pgveil._is_current(answered_at, account.refresh, zone)
                           OR NOT pgveil._is_current(pgveil._now() - clock_lag, account.refresh, zone));
        RETURN NEXT;
    END IF;
END $$;

-- Measurements

CREATE OR REPLACE FUNCTION pgveil._add_holder(purchase bigint, account pgveil._accounts) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH held AS (
        UPDATE pgveil._purchases
        SET holders = holders || account.analyst, serves_until = greatest(serves_until, at + account.refresh),
            uses = uses + cardinality(holders[:1]), used_at = pgveil._now()
        WHERE charge = purchase RETURNING at
    )
    INSERT INTO pgveil._holdings
    SELECT account.analyst, topic, coalesce(filters[1], ''), held.at, filters, charge, place, key, closed_until
    FROM held, pgveil._measurements WHERE charge = purchase;
END $$;

-- `paid` is its charge at the net cost. `purchase` is as accountant/ledger/store.py describes it.
CREATE OR REPLACE FUNCTION pgveil._store_purchase(account pgveil._accounts, paid pgveil.ledger, ceiling numeric,
                                                  purchase jsonb, bodies bytea[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    parent_ids bigint[] := ARRAY(SELECT jsonb_array_elements(purchase -> 'parents')::bigint);
    clock_lag interval := make_interval(secs => (purchase -> 'clock_lag')::float8);
    size bigint := pgveil._size('') + (SELECT coalesce(sum(pgveil._size(body)), 0) FROM unnest(bodies) AS body);
    is_closed boolean := purchase @? '$.measurements[*] ? (@.closed_until != null)';
BEGIN
    -- A measurement by a clock that stood still counts later rows than that time had. It stays its buyer's.
    INSERT INTO pgveil._purchases (charge, recipe, parents, holders, ceiling, rho, delta, at, bytes, serves_until,
                                   is_permanent)
    VALUES (paid.id, CASE WHEN clock_lag < interval '1 second' THEN decode(purchase ->> 'recipe', 'hex') END,
            parent_ids, '{}', ceiling, paid.rho, paid.delta, paid.at - clock_lag, size, '-infinity',
            is_closed);
    INSERT INTO pgveil._measurements (charge, place, topic, filters, body, closed_until)
    SELECT paid.id, place, decode(label ->> 'topic', 'hex'),
           ARRAY(SELECT decode(jsonb_array_elements_text(label -> 'filters'), 'hex')), body, (label ->> 'closed_until')::date
    FROM ROWS FROM (jsonb_array_elements(purchase -> 'measurements'), unnest(bodies))
         WITH ORDINALITY AS m (label, body, place);
    PERFORM pgveil._add_holder(paid.id, account);
    UPDATE pgveil._purchases SET uses = uses + 1, used_at = pgveil._now() WHERE charge = ANY (parent_ids);
    UPDATE pgveil._stored_bytes SET bytes = bytes + size WHERE NOT is_closed;
END $$;

-- The oldest current purchase of a recipe that an analyst could have made themselves, with a ceiling of `most`.
-- Its settled price and its measurements depend on the data, so they have no say.
CREATE OR REPLACE FUNCTION pgveil._adoptable(account pgveil._accounts, wanted bytea, most numeric, zone text,
                                             entry pgveil.ledger)
RETURNS pgveil._purchases STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT p FROM pgveil._purchases p
        WHERE recipe = wanted AND at >= pgveil._before_period(account.refresh)
          AND pgveil._is_current(at, account.refresh, zone) AND ceiling <= most AND account.analyst <> ALL (holders)
          AND pgveil._reaches_alike(entry, charge)
          AND parents <@ ARRAY(SELECT charge FROM pgveil._purchases parent
                               WHERE parent.charge = ANY (p.parents) AND account.analyst = ANY (parent.holders))
        ORDER BY charge LIMIT 1);
END $$;

-- The measurements on these topics that the analyst has paid for and that need no other filters, oldest first: the
-- current ones, and the closed ones that end after `since`. `keys` and `current_keys` hold 16 bytes for each.
-- A connection keeps its plan, which may be made while the store is empty. So it is held to whole keys of the indexes.
CREATE OR REPLACE FUNCTION pgveil._held_keys(account pgveil._accounts, topics bytea[], tests bytea[], zone text,
                                             since date, OUT keys bytea, OUT current_keys bytea)
STABLE SET jit = off SET plan_cache_mode = force_generic_plan SET enable_seqscan = off LANGUAGE plpgsql AS $$
DECLARE
    earliest timestamptz := pgveil._before_period(account.refresh);
BEGIN
    SELECT coalesce(string_agg(uuid_send(key), '' ORDER BY charge, place), ''),
           coalesce(string_agg(uuid_send(key), '') FILTER (WHERE is_current), '')
    INTO keys, current_keys
    FROM (SELECT DISTINCT * FROM unnest(topics) AS wanted_topic, unnest(tests || ''::bytea) AS test) AS wanted,
    LATERAL (
        WITH held AS NOT MATERIALIZED (
            SELECT *, at >= earliest AND pgveil._is_current(at, account.refresh, zone) AS is_current
            FROM pgveil._holdings
            WHERE analyst = account.analyst AND topic = wanted_topic AND first_filter = test AND filters <@ tests
        )
        SELECT * FROM held WHERE is_current
        UNION ALL SELECT * FROM held WHERE closed_until > coalesce(since, '-infinity') AND NOT is_current
        OFFSET 0
    ) AS served;
END $$;

-- What `_held_keys` gives, with the budget. `ceiling` is what `reserve` would charge now.
CREATE OR REPLACE FUNCTION pgveil.holdings(analyst text, rho numeric, topics bytea[], filters bytea[], zone text,
                                           seen jsonb DEFAULT NULL, kind text DEFAULT NULL, since date DEFAULT NULL)
RETURNS TABLE (keys bytea, ceiling numeric, current_keys bytea, local_now timestamp,
               epsilon_limit numeric, epsilon_spent numeric, queries_left bigint, rho_limit numeric, rho_left numeric)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 LANGUAGE plpgsql AS $$
DECLARE
    account pgveil._accounts := pgveil._account(analyst, rho);
BEGIN
    PERFORM pgveil._check_standing(account, seen);
    SELECT * INTO keys, current_keys FROM pgveil._held_keys(account, topics, filters, zone, since);
    local_now := pgveil._now() AT TIME ZONE zone;
    ceiling := pgveil._ceiling(account, rho, kind);
    SELECT * INTO epsilon_limit, epsilon_spent, queries_left, rho_limit, rho_left FROM pgveil._balance(account, rho);
    RETURN NEXT;
END $$;

-- By the keys that `holdings` gave, unless they have been forgotten since.
CREATE OR REPLACE FUNCTION pgveil.measurements(keys uuid[])
RETURNS TABLE (key bytea, charge bigint, topic bytea, at timestamptz, body bytea)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE sql AS $$
SELECT uuid_send(key), charge, topic, at, body FROM pgveil._measurements JOIN pgveil._purchases USING (charge)
WHERE key = ANY (keys)
$$;

-- Use and size

-- What a proxy has answered for free since its last call. It only guides `_trim_store` and the console, so it takes
-- no lock on the ledger, and passes over rows that others are writing.
CREATE OR REPLACE FUNCTION pgveil.record_uses(statements jsonb, answers jsonb, purchases jsonb) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._commit_lazily();
    INSERT INTO pgveil._free_answers AS f
    SELECT (pgveil._now() AT TIME ZONE 'UTC')::date, key, value::bigint FROM jsonb_each(statements) ORDER BY key
    ON CONFLICT (day, analyst) DO UPDATE SET statements = f.statements + excluded.statements;
    UPDATE pgveil._answers a SET uses = uses + times, used_at = pgveil._now()
    FROM (SELECT id, times FROM jsonb_to_recordset(answers) AS u (analyst text, question text, times bigint)
          JOIN pgveil._receipts r ON (r.question, r.analyst) = (decode(u.question, 'hex'), u.analyst)
          JOIN pgveil._answers ON id = r.answer FOR NO KEY UPDATE OF _answers SKIP LOCKED) AS used
    WHERE a.id = used.id;
    UPDATE pgveil._purchases p SET uses = uses + times, used_at = pgveil._now()
    FROM (SELECT charge, value::bigint AS times FROM jsonb_each(purchases) JOIN pgveil._purchases ON charge = key::bigint
          FOR NO KEY UPDATE OF _purchases SKIP LOCKED) AS used
    WHERE p.charge = used.charge;
END $$;

-- All that can be forgotten. Measurements of closed times cannot, since that would restate them.
CREATE OR REPLACE VIEW pgveil._stored AS
SELECT id AS answer, NULL::bigint AS purchase, octet_length(body) + pgveil._size('') AS bytes, rho, uses, used_at,
       serves_until
FROM pgveil._answers
UNION ALL
SELECT NULL, charge, bytes, rho, uses, used_at, serves_until FROM pgveil._purchases WHERE NOT is_permanent;

-- Past the limit, keeps the nine tenths that are most useful: what may still be current, and of that what saves the
-- most budget for its size, by how often and how lately it was used. Requires: `_lock_store`.
CREATE OR REPLACE FUNCTION pgveil._trim_store() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    most bigint := (SELECT store_size FROM pgveil._config);
BEGIN
    IF (SELECT bytes FROM pgveil._stored_bytes) <= most THEN
        RETURN;
    END IF;
    WITH ranked AS MATERIALIZED (
        SELECT answer, purchase, bytes, sum(bytes) OVER (
            ORDER BY bytes > 0.9 * most, serves_until <= pgveil._now(), rho * (1 + uses) / bytes / (1 + idle_hours) DESC,
                     used_at DESC
            ROWS UNBOUNDED PRECEDING) > 0.9 * most AS must_go
        FROM pgveil._stored, greatest(0, extract(epoch FROM pgveil._now() - used_at) / 3600) AS idle_hours
    ), answers AS (
        DELETE FROM pgveil._answers WHERE id IN (SELECT answer FROM ranked WHERE must_go)
    ), purchases AS (
        DELETE FROM pgveil._purchases WHERE charge IN (SELECT purchase FROM ranked WHERE must_go)
    )
    UPDATE pgveil._stored_bytes SET bytes = (SELECT coalesce(sum(bytes), 0) FROM ranked WHERE NOT must_go);
END $$;

-- Removes measurements too, but for closed ones, and returns how many answers it removed. Asking those questions again costs again.
CREATE OR REPLACE FUNCTION pgveil.forget_answers(older_than interval DEFAULT '0') RETURNS bigint
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql AS $$
SELECT pgveil._lock_spend();
DELETE FROM pgveil._purchases WHERE at <= pgveil._now() - older_than AND NOT is_permanent;
WITH gone AS (DELETE FROM pgveil._answers WHERE at <= pgveil._now() - older_than RETURNING 1) SELECT count(*) FROM gone
$$;

CREATE OR REPLACE VIEW pgveil.store AS
SELECT store_size, (SELECT coalesce(sum(bytes), 0)::bigint FROM pgveil._stored) AS bytes,
       (SELECT count(*) FROM pgveil._answers) AS answers, (SELECT count(*) FROM pgveil._measurements) AS measurements,
       (SELECT coalesce(sum(bytes), 0)::bigint FROM pgveil._purchases WHERE is_permanent) AS closed_bytes
FROM pgveil._config;

-- By the day, in UTC.
CREATE OR REPLACE VIEW pgveil.free_answers AS SELECT day, analyst, statements FROM pgveil._free_answers;
