"""An editable install finds every folder, so other tests miss what the wheel would lack."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_every_package():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    folders = {path.parent for top in setup["package-dir"].values() for path in (ROOT / top).rglob("*.py")}
    assert {".".join(("pgveil", *each.relative_to(ROOT).parts)) for each in folders} == set(setup["packages"])
