"""The path and the query of a remote's URL are often its credential."""

import io
import logging

import pytest
from django.core import serializers
from django.core.management import call_command

from outbox import api
from outbox.models import Attempt, AuditEntry, Remote
from outbox.testing import Response, drain
from outbox.transport import urls
from tests.admin.samples import our_models, pages
from tests.admin.test_walk import addresses, text_of
from tests.support.helpers import command, emit, remote
from tests.support.pages import page, row_url

pytestmark = pytest.mark.usefixtures("transactional_db")

PATH, QUERY = "/services/T0/B0/pathsecret123", "api-version=1&sig=query%2Fsecret456"
SECRETS = ("pathsecret123", "secret456")


def leaks(text):
    return [secret for secret in SECRETS if secret in text]


@pytest.fixture(params=["declared", "stored"])
def hook(request, receiver, declare):
    url = f"{receiver.url}{PATH}?{QUERY}"
    if request.param == "declared":
        declare(URL=url)
    else:
        api.save_remote("crm", actor="ada", url=url)
    return receiver


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("", f"{PATH}?{QUERY}"),
        ("/a", f"{PATH}/a?{QUERY}"),
        ("/a?b=1", f"{PATH}/a?{QUERY}&b=1"),
        ("?b", f"{PATH}?{QUERY}&b"),
    ],
)
def test_the_query_is_sent_with_every_path(hook, path, sent):
    emit(path=path), api.flush()
    assert hook.requests[0].path == sent


def test_a_query_on_a_bare_host_is_kept_whole():
    assert urls.join(urls.clean_url("https://crm.example?next=/"), "") == "https://crm.example/?next=/"


@pytest.mark.thorough
def test_nothing_that_is_stored_logged_or_shown_contains_them(hook, client, staff, caplog, clock):
    caplog.set_level(logging.INFO)
    hook.default = lambda request: Response(410, body=f"Cannot POST {request.path}; unknown key pathsecret123".encode())
    emit(), api.push_snapshot("crm", "/stock", {}), api.check_remote("crm", actor="ada")
    for _ in range(2):
        drain(housekeeping=True)
        clock.shift(120)
    assert Attempt.objects.latest("pk").url == f"{hook.url}/…/hook"
    stored = serializers.serialize("json", [row for model in our_models() for row in model._base_manager.all()])
    printed = command("outbox", "remote", "list") + repr(remote().config) + repr(remote().get_endpoint())
    assert (leaks(stored), leaks(caplog.text), leaks(printed)) == ([], [], [])
    assert "Cannot POST [secret]/hook?[secret]" in stored
    staff(
        *(
            f"view_{each.opts.model_name}"
            for each in pages()
            if each.opts.app_label == "outbox" and "view" in each.opts.default_permissions
        )
    )
    shown = "".join(text_of(client.get(url)) for each in pages() for url in addresses(each))
    assert (f"{hook.url}/…" in shown, leaks(shown)) == (True, [])


def test_only_whoever_may_edit_the_remote_sees_them(client, staff, receiver):
    api.save_remote("crm", actor="ada", url=f"{receiver.url}{PATH}?{QUERY}")
    message = emit(path="/a?sig=secret456")
    api.flush()
    views = ("view_remote", "view_message", "view_attempt", "view_payload")
    staff(*views, "add_remote")
    lists = ("/office/outbox/message/", "/office/outbox/message/export.csv")
    assert [leaks(text_of(client.get(url))) for url in (row_url(remote()), row_url(message), *lists)] == [[]] * 4
    staff(*views, "change_remote")
    assert [leaks(page(client, row_url(row))) for row in (remote(), message)] == [list(SECRETS), ["secret456"]]


def test_a_change_of_the_path_alone_is_made_and_audited(receiver):
    api.save_remote("crm", actor="ada", url=receiver.url + "/old")
    for _ in range(2):
        api.save_remote("crm", actor="ada", url=receiver.url + PATH)
    emit(path=""), api.flush()
    assert (receiver.requests[0].path, AuditEntry.objects.get(action="changed").detail["url"]) == (
        PATH,
        f"{receiver.url}/…",
    )


def test_under_another_key_nothing_is_sent_to_the_bare_origin_and_nothing_is_lost(receiver, settings):
    api.save_remote("crm", actor="ada", url=receiver.url + PATH, token="t")
    old, settings.SECRET_KEY = settings.SECRET_KEY, "new"
    api.save_remote("crm", actor="ada", token="u", signing_secrets=None)
    emit(path="")
    assert (api.flush(), receiver.requests) == ({"deferred": 1}, [])
    settings.SECRET_KEY_FALLBACKS = [old]
    call_command("migrate", verbosity=0)
    settings.SECRET_KEY_FALLBACKS = []
    api.retry(remote().messages.all(), actor="ada"), api.flush()
    assert receiver.requests[0].path == PATH


def test_a_withdrawn_remote_is_not_taken_over_without_its_path(receiver, declare, settings):
    declare(URL=receiver.url + PATH)
    emit()
    settings.OUTBOX = {}
    with pytest.raises(api.InvalidRemote, match="must be given whole"):
        api.save_remote("crm", actor="ada", timeout=5)
    assert Remote.objects.get().is_withdrawn


def test_the_command_reads_a_url_from_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"https://crm.example{PATH}\r\n".encode())))
    command("outbox", "remote", "add", "crm", "-")
    assert remote().whole_url() == f"https://crm.example{PATH}"


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_djangos_error_reports_do_not_list_a_declared_url(project):
    project.configure({"crm": {"URL": f"https://crm.example{PATH}?{QUERY}"}})
    report = project.run("""
        from django.views.debug import ExceptionReporter
        reporter = ExceptionReporter(None, ValueError, ValueError(), None, is_email=True)
        print(json.dumps(reporter.get_traceback_text() + reporter.get_traceback_html()))
    """)
    assert ("REMOTES" in report, leaks(report)) == (True, [])
