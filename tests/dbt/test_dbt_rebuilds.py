"""A warehouse that the real dbt-postgres builds, under a policy file and a running proxy."""

import json
import subprocess

import psycopg
import pytest

from support.dbt import DbtProject
from support.proxy import PGVEIL, deploy, eventually, sqlstate

RAW = """
CREATE SCHEMA raw;
CREATE TABLE raw.customers AS
SELECT id, 'c' || id || '@example.org' AS email, id % 2 AS country, id > 900 AS deleted
FROM generate_series(1, 1000) id;
CREATE TABLE raw.orders AS SELECT id, 1 + id % 1000 AS customer, 10 AS total FROM generate_series(1, 2000) id;
"""
MODELS = {
    "stg_customers": ("ephemeral", "select * from {{ source('raw', 'customers') }}"),
    "customers": ("table", "select * from {{ ref('stg_customers') }}"),
    "orders": (
        "incremental",
        "select * from {{ source('raw', 'orders') }}"
        "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}",
    ),
    "countries": ("table", "select id, 'country ' || id as name from generate_series(0, 1) as id"),
    "large_orders": ("view", "select customer, total from {{ ref('orders') }} where total > 5"),
    "revenue": ("table", "select sum(total) from {{ ref('large_orders') }}"),
    "signups": ("table", "select count(*) as n from {{ ref('stg_customers') }}"),
    "domains": ("table", "select id, split_part(email, '@', 2) as domain from {{ ref('customers') }}"),
    "dumps": (
        "table",
        "select id, to_jsonb(c) as dump, md5(email) as digest from {{ ref('stg_customers') }} c",
    ),
}
PROPERTIES = {
    "sources": [{"name": "raw", "tables": [{"name": "customers"}, {"name": "orders"}]}],
    "models": [
        {"name": "dumps", "columns": [{"name": "digest", "config": {"meta": {"pgveil_reviewed": True}}}]}
    ],
}
POLICY = """
[tables.mart.customers]
kind = "person"
person = "id"
hidden = ["email"]
filter = "NOT deleted"

[tables.mart.orders]
kind = "linked"
keys = [{ columns = ["customer"], to = "mart.customers", role = "owner" }]

[tables.mart.countries]
kind = "public"
allow_rebuilds = true

[tables.mart.large_orders]
kind = "view"
"""
LEAKS = """
[tables.mart]
revenue = { kind = "public" }
signups = { kind = "public" }
domains = { kind = "person", person = "id" }
dumps = { kind = "person", person = "id" }
"""
QUERY = """
SELECT name, count(*) FROM mart.large_orders JOIN mart.customers c ON c.id = customer
JOIN mart.countries ON countries.id = country GROUP BY 1 ORDER BY 1
"""


def policy(warehouse, *arguments):
    done = subprocess.run(
        [PGVEIL, "policy", *map(str, arguments), "--database", warehouse.dsn], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def warehouse(server, tmp_path_factory):
    with deploy(server) as deployed:
        deployed.steward.execute(RAW)
        deployed.dbt = dbt = DbtProject(tmp_path_factory.mktemp("dbt"), deployed.dsn, "mart")
        dbt.write("models/properties.yml", json.dumps(PROPERTIES))
        for name, (materialized, sql) in MODELS.items():
            dbt.model(name, sql, materialized)
        dbt.run("run")
        dbt.write("policy.toml", POLICY)
        assert policy(deployed, "apply", "--yes", dbt.folder / "policy.toml")[0] == 0
        yield deployed


def test_a_full_refresh_leaves_the_policy_as_it_was_with_no_call_by_the_steward(warehouse):
    def counts():
        try:
            return analyst.execute(QUERY).fetchall()
        except (psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.UndefinedTable):
            return None

    dbt = warehouse.dbt
    with warehouse.serving(), warehouse.connect() as analyst:
        assert counts() == [("country 0", 900), ("country 1", 900)]
        warehouse.steward.execute("DELETE FROM raw.orders WHERE id > 1000")
        dbt.run("run", "--full-refresh")
        assert eventually(counts) == [("country 0", 450), ("country 1", 450)]
        assert sqlstate(analyst, "SELECT count(email) FROM mart.customers") == "42703"
    code, output = policy(warehouse, "check", dbt.folder / "policy.toml", "--manifest", dbt.manifest)
    assert (code, output) == (0, "The database has this policy.\nNo problems found.\n")


def test_check_follows_the_manifest_s_lineage(warehouse):
    dbt = warehouse.dbt
    dbt.write("leaky.toml", LEAKS + POLICY)
    code, output = policy(warehouse, "check", dbt.folder / "leaky.toml", "--manifest", dbt.manifest)
    assert code == 1
    assert [line.removeprefix("Problem: ") for line in output.splitlines() if line.startswith("Problem")] == [
        "mart.revenue is public, but is built from mart.orders, which is private",
        "mart.signups is public, but is built from raw.customers, which holds the people of mart.customers",
        "mart.domains.domain is visible, but is made from mart.customers.email, which is hidden",
        "mart.dumps.dump is visible, but is made from raw.customers.email, "
        "which is hidden as mart.customers.email",
    ]


def test_a_manifest_that_cannot_vouch_for_the_models_does_not_pass(warehouse):
    dbt = warehouse.dbt
    manifest = json.loads(dbt.manifest.read_text())
    del manifest["nodes"]["model.shop.countries"]["compiled_code"]
    for text, cause in [
        (json.dumps(manifest), "mart.countries cannot be followed: the manifest has no compiled SQL"),
        (json.dumps(manifest).replace('"mart"', '"dev"'), "none of the declared tables"),
        ((dbt.folder / "target" / "run_results.json").read_text(), "is not a dbt manifest"),
    ]:
        dbt.write("other.json", text)
        code, output = policy(warehouse, "check", "--manifest", dbt.folder / "other.json")
        assert (code, cause in output) == (1, True), output
