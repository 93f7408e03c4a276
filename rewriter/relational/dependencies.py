"""Functional dependencies: what else two rows share, once they share some values or an owner.

Sensitivities rest on this, so every rule errs towards "not determined".
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pgveil.rewriter.ownership import Equality, Owner, sure, uncast
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr
from pgveil.rewriter.scalar.spellings import ONE_SPELLING


@dataclass(frozen=True, slots=True)
class TableGroup:
    """Tables of a join whose rows are fixed together: by `needs` with one of `keys`, or by their owner."""

    scans: frozenset[int]
    keys: tuple[frozenset[ColumnValue], ...] = ()
    needs: frozenset[Expr] = frozenset()
    per_person: bool = False


class Determined:
    def __init__(
        self,
        table_groups: Sequence[TableGroup],
        equalities: Sequence[Equality],
        owner: Owner,
        *,
        values: Iterable[Expr] = (),
        scans: Iterable[int] = (),
        person: bool = False,
    ) -> None:
        self._local = {scan for table_group in table_groups for scan in table_group.scans}
        self._values = set(map(uncast, values))
        self._never_null = {side for pair in equalities for side in pair}
        self.scans, self.person = set(scans), person
        is_growing = True
        while is_growing:
            before = self._size
            self._values.update(b for pair in equalities for a, b in (pair, pair[::-1]) if a in self)
            self.person |= any(all(value in self for value in owner_key.values) for owner_key in sure(owner))
            if self.person:
                self._values.update(
                    uncast(owner_key.values[0]) for owner_key in sure(owner) if not owner_key.key
                )
            self.scans.update(
                scan for table_group in table_groups if self._fixes(table_group) for scan in table_group.scans
            )
            is_growing = self._size > before

    @property
    def _size(self) -> int:
        return len(self._values) + len(self.scans) + self.person

    @property
    def everything(self) -> bool:
        return self._local <= self.scans

    def __contains__(self, value: Expr) -> bool:
        """Whether the two rows have equal values of it, or both NULL."""
        return uncast(value) in self._values or self.is_identical(value)

    def is_identical(self, value: Expr) -> bool:
        if isinstance(value, Constant) or (value.type.kind in ONE_SPELLING and uncast(value) in self._values):
            return True
        if isinstance(value, ColumnValue):
            return value.scan in self.scans or value.scan not in self._local
        return isinstance(value, Call) and all(map(self.is_identical, value.arguments))

    def _fixes(self, table_group: TableGroup) -> bool:
        if not all(map(self.is_identical, table_group.needs)):
            return False
        # A unique key lets any number of rows be NULL.
        return (table_group.per_person and self.person) or any(
            all(column in self and (not column.nullable or column in self._never_null) for column in key)
            for key in table_group.keys
        )
