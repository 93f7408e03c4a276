-- Roles and grants. Roles belong to the cluster and are missing from a dump, so every `pgveil init` ends with
-- `_set_privileges`.

CREATE OR REPLACE FUNCTION pgveil._create_role(name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF to_regrole(name) IS NULL THEN
        -- NOINHERIT: members read the tables only after SET ROLE to the reader.
        EXECUTE format('CREATE ROLE %I NOLOGIN NOINHERIT', name);
    END IF;
EXCEPTION
    WHEN duplicate_object OR unique_violation THEN
        NULL;  -- Another database's init got there first.
    WHEN insufficient_privilege THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('"%s" may not create the role %s', current_user, name),
            HINT = 'Connect as a database owner that has CREATEROLE.';
END $$;

-- Earlier releases recorded no owners and types.
CREATE OR REPLACE FUNCTION pgveil._complete_declarations() RETURNS void LANGUAGE sql AS $$
    UPDATE pgveil._declared_columns c SET type = pgveil._type_text(a) FROM pgveil._attributes a
    WHERE (a.relation, a.name, a.number) = (c.relation, c.name, c.number)
      AND c.relation IN (SELECT relation FROM pgveil._declarations WHERE owner IS NULL AND NOT rebuilt);
    UPDATE pgveil._declarations SET owner = pg_get_userbyid(relowner) FROM pg_class
    WHERE oid = relation AND owner IS NULL AND NOT rebuilt;
$$;

CREATE OR REPLACE FUNCTION pgveil._set_up_reader() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    reader text := (SELECT reader FROM pgveil._config);
    member regrole;
BEGIN
    PERFORM pgveil._create_role(reader);
    FOR member IN
        SELECT unnest('{pgveil_admin, pgveil_proxy}'::regrole[])
        UNION SELECT datdba FROM pg_database WHERE datname = current_database()
        UNION SELECT nspowner FROM pg_namespace WHERE nspname = 'pgveil'
    LOOP
        -- From version 16 on, a role's creator is a member that may not SET ROLE to it.
        IF NOT pg_has_role(member, reader, CASE WHEN current_setting('server_version_num')::int < 160000
                                                THEN 'MEMBER' ELSE 'SET' END) THEN
            BEGIN
                EXECUTE format('GRANT %I TO %s', reader, member);
            EXCEPTION WHEN insufficient_privilege THEN
                RAISE insufficient_privilege USING
                    MESSAGE = format('"%s" may not grant the role %s', current_user, reader),
                    HINT = format('Have its creator or a superuser run GRANT %I TO %s.', reader, member);
            END;
        END IF;
    END LOOP;
    PERFORM pgveil._lock_config(), pgveil._renumber_restored(), pgveil._complete_declarations();
    PERFORM pgveil._follow_names(), pgveil._admit_rebuilt();
    PERFORM pgveil._remember_keys(ARRAY(SELECT relation FROM pgveil._declarations)), pgveil._record_view_texts();
    -- A dropped table is dumped as a bare OID, which may be another table's here: hence the name.
    PERFORM pgveil._grant_reading(relation) FROM pgveil._declarations
    WHERE relation::text = declared_name AND NOT rebuilt AND (pgveil._obstacle(relation)).problem IS NULL;
END $$;

-- New objects come with grants: EXECUTE for PUBLIC, and whatever ALTER DEFAULT PRIVILEGES says.
CREATE OR REPLACE FUNCTION pgveil._revoke_all() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC'
        UNION
        SELECT acl.grantee::regrole::text
        FROM (SELECT nspowner, nspacl FROM pg_namespace WHERE nspname = 'pgveil'
              UNION ALL SELECT relowner, relacl FROM pg_class WHERE relnamespace = 'pgveil'::regnamespace
              UNION ALL SELECT proowner, proacl FROM pg_proc WHERE pronamespace = 'pgveil'::regnamespace
        ) AS object (owner, grants), aclexplode(grants) AS acl
        WHERE acl.grantee NOT IN (0, owner)
    LOOP
        EXECUTE format('REVOKE ALL ON ALL TABLES IN SCHEMA pgveil FROM %1$s CASCADE;'
                       'REVOKE ALL ON ALL ROUTINES IN SCHEMA pgveil FROM %1$s CASCADE;'
                       'REVOKE ALL ON SCHEMA pgveil FROM %1$s CASCADE', grantee);
        IF grantee NOT IN ('PUBLIC', 'pgveil_admin', 'pgveil_proxy', 'pg_database_owner', (SELECT reader FROM pgveil._config)) THEN
            RAISE WARNING 'the grants to % in schema pgveil were revoked', grantee
                USING HINT = 'Make a steward a member of pgveil_admin. Give an auditor a view of your own on the ledger.';
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgveil._set_privileges() RETURNS void SET search_path = pg_catalog, pg_temp
LANGUAGE plpgsql AS $$
DECLARE
    relation regclass;
BEGIN
    PERFORM pgveil._create_role('pgveil_admin'), pgveil._create_role('pgveil_proxy');
    PERFORM pgveil._set_up_reader(), pgveil._revoke_all();

    GRANT USAGE ON SCHEMA pgveil TO pgveil_admin, pg_database_owner, pgveil_proxy;
    FOR relation IN
        SELECT oid FROM pg_class WHERE relnamespace = 'pgveil'::regnamespace AND relkind IN ('r', 'v') AND relname !~ '^_'
    LOOP
        EXECUTE format('GRANT SELECT ON %s TO pgveil_admin, pg_database_owner', relation);
    END LOOP;
    -- The views call internal functions as their user. Those that are not SECURITY DEFINER confer nothing.
    GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgveil TO pgveil_admin, pg_database_owner;
    GRANT EXECUTE ON FUNCTION pgveil.schema_version, pgveil.policy, pgveil.policy_version, pgveil.policy_update,
                              pgveil.rho,
                              pgveil.epsilon, pgveil.charge, pgveil.balance, pgveil.history, pgveil.recall,
                              pgveil.reserve, pgveil.settle, pgveil.keep, pgveil.holdings, pgveil.measurements,
                              pgveil.record_uses, pgveil.witness, pgveil.record_refusals, pgveil.check_alerts,
                              pgveil.held, pgveil.record_incident
    TO pgveil_proxy;

    -- Following rebuilds.
    GRANT EXECUTE ON FUNCTION pgveil._has_moved, pgveil._follow_rebuilds, pgveil._take_stock, pgveil._reader,
                              pgveil._due_keys, pgveil._check_key, pgveil._count_key, pgveil._record_count,
                              pgveil._key_storage, pgveil._writes, pgveil._due_public_tables, pgveil._check_public_table,
                              pgveil._pointer_counts, pgveil._has_a_row_per_person, pgveil._judge_public_table
    TO pgveil_proxy;
    GRANT EXECUTE ON FUNCTION pgveil.workspace_states, pgveil.fetch_workspace, pgveil.keep_workspace, pgveil.keep_sizes
    TO pgveil_proxy;

    EXECUTE format('GRANT USAGE ON SCHEMA pgveil TO %1$I; GRANT EXECUTE ON FUNCTION pgveil._in_worker TO %1$I',
                   (SELECT reader FROM pgveil._config));

    -- What the console reads.
    GRANT SELECT ON pgveil.statements, pgveil.store, pgveil.free_answers, pgveil.savings TO pgveil_proxy;
    GRANT EXECUTE ON FUNCTION pgveil._size, pgveil.record_savings TO pgveil_proxy;
    GRANT SELECT ON pgveil._charges, pgveil._costs, pgveil._spend, pgveil.alerts, pgveil.events, pgveil.publications
    TO pgveil_admin, pg_database_owner, pgveil_proxy;
    GRANT EXECUTE ON FUNCTION pgveil._now, pgveil._current_troubles, pgveil._read_budgets, pgveil._read_settings,
                              pgveil._read_tables, pgveil._read_blocks, pgveil._read_reserved, pgveil._read_fault,
                              pgveil._read_limits, pgveil._event_tables, pgveil.verify_ledger, pgveil.check_ledger,
                              pgveil._probe_ledger
    TO pgveil_proxy;
END $$;
