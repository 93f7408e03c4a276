"""The SQL that the source gets, and how each statement's cost is divided, are what `pinned/` holds.

After a change that is meant, run this file with --pin, and read the difference.
"""

import re
from pathlib import Path

import psycopg
import pytest

from support.answers import titled

HERE = Path(__file__).parent
CLOCK = re.compile(r"now\(\)|current_(date|timestamp)|localtime")


def explained(analyst, sql):
    """Without δ, which depends on what has been spent, and the threshold that follows from it."""
    try:
        lines = (line for (line,) in analyst.execute(f"EXPLAIN {sql.partition(';')[0]}"))
    except psycopg.errors.FeatureNotSupported as error:  # Some steps over groups need negligible noise.
        return f"Refused: {error.diag.message_primary}"
    return "\n".join(line.strip() for line in lines if not re.match(r"Cost:| *A group needs", line))


@pytest.mark.parametrize("name", ["aggregates", "answered", "relations"])
def test_the_generated_sql_is_the_pinned_sql(request, shop, name):
    queries = [each.values for each in titled(HERE / f"{name}.sql") if not CLOCK.search(each.values[1])]
    with shop.connect(epsilon=0.5) as analyst:
        text = "".join(f"-- {title}\n{explained(analyst, sql)}\n\n" for title, sql in queries)
    pinned = HERE / "pinned" / f"{name}.txt"
    if request.config.getoption("pin"):
        pinned.write_text(text, encoding="utf-8")
    assert text.split("\n") == pinned.read_text(encoding="utf-8").split("\n")
