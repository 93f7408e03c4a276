"""Build the releases that answer one aggregating block, and the SQL that puts their rows together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Forbidden, TooLarge, Unsupported
from pgveil.model.release import MAX_OUTPUTS
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.outer.aggregates import OutputAggregates
from pgveil.rewriter.outer.centres import centre_each_group
from pgveil.rewriter.outer.own_keys import OwnKeys
from pgveil.rewriter.outer.split import Split
from pgveil.rewriter.outer.wording import Wording
from pgveil.rewriter.ownership import Trust, uncast
from pgveil.rewriter.plan import (
    AggregateKind,
    ColumnValue,
    Expr,
    Filter,
    Injected,
    Input,
    OutputAggregate,
    Release,
    Select,
    Subquery,
    written,
)
from pgveil.rewriter.relational.blocks import Binder
from pgveil.rewriter.relational.clauses import GroupBy, targets
from pgveil.rewriter.relational.lookups import join_lookups
from pgveil.rewriter.relational.names import Ctes
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.syntax.template import hole
from pgveil.rewriter.types import BOOL, NUMERIC

MAX_KEYS = 32

# A centre only has to be near.
_CENTRE_SHARE = Fraction(1, 9)


def single_people() -> Forbidden:
    return Forbidden(
        "this query groups by single people",
        hint="Group by something that many people share, or aggregate these rows again, across people.",
    )


class Releaser:
    """Changes `select` in place. `rows` stand for its FROM and WHERE."""

    def __init__(
        self,
        select: pb.SelectStmt,
        rows: Rows,
        ctes: Ctes,
        binder: Binder,
        context: Context,
        add: Callable[[Input], int],
        share: Fraction = Fraction(1),
    ) -> None:
        self._rows, self._binder, self._add, self._share = rows, binder, add, share
        scope = binder.scope(rows, ctes)
        outputs = targets(select, scope)
        by = GroupBy(select, outputs, scope)
        OwnKeys(rows, scope, by).rewrite(select, outputs)
        self._relation, self._person = binder.scanner.with_person(rows.relation, rows.owner)
        self._released = OutputAggregates(rows, scope, self._centre, Wording(select))
        split = Split(select, outputs, rows, scope, context, by, self._released.add)
        if len(split.keys) > MAX_KEYS or len(self._released.aggregates) > MAX_OUTPUTS:
            raise TooLarge(
                f"a query may have {MAX_KEYS} group keys and {MAX_OUTPUTS} aggregates", hint="Split it up."
            )
        sets = by.sets if len(by.sets) > 1 else [tuple(split.keys)]
        split.read_from(" UNION ALL ".join(self._grouping_set(keys, split) for keys in sets))

    def _grouping_set(self, keys: tuple[Expr, ...], split: Split) -> str:
        released = self._released
        names = [*(f"k{at}" for at in range(len(keys))), *released.columns]
        source = "(SELECT) released"
        if names:
            release = replace(self._release(keys, released.aggregates), margins=released.margins)
            release = centre_each_group(release, self._input, self._binder.scanner)
            source = f"({hole(self._input(release))}) released({', '.join(names)})"
        for at, value in enumerate(self._released.modes):
            release = self._release(
                (*keys, value), (OutputAggregate(AggregateKind.COUNT, (value,), NUMERIC, label="mode()"),)
            )
            present = Filter(release.rows, written("present", "{0} IS NOT NULL", (value,), BOOL))
            columns = ", ".join([*names[: len(keys)], f"m{at}"])
            # Arrays compare NULL as a value, and can be hashed.
            same = " AND ".join(
                f"ARRAY[released.{key}] = ARRAY[mode{at}.{key}]" for key in names[: len(keys)]
            )
            # In an array of arrays, NULL is the same as an empty one.
            same += "".join(
                f" AND (released.k{place} IS NULL) = (mode{at}.k{place} IS NULL)"
                for place, key in enumerate(keys)
                if key.type.is_array
            )
            modes = hole(self._input(replace(release, rows=present, mode=True)))
            source += f" LEFT JOIN ({modes}) mode{at}({columns}) ON {same or 'true'}"
        shown = [
            f"released.k{keys.index(key)}" if key in keys else f"NULL::{key.type.sql}{key.type.collate}"
            for key in split.keys
        ]
        shown += [each if isinstance(each, str) else _grouping_bits(each, keys) for each in split.aggregates]
        return f"SELECT {', '.join(shown)} FROM {source}"

    def _release(self, keys: tuple[Expr, ...], aggregates: tuple[OutputAggregate, ...]) -> Release:
        rows, bare = self._rows, {uncast(key) for key in keys}
        named = (owner_key for owner_key in rows.owner if owner_key.trust is not Trust.CLAIMED)
        is_named = any(set(owner_key.values) <= bare for owner_key in named)
        if keys and (is_named or rows.confined_by(keys) or rows.sessions_among(keys)):
            raise single_people()
        if keys and self._binder.hides_sensitive:
            raise Unsupported(
                "a subquery reads a sensitive column, of which each group needs several values",
                hint="Join its table instead, or ask without GROUP BY.",
            )
        of_person = rows.given(person=True)
        release = Release(
            self._relation,
            self._person,
            keys or None,
            aggregates,
            one_row_each=of_person.everything,
            one_group_each=of_person.everything or all(key in of_person for key in keys),
            row_limit=rows.row_limit,
            sensitive_columns=tuple(
                each for each in rows.sensitive_columns if keys and each.column not in bare
            ),
            remarks=tuple(sorted([*self._released.remarks, *self._binder.remarks])),
            share=self._share,
            owner_facts=rows.owner_facts,
        )
        if self._binder.scanner.may_mix_owners(release.rows):
            release = replace(release, one_row_each=False, one_group_each=not keys, owner_facts=None)
        self._binder.rank_steps.check(release)
        return join_lookups(release)

    def _input(self, release: Release) -> int:
        shown = () if release.mode else release.aggregates
        shown += tuple(shown[at] for at in release.margins)
        return self._add(Input(release, tuple(each.type for each in (*(release.keys or ()), *shown))))

    def _centre(self, value: Expr) -> Expr:
        mean = OutputAggregate(AggregateKind.AVG, (value,), NUMERIC, label="avg(its centre)")
        at = self._input(replace(self._release((), (mean,)), share=_CENTRE_SHARE, remarks=()))
        centre = Select(Injected(0, at, (NUMERIC,)), (ColumnValue(0, "c0", NUMERIC),))
        return written("centre", "COALESCE({0}, 0)", (Subquery(centre, NUMERIC),), NUMERIC)


def _grouping_bits(asked: Sequence[Expr], keys: Sequence[Expr]) -> str:
    return str(int("".join("0" if key in keys else "1" for key in asked), 2))
