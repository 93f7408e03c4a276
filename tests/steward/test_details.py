"""Tables of people's details: `expose` refuses them, and `protect_details` gives them owners."""

import pytest

from pgveil.sql.migrate import migrate

SHOP = """
    CREATE TABLE city (id int PRIMARY KEY);
    CREATE TABLE spot (id int PRIMARY KEY);
    CREATE TABLE address (id int PRIMARY KEY, city int REFERENCES city, spot int REFERENCES spot, phone text);
    CREATE TABLE store (id int PRIMARY KEY, address int REFERENCES address);
    CREATE TABLE staff (id int PRIMARY KEY, address int REFERENCES address);
    CREATE TABLE customer (id int PRIMARY KEY, address int REFERENCES address, store int REFERENCES store);
    CREATE TABLE sale (id int PRIMARY KEY, customer int NOT NULL REFERENCES customer);
    INSERT INTO city SELECT generate_series(0, 39);
    INSERT INTO spot SELECT generate_series(1, 304);
    INSERT INTO address SELECT n, n % 40, n FROM generate_series(1, 304) n;
    INSERT INTO store VALUES (0, 301), (1, 302);
    INSERT INTO staff VALUES (0, 303), (1, 304);
    INSERT INTO customer SELECT n, n, n % 2 FROM generate_series(1, 300) n;
    INSERT INTO sale SELECT n, 1 + n % 300 FROM generate_series(1, 3000) n;
"""
PROTECT = "SELECT pgveil.protect('customer', 'id')"
DETAILS = "SELECT pgveil.protect_details('address')"


@pytest.fixture
def shop(steward):
    steward.run(SHOP)
    return steward


def closed(steward):
    return {name for (_, name), table in steward.policy().tables.items() if table.problem}


def add_table(steward, rows, pointer, key):
    """A table `other`, and a key of `pointer` to it."""
    steward.run(f"""
        CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other SELECT generate_series(0, {rows} - 1);
        ALTER TABLE {pointer} ADD other int REFERENCES other;
        SELECT setseed(0); UPDATE {pointer} SET other = {key}
    """)


def test_an_address_table_is_refused_and_either_remedy_works(shop):
    shop.run(PROTECT)
    error = shop.refused("55000", "SELECT pgveil.expose('address')")
    assert "public.customer (address)" in error.message_primary
    assert "address" not in shop.declared()
    for call, private in zip(error.message_hint.split("call ")[1:], (True, False), strict=True):
        with shop.connection.transaction(force_rollback=True):
            shop.run("SELECT " + call[: call.index(")") + 1])
            assert (shop.listed("address", "private"), closed(shop)) == (private, set())


@pytest.mark.parametrize(
    ("rows", "pointer", "key"),
    [
        (120, "customer", "id % 120"),
        (1200, "customer", "id"),
        (40, "customer", "CASE WHEN id < 40 THEN id END"),
        (3001, "sale", "id"),
        (301, "sale", "customer"),
        (301, "address", "nullif(id % 301, 0)"),
    ],
    ids=["households", "mostly others'", "few have one", "one a sale", "one a buyer", "chain"],
)
@pytest.mark.parametrize("skip", ["{}", "{sale}"])
def test_other_shapes_of_details_are_refused(shop, rows, pointer, key, skip):
    add_table(shop, rows, pointer, key)
    shop.run("SELECT pgveil.protect('customer', 'id', skip => %s)", skip)
    assert "own details" in shop.refused("55000", "SELECT pgveil.expose('other')").message_primary


@pytest.mark.parametrize(
    ("rows", "pointer", "key"),
    [
        (0, "customer", "NULL"),
        (25, "customer", "CASE WHEN id < 25 THEN id END"),
        (50, "customer", "id % 50"),
        (20000, "customer", "floor(random() * 20000)"),
        (200, "sale", "floor(random() * 200)"),
        (2000, "sale", "floor(random() * 2000)"),
        (8000, "sale", "floor(random() * 8000)"),
        (40, "city", "id"),
    ],
    ids=["empty", "tiny", "states", "postcodes", "products", "many products", "long tail", "behind a lookup"],
)
def test_lookup_tables_are_exposed(shop, rows, pointer, key):
    add_table(shop, rows, pointer, key)
    shop.run(PROTECT)
    shop.run("SELECT pgveil.expose('other'), pgveil.expose('city'), pgveil.expose('store')")
    shop.run(PROTECT)
    assert closed(shop) == set()
    with shop.as_reader():
        shop.refused("42501", "TABLE address")  # It was read on the way to the cities.


def test_a_unique_key_tells_even_while_the_tables_are_empty(steward):
    steward.run(
        "CREATE TABLE card (id int PRIMARY KEY); CREATE TABLE member (card int UNIQUE REFERENCES card)"
    )
    steward.run("SELECT pgveil.protect_rows('member')")
    steward.refused("55000", "SELECT pgveil.expose('card')")


def test_exposed_first_it_is_closed_by_protect_and_stays_closed_whatever_the_rows(shop):
    shop.run("SELECT pgveil.expose(name) FROM unnest('{address, spot, city, store}'::regclass[]) name")
    shop.run(PROTECT)
    assert closed(shop) == {"address", "spot"}
    assert any("public.address was public and is now closed" in notice for notice in shop.notices)
    shop.refused("55000", "SELECT pgveil.expose('address')")
    before = shop.policy()
    shop.run("UPDATE customer SET address = 1")
    assert shop.policy() == before
    shop.run("SELECT pgveil.expose('address')")
    assert closed(shop) == {"spot"}


def test_a_declared_link_counts_in_either_order(shop):
    shop.run("ALTER TABLE customer DROP CONSTRAINT customer_address_fkey")
    shop.run(f"{PROTECT}, pgveil.expose('address')")
    shop.change("SELECT pgveil.link('customer', 'address', 'address')")
    assert closed(shop) == {"address"}
    shop.refused("55000", "SELECT pgveil.expose('address')")
    shop.run(DETAILS)
    assert closed(shop) == set()
    shop.change("SELECT pgveil.unlink('customer', 'address')")
    assert closed(shop) == {"address"}


def test_the_steward_s_word_holds_until_it_is_taken_back(shop):
    shop.run("SELECT pgveil.expose('address', about_nobody => true), pgveil.expose('spot')")
    shop.run(f"{PROTECT}, pgveil.expose('address')")
    assert (closed(shop), shop.listed("address", "about_nobody")) == (set(), True)
    assert shop.value("SELECT count(*) FROM pgveil.events WHERE message LIKE '%about = nobody%'")
    shop.refused("55000", "SELECT pgveil.expose('address', about_nobody => false)")


def test_a_table_that_cannot_be_read_on_the_way_gives_a_warning(shop):
    shop.run(f"ALTER TABLE address ENABLE ROW LEVEL SECURITY; {PROTECT}, pgveil.expose('city')")
    assert any("cannot tell whether public.address" in notice for notice in shop.notices)


def test_stores_and_staff_are_not_pulled_in(shop):
    shop.run(f"SELECT pgveil.expose('store'); {PROTECT}")
    shop.change(DETAILS)
    assert "rows of public.address that have no owner, and are left out of every answer: 4" in shop.notices
    shop.run(PROTECT)
    assert (shop.declared(), closed(shop)) == ({"store", "customer", "sale", "address"}, set())
    assert (shop.listed("store", "private"), shop.visible("store")) == (False, ["id"])
    shop.run("SELECT pgveil.undeclare('store')")
    assert shop.visible("customer") == ["id", "address", "store"]
    shop.refused("55000", "SELECT pgveil.expose('store')")
    shop.run("SELECT pgveil.protect('staff', 'id')")
    assert shop.visible("staff") == ["id"]


def test_its_path_is_listed(shop):
    shop.run(f"{PROTECT}; {DETAILS}; SELECT pgveil.protect_details('spot')")
    assert shop.listed("spot", "path") == "spot (id) <- (spot) address (id) <- (address) customer"
    assert (shop.listed("spot", "one_row_each"), shop.listed("customer", "same_person")) == (True, [])


def test_a_second_key_is_no_path_and_can_be_said_to_agree(shop):
    shop.run(f"ALTER TABLE sale ADD address int REFERENCES address; {PROTECT}")
    assert "'public.customer.address' or 'public.sale.address'" in shop.refused("55000", DETAILS).message_hint
    shop.run(f"SELECT pgveil.protect_details('address', via => 'customer.address'); {PROTECT}")
    assert shop.visible("sale") == ["id", "customer"]
    shop.run("SELECT pgveil.same_person('sale', 'address')")
    assert shop.visible("sale") == ["id", "customer", "address"]


@pytest.mark.parametrize(
    ("sqlstate", "call"),
    [
        ("22023", "protect_details(NULL)"),
        ("55000", "protect_details('staff')"),
        ("55000", "protect_details('customer')"),
        ("42704", "protect_details('address', 'staff.address')"),
        ("22023", "protect_details('address', 'customer.store')"),
        ("22023", "protect_details('address', 'spot.back')"),
        ("55000", "protect('customer', 'id', ignore => '{customer.address}')"),
        ("55000", "expose('address', about_nobody => true)"),
    ],
)
def test_bad_calls_are_refused(shop, sqlstate, call):
    shop.run(f"ALTER TABLE spot ADD back int REFERENCES address; {PROTECT}; {DETAILS}")
    shop.run("SELECT pgveil.protect_details('spot')")
    assert shop.refused(sqlstate, f"SELECT pgveil.{call}").message_hint


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE customer DROP CONSTRAINT customer_address_fkey",
        "ALTER TABLE customer RENAME address TO home",
        "ALTER TABLE customer RENAME id TO no",
        "ALTER TABLE address RENAME id TO no",
        "DROP TABLE customer CASCADE",
    ],
)
def test_a_change_on_its_path_closes_it(shop, change):
    shop.run(f"{PROTECT}; {DETAILS}; SELECT pgveil.protect_details('spot')")
    shop.change(change)
    assert closed(shop) >= {"address", "spot"}
    assert shop.table("address").ownership is not None


def test_an_ignored_key_is_taken_only_by_name(shop):
    shop.run("SELECT pgveil.protect('customer', 'id', ignore => '{customer.address}')")
    shop.refused("55000", DETAILS)
    shop.run("SELECT pgveil.protect_details('address', via => 'customer.address')")
    assert (shop.visible("customer"), closed(shop)) == (["id", "address", "store"], set())


def test_it_is_undeclared_with_the_table_that_points_at_it(shop):
    shop.run(f"{PROTECT}; {DETAILS}; SELECT pgveil.undeclare('customer')")
    assert shop.declared() == set()
    with shop.as_reader():
        shop.refused("42501", "TABLE address")


def test_an_admin_who_owns_nothing_can_do_all_this(host, owner):
    owner.run(SHOP)
    admin = host.member(owner.database, "pgveil_admin")
    admin.run(f"SELECT pgveil.expose('spot'); {PROTECT}")
    admin.refused("55000", "SELECT pgveil.expose('address')")
    admin.run(DETAILS)
    assert admin.value("SELECT current_user") == admin.user
    assert migrate(owner.connection) == []
    assert closed(admin) == {"spot"}
