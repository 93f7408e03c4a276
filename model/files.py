"""Read the files that a steward writes, however an editor or a spreadsheet has saved them."""

import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from pgveil.model.errors import SetupError

_WITHOUT_A_MARK = ("utf-8", "windows-1252")
_WITH_A_MARK = ("utf-16le", "utf-16be", "utf-32le", "utf-32be")

# How TOML is usually mistyped, and what to write. tomllib says only where it stopped.
_MISTAKES = {
    r"[“”„\u2018\u2019«»]": 'use straight quotes, as in "name"',
    r"[\xa0\u2000-\u200f\u202f\u3000\ufeff]": "it has an invisible character, so type the line again",
    r'"[^"]*\\': "write a path with / or in single quotes",
    r"\d[, ']\d{3}\b": "write numbers without a separator for thousands",
    r"=\s*-?\d+,\d": "write decimals with a point, as in 0.05",
    r"=\s*-?\.\d": "write a 0 before the point, as in 0.05",
    r"\d\s*%": "write a share, such as 0.05 for 5%",
    r"=\s*(True|False|TRUE|FALSE|(?i:yes|no|on|off))\s*$": "write true or false, in lower case",
    r"^\s*[\w-]+\s*:": "write key = value",
    r"^\s*(;|//|--)": "a comment begins with #",
    r"=\s*\[?\s*(?!true\b|false\b)[^\W\d]": 'put text in quotes, as in "name"',
    r"\{[^}]*$": "what is in braces must be on one line",
}


class UnreadableFile(SetupError):
    pass


class Text(NamedTuple):
    text: str  # Its lines end in \n.
    is_windows_1252: bool  # Any other code page reads as this one, so it may not be what was meant.


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        advice = ""
        if not str(path).isprintable():
            advice = ". In double quotes a backslash is an escape: write the path with /"
        raise UnreadableFile(f"cannot read {path}: {error.strerror}{advice}") from None


def read_text(path: Path) -> Text:
    """UTF-8, UTF-16 with its byte-order mark, or Windows-1252."""
    from bs4.dammit import UnicodeDammit  # Here, since the proxy's processes read no such file.

    if not (content := read_bytes(path)):
        return Text("", False)
    decoded = UnicodeDammit(content, user_encodings=_WITHOUT_A_MARK)
    text, encoding = decoded.unicode_markup, decoded.original_encoding
    if (
        text is None
        or encoding not in _WITHOUT_A_MARK + _WITH_A_MARK
        or decoded.contains_replacement_characters
    ):
        raise UnreadableFile(f"{path} is not UTF-8, UTF-16 or Windows-1252 text: save it as UTF-8")
    if "\0" in text:
        raise UnreadableFile(f"{path} holds a NUL character, which text cannot: save it as UTF-8")
    return Text(re.sub(r"\r*\n|\r", "\n", text), encoding == "windows-1252")


def read_toml(path: Path) -> dict[str, Any]:
    """Numbers with a point are `Decimal`."""
    text = read_text(path).text
    try:
        return tomllib.loads(text, parse_float=Decimal)
    except tomllib.TOMLDecodeError as error:
        reason, _, place = str(error).rpartition(" (at ")
    lines = text.rstrip().split("\n")
    number = min(int(found[1]) if (found := re.match(r"line (\d+)", place)) else len(lines), len(lines))
    line = lines[number - 1]
    advice = reason
    if not reason.startswith(("Cannot", "Duplicate")):  # Those are about keys, and say enough.
        code = re.sub(r"\s#[^\"']*$", "", line)
        advice = next((fix for mistake, fix in _MISTAKES.items() if re.search(mistake, code)), reason)
    raise UnreadableFile(f"{path}, line {number}, `{line.strip()[:100]}`: {advice}")
