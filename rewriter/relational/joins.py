"""Joins, and the rule that every joined row has one owner."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from pgveil.model.errors import Unsupported
from pgveil.rewriter.ownership import Anchor, Party, Proof, Trust, coalesce, equalities, without_shared
from pgveil.rewriter.plan import (
    ColumnValue,
    Derived,
    Expr,
    Filter,
    Fold,
    Join,
    Select,
    Subquery,
    Ties,
    outside_columns,
    substitute,
    written,
)
from pgveil.rewriter.relational.dependencies import Determined, Unit
from pgveil.rewriter.relational.rows import Leaf, Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.scope import Columns
from pgveil.rewriter.types import BOOL, INT8

# The most rows that one person can make a join of their own rows produce.
MAX_JOINED_ROWS = 10**9


class DifferentPeople(Unsupported):
    def __init__(self, construct: str) -> None:
        super().__init__(
            f"{construct} could mix the rows of different people",
            hint="Equate the person's key, or a foreign key on the path to it, with a plain = and AND. "
            "Or aggregate each side across people first, and join the answers.",
        )


def inner(left: Rows, right: Rows, condition: Expr | None = None) -> Rows:
    return Rows(
        Join(left.relation, right.relation, condition),
        [*left.columns, *right.columns],
        left.units + right.units,
        {**left.tables, **right.tables},
        left.parties + right.parties,
        left.tied + right.tied,
        (*left.equalities, *right.equalities, *equalities(condition)),
        left.matches + right.matches,
        left.leaves + right.leaves,
        left.secrets + right.secrets,
    )


def outer(kept: Rows, optional: Rows, condition: Expr, scanner: Scanner) -> Rows:
    """A left join. Whether a row finds a match must depend on its own person's rows alone."""
    if optional.parties and not kept.parties:
        raise Unsupported(
            "an outer join that keeps unmatched public rows is not supported: they would tell who is missing",
            hint="Use an inner join. To list every public row, aggregate first and then join the answer.",
        )
    optional = merge_parties(optional, scanner)
    proof, parties = Proof(inner(kept, optional, condition).equalities), list(kept.parties)
    for party in optional.parties:
        telling = without_shared(party, kept.parties)
        at = next((at for at, own in enumerate(kept.parties) if proof.tie(own, telling)), None)
        if at is None:
            raise DifferentPeople("this outer join")
        for check in _checks(proof, kept.parties[at], party, scanner):
            condition = written("AND", "{0} AND {1}", (condition, check), BOOL)
        parties[at] += _where_present(party)
    matches = (*optional.equalities, *equalities(condition))
    single = Determined(optional.units, matches, (), person=bool(optional.parties)).everything
    needs = frozenset[Expr](outside_columns((condition, optional.relation)))
    return replace(
        inner(kept, _nullable(optional)),
        relation=Join(kept.relation, optional.relation, condition, "LEFT"),
        units=(*kept.units, Unit(frozenset(optional.scans), (frozenset(),) if single else (), needs)),
        parties=tuple(parties),
        equalities=kept.equalities,
        matches=(*kept.matches, *optional.matches, *matches),
    )


def full(left: Rows, right: Rows, condition: Expr, scanner: Scanner) -> Rows:
    left, right = merge_parties(left, scanner), merge_parties(right, scanner)
    both = inner(_nullable(left), _nullable(right), condition)
    parties: tuple[Party, ...] = ()
    if both.parties:
        tie = (
            Proof(both.equalities).tie(*both.parties)
            if len(left.parties) == len(right.parties) == 1
            else None
        )
        if not tie or any(anchor.trust is not Trust.SURE for anchor in tie):
            raise DifferentPeople("this full join")
        either = [
            replace(a, values=tuple(map(coalesce, *order)), final=a.final and b.final)
            for a in left.party
            for b in right.party
            if a.trust is b.trust is Trust.SURE and Proof(both.equalities).tie((a,), (b,))
            for order in ((a.values, b.values), (b.values, a.values))
        ]
        parties = ((*either, *_where_present(left.party + right.party)),)
    return replace(
        both,
        relation=Join(left.relation, right.relation, condition, "FULL"),
        units=(Unit(frozenset(both.scans)),),
        parties=parties,
        equalities=(),
        matches=both.matches + both.equalities,
    )


def _where_present(party: Party) -> Party:
    return tuple(
        replace(each, trust=Trust.WHERE_PRESENT) if each.trust is Trust.SURE else each for each in party
    )


def _nullable(rows: Rows) -> Rows:
    def loosen(columns: Columns) -> Columns:
        return [(name, replace(v, nullable=True) if isinstance(v, ColumnValue) else v) for name, v in columns]

    return replace(
        rows, columns=loosen(rows.columns), tables={name: loosen(each) for name, each in rows.tables.items()}
    )


def _checks(proof: Proof, one: Party, other: Party, scanner: Scanner) -> list[Expr]:
    """Where a tie rests on the steward's word, a condition that makes it true."""
    tie: Sequence[Anchor] = proof.tie(one, other) or ()
    if all(anchor.trust is not Trust.CLAIMED for anchor in tie):
        return []
    return [written("same person", "{0} = {1}", (scanner.person(one), scanner.person(other)), BOOL)]


def merge_parties(rows: Rows, scanner: Scanner) -> Rows:
    proof, parties = Proof(rows.equalities), list(rows.parties)
    while pair := next((pair for pair in combinations(parties, 2) if proof.tie(*pair)), None):
        rows = rows.where(*_checks(proof, *pair, scanner))
        parties = [pair[0] + pair[1], *(party for party in parties if party not in pair)]
    return replace(rows, parties=tuple(parties))


def settle_owner(rows: Rows, around: Sequence[Party], scanner: Scanner) -> Rows:
    """Ensures: each row is made of one person's rows, or of those of the person in the block around."""
    rows = merge_parties(rows, scanner)
    proof, free, tied = Proof(rows.equalities), [], list(rows.tied)
    for party in rows.parties:
        telling = without_shared(party, around)
        if other := next((each for each in around if proof.tie(telling, each)), None):
            rows = rows.where(*_checks(proof, party, other, scanner))
            tied.append(party)
        else:
            free.append(party)
    if len(free) + bool(free and tied) > 1:
        raise DifferentPeople("this join")
    return replace(rows, parties=tuple(free), tied=tuple(tied))


def cap_rows(rows: Rows, scanner: Scanner) -> tuple[Rows, int | None]:
    """Leave out people with very many rows on a side of a many-to-many join. Returns the cap, if any."""
    sides = _multiplying_sides(rows)
    if len(sides) < 2:
        return rows, None
    cap, relation = round(MAX_JOINED_ROWS ** (1 / len(sides))), rows.relation
    for side in sides:
        person, number = scanner.person(side.party), scanner.number()
        counts = Derived(
            number, Select(side.relation, (person, Fold("count(*)", (), INT8, Ties.IGNORED)), keys=1)
        )
        who, count = ColumnValue(number, "c0", person.type), ColumnValue(number, "c1", INT8)
        over_cap = Filter(counts, written("cap", f"{{0}} IS NOT NULL AND {{1}} > {cap}", (who, count), BOOL))
        allowed = written(
            "NOT IN", "{0} NOT IN {1}", (person, Subquery(Select(over_cap, (who,)), who.type)), BOOL
        )
        relation = substitute(relation, {side.relation: Filter(side.relation, allowed)})
    return replace(rows, relation=relation), cap


def _multiplying_sides(rows: Rows) -> list[Leaf]:
    """As few private tables as fix the rows of all the others."""
    leaves = [leaf for leaf in rows.leaves if not leaf.unit.needs]
    units = [*(leaf.unit for leaf in leaves), *rows.units]
    sides = list(leaves)
    for leaf in leaves:
        others = [side for side in sides if side is not leaf]
        scans = [scan for side in others for scan in side.unit.scans]
        if (
            others
            and leaf.unit.scans
            <= Determined(units, rows.equalities + rows.matches, (), scans=scans, person=True).scans
        ):
            sides = others
    return sides
