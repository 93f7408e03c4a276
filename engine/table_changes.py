"""Whether SQL that was written for a table is still right after the table has changed."""

from collections.abc import Container, Sequence
from dataclasses import replace

from pgveil.model.policy import Column, Link, Name, Ownership, Table


def still_fits(old: Table, new: Table | None, read: Container[Name]) -> bool:
    """Comments and times do not matter, nor additions, nor links to tables not `read`. All else does."""
    if new is None:
        return False
    columns = {each.name: each for each in new.columns}
    stored = columns | {each.name: each for each in new.hidden_columns}
    old_keys, new_keys = ({table.primary_key, *table.unique_keys} - {()} for table in (old, new))
    compared_below = replace(
        new,
        columns=old.columns,
        hidden_columns=old.hidden_columns,
        ownership=old.ownership,
        primary_key=old.primary_key,
        unique_keys=old.unique_keys,
        checked_keys=old.checked_keys,
        foreign_keys=old.foreign_keys,
        agreeing_links=old.agreeing_links,
        time=old.time,
        reopenings=old.reopenings,
    )
    return (
        replace(compared_below, comment=old.comment) == old
        and all(_column_fits(each, columns.get(each.name)) for each in old.columns)
        and all(_column_fits(each, stored.get(each.name)) for each in old.hidden_columns)
        and _ownership_fits(old.ownership, new.ownership)
        and old_keys <= new_keys
        and set(old.checked_keys) <= {*new.checked_keys, *new_keys}
        and _links_fit(old.foreign_keys, new.foreign_keys, read)
        and _links_fit(old.agreeing_links, new.agreeing_links, read)
    )


def _column_fits(old: Column, new: Column | None) -> bool:
    return (
        new is not None and replace(new, comment=old.comment, not_null=old.not_null and new.not_null) == old
    )


def _links_fit(old: Sequence[Link], new: Sequence[Link], read: Container[Name]) -> bool:
    return all(any(_link_fits(each, other) for other in new) for each in old if each.table in read)


def _link_fits(old: Link, new: Link) -> bool:
    return replace(new, validated=old.validated and new.validated) == old


def _ownership_fits(old: Ownership | None, new: Ownership | None) -> bool:
    if old is None or new is None:
        return old is new
    return (
        replace(new, path=old.path, one_row_each=old.one_row_each and new.one_row_each) == old
        and len(old.path) == len(new.path)
        and all(map(_link_fits, old.path, new.path))
    )
