"""A quasi-identifier's rule, applied to the values that its column holds."""

import math
import unicodedata
from collections.abc import Hashable, Iterator
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import cache, partial
from itertools import chain

import numpy as np

from pgveil.model.policy import Column
from pgveil.publisher.columns import is_date, is_number
from pgveil.publisher.domains import Domain, Label, Ranges, Tree, ValueDictionary
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.hierarchy import Hierarchy
from pgveil.publisher.specification import BandWidths, Prefixes, Rule

_NAMED = 5  # Missing values that a message quotes.
_TRUTHS = {"t": "true", "f": "false"}


def check_rule(column: Column, rule: Rule) -> None:
    """All that can be checked before the table is read."""
    if isinstance(rule, Hierarchy):
        rule.ancestors(partial(_meaning, column))
    elif isinstance(rule, BandWidths):
        if not (is_number(column) or is_date(column)):
            raise CannotPublish(
                f'"{column.name}" is {column.type.name}, and widths are for numbers and dates'
            )
        if is_date(column) and any(width % 1 for width in rule.widths):
            raise CannotPublish(f'the widths of "{column.name}" must be whole days')


def domain(column: Column, rule: Rule, values: ValueDictionary) -> Domain:
    match rule:
        case None:
            return Tree(values, []) if values.positions is None else Ranges(values)
        case Hierarchy():
            return Tree(values, zip(*_ancestors(column, rule, values), strict=True))
        case BandWidths(widths):
            bands = _days if is_date(column) else _bands
            return Tree(values, (bands(values, width) for width in widths))
        case Prefixes(lengths):
            return Tree(
                ValueDictionary(values.texts, None), (_prefixes(values, length) for length in lengths)
            )


def _meaning(column: Column, text: str) -> Hashable:
    """A spreadsheet respells numbers and truth values."""
    if is_number(column):
        with suppress(InvalidOperation):
            if (number := Decimal(text)).is_finite():
                return number
    if column.type == ("pg_catalog", "bool"):
        return _TRUTHS.get(text.lower(), text.lower())
    return unicodedata.normalize("NFC", text.strip())


def _ancestors(column: Column, hierarchy: Hierarchy, values: ValueDictionary) -> list[tuple[Label, ...]]:
    """NULL and empty text need no line of their own: without one they stay as they are until `*`."""
    meaning = partial(_meaning, column)
    known = hierarchy.ancestors(meaning)
    found: list[tuple[Label, ...]] = []
    missing = []
    for text in values.texts:
        spellings = ("NULL", "") if text is None else (text,)
        if lines := [known[key] for key in map(meaning, spellings) if key in known]:
            found.append(lines[0])
        elif text and text.strip():
            missing.append(f'"{text}"')
        else:
            found.append((text,) * hierarchy.height)
    if missing:
        more = f" and {len(missing) - _NAMED:,} more" if len(missing) > _NAMED else ""
        listing = ", ".join(missing[:_NAMED]) + more
        raise CannotPublish(f'"{column.name}" has values that are missing from {hierarchy.path}: {listing}')
    return found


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
