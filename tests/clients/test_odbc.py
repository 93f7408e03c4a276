"""psqlODBC, through pyodbc."""

from contextlib import closing, contextmanager
from datetime import date
from decimal import Decimal

import pytest

from support.programs import require_file, unavailable

GENRES = "SELECT genre, count(*) FROM loans GROUP BY 1 ORDER BY 1"
FILTERED = """
    SELECT city, count(*), round(sum(fee), 2)
    FROM loans JOIN members m ON m.id = member_id JOIN branches b ON b.id = branch_id
    WHERE days > ? AND fee >= ? AND born < ? AND city <> ? AND taken_at >= {d '2024-02-01'}
    GROUP BY 1 ORDER BY 2, 1"""
MODES = ["", "UseDeclareFetch=1;Fetch=1", "UseServerSidePrepare=0"]


@pytest.fixture(scope="module")
def pyodbc():
    try:
        import pyodbc  # It cannot be imported without the driver manager.
    except ImportError:
        unavailable("unixODBC")
    return pyodbc


@pytest.fixture
def connect(pyodbc):
    driver = require_file("The ODBC driver", "/usr/lib/*/odbc/psqlodbcw.so")

    @contextmanager
    def cursor(login, mode="", **options):
        address = f"Driver={driver};Server=127.0.0.1;Port={login.port};Database={login.database}"
        settings = f"UID={login.user};PWD={login.password};pqopt={{options='{login.options}'}};{mode}"
        with closing(
            pyodbc.connect(f"{address};SSLmode={login.sslmode};{settings}", **options)
        ) as connection:
            yield connection.cursor()

    return cursor


def test_catalog_calls_show_what_is_declared_and_are_free(connect, veiled, plain, charges):
    def browse(login):
        with connect(login) as cursor:
            tables = [row.table_name for row in cursor.tables(schema="public", tableType="TABLE")]
            found = [tables]
            for table in tables:
                found += [row[3:9] for row in cursor.columns(table, schema="public")]
                found += [row[2:] for row in cursor.primaryKeys(table, schema="public")]
                found += [(*row[2:4], *row[6:8]) for row in cursor.foreignKeys(foreignTable=table)]
                found += [(row.index_name, row.column_name) for row in cursor.statistics(table)]
            return found

    found = browse(veiled)
    assert found == browse(plain)
    assert found[0] == ["branches", "loans", "members"]
    assert ("members", "id", "loans", "member_id") in found
    assert charges() == 0


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_each_execution_is_right_and_one_charge(connect, veiled, plain, charges, mode, autocommit):
    def ask(login):
        with connect(login, mode, autocommit=autocommit) as cursor:
            answers = [cursor.execute(GENRES).fetchall(), cursor.description]
            for days in (5, 20):
                cursor.execute(FILTERED, days, Decimal("0.25"), date(1990, 6, 15), "Łódź")
                answers += [list(iter(cursor.fetchone, None)), [column[:2] for column in cursor.description]]
            cursor.commit()
            return answers

    answers = ask(veiled)
    assert answers == ask(plain)
    assert [len(rows) for rows in answers[::2]] == [4, 2, 2]
    assert charges() == 3


@pytest.mark.parametrize("mode", MODES)
def test_the_drivers_savepoint_keeps_the_transaction_through_a_refusal(
    pyodbc, connect, veiled, charges, mode
):
    with connect(veiled, mode) as cursor:
        cursor.execute("SET LOCAL application_name = 'kept'")
        with pytest.raises(pyodbc.Error, match="42501"):
            cursor.execute("SELECT * FROM members WHERE id > ?", 0)
        assert cursor.execute("SELECT count(*) FROM members").fetchval() == 600
        assert cursor.execute("SHOW application_name").fetchval() == "kept"
    assert charges() == 1


def test_the_driver_connects_over_tls(connect, encrypted):
    with connect(encrypted) as cursor:
        assert cursor.execute("SELECT count(*) FROM members").fetchval() == 600


def test_the_notice_is_among_the_cursors_messages(connect, veiled):
    with connect(veiled) as cursor:
        assert "This answer cost epsilon" in cursor.execute(GENRES).messages[0][1]
