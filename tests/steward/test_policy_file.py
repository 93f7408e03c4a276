"""`pgveil policy export`, `check` and `apply`."""

import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from pgveil.cli import main
from pgveil.cli.policy import command, fields
from pgveil.model.errors import SetupError
from pgveil.sql.migrate import migrate

SCHEMA = """
CREATE TABLE shops (id int PRIMARY KEY, name text, code text);
CREATE TABLE homes (id int PRIMARY KEY, street text);
CREATE TABLE people (id int PRIMARY KEY, ssn text, town text, illness text, gone bool,
                     home int REFERENCES homes);
CREATE TABLE sales (id int, buyer int REFERENCES people, seller int REFERENCES people,
                    total numeric, basket int, day date);
CREATE TABLE lines (sale int, buyer int);
CREATE TABLE tags (id int, author int REFERENCES people);
CREATE SCHEMA "Web.2"; CREATE TABLE "Web.2"."Clicks" ("Who" int, "Größe" int);
CREATE TABLE votes (choice int);
CREATE VIEW big AS SELECT buyer, total FROM sales WHERE total > 1;
"""
POLICY = """
SELECT pgveil.link('lines', 'sale', 'sales', 'id'), pgveil.link('lines', 'buyer', 'people');
SELECT pgveil.protect('people', 'id', via => '{sales.buyer}', same_person => '{lines.buyer}',
                      ignore => '{tags.author}');
SELECT pgveil.protect_details('homes'), pgveil.protect_rows('votes');
SELECT pgveil.protect('"Web.2"."Clicks"', 'Who'), pgveil.same_people('people', '"Web.2"."Clicks"');
SELECT pgveil.expose('shops', hide => '{code}', about_nobody => true), pgveil.allow_rebuilds('shops');
SELECT pgveil.hide('people', 'ssn'), pgveil.set_filter('people', 'NOT gone'),
       pgveil.set_sensitive('people', 'illness', 2), pgveil.set_values('people', 'town', '{"Köln", "a,b"}'),
       pgveil.set_values('sales', 'day', '{2024-01-31}'), pgveil.set_range('sales', 'total', -0.5, 9),
       pgveil.set_row_limit('sales', 3), pgveil.set_time('sales', 'day', '36 hours'),
       pgveil.belongs_to_person('sales', 'basket');
SELECT pgveil.declare_view('big'), pgveil.hide('big', 'buyer');
SELECT pgveil.configure('total_epsilon', 30), pgveil.configure('delta', 1e-7),
       pgveil.configure('min_group_size', 7), pgveil.configure('budget_period', '3 months'),
       pgveil.configure('store_size', '5 MB');
SELECT pgveil.create_analyst('ana', 'pw', 2.5, '1 month'), pgveil.create_analyst('bob', 'pw');
SELECT pgveil.set_shares('ana', counts => 1, sums => 2), pgveil.set_workspace_quota('ana', '1 MB');
SELECT pgveil.configure_analyst('ana', name, value)
FROM (VALUES ('expires', '2020-01-01 12:00+02'), ('suspended', 'true'),
             ('reserved', 'true'), ('max_epsilon', '0.3'),
             ('target_error', '0.1'), ('rough_figures', 'show'),
             ('refresh', '1 hour'), ('round_times', 'true'))
     AS settings (name, value);
"""
SMALL = """
[tables.public.people]
kind = "person"
person = "id"
hidden = ["ssn"]

[tables.public.sales]
kind = "linked"
keys = [{ columns = ["buyer"], to = "public.people", role = "owner" }]

[tables.public.lines]
kind = "linked"
keys = [{ columns = ["buyer"], to = "public.people", role = "owner" }]

[analysts.ana]
epsilon = 2
"""


class Steward:
    def __init__(self, host, client, folder):
        self.client, self.path = client, folder / "policy.toml"
        self.url = host.server.url(client.database, host.role("IN ROLE pgveil_admin"))

    def run(self, *arguments, text=None, answer=None):
        """The exit code, and what it printed."""
        if text is not None:
            self.path.write_bytes(text if isinstance(text, bytes) else text.encode())
            arguments += (str(self.path),)
        result = CliRunner().invoke(main.pgveil, ["policy", *arguments, "--database", self.url], input=answer)
        if isinstance(result.exception, SetupError):
            return 1, result.output + str(result.exception)
        assert isinstance(result.exception, SystemExit | None), result.exc_info
        return result.exit_code, result.output

    def export(self):
        code, text = self.run("export")
        assert code == 0, text
        return text

    def apply(self, text):
        code, output = self.run("apply", "--yes", text=text)
        assert code == 0, output
        return output

    def tables(self):
        return {name: replace(table, edition="") for name, table in self.client.policy().tables.items()}


def make(host, folder, *scripts):
    client = host.database()
    migrate(client.connection)
    client.run("".join(scripts))
    return Steward(host, client, folder)


@pytest.fixture
def empty(host, tmp_path):
    return make(host, tmp_path, SCHEMA)


@pytest.fixture(scope="module")
def untouched(module_host, tmp_path_factory):
    """For tests that change nothing."""
    steward = make(module_host, tmp_path_factory.mktemp("policy"), SCHEMA, POLICY)
    steward.text = steward.export()
    version = steward.client.policy().version
    yield steward
    assert steward.client.policy().version == version


def edited(text, old, new):
    assert text.count(old) == 1, text
    return text.replace(old, new)


def test_an_export_gives_another_database_the_same_policy_and_no_passwords(untouched, empty):
    assert "SCRAM" not in untouched.text
    assert "set_password for ana, bob" in empty.apply(untouched.text)
    assert empty.export() == untouched.text
    assert empty.tables() == untouched.tables()
    for query in (
        "SELECT to_jsonb(b) - 'renews_at' FROM pgveil.budgets b",
        "SELECT to_jsonb(s) - 'reader' FROM pgveil.settings s",
    ):
        assert sorted(empty.client.rows(query), key=str) == sorted(untouched.client.rows(query), key=str)
    with empty.client.as_reader():
        empty.client.run("TABLE lines")


def test_the_example_sets_every_field(untouched):
    for field in (*fields.SETTINGS, *fields.ANALYST, *fields.TABLE, *fields.COLUMN):
        assert re.search(rf"(?m)^{field.name} = |\.{field.name}]$", untouched.text), field.name


def test_whatever_a_steward_can_store_is_in_the_file_or_is_no_policy(untouched):
    in_the_file = {field.name for field in (*fields.SETTINGS, *fields.ANALYST, *fields.TABLE, *fields.COLUMN)}
    otherwise = {
        "_config": "only_row reader rho_limit budget_months",
        "_analysts": "name verifier epsilon_limit rho_limit renews_from renewed_earlier",
        "_declarations": "relation declared_oid declared_name kind private person parent columns referenced "
        "picked people_id row_filter filter_columns about owner rebuilt edition "
        "time_column closes_after reopenings",
        "_declared_columns": "relation name number type hidden diversity listed_values",
    }
    for table, known in otherwise.items():
        columns = untouched.client.run(f"TABLE pgveil.{table}").description
        assert {column.name for column in columns} - in_the_file == set(known.split())


def test_every_function_that_declares_something_has_its_place_in_the_file(untouched):
    """These take the stewards' lock, by way of one of three functions."""
    declaring = untouched.client.rows("""
        SELECT DISTINCT proname FROM pg_proc WHERE pronamespace = 'pgveil'::regnamespace AND proname !~ '^_'
        AND prosrc ~ 'pgveil[.](_begin_declaring|_begin_limiting|_check_analyst)'
    """)
    every_field = (*fields.ANALYST, *fields.TABLE, *fields.COLUMN)
    by_fields = {name for field in every_field for name in re.findall(r"pgveil\.(\w+)", field.call)}
    by_structure = "declare_view hide show undeclare unlink unignore drop_analyst same_person not_same_person"
    by_structure += " same_people separate_people"
    no_policy = {"set_password", "rebalance", "record_spend", "reopen"}
    assert {name for (name,) in declaring} - by_fields - set(by_structure.split()) == no_policy


def test_the_same_file_changes_nothing(untouched):
    assert untouched.run("check", text=untouched.text) == (
        0,
        "The database has this policy.\nNo problems found.\n",
    )
    assert untouched.run("apply", text=untouched.text) == (0, "The database has this policy.\n")


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ('filter = "(NOT gone)"\n', "", "OPENS  filter: (NOT gone) -> none"),
        ('"(NOT gone)"', '"not gone or id = 1"', "OPENS  filter: (NOT gone) -> ((NOT gone) OR (id = 1))"),
        ('"home",\n]\nhidden = [\n    "ssn",\n]', '"home", "ssn"]', "OPENS  shows ssn"),
        ('    "town",\n', "", "       hides town"),
        ("sensitive = 2", "sensitive = 3", "       sensitive of illness: 2 -> 3"),
        ("sensitive = 2", "", "OPENS  sensitive of illness: 2 -> none"),
        ('"a,b",', '"a,b", "Ulm",', "OPENS  values of town: "),
        (
            'kind = "rows"',
            'kind = "public"',
            "OPENS  private, with a person for each row -> public, with exact answers",
        ),
        (
            'same_people_as = [\n    "Web.2",\n    "Clicks",\n]',
            "",
            "OPENS  same_people_as: Web.2.Clicks -> none",
        ),
        ("allow_rebuilds = true", "", "       allow_rebuilds: true -> false"),
        ("min_group_size = 7", "min_group_size = 6", "OPENS  min_group_size: 7 -> 6"),
        ("total_epsilon = 30", "total_epsilon = 29", "       total_epsilon: 30 -> 29"),
        ("epsilon = 2.5", "epsilon = 3", "OPENS  epsilon: 2.5 -> 3"),
        ("suspended = true", "", "OPENS  suspended: true -> false"),
        ("max_epsilon = 0.3\ndefault_epsilon = 0.3", "max_epsilon = 1", "OPENS  max_epsilon: 0.3 -> 1"),
        ("[analysts.bob]\nepsilon = 4", "", "       dropped"),
    ],
)
def test_the_difference_marks_what_opens_something_up(untouched, old, new, line):
    code, output = untouched.run("check", text=edited(untouched.text, old, new))
    assert (code, f"\n  {line}" in output) == (3, True), output


def test_a_side_effect_is_part_of_the_difference(empty):
    empty.apply(SMALL)
    assert "seller" not in empty.client.visible("sales")
    alone = '[tables.public.sales]\nkind = "person"\nperson = "id"'
    assert "OPENS  shows seller" in empty.run("check", text=alone)[1]


def test_a_short_file_leaves_the_rest_to_defaults_and_other_sections_alone(empty):
    empty.apply(SMALL)
    assert empty.client.listed("lines", "path") == "lines (buyer) -> people"
    assert empty.client.visible("people") == ["id", "town", "illness", "gone", "home"]
    before = empty.client.policy()
    empty.apply("[settings]\nmin_group_size = 9")
    assert empty.client.policy() == replace(before, min_group_size=9, version=empty.client.policy().version)
    empty.apply("[tables]")
    assert (empty.client.declared(), empty.client.policy().verifiers) == (set(), before.verifiers)


def test_apply_asks_first_and_is_one_transaction(empty):
    before = empty.export()
    for answer in ("n\n", ""):
        code, output = empty.run("apply", text=SMALL, answer=answer)
        assert (code, output.index("OPENS") < output.index("Apply?"), empty.export()) == (1, True, before)
    code, output = empty.run("apply", "--yes", text=SMALL + 'rough_figures = "maybe"')
    assert (code, "rough_figures of analyst ana" in output, empty.export()) == (1, True, before)
    assert empty.run("apply", text=SMALL, answer="y\n")[0] == 0
    assert empty.client.declared() == {"people", "sales", "lines"}


def test_apply_makes_only_the_changes_that_it_showed(empty, monkeypatch):
    monkeypatch.setattr(
        command, "_is_confirmed", lambda: empty.client.run("ALTER TABLE people ADD secret text")
    )
    code, output = empty.run("apply", text=SMALL)
    assert (code, "changed meanwhile" in output, empty.client.declared()) == (1, True, set())


def test_a_file_outlives_rebuilds_and_dropped_tables(host, tmp_path):
    steward = make(host, tmp_path, SCHEMA, POLICY)
    text, editions = steward.export(), [table.edition for table in steward.client.policy().tables.values()]
    steward.client.run("CREATE TABLE copy AS TABLE people; DROP TABLE people CASCADE")
    text = edited(text, "epsilon = 2.5", "epsilon = 2")
    assert "1 change," in steward.apply(text)
    assert "Problem: public.people is closed: no table has that name" in steward.run("check")[1]
    steward.client.run("CREATE TABLE people AS SELECT *, ssn AS newer FROM copy")
    assert steward.run("check", text=text)[0] == 0
    assert steward.run("apply", text=text)[0] == 0
    steward.client.run("SELECT pgveil.recheck()")
    assert [table.edition for table in steward.client.policy().tables.values()] == editions
    assert "newer" not in steward.client.visible("people")


def test_a_file_without_visible_columns_cannot_open_a_renamed_hidden_one(empty):
    empty.apply(SMALL)
    empty.client.run("ALTER TABLE people RENAME ssn TO social")
    assert 'lost its hidden column "ssn"' in empty.run("apply", "--yes", text=SMALL)[1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("hidden =", "hiden =", "did you mean hidden?"),
        ('["ssn"]', '["SSN"]', 'has no column "SSN": did you mean "ssn"?'),
        ('["ssn"]', '"ssn"', "must be a list of names"),
        ("tables.public.lines", "tables.public.Lines", 'did you mean "public.lines"?'),
        ("tables.public.people", "tables.people", "needs a schema and a table"),
        ('person = "id"\n', "", "needs the column that tells people apart"),
        ('kind = "person"', 'kind = "public"', 'does not go with kind = "public"'),
        (
            "[analysts.ana]",
            '[tables.public.tags]\nkind = "linked"\n[analysts.ana]',
            "exactly one of its keys",
        ),
        ("[analysts.ana]", '[tables.public.tags]\nkind = "public"\n[analysts.ana]', "foreign key to people"),
        ('hidden = ["ssn"]', 'filter = "nope > 1"', "this is no row filter"),
        ('hidden = ["ssn"]', 'filter = "NOT\xa0gone"', "no-break space"),
        ("epsilon = 2", 'epsilon = "2"', "without quotes"),
        ("epsilon = 2", "epsilon = 2,5", "write decimals with a point"),
        ("epsilon = 2", 'epsilon = 2\nrenews = "30"', "with its unit"),
        ("epsilon = 2", 'epsilon = 2\nexpires = "01/02/2028"', "year-month-day"),
        ("epsilon = 2", 'epsilon = 2\npassword = "x"', "holds no passwords"),
        (SMALL, "", "it has no [settings]"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(untouched, old, new, cause):
    code, output = untouched.run("apply", "--yes", text=edited(SMALL, old, new))
    assert (code, cause in output) == (1, True), output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "windows-1252"])
def test_a_file_as_windows_saves_it_means_the_same(untouched, encoding):
    assert untouched.run("check", text=untouched.text.replace("\n", "\r\n").encode(encoding))[0] == 0


def test_a_proxy_s_role_is_told_whose_command_it_is(untouched, module_host):
    other = Steward(module_host, untouched.client, untouched.path.parent)
    other.url = module_host.server.url(untouched.client.database, module_host.role("IN ROLE pgveil_proxy"))
    assert "pgveil_admin" in other.run("export")[1]
