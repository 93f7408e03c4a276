"""The steward's policy: the settings, the tables and the analysts."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from pgveil.console.blocks import Cell, Section, Tiles, table
from pgveil.console.snapshot import Limits, Row, Snapshot
from pgveil.console.wording import exact, moment, percent, period_length, setting

_SHOWN_VALUES = 12


def sections(snapshot: Snapshot) -> list[Section]:
    return [
        Section("Policy", [tiles(snapshot.limits)]),
        table_section(snapshot.tables, {}),
        analyst_section(snapshot.budgets, {}),
    ]


def tiles(limits: Limits) -> Tiles:
    each = f", for each {period_length(limits.budget_months)} of the data" if limits.budget_months else ""
    return Tiles(
        {
            "Total ε": Cell(setting(limits.total_epsilon), note=f"for all analysts together{each}"),
            "δ": Cell(setting(limits.delta), note="for the whole database"),
            "Least group, k": Cell(f"{limits.min_group_size:,}", note="people, before noise"),
        }
    )


def table_section(tables: Sequence[Row], remarks: Mapping[str, str]) -> Section:
    rows: list[list[Cell | str]] = [
        [Cell(row.name, note=remarks.get(row.name, "")), _access(row), _owner(row), "\n".join(_rules(row))]
        for row in tables
    ]
    columns = ["Table", "Access", "A row belongs to", "Rules"]
    return Section("Declared tables", [table(columns, rows, "No table is declared, so analysts see none.")])


def analyst_section(budgets: Sequence[Row], remarks: Mapping[str, str]) -> Section:
    rows: list[list[Cell | str]] = [
        [
            Cell(budget.analyst, note=remarks.get(budget.analyst, "")),
            Cell(setting(budget.epsilon_limit), "number"),
            Cell(setting(budget.default_epsilon), "number"),
            f"Every {budget.renews}" if budget.renews else Cell("Never", "quiet"),
            budget.refresh,
            "\n".join(_terms(budget)),
        ]
        for budget in sorted(budgets, key=lambda budget: budget.analyst)
    ]
    columns = ["Analyst", "Budget ε", "Ceiling ε", "Renews", "Answers refresh", "Terms"]
    return Section("Analysts", [table(columns, rows)])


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
    if row.allow_rebuilds:
        yield "Stays public when it is rebuilt"
    if row.row_filter:
        yield f"Only rows where {row.row_filter}"
    if row.time_column:
        yield f"Column {row.time_column} says when a row happened"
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
    if budget.target_error == "off":
        yield "Each statement spends its whole ceiling"
    elif budget.target_error:
        yield f"Aims for a margin of {exact(100 * Decimal(budget.target_error))}%"
    if budget.max_epsilon:
        yield f"At most ε = {setting(budget.max_epsilon)} a statement"
    if budget.shares:
        yield "Shares: " + ", ".join(
            f"{kind} {percent(float(share))}" for kind, share in budget.shares.items() if share
        )
