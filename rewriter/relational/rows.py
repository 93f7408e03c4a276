"""A relation, with what is known of its rows: their columns, their owners and their keys."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import Equality, Owner, OwnerKey, equalities, sessions, uncast
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Expr,
    Filter,
    Join,
    JoinKind,
    OwnerFacts,
    Relation,
    SensitiveColumn,
)
from pgveil.rewriter.relational.dependencies import Determined, TableGroup
from pgveil.rewriter.scope import Columns
from pgveil.rewriter.trees import columns_in, from_items, injected_in, operands


@dataclass(frozen=True, slots=True)
class PrivateSide:
    """One private table or subquery of a join."""

    relation: Relation
    table_group: TableGroup
    owner: Owner
    row_limit: int | None = None


@dataclass(frozen=True, slots=True)
class Rows:
    relation: Relation
    columns: Columns
    table_groups: tuple[TableGroup, ...]
    tables: Mapping[str, Columns] = field(default_factory=dict)
    # Until its WHERE is read, a join can hold several people's rows. After that there is at most one owner.
    owners: tuple[Owner, ...] = ()
    tied: tuple[Owner, ...] = ()  # Proven to be the person of a row in a block around this one.
    equalities: tuple[Equality, ...] = ()
    matches: tuple[Equality, ...] = ()  # Those of outer joins, which hold only where a row was found.
    private_sides: tuple[PrivateSide, ...] = ()
    sensitive_columns: tuple[SensitiveColumn, ...] = ()

    @property
    def owner(self) -> Owner:
        """Requires: at most one. Empty if these rows are public, or all one outer person's."""
        (owner,) = self.owners or ((),)
        return owner

    @property
    def scans(self) -> set[int]:
        return {scan for table_group in self.table_groups for scan in table_group.scans}

    def own_columns(self, root: object) -> list[ColumnValue]:
        scans = self.scans
        return [column for column in columns_in(root) if column.scan in scans]

    def where(self, *conditions: Expr) -> "Rows":
        relation = self.relation
        for condition in conditions:
            relation = Filter(relation, condition)
        found = (pair for condition in conditions for pair in equalities(condition))
        return replace(self, relation=relation, equalities=(*self.equalities, *found))

    def named(self, alias: str, names: Sequence[str] = ()) -> "Rows":
        columns = [
            (names[at] if at < len(names) else name, value) for at, (name, value) in enumerate(self.columns)
        ]
        columns = [(name, replace(v, label=name) if isinstance(v, ColumnValue) else v) for name, v in columns]
        return replace(self, columns=columns, tables={alias: columns})

    def given(
        self, values: Iterable[Expr] = (), *, scans: Iterable[int] = (), person: bool = False
    ) -> Determined:
        return Determined(
            self.table_groups, self.equalities, self.owner, values=values, scans=scans, person=person
        )

    def confined_by(self, keys: Sequence[Expr]) -> bool:
        """Whether rows that agree on the keys are all one person's. `WHERE id = 7` does not make them so."""
        return not self.owner or self._fixed_by(keys).person

    def sessions_among(self, keys: Sequence[Expr]) -> list[OwnerKey]:
        """Those that rows share if they agree on the keys."""
        return [each for each in sessions(self.owner) if each.values[0] in self._fixed_by(keys)]

    def _fixed_by(self, keys: Sequence[Expr]) -> Determined:
        joining = [pair for pair in self.equalities if not any(isinstance(side, Constant) for side in pair)]
        return Determined(self.table_groups, joining, self.owner, values=keys)

    def is_present(self, value: Expr) -> bool:
        """Whether a condition rules out that it is NULL."""
        tests = (each for each in _conditions(self.relation) if isinstance(each, Call))
        present = {uncast(each.arguments[0]) for each in tests if each.function.name == "IS NOT NULL"}
        return uncast(value) in present.union(*self.equalities)

    def may_be_null(self, value: Expr) -> bool:
        column = uncast(value)
        return (not isinstance(column, ColumnValue) or column.nullable) and not self.is_present(value)

    @property
    def one_row_each(self) -> bool:
        return bool(self.owner) and self.given(person=True).everything

    @property
    def owner_facts(self) -> OwnerFacts | None:
        joining = [pair for pair in self.equalities if len(columns_in(pair)) > 1]
        given = partial(Determined, self.table_groups, joining, self.owner)
        if (scans := given(person=True).scans) != self.given(person=True).scans:
            return None
        stored = self.scans - {item.number for item in from_items(self.relation) if injected_in(item)}
        if not any(given(scans=table_group.scans).scans >= stored for table_group in self.table_groups):
            return None  # A test could be what keeps a join from multiplying rows.
        owners = (self.owner, *(private_side.owner for private_side in self.private_sides))
        values = (value for owner in owners for owner_key in owner for value in owner_key.values)
        return OwnerFacts(frozenset(scans), frozenset(values))

    @property
    def row_limit(self) -> int | None:
        """That of a table whose rows the join does not multiply."""
        limits = [
            private_side.row_limit
            for private_side in self.private_sides
            if self.given(scans=private_side.table_group.scans).everything
        ]
        return min(filter(None, limits), default=None)

    @property
    def unique_keys(self) -> list[frozenset[ColumnValue]]:
        return [
            key for table_group in self.table_groups for key in table_group.keys if self.given(key).everything
        ]


def _conditions(relation: Relation) -> list[Expr]:
    """Some of those that every row meets."""
    if isinstance(relation, Filter):
        return [*_conditions(relation.input), *operands(Form.AND, relation.condition)]
    if isinstance(relation, Join) and relation.kind is not JoinKind.FULL:
        return _conditions(relation.left)
    return []
