"""The SQL that reads public tables: exact, and with every value printed for the stage."""

from pgveil.rewriter.plan import Aggregate, PublicAggregation, PublicRows, Values
from pgveil.rewriter.render import Renderer, printed


def public_sql(origin: PublicRows | PublicAggregation, values: Values, most_rows: int) -> str:
    render = Renderer(values, guarded=False)
    if isinstance(origin, PublicRows):
        columns = [render.expression(column) for column in origin.columns]
        rest = render.relation(origin.rows)
        most_rows = most_rows if origin.limit is None else min(most_rows, origin.limit)
    else:
        aggregation = origin.aggregation
        keys = [render.expression(key) for key in aggregation.keys or ()]
        columns = [*keys, *(_aggregate(each, render) for each in aggregation.aggregates)]
        positions = ", ".join(str(at + 1) for at in range(len(keys))) or "()"
        rest = f"{render.relation(aggregation.rows)} GROUP BY {positions}"
    inner = ", ".join(f"{column} AS c{at}" for at, column in enumerate(columns))
    outer = ", ".join(printed(f"c{at}") for at in range(len(columns)))
    return f"SELECT {outer}\nFROM (SELECT {inner} {rest} LIMIT {most_rows}) exact"


def _aggregate(aggregate: Aggregate, render: Renderer) -> str:
    argument = render.expression(aggregate.argument) if aggregate.argument else "*"
    return f"{aggregate.function}({'DISTINCT ' * aggregate.distinct}{argument})"
