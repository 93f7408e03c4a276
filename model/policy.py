"""What the steward has declared, as `pgveil.policy()` reports it.

The JSON has the same shape and field names as these classes.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

LEAST_EPSILON = Decimal("0.05")  # Of a statement.


class Name(NamedTuple):
    schema: str
    name: str


_UNNAMED = Name("", "")


@dataclass(frozen=True, slots=True)
class Column:
    """A column. A domain appears as its base type."""

    name: str
    type: Name  # As in pg_type: int4, bpchar, _text.
    typmod: int = -1
    labels: tuple[str, ...] | None = None  # An enum's labels, in order.
    collation: Name | None = None  # None: the database's default, or a type without one.
    not_null: bool = False  # True only if no stored row can be NULL.
    comment: str | None = None
    deterministic: bool = True  # False: its collation can find different strings equal.
    range: tuple[Decimal, Decimal] | None = None  # Each summed or averaged value is clamped to it.
    diversity: int | None = None  # It is sensitive: a group needs this many different values of it.
    virtual: bool = False  # A virtual generated column, which is computed whenever it is read.
    values: tuple[str, ...] | None = None  # As the steward listed them. Stored rows may have others.
    belongs_to_person: bool = False  # Said, not proved: each of its values is one person's.


@dataclass(frozen=True, slots=True)
class Link:
    """A foreign key or a declared link. `referenced` is a unique key of `table`, but see `details` below."""

    columns: tuple[str, ...]
    table: Name
    referenced: tuple[str, ...]
    operator_schemas: tuple[str, ...]  # Where each pair's `=` lives.
    validated: bool  # No stored row dangles. A row filter may still remove the row that it points at.


@dataclass(frozen=True, slots=True)
class Ownership:
    """How a table's rows reach their person. It may name hidden columns."""

    population: Name  # The table that was given to `protect`, where the path ends.
    person: str | None  # Its person column. None: each row is a different person.
    path: tuple[Link, ...]
    one_row_each: bool  # Unique keys prove that nobody owns two rows of this table.
    people: Name = _UNNAMED  # Shared by populations that were declared the same. By default `population`.
    # The first step of the path runs backward: its `columns` are a unique key, which `table` points at.
    # Each person who points at a row has their own copy of it, so the table's keys repeat.
    details: bool = False

    def __post_init__(self) -> None:
        if self.people is _UNNAMED:
            object.__setattr__(self, "people", self.population)


@dataclass(frozen=True, slots=True)
class Timing:
    column: str  # When a row happened: a date or timestamp, unless the table has a problem. It may be hidden.
    closes_after: Decimal  # How many seconds late a row may arrive.


class Reopening(NamedTuple):
    """Times whose stored figures serve no more. The ends are ISO 8601, with an offset for a timestamptz."""

    since: str | None
    until: str | None  # Not included.


@dataclass(frozen=True, slots=True)
class Table:
    name: Name
    columns: tuple[Column, ...]  # The visible ones.
    ownership: Ownership | None  # None: public, or a view.
    primary_key: tuple[str, ...] = ()  # These three hold only keys whose columns are all visible.
    unique_keys: tuple[tuple[str, ...], ...] = ()  # Other than the primary key.
    foreign_keys: tuple[Link, ...] = ()  # To declared tables.
    comment: str | None = None
    problem: str | None = None  # Why it cannot be queried until the steward declares it again.
    hidden_columns: tuple[Column, ...] = ()  # Declared and stored, but never shown to analysts.
    row_limit: int | None = None  # A person with more rows is scaled down to this many.
    row_filter: str | None = None  # Rows that fail it do not exist, nor those whose path leads through them.
    agreeing_links: tuple[Link, ...] = ()  # Said, not proved, to lead to the owner. May name hidden columns.
    sharded: bool = False  # It has partitions on other servers.
    definition: str | None = None  # A view's query, which is compiled in its place.
    # Keys without an index, hidden ones too, which were unique when last counted. No bound may rest on them.
    checked_keys: tuple[tuple[str, ...], ...] = ()
    edition: str = ""  # New whenever the name comes to mean something else. A rebuild that passes keeps it.
    time: Timing | None = None
    reopenings: tuple[Reopening, ...] = ()  # Oldest first. Within an edition it is only appended to.

    @property
    def visible_checked_keys(self) -> tuple[tuple[str, ...], ...]:
        visible = {column.name for column in self.columns}
        return tuple(key for key in self.checked_keys if visible.issuperset(key))


@dataclass(frozen=True, slots=True)
class Preferences:
    """What the steward has set for one analyst's sessions."""

    epsilon: Decimal = Decimal("0.5")  # Unless the session sets its own.
    round_seconds: Decimal | None = None  # Time limits are rounded down to whole periods of this length.
    rough_figures: str = "hide"  # Unless the session sets its own.
    target_error: str | None = None  # Likewise. A number or "off", or None if the steward has not chosen.


@dataclass(frozen=True, slots=True)
class Policy:
    version: str
    reader: str  # The role that reads the declared tables.
    min_group_size: int
    delta: Decimal
    tables: Mapping[Name, Table]
    verifiers: Mapping[str, str] = field(repr=False)  # Each analyst's SCRAM verifier.
    preferences: Mapping[str, Preferences] = field(default_factory=dict)  # By analyst.
    awaited: frozenset[Name] = frozenset()  # Declared names whose tables were dropped or renamed.
    budget_months: int | None = None  # The length of a budget period. None: budgets are for the whole person.

    @staticmethod
    def from_json(text: str) -> "Policy":
        fields = json.loads(text, parse_float=Decimal, object_hook=_freeze_lists)
        return _policy(fields, map(_table, fields["tables"]))


def read_update(text: str, known: Mapping[str, Table]) -> tuple[Policy, dict[str, Table]]:
    """Reads `pgveil.policy_update(known)`, and gives the tables by digest for the next call.

    Ensures: a table that has not changed stays the same object.
    """
    fields, tables = json.loads(text, parse_float=Decimal, object_hook=_freeze_lists)
    latest = {digest: _table(body) if body else known[digest] for digest, body in tables}
    return _policy(fields, latest.values()), latest


def _policy(fields: dict[str, Any], tables: Iterable[Table]) -> Policy:
    fields.update(tables={table.name: table for table in tables})
    fields.update(preferences={name: Preferences(**each) for name, each in fields["preferences"].items()})
    fields.update(awaited=frozenset(Name(*name) for name in fields["awaited"]))
    return Policy(**fields)


def _freeze_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def _table(fields: dict[str, Any]) -> Table:
    fields.update(
        name=Name(*fields["name"]),
        columns=tuple(map(_column, fields["columns"])),
        ownership=fields["ownership"] and _ownership(fields["ownership"]),
        unique_keys=tuple(map(tuple, fields["unique_keys"])),
        checked_keys=tuple(map(tuple, fields["checked_keys"])),
        foreign_keys=tuple(map(_link, fields["foreign_keys"])),
        hidden_columns=tuple(map(_column, fields["hidden_columns"])),
        agreeing_links=tuple(map(_link, fields["agreeing_links"])),
        time=fields["time"] and Timing(fields["time"]["column"], Decimal(fields["time"]["closes_after"])),
        reopenings=tuple(Reopening(*each) for each in fields["reopenings"]),
    )
    return Table(**fields)


def _column(fields: dict[str, Any]) -> Column:
    fields.update(
        type=Name(*fields["type"]),
        collation=fields["collation"] and Name(*fields["collation"]),
        range=fields["range"] and tuple(map(Decimal, fields["range"])),
    )
    return Column(**fields)


def _ownership(fields: dict[str, Any]) -> Ownership:
    fields.update(
        population=Name(*fields["population"]),
        path=tuple(map(_link, fields["path"])),
        people=Name(*fields["people"]),
    )
    return Ownership(**fields)


def _link(fields: dict[str, Any]) -> Link:
    fields.update(table=Name(*fields["table"]))
    return Link(**fields)
