"""UNION, INTERSECT and EXCEPT below a release."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import Owner, OwnerKey, session_advice, sessions, sure, uncast, unclaimed
from pgveil.rewriter.plan import (
    ColumnValue,
    Derived,
    Expr,
    Select,
    SensitiveColumn,
    SetOperation,
    SetOperator,
    written,
)
from pgveil.rewriter.relational.dependencies import TableGroup
from pgveil.rewriter.relational.rows import PrivateSide, Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.scalar.calls import unify
from pgveil.rewriter.scalar.spellings import as_text
from pgveil.rewriter.trees import columns_in
from pgveil.rewriter.types import TEXT, common_collation

_Pair = tuple[Expr, Expr]


class RowsOfSeveral(Unsupported):
    """All but UNION ALL compare whole rows, so the owner must be among what is compared."""

    def __init__(self, operator: SetOperator, pairs: Sequence[_Pair]) -> None:
        super().__init__(
            f"{operator} would compare the rows of different people here",
            hint="Select the person's key on both sides, or use UNION ALL, EXISTS or NOT EXISTS."
            + next(filter(None, map(session_advice, pairs)), ""),
        )


def combine(operator: SetOperator, left: Rows, right: Rows, scanner: Scanner) -> Rows:
    if bool(left.owner) != bool(right.owner):
        raise Unsupported(
            f"{operator} of private rows with rows that belong to nobody is not supported",
            hint="Aggregate the private side first.",
        )
    number, pairs, outputs = scanner.number(), list[_Pair](), list[ColumnValue]()

    def add(one: Expr, other: Expr) -> ColumnValue:
        pairs.append((one, other))
        kind = one.type if one.type == other.type else one.type.bare
        collation = common_collation([one.type, other.type])
        sensitive = any(column.sensitive for column in columns_in((one, other)))
        column = ColumnValue(number, f"c{len(outputs)}", replace(kind, collation=collation))
        outputs.append(replace(column, sensitive=sensitive, unclaimed=unclaimed([one, other])))
        return outputs[-1]

    def output(one: Expr, other: Expr) -> ColumnValue | None:
        found = (at for at, pair in enumerate(pairs) if tuple(map(uncast, pair)) == (one, other))
        return next((outputs[at] for at in found), None)

    both = zip(left.columns, right.columns, strict=True)
    columns = [(name, add(*unify(operator, [one, other])[0])) for (name, one), (_, other) in both]
    owner: Owner = ()
    for one, other in ((a, b) for a in left.owner for b in right.owner if a.target == b.target):
        values = tuple(filter(None, map(output, one.values, other.values)))
        if len(values) == len(one.values):
            trust = max(one.trust, other.trust, key=lambda each: each.value)
            final, shared = one.final and other.final, one.shared or other.shared
            padded = one.padded or other.padded
            owner += (replace(one, values=values, trust=trust, final=final, shared=shared, padded=padded),)
    relations, sensitive_columns = (
        (left.relation, right.relation),
        list(_paired_sensitive_columns(left.sensitive_columns, right.sensitive_columns)),
    )
    # Rows of one session are compared with their owner, whom UNION ALL always carries.
    by_session = not sure(owner) and any(not each.padded for each in sessions(owner))
    if operator is not SetOperator.UNION_ALL:
        if left.owner and not (sure(owner) or by_session):
            raise RowsOfSeveral(operator, pairs)
        _check_keeps_sensitive(operator, [output(*pair) for _, pair in sensitive_columns])
    if left.owner and (operator is SetOperator.UNION_ALL or by_session):
        if (people := scanner.people(left.owner)) != scanner.people(right.owner):
            raise Unsupported(
                "UNION ALL of rows about different populations is not supported",
                hint="Aggregate each side first, or ask the steward to declare them the same people.",
            )
        relations, persons = zip(
            *(scanner.with_person(each.relation, each.owner, by_id=True) for each in (left, right)),
            strict=True,
        )
        owner += (OwnerKey(people, (), (add(*persons),), final=True),)
    carried = [
        replace(each, column=output(*pair) or add(*map(as_text, pair))) for each, pair in sensitive_columns
    ]
    selects = (Select(relations[side], tuple(pair[side] for pair in pairs)) for side in (0, 1))
    relation, table_group = Derived(number, SetOperation(operator, *selects)), TableGroup(frozenset({number}))
    rows = Rows(relation, columns, (table_group,), sensitive_columns=tuple(carried))
    return (
        replace(rows, owners=(owner,), private_sides=(PrivateSide(relation, table_group, owner),))
        if owner
        else rows
    )


def _check_keeps_sensitive(operator: SetOperator, sensitive_columns: Sequence[Expr | None]) -> None:
    if None in sensitive_columns:
        raise Unsupported(
            f"{operator} would lose a sensitive column, whose diversity must be checked",
            hint="Use UNION ALL, EXISTS or NOT EXISTS.",
        )


def _paired_sensitive_columns(
    ones: Sequence[SensitiveColumn], others: Sequence[SensitiveColumn]
) -> Iterator[tuple[SensitiveColumn, _Pair]]:
    """A side without the column has no value of it."""
    absent = written(Form.NULL, "NULL::text", (), TEXT)
    for sensitive in {each.name: each for each in (*ones, *others)}.values():
        one, other = (
            next((each.column for each in side if each.name == sensitive.name), absent)
            for side in (ones, others)
        )
        yield sensitive, (one, other)
