"""The ledger's hash chain: its check, one row of it, and a hash that was saved."""

import re

from pgveil.console import records
from pgveil.console.blocks import Facts, Paragraph, Section, Steps, Verdict
from pgveil.console.snapshot import Row, Snapshot
from pgveil.console.wording import count, moment

_LEAST_HASH_DIGITS = 20  # Longer than any row's number.
_HASH = re.compile(rf"[0-9a-f]{{{_LEAST_HASH_DIGITS},64}}")

_KEEP_THE_HASH = (
    "Each row of the ledger has a hash: a fingerprint of that row and of all rows before it. Keep this one, "
    "of the last row, outside the database. If the ledger is later cut short or rewritten, the console's "
    "Ledger page will no longer find it."
)
_STEPS = (
    "Keep the evidence: dump schema pgveil with pg_dump before anything is changed.",
    "Compare the row with a backup or an earlier CSV. Look up the hash from the last good report, to see "
    "how far the ledger is as it was.",
    "Find out who did it. It takes the owner of schema pgveil, a superuser or a fault in storage, so read "
    "the database's log and change those passwords.",
    "Have the owner put the row back exactly as it was. The next check then passes, and clears the alert.",
    "If that cannot be done, the check keeps failing. Enter any spend that was lost with "
    "pgveil.record_spend, and tell your auditor.",
)
_REMEDY = (Paragraph("What the steward should do:"), Steps(_STEPS))


def check_section(check: Row) -> Section:
    if not check.ok:
        link = Paragraph(f"See row {check.first_bad_id}", link=f"/ledger/{check.first_bad_id}")
        return Section("Ledger check", [_damage(check), link, *_REMEDY])
    verdict = Paragraph(
        f"The ledger is intact: {count(check.charges, 'row')}, in one unbroken chain.", "good"
    )
    head = [Paragraph(_KEEP_THE_HASH), Paragraph(check.head, "code")] if check.head else []
    return Section("Ledger check", [verdict, *head])


def _damage(check: Row) -> Verdict:
    detail = "That is the first fault. From there on, the ledger proves nothing."
    return Verdict(f"The ledger failed its check: {check.problem}.", "bad", detail)


def row_sections(snapshot: Snapshot, number: int) -> list[Section]:
    found = records.ledger_row(snapshot, number)
    facts = Facts(records.particulars(found)) if found else Paragraph("The ledger has no such row.", "quiet")
    section = Section(f"Row {number}", [facts])
    if snapshot.fault is None or snapshot.fault.first_bad_id != number:
        return [section]
    return [Section("Ledger check", [_damage(snapshot.fault), *_REMEDY]), section]


def as_hash(text: str) -> str | None:
    """As it is copied from a report, where it may be broken in two, or from psql."""
    digits = "".join(text.lower().split()).removeprefix("\\x")
    return digits if _HASH.fullmatch(digits) else None


def hash_section(snapshot: Snapshot, digits: str, check: Row) -> Section:
    """A stored hash is only text, so it vouches for nothing unless the chain holds as far as its row."""
    found = records.hashed_row(snapshot, digits)
    if found is None:
        verdict = Verdict(
            "No row of the ledger has this hash.",
            "bad",
            "Check that it was copied whole, from a report of this database. If so, the ledger has since "
            "been rewritten, cut short or restored from a backup. Compare it with a backup of that time, "
            "and enter the spend that is missing with pgveil.record_spend.",
        )
        return Section("A saved hash", [verdict, Paragraph(digits, "code")])
    if check.ok or found.id < check.first_bad_id:
        detail = f"It is from {moment(found.at)}. Nothing up to that row has changed since the hash was made."
        verdict = Verdict(f"Row {found.id} has this hash, and the chain holds up to it.", "good", detail)
    else:
        detail = "So the ledger is no longer as it was when the hash was saved."
        verdict = Verdict(f"Row {found.id} has this hash, but {check.problem}.", "bad", detail)
    link = Paragraph(f"See row {found.id}", link=f"/ledger/{found.id}")
    return Section("A saved hash", [verdict, Paragraph(found.hash, "code"), link])
