"""Changes of policy, in plain words."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from pgveil.console.blocks import Block, Cell, Paragraph, Section, table
from pgveil.console.history import Fields, Key, Revision, State
from pgveil.console.wording import count, exact, listing, moment, percent, period_length, sentence, setting

_MOST_ROWS = 200
_BRIEF_ABSENCE = timedelta(minutes=10)
_WHOSE = ("kind", "person", "parent", "columns")
_UNTOLD = ("name", "relation", "private", "referenced", "picked", *_WHOSE)


def _shares(shares: Fields) -> str:
    return listing(f"{percent(float(share))} for {kind}" for kind, share in shares.items() if share)


# For each field, what it means to have a value, and to have none.
Wording = dict[str, tuple[Callable[[Any], str], str]]
_OF_THE_DATABASE: Wording = {
    "store_size": (lambda size: f"stored answers may take up {size:,} bytes", "no answers are stored"),
    "budget_months": (
        lambda months: (
            f"budgets now protect one person's rows in one {period_length(months)}, which is weaker"
        ),
        "budgets protect the whole person again",
    ),
}
_OF_AN_ANALYST: Wording = {
    "renews": (lambda every: f"the budget renews every {every}", "the budget no longer renews"),
    "expires": (
        lambda at: f"the budget expires at {moment(datetime.fromisoformat(at))}",
        "the budget no longer expires",
    ),
    "suspended": (lambda _: "suspended: no private answers", "no longer suspended"),
    "reserved": (
        lambda _: "their part of the database's budget is reserved for them",
        "their reservation has ended",
    ),
    "default_epsilon": (lambda most: f"by default, a statement may cost up to ε = {setting(most)}", ""),
    "max_epsilon": (
        lambda most: f"no statement may cost more than ε = {setting(most)}",
        "one statement may cost all that is left",
    ),
    "refresh": (lambda age: f"a stored answer serves for up to {age}", ""),
    "target_error": (
        lambda target: (
            "a statement spends all that it may"
            if target == "off"
            else f"a statement spends what a margin of {exact(100 * Decimal(target))}% needs"
        ),
        "a statement spends what the usual margin needs",
    ),
    "round_times": (lambda _: "times in their statements are rounded", "times are no longer rounded"),
    "rough_figures": (
        lambda way: f"figures that are mostly noise are {'shown' if way == 'show' else 'left blank'}",
        "",
    ),
    "shares": (lambda shares: f"the budget is divided: {_shares(shares)}", "the budget is undivided again"),
}
_OF_A_TABLE: Wording = {
    "row_limit": (
        lambda rows: f"at most {count(rows, 'row')} of each person's are counted",
        "the limit on each person's rows was lifted",
    ),
    "row_filter": (lambda rule: f"analysts get only rows where {rule}", "the filter on its rows was lifted"),
    "time_column": (lambda name: f"column {name} says when a row happened", "its rows no longer have a time"),
    "closes_after": (lambda delay: f"rows may arrive up to {delay} late", ""),
    "allow_rebuilds": (
        lambda _: "a table that replaces it will be public too",
        "a table that replaces it will be closed",
    ),
    "people_id": (
        lambda _: "its people are the same as another table's",
        "its people no longer count as the same as another table's",
    ),
    "about": (
        lambda about: (
            "the steward says that it is about nobody"
            if about == "nobody"
            else "closed, since it looks like people's own details"
        ),
        "",
    ),
}
_OF_A_COLUMN: Wording = {
    "range": (
        lambda ends: f"is taken to lie from {exact(ends[0])} to {exact(ends[1])}",
        "has no stated range",
    ),
    "listed_values": (lambda values: f"has the known values {listing(values)}", "has no list of values"),
    "diversity": (
        lambda least: f"is sensitive: a group is shown only if it has {least} different values of it",
        "is no longer marked as sensitive",
    ),
    "belongs_to_person": (
        lambda _: "has values that each belong to one person",
        "no longer has values that each belong to one person",
    ),
}
_OF_AN_ABSENCE = {
    "replaced": "a new table took its name. It is closed to analysts until it passes its checks",
    "gone": "the table was dropped. Its rules wait for a new table of that name",
    None: "open to analysts again after its rebuild",
}
_OF_A_KEY = {
    "link": ("{key} counts as a foreign key", "{key} no longer counts as a foreign key"),
    "ignored": ("{key} does not say whose a row is", "{key} may again say whose a row is"),
    "agreeing": (
        "{key} leads to the row's own person",
        "{key} is no longer taken to lead to the row's own person",
    ),
}


def section(title: str, revisions: Sequence[Revision], empty: str, more: Sequence[str] = ()) -> Section:
    others, rebuilds = _without_routine_rebuilds(revisions)
    if rebuilds:
        tables = listing(
            (f"{name} ({count(times, 'time')})" for name, times in rebuilds.most_common()), most=40
        )
        more = [*more, f"Rebuilt, and open again within minutes under the same rules: {tables}."]
    told = [(revision, text) for revision in reversed(others) if (text := describe(revision))]
    rows: list[list[Cell | str]] = [
        [Cell(moment(revision.at), "time"), revision.actor, subject(revision), text]
        for revision, text in told[:_MOST_ROWS]
    ]
    blocks: list[Block] = [Paragraph(text) for text in more]
    if rows or not more:
        blocks.append(table(["When", "Who", "About", "What changed"], rows, empty))
    if len(told) > _MOST_ROWS:
        note = f"These are the newest {_MOST_ROWS} of {len(told):,}. The console's Events page has all."
        blocks.append(Paragraph(note, "quiet"))
    return Section(title, blocks)


def _without_routine_rebuilds(revisions: Sequence[Revision]) -> tuple[list[Revision], Counter[str]]:
    """A warehouse rebuilds its tables every night, which would bury all else."""
    routine, rebuilds = set(), Counter[str]()
    absences = defaultdict[str, list[int]](list)  # The places of the revisions since each table went.
    for place, revision in enumerate(revisions):
        if not revision.is_rebuild:
            absences.pop(revision.name, None)
        elif revision.after.absence:
            if absences[revision.name] or not revision.before.absence:
                absences[revision.name].append(place)
        else:
            went = absences.pop(revision.name, [])
            if went and revision.at - revisions[went[0]].at <= _BRIEF_ABSENCE:
                routine.update([*went, place])
                rebuilds[revision.name] += 1
    return [revision for place, revision in enumerate(revisions) if place not in routine], rebuilds


def subject(revision: Revision) -> str:
    match revision.topic:
        case "analyst":
            return f"Analyst {revision.name}"
        case "table":
            return "A table that had been dropped" if revision.name.isdigit() else f"Table {revision.name}"
    return "The database"


def describe(revision: Revision) -> str:
    """Empty if it all came to nothing."""
    before, after = revision.before, revision.after
    match revision.topic:
        case "settings":
            changes = _of_the_settings(before.fields, after.fields)
        case "analyst":
            changes = _of_an_analyst(before.fields, after.fields)
        case _:
            changes = _of_a_table(before, after)
    return " ".join(map(sentence, [*revision.notes, *changes]))


def _moved(old: Any, new: Any, unit: str = "") -> str:
    return f"was {'raised' if new > old else 'lowered'} from {unit}{setting(old)} to {setting(new)}"


def _of_the_settings(before: Fields, after: Fields) -> Iterator[str]:
    names = {
        "total_epsilon": ("the budget of all analysts together", "ε = "),
        "min_group_size": ("the fewest people in a group that is shown", "k = "),
        "delta": ("the chance that the guarantee fails", "δ = "),
    }
    for key, (name, unit) in names.items():
        if before[key] != after[key]:
            yield f"{name} {_moved(before[key], after[key], unit)}"
    yield from _worded(before, after, _OF_THE_DATABASE, told=tuple(names))


def _of_an_analyst(before: Fields, after: Fields) -> Iterator[str]:
    if not after:
        if before:
            yield "the account was closed. What they spent stays on record"
        return
    if not before:
        budget = after["epsilon_limit"]  # An account's first event has none yet.
        yield "the account was opened" + (f", with a budget of ε = {setting(budget)}" if budget else "")
        before = dict.fromkeys(("renews", "expires", "suspended", "reserved", "max_epsilon", "shares"))
    elif before["epsilon_limit"] != after["epsilon_limit"]:
        yield f"the budget {_moved(before['epsilon_limit'], after['epsilon_limit'], 'ε = ')}"
    yield from _worded(before, after, _OF_AN_ANALYST, told=("epsilon_limit",))


def _of_a_table(before: State, after: State) -> Iterator[str]:
    if before.fields and not after.fields:
        yield "withdrawn: analysts can no longer use it"
        return
    if after.renamed_to and after.renamed_to != before.renamed_to:
        yield f"renamed to {after.renamed_to}, with the same rules"
    if before.absence != after.absence:
        yield _OF_AN_ABSENCE[after.absence]
    if any(before.fields.get(key) != after.fields.get(key) for key in _WHOSE):
        yield _access(after.fields)
    yield from _worded(before.fields or dict.fromkeys(_OF_A_TABLE), after.fields, _OF_A_TABLE)
    yield from _of_columns(before, after)
    for key in sorted(after.keys - before.keys):
        yield _OF_A_KEY[key.role][0].format(key=_key(key))
    for key in sorted(before.keys - after.keys):
        yield _OF_A_KEY[key.role][1].format(key=_key(key))


def _access(fields: Fields) -> str:
    match fields["kind"]:
        case "public":
            return "made public: analysts can read its rows exactly, at no cost"
        case "view":
            return "opened as a view, as private as the tables that it reads"
        case "person":
            return f"opened for private answers. Column {fields['person']} says whose a row is"
        case "rows":
            return "opened for private answers. Each row counts as a person of its own"
    return f"opened for private answers. Its rows belong to people through {fields['parent']}"


def _key(key: Key) -> str:
    return f"the reference from {listing(key.columns)} to {key.parent}"


def _of_columns(before: State, after: State) -> Iterator[str]:
    added = [name for name, new in after.columns.items() if name not in before.columns and not new["hidden"]]
    is_new_table = after.fields and not before.fields
    if added and not is_new_table:
        yield f"the policy now covers {_columns(added)}"
    marks = {True: "hidden from analysts", False: "shown to analysts", None: "left to the rule for keys"}
    for mark, words in marks.items():
        if names := [
            name
            for name, new in after.columns.items()
            if new["hidden"] is mark and before.columns.get(name, {}).get("hidden") is not mark
        ]:
            yield f"{_columns(names)} {'is' if len(names) == 1 else 'are'} {words}"
    for name, new in after.columns.items():
        old = {key: before.columns.get(name, {}).get(key) for key in _OF_A_COLUMN}
        yield from (f"column {name} {words}" for words in _worded(old, new, _OF_A_COLUMN))


def _columns(names: list[str]) -> str:
    return f"column{'' if len(names) == 1 else 's'} {listing(names, most=40)}"


def _worded(before: Fields, after: Fields, wording: Wording, told: tuple[str, ...] = ()) -> Iterator[str]:
    """A field that `before` lacks came with an upgrade. One without a wording is still told."""
    for key, value in after.items():
        if key in _UNTOLD + told or key not in before or (before[key] or None) == (value or None):
            continue
        if key not in wording:
            yield f"the setting {key} is now {'off' if value is None or value is False else value}"
        elif words := wording[key][0](value) if value else wording[key][1]:
            yield words
