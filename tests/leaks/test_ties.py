"""Which of several equal values a person's rows keep does not depend on anybody else."""

import psycopg
import pytest

from pgveil.model.release import UNIT
from support.answers import assert_same_answer
from support.engine import compile_releases

SPELLINGS = {
    "numeric": ("1.0", "1.00"),
    "float8": ("'0'::float8", "'-0'::float8"),
    "float4": ("'0'::float4", "'-0'::float4"),
    "interval": ("interval '1 day'", "interval '24 hours'"),
    "months": ("interval '1 mon'", "interval '30 days'"),
    "bpchar": ("'a'::char(2)", "'a'::char(3)"),
    "jsonb": ("'[1.0]'::jsonb", "'[1.00]'::jsonb"),
}
NUMBERS = ("numeric", "float8", "float4")
ORDERED = (*NUMBERS, "interval", "months", "bpchar")
PERSON = "md5(patient_id::text), patient_id"
# Each gives patient_id and x, from `spelt`, which has four rows a person and no unique key.
STEPS = {
    "window min": (f"SELECT patient_id, min(x) OVER (PARTITION BY {PERSON}) x FROM spelt", ORDERED),
    "max": (f"SELECT patient_id, max(x) x FROM spelt GROUP BY {PERSON}", ORDERED),
    "percentile_disc": (
        f"SELECT patient_id, percentile_disc(0.5) WITHIN GROUP (ORDER BY x) x FROM spelt GROUP BY {PERSON}",
        ORDERED,
    ),
    "percentile_cont": (
        f"SELECT patient_id, percentile_cont(0) WITHIN GROUP (ORDER BY x) x FROM spelt GROUP BY {PERSON}",
        ("float8",),
    ),
    "sum(DISTINCT)": (f"SELECT patient_id, sum(DISTINCT x) x FROM spelt GROUP BY {PERSON}", ("numeric",)),
    "key": (f"SELECT patient_id, x FROM spelt GROUP BY {PERSON}, x", SPELLINGS),
    "DISTINCT": ("SELECT DISTINCT md5(patient_id::text), patient_id, x FROM spelt", SPELLINGS),
    "DISTINCT ON": (f"SELECT DISTINCT ON ({PERSON}) patient_id, x FROM spelt", SPELLINGS),
    "first_value": (
        f"SELECT patient_id, first_value(x) OVER (PARTITION BY {PERSON}) x FROM spelt",
        SPELLINGS,
    ),
    "two windows": (
        f"""SELECT patient_id, x FROM (
                SELECT *, row_number() OVER (PARTITION BY {PERSON}) a,
                       row_number() OVER (PARTITION BY patient_id) b FROM spelt) t WHERE a = 1 AND b = 1""",
        SPELLINGS,
    ),
    "LIMIT": (
        "SELECT id AS patient_id, (SELECT x FROM spelt WHERE patient_id = p.id LIMIT 1) x FROM patients p",
        SPELLINGS,
    ),
    **{
        operator: (
            f"SELECT patient_id, x FROM spelt {operator} SELECT patient_id, x FROM spelt WHERE {right}",
            SPELLINGS,
        )
        for operator, right in {
            **dict.fromkeys(("UNION", "INTERSECT", "INTERSECT ALL", "EXCEPT ALL"), "n = 1"),
            "EXCEPT": "patient_id % 2 = 0",
        }.items()
    },
}
CASES = [
    pytest.param(step, kind, id=f"{name}, {kind}") for name, (step, kinds) in STEPS.items() for kind in kinds
]


def spelt(table, kind):
    one, other = SPELLINGS[kind]
    return f"WITH spelt AS (SELECT patient_id, n, CASE WHEN n < 2 THEN {one} ELSE {other} END x FROM {table})"


@pytest.fixture(scope="module")
def steward(clinic):
    """With `shuffled`, a keyless table of visits."""
    clinic.steward.execute("""
        CREATE TABLE shuffled AS SELECT patient_id, n FROM visits WHERE patient_id <= 40;
        ALTER TABLE shuffled ADD FOREIGN KEY (patient_id) REFERENCES patients ON DELETE CASCADE;
        SELECT pgveil.protect('patients', person => 'id')""")
    yield clinic.steward
    clinic.steward.execute("DROP TABLE shuffled")


@pytest.mark.parametrize(("step", "kind"), CASES)
def test_a_step_keeps_the_same_spelling_in_any_order_of_rows(steward, step, kind):
    sql = (
        f"{spelt('shuffled', kind)} SELECT concat(x), count(*) FROM ({step}) t WHERE x IS NOT NULL GROUP BY 1"
    )
    (bounded,) = compile_releases(steward, sql, k=1)
    seen = []
    for order in ("n", "n DESC", "md5(patient_id || '/' || n)"):
        steward.execute(f"""WITH old AS (DELETE FROM shuffled RETURNING *) INSERT INTO shuffled
                            SELECT * FROM old ORDER BY {order}""")
        steward.execute("VACUUM FULL shuffled")
        groups = bounded.totals(steward.execute(bounded.sql({}))).groups
        seen.append(sorted((group.key, group.weight) for group in groups))
    assert seen[0]
    assert seen == [seen[0]] * 3


@pytest.mark.parametrize("name", [name for name in STEPS if name != "two windows"])
def test_with_one_spelling_a_person_a_step_gives_postgresqls_answer(clinic, name):
    step, _ = STEPS[name]
    rows = "SELECT patient_id, n, CASE WHEN patient_id % 3 = 0 THEN 1.5 ELSE 2.25 END x FROM visits"
    sql = f"""WITH spelt AS ({rows} WHERE patient_id <= 60)
              SELECT x::text, count(*) FROM ({step}) t WHERE patient_id <= 60 GROUP BY 1 ORDER BY 1"""
    with clinic.connect(epsilon="1e14") as analyst:
        assert_same_answer(analyst.execute(sql), clinic.steward.execute(sql))


def test_an_interval_is_not_respelt(clinic):
    sql = """SELECT longest::text, count(*) FROM (
                 SELECT max(n * interval '15 days 12 hours') longest FROM visits GROUP BY patient_id) t
             GROUP BY 1"""
    with clinic.connect() as analyst:
        assert analyst.execute(sql).fetchall() == [("45 days 36:00:00", 2000)]


def test_leaving_one_person_out_of_a_subquery_changes_nobody_elses_rows(clinic):
    rows = f"""SELECT patient_id, min(CASE WHEN n < 2 THEN 1.0 ELSE 1.00 END) OVER (PARTITION BY {PERSON}) x
               FROM visits WHERE {{}}"""
    sql = f"""SELECT count(DISTINCT patient_id) FROM ({rows.format("true")}) a
              JOIN ({rows.format("patient_id <> 7")}) b USING (patient_id) WHERE a.x::text <> b.x::text"""
    assert clinic.steward.execute(sql).fetchone()[0] > 500
    with clinic.connect(epsilon=0.5) as analyst:
        analyst.execute("SET pgveil.rough_figures = show")
        assert analyst.execute(sql).fetchone()[0] < 60  # Nine standard deviations.


def test_a_timestamp_in_a_gap_of_the_clocks_does_not_cut_an_index_scan_short(clinic):
    """In New York 02:30 did not exist that day, and is read as 03:30."""
    sql = "SELECT count(*) FROM stamps WHERE at < timestamptz '2024-03-10 03:15-04'"
    clinic.steward.execute("""
        CREATE TABLE stamps AS
        SELECT n AS id, timestamp '2024-03-10 03:05' AS at FROM generate_series(1, 99) n
        UNION ALL SELECT 0, '2024-03-10 02:30';
        CREATE INDEX ON stamps (at); SELECT pgveil.protect('stamps', person => 'id')""")
    with psycopg.connect(clinic.dsn, options="-c TimeZone=America/New_York -c enable_seqscan=off") as source:
        assert source.execute(sql).fetchone() == (0,)
        (bounded,) = compile_releases(source, sql, k=1)
        assert "Index Cond" in str(source.execute(f"EXPLAIN {bounded.sql({})}").fetchall())
        assert sum(bounded.totals(source.execute(bounded.sql({}))).histograms[0].values()) == 99
    clinic.steward.execute("DROP TABLE stamps")


@pytest.mark.parametrize(
    ("test", "people"),
    [
        ("seen = ANY ('{2024-03-10 02:30, 2024-03-10 03:30}'::timestamp[])", 1),
        ("seen < ANY ('{2024-03-10 02:45, 2024-03-10 03:15}'::timestamp[])", 1),
        ("seen > timestamp '2024-03-10 02:45' AND seen > timestamp '2024-03-10 03:15'", 0),
        ("seen = ANY (NULL::timestamp[]) IS NULL", 1),
    ],
)
def test_an_index_scan_neither_repeats_nor_drops_a_row_for_constants_in_such_a_gap(clinic, test, people):
    clinic.steward.execute("""
        CREATE TABLE stamps AS SELECT 7 AS id, timestamptz '2024-03-10 03:30-04' AS seen;
        CREATE INDEX ON stamps (seen); SELECT pgveil.protect_rows('stamps')""")
    options = "-c TimeZone=America/New_York -c enable_seqscan=off -c enable_bitmapscan=off"
    with psycopg.connect(clinic.dsn, options=options) as source:
        (bounded,) = compile_releases(source, f"SELECT id FROM stamps WHERE {test} GROUP BY id", k=1)
        weights = [group.weight for group in bounded.totals(source.execute(bounded.sql({}))).groups]
    clinic.steward.execute("DROP TABLE stamps")
    assert sum(weights) == people * UNIT


@pytest.mark.parametrize(
    "sql",
    [
        """WITH f AS (SELECT DISTINCT ON (patient_id) patient_id, n AS a, 3 - n AS b FROM shuffled)
           SELECT count(*) FROM f x JOIN f y USING (patient_id) WHERE x.a + y.b = 3""",
        """WITH f AS (SELECT patient_id, n AS a, 3 - n AS b, row_number() OVER (PARTITION BY patient_id) r
                      FROM (SELECT patient_id, n FROM shuffled) s)
           SELECT count(*) FROM f x JOIN f y USING (patient_id, r) WHERE x.a + y.b = 3""",
        """SELECT count(*) FROM (SELECT id, 1.0 + 0 * age AS x FROM patients
                                 EXCEPT SELECT id, 1.00 + 0 * age FROM patients) t WHERE x::text = '1.0'""",
    ],
)
def test_settling_ties_gives_no_answer_that_postgresql_could_not(clinic, steward, sql):
    with clinic.connect() as analyst:
        assert analyst.execute(sql).fetchall() == steward.execute(sql).fetchall()
