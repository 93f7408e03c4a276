"""Superset's REST API, which its own pages use."""

import json
import re
from uuid import uuid4

import requests


class Refused(Exception):
    """Superset answered with an error. The message is what its user would read."""


class Superset:
    def __init__(self, url, password):
        self.url, self.session = url, requests.Session()
        self.session.trust_env = False  # A web proxy could not reach loopback.
        page = self.session.get(f"{url}/login/").text
        token = re.search(r'id="csrf_token"[^>]*value="([^"]+)"', page)[1]
        form = {"username": "admin", "password": password, "csrf_token": token}
        self.session.post(f"{url}/login/", form).raise_for_status()
        self.session.headers["X-CSRFToken"] = self.get("security/csrf_token/")["result"]

    def request(self, method, path, **options):
        response = self.session.request(method, f"{self.url}{path}", timeout=120, **options)
        if not response.ok:
            raise Refused(response.text)
        return response.json()

    def get(self, path, **parameters):
        return self.request("GET", f"/api/v1/{path}", params=parameters)

    def post(self, path, **body):
        return self.request("POST", f"/api/v1/{path}", json=body)

    def add_database(self, name, url, options=None):
        extra = {"engine_params": {"connect_args": {"options": options}}} if options else {}
        return self.post("database/", database_name=name, sqlalchemy_uri=url, extra=json.dumps(extra))["id"]

    def add_dataset(self, database, name, sql=None):
        return self.post("dataset/", database=database, schema="public", table_name=name, sql=sql)["id"]

    def sql_lab(self, database, sql, client_id=None):
        # The limit is the one that the editor starts with.
        client_id = client_id or uuid4().hex[:10]
        body = {"database_id": database, "schema": "public", "sql": sql, "client_id": client_id}
        return self.post("sqllab/execute/", **body, queryLimit=1000, runAsync=False)["data"]
