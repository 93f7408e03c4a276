"""Refuse an answer that the stage would spoil, since its time zones or collations are not the source's.

The source computes a key, and the stage prints it, sorts it and evaluates the constants beside it. Each
takes its rules from its own machine. All that is compared here is public or noisy.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from cachetools import TTLCache

from pgveil.engine.source import Source
from pgveil.engine.stage_session import StageSession
from pgveil.engine.statement import PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.errors import Unsupported
from pgveil.model.policy import Name
from pgveil.model.release import Row
from pgveil.rewriter.constants import reads_clock
from pgveil.rewriter.outer.collated import Collated, Use, collated_text
from pgveil.rewriter.plan import Call, ColumnValue, Constant
from pgveil.rewriter.quoting import array_literal, identifier, literal
from pgveil.rewriter.render import printing
from pgveil.rewriter.row_filters import filters_in
from pgveil.rewriter.safety.zones import UTC_NAMES
from pgveil.rewriter.trees import nodes
from pgveil.rewriter.types import STRINGS

_REMEMBERED_SECONDS = 600  # Either machine can be upgraded while we run.
_MOST_CHANGES = 1000
_ZONED = ("timestamptz", "_timestamptz", "tstzrange")
_WORD = re.compile(r"[a-z][\w/+-]*")
_THIS_DATABASE = "(SELECT oid FROM pg_database WHERE datname = current_database())"
_BYTEWISE = ("C", "POSIX")
# Versions alone do not tell: some systems have none.
_SAMPLE = [
    b"a",
    b"A",
    b"b",
    b"B",
    b"a b",
    b"ab",
    b"a-c",
    b"a_a",
    b"aa",
    b"ch",
    b"d",
    b"i",
    b"I",
    b"2",
    b"10",
    b"_",
]

# When a zone's offset changes, to the quarter hour, and what to. From 1970 to 2060: before that, builds of
# the same data differ.
_CHANGES = """
SELECT 0::int8 AS c0, {first} AS c1 WHERE {listed}
UNION ALL
SELECT (SELECT min(moment) FROM generate_series(day, day + 86400, 900) moment WHERE {moment} <> {day}),
       {next_day}
FROM generate_series(0, 2840140800, 86400) day WHERE CASE WHEN {listed} THEN {day} <> {next_day} END
"""

_zones_differ_from: TTLCache[str, int | None] = TTLCache(2000, _REMEMBERED_SECONDS)
_collations_differ: TTLCache[Name | None, bool] = TTLCache(2000, _REMEMBERED_SECONDS)


class Locales:
    def __init__(self, statement: PrivateStatement, source: Source, stage: StageSession) -> None:
        self._statement, self._source, self._stage = statement, source, stage

    async def check_zones(self) -> None:
        """Before the charge."""
        for zone in self._zones():
            since = _zones_differ_from.get(zone, -1)
            if since == -1:
                ours, theirs = await self._ask_both(_changes(zone), 2)
                differences = set(map(tuple, ours)) ^ set(map(tuple, theirs))
                since = _zones_differ_from[zone] = min((int(at or 0) for at, _ in differences), default=None)
            if since is not None and await in_turn(self._statement.analyst, self._has_zoned_values):
                raise Unsupported(
                    f'pgveil\'s machine and the source have different rules for time zone "{zone}", '
                    f"from {datetime.fromtimestamp(since, UTC):%Y-%m-%d}",
                    hint="Use another zone, such as UTC, or have both machines' time zone data updated.",
                )

    async def check_collations(self, rows: Mapping[int, Sequence[Row]]) -> None:
        """Versions of a collation agree on most text, so it is this answer's own text that decides."""
        statement = self._statement
        types = [
            kind for each in statement.query.inputs.values() for kind in each.types if kind.name in STRINGS
        ]
        names_one = bool(types) and "collate" in statement.text.lower()
        if not (
            names_one or any([await self._may_differ(each) for each in {kind.collation for kind in types}])
        ):
            return
        query = statement.query
        for each in await in_turn(statement.analyst, collated_text, query.inputs, query.outer):
            if await self._may_differ(each.collation):
                ours, theirs = await self._ask_both(await in_turn(statement.analyst, _outcome, each, rows), 1)
                if ours != theirs:
                    raise Unsupported(
                        f"pgveil's machine {each.use.value} this answer's text differently from the source",
                        hint='Add COLLATE "C", or do that step in the client. The charge stays.',
                    )

    def _zones(self) -> list[str]:
        """The session's, and any that the statement may name."""
        statement, database = self._statement, self._source.database
        typed = f"{statement.text} {self._stage.parameters.decode('ascii', 'replace')}".lower()
        zones = {statement.timezone.lower(), *_WORD.findall(typed)}
        default = database.settings["TimeZone"]
        if default not in UTC_NAMES and filters_in(statement.query.inputs.values()):
            zones.add(default.lower())
        return sorted(zones.intersection(database.time_zones) - {name.lower() for name in UTC_NAMES})

    def _has_zoned_values(self) -> bool:
        inputs = self._statement.query.inputs.values()
        types = [kind for each in inputs for kind in each.types]
        for node in nodes(tuple(each.origin for each in inputs)):
            # A constant's own type does not tell what it was computed from.
            if isinstance(node, Constant) and (reads_clock(node) or "time" in node.sql.lower()):
                return True
            if isinstance(node, Call | ColumnValue | Constant):
                types.append(node.type)
        return any(kind.name in _ZONED for kind in types)

    async def _may_differ(self, collation: Name | None) -> bool:
        if collation and collation.name in _BYTEWISE:
            return False
        if (differs := _collations_differ.get(collation)) is None:
            ours, theirs = await self._ask_both(_behaviour(collation), 2)
            differs = _collations_differ[collation] = ours != theirs
        return differs

    async def _ask_both(self, query: str, columns: int) -> tuple[list[Row], list[Row]]:
        """The rows of the stage and of the source."""
        ours = await self._stage.evaluate(query, columns, _MOST_CHANGES)
        statement = self._statement
        lent = self._source.readers.lend(statement.analyst, "UTC", statement.policy.version, _reads_no_table)
        async with lent as reader:
            theirs = await reader.read_public(printing(query, columns, _MOST_CHANGES))
        return [list(row) for row in ours], [list(row) for row in theirs]


async def _reads_no_table() -> None:
    """So no change of policy matters."""


def _changes(zone: str) -> str:
    """No rows on a server that lacks the zone."""
    # Read from the list, so that planning does not fail on a name that is missing.
    name = f'(SELECT min(name) FROM pg_timezone_names WHERE lower(name COLLATE "C") = {literal(zone)})'

    def offset(seconds: str) -> str:
        return f"date_part('epoch', timezone(zone.name, to_timestamp({seconds}))) - ({seconds})"

    changes = _CHANGES.format(
        listed="zone.name IS NOT NULL",
        first=offset("0"),
        moment=offset("moment"),
        day=offset("day"),
        next_day=offset("day + 86400"),
    )
    return f"SELECT c0, c1::int FROM (SELECT {name} AS name OFFSET 0) zone, LATERAL ({changes}) changes"


def _behaviour(collation: Name | None) -> str:
    version = (
        f"pg_collation_actual_version(to_regcollation({literal(identifier(*collation))}))"
        if collation
        else f"pg_database_collation_actual_version({_THIS_DATABASE})"
    )
    collate = _collate(collation)
    ordered = f"string_agg(upper(word{collate}) || word, ',' ORDER BY word{collate})"
    return f"SELECT {version} AS c0, {ordered} AS c1 FROM unnest({array_literal(_SAMPLE)}::text[]) word"


def _outcome(collated: Collated, rows: Mapping[int, Sequence[Row]]) -> str:
    """A query for a digest of what the collation makes of the text."""
    stored = {row[column.position] for column in collated.columns for row in rows.get(column.input, ())}
    words = f"{array_literal(stored)}::text[] || {_array(collated.constants)}"
    word = f"word{_collate(collated.collation)}"
    outcome = (
        f"string_agg(word, ',' ORDER BY {word})"
        if collated.use is Use.ORDER
        else f"string_agg(upper({word}) || lower({word}) || initcap({word}), ',' ORDER BY word COLLATE \"C\")"
    )
    digest = f"encode(sha256(convert_to({outcome}, getdatabaseencoding())), 'hex')"
    return f"SELECT {digest} AS c0 FROM unnest({words}) word"


def _array(words: Iterable[str]) -> str:
    return f"ARRAY[{', '.join(map(literal, words))}]::text[]"


def _collate(collation: Name | None) -> str:
    return f" COLLATE {identifier(*collation)}" if collation else ""
