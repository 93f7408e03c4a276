"""What one person can make the source do is either done anyway, or is in the estimate that sets the delay.

benchmarks/timing.py tries the same statements with a stopwatch.
"""

from unittest import mock

import pytest

from pgveil.accountant.mechanisms import noise
from support.engine import compile_releases, many_answers, time_estimate
from support.proxy import sqlstate

NOBODY = "SELECT count(*) FROM (SELECT * FROM patients WHERE id < 0) p"
SLOW_PATTERN = f"'%{'a' * 900}b'"


def only_for_them(test):
    return f"SELECT count(*) FROM patients p WHERE CASE WHEN id = 0 AND smoker THEN {test} END"


def scans(plan):
    yield from [plan] if "Relation Name" in plan else ()
    for below in plan.get("Plans", ()):
        yield from scans(below)


@pytest.mark.parametrize(
    "sql",
    [
        only_for_them("(SELECT max(c) FROM (SELECT count(*) c FROM numbers, words) t) > 0"),
        only_for_them("(SELECT max(md5(md5(n::text))) FROM numbers) > ''"),
        only_for_them("EXISTS (SELECT FROM numbers WHERE md5(n::text) = '')"),
        only_for_them("age NOT IN (SELECT n FROM numbers WHERE md5(n::text) < '8')"),
        only_for_them("(SELECT count(*) FROM (SELECT max(n) FROM numbers) t WHERE max > age) > 0"),
        f"{NOBODY} JOIN (SELECT n % 9 AS k FROM numbers GROUP BY 1) t ON k = id",
        f"""{NOBODY} JOIN (SELECT n FROM words w
                           WHERE (SELECT count(*) FROM numbers WHERE plain < w.n) >= 0) t ON n <> age""",
        f"{NOBODY} JOIN (SELECT md5(n::text) AS k FROM numbers) t ON k = name",
    ],
)
def test_a_public_subquery_is_computed_though_nobody_needs_it(clinic, sql):
    (bounded,) = compile_releases(clinic.steward, sql, k=5)
    ((explained,),) = clinic.steward.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {bounded.sql({})}").fetchone()
    (scan,) = (each for each in scans(explained["Plan"]) if each["Relation Name"] == "numbers")
    assert scan["Actual Loops"] * (scan["Actual Rows"] + scan.get("Rows Removed by Filter", 0)) >= 20_000


def test_a_subquery_of_injected_rows_is_computed_first_too(clinic):
    crossed = "(SELECT count(*) c FROM generate_series(1, 3000) a, generate_series(1, 3000) b)"
    chain = "(SELECT max(md5(md5(md5(g::text)))) FROM generate_series(1, 20000) g)"
    with clinic.connect() as analyst:
        for test in (f"(SELECT c FROM {crossed} t WHERE c > age) > 0", f"{chain} > name"):
            plan = str(analyst.execute(f"EXPLAIN {only_for_them(test)}").fetchall())
            assert "public0 AS MATERIALIZED" in plan
            assert "(SELECT count(*) FROM public0) >= 0" in plan


def test_a_public_value_counts_at_its_real_length(clinic):
    sql = f"SELECT count(*) FROM patients JOIN words ON n = id WHERE word || name LIKE {SLOW_PATTERN}"
    assert time_estimate(clinic.steward, sql).one_person > 0.4  # What the match takes.


def test_so_does_an_injected_one(clinic):
    sql = f"SELECT count(*) FROM visits, (VALUES (repeat('a', {{}}))) t(s) WHERE s || n LIKE {SLOW_PATTERN}"
    with clinic.connect() as analyst:
        assert sqlstate(analyst, sql.format(10)) is None
        assert sqlstate(analyst, sql.format(300_000)) == "54000"
        assert clinic.charges(analyst) == 1


def test_text_that_doubles_counts_at_its_full_length(clinic):
    rows = "patients"
    for _ in range(11):
        rows = f"(SELECT name || name AS name FROM {rows}) t"
    sql = f"SELECT count(*) FROM {rows} WHERE name LIKE {SLOW_PATTERN}"
    assert time_estimate(clinic.steward, sql).one_person > 50 * 2**11 * 900e-9


@pytest.mark.parametrize("rows", ["patients WHERE note", "patients, staff WHERE staff.name"])
def test_a_private_value_or_a_removed_row_does_not_count_at_its_own(clinic, rows):
    assert time_estimate(clinic.steward, f"SELECT count(*) FROM {rows} LIKE {SLOW_PATTERN}").one_person < 1e-3


def test_a_correlated_subquery_reads_a_whole_public_table_unless_it_has_an_index(clinic):
    whole, through_index = (
        time_estimate(clinic.steward, only_for_them(f"(SELECT count(*) FROM numbers WHERE {key} = p.id) > 0"))
        for key in ("plain", "indexed")
    )
    assert whole.one_person > 1000 * through_index.one_person


def test_a_costly_test_on_a_joined_public_table_is_in_the_deadline(clinic):
    sql = "SELECT count(*) FROM visits v JOIN numbers ON plain = v.id WHERE {} <> ''"
    cheap, costly = (
        time_estimate(clinic.steward, sql.format(each))
        for each in ("plain::text", "md5(lpad(plain::text, 900))")
    )
    assert cheap.public_work == 0
    assert costly.public_work > 20_000 * 10e-6


@pytest.mark.parametrize(
    ("rows", "seconds"),
    [
        ("patients, numbers t WHERE (NULLIF(age, age), -t.n) NOT IN (SELECT n, plain FROM numbers)", 10),
        (
            """(SELECT max(n) OVER (PARTITION BY id ORDER BY n
                                    ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) m
                FROM patients, numbers) t WHERE m > 0""",
            7,
        ),
    ],
)
def test_work_that_is_quadratic_in_one_persons_rows_is_in_the_estimate(clinic, rows, seconds):
    """`seconds` is about what one person's rows take."""
    assert time_estimate(clinic.steward, f"SELECT count(*) FROM {rows}").one_person > seconds


def test_a_list_whose_values_collide_counts_at_the_time_that_hashing_it_takes(clinic):
    colliding, answers = ",".join(str(n * (2**32 + 1)) for n in range(12_000)), {}
    sql = f"SELECT count(*) FROM patients WHERE age::int8 = ANY ('{{{colliding}}}')"
    estimate = time_estimate(clinic.steward, sql, answers)
    (microseconds,) = answers.values()
    assert estimate.one_person >= microseconds / 1e6 > 0


def test_the_estimate_covers_the_noise_for_groups_that_one_person_brings_in(clinic):
    """Person 5 is the k-th of 2,000 groups. Their keys are not known, and none is shown."""
    sql = """SELECT sum(age), avg(age + 1) FROM patients, (SELECT n FROM numbers WHERE n <= 2000) t
             WHERE id <= {} GROUP BY n + length(name)"""
    samples = []
    for people in (4, 5):
        with mock.patch.object(noise, "draw", wraps=noise.draw) as draw:
            many_answers(clinic.steward, sql.format(people), runs=1)
        samples.append(sum(call.args[0] for call in draw.call_args_list))
    added = samples[1] - samples[0]
    assert added > 1000
    assert time_estimate(clinic.steward, sql.format(5)).one_person > added * 10e-6  # What a sample takes.


def test_groups_that_could_keep_the_proxy_busy_for_one_person_are_refused_for_free(clinic):
    sums = ", ".join(f"sum(age + {n})" for n in range(20))
    sql = f"SELECT {sums} FROM patients, numbers WHERE id < 0 GROUP BY {{}}"
    with clinic.connect() as analyst:
        assert sqlstate(analyst, sql.format("n")) == "54000"
        assert clinic.charges(analyst) == 0
        assert sqlstate(analyst, sql.format("smoker")) is None


@pytest.mark.parametrize(
    ("rows", "key"),
    [("visits", "n"), ("visits, numbers", "cost"), ("visits a JOIN visits b USING (patient_id)", "a.n")],
)
def test_an_ordinary_persons_groups_add_only_milliseconds(clinic, rows, key):
    grouped, whole = (
        time_estimate(clinic.steward, f"SELECT count(*) FROM {rows} {ending}").one_person
        for ending in (f"GROUP BY {key}", "")
    )
    assert 0 < grouped - whole < 0.005


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(md5(c)) FROM visits, unnest({array}) c",
        "SELECT count(*) FROM visits WHERE {array} && {array}",
        "SELECT count(regexp_replace({text}, ' ', 'ab', 'g')) FROM visits",
    ],
)
def test_arrays_and_matches_count_at_the_length_that_the_query_gives_them(clinic, sql):
    def seconds(length):
        text = f"lpad(n::text, {length})"
        written = sql.format(text=text, array=f"string_to_array({text}, NULL)")
        return time_estimate(clinic.steward, written).one_person

    assert seconds(1000) > 10 * seconds(1)


@pytest.mark.parametrize(
    ("source", "at_least"), [("patients", 0), ("patients JOIN visits ON patient_id = patients.id", 30 * 50)]
)
def test_what_is_gathered_is_as_long_as_all_of_its_rows(clinic, source, at_least):
    sql = f"SELECT count(upper(s)) FROM (SELECT string_agg(name, '') s FROM {source} GROUP BY patients.id) t"
    assert at_least < time_estimate(clinic.steward, sql).row_memory < 1000 + 2 * at_least
