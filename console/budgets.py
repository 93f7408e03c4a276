"""Budgets, and when they will run out at the pace of the last week."""

from datetime import datetime, time, timedelta
from decimal import Decimal
from math import inf

from pgveil.console.blocks import Cell, Paragraph, Section, Style, Tiles, table
from pgveil.console.snapshot import Row, Snapshot
from pgveil.console.wording import count, day, number, percent, setting
from pgveil.model.policy import LEAST_EPSILON

_DAY = timedelta(days=1)
_HORIZON_DAYS = 3650
_NEARLY_SPENT = 0.8


class Forecast:
    def __init__(self, snapshot: Snapshot) -> None:
        self._now: datetime = snapshot.settings.now
        self._since = datetime.combine(self._now.date() - 7 * _DAY, time.min, self._now.tzinfo)
        self._held = {alert.subject for alert in snapshot.active_alerts if alert.kind == "hold"}
        self._recent = {row.analyst: row for row in snapshot.spend_since(self._since)}
        (self._cheapest,) = snapshot.rhos([LEAST_EPSILON], snapshot.settings.delta)
        everyone = self._recent.values()
        first = min((row.first for row in everyone), default=self._now)
        self._cap_days = self._days(snapshot.settings, sum(row.cap_rho for row in everyone), first)

    def of_cap(self) -> Cell:
        return self._when(self._cap_days)

    def of(self, budget: Row) -> Cell:
        if budget.analyst in self._held:
            return Cell("On hold", "bad")
        if budget.suspended:
            return Cell("Suspended", "warn")
        if budget.expires and budget.expires <= self._now:
            return Cell("Expired", "warn")
        recent = self._recent.get(budget.analyst)
        own = self._days(budget, recent.rho, recent.first) if recent else self._days(budget, 0, self._now)
        # An idle analyst has no date, until the database's budget is gone.
        cap = inf if budget.reserved or (own == inf and self._cap_days) else self._cap_days
        renews_first = self._until(budget.renews_at) < own < inf
        if renews_first:
            own = inf
        if self._until(budget.expires) < min(own, cap):
            return Cell("Expires first", "quiet")
        if cap < min(own, _HORIZON_DAYS):
            return self._when(cap, ", with the database's")
        return Cell("Renews first", "quiet") if renews_first else self._when(own)

    def _days(self, account: Row, recent_rho: Decimal | int, first: datetime) -> float:
        """A pace is taken over at least a day, or a morning's work would count as going on day and night."""
        left = account.rho_limit - account.rho_spent
        if left < self._cheapest:
            return 0
        over = max(1, (self._now - max(self._since, first)) / _DAY)
        return float(left / recent_rho) * over if recent_rho else inf

    def _until(self, moment: datetime | None) -> float:
        return (moment - self._now) / _DAY if moment else inf

    def _when(self, days: float, cause: str = "") -> Cell:
        if days == 0:
            return Cell(f"Used up{cause}", "bad")
        if days > _HORIZON_DAYS:
            return Cell("No recent spend" if days == inf else "In over 10 years", "quiet")
        wait = count(round(days), "day") if days >= 1.5 else count(max(1, round(24 * days)), "hour")
        return Cell(day(self._now + days * _DAY), "warn" if days < 7 else "text", note=f"in {wait}{cause}")


def _used(account: Row) -> Cell:
    share = float(account.rho_spent / account.rho_limit)
    style: Style = "warn" if share >= _NEARLY_SPENT else "text"
    return Cell(percent(share), style, share=min(1, share))


def sections(snapshot: Snapshot) -> list[Section]:
    forecast, cap = Forecast(snapshot), snapshot.settings
    tiles = {
        "ε spent": Cell(
            number(cap.epsilon_spent), note=f"of {setting(cap.total_epsilon)}, at δ = {setting(cap.delta)}"
        ),
        "Budget used": _used(cap),
        "Runs out": forecast.of_cap(),
        "Charges": Cell(f"{snapshot.charges:,}", note=count(len(snapshot.budgets), "analyst")),
    }
    rows: list[list[Cell | str]] = [
        [
            budget.analyst,
            _used(budget),
            Cell(f"{number(budget.epsilon_spent)} of {setting(budget.epsilon_limit)}", "number"),
            Cell(number(budget.lifetime_epsilon), "number"),
            Cell(day(budget.renews_at), "time") if budget.renews_at else Cell("Never", "quiet"),
            forecast.of(budget),
        ]
        for budget in snapshot.budgets
    ]
    blocks = [
        table(
            ["Analyst", "Used", "ε spent", "Lifetime ε", "Renews", "Runs out"],
            rows,
            empty="There are no analysts yet. pgveil.create_analyst makes one.",
        ),
        Paragraph(
            "Used is the share of ρ, which adds up from one statement to the next. ε grows more slowly. "
            "Dates assume the pace of the last week.",
            "quiet",
        ),
    ]
    return [Section("The whole database", [Tiles(tiles)]), Section("Analysts' budgets", blocks)]
