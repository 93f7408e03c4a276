"""Clients must not be able to tell the proxy from `plain`: a PostgreSQL that holds just what is declared."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE, run
from urllib.parse import quote

import pytest
import trustme

from pgveil.proxy.stage.cluster import SUPERUSER
from support.programs import require_file, require_program
from support.proxy import Proxy, deploy
from support.source import PASSWORD

HERE = Path(__file__).parent
SECRETS_AND_POLICY = """
ALTER TABLE members ADD email text;
CREATE TABLE payroll (salary int);
SELECT pgveil.expose('branches'), pgveil.protect('members', person => 'id'), pgveil.hide('members', 'email');
ANALYZE;
"""


@dataclass(frozen=True)
class Login:
    port: int
    database: str
    user: str
    password: str = PASSWORD
    options: str = "-c pgveil.reuse=off -c pgveil.epsilon=1e14"
    sslmode: str = "prefer"

    @property
    def url(self):
        address = f"{self.user}:{self.password}@127.0.0.1:{self.port}/{self.database}"
        return f"postgresql://{address}?{self.parameters}"

    @property
    def parameters(self):
        return f"options={quote(self.options)}&sslmode={self.sslmode}"


@pytest.fixture(scope="session")
def library(server):
    with deploy(server) as deployed:
        deployed.steward.execute((HERE / "library.sql").read_bytes())
        deployed.steward.execute(SECRETS_AND_POLICY)
        with deployed.serving():
            yield deployed


@pytest.fixture(scope="session")
def veiled(library):
    return Login(library.proxy.port, library.database, library.create_analyst())


@pytest.fixture
def encrypted(library, veiled, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    with Proxy(library.dsn, "--tls-cert", pem, "--tls-key", pem) as proxy:
        yield replace(veiled, port=proxy.port, sslmode="require")


@pytest.fixture(scope="session")
def plain(server):
    with server.database() as database:
        with server.connect(database) as connection:
            connection.execute((HERE / "library.sql").read_bytes())
        yield Login(server.cluster.port, database, SUPERUSER)


@pytest.fixture
def charges(library):
    """Counts the ledger's rows since the test began."""

    def total():
        return library.steward.execute("SELECT count(*) FROM pgveil.statements").fetchone()[0]

    before = total()
    return lambda: total() - before


@pytest.fixture
def stalled_source(server, library):
    """Within it, reading `loans` waits forever. It gives a way to ask whether anything is waiting."""

    @contextmanager
    def stall():
        with server.connect(library.database) as locker, locker.transaction():
            locker.execute("LOCK loans")
            yield lambda: library.steward.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone()

    return stall


@pytest.fixture(scope="session")
def jdbc(tmp_path_factory):
    """Runs one of Scenarios.java, and gives the rows that it prints."""
    driver = require_file("The JDBC driver", "/usr/share/java/postgresql.jar")
    classes, quick = tmp_path_factory.mktemp("classes"), "-XX:TieredStopAtLevel=1"
    run([require_program("javac"), f"-J{quick}", "-d", classes, HERE / "Scenarios.java"], check=True)
    java = [require_program("java"), quick, "-Dfile.encoding=UTF-8", "-cp", f"{driver}:{classes}"]

    def scenario(name, login, statements=()):
        url = f"jdbc:postgresql://127.0.0.1:{login.port}/{login.database}?{login.parameters}"
        command = [*java, "Scenarios", name, url, login.user, login.password]
        done = run(
            command, input="\0".join(statements), stdout=PIPE, encoding="utf-8", check=True, timeout=120
        )
        return [line.split("\t") for line in done.stdout.splitlines()]

    return scenario
