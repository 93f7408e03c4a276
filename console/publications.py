"""Published copies: what each holds, and how it was made."""

from typing import Any

from pgveil.console.blocks import Block, Cell, Paragraph, Section, table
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
    rows: list[list[Cell | str]] = [
        [
            Cell(copy.copy, note=f"of {copy.source}\npublished {day(copy.at)} by {copy.published_by}"),
            "\n".join(_columns(copy.specification)),
            "\n".join(_rules(copy)),
            Cell(count(copy.rows, "row"), note=_classes(copy)),
            Cell("Exposed", "warn") if copy.is_exposed else "Not exposed" if copy.is_kept else "Dropped",
        ]
        for copy in snapshot.publications(period)
    ]
    blocks: list[Block] = [Paragraph(_MEANING), Paragraph(_WARNING)] if rows else []
    blocks.append(table(["Copy", "Columns", "Rules", "Result", "Today"], rows, "No copy was published."))
    return Section("Published copies", blocks)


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


def _classes(copy: Row) -> str:
    classes = f"in {copy.classes:,} class{'' if copy.classes == 1 else 'es'}"
    return f"{classes}\n{copy.suppressed:,} left out\n{copy.ncp:.1%} of detail lost"
