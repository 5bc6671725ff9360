"""A caller's transaction holds its document's row. On SQLite it holds the whole database, and all must wait."""

import threading
from contextlib import ExitStack, contextmanager

import pytest
from django.db import transaction

from outbox.core import sql
from outbox.documents import api, receiving
from outbox.documents.testing import Refusal
from tests.documents.support import one_pass, publish
from tests.support.helpers import Gate, fresh, in_background
from tests.support.processes import until

pytestmark = pytest.mark.only_on("postgres")


@contextmanager
def long_transaction(document):
    locked, over = threading.Event(), threading.Event()

    def hold():
        with transaction.atomic():
            api.publish(document, b"slowly")
            locked.set()
            over.wait(60)

    with in_background(hold):
        try:
            assert locked.wait(30)
            yield
        finally:
            over.set()


def test_a_locked_document_is_passed_over(document, paris):
    other = paris.propose("Other")
    publish(document, 1), publish(other, 1)
    with long_transaction(document):
        assert (one_pass()["delivered"], paris.updates(other)) == (1, [b"0"])
    assert one_pass()["delivered"] == 2


def test_a_pass_queues_with_busy_publishers_for_the_lock(document, paris, monkeypatch):
    monkeypatch.setattr(sql, "_BRIEF", "30s")
    publish(document, 1)
    with ExitStack() as stack:
        with long_transaction(document):
            passing = stack.enter_context(in_background(one_pass))
            until(lambda: passing.done() or sql.run("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert passing.result(30) == {"attempted": 1, "delivered": 1}


@pytest.mark.parametrize("look_up_takes", [0, 14])
def test_a_document_that_is_locked_during_a_visit_holds_up_no_other(document, paris, clock, look_up_takes):
    other = paris.propose("Other")
    (held,), (free,) = publish(document, 1), publish(other, 1)
    paris.gate, before = api.Later(), len(paris.receiver.requests)
    with Gate() as gate:
        paris.receiver.script(lambda request: gate(request) and paris(request))
        with in_background(one_pass):
            paris.receiver.wait_for(before + 1)
            with long_transaction(document):
                clock.shift(look_up_takes)
                gate.opened.set()
                until(lambda: fresh(free).sends, 20)
                # However long it lasts, the outcome is not lost.
                clock.shift(300)
                assert one_pass() == {}
    # A lease that could not be renewed is too short for a send.
    assert (fresh(held).sends, fresh(document).lease, fresh(document).setback) == (int(not look_up_takes), None, "")


def test_a_peer_is_turned_away_from_a_document_that_stays_locked(document, paris, monkeypatch):
    monkeypatch.setattr(receiving, "LOCK_WAIT", 0.05)
    with long_transaction(document), pytest.raises(Refusal) as refused:
        paris.publish(document, b"theirs")
    assert (refused.value.code, list(api.updates(document))) == ("failed", [b"slowly"])
    assert paris.publish(document, b"theirs").state == "admitted"
