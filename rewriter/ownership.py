"""Who owns a row, and when a condition proves that two rows have the same owner."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from pgveil.model.policy import Name
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, ColumnValue, Expr, written
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.trees import is_call
from pgveil.rewriter.types import INTEGERS, NUMBERS, coerces

Equality = tuple[Expr, Expr]

_FAMILIES = {**dict.fromkeys((*INTEGERS, "numeric"), "exact number"), "varchar": "text"}

# The key of a session's id, in whichever table of the same people. No column has this name.
SESSION = ("",)


class Trust(Enum):
    SURE = auto()  # A row where it is NULL has no owner.
    WHERE_PRESENT = auto()  # It can be NULL in a row that has an owner.
    CLAIMED = auto()  # The steward says so. We check the owners as well.


@dataclass(frozen=True, slots=True)
class OwnerKey:
    """The row belongs to whoever owns the row of `table` whose `key` has these values.

    Without a key the value is the person's id, and `table` names the people.
    """

    table: Name
    key: tuple[str, ...]
    values: tuple[Expr, ...]
    trust: Trust = Trust.SURE
    final: bool = False  # Each value is one person who exists, so no join is needed to find them.
    operator_schemas: tuple[str, ...] = ()
    shared: bool = False  # It points at a row of details, which other people may point at too.
    padded: bool = False  # It is a session, and an outer join can have put NULL in its place.

    @property
    def target(self) -> tuple[Name, tuple[str, ...]]:
        return self.table, self.key


# Owner keys that all name the same person.
Owner = tuple[OwnerKey, ...]


def sure(owner: Owner) -> list[OwnerKey]:
    return [owner_key for owner_key in owner if owner_key.trust is Trust.SURE]


def sessions(owner: Owner) -> list[OwnerKey]:
    return [owner_key for owner_key in owner if owner_key.key == SESSION]


def unclaimed(values: Iterable[Expr]) -> tuple[tuple[Name, str], ...]:
    columns = (each for each in map(uncast, values) if isinstance(each, ColumnValue))
    return tuple(dict.fromkeys(stored for column in columns for stored in column.unclaimed))


def session_advice(values: Iterable[Expr]) -> str:
    """To end the hint of a refusal that would be lifted if these were the ids of sessions."""
    calls = [
        f"pgveil.belongs_to_person({_quoted(_spelt(table))}, {_quoted(column)})"
        for table, column in unclaimed(values)
    ]
    if not calls:
        return ""
    return f" If each value is one person's, as a session's id is, ask the steward for {', '.join(calls)}."


def first_session_advice(keys: Iterable[Expr]) -> str:
    """Where one session among the keys would do."""
    return next(filter(None, (session_advice([key]) for key in keys)), "")


def _spelt(table: Name) -> str:
    parts = table[1:] if table.schema == "public" else table
    return ".".join(part if re.fullmatch("[a-z_][a-z0-9_]*", part) else identifier(part) for part in parts)


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def without_shared(owner: Owner, others: Iterable[Owner]) -> Owner:
    """Without the rows of details that both sides point at. Two people can have one address."""
    theirs = {owner_key.target for other in others for owner_key in other if owner_key.shared}
    shared = {owner_key.target for owner_key in owner if owner_key.shared} & theirs
    return tuple(owner_key for owner_key in owner if owner_key.target not in shared)


def _family(value: Expr) -> str:
    return _FAMILIES.get(value.type.kind, value.type.kind)


def uncast(value: Expr) -> Expr:
    """Without the casts that keep different values different."""
    while is_call(value, Form.CAST):
        inner = value.arguments[0]
        narrows = inner.type.kind in NUMBERS and not coerces(inner.type.kind, value.type.kind)
        if narrows or _family(inner) != _family(value):
            break
        value = inner
    if is_call(value, Form.COALESCE) and len(value.arguments) == 2:
        return coalesce(*map(uncast, value.arguments))
    return value


def coalesce(one: Expr, other: Expr) -> Expr:
    """Requires: their types are of one family."""
    wider = max(one.type, other.type, key=lambda each: (each.kind in ("numeric", "text"), each.name))
    return written(
        Form.COALESCE, "COALESCE({0}, {1})", (one, other), wider if one.type == other.type else wider.bare
    )


def equalities(condition: Expr | None) -> Iterator[Equality]:
    """Those that hold wherever the condition does, in the sense of each side's own equality."""
    if not isinstance(condition, Call):
        return
    if condition.function.name is Form.AND:
        for part in condition.arguments:
            yield from equalities(part)
    elif condition.function.name is Form.OR:
        first, *others = (list(equalities(part)) for part in condition.arguments)
        yield from (pair for pair in first if all(pair in each or pair[::-1] in each for each in others))
    elif condition.function.name == Form.EQUALS:
        left, right = map(uncast, condition.arguments)
        if _family(left) == _family(right):
            yield left, right


class Proof:
    """What a set of equalities says about owners."""

    def __init__(self, pairs: Iterable[Equality]) -> None:
        self._classes: dict[Expr, set[Expr]] = {}
        for left, right in pairs:
            merged = self._classes.get(left, {left}) | self._classes.get(right, {right})
            self._classes.update(dict.fromkeys(merged, merged))

    def tie(self, one: Owner, other: Owner) -> tuple[OwnerKey, OwnerKey] | None:
        """Two owner keys that name the same row, with as little taken on trust as can be."""
        one = without_shared(one, [other])
        pairs = [
            (a, b) for a in one for b in other if a.target == b.target and self._equal(a.values, b.values)
        ]
        return min(pairs, key=lambda pair: max(owner_key.trust.value for owner_key in pair), default=None)

    def equal_to(self, value: Expr) -> set[Expr]:
        return self._classes.get(value, {value})

    def _equal(self, ones: Sequence[Expr], others: Sequence[Expr]) -> bool:
        return all(b in self._classes.get(a, ()) for a, b in zip(ones, others, strict=True))
