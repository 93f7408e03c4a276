"""Run libpg_query in child processes, so that a statement which crashes it fails alone.

It has no checks on its stack or memory, and ends the process when it runs out. A kilobyte of nested
`SET (a, b) = (...)` is enough, since each level doubles the tree.
"""

import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import postgast
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import TooLarge
from pgveil.rewriter.syntax import tree as syntax

MAX_MEGABYTES, MAX_CPU_SECONDS = 1024, 10
MAX_TREE_BYTES = 2**23  # We walk it in Python, at about two megabytes a second.


class Parser:
    """Stands in for `postgast`. Each thread that is calling has a child to itself."""

    def __init__(self) -> None:
        self._idle = [_start_child()]

    def parse(self, sql: str) -> pb.ParseResult:
        return pb.ParseResult.FromString(self._call("parse", sql))

    def deparse(self, tree: pb.ParseResult) -> str:
        return str(self._call("deparse", tree.SerializeToString()))

    def scan(self, sql: str) -> pb.ScanResult:
        return pb.ScanResult.FromString(self._call("scan", sql))

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())

    def _call(self, job: str, argument: object) -> Any:
        child = self._take_child()
        assert child.stdin
        assert child.stdout
        try:
            pickle.dump((job, argument), child.stdin)
            child.stdin.flush()
            result, error = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            _end(child)
            raise TooLarge(
                "the statement is too complex for pgveil's parser", hint="Write it more simply."
            ) from None
        self._idle.append(child)
        if error:
            raise postgast.PgQueryError(error[0], cursorpos=error[1])
        return result

    def _take_child(self) -> "subprocess.Popen[bytes]":
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _end(child)
            return child
        return _start_child()


@contextmanager
def isolated_parser() -> Iterator[None]:
    syntax.library = parser = Parser()
    try:
        yield
    finally:
        syntax.library = postgast
        parser.close()


def _start_child() -> "subprocess.Popen[bytes]":
    """It ends with its input, so also when we are killed outright."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with suppress(OSError):
        child.communicate()


def _work(job: str, argument: Any) -> tuple[object, tuple[str, int] | None]:
    try:
        if job == "deparse":
            return postgast.deparse(pb.ParseResult.FromString(argument)), None
        if job == "scan":
            return postgast.scan(argument).SerializeToString(), None
        tree = postgast.parse(argument).SerializeToString()
    except postgast.PgQueryError as error:
        return None, (error.message, error.cursorpos)
    except UnicodeDecodeError as error:  # The message quotes part of a character.
        return None, (error.object.decode(errors="replace"), 0)
    if len(tree) > MAX_TREE_BYTES:
        raise MemoryError
    return tree, None


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # We are already held to less.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEGABYTES << 20,) * 2)
    while True:
        job, argument = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        pickle.dump(_work(job, argument), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
