"""Alerts, by weight."""

from collections.abc import Iterable
from urllib.parse import urlencode

from pgveil.console.blocks import Block, Cell, Paragraph, Section, table
from pgveil.console.snapshot import Period, Row, Snapshot
from pgveil.console.wording import moment, sentence

# The weightiest first: doubts about the guarantee, then what stops people's work, then warnings.
ALERT_KINDS = {
    "ledger_check": "Ledger damaged",
    "rollback": "Ledger went backwards",
    "noise_drift": "Noise drift",
    "hold": "Analyst on hold",
    "closed": "Table closed",
    "cap": "Database budget nearly spent",
    "blocked": "Analyst blocked",
    "refusals": "Run of refusals",
    "fast_spending": "Fast spending",
    "budget": "Budget nearly spent",
}
_WARNINGS = ("refusals", "fast_spending", "budget")
_MOST_ROWS = 200


def _newest(rows: list[Row], source: str) -> list[Block]:
    if len(rows) < _MOST_ROWS or rows[0].total == _MOST_ROWS:
        return []
    return [
        Paragraph(f"These are the newest {_MOST_ROWS} of {rows[0].total:,}. All are in {source}.", "quiet")
    ]


def _by_weight(alerts: Iterable[Row]) -> list[Row]:
    return sorted(alerts, key=lambda alert: list(ALERT_KINDS).index(alert.kind))


def _link(snapshot: Snapshot, alert: Row) -> str:
    """Where to look into it."""
    match alert.kind:
        case "ledger_check" if alert.active and snapshot.fault:
            return f"/ledger/{snapshot.fault.first_bad_id}"
        case "ledger_check":
            return "/ledger/check"
        case "rollback":
            return "/events?kind=rollback"
        case "hold":
            return f"/events?{urlencode({'who': alert.subject, 'kind': 'incident'})}"
        case "blocked" | "refusals":
            return f"/events?{urlencode({'who': alert.subject, 'kind': 'refusal'})}"
        case "fast_spending" | "budget":
            return f"/ledger?{urlencode({'who': alert.subject})}"
    return "/alerts"


def headlines(snapshot: Snapshot) -> list[Cell]:
    """Every active alert, with its message as the note."""
    return [
        Cell(
            ALERT_KINDS[alert.kind],
            "warn" if alert.kind in _WARNINGS else "bad",
            note=sentence(alert.message),
            link=_link(snapshot, alert),
        )
        for alert in _by_weight(snapshot.active_alerts)
    ]


def alerts(snapshot: Snapshot, period: Period) -> Section:
    found = snapshot.alerts(period, _MOST_ROWS)
    cleared = [alert for alert in found if not alert.active]
    rows: list[list[Cell | str]] = [
        [
            Cell(ALERT_KINDS[alert.kind], link=_link(snapshot, alert)),
            sentence(alert.message),
            Cell(moment(alert.raised_at), "time"),
            Cell("Active", "bad") if alert.active else Cell(moment(alert.cleared_at), "time"),
        ]
        for alert in _by_weight(alert for alert in found if alert.active) + cleared
    ]
    listed = table(["Alert", "What happened", "Raised", "Cleared"], rows, "No alert was raised.")
    return Section("Alerts", [listed, *_newest(cleared, "pgveil.alerts")])
