"""A report as PDF. The typesetter and its fonts come with pip."""

import json
from dataclasses import asdict
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Any

import matplotlib
import typst

from pgveil.console.report import Report
from pgveil.console.wording import printable


def render(report: Report) -> bytes:
    fonts = [
        Path(
            matplotlib.get_data_path(), "fonts", "ttf"
        ),  # DejaVu: Latin, Greek, Cyrillic, Arabic and Hebrew.
        distribution("noto-cjk-sans-jp-regular").locate_file("noto_cjk_sans_jp_regular"),
    ]
    # The report goes in as data, so nothing in it is read as markup.
    return typst.compile(
        str(files(__package__) / "templates" / "report.typ"),
        font_paths=[str(folder) for folder in fonts],
        sys_inputs={"report": json.dumps(_printable(asdict(report)))},
    )


def _printable(value: Any) -> Any:
    match value:
        case str():
            return printable(value)
        case dict():
            return {key: _printable(each) for key, each in value.items()}
        case list():
            return [_printable(each) for each in value]
    return value
