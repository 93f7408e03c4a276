"""The allow-list's functions of inet. A cidr is taken as one."""

from collections.abc import Iterator

from pgveil.rewriter.function import Form, Function
from pgveil.rewriter.scalar.guards import spelt_as
from pgveil.rewriter.scalar.signatures import define
from pgveil.rewriter.types import NETWORKS, STRINGS

_LONGEST = len("ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255/128")
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = f"({_BYTE}[.]){{3}}{_BYTE}"
_GROUP = "[0-9a-f]{1,4}"


def network_functions() -> Iterator[Function]:
    for name in ("<<", "<<=", ">>", ">>=", "&&", "inet_same_family"):
        yield define(name, "inet inet", "bool")
    for name in ("family", "masklen"):
        yield define(name, "inet", "int4")
    for name in ("broadcast", "netmask", "hostmask"):
        yield define(name, "inet", "inet")
    yield define("network", "inet", "cidr")
    yield define("host", "inet", "text", longest=_LONGEST)
    fits = "{1} BETWEEN -1 AND CASE family({0}) WHEN 4 THEN 32 ELSE 128 END"
    for kind in NETWORKS:
        yield define("abbrev", kind, "text", longest=_LONGEST)
        yield define("set_masklen", f"{kind} int4", kind, only_if=fits)


def network_casts() -> Iterator[Function]:
    for source, other in (NETWORKS, NETWORKS[::-1]):
        for target in (other, *STRINGS):
            yield define(Form.CAST, source, target, sql=f"{{0}}::{target}")
    for source in STRINGS:
        is_address = spelt_as("{0}", _address(), padding="")
        yield define(Form.CAST, source, "inet", only_if=is_address, sql="{0}::inet")


def _address() -> str:
    """In IPv6, `::` stands for one or more of the eight groups, and the last two can be written as IPv4."""
    forms = [f"({_GROUP}:){{7}}{_GROUP}", f"({_GROUP}:){{6}}{_IPV4}", f"::({_GROUP}:){{0,5}}{_IPV4}"]
    for before in range(8):
        start = f"({_GROUP}:){{{before}}}:" if before else "::"
        forms.append(f"{start}(({_GROUP}:){{0,{6 - before}}}{_GROUP})?" if before < 7 else start)
    return f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?|({'|'.join(forms)})(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
