"""Steps that are keyed by a session: a column whose values the steward says are each one person's.

That is never taken on trust. Each step is keyed by the owner as well, so a value that two people share
becomes two sessions. Joins do the same with any claimed key, in `joins.py`.
"""

from collections.abc import Sequence
from dataclasses import replace

from pgveil.model.errors import Unsupported
from pgveil.rewriter.ownership import OwnerKey
from pgveil.rewriter.plan import ColumnValue, Expr, Filter, Join, Relation
from pgveil.rewriter.relational.dependencies import TableGroup
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.trees import from_items

NULL_SESSIONS = "Rows whose session id is NULL are grouped for each person apart."


def within_person(
    rows: Rows, keys: Sequence[Expr], scanner: Scanner, remarks: set[str]
) -> tuple[Rows, tuple[Expr, ...]]:
    """The rows, and what to add to keys that name a session: its owner. Other keys need nothing."""
    if rows.confined_by(keys) or not (sessions := rows.sessions_among(keys)):
        return rows, ()
    if all(each.padded and not rows.is_present(each.values[0]) for each in sessions):
        raise Unsupported(
            "the rows to which an outer join gave no session would form one group of several people",
            hint="Add the person to the keys, or leave those rows out with IS NOT NULL.",
        )
    if all(rows.may_be_null(each.values[0]) for each in sessions):
        remarks.add(NULL_SESSIONS)
    rows, person = with_person(rows, scanner)
    return rows, (person,)


def with_person(rows: Rows, scanner: Scanner) -> tuple[Rows, Expr]:
    """The rows that have an owner, with the tables that lead to that owner joined in."""
    relation, person = scanner.with_person(rows.relation, rows.owner, by_id=True)
    table_groups = rows.table_groups
    # Each row meets one row of these. Outside any table group, their columns would pass for constants.
    if path := frozenset(item.number for item in from_items(relation)) - rows.scans:
        needs = frozenset[Expr](rows.own_columns(_new_steps(relation, rows)))
        table_groups += (TableGroup(path, (frozenset[ColumnValue](),), needs),)
    owner = dict.fromkeys((*rows.owner, OwnerKey(scanner.people(rows.owner), (), (person,), final=True)))
    return replace(rows, relation=relation, table_groups=table_groups, owners=(tuple(owner),)), person


def _new_steps(relation: Relation, rows: Rows) -> tuple[Expr | None, ...]:
    """The conditions that were put on top of the rows."""
    if relation is rows.relation:
        return ()
    assert isinstance(relation, Filter | Join)
    below = relation.input if isinstance(relation, Filter) else relation.left
    return (*_new_steps(below, rows), relation.condition)
