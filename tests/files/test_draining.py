"""Order, failures, outages and crashes."""

import re
import threading
from unittest.mock import Mock

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from outbox.core.budget import Budget
from outbox.engine.due import next_due
from outbox.files import api, cleanup, kinds, signals, testing
from outbox.files.backends.base import Failed, Full, Offline
from outbox.files.models import Node, PendingOp
from outbox.models import Attempt, AuditEntry, Remote
from outbox.monitoring import retention
from tests import clocks
from tests.files.support import (
    blobs,
    committing,
    conflicts,
    drains,
    lose_the_answer,
    owed,
    read,
    run_once,
    synced,
    the_op,
    trashed,
    view,
)
from tests.support.helpers import fresh, in_background, race
from tests.support.processes import PATIENCE, until

clock = clocks.clock


def waited(op):
    return (op.due_at - op.tried_at).total_seconds()


def test_the_oldest_goes_first_and_a_child_waits_without_spending_attempts(cloud, tap, declare, heard):
    declare("cloud", CONCURRENCY=1)
    done = heard(signals.operation_done)
    for path in ("z", "folder/y", "x"):
        cloud.write(path, b"1")
    tap.refuse("mkdir", Failed("HTTP 403"))
    assert run_once() == {"synced": 2, "failed": 1}
    assert [call["operation"].path for call in done] == ["z", "x"]
    child = the_op(kind="create")
    assert (child.attempts, child.due_at, child.blocked_by) == (0, None, the_op(kind="mkdir"))
    assert next_due([kinds.Files()]) == the_op(kind="mkdir").due_at
    tap.stop_refusing()
    testing.drain()
    assert (fresh(child).attempts, fresh(child).state, next_due([kinds.Files()])) == (1, "done", None)


def test_several_nodes_go_at_once_up_to_the_limit_across_workers(transactional_db, cloud, remote, tap, declare):
    declare("cloud", CONCURRENCY=3)
    for name in "abcdef":
        cloud.write(name, b"1")
    together, in_flight = threading.Barrier(3), []

    def meet(when, method, paths):
        if (when, method) == ("before", "put"):
            together.wait(30)
            in_flight.append(PendingOp.objects.in_flight().count())

    tap.watch = meet
    race(*[lambda: kinds.drain(Budget(30))] * 2)
    assert (len(remote.tree()), len(in_flight), max(in_flight)) == (6, 6, 3)


def test_selecting_costs_the_same_behind_many_that_wait(cloud):
    def cost(name):
        run_once()
        cloud.write(name, b"1")
        with CaptureQueriesContext(connection) as queries:
            assert run_once() == {"synced": 1}
        return len(queries)

    cloud.write("held.tmp/0", b"1")
    few = cost("a")
    for number in range(80):
        cloud.write(f"held.tmp/{number}", b"1")
    assert cost("b") < few + 10


def test_cycles_of_renames_are_broken(cloud, store):
    synced(cloud, a=b"a", b=b"b", c=b"c", top__inner__x=b"x", old__kept=b"kept", old__rest=b"rest")
    # Three files pass their names on; a folder and its child trade places; a folder is made anew around a file.
    moves = ["a t", "b a", "c b", "t c", "top/inner t", "top t/inner", "t top", "old/kept t"]
    for move in moves:
        cloud.rename(*move.split())
    cloud.trash("old")
    cloud.rename("t", "old/kept")
    expected = view(cloud)
    assert expected["top/x"] + expected["a"] + expected["old/kept"] == b"xbkept"
    run_once()
    assert (store.tree(), trashed(store), conflicts(), owed()) == (expected, [b"rest"], [], [])


def test_a_real_file_replaces_another(cloud, remote):
    synced(cloud, a=b"a", b=b"b")
    cloud.rename("a", "b")
    run_once()
    assert (remote.tree(), trashed(remote), conflicts()) == ({"b": b"a"}, [b"b"], [])


def test_later_work_beneath_a_folder_waits_for_its_rename(cloud, remote, tap):
    synced(cloud, old__a=b"a")
    cloud.rename("old", "new")
    cloud.write("new/b", b"b")
    tap.refuse("move", Failed("HTTP 423"))
    run_once()
    assert the_op(kind="create").blocked_by == the_op(kind="rename")
    tap.stop_refusing()
    testing.drain()
    assert remote.tree() == {"new": None, "new/a": b"a", "new/b": b"b"}


CHANGES = {
    "write": (lambda cloud, path: cloud.write(path, b"later"), lambda path, data: {path: b"later"}),
    "rename": (lambda cloud, path: cloud.rename(path, "later"), lambda path, data: {"later": data}),
    "trash": (lambda cloud, path: cloud.trash(path), lambda path, data: {}),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("fate", ["lands", "is refused", "times out", "lands and times out"])
@pytest.mark.thorough
def test_a_change_while_in_flight_is_never_lost(cloud, remote, staging, tap, change, fate):
    act, expected = CHANGES[change]
    synced(cloud, revised=b"old", moved=b"first")
    flights = [
        ("put", "created", lambda: cloud.write("created", b"first")),
        ("put", "revised", lambda: cloud.write("revised", b"first")),
        ("move", "moved on", lambda: cloud.rename("moved", "moved on")),
    ]
    for method, path, start in flights:

        def meanwhile(path=path):
            assert the_op().is_in_flight
            act(cloud, path)
            if fate == "is refused":
                raise Failed("HTTP 500")
            if fate != "lands":
                lose_the_answer()

        others = {name: data for name, data in remote.tree().items() if name not in {path, path.split()[0]}}
        start()
        (tap.after if fate.startswith("lands") else tap.before)(method, meanwhile)
        for _ in range(3):
            testing.drain()
        assert remote.tree() == others | expected(path, b"first") == view(cloud)
        assert (owed(), conflicts(), blobs(staging)) == ([], [], [])


def test_an_unknown_outcome_is_resolved_before_its_operation_is_dropped(cloud, remote, tap):
    cloud.write("a", b"1")
    tap.after("put", lose_the_answer)
    run_once()
    cloud.trash("a")
    assert (owed(), cloud.listdir()) == ([("create", "a"), ("trash", "a")], [])
    testing.drain()
    assert (remote.tree(), owed()) == ({}, [])


def test_a_repeat_after_a_crash_recognises_its_own_work(cloud, store, staging, tap, clock):
    def take_over():
        clock.shift(26)
        assert run_once() == {"synced": 1}

    steps = [
        ("mkdir", lambda: cloud.mkdir("d")),
        ("put", lambda: cloud.write("d/a", b"1")),
        ("put", lambda: cloud.write("d/a", b"2")),
        ("move", lambda: cloud.rename("d/a", "d/b")),
        ("move", lambda: cloud.rename("d", "e")),
        ("move", lambda: cloud.trash("e")),
    ]
    cloud.listdir()
    for method, step in steps:
        step()
        expected = view(cloud)
        tap.after(method, take_over)
        testing.drain()
        assert (store.tree(), owed(), conflicts(), blobs(staging)) == (expected, [], [], [])
    assert trashed(store) == [b"2"]
    assert Attempt.objects.filter(error__contains="worker stopped").count() == len(steps)


def test_a_worker_that_wakes_after_its_lease_changes_nothing(cloud, remote, tap, clock):
    def take_over():
        clock.shift(26)
        run_once()
        cloud.trash("a")
        run_once()

    cloud.write("a", b"1")
    tap.before("put", take_over)
    run_once()
    assert (remote.tree(), owed()) == ({}, [])


def test_a_long_upload_renews_its_lease(transactional_db, cloud, remote, tap, clock):
    started, finish = threading.Event(), threading.Event()
    cloud.write("a", b"1")
    tap.before("put", lambda: (started.set(), finish.wait(PATIENCE)))
    budget = Budget(PATIENCE)
    budget.hand_over = Mock(return_value=True)
    with in_background(lambda: kinds.drain(budget)) as uploading:
        started.wait(PATIENCE)
        budget.end()
        until(lambda: budget.hand_over.called)
        first = the_op()
        clock.shift(20)
        until(lambda: the_op().due_at > first.due_at)
        clock.shift(10)
        assert (kinds.drain(Budget(0.1)), the_op().lease) == ({}, first.lease)
        finish.set()
    assert (uploading.result(), remote.tree()) == ({"synced": 1}, {"a": b"1"})


def test_a_failure_backs_off_needs_attention_from_the_sixth_and_is_never_dropped(cloud, remote, tap, clock):
    cloud.write("a", b"1")
    tap.refuse("put", Failed("HTTP 403"))
    seen = []
    for _ in range(9):
        assert run_once() == {"failed": 1}
        seen.append((waited(the_op()), PendingOp.objects.needing_attention().count()))
        clock.shift(301)
    assert seen == [(4, 0), (8, 0), (16, 0), (32, 0), (64, 0), (128, 1), (256, 1), (300, 1), (300, 1)]
    run_once()
    tap.stop_refusing()
    assert api.retry(PendingOp.objects.needing_attention(), actor="ann", reason="Mended") == 1
    assert run_once() == {"synced": 1}
    assert (remote.tree(), AuditEntry.objects.get(action="retried").reason) == ({"a": b"1"}, "Mended")
    assert not PendingOp.objects.needing_attention()


def test_an_outage_pauses_the_drive_spends_nothing_and_leaves_work_open_to_change(cloud, store, clock):
    synced(cloud, real=b"r")
    store.stop()
    cloud.write("a", b"1")
    cloud.mkdir("b")
    cloud.rename("real", "moved")
    for _ in range(4):
        run_once()
        clock.shift(61)
    assert Remote.objects.get(name="cloud").is_down
    assert list(PendingOp.objects.owed().values_list("attempts", "started_at")) == [(0, None)] * 3
    cloud.trash("b")
    store.start()
    assert run_once() == {"synced": 2}
    assert (store.tree(), Remote.objects.get(name="cloud").is_down) == ({"a": b"1", "moved": b"r"}, False)


def test_one_operation_that_always_times_out_is_no_outage(cloud, remote, tap):
    cloud.write("poison", b"1")
    cloud.write("fine", b"2")
    tap.refuse("put", Offline("Timed out", in_doubt=True), "poison")
    assert run_once() == {"failed": 1, "synced": 1}
    assert not Remote.objects.get(name="cloud").is_down


def test_a_full_remote_pauses_the_drive_and_lets_a_smaller_file_try(cloud, remote, tap, clock, declare):
    declare("cloud", CONCURRENCY=1)
    cloud.write("large", b"1")
    cloud.write("small", b"2")
    tap.refuse("put", Full("HTTP 507"), "large")
    assert (run_once(), run_once()) == ({"deferred": 1}, {})
    clock.shift(62)
    assert run_once() == {"synced": 1, "deferred": 1}
    assert (the_op().attempts, PendingOp.objects.needing_attention().count()) == (0, 0)
    clock.shift(240)
    assert PendingOp.objects.needing_attention().count() == 1


def test_a_worker_that_cannot_see_a_blob_says_so_and_drops_nothing(cloud, remote, staging, tmp_path):
    cloud.write("a", b"whole")
    (blob,) = staging.iterdir()
    blob.rename(tmp_path / "elsewhere")
    testing.drain()
    assert "must share the staging folder" in the_op().last_error
    with pytest.raises(api.StagingError, match="must share"):
        cloud.open("a")
    blob.write_bytes(b"who")
    testing.drain()
    assert ("damaged" in the_op().last_error, remote.tree()) == (True, {})
    (tmp_path / "elsewhere").rename(blob)
    testing.drain()
    assert remote.tree() == {"a": b"whole"}


def test_a_denial_defers_without_an_attempt_and_needs_attention_after_five_minutes(cloud, remote, clock):
    synced(cloud, here__a=b"1", there__b=b"2")
    asked, locked = [], {"there"}

    @api.access_hook
    def may_touch(operation, node):
        asked.append((operation.kind, node.path))
        return node.path not in locked

    cloud.rename("here/a", "a")
    cloud.rename("a", "there/a")
    logged = Attempt.objects.count()
    assert run_once() == {"denied": 1}
    assert asked == [("rename", "there/a"), ("rename", "here"), ("rename", "there")]
    for seconds, alarms in ((250, 0), (51, 1)):
        clock.shift(seconds)
        run_once()
        assert (waited(the_op()), the_op().attempts, PendingOp.objects.needing_attention().count()) == (5, 0, alarms)
    assert ("may_touch denies access to /there" in the_op().last_error, Attempt.objects.count()) == (True, logged)
    locked = None
    testing.drain()
    assert "raised TypeError" in the_op().last_error
    locked = set()
    testing.drain()
    assert remote.tree()["there/a"] == b"1"


def test_renaming_or_trashing_what_is_gone_is_done(cloud, store):
    synced(cloud, a=b"a", b=b"b", c=b"c")
    cloud.rename("a", "new a")
    cloud.trash("b")
    cloud.rename("c", "new c")
    for name in "abc":
        store.remove(name)
    store.write("new c", b"c")
    assert run_once() == {"synced": 3}
    assert (view(cloud), conflicts()) == ({"new c": b"c"}, [])


def test_a_file_can_be_read_and_listed_at_any_moment_of_its_move(cloud, tap):
    synced(cloud, old__a=b"a", old__b=b"b")
    cloud.rename("old", "new")
    cloud.rename("new/a", "new/c")
    views = []
    tap.watch = lambda when, method, paths: method == "move" and views.append(view(cloud))
    run_once()
    assert views == [{"new": None, "new/b": b"b", "new/c": b"a"}] * 4


def test_a_slow_listing_neither_revives_nor_forgets_what_the_drain_did_meanwhile(cloud, tap):
    synced(cloud, trashed=b"1", moved=b"2")
    cloud.trash("trashed")
    cloud.rename("moved", "arrived")
    cloud.write("new", b"3")
    tap.after("listdir", run_once)
    assert (cloud.listdir(), owed()) == (["arrived", "new"], [])


def test_a_read_during_a_swap_gets_its_own_file(cloud, tap):
    synced(cloud, a=b"a", b=b"b")
    for move in ("a t", "b a", "t b"):
        cloud.rename(*move.split())
    tap.before("read", run_once)
    assert read(cloud, "a") == b"b"


def test_retention_empties_the_trash_and_trims_what_is_finished(cloud, remote, clock):
    synced(cloud, folder__old=b"old", new=b"new", kept=b"kept")
    remote.write(".waybill/trash/2020-notes", b"not ours")
    cloud.trash("folder")
    run_once()
    clock.shift(29 * 86_400)
    cloud.trash("new")
    run_once()
    assert (cleanup.tidy(Budget(30)), cloud.listdir()) == ({}, ["kept"])
    clock.shift(2 * 86_400)
    cloud.write("held.tmp", b"owed")
    with committing():
        assert cleanup.tidy(Budget(30)) == {"emptied": 1}
        retention.prune()
        retention.prune()
    assert trashed(remote) == [b"new", b"not ours"]
    assert sorted(Node.objects.values_list("name", flat=True)) == ["", "held.tmp", "kept", "new"]
    assert read(cloud, "held.tmp") == b"owed"


def test_a_change_that_always_answers_500_can_be_taken_back(cloud, remote, tap):
    synced(cloud, d__a=b"a")
    tap.refuse("move", Failed("HTTP 500", in_doubt=True), "d/bad")
    cloud.rename("d/a", "d/bad")
    run_once()
    cloud.rename("d/bad", "d/good")
    cloud.write("d/good", b"newer")
    drains(8)
    assert (owed(), remote.tree()) == ([], {"d": None, "d/good": b"newer"})


def test_an_upload_that_always_times_out_can_be_trashed_after_one_crash(cloud, remote, tap, clock):
    def die():
        tap.refuse("put", Offline("HTTP 504"), "a")
        clock.shift(26)
        run_once()

    cloud.write("a", b"too large for the proxy")
    tap.before("put", die)
    run_once()
    cloud.trash("a")
    drains(3)
    clock.shift(3601)
    drains(2)
    assert owed() == []


def test_a_held_folder_does_not_block_a_finished_name_outside_it(cloud, remote):
    synced(cloud, report=b"old")
    cloud.rename("report", "backup~/report")
    cloud.write("report", b"new")
    drains()
    assert (remote.tree()["report"], read(cloud, "backup~/report")) == (b"new", b"old")
    cloud.rename("backup~", "backup")
    drains()
    assert remote.tree() == {"report": b"new", "backup": None, "backup/report": b"old"}


def test_a_denial_costs_the_same_however_much_waits_behind_it(cloud, clock):
    def cost(count):
        for number in range(count):
            cloud.write(f"new/{count}-{number}", b"1")
        run_once()
        clock.shift(6)
        with CaptureQueriesContext(connection) as queries:
            assert run_once() == {"denied": 1}
        return len(queries)

    synced(cloud, old__a=b"a")
    api.access_hook(lambda operation, node: operation.kind != "rename")
    cloud.rename("old", "new")
    # A run looks for work by the clock, which may add a query or two.
    assert cost(5) + 10 > cost(70)


def test_a_revision_that_is_always_refused_needs_attention_however_often_it_is_saved(cloud, tap, clock):
    synced(cloud, a=b"0")
    tap.refuse("put", Failed("HTTP 403"))
    for tick in range(30):
        if tick % 3 == 0:
            cloud.write("a", b"%d" % (tick + 1))
        clock.shift(10)
        run_once()
    assert PendingOp.objects.needing_attention().exists()


def test_a_fault_over_one_operation_stops_no_other(cloud, remote):
    cloud.write("folder/cursed", b"1")
    cloud.write("fine", b"2")
    # No code leaves a folder without its mkdir.
    the_op(kind="mkdir").delete()
    assert run_once() == {"synced": 1}
    assert PendingOp.objects.needing_attention().get().last_error == "Internal error (ValueError); see the log."


@pytest.mark.only_on("sqlite")
def test_no_query_reads_through_finished_operations(cloud, remote):
    with CaptureQueriesContext(connection) as queries:
        synced(cloud, a=b"a", b=b"b", folder__c=b"c", folder__d=b"d")
        for move in ("a t", "b a", "t b", "folder/c c"):
            cloud.rename(*move.split())
        cloud.trash("folder")
        cloud.write("a", b"revised")
        assert (cloud.owes("a"), len(view(cloud))) == (True, 3)
        testing.drain()
        cleanup.tidy(Budget(30))
    statements = {query["sql"] for query in queries if re.match(r"(SELECT|UPDATE).*outbox_files_", query["sql"], re.S)}
    plans = {(row[-1], sql) for sql in statements for row in connection.cursor().execute(f"EXPLAIN QUERY PLAN {sql}")}
    whole = r"SCAN (outbox_files_\w+|U0)( .*INDEX outbox_files.*)?$|INDEX (\w+pendingop_remote_id|outbox_op_state)"
    assert len(plans) > 30
    assert [plan for plan in plans if re.search(whole, plan[0])] == []
