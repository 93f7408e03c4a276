"""What a planner works with. None of it is private."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pgveil.engine.holdings import Holdings
from pgveil.engine.known_keys import PublicReader
from pgveil.engine.statement import PrivateStatement
from pgveil.model.release import Row
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.plan import Release, Values
from pgveil.rewriter.small import is_small


@dataclass(frozen=True, slots=True)
class Desk:
    statement: PrivateStatement
    reader: PublicReader
    inputs: Mapping[int, Sequence[Row]]  # The rows of those that are known so far.
    holdings: Holdings

    def rewritten(
        self, bounded: BoundedQuery, release: Release, values: Values
    ) -> tuple[BoundedQuery, "Desk"]:
        """For a release that stands in for that one, and has constants of its own."""
        statement = replace(self.statement, values=values, is_small=is_small([release], values))
        policy = statement.policy
        level, k = bounded.spec.noise_level, policy.min_group_size
        return BoundedQuery(release, values, k, level, policy.tables, statement.timezone), replace(
            self, statement=statement
        )
