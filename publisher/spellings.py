"""The ways in which people and spreadsheets spell a value of each type."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import NamedTuple

from pgveil.model.policy import Column
from pgveil.publisher.columns import is_date, is_number
from pgveil.publisher.hierarchy import tidy

_TRUE = "true t yes y on 1 wahr ja vrai oui verdadero sí vero verdadeiro sim waar sant sand prawda истина 是"
_FALSE = "false f no n off 0 falsch nein faux non falso não onwaar nee falskt falsk fałsz ложь 否"
_TRUTHS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)

_TIME = re.compile(r"(?:^|[ ,]+)(\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?) ?([ap]m)?$", re.IGNORECASE)
_PLAIN_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d. %m. %Y", "%Y年%m月%d日")
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_EXCEL_EPOCH = date(1899, 12, 30)


class Convention(NamedTuple):
    name: str
    read: Callable[[str], Hashable]  # None: that is no value of the type, by this convention.


def conventions(column: Column) -> Sequence[Convention]:
    """Each reads PostgreSQL's own spelling too, but a file keeps to one. The first is PostgreSQL's."""
    if is_number(column):
        return [
            Convention("a decimal point", partial(_number, ".", ",")),
            Convention("a decimal comma", partial(_number, ",", ".")),
        ]
    if is_date(column):
        return [
            Convention("the day first", partial(_moment, ("%d/%m/%Y", "%d-%m-%Y"))),
            Convention("the month first", partial(_moment, ("%m/%d/%Y", "%m-%d-%Y"))),
        ]
    readers: dict[str, Callable[[str], Hashable]] = {
        "bool": lambda text: _TRUTHS.get(text.lower()),
        "time": _time,
        "uuid": str.lower,
    }
    read = readers.get(column.type.name) if column.type.schema == "pg_catalog" else None
    return [Convention("", read or str)]


def meaning(convention: Convention, text: str) -> Hashable:
    """What is no value of the type, such as NaN or infinity, stands for itself."""
    read = convention.read(text)
    return text.lower() if read is None else read


def stored_meanings(column: Column, convention: Convention, text: str) -> list[Hashable]:
    """Of PostgreSQL's text. A time without a zone is in the session's, as PostgreSQL would read it."""
    found = meaning(convention, tidy(text))
    if is_date(column) and isinstance(found, datetime) and found.tzinfo:
        return [found, datetime.fromisoformat(text).replace(tzinfo=None)]
    return [found]


def likenesses(column: Column, text: str) -> set[str]:
    """Two spellings that share one are near each other, though they may not be the same value."""
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold().removesuffix(".0")))
    found = {letters.lstrip("0")}
    if is_date(column):
        if re.fullmatch(r"\d{1,5}", text):
            text = str(_EXCEL_EPOCH + timedelta(days=int(text)))
        found.add(str(sorted(int(part[-2:]) for part in re.findall(r"\d+", text)[:3])))
    return found


def _number(point: str, thousands: str, text: str) -> Decimal | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    text = "".join(each for each in text if unicodedata.category(each) != "Sc").strip()  # Currency.
    mark = rf"[{thousands}'\u2019\s]"
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}([{point}]\d+)?", text):
        text = re.sub(mark, "", text)
    if thousands not in text:
        with suppress(InvalidOperation):
            if (number := Decimal(text.replace(point, "."))).is_finite():
                return number
    return None


def _moment(own_formats: Sequence[str], text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text.replace(" UTC", "Z"))
        return moment.astimezone(UTC) if moment.tzinfo else moment
    clock: time | None = time.min
    if found := _TIME.search(text):
        text, clock = text[: found.start()], _time(found[0].strip(" ,"))
    if clock is not None and re.search(r"\d{4}", text):  # A year of two digits has no century.
        for form in (*own_formats, *_PLAIN_DATES, *_NAMED_MONTHS):
            with suppress(ValueError):
                return datetime.combine(datetime.strptime(text, form), clock)
    return None


def _time(text: str) -> time | None:
    if found := _TIME.fullmatch(text):
        with suppress(ValueError):
            clock = time.fromisoformat(re.sub(r"^(\d):", r"0\1:", found[1]))
            if half := found[2]:
                return clock.replace(hour=clock.hour % 12 + (12 if half.lower() == "pm" else 0))
            return clock
    return None
