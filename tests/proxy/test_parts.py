"""A release that is read in parts and merged gives just what the whole statement does."""

from collections import Counter
from dataclasses import astuple
from functools import partial

import psycopg
import pytest
from hypothesis import given, settings

from pgveil.model.errors import ClientError
from pgveil.model.policy import Name
from pgveil.rewriter.bounded import parts
from pgveil.rewriter.bounded.parts import BinsColumn, Partition
from pgveil.rewriter.bounded.pooled import BoundedQuery
from support.engine import compile_releases, made_up_answers, planned
from support.generated import EXTREME_PERSON, POLICY, ROWS_OF_NOBODY, SCHEMA, queries, repeatable
from support.proxy import deploy

PARTS = 3
OWNERS = {"people": ("id", "int4"), "payments": ("person", "int8")}
OWNERS |= dict.fromkeys(("visits", "clicks"), ("person", "int4"))
BY_WARD = "SELECT ward, count(*), avg(cost) FROM visits GROUP BY 1"


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA + ROWS_OF_NOBODY + POLICY)
        deployed.steward.execute(EXTREME_PERSON + "SET jit = off")
        yield deployed.steward


def slices(bounded, inputs):
    if not parts.can_slice(bounded):
        return None
    return [parts.slice_sql(bounded, inputs, number, PARTS) for number in range(PARTS)]


def shards(bounded, inputs, test=parts.hash_partition_test):
    """Each has every row, so most rows lie on a wrong shard."""
    tables = parts.columns_read(bounded.hardened)
    if not (parts.has_only_bins(bounded) and all(table.name in OWNERS for table in tables)):
        return None
    return [
        parts.shard_sql(
            bounded,
            inputs,
            {table: [Partition(table, test(*OWNERS[table.name], PARTS, number))] for table in tables},
        )
        for number in range(PARTS)
    ]


def columns_of(steward, part):
    query = "SELECT typnamespace::regnamespace::text, typname FROM pg_type WHERE oid = %s"
    return [
        BinsColumn(each.name, Name(*steward.execute(query, [each.type_code]).fetchone()))
        for each in steward.execute(f"{part.unpacked()} LIMIT 0").description
    ]


def merged(steward, bounded, split):
    columns = columns_of(steward, split[0])
    packed = [steward.execute(part.packed(columns, 10**8)).fetchone() for part in split]
    bins = [list(column) for column in zip(*packed, strict=True)]
    return psycopg.RawCursor(steward).execute(parts.merging_sql(bounded, columns), bins).fetchall()


def in_order(totals):
    """All of an `ExactTotals`, less the order of its groups and entries, which the plan decides."""
    groups = {
        group.key: (
            group.weight,
            group.share,
            {at: Counter(repr(astuple(each)) for each in entries) for at, entries in group.totals.items()},
        )
        for group in totals.groups
    }
    assert len(groups) == len(totals.groups)
    return groups, totals.histograms, totals.people, totals.negatives, totals.profiles


def assert_same_totals(steward, bounded, inputs, split):
    whole = bounded.totals(steward.execute(bounded.sql(inputs)))
    assert in_order(bounded.totals(merged(steward, bounded, split))) == in_order(whole)


def test_the_parts_of_a_generated_query_merge_into_its_exact_totals(steward, request):
    checked, examples = Counter(), 400 if request.config.getoption("--full") else 40

    @settings(repeatable, max_examples=examples)
    @given(queries)
    def check(query):
        try:
            releases = compile_releases(steward, query.sql, k=3)
        except ClientError:
            return
        for bounded in releases:
            inputs = made_up_answers(bounded, [None, "0", "2", "2", "1"])
            for way in (slices, shards):
                if split := way(bounded, inputs):
                    assert_same_totals(steward, bounded, inputs, split)
                    checked[way] += 1
            if (split := slices(bounded, inputs)) and not split[0].up_front:
                in_workers = parts.workers_sql(bounded, split, columns_of(steward, split[0]))
                whole, sliced = (
                    bounded.totals(steward.execute(each)) for each in (bounded.sql(inputs), in_workers)
                )
                assert in_order(sliced) == in_order(whole)

    check()
    assert checked[slices] >= examples / 2
    assert checked[shards] >= examples / 5


@pytest.mark.parametrize(
    "fault",
    [
        lambda *_: "true",  # A row counts on any shard.
        lambda column, kind, *bound: parts.hash_partition_test("id", kind, *bound),  # Split by visit.
    ],
)
def test_parts_that_share_people_are_caught(steward, fault):
    (bounded,) = compile_releases(steward, BY_WARD, k=3)
    assert_same_totals(steward, bounded, {}, shards(bounded, {}))
    with pytest.raises(AssertionError):
        assert_same_totals(steward, bounded, {}, shards(bounded, {}, fault))


@pytest.mark.parametrize("zone", ["UTC+100", "Pacific/Kiritimati", "Europe/Amsterdam"])
def test_keys_come_through_unchanged_in_any_zone(steward, zone):
    sql = r"""SELECT at::timestamptz, cost::float8 / 3, (ARRAY['NULL', '', 'a,"b\\ {żółw}'])[ward], count(*)
             FROM visits GROUP BY 1, 2, 3"""
    with steward.transaction(force_rollback=True):
        steward.execute(f"SET LOCAL TimeZone = '{zone}'")
        (bounded,) = compile_releases(steward, sql, k=1)
        assert_same_totals(steward, bounded, {}, slices(bounded, {}))


def test_the_slices_of_a_lifted_filter_merge_too(steward):
    sql = """SELECT member IS TRUE, town, ward, count(*), sum(cost)
             FROM people p JOIN visits ON person = p.id GROUP BY 1, 2, 3"""
    statement, plan = planned(steward, sql, k=2)
    (plain,) = plan.private.values()
    bounded = BoundedQuery(
        plain.release, plain.values, 2, plain.spec.noise_level, statement.policy.tables, "UTC", slicing=2
    )
    whole, split = map(
        bounded.slices, (steward.execute(bounded.sql({})), merged(steward, bounded, shards(bounded, {})))
    )
    assert whole.others
    assert split.other_people == whole.other_people
    assert {key: in_order(each) for key, each in split.others.items()} == {
        key: in_order(each) for key, each in whole.others.items()
    }


def test_a_part_with_too_many_bins_sends_none(steward):
    (bounded,) = compile_releases(steward, BY_WARD, k=3)
    part = slices(bounded, {})[0]
    packed = partial(part.packed, columns_of(steward, part))
    size = sum(map(len, steward.execute(packed(10**8)).fetchone()))
    assert steward.execute(packed(size - 1)).fetchall() == []


@pytest.mark.parametrize("kind", parts.HASHES)
def test_a_hash_partitions_test_agrees_with_postgresql(steward, kind):
    value = "md5(n::text)::uuid" if kind == "uuid" else f"n::{kind}"
    with steward.transaction(force_rollback=True):
        steward.execute(f"CREATE TABLE hashed (id {kind}) PARTITION BY HASH (id)")
        for modulus, remainder in ((1, 0), (2, 1), (3, 0), (7, 5), (12, 11), (64, 3)):
            test = parts.hash_partition_test("id", kind, modulus, remainder)
            theirs = f"satisfies_hash_partition('hashed'::regclass, {modulus}, {remainder}, id)"
            assert steward.execute(f"""SELECT bool_and(({test}) = {theirs}), bool_or({test})
                                       FROM (SELECT {value} AS id FROM generate_series(-500, 500) n) ids
                                    """).fetchone() == (True, True)
