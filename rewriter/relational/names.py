"""What a name in FROM stands for: a declared table, or a query that a CTE or a view defines."""

from collections.abc import Mapping
from dataclasses import dataclass

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.model.policy import Table
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.relational.scanner import check_usable
from pgveil.rewriter.syntax.tree import clone, parse_one, strings, walk


@dataclass(frozen=True, slots=True)
class Definition:
    select: pb.SelectStmt  # As written. Never change it.
    ctes: "Ctes"  # Those in scope where it was written.
    columns: tuple[str, ...] = ()
    on_stage: bool = False  # The outer query can refer to it by name.


# None: a recursive one, which only the stage can run.
Ctes = Mapping[str, Definition | None]


def with_ctes(select: pb.SelectStmt, around: Ctes, *, on_stage: bool = False) -> Ctes:
    ctes = dict(around)
    for cte in (node.common_table_expr for node in select.with_clause.ctes):
        definition = Definition(
            clone(cte.ctequery.select_stmt), dict(ctes), strings(cte.aliascolnames), on_stage
        )
        ctes[cte.ctename] = None if select.with_clause.recursive else definition
    return ctes


def look_up(item: pb.Node, ctes: Ctes, context: Context) -> Table | Definition | None:
    """None: it is no name, or only the stage knows it."""
    reference = item.range_var
    if not reference.schemaname and reference.relname in ctes:
        return ctes[reference.relname]
    table = context.table(reference)
    if table:
        check_usable(table)
    if (
        table and table.definition and table.name not in context.catalog.tables
    ):  # The analyst's hides nothing.
        return Definition(
            parse_one(table.definition).select_stmt, {}, tuple(each.name for each in table.columns)
        )
    return Definition(_view(table, context), {}) if table and table.definition else table


def _view(view: Table, context: Context) -> pb.SelectStmt:
    columns = ", ".join(identifier(column.name) for column in view.columns)
    query = parse_one(f"SELECT {columns} FROM ({view.definition}) AS view")
    for reference in (each for each in walk(query) if isinstance(each, pb.RangeVar)):
        # Such a list counts hidden columns too.
        if (table := context.table(reference)) and len(reference.alias.colnames) not in (
            0,
            len(table.columns),
        ):
            raise Unsupported(
                f'view "{view.name.name}" renames the columns of a table that has hidden ones',
                hint="Ask the steward to define it without a list of column aliases.",
            )
    return query.select_stmt
