"""Passes, presence and the backoff."""

import json
import socket
import threading

import pytest
from django.db import transaction

from outbox import api as outbox
from outbox.documents import api, delivering, protocol, visits
from outbox.documents.http import HttpTransport
from outbox.documents.jobs import JOBS
from outbox.documents.models import Document, Envelope
from outbox.documents.transport import Receipt
from outbox.engine.runs import run_once
from outbox.models import Attempt
from outbox.testing import Response
from outbox.transport import signing
from tests.documents.support import asked, events, one_pass, publish, seen, skip_to, wait_of
from tests.support.helpers import Gate, fresh, in_background, race, seconds_until
from tests.support.processes import until


def test_one_look_up_serves_a_peers_whole_backlog(paris, rome):
    for peer in ("paris", "paris", "paris", "rome"):
        publish(api.propose(peer, title="Minutes"), 20)
    assert one_pass() == {"attempted": 84, "delivered": 84}
    assert [len(asked(peer, protocol.Hello)) for peer in (paris, rome)] == [1, 1]
    assert (Attempt.objects.count(), Attempt.objects.values("correlation_id").distinct().count()) == (84, 1)


def test_a_pass_shares_a_hundred_fairly_and_the_next_is_due_at_once(paris):
    large, other, small = documents = [paris.propose(title) for title in "abc"]
    with transaction.atomic():
        for document, count in zip(documents, (70, 70, 4), strict=True):
            publish(document, count)
    assert one_pass() == {"attempted": 100, "delivered": 100}
    assert [len(paris.updates(each)) for each in (large, other, small)] == [48, 48, 4]
    assert (JOBS[0].is_due(), JOBS[0].owed(), JOBS[0].every) == (True, 44, 5)
    assert (one_pass()["delivered"], JOBS[0].is_due()) == (44, False)


def test_more_documents_than_a_pass_holds_take_turns(paris, monkeypatch, clock):
    monkeypatch.setattr(delivering, "PASS_SIZE", 2)
    documents = [paris.propose(title) for title in "abcd"]
    for document in documents:
        publish(document, 3)
    clock.shift(1)
    one_pass(), one_pass()
    assert [len(paris.updates(each)) for each in documents] == [1, 1, 1, 1]


def test_envelopes_share_a_request_up_to_a_size(document, paris):
    for size in (10, 10, protocol.MAX_UPDATE_BYTES, 200_000, 200_000, 10):
        api.publish(document, bytes(size))
    assert one_pass()["delivered"] == 6
    assert [len(parcel.envelopes) for parcel in asked(paris, protocol.Parcel)] == [2, 1, 1, 2]
    assert {each.reply for each in Attempt.objects.all()} == {'{"answer": "admitted"}'}


def test_the_peer_may_answer_any_envelope_of_a_parcel_whose_reply_was_lost(document, paris):
    _, second = publish(document, 2)
    paris.gate = api.Later()
    paris.receiver.script(paris, lambda request: paris(request) and Response(None))
    assert one_pass() == {"attempted": 1, "failed": 1}
    paris.decide(second, api.Admit())
    assert fresh(second).state == "admitted"


def test_a_line_that_is_too_slow_for_a_parcel_gets_its_envelopes_one_by_one(document, paris, clock):
    first, _, _ = publish(document, 3)
    paris.receiver.default = lambda request: 504 if len(request.json().get("envelopes", [])) > 1 else paris(request)
    assert one_pass() == {"attempted": 1, "failed": 1}
    skip_to(clock, first)
    assert one_pass() == {"attempted": 3, "delivered": 3}


def test_two_passes_never_hold_one_document(document, paris):
    publish(document, 1)
    with Gate() as gate:
        paris.gate = lambda update: gate(None) and api.Admit()
        with in_background(one_pass):
            until(lambda: seen(paris))
            publish(document, 20)
            assert one_pass() == {}
            gate.opened.set()
    assert sum(counts.get("delivered", 0) for counts in race(one_pass, one_pass, one_pass)) == 20
    assert [each.position for each in seen(paris)] == list(range(1, 22))


def test_a_hanging_peer_holds_up_no_other(document, paris, rome, monkeypatch):
    monkeypatch.setattr(delivering, "GRACE", 0.05)
    second, third = paris.propose("Second"), rome.propose("Third")
    with Gate() as gate:
        paris.receiver.default = gate
        publish(document, 1)
        handed_over = threading.Event()
        with in_background(lambda: run_once(JOBS[0], handed_over.set)):
            assert handed_over.wait(30)
            # This pass hangs too, and cannot hand over while the first is closing.
            publish(second, 1)
            before = len(paris.receiver.requests)
            with in_background(lambda: run_once(JOBS[0])):
                paris.receiver.wait_for(before + 1)
                publish(third, 1)
                until(lambda: rome.updates(third))
                gate.opened.set()


def cases(paris, monkeypatch, declare, settings):
    def unresolvable():
        def fail(*args, **kwargs):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

        monkeypatch.setattr(socket, "getaddrinfo", fail)
        declare("paris", TIMEOUT=14)

    return {
        "refused": paris.receiver.stop,
        "proxy": lambda: paris.receiver.script(502),
        "hangs up": lambda: paris.receiver.script(Response(None)),
        "unresolvable": unresolvable,
        "other node": lambda: paris.receiver.script(Response(404, body={"error": "wrong_node"})),
        "other server": lambda: paris.receiver.script(Response(200, body=b"<html>")),
        "wrong secret": lambda: declare("paris", SIGNING_SECRETS=[signing.new_secret()]),
        "broken": lambda: paris.receiver.script(500),
        "withdrawn": lambda: setattr(settings, "OUTBOX", {"NODE": "berlin"}),
        "no secret": lambda: declare("paris", SIGNING_SECRETS=[]),
    }


@pytest.mark.parametrize(
    ("case", "setback", "event", "wait"),
    [
        *((case, "away", "peer_away", 1) for case in ("refused", "proxy", "hangs up")),
        *((case, "unknown", "peer_unknown", 1) for case in ("unresolvable", "other node", "other server")),
        *((case, "lookup_failed", "lookup_failed", 1) for case in ("wrong secret", "broken")),
        *((case, "no_peer", "no_peer", 600) for case in ("withdrawn", "no secret")),
    ],
)
def test_the_four_cases_stay_apart(document, paris, monkeypatch, declare, settings, caplog, case, setback, event, wait):
    caplog.set_level("INFO", "waybill")
    first, second = publish(document, 2)
    cases(paris, monkeypatch, declare, settings)[case]()
    assert one_pass() == {"attempted": 2, "deferred": 2}
    assert (fresh(document).setback, wait_of(first), fresh(document).due_at) == (setback, wait, fresh(first).due_at)
    assert [(each.sends, each.attempts) for each in map(fresh, (first, second))] == [(0, 0), (0, 0)]
    (record,) = caplog.records
    assert (record.event, record.fields["document"]) == (f"documents.{event}", document.pk)
    assert record.fields["correlation_id"] == Attempt.objects.about(first).get(outcome="wait").correlation_id
    assert (seen(paris), Document.objects.needing_attention().exists()) == ([], setback == "no_peer")


def test_a_peer_that_is_away_for_a_week_stalls_nothing(document, paris, clock, caplog):
    caplog.set_level("INFO", "waybill")
    first, _ = publish(document, 2)
    paris.receiver.stop()
    waits = []
    for day in range(14):
        one_pass()
        waits.append(wait_of(first))
        api.publish(document, b"%d" % day)
        skip_to(clock, first)
        clock.shift(86_400 * (day >= 7))
    assert (waits, events(caplog)) == ([1, 5, 30, 120] + [600] * 10, ["documents.peer_away"])
    assert (fresh(document).state, fresh(first).sends, Document.objects.needing_attention().count()) == ("active", 0, 0)

    paris.receiver.start().script(paris, Response(None))
    assert (one_pass(), wait_of(first)) == ({"attempted": 1, "failed": 1}, 1)
    skip_to(clock, first)
    assert one_pass() == {"attempted": 16, "delivered": 16}
    assert (paris.updates(document), fresh(document).setback) == (list(api.updates(document)), "")


def test_a_document_with_no_peer_starves_no_other(document, paris, rome, settings):
    other = rome.propose("Other")
    with transaction.atomic():
        publish(document, 150)
        publish(other, 60)
    settings.OUTBOX = settings.OUTBOX | {"REMOTES": {"rome": settings.OUTBOX["REMOTES"]["rome"]}}
    assert one_pass() == {"attempted": 100, "deferred": 50, "delivered": 50}
    api.publish(document, b"more")
    assert (one_pass(), one_pass()) == ({"attempted": 10, "delivered": 10}, {})


def back_off_to_the_cap(clock, envelope):
    for _ in range(4):
        one_pass()
        skip_to(clock, envelope)
    one_pass()
    assert wait_of(envelope) == 600


def test_hearing_from_a_peer_makes_its_backlog_due_and_no_other(document, paris, rome, clock):
    (envelope,) = publish(document, 1)
    proposed, elsewhere = api.propose("paris", title="New"), api.propose("rome", title="Elsewhere")
    paris.receiver.stop(), rome.receiver.stop()
    back_off_to_the_cap(clock, envelope)
    paris.receiver.start()
    paris.send(protocol.Hello())
    assert one_pass() == {"attempted": 2, "delivered": 2}
    assert (fresh(proposed).state, seconds_until(fresh(elsewhere).due_at) > 60) == ("active", True)


def test_finding_a_peer_back_makes_its_backlog_due(document, paris, clock):
    (envelope,) = publish(document, 1)
    paris.receiver.stop()
    back_off_to_the_cap(clock, envelope)
    paris.receiver.start()
    api.propose("paris", title="New")
    one_pass(), one_pass()
    assert fresh(envelope).state == "admitted"


def test_a_talkative_peer_cannot_make_a_failing_document_spin(document, paris, clock):
    (envelope,) = publish(document, 1)
    paris.receiver.default = 500
    back_off_to_the_cap(clock, envelope)
    assert (list(Document.objects.needing_attention()), list(Envelope.objects.needing_attention())) == (
        [document],
        [envelope],
    )
    tries = 0
    for _ in range(10):
        paris.send(protocol.Hello())
        tries += one_pass().get("attempted", 0)
    assert (tries, seconds_until(fresh(envelope).due_at) <= 60) == (1, True)


class Faulty(HttpTransport):
    broken = None

    def deliver(self, parcel):
        if any(each.update == self.broken for each in parcel.envelopes):
            raise RuntimeError("private")
        return super().deliver(parcel)


def test_an_exception_fails_that_envelope_alone_and_holds_its_successors(document, paris, settings, monkeypatch, clock):
    settings.OUTBOX = settings.OUTBOX | {"DOCUMENTS_TRANSPORT": f"{__name__}.Faulty"}
    monkeypatch.setattr(Faulty, "broken", b"2")
    other = paris.propose("Other")
    envelopes, _ = publish(document, 5), publish(other, 2)
    assert one_pass() == {"attempted": 5, "delivered": 4, "failed": 1}
    assert [(each.state, each.attempts, each.sends) for each in map(fresh, envelopes[1:4])] == [
        ("admitted", 1, 1),
        ("pending", 1, 0),
        ("pending", 1, 0),
    ]
    for wait in (1, 5, 30, 120, 600, 600):
        assert (wait_of(envelopes[2]), fresh(envelopes[2]).last_error) == (wait, "A fault of ours: RuntimeError")
        skip_to(clock, envelopes[2])
        assert one_pass() == {"attempted": 1, "failed": 1}
    api.publish(document, b"behind")
    assert (one_pass(), fresh(document).state, fresh(document).setback) == ({}, "active", "send_failed")
    Faulty.broken = None
    assert (api.retry(document, actor="ada"), one_pass()["delivered"]) == (True, 4)
    assert paris.updates(document) == list(api.updates(document))


class Pigeon:
    """A transport that is not HTTP."""

    def __init__(self, peer, node):
        pass

    def look_up(self):
        return Receipt()

    def deliver(self, parcel):
        """It carries one envelope at a time."""
        return Receipt(answers=[api.Admit()])

    send_frame = deliver


def test_another_transport_needs_three_methods(paris, settings, declare):
    settings.OUTBOX = settings.OUTBOX | {"DOCUMENTS_TRANSPORT": f"{__name__}.Pigeon"}
    declare("loft", URL="file:///loft")
    publish(api.propose("loft", title="Minutes"), 2)
    assert one_pass() == {"attempted": 3, "delivered": 3}


def test_a_reply_that_is_lost_is_no_send_and_the_repeat_gets_the_stored_answer(document, paris, clock):
    (envelope,) = publish(document, 1)
    paris.receiver.script(paris, lambda request: paris(request) and Response(None))
    assert (one_pass(), fresh(envelope).sends) == ({"attempted": 1, "failed": 1}, 0)
    skip_to(clock, envelope)
    assert (one_pass()["delivered"], fresh(envelope).sends, paris.updates(document)) == (1, 1, [b"0"])


def test_a_forged_reply_is_never_an_answer(document, paris, clock):
    replies, admitted = [], {"answers": [{"answer": "admitted"}]}

    def signed(request, fields, secret):
        body = json.dumps(fields).encode()
        return Response(
            body=body, headers=signing.webhook_headers("re_" + request.headers["webhook-id"], body, [secret])
        )

    def keep(request):
        replies.append(paris(request))
        return replies[-1]

    publish(document, 1)
    paris.receiver.script(paris, keep)
    one_pass()
    envelope = api.publish(document, b"second")
    for forgery in [
        Response(body=admitted),
        Response(409, body={"error": "closed"}),
        replies[0],
        lambda request: signed(request, admitted, signing.new_secret()),
        lambda request: Response(body=json.dumps(admitted).encode(), headers=signed(request, {}, paris.secret).headers),
        lambda request: Response(body=request.body, headers={k: v for k, v in request.headers.items() if "hook" in k}),
        # These are the peer's own, and say nothing that we can use.
        lambda request: signed(request, {"answers": [{"answer": "maybe"}]}, paris.secret),
        lambda request: signed(request, {"answers": []}, paris.secret),
        lambda request: signed(request, {"answers": admitted["answers"] * 2}, paris.secret),
        lambda request: signed(request, [], paris.secret),
    ]:
        paris.receiver.script(paris, forgery)
        assert one_pass() == {"attempted": 1, "failed": 1}
        assert (fresh(envelope).state, fresh(envelope).sends, fresh(document).state) == ("pending", 0, "active")
        skip_to(clock, envelope)
    wordy = {"answers": [{"answer": "rejected", "reason": "a\0" * 300}]}
    paris.receiver.script(paris, lambda request: signed(request, wordy, paris.secret))
    assert (one_pass()["rejected"], fresh(envelope).reason) == (1, ("a " * 100).strip())


def test_a_paused_peer_is_sent_nothing_until_it_is_resumed(document, paris):
    outbox.set_mode("paris", "paused", actor="ada")
    publish(document, 1)
    assert (delivering.next_due(), one_pass(), paris.publish(document, b"theirs").state) == (None, {}, "admitted")
    outbox.set_mode("paris", "active", actor="ada")
    assert one_pass()["delivered"] == 1


def test_a_slow_visit_renews_its_lease_and_leaves_the_rest_to_the_next_pass(document, paris, clock, monkeypatch):
    held = []

    def slowly(update):
        clock.shift(14)
        return api.Admit()

    def note(self, update):
        held.append(seconds_until(fresh(document).due_at) > 15)
        return deliver(self, update)

    deliver, paris.gate = HttpTransport.deliver, slowly
    monkeypatch.setattr(HttpTransport, "deliver", note)
    monkeypatch.setattr(visits, "PARCEL_BYTES", 1)
    publish(document, 3)
    assert (one_pass()["delivered"], held) == (3, [True] * 3)

    monkeypatch.setattr(visits, "SENDING", 0.5)
    paris.gate = lambda update: threading.Event().wait(0.5) or api.Admit()
    _, second = publish(document, 2)
    one_pass()
    assert (fresh(second).attempts, JOBS[0].is_due()) == (0, True)


def test_a_pass_that_has_lost_its_lease_changes_nothing(document, paris, clock):
    first, second = publish(document, 2)
    with Gate() as gate:
        paris.receiver.script(paris, lambda request: gate(request) and 502)
        before = len(paris.receiver.requests)
        with in_background(one_pass) as late:
            paris.receiver.wait_for(before + 2)
            skip_to(clock, document)
            assert (one_pass(), wait_of(first)) == ({}, 1)
            assert "worker died" in fresh(document).last_error
            skip_to(clock, first)
            paris.gate = api.Later()
            assert one_pass() == {"attempted": 2, "sent": 2}
            gate.opened.set()
    assert (late.result(), fresh(first).line, fresh(second).attempts) == ({}, "awaiting", 2)
