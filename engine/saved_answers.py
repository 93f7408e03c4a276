"""Save an answer with what later steps must know of it, and hold them to that. All of this is free."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from decimal import Decimal

from pgveil.accountant.estimates.coverage import Coverage, check_possible, percent
from pgveil.model.errors import Unsupported
from pgveil.model.release import Row
from pgveil.model.reliance import Need, Reliance
from pgveil.model.saved import Traits
from pgveil.rewriter.outer.blanking import Unknowns
from pgveil.rewriter.outer.saving import Outline
from pgveil.rewriter.own_relations import Saved, SavedAnswer
from pgveil.rewriter.query import Query
from pgveil.rewriter.quoting import literal

_REMEDY = (
    "A saved answer has only the groups that were shown. "
    "Ask the tables themselves, with count(DISTINCT x), ROLLUP or coarser groups."
)


@dataclass(frozen=True, slots=True)
class Sealing:
    """For a table that is made of raw figures, with a doubt for each at the end."""

    traits: Traits

    def sql(self, table: str) -> str:
        """`table` is an expression for its regclass."""
        traits = literal(json.dumps(asdict(self.traits)))
        return f"SELECT pgveil.seal({table}, {traits}, {len(self.traits.figures)})"


def saved_inputs(query: Query) -> dict[int, Saved]:
    return {at: step.origin for at, step in query.inputs.items() if isinstance(step.origin, Saved)}


def check_saved(query: Query) -> None:
    """Refuse a step for which a saved answer's groups are too few. Their coverage is known, so it is free."""
    saved = saved_inputs(query)
    for reliance in query.saved_reliances:
        _check(reliance, saved[reliance.input].answer)


def _check(reliance: Reliance, answer: SavedAnswer) -> None:
    traits, step = answer.traits, f'the query {reliance.use.value} of saved answer "{answer.name}"'
    check_possible(reliance, is_noise_negligible=traits.is_noise_negligible)
    if reliance.need is Need.NO_NOISE:
        return
    if traits.is_narrowed and reliance.need is not Need.BLANKS:
        raise Unsupported(f"{step}, which was filtered by groups that may lack withheld ones", hint=_REMEDY)
    for coverage in (Coverage(*each) for each in traits.coverages):
        if not coverage.meets(reliance.need, is_noise_negligible=traits.is_noise_negligible):
            found = "noise leaves it open how many people are in withheld ones"
            if coverage.is_clearly_partial:
                share = percent(coverage.withheld / coverage.everyone)
                found = f"about {share} of the people are in withheld ones"
            raise Unsupported(f"{step}, and {found}", hint=_REMEDY)


class SavedDoubts:
    """Those of the saved answers that a query reads."""

    def __init__(self, query: Query, rows: Mapping[int, Sequence[Row]]) -> None:
        self.by_input: dict[int, Sequence[Row]] = {}  # Each row has one for each key and figure.
        self.is_any_rough = has_no_value = False
        saved = saved_inputs(query)
        for input_id, origin in saved.items():
            figures = len(origin.answer.traits.figures)
            end = origin.keys + figures
            self.by_input[input_id] = [
                [*(b"0" for _ in range(origin.keys)), *row[end:]] for row in rows[input_id]
            ]
            for row in rows[input_id]:
                for value, doubt in zip(row[origin.keys : end], row[end:], strict=True):
                    if doubt and Decimal(doubt.decode()):
                        self.is_any_rough = True
                        has_no_value |= value is None
        fills_gaps = any(
            each.need is Need.BLANKS and not saved[each.input].answer.traits.is_noise_negligible
            for each in query.saved_reliances
        )
        self.unknowns = Unknowns(figures=has_no_value, gaps=fills_gaps)


def traits_to_save(
    query: Query,
    outline: Outline,
    coverage_of: Callable[[int], Coverage | None],
    *,
    is_noise_negligible: bool,
) -> Traits:
    """`coverage_of` and `is_noise_negligible` are about the query's own releases."""
    saved = {input_id: origin.answer.traits for input_id, origin in saved_inputs(query).items()}
    is_exact = is_noise_negligible and all(each.is_noise_negligible for each in saved.values())

    def coverages(input_id: int) -> list[Coverage]:
        if input_id in saved:
            return [Coverage(*each) for each in saved[input_id].coverages]
        return [coverage] if (coverage := coverage_of(input_id)) else []

    def is_met(reliance: Reliance) -> bool:
        is_possible = is_exact or reliance.need < Need.EVERY_GROUP
        return is_possible and all(
            each.meets(reliance.need, is_noise_negligible=is_exact) for each in coverages(reliance.input)
        )

    used = [*outline.incomplete, *(each.input for each in outline.put_off)]
    return replace(
        outline.traits,
        coverages=tuple(each for input_id in outline.incomplete for each in coverages(input_id)),
        is_noise_negligible=is_exact,
        is_narrowed=not all(map(is_met, outline.put_off))
        or any(saved[input_id].is_narrowed for input_id in used if input_id in saved),
    )


def with_doubts(sql: str, traits: Traits, doubt: str) -> str:
    """The query, with the same doubt for every figure."""
    doubts = "".join(f", numeric '{doubt}' AS \"pgveil doubt {place}\"" for place in traits.figures)
    return f"SELECT answer.*{doubts} FROM ({sql}) answer"
