import itertools
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from pgveil.model.policy import Name, Policy
from pgveil.sql.migrate import migrate
from support.source import PASSWORD, run_source_server

_numbers = itertools.count()


class Client:
    """One role's connection to one database."""

    def __init__(self, connection):
        self.connection = connection
        self.database, self.user = connection.info.dbname, connection.info.user
        self.notices = []
        connection.add_notice_handler(lambda notice: self.notices.append(notice.message_primary))

    def run(self, sql, *parameters):
        return self.connection.execute(sql, parameters or None)

    def rows(self, sql, *parameters):
        return self.run(sql, *parameters).fetchall()

    def row(self, sql, *parameters):
        [row] = self.rows(sql, *parameters)
        return row

    def value(self, sql, *parameters):
        [value] = self.row(sql, *parameters)
        return value

    def refused(self, sqlstate, sql, *parameters):
        """The error's fields, once the statement has failed with this SQLSTATE."""
        with pytest.raises(psycopg.Error) as caught, self.connection.transaction():
            self.run(sql, *parameters)
        assert caught.value.sqlstate == sqlstate, caught.value
        return caught.value.diag

    def policy(self):
        return Policy.from_json(self.value("SELECT pgveil.policy()::text"))

    def table(self, name, schema="public"):
        return self.policy().tables[Name(schema, name)]

    def declared(self):
        return {name for _, name in self.policy().tables}

    def visible(self, name):
        return [column.name for column in self.table(name).columns]

    def listed(self, name, column):
        return self.value(f"SELECT {column} FROM pgveil.tables WHERE name = %s::regclass", name)

    def change(self, sql):
        """Run a statement that proxies must notice."""
        before = self.value("SELECT pgveil.policy_version()")
        self.run(sql)
        assert self.value("SELECT pgveil.policy_version()") != before, sql

    @contextmanager
    def as_reader(self):
        self.run(f"SET ROLE {self.policy().reader}")
        yield
        self.run("RESET ROLE")


class Host:
    """A cluster that hands out roles and databases as a hosting service would: nobody is a superuser."""

    def __init__(self, server, stack):
        self.server, self._stack = server, stack
        self.superuser = self.connect("postgres")

    def connect(self, database, *user):
        return Client(self._stack.enter_context(self.server.connect(database, *user)))

    def role(self, options=""):
        name = f"steward_role{next(_numbers)}"
        self.superuser.run(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}' {options}")
        return name

    def database(self, owner=None, options=""):
        """The owner's connection to a new database."""
        name, owner = f"steward_db{next(_numbers)}", owner or self.role("CREATEROLE")
        self.superuser.run(f"CREATE DATABASE {name} OWNER {owner} {options}")
        self._stack.callback(self.superuser.run, f"DROP DATABASE {name} WITH (FORCE)")
        return self.connect(name, owner)

    def member(self, database, group):
        return self.connect(database, self.role(f"IN ROLE {group}"))


@pytest.fixture
def host(server):
    with ExitStack() as stack:
        yield Host(server, stack)


@pytest.fixture
def other_host():
    """A cluster that has never seen pgveil's roles."""
    with run_source_server(fsync="off") as server, ExitStack() as stack:
        yield Host(server, stack)


@pytest.fixture(scope="module")
def module_host(server):
    with ExitStack() as stack:
        yield Host(server, stack)


@pytest.fixture(scope="module")
def module_steward(module_host):
    owner = module_host.database()
    migrate(owner.connection)
    return owner


@pytest.fixture
def steward(module_steward):
    """A database's owner after `pgveil init`, in a transaction that is undone after the test."""
    connection = module_steward.connection
    module_steward.notices.clear()
    with connection.transaction(force_rollback=True):
        yield module_steward


@pytest.fixture
def owner(host):
    """The same in a database of its own, for tests that commit."""
    client = host.database()
    migrate(client.connection)
    return client


@pytest.fixture
def clinic(steward):
    steward.run("""
        CREATE TABLE regions (id int PRIMARY KEY, name text);
        CREATE TABLE people (id int PRIMARY KEY, region int REFERENCES regions, phone text);
        CREATE TABLE visits (id int PRIMARY KEY, pid int NOT NULL REFERENCES people, cost numeric);
        CREATE TABLE drugs (visit int REFERENCES visits, name text);
        SELECT pgveil.expose('regions'), pgveil.protect('people', person => 'id');
    """)
    return steward
