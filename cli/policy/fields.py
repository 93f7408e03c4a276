"""Every plain value of a policy file: how it is written and set, and when a change opens something up.

A new setting or mark needs a line here, and nothing else in this package.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, LiteralString

PRIVATE_KINDS = ("person", "rows", "linked", "details")
TABLE_KINDS = (*PRIVATE_KINDS, "public")
KINDS = (*TABLE_KINDS, "view", "undeclared")
DEFAULT_EPSILON = Decimal("0.5")
SHARES = ("counts", "sums", "quantiles", "vectors")


class Misfit(Exception):
    """The message says what the value must be."""


def number(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, int | Decimal) or not Decimal(value).is_finite():
        raise Misfit("a number, without quotes")
    return Decimal(value)


def whole(value: object) -> int:
    if (found := number(value)) != found.to_integral_value() or abs(found) >= 2**31:
        raise Misfit("a whole number below 2,147,483,648")
    return int(found)


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise Misfit("true or false, without quotes")
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise Misfit("text in quotes")
    return value


def names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(each, str) and "\0" not in each for each in value):
        raise Misfit('a list of names in quotes, such as ["id"]')
    return tuple(value)


def _interval(value: object) -> str:
    """PostgreSQL would take a bare number for seconds."""
    if not isinstance(value, str) or not any(each.isalpha() or each == ":" for each in value):
        raise Misfit('a time with its unit, such as "30 days"')
    return text(value)


def _size(value: object) -> int | str:
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise Misfit('a number of bytes, or a size such as "500 MB"')
    return text(value) if isinstance(value, str) else value


def _moment(value: object) -> datetime:
    try:
        moment = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else text(value))
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError, Misfit):
        raise Misfit("a date as year-month-day, such as 2028-01-31") from None


def _range(value: object) -> list[Decimal]:
    if not isinstance(value, list) or len(value) != 2:
        raise Misfit("two numbers, such as [0, 100], without a separator for thousands")
    return [number(each) for each in value]


def _values(value: object) -> list[str]:
    if not isinstance(value, list) or any(isinstance(each, list | dict) for each in value):
        raise Misfit('a list, such as ["red", "green"]')
    return [each.isoformat() if isinstance(each, date | time) else str(each) for each in value]


def _shares(value: object) -> dict[str, Decimal]:
    if not isinstance(value, dict) or not value.keys() <= set(SHARES):
        raise Misfit(f"a weight for any of {', '.join(SHARES)}, such as {{ counts = 0.7, sums = 0.3 }}")
    return {kind: number(value.get(kind, 0)) for kind in SHARES}


def _time(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or not {"column"} <= value.keys() <= {"column", "closes_after"}:
        raise Misfit(
            'a column and how late its rows may arrive, such as { column = "at", closes_after = "1 day" }'
        )
    return {"column": text(value["column"]), "closes_after": _interval(value.get("closes_after", "1 day"))}


def _number_or_off(value: object) -> Decimal | str:
    if value == "off" or value is False:
        return "off"
    return number(value)


def _never(old: Any, new: Any) -> bool:
    return False


def _rises(old: Any, new: Any) -> bool:
    """No limit is the highest."""
    return old is not None and (new is None or new > old)


def _falls(old: Any, new: Any) -> bool:
    return old is not None and (new is None or new < old)


def _stored(name: str) -> Callable[[Mapping[str, Any]], object]:
    return lambda row: row[name]


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    read: Callable[[object], Any]  # From the file's value or the database's.
    call: LiteralString  # Sets it, from %(value)s and whose it is: %(table)s and %(column)s, or %(analyst)s.
    opens: Callable[[Any, Any], bool] = _never  # Of the old value and the new.
    default: Any = None  # What it is where the file leaves it out.
    kinds: tuple[str, ...] = TABLE_KINDS  # The tables that can have it.
    stored: Callable[[Mapping[str, Any]], object] | None = None  # From its row, unless a column has its name.

    def of_row(self, row: Mapping[str, Any]) -> Any:
        value = self.stored(row) if self.stored else row[self.name]
        return self.default if value is None else self.read(value)


def _configure(
    name: LiteralString, read: Callable[[object], Any], opens: Callable[[Any, Any], bool]
) -> Field:
    return Field(name, read, "SELECT pgveil.configure('" + name + "', %(value)s::text)", opens)


def _of_analyst(name: LiteralString, read: Callable[[object], Any], **details: Any) -> Field:
    call = "SELECT pgveil.configure_analyst(%(analyst)s, '" + name + "', %(value)s::text)"
    return Field(name, read, call, **details)


def _stored_target(row: Mapping[str, Any]) -> object:
    return row["target_error"] if row["target_error"] in (None, "off") else Decimal(row["target_error"])


def _stored_time(row: Mapping[str, Any]) -> object:
    return row["time_column"] and {"column": row["time_column"], "closes_after": row["closes_after"]}


# Each is set in this order.
SETTINGS = (
    _configure("total_epsilon", number, _rises),
    _configure("delta", number, _rises),
    _configure("min_group_size", whole, _falls),
    Field(
        "budget_period",
        _interval,
        "SELECT pgveil.configure('budget_period', %(value)s::text)",
        opens=lambda _, new: new is not None,
    ),
    _configure("store_size", _size, _never),
)

ANALYST = (
    Field("epsilon", number, "SELECT pgveil.set_budget(%(analyst)s, %(value)s::float8)", _rises),
    Field(
        "renews",
        _interval,
        "SELECT pgveil.set_budget(analyst, epsilon_limit::float8, %(value)s::interval) "
        "FROM pgveil.budgets WHERE analyst = %(analyst)s",
        opens=lambda _, new: new is not None,
    ),
    _of_analyst("expires", _moment, opens=_rises),
    _of_analyst("suspended", flag, default=False, opens=_falls),
    _of_analyst("max_epsilon", number, opens=_rises),
    _of_analyst("default_epsilon", number, default=DEFAULT_EPSILON),
    _of_analyst("target_error", _number_or_off, stored=_stored_target),
    _of_analyst("rough_figures", text, default="hide"),
    _of_analyst("refresh", _interval, default="1 day"),
    _of_analyst("round_times", flag, default=False),
    Field(
        "shares",
        _shares,
        "SELECT pgveil.set_shares(%(analyst)s, coalesce(counts, 0), coalesce(sums, 0), "
        "coalesce(quantiles, 0), coalesce(vectors, 0)) "
        "FROM jsonb_to_record(coalesce(%(value)s::jsonb, '{}')) "
        "AS shares (counts float8, sums float8, quantiles float8, vectors float8)",
    ),
    Field(
        "workspace_quota",
        _size,
        "SELECT pgveil.set_workspace_quota(%(analyst)s, %(value)s::text)",
        default=16 * 2**20,
    ),
    _of_analyst("reserved", flag, default=False),
)

TABLE = (
    Field(
        "filter",
        text,
        "SELECT pgveil.set_filter(%(table)s::oid, %(value)s)",
        opens=lambda old, _: old is not None,
        stored=_stored("row_filter"),
    ),
    Field("row_limit", whole, "SELECT pgveil.set_row_limit(%(table)s::oid, %(value)s)", kinds=PRIVATE_KINDS),
    Field(
        "time",
        _time,
        "SELECT pgveil.set_time(%(table)s::oid, time ->> 'column', (time ->> 'closes_after')::interval) "
        "FROM CAST(%(value)s AS jsonb) AS time",
        kinds=PRIVATE_KINDS,
        stored=_stored_time,
    ),
    Field(
        "about_nobody",
        flag,
        "SELECT pgveil._set_about_nobody(%(table)s::oid, %(value)s)",
        _rises,
        default=False,
        kinds=("public",),
        stored=lambda row: row["about"] == "nobody",
    ),
    Field(
        "allow_rebuilds",
        flag,
        "SELECT pgveil.allow_rebuilds(%(table)s::oid, %(value)s)",
        _rises,
        default=False,
        kinds=("public",),
    ),
)

COLUMN = (
    Field(
        "range",
        _range,
        "SELECT pgveil.set_range(%(table)s::oid, %(column)s, ends[1], ends[2]) "
        "FROM CAST(%(value)s AS numeric[]) AS ends",
    ),
    Field(
        "values",
        _values,
        "SELECT pgveil.set_values(%(table)s::oid, %(column)s, %(value)s::text[])",
        opens=lambda old, new: not set(new or ()) <= set(old or ()),  # The list becomes public.
        kinds=PRIVATE_KINDS,
        stored=_stored("listed_values"),
    ),
    Field(
        "sensitive",
        whole,
        "SELECT pgveil.set_sensitive(%(table)s::oid, %(column)s, %(value)s)",
        _falls,
        kinds=PRIVATE_KINDS,
        stored=_stored("diversity"),
    ),
    Field(
        "belongs_to_person",
        flag,
        "SELECT pgveil.belongs_to_person(%(table)s::oid, %(column)s, %(value)s)",
        default=False,
        kinds=PRIVATE_KINDS,
    ),
)
