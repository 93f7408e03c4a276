"""A small clinic, and a grammar of queries over it whose answers PostgreSQL fixes exactly.

Everyone has a twin with the same rows, and keys are never used as values. So unless a group is keyed by
its person, it has at least two people in it, and is not withheld at k = 1.
"""

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SCHEMA = """
CREATE TABLE towns (code int PRIMARY KEY, name text, size int, rate numeric);
CREATE TABLE people (id int PRIMARY KEY, town int REFERENCES towns, name text, born date, member bool);
CREATE TABLE visits (
    id int PRIMARY KEY, person int REFERENCES people, ward int2, cost numeric(6, 2), at timestamp);
CREATE EXTENSION citext;
CREATE TABLE payments (
    person int8 NOT NULL REFERENCES people, amount numeric, method varchar(9), day date,
    tags text[], ip inet, code bytea, fee money, doc json, payee citext);
CREATE TABLE doses (visit int REFERENCES visits, units int, strength float8, taken bool);
CREATE TABLE clicks (person int NOT NULL REFERENCES people, session text NOT NULL, step int, page text);
CREATE TABLE carts (visit int NOT NULL REFERENCES visits, session varchar(9) NOT NULL, items int, paid bool);

INSERT INTO towns
VALUES (0, 'ash', 2, 0.5), (1, 'Birch', 2, NULL), (2, NULL, 0, 1.25), (3, 'ash', NULL, 2), (7, '', 1, -1);
CREATE TEMP VIEW twins AS
SELECT n, n + twin AS id, twin FROM generate_series(1, 22) n, unnest('{0, 100}'::int[]) twin;
INSERT INTO people
SELECT id, nullif(n % 5, 4), ('{ash, Ash, birch, "", "c d"}'::text[])[n % 6],
       date '2024-01-30' + nullif(n % 7, 3) * 11, nullif(n % 3, 2) = 0
FROM twins WHERE n <= 14;
INSERT INTO visits
SELECT id, 1 + n * n % 19 % 11 + twin, nullif(n % 5, 4), nullif(n % 7, 5) * 1.25 - 2,
       timestamp '2024-02-27 22:30' + nullif(n % 8, 6) * interval '17 hours'
FROM twins WHERE n <= 20;
INSERT INTO payments
SELECT 4 + n % 9 + twin, nullif(n % 4, 3) * 1.5, ('{ash, card}'::text[])[n % 5 % 3],
       date '2024-02-28' + nullif(n % 5, 1),
       (ARRAY['{ash}', '{card, ash, ash}', '{}', '{NULL, "c d"}'])[n % 5]::text[],
       ('{10.0.0.1, 10.1.0.0/16, ::1}'::inet[])[n % 4], ('{ash, "", a}'::bytea[])[n % 7 % 4],
       (nullif(n % 6, 2) * 0.75 - 1)::money,
       (ARRAY['{"a": "ash", "n": 2}', '{"a": [1], "n": 0}', '[3]'])[n % 4]::json,
       ('{ash, ASH, Ash, Card}'::citext[])[n % 5]
FROM twins, generate_series(0, (n % 4 = 1)::int) WHERE n <= 15;
INSERT INTO doses
SELECT 1 + n * 3 % 16 + twin, nullif(n % 6, 5) - 1, nullif(n % 5, 2) * 0.25, nullif(n % 4, 3) > 0
FROM twins, generate_series(0, (n % 5 = 1)::int);
INSERT INTO clicks
SELECT 1 + n % 6 + twin, concat(1 + n % 6 + twin, '.', n % 4 / 2),
       nullif(n % 5, 3), ('{ash, card}'::text[])[n % 3]
FROM twins;
-- A session's carts lie in several of its person's visits.
INSERT INTO carts
SELECT v.id, concat(person, '.', n % 3 / 2), nullif(n % 4, 2), nullif(n % 3, 1) = 0
FROM twins JOIN visits v USING (id);
ANALYZE;
"""
ROWS_OF_NOBODY = """
INSERT INTO visits VALUES (999, NULL, 1, 3, '2024-02-28');
INSERT INTO doses VALUES (999, 1, 0.5, true), (NULL, 2, 0.25, false);
"""
EXTREME_PERSON = """
INSERT INTO people VALUES (0, 1, 'ash', 'infinity', true);
INSERT INTO visits VALUES
    (-1, 0, 32767, 9999.99, 'infinity'), (-2, 0, -32768, 'NaN', '4714-11-24 BC'), (-3, 0, NULL, NULL, NULL),
    (-4, 0, 0, -2, '2024-02-27 22:30'), (-5, 0, 1, 0.5, '2024-02-28 15:30'), (-6, 0, 2, 3, '294276-12-31');
INSERT INTO payments VALUES
    (0, 9e29, 'ash', '2024-02-28'), (0, 9e29, 'ash', '2024-02-28'), (0, 'Infinity', 'żółw', '5874897-12-31'),
    (0, 1.500000, 'card', '2024-03-01'), (0, -1e-400, '', '-infinity'), (0, NULL, NULL, NULL);
INSERT INTO payments (person, tags, ip, code, fee, doc, payee) VALUES
    (0, array_fill('ash'::text, '{10001}'), '::/0', '', '92233720368547758.07', '{"a": "\\u0000"}', 'aSH'),
    (0, '{{ash, a}, {b, NULL}}', '10.0.0.1', 'ash', '92233720368547758.07', '{"n": 1e999999}', 'ASh'),
    (0, array_fill('ash'::text, '{40}'), NULL, repeat('a', 20000)::bytea, '-0.01', 'null', '');
INSERT INTO doses VALUES
    (-1, 2147483647, 1.7e308, true), (-1, -2147483648, 'NaN', false), (-2, 0, '-0', NULL),
    (-4, 1, 5e-324, true), (-4, 1, 0.25, true), (-4, 2, -9e29, false), (-5, NULL, NULL, NULL);
-- Against the steward's word, they have a part in everyone's sessions.
INSERT INTO clicks SELECT DISTINCT 0, session, -2147483648, 'ash' FROM clicks;
INSERT INTO carts SELECT DISTINCT -1 - step % 2, session, 0, true FROM clicks WHERE step >= 0;
"""
POLICY = """
SELECT pgveil.expose('towns'), pgveil.protect('people', person => 'id'),
       pgveil.belongs_to_person('clicks', 'session'), pgveil.belongs_to_person('carts', 'session')"""

repeatable = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

# Equal keys of one of these kinds mean one owner. The other kinds are values.
_KEYS = ("person", "visit", "session")
_TABLES = {
    "people": {"id": "person", "town": "int", "name": "text", "born": "date", "member": "bool"},
    "visits": {"id": "visit", "person": "person", "ward": "int", "cost": "numeric", "at": "timestamp"},
    "payments": {"person": "person", "amount": "numeric", "method": "text", "day": "date"}
    | {"tags": "array", "ip": "inet", "code": "bytea", "fee": "money"},
    "doses": {"visit": "visit", "units": "int", "strength": "float", "taken": "bool"},
    "clicks": {"person": "person", "session": "session", "step": "int", "page": "text"},
    "carts": {"visit": "visit", "session": "session", "items": "int", "paid": "bool"},
}
_TOWNS = {"code": "int", "name": "text", "size": "int", "rate": "numeric"}

# In a form, {kind} is an expression of that kind, and each {T} is one of the same kind as the others.
# No form can fail, and each gives one value whatever the plan, so values can be compared and grouped.
_CONSTANTS = {
    "int": ["1", "0", "2", "3"],
    "numeric": ["0.5", "1.50", "3.0"],
    "float": ["0.25::float8", "1::float8"],
    "text": ["'ash'::text", "''::text", "'card'::text"],
    "bool": ["true", "false"],
    "date": ["date '2024-02-29'", "date '2024-03-01'"],
    "timestamp": ["timestamp '2024-02-29 08:30'"],
    "array": ["ARRAY['ash']", "'{ash, card}'::text[]"],
    "inet": ["inet '10.0.0.1'", "inet '10.0.0.0/8'"],
    "bytea": ["'ash'::bytea", "''::bytea"],
    "money": ["0.5::money", "2::money"],
}
_OF_ANY_KIND = [
    "coalesce({T}, {T})",
    "nullif({T}, {T})",
    "greatest({T}, {T})",
    "least({T}, {T})",
    "CASE WHEN {bool} THEN {T} END",
    "CASE WHEN {bool} THEN {T} ELSE {T} END",
    "CASE {int} WHEN 1 THEN {T} WHEN 2 THEN {T} END",
]
_FORMS = {
    "int": [
        *("{int} + {int}", "{int} - {int}", "{int} * 2", "- {int}", "abs({int})", "{int} % 3"),
        *("{int} / nullif({int}, 0)", "{int}::int8", "{bool}::int", "{numeric}::int", "{float}::int2"),
        *("length({text})", "strpos({text}, 's')", "({date} - {date}) % 7"),
        *("extract(dow FROM {date})::int", "width_bucket({numeric}, 0, 4, 3)"),
        *("cardinality({array})", "array_position({array}, {text})", "masklen({inet})", "length({bytea})"),
    ],
    "numeric": [
        *("{numeric} + {int}", "{numeric} - {numeric}", "{numeric} * 0.5", "{int} / 4.0", "{numeric} % 2"),
        *("round({numeric}, 1)", "floor({numeric})", "sign({numeric})", "{numeric}::numeric(12, 1)"),
        *("extract(month FROM {timestamp})", "{float}::numeric", "({numeric} % 9) ^ 2"),
        *("{money}::numeric", "to_number(({int} % 100)::text || '.5', '999.9')"),
    ],
    "float": [
        "{float} + {int}",
        "{float} * 0.5",
        "abs({float})",
        "ceil({float})",
        "date_part('dow', {date})",
    ],
    "text": [
        *("lower({text})", "upper({text})", "{text} || {text}", "left({text}, 2)", "substr({text}, 2, 2)"),
        *("replace({text}, 'a', 'c')", "split_part({text}, ' ', 1)", "trim({text})", "{text}::varchar(2)"),
        *("concat({text}, {int})", "{int}::text", "{bool}::text", "to_char({timestamp}, 'YYYY-MM')"),
        *("substring({text} FROM '[ab]([^ab]+)')", "regexp_replace({text}, '[as]', '-', 'gi')"),
        *("({array})[{int}]", "array_to_string({array}, '+')", "host({inet})", "encode({bytea}, 'hex')"),
    ],
    "bool": [
        *("{T} = {T}", "{T} <> {T}", "{T} < {T}", "{T} >= {T}", "{T} IS DISTINCT FROM {T}"),
        *("{T} IS NULL", "{T} IS NOT NULL", "{T} BETWEEN {T} AND {T}", "{T} IN ({T}, {T})"),
        *("{bool} AND {bool}", "{bool} OR {bool}", "NOT {bool}", "{bool} IS NOT TRUE"),
        *("{int} <= {numeric}", "{int} NOT IN (0, 3)", "{int} = ANY ('{1, 2, NULL}')"),
        *("({int}, {text}) > (1, 'b')", "{date} < {timestamp}"),
        *("{text} LIKE '%h'", "{text} NOT ILIKE 'A%'", "{text} ~ '^[ab]'"),
        *("{text} = ANY ({array})", "{array} && {array}", "{array} @> {array}", "{inet} <<= {inet}"),
        *("{text}::citext = {text}::citext", "{text}::citext IN ('ASH', 'Card')"),
    ],
    "date": [
        *("{date} + {int}::int % 9", "{timestamp}::date", "date_trunc('month', {date})::date"),
        "to_char({date}, 'MM/DD/YYYY')::date",
        "to_date(to_char({date}, 'DD Mon YYYY'), 'DD Mon YYYY')",
    ],
    "timestamp": [
        *("{date}::timestamp", "{timestamp} + interval '1 mon 3 hours'", "date_trunc('day', {timestamp})"),
        "date_bin('36 hours', {timestamp}, timestamp '2024-01-01')",
        "to_char({timestamp}, 'Dy, DD Mon YYYY HH12:MI AM')::timestamp",
        "to_timestamp({timestamp}::text, 'YYYY-MM-DD HH24:MI')::timestamp",
    ],
    "array": [
        *("ARRAY[{text}::text, {text}]", "({array})[2:]", "array_remove({array}, {text})"),
        *("string_to_array({text}, ' ')", "regexp_match({text}, '^(.)(s?)')"),
    ],
    "inet": ["set_masklen({inet}, 8)", "network({inet})::inet", "host({inet})::inet"],
    "bytea": ["{bytea} || {bytea}", "substr({bytea}, 2)"],
    "money": ["{money} + {money}", "{money} * 2", "{money} / 2", "({numeric} % 9)::money"],
}
# Of the columns of `payments` that cannot be a group's key: json has no order, and citext no one spelling.
_OF_DOC_OR_PAYEE = {
    **dict.fromkeys(("doc ->> 'a'", "(doc -> 0)::text", "json_typeof(doc #> '{a}')"), "text"),
    **dict.fromkeys(("lower(payee)", "split_part(payee, 's', 1)", "regexp_replace(payee, 'a', '')"), "text"),
    **dict.fromkeys(("payee = 'aSh'", "payee < 'b'", "payee LIKE 'a%'", "doc::jsonb ? 'n'"), "bool"),
    "(doc ->> 'n')::int": "int",
    "count(*) OVER (PARTITION BY person, payee)": "int",
    "lower(max(payee) OVER (PARTITION BY person))": "text",
}

# Aggregates, each with the kind of its result. Across people, negligible noise rounds away in these...
_EXACT = {
    "count(*)": "int",
    "count({T})": "int",
    "count({key})": "int",
    "count(DISTINCT {T})": "int",
    "count(DISTINCT {key})": "int",
    "sum({int}::int)": "int",
    "min({int} % 20)": "int",
    "max({int} % 20)": "int",
    "bool_or({bool})": "bool",
    "bool_and({bool})": "bool",
}
# ...but not in these, so nothing may depend on them.
_NEAR = [
    *("sum({numeric})", "sum({float})", "avg({int})", "avg({numeric})", "avg({float})"),
    *("variance({int} % 5)", "var_pop({numeric} % 5)"),
]
_WITHIN_A_PERSON = _EXACT | {
    "sum({numeric})": "numeric",
    "sum({float})": "float",
    "avg({int})": "numeric",
    "min({text})": "text",
    "max({date})": "date",
    "min({timestamp})": "timestamp",
    "count(DISTINCT ({T}, {int}))": "int",
    "count(DISTINCT {text}::citext)": "int",
    "string_agg(DISTINCT {text}, ',')": "text",
    "array_agg(DISTINCT {text}::text)": "array",
    "sum({money})": "money",
    "max({inet})": "inet",
}
_OFFSETS = {"int": "1", "numeric": "1.5", "float": "0.25", "date": "'2 days'", "timestamp": "'20 hours'"}
_RANGES = [
    "{0} PRECEDING",
    "BETWEEN {0} PRECEDING AND {0} FOLLOWING",
    "BETWEEN CURRENT ROW AND {0} FOLLOWING",
]
_OF_INTERVALS = [
    f"extract(epoch FROM {name}({{timestamp}} - {{timestamp}})) / 3600" for name in ("sum", "avg")
]
_OF_A_KEY = [
    "count(DISTINCT {})",
    "mode() WITHIN GROUP (ORDER BY {})",
    "percentile_disc(0.5) WITHIN GROUP (ORDER BY {})",
]
# Across people, by way of an earlier answer. These are whole, so rows can be compared with them.
_LOOKED_UP = {"count(*)": "int", "count({T})": "int", "sum({int}::int)": "int", "bool_or({bool})": "bool"}
_POSITIONAL = ["row_number()", "ntile(2)", "lag({})", "lead({}, 2)", "first_value({})"]
_FRAMES = ["", "ROWS 1 PRECEDING", "ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING"]
_DIRECTIONS = ["", " DESC", " NULLS FIRST", " DESC NULLS LAST"]
_MAX_TABLES = 6  # After so many, a query only finishes what it has begun.


class Query(NamedTuple):
    sql: str
    answerable: bool  # It was made by rules that keep every row to one person.


class Value(NamedTuple):
    sql: str
    kind: str


class Relation(NamedTuple):
    sql: str
    columns: dict[str, str]


@dataclass
class Block:
    """The FROM and WHERE of a SELECT."""

    source: str
    columns: list[Value]
    key: Value | None  # Names the owner of every row. Public rows have none.
    first_cte: int = 0
    conditions: list[str] = field(default_factory=list)


def _listed(values):
    return ", ".join(value.sql for value in values)


def _keys(columns):
    return [column for column in columns if column.kind in _KEYS]


def _values(columns):
    return [column for column in columns if column.kind not in _KEYS]


class Writer:
    """Writes one query. The first of any choices is the simplest, which is where hypothesis shrinks to."""

    forms, within_a_person = _FORMS, _WITHIN_A_PERSON
    strays_one_in = 25
    correlates_one_in = 4

    def __init__(self, random):
        self.pick = random.choice
        self.numbers = itertools.count(1)
        self.tables = 0
        self.ctes = []  # Those in scope, as (definition, relation).
        self.answerable = True

    def query(self):
        sql = self.pick(
            [self.answer] * 7 + [self.answers_combined, self.spine, self.tiles, self.for_each_town]
        )()
        return Query(sql, self.answerable)

    def one_in(self, n):
        return self.pick(range(n)) == n - 1

    def some(self, make, least, most):
        return [make() for _ in range(self.pick(range(least, most + 1)))]

    def grows(self, one_in):
        return self.tables < _MAX_TABLES and self.one_in(one_in)

    def strays(self):
        """Now and then, break a rule that keeps people apart."""
        strays = self.one_in(self.strays_one_in)
        self.answerable &= not strays
        return strays

    # Expressions.

    def kind(self, columns):
        return self.pick(_values(columns)).kind

    def value(self, columns, kind=None, depth=2):
        kind = kind or self.kind(columns)
        own = [column for column in columns if column.kind == kind]
        if depth and self.grows(8 if kind == "bool" else 25):
            sql = self.test(columns) if kind == "bool" else self.scalar(columns, kind)
        elif depth and (not own or self.one_in(2)):
            general = self.one_in(4)
            form = self.pick(_OF_ANY_KIND if general else self.forms[kind])
            sql = self.fill(form, columns, depth - 1, kind if general else None)
        elif own and (depth or not self.one_in(4)):
            return self.pick(own)
        else:
            return Value(self.pick(_CONSTANTS[kind]), kind)
        return Value(f"({sql})", kind)

    def fill(self, form, columns, depth=1, same=None):
        same = same or self.kind(columns)

        def argument(match):
            if match[1] == "key":
                return self.pick(_keys(columns) or columns).sql
            return self.value(columns, same if match[1] == "T" else match[1], depth).sql

        return re.sub(r"\{(\w+)\}", argument, form)

    def condition(self, columns):
        """Mostly one that many rows pass, since empty answers show little."""
        return self.fill(self.pick(["{bool}", "{bool} IS NOT FALSE", "({bool} OR {bool})"]), columns, 2)

    def aggregate(self, form, columns):
        sql = self.fill(form, columns)
        return f"{sql} FILTER (WHERE {self.condition(columns)})" if self.one_in(5) else sql

    def aggregate_call(self, columns, forms=None):
        forms = forms or self.within_a_person
        form = self.pick(list(forms))
        return Value(self.aggregate(form, columns), forms[form])

    def order(self, values):
        return "ORDER BY " + ", ".join(value.sql + self.pick(_DIRECTIONS) for value in values)

    def order_outputs(self, count):
        """Leaves ties only between rows that are alike in their first `count` columns."""
        first = self.pick(range(count))
        return self.order(Value(str(1 + (first + at) % count), "int") for at in range(count))

    # Subqueries in expressions.

    def correlated(self, around):
        """A block of public rows, or of the rows of the person in the block around."""
        if not _keys(around) or self.one_in(4):
            block = self.public_block()
            if self.one_in(2):
                block.conditions.append(self.match(block.columns, around))
            return block
        outer = self.pick(_keys(around))
        block = self.block(outer.kind)
        block.conditions.append(self.link(outer, around, block))
        if self.one_in(4):
            block.conditions.append(self.condition(block.columns + _values(around)))
        return block

    def of_group(self, around, kind, comparisons=("=", "IS NOT DISTINCT FROM")):
        """An aggregate across the people who share a value with the row around it."""
        block, outer = self.block(), self.pick(_values(around))
        inner = self.value(block.columns, outer.kind, 1).sql
        self.answerable &= "." in inner.replace("0.", "") and "SELECT" not in inner
        block.conditions.append(f"{inner} {self.pick(comparisons)} {outer.sql}")
        forms = {form: kind for form in _LOOKED_UP if _LOOKED_UP[form] == kind}
        return self.select(block, [self.aggregate_call(block.columns, forms)])

    def scalar(self, around, kind):
        if self.one_in(self.correlates_one_in) and kind in ("int", "bool") and _values(around):
            return self.of_group(around, kind)
        if self.one_in(4) and kind in ("int", "bool"):
            block = self.block()
            forms = {form: kind for form in _EXACT if _EXACT[form] == kind}
            return self.select(block, [self.aggregate_call(block.columns, forms)])
        block = self.correlated(around)
        forms = {form: kind for form in self.within_a_person if self.within_a_person[form] == kind}
        if forms and self.one_in(2):
            return self.select(block, [self.aggregate_call(block.columns, forms)])
        return self.select(block, [self.value(block.columns, kind)], f"{self.order_outputs(1)} LIMIT 1")

    def test(self, around):
        negation = self.pick(["", "NOT "])
        form = self.pick(["EXISTS", "IN", "key IN", "scalar"])
        if form == "scalar":
            return self.scalar(around, "bool")
        if form == "key IN" and _keys(around):
            outer = self.pick(_keys(around))
            block = self.block(outer.kind)
            # With an empty list NULL NOT IN is true, which would depend on other people.
            return f"{outer.sql} IS NOT NULL AND {outer.sql} {negation}IN ({self.select(block, [block.key])})"
        block = self.correlated(around)
        inner = self.value(block.columns)
        subquery = self.select(block, [inner])
        if form == "EXISTS":
            return f"{negation}EXISTS ({subquery})"
        operator = self.pick([f"{negation}IN", "< ANY", ">= ALL"])
        return f"{self.value(around, inner.kind, 1).sql} {operator} ({subquery})"

    # FROM and WHERE.

    def item(self, relation, kind=None, shared=None):
        """Its key of that kind is renamed to `shared`, if that is given."""
        alias = f"t{next(self.numbers)}"
        key = next((name for name in relation.columns if relation.columns[name] == kind), None)
        names = [shared if shared and name == key else name for name in relation.columns]
        kinds = relation.columns.values()
        columns = [Value(f"{alias}.{name}", kind) for name, kind in zip(names, kinds, strict=True)]
        source = f"{relation.sql} {alias}" + (f" ({', '.join(names)})" if shared else "")
        return Block(source, columns, key and Value(f"{alias}.{shared or key}", kind))

    def match(self, ones, others):
        """A comparison of values, which says nothing about owners."""
        one = self.pick(_values(ones))
        alike = [other for other in others if other.kind == one.kind]
        other = self.pick(alike) if alike else self.value(others, one.kind, 0)
        return f"{one.sql} = {other.sql}"

    def link(self, key, columns, block):
        right = f"{key.sql} = {block.key.sql}"
        if not self.strays():
            return right
        near_misses = [f"{key.sql} + 1 = {block.key.sql}", f"{key.sql} <= {block.key.sql}"]
        values = self.match(columns, block.columns)
        return self.pick([values, f"({right} OR {values})", *near_misses])

    def block(self, kind=None):
        """Of private rows, with a key of that kind."""
        first_cte, kind = len(self.ctes), kind or self.pick(["person", "person", "visit"] * 2 + ["session"])
        block = self.using(kind) if self.grows(8) else self.item(self.private(kind), kind)
        while self.grows(3):
            self.pick([self.join, self.join, self.join, self.join_public, self.join_lateral])(block)
        if self.grows(10):
            self.join_elements(block)
        while self.grows(8):
            self.comma(block)
        block.conditions += [self.condition(block.columns)] if self.one_in(3) else []
        return replace(block, first_cte=first_cte)

    def public_block(self):
        first_cte = len(self.ctes)
        block = self.item(self.public())
        block.conditions += [self.condition(block.columns)] if self.one_in(3) else []
        return replace(block, first_cte=first_cte)

    def using(self, kind):
        shared = f"k{next(self.numbers)}"
        left, right = (self.item(self.private(kind), kind, shared) for _ in range(2))
        how = self.pick(["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
        source = f"{left.source} {how} {right.source} USING ({shared})"
        return Block(source, [Value(shared, kind), *left.columns, *right.columns], Value(shared, kind))

    def join(self, block):
        how = self.pick(["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
        key = block.key if how in ("RIGHT JOIN", "FULL JOIN") else self.pick(_keys(block.columns))
        other = self.item(self.private(key.kind), key.kind)
        if how == "FULL JOIN":  # PostgreSQL needs an equality here.
            on = f"{key.sql} = {other.key.sql}"
            block.key = Value(f"coalesce({key.sql}, {other.key.sql})", key.kind)
        else:
            on = self.link(key, block.columns, other)
            block.key = other.key if how == "RIGHT JOIN" else block.key
        self.attach(block, how, other, on)

    def join_public(self, block):
        other = self.item(self.public())
        how = self.pick(["RIGHT JOIN"] if self.strays() else ["JOIN", "LEFT JOIN"])
        self.attach(block, how, other, self.match(other.columns, block.columns))

    def join_lateral(self, block):
        inner = self.correlated(block.columns)
        if self.one_in(3):
            relation = self.relation(inner, self.some(lambda: self.aggregate_call(inner.columns), 1, 2))
        else:
            outputs = self.outputs(inner)
            top = f"{self.order_outputs(len(outputs))} LIMIT {self.pick([1, 2, '2 OFFSET 1'])}"
            relation = self.relation(inner, outputs, self.pick(["", top]))
        self.attach(block, self.pick(["JOIN LATERAL", "LEFT JOIN LATERAL"]), self.item(relation), "true")

    def join_elements(self, block):
        self.tables += 2
        elements = f"unnest({self.value(block.columns, 'array', 1).sql}) WITH ORDINALITY"
        other = self.item(Relation(elements, {"element": "text", "place": "int"}))
        other.source += " (element, place)"
        self.attach(block, self.pick(["JOIN", "LEFT JOIN"]), other, "true")

    def attach(self, block, how, other, on):
        block.columns = block.columns + other.columns
        on += f" AND {self.condition(block.columns)}" if self.one_in(4) else ""
        block.source += f" {how} {other.source} ON {on}"

    def comma(self, block):
        key = self.pick(_keys(block.columns))
        other = self.item(self.private(key.kind), key.kind)
        block.conditions.append(self.link(key, block.columns, other))
        block.source += f", {other.source}"
        block.columns = block.columns + other.columns

    # Relations.

    def select(self, block, outputs, rest="", distinct=""):
        """Ends the block, and with it the scope of the CTEs that were made since it began."""
        ctes = ", ".join(definition for definition, _ in self.ctes[block.first_cte :])
        del self.ctes[block.first_cte :]
        where = " AND ".join(block.conditions)
        clauses = [ctes and f"WITH {ctes}", "SELECT", distinct, _listed(outputs), f"FROM {block.source}"]
        return " ".join(filter(None, [*clauses, where and f"WHERE {where}", rest]))

    def relation(self, block, outputs, rest="", distinct=""):
        named = [Value(f"{value.sql} AS c{at}", value.kind) for at, value in enumerate(outputs)]
        columns = {f"c{at}": value.kind for at, value in enumerate(outputs)}
        return Relation(f"({self.select(block, named, rest, distinct)})", columns)

    def maybe_cte(self, relation):
        if not self.one_in(3):
            return relation
        named = relation._replace(sql=f"w{next(self.numbers)}")
        self.ctes.append((f"{named.sql} AS {self.pick(['', 'MATERIALIZED '])}{relation.sql}", named))
        return named

    def public(self):
        """The lookup table, or an earlier release."""
        self.tables += 1
        if not self.grows(3):
            return Relation("towns", _TOWNS)
        block = self.block()
        keys = [self.value(block.columns)]
        outputs = [*keys, self.aggregate_call(block.columns, _EXACT)]
        rest = self.group_by(block, keys) + self.pick(["", f" {self.order_outputs(2)} LIMIT 2"])
        return self.maybe_cte(self.relation(block, outputs, rest))

    def private(self, kind):
        """Its first key of that kind names the owner of every row."""
        self.tables += 2 if kind == "session" else 1  # No table has one row for each, so joins grow fast.
        ctes = [relation for _, relation in self.ctes if relation.columns["c0"] == kind]
        if ctes and self.one_in(2):
            return self.pick(ctes)
        if self.grows(3):
            ways = [self.projected, self.grouped, self.grouped, self.distinct, self.windowed, self.united]
            ways += [self.windowed_across, self.gathered, self.ranged]
            return self.maybe_cte(self.pick(ways)(self.block(kind)))
        if kind == "person" and self.one_in(10):
            form = self.pick(list(_OF_DOC_OR_PAYEE))
            columns = {"c0": "person", "c1": _OF_DOC_OR_PAYEE[form]}
            return Relation(f"(SELECT person c0, {form} c1 FROM payments)", columns)
        return self.pick([Relation(*table) for table in _TABLES.items() if kind in table[1].values()])

    def outputs(self, block):
        keys = [block.key, *self.some(lambda: self.pick(_keys(block.columns)), 0, 1)] if block.key else []
        return [*keys, *self.some(lambda: self.value(block.columns), 1, 3)]

    def partition(self, block):
        """Values on which only one person's rows agree."""
        if self.strays():
            return [self.pick(_values(block.columns))]
        return [block.key, *self.some(lambda: self.pick(block.columns), 0, 1)]

    def projected(self, block):
        outputs = self.outputs(block)
        top = f"{self.order_outputs(len(outputs))} LIMIT 5" if self.strays() else ""
        return self.relation(block, outputs, top)

    def grouped(self, block):
        keys = [block.key, *self.some(lambda: self.value(block.columns), 0, 1)]
        aggregates = self.some(lambda: self.aggregate_call(block.columns), 1, 2)
        if self.one_in(8):
            aggregates.append(Value(self.fill(self.pick(_OF_INTERVALS), block.columns), "numeric"))
        return self.relation(block, keys + aggregates, self.group_by(block, keys))

    def distinct(self, block):
        outputs = self.outputs(block)
        if self.one_in(3):
            return self.relation(block, outputs, distinct="DISTINCT")
        on = self.partition(block)
        order = self.order([*on, self.pick(block.columns), *outputs])
        return self.relation(block, outputs, order, f"DISTINCT ON ({_listed(on)})")

    def windowed(self, block):
        outputs, partition = self.outputs(block), f"PARTITION BY {_listed(self.partition(block))}"
        by, argument = self.pick(block.columns), self.pick(_values(block.columns))
        if self.one_in(2):  # These treat ties alike.
            aggregates = {form: kind for form, kind in self.within_a_person.items() if "DISTINCT" not in form}
            call = self.pick([self.aggregate_call(block.columns, aggregates), Value("rank()", "int")])
            over = self.pick([partition, f"{partition} {self.order([by])}"])
        else:
            form = self.pick([*_POSITIONAL, "count({})"])
            is_number = "{}" not in form or form.startswith("count")
            call = Value(form.format(argument.sql), "int" if is_number else argument.kind)
            over = f"{partition} {self.order([by, argument, *outputs])} {self.pick(_FRAMES)}"
        return self.relation(block, [*outputs, Value(f"{call.sql} OVER ({over})", call.kind)])

    def across(self, block):
        """A window over the rows of several people, without its ORDER BY, and values to order it by."""
        keys = self.some(lambda: self.pick(_values(block.columns)), 0, 2)
        kinds = self.some(lambda: self.pick(["int", "numeric", "float", "date", "timestamp"]), 1, 2)
        return f"PARTITION BY {_listed(keys)}" if keys else "", [
            self.value(block.columns, kind, 1) for kind in kinds
        ]

    def windowed_across(self, block):
        outputs, (partition, by) = self.outputs(block), self.across(block)
        if self.one_in(2):
            call = self.aggregate_call(block.columns, _LOOKED_UP)
            return self.relation(block, [*outputs, Value(f"{call.sql} OVER ({partition})", call.kind)])
        rank = f"{self.pick(['percent_rank', 'cume_dist'])}() OVER ({partition} {self.order(by[:1])})"
        test = f"({rank} {self.pick(['>', '>=', '<', '<='])} {self.pick(['0.37', '0.71'])})"
        return self.relation(block, [*outputs, Value(test, "bool")])

    def gathered(self, block):
        value = Value(f"{self.value(block.columns, 'text').sql}::text", "text")
        order = self.order([self.pick(block.columns), value])
        call, kind = self.pick([("string_agg({}, '>' {})", "text"), ("array_agg({} {})", "array")])
        only = f" FILTER (WHERE {self.condition(block.columns)})" if self.one_in(4) else ""
        return self.relation(
            block, [block.key, Value(call.format(value.sql, order) + only, kind)], "GROUP BY 1"
        )

    def ranged(self, block):
        outputs, by = self.outputs(block), self.value(block.columns, self.pick(list(_OFFSETS)), 1)
        aggregates = {form: kind for form, kind in self.within_a_person.items() if "DISTINCT" not in form}
        call, frame = (
            self.aggregate_call(block.columns, aggregates),
            self.pick(_RANGES).format(_OFFSETS[by.kind]),
        )
        over = f"PARTITION BY {_listed(self.partition(block))} {self.order([by])} RANGE {frame}"
        return self.relation(block, [*outputs, Value(f"{call.sql} OVER ({over})", call.kind)])

    def united(self, block):
        outputs = [block.key, *self.some(lambda: self.value(block.columns), 1, 2)]
        left, other = self.relation(block, outputs), self.block(block.key.kind)
        values = [self.value(other.columns, value.kind) for value in outputs[1:]]
        operator = self.pick(["UNION ALL"] * 4 + ["UNION", "EXCEPT", "INTERSECT ALL"])
        return left._replace(sql=f"({left.sql} {operator} {self.relation(other, [other.key, *values]).sql})")

    # Answers.

    def group_by(self, block, keys, form="{}"):
        """Requires: the keys come first in the select list."""
        by = self.pick([_listed(keys), ", ".join(str(at + 1) for at in range(len(keys)))])
        having = f" HAVING {self.having(block)}" if self.one_in(4) else ""
        return (f"GROUP BY {form.format(by)}" if keys else "") + having

    def having(self, block):
        call = self.aggregate_call(block.columns, _EXACT)
        return call.sql + self.pick([" > 1", " <> 2"] if call.kind == "int" else ["", " IS NOT TRUE"])

    def answer(self):
        block, rolls_up = self.block(), self.one_in(5)
        # PostgreSQL 15 sorts wrongly by a rolled-up key that is an expression, or is equated with a constant.
        tests = " ".join([block.source, *block.conditions])
        free = [
            each for each in _values(block.columns) if not re.search(rf"= {each.sql}\b|\b{each.sql} =", tests)
        ]
        rolls_up = rolls_up and bool(free)
        if rolls_up:
            keys = list(dict.fromkeys(self.some(lambda: self.pick(free), 1, 2)))
        else:
            keys = [block.key] if self.strays() else self.some(lambda: self.value(block.columns), 0, 2)
        exact = keys + self.some(lambda: self.aggregate_call(block.columns, _EXACT), 1, 2)
        exact += self.some(lambda: Value(self.fill(self.pick(_FORMS["bool"]), exact, 0), "bool"), 0, 1)
        if keys and not rolls_up and self.one_in(4):
            exact.append(Value(self.pick(_OF_A_KEY).format(self.pick(keys).sql), "int"))
        exact += [Value(f"GROUPING({_listed(keys)})", "int")] if rolls_up else []
        near = self.some(lambda: Value(self.aggregate(self.pick(_NEAR), block.columns), "numeric"), 0, 2)
        if self.one_in(8):
            near.append(Value(self.fill(self.pick(_OF_INTERVALS), block.columns), "numeric"))
        groups = self.group_by(block, keys, self.pick(["ROLLUP ({})", "CUBE ({})"]) if rolls_up else "{}")
        limit = self.pick(["", "", "", " LIMIT 3", " OFFSET 1"])
        return self.select(block, exact + near, f"{groups} {self.order_outputs(len(exact))}{limit}".strip())

    def spine(self):
        """An outer join that keeps public rows. Only a group of one of them can take any aggregate."""
        spine, other = self.item(Relation("towns", _TOWNS)), self.block()
        rows = self.item(self.relation(other, self.outputs(other)))
        on = self.match(spine.columns, rows.columns)
        on += f" AND {self.condition(spine.columns + rows.columns)}" if self.one_in(3) else ""
        sides = self.pick(
            [f"{spine.source} LEFT JOIN {rows.source}", f"{rows.source} RIGHT JOIN {spine.source}"]
        )
        block = Block(f"{sides} ON {on}", spine.columns + rows.columns, None)
        block.conditions += [self.condition(spine.columns)] if self.one_in(3) else []
        if self.one_in(2):
            keys = [spine.columns[0]]
            aggregates = self.some(lambda: self.aggregate_call(block.columns, _EXACT), 1, 3)
        else:
            keys = self.some(lambda: self.value(spine.columns), 0, 2)
            aggregates = [Value(f"count({self.pick(rows.columns).sql})", "int")]
            aggregates += self.some(lambda: self.aggregate_call(block.columns, _EXACT), 0, 1)
            self.answerable &= len(aggregates) == 1
        self.answerable &= "SELECT" not in _listed(aggregates)
        by = f"GROUP BY {', '.join(str(at + 1) for at in range(len(keys))) or '()'}"
        return self.select(block, keys + aggregates, f"{by} {self.order_outputs(len(keys + aggregates))}")

    def tiles(self):
        """Rows that tie are shared out by chance, so nothing reads more of a row than its sort keys."""
        block = self.block()
        partition, by = self.across(block)
        tile = Value(f"ntile({self.pick([2, 3])}) OVER ({partition} {self.order(by)})", "int")
        rows = self.item(self.relation(block, [tile, *by]))
        tile, *by = rows.columns
        counts = [
            f"count(*) FILTER (WHERE {tile.sql} = 1 AND {self.fill('{bool}', by, 1)})",
            f"sum({tile.sql})",
        ]
        return f"SELECT {', '.join(counts)} FROM {rows.source}"

    def for_each_town(self):
        if not self.one_in(self.correlates_one_in // 4):
            return self.answer()
        block = self.item(Relation("towns", _TOWNS))
        count = self.of_group(block.columns, "int", ["=", "=", "<"])
        return self.select(block, [block.columns[0], Value(f"({count})", "int")], "ORDER BY 1")

    def answers_combined(self):
        """A query over releases and the lookup table, which reads no private row itself."""
        block = self.public_block()
        other = self.item(self.public())
        how = self.pick(["JOIN", "LEFT JOIN", "RIGHT JOIN"])
        self.attach(block, how, other, self.match(block.columns, other.columns))
        outputs = self.some(lambda: self.value(block.columns), 1, 3)
        return self.select(block, outputs, self.order_outputs(len(outputs)))


queries = st.randoms(use_true_random=False).map(lambda random: Writer(random).query())
