"""Python's drivers, and the libraries on top of them."""

import asyncio
import io
from contextlib import closing
from datetime import date

import asyncpg
import pandas as pd
import psycopg
import psycopg2
import pytest
import sqlalchemy as sa

GENRES = "SELECT genre, count(*) FROM loans GROUP BY 1 ORDER BY 1"
SOME_GENRES = "SELECT genre, count(*) FROM loans WHERE genre = ANY(%s) AND days > %s GROUP BY 1 ORDER BY 1"


def psycopg2_parameters(login):
    with closing(psycopg2.connect(login.url)) as connection, connection.cursor() as cursor:
        cursor.execute(SOME_GENRES, [["crime", "it's", "a\\b;"], 3])
        return cursor.fetchall()


def psycopg2_named_cursor(login):
    with closing(psycopg2.connect(login.url)) as connection, connection.cursor("pages") as cursor:
        cursor.itersize = 1
        cursor.execute(GENRES)
        return list(cursor)


def psycopg2_copy(login):
    with closing(psycopg2.connect(login.url)) as connection, connection.cursor() as cursor:
        cursor.copy_expert(f"COPY ({GENRES}) TO STDOUT CSV", file := io.StringIO())
        return file.getvalue()


def psycopg_cursor_held_past_its_transaction(login):
    with psycopg.connect(login.url) as connection:
        cursor = connection.cursor("held", binary=True, scrollable=True, withhold=True)
        first = cursor.execute(SOME_GENRES, [["crime", "poetry"], 3]).fetchone()
        connection.commit()
        cursor.scroll(0, "absolute")
        with cursor:
            return first, cursor.fetchall()


def psycopg_binary_copy(login):
    sql = f"COPY ({GENRES}) TO STDOUT (FORMAT binary)"
    with psycopg.connect(login.url) as connection, connection.cursor().copy(sql) as copy:
        copy.set_types(["text", "int8"])
        return list(copy.rows())


def psycopg_prepares_again_after_a_rollback(login):
    with psycopg.connect(login.url, prepare_threshold=1) as connection:
        answers = []
        for _ in range(2):
            answers += [connection.execute(SOME_GENRES, [["crime"], days]).fetchall() for days in range(3)]
            connection.rollback()
        return answers


def psycopg_pipeline(login):
    with psycopg.connect(login.url) as connection, connection.pipeline():
        cursor = connection.cursor()
        cursor.executemany(SOME_GENRES, [(["crime"], days) for days in range(3)], returning=True)
        return [cursor.fetchall() for _ in cursor.results()]


def psycopg_stream(login):
    with psycopg.connect(login.url) as connection:
        return list(connection.cursor().stream(GENRES))


def asyncpg_pool(login):
    async def ask():
        sql = "SELECT count(*) FROM members WHERE plan = ANY($1) AND born < $2"
        async with asyncpg.create_pool(login.url, min_size=1, max_size=1) as pool:
            await pool.execute("SET pgveil.epsilon = 0.05")  # Undone when the pool takes the connection back.
            return [await pool.fetchval(sql, ["child", "senior"], date(year, 1, 1)) for year in (1970, 1990)]

    return asyncio.run(ask())


def asyncpg_binary_copy(login):
    async def ask():
        async with asyncpg.create_pool(login.url, min_size=1, max_size=1) as pool:
            sql = "SELECT genre, count(*) FROM loans WHERE days > $1 GROUP BY 1 ORDER BY 1"
            await pool.copy_from_query(sql, 3, output=(file := io.BytesIO()), format="binary")
            return file.getvalue()

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("program", "cost"),
    [
        (psycopg2_parameters, 1),
        (psycopg2_named_cursor, 1),
        (psycopg2_copy, 1),
        (psycopg_cursor_held_past_its_transaction, 1),
        (psycopg_binary_copy, 1),
        (psycopg_prepares_again_after_a_rollback, 6),
        (psycopg_pipeline, 3),
        (psycopg_stream, 1),
        (asyncpg_pool, 2),
        (asyncpg_binary_copy, 1),
    ],
)
def test_a_driver_gets_postgresqls_answer_and_pays_once_for_each(veiled, plain, charges, program, cost):
    answer = program(veiled)
    assert answer
    assert answer == program(plain)
    assert charges() == cost


def test_psycopg2_keeps_the_notice(veiled):
    with closing(psycopg2.connect(veiled.url)) as connection:
        connection.cursor().execute(GENRES)
        assert "This answer cost epsilon" in connection.notices[-1]


def test_asyncpg_gives_the_notice_to_a_listener(veiled):
    async def ask():
        connection, notices = await asyncpg.connect(veiled.url), asyncio.Queue()
        connection.add_log_listener(lambda _, notice: notices.put_nowait(notice.message))
        await connection.fetch(GENRES)
        await connection.close()
        return notices.get_nowait()

    assert "This answer cost epsilon" in asyncio.run(ask())


@pytest.fixture(params=["psycopg2", "psycopg"])
def engines(request, veiled, plain):
    urls = (sa.make_url(login.url).set(drivername=f"postgresql+{request.param}") for login in (veiled, plain))
    made = [sa.create_engine(url, pool_pre_ping=True) for url in urls]
    yield made
    for engine in made:
        engine.dispose()


def test_sqlalchemy_reflects_what_is_declared_for_free(engines, charges):
    def reflect(engine):
        (metadata := sa.MetaData()).reflect(engine)
        return [
            (str(sa.schema.CreateTable(table).compile(engine)), table.comment, [c.comment for c in table.c])
            for table in metadata.sorted_tables
        ]

    ours, theirs = map(reflect, engines)
    assert ours == theirs
    assert len(ours) == 3
    assert charges() == 0


def test_sqlalchemy_streams_a_query_that_it_built(engines, charges):
    def ask(engine):
        loans = sa.Table("loans", metadata := sa.MetaData(), autoload_with=engine)
        members = metadata.tables["members"]
        long = (loans.c.days > 14).label("long")
        query = sa.select(members.c.plan, long, sa.func.count()).join_from(loans, members)
        query = query.where(loans.c.genre.in_(["crime", "poetry"])).group_by(members.c.plan, long)
        with engine.connect().execution_options(yield_per=1) as connection:
            return list(connection.execute(query.order_by(members.c.plan, long).limit(5)))

    ours, theirs = map(ask, engines)
    assert ours == theirs
    assert len(ours) == 5
    assert charges() == 1


def test_pandas_reads_an_answer_in_chunks_and_a_public_table_whole(engines, charges):
    for read in (
        lambda engine: pd.concat(pd.read_sql(GENRES, engine, chunksize=1)),
        lambda engine: pd.read_sql("branches", engine),
    ):
        pd.testing.assert_frame_equal(*map(read, engines))
    with pytest.raises((sa.exc.ProgrammingError, pd.errors.DatabaseError), match="private"):
        pd.read_sql("members", engines[0])
    assert charges() == 1
