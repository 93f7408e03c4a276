"""A table that people point at is read with each row once for each person who does."""

import pytest

from support.engine import compile_releases
from support.neighbours import assert_within_sensitivity, neighbours
from support.proxy import sqlstate


@pytest.fixture(autouse=True)
def in_schema(site, analyst):
    for connection in (site.steward, analyst):
        connection.execute("SET search_path = rentals")
    yield
    site.steward.execute("RESET search_path")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT floor, count(*) FROM renters JOIN homes USING (home_id) GROUP BY 1 ORDER BY 1",
        """SELECT area, count(*), avg(floor) FROM homes h, renters r, areas a
           WHERE h.home_id = r.home_id AND a.area_id = h.area_id GROUP BY 1 ORDER BY 1""",
        """SELECT area_id, count(*), count(floor) FROM renters
           LEFT JOIN homes USING (home_id) GROUP BY 1 ORDER BY 1""",
        """SELECT count(*), count(floor) FROM renters r
           LEFT JOIN homes h ON h.home_id = r.home_id AND floor > 2""",
        """SELECT floor, sum(fee), count(DISTINCT renter_id) FROM hires JOIN renters USING (renter_id)
           JOIN homes USING (home_id) GROUP BY 1 ORDER BY 1""",
        "SELECT count(*) FROM renters WHERE home_id IN (SELECT home_id FROM homes WHERE floor > 2)",
        """SELECT count(*) FROM renters r
           WHERE NOT EXISTS (SELECT FROM homes h WHERE h.home_id = r.home_id AND floor = 1)""",
        "SELECT sum((SELECT floor FROM homes h WHERE h.home_id = r.home_id)) FROM renters r",
        "SELECT sum(up) FROM renters JOIN (SELECT home_id, floor + 1 AS up FROM homes) h USING (home_id)",
        """SELECT avg(spent) FROM (SELECT renter_id, floor, sum(fee) AS spent FROM renters
           JOIN homes USING (home_id) JOIN hires USING (renter_id) GROUP BY 1, 2) t WHERE floor > 0""",
        """SELECT sum(floor * n) FROM (
           SELECT floor, row_number() OVER (PARTITION BY renter_id ORDER BY fee) AS n
           FROM hires JOIN renters USING (renter_id) JOIN homes USING (home_id)) t""",
        "SELECT area_id, sum(floor) FROM residents GROUP BY 1 ORDER BY 1",
        """SELECT altitude, count(*) FROM renters JOIN homes USING (home_id) JOIN spots USING (spot_id)
           GROUP BY 1 ORDER BY 1""",
        """SELECT lift, count(*), sum(fee) FROM hires h
           JOIN depots d ON (d.zone, no) = (h.zone, depot_no) GROUP BY 1 ORDER BY 1""",
        """SELECT count(*), count(lift) FROM hires h
           LEFT JOIN depots d ON d.zone = h.zone AND no = depot_no AND lift""",
        "SELECT branch_id, count(*) FROM branches JOIN renters USING (branch_id) GROUP BY 1 ORDER BY 1",
    ],
)
def test_joined_on_its_key_it_gives_postgresql_s_answer(check, sql):
    check(sql)


@pytest.mark.parametrize(
    ("sql", "copies"),
    [
        ("SELECT floor, count(*) FROM {} GROUP BY 1 ORDER BY 1", "homes JOIN renters USING (home_id)"),
        ("SELECT sum(altitude) FROM {}", "spots JOIN homes USING (spot_id) JOIN renters USING (home_id)"),
        (
            "SELECT lift, count(*) FROM {} GROUP BY 1 ORDER BY 1",
            "depots JOIN (SELECT DISTINCT zone, depot_no AS no, renter_id FROM hires) h USING (zone, no)",
        ),
    ],
)
def test_alone_a_row_counts_once_for_each_person_who_points_at_it(check, sql, copies):
    check(sql.format(copies.split()[0]), meant=sql.format(copies))


def test_filters_hold_on_both_sides(check):
    joined = "SELECT seats, count(*) FROM cars JOIN drivers USING (plate) {} GROUP BY 1 ORDER BY 1"
    meant = joined.format("WHERE NOT banned AND NOT scrapped")
    check(joined.format(""), meant=meant)
    check("SELECT seats, count(*) FROM cars GROUP BY 1 ORDER BY 1", meant=meant)
    left = "SELECT count(*), count(seats) FROM drivers d LEFT JOIN cars c ON c.plate = d.plate"
    check(left, meant=f"{left} AND NOT scrapped WHERE NOT banned")


@pytest.mark.parametrize(
    "rows",
    [
        "renters r JOIN renters other USING (home_id)",
        "renters r JOIN homes USING (home_id) JOIN renters other USING (home_id)",
        "renters r JOIN homes h USING (home_id) LEFT JOIN renters other ON other.home_id = h.home_id",
        """renters r JOIN homes h USING (home_id)
           WHERE EXISTS (SELECT FROM renters o WHERE o.home_id = h.home_id)""",
        """renters r
           WHERE EXISTS (SELECT FROM homes h JOIN renters o USING (home_id) WHERE h.home_id = r.home_id)""",
        "homes h JOIN homes other USING (phone)",
        "homes h JOIN homes other USING (spot_id)",
        "renters FULL JOIN homes USING (home_id)",
    ],
)
def test_a_shared_row_does_not_join_its_people_to_each_other(analyst, rows):
    assert sqlstate(analyst, f"SELECT count(*) FROM {rows}") == "0A000"


def test_no_row_is_shown(analyst):
    assert sqlstate(analyst, "SELECT phone FROM homes") == "42501"
    assert analyst.execute("SELECT phone, count(*) FROM homes GROUP BY 1").fetchall() == []


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*), sum(floor) FROM rentals.homes",
        "SELECT floor, count(*), count(DISTINCT phone) FROM rentals.homes GROUP BY 1",
        "SELECT home_id, count(*) FROM rentals.homes GROUP BY 1",
        "SELECT altitude, count(*) FROM rentals.spots GROUP BY 1",
        "SELECT lift, count(*) FROM rentals.depots GROUP BY 1",
        "SELECT count(*) FROM rentals.homes a JOIN rentals.homes b USING (home_id)",
        "SELECT floor, count(*) FROM rentals.renters LEFT JOIN rentals.homes USING (home_id) GROUP BY 1",
        "SELECT sum(fee) FROM rentals.hires h JOIN rentals.depots d ON (d.zone, no) = (h.zone, depot_no)",
        """SELECT count(*) FROM rentals.homes h
           WHERE EXISTS (SELECT FROM rentals.renters r WHERE r.home_id = h.home_id AND renter_id > 200)""",
    ],
)
@pytest.mark.parametrize("person", [1, 201])
def test_one_of_two_people_who_share_a_row_moves_only_their_own_part(site, sql, person):
    steward = site.steward
    with steward.transaction(force_rollback=True):
        steward.execute(f"""
            CREATE TEMPORARY TABLE their_row AS SELECT * FROM renters WHERE renter_id = {person};
            CREATE TEMPORARY TABLE their_hires AS SELECT * FROM hires WHERE renter_id = {person};
            DELETE FROM hires WHERE renter_id = {person}; DELETE FROM renters WHERE renter_id = {person}""")
        (bounded,) = compile_releases(steward, sql, k=1)
        before, after = neighbours(
            steward, bounded, "INSERT INTO renters TABLE their_row; INSERT INTO hires TABLE their_hires"
        )
    assert_within_sensitivity(bounded.spec, before, after)
    # Person 1 fails the last query's condition, and their housemate's passing it must not bring them in.
    assert (before == after) == (person == 1 and "EXISTS" in sql)
