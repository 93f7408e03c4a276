"""The steward's policy, as it stands."""

from collections.abc import Iterator

from pgveil.console.blocks import Cell, Section, Tiles, table
from pgveil.console.snapshot import Row, Snapshot
from pgveil.console.wording import exact, moment, percent, setting

_SHOWN_VALUES = 12


def sections(snapshot: Snapshot) -> list[Section]:
    settings = snapshot.settings
    tiles = {
        "Total ε": Cell(setting(settings.total_epsilon), note="for all analysts together"),
        "δ": Cell(setting(settings.delta), note="for the whole database"),
        "Least group": Cell(f"{settings.min_group_size:,}", note="people, before noise"),
    }
    tables: list[list[Cell | str]] = [
        [row.name, _access(row), _owner(row), "\n".join(_rules(row))] for row in snapshot.tables
    ]
    analysts: list[list[Cell | str]] = [
        [
            budget.analyst,
            Cell(setting(budget.epsilon_limit), "number"),
            Cell(setting(budget.default_epsilon), "number"),
            f"Every {budget.renews}" if budget.renews else Cell("Never", "quiet"),
            budget.refresh,
            "\n".join(_terms(budget)),
        ]
        for budget in sorted(snapshot.budgets, key=lambda budget: budget.analyst)
    ]
    no_tables = "No table is declared, so analysts see none."
    analyst_columns = ["Analyst", "Budget ε", "Default ε", "Renews", "Answers refresh", "Terms"]
    return [
        Section("Policy", [Tiles(tiles)]),
        Section(
            "Declared tables", [table(["Table", "Access", "A row belongs to", "Rules"], tables, no_tables)]
        ),
        Section("Analysts", [table(analyst_columns, analysts)]),
    ]


def _access(row: Row) -> Cell:
    if row.problem:
        return Cell("Closed", "bad", note=row.problem)
    if row.is_view:
        return Cell("View", note="as private as its tables")
    return Cell("Private", "good") if row.private else Cell("Public", "warn", note="exact and free")


def _owner(row: Row) -> str:
    if not row.private:
        return ""
    if row.path:
        return str(row.path).replace(" -> ", " → ").replace(" <- ", " ← ")
    return f"The person in column {row.person}" if row.person else "A person of its own"


def _rules(row: Row) -> Iterator[str]:
    lists = {
        "Hidden": row.hidden_columns,
        "Links": row.links,
        "Ignored keys": row.ignored_keys,
        "Same person": row.same_person,
        "Ranges": [
            f"{column} {exact(low)} to {exact(high)}" for column, (low, high) in (row.ranges or {}).items()
        ],
        "Listed values": [_listed(*each) for each in (row.listed_values or {}).items()],
        "Belongs to the person": row.belongs_to_person,
        "Sensitive": [f"{column} (l = {least})" for column, least in (row.sensitive or {}).items()],
    }
    yield from (f"{label}: {', '.join(items)}" for label, items in lists.items() if items)
    if row.about_nobody:
        yield "Declared to be about nobody"
    if row.row_filter:
        yield f"Only rows where {row.row_filter}"
    if row.row_limit:
        yield f"At most {row.row_limit:,} rows for each person"
    if row.private and row.people != row.population:
        yield f"The same people as {row.people}"


def _listed(column: str, values: list[str]) -> str:
    more = f" and {len(values) - _SHOWN_VALUES:,} more" if len(values) > _SHOWN_VALUES else ""
    return f"{column} ({', '.join(values[:_SHOWN_VALUES])}{more})"


def _terms(budget: Row) -> Iterator[str]:
    flags = {
        "Suspended": budget.suspended,
        "Reserved": budget.reserved,
        "Times are rounded": budget.round_times,
    }
    yield from (flag for flag, is_set in flags.items() if is_set)
    if budget.expires:
        yield f"Expires {moment(budget.expires)}"
    if budget.max_epsilon:
        yield f"At most ε = {setting(budget.max_epsilon)} a statement"
    if budget.shares:
        yield "Shares: " + ", ".join(
            f"{kind} {percent(float(share))}" for kind, share in budget.shares.items()
        )
