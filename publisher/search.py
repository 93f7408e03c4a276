"""From an encoded table to a recoding, by the specification's method."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pgveil.publisher.columns import is_number
from pgveil.publisher.criteria import Criteria, Distribution
from pgveil.publisher.encoding import EncodedTable
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.full_domain import full_domain
from pgveil.publisher.local import local
from pgveil.publisher.recoding import Recoding
from pgveil.publisher.source import SourceTable
from pgveil.publisher.specification import Specification


def search(
    encoded: EncodedTable, source: SourceTable, specification: Specification, advance: Callable[[float], None]
) -> Recoding:
    _check_reachable(encoded, specification)
    frequencies, criteria = encoded.frequencies, Criteria(specification.k, specification.l, null=encoded.null)
    if frequencies.people:
        frequencies = replace(frequencies, people=frequencies.people.at_most(criteria.k))
    if frequencies.sensitive and specification.t is not None:
        distribution = Distribution(frequencies.sensitive.shares(), ordered=is_number(source.unchanged[0]))
        criteria = replace(criteria, t=float(specification.t), source=distribution)
    method = local if specification.method == "local" else full_domain
    return method(
        encoded.domains,
        frequencies,
        criteria,
        int(specification.suppress * int(frequencies.rows.sum())),
        advance,
    )


def _check_reachable(encoded: EncodedTable, specification: Specification) -> None:
    """Any other target is met at worst by one class of all rows, whose distance is 0."""
    frequencies = encoded.frequencies
    [people] = frequencies.people_in(np.zeros(len(frequencies), int))
    if people < specification.k:
        raise CannotPublish(
            f"k = {specification.k} cannot be met: the rows of {specification.table} "
            f"belong to only {people:,} {'person' if people == 1 else 'people'}"
        )
    if specification.l and frequencies.sensitive:
        values = int(frequencies.sensitive.value.max()) + 1
        if encoded.null >= 0:
            values -= 1
        if values < specification.l:
            raise CannotPublish(
                f'l = {specification.l} cannot be met: "{specification.sensitive}" '
                f"has only {values} distinct {'value' if values == 1 else 'values'}, not counting NULL"
            )
