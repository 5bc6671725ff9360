"""An action on many rows runs as a job, and every action says what it did and what it left alone."""

import html
import uuid

import pytest
from django.db import OperationalError
from django.test import Client
from django.utils import timezone

from outbox import api
from outbox.admin import actions as admin_actions
from outbox.core import bulk, jobs
from outbox.core.budget import Budget
from outbox.engine import bulk_actions
from outbox.models import AuditEntry, BulkAction, BulkBatch, Message, Remote
from outbox.models.heartbeat import Cluster
from outbox.monitoring import retention
from tests.admin.samples import ANSWERS, pages
from tests.admin.test_dumps import move
from tests.admin.test_lists import park_all
from tests.admin.test_walk import keys, list_url, undone
from tests.support.helpers import emit, emit_numbers, fresh, race
from tests.support.pages import act, confirm, just_before_the_change, page, row_url, said

MESSAGES, ACTIONS = "/office/outbox/message/", "/office/outbox/bulkaction/"


@pytest.fixture
def parked(crm, monkeypatch):
    """Seven parked messages, which count as many and make four batches."""
    monkeypatch.setattr(admin_actions, "MAX_AT_ONCE", 3)
    monkeypatch.setattr(bulk, "BATCH", 2)
    rows = [emit(key=f"m{number}") for number in range(7)]
    park_all()
    return rows


def start(client, rows, action="discard", **values):
    act(client, MESSAGES, action, rows[0], select_across=1, confirmed=1, reason="Stale", **values)
    return BulkAction.objects.latest("pk")


def run(batches=None):
    class Batches(Budget):
        turns = iter(range(batches or 1000))
        spent = property(lambda self: next(self.turns, None) is None)

    jobs.registry[bulk_actions.JOB].run(Batches(0))


def shown(client, action):
    return html.unescape(page(client, row_url(action)))


def discarded():
    return Message.objects.filter(state="discarded").count()


def test_the_job_changes_the_confirmed_rows_as_the_user_and_says_what_it_left(client, staff, parked):
    member = staff("view_message", "discard_message")
    action, late = start(client, parked), emit()
    assert (discarded(), jobs.registry[bulk_actions.JOB].is_due()) == (0, True)
    assert "No cluster is running" in shown(client, action)
    Cluster(id=uuid.uuid4(), name="waybill", host="web-1", pid=7).beat()
    run(1)
    text = shown(client, action)
    assert ("Still to do: 5 messages." in text, 'http-equiv="refresh"' in text, "No cluster" in text) == (1, 1, 0)
    api.discard(parked[3], actor="grace", reason="Mine")
    Message.objects.filter(pk=parked[6].pk).delete()
    run()
    text = shown(client, action)
    assert "Done: 5 messages." in text
    assert "Left alone: 1 message (m3). grace got there first: discarded. State now: Discarded." in text
    assert f"Left alone: 1 message (#{parked[6].pk}). Deleted meanwhile." in text
    assert ("Done in part" in text, 'http-equiv="refresh"' in text, 'value="stop"' in text) == (1, 0, 0)
    assert (list(Message.objects.owed()), BulkBatch.objects.count()) == ([late], 0)
    assert not jobs.registry[bulk_actions.JOB].is_due()
    mine = AuditEntry.objects.filter(action="discarded", actor=member.email, actor_id=member.pk, reason="Stale")
    assert (mine.count(), mine.filter(part_of=0).count()) == (5, 1)


@pytest.mark.parametrize("death", [SystemExit, OperationalError])
def test_a_batch_that_is_cut_off_is_neither_lost_nor_repeated(client, root, parked, monkeypatch, death):
    def die(*args):
        raise death

    action = start(client, parked, "retry")
    run(1)
    with monkeypatch.context() as patch, pytest.raises(death):  # noqa: PT012
        patch.setattr(bulk_actions, "_record", die)
        run()
    assert (fresh(action).changed, Message.objects.needing_attention().count()) == (2, 5)
    race(run, run)
    assert (fresh(action).state, fresh(action).changed) == ("done", 7)
    retried = AuditEntry.objects.filter(action="retried").values_list("subject_id", flat=True)
    assert sorted(retried) == [each.pk for each in parked]


def test_it_is_stopped_by_its_owner_or_by_anyone_who_may_take_the_action(client, staff, parked):
    owner, own = staff("view_message", "discard_message"), Client()
    own.force_login(owner)
    first, second = start(client, parked), start(client, parked)
    run(1)
    staff("view_message")
    assert client.get(row_url(first)).status_code == 403
    staff("view_bulkaction")
    assert 'value="stop"' not in shown(client, first)
    assert "you lack the permission" in act(client, ACTIONS, "stop", first).text
    colleague = staff("view_bulkaction", "discard_message")
    act(client, ACTIONS, "stop", first), act(own, ACTIONS, "stop", second)
    run()
    text = shown(own, first)
    assert (f"{colleague.email} stopped it." in text, "Not reached, and left as before: 5 messages." in text) == (1, 1)
    assert (discarded(), fresh(second).state, BulkBatch.objects.count()) == (2, "stopped", 0)
    assert "had already ended" in act(own, ACTIONS, "stop", first).text


@pytest.mark.parametrize("loss", ["permission", "staff", "name"])
def test_it_stops_once_its_user_may_no_longer_act(client, staff, parked, loss):
    member = staff("view_message", "discard_message")
    action = start(client, parked)
    run(1)
    if loss == "permission":
        member.user_permissions.clear()
    else:
        vars(member).update({"is_staff": False} if loss == "staff" else {"email": "other@example.com"})
        member.save()
    run()
    assert (discarded(), fresh(action).state, "has lost the permission" in fresh(action).ending) == (2, "stopped", True)


def test_an_action_that_breaks_says_so_and_holds_up_no_other(client, root, parked):
    broken, sound = start(client, parked), start(client, parked, "reschedule", not_before="2099-01-01T00:00")
    BulkAction.objects.filter(pk=broken.pk).update(function="outbox.gone")
    run()
    assert "Internal error (ImportError)" in shown(client, broken)
    assert (fresh(sound).changed, {each.due_at.year for each in Message.objects.all()}) == (7, {2099})


def test_a_replay_skips_what_someone_else_has_replayed_while_it_waited(client, root, parked):
    Message.objects.update(state="delivered", finished_at=timezone.now())
    action = start(client, parked, "replay")
    api.replay(parked[0], actor="grace"), api.flush()
    run()
    assert "1 message (m0). grace got there first: replayed. State now: Delivered." in shown(client, action)
    assert fresh(action).changed == 6


def test_retention_deletes_only_actions_that_ended_long_ago(client, root, parked, clock):
    ended, waiting = start(client, parked), start(client, parked)
    bulk_actions.stop(ended, actor="ada")
    clock.shift(400 * 86_400)
    retention.prune()
    assert (BulkAction.objects.get(), waiting.batches.count()) == (waiting, 4)


def test_it_goes_on_after_a_dump_is_loaded_and_takes_no_new_row_for_a_deleted_one(client, root, parked, tmp_path):
    action = start(client, parked)
    run(1)
    Message.objects.filter(pk=parked[-1].pk).delete()
    move(tmp_path / "dump.json")
    new = emit()
    run()
    assert (fresh(action).changed, list(Message.objects.owed())) == (6, [new])


@pytest.mark.parametrize("when", ["before the question", "before the click", "just before the change"])
def test_an_action_that_lost_to_a_colleague_is_not_green_and_names_them(client, root, crm, monkeypatch, when):
    def discard():
        api.discard(message, actor="grace", reason="Mine")

    message = emit(key="m")
    if when == "before the question":
        discard()
    answer = act(client, MESSAGES, "retry", message)
    if when != "before the question":
        discard() if when == "before the click" else just_before_the_change(monkeypatch, discard)
        answer = confirm(client, answer)
    first, second = (text for level, text in said(answer) if level == "warning")
    assert (first.startswith("Nothing was done"), "success" in dict(said(answer))) == (True, False)
    assert ("1 message (m)" in second, "grace" in second, "discarded" in second) == (True, True, True)


def test_an_action_on_one_row_says_that_it_has_been_deleted(client, root, receiver):
    remote = api.save_remote("spare", actor="ada", url=receiver.url)
    asked = act(client, "/office/outbox/remote/", "rename", remote)
    Remote.objects.filter(pk=remote.pk).delete()
    text = confirm(client, asked, name="other").text
    assert ("Deleted meanwhile" in text, "Choose exactly one" in text) == (True, False)


def test_a_small_action_names_what_it_changed_and_is_no_job(client, root, crm):
    rows = emit_numbers(2)
    answer = act(client, MESSAGES, "discard", *rows, confirmed=1, reason="Stale")
    assert ("success", f"2 messages were discarded. ({rows[0].key}, {rows[1].key})") in said(answer)
    assert not BulkAction.objects.exists()


@pytest.mark.thorough
def test_every_app_s_actions_do_as_a_job_what_they_do_at_once(client, samples, member_of, monkeypatch):

    def entries(page, action, limit):
        monkeypatch.setattr(admin_actions, "MAX_ONE_BY_ONE", limit)
        with undone():
            rows = page.model._base_manager.filter(pk__in=keys(page))
            act(client, list_url(page), action, *rows, confirmed=1, **ANSWERS)
            run()
            mine = AuditEntry.objects.filter(actor_id=member.pk).exclude(action="started")
            return sorted(mine.values_list("subject_type", "subject_id", "action")), BulkAction.objects.count()

    member = member_of("administrator")
    BulkBatch.objects.all().delete(), BulkAction.objects.all().delete()
    apps = set()
    for each in pages():
        for action in each.actions or ():
            as_job, started = entries(each, action, 0)
            if started:
                apps.add(each.opts.app_label)
                assert as_job == entries(each, action, 100)[0] != [], (each, action)
    assert apps == {"outbox", "escrow", "outbox_files", "outbox_documents", "outbox_webhooks"}
