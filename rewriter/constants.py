"""A plan's constants, which the stage evaluates, and the checks on their values before the charge."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pgveil.model.errors import ClientError, TooLarge, Unsupported
from pgveil.model.release import Row
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, Constant, Injected, Node, Origin, Values
from pgveil.rewriter.render import Renderer, column_array
from pgveil.rewriter.scalar.array_functions import ARRAY_MATCHES
from pgveil.rewriter.scalar.citext import MAX_SOUGHT_BYTES, OVERLOADED, searches_by_regex
from pgveil.rewriter.scalar.formats import ALWAYS_READ, guarded_template
from pgveil.rewriter.scalar.guards import (
    MAX_ARRAY_ELEMENTS,
    MAX_FIXED_BYTES,
    MAX_PADDED_LENGTH,
    MAX_STRING_BYTES,
    MAX_TEXT_BYTES,
    MAX_VALUE_BYTES,
)
from pgveil.rewriter.scalar.json_functions import JSON_REGEXES
from pgveil.rewriter.scalar.offsets import FRAME_OFFSET, check_offset
from pgveil.rewriter.scalar.patterns import check_regex
from pgveil.rewriter.scalar.regex_functions import check_call, takes_regex
from pgveil.rewriter.scalar.signatures import BY_FORMAT
from pgveil.rewriter.scalar.text_functions import PADS, PATTERN_MATCHES, REGEX_MATCHES
from pgveil.rewriter.trees import nodes
from pgveil.rewriter.types import BOOL, MOMENTS, NUMBERS, STRINGS, Type

MAX_REGEXES = 16  # PostgreSQL keeps 32 compiled, ours among them. With more it compiles for every row.

_LITERAL = re.compile(r"'(?:[^']|'')*+'")
_CLOCK_WORD = re.compile(r"' *(now|today|tomorrow|yesterday)\b", re.IGNORECASE)
_CLOCK = re.compile(
    r"\b(now|\w+_timestamp)\(\)|\b(current_(date|timestamp)|localtime)"
    r"|'now'\)(::[\w.]*text\))?::[\w.]*(date|time)"
)
# Any server reads these as the stage has printed them, and the stage has the source's encoding.
_READ_ALIKE = frozenset(map(Type, ("bool", "int2", "int4", "int8", "date", "text", "varchar")))
_SAMPLES = {**dict.fromkeys(MOMENTS, "2000-01-01"), "time": "00:00"}

# Values of the session's settings under which it prints as the source's reader does, and one to suggest.
_SETTINGS = {
    "DateStyle": (rb"ISO.*", "ISO"),
    "IntervalStyle": (rb"postgres", "postgres"),
    "extra_float_digits": (rb"[123]", "1"),
    "bytea_output": (rb"hex", "hex"),
    "lc_monetary": (rb"POSIX|(C|en_US)([.].*)?", "'C'"),
}
_IN_PLACE_OF_CAST = {"bytea_output": "encode", "lc_monetary": "a cast to numeric"}
# Other formats fail on some values, or depend on the session's locale.
_NUMBER_FORMAT = rb"(?i)(FM)?[-+$%90, ]*(\.[-+$%90, ]*)?(MI|PR)?"
_INTERVAL_FORMAT = rb'(?i)((FM)?(YYYY|MM|DD|HH24|HH12|HH|MI|SS|MS|US)(?![A-Z])|[-:., /]|"[^"\\]*")*'
_FORMATS = {
    **dict.fromkeys(NUMBERS, (_NUMBER_FORMAT, "FM, 9, 0, commas, one point, MI and PR")),
    "interval": (_INTERVAL_FORMAT, "FM, YYYY, MM, DD, HH24, HH12, MI, SS, MS and US, with separators"),
}


def constants(origins: Iterable[Origin | Node]) -> list[Constant]:
    roots = tuple(origins)
    found = (node for node in nodes(roots) if isinstance(node, Constant))
    return list(dict.fromkeys([*found, *map(_ignores_case, _compared_citext(roots))]))


def _compared_citext(root: object) -> set[Type]:
    """Where the analyst's search_path decides whether case is ignored. It does not in a steward's filter."""
    calls = [node for node in nodes(root) if isinstance(node, Call)]
    uses = [
        call for call in calls if call.function.name in OVERLOADED and "citext" in call.function.parameters
    ]
    filters = [call for call in calls if call.function.name is Form.ROW_FILTER] if uses else []
    in_filters = set(map(id, nodes(tuple(filters))))
    arguments = (each for call in uses if id(call) not in in_filters for each in call.arguments)
    return {each.type.bare for each in arguments if each.type.kind == "citext"}


def _ignores_case(citext: Type) -> Constant:
    return Constant(f"'a'::{citext.sql} = 'A'::{citext.sql}", BOOL)


def reads_clock(constant: Constant) -> bool:
    """It can miss an odd spelling. That is safe: its value then tells questions apart."""

    def meaning(literal: re.Match[str]) -> str:
        return "'now'" if _CLOCK_WORD.match(literal[0]) else "''"

    return bool(_CLOCK.search(_LITERAL.sub(meaning, constant.sql)))


def trials(origins: Iterable[Origin], values: Values) -> str | None:
    """SQL for the source that reads no table, and fails if a constant, unit, format or zone is wrong there.

    Otherwise that would fail after the charge, and perhaps only once a row reached it.
    """
    roots = tuple(origins)
    render, parts = Renderer(values, guarded=False), list(nodes(roots))
    _check_sizes(parts, values)
    _check_search_path(roots, values)
    doubtful = (node for node in parts if isinstance(node, Constant) and node.type not in _READ_ALIKE)
    tried = list(map(render.expression, doubtful))
    for call in parts:
        # A server in FIPS mode has no md5.
        if isinstance(call, Call) and (call.function.fixed or call.function.name == "md5"):
            _check_fixed_arguments(call, values)
            samples = [
                render.expression(argument) if at in call.function.fixed else _sample(argument.type)
                for at, argument in enumerate(call.arguments)
            ]
            if call.function.total == BY_FORMAT:  # Its guard is made from the format, so is tried too.
                samples[0] = ALWAYS_READ[call.function.name]
                tried.append((guarded_template(call, values) or "").format(*samples))
            tried.append(call.function.sql.format(*samples))
    return _trial(tried)


def _sample(kind: Type) -> str:
    return f"'{_SAMPLES.get(kind.kind, 0)}'::{kind.bare.sql}"


def injected_trial(origin: Origin, inputs: Mapping[int, Sequence[Row]]) -> str | None:
    """Likewise for the rows of earlier inputs, as far as they are known."""
    tried = []
    for injected in (node for node in nodes(origin) if isinstance(node, Injected)):
        rows = inputs.get(injected.input, ())
        if any(len(value or b"") > MAX_VALUE_BYTES for row in rows for value in row):
            raise TooLarge(
                f"a value that is joined to private rows is longer than {MAX_VALUE_BYTES:,} bytes",
                hint="Shorten it, or leave it out of its subquery.",
            )
        for at, kind in enumerate(injected.types):
            if rows and kind.is_array:
                tried.append(f"(SELECT count(v::{kind.sql}) FROM unnest({column_array(kind, at, rows)}) v)")
            elif rows and kind.kind not in (*STRINGS, "opaque"):  # Any text is read as it is.
                tried.append(column_array(kind, at, rows))
    return _trial(tried)


def _trial(expressions: Iterable[str]) -> str | None:
    tests = ", ".join(f"num_nulls({each})" for each in dict.fromkeys(expressions))
    return f"SELECT cardinality(ARRAY[{tests}])" if tests else None


def _check_sizes(parts: list[Node], values: Values) -> None:
    documents = (values[node] for node in parts if isinstance(node, Constant) and node.type.name == "jsonb")
    if any(len(document or b"") > MAX_STRING_BYTES for document in documents):
        raise TooLarge(f"a jsonb constant is longer than {MAX_STRING_BYTES:,} bytes", hint="Shorten it.")
    matched = (
        each
        for node in parts
        if isinstance(node, Call) and node.function.name in ARRAY_MATCHES
        for each in node.arguments
    )
    lists = (values[each] or b"" for each in matched if isinstance(each, Constant) and each.type.is_array)
    if any(each.count(b",") >= MAX_ARRAY_ELEMENTS or len(each) > MAX_TEXT_BYTES // 2 for each in lists):
        raise TooLarge(
            f"a constant beside &&, @> or <@ may have {MAX_ARRAY_ELEMENTS:,} elements and half a megabyte",
            hint="Unnest the column, and use = ANY.",
        )
    regexes = {each for node in parts if isinstance(node, Call) for each in _regexes(node)}
    if len(regexes) > MAX_REGEXES:
        raise TooLarge(
            f"the query has more than {MAX_REGEXES} regular expressions", hint="Combine some, or use LIKE."
        )


def _regexes(call: Call) -> list[object]:
    """What tells apart the regular expressions that it has PostgreSQL compile."""
    function = call.function
    if function.parameters[:1] == ("json",):
        return [("json", at) for at in range(JSON_REGEXES)]
    if function.name in REGEX_MATCHES:
        return [("*" in function.name, call.arguments[0].type.collation, call.arguments[1])]
    if takes_regex(function) or function.total == BY_FORMAT or searches_by_regex(function):
        return [(function.name, call.arguments[0].type, *(call.arguments[at] for at in function.fixed))]
    return []


def _check_search_path(root: object, values: Values) -> None:
    for citext in _compared_citext(root):
        if values[_ignores_case(citext)] != b"t":
            raise Unsupported(
                "this session would compare citext as plain text",
                hint=f'Add schema "{citext.enum_schema}" to search_path, or cast the column to text. '
                "The PostgreSQL beside the proxy needs the citext extension too.",
            )


def _check_fixed_arguments(call: Call, values: Values) -> None:
    """Refuse what a trial on one sample would not show."""
    for at in call.function.fixed:
        argument = call.arguments[at]
        if isinstance(argument, Constant) and (value := values[argument]) is not None:
            _check_argument(call.function.name, call.function.parameters[0], value)
    given = [values[each] if isinstance(each, Constant) else None for each in call.arguments]
    if call.function.name == FRAME_OFFSET:
        check_offset(given[0], call.type.kind)
    elif takes_regex(call.function) and None not in given[1:]:
        check_call(call.function, [each or b"" for each in given[1:]])
    elif searches_by_regex(call.function) and len(given[1] or b"") > MAX_SOUGHT_BYTES:
        raise TooLarge(
            f"{call.function.name} of citext can look for {MAX_SOUGHT_BYTES} bytes", hint="Cast it to text."
        )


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
            hint=f"Run SET {name} = {_SETTINGS[name][1]}, or use {_IN_PLACE_OF_CAST.get(name, 'to_char')}.",
        )
    if name == "to_char" and first_kind in _FORMATS and not re.fullmatch(_FORMATS[first_kind][0], value):
        raise Unsupported(
            "this format for to_char is not supported here", hint=f"Use {_FORMATS[first_kind][1]}."
        )
