"""What the installers share: running commands, and apt."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pgveil.model.errors import SetupError

# Left to themselves, Debian's packages create a system cluster and start their servers.
RESTRAINTS = {
    Path("/etc/postgresql-common/createcluster.d/pgveil.conf"): "create_main_cluster = false\n",
    Path("/usr/sbin/policy-rc.d"): "#!/bin/sh\nexit 101\n",
}


def run(*command: str) -> str:
    """The command's output, which is shown only if it fails."""
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"`{' '.join(command)}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def apt_packages() -> list[str]:
    """The names that we can install with apt: none, unless we are root and have it."""
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        return []
    # One broken source fails the update, and the others may still have the package.
    subprocess.run(["apt-get", "update"], capture_output=True)
    return run("apt-cache", "pkgnames").split()


def install_with_apt(*packages: str) -> None:
    print(f"Installing {', '.join(packages)} with apt...", flush=True)
    with _no_services():
        run("apt-get", "install", "--yes", "--no-install-recommends", "-oDPkg::Lock::Timeout=300", *packages)


@contextmanager
def _no_services() -> Iterator[None]:
    """A file that is there already is the administrator's choice, and stays."""
    ours = [path for path in RESTRAINTS if not path.exists()]
    try:
        for path in ours:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(RESTRAINTS[path])
            path.chmod(0o755)
        yield
    finally:
        for path in ours:
            path.unlink(missing_ok=True)
