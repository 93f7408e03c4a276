"""The errors that people see. None that reaches an analyst or a log may hold a private value."""


class SetupError(Exception):
    """Something that whoever runs a command must put right. The message is one line."""


class ClientError(Exception):
    """An error for the analyst: what is wrong and, in the hint, what to do."""

    sqlstate = "XX000"

    def __init__(self, message: str, *, hint: str = "", sqlstate: str = "", position: int = 0) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.sqlstate = sqlstate or self.sqlstate
        self.position = position


class Forbidden(ClientError):
    """The statement asks for private rows, groups by single people, or writes."""

    sqlstate = "42501"


class Unsupported(ClientError):
    """The statement cannot be answered privately, or not yet."""

    sqlstate = "0A000"


class BudgetExhausted(ClientError):
    sqlstate = "53400"


class TooLarge(ClientError):
    sqlstate = "54000"


class TooDeep(ClientError):
    sqlstate = "54001"


class InvalidSetting(ClientError):
    sqlstate = "22023"


class Cancelled(ClientError):
    sqlstate = "57014"


class SourceUnavailable(ClientError):
    sqlstate = "58000"


class ProtocolViolation(ClientError):
    sqlstate = "08P01"
