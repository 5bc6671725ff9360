import pytest

from outbox import api
from outbox.models import AuditEntry, Remote
from outbox.transport.signing import new_secret
from tests.support.helpers import emit, fresh, remote

DEFAULTS = {"timeout": 15, "concurrency": 16, "retry_base": 30, "retry_cap": 3600, "retry_attempts": 8}
SECRET = new_secret()
pytestmark = pytest.mark.usefixtures("root")


def add(client, **data):
    return client.post("/office/outbox/remote/add/", DEFAULTS | {"name": "crm", "url": "https://crm.example"} | data)


def change(client, **data):
    row = remote()
    response = client.post(
        f"/office/outbox/remote/{row.pk}/change/", DEFAULTS | {"url": row.url, "username": row.username} | data
    )
    assert response.status_code == 302, response.context["errors"]
    endpoint = remote().endpoint()
    return endpoint.token, endpoint.username, endpoint.password, endpoint.signing_secrets


def test_secrets_are_write_only_and_kept_when_left_empty(client):
    assert add(client, token=" the-token ", signing_secrets=SECRET).status_code == 302
    assert change(client, timeout=5) == ("the-token", "", "", (SECRET,))
    shown = [client.get(f"/office/outbox/remote/{remote().pk}/change/"), add(client, token="the-token", url="x")]
    text = "".join(each.content.decode() for each in shown) + str(list(AuditEntry.objects.values()))
    assert "a token, 1 signing secret" in text
    assert ("the-token" in text, SECRET[6:] in text) == (False, False)
    assert list(AuditEntry.objects.order_by("pk").values_list("action", flat=True)) == ["added", "changed"]
    assert AuditEntry.objects.get(action="changed").detail == {"timeout": 5}


def test_secrets_can_be_removed_and_the_kind_of_auth_changed(client):
    add(client, token="t", signing_secrets=SECRET)
    assert change(client, remove_token="on", username="me", password=" p ") == ("", "me", " p ", (SECRET,))
    assert change(client, username="", remove_signing_secrets="on") == ("", "", "", ())


@pytest.mark.parametrize("url", ["https://other.example", "http://crm.example", "https://crm.example:8443"])
def test_changing_the_origin_drops_the_stored_credentials(client, url):
    add(client, username="me", password="p", signing_secrets=SECRET)
    assert change(client, url="https://CRM.example:443/v2") == ("", "me", "p", (SECRET,))
    assert change(client, url=url) == ("", "", "", ())
    assert "credentials were dropped" in client.get("/office/outbox/remote/").content.decode()


def test_credentials_typed_with_a_new_origin_are_kept(client):
    add(client, username="me", password="p")
    assert change(client, url="https://other.example", password="q") == ("", "me", "q", ())


def test_secrets_that_cannot_be_read_are_dropped_with_the_origin_too(client, settings):
    add(client, token="t")
    Remote.objects.update(sealed_secrets="v1:unreadable")
    assert change(client, url="https://other.example") == ("", "", "", ())


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("url", "file:///etc", "must start with https"),
        ("url", "s3://bucket", "must start with https"),
        ("url", "http://127.0.0.1:8000", "not a public address"),
        ("url", "http://localhost", "not a public address"),
        ("url", "http://2130706433", "not a public address"),
        ("url", "http://[::1]", "not a public address"),
        ("url", "https://me:p@crm.example", "credentials"),
        ("name", "my crm", "letters, digits"),
        ("token", "Bearer abc", "leave out the word"),
        ("password", "p", "needs a username"),
        ("signing_secrets", "whsec_!!", "base64"),
        ("signing_secrets", "hunter22", "whsec_"),
        ("timeout", 0, "from 0.01 to 300"),
        ("concurrency", 0, "from 1 to 256"),
    ],
)
def test_a_bad_value_is_refused_beside_its_field(client, field, value, cause):
    errors = add(client, **{field: value}).context["adminform"].form.errors
    assert cause in errors[field][0]
    assert not Remote.objects.exists()


def test_a_url_from_the_admin_is_guarded_and_one_from_a_command_is_not(client, receiver, settings):
    api.save_remote("crm", actor="operator", url=receiver.url)
    change(client, timeout=5)
    emit()
    assert api.flush() == {"delivered": 1}
    settings.OUTBOX = {"ALLOWED_NETWORKS": ["127.0.0.1"]}
    change(client, url=receiver.url + "/v2")
    emit()
    assert api.flush() == {"delivered": 1}
    settings.OUTBOX = {}
    message = emit()
    api.flush()
    assert "not a public address" in fresh(message).last_error


def test_a_declared_remote_is_read_only_and_shows_what_settings_say_now(client, crm, declare):
    emit()
    declare(URL=crm.url + "/moved", TOKEN="the-token")
    url = f"/office/outbox/remote/{remote().pk}/change/"
    html = client.get(url).content.decode()
    assert ("/moved" in html, 'name="url"' in html, 'name="token"' in html, "the-token" in html) == (1, 0, 0, 0)
    assert client.post(url, DEFAULTS | {"url": "https://other.example"}).status_code == 403


def test_a_stray_space_does_not_remove_a_secret(client):
    add(client, token="t", signing_secrets=SECRET)
    assert change(client, token=" ", signing_secrets=" ") == ("t", "", "", (SECRET,))


def test_a_secret_typed_beside_a_mistake_is_asked_for_again(client):
    assert "Enter it again" in add(client, token="t", timeout=0).context["adminform"].form.errors["token"][0]


def test_a_page_opened_earlier_changes_only_what_was_edited_on_it(client):
    add(client)
    assert 'name="initial-url"' in client.get(f"/office/outbox/remote/{remote().pk}/change/").content.decode()
    api.save_remote("crm", actor="ada", url="https://new.example", token="t")
    stale = {"url": "https://crm.example", "initial-url": "https://crm.example"}
    assert (change(client, timeout=5, **stale)[0], remote().url, remote().timeout) == ("t", "https://new.example", 5)
