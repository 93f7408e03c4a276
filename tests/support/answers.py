"""Compare an answer with PostgreSQL's own, and read files of titled queries."""

import re
from decimal import Decimal

import pytest


def titled(path):
    """Parameters from a file in which `-- title` lines head queries, which blank lines separate."""
    blocks = re.findall(r"^-- (.+)\n((?:.+\n)+)", path.read_text().partition("\n\n")[2], re.MULTILINE)
    return [pytest.param(title, sql.strip(), id=title) for title, sql in blocks]


def assert_same_answer(ours, theirs):
    """Cursors. At ε = 1e9 the noise is about a ten-thousandth of what one person can contribute."""
    assert _columns(ours) == _columns(theirs)
    got, expected = ours.fetchall(), theirs.fetchall()
    assert len(got) == len(expected)
    for our_row, their_row in zip(got, expected, strict=True):
        assert list(map(_plain, our_row)) == [_near(value) for value in their_row]


def _columns(cursor):
    """An enum has its own OID on each server."""
    return [(c.name, "enum" if c.type_display.isdigit() else c.type_display) for c in cursor.description]


def _plain(value):
    return float(value) if isinstance(value, Decimal) else value


def _near(value):
    if isinstance(value, Decimal | float) or (type(value) is int and value > 10**6):
        return pytest.approx(float(value), rel=3e-4, abs=3e-3, nan_ok=True)
    return value
