import threading
from datetime import timedelta

import pytest
from django.utils import timezone

from outbox.core.budget import Budget
from outbox.engine import foreground, runs
from outbox.engine.runs import run_once
from outbox.models import Heartbeat
from tests import clocks
from tests.support.helpers import in_background
from tests.support.processes import until

clock = clocks.clock


def test_a_run_returns_its_counts_and_leaves_a_heartbeat_that_goes_stale(register, clock):
    job = register(lambda budget: {"sent": 2}, every=15)
    assert Heartbeat.objects.get().is_stale
    assert run_once(job) == {"sent": 2} == Heartbeat.objects.get().counts
    clock.shift(60)
    assert not Heartbeat.objects.get().is_stale
    clock.shift(20)
    assert Heartbeat.objects.get().is_stale


def test_runs_do_not_overlap_and_a_long_one_renews_its_lease(register):
    over = threading.Event()
    job = register(lambda budget: {"ran": over.wait(60)})
    with in_background(lambda: run_once(job)):
        first = until(lambda: Heartbeat.objects.in_flight().first())
        until(lambda: Heartbeat.objects.get().due_at > first.due_at)
        assert run_once(job) is None
        over.set()
    assert run_once(job) == {"ran": True}


def test_a_job_that_raises_is_reported_and_waits_before_its_next_run(register, clock, caplog):
    results = [{}]
    job = register(lambda budget: results.pop())
    run_once(job)
    assert run_once(job) is None
    assert ("IndexError" in Heartbeat.objects.get().last_error, caplog.records[0].event) == (True, "job.failed")
    results.append({"sent": 1})
    assert run_once(job) is None
    clock.shift(6)
    assert (run_once(job), Heartbeat.objects.get().last_error) == ({"sent": 1}, "")


def test_a_timeout_releases_the_lease(register):
    def times_out(budget):
        raise SystemExit

    with pytest.raises(SystemExit):
        run_once(register(times_out))
    assert list(Heartbeat.objects.values_list("lease", "last_error")) == [(None, "The run was cut off.")]


def test_a_run_hands_over_while_it_waits_but_only_one_at_a_time(register):
    answers, successors = [], []

    def run(budget):
        answers.append(budget.hand_over())
        if len(answers) == 1:
            run_once(job)
            answers.append("closed")
        return {}

    job = register(run)
    run_once(job, lambda: successors.append(Heartbeat.objects.get().is_free))
    run_once(job)
    assert (answers, successors) == ([True, False, "closed", True], [True])
    assert Heartbeat.objects.get().closing_until is None


def test_a_run_that_has_lost_its_lease_stops_and_leaves_the_new_one_alone(register):
    def run(budget):
        Heartbeat.objects.update(lease="another", due_at=timezone.now() + timedelta(hours=1))
        return {"stopped": until(lambda: budget.spent)}

    assert run_once(register(run, budget=600)) == {"stopped": True}
    assert Heartbeat.objects.get().lease == "another"


def test_a_run_that_hangs_past_its_budget_is_handed_over(register, monkeypatch):
    monkeypatch.setattr(runs, "OVERDUE", 0)
    monkeypatch.setattr(runs, "RENEW_EVERY", 0.05)
    job = register(lambda budget: {"free": until(lambda: Heartbeat.objects.get().is_free)}, budget=0)
    assert run_once(job) == {"free": True}


def test_in_the_foreground_a_job_that_raises_stops_no_other(register):
    register(lambda budget: 1 / 0, name="broken")
    register(lambda budget: {"sent": 1})
    assert foreground.run_all(Budget(5)) == {"errors": 1, "sent": 1}


def test_a_clock_that_is_set_back_does_not_block_a_job(register, clock):
    job = register(lambda budget: {"ran": 1})
    run_once(job)
    clock.shift(-3600)
    assert run_once(job) == {"ran": 1}
