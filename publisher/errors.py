"""The one error of publishing."""

from pgveil.model.errors import SetupError


class CannotPublish(SetupError):
    """Only the steward sees it, so it may quote a stored value."""
