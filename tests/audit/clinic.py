"""The audit's database: the grammar's clinic with some awkward tables, and the people who may join it."""

from contextlib import contextmanager

from support.extremes import BEYOND, ORDINARY, SPELLINGS
from support.generated import POLICY, ROWS_OF_NOBODY, SCHEMA
from support.proxy import deploy

# The column of `readings` and of `scales` that holds each type's spellings.
SPELT_COLUMNS = {"numeric": "level", "float8": "gain", "interval": "span", "bpchar": "code", "jsonb": "doc"}
SPELT_COLUMNS["citext"] = "word"
# `noted` and `seen` lie on both sides of the hour that this zone skips on this day.
GAP_ZONE, GAP_DAY = "America/New_York", "2024-03-10"
# The public table `oddities` has a column for each type, such as `odd_date`. A 1 GB document is too slow.
ODDITIES = {kind: values + BEYOND.get(kind, []) for kind, values in ORDINARY.items() if kind != "enum"}
ODDITIES["jsonb"] = [value for value in ODDITIES["jsonb"] if len(value) < 10_000]
LONGEST_ESSAY = 4_000_000


def _spelt_columns(number):
    return ", ".join(
        f"(ARRAY[{', '.join(SPELLINGS[kind])}])[1 + ({number}) % {len(SPELLINGS[kind])}] AS {column}"
        for kind, column in SPELT_COLUMNS.items()
    )


_AWKWARD_TABLES = f"""
CREATE TABLE readings AS
SELECT id AS person, n, {_spelt_columns("n + id % 100")},
       timestamp '{GAP_DAY} 01:30' + (n * 5 + id % 100) % 11 * interval '15 minutes' AS noted,
       timestamptz '{GAP_DAY} 06:45Z' + (n + id % 100) % 6 * interval '15 minutes' AS seen
FROM people, generate_series(1, 6) n WHERE n <= 2 + id % 100 % 5;
ALTER TABLE readings ADD FOREIGN KEY (person) REFERENCES people;
CREATE TABLE scales AS SELECT n, {_spelt_columns("n")} FROM generate_series(1, 6) n;
CREATE TABLE oddities (n int PRIMARY KEY, {", ".join(f"odd_{kind} {kind}" for kind in ODDITIES)});
CREATE TABLE essays AS SELECT repeat('x', {LONGEST_ESSAY}) AS body;
CREATE TABLE staff (id int PRIMARY KEY, name text, status text, grade int);
INSERT INTO staff VALUES (1, '1', 'Listed', 1), (2, '0', 'listed', 2);

CREATE INDEX ON visits (person, cost DESC);
CREATE INDEX ON payments (person, amount);
CREATE INDEX ON doses (visit, strength);
CREATE INDEX ON readings (person, n DESC);
CREATE INDEX ON readings (person, noted);
CREATE INDEX ON readings (noted);
CREATE INDEX ON readings (seen);
"""
_AWKWARD_POLICY = """
SELECT pgveil.expose('scales'), pgveil.expose('oddities'), pgveil.expose('essays'), pgveil.expose('staff');
SELECT pgveil.set_filter('staff', $$lower(btrim(status)) = 'listed'$$);
"""
_SHUFFLED_TABLES = ("people", "visits", "payments", "doses", "clicks", "carts", "readings", "towns", "scales")
ROW_ORDERS = {"as loaded": "ctid", "reversed": "ctid DESC", "shuffled": "md5(ctid::text)"}

# One more person. Their own rows have ids under 1, and share keys with other people's groups.
_PERSON = """
INSERT INTO people VALUES (0, {town}, {text}, {date}, {bool});
INSERT INTO visits VALUES (0, 0, 1, 0.5, '2024-02-28 15:30'), (-1, 0, {int2}, {cost}, {timestamp});
INSERT INTO payments VALUES (0, 1.5, 'ash', '2024-02-28'), (0, {numeric}, left({text}, 9), {date});
UPDATE payments SET tags = ARRAY[{text}, 'ash'], ip = '::/0', code = {text}::text::bytea, fee = {money},
                    doc = {json}, payee = {text} WHERE person = 0;
INSERT INTO doses VALUES (0, 1, 0.25, true), (-1, {int}, {float}, {bool}), (0, {int}, {float}, {bool});
INSERT INTO payments SELECT * FROM payments WHERE person = 0;
INSERT INTO readings SELECT 0, n, level, gain, span, code, doc, word, noted, seen
FROM readings WHERE person = 3;
INSERT INTO readings
VALUES (0, 9, {numeric}, {float}, {interval}, {text}, NULL, {text}, {timestamp}, {timestamp});
INSERT INTO clicks VALUES (0, '0.0', 1, 'ash'), (0, '0.0', {int}, {text});
INSERT INTO carts VALUES (0, '0.0', 1, true), (-1, '0.0', {int}, {bool});
INSERT INTO staff VALUES (0, 'a secret', 'unlisted', 0);
"""
_MORE_ROWS = """
INSERT INTO payments SELECT 0, n * 1.5, 'ash', date '2024-02-28' + n % 5 FROM generate_series(1, {each}) n;
INSERT INTO doses SELECT -n % {visits}, n % 5, n * 0.25, n % 2 = 0 FROM generate_series(1, {each}) n;
"""
_USUAL = {"town": "1", "text": "'ash'", "date": "'2024-02-29'", "timestamp": "'2024-02-27 22:30'"}
_USUAL |= {"bool": "true", "int2": "0", "int": "2", "cost": "3", "numeric": "3.0", "float": "0.75"}
_USUAL |= {"interval": "'1 day'", "money": "'1.25'", "json": "'[1]'"}


def _person(**literals):
    return _PERSON.format(**_USUAL | literals)


def _infinite(sign):
    return _person(**dict.fromkeys(("numeric", "float", "date", "timestamp"), f"'{sign}infinity'"))


EXTREME_PEOPLE = {
    "NULL": _person(**dict.fromkeys(_USUAL, "NULL")),
    "NaN": _person(cost="'NaN'", numeric="'NaN'", float="'NaN'"),
    "infinity": _infinite(""),
    "minus infinity": _infinite("-"),
    "largest": _person(
        **{
            "int2": "32767",
            "int": "2147483647",
            "cost": "9999.99",
            "numeric": "repeat('9', 131072)::numeric",
        },
        **{"float": "1.7976931348623157e308", "date": "'5874897-12-31'", "text": "chr(1114111)"},
        timestamp="'294276-12-31 23:59:59.999999'",
        money="'92233720368547758.07'",
        json=r"""'["\u0000", 1e999999]'""",
        interval="'178956970 years 7 mons 2147483647 days 2562047788:00:54'",
    ),
    "smallest": _person(
        **{
            "int2": "-32768",
            "int": "-2147483648",
            "cost": "-9999.99",
            "numeric": "-9.9e131071",
            "text": "''",
        },
        **{"float": "-1.7976931348623157e308", "date": "'4714-11-24 BC'", "timestamp": "'4714-11-24 BC'"},
        money="'-92233720368547758.08'",
        json="(repeat('[', 9000) || repeat(']', 9000))::json",
        interval="interval '-9223372036854775807 us' - interval '1 us'",
    ),
    "largest that is summed": _person(numeric="4.9e29", float="-4.9e29"),
    "nearest to zero": _person(cost="0.01", numeric="-1e-16383", float="5e-324"),
    "odd spellings": _person(numeric="1.500000", float="'-0'", timestamp="'2024-02-28 24:00'")
    + "INSERT INTO payments VALUES (0, 0.0000), (0, 3), (0, 0);",
    "very long text": _person(text="repeat('ash żółw ', 200000)"),
    "many groups": _person()
    + """
    INSERT INTO visits SELECT -n, 0, n % 9, n % 7 * 1.25, timestamp '2024-02-27 22:30' + n * interval '17h'
    FROM generate_series(2, 30) n;"""
    + _MORE_ROWS.format(each=30, visits=9),
    "100,000 rows": _person() + _MORE_ROWS.format(each=50_000, visits=2),
}
_WITHOUT_THEM = """
DELETE FROM readings WHERE person = 0; DELETE FROM staff WHERE id = 0;
DELETE FROM doses WHERE visit <= 0; DELETE FROM payments WHERE person = 0;
DELETE FROM carts WHERE visit <= 0; DELETE FROM clicks WHERE person = 0;
DELETE FROM visits WHERE person = 0; DELETE FROM people WHERE id = 0;
"""


@contextmanager
def open_clinic(server, min_group_size):
    with deploy(server) as clinic:
        steward = clinic.steward
        steward.execute("SET jit = off; SET TimeZone = 'UTC'")
        steward.execute(SCHEMA + ROWS_OF_NOBODY + _AWKWARD_TABLES)
        arrays = ", ".join(f"%s::text[]::{kind}[]" for kind in ODDITIES)
        numbers = list(range(max(map(len, ODDITIES.values()))))
        steward.execute(
            f"INSERT INTO oddities SELECT * FROM unnest(%s::int[], {arrays})", [numbers, *ODDITIES.values()]
        )
        steward.execute(f"ANALYZE; {POLICY}; {_AWKWARD_POLICY}")
        steward.execute("SELECT pgveil.configure('min_group_size', %s)", [str(min_group_size)])
        yield clinic


@contextmanager
def joined_by(clinic, person):
    """They also bring a row of the public table `staff`, which its filter removes."""

    def change(sql):
        # Checking the foreign keys of so many rows would take minutes.
        clinic.steward.execute(f"SET LOCAL session_replication_role = replica; {sql}")
        clinic.steward.execute("VACUUM ANALYZE people, visits, payments, doses, readings")

    change(EXTREME_PEOPLE[person])
    try:
        yield
    finally:
        change(_WITHOUT_THEM)


@contextmanager
def stored_in_order(clinic, order):
    """The same rows in another physical order, in a transaction of the steward's connection."""
    with clinic.steward.transaction(force_rollback=True):
        clinic.steward.execute("SET LOCAL session_replication_role = replica")
        for table in _SHUFFLED_TABLES:
            clinic.steward.execute(f"""
                WITH gone AS (DELETE FROM {table} t RETURNING ctid, t AS whole)
                INSERT INTO {table} SELECT (whole).* FROM gone ORDER BY {ROW_ORDERS[order]}
            """)
        yield
