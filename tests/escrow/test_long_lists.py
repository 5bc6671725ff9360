"""Pending lists of any length: progress, order, memory and the cost of each verdict."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from escrow import api, jobs, kinds, listing, queues, wire
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import BadRow, Crossing, Feed, Order
from outbox.core import bulk
from outbox.core.budget import Budget
from outbox.engine import executor
from outbox.remotes.lookup import get_remote
from outbox.testing import Response, drain
from outbox.transport.client import client_for
from tests.support.helpers import sqlite_steps

ROW = b'{"guid":"g"}'


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 3)


def handle_orders():
    paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}
    api.order_handler("casino", **paths, accepts=["placed"])(lambda ticket: api.Verdict("placed"))


def test_crossings_and_orders_are_worked_off_a_list_of_over_a_mebibyte_in_order(casino, small_batches):
    def padded(request):
        return Response(body=json.dumps(casino(request).body).replace("},", "}," + " " * 150_000).encode())

    handle_orders()
    offered = [casino.offer(kind, "ada", 5) for kind in ["cashout", "buyin"] * 5]
    ordered = [casino.order() for _ in range(10)]
    casino.instead = {"pending": padded, "mischief/pending": padded}
    drain()
    assert [casino.verdicts[guid][0]["balance_after"] for guid in offered] == [5, 0] * 5
    assert [guid for guid in casino.verdicts if guid in ordered] == ordered


def test_memory_does_not_grow_with_the_list_and_a_long_one_is_polled_less_often(casino, clock):
    casino.offer("cashout", "ada", 5, guid="g")
    casino.instead["pending"] = Response(
        body=b"[%b]" % b",".join([b'{"guid":"g","note":"%b"}' % (b"x" * 400)] * 30_000)
    )
    tracemalloc.start()
    try:
        drain()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The list has 12 MB.
    assert (api.balance("ada"), peak < 6_000_000) == (5, True)
    feed = Feed.objects.get()
    assert (feed.due_at - feed.polled_at).total_seconds() >= 15


def test_rows_that_wait_at_the_head_starve_none_behind_and_are_not_claimed_again(casino, settings, small_batches):
    settings.ESCROW |= {"REVIEW_ABOVE": 100}
    for number in range(7):
        casino.offer("cashout", "ada", 500)
        casino.offer("cashout", "ada", 1)
        casino.crossings[number] = {"guid": number, "state": "pending"}
    jobs.run_crossings(Budget(30))
    casino.offer("cashout", "ada", 10)
    jobs.run_crossings(Budget(30))
    assert (api.balance("ada"), len(casino.sent_to("claim")), BadRow.objects.count()) == (17, 15, 7)


def test_rows_that_keep_failing_let_later_ones_of_their_account_by(casino):
    failing = [casino.offer("cashout", "ada", 1) for _ in range(2)]
    casino.instead["claim"] = lambda request: 500 if request.json()["guid"] in failing else casino(request)
    for _ in range(3):
        drain()
    later = casino.offer("cashout", "ada", 5)
    # As when a poll comes while it is still queued behind them.
    Crossing.objects.create(remote=get_remote("casino"), guid=later, account_name="ada", queued=True)
    drain()
    assert [request.json()["guid"] for request in casino.sent_to("claim")[6:]] == [later]
    assert Crossing.objects.filter(state="offered").count() == 2


def test_a_buy_in_goes_once_the_cash_out_before_it_is_withdrawn(casino):
    api.credit("ada", 5, external_id="a")
    first = casino.offer("cashout", "ada", 5)
    casino.offer("buyin", "ada", 5)
    casino.instead["claim"] = lambda request: 500 if request.json()["guid"] == first else casino(request)
    drain()
    assert api.balance("ada") == 5
    del casino.crossings[first]
    drain()
    assert api.balance("ada") == 0


def test_a_closed_cash_out_that_returns_goes_before_the_buy_in_that_it_pays_for(casino):
    first = casino.offer("cashout", "ada", 5)
    casino.instead["claim"] = 500
    drain()
    casino.instead = {"pending": Response(body=None)}
    drain()
    assert Crossing.objects.get().state == "closed"
    casino.instead.clear()
    buyin = casino.offer("buyin", "ada", 5)
    polls = kinds.polls.CrossingPolls()
    polls.bring_forward()
    executor.run([polls], Budget(30))
    assert queues.ahead_of(Crossing.objects.get(guid=buyin)).guid == first
    drain()
    assert casino.verdicts[buyin][0]["ok"]


def test_only_a_whole_list_closes_what_it_leaves_out(casino, small_batches):
    guids = [casino.offer("cashout", f"player {number}", 1) for number in range(8)]
    casino.instead["claim"] = 500
    drain()
    del casino.crossings[guids[4]]
    casino.instead["pending"] = Response(body=json.dumps(list(casino.crossings.values())).encode()[:300])
    drain()
    assert not Crossing.objects.filter(state="closed").exists()
    del casino.instead["pending"]
    drain()
    assert Crossing.objects.get(state="closed").guid == guids[4]


@pytest.mark.parametrize("cut", ["by our limit", "by the remote"])
def test_a_list_that_is_cut_short_is_worked_off_from_its_head(casino, monkeypatch, clock, cut):
    def start(request):
        body = json.dumps(casino(request).body).encode()
        return Response(body=body[:400], headers={"Content-Length": str(len(body)), "Connection": "close"})

    if cut == "by our limit":
        monkeypatch.setattr(listing, "MAX_REPLY_BYTES", 300)
        monkeypatch.setattr(listing, "_BLOCK", 100)
    else:
        casino.instead = {"pending": start, "mischief/pending": start}
    handle_orders()
    for _ in range(6):
        casino.offer("cashout", "ada", 1), casino.order()
    drain()
    assert (0 < api.balance("ada") < 6, Feed.objects.filter(last_error="").count()) == (True, 0)
    clock.shift(31)
    drain()
    assert (api.balance("ada"), Order.objects.filter(state="answered").count()) == (6, 6)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (b'{"guid":"long","a":"%b"}' % (b'],\\"}\\\\' * 300_000), "longer than"),
        (b'{"guid":"deep","a":%b%b}' % (b"[" * 30_000, b"]" * 30_000), "nested"),
        (b'{"guid":"tab","a":"\t"}', "control character"),
        (b'{"a":}', "not JSON"),
    ],
    ids=["long", "deep", "tab", "no value"],
)
def test_a_row_that_cannot_be_decoded_costs_no_other(casino, row, problem):
    casino.offer("cashout", "ada", 5, guid="g")
    casino.instead["pending"] = Response(body=b"[%b,%b]" % (row, ROW))
    drain()
    assert (api.balance("ada"), problem in BadRow.objects.get().problem, Feed.objects.get().last_error) == (5, True, "")


def test_a_compressed_list_is_read(casino):
    casino.offer("cashout", "ada", 5, guid="g")
    casino.instead["pending"] = Response(body=gzip.compress(b"[%b]" % ROW), headers={"Content-Encoding": "gzip"})
    drain()
    assert api.balance("ada") == 5


@pytest.mark.parametrize("body", [b"", b"[1,]", b"[1 2]", b"[] []", b"[{]", b"nullish", b"[1"])
def test_a_reply_that_is_not_json_fails_the_poll(casino, body):
    casino.instead["pending"] = Response(body=body)
    drain()
    assert "JSON" in Feed.objects.get().last_error


def test_rows_are_read_as_the_standard_decoder_reads_them_wherever_blocks_end(casino, monkeypatch):
    monkeypatch.setattr(listing, "MAX_ROW_CHARACTERS", 24)
    leaves = st.none() | st.integers() | st.text('"\\[]{},é𝄞 a')
    values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text('"}a'), inner), max_leaves=6)
    client = client_for(get_remote("casino").get_endpoint())

    @given(st.lists(values, max_size=5), st.integers(1, 40))
    def check(rows, block):
        monkeypatch.setattr(listing, "_BLOCK", block)
        texts = [json.dumps(row, ensure_ascii=False) for row in rows]
        casino.instead["/rows"] = Response(body=f" [{', '.join(texts)}]\n".encode())
        with listing.download(client, "/rows") as (_, listed):
            read = [getattr(row, "problem", row) for row in listed]
        assert read == [json.loads(text) if len(text) <= 24 else wire.TOO_LONG for text in texts]

    check()


class Until(Budget):
    """Spent once the remote has had so many claims."""

    def __init__(self, casino, claims):
        super().__init__(60)
        self.is_reached = lambda: len(casino.sent_to("claim")) >= claims

    @property
    def spent(self):
        return self.is_reached() or super().spent


@pytest.mark.only_on("sqlite")
def test_a_verdict_costs_the_same_however_many_crossings_wait(casino):
    def settle(count):
        jobs.run_crossings(Until(casino, len(casino.sent_to("claim")) + count))

    def steps_with(count):
        for _ in range(count):
            casino.offer("cashout", "ada", 1)
        casino.instead.clear()
        settle(1)
        casino.instead["pending"] = 503
        settle(10)
        return sqlite_steps(lambda: settle(10))

    few = steps_with(40)
    assert steps_with(2000) < 2 * few
