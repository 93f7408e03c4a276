"""Time PostgreSQL on random regular expressions, to check those that pgveil takes for linear.

Each is run on long texts that repeat a short piece. Linear matching takes well under a microsecond a
character, and quadratic matching of these texts takes ten or more.
"""

import argparse
import itertools
import random
import time

import psycopg

from pgveil.model.errors import ClientError
from pgveil.rewriter.scalar.linear_patterns import check_linear
from pgveil.rewriter.scalar.patterns import check_regex

LENGTH = 12_000
SLOW_SECONDS = 4e-6 * LENGTH
PIECES = ["a", "b", "c", "ab", "ac", "bc", "abc", "aab"]
ENDS = ["".join(each) for size in range(4) for each in itertools.product("abc", repeat=size)]


def random_pattern(rng: random.Random, depth: int = 2) -> str:
    parts = []
    for _ in range(rng.randint(1, 4 if depth == 2 else 2)):
        if depth and rng.random() < 0.3:
            inside = "|".join(random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 2)))
            atom = f"({rng.choice(['', '', '?:'])}{inside})"
        else:
            atom = rng.choice(["a", "b", "c", "[ab]", "[bc]", "[^b]", "."])
        parts.append(atom + rng.choice(["", "", "", "*", "+", "+", "?", "*?", "{2}"]))
    anchors = rng.choice(["{}"] * 4 + ["^{}", "{}$"]) if depth == 2 else "{}"
    return anchors.format("".join(parts))


def is_allowed(pattern: str) -> bool:
    try:
        check_regex(pattern.encode())
        check_linear(pattern.encode(), ignores_case=False, every_match=True, reads_groups=True)
    except ClientError:
        return False
    return True


def is_slow(connection: psycopg.Connection, pattern: str, rng: random.Random) -> bool:
    """A text counts only if it is slow three times, since the machine may be busy."""

    def seconds(text: str) -> float:
        began = time.perf_counter()
        try:
            connection.execute(r"SELECT length(regexp_replace(%s, %s, '\1', 'g'))", [text, pattern])
        except psycopg.errors.QueryCanceled:
            return SLOW_SECONDS
        return time.perf_counter() - began

    texts = (
        rng.choice(ENDS) + piece * (LENGTH // len(piece)) + rng.choice(ENDS) + rng.choice(ENDS)
        for piece in PIECES * 5
    )
    return any(all(seconds(text) >= SLOW_SECONDS for _ in range(3)) for text in texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", help="the URL of any database")
    parser.add_argument("--patterns", type=int, default=500)
    options, rng = parser.parse_args(), random.Random(0)
    patterns = [random_pattern(rng) for _ in range(options.patterns)]
    with psycopg.connect(options.database, autocommit=True) as connection:
        connection.execute(f"SET statement_timeout = {round(1000 * SLOW_SECONDS)}")
        allowed = list(filter(is_allowed, patterns))
        refused = [each for each in patterns if each not in allowed][: len(allowed) // 5]
        for name, chosen in (("allowed", allowed), ("a sample of the refused", refused)):
            slow = [each for each in chosen if is_slow(connection, each, rng)]
            print(f"{name}: {len(slow)} of {len(chosen)} were slow", *slow[:10], flush=True)


if __name__ == "__main__":
    main()
