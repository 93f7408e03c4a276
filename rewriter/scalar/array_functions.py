"""The allow-list's functions of arrays."""

from collections.abc import Iterator
from itertools import combinations, permutations

from pgveil.rewriter.function import Form, Function
from pgveil.rewriter.scalar.guards import MAX_STRING_BYTES, MAX_TEXT_BYTES, searchable, small_array, when
from pgveil.rewriter.scalar.signatures import define
from pgveil.rewriter.types import ELEMENTS, INTEGERS, STRINGS

ARRAY_OF, SUBSCRIPT = "array of", "subscript"
AMONG_ELEMENTS = "ANY or ALL of an array"
ARRAY_MATCHES = ("&&", "@>", "<@")
ARRAY_SEARCHES = (AMONG_ELEMENTS, "array_position", "array_remove")

# No setting of the session changes how these are printed.
_PLAINLY_PRINTED = (*STRINGS, *INTEGERS, "bool", "uuid", "enum")
_LONGEST_MADE = 3 * MAX_TEXT_BYTES  # Quotes and escapes can double a string.
_MOST_COMPARED_BYTES = 64 * MAX_TEXT_BYTES


def array_functions() -> Iterator[Function]:
    for kind in ELEMENTS:
        yield from _of_any_element(kind, f"{kind}[]")
    separators = f"cardinality({{0}})::int8 * octet_length({{1}}) <= {MAX_TEXT_BYTES}"
    for kind in _PLAINLY_PRINTED:
        fits = f"{small_array('{0}')} AND {separators}"
        yield define("array_to_string", f"{kind}[] text", "text", only_if=fits, longest=_LONGEST_MADE)
    fits = f"octet_length({{0}}) <= {MAX_STRING_BYTES} AND COALESCE({searchable('{0}', '{1}')}, true)"
    yield define("string_to_array", "text text", "text[]", only_if=fits, longest=10 * MAX_STRING_BYTES)


def array_casts() -> Iterator[Function]:
    """To text, and to an array that holds every element."""
    pairs = [*combinations((*INTEGERS, "numeric"), 2), *permutations(("text", "varchar"))]
    casts = [(f"{source}[]", f"{target}[]") for source, target in pairs]
    casts += [(f"{kind}[]", target) for kind in _PLAINLY_PRINTED for target in STRINGS]
    for source, target in casts:
        sql = f"{{0}}::{target}"
        yield define(Form.CAST, source, target, only_if=small_array("{0}"), sql=sql, longest=_LONGEST_MADE)


def among_elements(operator: str, quantifier: str, value: str, element: str) -> Function:
    """For an array that is not a constant."""
    sql, fits = f"{{0}} {operator} {quantifier} ({{1}})", _searchable("{1}", "{0}", value)
    return define(AMONG_ELEMENTS, f"{value} {element}[]", "bool", only_if=fits, sql=sql)


def array_of(element: str, count: int) -> Function:
    """ARRAY[a, b]. Requires: `count` of the longest numerics fit into an array."""
    places = [f"{{{at}}}" for at in range(count)]
    sizes = " + ".join(f"COALESCE(octet_length({place}), 0)::int8" for place in places)
    fits = f"{sizes} <= {MAX_TEXT_BYTES}" if element in STRINGS else ""
    sql = f"ARRAY[{', '.join(places)}]"
    return define(ARRAY_OF, " ".join([element] * count), f"{element}[]", only_if=fits, sql=sql)


def _of_any_element(element: str, array: str) -> Iterator[Function]:
    for name in ("cardinality", "array_ndims"):
        yield define(name, array, "int4")
    for name in ("array_length", "array_lower", "array_upper"):
        yield define(name, f"{array} int4", "int4")
    few_pairs = f"cardinality({{0}})::int8 * cardinality({{1}}) <= {MAX_TEXT_BYTES}"
    for name in ARRAY_MATCHES:
        fits = f"{small_array('{0}')} AND {small_array('{1}')} AND {few_pairs}"
        yield define(name, f"{array} {array}", "bool", only_if=fits)
    fits = f"COALESCE(array_ndims({{0}}), 1) = 1 AND {_searchable('{0}', '{1}', element)}"
    yield define("array_position", f"{array} {element}", "int4", only_if=fits)
    yield define("array_remove", f"{array} {element}", array, only_if=fits, longest=MAX_TEXT_BYTES)


def _searchable(array: str, value: str, kind: str) -> str:
    """A long string may be fetched again for each element."""
    if kind not in STRINGS:
        return small_array(array)
    compared = f"cardinality({array})::int8 * COALESCE(octet_length({value}), 0)"
    return when(small_array(array), f"{compared} <= {_MOST_COMPARED_BYTES}")
