"""The audit's queries, by family. A round has every member of each family once, and its own seeds."""

from itertools import cycle
from random import Random
from typing import NamedTuple

from audit.clinic import GAP_ZONE
from audit.grammar import ACROSS_THE_GAP, PICKS
from audit.traps import AWKWARD, LONG_VALUES, ON_A_REMOVED_ROW, ORIGINS, TrapWriter

from support.extremes import IMPOSSIBLE_ZONES, ODD_ZONES

_GENERAL_QUERIES, _EXTREMES_OF_EACH_ORIGIN = 20, 4
_SUMS = ["SELECT sum(units + 1) FROM doses", "SELECT sum(units) FROM doses"]
_BY_INSTANT = "SELECT seen, count(*) FROM readings GROUP BY 1 ORDER BY 1"
# What the grammar does not write.
WRITTEN = [
    "SELECT amount, count(*), avg(amount) FROM payments GROUP BY 1",
    "SELECT strength, mode() WITHIN GROUP (ORDER BY units) FROM doses GROUP BY 1",
    "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY cost), max(at), corr(cost, ward) FROM visits",
    "SELECT avg(strength), pgveil.margin(avg(strength)), pgveil.bounded(sum(units), 3) FROM doses",
    "SELECT upper(name), count(DISTINCT name || name), min(born) FROM people GROUP BY 1",
    "SELECT count(*), sum(amount), avg(amount), max(day) FROM payments WHERE person = 0",
    "EXPLAIN SELECT count(*) FROM payments WHERE person = 0",
]
TRAPS = ("extremes", "unreadable", "impossible zones", "filters")


class Query(NamedTuple):
    family: str
    sql: str
    zone: str
    mechanism: str

    def __str__(self):
        return f"SET TimeZone = '{self.zone}'; SET pgveil.mechanism = {self.mechanism}; {self.sql}"


def queries(rounds):
    found = [("sums", sql, "UTC") for sql in _SUMS] + [("written", sql, "UTC") for sql in WRITTEN]
    for number in rounds:
        found += _round(Random(number))
    mechanisms = cycle(["gaussian", "laplace"])
    return [Query(*each, next(mechanisms)) for each in dict.fromkeys(found)]


def wide_rows(rounds, origins=tuple(LONG_VALUES)):
    """Traps that take seconds to plan, and so meet only one person."""
    writers = [TrapWriter(Random(number)) for number in rounds]
    written = dict.fromkeys(writer.wide(origin) for writer in writers for origin in origins)
    return [Query("wide rows", sql, "UTC", "gaussian") for sql in written]


def _round(random):
    def writer():
        return TrapWriter(random)

    def zone():
        return random.choice(["UTC", GAP_ZONE, *ODD_ZONES])

    for _ in range(_GENERAL_QUERIES):
        yield "general", writer().query().sql, zone()
    for step, kind in PICKS:
        yield "spellings", writer().spellings(step, kind), "UTC"
    for form in ACROSS_THE_GAP:
        yield "daylight saving", writer().across_the_gap(form), GAP_ZONE
    for origin in ORIGINS * _EXTREMES_OF_EACH_ORIGIN:
        yield "extremes", writer().extreme(origin), zone()
    for kind, value in AWKWARD:
        yield "extremes", writer().holding("release", kind, value), zone()
        yield "unreadable", writer().holding("constant", kind, value), zone()
        for sql in writer().every_way_to_read(kind, f"(VALUES ({value})) v (x)"):
            yield "unreadable", sql, zone()
    for impossible in IMPOSSIBLE_ZONES:
        for sql in (writer().holding("VALUES", "timestamptz", "to_timestamp(0)"), _BY_INSTANT):
            yield "impossible zones", sql, impossible
    for condition in ON_A_REMOVED_ROW:
        yield "filters", writer().behind_a_filter(condition), "UTC"
