"""Malformed input gets an error or a closed connection. The proxy's log is searched for tracebacks."""

import random
import socket
from contextlib import suppress

import pytest
from psycopg.sql import SQL, Identifier, Literal

from pgveil.model.errors import ClientError
from pgveil.proxy.frontend.parser import isolated_parser
from pgveil.proxy.limits import MAX_LOGIN_MESSAGE
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel
from pgveil.rewriter.syntax.statements import split
from pgveil.rewriter.syntax.tree import MAX_OPERATORS, deparse, parameter_spans, without_positions
from support.proxy import deploy, sqlstate
from support.raw import FIRST_SCRAM_MESSAGE, Raw, sqlstates

COUNT = b"SELECT count(*) FROM staff"
ONE_PARAMETER = b"\0\0\0\1\0\0\0\0017"
CONVERSATION = [
    wire.parse(b"s", COUNT + b" WHERE pay > $1", [23]),
    wire.describe(b"S", b"s"),
    wire.Bind(b"p", b"s", ONE_PARAMETER).encode(),
    wire.describe(b"P", b"p"),
    wire.execute(b"p"),
    wire.FLUSH,
    wire.close(b"P", b"p"),
    wire.close(b"S", b"s"),
    wire.SYNC,
    wire.query(b"BEGIN; DECLARE c CURSOR FOR " + COUNT + b"; FETCH c; END"),
    wire.parse(b"", b"COPY (" + COUNT + b") TO STDOUT (FORMAT csv)"),
    wire.Bind(b"", b"").encode(),
    wire.execute(b""),
    wire.message(b"d", b"stray"),
    wire.SYNC,
    wire.message(b"F", bytes(10)),
    wire.query(b"PREPARE q AS " + COUNT + b"; EXECUTE q; DEALLOCATE ALL"),
]
ODD_TEXTS = [
    "it's",
    'a"b',
    "\\",
    "\\'; SELECT 1; --",
    "$1",
    "$1000000",
    "%s",
    "{0}",
    "$$",
    "/*",
    "表",
    "功\\",
]


@pytest.fixture(scope="module")
def served(server):
    with deploy(server) as deployed:
        deployed.steward.execute("""CREATE TABLE staff AS SELECT generate_series(1, 100) AS pay;
                                    SELECT pgveil.protect_rows('staff')""")
        with deployed.serving():
            yield deployed


def damage(chance, data):
    at = chance.randrange(len(data) + 1)
    junk = chance.choice([b"", b"\0", b"\xff" * 4, b"\x7f\xff", chance.randbytes(chance.randint(1, 6))])
    return data[:at] + junk + data[at + chance.choice([0, 1, len(junk), len(data)]) :]


def damage_conversation(chance):
    """The lengths stay right, so that what follows is still read as messages."""
    messages = list(CONVERSATION)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(messages))
        kind, body = messages[at][:1], messages[at][5:]
        messages[at : at + 1] = chance.choice(
            [
                *[[wire.message(kind, damage(chance, body))]] * 4,
                [wire.message(bytes([chance.choice(b"PBDECQSHFdcfp\0")]), body)],
                [chance.choice(CONVERSATION), messages[at]],
                [],
            ]
        )
    return messages


def test_damaged_messages_leave_a_session_in_step_or_end_it_with_an_error(served):
    chance, name, endings = random.Random(1), served.create_analyst(), set()
    last = (
        wire.SYNC + wire.query(b"ROLLBACK") + wire.query(b"DISCARD ALL") + wire.query(b"SHOW max_index_keys")
    )
    remaining = iter(range(150))
    for _ in remaining:
        with Raw.taking_over(served.connect(name)) as client:
            while True:
                client.send(*(sent := damage_conversation(chance)), last)
                replies = []
                while (reply := client.receive()) and b"max_index_keys" not in reply:
                    replies.append(reply)
                assert "XX000" not in sqlstates(replies), sent
                endings.add(bool(reply))
                if not reply:
                    assert sqlstates(replies[-1:]) == ["08P01"], sent
                    break
                assert [each[:1] for each in client.until(b"Z")] == [b"D", b"C", b"Z"], sent
                if next(remaining, None) is None:
                    break
    assert endings == {True, False}


def test_a_damaged_login_gets_an_error_and_is_closed(served):
    chance, errors = random.Random(2), set()
    for attempt in range(100):
        login = wire.startup({b"user": b"fuzz%d" % attempt}) + FIRST_SCRAM_MESSAGE
        login += wire.message(b"p", b"c=biws,r=abc,p=" + b"A" * 43 + b"=")
        with Raw.to(served.proxy.port) as client:
            client.send(damage(chance, login), b"\xff" * 2 * MAX_LOGIN_MESSAGE)  # Completes any message.
            replies = client.until(None)
        assert wire.authentication(0) not in replies  # AuthenticationOk
        errors.update(sqlstates(replies))
    assert {"08P01", "28P01"} <= errors <= {"08P01", "28P01", "0A000", "54000"}


def test_damaged_lengths_and_a_sudden_end_harm_no_later_session(served):
    chance, name = random.Random(5), served.create_analyst()
    for _ in range(20):
        with Raw.taking_over(served.connect(name)) as client:
            client.send(damage(chance, b"".join(CONVERSATION)))
            with suppress(OSError):
                client.socket.shutdown(socket.SHUT_WR)
            assert "XX000" not in sqlstates(client.until(None))
    with served.connect(name) as analyst:
        assert analyst.execute(COUNT).fetchall() == [(100,)]


def test_messages_are_the_same_however_the_bytes_arrive():
    chance, stream = random.Random(3), b"".join(CONVERSATION)
    for longest in (1, 7, 100):
        channel, received, at = Channel(1000), [], 0
        while at < len(stream):
            channel.data_received(stream[at : (at := at + chance.randint(1, longest))])
            received += iter(channel.poll, None)
        assert received == CONVERSATION


FRAGMENTS = [
    *("SELECT 1", "SELECT 'ż;'", "SELECT $a$;$a$", 'SELECT ";"', "SELECT E'\\';'", "BEGIN", "SET a.b = 'é'"),
    *(
        "COPY t TO STDOUT (a *, b (c))",
        "DECLARE c CURSOR FOR TABLE t",
        "CREATE RULE r AS ON INSERT TO t DO (TABLE t;)",
    ),
    *[";"] * 12,
    *("'", '"', "$$", "\\", "/* ; /* 😀 */ */", "/*", "-- ;\n", "--", " ", "\r", "é", "(", ")", "$1"),
    *("E'\\ud800é'", "E'\\xff'", "U&'\\0000'", 'U&"\\d800"', "é" * 40, "1e", "0x", "\ufeff"),
]


def test_the_splitter_gives_whole_statements_in_their_places_or_a_syntax_error():
    chance, several = random.Random(4), 0
    for _ in range(5000):
        sql = " ".join(chance.choices(FRAGMENTS, k=chance.randint(1, 7)))
        try:
            statements = split(sql)
        except ClientError as error:
            assert error.sqlstate == "42601", sql  # noqa: PT017
            continue
        several += len(statements) > 1
        for each in statements:
            assert sql[each.offset :].startswith(each.text), sql
            (alone,) = split(each.text)
            assert without_positions(alone.tree) == without_positions(each.tree), sql
    assert several > 20


def test_a_tree_that_crashes_the_deparser_is_refused_and_the_next_is_deparsed():
    with isolated_parser():
        (crashing,), (plain,) = split("COPY t TO STDOUT (FORMAT 1)"), split("SELECT 1")
        with pytest.raises(ClientError, match="too complex for pgveil's parser"):
            deparse(crashing.tree)
        assert deparse(plain.tree) == "SELECT 1"


def test_the_scanner_too_runs_only_in_the_parsers_process(monkeypatch):
    monkeypatch.delattr("postgast.scan")
    with isolated_parser():
        (cursor,) = split("DECLARE c CURSOR FOR SELECT '" + "x" * MAX_OPERATORS + "'")
        assert cursor.frame() == ("DECLARE c CURSOR FOR ", "")
        assert list(parameter_spans(b"SELECT $1")) == [(7, 9)]
        with pytest.raises(ClientError, match="unterminated quoted string"):
            split("SELECT '" + "x" * MAX_OPERATORS)


@pytest.fixture(scope="module")
def odd_table(served):
    """Each odd text is a column's name, and a value in it."""
    table = Identifier("".join(ODD_TEXTS))
    columns = SQL(", ").join(
        SQL("{}::text AS {}").format(Literal(text), Identifier(text)) for text in ODD_TEXTS
    )
    served.steward.execute(
        SQL("CREATE TABLE {} AS SELECT {} FROM generate_series(1, 20)").format(table, columns)
    )
    served.steward.execute("SELECT pgveil.protect_rows(%s)", [table.as_string()])
    return table.as_string()


@pytest.mark.parametrize("encoding", ["UTF8", "SJIS", "BIG5", "GBK", "EUC_JP"])
def test_odd_names_and_constants_stay_text_in_every_encoding(served, odd_table, encoding):
    """In SJIS 表 ends with a backslash's byte, and in BIG5 功 does."""
    with served.connect(client_encoding=encoding) as analyst:
        codec = wire.python_codec(encoding)
        names = [Identifier(text).as_string() for text in ODD_TEXTS]
        constants = ["'" + text.replace("'", "''") + "'" for text in ODD_TEXTS]
        tests = " AND ".join(f"{name} = {constant}" for name, constant in zip(names, constants, strict=True))
        keys = ", ".join(names)
        sql = (
            f"SELECT {keys}, {', '.join(constants)}, count(*) FROM {odd_table} WHERE {tests} GROUP BY {keys}"
        )
        cursor = analyst.execute(sql.encode(codec))
        assert cursor.fetchall() == [(*ODD_TEXTS, *ODD_TEXTS, 20)]
        assert [column.name for column in cursor.description[: len(names)]] == ODD_TEXTS
        analyst.execute("SET standard_conforming_strings = off")
        assert (
            sqlstate(analyst, f"SELECT count(*) FROM {odd_table} WHERE {names[2]} = '\\\\'".encode(codec))
            == "0A000"
        )
        assert served.charges(analyst) == 1
