"""The policy of a period, as it was then."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from pgveil.console import changes, policy
from pgveil.console.blocks import Paragraph, Section
from pgveil.console.history import Fields, History, State
from pgveil.console.snapshot import Limits, Period, Row, Snapshot
from pgveil.console.wording import listing


@dataclass(frozen=True, slots=True)
class _Table:
    """What `policy` needs of a row of pgveil.tables."""

    name: str
    private: bool
    is_view: bool
    problem: str | None
    person: str | None
    path: str | None
    population: str
    people: str
    hidden_columns: list[str]
    links: list[str]
    ignored_keys: list[str]
    same_person: list[str]
    ranges: dict[str, Any]
    listed_values: dict[str, Any]
    belongs_to_person: list[str]
    sensitive: dict[str, Any]
    about_nobody: bool
    allow_rebuilds: bool
    row_filter: str | None
    row_limit: int | None
    time_column: str | None


@dataclass(frozen=True, slots=True)
class _Analyst:
    """What `policy` needs of a row of pgveil.budgets."""

    analyst: str
    epsilon_limit: Decimal
    default_epsilon: Decimal
    max_epsilon: Decimal | None
    target_error: str | None
    renews: str | None
    refresh: str
    suspended: bool
    reserved: bool
    round_times: bool
    shares: Fields | None
    expires: datetime | None


def limits(snapshot: Snapshot, history: History, period: Period) -> list[Limits]:
    """The settings that held in the period. The last is that at its end."""
    states = history.held("settings", period).get("")
    if not states:
        return [snapshot.limits]
    return [
        Limits(
            each.fields["min_group_size"],
            Decimal(each.fields["total_epsilon"]),
            Decimal(each.fields["delta"]),
            each.fields.get("budget_months"),
        )
        for each in states
    ]


def sections(snapshot: Snapshot, history: History, period: Period, charged: Period | None) -> list[Section]:
    """`charged` runs from the period's first charge to its last."""
    tables = _Tables(snapshot, history, period, charged)
    analysts = history.held("analyst", period)
    closed = {name: "Account closed in this period" for name, own in analysts.items() if not own[-1].fields}
    intro = (
        "This is the policy at the period's end, with every table and analyst that it had at any time in the "
        "period. A table that is not listed did not exist for analysts."
    )
    return [
        Section(
            "The period's policy", [Paragraph(intro), policy.tiles(limits(snapshot, history, period)[-1])]
        ),
        policy.table_section(list(tables.rows()), tables.remarks()),
        policy.analyst_section([_analyst(_last(own).fields) for own in analysts.values()], closed),
    ]


def change_sections(snapshot: Snapshot, history: History, period: Period) -> list[Section]:
    within = changes.section(
        "Changes of policy in the period", history.within(period), "Nothing was changed."
    )
    today = {history.declared_name(row.name) for row in snapshot.tables}
    recorded = history.held("table", Period())
    lost = [
        name for name, own in recorded.items() if own[-1].fields and not own[-1].absence and name not in today
    ]
    more = [f"Dropped or renamed, at a time that is not recorded: {listing(lost, most=40)}."] if lost else []
    if period.until > snapshot.now and not more:
        return [within]
    since = history.within(Period(period.until))
    return [within, changes.section("Changes of policy since", since, "The policy is the same today.", more)]


def _last(states: list[State]) -> State:
    return next(state for state in reversed(states) if state.fields)


def _analyst(fields: Fields) -> _Analyst:
    expires = fields["expires"] and datetime.fromisoformat(fields["expires"])
    same = _Analyst.__annotations__.keys() - {"analyst", "expires"}
    terms: Fields = {name: fields.get(name) for name in same}  # An older release had fewer.
    return _Analyst(analyst=fields["name"], expires=expires, **terms)


def _marks(state: State, mark: str) -> dict[str, Any]:
    return {name: column[mark] for name, column in state.columns.items() if column.get(mark)}


class _Tables:
    def __init__(self, snapshot: Snapshot, history: History, period: Period, charged: Period | None) -> None:
        self._held = history.held("table", period)
        self._while_charged = history.held("table", charged) if charged else {}
        self._states = {name: _last(own) for name, own in self._held.items() if not name.isdigit()}
        self._recorded_today = {name: own[-1] for name, own in history.held("table", Period()).items()}
        self._today: Mapping[str, Row] = {history.declared_name(row.name): row for row in snapshot.tables}
        self._foreign_keys = snapshot.foreign_keys()
        self._closed = snapshot.closed_tables(period.until)
        self._has_ended = period.until <= snapshot.now

    def rows(self) -> Iterator[Row]:
        """While the period lasts, its end is today, of which the catalog knows more than the events."""
        current = {} if self._has_ended else self._today
        for name in sorted(self._states.keys() | current.keys()):
            yield current.get(name) or self._row(name, self._states[name])

    def remarks(self) -> dict[str, str]:
        return {
            state.renamed_to or name: "\n".join(self._remarks(name, state))
            for name, state in self._states.items()
        }

    def _remarks(self, name: str, last: State) -> Iterator[str]:
        """Where analysts could get more, for a time, than the period's end shows."""
        held = [state for state in self._held[name] if state.fields]
        if not self._held[name][-1].fields:
            yield "Withdrawn in this period"
        if last.renamed_to:
            yield f"Declared as {name}"
        public = [state for state in held if state.fields["kind"] == "public"]
        if public and last.fields["kind"] != "public":
            yield "Public for part of this period"
        # Private rows are read only with a charge. Public ones leave no trace.
        used = [state for state in self._while_charged.get(name, []) if state.fields] + public
        seen = {column for state in used for column in state.columns.keys() - self._hidden(name, state)}
        if shown := [column for column in self._hidden(name, last) if column in seen]:
            yield f"Not hidden for all of this period: {', '.join(shown)}"
        if last.fields["row_filter"] and any(
            s.fields["row_filter"] != last.fields["row_filter"] for s in used
        ):
            yield "This filter did not hold for all of this period"

    def _row(self, name: str, state: State) -> _Table:
        fields, (path, population) = state.fields, self._path(name)

        def keys(role: str) -> list[str]:
            return sorted(
                f"({', '.join(key.columns)}) -> {key.parent}" for key in state.keys if key.role == role
            )

        return _Table(
            name=state.renamed_to or name,
            private=fields["private"],
            is_view=fields["kind"] == "view",
            problem=self._problem(name, state),
            person=fields["person"],
            path=path,
            population=population,
            people=self._people(population),
            hidden_columns=self._hidden(name, state),
            links=keys("link"),
            ignored_keys=keys("ignored"),
            same_person=keys("agreeing"),
            ranges=_marks(state, "range"),
            listed_values=_marks(state, "listed_values"),
            belongs_to_person=list(_marks(state, "belongs_to_person")),
            sensitive=_marks(state, "diversity"),
            about_nobody=fields.get("about") == "nobody",
            allow_rebuilds=fields.get("allow_rebuilds", False),
            row_filter=fields["row_filter"],
            row_limit=fields["row_limit"],
            time_column=fields.get("time_column"),
        )

    def _problem(self, name: str, state: State) -> str | None:
        if state.absence == "gone":
            return "no table had that name"
        if reason := self._closed.get(state.renamed_to or name):
            return reason
        if state.absence:
            return "it was replaced, and had not passed its checks"
        return (
            "it is public but looks like people's own details"
            if state.fields.get("about") == "people"
            else None
        )

    def _path(self, name: str) -> tuple[str | None, str]:
        """As pgveil.tables spells it, and the table where it ends."""
        steps: dict[str, str] = {}
        while name not in steps and name in self._states and (fields := self._states[name].fields)["parent"]:
            arrow = f"<- ({', '.join(fields['referenced'])})" if fields["kind"] == "details" else "->"
            steps[name] = f"{name} ({', '.join(fields['columns'])}) {arrow} "
            name = fields["parent"]
        return "".join(steps.values()) + name if steps else None, name

    def _people(self, population: str) -> str:
        shared = self._states.get(population, State()).fields.get("people_id")
        if not shared:
            return population
        return min(name for name, state in self._states.items() if state.fields["people_id"] == shared)

    def _hidden(self, name: str, state: State) -> list[str]:
        """The events have the steward's word on a column. Without one, today's schema has to decide."""
        unmarked = self._keys_to_others(name, state)
        today = self._today[name].hidden_columns if name in self._today else []
        recorded = self._recorded_today[name]
        unmarked |= set(today) - _marks(recorded, "hidden").keys() - self._keys_to_others(name, recorded)
        declared = [
            column
            for column, marks in state.columns.items()
            if marks["hidden"] or (marks["hidden"] is None and column in unmarked)
        ]
        return declared + [column for column in today if column not in state.columns]

    def _keys_to_others(self, name: str, state: State) -> set[str]:
        """The columns of ignored keys, and of keys to people other than the row's own."""
        keys = self._foreign_keys.get(name, []) + [
            (k.columns, k.parent) for k in state.keys if k.role == "link"
        ]
        others = {column for key in state.keys if key.role == "ignored" for column in key.columns}
        for columns, parent in keys if state.fields.get("private") else []:
            if self._states.get(parent, State()).fields.get("private"):
                others.update(columns)
        own = {column for key in state.keys if key.role == "agreeing" for column in key.columns}
        return others - own - {state.fields.get("person"), *(state.fields.get("columns") or [])}
