"""The start of a connection: TLS, the startup message and SCRAM."""

import asyncio
import ssl
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from pgveil.model.errors import ClientError, ProtocolViolation, SetupError, Unsupported
from pgveil.model.policy import Policy
from pgveil.proxy.frontend.throttle import Throttle
from pgveil.proxy.stage.cluster import SUPERUSER
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire import scram
from pgveil.proxy.wire.channel import Channel

# As PostgreSQL reads a Boolean, which may be cut short.
_FALSE = (b"false", b"fals", b"fal", b"fa", b"f", b"off", b"of", b"no", b"n", b"0")


class Tls:
    def __init__(self, certificate: Path, key: Path) -> None:
        self.files = certificate, key
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            self.context.load_cert_chain(certificate, key, password="")
            leaf = x509.load_pem_x509_certificate(certificate.read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(
                f"cannot use {certificate} and {key} as a PEM certificate and its key: {error}"
            ) from None
        # RFC 5929's tls-server-end-point, which signatures without a hash do not have.
        digest = leaf.signature_hash_algorithm
        digest = hashes.SHA256() if digest and digest.name in ("md5", "sha1") else digest
        self.binding = leaf.fingerprint(digest) if digest else None


@dataclass(frozen=True, slots=True)
class Startup:
    parameters: dict[bytes, bytes]
    tls: Tls | None  # If the connection is encrypted.

    @property
    def user(self) -> str:
        return self.parameters.get(b"user", b"").decode(errors="replace")

    @property
    def database(self) -> str:
        return self.parameters.get(b"database", b"").decode(errors="replace") or self.user


@dataclass(frozen=True, slots=True)
class CancelRequest:
    key: bytes


async def greet(client: Channel, tls: Tls | None) -> Startup | CancelRequest:
    encrypted, offers = None, {wire.SSL_REQUEST, wire.GSS_REQUEST}
    while (code := (reader := wire.BodyReader(await client.receive(header=4), 4)).uint(4)) in offers:
        offers.remove(code)
        if code == wire.SSL_REQUEST and tls:
            await client.start_tls(tls.context)
            encrypted = tls
        else:
            client.send(b"N")
            client.flush()
    if code == wire.CANCEL_REQUEST:
        return CancelRequest(reader.rest())
    if code >> 16 != wire.VERSION >> 16:
        raise Unsupported("unsupported protocol version: pgveil speaks 3.0")
    parameters = wire.startup_parameters(reader)
    if parameters.pop(b"replication", b"off").lower() not in _FALSE:
        raise Unsupported("pgveil does not serve replication connections")
    extensions = [name for name in parameters if name.startswith(b"_pq_.")]
    if extensions or code != wire.VERSION:
        names = (name + b"\0" for name in extensions)
        client.send(wire.message(b"v", wire.VERSION.to_bytes(4), len(extensions).to_bytes(4), *names))
    return Startup({name: value for name, value in parameters.items() if name not in extensions}, encrypted)


async def authenticate(client: Channel, startup: Startup, policy: Policy, throttle: Throttle) -> None:
    """An unknown name goes through the same exchange, and fails as a wrong password does."""
    binding = startup.tls.binding if startup.tls else None
    offered = [scram.BOUND, scram.PLAIN] if binding else [scram.PLAIN]
    first = wire.BodyReader(await _exchange(client, wire.AUTH_SASL, b"\0".join([*offered, b"", b""])))
    if (mechanism := first.string()) not in offered:
        raise ProtocolViolation("the client chose a SASL mechanism that was not offered")
    try:
        exchange = scram.Exchange(_verifier(startup.user, policy), mechanism, first.value() or b"", binding)
        final = await _exchange(client, wire.AUTH_SASL_CONTINUE, exchange.challenge)
        signature = exchange.finish(wire.BodyReader(final).rest())
    except ValueError:
        signature = None
    await asyncio.sleep(throttle.delay(client.peer, startup.user, proven=signature is not None))
    if signature is None:
        raise ClientError(f'password authentication failed for user "{startup.user}"', sqlstate="28P01")
    client.send(wire.authentication(wire.AUTH_SASL_FINAL, signature))


def _verifier(user: str, policy: Policy) -> scram.Verifier:
    # The reader's name is random, and no client learns it. The decoy is made for every name, to take as long.
    decoy = scram.Verifier.decoy(user, policy.reader)
    known = user != SUPERUSER and policy.verifiers.get(user)
    return scram.Verifier.parse(known) if known else decoy


async def _exchange(client: Channel, step: int, data: bytes) -> bytes:
    client.send(wire.authentication(step, data))
    client.flush()
    reply = await client.receive()
    if reply[:1] != b"p":
        raise ProtocolViolation("expected a SASL response")
    return reply
