"""The analyst's own views and saved answers, as the stage describes them.

Their plain tables are not here. Only the stage knows those, and reads them as it would VALUES.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pgveil.model.errors import ClientError
from pgveil.model.policy import Column, Name, Table
from pgveil.model.saved import Traits
from pgveil.rewriter.plan import Staged
from pgveil.rewriter.syntax.references import table_references
from pgveil.rewriter.syntax.tree import parse_one

TEMPORARY = "pg_temp"

Description = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class SavedAnswer:
    oid: int
    name: str
    columns: tuple[Column, ...]
    traits: Traits


@dataclass(frozen=True, slots=True)
class Saved(Staged):
    """An input that reads a saved answer: its keys, then its figures, then a doubt for each figure."""

    answer: SavedAnswer

    @property
    def keys(self) -> int:
        """With NULL for each key that the answer left out."""
        traits = self.answer.traits
        return max(traits.keys, len(traits.columns) - len(traits.figures))


class OwnRelations:
    """Those that one statement may reach."""

    def __init__(self, described: Sequence[Description] = ()) -> None:
        self._described = {Name(*each["name"]): each for each in described}
        self._views: dict[Name, Table] = {}

    def view(self, name: Name) -> Table | None:
        """Only one that the stage cannot read by itself. It is compiled in its place, as a steward's is."""
        if (name := _plain(name)) not in self._beyond_the_stage:
            return None
        if name not in self._views:
            found = self._described[name]
            self._views[name] = Table(name, _columns(found), ownership=None, definition=_qualified(found))
        return self._views[name]

    def saved(self, name: Name) -> SavedAnswer | None:
        found = self._described.get(_plain(name))
        if found is None or found["traits"] is None:
            return None
        try:
            answer = SavedAnswer(found["oid"], name.name, _columns(found), Traits.from_json(found["traits"]))
        except (KeyError, TypeError, ValueError):
            answer = None
        if answer is None or len(answer.columns) != len(answer.traits.columns):
            raise ClientError(
                f'"{name.name}" is no answer that pgveil saved', hint="Drop it.", sqlstate="55000"
            )
        return answer

    @cached_property
    def _beyond_the_stage(self) -> set[Name]:
        """The views that reach a declared table or a saved answer."""
        found = set[Name]()

        def is_beyond(name: Name) -> bool:
            if name in self._described:
                return name in found or self._described[name]["traits"] is not None
            return name.schema not in ("pg_catalog", "information_schema")

        while True:
            views = {
                name
                for name, each in self._described.items()
                if any(is_beyond(Name(*read)) for read in each["reads"])
            }
            if views == found:
                return found
            found = views


def _plain(name: Name) -> Name:
    """A session's temporary schema also has a numbered name."""
    return Name(TEMPORARY, name.name) if name.schema.startswith(TEMPORARY) else name


def _columns(relation: Description) -> tuple[Column, ...]:
    return tuple(
        Column(
            each["name"],
            Name(*each["type"]),
            each["typmod"],
            labels=() if each["is_enum"] else None,
            collation=each["collation"] and Name("pg_catalog", each["collation"]),
        )
        for each in relation["columns"]
    )


def _qualified(view: Description) -> str:
    """PostgreSQL prints no schema for temporary tables and the catalog, so a CTE could capture those."""
    schemas = {name: schema for schema, name in view["reads"] if schema in (TEMPORARY, "information_schema")}
    bare = (each for each in table_references(parse_one(view["definition"])) if not each.schemaname)
    sql: bytes = view["definition"].encode()
    for reference in sorted(bare, key=lambda each: -each.location):
        schema = schemas.get(reference.relname, "pg_catalog")
        sql = b"%b%b.%b" % (sql[: reference.location], schema.encode(), sql[reference.location :])
    return sql.decode()
