"""EXPLAIN of a query on declared tables. It is free, and reads no data."""

from collections.abc import Iterator
from fractions import Fraction

from pgveil.accountant.calibration import Cost, calibrate
from pgveil.proxy.question import Question, Work
from pgveil.rewriter.quoting import literal


def explain(question: Question, work: Work, cost: Cost) -> str:
    """SQL that yields the explanation."""
    lines = ", ".join(map(literal, _lines(question, work, cost)))
    return f'SELECT pg_catalog.unnest(ARRAY[{lines}]) AS "QUERY PLAN"'


def _lines(question: Question, work: Work, cost: Cost) -> Iterator[str]:
    yield f"Cost: epsilon {question.epsilon:g} (rho {work.rho:.4g})" if work.private else "Cost: nothing"
    for sql in work.public.values():
        yield "Public, exact:"
        yield from _indented(sql)
    for bounded in work.private.values():
        spec = bounded.spec
        mechanisms = calibrate(spec, work.share(bounded, cost))
        noises = [("choosing groups", mechanisms.selection.noise)] if mechanisms.selection else []
        noises += [
            (f"the bound on {spec.parts[at].label}", noise) for at, noise in mechanisms.censuses.items()
        ]
        for measure, noise in zip(spec.measures, mechanisms.measures, strict=True):
            noises.append((" and ".join(dict.fromkeys(spec.parts[at].label for at in measure.parts)), noise))
        yield "Private:"
        for purpose, noise in noises:
            yield f"  {float(noise.rho / Fraction(work.rho)):4.0%} of the cost for {purpose}"
        yield from _indented(bounded.sql({}))


def _indented(sql: str) -> Iterator[str]:
    depth = 1
    for line in sql.split("\n"):
        depth -= line.startswith(")")
        yield "  " * depth + line
        depth += line.endswith("(")
