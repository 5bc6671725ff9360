import base64
import io
import itertools
from urllib.parse import parse_qs

import pytest

from outbox.testing import Receiver, Response
from outbox.transport.client import Client, NotSent
from outbox.transport.endpoint import Endpoint, OAuth2
from tests.support.helpers import race


@pytest.fixture
def issuer():
    numbers = itertools.count(1)
    with Receiver(
        lambda request: Response(body={"access_token": f"token-{next(numbers)}", "expires_in": 600})
    ) as issuer:
        issuer.credentials = OAuth2(token_url=issuer.url + "/token", client_id="me:1", client_secret="s&t", scope="a b")
        yield issuer


def tokens(receiver):
    return [request.headers["Authorization"].removeprefix("Bearer token-") for request in receiver.requests]


def test_a_token_is_fetched_once_and_renewed_before_it_expires(post, receiver, issuer, clock):
    race(*[lambda: post(receiver.url, oauth2=issuer.credentials)] * 4)
    for seconds in (500, 50):
        clock.shift(seconds)
        assert post(receiver.url, oauth2=issuer.credentials).ok
    assert tokens(receiver) == ["1"] * 5 + ["2"]
    asked = issuer.requests[0]
    assert parse_qs(asked.body.decode()) == {"grant_type": ["client_credentials"], "scope": ["a b"]}
    assert asked.headers["Authorization"] == "Basic " + base64.b64encode(b"me%3A1:s%26t").decode()


def test_a_refused_token_is_replaced_once(post, receiver, issuer):
    receiver.script(200, 401, 200, 401, 401)
    assert [post(receiver.url, oauth2=issuer.credentials).status for _ in range(3)] == [200, 200, 401]
    assert tokens(receiver) == ["1", "1", "2", "2", "3"]


def test_an_upload_is_sent_whole_with_the_new_token(receiver, issuer):
    client = Client(Endpoint(url=receiver.url, oauth2=issuer.credentials))
    receiver.script(200, 401)
    for _ in range(2):
        with client.transfer("PUT", "/", body=io.BytesIO(b"whole")) as response:
            assert response.status_code == 200
    assert (tokens(receiver), receiver.requests[-1].body) == (["1", "1", "2"], b"whole")


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (Response(401, body={"error": "invalid_client"}), "HTTP 401 (invalid_client)"),
        (Response(503), "HTTP 503"),
        (Response(body=b"<html>"), "the reply holds no access token"),
        (Response(body=[1]), "the reply holds no access token"),
        (Response(body={"access_token": "a", "expires_in": "soon"}), "the reply holds no access token"),
    ],
)
def test_without_a_token_nothing_is_sent_and_it_counts_as_an_outage(post, receiver, issuer, answer, error):
    issuer.default = answer
    reply = post(receiver.url, oauth2=issuer.credentials)
    assert (reply.error, reply.is_outage, receiver.requests) == (f"No OAuth2 token: {error}", True, [])
    with pytest.raises(NotSent), Client(Endpoint(url=receiver.url, oauth2=issuer.credentials)).transfer("MOVE", "/"):
        pass


def test_the_guard_covers_the_tokens_url(post, receiver, issuer):
    assert "is not a public address" in post(receiver.url, oauth2=issuer.credentials, guard=()).error
    assert issuer.requests == []


def test_an_echoed_token_is_not_kept(post, receiver, issuer):
    receiver.default = lambda request: Response(400, body=request.headers["Authorization"])
    assert post(receiver.url, oauth2=issuer.credentials).excerpt == '"Bearer [secret]"'
