"""`pgveil report`, read back as an auditor would."""

import os
import re
import subprocess
import unicodedata
from html import unescape

import pypdfium2
import pytest

from pgveil.console.wording import number
from support.proxy import PGVEIL

TOPICS = (
    *("The guarantee", "What it means for a household", "Spend by analyst", "Spend by table"),
    *("Everyone stayed within their limits", "This period has not ended", "(not ended)", "Not allowed"),
    "1 charge in this period bought what another analyst had already been told",
    *("Listed values: team (0, 1, 2,", "and 2 more)"),
    *("Hidden: phone", "was refused 12 times", "The ledger is intact: 16 rows"),
    *("public.staff_k5", "not differentially private", "does not establish compliance"),
    *("Art. 5(2)", "Art. 25(1)", "Art. 30(1)", "Art. 32(1)(b)", "8.1.4.3 c)"),
)


def report(dsn, out, *options, **environment):
    command = [PGVEIL, "report", "--database", dsn, "--out", out, *options]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)


def words(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page)).split())


def head(history):
    return history.steward.execute("SELECT head FROM pgveil.verify_ledger()").fetchone()[0]


def test_the_html_covers_its_period_and_stands_alone(history, tmp_path):
    result = report(
        history.proxy_dsn, out := tmp_path / "r.html", "--from", "2030-03-03", PGVEIL_TO="2030-03-05"
    )
    assert result.returncode == 0, result.stderr
    page = out.read_text()
    query = "SELECT pgveil.epsilon(sum(rho), 1e-6) FROM pgveil.ledger WHERE id BETWEEN %s AND 5"
    total, within = (number(history.steward.execute(query, [first]).fetchone()[0]) for first in (1, 3))
    expected = (f"Total ε {total} at δ = 1e-6", f"In this period {within} ", "Charges 3 and 0 refused")
    for part in (
        *expected,
        "2030-03-03 to 2030-03-05. Made",
        "No alert was raised",
        head(history),
        *history.names,
    ):
        assert part in words(page)
    assert "has not ended" not in page
    assert [link[:5] for link in re.findall(r'(?:src|srcset|href)="([^"]*)', page)] == ["data:"] * 7


def test_the_pdf_has_every_topic_and_every_name_without_the_machine_s_fonts(history, tmp_path):
    (no_fonts := tmp_path / "fonts.conf").write_text(f"<fontconfig><dir>{tmp_path}</dir></fontconfig>")
    result = report(history.dsn, out := tmp_path / "r.pdf", FONTCONFIG_FILE=str(no_fonts))
    assert result.returncode == 0, result.stderr
    with pypdfium2.PdfDocument(out) as document:
        pages = [page.get_textpage().get_text_bounded() for page in document]
    text = " ".join(unicodedata.normalize("NFKC", " ".join(pages)).split())
    for part in (*TOPICS, head(history), *history.names):
        assert part in text
    # A character that no font has would still be extracted, so see which fonts drew them.
    fonts = set(re.findall(rb"/BaseFont ?/[A-Z]{6}\+([A-Za-z]+)", out.read_bytes()))
    assert fonts == {b"DejaVuSans", b"DejaVuSansMono", b"NotoSansCJKjp"}


def test_a_damaged_ledger_is_in_the_report_and_in_the_exit_status(deployment, tmp_path):
    deployment.steward.execute("SELECT pgveil.charge(%s, 'q', 1, false)", [deployment.create_analyst()])
    deployment.steward.execute("""
        SELECT pgveil.check_alerts();
        UPDATE pgveil._summary SET charges = 99;
        ALTER TABLE pgveil.ledger DISABLE TRIGGER append_only;
        UPDATE pgveil.ledger SET rho = -5""")
    result = report(deployment.dsn, out := tmp_path / "r.html")
    assert result.returncode == 1
    assert result.stderr.endswith("pgveil: the ledger failed its check: row 1 was altered\n")
    text = words(out.read_text())
    assert "Charges 1 and 0 refused Ledger Damaged row 1 was altered" in text
    assert f"Privacy report for {deployment.database}: Damaged" in text
    assert "Damaged: this report cannot show that limits were kept" in text
    assert "Everyone stayed" not in text


def test_a_period_that_has_not_begun_is_an_error(history, tmp_path):
    result = report(history.dsn, tmp_path / "r.html", "--from", "2030-03-12")
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "has not begun: today is 2030-03-11" in result.stderr


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("r.docx", [], ".html or .pdf"),
        ("r.pdf", ["--from", "2030-02-01", "--to", "2030-01-01"], "later than"),
        ("r.pdf", [], "run `pgveil init`"),
    ],
)
def test_a_mistake_is_one_line_and_no_file(server, tmp_path, name, options, cause):
    result = report(server.url("postgres"), tmp_path / name, *options)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line, list(tmp_path.iterdir())) == (1, True, [])
