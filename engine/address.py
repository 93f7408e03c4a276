"""Turn a DSN into asyncpg's arguments, so that it connects no less safely than libpq would."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlencode

import asyncpg
import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgveil.model.errors import SetupError

CONNECT_SECONDS = 10

Driver: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

_OWN_KEYS = {"application_name", "options"}  # Taken from the DSN alone.
_KEYS = {
    *("host", "port", "dbname", "user", "password", "passfile", "target_session_attrs"),
    *("sslmode", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
}
# What libpq would enforce and asyncpg cannot, with the values that ask for nothing.
_UNENFORCED = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    **dict.fromkeys(("hostaddr", "require_auth", "requirepeer", "sslcrldir"), ()),
}


class Address(NamedTuple):
    url: str
    connect_seconds: int | None
    tls: ssl.SSLContext | None  # None: as the URL says.

    async def connect(self, *, prepares: bool) -> Driver:
        cached = 100 if prepares else 0
        seconds: Any = self.connect_seconds
        return await asyncpg.connect(self.url, ssl=self.tls, timeout=seconds, statement_cache_size=cached)


def parse_dsn(dsn: str, option: str = "--database") -> dict[str, Any]:
    try:
        given = conninfo_to_dict(dsn)
        return given | {"connect_timeout": int(given.get("connect_timeout") or CONNECT_SECONDS)}
    except (psycopg.Error, ValueError):  # Its text can quote the password.
        raise SetupError(f"{option} is not a DSN such as postgresql://user:password@host/database") from None


def address(dsn: str, option: str) -> Address:
    """libpq takes both URLs and key=value pairs, and asyncpg only URLs."""
    given = parse_dsn(dsn, option)
    seconds = given.pop("connect_timeout") or None
    if unknown := given.keys() - _KEYS - _OWN_KEYS - {"service"}:
        raise SetupError(
            f"the DSN has options that `pgveil serve` cannot honour: {', '.join(sorted(unknown))}"
        )
    settings = _as_libpq_reads(given, option)
    if unenforced := [
        key for key, lax in _UNENFORCED.items() if key in settings and settings[key] not in lax
    ]:
        raise SetupError(
            "a PG* variable or the service file sets options that `pgveil serve` cannot honour: "
            f"{', '.join(unenforced)}. Unset them, and use sslmode=verify-full"
        )
    kept = {key: settings[key] for key in _KEYS & settings.keys()}
    kept |= {key: given[key] for key in _OWN_KEYS & given.keys()}
    tls = _trusting_the_system(settings, option) if settings.get("sslrootcert") == "system" else None
    return Address(f"postgresql://?{urlencode({'application_name': 'pgveil', **kept})}", seconds, tls)


def _as_libpq_reads(given: Mapping[str, Any], option: str) -> dict[str, str]:
    """With the service file and the environment, which libpq reads only as it starts to connect."""
    connection = pq.PGconn.connect_start(make_conninfo(**given).encode())
    try:
        settings = {each.keyword.decode(): os.fsdecode(each.val) for each in connection.info if each.val}
        if not settings:
            raise SetupError(f"{option}: {' '.join(connection.get_error_message().split())}")
        return settings
    finally:
        connection.finish()


def _trusting_the_system(settings: Mapping[str, str], option: str) -> ssl.SSLContext:
    """asyncpg takes `system` for the name of a file, which by default it does not even open."""
    if settings["sslmode"] != "verify-full":
        raise SetupError(
            f'{option}: sslmode "{settings["sslmode"]}" is too weak for sslrootcert=system: use verify-full'
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It checks the chain and the host's name.
    context.set_default_verify_paths()
    context.set_alpn_protocols(["postgresql"])
    folder = Path(os.path.expanduser("~/.postgresql"))
    try:
        if least := settings.get("ssl_min_protocol_version"):
            context.minimum_version = ssl.TLSVersion[least.replace(".", "_")]
        if most := settings.get("ssl_max_protocol_version"):
            context.maximum_version = ssl.TLSVersion[most.replace(".", "_")]
        if revoked := settings.get("sslcrl"):
            context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if os.path.exists(certificate := settings.get("sslcert", folder / "postgresql.crt")):
            key = settings.get("sslkey", folder / "postgresql.key")
            context.load_cert_chain(certificate, key, settings.get("sslpassword", ""))
    except (OSError, KeyError) as error:
        raise SetupError(f"{option}: cannot use its ssl options: {error}") from None
    return context
