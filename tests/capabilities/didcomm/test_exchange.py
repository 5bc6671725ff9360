"""Decisions over DIDComm, against the fake registry and the fake mediator."""

import json
import re
from datetime import datetime, timedelta

import pytest
from django.db import DatabaseError

from capabilities import api, wire
from capabilities.didcomm import envelopes, fake_dids, identity
from capabilities.kinds import projections
from capabilities.models import DriftCheck
from capabilities.options import options
from capabilities.testing import assert_converged
from outbox import api as outbox
from outbox.core import clock as our_clock
from outbox.models import Attempt, Remote
from outbox.testing import Receiver, Response
from tests.capabilities.didcomm.unreliable import STRANGER, forgeries
from tests.capabilities.helpers import POLLS, acknowledged, compare, decision, disable, enable, project, writes
from tests.support.helpers import command
from tests.support.pages import page

pytestmark = pytest.mark.only_on("sqlite")


def inbox(route):
    acknowledged()
    return route.mediator.inboxes.get(options().did, {})


def time_out_after(route, clock, polls=1):
    """Let the timeout pass once the mediator has been asked for the reply so many times after each forward."""
    mediator, forward, left = route.mediator, route.mediator.forward, []

    def forward_and_count(request):
        forward(request)
        left[:] = range(polls + 1)

    def answer(request):
        if left and left.pop() == 1:
            clock.shift(15)
        return mediator(request)

    mediator.forward, route.receiver.default = forward_and_count, answer


def problem(status, code, comment="No.", **more):
    return Response(status, body={"message": json.dumps({"code": code, "comment": comment, **more})})


@pytest.mark.parametrize(
    ("how", "curve"), [("direct", "X25519"), ("plain", "P-256"), ("affinidi", "X25519"), ("affinidi", "secp256k1")]
)
def test_decisions_and_drift_checks_reach_the_registry(connect, configure, polls, how, curve):
    if curve != "X25519":
        configure(**json.loads(command("capabilities", "keygen", "--agreement", curve)))
    route = connect(how, curve)
    route.registry.keys[options().key_id] = options().signing_key.public
    assert outbox.check_remote("registry", actor="ada").ok
    enable("polls", "1.0")
    project()
    disable("polls")
    enable("polls", "2.0", config={"quorum": 3})
    project()
    route.registry.forget()
    api.check_drift(actor="ada")
    assert (compare()["drifted"], project()) == (1, {"projected": 1})
    assert_converged(route.registry)
    assert writes(route.registry) == ["enable", "disable", "enable", "enable"]
    assert how == "direct" or inbox(route) == {}
    has_token = {each.headers.get("Authorization") == "Bearer a-registry-token" for each in route.receiver.requests}
    assert has_token == {how != "affinidi"}


def test_a_request_is_sent_as_the_binding_and_affinidi_require(connect):
    route = connect()
    enable()
    project()
    acknowledged()
    paths = [each.path.removeprefix("/mediator/v1") for each in route.receiver.requests]
    assert paths == ["/authenticate/challenge", "/authenticate", "/inbound", "/inbound", "/inbound"]
    login, forward, pickup, receipt = (
        route.agent.open(each.json(), route.mediator.party) for each in route.receiver.requests[1:]
    )
    request = route.agent.open(forward["attachments"][0]["data"]["json"], route.agent.party)
    document = request["body"]
    assert [each["type"] for each in (login, forward, request, pickup, receipt)] == [
        "https://affinidi.com/atm/1.0/authenticate",
        "https://didcomm.org/routing/2.0/forward",
        "https://trusttasks.org/binding/didcomm/0.1/envelope",
        "https://didcomm.org/messagepickup/3.0/delivery-request",
        "https://didcomm.org/messagepickup/3.0/messages-received",
    ]
    assert (request["thid"], request["to"], request["from"]) == (document["id"], [route.registry.did], options().did)
    assert request["id"] != document["id"]
    assert document["proof"]["proofPurpose"] == "authentication"
    issued, expires = (datetime.fromisoformat(document[name]) for name in ("issuedAt", "expiresAt"))
    assert timedelta(minutes=5) <= expires - issued < timedelta(minutes=6)
    assert {each["expires_time"] - each["created_time"] for each in (login, forward, request)} == {300}
    logged = Attempt.objects.get().reply
    assert re.findall(r"\d\. (\w+)", logged) == ["Resolving", "Resolving", "Logging", "Forwarding", "Collecting"]


def test_a_reply_is_acknowledged_only_once_it_is_recorded(connect, monkeypatch):
    route, record, waiting = connect(), projections._record, []

    def fail_once(*arguments):
        record(*arguments)
        waiting.append(len(inbox(route)))
        if len(waiting) == 1:
            raise DatabaseError

    monkeypatch.setattr(projections, "_record", fail_once)
    enable()
    project()
    assert (waiting, inbox(route), decision().state) == ([1, 1], {}, "applied")


def test_workers_that_share_the_inbox_each_get_their_own_reply(connect):
    route, slugs = connect(), [f"module-{number}" for number in range(12)]
    forward = route.mediator.forward
    route.mediator.forward = lambda request: [forward(request), forward(request)]
    for slug in slugs:
        api.register_module(POLLS | {"capability": slug})
        enable(slug, "1.0")
    assert project() == {"projected": 12}
    assert (writes(route.registry), inbox(route)) == (["enable"] * 12, {})


def test_no_forged_reply_is_an_answer_behind_a_mediator(connect, clock):
    route = connect()

    def forge(request):
        for make in forgeries(request["body"], route.agent).values():
            route.mediator.store(request["from"], make())

    route.mediator.forward = forge
    time_out_after(route, clock, polls=2)
    enable()
    project()
    assert decision().last_error.startswith(
        "Collecting the registry's reply from the mediator failed: None came in 15 s"
    )
    assert "A message was ignored, because" in decision().last_error
    assert (decision().state, decision().attempts, bool(decision().unanswered_at)) == ("pending", 0, True)


def test_no_forged_reply_is_an_answer_on_the_direct_route(connect):
    route, names = connect("direct"), []

    def answer(request):
        made = forgeries(route.agent.open(request.json(), route.agent.party)["body"], route.agent)
        names.extend([] if names else made)
        return Response(body=made[names.pop()]())

    route.receiver.default = answer
    outbox.check_remote("registry", actor="ada")
    while names:
        result = wire.ask(Remote.objects.get(), "enable", {"capability": "git-trust", "version": "0.1"})
        assert (result.unsure, result.permanent, "The reply was ignored" in result.error) == (True, False, True)


def test_a_late_reply_is_no_answer_to_the_next_request_and_is_deleted_once_nobody_waits_for_it(connect, clock):
    route = connect()
    time_out_after(route, clock)
    route.registry.lag()
    enable()
    project()
    route.registry.land()
    route.receiver.default = route.mediator
    disable()
    project()
    assert_converged(route.registry)
    assert len(inbox(route)) == 1
    clock.shift(41)
    compare()
    assert inbox(route) == {}


def test_late_replies_from_before_the_clock_was_set_back_do_not_block_the_inbox(connect, clock, monkeypatch):
    monkeypatch.setattr("capabilities.didcomm.mediator.BATCH", 1)
    route, now = connect(), our_clock.now
    time_out_after(route, clock)
    route.registry.lag()
    enable()
    project()
    route.registry.land()
    monkeypatch.setattr(our_clock, "now", lambda: now() - timedelta(hours=1))
    time_out_after(route, clock, polls=4)
    disable()
    project()
    assert (decision().state, decision().last_error, inbox(route)) == ("applied", "", {})


def test_a_request_that_a_mediator_keeps_for_too_long_is_not_carried_out(connect, clock):
    route = connect()
    time_out_after(route, clock)
    route.registry.lag()
    enable()
    project()
    clock.shift(301)
    route.registry.land()
    assert route.registry.enabled == {}


@pytest.mark.parametrize(("count", "size", "left"), [(98, 1, 98), (100, 1, 0), (2, 30_000, 0)])
def test_other_messages_stay_unless_they_keep_the_reply_from_being_delivered(connect, monkeypatch, count, size, left):
    route = connect()
    if size > 1:
        monkeypatch.setattr(envelopes, "MAX_BYTES", 100_000)
    for _ in range(count):
        route.mediator.store(options().did, envelopes.pack("note", {"text": "x" * size}, STRANGER, identity.party()))
    enable()
    assert (project(), len(inbox(route))) == ({"projected": 1}, left)


def test_a_token_is_kept_until_it_is_refused_and_is_never_logged(connect):
    route = connect()
    for decide in (enable, disable, lambda: (acknowledged(), route.mediator.tokens.clear(), enable())):
        decide()
        assert project() == {"projected": 1}
    assert sum(each.path.endswith("/challenge") for each in route.receiver.requests) == 2
    assert not any(token in str(list(Attempt.objects.values())) for token in route.mediator.tokens)


@pytest.mark.parametrize(
    ("at", "answer", "state", "attempts", "unsure", "said"),
    [
        (0, problem(403, "e.p.authentication.blocked"), "failed", 1, False, "Logging in to the mediator failed: No "),
        (0, Response(body={"data": 5}), "pending", 1, False, "The mediator sent no challenge"),
        (1, Response(body={"data": {"access_token": "a\r\nb"}}), "pending", 1, False, "sent no access token"),
        (1, Response(None), "pending", 0, False, "Logging in to the mediator failed"),
        (2, problem(403, "e.p.authorization.access_list.denied"), "failed", 1, False, "our DID on its access list"),
        (2, problem(503, "e.p.limits.queue.recipient"), "pending", 0, True, "whether it is running"),
        (2, problem(400, "e.p.message.expired", "At {1}, {2}", args=["noon"]), "pending", 1, False, "At noon, ? ("),
        (2, Response(None), "pending", 0, True, "Forwarding the request through the mediator failed"),
        (3, problem(403, "e.p.authorization.local"), "failed", 1, True, "Collecting the registry's reply"),
        (3, Response(202), "failed", 1, True, "does not answer message pickup 3.0"),
        (3, Response(502), "applied", 1, False, ""),
        (0, problem(500, "e.p.database"), "pending", 1, False, "(e.p.database)"),
        (3, problem(500, "e.p.database"), "applied", 1, False, ""),
    ],
)
def test_a_failure_names_its_step_and_what_to_do(connect, at, answer, state, attempts, unsure, said):
    route = connect()
    route.receiver.script(*[route.mediator] * at, answer)
    enable()
    project()
    row = decision()
    assert (row.state, row.attempts, bool(row.unanswered_at), said in row.last_error) == (state, attempts, unsure, True)


def test_the_registrys_own_problem_report_is_shown(connect):
    route, report = connect(), {"code": "e.p.trust.crypto", "comment": "Unknown key\n{1}", "args": ["#2"]}

    def complain(request):
        ours, thread = identity.party(), request["thid"]
        route.mediator.store(
            ours.did, envelopes.pack(envelopes.PROBLEM_REPORT, report, route.agent.party, ours, pthid=thread)
        )

    route.mediator.forward = complain
    enable()
    project()
    assert decision().last_error.startswith("The registry reported a problem: Unknown key #2 (e.p.trust.crypto). Check")
    assert (decision().state, inbox(route)) == ("failed", {})


def test_an_address_that_a_did_names_is_guarded(connect, settings):
    route = connect()
    settings.OUTBOX = settings.OUTBOX | {"ALLOWED_NETWORKS": []}
    enable()
    project()
    assert ("127.0.0.1 is not a public address" in decision().last_error, route.receiver.requests) == (True, [])


@pytest.mark.parametrize(
    ("did", "said"),
    [
        (fake_dids.registry_party(curve="P-256").did, "our key is X25519, and did:peer:2.E"),
        (fake_dids.registry_party(fake_dids.registry_party(STRANGER)).did, "more than one mediator"),
        ("did:ethr:0x1", "Resolving the registry's DID did:ethr:0x1 failed: Only did:key"),
    ],
)
def test_a_registry_that_cannot_be_spoken_to_fails_by_cause(connect, configure, did, said):
    route = connect()
    configure(REGISTRY_DID=did)
    enable()
    project()
    assert (decision().state, said in decision().last_error, route.receiver.requests) == ("failed", True, [])


def test_a_routing_key_names_the_mediator_too(connect, configure):
    route = connect("plain")
    endpoint = {"uri": f"{route.receiver.url}/in", "routingKeys": list(route.mediator.party.keys)}
    route.agent.party = fake_dids.party("registry", {"type": "DIDCommMessaging", "serviceEndpoint": [endpoint]})
    route.registry.did = route.agent.party.did
    configure(REGISTRY_DID=route.registry.did)
    enable()
    assert (project(), {each.path for each in route.receiver.requests}) == ({"projected": 1}, {"/in"})


def test_staff_see_the_transport_and_test_the_whole_path(connect, client, root, clock):
    route = connect()
    assert re.search(r"copied to did:peer:2\S+…\S+ over DIDComm", page(client, "/office/capabilities/moduledecision/"))
    route.receiver.script(problem(403, "e.p.authentication.blocked"), problem(403, "e.p.authentication.blocked"))
    api.check_drift(actor="ada")
    compare()
    failed = outbox.check_remote("registry", actor="ada")
    assert (failed.ok, failed.text.startswith("Logging in to the mediator failed")) == (False, True)
    passed = outbox.check_remote("registry", actor="ada")
    assert (passed.ok, "answered over DIDComm" in passed.text, inbox(route)) == (True, True, {})
    clock.shift(6)
    compare()
    assert (DriftCheck.objects.get().last_error, writes(route.registry)) == ("", [])


def test_the_mediators_token_goes_only_to_the_url_that_the_mediator_names(connect, configure):
    route = connect()
    with Receiver() as other:
        endpoint = {"uri": other.url, "routingKeys": list(route.mediator.party.keys)}
        route.agent.party = fake_dids.party("registry", {"type": "DIDCommMessaging", "serviceEndpoint": endpoint})
        route.registry.did = route.agent.party.did
        configure(REGISTRY_DID=route.registry.did)
        enable()
        project()
        acknowledged()
        assert ([each.headers.get("Authorization") for each in other.requests], decision().state) == ([], "applied")


def test_a_failure_is_recorded_whatever_characters_the_mediators_did_has(connect, configure):
    connect()
    configure(REGISTRY_DID=fake_dids.party("registry", fake_dids.service("did:x:\0\ud800\n3. Sent")).did)
    enable()
    project()
    assert decision().state == "failed"
    assert Attempt.objects.get().reply.endswith("\n2. Resolving the mediator's DID did:x:\ufffd\ufffd 3. Sent")


@pytest.mark.parametrize(("code", "is_reply_later"), [("w.m.msg.odd", True), ("e.p.msg.repeated", False)])
def test_a_problem_report_does_not_hide_the_reply(connect, code, is_reply_later):
    route, ours, held = connect(), identity.party(), []
    forward = route.mediator.forward

    def complain(request):
        report = envelopes.pack(
            envelopes.PROBLEM_REPORT, {"code": code}, route.agent.party, ours, pthid=request["thid"]
        )
        route.mediator.store(ours.did, report)
        (held.append if is_reply_later else forward)(request)

    def answer(request):
        waiting, held[:] = held[:], []
        response = route.mediator(request)
        for each in waiting:
            forward(each)
        return response

    route.mediator.forward, route.receiver.default = complain, answer
    enable()
    project()
    assert (decision().state, inbox(route)) == ("applied", {})


def test_the_times_that_others_check_are_not_taken_from_a_wrong_database_clock(connect, polls, monkeypatch):
    route, now = connect("affinidi"), our_clock.now
    monkeypatch.setattr(our_clock, "now", lambda: now() - timedelta(hours=1))
    enable()
    project()
    assert_converged(route.registry)
    assert datetime.fromisoformat(wire.document_for("list", {})["expiresAt"]) > now()
