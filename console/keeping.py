"""Whether budgets were kept: every charge, against the limits that the events give for its moment.

It trusts none of the running totals by which pgveil enforces them.
"""

from bisect import bisect_left, bisect_right
from calendar import monthrange
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import MAX_PREC, Decimal, localcontext
from functools import cache

from pgveil.console.history import History
from pgveil.console.period_spend import PeriodSpend, Placement
from pgveil.console.snapshot import BEGINNING, END, Period, Row, Snapshot

# A change is dated by the start of its statement, and holds from its commit.
_COMMIT_LAG = timedelta(minutes=1)


@dataclass(frozen=True, slots=True)
class Terms:
    since: datetime
    epsilon: Decimal
    rho: Decimal
    months: int | None  # The limit is for each period of this length, or else for the whole person.


@dataclass(frozen=True, slots=True)
class Schedule:
    since: datetime
    months: int
    rest: timedelta

    def renewal_after(self, moment: datetime) -> datetime:
        """As in pgveil._renewal."""
        periods = (moment - self.since) // (self.months * timedelta(days=31) + self.rest)
        while self._renewal(periods + 1) <= moment:
            periods += 1
        return self._renewal(periods + 1)

    def _renewal(self, number: int) -> datetime:
        year, month = divmod(12 * self.since.year + self.since.month - 1 + number * self.months, 12)
        last_day = monthrange(year, month + 1)[1]
        return self.since.replace(year, month + 1, min(self.since.day, last_day)) + number * self.rest


@dataclass(slots=True)
class Account:
    """An analyst's budget, or the database's."""

    terms: list[Terms] = field(default_factory=list)
    schedules: list[tuple[datetime, Schedule | None]] = field(default_factory=list)  # Those yet to start.
    spent: Decimal = Decimal()  # Since the last renewal.
    by_period: PeriodSpend = field(default_factory=PeriodSpend)  # Likewise.
    widest: Decimal = Decimal()  # The largest limit under which anything was charged.
    peak: tuple[float, Terms] | None = None  # The most that was used in the period, and of what.
    breach: Row | None = None  # The period's first charge whose ceiling went past the limit.
    _schedule: Schedule | None = None
    _renews_at: datetime = END

    def charge(self, row: Row, rho: Decimal, period: Period) -> None:
        self._renew(row.at)
        if rho and (terms := self._terms(row)):
            self.widest = max(self.widest, terms.rho)
            if row.at >= period.since:
                self._judge(row, rho, terms)
        self.spent += rho
        self.by_period.add(Placement.of(row), rho)

    def _judge(self, row: Row, rho: Decimal, terms: Terms) -> None:
        share = float(self._after(row, rho, terms)) / float(terms.rho)
        if self.peak is None or share > self.peak[0]:
            self.peak = share, terms
        if self._room(row, terms) < 0:
            self.breach = self.breach or row

    def _after(self, row: Row, rho: Decimal, terms: Terms) -> Decimal:
        return (
            self.by_period.fullest(terms.months, Placement.of(row), rho) if terms.months else self.spent + rho
        )

    def _room(self, row: Row, terms: Terms) -> Decimal:
        """What is left while the charge's ceiling is reserved."""
        return terms.rho - self._after(row, row.ceiling, terms)

    def _renew(self, moment: datetime) -> None:
        """A new schedule takes over what the running period has spent."""
        while self.schedules and self.schedules[0][0] <= moment:
            since, schedule = self.schedules.pop(0)
            if self._renews_at <= since:
                self.spent, self.by_period = Decimal(), PeriodSpend()
            self._schedule = schedule
            self._renews_at = schedule.renewal_after(since) if schedule else END
        if self._schedule and self._renews_at <= moment:
            self.spent, self.by_period = Decimal(), PeriodSpend()
            self._renews_at = self._schedule.renewal_after(moment)

    def _terms(self, row: Row) -> Terms | None:
        def around(lag: timedelta) -> list[Terms]:
            first = bisect_left(self.terms, row.at - lag, key=lambda terms: terms.since)
            last = bisect_right(self.terms, row.at + lag, key=lambda terms: terms.since)
            return self.terms[max(0, first - 1) : last]

        if not (held := around(timedelta())):
            return None
        if self._room(row, held[-1]) >= 0:
            return held[-1]
        # No limit was checked for spend that the steward entered, so none can have been a moment out of date.
        return max(held if row.is_recorded else around(_COMMIT_LAG), key=lambda terms: self._room(row, terms))


@dataclass(frozen=True, slots=True)
class Keeping:
    database: Account
    analysts: dict[str, Account]  # Those who were charged in the period.
    charged: Period | None  # From the period's first charge to its last.


def check(snapshot: Snapshot, history: History, period: Period) -> Keeping:
    database, analysts = _accounts(snapshot, history)
    times: list[datetime] = []
    with localcontext(prec=MAX_PREC):
        for row in snapshot.costs(period.until):
            database.charge(row, row.cap_rho, period)
            analysts[row.analyst].charge(row, row.rho, period)
            if row.at >= period.since:
                times[1:] = [row.at]
    charged = Period(min(times), max(times) + timedelta.resolution) if times else None
    return Keeping(database, {name: own for name, own in sorted(analysts.items()) if own.peak}, charged)


def _accounts(snapshot: Snapshot, history: History) -> tuple[Account, defaultdict[str, Account]]:
    @cache
    def rho(epsilon: Decimal, delta: Decimal) -> Decimal:
        return snapshot.rhos([Decimal(epsilon)], Decimal(delta))[0]

    first = next((each.before.fields for each in history.revisions if each.topic == "settings"), None)
    first = first or snapshot.limits._asdict()
    cap, delta, months = first["total_epsilon"], first["delta"], first.get("budget_months")
    database = Account([Terms(BEGINNING, cap, rho(cap, delta), months)])
    analysts: defaultdict[str, Account] = defaultdict(Account)
    renews: dict[str, str | None] = {}
    for revision in history.revisions:
        fields, at = revision.after.fields, revision.at
        if revision.topic == "settings":
            cap, delta, months = fields["total_epsilon"], fields["delta"], fields.get("budget_months")
            database.terms.append(Terms(at, cap, rho(cap, delta), months))
            for account in analysts.values():
                epsilon = account.terms[-1].epsilon
                account.terms.append(Terms(at, epsilon, rho(epsilon, delta), months))
        elif revision.topic == "analyst" and fields.get("epsilon_limit"):
            account, epsilon = analysts[revision.name], fields["epsilon_limit"]
            account.terms.append(Terms(at, epsilon, rho(epsilon, delta), months))
            if (every := fields["renews"]) != renews.get(revision.name):
                renews[revision.name] = every
                account.schedules.append((at, every and Schedule(at, *snapshot.interval(every))))
    return database, analysts
