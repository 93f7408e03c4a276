import itertools
import json

import pandas
import pytest

from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.publish import publish
from pgveil.publisher.specification import read_specification
from pgveil.sql.migrate import migrate
from support.source import PASSWORD

_numbers = itertools.count()

PEOPLE = """
    SELECT setseed(0.25);
    CREATE TABLE people (id int PRIMARY KEY, name text, age int, zip text, job text, illness text, pay int);
    INSERT INTO people
    SELECT id, 'name ' || id, age, 10100 + floor(random() * 3) * 100 + floor(random() * 12),
           ('{nurse,doctor,baker,cook,pilot}'::text[])[1 + floor(5 * random() ^ 2)],
           ('{cold,flu,gout,acne}'::text[])[1 + floor(4 * random() ^ (2 - age / 60.0))],
           100 * floor(age * (0.5 + random()))
    FROM (SELECT id, 18 + floor(random() * 60) FROM generate_series(1, 600) AS id) AS drawn (id, age);
    SELECT pgveil.protect('people', 'id');
"""
JOBS = "nurse;care;*\ndoctor;care;*\nbaker;food;*\ncook;food;*\npilot;travel;*\n"
RULES = {"age": "{}", "zip": "{ prefix = [4, 3] }", "job": '{ hierarchy = "jobs.csv" }'}


class Steward:
    """A database's owner who is no superuser, at work in a schema of the test's own."""

    def __init__(self, connection, url, schema, folder):
        self.connection, self.url, self.schema, self.folder = connection, url, schema, folder
        (folder / "jobs.csv").write_text(JOBS)

    def run(self, sql):
        return self.connection.execute(sql)

    def rows(self, sql):
        return self.run(sql).fetchall()

    def value(self, sql):
        [(value,)] = self.run(sql)
        return value

    def frame(self, table="copy"):
        cursor = self.run(f"TABLE {table}")
        return pandas.DataFrame(cursor.fetchall(), columns=[column.name for column in cursor.description])

    def tables(self):
        query = f"SELECT tablename FROM pg_tables WHERE schemaname ~ '^({self.schema}$|pg_temp)'"
        return {name for (name,) in self.rows(query)}

    def published(self, columns="copy"):
        return self.rows(
            f"SELECT {columns} FROM pgveil.publications WHERE source ^@ '{self.schema}.' ORDER BY id"
        )

    def specify(self, rules=None, **settings):
        settings = {"table": f"{self.schema}.people", "into": f"{self.schema}.copy", "k": 5} | settings
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        lines += [
            "[quasi_identifiers]",
            *(f"{json.dumps(name)} = {rule}" for name, rule in (rules or RULES).items()),
        ]
        (path := self.folder / "spec.toml").write_text("\n".join(lines))
        return path

    def publish(self, rules=None, *, connection=None, **settings):
        options = {key: settings.pop(key) for key in ("replace", "dry_run", "progress") if key in settings}
        specification = read_specification(self.specify(rules, **settings))
        return publish(connection or self.connection, specification, **options)

    def refusal(self, rules=None, **settings):
        """The message, once it is clear that nothing was left behind."""
        before = self.tables(), self.published()
        with pytest.raises(CannotPublish) as caught:
            self.publish(rules, **settings)
        assert (self.tables(), self.published()) == before
        return str(caught.value)


@pytest.fixture(scope="session")
def publishing_database(server):
    with server.database() as database, server.connect(database) as superuser:
        superuser.execute(f"CREATE ROLE publishing_owner LOGIN CREATEROLE PASSWORD '{PASSWORD}'")
        superuser.execute(f"ALTER DATABASE {database} OWNER TO publishing_owner")
        superuser.execute(f"REVOKE TEMPORARY ON DATABASE {database} FROM PUBLIC")
        with server.connect(database, "publishing_owner") as owner:
            migrate(owner)
            yield owner, server.url(database, "publishing_owner")


@pytest.fixture
def steward(publishing_database, tmp_path):
    connection, url = publishing_database
    schema = f"test{next(_numbers)}"
    connection.execute(f"RESET ALL; CREATE SCHEMA {schema}; SET search_path = {schema}")
    yield Steward(connection, url, schema, tmp_path)
    connection.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def town(steward):
    steward.run(PEOPLE)
    return steward


@pytest.fixture(params=["local", "full-domain"])
def method(request):
    return request.param
