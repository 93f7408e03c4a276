"""What differs between two states of the policy, and which of it opens something up.

Both are read from the database, so side effects show too, such as a key that a lost link no longer hides.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from pgveil.cli.policy import fields
from pgveil.cli.policy.document import Key, TablePolicy, Values, label
from pgveil.cli.policy.fields import Field
from pgveil.cli.policy.state import State, TableState

_KINDS = {
    "undeclared": "undeclared",
    "public": "public, with exact answers",
    "view": "a view",
    "rows": "private, with a person for each row",
    "linked": "private",
    "details": "private details",
}
_UNDECLARED = TableState(TablePolicy("undeclared"))


class Change(NamedTuple):
    whose: str
    what: str
    opens: bool


def difference(old: State, new: State) -> list[Change]:
    changes = [Change("settings", *each) for each in _of_values(fields.SETTINGS, old.settings, new.settings)]
    for name in sorted(old.tables.keys() | new.tables.keys()):
        found = _of_table(old.tables.get(name, _UNDECLARED), new.tables.get(name, _UNDECLARED))
        changes += [Change(f"table {label(name)}", *each) for each in found]
    for analyst in sorted(old.analysts.keys() | new.analysts.keys()):
        found = _of_analyst(old.analysts.get(analyst), new.analysts.get(analyst))
        changes += [Change(f"analyst {analyst}", *each) for each in found]
    return changes


def _spelt(value: Any) -> str:
    match value:
        case None:
            return "none"
        case bool():
            return str(value).lower()
        case Decimal():
            return f"{value.normalize():f}"
        case datetime():
            return value.isoformat(" ")
        case list():
            return f"[{', '.join(map(_spelt, value))}]"
        case dict():
            return ", ".join(f"{key} {_spelt(each)}" for key, each in value.items())
    return str(value)


def _of_values(known: Iterable[Field], old: Values, new: Values, of: str = "") -> Iterator[tuple[str, bool]]:
    for each in known:
        was, now = old.get(each.name, each.default), new.get(each.name, each.default)
        if was != now:
            yield f"{each.name}{of}: {_spelt(was)} -> {_spelt(now)}", each.opens(was, now)


def _of_analyst(old: Values | None, new: Values | None) -> Iterator[tuple[str, bool]]:
    if new is None:
        yield "dropped", False
    elif old is None:
        yield "created: " + ", ".join(f"{name} {_spelt(value)}" for name, value in new.items()), True
    else:
        yield from _of_values(fields.ANALYST, old, new)


def _kind(table: TablePolicy) -> str:
    return f"private, with the person in {table.person}" if table.kind == "person" else _KINDS[table.kind]


def _of_table(before: TableState, after: TableState) -> Iterator[tuple[str, bool]]:
    old, new = before.policy, after.policy
    if _kind(old) != _kind(new):
        # A change of person can weaken what is protected.
        yield f"{_kind(old)} -> {_kind(new)}", after.is_declared and old.kind != "public"
    elif before.problem and not after.problem:
        yield f"open again. It was closed: {before.problem}", True
    if old.same_people_as != new.same_people_as and after.is_declared:
        was, now = (each.same_people_as and label(each.same_people_as) for each in (old, new))
        yield f"same_people_as: {_spelt(was)} -> {_spelt(now)}", was is not None
    for key in sorted(old.keys.keys() | new.keys.keys()):
        if (was := _key(before, key)) != (now := _key(after, key)):
            yield (
                f"key {key}: {was} -> {now}",
                old.keys.get(key) in ("owner", "details") and after.is_declared,
            )
    if not after.is_declared:
        return
    if shown := [name for name in new.visible or () if name not in (old.visible or ())]:
        yield f"shows {', '.join(shown)}", True
    if hidden := [name for name in new.hidden if name not in old.hidden]:
        yield f"hides {', '.join(hidden)}", False
    yield from _of_values(fields.TABLE, old.values, new.values)
    for column in sorted(old.columns.keys() | new.columns.keys()):
        marks = old.columns.get(column, {}), new.columns.get(column, {})
        yield from _of_values(fields.COLUMN, *marks, of=f" of {column}")


def _key(table: TableState, key: Key) -> str:
    return table.policy.keys.get(key) or ("link" if table.origins.get(key) == "link" else "none")
