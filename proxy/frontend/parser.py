"""Run libpg_query in child processes, so that a statement which crashes it fails alone.

It has no checks on its stack or memory, and ends the process when it runs out. A kilobyte of nested
`SET (a, b) = (...)` is enough, since each level doubles the tree.
"""

import os
import pickle
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import postgast
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import TooLarge
from pgveil.rewriter.syntax import tree as syntax

MAX_MEGABYTES, MAX_CPU_SECONDS = 1024, 10
MAX_TREE_BYTES = 2**23  # We walk it in Python, at about two megabytes a second.
MAX_CHILDREN, MAX_IDLE_CHILDREN = 8, 2

_PATIENCE_SECONDS = 0.1  # Starting a child takes longer than this, and most calls far less.
_Child = subprocess.Popen[bytes]


class Parser:
    """Stands in for `postgast`. Threads share a few children, and get more only while they must wait."""

    def __init__(self) -> None:
        self._idle: queue.Queue[_Child] = queue.Queue(MAX_IDLE_CHILDREN)
        self._idle.put(_start_child())
        self._callers = threading.Semaphore(MAX_CHILDREN)
        self._starting = threading.Lock()

    def parse(self, sql: str) -> pb.ParseResult:
        return pb.ParseResult.FromString(self._call("parse", sql))

    def deparse(self, tree: pb.ParseResult) -> str:
        return str(self._call("deparse", tree.SerializeToString()))

    def scan(self, sql: str) -> pb.ScanResult:
        return pb.ScanResult.FromString(self._call("scan", sql))

    def close(self) -> None:
        with suppress(queue.Empty):
            while True:
                _end(self._idle.get_nowait())

    def _call(self, job: str, argument: object) -> Any:
        with self._callers:
            child = self._take_child()
            result, error = _ask(child, job, argument)
            try:
                self._idle.put_nowait(child)
            except queue.Full:
                _end(child)
        if error:
            raise postgast.PgQueryError(error[0], cursorpos=error[1])
        return result

    def _take_child(self) -> _Child:
        while True:
            with suppress(queue.Empty):
                while (child := self._idle.get(timeout=_PATIENCE_SECONDS)).poll() is not None:
                    _end(child)
                return child
            if self._starting.acquire(blocking=False):  # One at a time: the wait may be over by then.
                try:
                    _ask(child := _start_child(), "scan", "")
                    return child
                finally:
                    self._starting.release()


@contextmanager
def isolated_parser() -> Iterator[None]:
    syntax.library = parser = Parser()
    try:
        yield
    finally:
        syntax.library = postgast
        parser.close()


def _start_child() -> _Child:
    """It ends with its input, so also when we are killed outright."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _ask(child: _Child, job: str, argument: object) -> Any:
    assert child.stdin
    assert child.stdout
    try:
        pickle.dump((job, argument), child.stdin)
        child.stdin.flush()
        return pickle.load(child.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        _end(child)
        raise TooLarge(
            "the statement is too complex for pgveil's parser", hint="Write it more simply."
        ) from None


def _end(child: _Child) -> None:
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
    # The library prints its last words, which would be read as a reply of gigabytes.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while True:
        job, argument = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        pickle.dump(_work(job, argument), replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
