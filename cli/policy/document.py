"""A policy file, read and checked as far as it can be without the database, or written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from pgveil.cli.policy import fields
from pgveil.cli.policy.fields import KINDS, PRIVATE_KINDS, Field, Misfit
from pgveil.model.errors import SetupError
from pgveil.model.files import read_toml
from pgveil.model.policy import Name

_T = TypeVar("_T")
Values = dict[str, Any]  # By field. Defaults are left out.
ROLES = ("owner", "details", "same_person", "ignored")
_HEADER = "# pgveil's policy, without passwords. Review it with `pgveil policy check`.\n\n"


@dataclass(frozen=True, slots=True, order=True)
class Key:
    columns: tuple[str, ...]
    to: Name
    to_columns: tuple[str, ...]  # Empty where the file leaves them to the database.

    def __str__(self) -> str:
        return f"({', '.join(self.columns)}) -> {label(self.to)}"


@dataclass(slots=True)
class TablePolicy:
    kind: str
    person: str | None = None
    same_people_as: Name | None = None
    visible: tuple[str, ...] | None = None  # None: all but `hidden` and the keys to other people.
    hidden: tuple[str, ...] = ()
    keys: dict[Key, str | None] = field(default_factory=dict)  # With their roles.
    values: Values = field(default_factory=dict)
    columns: dict[str, Values] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Document:
    """What it leaves out is left alone: a setting, or the whole of `tables` or `analysts`."""

    settings: Values
    tables: Mapping[Name, TablePolicy] | None
    analysts: Mapping[str, Values] | None


def label(name: Name) -> str:
    return ".".join(name)


class _Invalid(Exception):
    pass


def read_document(path: Path) -> Document:
    try:
        return _document(_section(read_toml(path), "the file", ("settings", "tables", "analysts")))
    except _Invalid as error:
        raise SetupError(f"{path}: {error}") from None


def _document(given: dict[str, Any]) -> Document:
    if not given:
        raise _Invalid("it has no [settings], [tables] or [analysts]. `pgveil policy export` writes a start")
    settings = _section(given.get("settings", {}), "[settings]", _names_of(fields.SETTINGS))
    tables = analysts = None
    if "tables" in given:
        tables = _tables(given["tables"])
    if "analysts" in given:
        analysts = {
            name: _analyst(name, each) for name, each in _section(given["analysts"], "[analysts]").items()
        }
    return Document(_values(settings, fields.SETTINGS, "[settings]"), tables, analysts)


def _names_of(known: Iterable[Field]) -> list[str]:
    return [each.name for each in known]


def _section(given: object, where: str, known: Sequence[str] | None = None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise _Invalid(f"{where} must be a section, under a heading in single brackets")
    for key in given:
        if "\0" in key:
            raise _Invalid(f"a name in {where} holds a NUL character")
        if key == "password" and known is not None:
            raise _Invalid(f"{where}: a policy file holds no passwords. Use pgveil.set_password")
        if known is not None and key not in known:
            close = get_close_matches(key.lower(), known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise _Invalid(f'unknown key "{key}" in {where}: {advice}')
    return given


def _value(given: Mapping[str, Any], key: str, read: Callable[[object], _T], where: str) -> _T | None:
    try:
        return read(given[key]) if key in given else None
    except Misfit as wanted:
        raise _Invalid(f"{key} in {where} must be {wanted}") from None


def _values(given: Mapping[str, Any], known: Iterable[Field], where: str) -> Values:
    found = ((each, _value(given, each.name, each.read, where)) for each in known)
    return {each.name: value for each, value in found if value not in (None, each.default)}


def _analyst(name: str, given: object) -> Values:
    where = f"[analysts.{name}]"
    section = _section(given, where, _names_of(fields.ANALYST))
    values = _values(section, fields.ANALYST, where)
    if "epsilon" not in values:
        raise _Invalid(f"{where} needs a budget, such as epsilon = 4")
    most = values.get("max_epsilon")
    if most is not None and "default_epsilon" not in section and most < fields.DEFAULT_EPSILON:
        values["default_epsilon"] = most  # As `configure_analyst` lowers it.
    elif most is not None and most < section.get("default_epsilon", most):
        raise _Invalid(f"default_epsilon in {where} cannot be above max_epsilon")
    return values


def _tables(given: object) -> dict[Name, TablePolicy]:
    tables = {}
    for schema, members in _section(given, "[tables]").items():
        for name, each in _section(members, f"[tables.{schema}]").items():
            if not isinstance(each, dict):
                raise _Invalid(
                    f"[tables.{schema}] needs a schema and a table, unquoted, as in [tables.public.orders]"
                )
            tables[Name(schema, name)] = _table(each, f"[tables.{schema}.{name}]")
    for full_name, table in tables.items():
        _check_place(full_name, table, tables)
    return tables


def _one_of(choices: Sequence[str]) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise Misfit("one of " + ", ".join(f'"{each}"' for each in choices))
        return value

    return read


def _table_name(value: object) -> Name:
    parts = value.split(".", 1) if isinstance(value, str) else value
    if not isinstance(parts, list) or len(parts) != 2:
        raise Misfit('a table with its schema, such as "public.people"')
    return Name(*fields.names(parts))


def _table(given: dict[str, Any], where: str) -> TablePolicy:
    own = ("kind", "person", "same_people_as", "visible", "hidden", "keys", "columns")
    _section(given, where, [*own, *_names_of(fields.TABLE)])
    if (kind := _value(given, "kind", _one_of(KINDS), where)) is None:
        raise _Invalid(f"{where} needs a kind: {', '.join(KINDS)}")
    allowed = {each.name: each.kinds for each in fields.TABLE} | {"kind": KINDS, "keys": KINDS}
    allowed |= {"person": ("person",), "same_people_as": ("person",), "columns": fields.TABLE_KINDS}
    allowed |= dict.fromkeys(("visible", "hidden"), (*fields.TABLE_KINDS, "view"))
    _check_kind(given, allowed, kind, where)
    table = TablePolicy(
        kind,
        person=_value(given, "person", fields.text, where),
        same_people_as=_value(given, "same_people_as", _table_name, where),
        visible=_value(given, "visible", fields.names, where),
        hidden=_value(given, "hidden", fields.names, where) or (),
        keys=_keys(given.get("keys", []), where),
        values=_values(given, fields.TABLE, where),
    )
    if kind == "person" and not table.person:
        raise _Invalid(f'{where} needs the column that tells people apart, such as person = "id"')
    if both := set(table.hidden).intersection(table.visible or ()):
        raise _Invalid(f'column "{min(both)}" in {where} is both visible and hidden')
    for column, marks in _section(given.get("columns", {}), f"columns in {where}").items():
        place = f"{where[:-1]}.columns.{column}]"
        _section(marks, place, _names_of(fields.COLUMN))
        _check_kind(marks, {each.name: each.kinds for each in fields.COLUMN}, kind, place)
        table.columns[column] = _values(marks, fields.COLUMN, place)
    return table


def _check_kind(given: Iterable[str], allowed: Mapping[str, Sequence[str]], kind: str, where: str) -> None:
    for key in given:
        if kind not in allowed[key]:
            raise _Invalid(f'{key} in {where} does not go with kind = "{kind}"')


def _keys(given: object, table: str) -> dict[Key, str | None]:
    where, keys = f"a key of {table}", dict[Key, str | None]()
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        example = '[{ columns = ["customer_id"], to = "public.customers", role = "owner" }]'
        raise _Invalid(f"keys in {table} must be a list, such as {example}")
    for each in given:
        _section(each, where, ("columns", "to", "to_columns", "role"))
        columns, to = _value(each, "columns", fields.names, where), _value(each, "to", _table_name, where)
        if not columns or not to:
            raise _Invalid(f"{where} needs both columns and to")
        key = Key(columns, to, _value(each, "to_columns", fields.names, where) or ())
        if key in keys:
            raise _Invalid(f"{table} has the key {key} twice")
        keys[key] = _value(each, "role", _one_of(ROLES), where)
    return keys


def steps_to_person(name: Name, tables: Mapping[Name, TablePolicy]) -> list[tuple[Name, Key]]:
    """The keys that give a table its owner, with the tables that hold them. There should be one at most."""
    if tables[name].kind == "details":
        held = ((holder, key, role) for holder, table in tables.items() for key, role in table.keys.items())
        return [(holder, key) for holder, key, role in held if role == "details" and key.to == name]
    return [(name, key) for key, role in tables[name].keys.items() if role == "owner"]


def _check_place(name: Name, table: TablePolicy, tables: Mapping[Name, TablePolicy]) -> None:
    def kind_of(other: Name) -> str:
        return tables[other].kind if other in tables else "undeclared"

    where, steps = f"[tables.{label(name)}]", steps_to_person(name, tables)
    if table.kind == "linked" and len(steps) != 1:
        raise _Invalid(f'{where} is linked, so exactly one of its keys must have role = "owner"')
    if table.kind == "details" and len(steps) != 1:
        raise _Invalid(f'{where} holds details, so exactly one key to it must have role = "details"')
    if table.same_people_as and (kind_of(table.same_people_as) != "person" or table.same_people_as == name):
        raise _Invalid(f'same_people_as in {where} must name another table of the file with kind = "person"')
    for key, role in table.keys.items():
        if role == "owner" and (
            table.kind != "linked" or kind_of(key.to) not in ("person", "rows", "linked")
        ):
            raise _Invalid(
                f"the owner's key of {where} must lead from a linked table to a private one of the file"
            )
        if role == "details" and (table.kind not in PRIVATE_KINDS or kind_of(key.to) != "details"):
            raise _Invalid(f'the key {key} of {where} must lead from a private table to kind = "details"')
    passed = [name]
    while steps := steps_to_person(passed[-1], tables):
        holder, key = steps[0]
        if (onward := key.to if holder == passed[-1] else holder) in passed:
            raise _Invalid(f"the keys from {where} to its person go round in a circle")
        if onward not in tables:
            break  # That table's own check says so.
        passed.append(onward)


def write_document(document: Document) -> str:
    schemas: dict[str, dict[str, Any]] = {}
    for name, table in sorted((document.tables or {}).items()):
        schemas.setdefault(name.schema, {})[name.name] = _written_table(table)
    sections = {"settings": document.settings, "tables": schemas, "analysts": document.analysts or {}}
    return _HEADER + tomli_w.dumps(_plain(sections))


def _written_table(table: TablePolicy) -> dict[str, Any]:
    keys = [
        {"columns": key.columns, "to": _written_name(key.to), "to_columns": key.to_columns, "role": role}
        for key, role in sorted(table.keys.items())
    ]
    return {
        "kind": table.kind,
        "person": table.person,
        "same_people_as": table.same_people_as and _written_name(table.same_people_as),
        "visible": table.visible,
        "hidden": table.hidden or None,
        **table.values,
        "keys": keys or None,
        "columns": table.columns or None,
    }


def _written_name(name: Name) -> str | list[str]:
    return list(name) if "." in name.schema else label(name)


def _plain(value: Any) -> Any:
    """Without the Nones that TOML lacks, and with whole numbers as such."""
    match value:
        case dict():
            return {key: _plain(each) for key, each in value.items() if each is not None}
        case list() | tuple():
            return [_plain(each) for each in value]
        case Decimal() if value == value.to_integral_value() and abs(value) < 2**63:
            return int(value)
    return value
