"""A remote keeps its backlog, its keys and its history under another name."""

import pytest
from django.core.management import CommandError, call_command

from outbox import api
from outbox.models import AuditEntry, Message, Remote
from outbox.testing import drain
from tests.support.helpers import command, emit, numbers, race, remote
from tests.support.pages import act

pytestmark = pytest.mark.usefixtures("transactional_db")


@pytest.fixture
def only(settings, receiver):
    """Declare these remotes and no others, at one URL."""

    def declare(*names, **values):
        settings.OUTBOX = {"REMOTES": {name: {"URL": f"{receiver.url}/v1", "TOKEN": "t", **values} for name in names}}

    return declare


def names():
    return sorted(Remote.objects.values_list("name", flat=True))


@pytest.mark.parametrize("noticed_by", ["migrate", "emit"])
def test_a_rename_in_settings_keeps_the_keys_and_the_backlog(only, receiver, noticed_by):
    only("crm")
    sent = emit(0, key="paid")
    api.flush()
    emit(1)
    only("sales")
    if noticed_by == "migrate":
        call_command("migrate", verbosity=0)
    assert emit(0, key="paid", remote="sales") == sent
    api.flush()
    assert (numbers(receiver), names()) == ([0, 1], ["sales"])
    assert AuditEntry.objects.get(action="renamed").detail == {"was": "crm"}


def test_it_is_recognised_after_a_change_of_token_and_of_secret_key(only, settings):
    only("crm")
    first = emit(key="paid")
    only("crm", TOKEN="newer")
    drain()
    only("sales", TOKEN="newer")
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new", [settings.SECRET_KEY]
    assert emit(key="paid", remote="sales") == first


def test_two_processes_that_notice_a_rename_at_once_agree(only):
    only("crm")
    first = emit(key="paid")
    only("sales")
    assert race(*[lambda: emit(key="paid", remote="sales")] * 4) == [first] * 4


@pytest.mark.parametrize(
    ("before", "after", "values"),
    [
        (["crm"], ["sales"], {"TOKEN": "another-account"}),
        (["crm"], ["crm", "sales"], {}),
        (["crm"], ["sales", "billing"], {}),
        (["crm", "other"], ["sales"], {}),
    ],
)
def test_another_account_or_an_unclear_rename_takes_no_history(only, before, after, values):
    only(*before)
    call_command("migrate", verbosity=0)
    only(*after, **values)
    call_command("migrate", verbosity=0)
    assert names() == sorted({*before, *after})


def test_the_command_finishes_a_rename_that_was_not_recognised(only, receiver):
    only("crm")
    emit()
    with pytest.raises(CommandError, match="rename it there first"):
        command("outbox", "remote", "rename", "crm", "sales")
    only("sales", TOKEN="newer")
    assert api.push_snapshot("sales", "/state", {})
    assert command("outbox", "remote", "rename", "crm", "sales") == "crm is now named sales.\n"
    assert (api.flush(), names()) == ({"delivered": 1}, ["sales"])
    assert receiver.requests[-1].headers["Authorization"] == "Bearer newer"


def test_a_name_that_has_a_history_of_its_own_is_refused(only, receiver):
    only("sales")
    emit(remote="sales")
    api.save_remote("crm", actor="ada", url=receiver.url), api.save_remote("unused", actor="ada", url=receiver.url)
    for name, cause in (
        ("sales", "another remote"),
        ("unused", "another remote"),
        ("crm", "differ"),
        ("a b", "letters"),
    ):
        with pytest.raises(api.InvalidRemote, match=cause):
            api.rename_remote("crm", name, actor="ada")
    assert names() == ["crm", "sales", "unused"]


def test_a_stored_remote_cannot_take_a_declared_name_even_an_unused_one(only, receiver):
    only("bank")
    api.save_remote("crm", actor="ada", url=receiver.url)
    with pytest.raises(api.InvalidRemote, match="declared in the settings"):
        api.rename_remote("crm", "bank", actor="ada")


def test_the_history_follows_the_url_when_its_old_name_goes_to_a_new_remote(only, settings, receiver):
    only("crm")
    emit()
    remotes = {"crm": {"URL": f"{receiver.url}/new"}, "legacy": settings.OUTBOX["REMOTES"]["crm"]}
    settings.OUTBOX = {"REMOTES": remotes}
    call_command("migrate", verbosity=0)
    api.flush()
    assert (Message.objects.get().remote.name, receiver.requests[0].path, names()) == ("legacy", "/v1/hook", [*remotes])


def test_staff_rename_a_stored_remote(client, root, receiver):
    api.save_remote("crm", actor="ada", url=receiver.url, token="t")
    emit()
    done = act(client, "/office/outbox/remote/", "rename", remote(), confirmed=1, name=" sales ")
    assert "crm is now named sales." in done.text
    assert (api.flush(), Message.objects.get().remote.name) == ({"delivered": 1}, "sales")
    with pytest.raises(api.UnknownRemote):
        emit()
