"""How the proxy's processes tell the console that they can answer, and what they have counted.

Each writes to its own slot of one nameless file, which they all inherit. Nobody waits for anybody, so a
process that is stuck only falls silent.
"""

import json
import os
import struct
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

SILENT_SECONDS = 10

_SLOT_BYTES = 2**18
_HEADER = struct.Struct("II")  # The report's length and checksum.
_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class Report:
    faults: Sequence[str]  # Why the process cannot answer.
    metrics: Sequence[Any]  # Of each: its name, meaning, type and samples.


@dataclass(frozen=True, slots=True)
class StatusBoard:
    descriptor: int
    workers: int  # The first, number 0, owns the stage.

    @staticmethod
    def create(workers: int) -> "StatusBoard":
        with tempfile.TemporaryFile() as file:
            return StatusBoard(os.dup(file.fileno()), workers)

    def write(self, worker: int, report: Report) -> None:
        body = json.dumps([monotonic(), report.faults, report.metrics]).encode()
        os.pwrite(self.descriptor, _HEADER.pack(len(body), zlib.crc32(body)) + body, worker * _SLOT_BYTES)

    def clear(self, worker: int) -> None:
        os.pwrite(self.descriptor, _HEADER.pack(0, 0), worker * _SLOT_BYTES)

    def read(self, worker: int) -> Report | None:
        """None if the process is silent."""
        for _ in range(_ATTEMPTS):  # A read that meets a write fails the checksum.
            slot = os.pread(self.descriptor, _SLOT_BYTES, worker * _SLOT_BYTES).ljust(_HEADER.size, b"\0")
            length, checksum = _HEADER.unpack_from(slot)
            body = slot[_HEADER.size : _HEADER.size + length]
            if body and zlib.crc32(body) == checksum:
                written_at, faults, metrics = json.loads(body)
                return Report(faults, metrics) if monotonic() - written_at < SILENT_SECONDS else None
        return None

    def can_answer(self) -> bool:
        """A further worker that is silent accepts no connections, so the others get them."""
        reports = [self.read(worker) for worker in range(self.workers)]
        return reports[0] is not None and not any(report.faults for report in reports if report)
