"""Connect with asyncpg to what a DSN names, and no less safely than libpq would."""

import asyncio
import os
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import asyncpg
import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgveil.model.errors import SetupError

CONNECT_SECONDS = 10

# A peer that has gone silent is noticed after 25 seconds. Linux by itself takes two hours.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
_SOCKET_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_OWN_KEYS = {"application_name", "options"}  # Taken from the DSN alone.
_DRIVER_KEYS = {
    *("dbname", "user", "password", "passfile"),
    *("sslmode", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname"),
}
_HANDLED_KEYS = {
    *("service", "host", "hostaddr", "port", "target_session_attrs", "connect_timeout", "keepalives"),
    *_SOCKET_OPTIONS,
}
# They change nothing that pgveil's connections do, or only how something that is never used would work.
_IDLE_KEYS = {
    *("client_encoding", "fallback_application_name", "load_balance_hosts", "max_protocol_version"),
    *("sslcompression", "sslsni", "gsslib", "gssdelegation"),
}
# What libpq would enforce and asyncpg cannot, with the values that ask for nothing.
_UNENFORCED = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "off", "no"),
}
_ABOUT_THE_SERVER = {"channel_binding", "require_auth", "gssencmode"}
_NEXT_HOST = (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched)


class Driver(asyncpg.Connection):
    def __init__(self, protocol: Any, transport: Any, *others: Any) -> None:
        super().__init__(protocol, transport, *others)
        self.socket: socket.socket = transport.get_extra_info("socket")
        self._wire: asyncio.Transport = transport

    @contextmanager
    def handed_to(self, protocol: asyncio.Protocol) -> Iterator[None]:
        """Requires: it leaves the server ready for a query, or raises. The connection then ends."""
        own = self._wire.get_protocol()
        self._wire.set_protocol(protocol)
        protocol.connection_made(self._wire)
        try:
            yield
        except BaseException:
            self.terminate()
            raise
        if self._wire.is_closing():  # The driver has not been told.
            self.terminate()
        else:
            self._wire.set_protocol(own)
            self._wire.resume_reading()


class Host(NamedTuple):
    name: str | None  # Or the folder of a Unix socket. None is the usual folders, and then localhost.
    port: int


@dataclass(frozen=True, slots=True)
class Address:
    hosts: list[Host]  # The next to try is first.
    role: str  # Which of them will do, as target_session_attrs says it.
    url: str  # All else.
    connect_seconds: int | None  # For each host.
    tls: ssl.SSLContext | None  # None: as the URL says.
    keepalives: Mapping[str, int]  # Empty if they are off.

    def each_host(self) -> list["Address"]:
        return [replace(self, hosts=[host], role="any") for host in self.hosts]

    async def connect(self, *, prepares: bool) -> Driver:
        """A host that fails goes to the back, so that one that is silent does not delay every connection."""
        *others, last = self.hosts
        for host in others:
            try:
                return await self._connect_to(host, prepares=prepares)
            except _NEXT_HOST:
                continue
        return await self._connect_to(last, prepares=prepares)

    async def _connect_to(self, host: Host, *, prepares: bool) -> Driver:
        options: dict[str, Any] = {
            "host": host.name and [host.name],
            "port": host.port,
            "ssl": self.tls,
            "timeout": self.connect_seconds,
            "target_session_attrs": self.role,
            "statement_cache_size": 100 if prepares else 0,
        }
        try:
            driver: Driver = await asyncpg.connect(self.url, connection_class=Driver, **options)
        except BaseException:  # A caller's deadline too.
            self.hosts.remove(host)
            self.hosts.append(host)
            raise
        if self.keepalives and driver.socket.family != socket.AF_UNIX:
            driver.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for key, value in self.keepalives.items():
                if value > 0 and (option := getattr(socket, _SOCKET_OPTIONS[key], None)):
                    driver.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        return driver


def parse_dsn(dsn: str, option: str = "--database") -> dict[str, Any]:
    """Its options for libpq, with our defaults."""
    try:
        given: dict[str, Any] = _KEEPALIVES | conninfo_to_dict(dsn)
        return given | {"connect_timeout": int(given.get("connect_timeout") or CONNECT_SECONDS)}
    except (psycopg.Error, ValueError):  # Its text can quote the password.
        raise SetupError(f"{option} is not a DSN such as postgresql://user:password@host/database") from None


def address(dsn: str, option: str) -> Address:
    """Raises a `SetupError` that names whatever `pgveil serve` cannot honour."""
    given = parse_dsn(dsn, option)
    settings = _as_libpq_reads(given, option)
    _check_supported(settings, option)
    kept = {key: settings[key] for key in _DRIVER_KEYS & settings.keys()}
    kept |= {key: given[key] for key in _OWN_KEYS & given.keys()}
    try:
        hosts, keepalives = _hosts(settings), _keepalives(settings)
    except ValueError:
        raise SetupError(
            f"{option}: give whole numbers for keepalives, and one port or one for each host"
        ) from None
    role = settings.get("target_session_attrs", "any")
    if len(hosts) > 1 and role in ("any", "prefer-standby"):
        role = "primary"  # The ledger is written to.
    return Address(
        hosts,
        role,
        f"postgresql://?{urlencode({'application_name': 'pgveil', **kept})}",
        given["connect_timeout"] if given["connect_timeout"] > 0 else None,
        _trusting_the_system(settings, option) if settings.get("sslrootcert") == "system" else None,
        keepalives,
    )


def _check_supported(settings: Mapping[str, str], option: str) -> None:
    """An option that we do not know is refused, since a later libpq may bring one that protects."""
    unsupported = {
        key
        for key in settings.keys() - _DRIVER_KEYS - _OWN_KEYS - _HANDLED_KEYS - _IDLE_KEYS
        if settings[key] not in _UNENFORCED.get(key, ())
    }
    if "hostaddr" in settings and settings.get("host", settings["hostaddr"]) != settings["hostaddr"]:
        unsupported.add("hostaddr beside host")
    if not unsupported:
        return
    remedy = "Take that out of the DSN, the PG* variables and the service file"
    if unsupported & _ABOUT_THE_SERVER:
        remedy += ". To be sure of the server, use sslmode=verify-full, with an sslrootcert such as system"
    raise SetupError(
        f"{option} has what `pgveil serve` cannot honour: {', '.join(sorted(unsupported))}. {remedy}"
    )


def _hosts(settings: Mapping[str, str]) -> list[Host]:
    names = (settings.get("hostaddr") or settings.get("host", "")).split(",")
    ports = [int(each or 5432) for each in settings.get("port", "").split(",")]
    if len(ports) == 1:
        ports *= len(names)
    return [Host(name or None, port) for name, port in zip(names, ports, strict=True)]


def _keepalives(settings: Mapping[str, str]) -> dict[str, int]:
    if not int(settings.get("keepalives", 1)):
        return {}
    chosen = {key: int(settings[key]) for key in _SOCKET_OPTIONS.keys() & settings.keys()}
    idle, interval, count = (chosen[key] for key in _KEEPALIVES)
    if min(idle, interval, count) <= 0:  # The system's own values.
        return chosen
    # No probe is sent while a request is unacknowledged, so that gets the same time.
    return {"tcp_user_timeout": 1000 * (idle + interval * count), **chosen}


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
