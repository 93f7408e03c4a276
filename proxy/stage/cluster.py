"""A throwaway PostgreSQL server that cannot outlive the process that started it."""

import fcntl
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

from pgveil.model.errors import SetupError

OLDEST_VERSION = 15
SUPERUSER = "pgveil_owner"
_START_SECONDS = 60

# The shell waits on a pipe from us, so it cleans up even if we are killed outright.
_SUPERVISOR = """
binaries=$1 superuser=$2 kilobytes=$3; shift 3
[ -z "$kilobytes" ] || ulimit -d "$kilobytes"
[ -z "$kilobytes" ] || ulimit -f 2000000  # Just under 1 GB, at which a table would go on in a new file.
trap '' HUP TERM
{
    "$binaries/initdb" -D data -U "$superuser" -E UTF8 --no-locale --no-sync \\
        --auth-local=trust --auth-host=scram-sha-256 >/dev/null && "$binaries/postgres" -D data "$@"
    : >ended
} </dev/null &
read -r _
until [ -e ended ]; do kill -QUIT "$(head -n 1 data/postmaster.pid)"; sleep 0.02; done
rm -rf "$PWD"
"""


def _candidate_folders() -> Iterator[Path]:
    if chosen := os.environ.get("PGVEIL_POSTGRES_BIN"):
        yield Path(chosen)
        return
    if postgres := shutil.which("postgres"):
        yield Path(postgres).resolve().parent
    if pg_config := shutil.which("pg_config"):
        yield Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip())
    yield from sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    yield Path(sys.prefix, "postgresql", "bin")  # Where `make` puts conda-forge's build.


@cache
def find_binaries() -> Path:
    """The folder that holds a recent enough `postgres` and `initdb`."""
    for folder in _candidate_folders():
        if (folder / "postgres").is_file() and (folder / "initdb").is_file():
            banner = subprocess.run([folder / "postgres", "-V"], capture_output=True, text=True).stdout
            if (version := re.search(r"\d+", banner)) and int(version[0]) >= OLDEST_VERSION:
                return folder
    raise SetupError(
        f"no PostgreSQL server of version {OLDEST_VERSION} or later is installed here: "
        "install one, or set PGVEIL_POSTGRES_BIN to the folder that holds `postgres`"
    )


def _unprivileged() -> dict[str, Any]:
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Cluster:
    """A new server. Its Unix socket is in a private folder and needs no password; TCP always needs one."""

    def __init__(
        self, settings: Mapping[str, str], *, port: int = 5432, megabytes: int | None = None
    ) -> None:
        """`megabytes` limits the memory of each of its processes. Its tables are then limited in size too."""
        self._kilobytes = str(megabytes * 1024) if megabytes else ""
        self.port = port
        self._settings = {"listen_addresses": "", "port": str(port), **settings}
        self._supervisor: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        binaries, user = find_binaries(), _unprivileged()
        self.folder = Path(tempfile.mkdtemp(prefix="pgveil-"))
        # Cleaners of the temporary folder, such as systemd-tmpfiles, pass over one that is locked.
        self._lock = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        if user:
            os.chown(self.folder, user["user"], user["group"])
        settings = {**self._settings, "unix_socket_directories": str(self.folder)}
        options = [f"--{name}={value}" for name, value in settings.items()]
        with (self.folder / "log").open("wb") as log:
            self._supervisor = subprocess.Popen(
                ["/bin/sh", "-c", _SUPERVISOR, "sh", binaries, SUPERUSER, self._kilobytes, *options],
                cwd=self.folder,
                env={"PATH": os.defpath},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **user,
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the server and remove its folder."""
        if self._supervisor:
            self._supervisor.communicate()
            self._supervisor = None
            # An unprivileged supervisor can empty the folder, but may be unable to remove it.
            shutil.rmtree(self.folder, ignore_errors=True)
            os.close(self._lock)

    @property
    def socket(self) -> Path:
        return self.folder / f".s.PGSQL.{self.port}"

    @property
    def _has_ended(self) -> bool:
        return (self.folder / "ended").exists()

    def _wait_until_ready(self) -> None:
        status, deadline = self.folder / "data" / "postmaster.pid", time.monotonic() + _START_SECONDS
        while not self._has_ended and time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                if status.read_text().split()[-1:] == ["ready"]:
                    return
            time.sleep(0.01)
        log = " ".join((self.folder / "log").read_text(errors="replace").splitlines()[-3:])
        raise SetupError(f"could not start PostgreSQL from {find_binaries()}: {log}")
