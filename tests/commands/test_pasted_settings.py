"""Every app reaches the same address, with the same secret, however they were pasted."""

import pytest

from capabilities import api as capabilities
from capabilities.proofs import new_secret_key
from outbox import api, testing
from outbox.contrib import pete
from outbox.documents import api as documents
from outbox.files.api import drive


def messages():
    api.emit("pete", "hook", {})
    api.push_snapshot("pete", "/state", {})
    pete.push_roster(pete.Roster(snapshot_at=1893456000, adventurers=[]))


APPS = {
    "messages": (messages, {}, {"/hook", "/state", "/api/ingest/roster"}),
    "escrow": (dict, {"ESCROW": {"REMOTES": [" pete\n"], "PENDING_PATH": "pending\n"}}, {"/pending"}),
    "capabilities": (
        lambda: capabilities.enable("git-trust", "0.1", actor="ada"),
        {
            "CAPABILITIES": {
                "REGISTRY": "pete\n",
                "REGISTRY_DID": "did:web:a\n",
                "SIGNING_KEY": new_secret_key() + "\r\n",
            }
        },
        {"/trust-tasks"},
    ),
    "documents": (lambda: documents.propose("pete", title="Minutes"), {}, {"/v1/hello", "/v1/compare"}),
}


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize(("typed", "prefix"), [("", ""), ("/", ""), ("/v1/x", "/v1/x"), ("/v1/x/\r\n", "/v1/x")])
@pytest.mark.parametrize("app", APPS)
def test_a_url_may_have_a_prefix_or_a_last_slash(transactional_db, receiver, settings, app, typed, prefix):
    act, its_settings, paths = APPS[app]
    remote = {"URL": f" {receiver.url}{typed}", "TOKEN": "\ufefft0k\r\n", "SIGNING_SECRETS": "whsec_AAAA\n"}
    settings.OUTBOX = {"REMOTES": {"pete": remote}, "NODE": "berlin\n"}
    for name, value in its_settings.items():
        setattr(settings, name, value)
    receiver.default = 200 if app == "messages" else 401
    act()
    testing.drain()
    reached = {request.path for request in receiver.requests}
    assert reached == {prefix + path for path in paths}
    assert {request.headers["Authorization"] for request in receiver.requests} == {"Bearer t0k"}


@pytest.mark.parametrize("end", ["", "/", "/\r\n"])
def test_a_drive_and_its_staging_folder_may_too(transactional_db, settings, tmp_path, end):
    (folder := tmp_path / "my drive").mkdir()
    settings.OUTBOX = {"REMOTES": {"cloud": {"URL": folder.as_uri() + end}}, "STAGING_DIR": f"{tmp_path}/staging{end}"}
    drive("cloud").write("a", b"1")
    testing.drain()
    assert ((folder / "a").read_bytes(), (tmp_path / "staging").is_dir()) == (b"1", True)
