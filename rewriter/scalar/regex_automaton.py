"""A regular expression as a position automaton (Glushkov 1961): a state for each character that it names.

Sets of positions and sets of symbols are bit masks.
"""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

ESCAPE = r"\\[dDsSwWtnr -/:-@\[-`{-~]"
_MEMBER = rf"\[:(?P<named>[a-z]+):\]|(?P<low>{ESCAPE}|.)(?:-(?P<high>{ESCAPE}|[^]]))?"
_TOKEN = re.compile(
    r"(?P<open>\((?:\?:)?)|(?P<bar>\|)|(?P<anchor>[$^]|\\[AZmMyY])"
    rf"|(?:(?P<close>\))|(?P<atom>{ESCAPE}|\[\^?+\]?+(?:\[:[a-z]+:\]|{ESCAPE}|[^]])*+\]|.))"
    r"(?:(?P<repeat>[*+?]|\{(?P<least>[0-9]+)(?P<comma>,?)(?P<most>[0-9]*)\})(?P<lazy>\??))?",
    re.DOTALL,
)
_CONTROLS = {r"\t": "\t", r"\n": "\n", r"\r": "\r"}
_SHORTHANDS = {r"\d": "digit", r"\s": "space", r"\w": "word"}
_LETTERS, _SIGNS = string.ascii_letters, string.punctuation
# Each class: its ASCII characters, and the sorts of other characters that a locale can put into it.
_CLASSES = {
    "alpha": (_LETTERS, "upper lower letter"),
    "upper": (string.ascii_uppercase, "upper"),
    "lower": (string.ascii_lowercase, "lower"),
    "digit": (string.digits, "digit"),
    "xdigit": (string.hexdigits, ""),
    "alnum": (_LETTERS + string.digits, "upper lower letter digit"),
    "word": (_LETTERS + string.digits + "_", "upper lower letter digit"),
    "space": (string.whitespace, "space"),
    "blank": (" \t", ""),
    "punct": (_SIGNS, "sign"),
}
_SORTS = ("upper", "lower", "letter", "digit", "space", "sign", "other")

# Two positions that read nothing. A match begins at the first, or at the second if the text does too.
START, TEXT_START = 1, 2


class UnknownClass(Exception):
    """Which characters it holds is not modelled."""


@dataclass(frozen=True, slots=True)
class Part:
    """A piece of a pattern: a character, an anchor, or a group of alternatives that are sequences."""

    atom: str = ""
    anchor: str = ""
    branches: tuple[tuple["Part", ...], ...] = ()
    captures: bool = False
    least: int = 1
    most: int | None = 1
    lazy: bool = False

    def walk(self) -> Iterator["Part"]:
        yield self
        for branch in self.branches:
            for part in branch:
                yield from part.walk()


def parse(pattern: str) -> Part:
    """Requires: `check_regex` has passed it. Brackets that do not pair up are PostgreSQL's to report."""
    groups: list[tuple[bool, list[list[Part]]]] = [(False, [[]])]
    for token in _TOKEN.finditer(pattern):
        if token["open"]:
            groups.append((token["open"] == "(", [[]]))
        elif token["bar"]:
            groups[-1][1].append([])
        elif token["anchor"]:
            groups[-1][1][-1].append(Part(anchor={r"\A": "^", r"\Z": "$"}.get(token[0], token[0])))
        else:
            part = _group(*groups.pop()) if token["close"] and len(groups) > 1 else Part(token["atom"] or ")")
            groups[-1][1][-1].append(_repeated(part, token))
    return _group(*groups[0])


def _group(captures: bool, branches: list[list[Part]]) -> Part:
    return Part(branches=tuple(map(tuple, branches)), captures=captures)


def _repeated(part: Part, token: re.Match[str]) -> Part:
    if not token["repeat"]:
        return part
    if token["least"]:
        least = int(token["least"])
        most = int(token["most"]) if token["most"] else None if token["comma"] else least
    else:
        least, most = {"*": (0, None), "+": (1, None), "?": (0, 1)}[token["repeat"]]
    return replace(part, least=least, most=most, lazy=bool(token["lazy"]))


@dataclass(slots=True)
class _Step:
    """A state of Thompson's construction. It reads a character, passes an anchor, or does nothing."""

    position: int = 0
    anchor: str = ""
    onward: list["_Step"] = field(default_factory=list)


class Automaton:
    """Anchors at the edges of words can always be passed, but a match never relies on that."""

    def __init__(self, pattern: Part, ignores_case: bool) -> None:
        self._atoms: dict[int, str] = {}
        self._steps: dict[int, _Step] = {}
        self._end = _Step()
        first = self._build(pattern, self._end)
        self._steps |= {START: _Step(onward=[first]), TEXT_START: _Step(onward=[first])}
        words = {r"\m", r"\M", r"\y", r"\Y"}
        self.follow, self.final, self.final_at_end = dict[int, int](), 0, 0
        for position, step in self._steps.items():
            passed = {"^"} if position == TEXT_START else set()
            self.follow[position] = sum({each.position for each in self._closure(step, passed | words)})
            self.final |= position if self._reaches_end(step, passed) else 0
            self.final_at_end |= position if self._reaches_end(step, passed | {"$"}) else 0
        self.readers = _readers(self._atoms, ignores_case)
        self.symbols = set(self.readers.values())  # Characters with the same readers count as one.

    def followers(self, positions: int) -> int:
        found = 0
        for position in members(positions):
            found |= self.follow[position]
        return found

    def _build(self, part: Part, onward: _Step) -> _Step:
        """From the last copy of a repeat to the first."""
        copies, after = part.least, onward
        if part.most is None:
            loop = _Step(onward=[onward])
            loop.onward.append(body := self._once(part, loop))
            onward, copies = (body, copies - 1) if copies else (loop, 0)
        for _ in range(part.least, part.most or 0):
            onward = _Step(onward=[self._once(part, onward), after])
        for _ in range(copies):
            onward = self._once(part, onward)
        return onward

    def _once(self, part: Part, onward: _Step) -> _Step:
        if part.anchor:
            return _Step(anchor=part.anchor, onward=[onward])
        if part.atom:
            position = 1 << (2 + len(self._atoms))
            self._atoms[position], self._steps[position] = part.atom, _Step(position, onward=[onward])
            return self._steps[position]
        starts = []
        for branch in part.branches:
            start = onward
            for each in reversed(branch):
                start = self._build(each, start)
            starts.append(start)
        return _Step(onward=starts)

    def _closure(self, step: _Step, passed: set[str]) -> list[_Step]:
        """The steps that can come next without reading a character."""
        found, pending = dict[int, _Step](), list(step.onward)
        while pending:
            if id(each := pending.pop()) not in found and (not each.anchor or each.anchor in passed):
                found[id(each)] = each
                pending += [] if each.position else each.onward
        return list(found.values())

    def _reaches_end(self, step: _Step, passed: set[str]) -> bool:
        return any(each is self._end for each in self._closure(step, passed))


def members(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask)
        mask ^= lowest


def _readers(atoms: dict[int, str], ignores_case: bool) -> dict[tuple[str, str], int]:
    """The positions that read each character. One outside ASCII could be of any sort, by the locale."""
    named = {ord(each) for atom in atoms.values() for each in atom if not each.isascii()}
    near = {chr(code + step) for code in named for step in (-1, 0, 1)} | {"\U0010fffd"}
    characters = [(chr(code), "") for code in range(1, 128)] + [
        (each, sort) for each in near for sort in _SORTS
    ]
    readers = [0] * len(characters)
    for atom in set(atoms.values()):
        positions = sum(position for position in atoms if atoms[position] == atom)
        for at in _read_by(atom, characters, ignores_case):
            readers[at] |= positions
    return dict(zip(characters, readers, strict=True))


def _read_by(atom: str, characters: Sequence[tuple[str, str]], ignores_case: bool) -> set[int]:
    everything = set(range(len(characters)))
    if atom == ".":
        return everything
    is_negated = atom.startswith("[^")
    inside = atom[1 + is_negated : -1] if atom.startswith("[") else atom
    found = set[int]()
    for member in re.finditer(_MEMBER, inside, re.DOTALL):
        low = member["low"] or ""
        if name := member["named"] or _SHORTHANDS.get(low.lower()):
            in_class = _of_class("alpha" if ignores_case and name in ("upper", "lower") else name, characters)
            found |= everything - in_class if low[1:].isupper() else in_class
            continue
        first, last = (_CONTROLS.get(end, end[-1]) for end in (low, member["high"] or low))
        for at, (character, _) in enumerate(characters):
            cases = (character, character.swapcase()) if ignores_case else (character,)
            found |= {at} if any(first <= each <= last for each in cases) else set()
    return everything - found if is_negated else found


def _of_class(name: str, characters: Sequence[tuple[str, str]]) -> set[int]:
    if name not in _CLASSES:
        raise UnknownClass
    listed, sorts = _CLASSES[name]
    return {
        at for at, (character, sort) in enumerate(characters) if character in listed or sort in sorts.split()
    }
