-- True where the steward says that each value of the column is one person's, and otherwise NULL.
ALTER TABLE pgveil._declared_columns ADD belongs_to_person boolean CHECK (belongs_to_person);
