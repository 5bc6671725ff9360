"""Which addresses a URL from the admin, a customer or a DID document may reach."""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

from outbox.core.english import gettext_noop
from outbox.core.schema import setting_name

Network = IPv4Network | IPv6Network

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Not public, though some Python versions say so.
_SPECIAL = (IPv4Network("192.0.0.0/24"), IPv4Network("192.88.99.0/24"), IPv6Network("3fff::/20"))


class BlockedAddress(Exception):
    def __init__(self, address: str) -> None:
        ours, customers = (setting_name("OUTBOX", key) for key in ("ALLOWED_NETWORKS", "ENDPOINT_NETWORKS"))
        super().__init__(
            gettext_noop(
                "{address} is not a public address, and not in {ours} (for a customer's endpoint, {customers})",
                address=address,
                ours=ours,
                customers=customers,
            )
        )


def is_allowed(address: str, networks: Iterable[Network] = ()) -> bool:
    ip = _unwrap(ip_address(address))
    if any(ip in network for network in networks):
        return True
    if any(ip in network for network in _SPECIAL) or (ip.version == 6 and ip not in _GLOBAL_UNICAST):
        return False
    return ip.is_global and not ip.is_multicast


def literal_address(host: str) -> str | None:
    """The IP address of a host that needs no DNS look-up, in any spelling that the resolver accepts."""
    if f".{host}".rstrip(".").endswith(".localhost"):
        return "127.0.0.1"
    try:
        return str(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    except (OSError, UnicodeError):
        return None


def _unwrap(ip: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 address embeds, if any, so that the IPv4 rules apply to it."""
    if isinstance(ip, IPv4Address):
        return ip
    if ip in _NAT64:
        return IPv4Address(ip.packed[-4:])
    return ip.ipv4_mapped or ip.sixtofour or ip
