"""The catalog shows what is declared, and nothing about its rows."""

import pytest

SCHEMA = """
CREATE TABLE teams (name varchar(20) PRIMARY KEY);
INSERT INTO teams SELECT DISTINCT team FROM staff;
ALTER TABLE staff ADD FOREIGN KEY (team) REFERENCES teams;
CREATE TABLE leave (who int NOT NULL REFERENCES staff, day date, reason text, UNIQUE (who, day));
CREATE TABLE salaries_2019 (secret int);
COMMENT ON TABLE staff IS 'It''s everyone';
COMMENT ON COLUMN leave.day IS 'The first day';
COMMENT ON COLUMN leave.reason IS 'secret';
SELECT pgveil.expose('teams'), pgveil.protect('staff', person => 'id'), pgveil.hide('leave', 'reason');
ANALYZE;
"""
IN_PUBLIC = "FROM pg_class WHERE relnamespace = 'public'::regnamespace"


@pytest.fixture
def analyst(deployment):
    deployment.steward.execute(SCHEMA)
    with deployment.serving(), deployment.connect() as connection:
        yield connection
        assert deployment.charges(connection) == 0


def test_tables_columns_keys_and_comments_are_the_sources_less_what_is_hidden(deployment, analyst):
    for query in [
        f"SELECT relname, obj_description(oid) {IN_PUBLIC} AND relkind = 'r' AND relname <> 'salaries_2019'",
        """SELECT table_name, column_name, data_type, character_maximum_length, is_nullable,
                  col_description(table_name::regclass, ordinal_position)
           FROM information_schema.columns
           WHERE table_schema = 'public' AND column_name NOT IN ('reason', 'secret')""",
        """SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint
           WHERE connamespace = 'public'::regnamespace AND contype IN ('p', 'u', 'f')""",
        """SELECT constraint_name FROM information_schema.referential_constraints
           WHERE constraint_schema = 'public'""",
    ]:
        assert sorted(analyst.execute(query), key=str) == sorted(deployment.steward.execute(query), key=str)
    names = """SELECT relname::text FROM pg_class UNION SELECT attname FROM pg_attribute
               UNION SELECT description FROM pg_description"""
    assert not {("salaries_2019",), ("secret",), ("ledger",)} & set(analyst.execute(names))
    assert not analyst.execute(
        "SELECT FROM pg_attribute WHERE attrelid = 'leave'::regclass AND attname = 'reason'"
    ).rowcount


def test_nothing_tells_of_row_counts_sizes_or_statistics(deployment, analyst):
    for query in [
        f"SELECT max(reltuples) > 0 {IN_PUBLIC}",
        "SELECT pg_relation_size('staff') > 0",
        "SELECT count(*) > 0 FROM pg_stats WHERE schemaname = 'public'",
    ]:
        assert (analyst.execute(query).fetchone(), deployment.steward.execute(query).fetchone()) == (
            (False,),
            (True,),
        )
    assert analyst.execute("SELECT max(n_live_tup + seq_scan) FROM pg_stat_user_tables").fetchone() == (0,)


def test_a_key_adds_no_trigger_to_the_table_that_it_points_at(analyst):
    """Thousands would make the start slow. But psql and pg_dump look for keys only where there were some."""
    query = """SELECT relhastriggers, (SELECT count(*) FROM pg_trigger WHERE tgrelid = c.oid)
               FROM pg_class c WHERE relname = 'teams'"""
    assert analyst.execute(query).fetchone() == (True, 0)
