"""Tables that a load has dropped or renamed stay in the catalog for a while, closed.

Usually a table of that name is back in a moment. Taking the old one off the stage meanwhile would end the
transactions that have read it, and the sessions with temporary views on it.
"""

from dataclasses import replace
from time import monotonic

from pgveil.model.policy import Name, Policy, Table

_KEPT_SECONDS = 600
_PROBLEM = "it was dropped or renamed, as it is while it is rebuilt"


class Awaited:
    def __init__(self) -> None:
        self._kept: dict[Name, tuple[Table, float]] = {}  # With the time at which each is given up.

    @property
    def has_expired(self) -> bool:
        return any(until < monotonic() for _, until in self._kept.values())

    def added_to(self, policy: Policy, previous: Policy) -> Policy:
        """For the catalog and the stage."""
        for name in policy.awaited & previous.tables.keys():
            closed = replace(previous.tables[name], problem=_PROBLEM, foreign_keys=())
            self._kept[name] = closed, monotonic() + _KEPT_SECONDS
        if not self._kept:
            return policy
        types = {each.type: each.labels for table in policy.tables.values() for each in table.columns}
        self._kept = {
            name: (table, until)
            for name, (table, until) in self._kept.items()
            if name in policy.awaited and name not in policy.tables and until >= monotonic()
            # The stage has one thing of each name.
            if name not in types
            and all(types.get(each.type, each.labels) == each.labels for each in table.columns)
        }
        return replace(
            policy, tables={name: table for name, (table, _) in self._kept.items()} | dict(policy.tables)
        )
