"""Turn an expression's syntax into a typed expression, or refuse it."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import TooLarge, Unsupported
from pgveil.rewriter.function import Form, Function, Guard, quantified
from pgveil.rewriter.plan import Call, Constant, Expr
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.scalar.array_functions import SUBSCRIPT, among_elements, array_of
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
from pgveil.rewriter.scalar.citext import operator_for
from pgveil.rewriter.scalar.formats import reading
from pgveil.rewriter.scalar.functions import COMPARISONS
from pgveil.rewriter.scalar.guards import MAX_FIXED_BYTES
from pgveil.rewriter.scalar.regex_functions import check_call, takes_regex
from pgveil.rewriter.scalar.signatures import BY_FORMAT
from pgveil.rewriter.scalar.text_functions import PATTERN_MATCHES, REGEX_MATCHES, concatenation
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name, integer, strings, unwrap, value_function_name
from pgveil.rewriter.types import (
    BOOL,
    CATEGORIES,
    ELEMENTS,
    FLOAT8,
    INT4,
    STRINGS,
    TEXT,
    UNKNOWN,
    Type,
    common_type,
)

_CLOCKS = {
    "current_date": "date",
    "current_timestamp": "timestamptz",
    "localtimestamp": "timestamp",
    "localtime": "time",
}
_INTERVAL_PARTS = ("years", "months", "weeks", "days", "hours", "mins", "secs")
_MAX_ORDERED_FIELDS = 32
_MAX_LISTED_COLUMNS = 100
# `concat` prints a boolean as t or f, keeps padding and drops a /32, which a cast to text does not.
_PRINTED_OTHERWISE = ("bool", "bpchar", "inet")
_PATHS = {
    f"{kind}_extract_path{ending}": operator
    for kind in ("json", "jsonb")
    for ending, operator in (("", "#>"), ("_text", "#>>"))
}
_INTERVAL_FIELDS = {4: "year", 2: "month", 8: "day", 1024: "hour", 2048: "minute", 4096: "second"}
_CONSTRUCTS = {
    "SubLink": "a subquery",
    "RowExpr": "a row constructor",
    "CollateClause": "COLLATE",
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
        case pb.A_Indirection():
            return _subscripts(bind(syntax.arg, scope), syntax.indirection, scope)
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
    is_built_in = name in CATEGORIES and name not in ("enum", "citext")
    target = Type(name) if is_built_in else scope.enums.get(strings(syntax.type_name.names))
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


def _callee(names: Sequence[pb.Node], scope: Scope) -> str:
    """A function's or an operator's name. Those of citext may have its schema in front."""
    *schema, name = strings(names)
    return name if (*schema, "citext") in scope.enums else builtin_name(names)


def _for_callee(names: Sequence[pb.Node], argument: Expr) -> Expr:
    """What is asked for in pg_catalog takes citext as text."""
    is_built_in = strings(names)[:-1] == ("pg_catalog",)
    return cast(argument, TEXT) if is_built_in and argument.type.kind == "citext" else argument


def _function(syntax: pb.FuncCall, scope: Scope) -> Expr:
    name = _callee(syntax.funcname, scope)
    if syntax.HasField("over"):
        raise _unsupported(f"the window function {name}")
    if syntax.func_variadic or syntax.agg_star or not name[0].isalpha():
        raise _unsupported(f"this call of {name}")
    if name == "make_interval":
        return _make_interval(syntax.args, scope)
    arguments = [_for_callee(syntax.funcname, each) for each in _bind_all(syntax.args, scope)]
    if name in _PATHS and len(arguments) > 1:
        return call(_PATHS[name], arguments[0], _array([cast(key, TEXT) for key in arguments[1:]], TEXT))
    if name in ("concat", "concat_ws") and arguments:
        parts = [each if each.type.kind in _PRINTED_OTHERWISE else cast(each, TEXT) for each in arguments]
        if name == "concat_ws":
            parts[0] = cast(parts[0], TEXT)
        return apply(concatenation(name, [part.type.kind for part in parts]), parts, TEXT)
    if name in ("date", "text") and len(arguments) == 1:
        return cast(arguments[0], Type(name))
    result = call(name, *arguments)
    if isinstance(result, Call) and (result.function.total == BY_FORMAT or takes_regex(result.function)):
        _check_written(result.function, syntax.args[1:], scope)
    return result


def _check_written(function: Function, constants: Sequence[pb.Node], scope: Scope) -> None:
    """Only some patterns and formats are allowed. Refused this early, public rows still go to the stage."""
    written = [each.a_const.sval.sval.encode() for each in constants if each.a_const.HasField("sval")]
    if len(written) == len(constants) and all(len(each) <= MAX_FIXED_BYTES for each in written):
        with suppress(TooLarge):  # `constants.py` reports that.
            if takes_regex(function):
                check_call(function, written)
            else:
                reading(function.name, function.sql, written[0])
            return
    if not scope.owners:
        raise Unsupported(f"this use of {function.name} is not supported here", hint="Move it to WHERE.")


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
    name = _callee(syntax.name, scope)
    if not syntax.HasField("lexpr"):
        return call(name, bind(syntax.rexpr, scope))
    left = _for_callee(syntax.name, bind(syntax.lexpr, scope))
    match syntax.kind:
        case pb.AEXPR_OP if name == "||":
            return _append(left, bind(syntax.rexpr, scope))
        case pb.AEXPR_OP | pb.AEXPR_LIKE | pb.AEXPR_ILIKE | pb.AEXPR_SIMILAR:
            return call(name, left, bind(syntax.rexpr, scope))
        case pb.AEXPR_DISTINCT | pb.AEXPR_NOT_DISTINCT:
            test = "IS DISTINCT FROM" if syntax.kind == pb.AEXPR_DISTINCT else "IS NOT DISTINCT FROM"
            return _distinct_from(test, _comparable(left, bind(syntax.rexpr, scope)))
        case pb.AEXPR_NULLIF:
            return _null_if(_comparable(left, bind(syntax.rexpr, scope)))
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


def _distinct_from(test: str, pair: Sequence[Expr]) -> Expr:
    """The syntax takes no schema for its operator, which citext needs."""
    if pair[0].type.kind != "citext":
        return construct(test, f"{{0}} {test} {{1}}", pair, BOOL)
    same = f"COALESCE({{0}} {operator_for('=', pair[0].type)} {{1}}, num_nulls({{0}}, {{1}}) = 2)"
    return construct(test, same if "NOT" in test else f"NOT {same}", pair, BOOL)


def _null_if(pair: Sequence[Expr]) -> Expr:
    sql = "NULLIF({0}, {1})"
    if pair[0].type.kind == "citext":
        sql = f"CASE WHEN {{0}} {operator_for('=', pair[0].type)} {{1}} THEN NULL ELSE {{0}} END"
    return construct(Form.NULLIF, sql, pair, pair[0].type)


def _append(left: Expr, right: Expr) -> Expr:
    """Beside a string, any value but an array is cast to text. A bare literal can be jsonb or bytea too."""
    kinds = {left.type.kind, right.type.kind}
    has_its_own = kinds & {"opaque", "array"} or kinds in ({"jsonb", "unknown"}, {"bytea", "unknown"})
    if kinds & {*STRINGS, "citext", "unknown"} and not has_its_own:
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
    common = None if value.type.is_array else common  # Arrays do not nest.
    tests = [call(operator, value, item) for item in items if not (common and isinstance(item, Constant))]
    if common:
        array = _array([cast(item, common.bare) for item in constants], common.bare)
        tests.append(_quantified(operator, "ANY" if operator == "=" else "ALL", value, array))
    return _connect(Form.OR if operator == "=" else Form.AND, tests)


def _array(elements: Sequence[Expr], element_type: Type | None = None) -> Expr:
    if element_type is None:
        elements, element_type = unify("ARRAY", elements)
    constants = [element.sql for element in elements if isinstance(element, Constant)]
    if len(constants) == len(elements):
        return Constant(f"ARRAY[{', '.join(constants)}]::{element_type.array.sql}", element_type.array)
    if element_type.kind not in ELEMENTS:
        raise _unsupported(f"an array of {element_type.label} columns")
    if len(elements) > _MAX_LISTED_COLUMNS:
        raise _unsupported(f"an array of over {_MAX_LISTED_COLUMNS} columns")
    return apply(array_of(element_type.kind, len(elements)), elements, element_type.array)


def _subscripts(array: Expr, steps: Sequence[pb.Node], scope: Scope) -> Expr:
    """A subscript out of range gives NULL, and a slice is cut to the array."""
    if not array.type.is_array or not all(step.HasField("a_indices") for step in steps):
        raise _unsupported(f"a subscript or field of {array.type.label}")
    arguments, sql = [array], "({0})"
    for indices in (step.a_indices for step in steps):
        places = []
        for end in ("lidx", "uidx") if indices.is_slice else ("uidx",):
            places.append(f"{{{len(arguments)}}}" if indices.HasField(end) else "")
            if indices.HasField(end):
                arguments.append(cast(bind(getattr(indices, end), scope), INT4))
        sql += f"[{':'.join(places)}]"
    return construct(SUBSCRIPT, sql, arguments, array.type if ":" in sql else array.type.element)


def _quantified(operator: str, quantifier: str, value: Expr, array: Expr) -> Expr:
    element = Constant("NULL", array.type if array.type == UNKNOWN else array.type.element)
    comparison = resolve(operator, [value.type, element.type])
    array = cast(array, parameter_type(comparison.parameters[1], [value, element]).array)
    value = convert(comparison, [value, element])[0]
    if not isinstance(array, Constant):
        return apply(among_elements(operator, quantifier, *comparison.parameters), [value, array], BOOL)
    sql = f"{{0}} {operator_for(operator, value.type, array.type)} {quantifier} ({{1}})"
    function = Function(
        quantified(operator, quantifier), comparison.parameters, "bool", sql, sql, guard=Guard.NONE
    )
    return apply(function, [value, array], BOOL)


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
