"""Specifications, as people write and save them."""

import pytest

from pgveil.publisher.errors import CannotPublish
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
    assert (widths, prefixes, hierarchy.lines[0].labels) == (BandWidths((5, 10)), Prefixes((3, 1)), ("b",))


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
        (RULE + r'{ hierarchy = "trees\new.csv" }', "a backslash is an escape"),
        (RULE + r'{ hierarchy = "C:\Users\a.csv" }', "line 5.*with / or in single quotes"),
        (RULE + '{ sheet = "a" }', "needs a hierarchy"),
        (RULE + "{ widths = [1.000, 10.000] }", "write 1000 or 1"),
        (RULE + "{ widths = [1,000, 10,000] }", "without a separator for thousands"),
        (RULE + "{\n  widths = [5]\n}", "line 5.*on one line"),
        ("table = “t”\n", "line 1.*straight quotes"),
        ("table = t\n", "put text in quotes"),
        (HEAD + "suppress = 0,05\n", "line 3, `suppress = 0,05`: write decimals with a point"),
        (HEAD + "suppress = .05", "a 0 before the point"),
        (HEAD + "suppress = 5%", "0.05 for 5%"),
        (HEAD + "k: 5\n", "write key = value"),
        (HEAD + "k\xa0= 5\n", "invisible character"),
        (HEAD + "k = 5\nk = 6\n", "line 4.*Cannot overwrite"),
        (HEAD.encode("utf-16le"), "save it as UTF-8"),
    ],
)
def test_a_bad_specification_names_its_fault(save, text, cause):
    with pytest.raises(CannotPublish, match=cause):
        read_specification(save(text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_specification_reads_the_same_in_any_usual_encoding(save, encoding):
    text = f'# Größe\n{HEAD}k = 5\n[quasi_identifiers]\n"größe" = {{}}\n'.replace("\n", "\r\n")
    assert read_specification(save(text.encode(encoding))).quasi_identifiers == {"größe": None}


def test_a_path_may_have_the_backslashes_of_windows(save, tmp_path):
    (tmp_path / "trees").mkdir()
    tree = save("a;b;*", "trees/new.csv")
    assert (
        read_specification(save(RULE + r"{ hierarchy = 'trees\new.csv' }")).quasi_identifiers["age"].path
        == tree
    )
