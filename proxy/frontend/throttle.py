"""Slow the guessing of passwords. Nobody is refused, so nobody can be locked out."""

import logging

from cachetools import TTLCache

log = logging.getLogger(__name__)

FREE_FAILURES, FIRST_DELAY, LONGEST_DELAY, FORGET_SECONDS = 5, 0.25, 4.0, 60


class Throttle:
    """Counts by address and name, whether or not an analyst has that name."""

    def __init__(self) -> None:
        self._failures: TTLCache[int, int] = TTLCache(maxsize=100_000, ttl=FORGET_SECONDS)

    def delay(self, address: str, user: str, *, proven: bool) -> float:
        """The same for a right password as for a wrong one, or a guesser would not wait for it."""
        failures = self._failures.get(key := hash((address, user)), 0)
        if not proven:
            self._failures[key] = failures + 1
            if failures + 1 == FREE_FAILURES:  # Without the name, which could be a misplaced password.
                log.warning(
                    "%d failed logins from %s: slowing its attempts at that name", FREE_FAILURES, address
                )
        if failures < FREE_FAILURES:
            return 0
        return min(LONGEST_DELAY, FIRST_DELAY * (1 << min(failures - FREE_FAILURES, 16)))
