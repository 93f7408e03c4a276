"""SQL for a release that is read in parts, each of which has other people. See docs/guarantee.md.

Each part gives its `bins`, packed into one row. The merging SQL takes those as parameters, and goes on as
the whole statement would.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pgveil.model.policy import Name, Table
from pgveil.model.release import Row
from pgveil.rewriter.bounded.per_person import nested, select
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.plan import ColumnValue, Filter, Release, Scan, written
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.trees import nodes
from pgveil.rewriter.types import BOOL

# By type, the function of its default operator class. Equal values hash alike, and alike on every server.
HASHES = {
    "int2": "hashint2extended",
    "int4": "hashint4extended",
    "int8": "hashint8extended",
    "numeric": "hash_numeric_extended",
    "text": "hashtextextended",
    "varchar": "hashtextextended",
    "bpchar": "hashbpcharextended",
    "uuid": "uuid_hash_extended",
}
# PostgreSQL's own, from compute_partition_hash_value. Stored data depends on them, so they cannot change.
_PARTITION_SEED, _PARTITION_ADDEND = 0x7A5B22367996DCFD, 0x49A0F4DD15E5A8E3
_TIMESTAMPTZ = Name("pg_catalog", "timestamptz")


class BinsColumn(NamedTuple):
    name: str
    type: Name


class Partition(NamedTuple):
    table: Name  # As its shard names it.
    test: str  # Whether a row belongs in it, as SQL on that table's columns.


class PartSql(NamedTuple):
    """The statement of one part, up to `bins`."""

    steps: str
    up_front: tuple[str, ...]

    def unpacked(self) -> str:
        """It is only described, to learn the columns."""
        return f"{self.steps}\nSELECT * FROM bins"

    def packed(self, columns: Sequence[BinsColumn], most_bytes: int) -> str:
        """One row, with each column as the text of an array. No row if that would take too many bytes."""
        # Conditions that read no row are tested first, and these run each public CTE to its end.
        forced = " AND ".join(f"(SELECT count(*) FROM {name}) >= 0" for name in self.up_front)
        size = f"COALESCE(sum(octet_length(bins::text) + {len('NULL') * len(columns)}), 0)"
        room = select([f"{size} <= {most_bytes} AS fits"], f"FROM bins WHERE {forced or 'true'}")
        arrays = [
            f"convert_to(array_agg({_in_utc(each.name, each)})::text, getdatabaseencoding())"
            for each in columns
        ]
        packed = select(arrays, "FROM bins WHERE (TABLE room) HAVING (TABLE room)")
        return f"{self.steps}, room AS MATERIALIZED {nested(room)}\n{packed}"


def merging_sql(query: BoundedQuery, columns: Sequence[BinsColumn]) -> str:
    """It gives what `query.sql` would. Each parameter lists what the parts gave for one column."""
    unpacked = []
    for column in columns:
        sent_as = "timestamp" if column.type == _TIMESTAMPTZ else identifier(*column.type)
        value = f"unnest(convert_from({column.name}, getdatabaseencoding())::{sent_as}[])"
        unpacked.append(f"{_in_utc(value, column)} AS {column.name}")
    parameters = ", ".join(f"${at + 1}::bytea[]" for at in range(len(columns)))
    names = ", ".join(column.name for column in columns)
    return query.sql_from_bins(select(unpacked, f"FROM unnest({parameters}) parts({names})"))


def workers_sql(query: BoundedQuery, slices: Sequence[PartSql], columns: Sequence[BinsColumn]) -> str:
    """It gives what `query.sql` would, in one statement. Requires: the slices compute nothing up front."""
    types = ", ".join(f"{each.name} {identifier(*each.type)}" for each in columns)
    calls = (
        f"SELECT * FROM pgveil._in_worker({literal(each.unpacked())}) AS part ({types})" for each in slices
    )
    return query.sql_from_bins("\nUNION ALL\n".join(calls))


def _in_utc(value: str, column: BinsColumn) -> str:
    """There and back. A session's zone can have an offset that PostgreSQL prints but cannot read."""
    return f"timezone('UTC', {value})" if column.type == _TIMESTAMPTZ else value


def has_only_bins(query: BoundedQuery) -> bool:
    """Whether nothing after `bins` reads a person's rows, as distinct values and quantiles do."""
    return not any(total.keeps_values for total in query.contributions)


def can_slice(query: BoundedQuery) -> bool:
    """A person who is named by their row's place cannot be, since that can differ between snapshots."""
    return has_only_bins(query) and query.hardened.person.type.kind in HASHES


def slice_sql(
    query: BoundedQuery, inputs: Mapping[int, Sequence[Row]], number: int, slices: int, seed: int = 0
) -> PartSql:
    """Requires: `can_slice`. Ensures: each person is in just one of the slices."""
    whole = query.hardened
    # The planner expects a third of the rows from this test, and would expect almost none from an equality.
    test = f"(({HASHES[whole.person.type.kind]}({{0}}, {seed}) & {2**31 - 1}) + {number}) % {slices} < 1"
    part = replace(whole, rows=Filter(whole.rows, written("slice", test, (whole.person,), BOOL)))
    return _part_sql(query, part, Renderer(query.values, guarded=True, inputs=inputs))


def shard_sql(
    query: BoundedQuery, inputs: Mapping[int, Sequence[Row]], partitions: Mapping[Name, Sequence[Partition]]
) -> PartSql:
    """Requires: `has_only_bins`, and that the partitions of every table hold the same people.

    Ensures: it reads no row that fails its partition's test, and no column that the plan does not.
    """
    stand_ins = {}
    for table, columns in columns_read(query.hardened).items():
        names = [identifier(name) for name in columns]
        # The planner expects nearly all rows from a test in this form.
        selects = (
            select(names, f"FROM {identifier(*each.table)} WHERE ({each.test})::int <> 0")
            for each in partitions[table]
        )
        stand_ins[table] = nested("\nUNION ALL\n".join(selects))
    render = Renderer(query.values, guarded=True, inputs=inputs, stand_ins=stand_ins)
    return _part_sql(query, query.hardened, render)


def _part_sql(query: BoundedQuery, part: Release, render: Renderer) -> PartSql:
    steps = query.steps_to_bins(part, render)
    return PartSql(f"WITH {', '.join([*render.ctes(), *steps])}", tuple(render.up_front.values()))


def columns_read(release: Release) -> dict[Name, list[str]]:
    """Every table that it scans, with the columns that it names."""
    everything = list(nodes(release))
    scans = {node for node in everything if isinstance(node, Scan)}
    named = {(node.scan, node.name) for node in everything if isinstance(node, ColumnValue)}
    found: dict[Name, set[str]] = {scan.table: set() for scan in scans}
    for scan in scans:
        found[scan.table].update(name for number, name in named if number == scan.number)
    return {table: sorted(found[table]) for table in sorted(found)}


def are_of_one_people(tables: Collection[Table]) -> bool:
    people = {table.ownership.people if table.ownership else None for table in tables}
    return len(people) == 1 and None not in people


def holds_the_owner(table: Table, column: str) -> bool:
    """Whether a row's value in this column is its owner's id, if it has an owner."""
    ownership = table.ownership
    if ownership is None or ownership.details:
        return False
    for link in ownership.path:
        if column not in link.columns or link.operator_schemas[link.columns.index(column)] != "pg_catalog":
            return False
        column = link.referenced[link.columns.index(column)]
    return column == ownership.person


def hash_partition_test(column: str, kind: str, modulus: int, remainder: int) -> str:
    """As satisfies_hash_partition, which only the server with the partitioned table can run."""
    hashed = f"{HASHES[kind]}({identifier(column)}, {_PARTITION_SEED})"
    # PostgreSQL adds a constant, and takes the remainder of the sum as an unsigned number.
    wrapped, unwrapped = ((_PARTITION_ADDEND + carry) % modulus + modulus for carry in (2**64, 0))
    addend = f"CASE WHEN {hashed} < {-_PARTITION_ADDEND} THEN {wrapped} ELSE {unwrapped} END"
    return (
        f"({hashed} % {modulus} + {unwrapped if wrapped == unwrapped else addend}) % {modulus} = {remainder}"
    )
