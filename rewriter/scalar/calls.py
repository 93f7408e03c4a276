"""Build typed calls: choose an overload as PostgreSQL would, convert the arguments, fold constants."""

import re
from collections.abc import Callable, Sequence

from pgveil.model.errors import TooLarge, Unsupported
from pgveil.rewriter.function import Form, Function, guard_of
from pgveil.rewriter.plan import Call, Constant, Expr
from pgveil.rewriter.scalar.cast_functions import STYLES
from pgveil.rewriter.scalar.citext import citext_cast, citext_overload
from pgveil.rewriter.scalar.functions import CASTS, FUNCTIONS
from pgveil.rewriter.scalar.guards import MAX_PADDED_LENGTH, when
from pgveil.rewriter.scalar.moment_text import READ_MOMENT, SESSION_ORDER
from pgveil.rewriter.scalar.money_functions import CONVERT_MONEY, SESSION_DECIMALS
from pgveil.rewriter.types import (
    CATEGORIES,
    INTEGERS,
    NUMERIC,
    PREFERRED,
    STRINGS,
    TEXT,
    Type,
    coerces,
    collated,
    common_collation,
    common_type,
)

MAX_EXPRESSION_NODES = 20_000
_MAX_CONSTANT_CHARACTERS = 4_000_000
_ZONE_NAME = re.compile("[A-Za-z]{2}/[A-Za-z]{3}")

ELSEWHERE = "Apply it to the aggregates or the group keys instead: above them, all of SQL is allowed."


def call(name: str, *arguments: Expr) -> Expr:
    function = resolve(name, [argument.type for argument in arguments])
    return apply(function, convert(function, arguments), parameter_type(function.result, arguments))


def construct(name: str | Form, sql: str, arguments: Sequence[Expr], result: Type) -> Expr:
    """A piece of syntax, such as CASE or AND, that cannot fail by itself."""
    kinds = tuple(argument.type.kind for argument in arguments)
    return apply(Function(name, kinds, result.kind, sql, sql, guard=guard_of(name)), arguments, result)


def placeholders(count: int, separator: str = ", ") -> str:
    return separator.join(f"{{{at}}}" for at in range(count))


def apply(function: Function, arguments: Sequence[Expr], result: Type) -> Expr:
    constants = [f"({argument.sql})" for argument in arguments if isinstance(argument, Constant)]
    size = 1 + sum(argument.size for argument in arguments)
    if size > MAX_EXPRESSION_NODES or sum(map(len, constants)) > _MAX_CONSTANT_CHARACTERS:
        raise TooLarge("an expression is too large once written out", hint="Simplify it.")
    if len(constants) == len(arguments):
        return Constant(function.sql.format(*constants), result)
    if function.total is None:
        raise _not_allowed(function.name, [argument.type for argument in arguments])
    if varying := [at for at in function.fixed if not isinstance(arguments[at], Constant)]:
        raise Unsupported(
            f"argument {varying[0] + 1} of {_spelling(function.name)} must be a constant",
            hint="Give a literal or a parameter there.",
        )
    types = [argument.type for argument in arguments]
    common_collation(types)
    return Call(function, tuple(arguments), collated(result, types), size)


def resolve(name: str, types: Sequence[Type]) -> Function:
    """The steps of "Type Conversion" in PostgreSQL's manual, over the allow-list."""
    if of_citext := citext_overload(name, types, FUNCTIONS.get(name, ())):
        return of_citext
    kinds = tuple(each.signature for each in types)
    overloads = [each for each in FUNCTIONS.get(name, ()) if len(each.parameters) == len(kinds)]
    known = {*kinds} - {"unknown"}
    alike = (*known, *known) if len(kinds) == 2 and len(known) == 1 and not name[0].isalpha() else kinds
    candidates = [each for each in overloads if each.parameters == alike]
    candidates = candidates or [each for each in overloads if all(map(coerces, kinds, each.parameters))]

    def keep_best(score: Callable[[str, str], bool]) -> list[Function]:
        scores = [sum(map(score, kinds, each.parameters)) for each in candidates]
        return [each for each, points in zip(candidates, scores, strict=True) if points == max(scores)]

    candidates = keep_best(lambda given, wanted: given == wanted)
    candidates = keep_best(
        lambda given, wanted: (
            given == wanted or (wanted in PREFERRED and CATEGORIES.get(given) == CATEGORIES[wanted])
        )
    )
    candidates = keep_best(lambda given, wanted: given == "unknown" and wanted in STRINGS)
    candidates = keep_best(lambda given, wanted: given == "unknown" and wanted in PREFERRED)
    if len(candidates) != 1:
        raise _not_allowed(name, types)
    return candidates[0]


def convert(function: Function, arguments: Sequence[Expr]) -> list[Expr]:
    return [
        argument if argument.type.signature == wanted else cast(argument, parameter_type(wanted, arguments))
        for argument, wanted in zip(arguments, function.parameters, strict=True)
    ]


def parameter_type(kind: str, arguments: Sequence[Expr]) -> Type:
    if kind.endswith("[]"):
        return parameter_type(kind[:-2], arguments).array
    if kind in ("enum", "citext"):
        return next(each.type.element.bare for each in arguments if each.type.element.kind == kind)
    return Type(kind)


def unify(construct_name: str, arguments: Sequence[Expr]) -> tuple[list[Expr], Type]:
    """The arguments in their common type."""
    types = [argument.type for argument in arguments]
    if (common := common_type(types)) is None:
        raise _not_allowed(construct_name, types)
    return [cast(argument, common.bare) for argument in arguments], common


def cast(value: Expr, target: Type) -> Expr:
    source = value.type
    if source.bare == target.bare and target.modifiers in ((), source.modifiers):
        return value
    if isinstance(value, Constant):
        return Constant(f"({value.sql})::{target.sql}", target)
    if source.bare == target.bare:
        return _apply_modifiers(value, target)
    if (function := CASTS.get((source.signature, target.signature)) or citext_cast(source, target)) is None:
        if step := _step_between(source, target):
            return cast(cast(value, step), target)
        raise Unsupported(
            f"a cast from {source.label} to {target.label} is not supported here", hint=_hint([source])
        )
    if target.kind in STRINGS and source.kind in STYLES:
        value = _with_setting(value, STYLES[source.kind])
    if function.name == READ_MOMENT:
        _refuse_zone_names(value)
        return cast(apply(function, [value, SESSION_ORDER], target.bare), target)
    if function.name == CONVERT_MONEY:
        return cast(apply(function, [value, SESSION_DECIMALS], target.bare), target)
    return cast(apply(function, [value], target.bare), target)


def _step_between(source: Type, target: Type) -> Type | None:
    """The type through which PostgreSQL's cast goes, or might as well."""
    if source.kind in INTEGERS and target.kind == "money":
        return NUMERIC
    is_read = source.kind == "citext" and ("text", target.signature) in CASTS
    return TEXT if is_read or (target.kind == "citext" and (source.signature, "text") in CASTS) else None


def _refuse_zone_names(text: Expr) -> None:
    """No pattern can tell which names the source knows, so all such text would be NULL."""
    if isinstance(text, Constant) and _ZONE_NAME.search(text.sql):
        raise Unsupported(
            "text with the name of a time zone cannot be cast on private rows",
            hint="Cast it to timestamp without the name, and add AT TIME ZONE 'the name'.",
        )
    if isinstance(text, Call) and text.function.name in ("||", "concat", "concat_ws", Form.CAST):
        for part in text.arguments:
            _refuse_zone_names(part)


def _with_setting(value: Expr, name: str) -> Expr:
    """The same value. The session's setting rides along, to be checked before the charge."""
    function = Function(name, (value.type.kind, "text"), value.type.kind, "{0}", "{0}", fixed=(1,))
    return apply(function, [value, Constant(f"pg_catalog.current_setting('{name}')", TEXT)], value.type)


def _apply_modifiers(value: Expr, target: Type) -> Expr:
    sql = f"{{0}}::{target.sql}"
    match target.kind, (*target.modifiers, 0):
        case "varchar", _:
            total = sql
        case "bpchar", (length, *_) if length <= MAX_PADDED_LENGTH:
            total = sql
        case "numeric", (precision, scale, *_):
            total = when(f"abs({{0}}) < 1e{precision - scale} - 5e{-scale - 1} OR {{0}} = 'NaN'", sql)
        case _:
            raise Unsupported(
                f"a cast to {target.sql} is not supported here", hint=f"Cast to {target.label}."
            )
    return apply(Function("typmod", (target.kind,), target.kind, sql, total), [value], target)


def _spelling(name: str) -> str:
    if "~~" in name:
        return "ILIKE" if "*" in name else "LIKE"
    return name if name[0].isalpha() else f"operator {name}"


def _not_allowed(name: str, types: Sequence[Type]) -> Unsupported:
    described = ", ".join(each.label for each in types)
    return Unsupported(f"{_spelling(name)}({described}) is not supported on private rows", hint=_hint(types))


def _hint(types: Sequence[Type]) -> str:
    """An opaque value cannot be a group key either."""
    if opaque := next((each for each in types if each.opaque), None):
        return (
            f"On private rows, {opaque.label} can only be counted and tested for NULL. "
            "Ask the steward for a column of a common type."
        )
    return ELSEWHERE
