"""What a planner works with. None of it is private."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pgveil.engine.holdings import Holdings
from pgveil.engine.known_keys import PublicReader
from pgveil.engine.statement import PrivateStatement
from pgveil.model.release import Row


@dataclass(frozen=True, slots=True)
class Desk:
    statement: PrivateStatement
    reader: PublicReader
    inputs: Mapping[int, Sequence[Row]]  # The rows of those that are known so far.
    holdings: Holdings
