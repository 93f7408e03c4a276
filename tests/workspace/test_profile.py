"""pgveil.profile."""

from decimal import Decimal

import pytest

from support.proxy import sqlstate

SIZES = """SELECT reltuples, n_live_tup FROM pg_class c JOIN pg_stat_user_tables ON relid = c.oid
           WHERE c.oid = 'visits'::regclass"""


def profile(connection, arguments):
    rows = connection.execute(f"SELECT * FROM pgveil.profile({arguments})")
    return [tuple(float(each) if isinstance(each, Decimal) else each for each in row) for row in rows]


def test_a_profile_has_the_visible_columns_facts_for_one_charge(clinic, ana):
    found = profile(ana, "'patients'")
    assert clinic.charges(ana) == 1
    towns = [row for row in found if row[:2] == ("town", "common")]
    assert sorted(towns) == [("town", "common", f"city {n}", 0.289) for n in range(3)]  # And no hamlet.
    assert [row for row in found if row not in towns] == [
        (None, "rows", "6000", None),
        ("id", "null", None, 0),
        ("region", "null", None, 0),
        ("region", "common", "north", 0.5),
        ("region", "common", "south", 0.333),
        ("region", "common", "east", 0.167),
        ("town", "null", None, 0),
        ("plan", "null", None, 0),
        ("plan", "common", "basic", 0.5),
        ("plan", "common", "full", 0.5),
        ("born", "null", None, 0),
        ("born", "low", "1950-01-02", None),
        ("born", "high", "1966-06-06", None),
    ]


def test_a_view_is_profiled_without_listing_its_people(ana):
    ana.execute('CREATE TEMP VIEW "My View" AS SELECT patient, nullif(cost::int % 2, 1) AS odd FROM visits')
    found = profile(ana, """'pg_temp."My View"'::regclass""")
    assert ("odd", "null", None, 0.5) in found
    assert ("odd", "common", "0", 0.5) in found
    assert not [row for row in found if row[:2] == ("patient", "common")]


def test_with_noise_it_is_near_the_truth_and_can_be_saved(clinic, noisy):
    noisy.execute("CREATE TEMP TABLE seen AS SELECT * FROM pgveil.profile('PUBLIC.Visits', 'ward') AS p")
    shares = dict(noisy.execute("SELECT value, share::float8 FROM seen WHERE fact = 'common'").fetchall())
    assert shares == {f"ward {n}": pytest.approx(0.25, abs=0.04) for n in range(4)}
    assert clinic.charges(noisy) == 1


def test_what_a_profile_learns_serves_later_statements(clinic):
    few = "SELECT town FROM patients WHERE id BETWEEN %s AND %s GROUP BY 1"
    with clinic.connect(options="") as ana, clinic.connect(options="") as stranger:
        profile(ana, "'patients', 'town'")
        assert ana.execute("SELECT count(*) FROM patients").fetchone()[0] == pytest.approx(6000, rel=0.05)
        assert clinic.charges(ana) == 1
        # Each town has 80 of these people, and other ones, so that neither is given the other's answer.
        assert stranger.execute(few, [1001, 1240]).rowcount < ana.execute(few, [2001, 2240]).rowcount
        profile(ana, "'visits', 'cost'")
        assert "Would buy" not in str(ana.execute("EXPLAIN SELECT avg(cost) FROM visits").fetchall())


def test_only_the_analyst_who_was_told_a_size_has_it_in_the_catalog(clinic, ana, noisy):
    assert noisy.execute(SIZES).fetchone() == (-1, 0)
    told = int(profile(noisy, "'visits', 'ward'")[0][2])
    assert noisy.execute(SIZES).fetchone() == (told, told)
    assert ana.execute(SIZES).fetchone() == (-1, 0)
    kept = "SELECT sizes FROM pgveil._workspaces WHERE analyst = %s"
    assert clinic.steward.execute(kept, [noisy.info.user]).fetchone() == ({'"public"."visits"': told},)


@pytest.mark.parametrize(
    ("sql", "state"),
    [
        ("SELECT * FROM pgveil.profile('regions')", None),
        ("SELECT * FROM pgveil.profile('visits') LIMIT 0", None),
        ("EXPLAIN SELECT * FROM pgveil.profile('visits')", None),
        ("SELECT * FROM pgveil.profile('patients', 'email')", "42703"),
        ("SELECT * FROM pgveil.profile('undeclared')", "42P01"),
        ("SELECT * FROM pgveil.profile('pg_class')", "0A000"),
        ("SELECT pgveil.profile('visits')", "0A000"),
        ("SELECT count(*), (SELECT 1 FROM pgveil.profile('pg_class')) FROM patients", "0A000"),
    ],
)
def test_these_are_free_and_tell_no_size(clinic, ana, sql, state):
    assert sqlstate(ana, sql) == state
    assert clinic.charges(ana) == 0
    assert ana.execute(SIZES).fetchone() == (-1, 0)
