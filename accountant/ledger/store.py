"""The proxy's side of the store: measurements on their way in and out, and a count of uses."""

import json
from collections import Counter
from collections.abc import Collection
from uuid import UUID

from cachetools import LRUCache

from pgveil.accountant.ledger.database import Connection
from pgveil.accountant.ledger.records import HeldMeasurement, Purchase

_CACHED_BYTES = 64 << 20
_OVERHEAD = 500  # Bytes of memory for a measurement, beside its body.
_KEY_BYTES = 16


def describe(purchase: Purchase) -> str | None:
    """All but the bodies, in JSON. None if there is nothing to store."""
    if purchase.recipe is None and not purchase.measurements:
        return None
    # The index is on the first filter. Digests sort at random, so a common one is not always first.
    labels = [
        {
            "topic": each.topic.hex(),
            "filters": [] if each.teaches else sorted(map(bytes.hex, each.filters)),
            "closed_until": each.closed_until and each.closed_until.isoformat(),
        }
        for each in purchase.measurements
    ]
    return json.dumps(
        {
            "recipe": None if purchase.recipe is None else purchase.recipe.hex(),
            "parents": list(purchase.parents),
            "clock_lag": purchase.clock_lag.total_seconds(),
            "measurements": labels,
        }
    )


def unpack(keys: bytes) -> list[bytes]:
    return [keys[at : at + _KEY_BYTES] for at in range(0, len(keys), _KEY_BYTES)]


class MeasurementCache:
    """It serves all analysts, so only the ledger may say whose keys are whose."""

    def __init__(self, database: Connection) -> None:
        self._database = database
        self._cached = LRUCache[bytes, HeldMeasurement](_CACHED_BYTES, getsizeof=_size)

    async def load(self, packed_keys: bytes) -> list[HeldMeasurement]:
        """In the order of the keys, without any that the store has forgotten meanwhile."""
        found = {key: self._cached.get(key) for key in unpack(packed_keys)}
        if missing := [UUID(bytes=key) for key, measurement in found.items() if measurement is None]:
            rows = await self._database.fetch("SELECT * FROM pgveil.measurements($1)", missing)
            for key, charge, topic, at, body in rows:
                found[key] = measurement = HeldMeasurement(charge, topic, at, body, key)
                if _size(measurement) <= _CACHED_BYTES:
                    self._cached[key] = measurement
        return [measurement for measurement in found.values() if measurement]


def _size(measurement: HeldMeasurement) -> int:
    return len(measurement.body) + _OVERHEAD


class Uses:
    """Counted here and sent in passing, so that a free answer writes nothing."""

    def __init__(self, database: Connection) -> None:
        self._database = database
        self._statements = Counter[str]()
        self._answers = Counter[tuple[str, bytes]]()
        self._purchases = Counter[int]()

    def note(self, analyst: str, question: bytes | None = None, charges: Collection[int] = ()) -> None:
        """A statement was answered for free: by the stored answer to a question, or by measurements."""
        self._statements[analyst] += 1
        if question is not None:
            self._answers[analyst, question] += 1
        self._purchases.update(set(charges))

    async def record(self) -> None:
        """If it fails, those counts are lost."""
        if not self._statements:
            return
        answers = [
            {"analyst": analyst, "question": question.hex(), "times": times}
            for (analyst, question), times in self._answers.items()
        ]
        arguments = [json.dumps(each) for each in (self._statements, answers, self._purchases)]
        for counter in (self._statements, self._answers, self._purchases):
            counter.clear()
        await self._database.fetch("SELECT pgveil.record_uses($1, $2, $3)", *arguments)
