"""Joins, and the rule that every joined row has one owner."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import (
    SESSION,
    Owner,
    OwnerKey,
    Proof,
    Trust,
    coalesce,
    equalities,
    session_advice,
    sessions,
    without_shared,
)
from pgveil.rewriter.plan import (
    ColumnValue,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    Join,
    JoinKind,
    Node,
    Select,
    Subquery,
    Ties,
    written,
)
from pgveil.rewriter.relational.dependencies import Determined, TableGroup
from pgveil.rewriter.relational.rows import PrivateSide, Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.scalar.citext import operator_for
from pgveil.rewriter.scope import Columns
from pgveil.rewriter.trees import outside_columns, rewrite, substitute
from pgveil.rewriter.types import BOOL, INT8

# The most rows that one person can make a join of their own rows produce.
MAX_JOINED_ROWS = 10**9


class DifferentPeople(Unsupported):
    def __init__(self, construct: str, rows: Rows, around: Sequence[Owner] = ()) -> None:
        super().__init__(
            f"{construct} could mix the rows of different people",
            hint="Equate the person's key, or a foreign key on the path to it, with a plain = and AND. "
            "Or aggregate each side across people first, and join the answers."
            + session_advice(_possible_sessions(rows, around)),
        )


def _possible_sessions(rows: Rows, around: Sequence[Owner]) -> Sequence[Expr]:
    """Two columns that would tie the rows to one person, if both were the ids of sessions."""
    owners = (*rows.owners, *around)
    claimed = {each.values[0] for owner in owners for each in sessions(owner)}
    for pair in rows.equalities:
        columns = [
            each for each in pair if isinstance(each, ColumnValue) and (each.unclaimed or each in claimed)
        ]
        if len({column.scan for column in columns}) == 2 and not claimed.issuperset(columns):
            return columns
    return ()


def inner(left: Rows, right: Rows, condition: Expr | None = None) -> Rows:
    return Rows(
        Join(left.relation, right.relation, condition),
        [*left.columns, *right.columns],
        left.table_groups + right.table_groups,
        {**left.tables, **right.tables},
        left.owners + right.owners,
        left.tied + right.tied,
        (*left.equalities, *right.equalities, *equalities(condition)),
        left.matches + right.matches,
        left.private_sides + right.private_sides,
        left.sensitive_columns + right.sensitive_columns,
    )


def outer(kept: Rows, optional: Rows, condition: Expr, scanner: Scanner) -> Rows:
    """A left join. Whether a row finds a match must depend on its own person's rows alone."""
    if optional.owners and not kept.owners:
        raise Unsupported(
            "an outer join that keeps unmatched public rows is not supported: they would tell who is missing",
            hint="Use an inner join, or start FROM with the public rows and aggregate in the same SELECT.",
        )
    optional = merge_owners(optional, scanner)
    proof, owners = Proof(inner(kept, optional, condition).equalities), list(kept.owners)
    for owner in optional.owners:
        telling = without_shared(owner, kept.owners)
        at = next((at for at, own in enumerate(kept.owners) if proof.tie(own, telling)), None)
        if at is None:
            raise DifferentPeople("this outer join", inner(kept, optional, condition))
        for check in _checks(proof, kept.owners[at], owner, scanner):
            condition = written(Form.AND, "{0} AND {1}", (condition, check), BOOL)
        owners[at] += _where_present(owner)
    matches = (*optional.equalities, *equalities(condition))
    single = Determined(optional.table_groups, matches, (), person=bool(optional.owners)).everything
    needs = frozenset[Expr](outside_columns((condition, optional.relation)))
    return replace(
        inner(kept, _nullable(optional)),
        relation=Join(kept.relation, optional.relation, condition, JoinKind.LEFT),
        table_groups=(
            *kept.table_groups,
            TableGroup(frozenset(optional.scans), (frozenset(),) if single else (), needs),
        ),
        owners=tuple(owners),
        equalities=kept.equalities,
        matches=(*kept.matches, *optional.matches, *matches),
    )


def full(left: Rows, right: Rows, condition: Expr, scanner: Scanner) -> Rows:
    left, right = merge_owners(left, scanner), merge_owners(right, scanner)
    both = inner(_nullable(left), _nullable(right), condition)
    proof = Proof(both.equalities)
    if (
        len(left.owners) == len(right.owners) == 1
        and (tie := proof.tie(*both.owners))
        and tie[0].key == SESSION
    ):
        left, right = _with_owner_named(left, scanner), _with_owner_named(right, scanner)
        same = _same_person(Form.EQUALS, left.owner[-1].values[0], right.owner[-1].values[0])
        condition = written(Form.AND, "{0} AND {1}", (condition, same), BOOL)
        both = inner(_nullable(left), _nullable(right), condition)
    owners: tuple[Owner, ...] = ()
    if both.owners:
        tie = Proof(both.equalities).tie(*both.owners) if len(left.owners) == len(right.owners) == 1 else None
        if not tie or any(owner_key.trust is not Trust.SURE for owner_key in tie):
            raise DifferentPeople("this full join", both)
        either = [
            replace(
                a, values=tuple(map(coalesce, *order)), final=a.final and b.final, padded=a.padded or b.padded
            )
            for a in left.owner
            for b in right.owner
            if (a.trust is b.trust is Trust.SURE or a.key == SESSION)
            and Proof(both.equalities).tie((a,), (b,))
            for order in ((a.values, b.values), (b.values, a.values))
        ]
        owners = ((*either, *_where_present(left.owner + right.owner)),)
    return replace(
        both,
        relation=Join(left.relation, right.relation, condition, JoinKind.FULL),
        table_groups=(TableGroup(frozenset(both.scans)),),
        owners=owners,
        equalities=(),
        matches=both.matches + both.equalities,
    )


def _with_owner_named(rows: Rows, scanner: Scanner) -> Rows:
    """Its last owner key is the person's id."""
    person = OwnerKey(
        scanner.people(rows.owner), (), (scanner.person(rows.owner, must_exist=True),), final=True
    )
    return replace(rows, owners=((*rows.owner, person),))


def _where_present(owner: Owner) -> Owner:
    def loosen(owner_key: OwnerKey) -> OwnerKey:
        if owner_key.trust is Trust.SURE:
            return replace(owner_key, trust=Trust.WHERE_PRESENT)
        return replace(owner_key, padded=True) if owner_key.key == SESSION else owner_key

    return tuple(map(loosen, owner))


def _nullable(rows: Rows) -> Rows:
    def loosen(columns: Columns) -> Columns:
        # A column that USING has merged can be a cast of another.
        return [(name, rewrite(value, _as_nullable)) for name, value in columns]

    return replace(
        rows, columns=loosen(rows.columns), tables={name: loosen(each) for name, each in rows.tables.items()}
    )


def _as_nullable(node: Node) -> Node:
    return replace(node, nullable=True) if isinstance(node, ColumnValue) else node


def _checks(proof: Proof, one: Owner, other: Owner, scanner: Scanner) -> list[Expr]:
    """Where a tie rests on the steward's word, a condition that makes it true."""
    tie = proof.tie(one, other)
    assert tie is not None
    if all(owner_key.trust is not Trust.CLAIMED for owner_key in tie):
        scanner.note_tie(tie[0])
        return []
    return [_same_person(Form.SAME_OWNER, scanner.person(one), scanner.person(other))]


def _same_person(form: Form, one: Expr, other: Expr) -> Expr:
    return written(form, f"{{0}} {operator_for('=', one.type, other.type)} {{1}}", (one, other), BOOL)


def merge_owners(rows: Rows, scanner: Scanner) -> Rows:
    proof, owners = Proof(rows.equalities), list(rows.owners)
    while pair := next((pair for pair in combinations(owners, 2) if proof.tie(*pair)), None):
        rows = rows.where(*_checks(proof, *pair, scanner))
        owners = [pair[0] + pair[1], *(owner for owner in owners if owner not in pair)]
    return replace(rows, owners=tuple(owners))


def settle_owner(rows: Rows, around: Sequence[Owner], scanner: Scanner) -> Rows:
    """Ensures: each row is made of one person's rows, or of those of the person in the block around."""
    rows = merge_owners(rows, scanner)
    proof, free, tied = Proof(rows.equalities), [], list(rows.tied)
    for owner in rows.owners:
        telling = without_shared(owner, around)
        if other := next((each for each in around if proof.tie(telling, each)), None):
            rows = rows.where(*_checks(proof, owner, other, scanner))
            tied.append(owner)
        else:
            free.append(owner)
    if len(free) + bool(free and tied) > 1:
        raise DifferentPeople("this join", rows, around)
    return replace(rows, owners=tuple(free), tied=tuple(tied))


def cap_rows(rows: Rows, scanner: Scanner) -> tuple[Rows, int | None]:
    """Leave out people with very many rows on a side of a many-to-many join. Returns the cap, if any."""
    sides = _multiplying_sides(rows)
    if len(sides) < 2:
        return rows, None
    cap, relation = round(MAX_JOINED_ROWS ** (1 / len(sides))), rows.relation
    for side in sides:
        person, number = scanner.person(side.owner), scanner.number()
        counts = Derived(
            number,
            Select(side.relation, (person, ExactAggregate("count(*)", (), INT8, Ties.IGNORED)), keys=1),
        )
        who, count = ColumnValue(number, "c0", person.type), ColumnValue(number, "c1", INT8)
        over_cap = Filter(counts, written("cap", f"{{0}} IS NOT NULL AND {{1}} > {cap}", (who, count), BOOL))
        equals = operator_for("=", person.type)
        not_in = "{0} NOT IN {1}" if equals == "=" else f"NOT {{0}} {equals} ANY {{1}}"
        allowed = written(
            Form.UNDER_CAP, not_in, (person, Subquery(Select(over_cap, (who,)), who.type)), BOOL
        )
        relation = substitute(relation, {side.relation: Filter(side.relation, allowed)})
    return replace(rows, relation=relation), cap


def _multiplying_sides(rows: Rows) -> list[PrivateSide]:
    """As few private tables as fix the rows of all the others."""
    private_sides = [
        private_side for private_side in rows.private_sides if not private_side.table_group.needs
    ]
    table_groups = [*(private_side.table_group for private_side in private_sides), *rows.table_groups]
    sides = list(private_sides)
    for private_side in private_sides:
        others = [side for side in sides if side is not private_side]
        scans = [scan for side in others for scan in side.table_group.scans]
        if (
            others
            and private_side.table_group.scans
            <= Determined(table_groups, rows.equalities + rows.matches, (), scans=scans, person=True).scans
        ):
            sides = others
    return sides
