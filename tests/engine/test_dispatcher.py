"""The dispatcher, on a kind of work of its own."""

import math
import queue
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from django.db import OperationalError, transaction
from django.dispatch import Signal
from django.utils import timezone

from outbox.core import db
from outbox.core.announcements import announce
from outbox.core.budget import Budget
from outbox.engine import dispatcher, finder
from outbox.engine.dispatcher import dispatch
from outbox.engine.lanes import Claimed, Due, Standing
from outbox.engine.results import Result
from tests.support.helpers import in_background
from tests.support.processes import until

pytestmark = pytest.mark.usefixtures("transactional_db")


class Chores:
    def __init__(self, **lanes):
        self.lanes, self.recorded = lanes, {}

    def due_lanes(self):
        return [Due(("chores", key), timezone.now(), Standing.UNKNOWN) for key, items in self.lanes.items() if items]

    def new_work(self):
        return None

    def shares_turns(self, key):
        return True

    def take_turn(self, offers):
        claimed = {}
        for offer in offers:
            self.open(offer.key[1])
            if offer.finished:
                self.record(offer.finished)
        for offer in offers:
            claimed[offer.key] = Claimed(self.lanes.pop(offer.key[1], []) if offer.places else [])
        return claimed, Counter(done=sum(len(offer.finished) for offer in offers))

    def open(self, name):
        pass

    def record(self, finished):
        transaction.on_commit(lambda: self.recorded.update((each.item, each.result.data) for each in finished))

    def start(self, item, then):
        return False

    def perform(self, item):
        return Result(data=self.do(item))

    def do(self, item):
        return db.in_transaction()


def test_work_is_performed_with_no_transaction_open():
    chores = Chores(a=[1, 2], b=[3])
    assert dispatch(chores, Budget(30)) == {"done": 3}
    assert chores.recorded == {1: False, 2: False, 3: False}


def test_after_a_long_turn_the_answers_to_its_requests_are_recorded_together(monkeypatch):
    real, skipped, answers, batches = time.monotonic, [], [], []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skipped))
    monkeypatch.setattr(dispatcher, "GATHER_AHEAD", 40)

    class Slow(Chores):
        def take_turn(self, offers):
            skipped[:] = [40]
            batches.append(sum(len(offer.finished) for offer in offers))
            return super().take_turn(offers)

        def start(self, item, then):
            answers.append(then)
            return True

    with in_background(lambda: dispatch(Slow(a=[1], b=[2], c=[3]), Budget(1000))):
        until(lambda: len(answers) == 3)
        for answer in answers:
            answer(Result())
            # Time for a turn that must not come.
            time.sleep(0.02)
    assert batches == [0, 3]


def test_a_commit_that_is_heard_while_answers_are_awaited_does_not_wait_for_the_next_look(monkeypatch):
    inbox, unanswered = queue.SimpleQueue(), []
    monkeypatch.setattr(finder, "queue", SimpleNamespace(SimpleQueue=lambda: inbox, Empty=queue.Empty))
    for module in (dispatcher, finder):
        monkeypatch.setattr(module, "LOOK_EVERY", 1000)

    class Committing(Chores):
        def start(self, item, then):
            if item == "slow":
                unanswered.append(then)
                self.lanes["b"] = ["new"]
                inbox.put(True)
            return item == "slow"

    chores = Committing(a=["slow"])
    with in_background(lambda: dispatch(chores, Budget(1000))):
        try:
            until(lambda: chores.recorded)
            assert list(chores.recorded) == ["new"]
        finally:
            unanswered.pop()(Result())


def test_a_lane_that_raises_stops_no_other():
    class Broken(Chores):
        def open(self, key):
            return super().open(key) if key == "b" else 1 / 0

        def do(self, item):
            budget.end()

    chores, budget = Broken(a=[1], b=[2]), Budget(60)
    assert dispatch(chores, budget)["errors"] >= 1
    assert list(chores.recorded) == [2]


def test_a_result_that_cannot_be_recorded_takes_no_other_with_it():
    class Poisoned(Chores):
        def record(self, finished):
            assert all(each.item != 2 for each in finished)
            super().record(finished)

    chores = Poisoned(a=[1, 2, 3])
    dispatch(chores, Budget(30))
    assert sorted(chores.recorded) == [1, 3]


def test_whatever_the_work_raises_is_its_result():
    class Raising(Chores):
        def do(self, item):
            raise item

    chores = Raising(a=[KeyError, SystemExit])
    assert dispatch(chores, Budget(30)) == {"done": 2}
    assert [type(chores.recorded[item]) for item in (KeyError, SystemExit)] == [KeyError, RuntimeError]


@pytest.mark.parametrize("fault", [OperationalError, SystemExit, KeyboardInterrupt])
def test_results_are_recorded_through_a_lost_database_a_timeout_or_ctrl_c(fault):
    faults = [fault]

    class Interrupted(Chores):
        def record(self, finished):
            if faults:
                raise faults.pop()
            super().record(finished)

    chores, raised = Interrupted(a=[1, 2]), OperationalError
    try:
        dispatch(chores, Budget(30))
    except (SystemExit, KeyboardInterrupt) as error:
        raised = type(error)
    assert (sorted(chores.recorded), raised) == ([1, 2], fault)


def test_results_are_recorded_between_slow_receivers(monkeypatch):
    monkeypatch.setattr("outbox.engine.dispatcher.LONGEST_PAUSE", 0.01)
    signal, unanswered, seen = Signal(), [], []

    class Announced(Chores):
        def start(self, item, then):
            if item == "slow":
                unanswered.append(then)
            return item == "slow"

        def record(self, finished):
            super().record(finished)
            for _ in range(200 if finished[0].item == "quick" else 0):
                announce(signal, Chores)

    def slow(**kwargs):
        if unanswered:
            unanswered.pop()(Result())
        seen.append("slow" in chores.recorded or time.sleep(0.02))

    signal.connect(slow)
    chores = Announced(a=["quick", "slow"])
    dispatch(chores, Budget(60))
    assert (len(seen), seen[-1]) == (200, True)


def test_a_failed_query_for_due_work_does_not_stop_a_run_with_work_in_flight():
    release = threading.Event()

    class Unsteady(Chores):
        looks = 0

        def due_lanes(self):
            self.looks += 1
            if self.looks == 2:
                self.lanes["b"] = ["late"]
                raise OperationalError
            return super().due_lanes()

        def do(self, item):
            return release.set() if item == "late" else release.wait(20)

    chores = Unsteady(a=["hanging"])
    dispatch(chores, Budget(60))
    assert chores.recorded == {"hanging": True, "late": None}


def test_work_that_only_a_full_look_shows_is_found_under_steady_commits(monkeypatch):
    monkeypatch.setattr("outbox.engine.listener.Listener.wait", lambda listener, seconds: not time.sleep(0.001))
    budget, hidden = Budget(60), {"a": ["hidden"]}
    budget.linger = math.inf

    class Hidden(Chores):
        def new_work(self):
            self.lanes |= hidden
            hidden.clear()
            return []

        def do(self, item):
            budget.end()

    assert dispatch(Hidden(), budget) == {"done": 1}
