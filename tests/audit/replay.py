"""Run again what the proxy sent to the source, on other databases and under other plans."""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import psycopg

_PARALLEL = dict.fromkeys(
    ("parallel_setup_cost", "parallel_tuple_cost", "min_parallel_table_scan_size"), "0"
) | {"parallel_leader_participation": "off"}


def _without(*methods):
    return {f"enable_{method}": "off" for method in methods}


PLANS = {
    "the planner's own": {},
    "hashing": _without("sort", "mergejoin", "nestloop"),
    "sorting": _without("hashagg", "hashjoin", "nestloop", "indexscan", "indexonlyscan"),
    "indexes and loops": _without("seqscan", "bitmapscan", "hashjoin", "mergejoin", "hashagg", "material"),
    "indexes and merges": _without("seqscan", "hashjoin", "nestloop", "sort"),
    "little memory": {"work_mem": "64kB", "hash_mem_multiplier": "1", "join_collapse_limit": "1"},
    "parallel": _PARALLEL,
}


class Rows(NamedTuple):
    """The rows that reach a release, each as (its person, its values as text)."""

    counts: Counter
    error: str = ""

    def changed_for_others(self, before):
        """What differs from `before` and is not the rows of one new person."""
        if error := self.error or before.error:
            return f"failed: {error}"
        lost, gained = before.counts - self.counts, self.counts - before.counts
        newcomers = {person for person, _ in gained}
        if newcomers == {None}:  # The release names no person, since it relies on each having one row.
            is_one_person = gained.total() == 1
        else:
            is_one_person = len(newcomers) <= 1 and newcomers.isdisjoint(
                person for person, _ in before.counts
            )
        if lost or not is_one_person:
            return f"lost {list(lost)[:3]}, gained {list(gained)[:3]}"
        return None


@contextmanager
def planning(steward, plan):
    with steward.transaction(force_rollback=True):
        for name, value in PLANS[plan].items():
            steward.execute("SELECT set_config(%s, %s, true)", [name, value])
        yield


def _run(steward, query, sql):
    with steward.transaction(force_rollback=True):
        steward.execute("SELECT set_config('TimeZone', %s, true)", [query.zone])
        return steward.execute(sql, prepare=False)  # A prepared statement would keep its first plan.


def exact_totals(steward, query, read):
    return read.totals(_run(steward, query, read.sql))


def rows_reaching(steward, query, read):
    try:
        result = _run(steward, query, read.rows_sql).pgresult
    except psycopg.Error as error:
        return Rows(Counter(), str(error))
    has_person = result.nfields and result.fname(0) == b"person"
    rows = (tuple(result.get_value(row, at) for at in range(result.nfields)) for row in range(result.ntuples))
    return Rows(Counter((row[0], row[1:]) if has_person else (None, row) for row in rows))
