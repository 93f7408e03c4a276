"""Turn an expression's syntax into a typed expression, or refuse it."""

import re
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Form, Function, Guard, quantified
from pgveil.rewriter.plan import Constant, Expr
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.scalar.calls import (
    ELSEWHERE,
    apply,
    call,
    cast,
    construct,
    convert,
    parameter_type,
    placeholders,
    resolve,
    unify,
)
from pgveil.rewriter.scalar.functions import COMPARISONS
from pgveil.rewriter.scalar.text_functions import PATTERN_MATCHES, REGEX_MATCHES, concatenation
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name, integer, strings, unwrap, value_function_name
from pgveil.rewriter.types import BOOL, CATEGORIES, FLOAT8, STRINGS, TEXT, UNKNOWN, Type, common_type

_CLOCKS = {
    "current_date": "date",
    "current_timestamp": "timestamptz",
    "localtimestamp": "timestamp",
    "localtime": "time",
}
_INTERVAL_PARTS = ("years", "months", "weeks", "days", "hours", "mins", "secs")
_MAX_ORDERED_FIELDS = 32
_INTERVAL_FIELDS = {4: "year", 2: "month", 8: "day", 1024: "hour", 2048: "minute", 4096: "second"}
_CONSTRUCTS = {
    "SubLink": "a subquery",
    "RowExpr": "a row constructor",
    "CollateClause": "COLLATE",
    "A_Indirection": "a subscript or field selection",
    "GroupingSet": "ROLLUP, CUBE or GROUPING SETS",
    "GroupingFunc": "GROUPING()",
}


def bind(node: pb.Node, scope: Scope) -> Expr:
    if (special := scope.bind_special(node, scope)) is not None:
        return special
    match syntax := unwrap(node):
        case pb.ColumnRef():
            return scope.column(strings(syntax.fields))
        case pb.A_Const() if not syntax.HasField("bsval"):
            return _literal(syntax)
        case pb.ParamRef(number=number) if not scope.parameters[number - 1].opaque:
            return Constant(f"${number}", scope.parameters[number - 1])
        case pb.SQLValueFunction(op=op, typmod=-1) if value_function_name(op) in _CLOCKS:
            return Constant(value_function_name(op), Type(_CLOCKS[value_function_name(op)]))
        case pb.TypeCast():
            return _cast(syntax, scope)
        case pb.A_Expr() if syntax.lexpr.HasField("row_expr"):
            return _row_operator(syntax, scope)
        case pb.A_Expr():
            return _operator(syntax, scope)
        case pb.FuncCall():
            return _function(syntax, scope)
        case pb.BoolExpr(boolop=pb.NOT_EXPR):
            return _negate(bind_condition(syntax.args[0], scope))
        case pb.BoolExpr(boolop=op):
            return _connect(
                Form.AND if op == pb.AND_EXPR else Form.OR, [bind_condition(n, scope) for n in syntax.args]
            )
        case pb.NullTest(nulltesttype=kind):
            test = pb.NullTestType.Name(kind).replace("_", " ")
            return construct(test, f"{{0}} {test}", [known(bind(syntax.arg, scope))], BOOL)
        case pb.BooleanTest(booltesttype=truth):
            test = pb.BoolTestType.Name(truth).replace("_", " ")
            return construct(test, f"{{0}} {test}", [bind_condition(syntax.arg, scope)], BOOL)
        case pb.CaseExpr():
            return _case(syntax, scope)
        case pb.CoalesceExpr():
            return _choose(Form.COALESCE, _bind_all(syntax.args, scope))
        case pb.MinMaxExpr(op=which):
            return _choose(
                Form.GREATEST if which == pb.IS_GREATEST else Form.LEAST, _bind_all(syntax.args, scope)
            )
        case pb.A_ArrayExpr():
            return _array(_bind_all(syntax.elements, scope))
    name = type(syntax).__name__
    raise _unsupported(_CONSTRUCTS.get(name, f"this kind of expression ({name})"))


def bind_condition(node: pb.Node, scope: Scope) -> Expr:
    return cast(bind(node, scope), BOOL)


def known(value: Expr) -> Expr:
    """A bare string literal is text wherever nothing else gives it a type."""
    return cast(value, Type("text")) if value.type == UNKNOWN else value


def _bind_all(nodes: Iterable[pb.Node], scope: Scope) -> list[Expr]:
    return [bind(node, scope) for node in nodes]


def _unsupported(construct_name: str) -> Unsupported:
    return Unsupported(f"{construct_name} is not supported on private rows", hint=ELSEWHERE)


def _literal(constant: pb.A_Const) -> Constant:
    match constant.WhichOneof("val"):
        case "sval":
            return Constant(literal(constant.sval.sval), UNKNOWN)
        case "boolval":
            return Constant(str(constant.boolval.boolval), BOOL)
        case "ival":
            return Constant(str(constant.ival.ival), Type("int4"))
        case "fval" if re.fullmatch(r"-?[0-9.]+([eE][-+]?[0-9]+)?", digits := constant.fval.fval):
            whole = int(digits) if re.fullmatch(r"-?0*[0-9]{1,19}", digits[:100]) else 2**63
            kind = "int4" if -(2**31) <= whole < 2**31 else "int8" if -(2**63) <= whole < 2**63 else "numeric"
            return Constant(digits, Type(kind))
        case "fval":
            raise Unsupported(f"the number {constant.fval.fval} is not supported", hint="Use plain digits.")
    return Constant("NULL", UNKNOWN)


def _cast(syntax: pb.TypeCast, scope: Scope) -> Expr:
    name, is_array = builtin_name(syntax.type_name.names), bool(syntax.type_name.array_bounds)
    modifiers = tuple(integer(modifier) or 0 for modifier in syntax.type_name.typmods)
    target = Type(name) if name in CATEGORIES else scope.enums.get(strings(syntax.type_name.names))
    if target is None or (modifiers and is_array) or None in map(integer, syntax.type_name.typmods):
        raise _unsupported(f"this cast to {name}")
    if is_array and syntax.arg.HasField("a_array_expr"):
        elements = _bind_all(syntax.arg.a_array_expr.elements, scope)
        return _array([cast(element, target) for element in elements], target)
    value = bind(syntax.arg, scope)
    if name == "interval" and modifiers:
        if not isinstance(value, Constant) or len(modifiers) > 1 or modifiers[0] not in _INTERVAL_FIELDS:
            raise _unsupported("this form of interval")
        return Constant(f"CAST({value.sql} AS interval {_INTERVAL_FIELDS[modifiers[0]]})", target)
    if name == "numeric" and len(modifiers) == 1:
        modifiers += (0,)
    return cast(value, target.array if is_array else Type(name, modifiers) if modifiers else target)


def _function(syntax: pb.FuncCall, scope: Scope) -> Expr:
    name = builtin_name(syntax.funcname)
    if syntax.HasField("over"):
        raise _unsupported(f"the window function {name}")
    if syntax.func_variadic or syntax.agg_star or not name[0].isalpha():
        raise _unsupported(f"this call of {name}")
    if name == "make_interval":
        return _make_interval(syntax.args, scope)
    arguments = _bind_all(syntax.args, scope)
    if name in ("concat", "concat_ws") and arguments:
        # These print a boolean as t or f and keep a bpchar's padding, which a cast to text does not.
        parts = [each if each.type.kind in ("bool", "bpchar") else cast(each, TEXT) for each in arguments]
        if name == "concat_ws":
            parts[0] = cast(parts[0], TEXT)
        return apply(concatenation(name, [part.type.kind for part in parts]), parts, TEXT)
    if name == "date" and len(arguments) == 1:
        return cast(arguments[0], Type("date"))
    return call(name, *arguments)


def _make_interval(nodes: Iterable[pb.Node], scope: Scope) -> Expr:
    """As a sum of multiples, which have their guards."""
    interval, terms = Type("interval"), []
    for position, node in zip(_INTERVAL_PARTS, nodes, strict=False):
        named = node.named_arg_expr
        unit, count = (named.name, named.arg) if node.HasField("named_arg_expr") else (position, node)
        terms.append(
            call(
                "*", cast(bind(count, scope), FLOAT8), Constant(f"interval {literal(f'1 {unit}')}", interval)
            )
        )
    return reduce(partial(call, "+"), terms) if terms else Constant("interval '0'", interval)


def _operator(syntax: pb.A_Expr, scope: Scope) -> Expr:
    name = builtin_name(syntax.name)
    if not syntax.HasField("lexpr"):
        return call(name, bind(syntax.rexpr, scope))
    left = bind(syntax.lexpr, scope)
    match syntax.kind:
        case pb.AEXPR_OP if name == "||":
            return _append(left, bind(syntax.rexpr, scope))
        case pb.AEXPR_OP | pb.AEXPR_LIKE | pb.AEXPR_ILIKE | pb.AEXPR_SIMILAR:
            return call(name, left, bind(syntax.rexpr, scope))
        case pb.AEXPR_DISTINCT | pb.AEXPR_NOT_DISTINCT:
            test = "IS DISTINCT FROM" if syntax.kind == pb.AEXPR_DISTINCT else "IS NOT DISTINCT FROM"
            return construct(test, f"{{0}} {test} {{1}}", _comparable(left, bind(syntax.rexpr, scope)), BOOL)
        case pb.AEXPR_NULLIF:
            pair = _comparable(left, bind(syntax.rexpr, scope))
            return construct(Form.NULLIF, "NULLIF({0}, {1})", pair, pair[0].type)
        case pb.AEXPR_IN:
            return _in_list(name, left, _bind_all(syntax.rexpr.list.items, scope))
        case pb.AEXPR_OP_ANY | pb.AEXPR_OP_ALL if name in COMPARISONS:
            quantifier = "ANY" if syntax.kind == pb.AEXPR_OP_ANY else "ALL"
            return _quantified(name, quantifier, left, bind(syntax.rexpr, scope))
        case pb.AEXPR_OP_ANY | pb.AEXPR_OP_ALL if name in (*PATTERN_MATCHES, *REGEX_MATCHES) and (
            patterns := syntax.rexpr.a_array_expr.elements
        ):
            tests = [call(name, left, pattern) for pattern in unify("ARRAY", _bind_all(patterns, scope))[0]]
            return _connect(Form.OR if syntax.kind == pb.AEXPR_OP_ANY else Form.AND, tests)
        case pb.AEXPR_BETWEEN | pb.AEXPR_NOT_BETWEEN | pb.AEXPR_BETWEEN_SYM | pb.AEXPR_NOT_BETWEEN_SYM:
            ends = _bind_all(syntax.rexpr.list.items, scope)
            orders = (ends, ends[::-1]) if "SYMMETRIC" in name else (ends,)
            ranges = [
                _connect(Form.AND, [call(">=", left, low), call("<=", left, high)]) for low, high in orders
            ]
            return _negate(_connect(Form.OR, ranges)) if "NOT" in name else _connect(Form.OR, ranges)
    raise _unsupported(f"operator {name} with ANY or ALL")


def _append(left: Expr, right: Expr) -> Expr:
    """Beside a string, any value but an array is cast to text. Beside jsonb, a bare literal is jsonb."""
    kinds = {left.type.kind, right.type.kind}
    if kinds & {*STRINGS, "unknown"} and "opaque" not in kinds and kinds != {"jsonb", "unknown"}:
        left, right = cast(left, TEXT), cast(right, TEXT)
    return call("||", left, right)


def _row_operator(syntax: pb.A_Expr, scope: Scope) -> Expr:
    name, left = builtin_name(syntax.name), _bind_all(syntax.lexpr.row_expr.args, scope)
    rows = syntax.rexpr.list.items if syntax.kind == pb.AEXPR_IN else [syntax.rexpr]
    comparison = syntax.kind in (pb.AEXPR_OP, pb.AEXPR_IN) and name in COMPARISONS
    if not (comparison and left and all(len(row.row_expr.args) == len(left) for row in rows)):
        raise _unsupported("this use of a row constructor")
    tests = [_compare_rows(name, left, _bind_all(row.row_expr.args, scope)) for row in rows]
    return _connect(Form.OR if name == "=" else Form.AND, tests)


def _compare_rows(operator: str, left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    pairs = list(zip(left, right, strict=True))
    if operator in ("=", "<>"):
        return _connect(Form.AND if operator == "=" else Form.OR, [call(operator, *pair) for pair in pairs])
    if len(pairs) > _MAX_ORDERED_FIELDS:
        raise _unsupported(f"ordering rows of more than {_MAX_ORDERED_FIELDS} fields")
    test = call(operator, *pairs.pop())
    for pair in reversed(pairs):  # The first pair that differs decides.
        test = _connect(Form.OR, [call(operator[0], *pair), _connect(Form.AND, [call("=", *pair), test])])
    return test


def _comparable(left: Expr, right: Expr) -> list[Expr]:
    return convert(resolve("=", [left.type, right.type]), [left, right])


def _connect(word: Form, conditions: Sequence[Expr]) -> Expr:
    if len(conditions) == 1:
        return conditions[0]
    return construct(word, placeholders(len(conditions), f" {word} "), conditions, BOOL)


def _negate(condition: Expr) -> Expr:
    return construct(Form.NOT, "NOT {0}", [condition], BOOL)


def _in_list(operator: str, value: Expr, items: Sequence[Expr]) -> Expr:
    """As in PostgreSQL, two or more constants take one common type, and the rest are compared one by one."""
    constants: list[Expr] = [item for item in items if isinstance(item, Constant)]
    common = common_type([each.type for each in (value, *constants)]) if len(constants) > 1 else None
    tests = [call(operator, value, item) for item in items if not (common and isinstance(item, Constant))]
    if common:
        array = _array([cast(item, common.bare) for item in constants], common.bare)
        tests.append(_quantified(operator, "ANY" if operator == "=" else "ALL", value, array))
    return _connect(Form.OR if operator == "=" else Form.AND, tests)


def _array(elements: Sequence[Expr], element_type: Type | None = None) -> Constant:
    if element_type is None:
        elements, element_type = unify("ARRAY", elements)
    constants = [element.sql for element in elements if isinstance(element, Constant)]
    if len(constants) < len(elements):
        raise _unsupported("an array of columns")
    return Constant(f"ARRAY[{', '.join(constants)}]::{element_type.array.sql}", element_type.array)


def _quantified(operator: str, quantifier: str, value: Expr, array: Expr) -> Expr:
    if not isinstance(array, Constant):
        raise _unsupported(f"{quantifier} over an array column")
    element = Constant("NULL", array.type if array.type == UNKNOWN else array.type.element)
    comparison = resolve(operator, [value.type, element.type])
    array = cast(array, parameter_type(comparison.parameters[1], [value, element]).array)
    sql = f"{{0}} {operator} {quantifier} ({{1}})"
    function = Function(
        quantified(operator, quantifier), comparison.parameters, "bool", sql, sql, guard=Guard.NONE
    )
    return apply(function, [convert(comparison, [value, element])[0], array], BOOL)


def _case(syntax: pb.CaseExpr, scope: Scope) -> Expr:
    arms = [arm.case_when for arm in syntax.args]
    if syntax.HasField("arg"):
        subject = known(bind(syntax.arg, scope))
        conditions = [call("=", subject, bind(arm.expr, scope)) for arm in arms]
    else:
        conditions = [bind_condition(arm.expr, scope) for arm in arms]
    otherwise = bind(syntax.defresult, scope) if syntax.HasField("defresult") else Constant("NULL", UNKNOWN)
    # PostgreSQL lets the ELSE speak first about the result's type.
    results, result_type = unify("CASE", [otherwise, *(bind(arm.result, scope) for arm in arms)])
    whens = " ".join(f"WHEN {{{len(results) + at}}} THEN {{{at + 1}}}" for at in range(len(arms)))
    return construct(Form.CASE, f"CASE {whens} ELSE {{0}} END", [*results, *conditions], result_type)


def _choose(name: Form, arguments: Sequence[Expr]) -> Expr:
    return construct(name, f"{name}({placeholders(len(arguments))})", *unify(name, arguments))
