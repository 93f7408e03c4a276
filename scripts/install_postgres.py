"""Install PostgreSQL's server and psql, unless pgveil finds a server already.

Root gets the distribution's packages if it has apt. Anyone else gets conda-forge's, inside the environment.
"""

import asyncio
import os
import re
import shutil
import stat
import sys
import tempfile
from pathlib import Path

from install_common import apt_packages, install_with_apt, run

from pgveil.model.errors import SetupError
from pgveil.proxy.stage.cluster import OLDEST_VERSION, find_binaries

PREFIX = Path(sys.prefix, "postgresql")


def apt_package() -> str | None:
    """The newest server that we can install with apt, if it is recent enough."""
    servers = (re.fullmatch(r"postgresql-(\d+)", name) for name in apt_packages())
    newest = max((int(server[1]) for server in servers if server), default=0)
    return f"postgresql-{newest}" if newest >= OLDEST_VERSION else None


def install_from_conda_forge() -> None:
    closed = [folder for folder in PREFIX.parents if not folder.stat().st_mode & stat.S_IXOTH]
    if os.geteuid() == 0 and closed:
        raise SetupError(
            f"root runs PostgreSQL as user nobody, who cannot enter {closed[-1]}: "
            f"move this checkout out of it, or install PostgreSQL {OLDEST_VERSION} or later"
        )
    print(f"Installing conda-forge's PostgreSQL; psql will be {PREFIX}/bin/psql", flush=True)
    run(sys.executable, "-m", "pip", "install", "py-rattler>=0.28,<0.31")
    try:
        asyncio.run(create_prefix())
    except BaseException:
        shutil.rmtree(PREFIX, ignore_errors=True)  # Half an installation could pass for a whole one.
        raise


async def create_prefix() -> None:
    import rattler  # Installed a moment ago.

    with tempfile.TemporaryDirectory() as cache:
        records = await rattler.solve(
            ["conda-forge"],
            [f"postgresql >={OLDEST_VERSION},<19"],
            gateway=rattler.Gateway(cache_dir=Path(cache)),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, PREFIX, cache_dir=Path(cache), show_progress=False)


def main() -> None:
    try:
        find_binaries()
    except SetupError:
        if os.environ.get("PGVEIL_POSTGRES_BIN"):
            raise  # It would hide whatever we installed.
    else:
        return
    if package := apt_package():
        install_with_apt(package)
    else:
        install_from_conda_forge()
    find_binaries()


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
