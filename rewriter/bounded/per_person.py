"""The first step of the bounded SQL: a row for each person and group, with that person's norms."""

from collections.abc import Iterable, Sequence

from pgveil.model.release import Mechanism, ReleaseSpec
from pgveil.rewriter.bounded import kept
from pgveil.rewriter.bounded.keys import KeySpelling
from pgveil.rewriter.bounded.profiles import counts_followed
from pgveil.rewriter.bounded.totals import MAX_MEASURE_DIGITS, PersonTotal, TotalKind
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import ColumnValue, Expr, Release
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.scalar.spellings import as_text, spelt_once
from pgveil.rewriter.trees import is_call, nodes
from pgveil.rewriter.types import FLOATS

# In the arrays of one person's values in one group, together. An array fails at 1 GB.
MAX_KEPT_VALUES = 4_000_000


def select(columns: Iterable[str], source: str, group_by: Sequence[str] = ()) -> str:
    return f"SELECT {', '.join(columns)}\n{source}" + (
        f"\nGROUP BY {', '.join(group_by)}" if group_by else ""
    )


def nested(sql: str) -> str:
    return f"(\n{sql}\n)"


def _one_of(value: str) -> str:
    """The hash of one of a person's values. People with the same few values must not all pick the least."""
    pair = f"ARRAY[hashtextextended({value}, seed), hashtextextended({value}, 0)]"
    return f"(min({pair}) FILTER (WHERE {value} IS NOT NULL))[2]"


def _is_stored(value: Expr | None) -> bool:
    """Whether it is a table's column, but for the test that makes it exact."""
    column = value.arguments[0] if is_call(value, Form.EXACT) else value
    return isinstance(column, ColumnValue) and not column.definition and column.type.kind not in FLOATS


class PerPerson:
    """Its columns: the keys, the sensitive ones, `groups`, each total{i}, norm{i}, dot{i} and values{i}."""

    def __init__(
        self,
        release: Release,
        totals: Sequence[PersonTotal],
        spec: ReleaseSpec,
        render: Renderer,
        sharded: bool,
    ) -> None:
        self._sharded = sharded  # A sort or a collation of our own would keep the grouping from the shards.
        self._release, self._spec, self._render, self.totals = release, spec, render, totals
        self._spelling = KeySpelling(render, sharded)
        self.keys = {f"key{at}": key for at, key in enumerate(release.keys or ())}
        self.sensitive_columns = {
            f"sensitive{at}": each.diversity for at, each in enumerate(release.sensitive_columns)
        }
        self.normed = [
            at for at, contribution in enumerate(spec.contributions) if contribution.grid or totals[at].bound
        ]
        self._inputs = {self._input(total): f"value{at}" for at, total in enumerate(totals) if total.value}

    def sql(self) -> str:
        """Norms are taken over all of a person's groups, whether or not those pass the HAVING."""
        arrays = [f"values{at}" for at, total in enumerate(self.totals) if total.keeps_values]
        columns = [
            *self.keys,
            *self.sensitive_columns,
            *(f"total{at}" for at in range(len(self.totals))),
            *arrays,
        ]
        source = f"FROM {nested(self._totals())} per_person"
        columns += [f"{self._dot(*pair)} AS dot{pair[0]}" for pair in counts_followed(self._spec).items()]
        if self._release.one_group_each:
            return select(
                [*columns, "1 AS groups", *(f"abs({self._size(at)}) AS norm{at}" for at in self.normed)],
                source,
            )
        norms = [f"{self._norm(at)} AS norm{at}" for at in self.normed]
        # The order fixes how the float sum rounds, so that no one else's rows can.
        frame = f"ORDER BY {', '.join(self.keys)} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
        everyone = select([*columns, "count(*) OVER person AS groups", *norms], source)
        everyone += f"\nWINDOW person AS (PARTITION BY person {frame})"
        return f"SELECT * FROM {nested(everyone)} everyone WHERE groups <= {self._spec.max_groups}"

    def shown_keys(self) -> list[str]:
        """A group's key is one member's spelling of it, such as 1.00 or -0, until it is made the same."""
        return [self._spelling.normalised(key, name) for name, key in self.keys.items()]

    def _rows(self) -> str:
        release, expression = self._release, self._render.expression
        columns = [] if release.one_row_each else [f"{expression(release.person)} AS person"]
        columns += [f"{self._spelling.grouped(key)} AS {name}" for name, key in self.keys.items()]
        columns += [
            f"{expression(as_text(each.column))} AS {name}"
            for name, each in zip(self.sensitive_columns, release.sensitive_columns, strict=True)
        ]
        if self.sensitive_columns and not release.one_row_each:
            columns.append(f"{self._seed()} AS seed")
        columns += [f"{sql} AS {name}" for sql, name in self._inputs.items()]
        rows = select(columns, self._render.relation(release.rows))
        if not release.one_row_each and (arrays := sum(total.keeps_array for total in self.totals)):
            size = f"count(*) OVER (PARTITION BY {', '.join(['person', *self.keys])}) AS size"
            sized = select(["*", size], f"FROM {nested(rows)} unsized")
            return f"FROM {nested(sized)} owned_rows WHERE size <= {MAX_KEPT_VALUES // arrays}"
        if not (release.one_group_each or self._sharded):
            # One parallel sort serves both the grouping and the window, and beats hashing so many pairs.
            rows += f"\nORDER BY person, {', '.join(self.keys)} OFFSET 0"
        elif self._repeats_dear_values():
            rows += "\nOFFSET 0"  # Or PostgreSQL computes a value again wherever it is used.
        return f"FROM {nested(rows)} owned_rows"

    def _seed(self) -> str:
        """A person who is named by their row's place gets none, since other people's rows decide that."""
        if any(isinstance(node, ColumnValue) and node.name == "ctid" for node in nodes(self._release)):
            return "0"
        return f"hashtextextended({self._render.expression(as_text(self._release.person))}, 0)"

    def _repeats_dear_values(self) -> bool:
        if self._release.one_row_each:  # A value is then its own total, and its norm and factor read it too.
            summed = (total.value for total in self.totals if total.kind is TotalKind.SUM)
            return any(total.keeps_values for total in self.totals) or not all(map(_is_stored, summed))
        return not self._sharded and any(total.degree > 1 for total in self.totals)

    def _totals(self) -> str:
        if self._release.one_row_each:
            columns = [each for at in range(len(self.totals)) for each in self._of_one_row(at)]
            return select([*self.keys, *self.sensitive_columns, *columns], self._rows())
        columns = [each for at in range(len(self.totals)) for each in self._of_rows(at)]
        group_by = ["person", *self.keys]
        return select(
            [*group_by, *(f"{_one_of(name)} AS {name}" for name in self.sensitive_columns), *columns],
            self._rows(),
            group_by,
        )

    def _of_one_row(self, at: int) -> Iterable[str]:
        total = self.totals[at]
        value = self._inputs[self._input(total)] if total.value else "1"
        yield f"{value if total.kind is TotalKind.SUM else f'num_nonnulls({value})'} AS total{at}"
        yield from kept.of_one_row(total, value, at)

    def _of_rows(self, at: int) -> Iterable[str]:
        total = self.totals[at]
        value = self._inputs[self._input(total)] if total.value else "*"
        match total.kind:
            case TotalKind.SUM:
                yield f"sum({value}) AS total{at}"
            case TotalKind.PRESENCE:
                yield f"LEAST(count({value}), 1) AS total{at}"
            case TotalKind.COUNT:
                yield f"count({value}) AS total{at}"
            case _:
                yield from kept.of_rows(total, value, at)

    def _input(self, total: PersonTotal) -> str:
        assert total.value is not None
        if total.kind is not TotalKind.DISTINCT:
            return self._render.expression(total.value)
        return kept.counted(spelt_once(total.value), self._render, self._spelling.comparable, self._sharded)

    def _norm(self, at: int) -> str:
        if self.totals[at].mechanism is Mechanism.LAPLACE:
            return f"sum(abs({self._size(at)})) OVER person"
        return f"sqrt(sum({self._size(at)} ^ 2) OVER person)"

    def _dot(self, at: int, count: int) -> str:
        product = f"{self._size(at)} * {self._size(count)}"
        if self._could_underflow(at):
            product += f" * sign(total{at})::float8"
        return product if self._release.one_group_each else f"sum({product}) OVER person"

    def _could_underflow(self, at: int) -> bool:
        """Whether a total's square could, as a float8."""
        scale = self.totals[at].size.scale
        return scale is None or scale > MAX_MEASURE_DIGITS

    def _size(self, at: int) -> str:
        if self._could_underflow(at):
            return f"GREATEST(abs(total{at}), 1e-{MAX_MEASURE_DIGITS})::float8"
        return f"total{at}::float8"
