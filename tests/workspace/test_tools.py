"""dbt and Ibis themselves, which both need somewhere to put things."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.dbt import DbtProject
from support.programs import require_file
from support.proxy import SHOW_ROUGH, sqlstate

BY_REGION = (
    "SELECT region, count(*) AS visits FROM visits JOIN patients ON id = patient GROUP BY 1 ORDER BY 1"
)


def test_dbt_builds_and_rebuilds_seeds_views_and_tables(clinic, noisy, tmp_path):
    name = noisy.info.user
    project = DbtProject(tmp_path, clinic.url(name), name)
    project.write("seeds/floors.csv", "ward,floor\nward 0,1\nward 1,1\nward 2,2\nward 3,2\n")
    project.model("stays", "select * from public.visits join public.patients on id = patient", "view")
    project.model("by_region", "select region, count(*) as visits from {{ ref('stays') }} group by 1")
    project.model(
        "by_floor",
        "select floor, count(*) from {{ ref('stays') }} join {{ ref('floors') }} using (ward) group by 1",
    )
    project.model("busiest", "select region from {{ ref('by_region') }} order by visits desc limit 1", "view")
    project.model("everyone", "select * from {{ ref('stays') }}")
    for _ in range(2):
        printed = project.run("build", "--threads", "3", check=False)
        assert "PASS=5 WARN=0 ERROR=1" in printed, printed
        assert 'rows of "visits" are private' in printed
    assert clinic.charges(noisy) == 2  # The second run got the stored answers.
    true = {region: pytest.approx(visits, rel=0.1) for region, visits in clinic.steward.execute(BY_REGION)}
    # Noise now and then shows the NULL region, which nobody is in, with a NULL count.
    assert dict(noisy.execute("TABLE by_region").fetchall()).get(None) is None
    noisy.execute(SHOW_ROUGH)
    assert dict(noisy.execute("SELECT * FROM by_region WHERE region IS NOT NULL").fetchall()) == true
    assert dict(noisy.execute("TABLE by_floor").fetchall()) == pytest.approx({1: 6000, 2: 6000}, rel=0.1)
    assert noisy.execute("TABLE busiest").fetchall() == [("north",)]
    assert sqlstate(noisy, "TABLE everyone") == "42P01"


def test_ibis_takes_sql_and_tables_from_memory(clinic, ana):
    python = require_file("Ibis", str(Path(sys.prefix, "dbt", "bin", "python")))
    command = [python, Path(__file__).with_name("with_ibis.py"), clinic.url(ana.info.user)]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert found == {
        "by_region": list(map(list, clinic.steward.execute(BY_REGION))),
        "by_floor": [[1, 6000], [2, 3000]],
        "total": 12_000,
    }
    assert clinic.charges(ana) == 2  # The view asks the first question again.
