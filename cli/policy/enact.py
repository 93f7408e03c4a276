"""Make the database's policy that of a file, with few calls. The caller holds a transaction."""

import json
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, LiteralString

import psycopg

from pgveil.cli.policy import fields
from pgveil.cli.policy.document import Document, Key, TablePolicy, Values, label, steps_to_person
from pgveil.cli.policy.fields import PRIVATE_KINDS, Field
from pgveil.cli.policy.state import Connection, State, TableState, read_analysts, read_tables
from pgveil.model.errors import SetupError
from pgveil.model.policy import Name

_TABLE_NAMES = """
SELECT schemaname || '.' || tablename FROM pg_tables UNION SELECT schemaname || '.' || viewname FROM pg_views
"""
_STORED_ROLES = ("ignored", "same_person")  # The others are part of a table's declaration.


def enact(connection: Connection, document: Document, before: State) -> None:
    if document.tables is not None:
        _Tables(connection, document.tables).enact()
    _set(connection, fields.SETTINGS, before.settings, before.settings | document.settings, "settings", {})
    if document.analysts is not None:
        _enact_analysts(connection, document.analysts, before.analysts)


def _call(connection: Connection, whose: str, query: LiteralString, arguments: Any = None) -> None:
    try:
        connection.execute(query, arguments)
    except psycopg.DatabaseError as error:
        if not error.diag.message_primary:
            raise
        parts = [error.diag.message_primary, error.diag.message_hint]
        if "\xa0" in error.diag.message_primary:  # As pasted from a web page.
            parts[1] = "It has a no-break space: type it again"
        raise SetupError(f"{whose}: " + ". ".join(filter(None, parts))) from None


def _set(
    connection: Connection,
    known: Iterable[Field],
    old: Values,
    new: Values,
    whose: str,
    place: Mapping[str, Any],
) -> None:
    for each in known:
        if (value := new.get(each.name, each.default)) != old.get(each.name, each.default):
            argument = json.dumps(value, default=float) if isinstance(value, dict) else value
            _call(connection, f"{each.name} of {whose}", each.call, {**place, "value": argument})


def _enact_analysts(connection: Connection, wanted: Mapping[str, Values], old: Mapping[str, Values]) -> None:
    for name in old.keys() - wanted.keys():
        _call(connection, f"analyst {name}", "SELECT pgveil.drop_analyst(%s)", [name])
    for name in sorted(wanted.keys() - old.keys()):
        query = "SELECT pgveil.create_analyst(%s, %s, %s::float8, %s::interval)"
        # Nobody learns this password.
        arguments = [name, secrets.token_hex(), wanted[name]["epsilon"], wanted[name].get("renews")]
        _call(connection, f"analyst {name}", query, arguments)
    # Reservations that change are given up first and made last, when the cap is tested as it will be.
    for is_final in (False, True):
        for name, now in read_analysts(connection).items():
            goal, whose, place = wanted[name], f"analyst {name}", {"analyst": name}
            if not is_final and now != goal:
                free = {"reserved": False}
                _set(connection, fields.ANALYST, now, now | free, whose, place)
                now, goal = now | free, goal | free
                if "max_epsilon" in goal:  # Setting it lowers the default.
                    now["default_epsilon"] = min(
                        now.get("default_epsilon", fields.DEFAULT_EPSILON), goal["max_epsilon"]
                    )
            _set(connection, fields.ANALYST, now, goal, whose, place)


def _unknown(what: str, name: str, known: Iterable[str]) -> str:
    spellings = {each.lower(): each for each in known}
    close = get_close_matches(name.lower().strip(), spellings, n=1)
    return f'{what} "{name}"' + (f': did you mean "{spellings[close[0]]}"?' if close else "")


class _Tables:
    """Each step reads the state afresh, since a call can change more than it names."""

    def __init__(self, connection: Connection, wanted: Mapping[Name, TablePolicy]) -> None:
        self._connection, self._wanted = connection, deepcopy(dict(wanted))
        self._named = {*wanted, *(key.to for table in wanted.values() for key in table.keys)}
        self._state: dict[Name, TableState] = {}
        self._is_stale = True

    def enact(self) -> None:
        self._refresh()
        self._check_names()
        for name, table in self._wanted.items():
            table.keys = {self._completed(name, key): role for key, role in table.keys.items()}
        steps = (self._undeclare, self._link, self._give_roles, self._declare, self._join_people)
        for step in (*steps, self._unmark, self._show_and_hide, self._mark):
            step()
            self._refresh()
        agreeing = [
            {"relation": holder, "columns": columns, "parent": parent, "referenced": referenced}
            for name, table in self._present()
            for key, role in table.keys.items()
            if role == "same_person" and not (self._state[name].problem or self._state[key.to].problem)
            for holder, columns, parent, referenced in [self._ends(name, key)]
        ]
        _call(
            self._connection, "tables", "SELECT pgveil._finish_declaring(%s::jsonb)", [json.dumps(agreeing)]
        )
        _call(self._connection, "tables", "SELECT pgveil._close_details()")

    def _refresh(self) -> None:
        if self._is_stale:
            self._state, self._is_stale = read_tables(self._connection, self._named), False

    def _call(self, name: Name, query: LiteralString, *arguments: object) -> None:
        self._is_stale = True
        _call(self._connection, f"table {label(name)}", query, arguments)

    def _oid(self, name: Name) -> int:
        if self._state[name].exists:
            return self._state[name].number
        raise SetupError(
            f"table {label(name)} does not exist just now, so its policy cannot change. Build it first"
        )

    def _ends(self, name: Name, key: Key) -> tuple[int, list[str], int, list[str]]:
        return self._oid(name), list(key.columns), self._oid(key.to), list(key.to_columns)

    def _present(self) -> list[tuple[Name, TablePolicy]]:
        """The file's declared tables, but for those whose policy only waits for them."""
        return [
            (name, table)
            for name, table in self._wanted.items()
            if table.kind != "undeclared" and self._state[name].exists
        ]

    def _check_names(self) -> None:
        if missing := self._named - self._state.keys():
            known_tables = (name for (name,) in self._connection.execute(_TABLE_NAMES))
            raise SetupError(_unknown("there is no table", label(min(missing)), known_tables))
        for name, table in self._wanted.items():
            now = self._state[name]
            known = {*now.live_columns, *now.marked, *(now.policy.visible or ()), *now.policy.hidden}
            for column in (*(table.visible or ()), *table.hidden, *table.columns):
                if column not in known:
                    raise SetupError(_unknown(f"table {label(name)} has no column", column, known))
            lost = sorted(set(table.hidden) - set(now.live_columns))
            if lost and now.exists and table.visible is None:
                raise SetupError(
                    f'table {label(name)} has lost its hidden column "{lost[0]}", and may have it under '
                    "another name: list its visible columns"
                )

    def _completed(self, name: Name, key: Key) -> Key:
        """Without `to_columns`, it is the key that is there, or one to the primary key or the person."""
        if key.to_columns:
            return key
        known = [
            each for each in self._state[name].origins if (each.columns, each.to) == (key.columns, key.to)
        ]
        person = self._wanted[key.to].person if key.to in self._wanted else None
        if len(known) == 1:
            return known[0]
        if not known and (to_columns := self._state[key.to].primary_key or (person and (person,))):
            return replace(key, to_columns=to_columns)
        raise SetupError(f"table {label(name)}: the key {key} needs to_columns")

    def _undeclare(self) -> None:
        for name, now in self._state.items():
            kind = self._wanted[name].kind if name in self._wanted else "undeclared"
            if now.is_declared and _starts_afresh(now.policy.kind, kind):
                # It may have gone with a table above it.
                query = "SELECT pgveil.undeclare(oid) FROM CAST(%s AS oid) WHERE pgveil._is_declared(oid)"
                self._call(name, query, now.number)
        self._refresh()
        self._check_names()

    def _link(self) -> None:
        for name, now in self._state.items():
            goal = self._wanted[name].keys if name in self._wanted else {}
            for key, origin in now.origins.items():
                if origin == "link" and key not in goal:
                    query = "SELECT pgveil._drop_link(%s::oid, %s::text[], %s::oid, %s::text[])"
                    self._call(name, query, *self._stand_in_ends(name, key))
        added = [
            (name, key)
            for name, table in self._wanted.items()
            for key in table.keys
            if key not in self._state[name].origins
        ]
        for name, key in added:
            self._call(
                name,
                "SELECT pgveil._add_link(%s::oid, %s::text[], %s::oid, %s::text[])",
                *self._ends(name, key),
            )
        if added:
            _call(self._connection, "tables", "SELECT pgveil._check_keys()")
        for name, key in added:
            query = "SELECT pgveil._check_link((%s::oid, %s::text[], %s::oid, %s::text[]), warn => false)"
            self._call(name, query, *self._ends(name, key))

    def _stand_in_ends(self, name: Name, key: Key) -> tuple[int, list[str], int, list[str]]:
        """A key can be taken back while a table is gone."""
        return self._state[name].number, list(key.columns), self._state[key.to].number, list(key.to_columns)

    def _give_roles(self) -> None:
        query = "SELECT pgveil._give_role(%s::oid, %s::text[], %s::oid, %s::text[], %s)"
        for name, now in self._state.items():
            goal = self._wanted[name].keys if name in self._wanted else {}
            for key in sorted(now.policy.keys.keys() | goal.keys()):
                old, new = (
                    role if role in _STORED_ROLES else None
                    for role in (now.policy.keys.get(key), goal.get(key))
                )
                if old != new:
                    ends = self._ends(name, key) if new else self._stand_in_ends(name, key)
                    self._call(name, query, *ends, new)

    def _declare(self) -> None:
        current = {name: each.policy for name, each in self._state.items()}
        for name, table in self._wanted.items():
            if table.kind == "undeclared":
                continue
            now = self._state[name]
            is_same = (now.policy.kind, now.policy.person) == (table.kind, table.person)
            has_same_path = steps_to_person(name, self._wanted) == steps_to_person(name, current)
            if not (is_same and has_same_path) or _has_newer_columns(now, table):
                self._declare_one(name)
            elif now.problem:
                # If it must stay closed, that does not hold up the rest of the file.
                with suppress(SetupError), self._connection.transaction():
                    self._declare_one(name)

    def _declare_one(self, name: Name) -> None:
        table, steps = self._wanted[name], steps_to_person(name, self._wanted)
        key = self._ends(*steps[0]) if steps else (None,) * 4
        query = "SELECT pgveil._declare_as(%s::oid, %s, %s, %s::oid, %s::text[], %s::oid, %s::text[])"
        self._call(name, query, self._oid(name), table.kind, table.person, *key)

    def _join_people(self) -> None:
        goal = _populations(self._wanted)
        old = _populations({name: each.policy for name, each in self._state.items()})
        for first, *others in old - goal:
            for other in others:
                self._call(
                    other,
                    "SELECT pgveil.separate_people(%s::oid, %s::oid)",
                    self._oid(first),
                    self._oid(other),
                )
        for first, *others in goal - old:
            for other in others:
                self._call(
                    other, "SELECT pgveil.same_people(%s::oid, %s::oid)", self._oid(first), self._oid(other)
                )

    def _set_hidden(self, name: Name, columns: Iterable[str], hidden: bool | None) -> None:
        if columns := sorted(columns):
            self._call(
                name, "SELECT pgveil._set_hidden(%s::oid, %s::text[], %s)", self._oid(name), columns, hidden
            )

    def _unmark(self) -> None:
        """Without a list of visible columns, those that are not hidden are as `protect` leaves them."""
        for name, table in self._present():
            now = self._state[name]
            if table.visible is None:
                self._set_hidden(name, now.marked.keys() & set(now.live_columns) - set(table.hidden), None)

    def _show_and_hide(self) -> None:
        for name, table in self._wanted.items():
            now = self._state[name]
            visible = set(now.policy.visible or ())
            goal = visible - set(table.hidden) if table.visible is None else set(table.visible)
            unmarked = (
                set(table.hidden) - set(now.policy.hidden) - {c for c, hidden in now.marked.items() if hidden}
            )
            self._set_hidden(name, (visible - goal) | unmarked, True)
            for column in sorted(goal - visible):
                self._call(name, "SELECT pgveil.show(%s::oid, %s)", self._oid(name), column)

    def _mark(self) -> None:
        for name, table in self._wanted.items():
            now, whose = self._state[name].policy, label(name)
            columns = {column: marks for column, marks in table.columns.items() if marks}
            if (now.values, now.columns) == (table.values, columns):
                continue
            place = {"table": self._oid(name)}
            _set(self._connection, fields.TABLE, now.values, table.values, f"table {whose}", place)
            for column in sorted(now.columns.keys() | columns.keys()):
                old, new = now.columns.get(column, {}), columns.get(column, {})
                _set(
                    self._connection,
                    fields.COLUMN,
                    old,
                    new,
                    f"column {whose}.{column}",
                    place | {"column": column},
                )


def _starts_afresh(old: str, new: str) -> bool:
    """As in SQL, a private table cannot become public, nor a table a view, but by way of `undeclare`."""
    return (
        new == "undeclared"
        or (old in PRIVATE_KINDS and new == "public")
        or (old == "view") != (new == "view")
    )


def _has_newer_columns(now: TableState, goal: TablePolicy) -> bool:
    """Whether the file needs columns that are newer than the table's declaration."""
    declared = {*(now.policy.visible or ()), *now.policy.hidden}
    needed = {*(now.live_columns if goal.visible is None else goal.visible), *goal.columns}
    needed |= {column for key, role in goal.keys.items() if role for column in key.columns}
    return now.exists and not needed <= declared


def _populations(tables: Mapping[Name, TablePolicy]) -> set[tuple[Name, ...]]:
    """The groups of tables that hold the same people."""
    groups: dict[Name, frozenset[Name]] = {}
    for name, table in tables.items():
        if other := table.same_people_as:
            joined = frozenset({name, other, *groups.get(name, ()), *groups.get(other, ())})
            groups.update(dict.fromkeys(joined, joined))
    return {tuple(sorted(group)) for group in groups.values()}
