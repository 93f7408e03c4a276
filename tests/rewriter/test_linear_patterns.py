"""Which regular expressions may be located. benchmarks/patterns.py times the allowed ones on PostgreSQL."""

import itertools

import pytest

from pgveil.model.errors import Unsupported
from pgveil.rewriter.scalar.linear_patterns import check_linear
from pgveil.rewriter.scalar.patterns import check_regex
from pgveil.rewriter.scalar.regex_automaton import START, TEXT_START, Automaton, parse

COMMON = [
    *(
        r"\d+",
        r"[^0-9]",
        r"\s+",
        r"\s+$",
        r"^\s+|\s+$",
        r"@(.*)$",
        r"@(.+)",
        r"^([^@]*)@",
        r"(\w+)@",
        r"\?.*$",
    ),
    *(
        r"^https?://([^/]+)",
        r"^(?:https?://)?(?:www\.)?([^/]+)",
        r"utm_source=([^&]+)",
        r"/(\d+)/",
        r"<[^>]+>",
    ),
    *(
        r"(\d{4})-(\d{2})",
        r"(\d+)-(\d+)",
        r"\d+(\.\d+)?",
        r"([^/]+)$",
        r"\.([^.]*)$",
        r'"([^"]*)"',
        r"\ycat\y",
    ),
    *(r"\(([^)]*)\)", r"(?i)(chrome|firefox|safari)/(\d+)", r"[[:punct:]]+", r"[żó]+w", r"", r"((?:,\w+)+)"),
    *(r"^\w+@\w+\.com", r"@\w+\.com", r"<([^>]*)>", r"^0+", r"0+$", r"\s*,\s*"),
]
# Each takes quadratic time on some text: that of the comment, with its first part repeated.
QUADRATIC = [
    r"a*b|c",  # a, c
    r"\w+@\w+\.com",  # a, @b@c.com
    r"(\d+) items",  # 1, " i2 items"
    r"a|a.*b",  # a
    r"a.*b|c",  # ac
    r"^(.*)@(.*)$",  # a, but after an @
    r"^(.*?)@",  # a, @
    r"^(,\w+)+$",  # a, but after a comma
    r"^(?:xy)?[^b][^b]b*(d.*)",  # b, but after xydq
    r"\y\w+ \w+!",  # Its words are not followed closely enough to prove anything.
    r"\w+ż|é",  # é may or may not be a letter.
]


def check(pattern, *, ignores_case=False, every_match=True, reads_groups=True):
    check_regex(pattern.encode())
    check_linear(
        pattern.encode(), ignores_case=ignores_case, every_match=every_match, reads_groups=reads_groups
    )


@pytest.mark.parametrize("pattern", COMMON)
def test_common_patterns_are_allowed(pattern):
    check(pattern)


@pytest.mark.parametrize("pattern", QUADRATIC)
def test_patterns_that_could_be_quadratic_are_refused_with_a_hint(pattern):
    with pytest.raises(Unsupported) as refusal:
        check(pattern)
    assert refusal.value.hint


@pytest.mark.parametrize(
    ("pattern", "harmless", "harmful"),
    [
        (r"a|a.*b", {"every_match": False}, {}),
        (r"^(.*)@", {"reads_groups": False}, {}),
        (r"^(a+)A", {}, {"ignores_case": True}),
    ],
)
def test_the_call_decides_too(pattern, harmless, harmful):
    check(pattern, **harmless)
    with pytest.raises(Unsupported):
        check(pattern, **harmful)


def test_a_pattern_with_too_many_states_to_search_is_refused():
    with pytest.raises(Unsupported, match="square"):
        check(r"[ab]*a[ab]{30}c")


@pytest.mark.parametrize(
    "pattern",
    [
        r"^a{2,3}(b|-)?$",
        r"(^|b)a+$",
        r"[^a\d]{2}|\Ab*1",
        r"(a|b?){2,}1\Z",
        r"[]a-b-]\W",
        r"(a*)+1.",
        r"a{0}b",
    ],
)
def test_the_automaton_matches_what_postgresql_does(server, pattern):
    texts = ["".join(each) for size in range(5) for each in itertools.product("ab1-", repeat=size)]
    with server.database() as database, server.connect(database) as postgres:
        theirs = postgres.execute("SELECT v FROM unnest(%s::text[]) v WHERE v ~ %s", [texts, pattern])
        assert [text for text in texts if matches(pattern, text)] == [text for (text,) in theirs]


def matches(pattern, text):
    automaton, state = Automaton(parse(pattern), ignores_case=False), TEXT_START
    for character in text:
        if state & automaton.final:
            return True
        state = automaton.followers(state) & automaton.readers[character, ""] | START
    return bool(state & automaton.final_at_end)
