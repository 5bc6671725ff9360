import pytest

from outbox.files import testing
from outbox.files.backends.base import Failed
from outbox.files.models import Conflict, Node, PendingOp
from tests.files.support import conflicts, run_once, synced, the_op
from tests.support.pages import act, confirm, page, row_url

OPERATIONS = "/office/outbox_files/pendingop/"
DOWNLOAD = "/office/outbox_files/node/download/"
HOSTILE = '<img src=x onerror="alert(1)">\n.html'


def test_staff_browse_a_drive_with_each_nodes_state(cloud, remote, client, root):
    synced(cloud, docs__done=b"1")
    remote.write("docs/theirs", b"2")
    cloud.write(f"docs/{HOSTILE}", b"3")
    cloud.write("docs/a.part", b"4")
    assert "Catching up" in page(client, "/office/outbox_files/node/")
    listing = page(client, row_url(cloud.stat("docs")))
    assert all(text in listing for text in ("On the remote", "theirs", "Held until", "Due, and waiting", "&lt;img"))
    assert "<img src=x" not in listing + page(client, row_url(cloud.stat(f"docs/{HOSTILE}")))
    remote.stop()
    assert "how it was last seen" in page(client, row_url(cloud.stat("docs")))
    cloud.trash("docs")
    assert "has been removed" in page(client, row_url(Node.objects.get(name="done")))


def test_what_only_staff_have_seen_is_still_a_strangers(cloud, remote, client, root):
    cloud.mkdir("")
    remote.write("a", b"theirs")
    page(client, row_url(Node.objects.get()))
    assert client.get(DOWNLOAD, {"remote": "cloud", "path": "a"}).getvalue() == b"theirs"
    cloud.write("a", b"ours")
    testing.drain()
    assert (remote.tree()["a"], conflicts()) == (b"theirs", [("changed", "a")])


def test_staged_bytes_need_their_own_permission_and_are_an_attachment(cloud, remote, client, staff, settings):
    settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_BYTES": 0}
    cloud.write(HOSTILE, b"<script>")
    query = {"remote": "cloud", "path": HOSTILE}
    for permissions in (["view_node", "view_pendingop"], ["view_payload"]):
        staff(*permissions)
        assert client.get(DOWNLOAD, query).status_code == 403
    staff("view_node", "view_pendingop", "view_payload")
    assert "Download the staged bytes" in page(client, row_url(the_op()))
    response = client.get(DOWNLOAD, query)
    assert (response.getvalue(), response["Content-Disposition"].split(";")[0]) == (b"<script>", "attachment")
    for wrong in ({"path": "../x"}, {"path": "nothing"}, {"remote": "nobody"}, {"path": ""}):
        assert client.get(DOWNLOAD, query | wrong).status_code == 404
    testing.drain()
    remote.stop()
    assert client.get(DOWNLOAD, query).status_code == 503


def test_each_operation_says_why_it_waits_and_staff_retry_and_release(cloud, remote, tap, client, staff):
    cloud.write("folder/a", b"1")
    cloud.write("b.tmp", b"2")
    tap.refuse("mkdir", Failed("HTTP 403"))
    run_once()
    tap.stop_refusing()
    rows = list(PendingOp.objects.all())
    staff("view_pendingop")
    assert "after: HTTP 403" in page(client, OPERATIONS, q=" /folder/ ")
    child = page(client, row_url(the_op(path="folder/a")))
    assert "Waiting for its folder" in child
    assert row_url(the_op(kind="mkdir")) in child
    for action in ("retry", "release"):
        act(client, OPERATIONS, action, *rows, confirmed=1)
    assert not run_once()
    staff("view_pendingop", "retry_pendingop", "release_pendingop")
    for action, said in (("retry", "1 operation is due now"), ("release", "1 operation was released")):
        assert said in act(client, OPERATIONS, action, *rows, confirmed=1).content.decode()
    run_once()
    assert remote.tree() == {"folder": None, "folder/a": b"1", "b.tmp": b"2"}


def test_a_release_asks_again_if_the_file_has_changed_and_acts_once(cloud, client, root):
    cloud.write("a.part", b"what staff saw")
    asked = act(client, OPERATIONS, "release", the_op())
    cloud.write("a.part", b"half of another download")
    again = confirm(client, asked)
    assert ("has changed since" in again.text, the_op().is_held) == (True, True)
    assert "1 operation was released" in confirm(client, again).text
    assert "already been confirmed" in confirm(client, again).text


@pytest.mark.parametrize(("permissions", "kept"), [([], b"theirs"), (["settle_conflict"], b"ours")])
def test_staff_settle_a_conflict(cloud, remote, client, staff, permissions, kept):
    cloud.write("a", b"ours")
    remote.write("a", b"theirs")
    run_once()
    staff("view_conflict", *permissions)
    assert "sync-conflict" in page(client, row_url(Conflict.objects.get()))
    act(client, "/office/outbox_files/conflict/", "keep_ours", Conflict.objects.get(), confirmed=1)
    run_once()
    assert remote.tree()["a"] == kept


def test_an_address_that_names_no_node_or_state_is_refused(client, staff):
    staff("view_node", "view_conflict")
    assert client.get(f"/office/outbox_files/node/{'9' * 5000}/change/").status_code == 302
    assert client.get("/office/outbox_files/conflict/", {"state__exact": "opne"}).status_code == 400
    staff()
    assert client.get("/office/outbox_files/node/1/history/").status_code == 403
