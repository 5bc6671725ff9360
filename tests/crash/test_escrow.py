"""Money under real processes: killed at every step, and racing."""

import signal

import pytest

from escrow.testing import Casino
from tests.support.helpers import shared_out
from tests.support.processes import until

pytestmark = pytest.mark.slow

SETTINGS = 'INSTALLED_APPS += ["escrow"]\nESCROW = {"REMOTES": ["casino"]}\n'
PRELUDE = """
import os, time, time_machine
from django.db.models.signals import post_save
from django.test.utils import setup_test_environment
from escrow import api, crossings, kinds, orders, signals
from escrow.models import Entry
from outbox.core.budget import Budget
from outbox.messages.kinds import Messages
from outbox.testing import drain

# The process then judges leases by its own clock, which the tests move.
setup_test_environment()

def die(*args, **kwargs):
    os.kill(os.getpid(), 9)

@api.order_handler("casino", pending_path="/api/mischief/pending", claim_path="/api/mischief/claim", accepts=["placed"])
def handle(ticket):
    ticket.debit("ada", 40)
    return api.Verdict("placed")

api.credit("ada", 100, external_id="opening")
"""
BOOKS = "from escrow.testing import *\nassert_reconciles()\nprint(api.balance('ada'))"


@pytest.fixture
def casino(project, receiver):
    receiver.default = casino = Casino()
    project.configure({"casino": {"URL": receiver.url}}, SETTINGS)
    return casino


def verdicts(receiver):
    return {request.body for request in receiver.requests if b'"ok"' in request.body or b'"status"' in request.body}


# In this order each step is cut on both databases: for a crossing on one, and for an order on the other.
CUTS = {
    "crossing after the claim": "crossings._act_on_terms = die",
    "order after its lease": "orders.Handler.decide = die",
    "order inside the transaction": "orders.Order.write_if_leased = die",
    "crossing inside the transaction": "post_save.connect(die, Entry)",
    "crossing after the commit": "signals.crossing_decided.connect(die)",
    "order after the commit": "signals.order_decided.connect(die)",
    "order after the verdict is sent": "kinds.orders.Orders.record_success = die",
    "crossing after the verdict is sent": "Messages.apply_many = die",
}


@pytest.mark.parametrize("cut", shared_out(CUTS))
def test_work_that_is_cut_off_and_run_again_makes_one_transfer_and_one_verdict(project, receiver, casino, cut):
    guid = casino.offer("buyin", "ada", 40) if cut.startswith("crossing") else casino.order()
    assert project.spawn(f"{PRELUDE}{CUTS[cut]}\ndrain()").wait() == -signal.SIGKILL
    heard_before = len(casino.verdicts.get(guid, []))
    assert heard_before == cut.endswith("is sent")
    assert project.run(f"{PRELUDE}time_machine.travel(time.time() + 30).start()\ndrain()\n{BOOKS}") == 60
    assert (project.count("escrow_transfer"), len(verdicts(receiver))) == (2, 1)
    assert casino.verdicts[guid][0].get("ok") or casino.verdicts[guid][0]["status"] == "placed"
    assert (
        project.count("outbox_message WHERE state <> 'delivered'")
        == project.count("escrow_order WHERE due_at IS NOT NULL")
        == 0
    )


def test_eight_processes_race_on_one_guid_and_on_one_account(project, receiver, casino):
    project.run(PRELUDE + "api.credit('bob', 100, external_id='bob')")
    crossing, order = casino.offer("buyin", "ada", 30), casino.order()
    code = """
import pathlib
pathlib.Path(f"ready-{os.getpid()}").touch()
while len(list(pathlib.Path().glob("ready-*"))) < 8:
    time.sleep(0.005)
api.credit("cy", 1, external_id="the same in all")
for turn in range(5):
    try:
        api.debit("bob", 7, external_id=f"{os.getpid()} {turn}")
    except api.InsufficientFunds:
        pass
    drain()
"""
    racers = [project.spawn(PRELUDE + code) for _ in range(8)]
    assert [racer.wait() for racer in racers] == [0] * 8
    assert [racer.output for racer in racers if "Traceback" in racer.output] == []
    assert project.run(PRELUDE + BOOKS) == 30
    assert dict(project.query("SELECT name, cents FROM escrow_account WHERE name IN ('bob', 'cy')")) == {
        "bob": 200,
        "cy": 100,
    }
    assert (casino.verdicts.keys(), len(verdicts(receiver))) == ({crossing, order}, 2)


def test_workers_that_race_pay_no_more_than_the_exposure_limit(project, receiver, casino):
    project.run(PRELUDE)
    for number in range(24):
        casino.offer("cashout", f"player {number}", 3000)
    racers = [project.spawn(PRELUDE + "drain()\ndrain()") for _ in range(3)]
    assert [racer.wait() for racer in racers] == [0] * 3
    states = project.query("SELECT state, count(*) FROM escrow_crossing GROUP BY state")
    assert dict(states) == {"settled": 3, "review": 21}


def test_under_qcluster_a_buy_in_is_answered_ahead_of_ten_thousand_messages(project, receiver, casino):
    # At this pace the backlog lasts for minutes, so the order of events does not hang on the machine's speed.
    project.configure({"casino": {"URL": receiver.url, "RATE_LIMIT": 50}}, SETTINGS)
    project.run(PRELUDE + "emit_many('casino', [{'path': '/hook', 'payload': n} for n in range(10_000)])")
    project.cluster()
    receiver.wait_for(20)
    guid = casino.offer("buyin", "ada", 40)
    assert until(lambda: casino.verdicts.get(guid))[0] == {"guid": guid, "ok": True, "balance_after": 60}
    assert project.count("outbox_message WHERE finished_at IS NULL") > 5000
    assert project.query("SELECT cron FROM django_q_schedule WHERE name = 'escrow.poll'") == [("* * * * * */3",)]
