"""The server's side of SCRAM-SHA-256 (RFC 5802), as PostgreSQL uses it: the name in it is ignored."""

import hashlib
import hmac
import secrets
from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cache
from uuid import UUID

PLAIN, BOUND = b"SCRAM-SHA-256", b"SCRAM-SHA-256-PLUS"


@dataclass(frozen=True, slots=True, repr=False)
class Verifier:
    iterations: int
    salt: bytes
    stored_key: bytes
    server_key: bytes

    @staticmethod
    def parse(text: str) -> "Verifier":
        _, iterations, *keys = text.replace("$", ":").split(":")
        return Verifier(int(iterations), *map(b64decode, keys))

    @staticmethod
    def decoy(user: str, secret: str) -> "Verifier":
        """Keys that no password gives, and a salt that passes for an analyst's.

        Theirs are random UUIDs, and the same on every proxy and after a restart. So `secret` must be too.
        """
        salt = UUID(bytes=_sign(_stretched(secret), user.encode())[:16], version=4).bytes
        return Verifier(4096, salt, secrets.token_bytes(), secrets.token_bytes())


class Exchange:
    """Raises ValueError for a malformed message and for a wrong password alike."""

    def __init__(
        self, verifier: Verifier, mechanism: bytes, client_first: bytes, binding: bytes | None
    ) -> None:
        flag, identity, bare = client_first.split(b",", 2)
        # "y" says that the client saw no offer of binding. If we made one, someone has removed it.
        allowed = [b"p=tls-server-end-point"] if mechanism == BOUND else [b"n"] if binding else [b"n", b"y"]
        _, nonce, *_ = bare.split(b",")
        if flag not in allowed or identity or not nonce.startswith(b"r="):
            raise ValueError("malformed SCRAM message")
        nonce += b64encode(secrets.token_bytes(18))
        channel = flag + b",," + (binding if binding and mechanism == BOUND else b"")
        self.challenge = b"%b,s=%b,i=%d" % (nonce, b64encode(verifier.salt), verifier.iterations)
        self._expected = b"c=%b,%b" % (b64encode(channel), nonce)
        self._transcript = b",".join([bare, self.challenge, self._expected])
        self._verifier = verifier

    def finish(self, client_final: bytes) -> bytes:
        """Check the client's proof, and return ours."""
        claim, _, proof = client_final.rpartition(b",p=")
        signature = _sign(self._verifier.stored_key, self._transcript)
        client_key = bytes(a ^ b for a, b in zip(b64decode(proof), signature, strict=True))
        proven = hmac.compare_digest(hashlib.sha256(client_key).digest(), self._verifier.stored_key)
        if not proven or claim != self._expected:
            raise ValueError("wrong proof")
        return b"v=" + b64encode(_sign(self._verifier.server_key, self._transcript))


@cache
def _stretched(secret: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), b"pgveil decoy", 200_000)


def _sign(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")
