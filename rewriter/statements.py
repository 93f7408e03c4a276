"""Split a client's text into statements, and allow them by kind."""

from dataclasses import dataclass
from functools import lru_cache

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Forbidden
from pgveil.rewriter.syntax import parse, unwrap, walk

_ALLOWED = (
    *(
        pb.SelectStmt,
        pb.ExplainStmt,
        pb.CopyStmt,
        pb.VariableSetStmt,
        pb.VariableShowStmt,
        pb.TransactionStmt,
    ),
    *(pb.DeclareCursorStmt, pb.FetchStmt, pb.ClosePortalStmt, pb.DiscardStmt, pb.UnlistenStmt),
    *(pb.PrepareStmt, pb.ExecuteStmt, pb.DeallocateStmt),
)
_LONGEST_REMEMBERED = 4000


@dataclass(frozen=True, slots=True)
class Statement:
    text: str
    offset: int  # In characters, from the start of what the client sent.
    tree: pb.Node  # Shared: never change it.
    relations: frozenset[str]  # Bare names, of tables and of CTEs alike.
    writes: bool

    def check_allowed(self) -> None:
        if self.writes:
            raise Forbidden(
                "pgveil is read-only: this statement would write, lock or define something",
                hint="Ask with SELECT. Changes go to the database itself, through its steward.",
            )

    @property
    def reads_now(self) -> bool:
        """PREPARE names tables without reading them."""
        return not self.tree.HasField("prepare_stmt")

    @property
    def controls_transaction(self) -> bool:
        return isinstance(unwrap(self.tree), pb.TransactionStmt)

    @property
    def assignment(self) -> tuple[str, str] | None:
        """The name and the value in a SET."""
        setting = self.tree.variable_set_stmt
        if setting.kind != pb.VAR_SET_VALUE or not setting.args:
            return None
        value = setting.args[0].a_const
        return setting.name.lower(), value.sval.sval or value.fval.fval or str(value.ival.ival)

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
    return _split_remembered(sql) if len(sql) <= _LONGEST_REMEMBERED else _split(sql)


def _split(sql: str) -> tuple[Statement, ...]:
    statements, encoded = [], sql.encode()
    offset = counted = 0
    for raw in parse(sql):
        start, end = raw.stmt_location, raw.stmt_location + raw.stmt_len if raw.stmt_len else None
        offset, counted = offset + len(encoded[counted:start].decode()), start
        messages = list(walk(raw.stmt))
        relations = frozenset(message.relname for message in messages if isinstance(message, pb.RangeVar))
        writes = any(map(_writes, messages))
        statements.append(Statement(encoded[start:end].decode(), offset, raw.stmt, relations, writes))
    return tuple(statements)


_split_remembered = lru_cache(maxsize=512)(_split)


def _writes(message: object) -> bool:
    if isinstance(message, pb.CopyStmt):
        return message.is_from or message.is_program or bool(message.filename)
    if type(message).__name__.endswith("Stmt"):
        return not isinstance(message, _ALLOWED)
    return isinstance(message, pb.IntoClause | pb.LockingClause)
