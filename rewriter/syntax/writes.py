"""The statements by which analysts make and change tables and views of their own."""

from collections.abc import Iterable
from dataclasses import dataclass

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.syntax.tree import strings, unwrap, walk

_RELATIONS = (pb.OBJECT_TABLE, pb.OBJECT_VIEW, pb.OBJECT_INDEX)
_CONSTRAINTS = (pb.CONSTR_NULL, pb.CONSTR_NOTNULL, pb.CONSTR_PRIMARY, pb.CONSTR_UNIQUE)


@dataclass(frozen=True, slots=True)
class Write:
    """Whether the names are the analyst's own is for the stage to say."""

    targets: tuple[str, ...] = ()  # The existing relations that it changes, quoted.
    schema: str | None = None  # In which it makes something that lasts. Empty: the search path decides.
    is_of_schema: bool = False  # It makes or drops that schema itself.
    obstacle: str = ""  # What it has that pgveil does not support.


def write_in(tree: pb.Node) -> Write | None:
    """None for any other kind of statement."""
    match statement := unwrap(tree):
        case pb.CreateStmt():
            return _making(statement.relation, _table_obstacle(statement))
        case pb.ViewStmt():
            has_options = statement.options or statement.with_check_option != pb.NO_CHECK_OPTION
            return _making(statement.view, "a view with options" if has_options else "")
        case pb.CreateTableAsStmt(objtype=pb.OBJECT_MATVIEW):
            return Write(obstacle="a materialized view")
        case pb.CreateTableAsStmt() | pb.SelectStmt() if into := into_clause(statement):
            is_plain = not (into.options or into.access_method or into.table_space_name)
            return _making(into.rel, "" if is_plain else "a table with storage options")
        case pb.InsertStmt() | pb.UpdateStmt() | pb.DeleteStmt():
            return _changing([statement.relation])
        case pb.CopyStmt(is_from=True, is_program=False, filename=""):
            return _changing([statement.relation])
        case pb.TruncateStmt():
            return _changing(node.range_var for node in statement.relations)
        case pb.IndexStmt():
            return Write((quoted(statement.relation),), obstacle=_index_obstacle(statement))
        case pb.RenameStmt() if statement.rename_type in (*_RELATIONS, pb.OBJECT_COLUMN):
            return _changing([statement.relation])
        case pb.DropStmt(concurrent=False) if statement.remove_type in _RELATIONS:
            return Write(tuple(identifier(*strings(node.list.items)) for node in statement.objects))
        case pb.DropStmt(remove_type=pb.OBJECT_SCHEMA, objects=[name]):
            return Write(schema=name.string.sval, is_of_schema=True)
        case pb.CreateSchemaStmt() if not statement.schema_elts:
            return Write(schema=statement.schemaname or statement.authrole.rolename, is_of_schema=True)
    return None


def into_clause(statement: Message) -> pb.IntoClause | None:
    """Of a CREATE TABLE AS or a SELECT INTO."""
    if isinstance(statement, pb.CreateTableAsStmt):
        return statement.into
    if not isinstance(statement, pb.SelectStmt):
        return None
    if statement.op != pb.SETOP_NONE:
        return into_clause(statement.larg)
    return statement.into_clause if statement.HasField("into_clause") else None


def filling_query(tree: pb.Node) -> pb.Node | None:
    """The query whose rows a write puts into a table."""
    match statement := unwrap(tree):
        case pb.CreateTableAsStmt() if not statement.into.skip_data:
            query = statement.query
        case pb.InsertStmt():
            query = statement.select_stmt
        case _:
            query = tree
    return query if query.HasField("select_stmt") else None


def quoted(relation: pb.RangeVar) -> str:
    return identifier(*filter(None, (relation.schemaname, relation.relname)))


def is_temporary(relation: pb.RangeVar) -> bool:
    return relation.relpersistence == "t" or relation.schemaname.startswith("pg_temp")


def _making(relation: pb.RangeVar, obstacle: str) -> Write:
    return Write(schema=None if is_temporary(relation) else relation.schemaname, obstacle=obstacle)


def _changing(relations: Iterable[pb.RangeVar]) -> Write:
    return Write(tuple(map(quoted, relations)))


def _table_obstacle(table: pb.CreateStmt) -> str:
    if table.inh_relations or table.HasField("partspec") or table.HasField("of_typename"):
        return "a table with inheritance, partitions or a type"
    if table.options or table.access_method or table.tablespacename:
        return "a table with storage options"
    for part in walk(table):
        if isinstance(part, pb.Constraint) and part.contype not in _CONSTRAINTS:
            return "a default, a check, a generated column or a foreign key"
        if isinstance(part, pb.TableLikeClause) and part.options:
            return "LIKE with INCLUDING"
    return ""


def _index_obstacle(index: pb.IndexStmt) -> str:
    parts = (node.index_elem for node in (*index.index_params, *index.index_including_params))
    is_plain = index.access_method == "btree" and all(part.name and not part.opclass for part in parts)
    if index.concurrent or index.HasField("where_clause") or not is_plain:
        return "an index other than a plain one of columns"
    return ""
