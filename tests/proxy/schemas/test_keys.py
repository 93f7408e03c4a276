"""Keys of every shape lead rows to their person, whether they are foreign keys or declared links."""

import pytest

from support.proxy import sqlstate


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT minutes, count(*) FROM stops GROUP BY 1 ORDER BY 1",
        "SELECT tier, count(*) FROM accounts JOIN devices ON account_id = id GROUP BY 1 ORDER BY 1",
        "SELECT sum(km), count(DISTINCT account_id) FROM devices JOIN trips USING (serial)",
        """SELECT no, count(*), sum(minutes)
           FROM trips t LEFT JOIN stops s ON s.serial = t.serial AND trip_no = no GROUP BY 1 ORDER BY 1""",
        """SELECT tier, avg(km * minutes) FROM accounts, devices d, trips t, stops s
           WHERE account_id = id AND t.serial = d.serial AND (s.serial, trip_no) = (t.serial, no)
           GROUP BY 1 ORDER BY 1""",
        "SELECT count(*) FROM trips WHERE (serial, no) IN (SELECT serial, trip_no FROM stops)",
    ],
)
def test_uuid_text_and_composite_keys_join(check, sql):
    check(sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT school, count(*), avg(mark) FROM marks GROUP BY 1 ORDER BY 1",
        """SELECT year, sum(mark) FROM pupils p JOIN marks m ON m.school = p.school AND pupil_no = no
           GROUP BY 1 ORDER BY 1""",
        "SELECT avg(best) FROM (SELECT max(mark) AS best FROM marks GROUP BY school, pupil_no) t",
        "SELECT count(*) FROM (SELECT school FROM pupils UNION ALL SELECT school FROM marks) t",
    ],
)
def test_a_composite_key_can_be_the_person(check, sql):
    check(sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT kind, sum(minutes) FROM stops JOIN devices USING (serial) GROUP BY 1 ORDER BY 1",
        "SELECT count(*) FROM stops JOIN trips USING (serial)",
        "SELECT avg(total) FROM (SELECT sum(minutes) AS total FROM stops GROUP BY serial) t",
        "SELECT plan, sum(due) FROM clients JOIN invoices ON client_id = id GROUP BY 1 ORDER BY 1",
        "SELECT avg(total) FROM (SELECT sum(due) AS total FROM invoices GROUP BY client_id) t",
    ],
)
def test_the_part_of_a_composite_key_that_has_one_owner_is_enough(check, sql):
    check(sql)


@pytest.mark.parametrize(
    "rows",
    [
        "trips JOIN stops ON trip_no = no",
        "pupils JOIN marks ON pupil_no = no",
        "clients JOIN invoices USING (tenant)",
        "receipts JOIN lines ON receipt_no = no",
    ],
)
def test_the_part_that_people_share_does_not_join(analyst, rows):
    assert sqlstate(analyst, f"SELECT count(*) FROM {rows}") == "0A000"


@pytest.mark.parametrize("table", ["notes", "calls"])
def test_a_row_has_no_owner_unless_its_whole_key_matches(check, table):
    sql = f"SELECT count(*) FROM {table}"
    check(sql, meant=f"{sql} WHERE (tenant, client_id) IN (SELECT tenant, id FROM clients)")


def test_links_join_like_foreign_keys(check):
    check("""
        SELECT segment, sum(units) FROM buyers JOIN receipts r ON buyer = id
        JOIN lines l ON l.store = r.store AND receipt_no = no GROUP BY 1 ORDER BY 1""")


@pytest.mark.parametrize(("table", "key"), [("receipts", "store, no"), ("lines", "store, receipt_no")])
def test_rows_whose_links_lead_to_nobody_are_left_out(check, table, key):
    sql = f"SELECT count(*) FROM {table}"
    check(sql, meant=f"{sql} WHERE ({key}) IN (SELECT store, no FROM receipts JOIN buyers ON id = buyer)")
