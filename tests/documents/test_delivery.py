"""Visits, outages and the backoff."""

import json
import socket

import pytest
from django.db import OperationalError, transaction

from outbox import api as outbox
from outbox.core.budget import Budget
from outbox.documents import api, kinds, protocol, sessions, visits
from outbox.documents.http import HttpTransport
from outbox.documents.jobs import JOBS
from outbox.documents.models import Document, Envelope
from outbox.documents.transport import Receipt
from outbox.engine.judging import LOST
from outbox.models import Attempt
from outbox.testing import Response
from outbox.transport import signing
from outbox.transport.reply import Cause, Reply
from tests.documents.support import asked, deliver, events, publish, seen, skip_to, wait_of
from tests.support.helpers import Gate, fresh, in_background, race, seconds_until
from tests.support.processes import until


def test_one_look_up_serves_a_peers_whole_backlog(paris, rome):
    for peer in ("paris", "paris", "paris", "rome"):
        publish(api.propose(peer, title="Minutes"), 20)
    assert deliver() == {"attempted": 84, "delivered": 84}
    assert [len(asked(peer, protocol.Hello)) for peer in (paris, rome)] == [1, 1]
    assert (Attempt.objects.count(), Attempt.objects.values("correlation_id").distinct().count()) == (84, 1)


def test_a_visit_shares_a_hundred_rows_equally_and_the_next_follows_at_once(paris):
    documents = [paris.propose(title) for title in "abc"]
    with transaction.atomic():
        for document, count in zip(documents, (70, 70, 4), strict=True):
            publish(document, count)
    assert (JOBS[0].is_due(), JOBS[0].owed(), JOBS[0].every) == (True, 144, 5)
    assert (deliver(), JOBS[0].is_due()) == ({"attempted": 144, "delivered": 144}, False)
    assert [len(parcel.envelopes) for parcel in asked(paris, protocol.Parcel)] == [33, 33, 4, 37, 37]


def test_more_documents_than_fit_in_a_visit_take_turns(paris, monkeypatch, clock):
    monkeypatch.setattr(kinds, "VISIT_SIZE", 2)
    documents = [paris.propose(title) for title in "abcd"]
    for document in documents:
        publish(document, 3)
    paris.gate = lambda update: clock.shift(1) or api.Admit()
    deliver()
    assert [parcel.document for parcel in asked(paris, protocol.Parcel)] == [each.uid for each in documents] * 3


def test_envelopes_share_a_request_up_to_a_size(document, paris):
    for size in (10, 10, protocol.MAX_UPDATE_BYTES, 200_000, 200_000, 10):
        api.publish(document, bytes(size))
    assert deliver()["delivered"] == 6
    assert [len(parcel.envelopes) for parcel in asked(paris, protocol.Parcel)] == [2, 1, 1, 2]
    assert {each.reply for each in Attempt.objects.all()} == {'{"answer": "admitted"}'}


def test_the_peer_may_answer_any_envelope_of_a_parcel_whose_reply_was_lost(document, paris):
    _, second = publish(document, 2)
    paris.gate = api.Later()
    paris.receiver.script(paris, lambda request: paris(request) and Response(None))
    assert deliver() == {"attempted": 1, "failed": 1}
    paris.decide(second, api.Admit())
    assert fresh(second).state == "admitted"


def test_a_network_that_is_too_slow_for_a_parcel_gets_its_envelopes_one_by_one(document, paris, clock):
    first, _, _ = publish(document, 3)
    paris.receiver.default = lambda request: 504 if len(request.json().get("envelopes", [])) > 1 else paris(request)
    assert deliver() == {"attempted": 1, "failed": 1}
    skip_to(clock, first)
    assert deliver() == {"attempted": 3, "delivered": 3}


def test_two_runs_never_lease_one_document(document, paris):
    publish(document, 1)
    with Gate() as gate:
        paris.gate = lambda update: gate(None) and api.Admit()
        with in_background(deliver):
            until(lambda: seen(paris))
            publish(document, 20)
            assert deliver() == {}
            gate.opened.set()
    publish(document, 20)
    assert sum(counts.get("delivered", 0) for counts in race(deliver, deliver, deliver)) == 20
    assert [each.position for each in seen(paris)] == list(range(1, 42))


def test_a_hanging_peer_delays_no_other(document, paris, rome):
    other, before = rome.propose("Other"), len(paris.receiver.requests)
    publish(document, 1)
    with Gate() as gate:
        paris.receiver.default = gate
        with in_background(deliver):
            paris.receiver.wait_for(before + 1)
            publish(other, 1)
            until(lambda: rome.updates(other))
            gate.opened.set()


def cases(paris, monkeypatch, declare):
    def unresolvable():
        def fail(*args, **kwargs):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

        monkeypatch.setattr(socket, "getaddrinfo", fail)
        declare("paris", TIMEOUT=14)

    return {
        "refused": paris.receiver.stop,
        "proxy": lambda: paris.receiver.script(502),
        "cloudflare": lambda: paris.receiver.script(521),
        "hangs up": lambda: paris.receiver.script(Response(None)),
        "unresolvable": unresolvable,
        "other node": lambda: paris.receiver.script(Response(404, body={"error": "wrong_node"})),
        "other server": lambda: paris.receiver.script(Response(200, body=b"<html>")),
        "wrong secret": lambda: declare("paris", SIGNING_SECRETS=[signing.new_secret()]),
        "broken": lambda: paris.receiver.script(500),
        "no secret": lambda: declare("paris", SIGNING_SECRETS=[]),
    }


@pytest.mark.parametrize(
    ("case", "setback", "event"),
    [
        *((case, "away", "peer_away") for case in ("refused", "proxy", "cloudflare", "hangs up")),
        *((case, "unknown", "peer_unknown") for case in ("unresolvable", "other node", "other server")),
        *((case, "lookup_failed", "lookup_failed") for case in ("wrong secret", "broken")),
        ("no secret", "no_peer", "no_peer"),
    ],
)
def test_the_four_cases_stay_apart(document, paris, monkeypatch, declare, caplog, case, setback, event):
    caplog.set_level("INFO", "waybill")
    first, second = publish(document, 2)
    cases(paris, monkeypatch, declare)[case]()
    assert deliver() == {"attempted": 2, "deferred": 2}
    assert (fresh(document).setback, wait_of(first)) == (setback, 1)
    assert [(each.sends, each.attempts) for each in map(fresh, (first, second))] == [(0, 0), (0, 0)]
    (record,) = caplog.records
    assert (record.event, record.fields["document"]) == (f"documents.{event}", document.pk)
    assert record.fields["correlation_id"] == Attempt.objects.about(first).get().correlation_id
    assert (seen(paris), Document.objects.needing_attention().exists()) == ([], setback == "no_peer")


def test_a_peer_that_is_away_for_a_week_shows_as_down_and_stalls_nothing(document, paris, clock, caplog):
    caplog.set_level("INFO", "waybill")
    first, _ = publish(document, 2)
    paris.receiver.stop()
    for day in range(14):
        assert (deliver()["deferred"], deliver()) == (2 + day, {})
        api.publish(document, b"%d" % day)
        clock.shift(86_400 if day >= 7 else 60)
    assert (fresh(document).peer.is_down, events(caplog)) == (True, ["documents.peer_away", "breaker.opened"])
    assert (fresh(document).state, fresh(first).sends, Document.objects.needing_attention().count()) == ("active", 0, 0)

    paris.receiver.start().script(paris, Response(None))
    assert (deliver(), wait_of(first)) == ({"attempted": 1, "failed": 1}, 1)
    skip_to(clock, first)
    assert (deliver(), fresh(document).peer.is_down) == ({"attempted": 16, "delivered": 16}, False)
    assert (paris.updates(document), fresh(document).setback) == (list(api.updates(document)), "")


def test_a_document_with_no_peer_starves_no_other(document, paris, rome, declare):
    other = rome.propose("Other")
    with transaction.atomic():
        publish(document, 150)
        publish(other, 60)
    declare("paris", SIGNING_SECRETS=[])
    assert deliver() == {"attempted": 160, "deferred": 100, "delivered": 60}
    api.publish(document, b"more")
    assert deliver() == {}


def go_down(clock, *peers):
    """Until their probes are a minute apart."""
    for peer in peers:
        peer.receiver.stop()
    for _ in range(10):
        clock.shift(60)
        deliver()


def back_off_to_the_cap(clock, envelope):
    for _ in range(10):
        deliver()
        skip_to(clock, envelope)
    deliver()
    assert wait_of(envelope) == 600


@pytest.mark.parametrize("cause", ["heard from", "retried"])
def test_a_request_or_a_retry_ends_the_wait_for_that_peer_and_no_other(document, paris, rome, clock, cause):
    publish(document, 1)
    proposed, elsewhere = api.propose("paris", title="New"), api.propose("rome", title="Elsewhere")
    go_down(clock, paris, rome)
    paris.receiver.start(), rome.receiver.start()
    assert deliver() == {}
    if cause == "retried":
        assert api.retry(document, actor="ada")
    else:
        paris.send(protocol.Hello())
    assert deliver() == {"attempted": 2, "delivered": 2}
    assert [(fresh(each).state, fresh(each).peer.is_down) for each in (proposed, elsewhere)] == [
        ("active", False),
        ("proposed", True),
    ]


def test_a_peer_that_we_hear_but_cannot_reach_is_probed_early_once_a_minute(document, paris, clock):
    publish(document, 1)
    go_down(clock, paris)
    tries = 0
    for _ in range(10):
        paris.send(protocol.Hello())
        tries += deliver().get("attempted", 0)
        clock.shift(1)
    assert tries == 1


def test_a_retry_after_on_a_send_ends_the_visit_and_is_obeyed(document, paris, clock):
    other, before = paris.propose("Other"), len(paris.receiver.requests)
    publish(document, 2), publish(other, 1)
    paris.receiver.script(paris, Response(429, headers={"Retry-After": "90"}))
    assert deliver() == {"attempted": 3, "deferred": 3}
    clock.shift(89)
    paris.send(protocol.Hello())
    assert (deliver(), len(paris.receiver.requests)) == ({}, before + 2)
    clock.shift(1)
    assert deliver() == {"attempted": 3, "delivered": 3}


@pytest.mark.parametrize("fault", ["no sockets", "no database"])
def test_a_fault_of_this_machine_during_a_visit_is_no_setback(document, paris, clock, monkeypatch, fault):
    def lose_the_database(document):
        raise OperationalError

    publish(document, 1)
    with monkeypatch.context() as patch:
        if fault == "no database":
            patch.setattr(sessions, "find_open", lose_the_database)
        else:
            reply = Reply(url="", problem="Too many open files", cause=Cause.LOCAL)
            patch.setattr(HttpTransport, "deliver", lambda self, parcel: Receipt(error=reply.problem, reply=reply))
        assert deliver() == {"attempted": 1, "deferred": 1}
    assert (fresh(document).setback, fresh(document).failures, fresh(document).peer.last_error) == ("", 0, "")
    clock.shift(1)
    assert deliver()["delivered"] == 1


def test_a_peer_whose_gate_keeps_raising_is_not_down(document, paris, clock):
    def fail(update):
        raise protocol.Refusal("failed", "The receiver failed.")

    paris.gate, (envelope,) = fail, publish(document, 1)
    back_off_to_the_cap(clock, envelope)
    assert (fresh(document).setback, fresh(document).peer.is_down) == ("send_failed", False)


def test_finding_a_peer_back_makes_its_backlog_due(document, paris, clock):
    (envelope,) = publish(document, 1)
    paris.receiver.default = 404
    back_off_to_the_cap(clock, envelope)
    paris.receiver.default = paris
    api.propose("paris", title="New")
    deliver()
    assert fresh(envelope).state == "admitted"


def test_a_peers_requests_cannot_make_a_failing_document_retry_in_a_loop(document, paris, clock):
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
        tries += deliver().get("attempted", 0)
    assert (tries, seconds_until(fresh(document).due_at) <= 60) == (1, True)


def test_a_network_that_fails_in_every_visit_but_carries_something_never_lengthens_the_backoff(document, paris, clock):
    publish(document, 5)
    paris.receiver.script(paris, 502)
    deliver()
    for _ in range(4):
        skip_to(clock, document)
        paris.receiver.script(paris, paris, 502)
        assert (deliver()["delivered"], wait_of(document)) == (1, 1)


class Faulty(HttpTransport):
    broken = None

    def deliver(self, parcel):
        if any(each.update == self.broken for each in parcel.envelopes):
            raise RuntimeError("private")
        return super().deliver(parcel)


def test_an_exception_fails_that_envelope_alone_and_blocks_later_ones(document, paris, settings, monkeypatch, clock):
    settings.OUTBOX = settings.OUTBOX | {"DOCUMENTS_TRANSPORT": f"{__name__}.Faulty"}
    monkeypatch.setattr(Faulty, "broken", b"2")
    other = paris.propose("Other")
    envelopes, _ = publish(document, 5), publish(other, 2)
    assert deliver() == {"attempted": 5, "delivered": 4, "failed": 1}
    assert [(each.state, each.attempts, each.sends) for each in map(fresh, envelopes[1:4])] == [
        ("admitted", 1, 1),
        ("pending", 1, 0),
        ("pending", 1, 0),
    ]
    for wait in (1, 2, 4, 8):
        assert wait_of(envelopes[2]) == wait
        assert fresh(envelopes[2]).last_error == "Internal error (RuntimeError); see the log."
        skip_to(clock, envelopes[2])
        assert deliver() == {"attempted": 1, "failed": 1}
    api.publish(document, b"behind")
    assert (deliver(), fresh(document).state, fresh(document).setback) == ({}, "active", "send_failed")
    Faulty.broken = None
    assert (api.retry(document, actor="ada"), deliver()["delivered"]) == (True, 4)
    assert paris.updates(document) == list(api.updates(document))


class OtherTransport:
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
    settings.OUTBOX = settings.OUTBOX | {"DOCUMENTS_TRANSPORT": f"{__name__}.OtherTransport"}
    declare("folder", URL="file:///folder")
    publish(api.propose("folder", title="Minutes"), 2)
    assert deliver() == {"attempted": 3, "delivered": 3}


def test_another_transport_says_that_its_peer_is_away_without_a_reply(document, settings, monkeypatch, clock):
    settings.OUTBOX = settings.OUTBOX | {"DOCUMENTS_TRANSPORT": f"{__name__}.OtherTransport"}
    monkeypatch.setattr(OtherTransport, "look_up", lambda self: Receipt(error="No signal", setback="away"))
    publish(document, 1)
    go_down(clock)
    assert (fresh(document).setback, fresh(document).peer.is_down) == ("away", True)


def test_a_reply_that_is_lost_is_no_send_and_the_repeat_gets_the_stored_answer(document, paris, clock):
    (envelope,) = publish(document, 1)
    paris.receiver.script(paris, lambda request: paris(request) and Response(None))
    assert (deliver(), fresh(envelope).sends) == ({"attempted": 1, "failed": 1}, 0)
    skip_to(clock, envelope)
    assert (deliver()["delivered"], fresh(envelope).sends, paris.updates(document)) == (1, 1, [b"0"])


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
    deliver()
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
        assert deliver() == {"attempted": 1, "failed": 1}
        assert (fresh(envelope).state, fresh(envelope).sends, fresh(document).state) == ("pending", 0, "active")
        skip_to(clock, envelope)
    wordy = {"answers": [{"answer": "rejected", "reason": "a\0" * 300}]}
    paris.receiver.script(paris, lambda request: signed(request, wordy, paris.secret))
    assert (deliver()["rejected"], fresh(envelope).reason) == (1, ("a " * 100).strip())


def test_a_paused_peer_is_sent_nothing_until_it_is_resumed(document, paris):
    outbox.set_mode("paris", "paused", actor="ada")
    publish(document, 1)
    assert (JOBS[0].next_due(), deliver(), paris.publish(document, b"theirs").state) == (None, {}, "admitted")
    outbox.set_mode("paris", "active", actor="ada")
    assert deliver()["delivered"] == 1


def test_a_slow_visit_renews_its_lease_and_leaves_the_rest_to_the_next_visit(document, paris, clock, monkeypatch):
    leased = []

    def slowly(update):
        clock.shift(14)
        return api.Admit()

    def note(self, update):
        leased.append(seconds_until(fresh(document).due_at) > 15)
        return real(self, update)

    real, paris.gate = HttpTransport.deliver, slowly
    monkeypatch.setattr(HttpTransport, "deliver", note)
    monkeypatch.setattr(visits, "PARCEL_BYTES", 1)
    publish(document, 3)
    assert (deliver()["delivered"], leased) == (3, [True] * 3)

    # Each visit's time runs out during its first send.
    budgets = []
    monkeypatch.setattr(visits, "Budget", lambda seconds: budgets.append(Budget(seconds)) or budgets[-1])
    paris.gate = lambda update: budgets[-1].end() or api.Admit()
    paris.requests.clear()
    _, second = publish(document, 2)
    deliver()
    assert (fresh(second).attempts, len(asked(paris, protocol.Hello))) == (1, 2)


def test_a_visit_renews_its_lease_after_the_clock_has_been_set_back(document, paris, clock, monkeypatch):
    real, left = HttpTransport.deliver, []

    def note(self, update):
        left.append(seconds_until(fresh(document).due_at))
        clock.shift(-3600)
        return real(self, update)

    monkeypatch.setattr(HttpTransport, "deliver", note)
    monkeypatch.setattr(visits, "PARCEL_BYTES", 1)
    publish(document, 2)
    assert (deliver()["delivered"], [15 < each < 60 for each in left]) == (2, [True] * 2)


def test_a_visit_that_has_lost_its_lease_changes_nothing(document, paris, clock):
    first, second = publish(document, 2)
    with Gate() as gate:
        paris.receiver.script(paris, lambda request: gate(request) and 502)
        before = len(paris.receiver.requests)
        with in_background(deliver) as late:
            paris.receiver.wait_for(before + 2)
            paris.gate = api.Later()
            skip_to(clock, document)
            assert deliver() == {"attempted": 2, "sent": 2}
            assert Attempt.objects.about(first).earliest("pk").error == LOST
            gate.opened.set()
    assert (late.result(), fresh(first).line, fresh(second).attempts) == ({}, "awaiting", 2)
