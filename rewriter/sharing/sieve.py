"""Have the source say which stored values a release's tests keep, and which of its groups they fall in.

The SQL names no table. So comparisons, collations and time zones are PostgreSQL's own.
"""

from collections.abc import Collection, Iterable, Sequence, Set
from typing import Any

from pgveil.model.question import Sieve
from pgveil.model.release import Value, key_order
from pgveil.rewriter.bounded.keys import KeySpelling
from pgveil.rewriter.plan import ColumnValue, Expr
from pgveil.rewriter.render import Renderer, constant_rows
from pgveil.rewriter.sharing.buckets import first_day, witnesses
from pgveil.rewriter.sharing.naming import Naming, View, is_plain
from pgveil.rewriter.trees import columns_in, substitute
from pgveil.rewriter.types import INT4, Type

# Where clocks go back at midnight, a day begins before the instant that its name is read as.
_BEGINS_ONCE = "(t0.c0::timestamptz - interval '1 microsecond')::timestamp < t0.c0"


class Sifting:
    """Of one view's values."""

    def __init__(self, naming: Naming, view: View) -> None:
        self._values, self._view = naming.values, view
        self._known = view.bucket.moment if view.bucket else view.key
        self._value = ColumnValue(0, "c0", Type("date") if view.bucket else view.key.type)
        self.tests = {name: test for name, test in naming.tests.items() if self._decides(test)}
        self.keys = {at: key for at, key in enumerate(naming.release.keys or ()) if self._decides(key)}

    def _decides(self, expr: Expr) -> bool:
        return is_plain(expr) and columns_in(substitute(expr, {self._known: self._value})) == [self._value]

    def candidates(self, values: Collection[Value]) -> list[Value]:
        """Those that it can be run on."""
        usable = (each for each in values if each is None or not self._view.bucket or first_day(each))
        return sorted(usable, key=lambda each: key_order([each]))

    def sql(self, values: Sequence[Value]) -> str:
        """A row for each value: its place, and for each test and key whether it is steady, and what."""
        render, bucket = Renderer(self._values, guarded=True), self._view.bucket
        ends = bucket.ends(self._value) if bucket else (self._value, self._value)

        def at_start(expr: Expr) -> Expr:
            return substitute(expr, {self._known: ends[0]})

        def is_steady(expr: Expr) -> str:
            same = [
                " IS NOT DISTINCT FROM ".join(
                    render.expression(substitute(each, {self._known: end})) for end in ends
                )
                for each in (witnesses(expr, self._values) if bucket else ())
            ]
            if bucket and bucket.moment.type.kind == "timestamptz":
                same.append(f"({_BEGINS_ONCE}) IS NOT FALSE")
            return " AND ".join(f"({each})" for each in same) or "true"

        columns = ["t0.c1"]
        for test in self.tests.values():
            columns += [is_steady(test), f"{render.expression(at_start(test))} IS TRUE"]
        for key in self.keys.values():
            columns += [is_steady(key), KeySpelling(render).printed(key, at_start(key))]
        rows = [[value, b"%d" % place] for place, value in enumerate(values)]
        return f"SELECT {', '.join(columns)}\nFROM ({constant_rows([self._value.type, INT4], rows)}) t0"

    def sieve(
        self, values: Sequence[Value], records: Iterable[Sequence[Any]], possible: Set[Value] | None
    ) -> Sieve:
        found: list[dict[Value, Any]] = [{} for _ in (*self.tests, *self.keys)]
        for place, *cells in records:
            for results, is_steady, result in zip(found, cells[::2], cells[1::2], strict=True):
                if is_steady:
                    results[values[place]] = result
        of_tests, of_keys = found[: len(self.tests)], found[len(self.tests) :]
        return Sieve(
            dict(zip(self.tests, of_tests, strict=True)), dict(zip(self.keys, of_keys, strict=True)), possible
        )
