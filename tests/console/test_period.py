"""What a report says of its period, when the policy has changed in it or since."""

import json
import random
import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest

from pgveil.console import budgets, chain, changes, html, keeping, past_policy, policy, report
from pgveil.console.history import History
from pgveil.console.snapshot import Period, open_snapshot
from pgveil.console.wording import percent
from support.clock import set_clock
from support.proxy import deploy

START = datetime(2030, 1, 1, 12, tzinfo=UTC)
DAY = timedelta(days=1)
SCHEMA = """
    CREATE TABLE people (id int PRIMARY KEY, age int, phone text, town text);
    CREATE TABLE visits (id int PRIMARY KEY, person int REFERENCES people, guest int REFERENCES people,
                         cost int);
    CREATE TABLE notes (visit int, body text); CREATE TABLE towns (name text); CREATE TABLE staff (id int);
    CREATE VIEW ages AS SELECT id, age FROM people
"""
# Each call, and how the report tells of it.
CALLS = {
    "protect('people', 'id', via => '{visits.person}')": "Column id says whose a row is",
    "hide('people', 'phone')": "Column phone is hidden from analysts.",
    "expose('towns')": "Made public: analysts can read its rows exactly, at no cost.",
    "declare_view('ages')": "Opened as a view",
    "set_range('visits', 'cost', 0, 999.5)": "Column cost is taken to lie from 0 to 999.5.",
    "set_values('people', 'town', '{Ely, York}')": "Column town has the known values Ely and York.",
    "set_sensitive('people', 'town', 2)": "only if it has 2 different values",
    "set_row_limit('visits', 3)": "At most 3 rows of each person's are counted.",
    "configure('budget_period', '3 months')": "one person's rows in one quarter, which is weaker.",
    "configure('budget_period', 'off')": "Budgets protect the whole person again.",
    "reopen('visits')": "was reopened",
    "set_filter('people', 'age > 17')": "Analysts get only rows where (age > 17).",
    "link('notes', 'visit', 'visits', 'id')": "from visit to public.visits counts as a foreign key.",
    "protect('people', person => 'id')": "Its rows belong to people through public.visits.",
    "show('visits', 'guest')": "Column guest is shown to analysts.",
    "protect('people', 'id', ignore => '{visits.guest}')": "from guest to public.people does not say whose",
    "protect('staff', 'id')": "Opened for private answers",
    "same_people('people', 'staff')": "Its people are the same as another table's.",
    "set_filter('people', NULL)": "The filter on its rows was lifted.",
    "undeclare('towns')": "Withdrawn: analysts can no longer use it.",
    "create_analyst('ana', 'pw', 3, '1 mon')": "with a budget of ε = 3. The budget renews every 1 mon.",
    "set_budget('ana', 2, NULL)": "The budget was lowered from ε = 3 to 2. The budget no longer renews.",
    "set_password('ana', 'new')": "The password was replaced.",
    "set_shares('ana', 3, 1)": "75% for counts",
    "configure_analyst('ana', 'expires', '2031-01-01Z')": "The budget expires at 2031-01-01 00:00:00.",
    "configure_analyst('ana', 'suspended', true)": "Suspended: no private answers.",
    "configure('min_group_size', 50)": "was raised from k = 5 to 50.",
    "configure('delta', 1e-7)": "was lowered from δ = 1e-6 to 1e-7.",
    "drop_analyst('ana')": "The account was closed.",
}


def text_of(sections):
    page = html.render("report", report=report.Report("", "", sections, None))
    return " ".join(re.sub(r"<[^>]*>", " ", page.partition("<main>")[2]).replace("&#39;", "'").split())


def read(deployment, first=None, last=None):
    """The report's sections, as text by title. The days are those of January 2030."""
    period = Period.of_days(first and date(2030, 1, first), last and date(2030, 1, last))
    with open_snapshot(deployment.dsn, from_ledger=True) as snapshot:
        return {section.title: text_of([section]) for section in report.compose(snapshot, period).sections}


@pytest.fixture
def clinic(server):
    with deploy(server, total_epsilon="10") as deployed:
        set_clock(deployed.steward, START)
        deployed.steward.execute(SCHEMA)

        def on(day, *calls):
            set_clock(deployed.steward, START + (day - 1) * DAY)
            for call in calls:
                deployed.steward.execute(f"SELECT pgveil.{call}")

        deployed.on = on
        yield deployed


def test_each_day_s_policy_is_rebuilt_as_it_was_and_each_change_is_told_in_words(clinic):
    def withdrawn_left_out(section):
        return [row for row in getattr(section.blocks[0], "rows", []) if "in this period" not in row[0].note]

    seen = {}
    for day, call in enumerate(CALLS, 1):
        clinic.on(day, call)
        with open_snapshot(clinic.dsn) as snapshot:
            seen[day] = policy.sections(snapshot)
    clinic.on(31)
    with open_snapshot(clinic.dsn) as snapshot:
        history = History(snapshot.policy_events())
        for day, (call, words) in enumerate(CALLS.items(), 1):
            period = Period.of_days(date(2030, 1, day), date(2030, 1, day))
            settings, *rebuilt = past_policy.sections(snapshot, history, period, None)
            assert settings.blocks[-1] == seen[day][0].blocks[-1], call
            assert list(map(withdrawn_left_out, rebuilt)) == list(map(withdrawn_left_out, seen[day][1:])), (
                call
            )
            told = " ".join(map(changes.describe, history.within(period)))
            assert words in told, call
            assert not re.search(r"[a-z]_[a-z]|NULL|None|True|the setting", told), call


def test_under_budget_periods_each_month_is_judged_and_the_whole_person_is_shown(clinic):
    def charge(days, epsilon):
        reach = json.dumps({"days": days, "replaces": False, "charges_all": False})
        return f"charge('ana', 'q', pgveil.rho({epsilon}, 1e-6), false, reach => '{reach}')"

    clinic.on(1, "create_analyst('ana', 'pw')", "configure('budget_period', '1 month')")
    clinic.on(2, *(charge(f"[2029-{month:02}-05,2029-{month:02}-06)", 4) for month in range(1, 13)))
    clinic.on(3, charge("[2030-01-01,)", 2))
    sections = read(clinic)
    assert "Everyone stayed within their limits" in sections["In short"]
    assert "weaker than a budget for the whole person" in sections["In short"]
    assert "Fullest month, ε 4" in sections["What was spent"]
    assert "Whole person, ε 17.2" in sections["What was spent"]
    assert "each person's rows in one month, with ε = 10" in sections["The guarantee"]
    with open_snapshot(clinic.dsn) as snapshot:
        overview = text_of(budgets.sections(snapshot))
        assert "[2030-01-01,2030-02-01)" in text_of(chain.row_sections(snapshot, 13))
    assert "in the fullest month, 17.2 for a whole person" in overview

    clinic.on(4, "record_spend('ana', 0.001, 'on a clone')")
    assert "The budget of analyst ana was passed" in read(clinic)["In short"]


def test_a_report_has_its_period_s_policy_and_lists_what_has_changed_since(clinic):
    clinic.on(1, "protect('people', 'id', via => '{visits.person}')", "hide('people', 'phone')")
    clinic.on(1, "expose('towns')", "create_analyst('ana', 'pw')")
    clinic.on(2, "charge('ana', 'q', pgveil.rho(3.955, 1e-6), false)")
    clinic.on(5, "configure('total_epsilon', 20)", "configure('min_group_size', 50)")
    clinic.on(5, "show('people', 'phone')", "undeclare('towns')")
    then, now = read(clinic, 2, 3), read(clinic, 5)
    assert "19% of the database's budget of ε = 10" in then["What was spent"]
    assert "a group of fewer than 5 people" in then["The guarantee"]
    assert "public.towns Public" in then["Declared tables"]
    assert "Hidden: phone" in then["Declared tables"]
    for change in ("from ε = 10 to 20", "from k = 5 to 50", "phone is shown", "public.towns Withdrawn"):
        assert change in then["Changes of policy since"]
    assert (
        "6% of the database's budget of ε = 20. The total of 3.96 out of 20 looks like more"
        in now["What was spent"]
    )
    assert "public.towns Withdrawn in this period Public" in now["Declared tables"]
    assert "Changes of policy since" not in now

    titles = list(then)
    assert titles[:2] == ["In short", "The words in this report"]
    assert then["In short"].startswith("In short Everyone stayed within their limits.")
    assert not re.search(r"[εδρ]|\bk\b|NCP", then["In short"])
    assert all(f" {term} " in then[titles[1]] for term in ("ε", "δ", "ρ", "k", "NCP"))


def test_what_was_laxer_for_part_of_the_period_is_not_hidden_by_its_end(clinic):
    clinic.on(1, "protect('people', 'id', via => '{visits.person}')", "expose('staff')")
    clinic.on(1, "create_analyst('ana', 'pw')")
    clinic.on(2, "charge('ana', 'q', 0.01, false)")
    clinic.on(
        3, "configure('min_group_size', 50)", "configure('total_epsilon', 5)", "hide('people', 'phone')"
    )
    clinic.on(3, "undeclare('staff')", "protect('staff', 'id')", "set_filter('people', 'age > 17')")
    clinic.on(4, "charge('ana', 'q', 0.01, false)")
    found = read(clinic)
    assert "fewer than 5 people (k was 50 for part of the period)" in found["The guarantee"]
    assert "with ε = 10 and" in found["The guarantee"]
    for remark in ("Not hidden for all of this period: phone", "Public for part", "filter did not hold"):
        assert remark in found["Declared tables"]


def test_a_budget_that_was_passed_is_told_even_if_it_has_been_raised_since(clinic):
    clinic.on(1, "create_analyst('ana', 'pw', 1)", "create_analyst('bob', 'pw')")
    clinic.on(2, "charge('bob', 'q', 0.2, false)")
    clinic.on(3, "record_spend('ana', 0.1, 'on a clone')")
    clinic.on(4, "set_budget('ana', 4)", "set_budget('bob', 1)")
    verdict = read(clinic)["In short"]
    assert (
        "Not everyone stayed within their limits. The budget of analyst ana was passed on 2030-01-03"
        in verdict
    )
    assert "bob" not in verdict
    assert "Everyone stayed" in read(clinic, last=2)["In short"]


def test_the_check_of_budgets_follows_renewals_and_new_terms_as_charges_do(clinic):
    choose, run, now = random.Random(1).choice, clinic.steward.execute, START + 30 * DAY
    clinic.on(1, "configure('total_epsilon', 100)", "create_analyst('ana', 'pw')")
    for _ in range(12):
        for _ in range(8):
            set_clock(clinic.steward, now := now + choose([1, 5, 14, 29]) * DAY)
            terms = [choose([3, 4]), choose([None, "1 month", "1 month", "7 days", "1 mon 36:00"])]
            if choose([True, False, False]):
                run("SELECT pgveil.set_budget('ana', %s, %s::interval)", terms)
            with suppress(psycopg.errors.ConfigurationLimitExceeded):
                run("SELECT pgveil.charge('ana', 'q', 0.06, false)")
        set_clock(clinic.steward, now := now + DAY)
        run("SELECT pgveil.set_budget('ana', 30), pgveil.charge('ana', 'q', 0.001, false)")
        with open_snapshot(clinic.dsn) as snapshot:
            account = keeping.check(snapshot, History(snapshot.policy_events()), Period()).analysts["ana"]
            assert (account.spent, account.breach) == (snapshot.budgets[0].rho_spent, None)


def test_a_report_counts_what_was_settled_and_promises_only_the_limit(thrifty):
    found = read(thrifty)
    with open_snapshot(thrifty.dsn) as snapshot:
        share = percent(float(Decimal("0.004") / snapshot.budgets[0].rho_limit))
    assert "1 analyst paid 3 times for answers" in found["In short"]
    assert f"ana 0.8 {share} Yes" in found["Were budgets kept?"]
    assert "that of ρ: 0.004 of" in found["What was spent"]
    assert "Another 9 answers cost nothing" in found["What was spent"]
    assert "with ε = 10 and δ = 1e-6" in found["The guarantee"]


def test_a_report_says_who_was_refused_and_why(clinic):
    clinic.on(1, "protect('people', 'id', via => '{visits.person}')", "hide('people', 'phone')")
    clinic.steward.execute("""SELECT pgveil.record_refusals('[
        {"analyst": "ana", "sqlstate": "53400", "message": "the budget is too small", "times": 2},
        {"analyst": "bob", "sqlstate": "42703", "message": "column p.phone does not exist",
         "relations": ["people"]}
    ]')""")
    refusals = read(clinic)["Refusals"]
    assert "ana Not enough budget The budget is too small. 2 2030-01-01" in refusals
    assert "bob Asked for a hidden column Asked for public.people.phone, which is hidden. 1" in refusals


def test_no_alteration_of_the_ledger_stops_the_report(clinic):
    clinic.on(1, "create_analyst('ana', 'pw')", *["charge('ana', 'q', 0.01, true, tables => '{t}')"] * 3)
    clinic.steward.execute("ALTER TABLE pgveil.ledger DISABLE TRIGGER append_only")
    for alteration in (
        "UPDATE pgveil._total_spend SET rho = -5",
        "UPDATE pgveil.ledger SET rho = 'NaN', delta = -1, at = '-infinity', tables = '{NULL}' WHERE id = 1",
        "UPDATE pgveil.ledger SET rho = 1e500, delta = 'Infinity', analyst = 'nobody' WHERE id = 2",
        "UPDATE pgveil.ledger SET rho = 1e150, delta = 1, at = 'infinity' WHERE id = 3",
        "DELETE FROM pgveil.ledger",
    ):
        clinic.steward.execute(alteration)
        assert read(clinic)["In short"].startswith("In short Damaged"), alteration


def test_tables_that_come_back_or_stay_closed_after_a_rebuild_are_told_of_in_words(clinic):
    def rebuild(day, table, change="SELECT"):
        clinic.on(day)
        clinic.steward.execute(f"CREATE TABLE next (LIKE {table}); DROP TABLE {table}; {change}")
        clinic.steward.execute(f"ALTER TABLE next RENAME TO {table}")
        clinic.on(day, "recheck()", "check_alerts()")

    clinic.steward.execute("ALTER TABLE staff ADD pay int")
    clinic.on(1, "protect('staff', 'id')", "hide('staff', 'pay')", "expose('towns')", "expose('notes')")
    rebuild(2, "staff")
    rebuild(3, "staff")
    rebuild(3, "towns")
    clinic.on(5, "allow_rebuilds('towns')", "recheck()", "check_alerts()")
    clinic.steward.execute("ALTER TABLE staff RENAME TO crew; DROP TABLE notes")
    clinic.on(6, "recheck()", "show('crew', 'pay')")
    clinic.on(8, "forget('public.notes')", "recheck()", "check_alerts()")
    clinic.on(10)

    early, late = read(clinic, 2, 4), read(clinic, 5, 7)
    changed, since = early["Changes of policy in the period"], early["Changes of policy since"]
    assert "open again within minutes under the same rules: public.staff (2 times)." in changed
    assert "Table public.staff" not in changed
    assert "Table public.towns A new table took its name. It is closed" in changed
    assert "public.towns Closed it is public and was replaced" in early["Declared tables"]
    assert "public.staff Private The person in column id Hidden: pay" in early["Declared tables"]
    for words in (
        "Table public.towns Open to analysts again after its rebuild. A table that replaces it will be",
        "Table public.staff Renamed to public.crew",
        "Table public.staff Column pay is shown",
        "Table public.notes The table was dropped",
        "Table public.notes The rules that were kept for its name were forgotten. Withdrawn",
    ):
        assert words in since
    assert "had been dropped" not in since
    assert "not recorded" not in since
    assert "public.crew Declared as public.staff Private" in late["Declared tables"]
    assert "public.notes Closed no table had that name" in late["Declared tables"]
    assert "public.towns Public" in late["Declared tables"]
    assert "public.staff" not in read(clinic, 9)["Declared tables"].replace("Declared as public.staff", "")
