"""The differential test's grammar, with the forms whose answers PostgreSQL does not fix.

Only the person who joins the clinic is ever singled out, by a key of 0 or less. So every group of other
people still has two or more in it.
"""

from itertools import product
from typing import ClassVar

from audit.clinic import GAP_DAY, SPELT_COLUMNS

from support.extremes import SPELLINGS
from support.generated import Relation, Value, Writer

_READINGS = Relation("readings", {"person": "person", "n": "int", "level": "numeric", "gain": "float"})
_NUMBERS, _ORDERED = ("numeric", "float8"), ("numeric", "float8", "interval", "bpchar")

# Each step gives a person's key as c0, and as c1 one of several equal values, or something made from one.
# {rows} has the same two columns, and c2, which differs among a person's rows.
_OWN = "FROM {rows} r WHERE r.c0 = p.id"
_FOLDS = {
    "min": "SELECT c0, min(c1) c1 FROM {rows} r GROUP BY 1",
    "max": "SELECT c0, max(c1) FILTER (WHERE c2 <> 2) c1 FROM {rows} r GROUP BY 1",
    "min in a subquery": f"SELECT id c0, (SELECT min(c1) {_OWN}) c1 FROM people p",
    "min over a window": "SELECT c0, min(c1) OVER (PARTITION BY md5(c0::text), c0) c1 FROM {rows} r",
    "max over a frame": "SELECT c0, max(c1) OVER (PARTITION BY c0 ORDER BY c2 / 4{frame}) c1 FROM {rows} r",
    "percentile_disc": """SELECT c0, percentile_disc(0.5) WITHIN GROUP (ORDER BY c1{direction}) c1
                          FROM {rows} r GROUP BY 1""",
}
_SUMS = {
    "sum(DISTINCT)": "SELECT c0, sum(DISTINCT c1) c1 FROM {rows} r GROUP BY 1",
    "avg(DISTINCT)": "SELECT c0, avg(DISTINCT c1) c1 FROM {rows} r GROUP BY 1",
    "sum over a frame": "SELECT c0, sum(c1) OVER (PARTITION BY c0 ORDER BY c1{frame}) c1 FROM {rows} r",
    "percentile_cont": """SELECT c0, percentile_cont(0) WITHIN GROUP (ORDER BY c1{direction}) c1
                          FROM {rows} r GROUP BY 1""",
}
_CHOICES = {
    "GROUP BY": "SELECT c0, c1 FROM {rows} r GROUP BY 1, 2",
    "DISTINCT": "SELECT DISTINCT c0, c1 FROM {rows} r",
    "DISTINCT ON": "SELECT DISTINCT ON (c0) c0, c1 FROM {rows} r ORDER BY c0, c1{direction}",
    "DISTINCT ON the value": "SELECT DISTINCT ON (c1, c0) c0, c1 FROM {rows} r",
    "LIMIT": f"SELECT id c0, (SELECT c1 {_OWN} ORDER BY 1{{direction}} LIMIT 1) c1 FROM people p",
    "OFFSET": f"SELECT id c0, c1 FROM people p, LATERAL (SELECT c1 {_OWN} LIMIT 2 OFFSET 1) l",
    "first_value": """SELECT c0, first_value(c1) OVER (PARTITION BY c0 ORDER BY c1{direction}) c1
                      FROM {rows} r""",
    "lag": "SELECT c0, lag(c1) OVER (PARTITION BY c0) c1 FROM {rows} r",
    "row_number": """SELECT c0, c1 FROM (SELECT c0, c1, row_number() OVER (PARTITION BY c0 ORDER BY c1) place
                     FROM {rows} r) n WHERE place = 1""",
    "UNION": "SELECT c0, c1 FROM {rows} r WHERE c2 > 2 UNION SELECT c0, c1 FROM {rows} r",
    "INTERSECT": "SELECT c0, c1 FROM {rows} r INTERSECT{all} SELECT c0, c1 FROM {rows} r WHERE c2 = 1",
    "EXCEPT": """SELECT c0, c1 FROM {rows} r
                 EXCEPT{all} SELECT c0, c1 FROM {rows} r WHERE c2 = 1 AND c0 % 2 = 0""",
    "USING": """SELECT c0, c1 FROM (SELECT DISTINCT c0, c1 FROM {rows} r) a
                FULL JOIN (SELECT c0, c1 FROM {rows} r WHERE c2 = 1) b USING (c0, c1)""",
}
_GATHERINGS = {
    "array_agg": "SELECT c0, (array_agg(c1))[1] c1 FROM {rows} r GROUP BY 1",
    "sorted array_agg": "SELECT c0, (array_agg(c1 ORDER BY c1{direction}))[2] c1 FROM {rows} r GROUP BY 1",
    "array_agg over a window": "SELECT c0, (array_agg(c1) OVER (PARTITION BY c0))[1] c1 FROM {rows} r",
    "an array as a key": "SELECT c0, a[1] c1 FROM (SELECT DISTINCT c0, ARRAY[c1] a FROM {rows} r) d",
}
_STEPS = _FOLDS | _SUMS | _CHOICES | _GATHERINGS
PICKS = [*product(_FOLDS, _ORDERED), *product(_SUMS, _NUMBERS), *product(_CHOICES, SPELLINGS)]
PICKS += [("min", "citext"), ("max over a frame", "citext"), *product(_GATHERINGS, ("numeric", "bpchar"))]
_FRAMES = ["", " ROWS 1 PRECEDING", " GROUPS BETWEEN CURRENT ROW AND 1 FOLLOWING"]

# Text that tells equal values apart.
_TELLING = {
    "numeric": ["{}::text", "concat({})", "({} / 3)::text", "length({}::varchar)::text"],
    "float8": ["{}::text", "'' || {}", "({} * 2)::text"],
    "interval": ["{}::text", "extract(day FROM {})::text", "(date '2024-02-01' + {})::text"],
    "bpchar": ["concat({})", "octet_length({})::text", "({} LIKE 'a_')::text"],
    "jsonb": ["{}::text", "({} ->> 'a')", "({} -> 'a')::numeric::text"],
    "citext": ["{}::text", "ascii({})::text", "({} || '')"],
}

# Comparing a timestamp with a timestamptz does not keep the order of the timestamps in a skipped hour.
# Rows a and b are one person's.
ACROSS_THE_GAP = [
    "a.noted {operator} {instant}",
    "{instant} {operator} a.noted",
    "a.seen {operator} {local}",
    "a.noted BETWEEN {instant} AND {instant} + interval '1 hour'",
    "a.noted IN ({instant}, {instant})",
    "a.noted = ANY (ARRAY[{instant}, {instant}])",
    "(a.noted, a.n) > ({instant}, 2)",
    "a.noted {operator} b.seen",
    "a.noted = b.seen",
    "a.noted = b.seen AND b.noted = b.seen",
    "a.noted = b.seen AND b.seen = {local}",
    "a.seen IN (SELECT noted FROM readings c WHERE c.person = a.person)",
    "EXISTS (SELECT FROM readings c WHERE c.person = a.person AND c.noted {operator} a.seen)",
    "a.noted IN (SELECT generate_series({instant}, {instant} + interval '1 hour', '15 minutes'))",
]


class HostileWriter(Writer):
    forms: ClassVar = Writer.forms | {
        "numeric": [*Writer.forms["numeric"], "CASE WHEN {bool} THEN 1.0 ELSE 1.00 END", "{numeric} * 1.0"],
        "float": [*Writer.forms["float"], "{float} * 0", "- {float}"],
        "text": [*Writer.forms["text"], "{numeric}::text", "{float}::text", "concat({T})"],
    }
    within_a_person: ClassVar = Writer.within_a_person | {
        "min({numeric})": "numeric",
        "max({float})": "float",
        "sum(DISTINCT {numeric})": "numeric",
    }
    strays_one_in = 100  # They are refused, and so only cost the audit a query.
    correlates_one_in = 24  # Likewise, whenever noise withholds some of the clinic's small groups.

    def private(self, kind):
        if kind == "person" and self.grows(8):
            self.tables += 2
            return self.told_apart(*self.pick(PICKS))
        return super().private(kind)

    def spelt_rows(self, kind):
        """Each person has several rows, whose c1 are equal and spelt differently."""
        block, column = self.item(_READINGS, "person"), SPELT_COLUMNS[kind]
        block.first_cte = len(self.ctes)
        table, other = block.key.sql.partition(".")[0], f"t{next(self.numbers)}"
        spellings = list(enumerate(SPELLINGS[kind]))
        turn = f"({table}.n + {table}.person % 100) % {len(spellings)}"
        origin = self.pick(["stored", "constant", "public", "injected"])
        if origin == "stored":
            value = f"{table}.{column}"
        elif origin == "constant":
            value = f"CASE {turn} {' '.join(f'WHEN {at} THEN {sql}' for at, sql in spellings)} END"
        else:
            listed = f"(VALUES {', '.join(f'({at + 1}, {sql})' for at, sql in spellings)})"
            source = f"scales {other}" if origin == "public" else f"{listed} {other} (n, {column})"
            block.source += f" JOIN {source} ON {other}.n = 1 + {turn}"
            value = f"{other}.{column}"
        if self.grows(5):
            self.join(block)
        return self.relation(block, [block.key, Value(value, kind), Value(f"{table}.n", "int")]).sql

    def step(self, name, rows):
        return _STEPS[name].format(
            rows=rows,
            frame=self.pick(_FRAMES),
            direction=self.pick(["", " DESC"]),
            all=self.pick(["", " ALL"]),
        )

    def told_apart(self, step, kind):
        """A step that picks one of several equal values, and text that shows which."""
        rows = self.spelt_rows(kind)
        if self.one_in(4):  # Feed it through another step first.
            first = self.pick([name for name in _CHOICES if _STEPS[name].count("{rows}") == 1])
            rows = f"(SELECT c0, c1, 1 c2 FROM ({self.step(first, rows)}) s UNION ALL SELECT * FROM {rows} s)"
        telling = self.pick(_TELLING[kind])
        if self.one_in(4):  # The same step, with and without one person.
            without = f"(SELECT * FROM {rows} s WHERE c0 > 0)"
            sides = f"({self.step(step, rows)}) a JOIN ({self.step(step, without)}) b USING (c0)"
            sql = f"SELECT c0, {telling.format('a.c1')} || {telling.format('b.c1')} c1 FROM {sides}"
        else:
            sql = f"SELECT c0, {telling.format('c1')} c1 FROM ({self.step(step, rows)}) a"
        return Relation(f"({sql})", {"c0": "person", "c1": "text"})

    def spellings(self, step, kind):
        self.tables += 4
        rows = self.told_apart(step, kind).sql
        return self.pick(
            [
                f"SELECT c1, count(*) FROM {rows} t GROUP BY 1 ORDER BY 1",
                f"SELECT count(DISTINCT c1) FROM {rows} t",
                f"SELECT sum(ascii(md5(c1))) FROM {rows} t",
            ]
        )

    def across_the_gap(self, form):
        minutes = self.pick(["00", "15", "30", "45"])
        condition = form.format(
            operator=self.pick(["<", "<=", ">", ">="]),
            instant=f"timestamptz '{GAP_DAY} 07:{minutes}Z'",
            local=f"timestamp '{GAP_DAY} {self.pick(['02', '03'])}:{minutes}'",
        )
        rows = "readings a JOIN readings b USING (person)" if "b." in form else "readings a"
        return f"SELECT a.n, count(*) FROM {rows} WHERE {condition} GROUP BY 1 ORDER BY 1"
