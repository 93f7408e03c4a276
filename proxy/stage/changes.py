"""The steps from the objects that the stage has to those that it should have."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from pgveil.model.policy import Name
from pgveil.proxy.stage.objects import StageObject

_MANY_LINKS = 20


class Changes(NamedTuple):
    """Those that must be made at once, and together."""

    script: list[str]
    objects: list[StageObject]  # What the stage then has, in the order of creation.


def urgent_changes(
    present: Sequence[StageObject], wanted: Sequence[StageObject], *, in_place: bool
) -> Changes:
    """With `in_place`, a table that many others point at changes its columns without being made again."""
    is_wanted = set(wanted)
    outdated = {each for each in present if each not in is_wanted and not each.can_wait}
    links = Counter(each.stands_on[-1].part_of for each in present if each.is_link)
    for each in list(outdated):
        if each.is_columns and each.part_of and not (in_place and links[each.part_of] >= _MANY_LINKS):
            outdated.add(each.part_of)
    kept, drops = dict[StageObject, None](), []
    for each in present:
        if each not in outdated and all(support in kept for support in each.stands_on):
            kept[each] = None
        elif not each.part_of or all(support in kept for support in each.stands_on):
            drops.append(each.drop)  # Any other part goes with what it stands on.

    creates, made = [], set[StageObject]()
    for each in wanted:
        is_on_new_columns = each.part_of and not made.isdisjoint(each.stands_on)
        if each not in kept and (is_on_new_columns or not each.can_wait):
            if each.part_of not in made:  # A new table comes with its parts.
                creates.append(each.create)
            made.add(each)
            kept[each] = None
    return Changes([*reversed(drops), *creates], list(kept))


def surplus(
    present: Sequence[StageObject], wanted: Sequence[StageObject], closed: Container[Name]
) -> list[StageObject]:
    """In the order of dropping. A closed table keeps its keys, which it is likely to get back."""
    is_wanted = set(wanted)
    return [each for each in reversed(present) if each not in is_wanted and each.table not in closed]
