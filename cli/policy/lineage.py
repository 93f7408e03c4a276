"""Which stored columns each column of a query is made from, on sqlglot's syntax tree.

sqlglot's own `lineage` loses whole rows, functions in FROM, EXISTS and named windows without a word. Here
what cannot be told apart counts as made from all that it could be. Conditions that only pick rows are not
followed, except inside a subquery that gives a value.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from pgveil.model.policy import Name

Stored = tuple[Name, str]
Finder = Callable[
    [str, str], tuple[Name, Sequence[str]]
]  # A table and its columns, by schema (or "") and name.


class Untraceable(Exception):
    pass


class Output(NamedTuple):
    name: str
    made_from: frozenset[Stored] = frozenset()
    copy_of: frozenset[Stored] = frozenset()  # Those of them whose values it passes on unchanged.


class Lineage(NamedTuple):
    outputs: Sequence[Output]
    tables: frozenset[Name]  # All that it reads.


@dataclass(slots=True)
class _Scope:
    ctes: Mapping[str, Sequence[Output]]
    outer: "_Scope | None" = None
    sources: dict[str, Sequence[Output]] = field(default_factory=dict)  # By alias.
    columns: list[Output] = field(default_factory=list)  # As `*` gives them.
    unnamed: list[Output] = field(default_factory=list)  # Functions in FROM, whose columns are not known.
    windows: dict[str, exp.Expr] = field(default_factory=dict)

    def chain(self) -> Iterator["_Scope"]:
        yield self
        if self.outer:
            yield from self.outer.chain()


def trace(sql: str, find: Finder) -> Lineage:
    try:
        [tree] = [each for each in sqlglot.parse(sql, "postgres") if isinstance(each, exp.Query | exp.Values)]
    except (sqlglot.errors.SqlglotError, ValueError):
        raise Untraceable("its SQL is not one query that sqlglot can read") from None
    tracer = _Tracer(find)
    outputs = tracer.query(normalize_identifiers(tree, "postgres"), _Scope({}))
    return Lineage(outputs, frozenset(tracer.tables))


def _mixed(name: str, parts: Iterable[Output]) -> Output:
    return Output(name, frozenset().union(*(each.made_from for each in parts)))


def _either(name: str, parts: Sequence[Output]) -> Output:
    return _mixed(name, parts)._replace(copy_of=frozenset().union(*(each.copy_of for each in parts)))


def _renamed(outputs: Sequence[Output], node: exp.Expr) -> list[Output]:
    names = node.alias_column_names
    return [
        *(each._replace(name=name) for name, each in zip(names, outputs, strict=False)),
        *outputs[len(names) :],
    ]


def _is_join_in_brackets(node: exp.Expr) -> bool:
    if not isinstance(node, exp.Subquery) or isinstance(first := node.this, exp.Select | exp.SetOperation):
        return False
    return isinstance(first, exp.Table) or bool(first.args.get("joins")) or _is_join_in_brackets(first)


class _Tracer:
    def __init__(self, find: Finder) -> None:
        self._find = find
        self.tables: set[Name] = set()

    def query(self, node: exp.Expr, outer: _Scope, picking: list[Output] | None = None) -> list[Output]:
        """`picking` is given what the query's conditions read."""
        scope = _Scope(self._ctes(node, outer), outer)
        match node:
            case exp.Select():
                return self._select(node, scope, [] if picking is None else picking)
            case exp.SetOperation():
                left, right = (self.query(side, scope, picking) for side in (node.left, node.right))
                if len(left) != len(right):
                    return [_mixed(each.name, left + right) for each in left]
                return [_either(one.name, (one, other)) for one, other in zip(left, right, strict=True)]
            case exp.Subquery() | exp.Paren():
                return self.query(node.this, scope, picking)
            case exp.Values():
                rows = [[self._value(each, scope) for each in row.expressions] for row in node.expressions]
                return [_either(f"column{at}", cells) for at, cells in enumerate(zip(*rows, strict=False), 1)]
        raise Untraceable(f"it has a {node.key} where a query belongs")

    def _ctes(self, node: exp.Expr, outer: _Scope) -> dict[str, Sequence[Output]]:
        ctes = dict(outer.ctes)
        clause = node.args.get("with_")
        for cte in clause.expressions if clause else ():
            scope = _Scope(ctes, outer)
            if clause and clause.recursive and isinstance(cte.this, exp.SetOperation):
                ctes[cte.alias] = _renamed(self.query(cte.this.left, scope), cte)
                while ctes[cte.alias] != (outputs := _renamed(self.query(cte.this, scope), cte)):
                    ctes[cte.alias] = outputs
            else:
                ctes[cte.alias] = _renamed(self.query(cte.this, scope), cte)
        return ctes

    def _select(self, node: exp.Select, scope: _Scope, picking: list[Output]) -> list[Output]:
        scope.windows = {each.name: each for each in node.args.get("windows") or ()}
        if start := node.args.get("from_"):
            scope.columns = self._from(start.this, scope, picking)
        self._join(node, scope, picking)
        outputs = []
        for item in node.expressions:
            if isinstance(item, exp.Star):
                outputs += scope.columns
            elif isinstance(item, exp.Column) and item.is_star:
                outputs += self._source(item.table, scope)
            elif isinstance(item, exp.Dot) and item.is_star:
                raise Untraceable("it spreads a record over columns with .*")
            else:
                value = self._value(item.unalias(), scope)
                outputs.append(value._replace(name=item.output_name or _function_name(item)))
        later = replace(scope, columns=scope.columns + outputs)  # These clauses can name an output too.
        clauses = (node.args.get(name) for name in ("where", "group", "having", "order", "distinct", "limit"))
        picking += [self._value(clause, later) for clause in clauses if clause]
        return outputs

    def _join(self, node: exp.Expr, scope: _Scope, picking: list[Output]) -> None:
        for join in node.args.get("joins") or ():
            left = scope.columns
            right = self._from(join.this, scope, picking)
            shared = [each.name for each in join.args.get("using") or ()]
            if join.method == "NATURAL":
                shared = [each.name for each in left if any(each.name == other.name for other in right)]
            merged = [_either(name, [each for each in left + right if each.name == name]) for name in shared]
            scope.columns = merged + [each for each in left + right if each.name not in shared]
            picking += merged
            if condition := join.args.get("on"):
                picking.append(self._value(condition, scope))

    def _from(self, item: exp.Expr, scope: _Scope, picking: list[Output]) -> list[Output]:
        inner = item.this if isinstance(item, exp.Lateral) else item
        if _is_join_in_brackets(inner):
            joined = _Scope(scope.ctes, scope, scope.sources, unnamed=scope.unnamed)
            joined.columns = self._from(inner.this, joined, picking)
            self._join(inner.this, joined, picking)
            outputs = joined.columns
        elif isinstance(inner, exp.Subquery | exp.Values):
            outputs = _renamed(self.query(inner, scope, picking), inner)
        elif isinstance(inner, exp.Table) and isinstance(inner.this, exp.Identifier):
            outputs = self._table(inner, scope)
        else:
            function = inner.this if isinstance(inner, exp.Table) else inner
            result = _mixed(item.alias or _function_name(function), self._read(function, scope))
            scope.unnamed.append(result)
            ordinality = (
                [offset.name] if isinstance(offset := item.args.get("offset"), exp.Identifier) else []
            )
            names = [*item.alias_column_names, *ordinality] or [result.name]
            outputs = [result._replace(name=name) for name in names]
        scope.sources[item.alias or inner.alias_or_name] = outputs = _renamed(outputs, item)
        return outputs

    def _table(self, table: exp.Table, scope: _Scope) -> list[Output]:
        if not table.db and table.name in scope.ctes:
            return list(scope.ctes[table.name])
        name, columns = self._find(table.db, table.name)
        self.tables.add(name)
        return [Output(each, frozenset({(name, each)}), frozenset({(name, each)})) for each in columns]

    def _source(self, alias: str, scope: _Scope) -> Sequence[Output]:
        for each in scope.chain():
            if alias in each.sources:
                return each.sources[alias]
        raise Untraceable(f'it reads "{alias}", which is in no FROM')

    def _value(self, node: exp.Expr, scope: _Scope) -> Output:
        bare = node
        while isinstance(bare, exp.Paren | exp.Cast):
            bare = bare.this
        if isinstance(bare, exp.Column) and not bare.is_star:
            return self._column(bare, scope)
        return _mixed("", self._read(node, scope))

    def _read(self, node: exp.Expr, scope: _Scope) -> list[Output]:
        if isinstance(node, exp.Column):
            return list(self._source(node.table, scope)) if node.is_star else [self._column(node, scope)]
        if isinstance(node, exp.Query):
            found: list[Output] = []
            outputs = self.query(node, scope, found)
            return found if isinstance(node.parent, exp.Exists) else found + outputs
        parts = list(node.iter_expressions())
        if isinstance(node, exp.Window) and node.alias in scope.windows:
            parts.append(scope.windows[node.alias])
        return [each for part in parts for each in self._read(part, scope)]

    def _column(self, column: exp.Column, scope: _Scope) -> Output:
        name = column.name
        if column.table:
            source = self._source(column.table, scope)
            found = [each for each in source if each.name == name]
            return _either(name, found) if found else _mixed(name, source)
        for each in scope.chain():
            if found := [output for output in each.columns if output.name == name]:
                return _either(name, found)
            if name in each.sources:  # A whole row.
                return _mixed(name, each.sources[name])
        return _mixed(name, (output for each in scope.chain() for output in each.unnamed))


def _function_name(node: exp.Expr) -> str:
    """What PostgreSQL calls a column that has no alias."""
    return node.sql("postgres").partition("(")[0].lower()
