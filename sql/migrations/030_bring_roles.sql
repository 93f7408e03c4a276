-- So that a dump restores into a new cluster without an error for each grant.
ALTER TABLE pgveil._config ADD CONSTRAINT brings_roles CHECK (pgveil._bring_roles(reader));
