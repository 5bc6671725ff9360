"""A database and a staging folder that commit 656df6f left with work owed are migrated, and then drained.

story.py shows how they came about.
"""

import base64
import uuid
from datetime import timedelta

import pytest
from django.core import checks
from django.db import connection
from django.test import Client
from django_q.models import Schedule
from standardwebhooks import Webhook

from capabilities import api as modules
from capabilities.models import ModuleDecision
from capabilities.testing import assert_converged
from escrow import api as escrow
from escrow.models import Crossing, Order, Transfer
from escrow.testing import assert_reconciles
from outbox import api
from outbox.core import jobs
from outbox.core.budget import Budget
from outbox.documents import api as documents
from outbox.documents.models import Document, Envelope
from outbox.files import api as files
from outbox.files.models import Conflict, PendingOp
from outbox.models import Message, Remote
from tests.documents.support import Stranger

pytestmark = [pytest.mark.slow, pytest.mark.always]

ADA, BOB = "@ada:example.org", "@bob:example.org"
AUTHORIZATIONS = {
    "crm": "Bearer crm-token",
    "hooks": "Bearer hooks-token",
    "partner": "Basic " + base64.b64encode(b"berlin:partner password").decode(),
    "casino": "Bearer casino-token",
    "paris": None,
}


def drain(*names):
    """Run only these jobs, since the drive cannot be put back as it was for the next test."""
    chosen = [jobs.registry[name] for name in names]
    for _ in range(10):
        if not sum(sum(job.run(Budget(60)).values()) for job in chosen):
            return


def assert_all_signed(upgraded, name):
    posts = [request for request in upgraded.heard[name] if request.method == "POST"]
    assert {request.headers["Authorization"] for request in posts} == {AUTHORIZATIONS[name]}
    for secret in upgraded.facts["signing_secrets"][name]:
        for request in posts:
            Webhook(secret).verify(request.body, dict(request.headers), json_parse=False)


def old_rows(upgraded, table):
    stored = upgraded.facts["tables"][table]
    return [dict(zip(stored["columns"], row, strict=True)) for row in stored["rows"]]


def test_no_row_is_lost_and_the_old_settings_and_schedules_stand(upgraded):
    with connection.cursor() as cursor:
        for table, stored in upgraded.facts["tables"].items():
            cursor.execute(f"SELECT count(*) FROM {table}")
            assert cursor.fetchone()[0] >= len(stored["rows"]), table
    assert checks.run_checks(tags=["outbox"], databases=["default"]) == []
    schedules = {(row["name"], row["func"]) for row in old_rows(upgraded, "django_q_schedule")}
    assert schedules <= set(Schedule.objects.values_list("name", "func"))
    sources = dict(Remote.objects.values_list("name", "source"))
    assert [sources[name] for name in ("crm", "hooks", "partner")] == ["settings", "api", "admin"]


@pytest.mark.parametrize("key", ["crm-key", "hook-key", "former-key", "tenant-key", "casino-key", "paris-key"])
def test_no_table_holds_the_path_of_a_url_any_more(upgraded, key):
    assert key in repr(upgraded.facts["tables"])
    assert [table for table, rows in upgraded.snapshot.rows.items() if key in repr(rows)] == []


def test_owed_messages_arrive_once_whole_and_signed_under_their_old_ids(upgraded):
    drain("outbox.drain")
    pending = '{{"pending":"für {}"}}'.format
    wanted = {
        "crm": ["failed", "in flight", pending("crm")],
        "hooks": ["failed", "stream 1", "stream 2", "stream 3", "with a query", pending("hooks")],
        "partner": ["failed", pending("partner")],
    }
    ids = {f"msg_{row['uid']}": row for row in old_rows(upgraded, "outbox_message")}
    for name, bodies in wanted.items():
        assert sorted(request.body.decode() for request in upgraded.heard[name]) == bodies
        assert_all_signed(upgraded, name)
        for request in upgraded.heard[name]:
            row = ids[request.headers["webhook-id"]]
            assert (request.path, request.body) == (
                upgraded.facts["paths"][name].rstrip("/") + row["path"],
                row["body"],
            )
    streamed = [request.body for request in upgraded.heard["hooks"] if request.body.startswith(b"stream")]
    assert streamed == sorted(streamed)
    assert sorted(bytes(each.body) for each in Message.objects.owed()) == [b"behind parked", b"delayed", b"parked"]


def test_a_retry_frees_a_parked_stream_and_a_delayed_message_keeps_its_time(upgraded):
    drain("outbox.drain")
    (heard := upgraded.heard["crm"]).clear()
    api.retry(Message.objects.owed(), actor="ada")
    drain("outbox.drain")
    assert [request.body for request in heard] == [b"parked", b"behind parked"]
    upgraded.clock.shift(timedelta(days=30))
    drain("outbox.drain")
    assert ([request.body for request in heard[2:]], Message.objects.owed().count()) == ([b"delayed"], 0)


@pytest.mark.parametrize("name", ["crm", "hooks", "partner"])
def test_an_old_key_is_still_known_and_a_snapshot_still_lands(upgraded, name):
    count = Message.objects.count()
    assert api.emit(name, "/events", b"delivered", key="order-7").state == "delivered"
    assert Message.objects.count() == count
    assert api.push_snapshot(name, "/stock", {"lanterns": 2})
    (request,) = upgraded.heard[name]
    assert (request.path, request.json()) == (upgraded.facts["paths"][name].rstrip("/") + "/stock", {"lanterns": 2})
    assert_all_signed(upgraded, name)


def test_a_remote_from_the_admin_is_still_kept_to_allowed_addresses(upgraded, settings):
    settings.OUTBOX = settings.OUTBOX | {"ALLOWED_NETWORKS": []}
    assert [api.push_snapshot(name, "/stock", {}) for name in ("hooks", "partner")] == [True, False]
    assert upgraded.heard["partner"] == []


def handle_orders(remote):
    @escrow.order_handler(
        remote, pending_path="/api/mischief/pending", claim_path="/api/mischief/claim", accepts=["placed"]
    )
    def place(ticket):
        ticket.debit(ADA, ticket.data["price"])
        return escrow.Verdict("placed")


def poll(upgraded):
    upgraded.clock.shift(timedelta(hours=2))
    for _ in range(2):
        for name in ("escrow.poll", "escrow.orders", "outbox.drain"):
            jobs.registry[name].run(Budget(60))
    assert_reconciles()
    return escrow.balance(ADA), escrow.balance(BOB)


def offer_all_again(casino):
    for row in casino.crossings.values():
        row["state"] = "claimed"
    for row in casino.orders.values():
        row["status"] = "pending"


def test_the_ledger_answers_what_was_unheard_and_moves_nothing_twice(upgraded):
    casino = upgraded.casino
    handle_orders("casino")
    assert (escrow.balance(ADA), escrow.balance(BOB)) == (930, 0)
    assert poll(upgraded) == (930, 700)
    assert sorted(casino.verdicts) == ["approved", "unheard", "unheard-order"]
    assert_all_signed(upgraded, "casino")

    assert escrow.approve(Crossing.objects.get(state="review"), actor="treasurer")
    assert poll(upgraded) == (930, 1300)
    count = Transfer.objects.count()
    offer_all_again(casino)
    escrow.credit(ADA, 1000, external_id="opening")
    assert (poll(upgraded), Transfer.objects.count()) == ((930, 1300), count)
    assert sorted(casino.verdicts) == sorted([*casino.crossings, *casino.orders])
    for row in old_rows(upgraded, "escrow_crossing") + old_rows(upgraded, "escrow_order"):
        if row["verdict"]:
            bodies = [each.body for each in upgraded.heard["casino"] if b'"%s",' % row["guid"].encode() in each.body]
            assert set(bodies) == {row["verdict"]}
    assert (Crossing.objects.owed().count(), Order.objects.owed().count()) == (0, 0)


def test_old_crossings_count_towards_the_exposure(upgraded, settings):
    settings.ESCROW = {"REMOTES": ["casino"]}
    assert poll(upgraded) == (930, 700)
    # It has paid 100 in, and 40, 25 and 700 out, which leaves 9,335 of the default 10,000.
    over = upgraded.casino.offer("cashout", ADA, 9336)
    assert (poll(upgraded), Crossing.objects.get(guid=over).state) == ((930, 700), "review")
    upgraded.casino.offer("cashout", "@eve:example.org", 9335)
    poll(upgraded)
    assert escrow.balance("@eve:example.org") == 9335


def test_a_renamed_remote_keeps_its_old_ledger_keys_and_documents(upgraded, settings):
    declared = dict(settings.OUTBOX["REMOTES"])
    declared["sales"] = declared.pop("crm")
    settings.OUTBOX = settings.OUTBOX | {"REMOTES": declared}
    assert api.emit("sales", "/events", b"delivered", key="order-7").state == "delivered"

    api.rename_remote("casino", "games", actor="ada")
    settings.ESCROW = settings.ESCROW | {"REMOTES": ["games"]}
    handle_orders("games")
    offer_all_again(upgraded.casino)
    assert poll(upgraded) == (930, 700)
    assert {"settled-cashout", "answered-order"} <= upgraded.casino.verdicts.keys()

    api.rename_remote("paris", "head-office", actor="ada")
    drain("documents.deliver")
    assert [len(upgraded.paris.updates(each)) for each in Document.objects.order_by("pk")] == [3, 0, 1]


def test_module_decisions_reach_the_registry(upgraded):
    polls = {"capability": "polls", "version": "1.0", "specs": ["polls/*"]}
    modules.register_module(polls, config_schema={"properties": {"quorum": {"type": "integer"}}})
    assert dict(ModuleDecision.objects.values_list("slug", "state")) == {"git-trust": "failed", "polls": "pending"}
    drain("capabilities.project", "capabilities.drift")
    assert_converged(upgraded.registry)
    assert upgraded.registry.enabled == {"polls": {"version": "1.0", "config": {"quorum": 5}}}
    writes = [(payload["capability"], task) for task, payload in upgraded.registry.heard if task != "list"]
    assert sorted(writes) == [("git-trust", "disable"), ("polls", "disable"), ("polls", "enable")]


def test_staged_files_reach_the_drive_and_the_conflict_can_be_settled(upgraded):
    def held():
        return {path: content for path, content in upgraded.store.tree().items() if content is not None}

    cloud, conflict = files.drive("cloud"), Conflict.objects.get()
    with cloud.open("revised.txt") as staged:
        assert staged.read() == b"second revised"
    drain("files.drain")
    wanted = {
        "kept.txt": b"first kept",
        "moved.txt": b"first moving",
        "new name.txt": b"first old name",
        "new folder/inner.txt": b"first old folder/inner",
        "new folder/added.txt": b"added",
        "reports/Übersicht.bin": bytes(range(256)),
        "revised.txt": b"second revised",
    }
    assert held() == wanted | {"shared.txt": b"the stranger's edit", conflict.ours.path: b"our edit"}
    assert list(Conflict.objects.needing_attention()) == [conflict]

    assert files.release(PendingOp.objects.owed(), actor="ada") == 1
    assert files.settle(conflict, "ours", actor="ada")
    cloud.write("kept.txt", b"second kept")
    upgraded.clock.shift(60)
    drain("files.drain")
    assert held() == wanted | {"shared.txt": b"our edit", "draft.part": b"held", "kept.txt": b"second kept"}
    assert {b"first trashed", b"the stranger's edit"} <= set(upgraded.store.tree(private=True).values())
    assert (bool(cloud.pending()), Conflict.objects.needing_attention().count()) == (False, 0)
    assert list(upgraded.staging.iterdir()) == []


def test_documents_go_on_in_both_directions_with_no_list_of_peers(upgraded):
    paris = upgraded.paris
    ours, theirs, unsent = Document.objects.order_by("pk")
    documents.decide(Envelope.objects.undecided().get(), documents.Reject("Too late"))
    drain("documents.deliver")
    assert (paris.updates(ours), paris.updates(unsent)) == ([b"ours 1", b"ours 2", bytes(range(256))], [b"unsent 1"])
    answers = [paris.answer_to(each) for each in theirs.envelopes.order_by("position")[1:]]
    assert (answers, Document.objects.owed().count()) == ([documents.Admit(), documents.Reject("Too late")], 0)
    assert_all_signed(upgraded, "paris")

    them = Stranger(Client(), "paris", paris.secret)
    chain = them.chain(theirs.uid, *(b"theirs %d" % number for number in (1, 2, 3, 4)))
    assert them.send(*chain[2:3]) + them.send(chain[3]) == ["rejected", "admitted"]
    assert list(documents.updates(theirs)) == [b"theirs 1", b"theirs 2", b"theirs 4"]
    receiver = Stranger(Client(), "partner", upgraded.facts["signing_secrets"]["partner"][0])
    assert receiver.post("proposal", document=str(uuid.uuid4()), title="Junk")[0] == 401
