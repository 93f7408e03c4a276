"""How an entry of the allow-list is written."""

from pgveil.rewriter.function import Form, Function, Guard
from pgveil.rewriter.scalar.guards import when

COMPARISONS = ("=", "<>", "<", "<=", ">", ">=")

SAFE = ""
CONSTANTS_ONLY = None
BY_FORMAT = "{0} guarded as formats.py says for {1}"  # It is no SQL, so it cannot run unguarded.


def define(
    name: str | Form,
    parameters: str,
    result: str,
    total: str | None = SAFE,
    *,
    only_if: str = "",
    sql: str = "",
    fixed: tuple[int, ...] = (),
    longest: int | None = None,
    guard: Guard = Guard.CONDITION,
) -> Function:
    """`total` is a template that replaces the call; `only_if` is a condition to put around it."""
    kinds = tuple(parameters.split())
    if not sql and name[0].isalpha():
        sql = f"pg_catalog.{name}({', '.join(f'{{{at}}}' for at in range(len(kinds)))})"
    sql = sql or (f"{{0}} {name} {{1}}" if len(kinds) == 2 else f"{name} {{0}}")
    if total == SAFE and not only_if:
        guard = Guard.NONE
    if total == SAFE:
        total = when(only_if, sql) if only_if else sql
    return Function(name, kinds, result, sql, total, fixed, longest, guard)
