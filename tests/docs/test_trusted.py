"""docs/trusted.md stays true as the code moves."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/trusted_files.py")))
PAGE = script.PAGE.read_text(encoding="utf-8")
ROWS = list(script.ROW.finditer(PAGE))
PATHS = {path for row in ROWS for path in script.listed(row)}


def test_every_listed_path_exists():
    assert [path for path in PATHS if not path.exists()] == []


def test_every_file_has_a_place():
    assert [file for file in script.source_files() if not script.place_of(file, PATHS)] == []


def test_the_sizes_are_about_right():
    stated = {row["files"]: int(row["lines"].replace(",", "")) for row in ROWS}
    assert stated == pytest.approx(script.sizes(PAGE), rel=0.2), "run scripts/trusted_files.py"
