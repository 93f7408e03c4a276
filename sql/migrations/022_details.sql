-- A table of people's details reaches its person against the direction of a key: `parent` points at it.
ALTER TABLE pgveil._declarations
    DROP CONSTRAINT _declarations_kind_check,
    ADD CONSTRAINT _declarations_kind_check CHECK (kind IN ('public', 'view', 'person', 'rows', 'linked', 'details')),
    DROP CONSTRAINT _declarations_check1,
    ADD CONSTRAINT _declarations_parent_check CHECK ((parent IS NOT NULL) = (kind IN ('linked', 'details'))),
    -- Of a public table. 'nobody' is the steward's word. 'people' is what its rows looked like, and closes it.
    ADD about text CHECK (about IN ('nobody', 'people'));
