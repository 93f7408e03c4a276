"""Put Apache Superset in front of the demo's clinic and test it. Other arguments go to pytest."""

import argparse
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Superset pins older releases of libraries that pgveil uses, so it has an environment of its own.
ENVIRONMENT = ROOT / ".venv" / "superset"
BIN = ENVIRONMENT / "bin"
LOCK = HERE / "requirements.lock"


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stdout}\n`{Path(command[0]).name} {command[1]}` failed.")


def install_browser():
    programs = ("chromium", "chromedriver")
    if not all(map(shutil.which, programs)):
        run(sys.executable, ROOT / "scripts" / "install_clients.py")
    if not all(map(shutil.which, programs)):
        sys.exit("This needs chromium and chromedriver on PATH: on Debian, chromium and chromium-driver.")


def install_superset():
    installed = ENVIRONMENT / LOCK.name
    if installed.exists() and installed.read_bytes() == LOCK.read_bytes():
        return
    python = (
        sys.executable
        if sys.version_info < (3, 13)
        else shutil.which("python3.12") or shutil.which("python3.11")
    )
    if not python:
        sys.exit("Superset's libraries need python3.11 or python3.12 on PATH.")
    print("Installing Superset into .venv/superset...", flush=True)
    run(python, "-m", "venv", "--clear", ENVIRONMENT)
    run(BIN / "pip", "install", "--no-deps", "--no-compile", "--requirement", LOCK)
    shutil.copy(LOCK, installed)


@contextmanager
def running(*command, **options):
    """In a process group of its own, so that what it starts ends with it."""
    with subprocess.Popen(command, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def demo():
    """Yields the analyst's URL and the steward's."""
    pgveil = Path(sys.executable).with_name("pgveil")
    with running(pgveil, "demo", "--listen", "127.0.0.1:0", stdout=subprocess.PIPE) as process:
        urls = []
        for line in process.stdout:
            urls += re.findall(r"postgresql://\S+", line)
            if line.startswith("Ctrl-C"):
                break
        else:
            sys.exit("The demo did not start.")
        yield urls[:2]


@contextmanager
def superset(home, password):
    """Yields its URL. It has no configuration file, so every setting is the default."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SUPERSET")}
    environment |= {"SUPERSET_HOME": home, "SUPERSET_SECRET_KEY": secrets.token_hex(32)}
    admin = "--username admin --firstname Demo --lastname Analyst --email admin@example.org"
    for command in ("db upgrade", f"fab create-admin {admin} --password {password}", "init"):
        run(BIN / "superset", *command.split(), env=environment, cwd=home)
    with socket.create_server(("127.0.0.1", 0)) as listener, (ENVIRONMENT / "server.log").open("w") as log:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        server = (
            BIN / "gunicorn",
            f"--bind=fd://{descriptor}",
            "--threads=8",
            "--timeout=300",
            "--graceful-timeout=2",
            "--no-control-socket",
            "superset.app:create_app()",
        )
        with running(*server, env=environment, cwd=home, pass_fds=[descriptor], stdout=log, stderr=log):
            listener.close()  # If the server dies, the request below then fails instead of waiting.
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{url}/health", timeout=300
            ).close()
            yield url


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hold", action="store_true", help="keep both running afterwards, until Ctrl-C")
    parser.add_argument("--screenshot", type=Path, metavar="FILE.png", help="save a picture of the dashboard")
    options, for_pytest = parser.parse_known_args()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))

    install_browser()
    install_superset()
    print("Starting the demo and Superset...", flush=True)
    password = secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as home, demo() as (analyst, steward), superset(home, password) as url:
        environment = os.environ | {
            "SUPERSET_URL": url,
            "SUPERSET_PASSWORD": password,
            "ANALYST_URL": analyst,
            "STEWARD_URL": steward,
            "SCREENSHOT": str(options.screenshot.resolve()) if options.screenshot else "",
        }
        with running(BIN / "pytest", HERE, *for_pytest, env=environment) as tests:
            status = tests.wait()
        if options.hold:
            print(f"Log in at {url} as admin, with password {password}. The steward is {steward}", flush=True)
            signal.pause()
    sys.exit(status)


if __name__ == "__main__":
    main()
