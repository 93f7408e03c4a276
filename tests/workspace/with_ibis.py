"""An analyst's Ibis script. It runs in dbt's environment, since Ibis needs an older sqlglot than ours."""

import json
import sys

import ibis
import psycopg

raw = psycopg.connect(sys.argv[1], autocommit=True, options="-c pgveil.epsilon=1e9")
connection = ibis.postgres.from_connection(raw)

stays = connection.sql("SELECT region, ward FROM visits JOIN patients ON id = patient")
by_region = stays.group_by("region").aggregate(visits=stays.count()).order_by("region")

floors = ibis.memtable({"ward": ["ward 0", "ward 1", "ward 2"], "floor": [1, 1, 2]})
joined = connection.table("visits").join(floors, "ward")
by_floor = joined.group_by("floor").aggregate(n=joined.count()).order_by("floor")

found = {"by_region": by_region.execute().values.tolist(), "by_floor": by_floor.execute().values.tolist()}
view = connection.create_view("by_region", by_region, database=raw.info.user)
print(json.dumps({**found, "total": int(view.visits.sum().execute())}))
