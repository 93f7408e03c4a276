"""What an auditor asks for: alerts, changes of policy, the ledger check and published copies."""

from pgveil.console.blocks import Block, Cell, Paragraph, Section, table
from pgveil.console.snapshot import Period, Row, Snapshot
from pgveil.console.wording import count, day, moment, setting

ALERT_KINDS = {
    "budget": "Budget nearly spent",
    "cap": "Database budget nearly spent",
    "fast_spending": "Fast spending",
    "refusals": "Run of refusals",
    "hold": "Analyst on hold",
    "noise_drift": "Noise drift",
    "rollback": "Ledger went backwards",
}
_MOST_ROWS = 200


def _newest(rows: list[Row], source: str) -> list[Block]:
    if len(rows) < _MOST_ROWS or rows[0].total == _MOST_ROWS:
        return []
    return [Paragraph(f"These are {_MOST_ROWS} of {rows[0].total:,}. All are in {source}.", "quiet")]


def alerts(snapshot: Snapshot, period: Period) -> Section:
    found = snapshot.alerts(period, _MOST_ROWS)
    rows: list[list[Cell | str]] = [
        [
            ALERT_KINDS[alert.kind],
            alert.message,
            Cell(moment(alert.raised_at), "time"),
            Cell("Active", "bad") if alert.active else Cell(moment(alert.cleared_at), "time"),
        ]
        for alert in found
    ]
    listed = table(["Alert", "What happened", "Raised", "Cleared"], rows, "No alert was raised.")
    return Section("Alerts", [listed, *_newest(found, "pgveil.alerts")])


def policy_changes(snapshot: Snapshot, period: Period) -> Section:
    found = snapshot.policy_changes(period, _MOST_ROWS)
    rows: list[list[Cell | str]] = [[Cell(moment(row.at), "time"), row.actor, row.message] for row in found]
    return Section(
        "Changes of policy", [table(["When", "Who", "What"], rows), *_newest(found, "pgveil.events")]
    )


def ledger_check(check: Row) -> Section:
    verdict = (
        Paragraph(f"The ledger is intact: {count(check.charges, 'charge')}, in one unbroken chain.", "good")
        if check.ok
        else Paragraph(f"The ledger failed its check: {check.problem}.", "bad")
    )
    if not check.head:
        return Section("Ledger check", [verdict])
    advice = (
        "Each row's hash covers all rows before it. Keep this one outside the database: if the ledger is "
        "later cut short or rewritten, it will no longer have a row with this hash. The hash of its last "
        "row:"
    )
    return Section("Ledger check", [verdict, Paragraph(advice), Paragraph(check.head, "code")])


def publications(snapshot: Snapshot, period: Period) -> Section:
    rows: list[list[Cell | str]] = [
        [
            Cell(copy.copy, note=f"of {copy.source}"),
            Cell(day(copy.at), "time", note=f"by {copy.published_by}"),
            Cell(_protection(copy), note=copy.method),
            Cell(f"{copy.rows:,}", "number", note=f"{copy.suppressed:,} suppressed"),
            Cell(f"{copy.ncp:.4f}", "number"),
            Cell("Exposed", "warn") if copy.is_exposed else "Not exposed" if copy.is_kept else "Dropped",
        ]
        for copy in snapshot.publications(period)
    ]
    warning = (
        "A published copy is k-anonymous, not differentially private. It is outside the (ε, δ) above, "
        "and analysts can read it only if the steward exposes it."
    )
    columns = ["Copy", "Published", "Protection", "Rows", "Detail lost (NCP)", "Now"]
    return Section("Published copies", [Paragraph(warning), table(columns, rows, "No copy was published.")])


def _protection(copy: Row) -> str:
    return ", ".join(f"{name} = {setting(getattr(copy, name))}" for name in "klt" if getattr(copy, name))
