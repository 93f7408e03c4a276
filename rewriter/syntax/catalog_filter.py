"""Give each analyst their own catalog: without the others' tables, and with the sizes that they were told.

PostgreSQL has no row security for its catalog, so this goes into the statement's text. It is no security
boundary: privileges on the stage protect rows and definitions, and nothing protects a name.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from postgast import pg_query_pb2 as pb

from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.syntax.tree import scan, strings, walk

# Each catalog's column that has the OID of a schema, a relation or a type.
FILTERED = {
    "pg_namespace": "oid",
    "pg_class": "oid",
    "pg_type": "oid",
    "pg_attribute": "attrelid",
    "pg_constraint": "conrelid",
    "pg_index": "indrelid",
    "pg_policy": "polrelid",
    "pg_rewrite": "ev_class",
    "pg_trigger": "tgrelid",
}


class _Edit(NamedTuple):
    start: int  # In bytes.
    end: int
    text: str


def filtered(text: str, tree: pb.Node, start: int) -> str:
    """`start` is where the text began, in bytes, in what the tree was parsed from."""
    messages = list(walk(tree))
    if any(isinstance(each, pb.CommonTableExpr) and each.ctename in FILTERED for each in messages):
        return text
    tokens = [each for each in scan(text) if each.token not in (pb.SQL_COMMENT, pb.C_COMMENT)]
    places = {token.start + start: place for place, token in enumerate(tokens)}
    edits = list[_Edit]()
    for select in (each for each in messages if isinstance(each, pb.SelectStmt)):
        for item in select.from_clause:
            for table in _catalogs(item):
                place = places[table.location]
                if tokens[place - 1].token == pb.TABLE:  # `TABLE pg_class` has no FROM to add to.
                    edits.append(_Edit(tokens[place - 1].start, tokens[place - 1].end, "SELECT * FROM "))
                edits += _filter(table, tokens[place:], is_joined=item.HasField("join_expr"))
                for column in _sizes(select, table):
                    first = places[column.location]
                    last = first + 2 * (len(column.fields) - 1)
                    size = "pgveil.reltuples({0}.oid, {0}.reltuples)".format(identifier(_called(table)))
                    edits.append(_Edit(tokens[first].start, tokens[last].end, size))
    sql = text.encode()
    for edit in sorted(edits, reverse=True):
        sql = sql[: edit.start] + edit.text.encode() + sql[edit.end :]
    return sql.decode()


def _catalogs(item: pb.Node) -> Iterator[pb.RangeVar]:
    if item.HasField("join_expr"):
        yield from _catalogs(item.join_expr.larg)
        yield from _catalogs(item.join_expr.rarg)
    table = item.range_var
    is_plain = table.inh and not table.alias.colnames
    if is_plain and table.relname in FILTERED and table.schemaname in ("", "pg_catalog"):
        yield table


def _called(table: pb.RangeVar) -> str:
    return str(table.alias.aliasname or table.relname)


def _sizes(select: pb.SelectStmt, table: pb.RangeVar) -> Iterator[pb.ColumnRef]:
    """Where a plain query of pg_class reads reltuples."""
    is_plain = not (select.group_clause or select.distinct_clause)
    if (
        table.relname != "pg_class"
        or not is_plain
        or any(item.join_expr.HasField("alias") for item in select.from_clause)
    ):
        return
    for clause in (*select.target_list, select.where_clause):
        for each in walk(clause, stop_at=pb.SelectStmt):
            if isinstance(each, pb.ColumnRef) and strings(each.fields) in (
                ("reltuples",),
                (_called(table), "reltuples"),
            ):
                yield each


def _filter(table: pb.RangeVar, tokens: Sequence[pb.ScanToken], *, is_joined: bool) -> list[_Edit]:
    """A join to no columns. A subquery in the table's place would lack its system columns and its key."""
    last = 2 * (bool(table.catalogname) + bool(table.schemaname))
    if tokens[last + 1 :] and tokens[last + 1].token == ord("*"):
        last += 1
    if table.HasField("alias"):
        last += 2 if tokens[last + 1].token == pb.AS else 1
    start, end = tokens[0].start, tokens[last].end
    column = identifier(_called(table), FILTERED[table.relname])
    test, alias = f"{column} NOT IN (SELECT pgveil.others_objects())", identifier(f"pgveil {start}")
    if is_joined:
        return [_Edit(start, start, "("), _Edit(end, end, f" JOIN (SELECT) {alias} ON {test})")]
    return [_Edit(end, end, f", LATERAL (SELECT WHERE {test}) {alias} ")]
