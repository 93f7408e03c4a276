"""What an expression gives on a row that an outer join left unmatched. Rules err towards "not known"."""

import re
from collections.abc import Set
from dataclasses import dataclass

from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr
from pgveil.rewriter.scalar.functions import FUNCTIONS
from pgveil.rewriter.scalar.moment_text import READ_MOMENT
from pgveil.rewriter.trees import columns_in

# NULL if any argument is.
_STRICT = frozenset({*FUNCTIONS, Form.CAST, Form.NOT, READ_MOMENT, "typmod"})
_NULL, _ZERO = (re.compile(rf"\(*{value}(\)::[\w(), ]+)?") for value in ("NULL", r"0(\.0*)?"))


@dataclass(frozen=True, slots=True)
class Unmatched:
    scans: Set[int]  # Whose columns are all NULL.

    def is_read_by(self, *values: Expr) -> bool:
        return any(column.scan in self.scans for column in columns_in(values))

    def is_null(self, value: Expr) -> bool:
        if isinstance(value, ColumnValue):
            return value.scan in self.scans
        if isinstance(value, Constant):
            return bool(_NULL.fullmatch(value.sql))
        if not isinstance(value, Call):
            return False
        if value.function.name in _STRICT:
            return any(map(self.is_null, value.arguments))
        results = self._results(value)
        return results is not None and all(map(self.is_null, results))

    def adds_nothing(self, value: Expr) -> bool:
        """Whether it is 0 or NULL."""
        if isinstance(value, Constant) and _ZERO.fullmatch(value.sql):
            return True
        results = self._results(value) if isinstance(value, Call) else None
        return self.is_null(value) or (results is not None and all(map(self.adds_nothing, results)))

    def fails(self, condition: Expr) -> bool:
        """Whether it is false or NULL."""
        if isinstance(condition, Call):
            match condition.function.name:
                case Form.AND:
                    return any(map(self.fails, condition.arguments))
                case Form.OR:
                    return all(map(self.fails, condition.arguments))
                case "IS TRUE":
                    return self.fails(condition.arguments[0])
                case "IS NOT NULL" | "IS FALSE" | Form.IN:
                    return self.is_null(condition.arguments[0])
                case Form.QUANTIFIED if isinstance(items := condition.arguments[-1], Constant):
                    # ALL of an empty array is true, and only one that is written out is known to have items.
                    return bool(re.match(r"\(*ARRAY\[[^]]", items.sql)) and self.is_null(
                        condition.arguments[0]
                    )
        return self.is_null(condition)

    def _results(self, call: Call) -> list[Expr] | None:
        """Of a call that gives NULL or one of its arguments: those that it can give here."""
        match call.function.name:
            case Form.CASE:
                otherwise, *rest = call.arguments
                arms = zip(rest[: len(rest) // 2], rest[len(rest) // 2 :], strict=True)
                return [otherwise, *(result for result, condition in arms if not self.fails(condition))]
            case Form.COALESCE | Form.GREATEST | Form.LEAST:
                return list(call.arguments)
            case Form.NULLIF:
                return [call.arguments[0]]
        return None
