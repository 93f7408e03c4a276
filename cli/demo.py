"""A sample clinic in a PostgreSQL of its own, declared and ready to serve."""

import os
import secrets
import shlex
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.sql import SQL, Identifier

from pgveil.proxy.stage.cluster import SUPERUSER, Cluster, find_binaries
from pgveil.sql.migrate import migrate

QUERIES = (
    "SELECT sex, smoker, count(*), round(avg(bmi), 1) AS bmi FROM patients GROUP BY 1, 2 ORDER BY 1, 2;",
    "SELECT diagnosis, count(DISTINCT patient_id) AS patients FROM visits GROUP BY 1 ORDER BY 2 DESC;",
    "SELECT extract(year FROM visited_at) AS year, count(*), sum(cost) FROM visits GROUP BY 1 ORDER BY 1;",
)
SPECIFICATION = files("pgveil.sql") / "demo" / "patients_k10.toml"


@dataclass(frozen=True, slots=True)
class Clinic:
    steward_url: str
    analyst_password: str


@contextmanager
def demo_database() -> Iterator[Clinic]:
    settings = {"listen_addresses": "127.0.0.1", "fsync": "off", "timezone": "UTC"}
    with Cluster(settings, port=_free_port()) as cluster:
        password = secrets.token_hex(8)
        with psycopg.connect(
            host=str(cluster.folder), port=cluster.port, user=SUPERUSER, dbname="postgres", autocommit=True
        ) as connection:
            steward = Identifier("steward")
            connection.execute(SQL("CREATE ROLE {} LOGIN CREATEROLE PASSWORD {}").format(steward, password))
            connection.execute(SQL("CREATE DATABASE clinic OWNER {}").format(steward))
        clinic = Clinic(
            f"postgresql://steward:{password}@127.0.0.1:{cluster.port}/clinic", secrets.token_hex(8)
        )
        _fill(clinic)
        yield clinic


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _fill(clinic: Clinic) -> None:
    with psycopg.connect(clinic.steward_url, autocommit=True) as steward:
        for script in ("clinic.sql", "recent.sql"):
            steward.execute((files("pgveil.sql") / "demo" / script).read_bytes())
        migrate(steward)
        steward.execute("SELECT pgveil.protect('patients', person => 'id')")
        steward.execute("SELECT pgveil.hide('patients', 'name')")
        steward.execute("SELECT pgveil.expose('clinics')")
        steward.execute("SELECT pgveil.set_time('visits', 'visited_at')")
        steward.execute(
            "SELECT pgveil.create_analyst('ana', password => %s, epsilon => 4)", [clinic.analyst_password]
        )


def welcome(clinic: Clinic, address: str) -> str:
    psql = "psql" if shutil.which("psql") else find_binaries() / "psql"
    queries = "\n".join(f"  {query}" for query in QUERIES)
    dsn = make_conninfo(clinic.steward_url, application_name="pgveil")
    publish = shlex.join([os.path.abspath(sys.argv[0]), "publish", "--database", dsn, str(SPECIFICATION)])
    return f"""
The clinic is ready: patients, visits and prescriptions are private, and clinics is public.

Connect as the analyst:
  {psql} postgresql://ana:{clinic.analyst_password}@{address}/clinic

Or as the steward, straight to the database, to see pgveil.ledger, pgveil.budgets and pgveil.tables:
  {psql} {clinic.steward_url}

Three queries for the analyst to try:
{queries}

A k-anonymous copy of the patients, for the steward to try:
  {publish}

Ctrl-C stops the demo and throws its data away."""
