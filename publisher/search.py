"""From a census to a recoding, by the specification's method."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pgveil.publisher.census import Census
from pgveil.publisher.columns import is_number
from pgveil.publisher.criteria import Criteria, Distribution
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.full_domain import full_domain
from pgveil.publisher.local import local
from pgveil.publisher.recoding import Recoding
from pgveil.publisher.source import Source
from pgveil.publisher.specification import Specification


def search(
    census: Census, source: Source, specification: Specification, advance: Callable[[float], None]
) -> Recoding:
    _check_reachable(census, specification)
    cells, criteria = census.cells, Criteria(specification.k, specification.l, null=census.null)
    if cells.people:
        cells = replace(cells, people=cells.people.at_most(criteria.k))
    if cells.sensitive and specification.t is not None:
        distribution = Distribution(cells.sensitive.shares(), ordered=is_number(source.unchanged[0]))
        criteria = replace(criteria, t=float(specification.t), source=distribution)
    method = local if specification.method == "local" else full_domain
    return method(
        census.domains, cells, criteria, int(specification.suppress * int(cells.rows.sum())), advance
    )


def _check_reachable(census: Census, specification: Specification) -> None:
    """Any other target is met at worst by one class of all rows, whose distance is 0."""
    cells = census.cells
    [people] = cells.people_in(np.zeros(len(cells), int))
    if people < specification.k:
        raise CannotPublish(
            f"k = {specification.k} cannot be met: the rows of {specification.table} "
            f"belong to only {people:,} {'person' if people == 1 else 'people'}"
        )
    if specification.l and cells.sensitive:
        values = int(cells.sensitive.value.max()) + (census.null < 0)
        if values < specification.l:
            raise CannotPublish(
                f'l = {specification.l} cannot be met: "{specification.sensitive}" '
                f"has only {values} distinct {'value' if values == 1 else 'values'}, not counting NULL"
            )
