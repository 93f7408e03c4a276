"""What each column of a model is made from."""

import pytest

from pgveil.cli.policy.lineage import Untraceable, trace
from pgveil.model.policy import Name

TABLES = {"c": ["id", "Email", "tags"], "o": ["id", "buyer"]}
WHOLE_ROW = "c.Email c.id c.tags"


def outputs(sql):
    return trace(sql, lambda schema, name: (Name(schema, name), TABLES[name])).outputs


def spelt(columns):
    return " ".join(sorted(f"{table.name}.{name}" for table, name in columns))


@pytest.mark.parametrize(
    ("sql", "made_from"),
    [
        ('SELECT lower("Email") AS X FROM "db"."raw"."c" WHERE tags > \'\'', "c.Email"),
        ("SELECT count(*) FILTER (WHERE tags = 'a') + count(*) x FROM raw.c GROUP BY id", "c.tags"),
        ("WITH a (x) AS (SELECT tags FROM raw.c), c AS (SELECT * FROM a) SELECT c.* FROM c;", "c.tags"),
        ("SELECT x FROM raw.c AS renamed (id, x)", "c.Email"),
        ("SELECT to_jsonb(c) x FROM raw.c", WHOLE_ROW),
        ("WITH a AS (SELECT * FROM raw.c) SELECT row_to_json(a.*) x FROM a", WHOLE_ROW),
        ("SELECT (c).tags x FROM raw.c", WHOLE_ROW),
        (
            "SELECT EXISTS (SELECT * FROM raw.c WHERE tags = 'a' AND id = buyer) x FROM raw.o",
            "c.id c.tags o.buyer",
        ),
        ("SELECT (SELECT tags FROM raw.o LIMIT 1) x FROM raw.c", "c.tags"),
        ("SELECT id IN (SELECT buyer FROM raw.o) x FROM raw.c", "c.id o.buyer"),
        ("SELECT x FROM raw.c, unnest(string_to_array(tags, ',')) x", "c.tags"),
        ("SELECT x FROM raw.c, unnest(string_to_array(tags, ',')) WITH ORDINALITY AS u (v, x)", "c.tags"),
        ("SELECT value x FROM raw.c, jsonb_each(tags::jsonb)", "c.tags"),
        ("SELECT e.value x FROM raw.c CROSS JOIN LATERAL jsonb_each(tags::jsonb) e", "c.tags"),
        ("SELECT x FROM raw.c, LATERAL (SELECT lower(tags) x) l", "c.tags"),
        ('SELECT x FROM raw.c CROSS JOIN LATERAL (VALUES (tags), ("Email")) l (x)', "c.Email c.tags"),
        (
            "SELECT rank() OVER (w) x FROM raw.c WINDOW v AS (PARTITION BY id), w AS (v ORDER BY tags)",
            "c.id c.tags",
        ),
        ("SELECT rank() OVER w x FROM raw.c WINDOW w AS (ORDER BY tags)", "c.tags"),
        ("SELECT string_agg('a', '' ORDER BY tags) x FROM raw.c", "c.tags"),
        ("SELECT id x FROM raw.o UNION ALL (SELECT tags FROM raw.c)", "c.tags o.id"),
        ("SELECT id x FROM raw.o FULL JOIN raw.c USING (id)", "c.id o.id"),
        ("SELECT x FROM (SELECT * FROM raw.o NATURAL JOIN raw.c) AS j (a, b, x)", "c.Email"),
        ("SELECT c.tags x FROM (raw.o JOIN raw.c ON buyer = c.id)", "c.tags"),
        ("SELECT s.t x FROM ((SELECT tags t FROM raw.c) s JOIN raw.o ON true)", "c.tags"),
        (
            "WITH RECURSIVE r (x, b, c) AS (SELECT 1, 2, tags FROM raw.c UNION SELECT b, c, x FROM r) "
            "SELECT x FROM r",
            "c.tags",
        ),
    ],
)
def test_no_source_of_a_column_is_missed(sql, made_from):
    [output] = outputs(sql)
    assert (output.name, spelt(output.made_from)) == ("x", made_from)


def test_only_a_column_that_is_passed_on_is_a_copy():
    found = outputs("SELECT id::bigint, lower(tags), (tags) AS t FROM (SELECT * FROM raw.c) s")
    assert [(each.name, spelt(each.copy_of)) for each in found] == [
        ("id", "c.id"),
        ("lower", ""),
        ("t", "c.tags"),
    ]


@pytest.mark.parametrize("sql", ["SELECT FROM WHERE (", "def model(dbt): ...", "SELECT (c).* FROM raw.c"])
def test_what_cannot_be_followed_is_an_error(sql):
    with pytest.raises(Untraceable):
        outputs(sql)
