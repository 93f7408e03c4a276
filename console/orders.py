"""What the console's process is told as it starts. It is apart, so that the proxy loads no web server."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Console:
    socket: int  # The descriptor of a listening one.
    token: str = field(repr=False)
    certificate: str | None
    key: str | None
