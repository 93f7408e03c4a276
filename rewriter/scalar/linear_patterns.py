"""Which regular expressions PostgreSQL can locate in linear time. `patterns.py` says which it can test.

Its matcher (`find` and `ccondissect` in src/backend/regex/regexec.c) takes three steps:

1. One pass finds the earliest end of a match, and the last *cold* point before it, where no attempt
   was under way.
2. From the cold point on, it makes an *attempt* at each character, which reads until no longer match
   is possible.
3. To split the match among the groups, it gives each part the longest piece that it can match. If the rest
   then does not match, it reads the part again for the next shorter piece.

The first is linear. The other two can be quadratic, and are proved linear here or refused.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar

from pgveil.model.errors import Unsupported
from pgveil.rewriter.scalar.regex_automaton import (
    START,
    TEXT_START,
    Automaton,
    Part,
    UnknownClass,
    members,
    parse,
)

_MOST_STATES = 2000  # In one search of the proof.

_State = TypeVar("_State", bound=Hashable)


class _TooIntricate(Exception):
    pass


@lru_cache(maxsize=256)
def check_linear(pattern: bytes, *, ignores_case: bool, every_match: bool, reads_groups: bool) -> None:
    """Requires: `check_regex` has passed it."""
    try:
        whole = parse(pattern.removeprefix(b"(?i)").decode())
        ignores_case |= pattern.startswith(b"(?i)")
        if not _attempts_are_linear(whole, Automaton(whole, ignores_case), every_match):
            raise _slow(
                "Begin it with ^, or with a character that its repeats cannot match. Write <[^>]*> for <.*?>."
            )
        if reads_groups and not _split_is_linear(whole, ignores_case):
            raise _slow(
                "Let the next character decide where each repeat ends: write ([^@]*)@ for (.*)@ or (.*?)@. "
                "Repeat no group that captures: write (?:...) for that."
            )
    except (_TooIntricate, UnknownClass, UnicodeDecodeError):
        raise _slow("Make it simpler, or use split_part, strpos and substr.") from None


def _slow(hint: str) -> Unsupported:
    return Unsupported(
        "the time to find this regular expression could grow with the square of the text", hint=hint
    )


def _attempts_are_linear(whole: Part, automaton: Automaton, every_match: bool) -> bool:
    """What an attempt reads after its last match, or without any, is waste. The rest is read only once."""
    if not automaton.follow[START]:  # It is anchored, so only the first attempt reads anything.
        return True
    unfinished = sum(automaton.follow) & ~automaton.final

    def onward(position: int) -> Iterator[int]:
        return members(automaton.follow[position] & unfinished)

    if not any(each in _reach(onward(each), onward) for each in members(unfinished)):
        return True  # No waste is longer than the pattern.
    if any(part.anchor.startswith("\\") for part in whole.walk()):
        return False
    return _Attempts(automaton).are_linear(every_match)


class _Scene(NamedTuple):
    """The positions of one attempt that has not matched yet, and of those that began before and after it."""

    older: int
    own: int
    younger: int
    was_crowded: bool


class _Attempts:
    """The state of an attempt is a set of positions. It is *crowded* if many wasteful attempts can share it.

    Without such a state, each character is wasted at most once for each state.
    """

    def __init__(self, automaton: Automaton) -> None:
        self._automaton, self._symbols = automaton, tuple(automaton.symbols)
        self._known: dict[int, tuple[int, ...]] = {}

    def are_linear(self, every_match: bool) -> bool:
        states = _reach([START, TEXT_START], self._living)
        crowded = {state for state in states if self._is_crowded(state)}
        matched = (state for state in states if state & self._automaton.final)
        if every_match and crowded & _reach(matched, self._living):
            return False  # Each match could be followed by the same waste.
        return not crowded or self._are_skipped(states, crowded)

    def _is_crowded(self, state: int) -> bool:
        """Whether a later attempt can join one in this state, from which it can go round without a match."""
        if state not in _reach(self._wasting(state), self._wasting):
            return False

        def both(pair: tuple[int, int]) -> Iterator[tuple[int, int]]:
            pairs = zip(*map(self._next, pair), strict=True)
            return (each for each in pairs if all(each) and not each[0] & self._automaton.final)

        return any(one == other for one, other in _reach([(state, START)], both))

    def _are_skipped(self, states: set[int], crowded: set[int]) -> bool:
        """Whether a crowded attempt that fails is never made, since a cold point comes before any match."""
        final, at_end = self._automaton.final, self._automaton.final_at_end
        may_crowd = {state for state in states if crowded & _reach([state], self._wasting)}

        def searched(positions: int) -> Iterator[int]:
            return (each | START for each in self._next(positions) if not each & final)

        def onward(scene: _Scene) -> Iterator[_Scene]:
            moves = zip(*map(self._next, scene[:3]), strict=True) if scene.own else ()
            for older, own, younger in moves:
                was_crowded = scene.was_crowded or own in crowded
                if not (older | own) & final and (was_crowded or own in may_crowd):
                    yield _Scene(older, own, younger | START, was_crowded)

        def is_made(scene: _Scene) -> bool:
            if not scene.own:
                return bool((scene.older | scene.younger) & ~START or scene.younger & final)
            return bool(
                scene.younger & final or (scene.younger & at_end and not (scene.older | scene.own) & at_end)
            )

        starts = [_Scene(each & ~START, START, 0, False) for each in _reach([START, TEXT_START], searched)]
        starts = [scene for scene in starts if not START & final and scene.older != TEXT_START]
        return not any(map(is_made, _reach(starts, onward)))

    def _next(self, state: int) -> tuple[int, ...]:
        if state not in self._known:
            followers = self._automaton.followers(state)
            self._known[state] = tuple(followers & symbol for symbol in self._symbols)
        return self._known[state]

    def _living(self, state: int) -> Iterator[int]:
        return filter(None, self._next(state))

    def _wasting(self, state: int) -> Iterator[int]:
        return (each for each in self._living(state) if not each & self._automaton.final)


def _split_is_linear(whole: Part, ignores_case: bool) -> bool:
    """The longest piece is the right one if the next character always decides how the pattern goes on.

    That is not asked of a beginning of bounded length before a group, which has few pieces to try.
    """
    if not any(part.captures for part in whole.walk()):
        return True
    for part in whole.walk():
        if part.lazy or (part.most not in (0, 1) and any(each.captures for each in part.walk())):
            return False
    for branch in whole.branches:
        repeats = (at for at, part in enumerate(branch) if any(each.most is None for each in part.walk()))
        if (first := next(repeats, None)) is not None:
            start = max((at for at, part in enumerate(branch[: first + 1]) if part.captures), default=0)
            if not _is_deterministic(Automaton(Part(branches=(branch[start:],)), ignores_case)):
                return False
    return True


def _is_deterministic(automaton: Automaton) -> bool:
    choices = (followers & symbol for followers in automaton.follow.values() for symbol in automaton.symbols)
    return all(each.bit_count() <= 1 for each in choices)


def _reach(starts: Iterable[_State], onward: Callable[[_State], Iterable[_State]]) -> set[_State]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(onward(pending.pop())) - found
        found |= new
        pending += new
        if len(found) > _MOST_STATES:
            raise _TooIntricate
    return found
