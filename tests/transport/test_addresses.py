"""Pure functions: nothing here opens a socket."""

from ipaddress import ip_network
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox.transport import guard, urls

PRIVATE = """0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.0.0.9 192.168.1.1 198.18.0.1 224.0.0.1
240.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2001:db8::1
2002:a00:1:: fc00::1 fe80::1%lo fec0::1 ff02::1"""


@pytest.mark.parametrize("address", PRIVATE.split())
def test_an_address_that_is_not_public_is_not_allowed(address):
    assert not guard.is_allowed(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34"])
def test_a_public_address_is_allowed(address):
    assert guard.is_allowed(address)


def test_allowed_networks_add_to_the_public_ones():
    tailnet = [ip_network("100.64.0.0/10"), ip_network("fd7a::/16")]
    addresses = ("100.100.1.1", "::ffff:100.100.1.1", "fd7a::1", "10.0.0.1", "fd00::1")
    assert [guard.is_allowed(address, tailnet) for address in addresses] == [True, True, True, False, False]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "localhost", "a.localhost."])
def test_every_spelling_of_an_address_is_seen(host):
    assert guard.literal_address(host) == "127.0.0.1"


@pytest.mark.parametrize(
    ("url", "path", "joined"),
    [
        ("https://a.example", "/x", "https://a.example/x"),
        (" HTTPS://A.example/v1/\n", "x", "https://a.example/v1/x"),
        ("https://a.example/v1", " /x/ ", "https://a.example/v1/x/"),
        ("https://a.example/hook/", "", "https://a.example/hook/"),
        ("https://a.example/hook", "?a=../b", "https://a.example/hook?a=../b"),
        ("https://a.example", "@b.example/é", "https://a.example/@b.example/%C3%A9"),
        ("https://bücher.example:8443", ".b.example", "https://xn--bcher-kva.example:8443/.b.example"),
    ],
)
def test_a_path_is_added_to_the_url(url, path, joined):
    assert urls.join(urls.clean_url(url), path) == joined


@pytest.mark.parametrize(
    "path",
    ["//b.example", "HTTP://b.example", "/a/../..", "/%2E%2e/a", "/..;/a", "\\b", "/a\r\nB: c", "/a#b", "a" * 2000],
)
def test_a_path_that_could_leave_is_refused(path):
    with pytest.raises(ValueError, match="must"):
        urls.clean_path(path)


@given(st.lists(st.sampled_from([*"/.@:?\\% ", "%2e", "%2f", "b.example"]) | st.text(max_size=2)).map("".join))
def test_no_path_leaves_the_remote(path):
    try:
        joined = urlsplit(urls.join("https://a.example/v1", path))
    except ValueError:
        return
    assert (joined.netloc, joined.path.split("/")[1], joined.geturl().isascii()) == ("a.example", "v1", True)
    assert ".." not in joined.path.split("/")
    assert urls.clean_path(urls.clean_path(path)) == urls.clean_path(path)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("a.example", "must start with"),
        ("ftp://a.example", "must start with"),
        ("https://", "no valid host"),
        ("https://a b.example", "no valid host"),
        ("https://a.example:port", "malformed"),
        ("https://me:hunter2@a.example", "credentials"),
        ("https://a.example/#hunter2", "fragment"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_without_being_repeated(url, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        urls.clean_url(url)
    assert "hunter2" not in str(caught.value)
