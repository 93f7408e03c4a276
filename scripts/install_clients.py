"""Install the clients and the browser that the tests drive, where apt allows. Tests skip what is missing."""

import shutil
import sys
from glob import glob

from install_common import apt_packages, install_with_apt, run

from pgveil.model.errors import SetupError

# Each Debian package, and a program or file that makes it unnecessary.
PACKAGES = {
    "default-jdk-headless": "javac",
    "libpostgresql-jdbc-java": "/usr/share/java/postgresql.jar",
    "unixodbc": "isql",
    "odbc-postgresql": "/usr/lib/*/odbc/psqlodbcw.so",
    "pgbouncer": "/usr/sbin/pgbouncer",
    "prometheus": "prometheus",
    "systemd-standalone-tmpfiles": "systemd-tmpfiles",
    "chromium": "chromium",
    "chromium-driver": "chromedriver",
}


def missing() -> list[str]:
    return [name for name, sign in PACKAGES.items() if not (shutil.which(sign) or glob(sign))]


def main() -> None:
    if not (wanted := missing()):
        return
    if available := sorted(set(wanted).intersection(apt_packages())):
        try:
            install_with_apt(*available)
            for service in {"pgbouncer", "prometheus"}.intersection(available):
                run("update-rc.d", service, "disable")  # Or it would start at the next boot.
        except SetupError as error:
            print(error, file=sys.stderr)
    if left := missing():
        print(f"Some tests will be skipped. They need Debian's {', '.join(left)}.", file=sys.stderr)


if __name__ == "__main__":
    main()
