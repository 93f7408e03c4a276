"""Update the sizes in docs/trusted.md."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/trusted.md"
PACKAGES = ("accountant", "engine", "model", "proxy", "rewriter", "sql")
ROW = re.compile(r"^(?P<start>\| (?P<files>`.*?) \| .* \| )(?P<lines>[\d,]+) \|$", re.MULTILINE)


def listed(row: re.Match[str]) -> list[Path]:
    return [ROOT / name for name in re.findall(r"`(.*?)`", row["files"])]


def source_files() -> list[Path]:
    found = (file for package in PACKAGES for file in (ROOT / package).rglob("*"))
    return [
        file
        for file in found
        if file.suffix in (".py", ".sql") and file.name != "__init__.py" and file.parent.name != "demo"
    ]


def place_of(file: Path, paths: set[Path]) -> Path | None:
    """The file itself if it is listed, or else the nearest folder that is."""
    return next((path for path in (file, *file.parents) if path in paths), None)


def sizes(page: str) -> dict[str, int]:
    """The lines of code, by a row's list of files."""
    rows = list(ROW.finditer(page))
    paths = {path for row in rows for path in listed(row)}
    lines = Counter[Path | None]()
    for file in source_files():
        lines[place_of(file, paths)] += len(file.read_bytes().splitlines())
    return {row["files"]: sum(lines[path] for path in listed(row)) for row in rows}


def main() -> None:
    page = PAGE.read_text(encoding="utf-8")
    lines = sizes(page)
    page = ROW.sub(lambda row: f"{row['start']}{round(lines[row['files']], -1):,} |", page)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
