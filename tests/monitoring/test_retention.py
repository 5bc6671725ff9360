import dataclasses
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import transaction

from escrow.models import Crossing, Entry, Order, Transfer
from escrow.testing import assert_reconciles, practising
from outbox import api
from outbox.core import jobs
from outbox.core.budget import Budget
from outbox.engine.runs import run_once
from outbox.messages.actions import send_again
from outbox.models import Alert, Attempt, AuditEntry, Heartbeat, Message
from outbox.monitoring import panels, retention
from tests.monitoring.troubles import drain, park, trouble_escrow
from tests.support.helpers import emit, emit_numbers, fresh, in_background


@pytest.fixture
def old(crm, clock, monkeypatch):
    """Twelve messages that were delivered 31 days ago, and batches of five."""
    monkeypatch.setattr(retention, "BATCH", 5)
    monkeypatch.setattr(retention, "CHOSEN", 10)
    messages = emit_numbers(12)
    api.flush()
    clock.shift(timedelta(days=31))
    return messages


def test_the_job_stops_when_its_budget_is_spent_and_is_due_again_until_it_has_finished(old):
    class UntilSomeAreTrimmed(Budget):
        @property
        def spent(self):
            return Message.objects.filter(body=None).exists()

    job = jobs.registry[retention.PRUNE]
    hurried = dataclasses.replace(job, run=lambda budget: job.run(UntilSomeAreTrimmed(0)))
    assert (job.is_due(), run_once(hurried), job.is_due()) == (False, {"payloads": 5, "unfinished": 1}, True)
    assert (run_once(job), job.is_due()) == ({"payloads": 7, "attempts": 12}, False)
    assert run_once(job) == {}


def test_a_key_is_a_repeat_long_after_its_payload_has_gone(crm, clock, settings):
    settings.OUTBOX |= {"RETENTION_DAYS": 2, "KEY_RETENTION_DAYS": 10}
    first = emit(key="k")
    drain()
    for days, counts in ((1, {}), (2, {"payloads": 1, "attempts": 1}), (6, {})):
        clock.shift(timedelta(days=days))
        assert (retention.prune(), emit(key="k").pk) == (counts, first.pk)
    clock.shift(timedelta(days=2))
    assert (retention.prune(), emit(key="k").state) == ({"messages": 1}, "pending")


def test_owed_work_its_history_money_the_audit_log_and_open_alerts_stay(crm, clock):
    def kept():
        owed = [row for panel in panels.registry.values() if panel.owed for row in panel.owed()]
        tables = (Crossing, Order, Transfer, Entry, AuditEntry)
        history = [[*Attempt.objects.about(row)] for row in owed]
        return owed, history, [[*model.objects.all()] for model in tables], [*Alert.objects.open()]

    [parked] = park(crm)
    with practising("casino") as casino:
        casino.offer("cashout", "@ada:example.com", 5)
        drain()
    trouble_escrow()
    api.set_mode("crm", "paused", actor="ada")
    before = kept()
    clock.shift(timedelta(days=4000))
    assert retention.prune() == {"payloads": 1, "attempts": 2}
    assert (kept(), bytes(fresh(parked).body)) == (before, b'{"n":0}')
    assert_reconciles()


def test_cleared_alerts_go(crm, clock):
    [parked] = park(crm)
    drain()
    api.discard(parked, actor="ada", reason="Stale")
    for seconds in (0, 61):
        clock.shift(seconds)
        drain()
    clock.shift(timedelta(days=31))
    assert retention.prune()["alerts"] == 1


def test_a_row_that_is_owed_again_after_it_was_chosen_is_left(old, monkeypatch):
    def revive_the_rest(seconds):
        for message in Message.objects.filter(body__isnull=False):
            send_again(message, b"again")

    monkeypatch.setattr(retention, "time", SimpleNamespace(monotonic=time.monotonic, sleep=revive_the_rest))
    assert retention.prune() == {"payloads": 5, "attempts": 5}


@pytest.mark.only_on("postgres")
def test_a_locked_row_is_skipped(old):
    with transaction.atomic():
        Message.objects.select_for_update().get(pk=old[0].pk)
        with in_background(retention.prune) as pruning:
            assert pruning.result(30)["payloads"] == 11


def test_one_apps_fault_fails_the_job_and_stops_no_other_trimming(old, monkeypatch):
    broken = panels.Panel(name="post", title="Post", model=Message, owed=None, trim=lambda trimmer: 1 / 0)
    monkeypatch.setattr(panels, "registry", {"post": broken} | panels.registry)
    assert run_once(jobs.registry[retention.PRUNE]) is None
    assert "ZeroDivisionError" in Heartbeat.objects.get(job=retention.PRUNE).last_error
    assert (Attempt.objects.count(), Message.objects.filter(body=None).count()) == (0, 12)


def test_a_row_in_trouble_keeps_its_history_though_it_is_not_the_row_that_is_owed(crm, clock, monkeypatch):
    park(crm)
    indirect = dataclasses.replace(panels.registry["messages"], owed=None, also_tried=[Message])
    monkeypatch.setitem(panels.registry, "messages", indirect)
    clock.shift(timedelta(days=31))
    assert (retention.prune(), Attempt.objects.count()) == ({}, 1)
