"""Tally, for the steward's console, what was spent for want of a declaration.

It reads only plans and noisy values, and nothing that an analyst sees depends on it.
"""

import logging
from collections.abc import Iterator, Mapping

from pgveil.accountant.ledger.savings import Saving
from pgveil.accountant.measurements import Outcome
from pgveil.accountant.mechanisms.calibration import shares_of_cost
from pgveil.engine.planner import Order
from pgveil.model.policy import Name, Table
from pgveil.model.release import numbers_in
from pgveil.rewriter.undeclared import StoredColumn, with_unknown_values, without_range

log = logging.getLogger(__name__)


def savings(order: Order, outcome: Outcome, tables: Mapping[Name, Table]) -> list[Saving]:
    try:
        return [*_of_ranges(order, outcome), *_of_values(order, outcome, tables)]
    except Exception:  # A fault of ours must not cost a paid answer.
        log.exception("could not work out what a declaration would have saved")
        return []


def _of_ranges(order: Order, outcome: Outcome) -> Iterator[Saving]:
    """All that went into the column's sums and averages, with their bounds. A wide range saves less."""
    bounded, measures = order.recipe.bounded, dict[int, StoredColumn]()
    for at, column in without_range(bounded.release).items():
        measures |= {number.measure: column for number in numbers_in(bounded.spec.outputs[at])}
    shares = shares_of_cost(bounded.spec) if measures else {}
    for column in dict.fromkeys(measures.values()):
        share = sum(shares[measure] for measure, each in measures.items() if each == column)
        yield Saving("range", column.table, column.name, outcome.rho * share)


def _of_values(order: Order, outcome: Outcome, tables: Mapping[Name, Table]) -> Iterator[Saving]:
    """What the search for groups cost beyond what the target needed."""
    if outcome.is_hopeless or outcome.people.value <= order.aim.searched_among:
        return
    if columns := with_unknown_values(order.recipe.bounded.release, tables):
        spare = outcome.rho * (1 - min(1, order.aim.judge(outcome).shortfall))
        if spare > 0:
            yield from (Saving("values", each.table, each.name, spare / len(columns)) for each in columns)
