"""TPC-H as written, with the customer as the person and k = 1."""

import psycopg
import pytest

from support.answers import assert_same_answer
from support.proxy import deploy
from support.tpch import load_tpch, tpch_queries

QUERIES = tpch_queries()
REFUSED = {3: "42501", 10: "42501", 18: "42501", 20: "0A000"}

# The same query, less its groups of one person.
WITHOUT_LONERS = {
    13: ("GROUP BY\n    c_count", "GROUP BY c_count HAVING count(*) > 1"),
    21: ("GROUP BY\n    s_name", "GROUP BY s_name HAVING count(DISTINCT o_custkey) > 1"),
}


@pytest.fixture(scope="module")
def tpch(server):
    with deploy(server) as deployed:
        load_tpch(deployed.steward, 0.1)
        deployed.steward.execute("SELECT pgveil.configure('min_group_size', '1')")
        with deployed.serving(), deployed.connect() as analyst:
            yield deployed, analyst


@pytest.mark.parametrize("number", [number for number in QUERIES if number not in REFUSED])
def test_answer_equals_postgresqls(tpch, number):
    deployed, analyst = tpch
    plain = QUERIES[number].replace(*WITHOUT_LONERS.get(number, ("", "")))
    assert_same_answer(analyst.execute(QUERIES[number]), deployed.steward.execute(plain))


@pytest.mark.parametrize("number", REFUSED)
def test_refusal_gives_the_reason(tpch, number):
    with pytest.raises(psycopg.Error) as refusal:
        tpch[1].execute(QUERIES[number])
    assert refusal.value.sqlstate == REFUSED[number]
    assert ("single people" if REFUSED[number] == "42501" else "in withheld ones") in str(refusal.value)


@pytest.mark.parametrize("number", [17, 20])
def test_with_noise_an_aggregate_for_each_part_is_refused_since_few_people_buy_each(tpch, number):
    with (
        tpch[0].connect(epsilon="0.5") as analyst,
        pytest.raises(psycopg.errors.FeatureNotSupported) as refusal,
    ):
        analyst.execute(QUERIES[number])
    refusal.match(r"(100|9\d)% of the people are in withheld ones")
