"""The report of a period, for someone who was not there."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from pgveil.console import (
    audit,
    chain,
    keeping,
    loss,
    past_policy,
    publications,
    refusals,
    regulations,
    spending,
    summary,
)
from pgveil.console.blocks import Section
from pgveil.console.history import History
from pgveil.console.snapshot import BEGINNING, END, Period, Snapshot
from pgveil.console.wording import day, moment, rounded_up
from pgveil.model.errors import SetupError


@dataclass(frozen=True, slots=True)
class Report:
    title: str
    subtitle: str
    sections: list[Section]
    problem: str | None  # With the ledger.


def compose(today: Snapshot, period: Period) -> Report:
    if period.since > today.now:
        raise SetupError(f"the period has not begun: today is {day(today.now)}, in UTC")
    check, history = today.verify(), History(today.policy_events())
    kept = keeping.check(today, history, period)
    snapshot = today.under(past_policy.limits(today, history, period)[-1])
    while_charged = past_policy.limits(today, history, kept.charged) if kept.charged else [snapshot.limits]
    so_far = snapshot.total(Period(until=period.until))
    spent = summary.against_the_cap(snapshot, period, kept)
    rho, epsilon = _promise(snapshot, max(kept.database.widest, spent))
    sections = [
        summary.opening(snapshot, period, kept, check, epsilon),
        summary.terms(),
        summary.figures(snapshot, period, check, spent),
        summary.budgets(kept, check),
        summary.guarantee(snapshot, epsilon, [each.min_group_size for each in while_charged]),
        loss.household(snapshot, so_far.rho, so_far.delta, max(rho, so_far.rho)),
        loss.heat_map(snapshot, so_far.rho, so_far.delta),
        *spending.sections(snapshot, period),
        refusals.section(snapshot, period),
        audit.alerts(snapshot, period),
        chain.check_section(check),
        publications.section(snapshot, period),
        *past_policy.sections(today, history, period, kept.charged),
        *past_policy.change_sections(today, history, period),
        regulations.section(),
    ]
    title = f"Privacy report for {snapshot.database}" + ("" if check.ok else ": Damaged")
    return Report(title, _subtitle(snapshot, period), sections, check.problem)


def _promise(snapshot: Snapshot, widest: Decimal) -> tuple[Decimal, Decimal]:
    """The ρ and ε that bound all answers so far: the cap, unless more was once allowed or has been spent."""
    cap = snapshot.limits.total_epsilon
    (rho,) = snapshot.rhos([cap], snapshot.limits.delta)
    return (rho, cap) if widest <= rho else (widest, rounded_up(snapshot.epsilons([widest])[0]))


def _subtitle(snapshot: Snapshot, period: Period) -> str:
    start = "From the beginning" if period.since == BEGINNING else day(period.since)
    end = day(snapshot.now if period.until == END else period.until - timedelta.resolution)
    unfinished = " (not ended)" if period.until > snapshot.now else ""
    return f"{start} to {end}{unfinished}. Made at {moment(snapshot.now)}. Times are UTC."
