"""From a paid answer to what the analyst sees. It reads only noisy and public values, so it is free."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from pgveil.accountant.estimates.coverage import check_met, check_possible
from pgveil.accountant.estimates.notice import Output, Reported, notice
from pgveil.accountant.estimates.outputs import Shown
from pgveil.accountant.estimates.rows import figures_in
from pgveil.engine.inputs import Inputs
from pgveil.engine.saved_answers import SavedDoubts, Sealing, traits_to_save, with_doubts
from pgveil.engine.stage_session import StageSession
from pgveil.engine.statement import ExecutionPlan, PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.policy import Name
from pgveil.model.release import Row, Value
from pgveil.model.reliance import Need
from pgveil.rewriter.outer.blanking import Blanker, CannotFollow, Unknowns, fill
from pgveil.rewriter.outer.flow import Flow
from pgveil.rewriter.outer.later import figures_used
from pgveil.rewriter.outer.saving import outline
from pgveil.rewriter.plan import AggregateKind, Release, Staged
from pgveil.rewriter.syntax.template import Template
from pgveil.rewriter.types import INT8, MOMENTS

_NO_DOUBT, _ALL_DOUBT = b"0", b"Infinity"


def check_before_charge(statement: PrivateStatement, plan: ExecutionPlan) -> None:
    for reliance in statement.query.reliances:
        check_possible(reliance, is_noise_negligible=_is_noise_negligible(plan))


class Presentation:
    def __init__(
        self, statement: PrivateStatement, plan: ExecutionPlan, inputs: Inputs, stage: StageSession
    ) -> None:
        self._statement, self._plan, self._inputs, self._stage = statement, plan, inputs, stage
        query = statement.query
        templates = (each.origin.query for each in query.inputs.values() if isinstance(each.origin, Staged))
        read = query.outer.holes.union(*(template.holes for template in templates))
        # The others only find centres. Each of these has its figures by group and aggregate.
        self._figures = {
            input_id: _figures(bounded.release, inputs.noisy[input_id])
            for input_id, bounded in plan.private.items()
            if input_id in read
        }
        self._spoilt: set[int] = set()  # The releases that used a rough figure.
        self._saved = SavedDoubts(query, inputs.rows)

    def check_coverage(self) -> None:
        """Refuse an answer in which the groups that are shown would pass for many more."""
        for reliance in self._statement.query.reliances:
            coverage = self._inputs.findings[reliance.input].coverage
            check_met(reliance, coverage, is_noise_negligible=_is_noise_negligible(self._plan))

    def sizes(self) -> list[tuple[Name, int]]:
        """Of the tables that were profiled, unless the count is rough."""
        return [
            (table, int(self._inputs.rows[input_id][0][0] or 0))
            for table, input_id in self._statement.query.sizes
            if not any(count.is_rough for (count,) in self._figures.get(input_id, ()))
        ]

    def notice(self, cost: str) -> str:
        """Requires: `sql` has been called."""
        releases = [
            Reported(
                self._plan.private[input_id].spec, self._inputs.findings[input_id], self._outputs(input_id)
            )
            for input_id in self._figures
        ]
        return notice(cost, releases, shows_rough=self._statement.shows_rough)

    def _outputs(self, input_id: int) -> list[Output]:
        """A release that only feeds a later one has none that the analyst sees."""
        release = self._plan.private[input_id].release
        if release.mode or input_id not in self._statement.query.outer.holes:
            return []
        outputs = []
        for position, aggregate in enumerate(release.aggregates):
            figures, name = [group[position] for group in self._figures[input_id]], aggregate.name
            if input_id in self._spoilt:
                figures = [each._replace(is_rough=True) for each in figures]
                name += " (by way of an earlier figure)"
            is_moment = aggregate.arguments[0].type.kind in MOMENTS and aggregate.type != INT8
            outputs.append(Output(name, figures, has_size=not is_moment))
        return outputs

    async def sql(self) -> str:
        """The outer query over the noisy rows, with NULL for each result that is mostly noise."""
        statement, query, rows = self._statement, self._statement.query, self._inputs.rows
        is_any_rough, unknowns = self._unknowns()
        if statement.shows_rough or not (is_any_rough or unknowns.gaps):
            return await self._inputs.work_on_rows(query.fill, query.outer, rows)
        return await self._followed(unknowns, Blanker.outer)

    async def to_save(self) -> tuple[str, Sealing | None]:
        """The outer query with its raw figures and their doubts. Public rows make a plain table."""
        statement, query = self._statement, self._statement.query
        sql = await self._inputs.work_on_rows(query.fill, query.outer, self._inputs.rows)
        if not query.has_figures:
            return sql, None
        traits = traits_to_save(
            query,
            await in_turn(statement.analyst, lambda: outline(Flow(query.inputs, query.outer))),
            lambda input_id: self._inputs.findings[input_id].coverage,
            is_noise_negligible=_is_noise_negligible(self._plan),
        )
        is_any_rough, unknowns = self._unknowns()
        if not traits.is_noise_negligible and any(column.nulls for column in traits.columns):
            unknowns = replace(unknowns, gaps=True)  # A later statement may fill them in.
        if not (is_any_rough or unknowns.gaps):
            return with_doubts(sql, traits, "0"), Sealing(traits)
        try:
            return await self._followed(unknowns, Blanker.raw), Sealing(traits)
        except CannotFollow:
            if not statement.shows_rough:
                raise
            return with_doubts(sql, traits, "Infinity"), Sealing(traits)

    def _unknowns(self) -> tuple[bool, Unknowns]:
        """Whether any figure is rough, and which NULLs stand for what is not known."""
        rough = [
            each for groups in self._figures.values() for group in groups for each in group if each.is_rough
        ]
        fills_gaps = any(reliance.need is Need.BLANKS for reliance in self._statement.query.reliances)
        return bool(rough) or self._saved.is_any_rough, Unknowns(
            figures=any(each.value is None for each in rough) or self._saved.unknowns.figures,
            gaps=(fills_gaps and not _is_noise_negligible(self._plan)) or self._saved.unknowns.gaps,
        )

    async def _followed(self, unknowns: Unknowns, finish: Callable[[Blanker], Template]) -> str:
        statement, query, rows = self._statement, self._statement.query, self._inputs.rows
        flow = await in_turn(statement.analyst, Flow, query.inputs, query.outer)
        blanker = Blanker(flow, unknowns)
        doubts = await self._doubts(flow, blanker)
        outer = await in_turn(statement.analyst, finish, blanker)
        if not statement.request.saves:
            await self._stage.rehearse(fill(flow, outer, {}, {}), ())
        return await self._inputs.work_on_rows(fill, flow, outer, rows, doubts)

    async def _doubts(self, flow: Flow, blanker: Blanker) -> Mapping[int, Sequence[Row]]:
        """We cannot follow a rough figure through the source, so a release that used one is all in doubt."""
        doubts, rough_columns = dict(self._saved.by_input), set[tuple[int, int]]()
        for input_id, step in flow.inputs.items():
            if isinstance(step.origin, Release) and input_id in self._figures:
                is_spoilt = not rough_columns.isdisjoint(figures_used(flow, step.origin))
                if is_spoilt:
                    self._spoilt.add(input_id)
                keys = [_ALL_DOUBT if is_spoilt else _NO_DOUBT for _ in step.origin.keys or ()]
                doubts[input_id] = [
                    [*keys, *(_ALL_DOUBT if is_spoilt else _doubt(each) for each in group)]
                    for group in self._figures[input_id]
                ]
            elif isinstance(step.origin, Staged) and any(flow.figures[input_id]):
                template = await in_turn(self._statement.analyst, blanker.staged, input_id)
                sql = await self._inputs.work_on_rows(fill, flow, template, self._inputs.rows, doubts)
                (row,) = await self._stage.evaluate(sql, len(step.types), 1)
                rough_columns |= {(input_id, position) for position, flag in enumerate(row) if flag == b"t"}
        return doubts


def _figures(release: Release, rows: Sequence[Row]) -> list[list[Shown]]:
    """Whoever selects a figure's margin can judge it, and a vector is for a program that expects noise."""
    aggregates = () if release.mode else release.aggregates
    raw = {
        *release.margins,
        *(at for at, each in enumerate(aggregates) if each.kind is AggregateKind.VECTOR_SUM),
    }
    return [
        [
            each._replace(is_rough=False) if position in raw and each.value is not None else each
            for position, each in enumerate(figures_in(row, len(aggregates)))
        ]
        for row in rows
    ]


def _doubt(figure: Shown) -> Value:
    if not figure.is_rough:
        return _NO_DOUBT
    if figure.value is None or figure.margin is None:
        return _ALL_DOUBT
    doubt = max(float(figure.margin), abs(float(figure.value)))
    return repr(doubt).encode() if doubt > 0 else _ALL_DOUBT


def _is_noise_negligible(plan: ExecutionPlan) -> bool:
    return all(bounded.spec.noise_level.is_negligible for bounded in plan.private.values())
