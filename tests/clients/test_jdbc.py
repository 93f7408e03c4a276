"""pgjdbc. The scenarios are in Scenarios.java."""

import pytest


@pytest.mark.parametrize(
    ("scenario", "among", "cost"),
    [
        ("browse", ["loans", "One row for each book lent"], 0),
        ("describe", ["count", "int8", "2"], 0),
        ("page", ["travel", "462"], 2),
    ],
)
def test_the_driver_sees_what_postgresql_would_show(jdbc, veiled, plain, charges, scenario, among, cost):
    rows = jdbc(scenario, veiled)
    assert rows == jdbc(scenario, plain)
    assert among in rows
    assert charges() == cost


def test_a_prepared_statement_is_still_right_when_its_results_turn_binary(jdbc, veiled, plain, charges):
    rows = jdbc("repeat", veiled)
    assert rows == jdbc("repeat", plain)
    assert [row[0] for row in rows] == ["text"] * 5 + ["binary"] * 3
    assert charges() == 8


def test_the_notice_is_the_statements_warning(jdbc, veiled):
    assert "This answer cost epsilon" in jdbc("notice", veiled)[0][0]


def test_the_driver_connects_over_tls(jdbc, encrypted):
    assert jdbc("replay", encrypted, ["SELECT count(*) FROM members"]) == [["600"], ["END"]]


def test_a_query_timeout_cancels_the_wait_for_the_source(jdbc, veiled, stalled_source):
    with stalled_source():
        assert jdbc("timeOut", veiled) == [["ERROR", "57014"], ["600"]]
