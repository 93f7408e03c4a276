"""The policy at any time, rebuilt from pgveil.events.

An event has one row of pgveil's own tables, before and after. A steward's call makes several events, which
are taken together: to declare a table again, it is removed and added.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pgveil.console.snapshot import Period, Row

Fields = Mapping[str, Any]
Topic = Literal["settings", "analyst", "table", "other"]

_ROW_EVENT = re.compile(
    r"(added|changed|removed) (settings|analyst|table|columns|column|the role of a key|a link)\b"
)
_NAME_EVENT = re.compile(
    r" (?P<what>was replaced|is gone|has its policy back|was renamed to)(?: (?P<name>.+))?"
)


class Key(NamedTuple):
    role: str  # A link, or a key that is ignored or agreeing.
    columns: tuple[str, ...]
    parent: str


@dataclass(frozen=True, slots=True)
class State:
    """Of the settings, an analyst or a table."""

    fields: Fields = field(default_factory=dict)  # Empty if there is no such analyst, or it is not declared.
    columns: Mapping[str, Fields] = field(default_factory=dict)
    keys: frozenset[Key] = frozenset()
    absence: Literal["replaced", "gone"] | None = None  # Why a table is closed, after a rebuild.
    renamed_to: str | None = None


@dataclass(frozen=True, slots=True)
class Revision:
    at: datetime
    actor: str
    topic: Topic
    name: str
    before: State
    after: State
    notes: tuple[str, ...] = ()  # What happened that left no mark on the state.

    @property
    def is_rebuild(self) -> bool:
        """A table went or came back, and that is all."""
        was, now = self.before, self.after
        return self.topic == "table" and not self.notes and replace(was, absence=now.absence) == now


class History:
    def __init__(self, events: Iterable[Row]) -> None:
        self.revisions: list[Revision] = []
        self._states: dict[tuple[Topic, str], State] = {}
        self._renamed: dict[str, str] = {}
        for _, together in groupby(events, key=lambda event: (event.at, event.actor, event.transaction)):
            self._add(together)

    def _add(self, events: Iterable[Row]) -> None:
        revisions: dict[tuple[Topic, str], Revision] = {}
        for event in events:
            revision = self.revision_of(event)
            subject = revision.topic, revision.name
            self._states[subject] = revision.after
            if (earlier := revisions.get(subject)) and earlier.is_rebuild and earlier.after.absence:
                self.revisions.append(revisions.pop(subject))  # Or its return would hide that it went.
            elif earlier:
                revision = replace(revision, before=earlier.before, notes=earlier.notes + revision.notes)
            revisions[subject] = revision
        self.revisions += revisions.values()

    def revision_of(self, event: Row) -> Revision:
        """What one more event does."""
        found = _ROW_EVENT.match(event.message)
        verb, what = found.groups() if found and "after" in event.detail else ("", "")
        topic, given = _subject(what, event.detail)
        if (verb, what) == ("added", "table"):
            self._renamed.pop(given, None)
        name = self.declared_name(given) if topic == "table" else given
        before = self._states.get((topic, name)) or _first_seen(verb, what, event.detail)
        if (
            not what
            and topic == "table"
            and (moved := _NAME_EVENT.match(event.message, len(f"table {given}")))
        ):
            after = _moved(before, moved["what"], moved["name"] or given, name)
            if after.renamed_to:
                self._renamed[after.renamed_to] = name
            return Revision(event.at, event.actor, topic, name, before, after)
        after = _changed(before, verb, what, event.detail)
        return Revision(event.at, event.actor, topic, name, before, after, _notes(what, event.message))

    def declared_name(self, name: str) -> str:
        """A renamed table's history goes on under the name with which it was declared."""
        return self._renamed.get(name, name)

    def within(self, period: Period) -> list[Revision]:
        return [revision for revision in self.revisions if period.since <= revision.at < period.until]

    def held(self, topic: Topic, period: Period) -> dict[str, list[State]]:
        """For each name, the states that it had in the period. The last is that at the period's end."""
        states: dict[str, list[State]] = {}
        for revision in self.revisions:
            if revision.topic != topic:
                continue
            own = states.setdefault(revision.name, [revision.before])
            if revision.at < period.since:
                own[:] = [revision.after]
            elif revision.at < period.until and revision.is_rebuild:
                own[-1] = revision.after
            elif revision.at < period.until:
                own.append(revision.after)
        return {name: own for name, own in sorted(states.items()) if any(state.fields for state in own)}


def _subject(what: str, detail: Fields) -> tuple[Topic, str]:
    if not what:
        return ("table", detail["table"]) if "table" in detail else ("other", "")
    row = detail["after"][0] if what == "columns" else detail["after"] or detail["before"]
    if what == "settings":
        return "settings", ""
    return ("analyst", row["name"]) if what == "analyst" else ("table", row["relation"])


def _first_seen(verb: str, what: str, detail: Fields) -> State:
    """The settings have no event for their beginning. Nor has the subject of an event that is read alone."""
    if verb in ("changed", "removed"):
        return _changed(State(), "added", what, {"after": detail["before"]})
    return State()


def _changed(state: State, verb: str, what: str, detail: Fields) -> State:
    match what:
        case "settings" | "analyst" | "table" if verb == "removed":
            return State(keys=state.keys)
        case "settings" | "analyst" | "table":
            return replace(state, fields=detail["after"])
        case "columns" | "column":
            rows = detail["after"] if what == "columns" else [detail["after"]]
            return replace(state, columns={**state.columns, **{row["name"]: row for row in rows}})
        case "the role of a key" | "a link":
            return replace(state, keys=state.keys - _keys(detail.get("before")) | _keys(detail["after"]))
    return state


def _moved(state: State, what: str, current_name: str, declared_name: str) -> State:
    match what:
        case "was replaced":
            return replace(state, absence="replaced")
        case "is gone":
            return replace(state, absence="gone")
    renamed_to = None if current_name == declared_name else current_name
    return replace(state, absence=state.absence if what == "was renamed to" else None, renamed_to=renamed_to)


def _keys(row: Fields | None) -> set[Key]:
    return {Key(row.get("role", "link"), tuple(row["columns"]), row["parent"])} if row else set()


def _notes(what: str, message: str) -> tuple[str, ...]:
    if what == "analyst" and re.search(r"[:,] password = replaced(,|$)", message):
        return ("the password was replaced",)
    if not what and message.endswith(" was forgotten"):
        return ("the rules that were kept for its name were forgotten",)
    return () if what else (message,)
