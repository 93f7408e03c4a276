"""citext, json, arrays, inet, bytea and money, and what one person's rows can be gathered into."""

from contextlib import contextmanager

import psycopg
import pytest

from pgveil.rewriter.scalar.guards import MAX_VALUE_BYTES
from support.answers import assert_same_answer
from support.proxy import sqlstate

SEARCH_PATH = 'SET search_path = forum, "{ext}"'
KEYS = r"""
topic = 'cats'
topic = 'cats'::text
topic::text = 'cats'
topic OPERATOR(pg_catalog.=) 'cats'
topic OPERATOR("{ext}".<>) 'CaTs'
topic > 'CATS'
topic IN ('cats', 'DOGS')
topic <> ALL ('{CATS}')
topic IS DISTINCT FROM 'dogs'
nullif(topic, 'DOGS') IS NULL
CASE topic WHEN 'cats' THEN 1 END
greatest(topic, 'cz') = 'DOGS'
coalesce(topic, 'CATS') = 'cats'
topic LIKE 'c%'
topic NOT LIKE 'D%'::text
topic ~ '^d'
topic || '!'
length(topic) + strpos(topic, 'S')
split_part(email, '@A', 2)::citext = 'NT.org'
replace(topic, 'a', '-') || translate(topic, 'd', '+')
regexp_replace(topic, 'c|G', '-')
(regexp_match(topic, '^(c)'))[1]
url::citext = 'FTP  X'
topic IN (SELECT name FROM topics)
topic >= ALL (SELECT name FROM topics WHERE fee IS NOT NULL)
doc ->> 'k'
(doc -> 'v')::text
doc ->> 0
(doc #>> '{v,w}')::numeric::text
json_extract_path_text(doc, 'v', '1')
json_typeof(doc)
CASE WHEN json_typeof(doc) = 'array' THEN json_array_length(doc) END
doc::jsonb @> '{"k": "a"}'
coalesce(doc, '{"k": 1}') ->> 'k'
tags
labels
scores
coalesce(tags, '{}')
'b' = ANY (tags)
n < ALL (scores)
1.5 > ANY (ratios)
tags && '{a,z}'
tags @> ARRAY['b']
scores <@ ARRAY[1, 2, 3, 9]
labels::text[] && ARRAY['y']
tags = '{}'
tags IN ('{}', '{a,b}')
cardinality(tags) + array_length(scores, 1)
tags[2]
scores[n][1]
scores[:2]
labels[1]
array_position(tags, 'b')
array_remove(tags, NULL)
array_to_string(tags, '|') || tags::text
(string_to_array(url, '/'))[3]
ARRAY[n, 1] && '{2}'
unnest(tags)
upper(unnest(labels))
ip
net
ip << '10.0.0.0/8'
ip <<= net
ip > '10.0.0.1'
host(ip) || family(ip) || masklen(net)
network(set_masklen(ip, 16))
concat(ip, ' ', ip::text, ' ', net)
host(ip)::inet
token
token = '\x5c'
length(token || '\x01')
encode(token, 'base64') || md5(token) || token::text
substring(token FROM 2)
fee
fee > '1000'
fee::numeric
fee * 2 - fee / 4 + n::money
fee / 1.5 + (n * 0.125)::money
fee / '10'::money
fee::text
to_date(day, 'DD/MM/YYYY')
to_timestamp(day || ' 1:05 pm', 'DD/MM/YYYY HH:MI AM')
to_number(amount, '99,999.99')
substring(url FROM '^https?://([^/]+)')
substring(url, '[0-9]+')
regexp_replace(url, '\s+|/', '_', 'g')
regexp_replace(url, '^(\w+)://', '\1 ')
regexp_match(url, '/(A|B)/(\d+)', 'i')
regexp_like(url, '^H.*\d$', 'i')
""".strip().splitlines()

# Each gives x, for one person at a time.
WITHIN_A_PERSON = [
    *(
        f"SELECT {aggregate} AS x FROM posts GROUP BY email"
        for aggregate in (
            "string_agg(left(url, 1), '>' ORDER BY at DESC)",
            "string_agg(n::text, left(day, 1) ORDER BY n) FILTER (WHERE n <> 2)",
            "string_agg(DISTINCT left(url, 5), ',')",
            "string_agg(DISTINCT labels[2], ',' ORDER BY labels[2] DESC)",
            "array_agg(nullif(n, 2) ORDER BY url DESC, at)",
            "array_agg(n ORDER BY n) FILTER (WHERE n > 9)",
            "array_agg(DISTINCT n % 3 ORDER BY n % 3 DESC)",
            "array_to_string(array_agg(badge ORDER BY at), ' ')",
            "(array_agg(at ORDER BY n DESC))[2]",
            "cardinality(array_agg(ratios[1]))",
            "'ftp  x' = ANY (array_agg(url))",
            "count(DISTINCT (n % 2, nullif(url, 'ftp  x')))",
            "count(DISTINCT (topic, ratios)) FILTER (WHERE n > 0)",
            "count(DISTINCT topic) + count(DISTINCT ratios)",
            "lower(min(topic) || max(topic))",
            "sum(fee) + max(fee)",
            "min(ip)",
        )
    ),
    *(
        f"SELECT {call} OVER (PARTITION BY email {rest}) AS x FROM posts"
        for call, rest in (
            ("count(*)", "ORDER BY at RANGE BETWEEN '2 days' PRECEDING AND CURRENT ROW"),
            (
                "sum(n)",
                "ORDER BY at::date DESC RANGE BETWEEN interval '1 day' PRECEDING AND '1 mon' FOLLOWING",
            ),
            ("max(url)", "ORDER BY n RANGE BETWEEN 1 FOLLOWING AND 2 FOLLOWING"),
            ("count(*)", "ORDER BY nullif(n, 3) * 1.5 RANGE 1.5 PRECEDING"),
            ("min(n)", "ORDER BY n::float8 RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"),
            ("count(*)", "ORDER BY at - '2024-01-01' RANGE '12 hours' PRECEDING"),
            ("row_number()", "ORDER BY n RANGE 1 PRECEDING"),
            ("string_agg(n::text, '')", "ORDER BY at ROWS 2 PRECEDING"),
            ("lag(tags)", "ORDER BY at"),
            ("count(*)", ", topic"),
        )
    ),
    "SELECT cardinality(array_agg(n) OVER (PARTITION BY email)) AS x FROM posts",
    """SELECT (SELECT string_agg(n::text, '' ORDER BY at) FROM posts p WHERE p.email = m.email) AS x FROM
       members m""",
    "SELECT (SELECT tags FROM posts p WHERE p.email = m.email AND n = 1) AS x FROM members m",
    "SELECT (SELECT count(*) FROM unnest(scores) s WHERE s > n) AS x FROM posts",
    """SELECT (bio ->> 'age')::int + count(*) AS x FROM members JOIN posts USING (email) GROUP BY
       members.email""",
    "SELECT ratios[1] * 2 > 2 AS x FROM (SELECT DISTINCT email, ratios FROM posts) t",
    "SELECT doc ->> 'k' AS x FROM (SELECT DISTINCT ON (email) doc FROM "
    "(SELECT email, doc FROM posts UNION ALL SELECT email, doc FROM posts) p) t",
    """SELECT lower(topic) AS x FROM (SELECT email, topic FROM posts UNION SELECT email, 'CATS' FROM
       members) t""",
    "SELECT unnest(scores) AS x FROM posts",
    "SELECT DISTINCT email, unnest(tags) AS x FROM posts",
    "SELECT unnest(a) AS x FROM (SELECT array_agg(n) AS a FROM posts GROUP BY email) t",
]
STATEMENTS = [
    "SELECT tag, count(*), sum(n) FROM posts, unnest(tags) tag GROUP BY 1 ORDER BY 1",
    "SELECT unnest(tags) AS tag, count(DISTINCT email) FROM posts WHERE n > 1 GROUP BY tag ORDER BY 1",
    """SELECT s, place_, count(*) FROM posts, unnest(scores) WITH ORDINALITY u (s, place_) GROUP BY 1, 2
       ORDER BY 1, 2""",
    "SELECT unnest, count(*) FROM posts LEFT JOIN LATERAL unnest(tags) ON true GROUP BY 1 ORDER BY 1",
    """SELECT a, b, count(*) FROM posts, unnest(tags) a, unnest(tags) b WHERE a < b GROUP BY 1, 2 ORDER
       BY 1, 2""",
    "SELECT count(*) FROM posts WHERE EXISTS (SELECT FROM unnest(tags) t WHERE t LIKE 'c%')",
    "SELECT word, count(*) FROM posts JOIN topics ON name = topic, unnest(words) word GROUP BY 1 ORDER BY 1",
    "SELECT name::text, count(*) FROM posts JOIN topics ON words && tags GROUP BY 1 ORDER BY 1",
    "SELECT block, t.fee, count(*) FROM posts JOIN topics t ON ip <<= block GROUP BY 1, 2 ORDER BY 1",
    """SELECT count(*) FROM posts, (VALUES (ARRAY['a'], '1247.25'::money), ('{b}', '-3')) v (t, f) WHERE
       tags @> t AND fee = f""",
    """SELECT count(*) FROM posts JOIN (VALUES ('CATS'::citext, '\\x5c'::bytea)) v (t, b) ON topic = t
       AND token = b""",
    "SELECT count(*) FROM posts WHERE tags IN (SELECT tags FROM posts GROUP BY 1 ORDER BY 1 LIMIT 9)",
    """SELECT count(DISTINCT topic), count(DISTINCT tags), count(DISTINCT token), count(DISTINCT ip) FROM
       posts""",
    "SELECT n, count(DISTINCT fee), count(DISTINCT net) FROM posts GROUP BY 1 ORDER BY 1",
    "SELECT count(DISTINCT (topic, fee, token, tags)), count(DISTINCT email), count(doc) FROM posts",
    "SELECT n, sum(fee)::numeric, min(fee), max(fee) FROM posts GROUP BY 1 ORDER BY 1",
    "SELECT tags, mode() WITHIN GROUP (ORDER BY n > 0) FROM posts GROUP BY 1 ORDER BY 1",
    "SELECT tags, ip, count(*) FROM posts GROUP BY ROLLUP (1, 2) ORDER BY 1, 2, 3",
    """SELECT count(*) FROM members m WHERE EXISTS (SELECT FROM posts WHERE email = m.email AND topic =
       'DOGS')""",
    "SELECT count(*) FROM posts a JOIN posts b USING (email) WHERE a.topic = b.topic",
    """SELECT t, count(id) FROM (VALUES ('{}'::text[], 0), (NULL, 1), ('{a}', 2)) v (t, m)
       LEFT JOIN posts ON n <= m GROUP BY 1 ORDER BY 1""",
    "SELECT lower(dom), count(*) FROM ants GROUP BY 1",
    "SELECT * FROM topics WHERE name <> 'cats' ORDER BY name",
    "SELECT min(name), sum(fee), max(fee::numeric), array_agg(name), string_agg(name, ',') FROM topics",
    """SELECT substring(name::text FROM '^(.*)s'), to_date('2460000' || left(name, 0), 'J') FROM topics
       ORDER BY 1""",
    "SELECT count(*) FROM topics WHERE to_date(length(name)::text, 'J') IS NOT NULL",
    "SELECT name, word FROM topics, unnest(words) word ORDER BY 1, 2",
    """SELECT count(*) FROM posts WHERE tags && (SELECT array_agg(word) FROM topics, unnest(words) word
       WHERE word > 'b')""",
]
ODD_POSTS = r"""
INSERT INTO members VALUES ('odd', 'x', ('[' || repeat('[', 9000) || repeat(']', 9001))::json, 'active');
INSERT INTO posts (id, email, at, n, topic, url, day, amount, tags, scores, ratios, doc, token, fee) VALUES
    (-1, 'ODD', '294276-12-31', 2147483647, repeat('Ż', 2000000), repeat('a', 4000000), '30/02/2024', '$',
     array_fill(repeat('a', 200), '{9000}'), array_fill(1, '{20000}'), '{9e131071, NaN}', '{"k": "\u0000"}',
     repeat('a', 4000000)::bytea, '92233720368547758.07'),
    (-2, 'odd', '4714-11-24 BC', -2147483648, '', repeat('/', 9999), '', '1234567.8', '{{a},{b}}',
     '[2147483645:2147483646]={1,2}', '{}', '{"k": "\ud800", "v": 1e999999}', '', '92233720368547758.07'),
    (-3, 'Odd', 'infinity', 0, NULL, NULL, '1/1/99999999', '.', NULL, NULL, NULL, NULL, NULL,
     '-92233720368547758.08')
"""


@pytest.fixture(autouse=True)
def _in_the_forum(site, analyst):
    analyst.execute(SEARCH_PATH)
    site.steward.execute(SEARCH_PATH)
    yield
    site.steward.execute("RESET search_path")


def by_key(key):
    return f"SELECT {key}, count(*) FROM posts GROUP BY 1 ORDER BY 1"


def by_x(rows):
    return f"SELECT x, count(*) FROM ({rows}) t GROUP BY 1 ORDER BY 1"


@contextmanager
def odd_member(site):
    site.steward.execute(ODD_POSTS)
    try:
        yield
    finally:
        site.steward.execute("DELETE FROM posts WHERE id < 0; DELETE FROM members WHERE email = 'odd'")


@pytest.mark.parametrize("sql", [*map(by_key, KEYS), *map(by_x, WITHIN_A_PERSON), *STATEMENTS], ids=str)
def test_the_answer_is_postgresqls(check, sql):
    check(sql)


def test_no_stored_value_fails_any_of_them(site, analyst):
    counts = [f"count({key})" for key in KEYS if "unnest" not in key]
    statements = [f"SELECT {', '.join(counts[at::6])} FROM posts" for at in range(6)]
    statements += [f"SELECT count(x) FROM ({rows}) t" for rows in WITHIN_A_PERSON]
    with odd_member(site):
        assert [sql for sql in statements if sqlstate(analyst, sql)] == []
        assert sum(bool(sqlstate(site.steward, sql)) for sql in statements) >= 10


def test_a_citext_key_is_nobodys_own_spelling(analyst):
    cities = analyst.execute("SELECT city, count(*) FROM members GROUP BY 1 ORDER BY 1").fetchall()
    assert cities == [("oslo", 72), ("rome", 24), (None, 24)]
    for sql in (
        "DISTINCT city FROM members WHERE city = 'ROME'",
        "mode() WITHIN GROUP (ORDER BY topic) FROM posts",
    ):
        assert analyst.execute(f"SELECT {sql}").fetchall() in ([("rome",)], [("cats",)])


def test_citext_is_not_compared_where_the_session_would_mind_case(site, analyst):
    analyst.execute("SET search_path = forum")
    before = site.charges(analyst)
    with pytest.raises(psycopg.errors.FeatureNotSupported) as refusal:
        analyst.execute("SELECT count(*) FROM posts WHERE topic = 'cats'")
    assert "{ext}" in refusal.value.diag.message_hint
    assert site.charges(analyst) == before
    assert analyst.execute("SELECT count(*) FROM members").fetchall() == [(120,)]  # The row filter still is.


@pytest.mark.parametrize(
    ("gathered", "fitting", "too_many"),
    [("array_agg(g)", 10_000, 10_001), ("string_agg(lpad('', 1000), '')", 1000, 1100)],
)
def test_what_is_gathered_is_null_past_its_cap(analyst, gathered, fitting, too_many):
    rows = f"""SELECT {gathered} AS x FROM members, generate_series(1, %s::int) g
               WHERE email LIKE 'user11%%' GROUP BY email"""
    counts = [
        analyst.execute(f"SELECT count(x) FROM ({rows}) t", [n]).fetchone() for n in (fitting, too_many)
    ]
    assert counts == [(11,), (0,)]


def test_a_large_array_is_unnested_into_no_rows(site, analyst):
    sql = "SELECT pgveil.bounded(count(*), 1e5) FROM posts, unnest(scores) WHERE id = -1"
    with odd_member(site):
        assert analyst.execute(sql).fetchall() == [(0,)]


def test_an_injected_array_is_limited_by_its_stored_size(analyst):
    """Its text can be under the limit on one value, since each `1,` is stored in 8 bytes."""
    rows = "SELECT DISTINCT email, a FROM members, (VALUES ('{1}'::int8[])) v (a)"
    plan = str(analyst.execute(f"EXPLAIN SELECT count(a) FROM ({rows}) t").fetchall())
    assert f"[:]) <= {MAX_VALUE_BYTES}" in plan


def test_formats_patterns_and_offsets_can_be_parameters(site, analyst):
    sql = """SELECT count(*), sum(x) FROM (
                 SELECT count(*) OVER (PARTITION BY email ORDER BY n RANGE %s PRECEDING) x FROM posts
                 WHERE to_date(day, %s) < '2024-03-01'
                   AND substring(url, %s::text) = '12' AND tags && %s) t"""
    parameters = [3, "DD/MM/YYYY", r"\d+", ["a", "b"]]
    assert_same_answer(analyst.execute(sql, parameters), site.steward.execute(sql, parameters))


@pytest.mark.parametrize(
    ("state", "rows"),
    [
        *(
            (state, f"SELECT {value} AS x FROM posts")
            for state, value in (
                ("0A000", "substring(url FROM '^(.*)/')"),
                ("0A000", "regexp_replace(url, 'a', day)"),
                ("0A000", "regexp_replace(url, 'a', '', 'x')"),
                ("22023", "regexp_match(url, 'a', 'g')"),
                ("2201B", "regexp_match(url, '(a')"),
                ("0A000", "to_date(day, 'J')"),
                ("0A000", "to_date(day, url)"),
                ("0A000", "to_number(amount, 'S9PR')"),
                ("22023", "encode(token, 'rot13')"),
                ("0A000", "url::json"),
                ("0A000", "tags || tags"),
                (
                    "54000",
                    "scores && string_to_array(lpad('', 1000, '1')"
                    + " || lpad('', 1000, '1')" * 10
                    + ", NULL)::int[]",
                ),
                ("0A000", "unnest(tags) || unnest(labels)"),
                ("0A000", "generate_subscripts(tags, 1)"),
                ("0A000", "string_agg(url, '') OVER (PARTITION BY email ORDER BY n)"),
                ("0A000", "first_value(n) OVER (PARTITION BY email ORDER BY n RANGE 1 PRECEDING)"),
                ("22013", "count(*) OVER (PARTITION BY email ORDER BY n RANGE -1 PRECEDING)"),
                ("22013", "count(*) OVER (PARTITION BY email ORDER BY n::float8 RANGE 'NaN' PRECEDING)"),
                ("22004", "count(*) OVER (PARTITION BY email ORDER BY n RANGE NULL::int PRECEDING)"),
                ("54000", "count(*) OVER (PARTITION BY email ORDER BY at RANGE '9000 years' PRECEDING)"),
            )
        ),
        ("0A000", "SELECT string_agg(url, '') AS x FROM (SELECT * FROM posts ORDER BY at) p GROUP BY email"),
        ("0A000", "SELECT array_agg(tags) AS x FROM posts GROUP BY email"),
        ("54000", "SELECT a || b || c AS x FROM posts, unnest(tags) a, unnest(tags) b, unnest(tags) c"),
    ],
)
def test_mistakes_and_costly_forms_show_before_the_charge(site, analyst, state, rows):
    before = site.charges(analyst)
    assert sqlstate(analyst, f"SELECT count(x) FROM ({rows}) t") == state
    assert site.charges(analyst) == before


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("place::text", "a cast from place to text"),
        ("length(badges)", "length(badge[])"),
        ("spot::text", "a cast from point to text"),
        ("ratios", "this numeric[] value"),
        ("place", "this place value"),
    ],
)
def test_a_refusal_names_the_real_type(analyst, value, words):
    with pytest.raises(psycopg.errors.FeatureNotSupported) as refusal:
        analyst.execute(f"SELECT {value}, count(*) FROM posts GROUP BY 1")
    assert words in refusal.value.diag.message_primary
