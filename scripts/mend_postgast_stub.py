"""Install a copy of postgast's stub for the syntax tree that mypy can read.

The original declares two attributes called None, which is a syntax error.
"""

import re
import sysconfig
from importlib.resources import files
from pathlib import Path

STUB = "pg_query_pb2.pyi"

if __name__ == "__main__":
    folder = Path(sysconfig.get_path("purelib"), "postgast-stubs")
    folder.mkdir(exist_ok=True)
    (folder / "py.typed").write_text("partial\n")
    (folder / STUB).write_text(re.sub(r"(?m)^ +None: .*\n", "", (files("postgast") / STUB).read_text()))
