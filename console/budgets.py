"""Budgets: who is blocked, and when the others will run out at the pace of the last week."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from math import inf
from operator import itemgetter
from textwrap import shorten
from urllib.parse import urlencode

from pgveil.console.blocks import Cell, Paragraph, Section, Style, Tiles, table
from pgveil.console.snapshot import Period, Row, Snapshot
from pgveil.console.wording import count, day, number, percent, period_length, sentence, setting
from pgveil.model.policy import LEAST_EPSILON
from pgveil.model.reach import period_end

_DAY = timedelta(days=1)
_HORIZON_DAYS = 3650
_NEARLY_SPENT = 0.8
_REFUSAL_DAYS = 30
_SHOWN_CHARACTERS = 110


class Forecast:
    def __init__(self, snapshot: Snapshot) -> None:
        self._now: datetime = snapshot.now
        self._since = datetime.combine(self._now.date() - 7 * _DAY, time.min, self._now.tzinfo)
        self._recent = {row.analyst: row for row in snapshot.spend_since(self._since)}
        (self._cheapest,) = snapshot.rhos([LEAST_EPSILON], snapshot.limits.delta)
        cap_left = snapshot.settings.rho_limit - snapshot.settings.rho_spent
        reserving = {budget.analyst for budget in snapshot.budgets if budget.reserved}
        others = [row for row in self._recent.values() if row.analyst not in reserving]
        months, today = snapshot.limits.budget_months, self._now.astimezone(UTC).replace(tzinfo=None)
        # The days until a new period of the data brings new budgets.
        self._period_days = (period_end(today, months) - today.date()).days if months else inf
        self._cap_days = self._days_together(cap_left, list(self._recent.values()))
        self._unreserved_days = self._days_together(cap_left - snapshot.reserved, others)

    def of_cap(self) -> Cell:
        return self._when(self._cap_days)

    def of(self, budget: Row) -> Cell:
        own, cause = min(self._own_limits(budget), key=itemgetter(0))
        # An idle analyst has no date.
        cap = inf if budget.reserved or own == inf else self._unreserved_days
        renews_first = self._until(budget.renews_at) < own < inf
        if renews_first:
            own = inf
        if self._until(budget.expires) < min(own, cap):
            return Cell("Expires first", "quiet")
        if cap < min(own, _HORIZON_DAYS):
            return self._when(cap, ", with the database's")
        return Cell("Renews first", "quiet") if renews_first else self._when(own, cause)

    def _own_limits(self, budget: Row) -> Iterator[tuple[float, str]]:
        """The days that the budget will last, and each share of it if the mix of kinds stays as it is."""
        recent = self._recent.get(budget.analyst)
        rho, first = (recent.rho, recent.first) if recent else (0, self._now)
        yield self._days(budget.rho_limit - budget.rho_spent, rho, first), ""
        for kind, share in (budget.shares or {}).items():
            if spent := budget.rho_by_kind.get(kind):
                days = self._days(budget.rho_limit * share - spent, rho * spent / budget.rho_spent, first)
                yield days, f", for {kind}"

    def _days_together(self, left: Decimal, spenders: list[Row]) -> float:
        first = min((row.first for row in spenders), default=self._now)
        return self._days(left, sum(row.cap_rho for row in spenders), first)

    def _days(self, left: Decimal, recent_rho: Decimal | int, first: datetime) -> float:
        """A pace is taken over at least a day, or a morning's work would count as going on day and night."""
        if left < self._cheapest:
            return 0
        over = max(1, (self._now - max(self._since, first)) / _DAY)
        return float(left / recent_rho) * over if recent_rho else inf

    def _until(self, moment: datetime | None) -> float:
        return (moment - self._now) / _DAY if moment else inf

    def _when(self, days: float, cause: str = "") -> Cell:
        if days == 0:
            return Cell(f"Used up{cause}", "bad")
        if self._period_days < days < inf:
            return Cell("The next period starts first", "quiet")
        if days > _HORIZON_DAYS:
            return Cell("No recent spend" if days == inf else "In over 10 years", "quiet")
        wait = count(round(days), "day") if days >= 1.5 else count(max(1, round(24 * days)), "hour")
        return Cell(day(self._now + days * _DAY), "warn" if days < 7 else "text", note=f"in {wait}{cause}")


def _block(snapshot: Snapshot, budget: Row, refusal: Row | None) -> Cell | None:
    """Why the analyst gets no new private answer, in the order in which a charge would find out."""
    alerts = {(alert.kind, alert.subject) for alert in snapshot.active_alerts}
    if ("hold", budget.analyst) in alerts:
        return Cell("On hold", "bad", note="A private read failed. See the alert, then pgveil.lift_hold.")
    if budget.suspended:
        return Cell("Suspended", "warn", note="By the steward, with pgveil.configure_analyst.")
    if budget.expires and budget.expires <= snapshot.now:
        return Cell("Expired", "warn", note=f"On {day(budget.expires)}. pgveil.configure_analyst extends it.")
    if ("rollback", "ledger") in alerts:
        return Cell("Blocked", "bad", note="The ledger has gone backwards. See the alert.")
    if block := snapshot.blocks.get(budget.analyst):
        label = "Partly blocked" if block.reason == "share" else "Blocked"
        return Cell(label, "bad", note=sentence(block.explanation))
    has_renewed = budget.renews_at and not budget.rho_spent
    if refusal and refusal.stands and not has_renewed:
        return Cell(
            "Asks too much", "warn", note="A cheaper statement would fit, but their last one did not."
        )
    return None


def _refused(analyst: str, times: int, refusal: Row | None) -> Cell:
    if not refusal:
        return Cell("")
    link = f"/events?{urlencode({'who': analyst, 'kind': 'refusal'})}"
    reason = shorten(refusal.message, _SHOWN_CHARACTERS, placeholder=" …")
    return Cell(count(times, "time"), note=f"Last on {day(refusal.at)}: {reason}", link=link)


def _used(account: Row) -> Cell:
    share = float(account.rho_spent / account.rho_limit)
    style: Style = "warn" if share >= _NEARLY_SPENT else "text"
    return Cell(percent(share), style, share=min(1, share))


def _lifetime(budget: Row, months: int | None) -> str:
    if months:
        fullest = f"{number(budget.fullest_epsilon)} in the fullest {period_length(months)}"
        return f"{fullest}, {number(budget.lifetime_epsilon)} for a whole person"
    return f"{number(budget.lifetime_epsilon)} ever" if budget.lifetime_rho > budget.rho_spent else ""


def sections(snapshot: Snapshot) -> list[Section]:
    forecast, cap = Forecast(snapshot), snapshot.settings
    since = cap.now - _REFUSAL_DAYS * _DAY
    refusals, times = snapshot.latest_refusals(since), snapshot.refusals(Period(since))
    blocks = {each.analyst: _block(snapshot, each, refusals.get(each.analyst)) for each in snapshot.budgets}
    analysts = count(len(blocks), "analyst")
    if stopped := sum(block is not None for block in blocks.values()):
        analysts += f", {stopped:,} stopped by a limit"
    reserved = (
        f"{percent(float(snapshot.reserved / cap.rho_limit))} more is reserved" if snapshot.reserved else ""
    )
    tiles = {
        "ε spent": Cell(
            number(cap.epsilon_spent), note=f"of {setting(cap.total_epsilon)}, at δ = {setting(cap.delta)}"
        ),
        "Budget used": replace(_used(cap), note=reserved),
        "Runs out": forecast.of_cap(),
        "Charges": Cell(f"{snapshot.charges:,}", note=analysts),
    }
    months = snapshot.limits.budget_months
    if months:
        unit = period_length(months)
        tiles = {
            f"ε this {unit}": tiles.pop("ε spent"),
            f"Fullest {unit}, ε": Cell(number(cap.fullest_epsilon)),
            "Whole person, ε": Cell(
                number(cap.lifetime_epsilon), note="for someone who was there throughout"
            ),
            **tiles,
        }
    rows: list[list[Cell | str]] = [
        [
            Cell(budget.analyst, link=f"/ledger?{urlencode({'who': budget.analyst})}"),
            _used(budget),
            Cell(
                f"{number(budget.epsilon_spent)} of {setting(budget.epsilon_limit)}",
                "number",
                note=_lifetime(budget, months),
            ),
            Cell(day(budget.renews_at), "time") if budget.renews_at else Cell("Never", "quiet"),
            _refused(budget.analyst, times.get(budget.analyst, 0), refusals.get(budget.analyst)),
            blocks[budget.analyst] or forecast.of(budget),
        ]
        for budget in sorted(snapshot.budgets, key=lambda budget: blocks[budget.analyst] is None)
    ]
    columns = ["Analyst", "Used", "ε spent", "Renews", f"Refused in {_REFUSAL_DAYS} days", "Runs out"]
    listed = table(columns, rows, empty="There are no analysts yet. pgveil.create_analyst makes one.")
    note = (
        "Used is the share of ρ, which adds up from one statement to the next. ε grows more slowly. "
        "It is a gauge: the guarantee is each budget's limit. Dates assume the pace of the last week."
    )
    if months:
        note += f" Each {period_length(months)} of the data has its own budgets. These are the running one's."
    return [
        Section("The whole database", [Tiles(tiles)]),
        Section("Analysts' budgets", [listed, Paragraph(note, "quiet")]),
    ]
