"""citext, which ignores case. Its operators live in the extension's schema, and so are written with it.

Wherever PostgreSQL has no overload for citext, it is taken as text.
"""

from collections.abc import Sequence
from dataclasses import replace

from pgveil.rewriter.function import Form, Function
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.scalar.guards import CHARACTER_BYTES, MAX_STRING_BYTES, searchable, short, when
from pgveil.rewriter.scalar.signatures import COMPARISONS, define
from pgveil.rewriter.scalar.text_functions import PATTERN_MATCHES, REGEX_MATCHES
from pgveil.rewriter.types import STRINGS, Type, coerces

# The extension writes the second argument of these as a regular expression.
SEARCHES_BY_REGEX = ("split_part", "replace")
MAX_SOUGHT_BYTES = 100
EXTREME = "min or max"
# The calls that mean something else where the extension's schema is not in the search_path.
OVERLOADED = frozenset(
    {
        *COMPARISONS,
        *PATTERN_MATCHES,
        *REGEX_MATCHES,
        *SEARCHES_BY_REGEX,
        EXTREME,
        *(
            "strpos",
            "translate",
            "regexp_match",
            "regexp_replace",
            "IS DISTINCT FROM",
            "IS NOT DISTINCT FROM",
        ),
        *(Form.IN, Form.QUANTIFIED, Form.NULLIF),
    }
)

_LONGEST = CHARACTER_BYTES * MAX_STRING_BYTES


def in_schema(kind: Type, name: str) -> str:
    """For a template."""
    assert kind.enum_schema is not None
    return f"{identifier(kind.enum_schema)}.{name}".replace("{", "{{").replace("}", "}}")


def operator_for(name: str, *operands: Type) -> str:
    """A comparison, for a template. The source would compare citext as text, under the bare name."""
    is_citext = all(each.element.kind == "citext" for each in operands)
    return f"OPERATOR({in_schema(operands[0], name)})" if is_citext else name


def searches_by_regex(function: Function) -> bool:
    return function.name in SEARCHES_BY_REGEX and function.parameters[0] == "citext"


def lowered(value: str) -> str:
    """What citext compares."""
    return f'lower({value}::text COLLATE "default")'


def citext_cast(source: Type, target: Type) -> Function | None:
    if source.kind == "citext" and target.kind in STRINGS:
        return define(Form.CAST, "citext", target.kind, sql=f"{{0}}::{target.kind}")
    if source.kind in STRINGS and target.kind == "citext":
        sql = f"{{0}}::{in_schema(target, 'citext')}"
        return define(Form.CAST, source.kind, "citext", only_if=short("{0}"), sql=sql)
    return None


def citext_overload(name: str, types: Sequence[Type], of_text: Sequence[Function]) -> Function | None:
    """The extension's own, if PostgreSQL would choose it over those `of_text`."""
    kinds = [each.kind for each in types[: 3 if name == "replace" else 2]]
    if len(kinds) < 2 or "citext" not in kinds:
        return None
    citext = types[kinds.index("citext")]
    if name in (*PATTERN_MATCHES, *REGEX_MATCHES) and kinds[0] in ("citext", "unknown"):
        return _ignoring_case(name, "citext" if kinds[1] in ("citext", "unknown") else "text")
    if not {*kinds} <= {"citext", "unknown"}:
        return None
    if name in COMPARISONS:
        return define(name, "citext citext", "bool", sql=f"{{0}} {operator_for(name, citext)} {{1}}")
    return _own_function(name, types, citext, of_text)


def _ignoring_case(match: str, pattern: str) -> Function:
    """The extension's LIKE and ~ are PostgreSQL's own ILIKE and ~*."""
    name = match if "*" in match else f"{match}*"
    limit = f"octet_length({{0}}) <= {MAX_STRING_BYTES}" if name in REGEX_MATCHES else short("{0}")
    return define(
        name, f"citext {pattern}", "bool", only_if=limit, sql=f"{{0}}::text {name} {{1}}::text", fixed=(1,)
    )


def _own_function(
    name: str, types: Sequence[Type], citext: Type, of_text: Sequence[Function]
) -> Function | None:
    sql = f"{in_schema(citext, name)}({', '.join(f'{{{at}}}' for at in range(len(types)))})"
    is_short = f"octet_length({{0}}) <= {MAX_STRING_BYTES}"
    match name, [each.kind for each in types[2:]]:
        case "strpos", []:
            return define(name, "citext citext", "int4", only_if=searchable("{0}", "{1}"), sql=sql)
        case "translate", [_]:
            fits = f"{is_short} AND {searchable('{0}', '{1}')} AND {short('{2}')}"
            return define(name, "citext citext text", "text", only_if=fits, sql=sql, longest=_LONGEST)
        case "split_part", [_]:
            return define(name, "citext citext int4", "text", only_if=is_short, sql=sql, fixed=(1,))
        case "replace", ["citext" | "unknown"]:
            adds_little = f"octet_length({sql}) <= octet_length({{0}}) + {MAX_STRING_BYTES}"
            fits = when(f"{is_short} AND {searchable('{0}', '{2}')}", adds_little)
            parameters = "citext citext citext"
            return define(name, parameters, "text", only_if=fits, sql=sql, fixed=(1, 2), longest=_LONGEST)
        case "regexp_match" | "regexp_replace", _:
            function = next((each for each in of_text if len(each.parameters) == len(types)), None)
            if not function or not function.total or not all(coerces(each.kind, "text") for each in types):
                return None
            parameters_of_citext = ("citext", "citext", *function.parameters[2:])
            total = function.total.replace(function.sql, sql)
            return replace(function, parameters=parameters_of_citext, sql=sql, total=total)
    return None
