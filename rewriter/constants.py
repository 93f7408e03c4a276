"""A plan's constants, which the stage evaluates, and the checks on their values before the charge."""

import re
from collections.abc import Iterable

from pgveil.model.errors import ClientError, TooLarge, Unsupported
from pgveil.rewriter.plan import Call, Constant, Node, Origin, Values, nodes
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.scalar.guards import MAX_PADDED_LENGTH, MAX_STRING_BYTES
from pgveil.rewriter.scalar.patterns import check_regex
from pgveil.rewriter.scalar.text_functions import PADS, PATTERN_MATCHES, REGEX_MATCHES
from pgveil.rewriter.types import MOMENTS, NUMBERS

MAX_FIXED_BYTES = 1000
MAX_REGEXES = 16  # PostgreSQL keeps 32 compiled, ours among them. With more it compiles for every row.

_CLOCK = re.compile(
    r"\b(now|\w+_timestamp)\(\)|\b(current_(date|timestamp)|localtime)|' *(now|today|tomorrow|yesterday)\b",
    re.IGNORECASE,
)
_SAMPLES = {**dict.fromkeys(MOMENTS, "2000-01-01"), "time": "00:00"}

# Values of the session's settings under which it prints as the source's reader does, and one to suggest.
_SETTINGS = {
    "DateStyle": (rb"ISO.*", "ISO"),
    "IntervalStyle": (rb"postgres", "postgres"),
    "extra_float_digits": (rb"[123]", "1"),
}
# Other formats fail on some values, or depend on the session's locale.
_NUMBER_FORMAT = rb"(?i)(FM)?[-+$%90, ]*(\.[-+$%90, ]*)?(MI|PR)?"
_INTERVAL_FORMAT = rb'(?i)((FM)?(YYYY|MM|DD|HH24|HH12|HH|MI|SS|MS|US)(?![A-Z])|[-:., /]|"[^"\\]*")*'
_FORMATS = {
    **dict.fromkeys(NUMBERS, (_NUMBER_FORMAT, "FM, 9, 0, commas, one point, MI and PR")),
    "interval": (_INTERVAL_FORMAT, "FM, YYYY, MM, DD, HH24, HH12, MI, SS, MS and US, with separators"),
}


def constants(origins: Iterable[Origin]) -> list[Constant]:
    return list(dict.fromkeys(node for node in nodes(tuple(origins)) if isinstance(node, Constant)))


def reads_clock(constant: Constant) -> bool:
    return bool(_CLOCK.search(constant.sql))


def trials(origins: Iterable[Origin], values: Values) -> str | None:
    """SQL for the source that reads no table, and fails if a unit, format or time zone is wrong there.

    Otherwise that would fail only once a row reached it.
    """
    render, calls = Renderer(values, guarded=False), dict[str, None]()
    parts = list(nodes(tuple(origins)))
    _check_sizes(parts, values)
    for call in parts:
        # A server in FIPS mode has no md5.
        if isinstance(call, Call) and (call.function.fixed or call.function.name == "md5"):
            _check_fixed_arguments(call, values)
            samples = [
                render.expression(argument)
                if at in call.function.fixed
                else f"'{_SAMPLES.get(argument.type.kind, 0)}'::{argument.type.kind}"
                for at, argument in enumerate(call.arguments)
            ]
            calls[f"num_nulls({call.function.sql.format(*samples)})"] = None
    return f"SELECT ARRAY[{', '.join(calls)}]" if calls else None


def _check_sizes(parts: list[Node], values: Values) -> None:
    documents = (values[node] for node in parts if isinstance(node, Constant) and node.type.name == "jsonb")
    if any(len(document or b"") > MAX_STRING_BYTES for document in documents):
        raise TooLarge(f"a jsonb constant is longer than {MAX_STRING_BYTES:,} bytes", hint="Shorten it.")
    regexes = {
        ("*" in node.function.name, node.arguments[0].type.collation, node.arguments[1])
        for node in parts
        if isinstance(node, Call) and node.function.name in REGEX_MATCHES
    }
    if len(regexes) > MAX_REGEXES:
        raise TooLarge(
            f"the query has more than {MAX_REGEXES} regular expressions", hint="Combine some, or use LIKE."
        )


def _check_fixed_arguments(call: Call, values: Values) -> None:
    """Refuse what a trial on one sample would not show."""
    for at in call.function.fixed:
        argument = call.arguments[at]
        if isinstance(argument, Constant) and (value := values[argument]) is not None:
            _check_argument(call.function.name, call.function.parameters[0], value)


def _check_argument(name: str, first_kind: str, value: bytes) -> None:
    if len(value) > MAX_FIXED_BYTES:
        raise TooLarge(f"a pattern or format is longer than {MAX_FIXED_BYTES} bytes", hint="Shorten it.")
    if name in PATTERN_MATCHES and (len(value) - len(value.rstrip(b"\\"))) % 2:
        raise ClientError(
            "LIKE pattern must not end with escape character",
            hint="Write two backslashes to match one.",
            sqlstate="22025",
        )
    if name in REGEX_MATCHES:
        check_regex(value)
    if name in PADS and int(value) > MAX_PADDED_LENGTH:
        raise TooLarge(f"{name} is limited to {MAX_PADDED_LENGTH} characters", hint="Pad to fewer.")
    if name in _SETTINGS and not re.fullmatch(_SETTINGS[name][0], value):
        raise Unsupported(
            f"a column cannot be written as text under this session's {name}",
            hint=f"Run SET {name} = {_SETTINGS[name][1]}, or use to_char.",
        )
    if name == "to_char" and first_kind in _FORMATS and not re.fullmatch(_FORMATS[first_kind][0], value):
        raise Unsupported(
            "this format for to_char is not supported here", hint=f"Use {_FORMATS[first_kind][1]}."
        )
