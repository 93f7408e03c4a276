"""The transaction that PostgreSQL puts around the statements of one message, when we send them one by one."""

from pgveil.model.errors import ClientError
from pgveil.proxy.stage.relay import Relay
from pgveil.proxy.wire import messages as wire
from pgveil.rewriter.syntax.statements import Control, Statement


class ImplicitBlock:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._explicit = relay.in_transaction
        self.is_open = False

    async def before(self, statement: Statement) -> None:
        if statement.control:
            await self._relay.confirm()  # After an error, what is open stays as it is.
        if self._explicit:
            return
        if statement.control is Control.WITHIN:
            raise ClientError(
                "savepoints and AND CHAIN can only be used in transaction blocks",
                hint="Start with BEGIN.",
                sqlstate="25P01",
            )
        if not statement.control and not self.is_open:
            self.is_open = True
            for step in (wire.parse(b"", b"BEGIN"), wire.Bind(b"", b"").encode(), wire.execute(b"")):
                self._relay.send_hidden(step)

    async def after(self, statement: Statement) -> None:
        if statement.control in (Control.BEGINS, Control.ENDS):
            await self._relay.confirm()
            self._explicit, self.is_open = statement.control is Control.BEGINS, False

    def finish(self) -> None:
        """Ends the message, with one ReadyForQuery."""
        self._relay.send(wire.SYNC, keep=b"Z" if self.is_open else b"")
        if self.is_open:
            self._relay.send(wire.query(b"COMMIT"), keep=b"CN")  # After an error this rolls back.
