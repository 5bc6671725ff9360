import logging
import re
from datetime import timedelta
from decimal import Decimal

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from escrow import actions, api, intake, jobs, signals
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Account, BadRow, Crossing, Feed, Transfer
from outbox import api as outbox
from outbox.core.budget import Budget
from outbox.engine import clock_steps
from outbox.messages import emitting, storing
from outbox.models import Attempt, Message, Remote
from outbox.testing import Response, drain
from tests import clocks
from tests.support.helpers import Gate, command, emit_numbers, in_background
from tests.support.processes import until

clock = clocks.clock

ADA = "@ada:example.org"


def fund(amount, account=ADA):
    api.credit(account, amount, external_id=f"top-up {Transfer.objects.count()}")


def poll():
    """Poll and decide, and leave the verdicts unsent."""
    return jobs.run_crossings(Budget(30))


def the_crossing():
    return Crossing.objects.get()


def test_a_buy_in_is_claimed_debited_and_answered(casino, heard):
    decided = heard(signals.crossing_decided)
    fund(Decimal("100.50"))
    casino.offer("buyin", ADA, 40, guid="g")
    assert drain() == {"settled": 1, "delivered": 1}
    assert [(each.method, each.path, each.body) for each in casino.server.requests] == [
        ("GET", "/api/games/escrow/pending", b""),
        ("POST", "/api/games/escrow/claim", b'{"guid":"g"}'),
        ("POST", "/api/games/escrow/settled", b'{"guid":"g","ok":true,"balance_after":60.50}'),
    ]
    assert {each.headers["Authorization"] for each in casino.server.requests} == {"Bearer the-token"}
    assert (api.balance(ADA), Account.objects.get(name="chips:casino", system=True).balance) == (Decimal("60.5"), 40)
    assert [(call["crossing"].guid, call["crossing"].state) for call in decided] == [("g", "settled")]
    assert (drain(), list(Crossing.objects.owed())) == ({}, [])


def test_one_accounts_crossings_go_in_the_order_offered(casino):
    guids = [casino.offer(kind, ADA, 10) for kind in ["cashout", "buyin"] * 5]
    drain()
    assert [casino.verdicts[guid][0]["balance_after"] for guid in guids] == [10, 0] * 5


def test_the_paths_are_settings(casino, settings):
    settings.ESCROW |= {"PENDING_PATH": "/p", "CLAIM_PATH": "c", "SETTLED_PATH": "/s"}
    casino.offer("cashout", ADA, 1)
    drain()
    assert [request.path for request in casino.server.requests] == ["/p", "/c", "/s"]


def test_guids_cannot_collide_with_a_callers_ids(casino):
    api.credit(ADA, 1, external_id="g")
    outbox.emit("casino", "/hook", {}, key="g")
    casino.offer("cashout", ADA, 10, guid="g")
    poll()
    assert (api.balance(ADA), Message.objects.count()) == (11, 2)


@pytest.mark.parametrize("guid", ["siege_start:7", "7", "a/b?c=%20 d", "ü" * 255], ids=len)
def test_a_guid_is_any_printable_text(casino, clock, guid):
    paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}
    api.order_handler("casino", **paths, accepts=["ok"])(lambda ticket: ticket.debit(ADA, 1) and api.Verdict("ok"))
    fund(1)
    for offer in [lambda: casino.offer("cashout", ADA, 10, guid=guid)] * 2 + [lambda: casino.order(guid=guid)] * 2:
        offer()
        clock.shift(31)
        drain()
        casino.crossings.clear()
    assert (api.balance(ADA), [verdict["guid"] for verdict in casino.verdicts[guid]]) == (10, [guid] * 4)
    assert "settled already" in command("escrow", "recover", "casino", guid, "cashout", ADA, 10, "--reason", "r")


def test_it_acts_on_the_claims_reply_and_never_on_the_polled_copy(casino):
    casino.offer("cashout", ADA, 7, guid="g")
    casino.instead["pending"] = Response(body=[{"guid": "g", "matrix_user": "@bob:x", "kind": "cashout", "amount": 99}])
    drain()
    assert (api.balance(ADA), api.balance("@bob:x"), the_crossing().flag) == (7, 0, "")


def test_a_row_that_the_remote_has_decided_is_noted_and_moves_nothing(casino):
    casino.offer("cashout", ADA, 7, guid="g")
    casino.instead["claim"] = Response(body={"guid": "g", "state": "settled"})
    assert [drain(), drain()] == [{"closed": 1}, {}]
    assert (the_crossing().state, api.balance(ADA), casino.verdicts) == ("closed", 0, {})
    assert not Crossing.objects.owed().exists()
    casino.instead["claim"] = 500
    drain()
    assert Crossing.objects.needing_attention().get().state == "offered"


CLAIM = {"guid": "bad", "matrix_user": ADA, "kind": "cashout", "amount": 5, "state": "claimed"}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Response(body=CLAIM | {"guid": "other"}), "another guid"),
        (Response(body=CLAIM | {"state": None}), "no state"),
        (Response(body=CLAIM | {"matrix_user": ""}), "matrix_user is empty"),
        (Response(body=CLAIM | {"matrix_user": "a\0"}), "cannot be printed"),
        (Response(body=CLAIM | {"padding": "x" * 20_000}), "longer than"),
        (Response(body=[CLAIM]), "not an object"),
        (Response(body=b"<html>"), "not JSON"),
        (Response(500, body=CLAIM), "HTTP 500"),
        (404, "HTTP 404"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_claim_moves_nothing_stops_no_other_is_shown_and_is_tried_at_the_next_offer(casino, answer, cause):
    casino.offer("cashout", ADA, 5, guid="bad")
    good = casino.offer("cashout", ADA, 1)
    casino.instead["claim"] = lambda request: answer if request.json()["guid"] == "bad" else casino(request)
    drain()
    drain()
    bad = Crossing.objects.needing_attention().get()
    assert (cause in bad.last_error, api.balance(ADA), list(casino.verdicts)) == (True, 1, [good])
    assert (len(casino.sent_to("claim")), Attempt.objects.about(bad).count()) == (3, 1)
    casino.instead.clear()
    drain()
    assert (api.balance(ADA), list(Crossing.objects.needing_attention())) == (6, [])


def test_a_failing_row_that_is_no_longer_offered_is_closed(casino):
    casino.offer("cashout", ADA, 5)
    casino.instead["claim"] = 500
    drain()
    casino.crossings.clear()
    drain()
    assert (the_crossing().state, len(casino.sent_to("claim"))) == ("closed", 1)


def test_a_fault_of_ours_undoes_the_transfer_gives_no_verdict_and_stops_no_other(casino, monkeypatch):
    def store(remote, drafts, **options):
        assert drafts[0].key != "bad"
        return real(remote, drafts, **options)

    real = storing.store
    casino.offer("cashout", ADA, 5, guid="bad")
    casino.offer("cashout", "@bob:x", 1, guid="good")
    with monkeypatch.context() as patch:
        patch.setattr(storing, "store", store)
        drain()
    assert (api.balance(ADA), list(casino.verdicts)) == (0, ["good"])
    drain()
    assert (api.balance(ADA), len(casino.verdicts["bad"])) == (5, 1)


@pytest.mark.parametrize("mode", ["paused", "off"])
def test_the_verdict_is_queued_whatever_the_mode_has_become_and_polls_then_stop(casino, mode):
    def claim(request):
        with in_background(lambda: outbox.set_mode("casino", mode, actor="ada")):
            return casino(request)

    casino.instead["claim"] = claim
    guid = casino.offer("cashout", ADA, 5)
    drain()
    drain()
    assert (api.balance(ADA), len(casino.server.requests)) == (5, 2)
    assert list(Crossing.objects.needing_attention()) == [the_crossing()]
    outbox.set_mode("casino", "active", actor="ada")
    outbox.flush()
    assert (len(casino.verdicts[guid]), list(Crossing.objects.needing_attention())) == (1, [])


def test_a_refused_buy_in_offered_again_after_a_top_up_takes_nothing(casino):
    fund(10)
    casino.offer("buyin", ADA, 40, guid="g")
    drain()
    fund(100)
    casino.offer("buyin", ADA, 40, guid="g")
    drain()
    refusal = {"guid": "g", "ok": False, "reason": "insufficient_funds", "balance_after": 10}
    assert (casino.verdicts["g"], api.balance(ADA)) == ([refusal] * 2, 110)


def test_buy_ins_go_down_to_the_floor(casino, settings):
    settings.ESCROW |= {"BUYIN_FLOOR": -50}
    guids = [casino.offer("buyin", ADA, amount) for amount in (50, 1)] + [casino.offer("cashout", ADA, 5)]
    drain()
    told = [(casino.verdicts[guid][0]["ok"], casino.verdicts[guid][0]["balance_after"]) for guid in guids]
    assert told == [(True, -50), (False, -50), (True, -45)]


@pytest.mark.parametrize(
    ("kind", "amount", "reason"),
    [
        (b'"gift"', b"5", "unknown_kind"),
        (b'"BUYIN"', b"5", "unknown_kind"),
        (b"null", b"5", "unknown_kind"),
        *[
            (b'"cashout"', amount, "invalid_amount")
            for amount in b'0 -5 1.5 "5" true null NaN 1e13 1e99999999999999999999'.split()
        ],
        (b'"cashout"', b"5.0000000000000000001", "invalid_amount"),
        (b'"cashout"', b"5.0", None),
    ],
)
def test_a_kind_or_an_amount_that_makes_no_sense_is_refused(casino, kind, amount, reason):
    fund(3)
    casino.offer("cashout", ADA, 5, guid="g")
    row = b'{"guid":"g","matrix_user":"%b","kind":%b,"amount":%b,"state":"claimed","new":[1]}'
    casino.instead["claim"] = Response(body=row % (ADA.encode(), kind, amount))
    drain()
    [verdict] = casino.verdicts["g"]
    assert (verdict["ok"], verdict.get("reason")) == (not reason, reason)
    assert verdict["balance_after"] == api.balance(ADA) == (3 if reason else 8)


def test_malformed_rows_are_shown_once_and_stop_no_other(casino, caplog):
    casino.offer("cashout", ADA, 5, guid="g")
    deep = b'{"guid":"deep","a":' + b"[" * 50 + b"]" * 50 + b"}"
    rows = (
        b'[7, null, {"guid": ""}, {"guid": "\\u0000 the-token"}, {"guid": 1}, %b, {"guid": "g"}, {"guid": "g"}]' % deep
    )
    casino.instead["pending"] = Response(body=rows)
    drain()
    assert actions.dismiss(BadRow.objects.first(), actor="ada")
    drain()
    assert (api.balance(ADA), BadRow.objects.count(), BadRow.objects.filter(dismissed=False).count()) == (5, 6, 5)
    assert [record.event for record in caplog.records] == ["escrow.bad_row"] * 6
    assert "the-token" not in str(list(BadRow.objects.values()))


def test_a_flood_of_bad_rows_is_capped(casino):
    casino.instead["pending"] = Response(body=list(range(5000)))
    drain()
    drain()
    assert BadRow.objects.count() == intake.MAX_BAD_ROWS


@pytest.mark.parametrize("fate", ["parked", "delivered", "pruned"])
def test_a_verdict_goes_out_again_byte_for_byte_when_its_crossing_is_offered_again(casino, clock, fate):
    casino.offer("cashout", ADA, 5, guid="g")
    casino.instead["settled"] = 410 if fate == "parked" else 200
    drain()
    assert Crossing.objects.needing_attention().count() == (fate == "parked")
    if fate == "pruned":
        clock.shift(timedelta(days=400))
        call_command("outbox", "prune")
        assert Message.objects.get().body is None
    fund(100)
    casino.instead.clear()
    drain()
    first, again = casino.sent_to("settled")
    assert (again.body, again.headers["webhook-id"]) == (first.body, first.headers["webhook-id"])
    assert (api.balance(ADA), Message.objects.get().state) == (105, "delivered")


def test_a_remote_that_keeps_offering_is_answered_at_a_bounded_rate(casino, clock):
    casino.offer("cashout", ADA, 5)
    casino.instead["settled"] = 200
    for _ in range(60):
        drain()
        clock.shift(3)
    assert 5 <= len(casino.sent_to("settled")) <= 9
    assert Transfer.objects.count() == 1


@pytest.mark.parametrize("terms", [("cashout", ADA, 500), ("buyin", ADA, 5), ("cashout", "@bob:x", 5)])
def test_a_decided_crossing_offered_on_other_terms_is_flagged_and_gets_no_answer(casino, terms):
    casino.offer("cashout", ADA, 5, guid="g")
    drain()
    casino.offer(*terms, guid="g")
    drain()
    flagged = Crossing.objects.needing_attention().get()
    assert flagged.flag == f"Offered again on other terms: {terms[0]} of {terms[2]}.00 for {terms[1]}."
    assert (Transfer.objects.count(), flagged.amount, len(casino.verdicts["g"])) == (1, 5, 1)
    assert actions.dismiss(flagged, actor="ada")
    assert not Crossing.objects.needing_attention().exists()


def test_a_verdict_goes_ahead_of_any_backlog_and_cannot_be_discarded(casino, declare):
    declare("casino", CONCURRENCY=1)
    emit_numbers(5, remote="casino", priority=emitting.MAX_PRIORITY)
    casino.offer("cashout", ADA, 5)
    poll()
    assert outbox.discard(Message.objects.filter(key=the_crossing().guid), actor="ada", reason="no") == 0
    outbox.flush()
    assert casino.server.requests[2].path.endswith("settled")


def test_a_verdict_does_not_wait_for_an_open_breakers_next_probe(casino):
    casino.instead["/hook"] = 503
    emit_numbers(3, remote="casino")
    outbox.flush()
    Remote.objects.update(probe_at=Remote.objects.get().probe_at + timedelta(hours=1))
    guid = casino.offer("cashout", ADA, 5)
    drain()
    assert len(casino.verdicts[guid]) == 1


def test_a_hanging_claim_stops_no_other_account(casino):
    gate = Gate(500)
    casino.instead["claim"] = lambda request: gate(request) if request.json()["guid"] == "slow" else casino(request)
    casino.offer("cashout", "@bob:x", 1, guid="slow")
    casino.offer("cashout", "@bob:x", 1)
    casino.offer("cashout", ADA, 5)
    with in_background(poll), gate:
        until(lambda: api.balance(ADA) == 5)
        assert api.balance("@bob:x") == 0


@pytest.mark.parametrize("answer", [500, 404, Response(body={"rows": []}), Response(body=b"{"), Response(None)])
def test_a_failing_poll_is_logged_when_it_starts_and_when_it_clears(casino, caplog, answer):
    caplog.set_level(logging.INFO, "waybill")
    casino.instead["pending"] = answer
    for _ in range(4):
        drain()
    assert Feed.objects.get().last_error
    casino.instead.clear()
    for _ in range(4):
        drain()
    events = [record.event for record in caplog.records if not record.event.startswith("breaker.")]
    assert events == ["escrow.poll_failing", "escrow.poll_recovered"]
    assert (len(casino.server.requests), Attempt.objects.count()) == (8, 1)


def test_it_all_works_inside_a_tests_transaction(casino):
    with transaction.atomic():
        guid = casino.offer("cashout", ADA, 5)
        drain()
        assert (api.balance(ADA), len(casino.verdicts[guid])) == (5, 1)


@pytest.mark.parametrize(("failures", "funded"), [(2, True), (3, False)])
def test_a_buy_in_waits_a_few_polls_for_the_cash_out_that_pays_for_it(casino, failures, funded):
    answers = [500] * failures
    casino.instead["claim"] = lambda request: answers.pop() if answers else casino(request)
    casino.offer("cashout", ADA, 5)
    buyin = casino.offer("buyin", ADA, 5)
    for _ in range(4):
        drain()
    assert (casino.verdicts[buyin][0]["ok"], len(casino.verdicts)) == (funded, 2)


@pytest.mark.parametrize("poison", [b"9" * 5000, b'"\xff"', b"1e99999999999999999999"], ids=len)
def test_a_value_that_is_hard_to_parse_costs_no_other_row(casino, poison):
    casino.offer("cashout", ADA, 5, guid="g")
    casino.instead["pending"] = Response(body=b'\xef\xbb\xbf[{"guid": %b}, {"guid": "g"}]' % poison)
    drain()
    assert (api.balance(ADA), BadRow.objects.count()) == (5, 1)


def test_a_crossing_that_a_claim_closed_rejoins_its_accounts_queue_when_it_returns(casino):
    casino.offer("cashout", ADA, 5, guid="g")
    casino.instead["claim"] = Response(body={"guid": "g", "state": "expired"})
    drain()
    buyin, gate = casino.offer("buyin", ADA, 5), Gate(casino)
    other = casino.offer("cashout", "@bob:x", 1)
    casino.instead["claim"] = lambda request: (gate(request) if request.json()["guid"] == "g" else casino)(request)
    with in_background(drain), gate:
        until(Crossing.objects.filter(guid=other, state="settled").exists)
        assert Crossing.objects.filter(guid=buyin, state="offered", lease=None).exists()
    assert casino.verdicts[buyin] == [{"guid": buyin, "ok": True, "balance_after": 0}]


@pytest.mark.only_on("sqlite")
def test_a_poll_finds_its_rows_through_an_index_that_passes_over_history(casino):
    api.order_handler("casino", pending_path="/api/mischief/pending", claim_path="/c", accepts=["ok"])(dict)
    casino.offer("buyin", ADA, 5)
    with CaptureQueriesContext(connection) as queries:
        drain()
    selects = [each["sql"] for each in queries if re.match(r"(SELECT|UPDATE).*escrow_(crossing|order)", each["sql"])]
    steps = {row[-1] for sql in selects for row in connection.cursor().execute(f"EXPLAIN QUERY PLAN {sql}").fetchall()}
    assert selects
    # That index holds only the rows that have a due time.
    steps = [step for step in steps if not step.endswith("COVERING INDEX escrow_crossing_due")]
    # These two read a list of values that the query itself gives.
    steps = [step for step in steps if step not in {"SCAN CONSTANT ROW", "SCAN v"}]
    assert [step for step in steps if step.startswith("SCAN") or step.endswith("(remote_id=?)")] == []


def test_a_verdict_is_repeated_at_once_after_the_clock_has_been_set_back(casino, clock):
    casino.offer("cashout", ADA, 5, guid="g")
    drain()
    clock_steps.catch_up()
    clock.shift(-3600)
    clock_steps.catch_up()
    clock.shift(10)
    casino.offer("cashout", ADA, 5, guid="g")
    drain()
    assert (len(casino.verdicts["g"]), api.balance(ADA)) == (2, 5)
