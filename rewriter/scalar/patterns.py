"""Which regular expressions are cheap to compile and to match.

Without back-references and lookaround, PostgreSQL matches in one pass over the text, at a cost for each
character that grows with the size of the pattern once its bounds are written out.
"""

import re
from dataclasses import dataclass

from pgveil.model.errors import TooLarge, Unsupported

MAX_ATOMS = 100
MAX_ANCHORS = 6  # Compiling takes time exponential in the number that can meet.

_CHOICE = 3  # What `|` or a repeat counts for. A run of optional parts compiles in quadratic time or worse.
_ESCAPE = rb"\\[dDsSwWtnr -/:-@\[-`{-~]"
# Ignoring case in a range visits each of its characters, so a range must end at a short one.
_MEMBER = rb"\[:[a-z]+:\]|%b|(?!-[\xe0-\xff])[^][\\]" % _ESCAPE
_TOKEN = re.compile(
    rb"(?P<open>\((?:\?:)?)|(?P<bar>\|)|(?P<anchor>[$^]|\\[AZmMyY])"
    rb"|(?:(?P<close>\))|%b|\[\^?+\]?+(?:%b)*+\]|[^[\\*+?{])"
    rb"(?P<repeat>(?:[*+?]|\{(?P<least>[0-9]{1,3})(?:,(?P<most>[0-9]{0,3}))?\})\??)?" % (_ESCAPE, _MEMBER)
)


@dataclass(slots=True)
class _Size:
    atoms: int = 0
    anchors: int = 0


def check_regex(pattern: bytes) -> None:
    """PostgreSQL itself reports what is malformed, in the trial."""
    groups, at = [_Size()], 4 if pattern.startswith(b"(?i)") else 0
    while at < len(pattern):
        if not (token := _TOKEN.match(pattern, at)):
            raise _unsupported()
        at = token.end()
        if token["open"]:
            groups.append(_Size(atoms=1))
        elif token["anchor"]:
            groups[-1].anchors += 1
        elif token["bar"]:
            groups[-1].atoms += _CHOICE
        else:
            part = groups.pop() if token["close"] and len(groups) > 1 else _Size(atoms=1)
            if token["repeat"] and part.anchors:
                raise _unsupported()
            groups[-1].atoms += part.atoms * max(1, int(token["most"] or token["least"] or 1))
            groups[-1].atoms += _CHOICE * bool(token["repeat"])
            groups[-1].anchors += part.anchors
    if sum(each.atoms for each in groups) > MAX_ATOMS or sum(each.anchors for each in groups) > MAX_ANCHORS:
        raise TooLarge(
            f"a regular expression expands to more than {MAX_ATOMS} characters or {MAX_ANCHORS} anchors",
            hint="Use smaller bounds, or split it into several joined by OR.",
        )


def _unsupported() -> Unsupported:
    return Unsupported(
        "this regular expression is not supported on private rows",
        hint="Use characters, classes, groups, alternatives and repeats. Back-references, lookaround, "
        "options other than (?i) and repeated anchors can be slow enough to single someone out.",
    )
