"""Proposing, publishing and reading."""

import pytest
from django.core import checks
from django.db import IntegrityError, connection, transaction
from django.test.utils import CaptureQueriesContext

from outbox.documents import api, protocol, signals
from outbox.documents.jobs import JOBS
from outbox.documents.models import Delivery, Document, Envelope, Session
from outbox.documents.testing import peering
from outbox.errors import UnknownRemote
from outbox.monitoring.retention import prune
from outbox.testing import drain
from tests.documents.support import deliver, publish, seen, skip_to, wait_of
from tests.support.helpers import fresh, race, sqlite_steps
from tests.support.resetting import Snapshot as Backup


def test_a_document_is_published_to_at_once_with_no_network_and_arrives_after_its_proposal(paris, heard):
    accepted, answered = heard(signals.document_admitted), heard(signals.envelope_answered)
    document = api.propose("paris", title="  Minutes ")
    first, second = api.publish(document, b"one"), api.publish(document, bytearray())
    assert (paris.receiver.requests, list(api.updates(document))) == ([], [b"one", b""])
    assert (first.sender, first.position, first.previous, second.previous) == ("berlin", 1, "", first.hash)
    assert (Envelope.objects.owed().count(), Envelope.objects.pending().count()) == (2, 0)

    assert deliver() == {"attempted": 3, "delivered": 3}
    kinds = [type(request).__name__ for request in paris.requests]
    assert (kinds, paris.requests[1].title) == (["Hello", "Proposal", "Parcel", "Seal"], "Minutes")
    assert (paris.updates(document), fresh(document).state) == ([b"one", b""], "active")
    assert (len(accepted), len(answered), deliver()) == (1, 2, {})
    assert (Envelope.objects.owed().count(), Document.objects.owed().count()) == (0, 0)


def test_a_proposal_is_offered_until_it_is_answered(paris, clock):
    document = api.propose("paris", title="Minutes")
    publish(document, 2)
    paris.proposals = api.Later()
    waits = []
    for _ in range(7):
        assert deliver() == {"attempted": 1, "failed": 1}
        waits.append(wait_of(document))
        assert deliver() == {}
        skip_to(clock, document)
    assert (waits, seen(paris), fresh(document).attempts) == ([1, 2, 4, 8, 16, 32, 64], [], 7)
    paris.proposals = api.Admit()
    assert deliver() == {"attempted": 3, "delivered": 3}


def test_a_declined_proposal_ends_the_document(paris):
    paris.proposals = api.Reject("We are full")
    document = api.propose("paris", title="Minutes")
    (envelope,) = publish(document, 1)
    assert deliver() == {"attempted": 1, "rejected": 1}
    assert (fresh(document).state, fresh(document).reason) == ("declined", "We are full")
    assert (fresh(envelope).state, fresh(envelope).attempts, deliver()) == ("abandoned", 0, {})
    with pytest.raises(api.DocumentClosed, match="declined"):
        api.publish(document, b"more")


def test_updates_are_in_the_order_of_arrival_and_leave_out_what_either_side_rejected(document, paris):
    paris.gate = lambda update: api.Reject("No") if update == b"ours, bad" else api.Admit()
    api.gate(lambda envelope: {b"theirs, bad": api.Reject(), b"unread": api.Later()}.get(envelope.update, api.Admit()))
    api.publish(document, b"ours, bad")
    for update in (b"theirs, bad", b"unread", b"theirs"):
        paris.publish(document, update)
    many = [each.update for each in publish(document, 60)]
    deliver()
    assert list(api.updates(document)) == [b"theirs", *many]


def test_a_cursor_gives_each_update_once_and_a_late_admission_when_it_is_admitted(document, paris, clock):
    def since(cursor):
        found = api.updates(document, after=cursor)
        return list(found), found.cursor

    api.gate(lambda envelope: api.Later() if envelope.update.startswith(b"late") else api.Admit())
    assert since(None) == since(0) == ([], 0)
    late, never = paris.publish(document, b"late"), paris.publish(document, b"late, bad")
    api.publish(document, b"ours"), paris.publish(document, b"theirs")
    found, cursor = since(None)
    deliver()
    assert (found, since(cursor)) == ([b"ours", b"theirs"], ([], cursor))
    clock.shift(-3600)
    api.publish(document, b"next"), api.decide(late, api.Admit()), api.decide(never, api.Reject())
    found, cursor = since(cursor)
    assert (found, since(cursor)[0]) == ([b"next", b"late"], [])
    assert since(None) == ([b"late", b"ours", b"theirs", b"next"], cursor)


def test_a_restored_side_heals_from_the_fake_peer(document, paris, clock):
    backup = Backup()
    publish(document, 3), deliver(), paris.publish(document, b"theirs")
    backup.restore()
    api.publish(document, b"new")
    deliver()
    assert paris.updates(document) == [b"0", b"1", b"2", b"new"]
    assert list(api.updates(document)) == [b"0", b"1", b"2", b"new", b"theirs"]


def test_concurrent_publishers_cannot_fork_the_chain(document, paris):
    race(*[lambda: publish(document, 10)] * 4)
    chain = list(document.envelopes.order_by("pk"))
    assert [each.position for each in chain] == list(range(1, 41))
    assert [each.previous for each in chain] == ["", *(each.hash for each in chain[:-1])]
    chain[-1].pk = None
    with pytest.raises(IntegrityError):
        chain[-1].save()


def test_a_rollback_takes_the_update_with_it(document):
    with transaction.atomic():
        api.publish(document, b"undone")
        transaction.set_rollback(True)
    assert (deliver(), api.publish(document, b"kept").position) == ({}, 1)


def test_bad_input_is_refused_by_cause(paris, document, declare, settings):
    declare("unsigned", URL=paris.receiver.url)
    declare("folder", URL="file:///tmp", SIGNING_SECRETS=[paris.secret])
    declare("berlin", URL=paris.receiver.url, SIGNING_SECRETS=[paris.secret])
    for cause, call in [
        ("no signing secret", lambda: api.propose("unsigned", title="A")),
        ("not http", lambda: api.propose("folder", title="A")),
        ("our own", lambda: api.propose("berlin", title="A")),
        *(("title", lambda t=t: api.propose("paris", title=t)) for t in (" ", "a" * 201, "a\0b", "\ud800", None)),
        ("ack_timeout", lambda: api.propose("paris", title="A", ack_timeout=0)),
        ("must be bytes", lambda: api.publish(document, "text")),
        ("1,048,577", lambda: api.publish(document, bytes(protocol.MAX_UPDATE_BYTES + 1))),
        ("Expected a Document", lambda: api.publish(document.uid, b"")),
        ("Expected a Document", lambda: api.updates(document.pk)),
        *(("the cursor", lambda c=c: api.updates(document, after=c)) for c in ("1", -1, True, 2**63)),
        ("not in the database", lambda: api.publish(Document(), b"")),
        ("reason must be text", lambda: api.Reject(404)),
    ]:
        with pytest.raises(api.InvalidDocument, match=cause):
            call()
    with pytest.raises(UnknownRemote):
        api.propose("nowhere", title="A")
    settings.OUTBOX = settings.OUTBOX | {"NODE": None}
    with pytest.raises(api.InvalidDocument, match="NODE"):
        api.propose("paris", title="A")
    assert (Document.objects.count(), Envelope.objects.count()) == (1, 0)


@pytest.mark.parametrize("node", ["munich", None])
def test_a_document_keeps_its_name_when_the_node_changes(document, paris, settings, node):
    api.publish(document, b"before")
    settings.OUTBOX = settings.OUTBOX | {"NODE": node}
    api.publish(document, b"after")
    deliver()
    assert {request.headers["Waybill-From"] for request in paris.receiver.requests} == {"berlin"}
    assert (paris.updates(document), paris.publish(document, b"theirs").state) == ([b"before", b"after"], "admitted")


@pytest.mark.parametrize("values", [{"NODE": "two words"}, {"NODE": 7}, {"DOCUMENTS_TRANSPORT": "no.such.Class"}])
def test_a_bad_setting_fails_the_check(settings, values):
    settings.OUTBOX = values
    (error,) = checks.run_checks(tags=["outbox"])
    assert (error.id, f"OUTBOX[{min(values)!r}] must be" in error.msg) == ("outbox_documents.E001", True)


def test_an_idle_look_is_three_queries_and_none_where_the_app_is_unused(document, settings, caplog):
    caplog.set_level("INFO", "waybill")
    with CaptureQueriesContext(connection) as queries:
        assert JOBS[0].next_due() is None
        assert len(queries) == 3
        assert (deliver(), len(queries), caplog.records) == ({}, 6, [])
        settings.OUTBOX = {}
        assert (JOBS[0].next_due(), len(queries)) == (None, 6)


@pytest.mark.only_on("sqlite")
def test_no_query_of_a_run_or_a_request_reads_a_whole_table(document, paris, clock):
    statements = []

    def note(execute, sql, params, many, context):
        if not many and "outbox_documents" in sql and not sql.startswith(("INSERT", "EXPLAIN")):
            statements.append((sql, params))
        return execute(sql, params, many, context)

    paris.gate = api.Later()
    # In a transaction, so that the run keeps to this connection.
    with transaction.atomic(), connection.execute_wrapper(note):
        first, _ = publish(document, 2)
        deliver()
        JOBS[0].next_due()
        paris.publish(document, b"theirs")
        paris.decide(first, api.Admit())
        api.retry(document, actor="ada")
        paris.receiver.stop()
        deliver()
        paris.send(protocol.Hello())
        for model in (Document, Envelope):
            model.objects.owed().count(), model.objects.needing_attention().count()
    cursor = connection.cursor()
    steps = {row[3] for sql, params in statements for row in cursor.execute(f"EXPLAIN QUERY PLAN {sql}", params)}
    over_owed_rows = ("outbox_envelope_line", "outbox_document_due", "outbox_repair_due")
    scans = [step for step in steps if step.startswith("SCAN") and not step.endswith(over_owed_rows)]
    assert [step for step in scans if "documents" in step] == []


@pytest.mark.only_on("sqlite")
def test_the_cost_of_an_exchange_does_not_grow_with_the_log(document, paris):
    def work():
        paris.gate = api.Later()
        (envelope,) = publish(document, 1)
        deliver()
        api.retry(document, actor="ada")
        paris.decide(envelope, api.Admit())
        paris.publish(document, b"theirs")
        JOBS[0].next_due()
        list(api.updates(document, after=envelope.sequence))

    # In a transaction, so that the run keeps to this connection.
    with transaction.atomic():
        work()
        short, paris.gate = sqlite_steps(work, per=1), api.Admit()
        publish(document, 200)
        drain()
        Session.objects.bulk_create(Session(peer=document.peer, opener="transport") for _ in range(200))
        assert sqlite_steps(work, per=1) < short + 200


def test_retention_trims_sessions_and_never_the_log(document, paris, clock):
    api.publish(document, b"kept")
    deliver()
    paris.publish(document, b"theirs")
    in_use = api.open_session("paris")
    clock.shift(400 * 86_400)
    prune()
    assert (list(Session.objects.all()), Delivery.objects.count()) == ([in_use], 0)
    assert list(api.updates(document)) == [b"kept", b"theirs"]


def test_the_test_helpers_work_inside_a_transaction(db, heard):
    admitted = heard(signals.envelope_admitted)
    with peering("paris") as paris:
        document = paris.propose("Theirs")
        paris.publish(document, b"theirs")
        publish(document, 120)
        assert drain() == {"attempted": 120, "delivered": 120}
    assert (len(paris.updates(document)), len(admitted)) == (120, 1)
