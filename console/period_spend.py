"""What each period of the data has spent, worked out from the ledger's rows as pgveil._spans does."""

from collections import defaultdict
from datetime import UTC, date, timedelta
from decimal import Decimal
from typing import NamedTuple

from pgveil.console.snapshot import Row

_NEVER = 12 * 10_000  # Months are numbered from the year 0, which stands for no beginning.


class Placement(NamedTuple):
    first: int
    end: int  # Not included.
    weight: int
    charges_all: bool

    @staticmethod
    def of(row: Row) -> "Placement":
        """A charge from a time without budget periods may have read anything that was there."""
        if row.weight is None:
            return Placement(0, _month(row.at.astimezone(UTC).date() + timedelta(days=1)) + 1, 4, True)
        return Placement(_month(row.first_day), _month(row.end_day), row.weight, row.charges_all is not False)

    def times(self, period: int, months: int) -> int:
        """How many times its ρ the period with this first month pays."""
        if not (self.first < period + months and period < self.end):
            return int(self.charges_all)
        return self.weight if self.first // months == (self.end - 1) // months else 4


EVERYWHERE = Placement(0, 0, 1, True)


def _month(day: date | None) -> int:
    return 12 * day.year + day.month - 1 if day else 0


class PeriodSpend:
    def __init__(self) -> None:
        self._spent = defaultdict[Placement, Decimal](Decimal)

    def add(self, placement: Placement, rho: Decimal) -> None:
        self._spent[placement] += rho

    def fullest(self, months: int, charge: Placement = EVERYWHERE, rho: Decimal = Decimal()) -> Decimal:
        """Of the periods that a charge falls on, once it has been made."""
        starts = {each.first // months * months for each in (*self._spent, charge)} | {_NEVER}
        return max(
            (
                rho * times + sum(spent * each.times(period, months) for each, spent in self._spent.items())
                for period in starts
                if (times := charge.times(period, months))
            ),
            default=Decimal(),
        )
