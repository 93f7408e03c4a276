"""A plan's constants, which the stage evaluates, and the checks on their values that come before the charge."""

from collections.abc import Iterable, Iterator

from pgveil.model.errors import ClientError, TooLarge
from pgveil.rewriter.functions import PATTERN_MATCHES
from pgveil.rewriter.plan import Call, Constant, Expr, Origin, Values, expressions, subexpressions
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.types import MOMENTS

MAX_FIXED_BYTES = 1000

_SAMPLES = {**dict.fromkeys(MOMENTS, "2000-01-01"), "time": "00:00"}


def _nodes(origins: Iterable[Origin]) -> Iterator[Expr]:
    return (node for origin in origins for expr in expressions(origin) for node in subexpressions(expr))


def constants(origins: Iterable[Origin]) -> list[Constant]:
    return list(dict.fromkeys(node for node in _nodes(origins) if isinstance(node, Constant)))


def trials(origins: Iterable[Origin], values: Values) -> str | None:
    """SQL for the source that reads no table, and fails if a unit, format or time zone is wrong there.

    Otherwise that would fail only once a row reached it.
    """
    render, calls = Renderer(values, guarded=False), dict[str, None]()
    for call in _nodes(origins):
        if isinstance(call, Call) and call.function.fixed:
            _check_fixed_arguments(call, values)
            samples = [
                render.expression(argument)
                if at in call.function.fixed
                else f"'{_SAMPLES.get(argument.type.kind, 0)}'::{argument.type.kind}"
                for at, argument in enumerate(call.arguments)
            ]
            calls[f"num_nulls({call.function.sql.format(*samples)})"] = None
    return f"SELECT ARRAY[{', '.join(calls)}]" if calls else None


def _check_fixed_arguments(call: Call, values: Values) -> None:
    """Refuse what a trial on one sample would not show."""
    for at in call.function.fixed:
        argument = call.arguments[at]
        value = values[argument] or b"" if isinstance(argument, Constant) else b""
        if len(value) > MAX_FIXED_BYTES:
            raise TooLarge(f"a pattern or format is longer than {MAX_FIXED_BYTES} bytes", hint="Shorten it.")
        if call.function.name in PATTERN_MATCHES and (len(value) - len(value.rstrip(b"\\"))) % 2:
            raise ClientError(
                "LIKE pattern must not end with escape character",
                hint="Write two backslashes to match one.",
                sqlstate="22025",
            )
