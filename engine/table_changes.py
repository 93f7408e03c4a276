"""Whether SQL that was written for a table is still right after the table has changed."""

from dataclasses import replace

from pgveil.model.policy import Column, Link, Ownership, Table


def still_fits(old: Table, new: Table | None) -> bool:
    """Comments do not matter, nor do columns, keys and constraints that were added. All else does."""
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
        foreign_keys=old.foreign_keys,
        agreeing_links=old.agreeing_links,
    )
    return (
        replace(compared_below, comment=old.comment) == old
        and all(_column_fits(each, columns.get(each.name)) for each in old.columns)
        and all(_column_fits(each, stored.get(each.name)) for each in old.hidden_columns)
        and _ownership_fits(old.ownership, new.ownership)
        and old_keys <= new_keys
        and all(any(_link_fits(each, other) for other in new.foreign_keys) for each in old.foreign_keys)
        and all(any(_link_fits(each, other) for other in new.agreeing_links) for each in old.agreeing_links)
    )


def _column_fits(old: Column, new: Column | None) -> bool:
    return (
        new is not None and replace(new, comment=old.comment, not_null=old.not_null and new.not_null) == old
    )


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
