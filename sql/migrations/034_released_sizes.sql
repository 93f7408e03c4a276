-- The noisy row counts that the analyst has been told, by table, for their catalog.
ALTER TABLE pgveil._workspaces ADD sizes jsonb NOT NULL DEFAULT '{}';
