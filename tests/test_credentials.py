"""A remote's headers, OAuth2 client, certificates and handler: how they are given, checked, stored and hidden."""

import io
import json
import ssl

import pytest
from django.core import checks
from django.core.management import CommandError
from django.utils.crypto import salted_hmac
from django.views.debug import SafeExceptionReporterFilter

from outbox import api
from outbox.files.api import drive
from outbox.models import AuditEntry, Remote
from outbox.remotes.config import hide_from_error_reports
from outbox.remotes.lookup import get_remote
from outbox.testing import Response, _takes_part, receiving
from outbox.transport.endpoint import OAuth2
from tests.admin.test_remote_form import DEFAULTS, add
from tests.support.certificates import certificate_and_key
from tests.support.helpers import command, emit, remote
from tests.support.pages import row_url

pytestmark = pytest.mark.usefixtures("transactional_db")

URL = "https://crm.example"
CERT, KEY = certificate_and_key()
OTHER_CERT, OTHER_KEY = certificate_and_key()
CLIENT = {"TOKEN_URL": "https://id.example/token", "CLIENT_ID": "shop", "CLIENT_SECRET": "the-secret", "SCOPE": "a b"}
ALL = {
    "headers": {"X-Api-Key": "the-key"},
    "oauth2": CLIENT,
    "client_cert": CERT,
    "client_key": KEY,
    "ca_bundle": OTHER_CERT,
}
TYPED = ALL | {"headers": "X-Api-Key: the-key\r\n"} | {f"oauth2_{key.lower()}": value for key, value in CLIENT.items()}
del TYPED["oauth2"]
OAUTH2 = OAuth2(token_url="https://id.example/token", client_id="shop", client_secret="the-secret", scope="a b")
WHOLE = ((("X-Api-Key", "the-key"),), OAUTH2, CERT, KEY, OTHER_CERT)
NONE = ((), None, "", "", "")


def handle(message):
    return None


async def handle_later(message):
    return None


def credentials(name="crm"):
    endpoint = get_remote(name).get_endpoint()
    return tuple(getattr(endpoint, field) for field in ALL)


def leaks(*things):
    return [secret for secret in ("the-key", "the-secret", KEY.split()[3]) if secret in repr(things)]


def problems():
    return " ".join(problem.msg for problem in checks.run_checks(tags=["outbox"]))


def test_declared_and_stored_credentials_give_one_endpoint_and_are_hidden(declare, settings):
    declare("declared", URL=URL, **{name.upper(): value for name, value in ALL.items()} | {"CLIENT_CERT": CERT + KEY})
    api.save_remote("crm", actor="ada", url=URL, **ALL)
    hide_from_error_reports()
    endpoints = {get_remote(name).get_endpoint() for name in ("crm", "declared")}
    assert (credentials(), len(endpoints), problems()) == (WHOLE, 1, "")
    rows = [list(model.objects.values()) for model in (Remote, AuditEntry)]
    report = SafeExceptionReporterFilter().cleanse_setting("OUTBOX", settings.OUTBOX)
    assert leaks(rows, endpoints, remote("declared").config, report) == []


def test_saving_keeps_what_is_not_given_and_clears_what_is_empty():
    api.save_remote("crm", actor="ada", url=URL, **ALL)
    api.save_remote("crm", actor="ada", **ALL)
    assert AuditEntry.objects.count() == 1
    api.rotate_secret("crm", actor="ada")
    assert credentials() == WHOLE
    api.save_remote("crm", actor="ada", headers={}, oauth2=None, client_cert="", ca_bundle=None)
    assert credentials() == NONE


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"headers": {"X": "the-key\r\nY: z"}}, "headers must have only printable ASCII"),
        ({"headers": "the-key"}, "'Name: value'"),
        ({"headers": {"webhook-id": "the-key"}}, "identify and sign"),
        ({"headers": {"Authorization": "the-key"}, "token": "t"}, "cannot include Authorization"),
        ({"headers": {"X": "y"}, "url": "file:///drive"}, r"needs an http\(s\) URL"),
        ({"oauth2": CLIENT, "token": "t"}, "give only one"),
        ({"oauth2": CLIENT | {"CLIENT_ID": ""}}, "CLIENT_ID is required"),
        ({"oauth2": CLIENT | {"TOKEN_URL": "file:///token"}}, "TOKEN_URL must start with https"),
        ({"oauth2": CLIENT | {"SCOPES": "a"}}, "unknown key 'SCOPES'"),
        ({"oauth2": "the-secret"}, "must be a dict"),
        ({"oauth2": CLIENT | {"TOKEN_URL": "http://127.0.0.1/token"}, "guarded": True}, "oauth2 cannot be used"),
        ({"client_cert": CERT}, "client_key is required"),
        ({"client_key": KEY}, "needs a client certificate"),
        ({"client_cert": OTHER_CERT, "client_key": KEY}, "does not match"),
        ({"client_cert": KEY, "client_key": CERT}, "holds no PEM certificate"),
        ({"client_cert": CERT, "client_key": certificate_and_key(b"open")[1]}, "passphrase"),
        ({"client_cert": CERT, "client_key": KEY[:40] + KEY[60:]}, "damaged"),
        ({"client_cert": CERT, "client_key": KEY.split()[3]}, "neither PEM text nor a file"),
        ({"ca_bundle": CERT + OTHER_CERT[:200]}, "cut short"),
        ({"ca_bundle": ssl.PEM_cert_to_DER_cert(CERT)}, "convert a DER"),
        ({"ca_bundle": "."}, "regular file"),
        ({"handler": "os.getcwd"}, "can be set only in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_credentials_are_refused_by_their_cause_and_never_quoted(given, cause):
    with pytest.raises(api.InvalidRemote, match=cause) as raised:
        api.save_remote("crm", actor="ada", **{"url": URL} | given)
    assert (leaks(str(raised.value)), Remote.objects.count()) == ([], 0)


def test_pem_is_read_as_people_save_and_paste_it(tmp_path):
    both, file = f"Bag Attributes: é\n{KEY}\n{CERT}", tmp_path / "client.pem"
    for encoding in ("utf-8-sig", "utf-16", "latin-1"):
        file.write_bytes(both.replace("\n", "\r\n").encode(encoding))
        api.save_remote(encoding, actor="ada", url=URL, client_cert=file)
    file.unlink()
    for name, text in enumerate((both.replace("\n", "\\n"), both.replace("\n", " "), both.encode())):
        api.save_remote(str(name), actor="ada", url=URL, client_cert=text)
    assert {credentials(row.name)[2:4] for row in Remote.objects.all()} == {(CERT, KEY)}


def test_a_declared_file_is_read_again_only_when_it_is_renewed(declare, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    declare(URL=URL, CLIENT_CERT=cert, CLIENT_KEY=str(key))
    assert emit()
    assert "['CLIENT_CERT'] is neither PEM text nor a file that can be read: No such file" in problems()
    cert.write_text(CERT), key.write_text(KEY)
    assert remote().get_endpoint() is remote().get_endpoint()
    cert.write_text(f"Renewed\n{OTHER_CERT}")
    with pytest.raises(api.UnusableRemote, match="does not match"):
        credentials()
    key.write_text(f"Renewed\n{OTHER_KEY}")
    assert (credentials()[2:4], problems()) == ((OTHER_CERT, OTHER_KEY), "")


def test_a_fingerprint_is_as_it_was_unless_there_are_new_credentials(declare):
    declare(URL=URL, TOKEN="t")
    declare("other", URL=URL, TOKEN="t", HEADERS={"X-Account": "2"})
    before = salted_hmac("waybill remote", f'["{URL}", "", "t", "", []]', algorithm="sha256").hexdigest()
    assert get_remote("crm").fingerprint == before != get_remote("other").fingerprint


def test_echoed_credentials_are_redacted(crm, declare):
    declare(HEADERS={"X-Api-Key": "Key the-key", "X-Version": "2", "Accept": "application/json"})
    crm.script(Response(400, body=b"the-key, 2, application/json"))
    emit()
    api.flush()
    assert remote().attempts.get().reply == "[secret], 2, application/json"
    declare(OAUTH2=CLIENT)
    assert remote().get_endpoint().redact("the-secret c2hvcDp0aGUtc2VjcmV0") == "[secret] [secret]"


def change(client, **data):
    return client.post(row_url(remote()), DEFAULTS | {"url": remote().whole_url()} | data)


def test_the_admin_takes_them_and_never_shows_them(client, root):
    refused = add(client, **TYPED, timeout="0")
    assert add(client, **TYPED).status_code == change(client, timeout=5).status_code == 302
    page = client.get(row_url(remote())).content.decode()
    assert (credentials(), leaks(page, refused.content)) == (WHOLE, [])
    assert "headers (X-Api-Key), an OAuth2 client at https://id.example/…, a client certificate, a CA bundle" in page
    moved = change(client, oauth2_token_url="https://other.example", oauth2_client_id="shop")
    assert "CLIENT_SECRET is required" in moved.content.decode()
    change(client, **{f"remove_{name}": "on" for name in ("headers", "oauth2", "client_cert", "ca_bundle")})
    assert credentials() == NONE


def test_the_admin_reads_no_file(client, root, tmp_path):
    (tmp_path / "ca.pem").write_text(CERT)
    assert "CA bundle must be PEM text" in add(client, ca_bundle=str(tmp_path / "ca.pem")).content.decode()


def test_they_do_not_follow_a_remote_to_another_origin(client, root):
    add(client, **TYPED)
    assert change(client, url="https://other.example").status_code == 302
    assert credentials() == NONE


def test_a_token_url_from_the_admin_stays_guarded():
    api.save_remote("crm", actor="ada", url=URL)
    api.save_remote("crm", actor="ada", oauth2=CLIENT, guarded=True)
    assert remote().get_endpoint().guard == ()
    api.save_remote("crm", actor="ada", url=f"{URL}/v2")
    assert remote().get_endpoint().guard == ()
    api.save_remote("crm", actor="ada", url=f"{URL}/v3", oauth2=CLIENT)
    assert remote().get_endpoint().guard is None


def test_the_command_takes_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (("cert", CERT), ("key", KEY), ("client", json.dumps(CLIENT, indent=2)), ("empty", "")):
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"X-Api-Key: the-key\r\n")))
    files = ["--client-cert", "cert", "--client-key", "key", "--ca-bundle", OTHER_CERT, "--oauth2", "@client"]
    command("outbox", "remote", "add", "crm", URL, "--header", "-", *files)
    assert credentials() == WHOLE
    with pytest.raises(CommandError, match="--ca-bundle is empty"):
        command("outbox", "remote", "set", "crm", "--ca-bundle", "@empty")
    command("outbox", "remote", "set", "crm", "--header=", "--oauth2=", "--client-cert=", "--ca-bundle=")
    assert credentials() == NONE


def test_the_test_helpers_never_ask_a_real_server_for_a_token(crm, declare):
    declare(OAUTH2=CLIENT)
    assert not _takes_part(get_remote("crm"))
    with receiving("crm"):
        assert (credentials(), _takes_part(remote())) == (NONE, True)


def test_a_handler_takes_messages_and_nothing_else(declare, client, root):
    declare("mail", HANDLER=f"{__name__}.handle")
    messages = [emit(1, remote="mail"), emit(2, remote="mail"), *api.emit_many("mail", [{"path": "", "payload": 3}])]
    assert [message.json() for message in messages] == [{"n": 1}, {"n": 2}, 3]
    endpoint = remote("mail").get_endpoint()
    assert (endpoint.url, endpoint.handler, problems()) == ("", f"{__name__}.handle", "")
    assert api.check_remote("mail", actor="ada").ok
    for refused in (
        lambda: api.push_snapshot("mail", "/", 1),
        lambda: api.send_test("mail", actor="ada"),
        lambda: drive("mail"),
    ):
        with pytest.raises(api.OutboxError, match="has a HANDLER and no URL"):
            refused()
    page = client.get(row_url(remote("mail")))
    assert (endpoint.handler in page.content.decode(), list(page.context["buttons"])) == (True, ["pause", "test"])
    assert endpoint.handler in command("outbox", "remote", "list")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"HANDLER": handle}, "must be the dotted path"),
        ({"HANDLER": f"{__name__}.missing"}, "['HANDLER'] cannot be imported"),
        ({"HANDLER": f"{__name__}.URL"}, "takes one argument"),
        ({"HANDLER": f"{__name__}.problems"}, "takes one argument"),
        ({"HANDLER": f"{__name__}.handle_later"}, "must not be async"),
        ({"HANDLER": f"{__name__}.handle", "URL": URL}, "['URL'] cannot be used together with a HANDLER"),
    ],
)
def test_the_system_check_reports_a_bad_handler(declare, values, cause):
    declare("mail", **values)
    assert cause in problems()
