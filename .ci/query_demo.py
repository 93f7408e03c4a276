"""Start the demo of the given `pgveil` command, ask it one question, and stop it."""

import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator

import psycopg

SECONDS = 120


def urls(lines: Iterable[str]) -> Iterator[str]:
    """Each URL once, in the order printed."""
    seen = set()
    for line in lines:
        for url in re.findall(r"postgresql://[^\s'\"]+", line):
            if url not in seen:
                seen.add(url)
                yield url
    sys.exit("the demo ended before it printed the analyst's and the steward's URL")


def ask(url: str, query: str) -> list[tuple]:
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(query).fetchall()


def main(pgveil: str) -> None:
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"the demo took more than {SECONDS} seconds"))
    signal.alarm(SECONDS)
    demo = subprocess.Popen([pgveil, "demo", "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True)
    try:
        printed = urls(demo.stdout)
        analyst, steward = next(printed), next(printed)
        rows = ask(analyst, "SELECT sex, count(*) FROM patients GROUP BY 1")
        assert rows, "the answer has no rows"
        charges = ask(steward, "SELECT analyst, query FROM pgveil.statements")
        assert len(charges) == 1, f"expected one charge in the ledger, found {charges}"
        demo.terminate()
        demo.communicate()
        assert demo.returncode == 0, f"after SIGTERM the demo ended with status {demo.returncode}"
    finally:
        demo.kill()
    print(f"The installed wheel answered {rows} and charged {charges[0][0]} for it.")


if __name__ == "__main__":
    main(sys.argv[1])
