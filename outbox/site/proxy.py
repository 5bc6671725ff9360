"""Middleware that trusts X-Forwarded headers only from the configured proxies."""

from collections.abc import Callable
from ipaddress import ip_address, ip_network

from django.conf import settings
from django.http import HttpRequest, HttpResponse

View = Callable[[HttpRequest], HttpResponse]


def behind_proxy(get_response: View) -> View:
    networks = [ip_network(each) for each in settings.WAYBILL_PROXIES]

    def is_proxy(text: str) -> bool:
        try:
            address = ip_address(text)
        except ValueError:
            return False
        return any((getattr(address, "ipv4_mapped", None) or address) in network for network in networks)

    def middleware(request: HttpRequest) -> HttpResponse:
        meta = request.META
        if not is_proxy(meta.get("REMOTE_ADDR", "")):
            meta.pop("HTTP_X_FORWARDED_PROTO", None)
        # Each proxy appends the address that connected to it. Earlier entries may be forged by the client.
        hops = meta.get("HTTP_X_FORWARDED_FOR", "").replace(",", " ").split()
        while hops and is_proxy(meta.get("REMOTE_ADDR", "")):
            meta["REMOTE_ADDR"] = _without_port(hops.pop())
        return get_response(request)

    return middleware


def _without_port(hop: str) -> str:
    if hop.startswith("["):
        return hop[1:].partition("]")[0]
    return hop.partition(":")[0] if hop.count(":") == 1 else hop
