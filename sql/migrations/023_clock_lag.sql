-- How long before the charge the question's clock was read. An open transaction holds now() still.
ALTER TABLE pgveil._answers ADD clock_lag interval NOT NULL DEFAULT '0';
