"""A quasi-identifier's rule, applied to the values that its column holds."""

import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import chain

import numpy as np

from pgveil.model.policy import Column
from pgveil.publisher.columns import is_date, is_number
from pgveil.publisher.domains import Domain, Label, Ranges, Tree, ValueDictionary
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.hierarchy import Hierarchy
from pgveil.publisher.matching import find_labels
from pgveil.publisher.specification import BandWidths, Prefixes, Rule


def check_rule(column: Column, rule: Rule) -> None:
    """All that can be checked before the table is read."""
    if isinstance(rule, BandWidths):
        if not (is_number(column) or is_date(column)):
            raise CannotPublish(
                f'"{column.name}" is {column.type.name}, and widths are for numbers and dates'
            )
        if is_date(column) and any(width % 1 for width in rule.widths):
            raise CannotPublish(f'the widths of "{column.name}" must be whole days')


def domain(column: Column, rule: Rule, values: ValueDictionary, warnings: list[str]) -> Domain:
    """It adds to `warnings`."""
    match rule:
        case None:
            return Tree(values, []) if values.positions is None else Ranges(values)
        case Hierarchy():
            matched = find_labels(rule, column, values.texts)
            warnings += matched.warnings
            return Tree(values, zip(*matched.ancestors, strict=True))
        case BandWidths(widths):
            bands = _days if is_date(column) else _bands
            return Tree(values, (bands(values, width) for width in widths))
        case Prefixes(lengths):
            return Tree(
                ValueDictionary(values.texts, None), (_prefixes(values, length) for length in lengths)
            )


def _prefixes(values: ValueDictionary, length: int) -> Iterator[Label]:
    return (text if text is None or len(text) < length else f"{text[:length]}*" for text in values.texts)


def _placed(values: ValueDictionary) -> Iterator[tuple[Label, float | None]]:
    assert values.positions is not None
    for text, position in zip(values.texts, values.positions.tolist(), strict=True):
        yield text, None if math.isnan(position) else position


def _bands(values: ValueDictionary, width: Decimal) -> Iterator[Label]:
    """Both ends are included, so a band ends one last digit short of the next."""
    numbers = (Decimal(text) for text, position in _placed(values) if text and position is not None)
    digits = max(0, -min(int(number.as_tuple().exponent) for number in chain([width], numbers)))
    steps = int(Fraction(width) * 10**digits)

    @cache
    def label(band: int) -> str:
        return "..".join(f"{Decimal(f'{end}e-{digits}'):f}" for end in (band * steps, (band + 1) * steps - 1))

    over, under = width.as_integer_ratio()
    for text, position in _placed(values):
        if text is None or position is None:
            yield text
        else:
            numerator, denominator = Decimal(text).as_integer_ratio()
            yield label(numerator * under // (denominator * over))


def _days(values: ValueDictionary, width: Decimal) -> Iterator[Label]:
    days = int(width)

    @cache
    def label(band: int) -> str:
        return f"{np.datetime64(band * days, 'D')}..{np.datetime64((band + 1) * days - 1, 'D')}"

    return (text if day is None else label(math.floor(day) // days) for text, day in _placed(values))
