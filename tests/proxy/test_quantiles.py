"""With negligible noise, quantiles, extremes and distinct counts are PostgreSQL's own."""

import pytest

DISC, CONT = (f"percentile_{kind}({{}}) WITHIN GROUP (ORDER BY {{}})" for kind in ("disc", "cont"))
MOSTLY = "CASE WHEN pid % 3 > 0 THEN {} ELSE {} END"


def both(shop, analyst, figures, rest="FROM events"):
    """As text, which holds infinities and dates that Python's types do not."""
    sql = f"SELECT {', '.join(f'({each})::text' for each in figures)} {rest}"
    return analyst.execute(sql).fetchall(), shop.steward.execute(sql).fetchall()


@pytest.mark.parametrize(
    "value",
    [
        "day",
        "moment + pid * interval '1.000001 second'",
        "instant",
        "pid * interval '1.25 second'",
        "to_char(day, 'YYYYMMDD')::int",
        "extract(epoch FROM instant)::int8 + pid",
        "big + pid",
        "(pid * -1000.01)::numeric(12, 2)",
        "double / 3e12",
        "single",
        MOSTLY.format("'infinity'::date", "day"),
        MOSTLY.format("'-infinity'::date", "'5874897-12-31'"),
        MOSTLY.format("'-infinity'::timestamp", "moment"),
        MOSTLY.format("instant", "'infinity'::timestamptz"),
    ],
)
def test_each_is_exactly_a_stored_value(shop, analyst, value):
    figures = [f"min({value})", f"max({value})", DISC.format(0.5, value), DISC.format(0.9, f"{value} DESC")]
    ours, theirs = both(shop, analyst, [*figures, DISC.format(1, value), DISC.format(1, f"{value} DESC")])
    assert ours == theirs


def test_interpolation_and_groups(shop, analyst):
    sql = f"""SELECT {CONT.format("ARRAY[0, 0.5, 0.999]", "o_totalprice")},
                     ARRAY[min(o_totalprice), max(-o_totalprice / 1e12), max(o_orderkey * 1e5)]::float8[]
              FROM orders GROUP BY o_orderstatus ORDER BY o_orderstatus"""
    for ours, theirs in zip(analyst.execute(sql), shop.steward.execute(sql), strict=True):
        assert ours[0] + ours[1] == pytest.approx(theirs[0] + theirs[1], rel=1e-12, abs=0)
    assert "extreme quantiles" in analyst.notices[0]


def test_long_texts_are_counted(shop, analyst):
    rest = "FROM events, (VALUES (repeat('y', 9500))) t (tail)"
    ours, theirs = both(shop, analyst, ["count(DISTINCT lpad(word, 1000, 'x') || tail)"], rest)
    assert ours == theirs == [("8",)]
