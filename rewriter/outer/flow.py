"""Follow released figures through the outer query, and through staged inputs into later releases."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.lineage import Lineage
from pgveil.rewriter.outer.saved import as_release
from pgveil.rewriter.outer.steps import Column, Figure, Figures, Item, Scope, Step, Value, clauses
from pgveil.rewriter.own_relations import Saved
from pgveil.rewriter.plan import Expr, Injected, Input, OutputAggregate, Release, Staged
from pgveil.rewriter.syntax.template import Template, hole, input_of
from pgveil.rewriter.syntax.tree import builtin_name, output_name, parse_one, strings, unwrap, walk
from pgveil.rewriter.trees import column_position, columns_in, nodes

_NONE = Figures()


class Flow:
    """It parses syntax of its own, which its reader may change."""

    def __init__(self, inputs: Mapping[int, Input], outer: Template) -> None:
        self.saved = {at: each.origin for at, each in inputs.items() if isinstance(each.origin, Saved)}
        self.inputs = inputs = {at: as_release(each) for at, each in inputs.items()}
        self.staged: dict[int, Step] = {}
        self.figures: dict[int, list[Figures]] = {}  # By input and column.
        for at, each in inputs.items():
            if isinstance(each.origin, Staged):
                self.staged[at] = self._statement(each.origin.query)
                self.figures[at] = self.staged[at].figures
                continue
            followed = self._followed(at)
            self.figures[at] = [
                frozenset({Figure(at, position)}) if position in followed else _NONE
                for position in range(len(each.types))
            ]
        self.outer = self._statement(outer)

    def release(self, at: int) -> Release:
        origin = self.inputs[at].origin
        assert isinstance(origin, Release)
        return origin

    def aggregate(self, figure: Figure) -> OutputAggregate | None:
        """None for a key that is computed from an earlier release's figures."""
        release = self.release(figure.input)
        position = figure.position - len(release.keys or ())
        return release.aggregates[position] if position >= 0 else None

    def staged_columns(self, release: Release, values: tuple[Expr, ...]) -> set[tuple[int, int]]:
        """The columns with figures that these values of a release read, by staged input and position."""
        if not any(isinstance(node, Injected) and node.input in self.staged for node in nodes(release)):
            return set()
        lineage, found = Lineage(release), set[tuple[int, int]]()
        for column in columns_in(lineage.written_out(values)):
            item = lineage.item(column)
            if isinstance(item, Injected) and item.input in self.staged:
                found.add((item.input, column_position(column)))
        return {(at, position) for at, position in found if any(self.figures[at][position : position + 1])}

    def _followed(self, at: int) -> list[int]:
        """The columns of an input that hold noisy values."""
        if not isinstance(release := self.inputs[at].origin, Release):
            return []
        keys = release.keys or ()
        aggregates = range(len(keys), len(keys) + (0 if release.mode else len(release.aggregates)))
        return [*(at for at, key in enumerate(keys) if self.staged_columns(release, (key,))), *aggregates]

    def _statement(self, template: Template) -> Step:
        return self._step(parse_one(template.fill(hole)).select_stmt, Scope(None, {}, {}))

    def _step(self, select: pb.SelectStmt, around: Scope) -> Step:
        step = around.steps[id(select)] = Step(select, Scope(around, dict(around.ctes), around.steps))
        if (at := input_of(select)) is not None:
            step.input, step.figures = at, self.figures[at]
            step.names = [f"c{position}" for position in range(len(step.figures))]
            return step
        self._ctes(step)
        # CTEs and subqueries in FROM see the blocks around this one, and not its own columns.
        outside = Scope(around, step.scope.ctes, around.steps)
        if select.op != pb.SETOP_NONE:
            left, right = step.sides = self._step(select.larg, outside), self._step(select.rarg, outside)
            step.names, step.is_opaque = left.names, left.is_opaque or right.is_opaque
            step.figures = _by_column([left.figures, right.figures], step)
        for node in select.from_clause:
            _extend(step.scope, self._from(node, step, outside, _beside(outside, step.scope)))
        step.scope.windows = [node.window_def for node in select.window_clause]
        self._subqueries(clauses(select), step, step.scope)
        if not step.sides:
            _outputs(step)
        return step

    def _ctes(self, step: Step) -> None:
        clause, scope = step.select.with_clause, step.scope
        ctes = [node.common_table_expr for node in clause.ctes]
        for at, cte in enumerate(ctes):
            itself: dict[str, Step | None] = {cte.ctename: None} if clause.recursive else {}
            read = {each.relname for each in walk(cte) if isinstance(each, pb.RangeVar)} if itself else set()
            if later := read & {each.ctename for each in ctes[at + 1 :]}:
                raise Unsupported(
                    f'"{cte.ctename}" reads "{min(later)}", which comes after it',
                    hint="Put each CTE before those that read it.",
                )
            inside = Scope(scope.parent, {**scope.ctes, **itself}, scope.steps)
            defined = self._step(cte.ctequery.select_stmt, inside)
            defined.names = _renamed(defined.names, strings(cte.aliascolnames))
            if cte.ctename in read:
                defined.is_opaque = True
                defined.figures = _by_column([defined.figures], defined)
            step.ctes.append(defined)
            scope.ctes = {**scope.ctes, cte.ctename: defined}

    def _subqueries(self, messages: Iterable[Message], step: Step, scope: Scope) -> None:
        for message in messages:
            for each in walk(message, stop_at=pb.SelectStmt):
                if isinstance(each, pb.SelectStmt):
                    step.subqueries.append(self._step(each, scope))

    def _from(self, node: pb.Node, step: Step, outside: Scope, lateral: Scope) -> Scope:
        """The names that one part of FROM brings. `lateral` also sees what is to its left."""
        if node.HasField("join_expr"):
            return self._join(node.join_expr, step, outside, lateral)
        source, name = None, node.range_var.relname or _function_name(node)
        if node.HasField("range_subselect"):
            subselect = node.range_subselect
            source = self._step(subselect.subquery.select_stmt, lateral if subselect.lateral else outside)
        elif node.HasField("range_var"):
            source = None if node.range_var.schemaname else outside.ctes.get(name)
        else:
            self._subqueries([node], step, lateral)
        alias = getattr(unwrap(node), "alias", pb.Alias())
        item = Item(node, alias.aliasname or name, source, lateral)
        if source:
            names, figures = _renamed(source.names, strings(alias.colnames)), source.figures
        else:
            names = _function_columns(node, item.alias, strings(alias.colnames))
            figures = [lateral.figures(node)] * len(names)
        item.columns = [Column(name, figures[at], item, at) for at, name in enumerate(names)]
        return Scope(None, {}, {}, [item], list(item.columns), {item.alias: item.columns})

    def _join(self, join: pb.JoinExpr, step: Step, outside: Scope, lateral: Scope) -> Scope:
        left = self._from(join.larg, step, outside, lateral)
        right = self._from(join.rarg, step, outside, _beside(lateral, left))
        both = _beside(outside, left, right)
        if join.HasField("quals"):
            on = _beside(outside, left, right)
            on.matched = [item for item in on.items if not item.is_optional]
            self._subqueries([join.quals], step, on)
            both.conditions.append((join.quals, on))
        for side, kind in ((left, pb.JOIN_RIGHT), (right, pb.JOIN_LEFT)):
            for item in side.items:
                item.is_optional |= join.jointype in (kind, pb.JOIN_FULL)
        shared = _shared_names(join, left, right)
        merged = []
        for name in shared:
            pair = _named(left.columns, name), _named(right.columns, name)
            both.using.append(pair)
            merged.append(_merged(name, join.jointype, *pair))
        both.columns = [*merged, *(column for column in both.columns if column.name not in shared)]
        if join.HasField("join_using_alias"):
            both.tables[join.join_using_alias.aliasname] = merged
        if join.HasField("alias"):
            names = _renamed([column.name for column in both.columns], strings(join.alias.colnames))
            both.columns = [replace(each, name=name) for each, name in zip(both.columns, names, strict=True)]
            both.tables = {join.alias.aliasname: both.columns}
            step.is_opaque |= bool(join.alias.colnames)
        return both


def _outputs(step: Step) -> None:
    select, scope = step.select, step.scope
    if select.values_lists:
        step.rows = [list(row.list.items) for row in select.values_lists]
        step.names = [f"column{at + 1}" for at in range(len(step.rows[0]))]
    else:
        outputs = [each for node in select.target_list for each in _expanded(node.res_target, scope)]
        step.names, step.rows = [name for name, _ in outputs], [[value for _, value in outputs]]
        step.is_opaque |= "" in step.names
    step.figures = _by_column([[scope.figures(value) for value in row] for row in step.rows], step)


def _expanded(target: pb.ResTarget, scope: Scope) -> Iterator[tuple[str, Value]]:
    if strings(target.val.column_ref.fields)[-1:] == ("",):
        yield from ((column.name, column) for column in scope.whole_row(target.val.column_ref))
    elif any(each.HasField("a_star") for each in target.val.a_indirection.indirection):
        yield "", target.val
    else:
        yield output_name(target), target.val


def _by_column(rows: Sequence[Sequence[Figures]], step: Step) -> list[Figures]:
    """Where positions are not known, any figure may be in any column."""
    if step.is_opaque:
        return [_NONE.union(*(figures for row in rows for figures in row))] * len(step.names)
    return [_NONE.union(*column) for column in zip(*rows, strict=True)]


def _renamed(names: Sequence[str], aliases: Sequence[str]) -> list[str]:
    """A name that stands for unknown columns stays, since the aliases may not cover them all."""
    return [aliases[at] if name and at < len(aliases) else name for at, name in enumerate(names)]


def _function_name(node: pb.Node) -> str:
    calls = (each.list.items[0].func_call for each in node.range_function.functions)
    return next((call.funcname[-1].string.sval for call in calls if call.funcname), "")


def _function_columns(node: pb.Node, alias: str, aliases: Sequence[str]) -> list[str]:
    function = node.range_function
    calls = [each.list.items[0].func_call for each in function.functions]
    match [(builtin_name(call.funcname), len(call.args)) for call in calls]:
        case [("generate_series", _)] | [("unnest", 1)]:
            names = [alias, "ordinality"] if function.ordinality else [alias]
            return [*aliases, *names[len(aliases) :]]
    return [*aliases, ""]


def _extend(scope: Scope, more: Scope) -> None:
    scope.items += more.items
    scope.columns += more.columns
    scope.tables |= more.tables
    scope.conditions += more.conditions
    scope.using += more.using


def _beside(parent: Scope, *parts: Scope) -> Scope:
    scope = Scope(parent, parent.ctes, parent.steps)
    for part in parts:
        _extend(scope, part)
    return scope


def _shared_names(join: pb.JoinExpr, left: Scope, right: Scope) -> Sequence[str]:
    if not join.is_natural:
        return strings(join.using_clause)
    on_right = {column.name for column in right.columns}
    return [column.name for column in left.columns if column.name and column.name in on_right]


def _named(columns: Sequence[Column], name: str) -> Column:
    """Or else what stands for the unknown ones."""
    return min(columns, key=lambda column: (column.name != name, bool(column.name)))


def _merged(name: str, kind: int, left: Column, right: Column) -> Column:
    parts = (left, right) if kind == pb.JOIN_FULL else (right,) if kind == pb.JOIN_RIGHT else (left,)
    return Column(name, _NONE.union(*(part.figures for part in parts)), parts[0].item, merged=parts)
