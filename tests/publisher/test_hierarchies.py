"""Hierarchy files, as people type and save them: the same labels, or an error that names the line."""

import re
from datetime import date, datetime

import openpyxl
import pytest

from pgveil.model.errors import SetupError
from pgveil.model.policy import Column, Name
from pgveil.publisher.hierarchy import read_hierarchy
from pgveil.publisher.matching import find_labels
from pgveil.publisher.specification import read_specification

FRUITS = ["apple", "pear", "açaí"]
PLAIN = "apple;pome, hard;tree;*\npear;pome, hard;tree;*\naçaí;berry;palm;*\n"
LABELS = [("pome, hard", "tree"), ("pome, hard", "tree"), ("berry", "palm")]


@pytest.fixture
def find(tmp_path):
    """The values are as PostgreSQL prints them."""

    def find(content, values=FRUITS, kind="text", sheet=None):
        path = tmp_path / "tree"
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return find_labels(read_hierarchy(path, sheet), Column("c", Name("pg_catalog", kind)), values)

    return find


def each_line(change):
    return "".join(f"{change(line)}\n" for line in PLAIN.splitlines())


SAME = {
    "commas": 'apple,"pome, hard",tree,*\npear, "pome, hard", tree, *\naçaí,berry,palm,*',
    "tabs": PLAIN.replace(";", "\t"),
    "bars": PLAIN.replace(";", "|"),
    "a declared separator": "sep=:\n" + PLAIN.replace(";", ":"),
    "a byte-order mark and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "Excel's Unicode text": PLAIN.replace(";", "\t").encode("utf-16"),
    "Windows-1252": PLAIN.encode("cp1252"),
    "decomposed accents": PLAIN.replace("ç", "c\u0327"),
    "empty rows and fields": "\n\n" + each_line(lambda line: f"{line};;\n;;;;\n  "),
    "spaces": each_line(lambda line: f" {line.replace(';', ' ; ')}\xa0"),
    "spaces within a label": PLAIN.replace(", ", ", \xa0", 1),
    "an invisible character": PLAIN.replace("tree", "tr\u200bee", 1),
    "no star": PLAIN.replace(";*", ""),
    "a star in a merged cell": PLAIN.replace("*", "").replace("tree;", "tree;*", 1),
    "a line twice": PLAIN + PLAIN,
    "a margin": each_line(lambda line: f";;{line}"),
    "top first": each_line(lambda line: ";".join(reversed(line.split(";")))),
    "a title, a header and notes": f"Fruit;;;;as of May\n# draft\nname;kind;plant;all;more\n{PLAIN}3 rows",
    "remarks": PLAIN.replace("*", "*;;sure? (ask Bo", 1),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_hierarchy_reads_the_same_however_it_was_saved(find, content):
    found = find(content)
    assert (found.ancestors, found.warnings) == (LABELS, [])


@pytest.mark.parametrize("end", [",*", ""])
def test_a_separator_in_quotes_is_not_the_file_s(find, end):
    assert find(f'a,"x; y"{end}\nb,"x; y"{end}', ["a", "b"]).ancestors == [("x; y",)] * 2


def test_a_short_branch_keeps_its_last_label_or_the_stored_value(find):
    found = find("1;x;y;*\n2;y;*;\n3,50;*;;\n4;x;y", ["1", "2", "3.5", "4"], "numeric")
    assert found.ancestors == [("x", "y"), ("y", "y"), ("3.5", "3.5"), ("x", "y")]


FAULTS = {
    "two parents": (
        PLAIN + "\napple;x;*",
        '"apple" has two parents, "pome, hard" on line 1 and "x" on line 5',
    ),
    "a label's two parents": (PLAIN.replace("tree", "bush", 1), '"pome, hard" has two parents'),
    "a gap": (PLAIN.replace("berry", ""), "line 3: field 2 is empty"),
    "merged cells": ("apple;pome;*\npear;;\naçaí;berry;*", 'line 2: "pear" lacks labels'),
    "merged upper cells": ("apple;a;tree\npear;b;\naçaí;c;palm", 'line 2: "pear" lacks labels'),
    "a label's case": (PLAIN.replace("tree", "Tree", 1), '"Tree" on line 1 and "tree" on line 2 differ only'),
    "a label's spacing": ("apple;1-5;*\npear;1 \u2013 5;*\naçaí;x;*", "on line 2 differ only"),
    "a label's full stop": (PLAIN.replace("tree", "tree.", 1), "on line 2 differ only"),
    "a control character": (PLAIN.replace("palm", "\x1b[1mpalm"), "line 3: .* control character"),
    "an open quote at the end": (PLAIN.replace(";palm;*\n", ';"palm'), "line 3: a quote"),
    "an open quote": (PLAIN.replace("pear;", 'pear;"'), "line 2: a quote"),
    "a cut interval": ("apple,[1, 2[,*\npear,[1, 2[,*\naçaí,[2, 3[,*", "line 1: a separator seems to cut"),
    "a cut label": ("apple,a,*\npear,a,*\naçaí,soft, dark,*", "line 3: a separator seems to cut"),
    "another separator in one line": (
        PLAIN.replace("berry;palm;", "berry,palm,"),
        "line 3: .* has a separator",
    ),
    "another separator from the start": (
        PLAIN.replace("açaí;berry;palm;", "açaí,b,p,"),
        "line 3 has.*one separator",
    ),
    "saved again in another locale": (each_line(lambda line: f"{line},,"), "line 1: .* has a separator"),
    "a failed formula": (PLAIN.replace("palm", "#N/A"), 'line 3: "#N/A" is a formula'),
    "labels after the star": ("apple;*;a\npear;*;a\naçaí;*;b", 'line 1: "a" comes after'),
    "row numbers": (",0,1\n0,apple,a\n1,pear,a\n2,açaí,b", 'line 2: .* "apple", are in field 2'),
    "a value's case": (PLAIN.replace("pear", "Pear"), r'"pear" \(line 2 has "Pear"\)'),
    "a value's accents": (PLAIN.replace("açaí", "acai"), r'"açaí" \(line 3 has "acai"\)'),
    "a slip": (PLAIN.replace("apple", "aple"), r'"apple" \(line 1 has "aple"\)'),
    "a NUL": (PLAIN + "\0", "NUL"),
    "nothing": ("", "no line such as"),
    "spaces alone": ("apple pome *", "no line such as"),
    "an old workbook": (b"\xd0\xcf\x11\xe0", "save it as .xlsx or CSV"),
    "a damaged workbook": (b"PK\x03\x04", "save it as .xlsx or CSV"),
    "no known encoding": (b"a;\x81\x8d;*", "save it as UTF-8"),
}


@pytest.mark.parametrize(("content", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_bad_hierarchy_names_its_fault(find, content, cause):
    with pytest.raises(SetupError, match=cause):
        find(content)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("apple,a,*\npear,a,*\naçaí,1,000,*", "line 3, has more labels than most: 1; 000"),
        (PLAIN.replace("palm", "forêt").encode("cp1252"), 'Windows-1252, which makes a label "forêt"'),
    ],
)
def test_what_is_allowed_but_doubtful_is_shown(find, content, warning):
    [shown] = find(content).warnings
    assert warning in shown


@pytest.mark.parametrize(
    ("kind", "values", "spellings"),
    [
        ("numeric", ["1500.5", "-2"], ["1,500.50", "\N{MINUS SIGN}2"]),
        ("numeric", ["1500.5", "2"], ["1.500,5 €", "2,0"]),
        ("int4", ["1500", "2000000"], ["1\u202f500", "2'000'000"]),
        ("int4", ["1500", "100000"], ["1,500", "1,00,000"]),
        ("int4", ["1500", "2000"], ["1.500", "2.000"]),
        ("numeric", ["1.5", "2"], ["1.500", "2.000"]),
        ("numeric", ["0.125", "1.25"], ["0,125", "1,250"]),
        ("date", ["2024-02-01", "2024-01-02"], ["01.02.2024", "2.1.2024"]),
        ("date", ["2024-02-01", "2024-01-31"], ["01/02/2024", "31/01/2024"]),
        ("date", ["2024-01-02", "2024-03-04"], ["1/2/2024", "3/4/2024"]),
        ("date", ["2024-01-02", "2024-03-04"], ["2 Jan 2024", "March 4, 2024"]),
        ("date", ["2024-01-02", "infinity"], ["2024-01-02 00:00:00", "Infinity"]),
        (
            "timestamp",
            ["2024-01-31 20:00:00", "2024-01-31 00:30:00"],
            ["1/31/2024 8:00 PM", "1/31/2024 12:30 AM"],
        ),
        (
            "timestamptz",
            ["2024-01-31 08:00:00+01", "2024-07-01 00:00:00+02"],
            ["2024-01-31T07:00Z", "01.07.2024"],
        ),
        ("time", ["08:00:00", "13:30:00"], ["8:00", "1:30 pm"]),
        ("bool", ["true", "false"], ["1", "0"]),
        ("bool", ["true", "false"], ["VRAI", "FAUX"]),
        ("text", ["a", None], ["a", "null"]),
        ("text", ["null", None], ["null", "NULL"]),
    ],
)
def test_values_match_by_their_type(find, kind, values, spellings):
    content = "\n".join(f"{spelling};label {number};*" for number, spelling in enumerate(spellings))
    assert find(content, values, kind).ancestors == [("label 0",), ("label 1",)]


@pytest.mark.parametrize(
    ("kind", "values", "content", "cause"),
    [
        ("text", ["01067"], "1067;a;*", '"01067" (line 1 has "1067"). A spreadsheet drops the zeros'),
        ("text", ["10115"], "10115.0;a;*", '"10115" (line 1 has "10115.0")'),
        ("numeric", ["1.5"], "1,5,low,*", '"1.5" (line 1 has "1"). Use one separator'),
        ("date", ["2024-01-31"], "31.01.24;a;*", '(line 1 has "31.01.24"). Write dates as 2024-01-31'),
        ("date", ["2024-01-31"], "45322;a;*", '(line 1 has "45322")'),
        ("date", ["2024-01-02"], "01/02/2024;a;*\n13/02/2024;a;*", '"2024-01-02" (line 1 has "01/02/2024")'),
        (
            "date",
            ["2024-01-02", "2024-02-01"],
            "01/02/2024;a;*\n02/01/2024;b;*",
            'line 2: "02/01/2024" is 2024-01-02 with the day first, but the file can be read with the month',
        ),
        ("numeric", ["1.5", "1500"], "1,500;a;*\n1.500;b;*", "can be read with a decimal comma too"),
        ("int4", ["0", "1", "2"], ",0,1\n0,2,a\n1,0,a\n2,1,b", "are in field 2"),
        ("text", ["a", None], "a;x;*\nN/A;x;*", 'line 2: "c" has no value "N/A", but it has NULL'),
        ("text", ["a", None], ";Group;All\na;x;*", "line 1: its first field is empty"),
    ],
)
def test_a_doubtful_value_is_named_with_its_line(find, kind, values, content, cause):
    with pytest.raises(SetupError, match=re.escape(cause)):
        find(content, values, kind)


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_workbook_s_merged_cells_hold_their_label_on_every_row(find):
    book = workbook(
        ["Fruit"], [], ["apple", "pome, hard", "tree", "*"], ["pear"], ["açaí", "berry", "palm", None]
    )
    for block in ("A1:D1", "B3:B4", "C3:C4", "D3:D5"):
        book.active.merge_cells(block)
    book.create_sheet("Read me", 0).append(["Kept by the kitchen."])
    assert find(book).ancestors == LABELS


@pytest.mark.parametrize(
    ("kind", "cell", "number_format", "value"),
    [
        ("text", 1067, "00000", "01067"),
        ("numeric", 0.1 + 0.2, "0.0", "0.3"),
        ("date", date(2024, 2, 1), "dd/mm/yy", "2024-02-01"),
        ("timestamp", datetime(2024, 2, 1, 8), "m/d/yy h:mm", "2024-02-01 08:00:00"),
        ("bool", False, "General", "false"),
    ],
)
def test_a_workbook_s_cells_keep_their_types(find, kind, cell, number_format, value):
    book = workbook([cell, 10.0, "*", date(2024, 5, 1)])
    book.active["A1"].number_format = number_format
    assert find(book, [value], kind).ancestors == [("10",)]


def test_a_label_that_excel_took_for_a_date_is_an_error(find):
    with pytest.raises(SetupError, match="line 1: Excel has made a date of a label"):
        find(workbook([3, date(2024, 1, 5), "*"]), ["3"], "int4")


def test_one_of_several_sheets_must_be_named(find, tmp_path):
    book = workbook(["a", "old", "*"])
    book.create_sheet("New").append(["a", "new", "*"])
    with pytest.raises(SetupError, match='has the sheets "Sheet", "New"'):
        find(book, ["a"])
    with pytest.raises(SetupError, match='has no sheet "new"'):
        find(book, ["a"], sheet="new")
    (path := tmp_path / "spec.toml").write_text(
        'table = "t"\ninto = "c"\nk = 2\nquasi_identifiers.c = { hierarchy = "tree", sheet = "New" }'
    )
    assert read_specification(path).quasi_identifiers["c"].lines[0].labels == ("new",)
