"""TPC-DS as written, with the customer as the person and k = 1. docs/tpcds.md has the results."""

import re
from pathlib import Path

import psycopg
import pytest

from support.answers import assert_same_answer
from support.proxy import deploy
from support.tpcds import load_tpcds, tpcds_queries

pytestmark = pytest.mark.full

NUMBERS = range(1, 100)
DOCS = Path(__file__).parents[2] / "docs" / "tpcds.md"


def _refusals():
    """By query: the SQLSTATE and part of the message, from the table of reasons."""
    rows = re.findall(r"^\| ([\d, ]+) \| .+ \| (\w{5}) \| (.+) \|$", DOCS.read_text(), re.MULTILINE)
    return {int(number): (code, said) for numbers, code, said in rows for number in numbers.split(",")}


REFUSED = _refusals()
RANKS_TIES = 67
# At this scale there is one warehouse, and most makers have no items.
_OTHER_SHIPMENT, _MANY_MAKERS = (
    ("_warehouse_sk", "_ship_mode_sk"),
    (r"i_manufact_id = \d+", "i_manufact_id < 300"),
)
WIDER = {16: _OTHER_SHIPMENT, 94: _OTHER_SHIPMENT, 95: _OTHER_SHIPMENT, 32: _MANY_MAKERS, 92: _MANY_MAKERS}


@pytest.fixture(scope="module")
def tpcds(server):
    with deploy(server, total_epsilon="1e24") as deployed:
        load_tpcds(deployed.steward, 0.1)
        deployed.steward.execute("SELECT pgveil.configure('min_group_size', '1')")
        with deployed.serving(), deployed.connect(deployed.create_analyst("1e22"), "1e18") as analyst:
            yield deployed.steward, analyst, tpcds_queries()


@pytest.mark.parametrize("number", [number for number in NUMBERS if number not in (*REFUSED, RANKS_TIES)])
def test_answer_equals_postgresqls(tpcds, number):
    steward, analyst, queries = tpcds
    assert_same_answer(analyst.execute(queries[number]), steward.execute(queries[number]))


@pytest.mark.parametrize("number", WIDER)
def test_an_empty_answer_equals_postgresqls_under_wider_conditions_too(tpcds, number):
    steward, analyst, queries = tpcds
    sql = re.sub(r"\b(cc_county|web_company_name) = '[^']+'", "true", re.sub(*WIDER[number], queries[number]))
    assert steward.execute(sql).fetchone()[0]
    assert_same_answer(analyst.execute(sql), steward.execute(sql))


def test_the_query_that_ranks_ties_has_postgresqls_largest_sum(tpcds):
    steward, analyst, queries = tpcds
    ours, theirs = (max(row[-2] for row in each.execute(queries[RANKS_TIES])) for each in (analyst, steward))
    assert ours == pytest.approx(theirs)


@pytest.mark.parametrize("number", sorted(REFUSED))
def test_refusal_is_the_one_in_the_docs(tpcds, number):
    _, analyst, queries = tpcds
    with pytest.raises(psycopg.Error) as refusal:
        analyst.execute(queries[number])
    code, said = REFUSED[number]
    assert refusal.value.sqlstate == code
    assert said in refusal.value.diag.message_primary
