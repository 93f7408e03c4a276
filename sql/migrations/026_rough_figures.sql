-- What pgveil.rough_figures is in an analyst's new sessions.
ALTER TABLE pgveil._analysts
    ADD COLUMN rough_figures text NOT NULL DEFAULT 'hide' CHECK (rough_figures IN ('hide', 'show'));
