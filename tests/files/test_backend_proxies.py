"""WebDAV as it is deployed: behind TLS proxies and size limits, with redirected downloads, and with Digest."""

import contextlib
import dataclasses
import hashlib
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from outbox.files.backends import backend_for, nextcloud
from outbox.files.backends.base import Failed, Offline
from tests.files import fixtures
from tests.files.calls import LARGE, leftovers, put, read
from tests.files.gateway import Gateway, answer
from tests.files.servers import DIGEST, WEBDAV
from tests.support.certificates import certificate_and_key

pytestmark = [pytest.mark.slow, fixtures.ONCE]
gateway = fixtures.gateway


def on(*names):
    return pytest.mark.parametrize("store", names, indirect=True)


def loopback_certificate():
    plain, key_text = certificate_and_key()
    old, key = (
        x509.load_pem_x509_certificate(plain.encode()),
        serialization.load_pem_private_key(key_text.encode(), None),
    )
    valid = old.not_valid_before_utc, old.not_valid_after_utc
    builder = x509.CertificateBuilder(old.issuer, old.subject, key.public_key(), 1, *valid)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode(), key_text


@pytest.fixture
def front(store, tmp_path):
    """Opens another gateway to the store. With TLS, it asks for a client certificate if `wants_client` is set."""
    certificate, key = loopback_certificate()
    (tmp_path / "pem").write_text(certificate + key)
    with contextlib.ExitStack() as stack:

        def front(*, tls=False, wants_client=False):
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=certificate)
            context.load_cert_chain(tmp_path / "pem")
            context.verify_mode = ssl.CERT_REQUIRED if wants_client else ssl.CERT_NONE
            made = stack.enter_context(contextlib.closing(Gateway(store.port, tls=context if tls else None)))
            made.origin = f"http{'s' * tls}://127.0.0.1:{made.port}"
            made.endpoint = dataclasses.replace(
                store.endpoint,
                url=made.origin + store.prefix,
                headers=(("X-Api-Key", "hush-hush"),),
                ca_bundle=certificate,
                client_cert=certificate,
                client_key=key,
            )
            made.backend = backend_for(made.endpoint)
            return made

        yield front


def redirect(gateway, location):
    gateway.intercept = lambda head: answer(302, Location=location) if re.match(r"GET \S+/a ", head) else None


@on(*WEBDAV)
@pytest.mark.parametrize("passes_host", [True, False])
def test_everything_works_behind_a_tls_proxy(store, front, passes_host):
    proxy = front(tls=True)
    if not passes_host:
        proxy.rewrite = lambda head: re.sub(r"(?im)^host: \S+", f"Host: localhost:{store.port}", head)
    backend = proxy.backend
    backend.mkdir("old")
    put(backend, "old/a", b"second", replacing=put(backend, "old/a", b"first"))
    backend.move("old", "new")
    proxy.heads.clear()
    put(backend, "b", b"x")
    assert proxy.methods == ["PUT", "PROPFIND", "MOVE"]
    assert (store.tree(), leftovers(store)) == ({"new": None, "new/a": b"second", "b": b"x"}, [])


@on("wsgidav")
@pytest.mark.parametrize("failures", [1, 2, 100])
def test_a_move_that_a_gateway_failed_is_not_sent_again(store, gateway, failures):
    store.write("a", b"x")
    is_failing = lambda head: head.startswith("MOVE") and gateway.methods.count("MOVE") <= failures  # noqa: E731
    gateway.intercept = lambda head: answer(502) if is_failing(head) else None
    with pytest.raises(Offline, match="HTTP 502") as caught:
        gateway.backend.move("a", "b")
    assert (caught.value.in_doubt, store.tree(), leftovers(store)) == (True, {"a": b"x"}, [])


@on("wsgidav")
def test_a_download_is_followed_within_the_origin_with_its_credentials(store, gateway):
    store.write("a", b"123")
    store.write("b", b"456")
    redirect(gateway, "b")
    assert read(gateway.backend, "a")[1] == b"456"


@on("wsgidav")
def test_another_origin_gets_nothing_of_the_remotes(store, front):
    store.write("a", b"123")
    drive, storage = front(tls=True, wants_client=True), front(tls=True)
    storage.intercept = lambda head: answer(200, b"456")
    redirect(drive, f"{storage.origin}/blob?signature=a%2Fb")
    assert read(drive.backend, "a")[1] == b"456"
    [head] = storage.heads
    assert head.startswith("GET /blob?signature=a%2Fb ")
    assert not re.search("(?i)authorization|hush", head)

    nosy = front(tls=True, wants_client=True)
    redirect(drive, f"{nosy.origin}/blob")
    with pytest.raises(Failed, match="redirected"):
        read(drive.backend, "a")
    assert nosy.heads == []


@on("wsgidav")
def test_another_origin_cannot_send_us_back_with_credentials(store, front):
    store.write("a", b"123")
    store.write("b", b"456")
    drive, storage = front(), front()
    redirect(drive, f"{storage.origin}/a")
    redirect(storage, f"{drive.origin}/dav/b")
    with pytest.raises(Failed, match="HTTP 401") as caught:
        read(drive.backend, "a")
    assert not isinstance(caught.value, Offline)


@on("wsgidav")
def test_another_host_must_be_public_or_allowed(store, front, settings):
    store.write("a", b"123")
    drive, storage = front(), front()
    storage.intercept = lambda head: answer(200, b"456")
    redirect(drive, f"http://localhost:{storage.port}/blob")
    settings.OUTBOX = {"ALLOWED_NETWORKS": []}
    with pytest.raises(Failed, match="ALLOWED_NETWORKS"):
        read(drive.backend, "a")
    assert storage.heads == []
    settings.OUTBOX = {"ALLOWED_NETWORKS": ["127.0.0.1/32"]}
    assert read(drive.backend, "a")[1] == b"456"


@on("wsgidav")
def test_a_bad_redirect_is_refused_by_cause(store, front):
    store.write("a", b"123")
    drive, plain = front(tls=True), front()
    causes = {
        f"{plain.origin}/hush": "https to http",
        "/dav/a": "more than 5 redirects",
        f"ftp://127.0.0.1:{plain.port}/hush": "does not name",
        f"https://user:hush@127.0.0.1:{plain.port}/": "does not name",
        "": "does not name",
        "https://[hush/": "malformed",
    }
    for location, cause in causes.items():
        redirect(drive, location)
        with pytest.raises(Failed, match=cause) as caught:
            read(drive.backend, "a")
        assert (isinstance(caught.value, Offline), "hush" in str(caught.value)) == (False, False)
    assert plain.heads == []


@on(*DIGEST)
def test_digest_authentication(store, front):
    gateway = front()
    backend, files = gateway.backend, {"é 1;%": LARGE[:300_000], "empty": b"", "large": LARGE}
    put(backend, "a", b"second", replacing=put(backend, "a", b"first"))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda path: put(backend, path, files[path]), files))
    assert not any("Authorization: Basic" in head for head in gateway.heads)
    gateway.heads.clear()
    assert (read(backend, "a")[1], gateway.methods) == (b"second", ["PROPFIND", "GET"])
    assert store.tree() == files | {"a": b"second"}
    with pytest.raises(Offline, match="credentials were refused"):
        backend_for(dataclasses.replace(store.endpoint, password="wrong")).stat("a")


@on("wsgidav-digest")
@pytest.mark.parametrize(
    "first",
    [answer(502), answer(401, WWW_Authenticate='Digest realm="a", nonce="1", algorithm=NEW')],
    ids=["502", "401"],
)
def test_a_refusal_does_not_make_us_send_the_password(front, first):
    gateway = front()
    gateway.intercept = lambda head: first
    with pytest.raises(Offline):
        gateway.backend.stat("")
    gateway.intercept = lambda head: None
    assert gateway.backend.stat("").is_folder
    assert not any("Authorization: Basic" in head for head in gateway.heads)


@on("wsgidav")
@pytest.mark.parametrize("anonymous", [None, answer(404)], ids=["challenge", "no challenge"])
@pytest.mark.parametrize("tls", [False, True])
def test_basic_costs_one_more_request_over_http(front, anonymous, tls):
    gateway = front(tls=tls)
    gateway.intercept = lambda head: None if "Authorization" in head else anonymous
    for _ in range(2):
        assert gateway.backend.stat("").is_folder
    assert ["Authorization" in head for head in gateway.heads] == [False] * (not tls) + [True, True]


@on("apache-digest")
def test_a_digest_username_may_be_any_text(store):
    name = 'Юля "J"'
    with (store.home / "users").open("a", encoding="utf-8") as users:
        print(name, "files", hashlib.md5(f"{name}:files:é".encode()).hexdigest(), sep=":", file=users)
    assert backend_for(dataclasses.replace(store.endpoint, username=name, password="é")).stat("").is_folder


@on("wsgidav")
def test_the_digest_challenge_is_chosen_among_others(gateway):
    offered = 'Negotiate, Digest realm="a", nonce="1", algorithm=NEW, Digest realm="b, c", nonce="2", Basic realm="d"'
    gateway.intercept = lambda head: answer(401, WWW_Authenticate=offered)
    with pytest.raises(Offline, match="HTTP 401"):
        gateway.backend.stat("")
    assert 'realm="b, c", nonce="2"' in gateway.heads[1]


def limit_bodies(gateway, most):
    def refuse(head):
        return answer(413) if int(re.search(r"(?im)^content-length: (\d+)|\Z", head)[1] or 0) > most else None

    gateway.intercept = refuse


@on("wsgidav", "like-nextcloud")
def test_a_413_names_the_setting(store, gateway):
    limit_bodies(gateway, 1000)
    with pytest.raises(Failed, match=r"HTTP 413.*client_max_body_size.*LimitRequestBody"):
        put(gateway.backend, "a", LARGE[:300_000])
    assert (store.tree(), leftovers(store)) == ({}, [])


@on("like-nextcloud")
def test_nextcloud_gets_chunks_that_fit(store, gateway):
    limit_bodies(gateway, 100_000)
    first = put(gateway.backend, "a", LARGE[:300_001])
    assert store.tree() == {"a": LARGE[:300_001]}
    put(gateway.backend, "a", LARGE[5:900_000], replacing=first)
    assert (store.tree(), leftovers(store)) == ({"a": LARGE[5:900_000]}, [])


@on("like-nextcloud")
def test_a_large_new_file_goes_in_chunks_and_takes_no_ones_name(store, gateway, monkeypatch):
    monkeypatch.setattr(nextcloud, "CHUNK_SIZE", 4)
    put(gateway.backend, "a", b"12345678")
    # The folder for chunks has a client of its own, which may first ask how to authenticate.
    assert [head.split()[0] for head in gateway.heads if "Authorization" in head] == ["MKCOL", "PUT", "PUT", "MOVE"]
    with pytest.raises(Failed, match="name is taken"):
        put(gateway.backend, "a", b"another file")
    assert (store.tree(), leftovers(store)) == ({"a": b"12345678"}, [])


@on("like-nextcloud")
def test_a_name_that_nextclouds_administrator_forbids_is_reported_as_such(store, gateway):
    refusal = answer(400, rb"<s:exception>OCA\DAV\Connector\Sabre\Exception\InvalidPath</s:exception>")
    gateway.intercept = lambda head: refusal if re.match(r"(?s)(MOVE|MKCOL) .*a\.exe", head) else None
    for call in (lambda: put(gateway.backend, "a.exe", b"x"), lambda: gateway.backend.mkdir("a.exe")):
        with pytest.raises(Failed, match=r"cannot keep the name 'a\.exe'"):
            call()
    assert leftovers(store) == []
