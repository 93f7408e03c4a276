"""Read a saved answer. The steps above it take it for a release, so the same rules hold for them."""

from dataclasses import replace
from functools import reduce

from pgveil.model.policy import Name
from pgveil.model.saved import Exactness, SavedColumn
from pgveil.rewriter.outer.split import INPUT
from pgveil.rewriter.own_relations import Saved, SavedAnswer
from pgveil.rewriter.plan import (
    AggregateKind,
    Constant,
    Input,
    Join,
    OutputAggregate,
    Relation,
    Release,
    Scan,
)
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.syntax.template import Template, hole
from pgveil.rewriter.types import BOOL, INT8, NUMERIC, column_type

_NOTHING = Constant("NULL", BOOL)
_KINDS = {
    Exactness.CHOSEN: AggregateKind.FIRST_PRESENT,
    Exactness.WHOLE: AggregateKind.COUNT,
    Exactness.ESTIMATE: AggregateKind.AVG,
}


def saved_input(answer: SavedAnswer) -> Input:
    origin, width = Saved(Template(()), answer), len(answer.columns)
    doubts = [(f"stored ->> {width + number}", NUMERIC) for number in range(len(answer.traits.figures))]
    values = [
        ("NULL", BOOL) if place is None else (f"stored ->> {place}", column_type(answer.columns[place]))
        for place in layout(origin)
    ]
    outputs = ", ".join(f"({sql})::{kind.sql}" for sql, kind in [*values, *doubts])
    query = Template((f"SELECT {outputs} FROM pgveil.saved_rows('{answer.oid}') stored",))
    return Input(replace(origin, query=query), tuple(kind for _, kind in [*values, *doubts]))


def layout(origin: Saved) -> list[int | None]:
    """Which of the answer's columns each of the input's keys and figures is. None: it was left out."""
    figures = origin.answer.traits.figures
    keys = [place for place in range(len(origin.answer.columns)) if place not in figures]
    return [*keys, *(None for _ in range(origin.keys - len(keys))), *figures]


def reading(answer: SavedAnswer, input_id: int) -> str:
    """A query that gives the answer's own columns."""
    places = layout(Saved(Template(()), answer))
    outputs = (
        f"c{places.index(place)} AS {identifier(each.name)}" for place, each in enumerate(answer.columns)
    )
    return f"SELECT {', '.join(outputs)} FROM ({hole(input_id)}) {identifier(INPUT)}"


def as_release(step: Input) -> Input:
    """A saved answer as the release that it could have been. It is only looked at, and never run."""
    if not isinstance(origin := step.origin, Saved):
        return step
    answer = origin.answer
    tables = answer.traits.whole_tables or (Name("", answer.name),)
    scans: list[Relation] = [Scan(number, name) for number, name in enumerate(tables)]
    release = Release(
        rows=reduce(lambda left, right: Join(left, right, None), scans),
        person=_NOTHING,
        keys=(_NOTHING,) * origin.keys,
        aggregates=tuple(
            _aggregate(answer.columns[place].name, answer.traits.columns[place])
            for place in answer.traits.figures
        ),
        one_row_each=False,
        one_group_each=False,
    )
    return replace(step, origin=release)


def _aggregate(name: str, column: SavedColumn) -> OutputAggregate:
    assert column.exactness is not None
    label = f"max({name})" if column.is_extreme else name
    return OutputAggregate(_KINDS[column.exactness], (_NOTHING,), INT8, label=label, name=name)
