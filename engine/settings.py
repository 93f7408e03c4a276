"""The analyst's `pgveil.*` settings. The stage stores them, and knows nothing of their meaning."""

from contextlib import suppress
from decimal import Decimal

from pgveil.model.errors import ClientError, InvalidSetting
from pgveil.model.policy import LEAST_EPSILON
from pgveil.model.release import Mechanism

DEFAULTS = {"pgveil.epsilon": "0.5", "pgveil.reuse": "on", "pgveil.mechanism": "gaussian"}
GREATEST_EPSILON = Decimal("1e100")

_BOOLEANS = ("on", "off", "true", "false", "yes", "no", "1", "0")


def epsilon(text: str) -> Decimal:
    with suppress(ArithmeticError):
        if LEAST_EPSILON <= (value := +Decimal(text)) <= GREATEST_EPSILON:
            return value
    raise InvalidSetting(
        f'invalid value for parameter "pgveil.epsilon": "{text}"',
        hint=f"Give a number from {LEAST_EPSILON} to 1e100. The default is {DEFAULTS['pgveil.epsilon']}.",
    )


def mechanism(text: str) -> Mechanism:
    with suppress(ValueError):
        return Mechanism(text.lower())
    raise InvalidSetting(
        f'invalid value for parameter "pgveil.mechanism": "{text}"', hint=f"Use {' or '.join(Mechanism)}."
    )


def check(name: str, value: str) -> None:
    if name == "pgveil.epsilon":
        epsilon(value)
    elif name == "pgveil.reuse" and value.lower() not in _BOOLEANS:
        raise InvalidSetting('parameter "pgveil.reuse" requires a Boolean value', hint="Use on or off.")
    elif name == "pgveil.mechanism":
        mechanism(value)
    elif name.startswith("pgveil.") and name not in DEFAULTS:
        raise ClientError(
            f'unrecognized configuration parameter "{name}"',
            hint=f"The settings are {', '.join(DEFAULTS)}.",
            sqlstate="42704",
        )
