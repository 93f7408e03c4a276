"""Read declared tables, and follow their keys to the person."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from pgveil.model.errors import ClientError, TooLarge, Unsupported
from pgveil.model.policy import Column, Link, Name, Table
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import SESSION, Owner, OwnerKey, Trust, sure
from pgveil.rewriter.plan import (
    ColumnValue,
    Derived,
    Expr,
    Filter,
    Join,
    Relation,
    Scan,
    Select,
    SensitiveColumn,
    Subquery,
    written,
)
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.relational.dependencies import TableGroup
from pgveil.rewriter.relational.rows import PrivateSide, Rows
from pgveil.rewriter.row_filters import bind_in_database_zone, parse_filter, refuse_money
from pgveil.rewriter.scalar.calls import placeholders
from pgveil.rewriter.scalar.expressions import bind_condition
from pgveil.rewriter.scalar.moment_text import NO_ORDER, SESSION_ORDER
from pgveil.rewriter.scalar.spellings import as_text
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.trees import nodes, output_column, substitute
from pgveil.rewriter.types import BOOL, INT8, Type, column_type

MAX_RELATIONS = 200

_INTERNAL = Type("internal", opaque=True)
_ONE = written("one", "1", (), INT8)
_ID_KINDS = ("int4", "int8", "text", "varchar", "bpchar", "uuid")


class Scanner:
    """Serves one input. Numbers start again for each, so that two inputs that ask the same are equal."""

    def __init__(self, context: Context) -> None:
        self._catalog = context.catalog
        self._numbers = itertools.count(1)
        self._tied_by_count = set[Name]()

    def number(self) -> int:
        if (number := next(self._numbers)) > MAX_RELATIONS:
            raise TooLarge(
                f"an aggregate reads over {MAX_RELATIONS} tables and subqueries", hint="Split it up."
            )
        return number

    def scan(self, table: Table, only: bool = False) -> Rows:
        check_usable(table)
        scan = Scan(self.number(), table.name, only)
        stored = (*table.columns, *table.hidden_columns)
        values = _stored_values(table, scan.number)
        keys = tuple(
            frozenset(map(values.__getitem__, key)) for key in (table.primary_key, *table.unique_keys) if key
        )
        table_group = TableGroup(
            frozenset({scan.number}), keys, per_person=bool(table.ownership and table.ownership.one_row_each)
        )
        rows = Rows(scan, [(each.name, values[each.name]) for each in table.columns], (table_group,)).named(
            table.name.name
        )
        row_filter = self._filter(table, values) if table.row_filter else None
        if table.ownership is None:  # Here an analyst's expression can fail, and quote the row.
            return replace(rows, relation=replace(scan, barrier=row_filter))
        if row_filter:
            rows = rows.where(row_filter)
        if table.ownership.details:
            rows = self._copies(rows, table, values)
        else:
            owner = self._owner_keys(table, scan.number, values)
            rows = replace(
                rows, owners=(owner,), private_sides=(PrivateSide(scan, table_group, owner, table.row_limit),)
            )
            if any(self._catalog.tables[link.table].row_filter for link in table.ownership.path):
                parent, found = self._follow(self._link(table.ownership.path[0], values, Trust.SURE)[0])
                rows = rows.where(exists(Filter(parent.relation, found)))
        sensitive_columns = tuple(
            SensitiveColumn(
                identifier(*table.name, each.name), _comparable(values[each.name]), each.diversity
            )
            for each in stored
            if each.diversity
        )
        return replace(rows, sensitive_columns=sensitive_columns)

    def _copies(self, rows: Rows, table: Table, values: dict[str, ColumnValue]) -> Rows:
        """A table of details, with each row once for each person who points at it.

        Ensures: a person's copies do not depend on who else points at the same rows.
        """
        assert table.ownership is not None
        step = table.ownership.path[0]
        holder = self._catalog.tables[step.table]
        holders = self.scan(holder)
        relation, person = self.with_person(holders.relation, holders.owner, by_id=True)
        stored = _stored_values(holder, min(holders.scans))  # The table itself is numbered first.
        columns = (*(stored[name] for name in step.referenced), person)
        pairs = Derived(self.number(), Select(relation, columns, keys=len(columns)))
        *pointers, whose = (output_column(pairs.number, at, value) for at, value in enumerate(columns))
        whose = replace(whose, nullable=False)

        key = {name: values[name] for name in sorted(step.columns)}
        found = _all_equal([values[name] for name in step.columns], pointers, step.operator_schemas)
        copies = Join(rows.relation, pairs, found)
        owner = (
            OwnerKey(table.ownership.people, (), (whose,), final=True),
            OwnerKey(table.name, tuple(key), tuple(key.values()), Trust.CLAIMED),
            *self._agreeing(table, values),
        )
        # The table's own keys repeat, once for each owner.
        copy_key = frozenset({*(replace(column, nullable=False) for column in key.values()), whose})
        table_group = TableGroup(
            frozenset({*rows.scans, pairs.number}),
            (copy_key,) if _has_index(table, step.columns) else (),
            per_person=table.ownership.one_row_each,
        )
        private_side = PrivateSide(copies, table_group, owner, table.row_limit)
        return replace(
            rows, relation=copies, table_groups=(table_group,), owners=(owner,), private_sides=(private_side,)
        )

    def _filter(self, table: Table, values: dict[str, ColumnValue]) -> Expr:
        condition = parse_filter(table.row_filter or "")
        try:
            scope = Scope(
                list(values.items()), {}, (), self._catalog.enums, bind_special=bind_in_database_zone
            )
            test = bind_condition(condition, scope)
            refuse_money(test)
        except Unsupported as refusal:
            raise Unsupported(
                f'the row filter of "{table.name.name}" cannot be applied: {refusal}',
                hint="Ask the steward to rewrite it.",
            ) from None
        # The analyst's DateStyle must not decide which rows pass.
        test = substitute(test, {SESSION_ORDER: NO_ORDER})
        return written(Form.ROW_FILTER, "{0}", (test,), BOOL)

    def _owner_keys(self, table: Table, number: int, values: dict[str, ColumnValue]) -> Owner:
        ownership = table.ownership
        assert ownership is not None
        owner_keys = [
            owner_key for link in ownership.path[:1] for owner_key in self._link(link, values, Trust.SURE)
        ]
        owner_keys += self._agreeing(table, values)
        owner_keys += [
            OwnerKey(ownership.people, SESSION, (values[each.name],), Trust.CLAIMED)
            for each in table.columns
            if each.belongs_to_person
        ]
        rows_are_people = not ownership.path and not ownership.person
        for key in filter(None, (table.primary_key, *table.unique_keys, *table.visible_checked_keys)):
            columns = tuple(values[name] for name in sorted(key))
            trust = Trust.WHERE_PRESENT if any(column.nullable for column in columns) else Trust.SURE
            owner_keys.append(OwnerKey(table.name, tuple(sorted(key)), columns, trust, final=rows_are_people))
        if rows_are_people:
            place = tuple(
                ColumnValue(number, name, _INTERNAL, nullable=False) for name in ("tableoid", "ctid")
            )
            owner_keys.append(OwnerKey(ownership.people, (), (_as_one(place),), final=True))
        elif not ownership.path and ownership.person:
            owner_keys.append(OwnerKey(ownership.people, (), (values[ownership.person],), final=True))
        return tuple(owner_keys)

    def _agreeing(self, table: Table, values: dict[str, ColumnValue]) -> list[OwnerKey]:
        return [
            owner_key
            for link in table.agreeing_links
            for owner_key in self._link(link, values, Trust.CLAIMED)
        ]

    def _link(self, link: Link, values: dict[str, ColumnValue], trust: Trust) -> list[OwnerKey]:
        """The parent's row first. Then the rows nearer to the person whose keys are part of this one."""
        parent = self._catalog.tables[link.table].ownership
        assert parent is not None
        key, columns, schemas = zip(
            *sorted(zip(link.referenced, link.columns, link.operator_schemas, strict=True)), strict=True
        )
        pointers = {name: values[column] for name, column in zip(key, columns, strict=True)}
        if parent.details:
            return [OwnerKey(link.table, key, tuple(pointers.values()), Trust.CLAIMED, shared=True)]
        is_person = link.validated and not parent.path and not parent.person
        owner_keys = [OwnerKey(link.table, key, tuple(pointers.values()), trust, is_person, schemas)]
        if parent.path:
            if _implies_parent(link, pointers, parent.path[0].columns):
                owner_keys += self._link(parent.path[0], pointers, trust)
        elif parent.person:
            present = _implies_parent(link, pointers, (parent.person,))
            if present or key == (parent.person,):
                owner_keys.append(OwnerKey(parent.people, (), (pointers[parent.person],), trust, present))
        return owner_keys

    def with_person(self, relation: Relation, owner: Owner, *, by_id: bool = False) -> tuple[Relation, Expr]:
        """The rows that have an owner, and that owner. With `by_id` it is comparable between queries."""
        while (person := _person(owner, by_id)) is None:
            parent, condition = self._follow(self._nearest(owner))
            relation, owner = Join(relation, parent.relation, condition), parent.owner
        if not isinstance(person, ColumnValue) or person.nullable:
            relation = Filter(relation, written(Form.HAS_OWNER, "{0} IS NOT NULL", (person,), BOOL))
        return relation, person

    def people(self, owner: Owner) -> Name:
        owner_key = sure(owner)[0]
        ownership = self._catalog.tables[owner_key.table].ownership
        return ownership.people if ownership else owner_key.table

    def person(self, owner: Owner, *, must_exist: bool = False) -> Expr:
        """The owner's id as an expression, for where no join can be added.

        Unless `must_exist`, it may be an id that nobody has. `with_person` leaves those rows out later.
        """
        if (person := _person(owner, by_id=True)) is not None:
            return person
        step = self._nearest(owner)
        table = self._catalog.tables[step.table]
        is_indexed = _has_index(table, step.key)
        if not (must_exist or is_indexed) and _is_persons_id(step, table):
            return step.values[0]  # Looking it up would read the whole table for each row.
        if _is_counted(table, step.key):
            return self._person_by_join(step, must_exist)
        parent, condition = self._follow(step)
        person = self.person(parent.owner, must_exist=must_exist)
        select = Select(Filter(parent.relation, condition), (person,))
        if not is_indexed:  # A hidden key can lose its index unnoticed, and a second row would be an error.
            first = Derived(self.number(), replace(select, order=((0, ""),), limit=_ONE))
            select = Select(first, (output_column(first.number, 0, person),))
        return Subquery(select, person.type)

    def _person_by_join(self, step: OwnerKey, must_exist: bool) -> Expr:
        """For a key without an index. `join_lookups` turns it into a join, which reads the table once.

        Ensures: if the key has repeated since its count, the least of its owners is taken.
        """
        table = self._catalog.tables[step.table]
        parent = self.scan(table)
        stored = _stored_values(table, min(parent.scans))
        columns = (*(stored[name] for name in step.key), self.person(parent.owner, must_exist=must_exist))
        order = tuple((at, "") for at in range(len(columns)))
        owners = Derived(self.number(), Select(parent.relation, columns, None, len(step.key), order))
        *key, person = (output_column(owners.number, at, value) for at, value in enumerate(columns))
        person = replace(person, nullable=True)
        found = _all_equal(step.values, key, step.operator_schemas or ["pg_catalog"] * len(key))
        subquery = Subquery(Select(Filter(owners, found), (person,)), person.type)
        return written(Form.OWNER_LOOKUP, "{0}", (subquery,), person.type)

    def note_tie(self, owner_key: OwnerKey) -> None:
        """Two rows were taken for one person's because they agree on this key."""
        table = self._catalog.tables.get(owner_key.table)
        if table and _is_counted(table, owner_key.key) and not _names_person(owner_key.key, table):
            self._tied_by_count.add(table.name)

    def may_mix_owners(self, relation: Relation) -> bool:
        """Whether a row could join two owners, should a key without an index have repeated since its count.

        That takes two scans of its table. With one, that scan's row decides the owner.
        """
        scans = {node for node in nodes(relation) if isinstance(node, Scan)}
        return any(sum(scan.table == name for scan in scans) > 1 for name in self._tied_by_count)

    def _nearest(self, owner: Owner) -> OwnerKey:
        """The key of the table that is nearest to the person."""
        tables = self._catalog.tables

        def distance(owner_key: OwnerKey) -> int:
            ownership = tables[owner_key.table].ownership
            return len(ownership.path) if ownership else 0

        return min((each for each in sure(owner) if each.key), key=distance)

    def _follow(self, owner_key: OwnerKey) -> tuple[Rows, Expr]:
        parent = self.scan(self._catalog.tables[owner_key.table])
        (number,) = parent.scans
        schemas = owner_key.operator_schemas or ["pg_catalog"] * len(owner_key.key)
        key = [
            ColumnValue(number, name, replace(value.type, collation=None))
            for name, value in zip(owner_key.key, owner_key.values, strict=True)
        ]
        return parent, _all_equal(owner_key.values, key, schemas)


def _stored_values(table: Table, scan: int) -> dict[str, ColumnValue]:
    return {
        each.name: ColumnValue(
            scan,
            each.name,
            column_type(each),
            not each.not_null,
            range=each.range,
            sensitive=bool(each.diversity),
            unclaimed=((table.name, each.name),) if _could_be_session(table, each) else (),
        )
        for each in (*table.columns, *table.hidden_columns)
    }


def _has_index(table: Table, key: Sequence[str]) -> bool:
    """False for a hidden key too, of which the policy does not say."""
    return set(key) in map(set, (table.primary_key, *table.unique_keys))


def _is_counted(table: Table, key: Sequence[str]) -> bool:
    return set(key) in map(set, table.checked_keys)


def _names_person(key: tuple[str, ...], table: Table) -> bool:
    return table.ownership is not None and not table.ownership.path and key == (table.ownership.person,)


def _is_persons_id(pointer: OwnerKey, table: Table) -> bool:
    """Whether it points at the person column, and compares just as that does."""
    return _names_person(pointer.key, table) and (
        pointer.values[0].type == _stored_values(table, 0)[pointer.key[0]].type
    )


def _could_be_session(table: Table, column: Column) -> bool:
    """Whether nothing in the policy says what else it is. Only hints depend on this."""
    ownership = table.ownership
    if ownership is None or ownership.details or column_type(column).kind not in _ID_KINDS:
        return False
    is_key = (column.name,) in (link.columns for link in (*table.foreign_keys, *ownership.path[:1]))
    is_person = not ownership.path and column.name == ownership.person
    return not (is_key or is_person or column.belongs_to_person or column.range or column.values)


def _all_equal(ones: Sequence[Expr], others: Sequence[Expr], schemas: Sequence[str]) -> Expr:
    """By the operators of a key."""
    tests = tuple(
        written(Form.LINK, f"{{0}} {_equals(schema)} {{1}}", (one, other), BOOL)
        for one, other, schema in zip(ones, others, schemas, strict=True)
    )
    return written(Form.AND, placeholders(len(tests), " AND "), tests, BOOL)


def exists(relation: Relation) -> Expr:
    return written(Form.EXISTS, "EXISTS {0}", (Subquery(Select(relation, ()), BOOL),), BOOL)


def check_usable(table: Table) -> None:
    if table.problem:
        message = f'"{table.name.name}" cannot be queried: {table.problem}'
        raise ClientError(
            message, hint="Try again. If it lasts, ask the steward to declare it again.", sqlstate="55000"
        )


def _comparable(sensitive: ColumnValue) -> Expr:
    """Nothing further on may read an opaque value, since its ties cannot be broken."""
    return as_text(sensitive) if sensitive.type.kind == "opaque" else sensitive


def _implies_parent(link: Link, pointers: dict[str, ColumnValue], part: tuple[str, ...]) -> bool:
    """Whether every row that has this part of the key has a parent. A key with a NULL goes unchecked."""
    rest = (pointer for name, pointer in pointers.items() if name not in part)
    return link.validated and pointers.keys() >= set(part) and not any(each.nullable for each in rest)


def _person(owner: Owner, by_id: bool) -> Expr | None:
    found = (owner_key for owner_key in sure(owner) if owner_key.final and not (by_id and owner_key.key))
    owner_key = next(found, None)
    return _as_one(owner_key.values) if owner_key else None


def _as_one(values: tuple[Expr, ...]) -> Expr:
    return (
        values[0]
        if len(values) == 1
        else written("ROW", f"ROW({placeholders(len(values))})", values, _INTERNAL)
    )


def _equals(schema: str) -> str:
    return f"OPERATOR({identifier(schema)}.=)".replace("{", "{{").replace("}", "}}")
