import pytest

from outbox.site.proxy import behind_proxy


@pytest.mark.parametrize(
    ("peer", "forwarded_for", "client", "is_secure"),
    [
        ("127.0.0.1", "10.0.0.1, 192.0.2.7:4711, ::1", "192.0.2.7", True),
        ("::ffff:127.0.0.1", "[2001:db8::1]:4711", "2001:db8::1", True),
        ("192.0.2.9", "127.0.0.1", "192.0.2.9", False),
    ],
)
def test_forwarded_headers_are_trusted_only_from_a_proxy(rf, settings, peer, forwarded_for, client, is_secure):
    settings.WAYBILL_PROXIES = ["127.0.0.0/8", "::1"]
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    view = behind_proxy(lambda request: (request.META["REMOTE_ADDR"], request.is_secure()))
    headers = {"X-Forwarded-For": forwarded_for, "X-Forwarded-Proto": "https"}
    assert view(rf.get("/", headers=headers, REMOTE_ADDR=peer)) == (client, is_secure)
