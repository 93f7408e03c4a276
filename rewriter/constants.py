"""The constants that the stage must evaluate before a plan can be written out, and checks on their values."""

from collections.abc import Iterable, Iterator

from pgveil.model.errors import ClientError, TooLarge
from pgveil.rewriter.functions import PATTERN_MATCHES
from pgveil.rewriter.plan import Call, Constant, Origin, Values, expressions, subexpressions
from pgveil.rewriter.types import MOMENTS

MAX_FIXED_BYTES = 1000

_SAMPLES = {**dict.fromkeys(MOMENTS, "2000-01-01"), "time": "00:00"}


def constants(origins: Iterable[Origin]) -> list[Constant]:
    found: dict[Constant, None] = {}
    for origin in origins:
        for expr in expressions(origin):
            for node in subexpressions(expr):
                found.update(dict.fromkeys(_needed_by(node) if isinstance(node, Call) else ()))
            if isinstance(expr, Constant):
                found[expr] = None
    return list(found)


def _needed_by(call: Call) -> Iterator[Constant]:
    yield from (argument for argument in call.arguments if isinstance(argument, Constant))
    if call.function.fixed:
        # A bad unit or time zone fails only once a row reaches it, so make one reach it on the stage.
        samples = [
            f"({argument.sql})"
            if isinstance(argument, Constant)
            else f"'{_SAMPLES.get(argument.type.kind, 0)}'::{argument.type.kind}"
            for argument in call.arguments
        ]
        yield Constant(call.function.sql.format(*samples), call.type)


def check_fixed_arguments(call: Call, values: Values) -> None:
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
