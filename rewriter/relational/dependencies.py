"""Functional dependencies: what else two rows share, once they share some values or an owner.

Sensitivities rest on this, so every rule errs towards "not determined".
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pgveil.rewriter.ownership import Equality, Party, sure, uncast
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr
from pgveil.rewriter.scalar.spellings import ONE_SPELLING


@dataclass(frozen=True, slots=True)
class Unit:
    """Tables of a join whose rows are fixed together: by `needs` with one of `keys`, or by their owner."""

    scans: frozenset[int]
    keys: tuple[frozenset[ColumnValue], ...] = ()
    needs: frozenset[Expr] = frozenset()
    per_person: bool = False


class Determined:
    def __init__(
        self,
        units: Sequence[Unit],
        equalities: Sequence[Equality],
        party: Party,
        *,
        values: Iterable[Expr] = (),
        scans: Iterable[int] = (),
        person: bool = False,
    ) -> None:
        self._local = {scan for unit in units for scan in unit.scans}
        self._values = set(map(uncast, values))
        self._never_null = {side for pair in equalities for side in pair}
        self.scans, self.person = set(scans), person
        size = None
        while size != (size := len(self._values) + len(self.scans) + self.person):
            self._values.update(b for pair in equalities for a, b in (pair, pair[::-1]) if a in self)
            self.person |= any(all(value in self for value in anchor.values) for anchor in sure(party))
            if self.person:
                self._values.update(uncast(anchor.values[0]) for anchor in sure(party) if not anchor.key)
            self.scans.update(scan for unit in units if self._fixes(unit) for scan in unit.scans)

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

    def _fixes(self, unit: Unit) -> bool:
        if not all(map(self.is_identical, unit.needs)):
            return False
        # A unique key lets any number of rows be NULL.
        return (unit.per_person and self.person) or any(
            all(column in self and (not column.nullable or column in self._never_null) for column in key)
            for key in unit.keys
        )
