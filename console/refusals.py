"""Who was refused in a period, and why."""

from pgveil.console.blocks import Cell, Paragraph, Section, table
from pgveil.console.snapshot import Period, Snapshot
from pgveil.console.wording import day, sentence

_REASONS = {
    "53400": "Not enough budget",
    "42501": "Not allowed",
    "42703": "Asked for a hidden column",
    "42P01": "Asked for a table that is not open to analysts",
    "0A000": "Cannot be answered privately",
    "54000": "Too large",
    "54001": "Too complex",
    None: "Too many at once to record why",
}
_SHOWN_MESSAGES = 3
_SHOWN_CHARACTERS = 200


def section(snapshot: Snapshot, period: Period) -> Section:
    rows: list[list[Cell | str]] = [
        [
            row.actor,
            Cell(
                _REASONS.get(row.sqlstate, "Another reason"),
                note=_examples(row.messages) if row.sqlstate else "",
            ),
            Cell(f"{row.times:,}", "number"),
            Cell(day(row.last), "time"),
        ]
        for row in snapshot.refusal_reasons(period)
    ]
    listed = table(["Analyst", "Why", "Times", "Last"], rows, "No statement was refused.")
    note = (
        "A refused statement gets an error and no data. Most are everyday mistakes, or a budget at its end. "
        "Repeated attempts on hidden columns, or on single people, are worth a question to the analyst."
    )
    return Section("Refusals", [Paragraph(note), listed] if rows else [listed])


def _examples(messages: list[str]) -> str:
    lines = [
        f"{message[:_SHOWN_CHARACTERS]} …" if len(message) > _SHOWN_CHARACTERS else message
        for message in messages[:_SHOWN_MESSAGES]
    ]
    more = [f"And {len(messages) - _SHOWN_MESSAGES:,} more."] if len(messages) > _SHOWN_MESSAGES else []
    return "\n".join([*map(sentence, lines), *more])
