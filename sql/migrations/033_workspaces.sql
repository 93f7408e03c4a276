-- Each analyst's own schema, as an image that only a proxy's stage reads. Here it is data, and is never run.
CREATE TABLE pgveil._workspaces (
    analyst text PRIMARY KEY,
    quota bigint,  -- In bytes. NULL: the default.
    image text,
    version text NOT NULL DEFAULT '',  -- The image's digest.
    changed_at timestamptz
);
