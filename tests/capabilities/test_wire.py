"""What we send, and what each reply is taken to mean."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from capabilities import proofs, wire
from capabilities.options import options
from capabilities.testing import Registry, assert_converged
from capabilities.transport import Exchange
from outbox.models import Attempt, AuditEntry, Remote
from outbox.testing import Receiver, Response
from tests.capabilities.helpers import DID, compare, decision, disable, enable, error, project, reply
from tests.support.helpers import seconds_until

ON = {"capability": "git-trust", "enabled": True}
ERROR = "https://trusttasks.org/spec/trust-task-error/0.1"


@pytest.fixture(scope="module")
def stand_in():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def ask(stand_in, settings):
    """Ask once, with no database."""
    key = proofs.new_secret_key()
    settings.CAPABILITIES = {"SIGNING_KEY": key, "REGISTRY": "r", "REGISTRY_DID": "did:web:registry.example"}

    def ask(answer, task="enable", payload=None):
        stand_in.script(answer)
        return wire.ask(Remote(name="r", url=stand_in.url), task, payload or {})

    return ask


def test_a_request_is_one_signed_document_with_only_the_members_of_its_schema(listener, declare, clock):
    declare("registry", URL=f"{listener.url}/prefix/")
    for decide in (enable, lambda: disable(reason="Café closed"), enable, disable):
        decide()
        project()
    clock.shift(3601)
    compare()
    documents = [request.json() for request in listener.requests]
    on = {"capability": "git-trust", "version": "0.1", "config": {"authority": DID}}
    tasks = [
        ("enable", on),
        ("disable", {"capability": "git-trust", "reason": "Café closed"}),
        ("enable", on),
        ("disable", {"capability": "git-trust"}),
        ("list", {"status": "enabled"}),
    ]
    family = "https://trusttasks.org/spec/governance/capability"
    assert [(each["type"], each["payload"]) for each in documents] == [(f"{family}/{t}/0.1", p) for t, p in tasks]
    assert len({each["id"] for each in documents}) == 5
    for request, document in zip(listener.requests, documents, strict=True):
        assert (request.method, request.path) == ("POST", "/prefix/trust-tasks")
        assert request.headers["Content-Type"] == "application/json"
        assert request.headers["Authorization"] == "Bearer a-registry-token"
        assert document.keys() == {"id", "type", "issuer", "recipient", "issuedAt", "payload", "proof"}
        assert (document["issuer"], document["recipient"]) == (DID, "did:web:registry.example")
        assert re.fullmatch(r"urn:uuid:[0-9a-f-]{36}", document["id"])
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", document["issuedAt"])
        assert proofs.verifies(document, options().signing_key.public)
        assert document["proof"] | {"proofValue": ""} == {
            "type": "DataIntegrityProof",
            "cryptosuite": "eddsa-jcs-2022",
            "proofPurpose": "assertionMethod",
            "verificationMethod": f"{DID}#key-1",
            "created": document["issuedAt"],
            "proofValue": "",
        }


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (reply(None, ON), "success"),
        *[(Response(status), "unsure") for status in (None, 200, 202, 204, 302, 400, 409, 422, 429, 500, 503)],
        *[(Response(200, body=body), "unsure") for body in (b"<html>", b"[" * 10**5, b" " * 2**21, [], {"type": 5})],
        *[(reply(None, ON, status), "unsure") for status in (202, 500)],
        (reply(wire.type_of("disable") + "#response", ON), "unsure"),
        (reply(wire.type_of("enable"), ON), "unsure"),
        *[(reply(None, ON, threadId=thread), "unsure") for thread in ("urn:uuid:other", None)],
        (reply(ERROR, {"code": "permissionDenied"}, 403, threadId="urn:uuid:other"), "unsure"),
        *[(reply(ERROR, payload, 422), "unsure") for payload in ({"code": 5}, {"code": " "}, None)],
        *[(error(code, 403), "unsure") for code in ("internalError", "internal_error")],
        (error("unavailable", 404), "transient"),
        (error("permissionDenied", 403, retryable=True), "transient"),
        *[(Response(status, body={"error": "no"}), "permanent") for status in (401, 403, 404)],
        *[(error("proofInvalid", status), "permanent") for status in (200, 202, 422, 500, 503)],
        *[(error(code), "permanent") for code in ("taskFailed", "somethingNew", "acl/grant:unavailable", ":")],
        (error("taskFailed", retryable="yes", message=5, retryAfter=5), "permanent"),
        (reply(ERROR, {"code": "governance/capability/enable:alreadyEnabled"}, 422, threadId=None), "unsure"),
        (reply(ERROR, {"code": "taskFailed", "message": "not_enabled: no"}, 422, threadId=None), "unsure"),
        (reply(ERROR, {"code": "malformedRequest"}, 400, threadId=None), "permanent"),
    ],
)
def test_a_reply_is_judged_by_its_body_first(ask, answer, kind):
    got = ask(answer)
    assert (bool(got.error), got.permanent, got.unsure) == (kind != "success", kind == "permanent", kind == "unsure")


@pytest.mark.parametrize(
    ("camel", "snake"),
    [
        ("alreadyEnabled", "already_enabled"),
        ("notEnabled", "not_enabled"),
        ("unknownCapability", "unknown_capability"),
        ("configInvalid", "config_invalid"),
    ],
)
def test_a_code_is_understood_in_each_spelling(ask, camel, snake):
    for answer in (
        error(f"governance/capability/enable:{camel}", message="why"),
        error(f"governance/capability/disable:{snake}", message="why"),
        error("taskFailed", message=f"{snake}: why"),
        error("task_failed", message=f"task failed: {snake}: why"),
    ):
        got = ask(answer)
        assert (got.code, got.error) == (camel, f"{camel}: why")
    for answer in (
        error("taskFailed", message=f"it is not {snake}: why"),
        error("permissionDenied", message=f"{snake}: why"),
        error(f"other/task:{camel}"),
    ):
        assert ask(answer).code != camel


@pytest.mark.parametrize("code", ["unsupportedType", "unsupported_version"])
def test_an_unsupported_task_is_explained(ask, code):
    got = ask(error(code))
    assert (got.permanent, "too old, or does not take this task over HTTPS" in got.error) == (True, True)


def test_a_registrys_retry_after_is_obeyed_for_up_to_an_hour(ask):
    def at(seconds):
        return (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")

    for value, seconds in [(at(1800), 1800), (at(10**7), 3600), (at(-50), 0), ("soon", 0), ("0001-01-01T00:00:00Z", 0)]:
        assert ask(error("unavailable", 503, retryAfter=value)).retry_after == pytest.approx(seconds, abs=60)
    assert ask(Response(429, headers={"Retry-After": "90"})).retry_after == 90


@pytest.mark.parametrize("spelling", ["camel", "snake", "message"])
def test_a_registry_that_agrees_already_is_a_success_in_each_spelling(registry, listener, spelling):
    registry.spelling = spelling
    registry.enabled["git-trust"] = {"version": "0.1", "config": {"authority": DID}}
    enable()
    project()
    assert_converged(registry)
    registry.forget()
    disable()
    project()
    assert_converged(registry)
    assert list(Attempt.objects.values_list("status", "outcome")) == [(422, "done")] * 2


def test_a_reply_of_the_wrong_state_is_transient_and_the_other_tasks_code_is_no_success(listener, clock):
    enable()
    for payload in (
        ON | {"enabled": False},
        ON | {"enabled": 1},
        ON | {"capability": "a"},
        ON | {"version": "9.9"},
        [],
    ):
        listener.script(reply(None, payload))
        project()
        assert (decision().state, "different state" in decision().last_error) == ("pending", True)
        clock.shift(4400)
    listener.script(error("governance/capability/disable:notEnabled"))
    project()
    assert decision().state == "failed"
    disable()
    listener.script(error("governance/capability/enable:alreadyEnabled"))
    project()
    assert decision().state == "failed"


def test_a_registrys_text_is_kept_as_one_short_line_with_no_secret(listener, caplog):
    listener.script(error("permissionDenied", message="a-registry-token\r\n\0\ud800\x1b[2J\u202e " + "x" * 5000))
    enable()
    project()
    said = decision().last_error
    assert said.startswith("permissionDenied: [secret] ")
    assert (said.isprintable(), len(said)) == (True, 400)
    assert said == AuditEntry.objects.get(action="projectionFailed").reason == Attempt.objects.get().error
    assert "a-registry-token" not in caplog.text + Attempt.objects.get().reply


class Pigeon:
    def exchange(self, remote, document):
        if document["payload"].get("reason"):
            raise KeyError("what it holds is not repeated")
        return Exchange(document={"type": f"{document['type']}#response", "threadId": document["id"], "payload": ON})


def test_one_dotted_path_names_another_transport(listener, settings):
    settings.CAPABILITIES = settings.CAPABILITIES | {"TRANSPORT": f"{__name__}.Pigeon"}
    enable()
    project()
    assert (decision().state, listener.requests) == ("applied", [])
    disable(reason="raise")
    project()
    assert (decision().state, decision().last_error) == ("pending", "Internal error (KeyError); see the log.")
    assert seconds_until(decision().due_at) > 0


def test_a_remote_for_files_cannot_be_the_registry(listener, declare, tmp_path):
    declare("registry", URL=tmp_path.as_uri(), TOKEN=None)
    enable()
    project()
    assert (decision().state, "is not http(s)" in decision().last_error) == ("failed", True)


def test_the_fake_registry_checks_what_a_real_one_would(ask):
    def altered(**changes):
        return lambda request: registry(replace(request, body=json.dumps(request.json() | changes).encode()))

    registry, on = Registry(), {"capability": "git-trust", "version": "0.1"}
    for changes, code in [
        ({"issuedAt": "2000-01-01T00:00:00Z"}, "proofInvalid"),
        ({"issuer": DID}, "proofInvalid"),
        ({"proof": None}, "proofRequired"),
        ({"recipient": DID}, "wrongRecipient"),
        ({"type": wire.type_of("rename")}, "unsupportedType"),
        ({"payload": on | {"manifest": {}}}, "malformedRequest"),
    ]:
        assert ask(altered(**changes), "enable", on).code == code
    assert ask(Registry(token="another"), "enable", on).error == "HTTP 401"
    assert ask(registry, "enable", on | {"version": "0.2"}).code == "unknownCapability"
    assert registry.enabled == {}

    def listed():
        statuses = ("enabled", "available", "all")
        return [len(ask(registry, "list", {"status": status}).payload["capabilities"]) for status in statuses]

    assert listed() == [0, 1, 1]
    assert ask(registry, "enable", on).payload["enabled"] is True
    assert listed() == [1, 0, 1]


def test_a_registry_that_takes_writes_only_over_didcomm_is_recognised(ask):
    got = ask(error("permissionDenied", 403, message="an unauthenticated caller cannot modify the registry"))
    assert (got.permanent, "Set TRANSPORT to DIDComm" in got.error) == (True, True)
