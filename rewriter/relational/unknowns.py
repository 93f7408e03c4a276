"""`NULL IN (subquery)` is false if the subquery has no rows, and otherwise NULL.

Over everyone's rows, one person could decide which. So the plan always gives NULL, and a query that can tell
that from false is refused. Likewise where the subquery can give a NULL, which turns every false into NULL.
"""

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import uncast
from pgveil.rewriter.plan import Call, Expr, Filter, Join, Node
from pgveil.rewriter.trees import is_call, operands, with_parts


def check_unknowns(
    node: Node, *, null_is_false: bool = False, present: frozenset[Expr] = frozenset()
) -> Node:
    """`present`: values that are not NULL wherever the node's result matters. Returns the node."""
    if is_call(node, Form.IN_EVERYONES) and not null_is_false:
        if len(node.arguments) == 1:
            raise Unsupported(
                "this IN or NOT IN depends on whether anyone at all has a NULL in the subquery",
                hint="Use EXISTS or NOT EXISTS. Or compare one column, with IS NOT NULL on both sides.",
            )
        if uncast(node.arguments[1]) not in present:
            raise Unsupported(
                "IN or NOT IN of a NULL depends on whether anyone at all is in the subquery",
                hint="Put x IS NOT NULL AND before the test, or use EXISTS or NOT EXISTS.",
            )
    tests: tuple[Expr | None, ...] = ()
    if isinstance(node, Filter | Join):
        tests = (node.condition,)
    elif is_call(node, Form.AND, Form.OR):
        connective, settles = (Form.AND, "IS NOT NULL") if is_call(node, Form.AND) else (Form.OR, "IS NULL")
        siblings = (each for each in operands(connective, node) if isinstance(each, Call))
        present |= {uncast(each.arguments[0]) for each in siblings if each.function.name == settles}
        tests = node.arguments if null_is_false else ()
    elif is_call(node, Form.CASE, Form.FILTER):
        tests = node.arguments[(len(node.arguments) + 1) // 2 :]
    elif isinstance(node, Call) and node.function.name in ("IS TRUE", "IS NOT TRUE"):
        tests = node.arguments
    return with_parts(
        node,
        lambda part: check_unknowns(part, null_is_false=any(part is each for each in tests), present=present),
    )
