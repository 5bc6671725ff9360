import pytest
from django.core import serializers
from django.core.management import call_command
from django.db import NotSupportedError
from django.db.models import ProtectedError
from standardwebhooks import Webhook

from outbox import api
from outbox.models import AuditEntry, Message, Remote
from outbox.remotes import vault
from outbox.remotes.lookup import copy_declared
from outbox.transport.signing import new_secret
from tests.support.helpers import emit, emit_numbers, fresh, remote

pytestmark = pytest.mark.usefixtures("transactional_db")


def everything_stored():
    return serializers.serialize("json", [*Remote.objects.all(), *AuditEntry.objects.all()])


def test_a_declared_remotes_secrets_never_reach_the_database(crm, declare):
    secret = new_secret()
    declare(TOKEN="the-token", SIGNING_SECRETS=secret, TIMEOUT="7")
    call_command("migrate", verbosity=0)
    assert (remote().url, remote().timeout, remote().sealed_secrets) == (crm.url, 7, "")
    assert "the-token" not in everything_stored() + repr(remote().config) + repr(remote().get_endpoint())
    assert secret[6:] not in everything_stored()
    with pytest.raises(api.InvalidRemote, match="change it there"):
        api.save_remote("crm", actor="ada", timeout=1)


def test_stored_secrets_are_encrypted_and_used(receiver):
    api.save_remote("crm", actor="ada", url=receiver.url, token="the-token")
    emit()
    api.flush()
    assert receiver.requests[0].headers["Authorization"] == "Bearer the-token"
    assert "the-token" not in everything_stored()


def test_the_stored_form_of_secrets_keeps_opening():
    sealed = (
        "v1:gAAAAABrLmlciQ_yspk6b6GqzZSTX7U5rg1fuUb3nMCysbDz8gfEfPA0Y9_otmgTJzA"
        "3OmwcP-cCi1hmfOokF0YdXB3zqffVKTiYBwqKifAvAXB-dlV6BCA="
    )
    assert vault.unseal(sealed) == {"token": "the-token"}


def test_secrets_survive_a_rotation_of_the_secret_key(receiver, settings):
    api.save_remote("crm", actor="ada", url=receiver.url, token="the-token")
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new", [settings.SECRET_KEY]
    assert remote().get_endpoint().token == "the-token"
    call_command("migrate", verbosity=0)
    settings.SECRET_KEY_FALLBACKS = []
    assert remote().get_endpoint().token == "the-token"


def test_a_lost_key_keeps_the_backlog_says_why_and_destroys_nothing(receiver, settings):
    api.save_remote("crm", actor="ada", url=receiver.url, token="the-token", retry_attempts=1)
    old, settings.SECRET_KEY = settings.SECRET_KEY, "new"
    emit_numbers(3)
    assert api.flush() == {"deferred": 3}
    assert "SECRET_KEY_FALLBACKS" in remote().last_error
    call_command("migrate", verbosity=0)
    api.save_remote("crm", actor="ada", timeout=3)
    settings.SECRET_KEY_FALLBACKS = [old]
    assert api.flush() == {"delivered": 3}
    assert receiver.requests[0].headers["Authorization"] == "Bearer the-token"


def test_fixing_the_url_and_the_token_fixes_the_backlog(receiver):
    receiver.default = lambda request: 200 if request.headers["Authorization"] == "Bearer right" else 401
    api.save_remote("crm", actor="ada", url=receiver.url + "/old", token="wrong")
    emit_numbers(5)
    api.flush()
    api.save_remote("crm", actor="ada", url=receiver.url + "/new", token="right")
    assert api.flush() == {"delivered": 5}
    assert {request.path for request in receiver.requests[-5:]} == {"/new/hook"}


def test_a_paused_remote_queues_and_sends_nothing(crm):
    api.set_mode("crm", "paused", actor="ada")
    message = emit()
    assert (api.is_enabled("crm"), api.flush(), api.push_snapshot("crm", "/", {})) == (True, {}, False)
    assert (fresh(message).attempts, crm.requests) == (0, [])
    api.set_mode("crm", "active", actor="ada")
    assert api.flush() == {"delivered": 1}


def test_a_remote_that_is_off_queues_nothing_and_keeps_what_it_had(crm):
    message = emit()
    api.set_mode("crm", "off", actor="ada")
    assert (emit(), emit_numbers(2), api.is_enabled("crm")) == (None, [], False)
    assert (api.flush(), api.push_snapshot("crm", "/", {}), crm.requests) == ({}, False, [])
    assert list(Message.objects.owed()) == [message]


@pytest.mark.parametrize("name", ["nobody", "", "a\0b", None])
def test_an_unknown_remote_is_an_error_at_the_call(name):
    for call in (api.emit, api.push_snapshot):
        with pytest.raises(api.UnknownRemote, match="no remote named"):
            call(name, "/", {})
    assert not api.is_enabled(name)


def test_a_remote_for_files_takes_no_messages(declare):
    declare(URL="s3://bucket/prefix")
    with pytest.raises(api.InvalidMessage, match="not http"):
        emit()


def test_a_remote_withdrawn_from_settings_keeps_its_backlog_and_is_sent_nothing(crm, settings):
    emit()
    settings.OUTBOX = {}
    assert (api.flush(), crm.requests) == ({}, [])
    with pytest.raises(api.UnknownRemote):
        emit()
    api.save_remote("crm", actor="ada", url=crm.url)
    assert api.flush() == {"delivered": 1}


def test_a_guarded_name_is_checked_at_the_address_that_is_connected_to(receiver, settings):
    settings.OUTBOX = {"ALLOWED_NETWORKS": ["127.0.0.0/8"]}
    api.save_remote("crm", actor="ada", url=receiver.url.replace("127.0.0.1", "localhost"), guarded=True)
    emit()
    assert api.flush() == {"delivered": 1}
    settings.OUTBOX = {}
    message = emit()
    assert api.flush() == {"deferred": 1}
    assert "is not a public address" in fresh(message).last_error
    assert len(receiver.requests) == 1


def test_changes_are_audited_once_and_the_log_is_append_only(crm):
    assert [api.set_mode("crm", "paused", actor="ada", reason=" upgrade ") for _ in range(2)] == [True, False]
    entry = AuditEntry.objects.about(remote()).get()
    assert (entry.actor, entry.action, entry.reason, entry.detail) == ("ada", "paused", "upgrade", {"was": "active"})
    for change in (entry.save, entry.delete, AuditEntry.objects.all().delete, AuditEntry.objects.update):
        with pytest.raises(NotSupportedError):
            change()


@pytest.mark.parametrize("actor", [None, " ", 7])
def test_a_change_by_nobody_is_refused_and_not_made(crm, actor):
    with pytest.raises(api.InvalidArgument, match="a user or a name"):
        api.set_mode("crm", "paused", actor=actor)
    with pytest.raises(api.InvalidArgument):
        api.check_remote("crm", actor=actor)
    assert (remote().mode, AuditEntry.objects.count(), list(crm.requests)) == ("active", 0, [])


def test_a_remotes_retry_may_be_none(crm, declare):
    declare("crm", URL=crm.url, RETRY=None)
    assert api.is_enabled("crm")


def test_deleting_a_remote_cannot_take_its_messages_along(crm):
    emit()
    with pytest.raises(ProtectedError):
        remote().delete()


def test_a_new_signing_secret_must_be_long_but_stored_and_declared_ones_go_on(receiver, declare):
    short, shortest_allowed = "whsec_" + "A" * 31, "whsec_" + "A" * 32
    declare("fixed", URL=receiver.url, SIGNING_SECRETS=[short])
    api.save_remote("crm", actor="ada", url=receiver.url)
    with pytest.raises(api.InvalidRemote, match="at least 24 bytes"):
        api.save_remote("crm", actor="ada", signing_secrets=[short])
    with pytest.raises(api.InvalidRemote, match="at least 24 bytes"):
        api.rotate_secret("crm", short, actor="ada")
    Remote.objects.filter(name="crm").update(sealed_secrets=vault.seal({"signing_secrets": [short]}))
    api.save_remote("crm", actor="ada", token="t")
    api.rotate_secret("crm", shortest_allowed, actor="ada")
    emit(), emit(remote="fixed"), api.flush()
    assert [Webhook(short).verify(each.body, dict(each.headers)) for each in receiver.requests] == [{"n": 0}] * 2


def test_declared_remotes_are_copied_in_a_fixed_number_of_queries(db, declare, django_assert_max_num_queries):
    for number in range(20):
        declare(f"r{number}", URL=f"https://r{number}.example")
    # Two of these are BEGIN and COMMIT.
    with django_assert_max_num_queries(4):
        copy_declared()
    with django_assert_max_num_queries(1):
        copy_declared()
    api.set_mode("r3", "paused", actor="ada")
    declare("r3", RATE_LIMIT=5), declare("r4", URL="https://moved.example")
    with django_assert_max_num_queries(4):
        copy_declared()
    assert (remote("r3").rate_limit, remote("r3").mode, remote("r4").url) == (5, "paused", "https://moved.example")


def test_a_stored_remotes_endpoint_is_made_once_for_each_change(db):
    api.save_remote("crm", actor="ada", url="https://crm.example/v1", token="old")
    assert (remote().get_endpoint() is remote().get_endpoint(), remote().config is remote().config) == (True, True)
    api.save_remote("crm", actor="ada", token="new", concurrency=3)
    assert (remote().get_endpoint().token, remote().config.concurrency) == ("new", 3)
