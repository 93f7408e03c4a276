"""Queries that try to make the source fail on one person's row alone. Refusing them is a right answer."""

from audit.clinic import LONGEST_ESSAY, ODDITIES
from audit.grammar import HostileWriter

from support.extremes import HARD_TO_READ_BACK, LONG_TEXT

_MOMENT = ["{} + interval '1 mon'", "date_trunc('week', {})", "extract(epoch FROM {})", "{}::date"]
_NUMBER = ["{0} * {0}", "- {}", "1 / {}", "{}::int2", "exp({})", "{}::float4"]
_STRING = ["{0} || {0}", "{}::int", "{}::timestamptz", "upper({})", "{} ~ 'a+b'", "replace({0}, 'a', {0})"]
_STRING += ["to_date({}, 'YYYY-MM-DD')", "to_number({}, '9.9')", "regexp_replace({}, '', 'aa', 'g')"]
_USES = {
    **dict.fromkeys(("int2", "int4", "int8", "numeric", "float4", "float8"), _NUMBER),
    **dict.fromkeys(("text", "varchar", "bpchar"), _STRING),
    **dict.fromkeys(("date", "timestamp", "timestamptz"), (*_MOMENT, "{}::timestamptz", "{}::timestamp")),
    "interval": ["{0} + {0}", "- {}", "{} * 2", "justify_interval({})", "timestamp '2024-01-01' + {}"],
    "jsonb": ["{} ->> 'a'", "{}::int", "jsonb_array_length({})"],
    "json": ["{} ->> 'a'", "{}::jsonb", "json_array_length({})"],
    "money": ["{0} + {0}", "{} * 2", "{}::numeric"],
    "bytea": ["get_byte({}, 1)", "encode({}, 'escape')"],
    "inet": ["set_masklen({}, 64)", "host({})::inet"],
    "citext": ["{} = 'a'", "split_part({}, 'a', 0)", "{}::int"],
}
_SERIES = {
    "int8": "generate_series(9223372036854775805, 9223372036854775807)",
    "int4": "generate_series(-2147483647 - 1, -2147483646)",
    "numeric": "generate_series(9e131070, 9e131070 + 2)",
    "timestamptz": "generate_series(to_timestamp(0), to_timestamp(7200), '1 hour')",
    "timestamp": "generate_series(timestamp '294276-12-29', '294276-12-30', '1 day')",
}
_PEOPLE = [("people", "id"), ("visits", "person"), ("payments", "person"), ("readings", "person")]
_IN_A_CASE = "{table} WHERE CASE WHEN {key} = 0 THEN {test} END"
_BEHIND_ONE_PERSON = [
    "{table} WHERE CASE WHEN {key} = 0 THEN (SELECT bool_or({test}) FROM {relation}) END",
    "{table} WHERE CASE WHEN {key} = 0 THEN (SELECT bool_or({test}) FROM {relation} WHERE {key} = 0) END",
    "{table} WHERE CASE WHEN {key} = 0 THEN EXISTS (SELECT FROM {relation} WHERE {test} OR {key} > 0) END",
    "{table}, {relation} WHERE {key} = 0 AND ({test} OR {key} > 0)",
]

ORIGINS = ("VALUES", "constant", "public", "series", "release")
AWKWARD = [(kind, sql) for kind, values in HARD_TO_READ_BACK.items() for sql in values]
# The value, its length in bytes, and the table that it needs.
LONG_VALUES = {
    "injected": ("s", LONGEST_ESSAY, f", (VALUES (repeat('x', {LONGEST_ESSAY}))) v (s)"),
    "injected and shorter": ("s", 3_000_000, ", (VALUES (repeat('x', 3000000))) v (s)"),
    "public": (f"left(body, {LONGEST_ESSAY})", LONGEST_ESSAY, ", essays"),
    "private": ("left(name, 9999999)", 2_400_000, ""),  # Of the person with very long text.
}
WHOLE_ROWS = [
    "SELECT DISTINCT id, {columns} FROM {source}",
    "SELECT DISTINCT ON (id) id, {columns} FROM {source}",
    "SELECT id, {columns} FROM {source} GROUP BY 1, {positions}",
]
# Each fails on the row of `staff` that its filter removes, and on no other.
ON_A_REMOVED_ROW = ["name::bool", "name::int >= 0", "1 / grade >= 0", "ln(grade) >= 0"]


class TrapWriter(HostileWriter):
    def extreme(self, origin):
        """One person's rows read a value at an extreme of its type."""
        if origin == "series":
            kind = self.pick(list(_SERIES))
            return self.reading(kind, f"{_SERIES[kind]} v (x)")
        kind = self.pick(list(ODDITIES))
        if origin == "public":
            return self.reading(kind, f"(SELECT odd_{kind} FROM oddities) v (x)")
        values = [f"$${text}$$::{kind}" for text in ODDITIES[kind]] + (LONG_TEXT if kind == "text" else [])
        return self.holding(origin, kind, self.pick(values))

    def holding(self, origin, kind, value):
        if origin == "constant":
            return self.read(_IN_A_CASE, kind, f"CASE WHEN {{key}} < 1 THEN {value} END")
        if origin == "release":
            rows = f"SELECT CASE WHEN n IS DISTINCT FROM -1 THEN {value} END"
            return self.reading(kind, f"({rows} FROM (SELECT count(*) n FROM people) earlier) v (x)")
        return self.reading(kind, f"(VALUES ({value})) v (x)")

    def reading(self, kind, relation):
        return self.pick(self.every_way_to_read(kind, relation))

    def every_way_to_read(self, kind, relation):
        return [self.read(form, kind, "x", relation) for form in _BEHIND_ONE_PERSON]

    def read(self, form, kind, value, relation=""):
        table, key = self.pick(_PEOPLE)
        use = self.pick(["{}", "{}::text", *_USES.get(kind, ())]).format(f"({value.replace('{key}', key)})")
        return "SELECT count(*) FROM " + form.format(
            table=table, key=key, test=f"({use}) IS NULL", relation=relation
        )

    def wide(self, origin):
        """One person has a row that is wider than PostgreSQL can hold."""
        value, size, joined = LONG_VALUES[origin]
        numbers = range(2, 2**30 // size + 15)
        columns = ", ".join(f"CASE WHEN id = 0 AND town <> -{at} THEN {value} END c{at}" for at in numbers)
        rows = self.pick(WHOLE_ROWS).format(
            columns=columns, source=f"people{joined}", positions=", ".join(map(str, numbers))
        )
        every_column = ", ".join(f"c{at}" for at in numbers)  # Those that nothing reads are dropped.
        return f"SELECT count(coalesce({every_column})) FROM ({rows}) t"

    def behind_a_filter(self, condition):
        return self.pick(
            [
                f"SELECT id FROM staff WHERE {condition} ORDER BY 1",
                f"SELECT count(*) FROM staff WHERE id = 0 AND {condition}",
                f"SELECT count(*) FROM scales JOIN staff ON n - 1 = id AND {condition}",
                f"SELECT count(*) FROM people WHERE town IN (SELECT id FROM staff WHERE {condition})",
            ]
        )
