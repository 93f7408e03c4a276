"""Specifications and hierarchy files, as people write and save them."""

import pytest

from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.hierarchy import read_hierarchy
from pgveil.publisher.specification import BandWidths, Prefixes, read_specification

HEAD = 'table = "t"\ninto = "c"\n'
AGE = "[quasi_identifiers]\nage = {}\n"
RULE = HEAD + "k = 5\n[quasi_identifiers]\nage = "


@pytest.fixture
def save(tmp_path):
    def save(content, name="file"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def test_a_specification_has_defaults_and_finds_hierarchies_beside_it(save):
    save("a;b;*", "tree.csv")
    rules = '{ widths = [10, 5] }\nzip = { prefix = [1, 3] }\njob = { hierarchy = "tree.csv" }'
    specification = read_specification(save("\ufeff" + (RULE + rules).replace("\n", "\r\n")))
    assert (specification.method, specification.suppress, specification.unchanged) == ("local", 0, ())
    widths, prefixes, hierarchy = specification.quasi_identifiers.values()
    assert (widths, prefixes, hierarchy.lines) == (BandWidths((5, 10)), Prefixes((3, 1)), {1: ("a", "b")})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD + "k = \n", "line 3"),
        (HEAD + AGE, "k is missing"),
        (HEAD + "k = 5", r"\[quasi_identifiers\] must list"),
        (HEAD + "k = 5\n[quasi_identifiers]\n" + "".join(f"c{n} = {{}}\n" for n in range(33)), "1 to 32"),
        *((f"{HEAD}k = {k}\n{AGE}", "k must be a whole number") for k in (1, -3, 2.5, '"5"', "true", 2**40)),
        *((f"{HEAD}k = 5\nsuppress = {share}\n{AGE}", "from 0 to 1") for share in (5, -0.1, "nan", '"5%"')),
        (HEAD + "k = 5\nsupress = 0.1\n" + AGE, "did you mean suppress"),
        (HEAD + 'k = 5\nmethod = "mondrian"\n' + AGE, '"local" or "full-domain"'),
        (HEAD + "k = 5\nl = 2\n" + AGE, "need a sensitive column"),
        (HEAD + "k = 5\nt = 0\n" + AGE, "need a sensitive column"),
        (HEAD + 'k = 5\nsensitive = ["a", "b"]\n' + AGE, "sensitive must be a name"),
        (HEAD + 'k = 5\nkeep = "a"\n' + AGE, "keep must be a list"),
        (HEAD + 'k = 5\nkeep = ["age"]\n' + AGE, '"age" is named twice'),
        (RULE + "{}\nt = 0.2", "t must come before"),
        (RULE + '"age.csv"', "must be {}"),
        (RULE + "{ width = [5] }", "did you mean widths"),
        (RULE + "{ widths = 5 }", "must be a list"),
        (RULE + "{ widths = [] }", "must be a list"),
        (RULE + "{ widths = [0] }", "each width"),
        (RULE + "{ widths = [10, 25] }", "25 is no multiple of 10"),
        (RULE + "{ prefix = [0] }", "each prefix"),
        (RULE + "{ prefix = [1], widths = [1] }", "only one of"),
        (RULE + '{ hierarchy = "none.csv" }', "cannot read .*none.csv"),
    ],
)
def test_a_bad_specification_names_its_fault(save, text, cause):
    with pytest.raises(CannotPublish, match=cause):
        read_specification(save(text))


@pytest.mark.parametrize(
    "text",
    [
        "a;x, y;*\nb;x, y;*\nç;z;*",
        'a,"x, y",*\nb, "x, y", *\nç,z,*\n',
        "a\tx, y\t*\nb\tx, y\t*\nç\tz\t*\n",
        "\ufeffa;x, y;*\r\nb;x, y;*\r\nç;z;*\r\n",
        "\n\na;x, y;*;;\n;;;;\n  \nb;x, y;*;\nç;z;*\n\n",
        " a ; x, y ; * \nb\xa0;x, y;*\t\nç;z;*",
        "a;x, y;*\nb;x, y;*\nc\u0327;z;*",
        "a;x, y\rb;x, y\rç;z\ra;x, y",
    ],
)
def test_a_hierarchy_reads_the_same_however_it_was_saved(save, text):
    assert read_hierarchy(save(text)).ancestors(str) == {"a": ("x, y",), "b": ("x, y",), "ç": ("z",)}


def test_a_short_branch_keeps_its_last_label(save):
    hierarchy = read_hierarchy(save("a;x;y;*\nb;y;*;\nc;*;;"))
    assert hierarchy.ancestors(str) == {"a": ("x", "y"), "b": ("y", "y"), "c": ("c", "c")}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a;x;*\nb;x;*\n\na;y;*", '"a" has two parents, "x" on line 1 and "y" on line 4'),
        ("a;x;p;*\nb;x;q;*", '"x" has two parents'),
        ("a;x;*\nb;;*", "line 2: field 2 is empty"),
        ("a;x\0;*", "NUL"),
        ("", "no line such as"),
        ("a|x|*", "no line such as"),
        ("ç;x;*".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_bad_hierarchy_names_its_fault(save, content, cause):
    with pytest.raises(CannotPublish, match=cause):
        read_hierarchy(save(content)).ancestors(str)
