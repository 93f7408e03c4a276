"""Note refusals for pgveil.events, at a rate that an analyst cannot use to fill the source's disk."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from time import monotonic
from typing import Any

from pgveil.model.errors import ClientError

MAX_PER_MINUTE = 60  # For each analyst. More are only counted.

_RECORDED = ("42501", "0A000", "53400", "54000", "54001")
UNKNOWN_NAME = ("42703", "42P01")  # Recorded only if the source has that column or table.
_LONGEST_TEXT = 2000
_MOST_RELATIONS = 1000


class Refusals:
    def __init__(self) -> None:
        self._waiting: list[dict[str, Any]] = []
        self._this_minute, self._minute_began = Counter[str](), monotonic()

    def note(
        self, analyst: str, address: str, query: str, refusal: ClientError, relations: Iterable[str] = ()
    ) -> None:
        """`relations` are the bare names of the tables in the query."""
        if refusal.sqlstate not in _RECORDED + UNKNOWN_NAME:
            return
        self._this_minute[analyst] += 1
        if self._this_minute[analyst] <= MAX_PER_MINUTE:
            texts = {"query": query[:_LONGEST_TEXT], "message": refusal.message[:_LONGEST_TEXT]}
            self._waiting.append(
                {"analyst": analyst, "address": address, "sqlstate": refusal.sqlstate, "times": 1, **texts}
                | {"relations": list(islice(relations, _MOST_RELATIONS))}
            )

    def take(self) -> list[dict[str, Any]]:
        """What `pgveil.record_refusals` has not yet been given."""
        if monotonic() - self._minute_began >= 60:
            for analyst, count in self._this_minute.items():
                if (times := count - MAX_PER_MINUTE) > 0:
                    self._waiting.append(
                        {"analyst": analyst, "message": f"{times} more in a minute", "times": times}
                    )
            self._this_minute, self._minute_began = Counter(), monotonic()
        taken, self._waiting = self._waiting, []
        return taken
