"""Programs and drivers that `make test` installs where it can. Without one a test skips, or in CI fails."""

import os
import shutil
from glob import glob

import pytest


def unavailable(what):
    reason = f"{what} is not installed: `make test` installs it, some programs only as root on Debian"
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_program(name):
    """Its path. Debian keeps servers in /usr/sbin, which only root has on PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or unavailable(name)


def require_file(what, pattern):
    """The path of a file that matches."""
    return min(glob(pattern), default=None) or unavailable(what)
