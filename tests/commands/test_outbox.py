import codecs
import io
import json
import sys
from datetime import timedelta
from functools import partial

import pytest
from django.core.management import CommandError

from outbox import api
from outbox.core import jobs
from outbox.engine.runs import run_once
from outbox.models import Attempt, AuditEntry, Message, StreamLock
from tests.host.models import Invoice
from tests.support.helpers import Gate, command, emit, emit_numbers, fresh, in_background, numbers, remote

pytestmark = pytest.mark.usefixtures("transactional_db")


outbox = partial(command, "outbox")


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_status_and_health_fail_while_a_heartbeat_is_missing_or_stale(crm, client, clock):
    def health():
        response = client.get("/outbox/health")
        return response.status_code, response.json()

    crm.script(410)
    emit()
    api.flush()
    emit_numbers(2)
    with pytest.raises(CommandError, match="Is qcluster running"):
        outbox("status", "--json", out=(out := io.StringIO()))
    [reported] = json.loads(out.getvalue())["remotes"]
    assert [reported[name] for name in ("name", "waiting", "in_flight", "needing_attention")] == ["crm", 2, 0, 1]
    assert health() == (503, {"ok": False})
    for job in jobs.registry.values():
        run_once(job)
    assert health() == (200, {"ok": True})
    assert outbox("status").splitlines()[-1].split()[:5] == ["crm", "active", "0", "0", "1"]
    work = {each["name"]: each for each in json.loads(outbox("status", "--json"))["work"]}
    assert (work.keys() >= {"messages", "crossings", "orders"}, work["messages"]["troubles"]) == (
        True,
        {"parked": 1, "unhandled": 0},
    )
    assert "Parked messages: 1" in outbox("status")
    clock.shift(100)
    assert health()[0] == client.get("/outbox/health/").status_code == 503


def test_drain_goes_on_while_something_falls_due_and_runs_every_job(crm, declare):
    declare(RETRY={"BASE": 0.3})
    api.snapshot_provider("crm", "/state")(dict)
    crm.script(500)
    emit()
    assert outbox("drain") == "failed: 1, pushed: 1, delivered: 1\n"


@pytest.mark.parametrize("answer", [410, 500, "paused"])
def test_drain_fails_without_waiting_for_what_cannot_fall_due_in_time(crm, declare, answer):
    declare(RETRY={"BASE": 3600})
    emit()
    if answer == "paused":
        api.set_mode("crm", "paused", actor="ada")
    crm.default = answer
    with pytest.raises(CommandError, match="1 still owed"):
        outbox("drain", "--timeout", 3000)


def test_drain_shows_progress_on_a_terminal(crm, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    emit_numbers(3)
    monkeypatch.setattr(sys, "stderr", Terminal())
    outbox("drain")
    assert "3/3" in sys.stderr.getvalue()


def test_emit_sends_the_text_as_typed(crm):
    arguments = ("emit", "crm", "hook", "--key", "k", ' {"sum": 1.10} ', "--stream", "s", "--priority", 3)
    assert [outbox(*arguments) for _ in range(2)] == ["Queued 1.\n", "Queued 0. 1 had been emitted before.\n"]
    message = Message.objects.get()
    assert (bytes(message.body), message.path, message.stream, message.priority) == (b'{"sum": 1.10}', "/hook", "s", 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_emit_reads_lines_as_windows_saves_them(crm, tmp_path, encoding, newline):
    lines = ['{"id": 1, "name": "Zoë\u2028"}', "", '{"id": "b"} ', ""]
    (file := tmp_path / "Events.JSONL").write_bytes(newline.join(lines).encode(encoding))
    assert outbox("emit", "crm", "/", f"@{file}", "--key-from", "id") == "Queued 2.\n"
    stored = [(row.key, bytes(row.body).decode()) for row in Message.objects.order_by("pk")]
    assert stored == [("1", lines[0]), ("b", lines[2].strip())]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"1\n{\n", ["--lines"], "Line 2: The payload is not JSON"),
        (b"1\n2\n", [], "add --lines"),
        (b"[NaN]", [], "NaN is not allowed"),
        (b"", [], "it is empty"),
        (b'1\n"Zo\xeb"', ["--lines"], "line 2 is not UTF-8 text. Save it as UTF-8"),
        ("12".encode("utf-16-le"), [], "line 1 is not UTF-8 text"),
        ("12".encode("utf-32"), [], "line 1 is not UTF-8 text"),
        ("1\n2".encode("utf-16")[:-1], ["--lines"], "line 2 is not UTF-8 text"),
        (codecs.BOM_UTF8 + b"{}", ["--key-from", "id"], "no member 'id'"),
        (b"1\n2\n", ["--lines", "--key", "k"], "Use --key-from"),
        (b"1", ["--not-before", "01/02/2030"], "not a time like"),
        (None, [], "Cannot read"),
        (b"\xff\xfe\r\0\n\0", ["--lines"], "the input is empty"),
        (b'[\n{"id": 1}\n]', ["--lines"], "Line 1: .* Each line must be a whole JSON value"),
        (b"{\r\n // a note\r\n}", [], "at '// a note.*line 2"),
        pytest.param(b"[" * 100_000, [], "nested too deeply", id="deep"),
        pytest.param(b" " * 5_000_000, [], "over 1,048,576 bytes", id="large"),
    ],
)
def test_emit_refuses_a_bad_file_by_cause_and_queues_nothing(crm, tmp_path, content, options, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(CommandError, match=cause):
        outbox("emit", "crm", "/", f"@{tmp_path}/file", *options)
    assert not Message.objects.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_emit_reads_a_document_and_joined_files_from_a_pipe(crm, monkeypatch, encoding):
    pipe(monkeypatch, '{\r\n  "name": "Zoë"\r\n}\r\n'.encode(encoding))
    outbox("emit", "crm\r", "/", "-")
    pipe(monkeypatch, "1\r\n".encode(encoding) + "2\r\n".encode(encoding))
    outbox("emit", "crm", "/", "-", "--lines")
    assert [json.loads(bytes(row.body)) for row in Message.objects.order_by("pk")] == [{"name": "Zoë"}, 1, 2]


def test_emit_finds_a_file_at_home_and_says_when_its_sign_was_forgotten(crm, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.json").write_text("{}")
    assert outbox("emit", "crm", "/", "@~/a.json") == "Queued 1.\n"
    with pytest.raises(CommandError, match=f"write @{tmp_path}/a.json"):
        outbox("emit", "crm", "/", tmp_path / "a.json")


def test_a_time_with_no_zone_is_in_the_projects(crm):
    outbox("emit", "crm", "/", "{}", "--not-before", "2099-01-31 09:00")
    assert Message.objects.get().due_at.isoformat() == "2099-01-31T12:30:00+00:00"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_secrets_are_read_from_a_pipe_a_line_each(receiver, monkeypatch, encoding):
    secrets = ("whsec_" + "A" * 32, "whsec_" + "B" * 32)
    pipe(monkeypatch, " pässword \r\n\r\n{}\r\n{}\r\n".format(*secrets).encode(encoding))
    outbox("remote", "add", "crm", receiver.url, "--username=me", "--password=-", "--signing-secrets=-", "--reason=New")
    endpoint = remote().get_endpoint()
    assert (endpoint.password, endpoint.signing_secrets) == (" pässword ", secrets)
    assert AuditEntry.objects.get().reason == "New"
    for given, cause in (("\r\n", "nothing for --password"), ("half\r\nand half", "more than one line")):
        pipe(monkeypatch, given.encode(encoding))
        with pytest.raises(CommandError, match=cause):
            outbox("remote", "set", "crm", "--password", "-")


def test_a_discard_fails_if_the_message_that_it_names_is_in_flight(crm):
    emit(key="a")
    with Gate() as gate:
        crm.default = gate
        with in_background(api.flush):
            crm.wait_for(1)
            try:
                with pytest.raises(CommandError, match="1 in flight"):
                    outbox("discard", "a", "--reason", "Too late")
            finally:
                gate.opened.set()
    assert Message.objects.get().state == "delivered"


def test_emit_fails_for_a_remote_that_is_unknown_or_off(crm):
    outbox("remote", "off", "crm")
    for name, cause in (("crm", "is off"), ("crn", "no remote named 'crn'")):
        with pytest.raises(CommandError, match=cause):
            outbox("emit", name, "/", "{}")


def test_retry_and_discard_take_keys_or_all_that_is_parked(crm, declare):
    declare("erp", URL=crm.url)
    crm.default = 410
    for key, name in (("a", "crm"), ("b", "crm"), ("a", "erp")):
        emit(key=key, remote=name)
    api.flush()
    for arguments, cause in ((["a"], "Add --remote"), (["b", "typo"], "'typo'"), ([], "--parked")):
        with pytest.raises(CommandError, match=cause):
            outbox("retry", *arguments)
    assert outbox("discard", "a", "--remote", "erp", "--reason", "gone") == "1 discarded.\n"
    assert outbox("retry", "--parked") == "2 due now.\n"
    assert sorted(AuditEntry.objects.values_list("action", flat=True)) == ["discarded", "retried", "retried"]


def test_a_remote_is_added_changed_and_paused(receiver, monkeypatch):
    pipe(monkeypatch, b"the-token\r\n")
    said = outbox("remote", "add", "crm", receiver.url, "--token", "-", "--signing-secrets", "new", "--rate-limit", 5)
    assert (remote().get_endpoint().token, remote().get_endpoint().signing_secrets) == (
        "the-token",
        (said.split()[-1],),
    )
    old = said.split()[-1]
    new = outbox("remote", "set", "crm", "--signing-secrets", f"new,{old}").split()[-1]
    assert remote().get_endpoint().signing_secrets == (new, old)
    outbox("remote", "set", "crm", "--rate-limit", "", "--url", receiver.url + "/v2")
    assert (remote().rate_limit, remote().get_endpoint().token) == (None, "the-token")
    assert outbox("remote", "pause", "crm") == "crm is now paused.\n"
    assert outbox("remote").splitlines()[1].split() == ["crm", "paused", "api", receiver.url + "/…"]
    for arguments, cause in (
        (["add", "crm", receiver.url], "already"),
        (["set", "crn", "--timeout", "1"], "no remote named"),
        (["set", "crm", "--retry-attempts", "1.5"], "retry-attempts must be a whole number"),
        (["add", "erp", "erp.example"], "URL must start with"),
    ):
        with pytest.raises(CommandError, match=cause):
            outbox("remote", *arguments)


def test_prune_trims_payloads_keeps_keys_longer_and_never_touches_what_is_owed(crm, clock):
    crm.script(410)
    parked = emit(0)
    api.flush()
    emit(1, key="k", stream="s")
    referenced = Invoice.objects.create(notice=emit(2)).notice
    api.flush()
    api.set_mode("crm", "paused", actor="ada")
    assert outbox("prune") == "Nothing was old enough.\n"
    clock.shift(timedelta(days=31))
    assert outbox("prune") == "payloads: 2, stream_locks: 1, attempts: 2\n"
    assert (emit(1, key="k").state, StreamLock.objects.count()) == ("delivered", 0)
    clock.shift(timedelta(days=365))
    assert outbox("prune") == "messages: 1\n"
    assert set(Message.objects.all()) == {parked, referenced}
    assert (Attempt.objects.get().subject_id, AuditEntry.objects.count()) == (parked.pk, 1)
    assert (bytes(fresh(parked).body), sorted(numbers(crm))) == (b'{"n":0}', [0, 1, 2])


@pytest.mark.parametrize(
    "arguments", [["retry"], ["replay"], ["remote", "set", "crm"], ["emit", "crm", "/", "{}", "--lines", "--key", "k"]]
)
def test_a_mistake_that_the_parser_cannot_see_exits_as_its_own_do(crm, arguments):
    with pytest.raises(CommandError) as caught:
        outbox(*arguments)
    assert caught.value.returncode == 2
