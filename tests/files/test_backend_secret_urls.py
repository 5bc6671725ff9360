"""The path and the query of a remote's URL may be its credential."""

import dataclasses
import re

import pytest

from outbox.files.backends import backend_for
from outbox.files.backends.base import Failed
from tests.files import fixtures
from tests.files.calls import every_call, put, read
from tests.files.gateway import Gateway, answer
from tests.files.servers import WEBDAV

pytestmark = [pytest.mark.slow, fixtures.ONCE]
gateway = fixtures.gateway

QUERY = "?key=hush/hush"


@pytest.mark.parametrize("store", [*WEBDAV, "like-nextcloud"], indirect=True)
def test_a_query_goes_with_each_request_and_in_no_header(store, gateway):
    backend = backend_for(dataclasses.replace(gateway.endpoint, url=gateway.endpoint.url + QUERY))
    backend.mkdir("old")
    put(backend, "old/a", b"second", replacing=put(backend, "old/a", b"first"))
    backend.move("old", "new")
    assert ([entry.name for entry in backend.listdir("new")], read(backend, "new/a")[1]) == (["a"], b"second")
    assert store.tree() == {"new": None, "new/a": b"second"}
    assert all(head.split()[1].endswith(QUERY) and head.count("hush/") == 1 for head in gateway.heads)


@pytest.mark.parametrize("store", ["wsgidav", "s3"], indirect=True)
@pytest.mark.parametrize(
    "reply",
    [
        lambda head: Gateway.LOSE_ANSWER,
        lambda head: head.encode(),
        lambda head: answer(302, Location=head.split()[1]),
        lambda head: answer(
            400, f"<Error><Code>No</Code><Message>{head.split()[1].split('?')[0]}</Message></Error>".encode()
        ),
        lambda head: answer(207, head.encode()),
    ],
    ids=["nothing", "echo", "redirect", "refusal", "listing"],
)
def test_no_error_repeats_the_path_or_the_query(store, gateway, reply):
    url = gateway.endpoint.url
    url = url.replace("&region", "/hush&region") if url.startswith("s3") else f"{url}hush{QUERY}"
    backend = backend_for(dataclasses.replace(gateway.endpoint, url=url))
    gateway.intercept = reply
    for call in every_call(backend):
        with pytest.raises(Failed) as caught:
            call()
        assert not re.search("hush|/dav", str(caught.value))
