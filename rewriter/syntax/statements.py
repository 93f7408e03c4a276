"""Split a client's text into statements, and allow them by kind."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Forbidden, Unsupported
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.syntax.catalog_filter import FILTERED, filtered
from pgveil.rewriter.syntax.profiles import profile_calls
from pgveil.rewriter.syntax.references import table_references
from pgveil.rewriter.syntax.tree import (
    children,
    clone,
    deparse,
    output_name,
    parse,
    parse_one,
    scan,
    unwrap,
    walk,
)
from pgveil.rewriter.syntax.writes import Write, filling_query, into_clause, write_in

_QUERIES = (pb.SelectStmt, pb.ExplainStmt, pb.CopyStmt)
_SESSION = (pb.VariableSetStmt, pb.VariableShowStmt, pb.TransactionStmt, pb.DiscardStmt, pb.UnlistenStmt)
_CURSORS = (pb.DeclareCursorStmt, pb.FetchStmt, pb.ClosePortalStmt)
_ALLOWED = (*_QUERIES, *_SESSION, *_CURSORS, pb.PrepareStmt, pb.ExecuteStmt, pb.DeallocateStmt)
_ACCESS_SHARE = 1  # The lock that a SELECT takes too. pg_dump asks for it.


class Control(Enum):
    """What a statement does to a transaction block."""

    BEGINS = auto()
    ENDS = auto()
    WITHIN = auto()  # It needs one, and leaves one.


@dataclass(frozen=True, slots=True)
class Statement:
    text: str
    offset: int  # In characters, from the start of what the client sent.
    tree: pb.Node  # Shared: never change it.
    relations: frozenset[str]  # Bare names, of tables and of CTEs alike.
    reads: frozenset[str]  # Those of the tables and views that its query reads.
    write: Write | None  # To tables and views of the analyst's own.
    is_forbidden: bool
    for_stage: str | None = None  # What the stage gets in its place, if it reads the catalog.

    def check_allowed(self) -> None:
        if self.is_forbidden:
            raise Forbidden(
                "pgveil is read-only: this statement would write, lock or define something",
                hint="Ask with SELECT. You can also make, fill, rename and drop your own tables and views.",
            )
        if self.write and self.write.obstacle:
            raise Unsupported(
                f"{self.write.obstacle} is not supported",
                hint="Use a plain view or table, with NOT NULL, PRIMARY KEY and UNIQUE if you need them.",
            )

    @property
    def is_query(self) -> bool:
        return self.tree.HasField("select_stmt") and not self.write

    @property
    def bound_counts(self) -> list[int]:
        """The parameters that are the whole of a query's LIMIT and of its OFFSET, in that order."""
        has_limit = self.tree.select_stmt.HasField("limit_count")
        return [node.param_ref.number for node in _counts(self.tree)] if has_limit else []

    def with_counts(self, values: Mapping[int, int]) -> "Statement":
        """With these numbers in place of such parameters."""
        for node in _counts(tree := clone(self.tree)):
            if (value := values.get(node.param_ref.number)) is not None:
                node.CopyFrom(pb.Node(a_const=pb.A_Const(ival=pb.Integer(ival=value))))
        return split(deparse(tree))[0]

    @property
    def executes(self) -> str:
        """The name in an EXECUTE, or nothing."""
        return str(self.tree.execute_stmt.name)

    def written_out(self, prepared: str, types: Sequence[str]) -> "Statement | None":
        """For an EXECUTE, the query that it runs, with its arguments in place. None if they do not fit."""
        (definition,) = (each.tree for each in split(prepared))
        query = clone(definition.prepare_stmt.query if definition.HasField("prepare_stmt") else definition)
        arguments = self.tree.execute_stmt.params
        if len(arguments) != len(types) or not query.HasField("select_stmt"):
            return None
        for target in walk(query):  # Or a cast would name the column.
            if isinstance(target, pb.ResTarget) and any(_parameters(target.val)):
                target.name = output_name(target)
        for node in list(_parameters(query)):
            at = node.param_ref.number - 1
            node.CopyFrom(parse_one(f"SELECT NULL::{types[at]}").select_stmt.target_list[0].res_target.val)
            node.type_cast.arg.CopyFrom(arguments[at])
        return split(deparse(query))[0]

    def frame(self) -> tuple[str, str]:
        """For a DECLARE or a COPY, the text to put before and after a query in place of its own.

        It is cut from the client's text: the deparser drops some of COPY's options and crashes on others.
        """
        text, tokens = self.text.encode(), list(_outermost_tokens(self.text))
        if self.tree.HasField("declare_cursor_stmt"):
            end = next(token.end for token in tokens if token.token == pb.FOR)
            return f"{text[:end].decode()} ", ""
        start = next(token.start for token in tokens if token.token == pb.TO)
        binary = "\nBINARY" if tokens[1].token == pb.BINARY else ""  # As in COPY BINARY name TO STDOUT.
        return "COPY (", f") {text[start:].decode()}{binary}"

    def rehearsal(self, names: Sequence[str]) -> list[str]:
        """Statements without effect, which fail if the DECLARE or COPY around these columns would."""
        match unwrap(self.tree):
            case pb.DeclareCursorStmt(portalname=name):
                return ["SELECT".join(self.frame()), f"CLOSE {identifier(name)}"]
            case pb.CopyStmt():
                columns = ", ".join(f"NULL AS {identifier(name)}" for name in names)
                return [f"SELECT {columns} WHERE false".join(self.frame())]
        return []

    @property
    def control(self) -> Control | None:
        match unwrap(self.tree):
            case pb.TransactionStmt(kind=pb.TRANS_STMT_BEGIN | pb.TRANS_STMT_START):
                return Control.BEGINS
            case pb.TransactionStmt(kind=pb.TRANS_STMT_COMMIT | pb.TRANS_STMT_ROLLBACK, chain=False):
                return Control.ENDS
            case pb.TransactionStmt():
                return Control.WITHIN
        return None

    @property
    def fetches(self) -> str:
        """The cursor in a FETCH, or nothing."""
        return str(self.tree.fetch_stmt.portalname)

    @property
    def cursor(self) -> str:
        """The one that it declares, fetches from or closes, or nothing."""
        tree = self.tree
        return self.fetches or str(tree.declare_cursor_stmt.portalname or tree.close_portal_stmt.portalname)

    @property
    def assignment(self) -> tuple[str, str] | None:
        """The name and the value in a SET."""
        setting = self.tree.variable_set_stmt
        if setting.kind != pb.VAR_SET_VALUE or not setting.args:
            return None
        value = setting.args[0].a_const
        text = value.sval.sval if value.HasField("sval") else value.fval.fval or str(value.ival.ival)
        return setting.name.lower(), text

    def forgets(self, prepared: str) -> bool:
        """Whether running this drops or redefines the prepared statement of that name."""
        match unwrap(self.tree):
            case pb.DeallocateStmt(isall=True) | pb.DiscardStmt(target=pb.DISCARD_ALL):
                return prepared != ""
            case pb.DeallocateStmt(name=name) | pb.PrepareStmt(name=name):
                return str(name) == prepared
        return False

    @property
    def manages_prepared(self) -> bool:
        return self.tree.WhichOneof("node") in ("deallocate_stmt", "discard_stmt", "prepare_stmt")


def split(sql: str) -> tuple[Statement, ...]:
    statements, encoded = [], sql.encode()
    offset = counted = 0
    for raw in parse(sql):
        start, end = raw.stmt_location, raw.stmt_location + raw.stmt_len if raw.stmt_len else None
        offset, counted = offset + len(encoded[counted:start].decode()), start
        messages = list(walk(raw.stmt))
        relations = frozenset(message.relname for message in messages if isinstance(message, pb.RangeVar))
        write, text = write_in(raw.stmt), encoded[start:end].decode()
        reads = _reads(raw.stmt, write) if relations else relations
        if any(isinstance(message, pb.RangeFunction) for message in messages):
            profiled = {call.table.relname for call in profile_calls(raw.stmt)}
            relations |= profiled
            reads |= profiled if _runs_a_query(raw.stmt, write) else set()
        statement = Statement(text, offset, raw.stmt, relations, reads, write, _is_forbidden(messages, write))
        if not reads.isdisjoint(FILTERED) and not statement.is_forbidden:
            statement = replace(statement, for_stage=filtered(text, raw.stmt, start))
        statements.append(statement)
    return tuple(statements)


def _runs_a_query(tree: pb.Node, write: Write | None) -> bool:
    """PREPARE, LOCK and CREATE VIEW name tables without reading them."""
    if write:
        return filling_query(tree) is not None
    return tree.WhichOneof("node") not in ("prepare_stmt", "lock_stmt")


def _reads(tree: pb.Node, write: Write | None) -> frozenset[str]:
    if not _runs_a_query(tree, write):
        return frozenset()
    parts = [tree.insert_stmt.with_clause, filling_query(tree) or tree] if write else [tree]
    references = (each for part in parts for each in table_references(part))
    return frozenset(each.relname for each in references if each.schemaname != "information_schema")


def _counts(tree: pb.Node) -> Iterator[pb.Node]:
    for node in (tree.select_stmt.limit_count, tree.select_stmt.limit_offset):
        inner = node.type_cast.arg if node.HasField("type_cast") else node
        if inner.HasField("param_ref"):
            yield inner


def _is_forbidden(messages: Sequence[Message], write: Write | None) -> bool:
    """A write must be the statement itself, which comes first, and not a part of another."""
    if write is None:
        return any(map(_writes, messages))
    into = into_clause(messages[0])
    return any(_writes(each) for each in messages[1:] if each is not into)


def without_passwords(sql: str) -> str:
    """For a log. The text need not be valid SQL, so all that follows the word is dropped."""
    return re.sub(r"(?is)(password).+", r"\1 ...", sql, count=1)


def _outermost_tokens(sql: str) -> Iterator[pb.ScanToken]:
    depth = 0
    for token in scan(sql):
        depth += (token.token == ord("(")) - (token.token == ord(")"))
        if not depth and token.token not in (pb.SQL_COMMENT, pb.C_COMMENT):
            yield token


def _parameters(message: Message) -> Iterator[pb.Node]:
    if isinstance(message, pb.Node) and message.HasField("param_ref"):
        yield message
    for child in children(message):
        yield from _parameters(child)


def _writes(message: object) -> bool:
    if isinstance(message, pb.CopyStmt):
        return message.is_from or message.is_program or bool(message.filename)
    if isinstance(message, pb.LockStmt):
        return bool(message.mode != _ACCESS_SHARE)
    if type(message).__name__.endswith("Stmt"):
        return not isinstance(message, _ALLOWED)
    return isinstance(message, pb.IntoClause | pb.LockingClause)
