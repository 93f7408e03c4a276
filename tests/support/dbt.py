"""The real dbt-postgres, which `make test` installs into an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from support.programs import require_file


class DbtProject:
    """A project in `folder` that builds its models in `schema` of the database at `url`."""

    def __init__(self, folder, url, schema):
        self._program = require_file("dbt", str(Path(sys.prefix, "dbt", "bin", "dbt")))
        self.folder = folder
        self.manifest = folder / "target" / "manifest.json"
        address = conninfo_to_dict(url)
        output = {**address, "type": "postgres", "port": int(address["port"]), "schema": schema}
        # JSON is YAML too.
        self.write("profiles.yml", json.dumps({"shop": {"target": "test", "outputs": {"test": output}}}))
        self.write("dbt_project.yml", json.dumps({"name": "shop", "profile": "shop"}))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def model(self, name, sql, materialized="table"):
        self.write(f"models/{name}.sql", f"{{{{ config(materialized='{materialized}') }}}}\n{sql}\n")

    def run(self, *arguments, check=True):
        """What `dbt ARGUMENTS` prints."""
        environment = {**os.environ, "DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false"}
        done = subprocess.run(
            [self._program, "--no-use-colors", *arguments],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout + done.stderr
