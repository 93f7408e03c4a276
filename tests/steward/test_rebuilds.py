"""Policy belongs to names. No rebuild, rename or race lifts a restriction."""

import subprocess

import pytest

from pgveil.model.policy import Name
from pgveil.proxy.stage.cluster import find_binaries
from pgveil.sql.migrate import migrate

WAREHOUSE = """
CREATE TABLE shops AS SELECT id, 'shop ' || id AS name, 'secret' AS code FROM generate_series(1, 3) id;
CREATE TABLE people AS SELECT id, 'x' AS ssn, 'y' AS town, 'flu' AS illness, false AS gone
    FROM generate_series(1, 9) id;
CREATE TABLE sales AS SELECT id, id AS buyer, id AS seller, 1 AS shop, 5.0 AS total, id AS basket FROM people;
CREATE TABLE lines AS SELECT id AS sale, id AS buyer FROM sales;
CREATE TABLE clicks AS SELECT id AS who FROM people;
CREATE VIEW big AS SELECT buyer, total FROM sales WHERE total > 1;
SELECT pgveil.link('sales', 'buyer', 'people', 'id'), pgveil.link('sales', 'seller', 'people', 'id'),
       pgveil.link('lines', 'sale', 'sales', 'id'), pgveil.link('lines', 'buyer', 'people', 'id'),
       pgveil.link('sales', 'shop', 'shops', 'id');
SELECT pgveil.protect('people', 'id', via => '{sales.buyer}', same_person => '{lines.buyer}');
SELECT pgveil.protect('clicks', 'who'), pgveil.same_people('people', 'clicks');
SELECT pgveil.expose('shops', hide => '{code}'), pgveil.allow_rebuilds('shops');
SELECT pgveil.hide('people', 'ssn'), pgveil.set_filter('people', 'NOT gone'),
       pgveil.set_sensitive('people', 'illness', 2),
       pgveil.set_values('people', 'town', '{y}'), pgveil.set_range('sales', 'total', 0, 9),
       pgveil.set_row_limit('sales', 3), pgveil.belongs_to_person('sales', 'basket');
SELECT pgveil.declare_view('big'), pgveil.hide('big', 'buyer');
"""
TABLES = ("shops", "people", "sales", "lines", "clicks")
VIEW = "CREATE OR REPLACE VIEW big AS SELECT buyer, total FROM sales WHERE total > 1"
PROTECT = "SELECT pgveil.protect('people', 'id')"


def swap(table, query=None, keep=False):
    """As dbt does it."""
    return f"""
        CREATE TABLE {table}_new AS {query or f"TABLE {table}"};
        ALTER TABLE {table} RENAME TO {table}_old; ALTER TABLE {table}_new RENAME TO {table};
        {"" if keep else f"DROP TABLE {table}_old CASCADE;"}
    """


def closed(client):
    return {
        name.removeprefix("public."): reason for name, reason in client.rows("SELECT * FROM pgveil.recheck()")
    }


def tables(client):
    return client.policy().tables


def events(client, after):
    return [
        text for (text,) in client.rows("SELECT message FROM pgveil.events WHERE id > %s ORDER BY id", after)
    ]


@pytest.fixture
def warehouse(steward):
    steward.run(WAREHOUSE)
    return steward


@pytest.mark.parametrize("keep", [False, True])
def test_every_declaration_comes_back_after_each_rebuild(warehouse, keep):
    before = tables(warehouse)
    warehouse.change("".join(swap(table, keep=keep) for table in TABLES))
    assert all(table.problem for table in tables(warehouse).values())
    assert tables(warehouse).keys() <= before.keys()
    warehouse.run(VIEW)
    assert closed(warehouse) == {}
    assert tables(warehouse) == before
    with warehouse.as_reader():
        warehouse.run("TABLE people")
        warehouse.refused("42501" if keep else "42P01", "TABLE people_old")
    warehouse.run(PROTECT)
    assert tables(warehouse) == before


def test_a_rebuild_is_two_events(warehouse):
    last = warehouse.value("SELECT max(id) FROM pgveil.events")
    warehouse.run(swap("people"))
    closed(warehouse)
    assert events(warehouse, last) == [
        "table public.people was replaced",
        "table public.people has its policy back",
    ]


def test_protecting_again_before_any_proxy_has_looked_keeps_every_restriction(warehouse):
    before = tables(warehouse)
    warehouse.run(swap("people") + swap("sales") + VIEW)
    warehouse.run(PROTECT)
    assert tables(warehouse) == before


def test_a_dropped_table_waits_with_an_alert_and_still_hides_the_keys_to_it(warehouse):
    before = tables(warehouse)
    warehouse.run("CREATE TABLE copy AS TABLE people; DROP TABLE people")
    assert "pgveil.forget('public.people')" in closed(warehouse)["people"]
    assert "seller" not in warehouse.visible("sales")
    alerts = "SELECT subject FROM pgveil.alerts WHERE active AND kind = 'closed'"
    assert ("public.people",) in warehouse.rows(alerts)
    warehouse.run("CREATE TABLE people AS SELECT gone, illness, town, ssn, id FROM copy")
    assert closed(warehouse) == {}
    assert warehouse.rows(alerts) == []
    assert set(warehouse.table("people").columns) == set(before[Name("public", "people")].columns)


def test_only_forget_ends_a_dropped_table_s_policy(warehouse):
    warehouse.refused("42704", "SELECT pgveil.forget('public.shops')")
    warehouse.run("DROP TABLE shops; SELECT pgveil.forget('public.shops')")
    assert closed(warehouse) == {}
    warehouse.run("CREATE TABLE shops (code text); SELECT pgveil.expose('shops')")
    assert warehouse.visible("shops") == ["code"]


def test_the_name_wins_even_if_the_rename_was_followed_first(warehouse):
    before = tables(warehouse)
    warehouse.run("ALTER TABLE people RENAME TO folk")
    assert closed(warehouse) == {}
    assert "folk" in warehouse.declared()
    warehouse.change("CREATE TABLE people AS TABLE folk")
    assert "folk" not in warehouse.declared()
    assert (closed(warehouse), tables(warehouse)) == ({}, before)


def test_a_renamed_table_can_be_rebuilt_under_its_new_name(warehouse):
    warehouse.run("ALTER TABLE people RENAME TO folk")
    closed(warehouse)
    before = tables(warehouse)
    warehouse.run(swap("folk"))
    assert (closed(warehouse), tables(warehouse)) == ({}, before)


def restrictions(table):
    sensitive = [column.name for column in table.columns if column.diversity]
    return [column.name for column in table.hidden_columns], sensitive, table.row_filter


def test_a_table_that_lost_its_name_keeps_its_restrictions(warehouse):
    before = restrictions(warehouse.table("people"))
    warehouse.run(swap("people", keep=True))
    closed(warehouse)
    assert "pgveil.forget" in warehouse.refused("55000", "SELECT pgveil.expose('people_old')").message_hint
    warehouse.run("SELECT pgveil.protect('people_old', 'id')")
    assert restrictions(warehouse.table("people_old")) == before


def test_a_name_that_its_table_gave_up_keeps_its_restrictions(warehouse):
    before = restrictions(warehouse.table("people"))
    warehouse.run("ALTER TABLE people RENAME TO folk; SELECT pgveil.protect('folk', 'id')")
    warehouse.run("CREATE TABLE people AS TABLE folk")
    assert (closed(warehouse), "people" in warehouse.declared()) == ({}, False)
    warehouse.run(PROTECT)
    assert restrictions(warehouse.table("people")) == restrictions(warehouse.table("folk")) == before


TWINS = "CREATE TABLE a (id int, x int, y int); CREATE TABLE b (LIKE a);"
TRADE_NAMES = "ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a; ALTER TABLE c RENAME TO b"


def test_tables_that_trade_names_get_each_other_s_restrictions_and_new_editions(steward):
    steward.run(f"""{TWINS}
        SELECT pgveil.protect('a', 'id'), pgveil.hide('a', 'x'), pgveil.set_filter('a', 'x > 0');
        SELECT pgveil.protect('b', 'id'), pgveil.hide('b', 'y'), pgveil.set_filter('b', 'y > 0');
    """)
    editions = {table.edition for table in tables(steward).values()}
    steward.change(TRADE_NAMES)
    assert all(table.problem for table in tables(steward).values())
    assert closed(steward) == {}
    assert steward.visible("a") == steward.visible("b") == ["id"]
    assert steward.table("a").row_filter == "((x > 0) AND (y > 0))"
    assert editions.isdisjoint(table.edition for table in tables(steward).values())


def test_a_private_table_does_not_become_public_by_taking_a_public_name(steward):
    steward.run(f"{TWINS} SELECT pgveil.protect('a', 'id'), pgveil.expose('b'), pgveil.allow_rebuilds('b')")
    steward.run(TRADE_NAMES)
    assert "was private" in closed(steward)["b"]
    steward.refused("55000", "SELECT pgveil.expose('b')")
    steward.run("SELECT pgveil.undeclare('b'), pgveil.expose('b')")
    assert closed(steward) == {}


def test_a_public_table_needs_standing_consent(warehouse):
    warehouse.run("SELECT pgveil.allow_rebuilds('shops', false);" + swap("shops"))
    assert "pgveil.allow_rebuilds('public.shops')" in closed(warehouse)["shops"]
    with warehouse.as_reader():
        warehouse.refused("42501", "TABLE shops")
    warehouse.run("SELECT pgveil.expose('shops')")
    assert (closed(warehouse), warehouse.visible("shops")) == ({}, ["id", "name"])
    warehouse.run(swap("shops"))
    assert list(closed(warehouse)) == ["shops"]
    warehouse.run("SELECT pgveil.allow_rebuilds('shops')")
    assert closed(warehouse) == {}
    warehouse.refused("42809", "SELECT pgveil.allow_rebuilds('people')")


def test_a_public_table_that_is_rebuilt_as_people_s_details_stays_closed(warehouse):
    warehouse.run(
        swap("shops", "SELECT id, 'home' AS name, '' AS code FROM generate_series(1, 99) id")
        + swap("people", "SELECT id, '' ssn, '' town, '' illness, false gone FROM generate_series(1, 99) id")
        + swap(
            "sales",
            "SELECT id, id buyer, id seller, id shop, 5.0 total, id basket FROM people",
        )
        + VIEW
    )
    assert closed(warehouse) == {"shops": "it is public but looks like people's own details"}


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ("id::bigint, ssn, town, illness, gone", "id was integer and is bigint"),
        ('id, ssn, town COLLATE "C", illness, gone', 'town was text and is text COLLATE "C"'),
        ("id, ssn AS town, illness, gone", "ssn was text and is missing"),
    ],
)
def test_changed_columns_close_a_table_until_a_rebuild_puts_them_right(warehouse, columns, reason):
    before = tables(warehouse)
    warehouse.run("CREATE TABLE copy AS TABLE people;" + swap("people", f"SELECT {columns} FROM copy"))
    assert reason in closed(warehouse)["people"]
    assert warehouse.table("people").problem == "it was replaced, and its columns have changed"
    assert warehouse.table("lines").problem
    warehouse.run(swap("people", "TABLE copy"))
    assert (closed(warehouse), tables(warehouse)) == ({}, before)


def test_a_new_column_stays_invisible(warehouse):
    warehouse.run(swap("people", "SELECT *, ssn AS copy FROM people"))
    assert (closed(warehouse), warehouse.visible("people")) == ({}, ["id", "town", "illness", "gone"])


def test_a_hidden_column_that_a_rebuild_renames_stays_hidden_under_both_names(warehouse):
    edition = warehouse.table("people").edition
    warehouse.run(swap("people", "SELECT id, ssn AS social, town, illness, gone FROM people") + PROTECT)
    assert warehouse.table("people").edition != edition
    warehouse.run(swap("people", "SELECT *, social AS ssn FROM people") + PROTECT)
    assert warehouse.visible("people") == ["id", "town", "illness", "gone"]


def test_a_view_that_takes_a_private_table_s_name_cannot_be_declared_over_it(warehouse):
    warehouse.run("DROP TABLE clicks; CREATE VIEW clicks AS SELECT id AS who FROM people")
    assert "it is a view" in closed(warehouse)["clicks"]
    warehouse.refused("55000", "SELECT pgveil.declare_view('clicks')")


def test_another_owner_s_table_does_not_come_back(host, owner):
    owner.run("CREATE TABLE people (id int);" + PROTECT)
    host.connect(owner.database).run(swap("people") + "GRANT SELECT ON people TO PUBLIC")
    assert f"Its owner was {owner.user}" in closed(owner)["people"]
    host.connect(owner.database).run(f"ALTER TABLE people OWNER TO {owner.user}")
    assert closed(owner) == {}


def test_a_loader_s_own_table_comes_back_once_the_reader_may_read_it(host, owner):
    loader, reader = host.connect(owner.database), owner.policy().reader
    loader.run(f"CREATE TABLE people (id int); GRANT SELECT ON people TO {reader}")
    owner.run(PROTECT)
    loader.run(swap("people"))
    assert f"GRANT SELECT ON public.people TO {reader}" in closed(owner)["people"]
    loader.run(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {reader};" + swap("people"))
    assert closed(owner) == {}


def test_a_key_without_an_index_is_counted_and_proves_no_bound(warehouse):
    people = warehouse.table("people")
    assert (people.checked_keys, people.unique_keys, people.ownership.one_row_each) == ((("id",),), (), False)
    warehouse.refused("42830", "SELECT pgveil.link('clicks', 'who', 'sales', 'shop')")
    warehouse.run("CREATE TABLE tags AS SELECT unnest('{1, 2, NULL, NULL}'::int[]) AS id")
    warehouse.run("SELECT pgveil.link('clicks', 'who', 'tags', 'id')")
    with warehouse.as_reader():
        warehouse.refused("42501", "TABLE tags")


def test_a_key_that_repeats_after_a_rebuild_closes_the_tables_that_rest_on_it(warehouse):
    warehouse.run(swap("sales", "TABLE sales UNION ALL TABLE sales") + VIEW)
    warehouse.run("SELECT pgveil._follow_rebuilds()")
    assert "being checked" in warehouse.table("lines").problem
    assert closed(warehouse) == {
        "lines": "the key that leads to its person is no longer unique. "
        "In public.sales, (id) has a value twice"
    }
    warehouse.run(swap("sales", "SELECT DISTINCT * FROM sales") + VIEW)
    assert closed(warehouse) == {}


@pytest.fixture
def escorted(clinic):
    clinic.run("""
        ALTER TABLE visits ADD escort int REFERENCES people;
        SELECT pgveil.protect('people', 'id', via => '{visits.pid}')
    """)
    return clinic


@pytest.mark.parametrize("rebuilt", [["people"], ["visits"], ["people", "visits", "drugs"]], ids=" ".join)
def test_foreign_keys_that_a_rebuild_leaves_out_live_on_as_links(escorted, rebuilt):
    paths = "SELECT name::text, path, hidden_columns FROM pgveil.tables"
    before = escorted.rows(paths)
    escorted.run("".join(map(swap, rebuilt)))
    assert (closed(escorted), escorted.rows(paths)) == ({}, before)
    assert not escorted.table("visits").ownership.path[0].validated
    assert "(escort) -> people" in escorted.listed("visits", "links")
    escorted.run(PROTECT)
    assert escorted.rows(paths) == before


def test_a_key_stays_hidden_when_its_constraint_is_dropped_until_the_steward_unlinks_it(escorted):
    escorted.run("ALTER TABLE visits DROP CONSTRAINT visits_escort_fkey;" + PROTECT)
    assert "escort" not in escorted.visible("visits")
    escorted.change("SELECT pgveil.unlink('visits', 'escort')")
    assert "escort" in escorted.visible("visits")


def test_a_key_that_leads_to_people_through_an_undeclared_table_stays_hidden(clinic):
    clinic.run("""
        CREATE TABLE cards (id int PRIMARY KEY, holder int REFERENCES people);
        ALTER TABLE visits ADD card int REFERENCES cards;
        SELECT pgveil.protect('people', 'id', skip => '{cards}');
    """)
    clinic.run(swap("cards") + swap("people"))
    assert (closed(clinic), clinic.visible("visits")) == ({}, ["id", "pid", "cost"])


def test_foreign_keys_on_partitions_alone_are_a_path(clinic):
    clinic.run("""
        CREATE TABLE bills (pid int, month int) PARTITION BY LIST (month);
        CREATE TABLE bills1 PARTITION OF bills FOR VALUES IN (1);
        CREATE TABLE bills2 PARTITION OF bills FOR VALUES IN (2);
        CREATE TABLE bills3 PARTITION OF bills DEFAULT;
        ALTER TABLE bills1 ADD FOREIGN KEY (pid) REFERENCES people;
        ALTER TABLE bills2 ADD FOREIGN KEY (pid) REFERENCES people;
    """)
    clinic.run(PROTECT)
    [step] = clinic.table("bills").ownership.path
    assert (step.columns, step.table.name, step.validated) == (("pid",), "people", False)


def test_protect_and_its_dry_run_say_why_each_table_is_left_out(steward):
    steward.run("""
        CREATE TABLE people (id varchar PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF people DEFAULT;
        CREATE TABLE aside (pid varchar REFERENCES part); CREATE TABLE cards (pid char(4) REFERENCES people);
        CREATE TABLE logs (id int PRIMARY KEY, pid varchar REFERENCES people);
        CREATE TABLE notes (log int REFERENCES logs);
        CREATE TABLE tags (pid varchar REFERENCES people);
    """)
    reasons = {
        "aside": "its key (pid) -> public.people points at a single partition",
        "cards": "its key (pid) -> public.people has columns that do not compare alike",
        "logs": "it is in skip",
        "notes": "its key (log) -> public.logs leads to a table that is left out too",
        "tags": "its key (pid) -> public.people is ignored",
    }
    call = "SELECT pgveil.protect('people', 'id', skip => '{logs}', ignore => '{tags.pid}', dry_run => %s)"
    lines = steward.value(call, True).splitlines()
    assert lines[1:] == [f"public.{name}: LEFT OUT: {reason}" for name, reason in reasons.items()]
    steward.run(call, False)
    assert steward.notices[-1].endswith(", ".join(f"public.{name} ({why})" for name, why in reasons.items()))


def test_a_swap_that_commits_during_protect_lifts_nothing(host, owner):
    owner.run(WAREHOUSE)
    with owner.connection.transaction():
        owner.run("SELECT pgveil._lock_config()")
        host.connect(owner.database, owner.user).run(swap("people"))
        # The step of `protect` that comes after it has looked for rebuilds.
        owner.run("SET LOCAL search_path = ''; SELECT pgveil._declare('public.people', 'person', 'id')")
    assert restrictions(owner.table("people")) == (["ssn"], ["illness"], "(NOT gone)")


def test_a_name_that_waits_survives_a_dump_and_a_restore(host, owner):
    owner.run(WAREHOUSE)
    before = tables(owner)
    owner.run("CREATE TABLE copy AS TABLE people; DROP TABLE people")
    closed(owner)
    restored, tools = host.database(owner.user), find_binaries()
    dump = subprocess.check_output([tools / "pg_dump", host.server.url(owner.database, owner.user)])
    target = host.server.url(restored.database, restored.user)
    subprocess.run([tools / "psql", "-qX", "-v", "ON_ERROR_STOP=1", target], input=dump, check=True)
    migrate(restored.connection)
    restored.run("ALTER TABLE copy RENAME TO people")
    assert (closed(restored), tables(restored)) == ({}, before)


def test_scratch_tables_with_foreign_keys_leave_the_version_alone(clinic):
    before = clinic.policy()
    clinic.run("""
        CREATE TEMP TABLE a (id int PRIMARY KEY); CREATE TEMP TABLE b (id int REFERENCES a);
        CREATE TABLE loading (pid int REFERENCES people)
    """)
    assert clinic.policy() == before


def test_a_lock_on_a_view_s_table_does_not_hold_up_the_policy(host, owner):
    owner.run(WAREHOUSE)
    before, loader = tables(owner), host.connect(owner.database)
    owner.run("SET statement_timeout = '20s'")
    with loader.connection.transaction():
        loader.run("LOCK TABLE sales")
        assert tables(owner) == before
    owner.run(VIEW.replace("> 1", "> 2"))
    with loader.connection.transaction():
        loader.run("LOCK TABLE sales")
        assert "being checked" in owner.table("big").problem
        assert not owner.value("SELECT pgveil._take_stock()")
    owner.change("SELECT pgveil._take_stock()")
    assert "(2)" in owner.table("big").definition


@pytest.mark.parametrize("moves_key", [False, True])
def test_staging_and_backup_tables_leave_no_links_behind(escorted, moves_key):
    escorted.run("CREATE TABLE people_new (LIKE people INCLUDING ALL)")
    if moves_key:
        escorted.run("ALTER TABLE visits ADD FOREIGN KEY (pid) REFERENCES people_new")
    closed(escorted)
    escorted.run("ALTER TABLE people RENAME TO people_old; ALTER TABLE people_new RENAME TO people")
    closed(escorted)
    escorted.run("DROP TABLE people_old CASCADE")
    assert closed(escorted) == {}
    links = ["(escort) -> people"] if moves_key else ["(escort) -> people", "(pid) -> people"]
    assert escorted.listed("visits", "links") == links


def test_whole_schemas_can_be_swapped(steward):
    for schema in ("mart", "next"):
        steward.run(f"""
            CREATE SCHEMA {schema}; CREATE TYPE {schema}.tier AS ENUM ('a');
            CREATE TABLE {schema}.people (id int PRIMARY KEY, ssn text, tier {schema}.tier);
            CREATE TABLE {schema}.visits (pid int REFERENCES {schema}.people)
        """)
    steward.run("SELECT pgveil.protect('mart.people', 'id'), pgveil.hide('mart.people', 'ssn')")
    before = tables(steward)
    steward.change("ALTER SCHEMA mart RENAME TO last; ALTER SCHEMA next RENAME TO mart")
    assert (closed(steward), tables(steward)) == ({}, before)
    with steward.as_reader():
        steward.run("TABLE mart.visits")
        steward.refused("42501", "TABLE last.visits")
