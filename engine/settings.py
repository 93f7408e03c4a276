"""The session's settings: the analyst's `pgveil.*`, which the stage only stores, and PostgreSQL's own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from enum import StrEnum

from pgveil.model.errors import ClientError, InvalidSetting, Unsupported
from pgveil.model.policy import LEAST_EPSILON
from pgveil.model.release import Mechanism
from pgveil.model.target import Target

DEFAULTS = {
    "pgveil.epsilon": "0.5",
    "pgveil.target_error": "0.02",
    "pgveil.reuse": "on",
    "pgveil.mechanism": "gaussian",
    "pgveil.rough_figures": "hide",
}
GREATEST_EPSILON = Decimal("1e100")

# Each of these holds a `SetBy`. proxy/frontend/setting_sources.py keeps them.
SHADOWS = {name: f"{name}_set_by" for name in ("pgveil.epsilon", "pgveil.target_error")}

_BOOLEANS = ("on", "off", "true", "false", "yes", "no", "1", "0")

# Set otherwise, these change what SQL means in ways that the rewriter does not follow.
_ASSUMED = {
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "transform_null_equals": "off",
    "timezone_abbreviations": "Default",
}
CHECKED = (*DEFAULTS, *SHADOWS.values(), "TimeZone", *_ASSUMED)

# A zone of the analyst's own making could have a name that breaks to_char, and in summer only.
_OFFSET = re.compile(r"(<[-+][0-9:]{1,6}>|UTC|GMT)?[-+]?(0?[0-9]|1[0-5])(:[0-5]?[0-9]){0,2}")


class SetBy(StrEnum):
    DEFAULT = "default"
    STEWARD = "steward"
    SESSION = "session"


def epsilon(text: str) -> Decimal:
    with suppress(ArithmeticError):
        if LEAST_EPSILON <= (value := +Decimal(text)) <= GREATEST_EPSILON:
            return value
    raise InvalidSetting(
        f'invalid value for parameter "pgveil.epsilon": "{text}"',
        hint=f"Give a number from {LEAST_EPSILON} to 1e100. The default is {DEFAULTS['pgveil.epsilon']}.",
    )


def target_error(text: str) -> float | None:
    """None for off."""
    if text.lower() == "off":
        return None
    with suppress(ValueError):
        if 0 <= (value := float(text)) < 1:
            return abs(value)  # Not -0.
    raise InvalidSetting(
        f'invalid value for parameter "pgveil.target_error": "{text}"',
        hint="Give a number from 0 to below 1, such as 0.05 for a margin of 5%, or off.",
    )


def target(settings: Mapping[str, str]) -> Target | None:
    """None if a statement is to spend exactly pgveil.epsilon."""
    error, chosen_by = target_error(settings["pgveil.target_error"]), settings[SHADOWS["pgveil.target_error"]]
    if error is None or (settings[SHADOWS["pgveil.epsilon"]] == SetBy.SESSION and chosen_by != SetBy.SESSION):
        return None
    return Target(error, minds_sampling=chosen_by == SetBy.DEFAULT)


def mechanism(text: str) -> Mechanism:
    with suppress(ValueError):
        return Mechanism(text.lower())
    raise InvalidSetting(
        f'invalid value for parameter "pgveil.mechanism": "{text}"', hint=f"Use {' or '.join(Mechanism)}."
    )


def shows_rough(text: str) -> bool:
    if text.lower() not in ("hide", "show"):
        raise InvalidSetting(
            f'invalid value for parameter "pgveil.rough_figures": "{text}"', hint="Use hide or show."
        )
    return text.lower() == "show"


def check(name: str, value: str) -> None:
    if name == "pgveil.epsilon":
        epsilon(value)
    elif name == "pgveil.target_error":
        target_error(value)
    elif name == "pgveil.reuse" and value.lower() not in _BOOLEANS:
        raise InvalidSetting('parameter "pgveil.reuse" requires a Boolean value', hint="Use on or off.")
    elif name == "pgveil.mechanism":
        mechanism(value)
    elif name == "pgveil.rough_figures":
        shows_rough(value)
    elif name.startswith("pgveil.") and name not in DEFAULTS:
        raise ClientError(
            f'unrecognized configuration parameter "{name}"',
            hint=f"The settings are {', '.join(DEFAULTS)}.",
            sqlstate="42704",
        )


def check_session(settings: Mapping[str, str], time_zones: frozenset[str]) -> None:
    """Refuse a session in which a query on declared tables would not mean what the rewriter assumes."""
    if (zone := settings["TimeZone"]).lower() not in time_zones and not _OFFSET.fullmatch(zone):
        raise Unsupported(
            f'the source does not list time zone "{zone}"', hint="Use a name such as Europe/Rome."
        )
    for name in DEFAULTS:
        check(name, settings[name])
    for name, assumed in _ASSUMED.items():
        if settings[name] != assumed:
            raise Unsupported(f"queries on declared tables need {name} = {assumed}", hint=f"RESET {name}.")
