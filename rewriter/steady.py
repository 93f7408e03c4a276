"""Tell the constants whose values can be remembered from those that the stage must evaluate each time."""

import re

from pgveil.rewriter.plan import Constant

_LITERAL = re.compile(r"E?'(?:[^']|'')*+'")
_CAST = re.compile(r'::(?:\w+|"\w+"\."\w+")')
_PLAIN = re.compile(r"(?:[-+*/$0-9.,()\[\] ]|ARRAY|NULL|true|false)*", re.IGNORECASE)
_MOMENT = re.compile(r"date|time")
# A backslash can break up such a word, inside an array's text.
_MAY_READ_CLOCK = re.compile(rb"now|today|tomorrow|yesterday|\\", re.IGNORECASE)


def is_steady(constant: Constant, parameters: bytes) -> bool:
    """Whether its text, the parameters and the session's settings fix its value.

    That is so of arithmetic on literals and parameters. A call of any function is taken to be unsteady.
    """
    without_literals = _LITERAL.sub("", constant.sql)
    if not _PLAIN.fullmatch(_CAST.sub("", without_literals)):
        return False
    has_moment = _MOMENT.search(without_literals + constant.type.name)
    return not (has_moment and _MAY_READ_CLOCK.search(constant.sql.encode() + parameters))
