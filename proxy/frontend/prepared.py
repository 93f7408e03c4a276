"""A session's prepared statements, as the stage has them. Each change returns the way back."""

from collections.abc import Callable
from functools import partial

from pgveil.model.errors import TooLarge
from pgveil.proxy import limits
from pgveil.proxy.wire.messages import NAME_BYTES
from pgveil.rewriter.syntax.statements import Statement


class Prepared:
    def __init__(self) -> None:
        self._statements: dict[bytes, Statement] = {}
        self._characters = 0

    def get(self, name: bytes) -> Statement | None:
        return self._statements.get(name[:NAME_BYTES])

    def check_room(self, statement: Statement) -> None:
        named = len(self._statements) - (b"" in self._statements)
        if (
            named >= limits.MAX_PREPARED
            or self._characters + len(statement.text) > limits.MAX_PREPARED_CHARACTERS
        ):
            raise TooLarge(
                f"a connection holds at most {limits.MAX_PREPARED:,} prepared statements, "
                f"of {limits.MAX_PREPARED_CHARACTERS:,} characters in all",
                hint="Close some, or run DEALLOCATE ALL.",
            )

    def put(self, name: bytes, statement: Statement | None) -> Callable[[], object]:
        name = name[:NAME_BYTES]
        if before := self._statements.pop(name, None):
            self._characters -= len(before.text)
        if statement:
            self._statements[name] = statement
            self._characters += len(statement.text)
        return partial(self.put, name, before)

    def forget(self, statement: Statement, codec: str) -> Callable[[], object]:
        """Drop those that running this statement drops."""
        names = [name for name in self._statements if statement.forgets(name.decode(codec, "replace"))]
        ways_back = [self.put(name, None) for name in names]
        return lambda: [undo() for undo in ways_back]
