"""A real PostgreSQL to stand in for the steward's database."""

import itertools
from contextlib import contextmanager

import port_for
import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from pytest_postgresql.janitor import DatabaseJanitor

from pgveil.proxy.stage.cluster import SUPERUSER, Cluster

PASSWORD = "test-password"
_numbers = itertools.count()


class SourceServer:
    def __init__(self, cluster):
        self.cluster = cluster

    def url(self, database, user=SUPERUSER):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{self.cluster.port}/{database}"

    def connect(self, database, user=SUPERUSER):
        return psycopg.connect(self.url(database, user), autocommit=True)

    @contextmanager
    def database(self):
        """The name of a new, empty database."""
        name = f"db{next(_numbers)}"
        with DatabaseJanitor(
            user=SUPERUSER, password=PASSWORD, host="127.0.0.1", port=self.cluster.port, dbname=name
        ):
            yield name


@contextmanager
def run_source_server(**settings):
    with Cluster({"listen_addresses": "127.0.0.1", **settings}, port=port_for.get_port(None)) as cluster:
        local = make_conninfo(host=str(cluster.folder), port=cluster.port, user=SUPERUSER, dbname="postgres")
        with psycopg.connect(local) as connection:
            connection.execute(f"ALTER ROLE {SUPERUSER} PASSWORD '{PASSWORD}'")
        yield SourceServer(cluster)


@pytest.fixture(scope="session")
def server():
    """Started by our own `Cluster`, since pytest-postgresql's executor cannot run as root."""
    with run_source_server(fsync="off", max_connections="200") as running:
        yield running
