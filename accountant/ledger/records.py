"""What goes to the ledger and its store, and what comes back."""

from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

from pgveil.accountant.cost import Cost
from pgveil.model.reach import Reach


@dataclass(frozen=True, slots=True)
class Balance:
    epsilon_limit: Decimal
    epsilon_spent: Decimal
    queries_left: int  # If each spent all of the statement's ε.
    rho_limit: Decimal
    rho_left: Decimal  # Of the analyst's budget or the cap, whichever has less.
    periods: str | None = None  # Those that a charge fell on, in words. The figures are of the fullest.
    weight: int = 1  # They paid this many times its ρ.


@dataclass(frozen=True, slots=True)
class Charge:
    """What the ledger records of a statement."""

    analyst: str
    query: str
    rho: Decimal
    thresholds: bool
    epsilon: Decimal
    kind: str
    address: str
    tables: Sequence[str]
    mechanisms: Sequence[str]
    reach: Reach | None = None  # None: under budget periods, the ledger assumes the worst.


@dataclass(frozen=True, slots=True)
class StoredAnswer:
    at: datetime
    body: bytes
    balance: Balance
    is_current: bool = True  # From the analyst's running refresh period.


@dataclass(frozen=True, slots=True)
class Receipt:
    id: int
    analyst: str
    cost: Cost
    balance: Balance
    head: bytes  # The hash of its row.
    wanted: Decimal  # The ρ that was asked for.
    stored: StoredAnswer | None = None  # Someone else's answer, which it bought in place of a fresh one.
    is_adopted: bool = False  # It bought someone else's measurements. With either, nothing is to be settled.


@dataclass(frozen=True, slots=True)
class NewAnswer:
    question: bytes
    body: bytes
    at: datetime | None = None  # Of the oldest stored measurement in it, if it has any.
    clock_lag: timedelta = timedelta()  # How long before the charge, or `keep`, the question read the clock.
    is_shared: bool = False  # Others may buy it for its charge, which must then cover all that shaped it.


@dataclass(frozen=True, slots=True)
class NewMeasurement:
    topic: bytes  # This and the filters are digests.
    filters: Sequence[bytes]
    teaches: bool  # It is of use on its topic whatever the filters.
    body: bytes
    closed_until: date | None = None  # It is of finished times before this day, and is kept for good.


@dataclass(frozen=True, slots=True)
class Purchase:
    """What one charge measured."""

    recipe: bytes | None = None  # Whoever reserves with the same may adopt it.
    parents: Sequence[int] = ()  # The charges whose measurements shaped it.
    clock_lag: timedelta = timedelta()
    measurements: Sequence[NewMeasurement] = ()


@dataclass(frozen=True, slots=True)
class HeldMeasurement:
    charge: int  # That measured it, which is someone else's if it was adopted.
    topic: bytes
    at: datetime  # The charge's time, less the clock's lag.
    body: bytes
    key: Hashable  # Never the same for two bodies, even after a restore.


@dataclass(frozen=True, slots=True)
class Holdings:
    ceiling: Fraction  # The ρ that `reserve` would charge now, or 0 if it would refuse.
    balance: Balance
    measurements: list[HeldMeasurement]  # In the order in which they were measured.
    local_now: datetime  # The ledger's clock in the session's zone, naive.
    current: Set[Hashable]  # The keys of those that are from the running refresh period.
