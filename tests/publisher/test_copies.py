"""What a copy holds."""

from collections import Counter
from decimal import Decimal

import pytest
from pycanon import anonymity
from scipy.stats import spearmanr

COLUMNS = ["age", "zip", "job"]


def within(label, value, read):
    low, _, high = label.partition("..")
    return label == "*" or read(low) <= value <= read(high or low)


def labels(steward, definition, values, rule, **settings):
    """How many rows get each label, in a copy of one column."""
    steward.run(f"""
        CREATE TABLE people AS SELECT unnest(ARRAY[{values}]::{definition}[])::{definition} AS x;
        SELECT pgveil.protect_rows('people')
    """)
    steward.publish({"x": rule}, **{"k": 2} | settings)
    return Counter(label for (label,) in steward.rows("TABLE copy"))


@pytest.mark.parametrize(
    "target",
    [
        {"k": 7, "sensitive": "illness", "l": 3},
        {"k": 4, "sensitive": "illness", "t": 0.15},
        {"k": 20, "sensitive": "pay", "l": 4, "t": 0.2},
    ],
)
def test_pycanon_agrees_on_k_l_and_t(town, method, target):
    publication = town.publish(method=method, suppress=0.1, **target)
    copy, measured, sensitive = town.frame(), publication.measured, [target["sensitive"]]
    assert 540 <= len(copy) == publication.summary.rows == 600 - publication.summary.suppressed
    assert len(copy.groupby(COLUMNS)) == publication.summary.classes > 1
    assert anonymity.k_anonymity(copy, COLUMNS) == measured.k >= target["k"]
    if "l" in target:
        assert anonymity.l_diversity(copy, COLUMNS, sensitive) == measured.l >= target["l"]
    if "t" in target:
        assert anonymity.t_closeness(copy, COLUMNS, sensitive) == pytest.approx(measured.t_copy)
        assert max(measured.t_copy, measured.t_source) <= target["t"]


def test_every_label_covers_its_row_and_the_summary_adds_up(town, method):
    summary = town.publish(method=method, suppress=0.05, sensitive="illness", keep=["name"]).summary
    assert list(town.frame()) == ["name", "age", "zip", "job", "illness"]
    rows = town.rows("""
        SELECT c.age, p.age, c.zip, p.zip, c.job, p.job, c.illness = p.illness
        FROM copy c JOIN people p USING (name)
    """)
    assert len(rows) == town.value("SELECT count(DISTINCT name) FROM copy") == summary.rows
    groups = {"care": ["nurse", "doctor"], "food": ["baker", "cook"], "travel": ["pilot"]}
    spans = 0
    for ages, age, zips, code, jobs, job, unchanged in rows:
        assert within(ages, age, int)
        assert code.startswith(zips.rstrip("*"))
        assert jobs in (job, "*") or job in groups[jobs]
        assert unchanged
        ends = [18, 77] if ages == "*" else list(map(int, ages.split("..")))
        spans += (ends[-1] - ends[0]) / 59
    assert summary.losses[0] == pytest.approx((spans + summary.suppressed) / 600)
    sizes = town.frame().groupby(COLUMNS).size()
    assert summary.discernibility == (sizes**2).sum() + 600 * summary.suppressed
    assert (summary.after.highest, summary.after.alone) == (1 / sizes.min(), 0)
    assert summary.after.average == pytest.approx(len(sizes) / summary.rows)
    before = town.frame("people").groupby(COLUMNS).size()
    assert summary.before.alone == pytest.approx((before == 1).sum() / 600)


def test_the_order_of_rows_follows_neither_the_source_nor_its_values(town):
    town.publish({"age": "{ widths = [100] }"}, k=600, keep=["name"])
    rows = town.rows("SELECT p.id, p.age FROM copy c JOIN people p USING (name) ORDER BY c.ctid")
    for column in zip(*rows, strict=True):
        assert abs(spearmanr(range(600), column).statistic) < 0.2


def test_a_dry_run_foretells_the_summary_and_writes_nothing(town):
    foretold = town.publish(dry_run=True)
    assert (town.tables(), town.published(), foretold.measured) == ({"people"}, [], None)
    town.run("CLUSTER people USING people_pkey; UPDATE people SET age = age WHERE id % 2 = 0")
    assert town.publish().summary == foretold.summary


@pytest.mark.parametrize(
    ("definition", "values", "width", "expected"),
    [
        ("int", "-10, -1, 0, 9, 10, 19", 10, ["-10..-1", "0..9", "10..19"]),
        ("numeric(4, 2)", "0, 0.29, 0.3, 0.59", 0.3, ["0.00..0.29", "0.30..0.59"]),
        ("float8", "0.2, 0.25, 0.3, 0.35", 0.1, ["0.20..0.29", "0.30..0.39"]),
        (
            "date",
            "'1969-12-25', '1969-12-31', '1970-01-01', '1970-01-07'",
            7,
            ["1969-12-25..1969-12-31", "1970-01-01..1970-01-07"],
        ),
    ],
)
def test_a_value_on_the_edge_of_a_band_is_inside_it(steward, definition, values, width, expected):
    assert labels(steward, definition, values, f"{{ widths = [{width}] }}") == dict.fromkeys(expected, 2)


@pytest.mark.parametrize(
    ("definition", "values", "expected"),
    [
        ("int", "9, 10, 100, 101, NULL, NULL", {"9..10": 2, "100..101": 2, None: 2}),
        ("int", "1, 1, 5, NULL", {"1": 2, "*": 2}),
        ("int", "NULL, NULL", {None: 2}),
        ("numeric", "1.0, 1.00, -2, -1.5", {"1": 2, "-2..-1.5": 2}),
        ("float8", "'NaN', '-Infinity', 1, 2", {"*": 2, "1..2": 2}),
        (
            "date",
            "'2020-01-31', '2020-02-01', 'infinity', 'infinity'",
            {"2020-01-31..2020-02-01": 2, "infinity": 2},
        ),
        ("text", "'', '', NULL, NULL, 'NULL', 'NULL', 'a', 'b'", {"": 2, None: 2, "NULL": 2, "*": 2}),
        ("text", r"""'{"a\', '{"a\', E'\t%s\n', E'\t%s\n'""", {'{"a\\': 2, "\t%s\n": 2}),
        ("bool", "true, true, false, NULL", {"true": 2, "*": 2}),
    ],
)
def test_odd_values_are_kept_apart_and_never_dropped(steward, definition, values, expected):
    steward.run("SET DateStyle = German")
    assert labels(steward, definition, values, "{}") == expected


def test_full_domain_ranges_leave_null_alone(steward):
    found = labels(steward, "int", "1, 2, 3, 4, NULL, NULL", "{}", method="full-domain")
    assert found == {"1..2": 2, "3..4": 2, None: 2}


@pytest.mark.parametrize(
    ("definition", "values", "tree", "expected"),
    [
        ("text", "'a', ' b ', NULL, NULL, '', ''", "a;x;*\nb;x;*", {"x": 2, None: 2, "": 2}),
        ("text", "'a', 'a', NULL, ''", "a;x;*\n;unknown;*", {"a": 2, "unknown": 2}),
        ("text", "'a', 'a', 'b', NULL", "a;x;*\nb;y;*\nNULL;y;*", {"a": 2, "y": 2}),
        ("numeric(3, 1)", "1, 2.5, 9, 9", "1;low\n2.50;low\n09;high", {"low": 2, "9.0": 2}),
        ("bool", "true, true, false, NULL", "TRUE;yes;*\nFALSE;no;*\n;no;*", {"true": 2, "no": 2}),
        ("date", "'2024-01-31', '2024-01-02'", "1/31/2024;Jan\n1/2/2024;Jan", {"Jan": 2}),
        ("timestamp", "'2024-01-31 08:00', '2024-01-02'", "31.01.2024 8:00;Jan\n2024-01-02;Jan", {"Jan": 2}),
        (
            "timestamptz",
            "'2024-01-31 08:00', '2024-01-02Z'",
            "2024-01-31 08:00;J\n2024-01-02T01:00+01:00;J",
            {"J": 2},
        ),
        ("float8", "1e-7, 'NaN', 1500, 0.1", "1E-07;a\nnan;a\n1.500,00;b\n0,1;b", {"a": 2, "b": 2}),
    ],
)
def test_values_find_their_lines_in_a_hierarchy(steward, definition, values, tree, expected):
    (steward.folder / "tree.csv").write_text(tree)
    assert labels(steward, definition, values, '{ hierarchy = "tree.csv" }') == expected


def test_sql_in_names_and_labels_stays_text(steward):
    name, label = 'x"; DROP TABLE people; --%s{}', "'); DROP TABLE people; --"
    (steward.folder / "tree.csv").write_text(f"a,{label},*\nb,{label},*\nc,c,*")
    steward.run("""
        CREATE TABLE "Odd %s{}" ("x""; DROP TABLE people; --%s{}" text, labels numeric(3, 1), copy json);
        INSERT INTO "Odd %s{}" VALUES ('a', 1, '[]'), ('b', 2, '[]'), ('c', 1, '[]'), ('c', 2, '[]');
        SELECT pgveil.protect_rows('"Odd %s{}"')
    """)
    rules = {name: '{ hierarchy = "tree.csv" }'}
    steward.publish(
        rules, table='"Odd %s{}"', into='"A;%s"', k=2, sensitive="labels", l=2, t=0, keep=["copy"]
    )
    copy = steward.frame('"A;%s"')
    assert Counter(copy[name]) == {label: 2, "c": 2}
    assert Counter(map(repr, copy["labels"])) == {repr(Decimal("1.0")): 2, repr(Decimal("2.0")): 2}


def test_null_adds_nothing_to_l(steward, method):
    steward.run("""
        CREATE TABLE people (x, s) AS VALUES (1, 'a'), (1, NULL), (2, 'b'), (2, NULL), (3, 'a'), (3, 'b');
        SELECT pgveil.protect_rows('people')
    """)
    steward.publish({"x": "{}"}, method=method, k=2, sensitive="s", l=2)
    assert steward.value("SELECT min(l) FROM (SELECT count(DISTINCT s) AS l FROM copy GROUP BY x) c") == 2
    assert "only 2 distinct values" in steward.refusal({"x": "{}"}, k=2, sensitive="s", l=3, replace=True)


def test_targets_and_rules_that_do_not_fit_the_table_name_the_cause(town):
    assert "only 600 people" in town.refusal(k=601)
    assert '"illness" has only 4 distinct values' in town.refusal(sensitive="illness", l=5)
    assert "widths are for numbers and dates" in town.refusal({"zip": "{ widths = [10] }"})
    assert 'no declared column "Age": it has name, age' in town.refusal({"Age": "{}"})
    town.run("UPDATE people SET job = 'clown' WHERE id = 7")
    assert town.refusal().endswith('jobs.csv: "clown"')
    town.run("DELETE FROM people")
    assert "has no rows" in town.refusal()


def test_a_column_past_the_limit_of_values_is_refused(town, monkeypatch):
    monkeypatch.setattr("pgveil.publisher.encoding.MOST_VALUES", 59)
    assert '"age" has over 59 distinct values' in town.refusal()
