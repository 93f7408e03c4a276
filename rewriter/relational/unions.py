"""UNION, INTERSECT and EXCEPT below a release."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pgveil.model.errors import Unsupported
from pgveil.rewriter.ownership import Anchor, Party, sure, uncast
from pgveil.rewriter.plan import ColumnValue, Derived, Expr, Secret, Select, SetOperation, columns_in, written
from pgveil.rewriter.relational.dependencies import Unit
from pgveil.rewriter.relational.rows import Leaf, Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.scalar.calls import unify
from pgveil.rewriter.scalar.spellings import as_text
from pgveil.rewriter.types import TEXT, common_collation

_Pair = tuple[Expr, Expr]


def combine(operator: str, left: Rows, right: Rows, scanner: Scanner) -> Rows:
    if bool(left.party) != bool(right.party):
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
        outputs.append(
            ColumnValue(number, f"c{len(outputs)}", replace(kind, collation=collation), sensitive=sensitive)
        )
        return outputs[-1]

    def output(one: Expr, other: Expr) -> ColumnValue | None:
        found = (at for at, pair in enumerate(pairs) if tuple(map(uncast, pair)) == (one, other))
        return next((outputs[at] for at in found), None)

    both = zip(left.columns, right.columns, strict=True)
    columns = [(name, add(*unify(operator, [one, other])[0])) for (name, one), (_, other) in both]
    party: Party = ()
    for one, other in ((a, b) for a in left.party for b in right.party if a.target == b.target):
        values = tuple(filter(None, map(output, one.values, other.values)))
        if len(values) == len(one.values):
            trust = max(one.trust, other.trust, key=lambda each: each.value)
            final, shared = one.final and other.final, one.shared or other.shared
            party += (replace(one, values=values, trust=trust, final=final, shared=shared),)
    relations, secrets = (left.relation, right.relation), list(_paired_secrets(left.secrets, right.secrets))
    if operator != "UNION ALL":
        _check_comparable(operator, bool(left.party), party, [output(*pair) for _, pair in secrets])
    elif left.party:
        if (people := scanner.people(left.party)) != scanner.people(right.party):
            raise Unsupported(
                "UNION ALL of rows about different populations is not supported",
                hint="Aggregate each side first, or ask the steward to declare them the same people.",
            )
        relations, persons = zip(
            *(scanner.with_person(each.relation, each.party, by_id=True) for each in (left, right)),
            strict=True,
        )
        party += (Anchor(people, (), (add(*persons),), final=True),)
    carried = [replace(each, column=output(*pair) or add(*map(as_text, pair))) for each, pair in secrets]
    selects = (Select(relations[side], tuple(pair[side] for pair in pairs)) for side in (0, 1))
    relation, unit = Derived(number, SetOperation(operator, *selects)), Unit(frozenset({number}))
    rows = Rows(relation, columns, (unit,), secrets=tuple(carried))
    return replace(rows, parties=(party,), leaves=(Leaf(relation, unit, party),)) if party else rows


def _check_comparable(operator: str, private: bool, party: Party, secrets: Sequence[Expr | None]) -> None:
    """These operators compare whole rows, so the owner must be among what is compared."""
    if private and not sure(party):
        raise Unsupported(
            f"{operator} would compare the rows of different people here",
            hint="Select the person's key on both sides, or use UNION ALL, EXISTS or NOT EXISTS.",
        )
    if None in secrets:
        raise Unsupported(
            f"{operator} would lose a sensitive column, whose diversity must be checked",
            hint="Use UNION ALL, EXISTS or NOT EXISTS.",
        )


def _paired_secrets(ones: Sequence[Secret], others: Sequence[Secret]) -> Iterator[tuple[Secret, _Pair]]:
    """A side without the column has no value of it."""
    absent = written("NULL", "NULL::text", (), TEXT)
    for secret in {each.name: each for each in (*ones, *others)}.values():
        one, other = (
            next((each.column for each in side if each.name == secret.name), absent)
            for side in (ones, others)
        )
        yield secret, (one, other)
