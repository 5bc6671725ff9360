import pytest
from standardwebhooks import Webhook

from outbox import api
from outbox.admin.forms import RemoteForm
from outbox.models import AuditEntry, Remote
from outbox.transport.signing import new_secret
from tests.support.helpers import emit, fresh, remote
from tests.support.pages import act, row_url

REMOTES = "/office/outbox/remote/"
DEFAULTS = {"timeout": 15, "concurrency": 16, "retry_base": 30, "retry_cap": 3600, "retry_attempts": 8}
SECRET = new_secret()
pytestmark = pytest.mark.usefixtures("root")


def add(client, **data):
    return client.post("/office/outbox/remote/add/", DEFAULTS | {"name": "crm", "url": "https://crm.example"} | data)


def change(client, **data):
    row = remote()
    response = client.post(
        f"/office/outbox/remote/{row.pk}/change/", DEFAULTS | {"url": row.whole_url(), "username": row.username} | data
    )
    assert response.status_code == 302, response.context["errors"]
    endpoint = remote().get_endpoint()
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
def test_changing_the_origin_drops_the_credentials_and_keeps_the_signing_secrets(client, url):
    add(client, username="me", password="p", signing_secrets=SECRET)
    assert change(client, url="https://CRM.example:443/v2") == ("", "me", "p", (SECRET,))
    assert change(client, url=url) == ("", "", "", (SECRET,))
    assert "token or password was dropped" in client.get("/office/outbox/remote/").content.decode()


def test_credentials_typed_with_a_new_origin_are_kept(client):
    add(client, username="me", password="p")
    assert change(client, url="https://other.example", password="q") == ("", "me", "q", ())


def test_secrets_that_cannot_be_read_are_replaced_only_if_the_signing_secrets_are_entered_or_removed(client):
    add(client, token="t")
    Remote.objects.update(sealed_secrets="v1:unreadable")
    for typed in ({"url": "https://other.example"}, {"url": "https://crm.example", "token": "u"}):
        errors = client.post(row_url(remote()), DEFAULTS | typed).context["adminform"].form.errors
        assert "given again or removed" in errors["signing_secrets"][0]
    assert change(client, url="https://other.example", remove_signing_secrets="on") == ("", "", "", ())


def test_the_backlog_is_still_signed_after_a_change_of_host(client, receiver, settings):
    settings.OUTBOX = {"ALLOWED_NETWORKS": ["127.0.0.1"]}
    add(client, token="t", signing_secrets=SECRET)
    emit()
    change(client, url=receiver.url)
    api.flush()
    [request] = receiver.requests
    assert (Webhook(SECRET).verify(request.body, dict(request.headers)), request.headers.get("Authorization")) == (
        {"n": 0},
        None,
    )


@pytest.mark.parametrize("name", ["crm", " crm "])
@pytest.mark.parametrize("source", ["api", "settings"])
def test_adding_a_name_that_is_in_use_changes_nothing(client, staff, name, source):
    api.save_remote("crm", actor="ada", url="https://crm.example", token="t" if source == "api" else None)
    Remote.objects.update(source=source)
    before = list(Remote.objects.values())
    staff("add_remote")
    errors = add(client, name=name, url="https://other.example").context["adminform"].form.errors
    assert ("already exists" in errors["name"][0], list(Remote.objects.values())) == (True, before)


def test_a_name_that_is_taken_while_the_form_is_checked_is_not_overwritten(client, monkeypatch):
    api.save_remote("crm", actor="ada", url="https://crm.example", token="t")
    monkeypatch.setattr(RemoteForm, "validate_unique", lambda form: None)
    refused = client.get(add(client, url="https://other.example").url)
    assert "belongs to another remote" in refused.text
    assert (remote().url, remote().get_endpoint().token) == ("https://crm.example", "t")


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
        ("signing_secrets", "whsec_" + "A" * 28, "at least 24 bytes"),
        ("url", "https://crm.example/…", "given whole"),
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
    declare(URL="https://moved.example", TOKEN="the-token")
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


def test_rotate_says_which_secrets_will_sign(client, root, receiver):
    stored = api.save_remote("shop", actor="ada", url=receiver.url)
    for effect, said in (
        ("no signing secret yet", "with this secret, and with no other"),
        ("and the old one until", "beside the old one."),
        ("and the old ones until", "beside the old ones."),
    ):
        assert effect in act(client, REMOTES, "rotate", stored).text
        assert said in act(client, REMOTES, "rotate", stored, confirmed=1, secret=new_secret()).text


@pytest.mark.parametrize(("answer", "level"), [(200, "success"), (404, "warning"), (500, "error")])
def test_a_test_is_green_only_for_a_success(client, root, crm, answer, level):
    crm.default = answer
    api.is_enabled("crm")
    assert next(iter(act(client, REMOTES, "test", remote()).context["messages"])).level_tag == level
