-- The values that the steward has listed for a column, in a spelling that any session reads alike.
ALTER TABLE pgveil._declared_columns ADD listed_values text[];
