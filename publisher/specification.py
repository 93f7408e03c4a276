"""The steward's SPEC.toml, checked as far as it can be without the database."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

from pgveil.model.files import UnreadableFile, read_toml
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.hierarchy import Hierarchy, read_hierarchy

METHODS = ("local", "full-domain")
MOST_QUASI_IDENTIFIERS = 32
_REQUIRED = ("table", "into", "k", "quasi_identifiers")
_KEYS = (*_REQUIRED, "method", "sensitive", "l", "t", "suppress", "keep")
_LARGEST = 2**31 - 1


@dataclass(frozen=True, slots=True)
class BandWidths:
    widths: tuple[Decimal, ...]  # Rising, each a multiple of the last.


@dataclass(frozen=True, slots=True)
class Prefixes:
    lengths: tuple[int, ...]  # Falling.


Rule = Hierarchy | BandWidths | Prefixes | None


@dataclass(frozen=True, slots=True)
class Specification:
    table: str
    into: str
    method: str
    k: int
    sensitive: str | None
    l: int | None  # noqa: E741
    t: Decimal | None
    suppress: Decimal
    keep: tuple[str, ...]
    quasi_identifiers: Mapping[str, Rule]

    @property
    def unchanged(self) -> tuple[str, ...]:
        return self.keep if self.sensitive is None else (self.sensitive, *self.keep)

    def to_json(self) -> str:
        """With the keys of the file, and the defaults filled in."""
        fields = {key: getattr(self, key) for key in _KEYS}
        fields["quasi_identifiers"] = {name: _written(rule) for name, rule in self.quasi_identifiers.items()}
        return json.dumps(fields, default=float)


def _written(rule: Rule) -> dict[str, Any]:
    match rule:
        case Hierarchy(path, sheet):
            return {"hierarchy": path.name, "sheet": sheet} if sheet else {"hierarchy": path.name}
        case BandWidths(widths):
            return {"widths": widths}
        case Prefixes(lengths):
            return {"prefix": lengths}
        case None:
            return {}


class _Invalid(Exception):
    pass


def read_specification(path: Path) -> Specification:
    try:
        specification = _specification(read_toml(path), path.parent)
        _check_together(specification)
    except UnreadableFile as error:
        raise CannotPublish(str(error)) from None
    except _Invalid as error:
        raise CannotPublish(f"{path}: {error}") from None
    return specification


def _specification(given: dict[str, Any], folder: Path) -> Specification:
    _check_keys(given, _KEYS, "")
    rules = given.get("quasi_identifiers", {})
    if not isinstance(rules, dict) or not 0 < len(rules) <= MOST_QUASI_IDENTIFIERS:
        raise _Invalid(
            f"[quasi_identifiers] must list 1 to {MOST_QUASI_IDENTIFIERS} columns, as in age = {{}}"
        )
    rules = {name: _rule(name, rule, folder) for name, rule in rules.items()}
    if missing := [key for key in _REQUIRED if key not in given]:
        raise _Invalid(f"{missing[0]} is missing")
    if (method := given.get("method", METHODS[0])) not in METHODS:
        raise _Invalid(f'method must be "local" or "full-domain", not "{method}"')
    if not isinstance(keep := given.get("keep", []), list):
        raise _Invalid('keep must be a list of columns, such as ["outcome"]')
    return Specification(
        table=_text("table", given["table"]),
        into=_text("into", given["into"]),
        method=method,
        k=_whole("k", given["k"], least=2),
        sensitive=_text("sensitive", given["sensitive"]) if "sensitive" in given else None,
        l=_whole("l", given["l"], least=1) if "l" in given else None,
        t=_share("t", given["t"]) if "t" in given else None,
        suppress=_share("suppress", given.get("suppress", 0)),
        keep=tuple(_text("each column of keep", name) for name in keep),
        quasi_identifiers=rules,
    )


def _check_together(specification: Specification) -> None:
    if specification.sensitive is None and (specification.l or specification.t is not None):
        raise _Invalid('l and t need a sensitive column, such as sensitive = "diagnosis"')
    names = [*specification.quasi_identifiers, *specification.unchanged]
    if twice := [name for name in names if names.count(name) > 1]:
        raise _Invalid(f'column "{twice[0]}" is named twice among quasi_identifiers, sensitive and keep')


def _check_keys(given: dict[str, Any], known: tuple[str, ...], where: str) -> None:
    for key in given:
        if key not in known:
            close = get_close_matches(key.lower(), known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise _Invalid(f'unknown key "{key}"{where}: {advice}')


def _rule(name: str, given: object, folder: Path) -> Rule:
    if not isinstance(given, dict):
        raise _Invalid(
            f"{name} must come before the line [quasi_identifiers]"
            if name in _KEYS
            else f'quasi-identifier "{name}" must be {{}}, or have hierarchy, widths or prefix in braces'
        )
    _check_keys(given, ("hierarchy", "sheet", "widths", "prefix"), f' for "{name}"')
    sheet = _text(f'the sheet of "{name}"', given.pop("sheet")) if "sheet" in given else None
    if sheet and "hierarchy" not in given:
        raise _Invalid(f'the sheet of "{name}" needs a hierarchy, such as hierarchy = "book.xlsx"')
    match list(given.items()):
        case []:
            return None
        case [("hierarchy", file)]:
            return read_hierarchy(_beside(folder, _text(f'the hierarchy of "{name}"', file)), sheet)
        case [("widths", [_, *_] as widths)]:
            return _widths(name, widths)
        case [("prefix", [_, *_] as lengths)]:
            lengths = {_whole(f'each prefix of "{name}"', length, least=1) for length in lengths}
            return Prefixes(tuple(sorted(lengths, reverse=True)))
        case [(key, _)]:
            raise _Invalid(f'{key} of "{name}" must be a list of numbers, such as [4, 2]')
        case _:
            raise _Invalid(f'"{name}" can have only one of hierarchy, widths and prefix')


def _beside(folder: Path, file: str) -> Path:
    """A specification that was written on Windows has backslashes."""
    return folder / (file if (folder / file).exists() else file.replace("\\", "/"))


def _widths(name: str, given: list[Any]) -> BandWidths:
    if not all(_is_number(width) and 1e-12 <= width <= 1e15 for width in given):
        raise _Invalid(f'each width of "{name}" must be a number from 1e-12 to 1e15')
    for width in given:
        if re.fullmatch(r"[1-9]\d{0,2}\.\d00", str(width)):
            raise _Invalid(
                f'the width {width} of "{name}" can be read in two ways: '
                f"write {width * 1000:.0f} or {width.normalize():f}"
            )
    widths = sorted(set(map(Decimal, given)))
    for narrow, wide in pairwise(widths):
        if wide % narrow:
            raise _Invalid(f'the widths of "{name}" do not nest: {wide} is no multiple of {narrow}')
    return BandWidths(tuple(widths))


def _is_number(value: Any) -> bool:
    return type(value) in (int, Decimal) and Decimal(value).is_finite()


def _text(what: str, value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise _Invalid(f"{what} must be a name in quotes")
    return value


def _whole(what: str, value: object, *, least: int) -> int:
    if type(value) is not int or not least <= value <= _LARGEST:
        raise _Invalid(f"{what} must be a whole number from {least} to {_LARGEST:,}, without quotes")
    return value


def _share(what: str, value: Any) -> Decimal:
    if not (_is_number(value) and 0 <= value <= 1):
        raise _Invalid(f"{what} must be a number from 0 to 1, such as 0.05, without quotes")
    return Decimal(value)
