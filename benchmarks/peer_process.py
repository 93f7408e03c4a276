"""Start peers.py in the peers' own environment, and talk to it."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

PEERS_PYTHON = Path(sys.prefix, "peers", "bin", "python")


@contextmanager
def asking_peers(job, dsn):
    """A function from a line to each peer's reply. It gives no replies if the peers are not installed."""
    if not PEERS_PYTHON.exists():
        print("No other tool is measured: `make peers` installs them.", flush=True)
        yield lambda _: {}
        return
    command = [PEERS_PYTHON, Path(__file__).with_name("peers.py"), job, dsn]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(line):
            print(line, file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                sys.exit("The peers' process failed. Its error is above.")
            return json.loads(reply)

        yield ask
