"""What a call in the plan calls: a function, an operator, a cast or a construct such as CASE."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Form(StrEnum):
    """The calls that later steps recognise. Any other call has a plain name."""

    AND = "AND"
    OR = "OR"
    NOT = "NOT"
    EQUALS = "="
    CASE = "CASE"
    COALESCE = "COALESCE"
    NULLIF = "NULLIF"
    GREATEST = "GREATEST"
    LEAST = "LEAST"
    CAST = "cast"
    EXISTS = "EXISTS"
    IN = "= ANY"
    IN_EVERYONES = "IN everyone's"  # Whether the person's rows have a value, or NULL if that is NULL.
    QUANTIFIED = "ANY or ALL"  # Other than IN, which PostgreSQL can hash.
    FILTER = "FILTER"  # An aggregate's argument, or NULL where its FILTER fails.
    SAME = "same"  # Its argument, unchanged.
    NULL = "NULL"
    EXACT = "exact"  # A number as it is summed: a numeric, or NULL if it is out of range.
    HAS_OWNER = "has owner"  # The test that leaves out rows without a person.
    LINK = "link"  # The equality that follows a key towards the person.
    OWNER_LOOKUP = "owner lookup"  # The row's owner, by a key that has no index.
    SAME_OWNER = "same owner"  # The equality that makes the steward's word true.
    LOOKUP = "lookup"  # A figure of the row's group in an earlier answer.
    SAME_GROUP = "same group"  # The equality that finds that group.
    UNDER_CAP = "under cap"  # The test that leaves out people with too many rows for a join.
    ROW_FILTER = "row filter"  # The steward's.


_MAY_SKIP = (Form.AND, Form.OR, Form.CASE, Form.COALESCE, Form.FILTER, Form.EXACT, Form.IN_EVERYONES)


class Guard(Enum):
    """How a function's `total` keeps it from failing."""

    NONE = auto()  # It cannot fail, and it evaluates all of its arguments.
    CLAMP = auto()  # It computes in a wider type, and evaluates all of its arguments too.
    OVERFLOW = auto()  # It tests only that its numerics are not huge, which their types may prove.
    CALENDAR = auto()  # It tests only that its moment is not far off, which an inner call may have done.
    CONDITION = auto()  # Any other test, or a construct that may skip some of its arguments.


@dataclass(frozen=True, slots=True)
class Function:
    """In its templates, {0} is the first argument."""

    name: str | Form
    parameters: tuple[str, ...]
    result: str
    sql: str  # What PostgreSQL would run.
    total: str | None  # The same, but NULL where that would fail. None: allowed on constants only.
    fixed: tuple[int, ...] = ()  # Arguments that must be constants. They are tried out before the charge.
    longest: int | None = None  # The most bytes that `total` gives, whatever its arguments.
    guard: Guard = Guard.CONDITION

    @property
    def may_skip_arguments(self) -> bool:
        return self.guard not in (Guard.NONE, Guard.CLAMP)


def guard_of(construct: str | Form) -> Guard:
    """For SQL that cannot fail. Unless it is known to evaluate all of its arguments, it may not."""
    may_skip = not isinstance(construct, Form) or construct in _MAY_SKIP
    return Guard.CONDITION if may_skip else Guard.NONE


def quantified(operator: str, quantifier: str) -> Form:
    return Form.IN if (operator, quantifier) == ("=", "ANY") else Form.QUANTIFIED
