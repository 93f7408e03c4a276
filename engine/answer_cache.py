"""Stored answers: the key of a statement, and its noisy rows in a form that any spelling of it can read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from pgveil.accountant.estimates.coverage import Coverage
from pgveil.accountant.estimates.notice import Clipping, Findings
from pgveil.engine.statement import REMEMBERED_STATEMENTS, ExecutionPlan, PrivateStatement
from pgveil.model.policy import Name
from pgveil.model.release import Row
from pgveil.rewriter.digests import digest
from pgveil.rewriter.fingerprint import Fingerprints, ownerships, reopenings
from pgveil.rewriter.plan import Release

_FORMAT = 3  # Raise it when the body, or what a plan means, changes. Older answers then match no statement.


@dataclass(frozen=True, slots=True)
class Answer:
    """It holds nothing that its analyst wrote, since others may be given it."""

    releases: dict[int, Sequence[Row]]  # By input.
    staged: list[str]  # Digests of the rows that the stage computed from releases, for later ones.
    findings: dict[int, Findings]  # By input.


class AnswerCache:
    """Where one statement's answer is kept."""

    def __init__(
        self, statement: PrivateStatement, plan: ExecutionPlan, public: Mapping[int, Sequence[Row]]
    ) -> None:
        found = Fingerprints(statement.query.inputs, statement.values, public, statement.session)
        prints = ((input_id, found.of_release(input_id)) for input_id in plan.private)
        self._prints = dict(sorted(prints, key=lambda pair: pair[1].digest))
        self._contributions = {
            input_id: found.of_contributions(each.hardened, each.contributions)
            for input_id, each in plan.private.items()
        }
        releases = [plan.private[input_id].release for input_id in self._prints]
        terms = (
            plan.rho.normalize(),
            statement.mechanism.value,
            statement.policy.min_group_size,
            statement.timezone,
            *([statement.target] if statement.target else []),
            *reopenings(tuple(releases), statement.policy.tables),
        )
        digests = [each.digest for each in self._prints.values()]
        self.key = bytes.fromhex(
            digest(
                _FORMAT,
                terms,
                ownerships(tuple(releases), statement.policy.tables),
                _enum_labels(releases, statement),
                digests,
            )
        )

    def pack(self, answer: Answer) -> bytes:
        columns = [
            [
                [
                    None if (value := row[column]) is None else value.decode("latin-1")
                    for column in each.layout
                ]
                for row in answer.releases[input_id]
            ]
            for input_id, each in self._prints.items()
        ]
        findings = []
        for input_id in self._prints:
            threshold, coverage, contributions = answer.findings[input_id]
            by_digest = [
                (self._contributions[input_id][place], each)
                for place, each in contributions
                if place is not None
            ]
            findings.append((threshold, coverage, by_digest))
        return json.dumps([columns, answer.staged, findings], separators=(",", ":")).encode()

    def unpack(self, body: bytes) -> Answer:
        tables, staged, stored = json.loads(body)
        releases = dict[int, Sequence[Row]]()
        for (input_id, each), rows in zip(self._prints.items(), tables, strict=True):
            places = sorted(range(len(each.layout)), key=each.layout.__getitem__)
            releases[input_id] = [
                [None if row[place] is None else row[place].encode("latin-1") for place in places]
                for row in rows
            ]
        findings = {
            input_id: Findings(
                threshold,
                coverage and Coverage(*coverage),
                _placed(contributions, self._contributions[input_id]),
            )
            for input_id, (threshold, coverage, contributions) in zip(self._prints, stored, strict=True)
        }
        return Answer(releases, staged, findings)


def _placed(stored: Sequence[Any], digests: Sequence[str]) -> list[tuple[int | None, Clipping]]:
    """In the order of the reader's contributions. Another spelling may have had one that this one shares."""
    unplaced = [(name, Clipping(*each)) for name, each in stored]
    placed = list[tuple[int | None, Clipping]]()
    for place, wanted in enumerate(digests):
        if found := next((pair for pair in unplaced if pair[0] == wanted), None):
            unplaced.remove(found)
            placed.append((place, found[1]))
    return placed + [(None, each) for _, each in unplaced]


_caches: LRUCache[str, AnswerCache] = LRUCache(REMEMBERED_STATEMENTS)


def cache_for(
    statement: PrivateStatement, plan: ExecutionPlan, public: Mapping[int, Sequence[Row]]
) -> AnswerCache:
    if public or not statement.identity:
        return AnswerCache(statement, plan, public)
    cache = _caches[statement.identity] = _caches.get(statement.identity) or AnswerCache(
        statement, plan, public
    )
    return cache


def _enum_labels(
    releases: Sequence[Release], statement: PrivateStatement
) -> list[tuple[Name, tuple[str, ...]]]:
    """A stored key is a label, which the steward may since have renamed."""
    keys = (key.type for release in releases for key in release.keys or ())
    enums = {Name(each.enum_schema, each.name) for each in keys if each.enum_schema}
    columns = (
        (column for table in statement.policy.tables.values() for column in table.columns) if enums else ()
    )
    return sorted({(column.type, column.labels or ()) for column in columns if column.type in enums})
