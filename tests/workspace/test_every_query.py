"""Each query that is answered must give the same by way of a view, and of a saved answer.

The rewriter gets a view as PostgreSQL prints it, which is not as it was written.
"""

from pathlib import Path

import pytest

from support.answers import assert_same_answer, titled
from support.proxy import sqlstate

FILES = [
    Path(__file__).parents[1] / "proxy" / f"{name}.sql" for name in ("answered", "relations", "aggregates")
]
QUICK_SHARE = 16  # Without --full, one in so many.
QUERIES = [
    pytest.param(each.values[1], id=each.id, marks=pytest.mark.full if number % QUICK_SHARE else ())
    for number, each in enumerate(query for path in FILES for query in titled(path))
]


@pytest.mark.parametrize("kind", ["VIEW", "TABLE"])
@pytest.mark.parametrize("sql", QUERIES)
def test_the_answer_is_still_postgresqls(shop, analyst, sql, kind):
    query, _, other = sql.partition(";\n")
    analyst.execute("SET pgveil.epsilon = 1e14")
    with shop.steward.transaction(force_rollback=True):
        width = len(shop.steward.execute(other or query).description)
        names = f"({', '.join(f'c{number}' for number in range(width))})" if width else ""
        shop.steward.execute(f"CREATE TEMP {kind} mine {names} AS {other or query}")
        analyst.execute(f"CREATE TEMP {kind} mine {names} AS {query}")
        # Only the statement itself can ask private rows for their columns.
        read = "TABLE mine LIMIT 0" if "LIMIT 0" in query or "1 <> 1" in query else "TABLE mine"
        if kind == "VIEW" and "(?=" in query:  # Once its arguments have types, the source would run it.
            assert sqlstate(analyst, read) == "0A000"
        else:
            assert_same_answer(analyst.execute(read), shop.steward.execute(read))
