"""The admin, the monitoring panel and the command."""

import functools
import io
import re

import pytest
from django.core.management import CommandError

from outbox import api as outbox
from outbox.documents import api, protocol, repairs
from outbox.documents.models import Document
from outbox.documents.panel import PANELS
from outbox.models import Attempt, AuditEntry
from outbox.monitoring import groups
from tests.documents.support import asked, deliver, publish, stall
from tests.support.helpers import command, fresh
from tests.support.pages import MARKUP, act, confirm, just_before_the_change, page, row_url

DOCUMENTS, ENVELOPES = "/office/outbox_documents/document/", "/office/outbox_documents/envelope/"


def test_every_waiting_row_says_why(client, root, paris, clock, declare):
    def says(row, *sentences):
        for url in (row_url(row), DOCUMENTS if isinstance(row, Document) else ENVELOPES):
            text = re.sub(r"<[^>]+>", "", page(client, url))
            assert [each for each in sentences if each not in text] == []

    def retry_with(*script):
        api.retry(document, actor="ada")
        paris.receiver.script(*script)
        deliver()

    document = api.propose("paris", title="Minutes")
    first, second = publish(document, 2)
    says(document, "Due, and waiting its turn.")
    says(first, "The proposal has not been answered yet. Document Minutes")
    assert "Not looked up or heard from yet." in page(client, row_url(document))
    retry_with(502)
    says(document, "The peer is away: HTTP 502. The next try is at", "Remote paris")
    assert "The peer is away, as of" in page(client, row_url(document))
    retry_with(paris, paris, 500, 500)
    says(first, "A send failed: HTTP 500.")
    says(second, "A send failed: HTTP 500.")
    retry_with(404)
    says(document, "The peer is unknown: That is not paris. HTTP 404.")
    retry_with(500)
    says(first, "The look-up failed: HTTP 500.")
    declare("paris", SIGNING_SECRETS=[])
    retry_with()
    says(document, "The document has no peer: paris cannot be a peer: it has no signing secret.")
    assert [list(trouble.rows()) for trouble in PANELS[0].troubles] == [[], [document], []]
    declare("paris", SIGNING_SECRETS=[paris.secret])
    paris.gate = api.Later()
    retry_with()
    says(document, "Awaiting an answer to send 1 of 5. It is sent again at")

    api.gate(lambda envelope: api.Later())
    theirs = paris.publish(document, b"theirs")
    says(theirs, "Waiting for the application or staff to admit or reject it.")
    assert [figure.rows().count() for figure in PANELS[0].figures] == [0, 1]
    api.decide(theirs, api.Admit())
    outbox.set_mode("paris", "paused", actor="ada")
    says(theirs, "The peer has not heard our answer. Its remote is paused.")
    outbox.set_mode("paris", "active", actor="ada")
    for _ in range(4):
        clock.shift(601)
        deliver()
    says(first, "send 5 of 5. The document stalls at")
    clock.shift(601)
    deliver()
    says(document, "Envelope 1 reached paris 5 times, and has no answer 600 s after the last.")
    says(second, "Its document is stalled.")
    assert [list(trouble.rows()) for trouble in PANELS[0].troubles] == [[document], [], []]
    assert PANELS[0].owed().filter(PANELS[0].waiting()).count() == 0
    assert re.search("Present when looked up at.*Last heard from at", text := page(client, row_url(document)))
    assert ("The transport opened it." in text, "The peer opened it. 1 delivery." in text) == (True, True)


@pytest.mark.parametrize(("action", "done"), [("resume", "resumed"), ("retry", "retried"), ("close", "closed")])
def test_each_action_has_its_own_permission_and_is_audited(client, staff, document, paris, clock, action, done):
    if action == "resume":
        stall(document, paris, clock)
    else:
        paris.gate = api.Later()
        publish(document, 1)
        paris.receiver.script(500)
        deliver()
    button = f'<button class="button" name="action" value="{action}">'
    staff("view_document", *(f"{other}_document" for other in {"resume", "retry", "close"} - {action}))
    act(client, DOCUMENTS, action, document, confirmed=1, reason="Why")
    assert (button in page(client, row_url(document)), AuditEntry.objects.about(document).count()) == (False, 0)

    member = staff("view_document", f"{action}_document")
    assert button in page(client, row_url(document))
    assert b" 1 " in act(client, DOCUMENTS, action, document).content
    assert not AuditEntry.objects.about(document)
    assert b"1 document " in act(client, DOCUMENTS, action, document, confirmed=1, reason="Why").content
    entry = AuditEntry.objects.about(document).get()
    assert (entry.action, entry.actor, entry.reason) == (done, member.email, "Why")
    assert (fresh(document).state, deliver().get("sent")) == (("closed", None) if action == "close" else ("active", 1))
    allowed = [name for name, codes in groups.declared().items() if f"outbox_documents.{action}_document" in codes]
    assert allowed == ["operator"]


@pytest.mark.parametrize("action", ["resume", "retry", "close"])
def test_an_action_covers_only_the_documents_that_it_counted_and_acts_once(
    client, root, document, paris, clock, action
):
    other = paris.propose("Other")
    stall(document, paris, clock)
    if action == "retry":
        api.resume(document, actor="ada")
        paris.receiver.script(paris, 500)
        deliver()
    if action == "close":
        api.close(other, actor="ada", reason="Done")
    else:
        # It is due, so there is no wait to end.
        publish(other, 1)
    question = act(client, DOCUMENTS, action, document, other, select_across=1)
    assert " 1 " in question.context["title"]
    paris.receiver.script(paris, 500)
    deliver()
    late = paris.propose("Late")
    if action == "resume":
        api.retry(other, actor="bob")
        stall(other, paris, clock)
    assert "1 document " in confirm(client, question, reason="Why").text
    assert "already been confirmed" in confirm(client, question, reason="Why").text
    acted_on = AuditEntry.objects.filter(actor=root.email).values_list("subject_id", flat=True)
    assert (list(acted_on), fresh(late).state) == ([document.pk], "active")


def test_closing_asks_again_if_the_stalled_document_has_recovered(client, root, document, paris, clock):
    envelope = stall(document, paris, clock)
    question = act(client, DOCUMENTS, "close", document)
    paris.decide(envelope, api.Admit())
    again = confirm(client, question, reason="It is stuck")
    assert ("This has changed" in again.text, fresh(document).state) == (True, "active")
    confirm(client, again, reason="Even so")
    assert fresh(document).state == "closed"


def test_resuming_asks_again_about_a_newer_stall(client, root, document, paris, clock):
    stall(document, paris, clock)
    question = act(client, DOCUMENTS, "resume", document)
    api.resume(document, actor="bob")
    stall(document, paris, clock)
    assert ("This has changed" in confirm(client, question).text, fresh(document).state) == (True, "stalled")


def test_a_document_that_recovers_during_the_confirmation_is_left_open(
    client, root, document, paris, clock, monkeypatch
):
    envelope = stall(document, paris, clock)
    just_before_the_change(monkeypatch, lambda: paris.decide(envelope, api.Admit()))
    said = act(client, DOCUMENTS, "close", document, confirmed=1, reason="It is stuck").text
    assert ("Nothing was done" in said, fresh(document).state) == (True, "active")


@pytest.mark.parametrize(("action", "answer"), [("admit", api.Admit()), ("reject", api.Reject("Why"))])
def test_staff_decide_an_undecided_envelope_and_the_peer_hears(client, staff, document, paris, action, answer):
    api.gate(lambda envelope: api.Later())
    theirs, ours = paris.publish(document, b"theirs"), api.publish(document, b"ours")
    button = f'<button class="button" name="action" value="{action}">'
    staff("view_envelope")
    act(client, ENVELOPES, action, theirs, confirmed=1, reason="Why")
    assert (button in page(client, row_url(theirs)), fresh(theirs).state) == (False, "undecided")
    member = staff("view_envelope", "decide_envelope")
    assert (button in page(client, row_url(theirs)), button in page(client, row_url(ours))) == (True, False)
    said = confirm(client, act(client, ENVELOPES, action, theirs, ours), reason="Why").text
    deliver()
    entry = AuditEntry.objects.about(theirs).get()
    assert (paris.answer_to(theirs), entry.actor, entry.reason) == (answer, member.email, "Why")
    assert (f"1 envelope was {entry.action}." in said, button in page(client, row_url(theirs))) == (True, False)


def test_a_document_that_fails_to_heal_says_so_and_can_be_retried(client, root, document, paris):
    repairs.request(document.peer, document)
    assert "Fetching whatever the peer has" in page(client, DOCUMENTS)
    paris.receiver.script(500)
    deliver()
    listed = page(client, DOCUMENTS)
    assert ("Healing failed: HTTP 500." in listed, 'outbox-warn">Active' in listed) == (True, True)
    assert "1 document is due now." in act(client, DOCUMENTS, "retry", document, confirmed=1).text
    assert (deliver(), 'outbox-good">Active' in page(client, DOCUMENTS)) == ({"fetched": 2}, True)


def test_a_decision_that_loses_to_the_application_says_so(client, root, document, paris, monkeypatch):
    api.gate(lambda envelope: api.Later())
    lost, won = paris.publish(document, b"one"), paris.publish(document, b"two")
    just_before_the_change(monkeypatch, lambda: api.decide(lost, api.Admit()))
    said = act(client, ENVELOPES, "reject", lost, won, confirmed=1, reason="No").text
    assert "1 envelope was rejected." in said
    assert f"Left alone: 1 envelope ({lost}). State now: Admitted." in said
    assert (fresh(lost).state, fresh(won).state) == ("admitted", "rejected")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_with_format_characters_is_shown_as_text(client, root, document, encoding):
    text = "👩\u200d💻 Auf\u200clage "
    shown = page(client, row_url(api.publish(document, f"{text}\u202efdp.exe\x1b".encode(encoding))))
    assert f"<pre>{text}[U+202E]fdp.exe[U+001B]</pre>" in shown


def test_text_stays_text_and_updates_need_their_permission(client, staff, paris):
    paris.gate = api.Reject(MARKUP)
    document = paris.propose(MARKUP)
    envelope, binary = api.publish(document, b"private " + MARKUP.encode()), api.publish(document, b"\xff\0")
    deliver()
    staff("view_document")
    assert "berlin #1" not in page(client, row_url(document))
    staff("view_document", "view_envelope")
    assert "private" not in page(client, row_url(envelope))
    staff(superuser=True)
    assert ("private" in page(client, row_url(envelope)), "ff 00" in page(client, row_url(binary))) == (True, True)
    for url in (DOCUMENTS, ENVELOPES, row_url(document), row_url(envelope)):
        assert (MARKUP in page(client, url), "&lt;script&gt;" in page(client, url)) == (False, True)


def test_lists_are_searched_and_filtered(client, root, document, rome):
    (envelope,), (other,) = publish(document, 1), publish(rome.propose("Straße Ärger"), 1)
    deliver()

    def found(url, **query):
        return list(client.get(url, query).context["cl"].result_list)

    for term in (f" {document.uid} ", document.uid.hex.upper(), "Minutes ", "mINUTES"):
        assert found(DOCUMENTS, q=term) == [document]
    assert found(DOCUMENTS, q="STRASSE a\u0308rger") == [other.document]
    assert found(ENVELOPES, q=envelope.hash.upper()) == [envelope]
    assert found(ENVELOPES, q=str(document.uid)) == found(ENVELOPES, q=envelope.hash) == [envelope]
    assert found(DOCUMENTS, peer__id__exact=other.document.peer_id, state__exact="active") == [other.document]
    assert found(ENVELOPES, q=Attempt.objects.about(other).get().correlation_id) == [other, envelope]
    assert found(DOCUMENTS, state__exact="stalled") == []
    assert found(ENVELOPES, document__peer__id__exact=document.peer_id) == [envelope]


run = functools.partial(command, "documents")


def test_the_command_starts_shows_and_changes_a_document(paris, clock, tmp_path, monkeypatch):
    assert run("test", "paris") == "paris is there.\n"
    uid = run("propose", "paris", "Minutes")
    (tmp_path / "update").write_bytes(b"\xef\xbb\xbfas it is\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xff")))
    assert run("publish", uid, tmp_path / "update") == "Published as berlin #1.\n"
    run("publish", uid.upper(), "-")
    document = Document.objects.get()
    stall(document, paris, clock)
    assert list(api.updates(document))[:2] == [b"\xef\xbb\xbfas it is\r\n", b"\xff"]
    assert re.search(
        r"paris +stalled +3 +Minutes +Envelope 1 reached", run("list", "--state", "Stalled", "--peer", "paris")
    )
    assert "Minutes" not in run("list", "--state", "active")
    assert re.search(r"berlin #3 +pending +5 +Its document is stalled", run("show", uid))
    paris.receiver.script(500)
    assert (run("resume", uid), deliver()["deferred"], run("retry", uid)) == ("Resumed.\n", 3, "It is due now.\n")

    (tmp_path / "large").write_bytes(bytes(protocol.MAX_UPDATE_BYTES + 1))
    assert run("close", uid, "--reason", "Done") == "Closed.\n"
    paris.receiver.stop()
    for cause, arguments in {
        "No document has the id": ["show", "Minutes"],
        "no remote named": ["propose", "nowhere", "A"],
        "Cannot read": ["publish", uid, tmp_path / "missing"],
        "over 1,048,576 bytes": ["publish", uid, tmp_path / "large"],
        "is closed": ["publish", uid, tmp_path / "update"],
        "not stalled": ["resume", uid],
        "The peer is away": ["test", "paris"],
    }.items():
        with pytest.raises(CommandError, match=cause):
            run(*arguments)


def test_the_command_decides_envelopes_and_asks_for_a_comparison(document, paris, declare):
    api.gate(lambda envelope: api.Later())
    first, second = paris.publish(document, b"one"), paris.publish(document, b"two")
    publish(document, 50)
    uid = document.uid
    assert re.search("paris #1 +undecided", run("show", uid))
    assert [run("admit", uid, each) for each in ("paris #1", "1")] == [
        "Admitted paris #1.\n",
        "paris #1 was already admitted.\n",
    ]
    assert run("reject", uid, "#2", "--reason", "Too long") == "Rejected paris #2.\n"
    run("compare", "paris")
    deliver()
    assert (paris.answer_to(first), paris.answer_to(second)) == (api.Admit(), api.Reject("Too long"))
    assert (AuditEntry.objects.about(second).get().action, len(asked(paris, protocol.Compare))) == ("rejected", 1)
    declare("crm", URL=paris.receiver.url)
    for cause, arguments in {
        "first answer is final": ["admit", uid, 2],
        "no envelope at position '3'": ["admit", uid, 3],
        "no envelope at position 'berlin #1'": ["admit", uid, "berlin #1"],
        "reason": ["reject", uid, 1, "--reason", " "],
        "not a peer": ["compare", "crm"],
    }.items():
        with pytest.raises(CommandError, match=cause):
            run(*arguments)
