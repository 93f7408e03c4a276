"""The SQL of lifted filters, with and without one person. They are in one slice, and change nobody else."""

from typing import NamedTuple

import pytest

from pgveil.engine.planner import name_release
from pgveil.model.release import UNIT
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.plan import OwnerFacts
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.sharing import lifting
from pgveil.rewriter.sharing.naming import Naming
from pgveil.rewriter.sharing.plain import plainly
from support.engine import planned
from support.neighbours import assert_within_sensitivity
from support.proxy import deploy

# Others name person 0 as their friend, and share their sessions and their home.
SCHEMA = """
CREATE TABLE towns (id int PRIMARY KEY, land text NOT NULL, code text UNIQUE);
CREATE TABLE homes (id int PRIMARY KEY, kind text);
CREATE TABLE people (
    id int PRIMARY KEY, plan text, town int NOT NULL REFERENCES towns, home int REFERENCES homes,
    friend int, born date, tags text[], income numeric);
CREATE TABLE profiles (person int PRIMARY KEY REFERENCES people, is_vip bool);
CREATE TABLE cards (person int NOT NULL REFERENCES people, kind text NOT NULL, UNIQUE (person, kind));
CREATE TABLE visits (
    id int PRIMARY KEY, person int NOT NULL REFERENCES people, session int, channel text, day date,
    cost numeric);
CREATE TABLE clicks (person int NOT NULL REFERENCES people, session int, page text);
INSERT INTO towns SELECT n, 'land ' || n % 2, 't' || n FROM generate_series(0, 3) n;
INSERT INTO homes SELECT n, (ARRAY['flat', 'house'])[1 + n % 2] FROM generate_series(0, 5) n;
INSERT INTO people
SELECT n, (ARRAY['free', 'pro', 'gold'])[n % 4], n / 3 % 4, nullif(n % 7, 6), n % 3,
       date '1990-03-01' + n * 31, (ARRAY['a', 'b', 'c'])[1 : n % 4], n % 5 * 10
FROM generate_series(1, 24) n;
INSERT INTO profiles SELECT id, id % 5 < 2 FROM people WHERE id % 3 > 0;
INSERT INTO cards SELECT id, kind FROM people, unnest((ARRAY['gold', 'blue'])[1 : id % 3]) kind;
INSERT INTO visits
SELECT id * 10 + n, id, n, (ARRAY['web', 'app'])[(id + n) % 3], date '2023-11-01' + id * n * 3, id % 4 + n
FROM people, generate_series(1, id % 4) n;
INSERT INTO clicks SELECT person, session, 'page ' || id % 2 FROM visits;
CREATE VIEW paying AS SELECT id, plan, town FROM people WHERE plan <> 'free';
ANALYZE;
SELECT pgveil.expose('towns'), pgveil.protect('people', person => 'id'), pgveil.protect_details('homes'),
       pgveil.declare_view('paying'),
       pgveil.belongs_to_person('visits', 'session'), pgveil.belongs_to_person('clicks', 'session');
"""
_PERSON = """
INSERT INTO people VALUES (0, {plan}, {town}, {home}, 1, {born}, '{{a, b, z}}', {amount});
INSERT INTO profiles VALUES (0, {is_vip});
INSERT INTO cards VALUES (0, 'gold'), (0, 'blue'), (0, 'red');
INSERT INTO visits SELECT -n, 0, n % 3, (ARRAY['web', 'app', 'post'])[n % 4], {born}::date + n * 99, {amount}
FROM generate_series(1, 20) n;
INSERT INTO clicks SELECT 0, n % 3, 'page ' || n % 4 FROM generate_series(1, 9) n;
"""
PEOPLE = {
    "asked about": _PERSON.format(plan="'pro'", town=1, home=0, born="'1990-06-01'", amount=1e9, is_vip=True),
    "left out": _PERSON.format(plan="'gold'", town=2, home=1, born="'2023-06-01'", amount=-1e9, is_vip=False),
    "NULL": _PERSON.format(plan="NULL", town=0, home="NULL", born="NULL", amount="NULL", is_vip="NULL"),
    "extreme": _PERSON.format(
        plan="repeat('żółw', 600000)", town=3, home=2, born="'infinity'", amount="'NaN'", is_vip=True
    ),
}

_VISITS = "visits v JOIN people p ON p.id = v.person"
# Each has a filter that is lifted.
LIFTED = [
    "SELECT count(*), avg(income) FROM people WHERE plan = 'pro'",
    "SELECT town, sum(income), max(income) FROM people WHERE plan <> 'free' AND friend = 1 GROUP BY 1",
    "SELECT count(*) FROM people WHERE born >= '1990-01-01' AND born < '1991-01-01'",
    f"SELECT sum(cost), count(DISTINCT p.id) FROM {_VISITS} WHERE plan = 'pro' AND channel = 'web'",
    f"SELECT channel, count(DISTINCT day), avg(cost) FROM {_VISITS} WHERE plan IN ('pro', 'x') GROUP BY 1",
    f"SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY cost), min(day) FROM {_VISITS} WHERE plan = 'pro'",
    "SELECT channel, sum(cost) FROM visits WHERE day >= '2024-01-01' AND day < '2025-01-01' GROUP BY 1",
    "SELECT count(*) FROM people p JOIN towns t ON t.id = p.town AND t.land = 'land 1'",
    "SELECT count(*) FROM people p JOIN homes h ON h.id = p.home WHERE h.kind = 'flat'",
    "SELECT count(*) FROM homes WHERE kind = 'flat'",
    "SELECT count(*) FROM people p LEFT JOIN profiles f ON f.person = p.id WHERE f.is_vip",
    "SELECT count(*) FROM profiles f FULL JOIN cards c ON c.person = f.person WHERE f.is_vip",
    "SELECT count(*) FROM (SELECT tag FROM people, unnest(tags) tag) tags WHERE tag = 'a'",
    "SELECT count(*) FROM paying WHERE town = 1",
    f"SELECT sum(cost) FROM (SELECT cost, plan, day FROM {_VISITS}) t WHERE plan = 'pro' AND day IS NULL",
    "SELECT channel, count(*) FROM visits WHERE channel IN ('web', 'app') GROUP BY 1",
    "SELECT count(*) FROM (SELECT person, count(*) AS n FROM visits GROUP BY 1) v WHERE n = 2",
    "SELECT count(*) FROM (SELECT session, max(channel) AS last FROM visits GROUP BY 1) s WHERE last = 'web'",
    "SELECT count(*) FROM (SELECT person, channel FROM visits UNION ALL SELECT person, page FROM clicks) e"
    " WHERE channel = 'web'",
    "SELECT count(*) FROM visits v WHERE channel = 'web'"
    " AND EXISTS (SELECT FROM clicks WHERE session = v.session)",
]
# In each, a proof rests on a filter, or may seem to.
TRAPS = [
    "SELECT count(*) FROM people p, people q WHERE q.id = p.friend AND p.friend = 1 AND p.id = 1",
    "SELECT count(*) FROM people p, profiles f WHERE f.person = p.friend AND p.friend = 2 AND p.id = 2",
    "SELECT count(*) FROM people, unnest(tags) tag WHERE tag = 'a' AND plan = 'pro'",
    "SELECT count(*) FROM people p LEFT JOIN cards c ON person = p.id AND kind = 'gold' WHERE kind IS NULL",
    "SELECT count(*) FROM cards WHERE kind = 'gold'",
    "SELECT count(*) FROM (SELECT * FROM cards) c WHERE kind = 'gold'",
    "SELECT kind, count(*) FROM (SELECT * FROM cards WHERE kind = 'gold') c GROUP BY 1",
    "SELECT count(*) FROM people p JOIN cards c ON c.person = p.id WHERE c.kind = 'gold' AND plan = 'pro'",
    "SELECT count(*) FROM people, towns WHERE code = 't1' AND land = 'land 1'",
    "SELECT count(*) FROM people, unnest(tags) WITH ORDINALITY u (tag, place) WHERE place = 1 AND tag = 'a'",
    "SELECT channel, count(*) FROM visits WHERE channel = 'web' AND cost = 2 GROUP BY 1",
    "SELECT count(*) FROM visits v, clicks c WHERE v.session = 1 AND c.session = 1 AND channel = 'web'",
]


class Lifted(NamedTuple):
    sql: str
    direct: BoundedQuery
    bounded: BoundedQuery
    has_keys: bool


def lifted_forms(steward, sql, k=1):
    """With slices alone, and with keys too. At k = 1 the source withholds no slice or group."""
    asked, plan = planned(steward, sql, k)
    (direct,) = plan.private.values()
    release, _ = plainly(direct.release, asked.values, {})
    level, tables = direct.spec.noise_level, asked.policy.tables
    direct = BoundedQuery(release, asked.values, k, level, tables, asked.timezone)
    naming = name_release(direct, asked, {})
    lifts = lifting.possible_lifts(naming)
    slices = [each for each in lifts if each.view.axis.of_person]
    keys = [each for each in lifts if not each.view.axis.of_person]
    for with_keys in [[], keys] if keys else [[]]:
        if slices or with_keys:
            release, slicing = lifting.lifted(direct.release, direct.release.aggregates, slices, with_keys)
            bounded = BoundedQuery(release, naming.values, k, level, tables, asked.timezone, slicing)
            yield Lifted(sql, direct, bounded, bool(with_keys))


def read(steward, bounded):
    return bounded.slices(steward.execute(bounded.sql({})))


def in_order(totals):
    """The source's order depends on its plan."""

    def entries(by_measure):
        return {
            at: sorted(repr([getattr(each, name) for name in each.__slots__]) for each in found)
            for at, found in by_measure.items()
        }

    groups = {
        group.key: (
            group.weight,
            group.share,
            *map(entries, (group.totals, group.kept_values, group.buckets)),
        )
        for group in totals.groups
    }
    return groups, dict(totals.histograms), totals.people, dict(totals.negatives)


def change_for_others(form, before, after):
    """What differs, and is more than one person in one slice."""
    nobody = form.bounded.totals([])
    pairs = [(before.asked, after.asked)]
    pairs += [
        (before.others.get(key, nobody), after.others.get(key, nobody))
        for key in {*before.others, *after.others}
    ]
    changed = [pair for pair in pairs if in_order(pair[0]) != in_order(pair[1])]
    if len(changed) > 1:
        return f"{len(changed)} slices changed"
    if not 0 <= sum(new.people - old.people for old, new in pairs) <= UNIT:
        return "the people changed by more than one"
    if after.other_people != sum(each.people for each in after.others.values()):
        return "the slices do not add up to the other people"
    try:
        for pair in changed:
            assert_within_sensitivity(form.bounded.spec, *pair)
    except (AssertionError, KeyError):
        return "an input moved by more than its sensitivity"
    return None


def findings(steward, forms, person):
    before = [read(steward, each.bounded) for each in forms]
    with steward.transaction(force_rollback=True):
        steward.execute(PEOPLE[person])
        after = [read(steward, each.bounded) for each in forms]
    changes = zip(forms, map(change_for_others, forms, before, after), strict=True)
    return {form.sql: change for form, change in changes if change}


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        deployed.steward.execute(f"SET jit = off; {SCHEMA}")
        yield deployed.steward


@pytest.fixture(scope="module")
def forms(steward):
    return [form for sql in (*LIFTED, *TRAPS) for form in lifted_forms(steward, sql)]


def test_every_query_that_is_meant_to_be_lifted_is(forms):
    assert set(LIFTED) <= {each.sql for each in forms}


@pytest.mark.parametrize("person", PEOPLE)
def test_one_person_is_in_one_slice_and_moves_it_by_at_most_the_sensitivity(steward, forms, person):
    assert findings(steward, forms, person) == {}


def test_the_slice_that_is_asked_about_is_the_statements_own_release(steward, forms):
    for form in (each for each in forms if not each.has_keys):
        asked, own = (read(steward, each).asked for each in (form.bounded, form.direct))
        assert in_order(asked) == in_order(own), form.sql


def test_a_slice_of_fewer_than_k_people_stays_in_the_source_unless_it_is_asked_about(steward):
    (form,) = lifted_forms(steward, "SELECT count(*) FROM people WHERE income::int = 0 AND friend = 1", k=3)
    sizes = "SELECT count(*) FROM people WHERE income::int = 0 AND friend <> 1 GROUP BY friend"
    assert max(steward.execute(sizes)) < (3,)
    exact = read(steward, form.bounded)
    assert (exact.asked.people, exact.others, exact.other_people) == (UNIT, {}, 3 * UNIT)


def any_attribute_is_of_the_person(patch):
    patch.setattr(Naming, "is_of_person", lambda *_: True)


def owners_are_tied_to_nothing(patch):
    patch.setattr(lifting, "_tied_to_owner", lambda *_: [])


def keys_are_fixed_by_filters(patch):
    def facts(rows):
        values = frozenset(value for key in rows.owner for value in key.values)
        return OwnerFacts(frozenset(rows.given(person=True).scans), values)

    patch.setattr(Rows, "owner_facts", property(facts))


FAULTS = [any_attribute_is_of_the_person, owners_are_tied_to_nothing, keys_are_fixed_by_filters]


@pytest.mark.parametrize("plant", FAULTS)
def test_the_same_comparison_catches_a_planted_fault(steward, monkeypatch, record_property, plant):
    plant(monkeypatch)
    queries = [*TRAPS, LIFTED[3]]
    found = findings(steward, [form for sql in queries for form in lifted_forms(steward, sql)], "asked about")
    record_property("caught", [f"{plant.__name__.replace('_', ' ')}: {len(found)} of {len(queries)} (lifts)"])
    assert found
