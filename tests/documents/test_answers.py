"""Answers that come at once, late or never; and sessions."""

import pytest

from outbox.documents import api, protocol, signals
from outbox.documents.models import Delivery, Document, Envelope, Session
from outbox.documents.testing import Refusal
from outbox.models import AuditEntry
from tests.documents.support import asked, deliver, events, publish, seen, skip_to, stall, wait_of
from tests.support.helpers import Gate, fresh, in_background
from tests.support.processes import until


def test_a_rejection_is_never_sent_again_and_blocks_nothing(document, paris, clock):
    paris.gate = lambda update: api.Reject("Too rude") if update == b"0" else api.Admit()
    first, second = publish(document, 2)
    assert deliver() == {"attempted": 2, "rejected": 1, "delivered": 1}
    assert (fresh(first).state, fresh(first).reason, fresh(second).state) == ("rejected", "Too rude", "admitted")
    clock.shift(30 * 86_400)
    assert (api.retry(document, actor="ada"), deliver(), len(seen(paris))) == (False, {}, 2)


def test_no_answer_waits_for_the_ack_timeout_and_blocks_no_successor(document, paris, clock):
    paris.gate = lambda update: api.Later() if update == b"0" else api.Admit()
    first, _ = publish(document, 2)
    assert (deliver(), wait_of(first)) == ({"attempted": 2, "sent": 1, "delivered": 1}, 600)
    api.publish(document, b"third")
    assert deliver() == {"attempted": 1, "delivered": 1}
    clock.shift(500)
    assert (deliver(), list(Envelope.objects.pending()), fresh(document).setback) == ({}, [first], "")
    paris.decide(first, api.Admit())
    assert (fresh(first).state, fresh(document).due_at) == ("admitted", None)


def test_a_document_stalls_after_exactly_five_real_sends_and_resumes_on_a_late_answer(document, paris, clock, heard):
    stalled = heard(signals.document_stalled)
    paris.gate = api.Later()
    (envelope,) = publish(document, 1)
    for sends in range(1, 6):
        # Neither a deferral nor a failure is a send.
        for script in ([502], [paris, 500]):
            paris.receiver.script(*script)
            deliver()
            skip_to(clock, envelope)
        assert (deliver(), fresh(envelope).sends) == ({"attempted": 1, "sent": 1}, sends)
        clock.shift(500)
        assert (api.retry(document, actor="ada"), deliver(), fresh(document).state) == (False, {}, "active")
        if sends < 5:
            skip_to(clock, envelope)
    skip_to(clock, envelope)
    successor = api.publish(document, b"next")
    assert (deliver(), fresh(document).state, len(stalled)) == ({}, "stalled", 1)
    with pytest.raises(api.DocumentStalled, match="Envelope 1 reached paris 5 times"):
        api.publish(document, b"more")
    clock.shift(7 * 86_400)
    assert (deliver(), len(seen(paris)), Envelope.objects.pending().count()) == ({}, 5, 0)
    assert list(Document.objects.needing_attention()) == [document]
    assert list(Envelope.objects.needing_attention()) == [envelope]

    paris.gate = api.Admit()
    paris.decide(envelope, api.Reject("Too late"))
    assert (fresh(document).state, deliver()["delivered"], fresh(successor).state) == ("active", 1, "admitted")


def test_staff_resume_it_for_five_more_sends(document, paris, clock):
    envelope = stall(document, paris, clock)
    assert [api.resume(document, actor="ada", reason="They are back") for _ in range(2)] == [True, False]
    for _ in range(7):
        deliver()
        clock.shift(601)
    assert (fresh(envelope).sends, len(seen(paris)), fresh(document).state) == (10, 10, "stalled")
    assert AuditEntry.objects.about(document).get().reason == "They are back"


def test_a_stalled_document_still_takes_envelopes_and_gives_its_answers(document, paris, clock):
    stall(document, paris, clock)
    api.gate(lambda envelope: api.Later())
    api.decide(theirs := paris.publish(document, b"theirs"), api.Admit())
    assert (deliver()["delivered"], paris.answer_to(theirs), fresh(document).state) == (1, api.Admit(), "stalled")


def test_closing_abandons_what_is_pending_and_abandoned_is_not_answered(document, paris, heard):
    closed, answered = heard(signals.document_closed), heard(signals.envelope_answered)
    paris.gate = api.Later()
    api.gate(lambda envelope: api.Later())
    (sent,) = publish(document, 1)
    deliver()
    unsent, undecided = api.publish(document, b"unsent"), paris.publish(document, b"theirs")
    with pytest.raises(api.InvalidDocument, match="needs a reason"):
        api.close(document, actor="ada", reason=" ")
    assert [api.close(document, actor="ada", reason="Done\0") for _ in range(2)] == [True, False]
    assert {(each.state, each.answered_at) for each in map(fresh, (sent, unsent, undecided))} == {("abandoned", None)}
    assert (deliver(), Envelope.objects.owed().count(), len(closed), answered) == ({}, 0, 1, [])
    for refused in (lambda: api.publish(document, b""), lambda: api.decide(undecided, api.Admit())):
        with pytest.raises(api.DocumentClosed):
            refused()
    with pytest.raises(Refusal, match="closed"):
        paris.publish(document, b"more")
    paris.decide(sent, api.Admit())
    assert (fresh(sent).state, fresh(document).state) == ("admitted", "closed")


def test_a_document_that_the_peer_has_closed_is_closed_here(document, paris):
    def closed(update):
        raise Refusal("closed", "The document is closed.")

    paris.gate = closed
    publish(document, 2)
    deliver()
    assert (fresh(document).state, fresh(document).reason) == ("closed", "paris has closed it.")
    assert (set(document.envelopes.values_list("state", flat=True)), fresh(document).due_at) == ({"abandoned"}, None)


@pytest.mark.parametrize(("reply", "logged"), [(api.Later(), []), (api.Reject(), ["documents.contradiction"])])
def test_an_answer_may_overtake_the_reply(document, paris, caplog, reply, logged):
    (envelope,) = publish(document, 1)
    with Gate() as gate:
        paris.gate = lambda update: gate(None) and reply
        with in_background(deliver):
            until(lambda: seen(paris))
            paris.decide(envelope, api.Admit())
            gate.opened.set()
    assert (fresh(envelope).state, fresh(document).due_at, events(caplog)) == ("admitted", None, logged)


def test_closing_is_safe_against_a_visit_that_has_leased_the_document(document, paris):
    first, second = publish(document, 2)
    with Gate() as gate:
        paris.gate = lambda update: gate(None) and (api.Admit() if update == b"0" else api.Later())
        with in_background(deliver):
            until(lambda: seen(paris))
            api.close(document, actor="ada", reason="Done")
            gate.opened.set()
    assert (fresh(first).state, fresh(second).state, fresh(document).due_at) == ("admitted", "abandoned", None)


def test_a_late_answer_is_owed_until_the_peer_hears_it(document, paris, clock, heard):
    admitted = heard(signals.envelope_admitted)
    api.gate(lambda envelope: api.Later())
    first, second = paris.publish(document, b"one"), paris.publish(document, b"two")
    assert (list(Envelope.objects.undecided().order_by("pk")), admitted, deliver()) == ([first, second], [], {})
    assert [api.decide(second, api.Reject("No")), api.decide(first, api.Admit())] == [True, True]
    assert api.decide(first, api.Admit()) is False
    with pytest.raises(api.AlreadyAnswered):
        api.decide(first, api.Reject())
    for envelope, answer in ((first, api.Later()), (api.publish(document, b"ours"), api.Admit())):
        with pytest.raises(api.InvalidDocument):
            api.decide(envelope, answer)

    paris.receiver.script(paris, 500)
    assert deliver() == {"attempted": 2, "failed": 1, "delivered": 1}
    skip_to(clock, first)
    assert (deliver()["delivered"], deliver(), len(admitted)) == (2, {}, 1)
    assert (paris.answer_to(first), paris.answer_to(second)) == (api.Admit(), api.Reject("No"))


def test_an_answer_that_the_peer_will_never_take_is_dropped(document, paris, monkeypatch):
    def take(request):
        if isinstance(request, protocol.LateAnswer):
            raise Refusal("unknown_envelope", "We have sent no such envelope.")
        return []

    api.gate(lambda envelope: api.Later())
    api.decide(envelope := paris.publish(document, b"one"), api.Admit())
    monkeypatch.setattr(paris, "_take", take)
    assert (deliver()["failed"], Envelope.objects.owed().count(), fresh(envelope).state) == (1, 0, "admitted")


@pytest.mark.parametrize("returned", [api.Admit(), api.Reject(), api.Later()])
def test_a_gate_that_decides_its_own_envelope_has_answered_it(document, paris, heard, returned):
    admitted = heard(signals.envelope_admitted)
    api.gate(lambda envelope: api.decide(envelope, api.Admit()) and returned)
    envelope = paris.publish(document, b"one")
    assert (envelope.state, paris.answer_to(envelope), len(admitted)) == ("admitted", api.Admit(), 1)


def test_closing_a_document_whose_peer_is_gone_for_good_ends_its_need_of_attention(document, paris, declare):
    api.gate(lambda envelope: api.Later())
    api.decide(paris.publish(document, b"one"), api.Admit())
    declare("paris", SIGNING_SECRETS=[])
    deliver()
    assert list(Document.objects.needing_attention()) == [document]
    api.close(document, actor="ada", reason="Done")
    assert [model.objects.needing_attention().count() for model in (Document, Envelope)] == [0, 0]


def travelled(document):
    sent = document.deliveries.exclude(session__opener="peer").order_by("pk")
    return [(each.kind, each.session, each.opened_session) for each in sent]


def test_the_transport_opens_one_session_for_all_it_carries_and_seals_it(paris):
    api.gate(lambda envelope: api.Later())
    theirs, ours = paris.propose("Theirs"), api.propose("paris", title="Ours")
    api.decide(paris.publish(theirs, b"one"), api.Reject())
    publish(ours, 1)
    deliver()
    session = Session.objects.get(opener="transport")
    assert travelled(ours) + travelled(theirs) == [(kind, session, True) for kind in ("proposal", "envelope", "answer")]
    assert {request.session for request in paris.requests[1:]} == {session.uid}
    assert (paris.requests[-1], session.sealed_at is None) == (protocol.Seal(session=session.uid), False)
    publish(ours, 1)
    deliver()
    assert (travelled(ours)[-1][1] == session, Session.objects.get(opener="peer").sealed_at) == (False, None)


def test_an_open_session_is_reused_and_left_open_and_a_hint_touches_only_its_own_document(paris, rome):
    hinted, plain, elsewhere = paris.propose("Hinted"), paris.propose("Plain"), rome.propose("Elsewhere")
    usual, special = api.open_session("paris"), api.open_session("paris")
    api.hint_session(hinted, special)
    for document in (hinted, plain, elsewhere):
        publish(document, 1)
    deliver()
    assert (travelled(hinted), travelled(plain)) == ([("envelope", special, False)], [("envelope", usual, False)])
    assert [request.session for request in asked(paris, protocol.Parcel)] == [special.uid, usual.uid]
    assert (asked(paris, protocol.Seal), fresh(special).sealed_at, travelled(elsewhere)[0][2]) == ([], None, True)

    assert [api.seal_session(special), api.seal_session(special)] == [True, False]
    publish(hinted, 1)
    deliver()
    assert travelled(hinted)[-1] == ("envelope", usual, False)
    for wrong in (
        lambda: api.hint_session(plain, special),
        lambda: api.hint_session(elsewhere, usual),
        lambda: api.seal_session(Delivery.objects.earliest("pk").session),
    ):
        with pytest.raises(api.InvalidDocument):
            wrong()
    api.hint_session(hinted, None)
    assert fresh(hinted).hinted_session is None
