"""A real `pgveil serve` in front of a real database, and analysts to connect as."""

import itertools
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from pgveil.sql.migrate import migrate
from support.source import PASSWORD

PGVEIL = str(Path(sys.executable).with_name("pgveil"))
NEGLIGIBLE_NOISE = "1e9"
# For a test that needs a figure from one noisy answer. Up to a few times in a hundred, noise passes for a
# crowd of large people, and the figure is NULL. tests/accountant/test_crowds.py limits that rate.
SHOW_ROUGH = "SET pgveil.rough_figures = show"
_numbers = itertools.count()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def sqlstate(connection, sql, parameters=None):
    """None if the statement succeeds."""
    try:
        connection.execute(sql, parameters)
    except psycopg.Error as error:
        return error.sqlstate or "lost"
    return None


class Proxy:
    def __init__(self, dsn, *options, env=None):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [PGVEIL, "serve", "--database", dsn, "--listen", "127.0.0.1:0", *map(str, options)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, text=True, env=env)
        ready = self.process.stdout.readline()
        assert ready, self.log
        self.port = int(ready.rpartition(":")[2])

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def children(self, argument):
        """The living ones that were started with it."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if argument in child.cmdline():
                    found.append(child)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=30)
        log = self.log
        self._log.close()
        assert "Traceback" not in log, log
        assert "internal error" not in log, log
        assert "could not list the keys" not in log, log


class Deployment:
    """A database with pgveil installed. `steward` is connected to it directly."""

    def __init__(self, server, database, steward):
        self.database, self.steward, self.dsn = database, steward, server.url(database)
        self.proxy = None

    @contextmanager
    def serving(self, *options, **keywords):
        with Proxy(self.dsn, *options, **keywords) as self.proxy:
            yield self

    def create_analyst(self, budget="1e20"):
        name = f"analyst{next(_numbers)}"
        self.steward.execute("SELECT pgveil.create_analyst(%s, %s, %s)", [name, PASSWORD, budget])
        return name

    def url(self, analyst):
        return f"postgresql://{analyst}:{PASSWORD}@127.0.0.1:{self.proxy.port}/{self.database}"

    def connect(self, analyst=None, epsilon=NEGLIGIBLE_NOISE, **options):
        """Its notices collect in `connection.notices`."""
        settings = f"-c pgveil.reuse=off -c pgveil.epsilon={epsilon}"
        url = self.url(analyst or self.create_analyst())
        connection = psycopg.connect(url, **{"autocommit": True, "options": settings, **options})
        connection.notices = []
        connection.add_notice_handler(lambda notice: connection.notices.append(notice.message_primary))
        return connection

    def charges(self, connection):
        query = "SELECT count(*) FROM pgveil.statements WHERE analyst = %s"
        return self.steward.execute(query, [connection.info.user]).fetchone()[0]


@contextmanager
def deploy(server, total_epsilon="1e22"):
    with server.database() as database, server.connect(database) as steward:
        migrate(steward)
        steward.execute("SELECT pgveil.configure('total_epsilon', %s)", [total_epsilon])
        yield Deployment(server, database, steward)


@pytest.fixture
def deployment(server):
    """Not yet serving, with one protected table: `staff`, 1,000 people with one row each."""
    with deploy(server) as deployed:
        deployed.steward.execute("""
            CREATE TABLE staff AS
            SELECT id, 'team ' || id % 4 AS team, 1000 + id AS pay FROM generate_series(1, 1000) id;
            ALTER TABLE staff ADD PRIMARY KEY (id);
            SELECT pgveil.protect('staff', person => 'id')
        """)
        yield deployed
