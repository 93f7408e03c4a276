"""Find each of a column's values in a hierarchy, or say which line is in the way and why."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise

from pgveil.model.policy import Column
from pgveil.publisher.columns import is_date, is_number
from pgveil.publisher.domains import Label
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.hierarchy import Hierarchy, Line, tidy
from pgveil.publisher.spellings import Convention, conventions, likenesses, meaning, stored_meanings

_NAMED = 5  # Missing values that a message quotes.
_MOST_COMPARED = 5000  # Lines that are searched for a slip of the keyboard.
_LIKE_NULL = (
    "n/a",
    "#n/a",
    "na",
    "nan",
    "none",
    "nil",
    "\\n",
    "-",
    "?",
    "(blank)",
    "(null)",
    "<null>",
    "[null]",
)

Lines = Mapping[Label, Sequence[Line]]  # By value, for those that have any.


@dataclass(frozen=True, slots=True)
class Matched:
    ancestors: list[tuple[Label, ...]]  # For each value, and all equally long. They leave out the final `*`.
    warnings: list[str]


def find_labels(hierarchy: Hierarchy, column: Column, texts: Sequence[Label]) -> Matched:
    """NULL and empty text need no line of their own: without one they stay as they are until `*`."""
    matcher = _Matcher(hierarchy, column, texts)
    found = matcher.find_lines()
    used = sorted({line.number: line for lines in found.values() for line in lines}.values(), key=_number)
    matcher.check_lines(used)
    if None in texts and None not in found:
        matcher.check_no_line_for_null(used)
    height = max((len(line.labels) for line in used), default=0)
    _check_tree(hierarchy, found, height)
    ancestors = [_padded(found[text][0].labels if text in found else (), text, height) for text in texts]
    return Matched(ancestors, list(_warnings(hierarchy, used)))


class _Matcher:
    def __init__(self, hierarchy: Hierarchy, column: Column, texts: Sequence[Label]) -> None:
        self._hierarchy, self._column, self._texts = hierarchy, column, texts
        self._conventions = conventions(column)
        own = self._conventions[0]
        self._stored = {text: stored_meanings(column, own, text) for text in texts if text and tidy(text)}

    def find_lines(self) -> Lines:
        """By the convention that reads the most lines. If two do, by the one that has every value."""
        lines = self._hierarchy.lines
        readable = {
            each: sum(each.read(line.value) is not None for line in lines) for each in self._conventions
        }
        readings = {
            each: self._read(each, 0) for each in readable if readable[each] == max(readable.values())
        }
        complete = {each: found for each, found in readings.items() if len(found) == len(self._stored)}
        if not complete:
            raise self._missing(max(readings.values(), key=len))
        self._check_agreement(complete)
        self._check_not_numbered()
        found = next(iter(complete.values()))
        return {**found, **self._lines_for_nothing()}

    def check_lines(self, used: Sequence[Line]) -> None:
        counts = Counter(len(line.labels) for line in used)
        for line in used:
            if fault := line.fault(max(counts), counts.most_common(1)[0][0]):
                raise self._at(line, fault)
        with_value = [line for line in used if line.value]
        for line in used:
            if (
                not (line.value or line.is_closed)
                and with_value
                and all(each.is_closed for each in with_value)
            ):
                raise self._at(
                    line,
                    "its first field is empty, which stands for NULL, but it looks like a header: "
                    "delete it, or end it with *",
                )

    def check_no_line_for_null(self, used: Sequence[Line]) -> None:
        for line in self._hierarchy.lines:
            if line.value.lower() in _LIKE_NULL and line not in used:
                raise self._at(
                    line,
                    f'"{self._column.name}" has no value "{line.value}", but it has NULL: '
                    "write NULL if that is meant, and otherwise delete the line",
                )

    def _read(self, convention: Convention, place: int) -> Lines:
        """If the values were in that field."""
        by_meaning = defaultdict[Hashable, list[Line]](list)
        for line in self._hierarchy.lines:
            for cell in line.row.cells[place : place + 1]:
                by_meaning[meaning(convention, cell)].append(line)
        return {
            text: lines
            for text, meanings in self._stored.items()
            if (lines := [line for each in meanings for line in by_meaning.get(each, ())])
        }

    def _lines_for_nothing(self) -> Lines:
        """An empty field stands for NULL and empty text, and the word, in any case, for NULL alone."""
        lines = self._hierarchy.lines
        empty = [line for line in lines if not line.value]
        nulls = [
            line
            for line in lines
            if line.value == "NULL" or (line.value.lower() == "null" and line.value not in self._stored)
        ]
        found = {text: empty if text is not None else nulls or empty for text in self._texts}
        return {text: lines for text, lines in found.items() if lines and text not in self._stored}

    def _check_agreement(self, readings: Mapping[Convention, Lines]) -> None:
        (first, ours), *others = readings.items()
        for other, theirs in others:
            for text in ours:
                if {line.labels for line in ours[text]} != {line.labels for line in theirs[text]}:
                    line = next(
                        each
                        for each in (*ours[text], *theirs[text])
                        if each not in ours[text] or each not in theirs[text]
                    )
                    way = first if line in ours[text] else other
                    plain = "as 2024-01-31" if is_date(self._column) else "as 1234.5"
                    raise self._at(
                        line,
                        f'"{line.value}" is {text} with {way.name}, but the file can be read with '
                        f"{(other if way is first else first).name} too: write its values {plain}",
                    )

    def _check_not_numbered(self) -> None:
        """Row numbers can pass for the values of a column of small integers."""
        lines = [line for line in self._hierarchy.lines if line.value.isdecimal()]
        numbers = [int(line.value) for line in lines]
        if len(lines) < 2 or numbers not in (list(range(len(lines))), list(range(1, len(lines) + 1))):
            return
        seconds = [line.row.cells[1] for line in lines if line.labels]
        if len(set(seconds)) == len(lines) and seconds != [line.value for line in lines]:
            self._check_field(1)

    def _check_field(self, place: int) -> None:
        for convention in self._conventions:
            if self._stored and len(found := self._read(convention, place)) == len(self._stored):
                line = min((line for lines in found.values() for line in lines), key=_number)
                raise self._at(
                    line,
                    f'the values of "{self._column.name}", such as "{line.row.cells[place]}", are in field '
                    f"{place + 1}: they must come first, followed by their labels from the most specific up",
                )

    def _missing(self, found: Lines) -> CannotPublish:
        for place in range(1, min(16, max(len(line.row.cells) for line in self._hierarchy.lines))):
            self._check_field(place)
        taken = {line.number for lines in found.values() for line in lines}
        spare = [line for line in self._hierarchy.lines if line.value and line.number not in taken]
        missing = [text for text in self._stored if text not in found]
        named, advice = [], ""
        for text in missing[:_NAMED]:
            if near := self._nearest(text, spare):
                named.append(f'"{text}" (line {near.number} has "{near.value}")')
                advice = advice or self._advice(text, near)
            else:
                named.append(f'"{text}"')
        more = f" and {len(missing) - _NAMED:,} more" if len(missing) > _NAMED else ""
        return CannotPublish(
            f'"{self._column.name}" has values that are missing from {self._hierarchy.path}: '
            f"{', '.join(named)}{more}{advice}"
        )

    def _nearest(self, text: str, spare: Sequence[Line]) -> Line | None:
        wanted = likenesses(self._column, text)
        for line in spare:
            if wanted & likenesses(self._column, line.value) or _cut_short(line, text):
                return line
        by_value = {line.value: line for line in spare[:_MOST_COMPARED]}
        is_text = not (is_number(self._column) or is_date(self._column) or text.isdecimal())
        close = get_close_matches(text, by_value, n=1, cutoff=0.75) if is_text else []
        return by_value[close[0]] if close else None

    def _advice(self, text: str, near: Line) -> str:
        if _cut_short(near, text):
            return ". Use one separator on every line, and put a value that holds it in quotes"
        if is_date(self._column):
            return ". Write dates as 2024-01-31"
        if is_number(self._column):
            return ". Write numbers as 1234.5"
        if text.startswith("0") and text.lstrip("0") == near.value.lstrip("0"):
            return ". A spreadsheet drops the zeros in front, unless the column is formatted as text"
        if self._hierarchy.is_windows_1252 and not text.isascii():
            return ". The file was read as Windows-1252: save it as UTF-8"
        return ". Spell them as the column does"

    def _at(self, line: Line, fault: str) -> CannotPublish:
        return CannotPublish(f"{self._hierarchy.path}, line {line.number}: {fault}")


def _cut_short(line: Line, text: str) -> bool:
    """The line begins with the value, but is not split where that ends."""
    rest = line.value.removeprefix(text)
    written = "".join(filter(str.isalnum, "".join(line.row.cells[:2])))
    return (rest != line.value and rest[:1] in tuple(";,|\t")) or (
        bool(line.labels) and written == "".join(filter(str.isalnum, text))
    )


def _number(line: Line) -> int:
    return line.number


def _padded(labels: tuple[str, ...], value: Label, height: int) -> tuple[Label, ...]:
    """A short branch keeps its last label, or else its value, until `*`."""
    return labels + (labels[-1] if labels else value,) * (height - len(labels))


def _check_tree(hierarchy: Hierarchy, found: Lines, height: int) -> None:
    """Each label has one spelling and one parent."""
    spellings: dict[tuple[int, str], tuple[str, int]] = {}
    parents: dict[tuple[int, Label], tuple[Label, int]] = {}
    pairs = sorted(
        ((line, text) for text, lines in found.items() for line in lines), key=lambda pair: pair[0].number
    )
    for line, text in pairs:
        branch = (text, *_padded(line.labels, text, height))
        for level, (child, parent) in enumerate(pairwise(branch)):
            if line.labels and parent:
                spelt, where = spellings.setdefault((level, _folded(parent)), (parent, line.number))
                if spelt != parent:
                    raise CannotPublish(
                        f'{hierarchy.path}: "{spelt}" on line {where} and "{parent}" on line {line.number} '
                        "differ only in case, spacing or punctuation: spell them alike, or more differently"
                    )
            known, where = parents.setdefault((level, child), (parent, line.number))
            if known != parent:
                raise CannotPublish(
                    f'{hierarchy.path}: "{"NULL" if child is None else child}" has two parents, '
                    f'"{known}" on line {where} and "{parent}" on line {line.number}'
                )


def _folded(label: str) -> str:
    plain = unicodedata.normalize("NFKC", label).casefold().replace("\u2019", "'").rstrip(".,;:!? ")
    return "".join(
        "-" if unicodedata.category(each) == "Pd" else each for each in plain if not each.isspace()
    )


def _warnings(hierarchy: Hierarchy, used: Sequence[Line]) -> Iterator[str]:
    """What is allowed, and yet more often a mistake."""
    if not used:
        return
    [(usual, _)] = Counter(len(line.labels) for line in used).most_common(1)
    if longer := next((line for line in used if len(line.labels) > usual), None):
        yield (
            f"{hierarchy.path}, line {longer.number}, has more labels than most: {'; '.join(longer.labels)}. "
            "If one of them holds the separator, put it in quotes."
        )
    accented = [label for line in used for label in line.labels if not label.isascii()]
    if hierarchy.is_windows_1252 and accented:
        yield (
            f'{hierarchy.path} was read as Windows-1252, which makes a label "{accented[0]}". '
            "If that is wrong, save the file as UTF-8."
        )
