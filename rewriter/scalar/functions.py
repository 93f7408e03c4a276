"""The allow-list: every operator, function and cast that may run on private rows, each with its guard.

Where PostgreSQL has an overload that could win against ours, it is listed too, for constants only.
Otherwise we would pick a different one than PostgreSQL does.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from pgveil.rewriter.function import Function
from pgveil.rewriter.scalar.array_functions import array_functions
from pgveil.rewriter.scalar.bytea_functions import bytea_functions
from pgveil.rewriter.scalar.cast_functions import cast_functions
from pgveil.rewriter.scalar.json_functions import json_functions
from pgveil.rewriter.scalar.money_functions import money_functions
from pgveil.rewriter.scalar.network_functions import network_functions
from pgveil.rewriter.scalar.number_functions import number_functions
from pgveil.rewriter.scalar.regex_functions import regex_functions
from pgveil.rewriter.scalar.signatures import COMPARISONS, define
from pgveil.rewriter.scalar.text_functions import text_functions
from pgveil.rewriter.scalar.time_functions import time_functions
from pgveil.rewriter.types import ELEMENTS, FLOATS, INTEGERS, MOMENTS

__all__ = ["CASTS", "COMPARISONS", "FUNCTIONS"]


def _comparisons() -> Iterator[Function]:
    alone = ["numeric", "text", "bpchar", "bool", "uuid", "time", "interval", "enum", "jsonb"]
    alone += ["bytea", "money", "inet", *(f"{kind}[]" for kind in ELEMENTS)]
    for name, family in product(COMPARISONS, (INTEGERS, FLOATS, MOMENTS, *((kind,) for kind in alone))):
        for left, right in product(family, family):
            yield define(name, f"{left} {right}", "bool")


def _by_name(*families: Iterator[Function]) -> dict[str, list[Function]]:
    overloads = defaultdict(list)
    for family in families:
        for function in family:
            overloads[function.name].append(function)
    return dict(overloads)


FUNCTIONS = _by_name(
    _comparisons(),
    number_functions(),
    text_functions(),
    time_functions(),
    array_functions(),
    bytea_functions(),
    json_functions(),
    money_functions(),
    network_functions(),
    regex_functions(),
)
CASTS = {(cast.parameters[0], cast.result): cast for cast in cast_functions()}
