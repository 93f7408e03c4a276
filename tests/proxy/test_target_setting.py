"""Which target a statement gets, by who has set pgveil.epsilon and pgveil.target_error."""

import json

import psycopg
import pytest

from pgveil.engine import settings
from pgveil.model.target import Target
from support.proxy import deploy, sqlstate

BUILT_IN, EXACT = Target(0.02, minds_sampling=True), None
OWN = Target(0.02, minds_sampling=False)


@pytest.fixture(scope="module")
def office(server):
    with deploy(server) as deployed, deployed.serving():
        yield deployed


@pytest.fixture(scope="module")
def name(office):
    return office.create_analyst()


def target_of(connection):
    state = connection.execute("SELECT pgveil.session_state('{}', %s)::text", [list(settings.CHECKED)])
    return settings.target(json.loads(state.fetchone()[0])["settings"])


def shown(connection, setting):
    return connection.execute(f"SHOW pgveil.{setting}").fetchone()[0]


@pytest.mark.parametrize("prepare", [False, True])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("SELECT", BUILT_IN),
        ("SET pgveil.epsilon = 0.5", EXACT),
        ('SET "PGVEIL"."Epsilon" FROM CURRENT', EXACT),
        ("SELECT set_config('pgveil.Epsilon', '0.5', false)", EXACT),
        ("SELECT set_config('pgveil.epsilon', '0.5', true)", BUILT_IN),
        ("SET pgveil.epsilon = 0.5; SELECT set_config('pgveil.epsilon', NULL, false)", BUILT_IN),
        ("SET pgveil.target_error = 0.02", OWN),
        ("SET pgveil.epsilon = 0.5; SELECT set_config('pgveil.target_error', '0.02', false)", OWN),
        ("SET pgveil.epsilon = 0.5; SET pgveil.target_error = 0.02; RESET pgveil.target_error", EXACT),
        ("SET pgveil.epsilon = 0.5; SET pgveil.epsilon TO DEFAULT", BUILT_IN),
        ("SET pgveil.epsilon = 0.5; RESET ALL", BUILT_IN),
        ("SET pgveil.epsilon = 0.5; DISCARD ALL", BUILT_IN),
        ("BEGIN; SET LOCAL pgveil.epsilon = 0.5; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", EXACT),
        ("BEGIN; SET LOCAL pgveil.epsilon = 0.5; COMMIT", BUILT_IN),
        ("BEGIN; SET pgveil.epsilon = 0.5; COMMIT", EXACT),
        ("BEGIN; SET pgveil.epsilon = 0.5; ROLLBACK", BUILT_IN),
        ("BEGIN; SET pgveil.epsilon = 0.5; SAVEPOINT s; RESET pgveil.epsilon; ROLLBACK TO s", EXACT),
    ],
)
def test_setting_the_default_value_counts_as_setting_it(office, name, script, expected, prepare):
    with office.connect(name, options="") as ana:
        for statement in script.split(";"):
            ana.execute(statement, prepare=prepare)
        assert target_of(ana) == expected
        assert (shown(ana, "epsilon"), shown(ana, "target_error")) == ("0.5", "0.02")


def test_a_failed_statement_undoes_a_set_that_came_with_it(office, name):
    with office.connect(name, options="") as ana:
        assert sqlstate(ana, "SET pgveil.epsilon = 0.5; SELECT 1 / 0") == "22012"
        assert target_of(ana) == BUILT_IN
        ana.execute("SELECT 1; SET pgveil.epsilon = 0.5; SELECT 2")
        assert target_of(ana) == EXACT


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-c pgveil.epsilon=0.5", EXACT),
        ("-cPGVEIL.EPSILON=0.5", EXACT),
        ("--pgveil.epsilon=0.5 --pgveil.target-error=0.02", OWN),
        ("-c pgveil.target_error=off", EXACT),
        ("-c pgveil.target_error=0", Target(0, minds_sampling=False)),
        (r"-c application_name=x\ pgveil.epsilon=1", BUILT_IN),
    ],
)
def test_startup_options_are_the_connections_own_and_outlast_a_reset(office, name, options, expected):
    with office.connect(name, options=options) as ana:
        ana.execute("SET pgveil.target_error = 0.3; RESET pgveil.epsilon; RESET pgveil.target_error")
        assert target_of(ana) == expected


def test_the_stewards_target_yields_to_the_connection(office):
    name = office.create_analyst()
    for value, text, expected in ((0.02, "0.02", OWN), ("OFF", "off", EXACT), (None, "0.02", BUILT_IN)):
        office.steward.execute("SELECT pgveil.configure_analyst(%s, 'target_error', %s)", [name, value])
        with office.connect(name, options="") as ana:
            assert (shown(ana, "target_error"), target_of(ana)) == (text, expected)
            ana.execute("SET pgveil.epsilon = 1")
            assert target_of(ana) == EXACT
            ana.execute("SET pgveil.target_error = 0.1")
            assert target_of(ana) == Target(0.1, minds_sampling=False)


@pytest.mark.parametrize("value", ["1", "-0.1", "5%", "nan", "on", ""])
def test_a_target_that_is_no_fraction_is_refused(office, name, value):
    with office.connect(name) as ana:
        assert sqlstate(ana, f"SET pgveil.target_error = '{value}'") == "22023"
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="from 0 to below 1"):
        office.steward.execute("SELECT pgveil.configure_analyst(%s, 'target_error', %s)", [name, value])
