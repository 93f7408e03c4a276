"""The report of a period, for someone who was not there."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from pgveil.console import audit, chain, loss, policy, publications, regulations, spending
from pgveil.console.blocks import Cell, Paragraph, Section, Tiles
from pgveil.console.snapshot import BEGINNING, END, Period, Row, Snapshot
from pgveil.console.wording import day, moment, number, percent, setting


@dataclass(frozen=True, slots=True)
class Report:
    title: str
    subtitle: str
    sections: list[Section]
    problem: str | None  # With the ledger.


def compose(snapshot: Snapshot, period: Period) -> Report:
    settings, check = snapshot.settings, snapshot.verify()
    within, so_far = snapshot.total(period), snapshot.total(Period(until=period.until))
    epsilon_within, epsilon = snapshot.epsilons([within.rho, so_far.rho])
    tiles = {
        "Total ε": Cell(
            number(epsilon),
            note=f"at δ = {setting(settings.delta)}, from the first charge to the period's end",
        ),
        "In this period": Cell(number(epsilon_within), note="ε of its charges, taken alone"),
        "Charges": Cell(
            f"{within.charges:,}", note=f"and {sum(snapshot.refusals(period).values()):,} refused"
        ),
        "Ledger": Cell("Intact", "good") if check.ok else Cell("Damaged", "bad", note=check.problem),
    }
    sections = [
        Section("Summary", [Tiles(tiles), Paragraph(_against_the_cap(settings, so_far))]),
        _guarantee(settings, epsilon),
        loss.household(snapshot, so_far.rho, so_far.delta),
        loss.heat_map(snapshot, so_far.rho, so_far.delta),
        *spending.sections(snapshot, period),
        audit.alerts(snapshot, period),
        chain.check_section(check),
        publications.section(snapshot, period),
        *policy.sections(snapshot),
        audit.policy_changes(snapshot, period),
        regulations.section(),
    ]
    start = "From the beginning" if period.since == BEGINNING else day(period.since)
    end = day(settings.now if period.until == END else period.until - timedelta.resolution)
    subtitle = (
        f"{start} to {end}. Made at {moment(settings.now)}. The policy is shown as it stood then. Times are "
        "UTC."
    )
    return Report(f"Privacy report for {settings.database}", subtitle, sections, check.problem)


def _against_the_cap(settings: Row, so_far: Row) -> str:
    return (
        "By the period's end, all analysts together had used "
        f"{percent(float(so_far.rho / settings.rho_limit))} of the database's budget of ε = "
        f"{setting(settings.total_epsilon)}. The ledger adds up a cost called ρ, which came to "
        f"{number(so_far.rho)}, and ε is worked out from that. So the ε of periods, analysts or tables does "
        "not add up to the total."
    )


def _guarantee(settings: Row, epsilon: Decimal) -> Section:
    paragraphs = [
        "Analysts never see rows of a private table. They get counts, sums and other aggregates about many "
        "people, with random noise added. Each answer is paid for from a budget before the data is read, "
        f"and a group of fewer than {settings.min_group_size:,} people is never shown.",
        "Take any one person, and imagine the database without any of their rows. Whatever analysts saw, "
        "even if they pool it all, they could also have seen then. The number ε limits the factor by which "
        "that person's data can make it more or less likely, apart from a tiny chance δ. With ε = "
        f"{number(epsilon)} and δ = {setting(settings.delta)}, that factor can be {loss.odds(epsilon)}. This "
        "is differential privacy. It is a bound on the worst case, and holds whatever else analysts know. "
        "The smaller ε is, the stronger the promise.",
        "It trusts the steward, the database and the proxy's host. It does not cover public tables, "
        "published copies, access that bypasses pgveil, a person who is recorded under two identities, or "
        "what response times may reveal. Facts about a whole population are meant to be learned.",
    ]
    return Section("The guarantee", [Paragraph(text) for text in paragraphs])
