"""The numbers behind the pages."""

import csv
import io
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from math import exp, isnan
from statistics import NormalDist

import pypdfium2
import pytest

from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.console import budgets, charts, html, loss, pdf, records, report, spending
from pgveil.console.blocks import Section, table
from pgveil.console.snapshot import Period, open_snapshot
from pgveil.console.wording import number
from support.clock import set_clock


@pytest.fixture
def snapshot(history):
    with open_snapshot(history.proxy_dsn) as opened:
        yield opened


def rows(section):
    (found,) = (block for block in section.blocks if block.kind == "table")
    return {first.text: [cell.text for cell in rest] for first, *rest in found.rows}


def epsilon(history, charges):
    query = "SELECT pgveil.epsilon(pgveil.rho(4, 1e-6) / 20 * %s, 1e-6)"
    return history.steward.execute(query, [charges]).fetchone()[0]


def test_a_loss_is_never_rounded_down():
    shown = [number(Decimal(value)) for value in ("0", "0.5", "1.0001", "1234", "1.111e-7", "1e20")]
    assert shown == ["0", "0.5", "1.01", "1,240", "1.12e-7", "1e20"]


def test_a_reused_answer_counts_for_its_analyst_but_not_for_the_table(snapshot, history, monkeypatch):
    drawn = []
    monkeypatch.setattr(charts, "lines", drawn.append)
    by_analyst, by_table = map(
        rows, spending.sections(snapshot, Period.of_days(date(2030, 3, 8), date(2030, 3, 10)))
    )
    one, three = epsilon(history, 1), epsilon(history, 3)
    assert {name: row[::2] for name, row in by_analyst.items()} == {
        "ana": ["3", number(three)],
        "李雷": ["1", number(one)],
    }
    assert by_table["public.staff"][::2] == ["4", number(three)]
    ana = dict(drawn[0][0])
    assert [ana[datetime(2030, 3, day, tzinfo=UTC)] for day in (8, 9, 11)] == [0, float(one), float(three)]


def test_the_heat_map_marks_the_budget_and_promises_nothing_below_the_thresholds_delta(snapshot, monkeypatch):
    drawn = []
    monkeypatch.setattr(charts, "heat_map", lambda *arguments: drawn.extend(arguments))
    cap = snapshot.settings
    loss.heat_map(snapshot, cap.rho_spent, Decimal("2e-8"))
    epsilons, deltas, shares, (x, y) = drawn
    assert (epsilons[y], deltas[x], shares[x][y]) == ("20", "1e-6", float(cap.rho_spent / cap.rho_limit))
    assert [isnan(row[y]) for row in shares] == [float(delta) < 2e-8 for delta in deltas]
    assert shares[x + 1][y] < shares[x][y] < shares[x][y - 1]


def test_without_thresholds_a_household_of_n_has_n_squared_times_the_rho(snapshot, history):
    found = rows(
        loss.household(snapshot, snapshot.settings.rho_spent, Decimal(0), snapshot.settings.rho_limit)
    )
    for n in (1, 2, 3):
        assert found[str(n)][:2] == [number(epsilon(history, 15 * n * n)), number(1e-6)]


def test_with_thresholds_a_households_delta_grows_until_it_promises_nothing(snapshot, history):
    found, one = (
        rows(
            loss.household(
                snapshot, snapshot.settings.rho_spent, Decimal("2e-8"), snapshot.settings.rho_limit
            )
        ),
        epsilon(history, 15),
    )
    assert found["1"][:2] == [number(one), number(1e-6)]
    assert found["2"][:2] == [number(2 * one), number(1e-6 * (1 + exp(one)))]
    assert (found["1"][2:], found["6"]) == (["20", "1e-6"], ["no bound", ""] * 2)


@pytest.mark.parametrize("people", [2, 3, 4])
def test_a_households_delta_covers_the_group_that_only_they_make_appear(snapshot, people):
    """Without them it has k - 1 people and is never shown. So δ must cover its chance, at any ε."""
    rho, delta = Decimal("0.2"), snapshot.settings.delta
    selection = Selection(Gaussian(Fraction(rho)), float(delta / 2), 5, max_groups=1, weight_norm=1)
    shown = 1 - NormalDist(4 + people, selection.sigma).cdf(selection.threshold)
    assert delta < shown <= float(rows(loss.household(snapshot, rho, delta / 2, rho))[str(people)][1])


def test_when_budgets_run_out(deployment):
    run, start = deployment.steward.execute, datetime(2030, 1, 1, 6, tzinfo=UTC)
    set_clock(deployment.steward, start)
    run("SELECT pgveil.create_analyst('idle', 'pw')")
    for name, share in {"steady": 0.2, "renewing": 0.2, "expiring": 0.2, "suspended": 0.2, "done": 1}.items():
        run("SELECT pgveil.create_analyst(%s, 'pw')", [name])
        run("SELECT pgveil.charge(%s, 'q', pgveil.rho(4, 1e-6) * %s::numeric, false)", [name, share])
    run("SELECT pgveil.set_budget('renewing', 4, '7 days')")
    run("SELECT pgveil.configure_analyst('suspended', 'suspended', true)")
    run("SELECT pgveil.configure_analyst('expiring', 'expires', '2030-01-05')")
    set_clock(deployment.steward, start + timedelta(days=2))

    def forecast():
        with open_snapshot(deployment.dsn) as snapshot:
            return {name: row[-1] for name, row in rows(budgets.sections(snapshot)[1]).items()}

    assert forecast() == {
        "steady": "2030-01-11",
        "renewing": "Renews first",
        "expiring": "Expires first",
        "suspended": "Suspended",
        "done": "Blocked",
        "idle": "No recent spend",
    }
    run("""SELECT pgveil.configure('total_epsilon', pgveil.epsilon(rho_spent * 1.5, delta))
           FROM pgveil.settings""")
    assert forecast()["steady"] == forecast()["renewing"] == "2030-01-04"


def test_a_forecast_allows_for_shares_and_for_what_others_have_reserved(deployment):
    run, start = deployment.steward.execute, datetime(2030, 1, 1, 6, tzinfo=UTC)
    set_clock(deployment.steward, start)
    run("""SELECT pgveil.configure('total_epsilon', 40), pgveil.create_analyst('ana', 'pw');
           SELECT pgveil.charge('ana', 'q', pgveil.rho(4, 1e-6) / 10, false)""")
    set_clock(deployment.steward, start + timedelta(days=1))

    def forecast():
        with open_snapshot(deployment.dsn) as snapshot:
            return budgets.Forecast(snapshot).of(snapshot.budgets[0]).note

    assert forecast() == "in 9 days"
    run("SELECT pgveil.set_shares('ana', counts => 1, sums => 1)")
    assert forecast() == "in 4 days, for counts"
    run("""SELECT pgveil.create_analyst('bob', 'pw', pgveil.epsilon(rho_limit - 3 * rho_spent, delta))
           FROM pgveil.settings; SELECT pgveil.configure_analyst('bob', 'reserved', true)""")
    assert forecast() == "in 2 days, with the database's"


def test_a_row_longer_than_a_page_is_not_cut_off():
    long = table(["Table", "Rules"], [["staff", " ".join(f"column{n}" for n in range(2000))]])
    with pypdfium2.PdfDocument(pdf.render(report.Report("", "", [Section("Tables", [long])], None))) as pages:
        assert "column1999" in pages[len(pages) - 1].get_textpage().get_text_bounded()


@pytest.mark.parametrize("text", ["", "select", "days_ago", "3 as"])
def test_paging_reaches_every_match_once_however_far_back(history, monkeypatch, text):
    monkeypatch.setattr(records, "EXPORTED_ROWS", 2)
    parts = list(records.export(history.proxy_dsn, records.LEDGER, records.RecordSearch(text)))
    found = [int(row[0]) for row in list(csv.reader(io.StringIO("".join(parts))))[1:]]
    assert len(parts) > len(found) / 2
    query = "SELECT id FROM pgveil.ledger WHERE strpos(lower(query), %s) > 0 ORDER BY id DESC"
    assert found == [id for (id,) in history.steward.execute(query, [text])]


@pytest.mark.parametrize(
    ("total", "delta", "rho"), [("1e100", "1e-100", "1e99"), ("0.001", "0.9", "1e-200"), ("10", "1e-6", None)]
)
def test_extreme_settings_and_an_empty_ledger_can_be_shown(deployment, total, delta, rho):
    run = deployment.steward.execute
    run("SELECT pgveil.configure('total_epsilon', %s), pgveil.configure('delta', %s)", [total, delta])
    if rho:
        run("SELECT pgveil.charge(%s, 'q', %s, true)", [deployment.create_analyst(total), rho])
    with open_snapshot(deployment.dsn) as snapshot:
        assert budgets.sections(snapshot)[0].blocks[0].cells["Charges"].text == ("1" if rho else "0")
        composed = report.compose(snapshot, Period())
    assert "The ledger is intact" in html.render("report", report=composed)
    assert pdf.render(composed).startswith(b"%PDF")
