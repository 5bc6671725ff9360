"""A caller's transaction locks its document's row. On SQLite it locks the whole database, and all must wait."""

import threading
from contextlib import ExitStack, contextmanager

import pytest
from django.db import transaction

from outbox.core import sql
from outbox.core.budget import Budget
from outbox.documents import api, states
from outbox.documents.jobs import JOBS
from outbox.documents.testing import Peer, Refusal
from outbox.engine import dispatcher
from outbox.models import Attempt
from outbox.testing import Receiver
from tests.documents.support import deliver, publish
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


def test_a_locked_document_is_skipped_until_it_is_free(document, paris, rome):
    other, elsewhere = paris.propose("Other"), rome.propose("Elsewhere")
    publish(document, 1), publish(other, 1), publish(elsewhere, 1)
    with ExitStack() as stack:
        with long_transaction(document):
            run = stack.enter_context(in_background(deliver))
            until(lambda: paris.updates(other) and rome.updates(elsewhere))
            assert paris.updates(document) == []
        assert run.result(30)["delivered"] == 4


def test_a_run_queues_with_busy_publishers_for_the_lock_and_serves_other_peers_meanwhile(
    document, paris, rome, monkeypatch
):
    monkeypatch.setattr(dispatcher, "LOCK_WAIT", 60)
    elsewhere = rome.propose("Elsewhere")
    publish(document, 1)
    with ExitStack() as stack:
        with long_transaction(document):
            run = stack.enter_context(in_background(deliver))
            until(lambda: sql.run("SELECT 1 FROM pg_locks WHERE NOT granted"))
            publish(elsewhere, 1)
            until(lambda: rome.updates(elsewhere), 20)
        assert run.result(30) == {"attempted": 3, "delivered": 3}


@pytest.mark.parametrize("look_up_takes", [0, 14])
def test_a_document_that_is_locked_during_a_visit_delays_no_other_and_loses_no_answer(
    document, paris, rome, clock, look_up_takes
):
    other, elsewhere = paris.propose("Other"), rome.propose("Elsewhere")
    (locked,), (free,) = publish(document, 1), publish(other, 1)
    before = len(paris.receiver.requests)
    with Gate() as gate:
        paris.receiver.script(lambda request: gate(request) and paris(request))
        with in_background(deliver):
            paris.receiver.wait_for(before + 1)
            with long_transaction(document):
                clock.shift(look_up_takes)
                gate.opened.set()
                until(lambda: fresh(free).state == "admitted", 20)
                # A lease that could not be renewed is too short for a send.
                assert paris.updates(document) == ([] if look_up_takes else [b"0"])
                # The transaction outlasts the lease.
                clock.shift(300)
                later = publish(other, 1) + publish(elsewhere, 1)
                until(lambda: all(fresh(each).state == "admitted" for each in later), 20)
    assert (fresh(locked).state, fresh(locked).attempts, fresh(document).lease) == ("admitted", 1, None)
    assert [each.outcome for each in Attempt.objects.about(locked)] == ["done"]


def test_a_run_has_five_connections_at_most_however_many_peers_hang(transactional_db, settings):
    def connections():
        ours = "datname = current_database() AND backend_type = 'client backend'"
        return sql.run(f"SELECT count(*) FROM pg_stat_activity WHERE {ours}")[0][0]

    def hang_after_the_look_up(request):
        peer = peers[request.headers["Waybill-To"]]
        return (request.path.endswith("hello") or gate(request)) and peer(request)

    peers = {name: Peer(name, "berlin") for name in (f"peer{number}" for number in range(40))}
    with Gate() as gate, Receiver(hang_after_the_look_up) as receiver:
        declared = {
            name: {"URL": receiver.url, "SIGNING_SECRETS": [peers[name].secret], "TIMEOUT": 120} for name in peers
        }
        settings.OUTBOX = {"NODE": "berlin", "REMOTES": declared}
        for name in peers:
            api.propose(name, title="Minutes")
        before = connections()
        with in_background(lambda: JOBS[0].run(Budget(120))) as run:
            until(lambda: len(receiver.requests) == 2 * len(peers), 60)
            during = connections()
            gate.opened.set()
    assert (during - before <= 5, run.result()["delivered"]) == (True, len(peers))


def test_a_peer_is_turned_away_from_a_document_that_stays_locked(document, paris, monkeypatch):
    monkeypatch.setattr(states, "LOCK_WAIT", 0.05)
    with long_transaction(document), pytest.raises(Refusal) as refused:
        paris.publish(document, b"theirs")
    assert (refused.value.code, list(api.updates(document))) == ("failed", [b"slowly"])
    assert paris.publish(document, b"theirs").state == "admitted"
