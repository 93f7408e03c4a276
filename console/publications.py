"""Published copies: what each holds, and how it was made."""

from typing import Any

from pgveil.console.blocks import Cell, Facts, Paragraph, Section
from pgveil.console.snapshot import Period, Row, Snapshot
from pgveil.console.wording import count, day, exact

_MEANING = (
    "A published copy has rows, with some columns blurred: an age may become a band of ages. Rows that look "
    "the same in those columns form a class, and every class has at least k people. Rows that fit no class "
    "are left out. Detail lost is the normalised certainty penalty (NCP): 0% if nothing is blurred, and 100% "
    "if nothing can be told apart."
)
_WARNING = (
    "A copy is k-anonymous, not differentially private. It is outside every ε, and analysts can read it only "
    "if the steward exposes it."
)


def section(snapshot: Snapshot, period: Period) -> Section:
    copies = snapshot.publications(period)
    if not copies:
        return Section("Published copies", [Paragraph("No copy was published.", "quiet")])
    return Section("Published copies", [Paragraph(_MEANING), Paragraph(_WARNING), *map(_facts, copies)])


def _facts(copy: Row) -> Facts:
    result = (
        f"{count(copy.rows, 'row')} in {copy.classes:,} class{'' if copy.classes == 1 else 'es'}. "
        f"{count(copy.suppressed, 'row')} left out, and {copy.ncp:.1%} of the detail lost (NCP)."
    )
    fate = "Not exposed to analysts" if copy.is_kept else "Dropped"
    return Facts(
        {
            "Copy": Cell(
                copy.copy, note=f"of {copy.source}, published on {day(copy.at)} by {copy.published_by}"
            ),
            "Columns": Cell("\n".join(_columns(copy.specification))),
            "Rules": Cell("\n".join(_rules(copy))),
            "Result": Cell(result),
            "Today": Cell("Exposed to analysts", "warn") if copy.is_exposed else Cell(fate),
        }
    )


def _columns(specification: dict[str, Any]) -> list[str]:
    blurred = specification.get("quasi_identifiers", {})
    unchanged = filter(None, [specification.get("sensitive"), *specification.get("keep", [])])
    return [f"{name}: {_blurring(rule)}" for name, rule in blurred.items()] + [
        f"{name}: unchanged" for name in unchanged
    ]


def _blurring(rule: dict[str, Any]) -> str:
    match rule:
        case {"hierarchy": file}:
            return f"blurred by the hierarchy in {file}"
        case {"widths": widths}:
            return f"in bands of {' or '.join(map(exact, widths))}"
        case {"prefix": lengths}:
            return f"cut to its first {' or '.join(map(str, lengths))} characters"
    return "blurred as needed"


def _rules(copy: Row) -> list[str]:
    sensitive = copy.specification.get("sensitive")
    rules = [f"At least k = {copy.k:,} people in a class"]
    if copy.l:
        rules.append(f"At least l = {copy.l:,} different values of {sensitive} in a class")
    if copy.t is not None:
        rules.append(f"A class's mix of {sensitive} is within t = {exact(copy.t)} of everyone's")
    rules.append(
        "Each class is blurred on its own" if copy.method == "local" else "All rows are blurred alike"
    )
    return rules
