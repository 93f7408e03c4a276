"""What the console and the report ask of schema pgveil. A member of pgveil_proxy may ask all of it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import psycopg
from psycopg.rows import namedtuple_row
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextLoader

Row = Any  # A named tuple of a query's columns.

BEGINNING, END = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)

_SPEND_BY = {
    "analyst": "SELECT analyst AS name, at, charges, rho FROM binned",
    # An answer that is handed out again tells nothing new about a table.
    "table": "SELECT unnest(tables) AS name, at, charges, cap_rho AS rho FROM binned",
}
# At what they settled for. A cost that no charge can have is from an altered row.
_STATEMENTS = """
    SELECT * FROM pgveil.statements
    WHERE at >= %(since)s AND at < %(until)s AND kind <> 'recorded' AND rho BETWEEN 1e-250 AND 1e200"""


@dataclass(frozen=True, slots=True)
class Period:
    since: datetime = BEGINNING
    until: datetime = END  # Not included.

    @staticmethod
    def of_days(first: date | None, last: date | None) -> "Period":
        """Whole days in UTC, both included."""
        since = datetime.combine(first or date.min, time.min, UTC)
        if last is None or last == date.max:
            return Period(since)
        return Period(since, datetime.combine(last + timedelta(days=1), time.min, UTC))


class Limits(NamedTuple):
    min_group_size: int
    total_epsilon: Decimal
    delta: Decimal
    budget_months: int | None = None  # The length of a budget period. None: budgets are for the whole person.


class Snapshot:
    """One transaction's view, so that all numbers agree."""

    def __init__(self, connection: psycopg.Connection[Row], *, from_ledger: bool) -> None:
        self.connection = connection
        # The summary is quick, but only the ledger is hash-chained.
        self._spend = "pgveil._costs" if from_ledger else "pgveil._spend"

    def rows(self, query: str, **values: object) -> list[Row]:
        return self.connection.execute(query, values or None).fetchall()

    def _stream(self, query: str, **values: object) -> Iterator[Row]:
        with self.connection.cursor("stream") as cursor:
            cursor.itersize = 10_000
            yield from cursor.execute(query, values or None)

    @cached_property
    def settings(self) -> Row:
        query = "SELECT *, pgveil._now() AS now, current_database() AS database FROM pgveil._read_settings()"
        return self.rows(query)[0]

    @cached_property
    def now(self) -> datetime:
        now: datetime = self.rows("SELECT pgveil._now() AS now")[0].now
        return now

    @property
    def database(self) -> str:
        return str(self.rows("SELECT current_database() AS name")[0].name)

    @cached_property
    def limits(self) -> Limits:
        """Not from `settings`, which damage to the ledger's totals can make unreadable."""
        return Limits(*self.rows("SELECT * FROM pgveil._read_limits()")[0])

    def under(self, limits: Limits) -> "Snapshot":
        """The same view, with the settings of another time."""
        other = copy(self)
        other.limits = limits
        return other

    @cached_property
    def blocks(self) -> dict[str, Row]:
        """Why each analyst who has too little left cannot ask."""
        return {row.analyst: row for row in self.rows("SELECT * FROM pgveil._read_blocks()")}

    @cached_property
    def reserved(self) -> Decimal:
        """The part of the database's budget that is set aside."""
        return Decimal(self.rows("SELECT pgveil._read_reserved() AS rho")[0].rho)

    @cached_property
    def fault(self) -> Row | None:
        """What the latest check of the ledger found wrong."""
        return next(iter(self.rows("SELECT * FROM pgveil._read_fault()")), None)

    @cached_property
    def budgets(self) -> list[Row]:
        return self.rows("SELECT * FROM pgveil._read_budgets() ORDER BY rho_spent / rho_limit DESC, analyst")

    @cached_property
    def tables(self) -> list[Row]:
        return self.rows("SELECT * FROM pgveil._read_tables()")

    @cached_property
    def active_alerts(self) -> list[Row]:
        return self.rows("SELECT * FROM pgveil.alerts WHERE active ORDER BY raised_at DESC, kind, subject")

    @cached_property
    def charges(self) -> int:
        return int(self.total(Period()).charges)

    def names(self) -> Row:
        """The analysts and tables that have been charged for, to suggest in a search."""
        query = """
            SELECT ARRAY(SELECT DISTINCT analyst FROM pgveil._spend ORDER BY 1) AS analysts,
                   ARRAY(SELECT DISTINCT unnest(tables) FROM pgveil._spend ORDER BY 1) AS tables"""
        return self.rows(query)[0]

    def alerts(self, period: Period, most: int) -> list[Row]:
        """Those of the period: all that are active, and the newest `most` of the `total` that are not."""
        query = """
            SELECT * FROM (
                SELECT *, count(*) OVER (PARTITION BY active) AS total,
                       row_number() OVER (PARTITION BY active ORDER BY raised_at DESC, kind, subject) AS place
                FROM pgveil.alerts WHERE raised_at < %(until)s AND (active OR cleared_at >= %(since)s)
            ) AS alerts WHERE active OR place <= %(most)s ORDER BY place"""
        return self.rows(query, since=period.since, until=period.until, most=most)

    def closed_tables(self, moment: datetime) -> dict[str, str]:
        """Why each was closed just before then, if a proxy had noticed."""
        query = """
            SELECT subject, substr(message, length(subject || ' is closed to analysts: ') + 1)
            FROM pgveil.alerts
            WHERE kind = 'closed' AND raised_at < %(moment)s AND (active OR cleared_at >= %(moment)s)"""
        return dict(self.rows(query, moment=moment))

    def policy_events(self) -> Iterator[Row]:
        query = """
            SELECT at, actor, xmin::text AS transaction, message, detail FROM pgveil.events
            WHERE kind = 'policy' ORDER BY id"""
        return self._stream(query)

    def foreign_keys(self) -> dict[str, list[tuple[Sequence[str], str]]]:
        """For each table, the columns and the parent of each."""
        query = """
            SELECT conrelid::regclass::text AS name, confrelid::regclass::text AS parent,
                   ARRAY(SELECT attname::text FROM pg_attribute
                         WHERE attrelid = conrelid AND attnum = ANY (conkey)) AS columns
            FROM pg_constraint WHERE contype = 'f'"""
        keys = defaultdict(list)
        for row in self.rows(query):
            keys[row.name].append((row.columns, row.parent))
        return keys

    def interval(self, text: str) -> tuple[int, timedelta]:
        """Its months, and the rest."""
        query = """
            SELECT 12 * extract(year FROM span) + extract(month FROM span) AS months,
                   extract(epoch FROM span - date_trunc('month', span)) AS seconds
            FROM CAST(%(text)s AS interval) AS span"""
        [(months, seconds)] = self.rows(query, text=text)
        return int(months), timedelta(seconds=float(seconds))

    def refusal_reasons(self, period: Period) -> list[Row]:
        """By analyst and SQLSTATE, with the commonest messages first."""
        query = """
            SELECT actor, sqlstate, sum(times) AS times, max(last) AS last,
                   array_agg(message ORDER BY times DESC, last DESC) AS messages
            FROM (SELECT actor, detail ->> 'sqlstate' AS sqlstate, message, max(at) AS last,
                         sum(coalesce((detail ->> 'times')::int, 1)) AS times
                  FROM pgveil.events WHERE kind = 'refusal' AND at >= %(since)s AND at < %(until)s
                  GROUP BY 1, 2, 3) AS messages
            GROUP BY 1, 2 ORDER BY 1, 3 DESC, 2"""
        return self.rows(query, since=period.since, until=period.until)

    def refusals(self, period: Period) -> dict[str, int]:
        query = """
            SELECT actor, sum(coalesce((detail ->> 'times')::int, 1)) AS times FROM pgveil.events
            WHERE kind = 'refusal' AND at >= %(since)s AND at < %(until)s GROUP BY 1"""
        return dict(self.rows(query, since=period.since, until=period.until))

    def latest_refusals(self, since: datetime) -> dict[str, Row]:
        """Each analyst's last. It `stands` if it was for budget, and nothing was paid or changed since."""
        query = """
            SELECT actor, at, message, sqlstate = '53400'
                   AND at >= coalesce((SELECT at FROM pgveil._charges WHERE analyst = actor
                                       ORDER BY id DESC LIMIT 1), at)
                   AND NOT EXISTS (SELECT FROM pgveil.events e
                                   WHERE kind = 'policy' AND e.at >= latest.at AND e.id > latest.id
                                     AND (detail -> 'after' ? 'total_epsilon'
                                          OR detail -> 'after' ->> 'name' = latest.actor)) AS stands
            FROM (SELECT DISTINCT ON (actor) id, actor, at, message, detail ->> 'sqlstate' AS sqlstate
                  FROM pgveil.events WHERE kind = 'refusal' AND at >= %(since)s
                  ORDER BY actor, detail ->> 'sqlstate' IS NULL, id DESC) AS latest"""
        return {row.actor: row for row in self.rows(query, since=since)}

    def publications(self, period: Period) -> list[Row]:
        """All up to the period's end: a copy outlives the period in which it was made."""
        query = """
            SELECT p.*, EXISTS (SELECT FROM pg_class WHERE oid = copy_relation) AS is_kept,
                   copy_relation IN (SELECT name FROM pgveil._read_tables() WHERE NOT private) AS is_exposed
            FROM pgveil.publications p WHERE at < %(until)s ORDER BY id DESC"""
        return self.rows(query, until=period.until)

    def verify(self) -> Row:
        return self.rows("SELECT * FROM pgveil.verify_ledger()")[0]

    def total(self, period: Period) -> Row:
        """What counts on the database's cap, and when the first charge came."""
        query = f"""
            SELECT coalesce(sum(charges), 0)::bigint AS charges, coalesce(sum(cap_rho), 0) AS rho,
                   coalesce(sum(cap_delta), 0) AS delta, min(at) AS first,
                   coalesce(sum(charges) FILTER (WHERE cap_rho < rho), 0)::bigint AS shared
            FROM {self._spend} WHERE at >= %(since)s AND at < %(until)s"""
        return self.rows(query, since=period.since, until=period.until)[0]

    def costs(self, until: datetime) -> Iterator[Row]:
        """Each charge, in order: what it settled for, and the `ceiling` that had to fit first."""
        query = """
            WITH costs AS (
                SELECT charge AS id, min(at) AS at, min(analyst) AS analyst, sum(rho) AS rho,
                       sum(cap_rho) AS cap_rho, max(rho) AS ceiling, bool_or(is_recorded) AS is_recorded
                FROM pgveil._costs WHERE at < %(until)s GROUP BY charge
            )
            SELECT costs.*, weight, charges_all,
                   CASE WHEN lower(periods) BETWEEN '0001-01-01' AND '9999-01-01' THEN lower(periods) END
                   AS first_day,
                   CASE WHEN upper(periods) BETWEEN '0001-01-01' AND '9999-01-01' THEN upper(periods) END
                   AS end_day
            FROM costs JOIN pgveil._charges USING (id) ORDER BY id"""
        return self._stream(query, until=until)

    def answers(self, period: Period) -> list[Row]:
        """By analyst, how many were free, bought from what another had paid for, and newly measured."""
        query = """
            WITH paid AS (
                SELECT analyst, count(reused_from) AS shared, count(*) - count(reused_from) AS measured
                FROM pgveil._charges
                WHERE at >= %(since)s AND at < %(until)s AND settles IS NULL AND kind <> 'recorded' GROUP BY 1
            ), free AS (
                SELECT analyst, sum(statements)::bigint AS free FROM pgveil.free_answers
                WHERE day >= %(since)s AND day < %(until)s GROUP BY 1)
            SELECT analyst, coalesce(free, 0) AS free, coalesce(shared, 0) AS shared,
                   coalesce(measured, 0) AS measured
            FROM paid FULL JOIN free USING (analyst) ORDER BY analyst"""
        return self.rows(query, since=period.since, until=period.until)

    def dearest_statements(self, period: Period, most: int) -> list[Row]:
        """By their text, with the first charge of each."""
        query = f"""
            SELECT query, min(id) AS first, count(*) AS charges, array_agg(DISTINCT analyst) AS analysts,
                   sum(rho) AS rho, sum(sum(rho)) OVER () AS all_rho
            FROM ({_STATEMENTS}) AS paid GROUP BY query ORDER BY rho DESC, first LIMIT %(most)s"""
        return self.rows(query, since=period.since, until=period.until, most=most)

    def savings(self, period: Period) -> list[Row]:
        query = """
            SELECT declaration, "table", "column", sum(reads)::bigint AS reads, sum(rho) AS rho
            FROM pgveil.savings WHERE day >= %(since)s AND day < %(until)s GROUP BY 1, 2, 3"""
        return self.rows(query, since=period.since, until=period.until)

    def repeats(self, period: Period) -> list[Row]:
        """By analyst, what the same statements cost on later days. Parameters may differ, so not those."""
        query = f"""
            SELECT analyst, sum(charges)::bigint AS charges, sum(rho) AS rho FROM (
                SELECT analyst, count(*) AS charges, sum(rho) AS rho,
                       at::date > min(at::date) OVER (PARTITION BY analyst, query) AS is_repeat
                FROM ({_STATEMENTS}) AS paid WHERE query !~ '[$][0-9]' GROUP BY analyst, query, at::date
            ) AS days
            WHERE is_repeat
              AND analyst IN (SELECT analyst FROM pgveil._read_budgets() WHERE refresh < '30 days')
            GROUP BY analyst"""
        return self.rows(query, since=period.since, until=period.until)

    def spend(self, by: Literal["analyst", "table"], period: Period, step: timedelta) -> list[Row]:
        query = f"""
            WITH binned AS (
                SELECT date_bin(%(step)s, at, '2001-01-01Z') AS at, analyst, tables,
                       sum(charges) AS charges, sum(rho) AS rho, sum(cap_rho) AS cap_rho
                FROM {self._spend} WHERE at >= %(since)s AND at < %(until)s GROUP BY 1, 2, 3)
            SELECT name, at, sum(charges)::bigint AS charges, sum(rho) AS rho
            FROM ({_SPEND_BY[by]}) AS named WHERE name IS NOT NULL GROUP BY 1, 2 ORDER BY 2"""
        return self.rows(query, since=period.since, until=period.until, step=step)

    def spend_since(self, since: datetime) -> list[Row]:
        """For everyone who was ever charged, with the time of their first charge."""
        query = f"""
            SELECT analyst, min(at) AS first, coalesce(sum(rho) FILTER (WHERE at >= %(since)s), 0) AS rho,
                   coalesce(sum(cap_rho) FILTER (WHERE at >= %(since)s), 0) AS cap_rho
            FROM {self._spend} GROUP BY 1"""
        return self.rows(query, since=since)

    def epsilons(self, rhos: Sequence[Decimal]) -> list[Decimal]:
        """At the database's δ."""
        query = "SELECT pgveil.epsilon(rho, %(delta)s) FROM unnest(%(rhos)s::numeric[]) AS rho"
        return [row.epsilon for row in self.rows(query, rhos=list(rhos), delta=self.limits.delta)]

    def rhos(self, epsilons: Sequence[Decimal], delta: Decimal) -> list[Decimal]:
        query = "SELECT pgveil.rho(epsilon, %(delta)s) FROM unnest(%(epsilons)s::numeric[]) AS epsilon"
        return [row.rho for row in self.rows(query, epsilons=list(epsilons), delta=delta)]


def _connect(dsn: str) -> psycopg.Connection[Row]:
    return psycopg.connect(dsn, row_factory=namedtuple_row, client_encoding="utf8", prepare_threshold=None)


@contextmanager
def open_snapshot(dsn: str, *, from_ledger: bool = False) -> Iterator[Snapshot]:
    with _connect(dsn) as connection:
        connection.read_only, connection.isolation_level = True, psycopg.IsolationLevel.REPEATABLE_READ
        connection.adapters.register_loader("interval", TextLoader)  # A month is no number of days.
        set_json_loads(partial(json.loads, parse_float=Decimal), connection)
        connection.execute("""
            SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off;
            SET LOCAL TimeZone = UTC; SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres""")
        yield Snapshot(connection, from_ledger=from_ledger)


def check_ledger(dsn: str) -> Row:
    """The console's only write: the result raises or clears the alert."""
    with _connect(dsn) as connection:
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        return connection.execute("SELECT * FROM pgveil.check_ledger()").fetchone()
