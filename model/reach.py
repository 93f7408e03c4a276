"""The periods of the data that a statement reads, and so is charged to."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta


@dataclass(frozen=True, slots=True)
class Reach:
    """The default is that of a statement which reads no timed rows, and costs nothing."""

    since: date = date.max  # In UTC. The least and greatest dates stand for no limit.
    until: date = date.min  # Not included.
    replaces: bool = False  # Removing a person's period may change their result, and not just remove it.
    charges_all: bool = False  # It can take in people who have no rows in those periods.

    @property
    def is_timed(self) -> bool:
        return self.since < self.until

    def __or__(self, other: "Reach") -> "Reach":
        return Reach(
            min(self.since, other.since),
            max(self.until, other.until),
            self.replaces or other.replaces,
            self.charges_all or other.charges_all,
        )

    def covers(self, other: "Reach") -> bool:
        return self | other == self


def period_start(day: date, months: int) -> date:
    return date(day.year, (day.month - 1) // months * months + 1, 1)


def period_end(until: datetime, months: int) -> date:
    """The first edge of a period that is not before it."""
    with suppress(OverflowError):
        return period_start(
            period_start((until - timedelta.resolution).date(), months) + timedelta(days=31 * months), months
        )
    return date.max
