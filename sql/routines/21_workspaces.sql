-- Analysts' own schemas, which are kept here so that they outlive a proxy. See sql/stage_workspaces.sql.

CREATE OR REPLACE FUNCTION pgveil._quota(chosen bigint) RETURNS bigint IMMUTABLE LANGUAGE sql
RETURN coalesce(chosen, 16 * 1024 * 1024);

CREATE OR REPLACE VIEW pgveil.workspaces AS
SELECT a.name AS analyst, coalesce(octet_length(image), 0)::bigint AS bytes, pgveil._quota(quota) AS quota, changed_at
FROM pgveil._analysts a LEFT JOIN pgveil._workspaces ON analyst = a.name WHERE verifier IS NOT NULL;

CREATE OR REPLACE FUNCTION pgveil.set_workspace_quota(name text, size text) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
DECLARE
    bytes bigint := pg_size_bytes(size);
BEGIN
    PERFORM pgveil._check_analyst(name);
    IF (bytes BETWEEN 0 AND pg_size_bytes('64 MB')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a quota must be from 0 to 64 MB', HINT = 'For example ''32 MB''. The default is 16 MB.';
    END IF;
    INSERT INTO pgveil._workspaces (analyst, quota) VALUES (name, bytes)
    ON CONFLICT (analyst) DO UPDATE SET quota = bytes;
    INSERT INTO pgveil.events (kind, message)
    VALUES ('policy', format('set the workspace quota of analyst %s to %s', name, pg_size_pretty(bytes)));
END $$;

CREATE OR REPLACE FUNCTION pgveil.workspace_states(analysts text[]) RETURNS json
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT json_agg(json_build_object(
                'analyst', name, 'quota', pgveil._quota(quota), 'version', coalesce(version, ''),
                'sizes', coalesce(sizes, '{}')))
            FROM unnest(analysts) AS name LEFT JOIN pgveil._workspaces ON analyst = name);
END $$;

CREATE OR REPLACE FUNCTION pgveil.fetch_workspace(name text, OUT image text, OUT version text)
STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
BEGIN ATOMIC
    SELECT image, coalesce(version, '') FROM (SELECT) AS one LEFT JOIN pgveil._workspaces ON analyst = name;
END;

-- False if another proxy has replaced the version that the changes were made to. Safe to repeat.
CREATE OR REPLACE FUNCTION pgveil.keep_workspace(name text, image text, version text, replaces text) RETURNS boolean
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgveil._commit_durably();
    INSERT INTO pgveil._workspaces (analyst)
    SELECT a.name FROM pgveil._analysts a WHERE a.name = keep_workspace.name AND verifier IS NOT NULL
    ON CONFLICT DO NOTHING;
    UPDATE pgveil._workspaces w
    SET image = keep_workspace.image, version = keep_workspace.version, changed_at = pgveil._now()
    WHERE analyst = name AND w.version IN (replaces, keep_workspace.version);
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION pgveil.keep_sizes(name text, told jsonb) RETURNS void
SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO pgveil._workspaces AS w (analyst, sizes) VALUES (name, told)
    ON CONFLICT (analyst) DO UPDATE SET sizes = w.sizes || told;
END;

-- Someone else may be given the name.
CREATE OR REPLACE FUNCTION pgveil._forget_workspace() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM pgveil._workspaces WHERE analyst = NEW.name;
    RETURN NULL;
END $$;

CREATE TRIGGER forget_workspace AFTER UPDATE ON pgveil._analysts
FOR EACH ROW WHEN (NEW.verifier IS NULL OR OLD.verifier IS NULL) EXECUTE FUNCTION pgveil._forget_workspace();
