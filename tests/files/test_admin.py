import pytest

from outbox.files import testing
from outbox.files.backends.base import Failed
from outbox.files.models import Conflict, Node, PendingOp
from tests.files.support import conflicts, run_once, synced, the_op
from tests.support.pages import act, confirm, just_before_the_change, page, row_url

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


def test_a_file_that_is_written_again_after_the_confirmation_is_not_released(cloud, client, root, monkeypatch):
    cloud.write("a.part", b"what staff saw")
    just_before_the_change(monkeypatch, lambda: cloud.write("a.part", b"half of another download"))
    text = act(client, OPERATIONS, "release", the_op(), confirmed=1).text
    assert ("Nothing was done" in text, the_op().is_held) == (True, True)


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


def test_nothing_is_green_that_the_remote_is_not_known_to_have(cloud, remote, client, root):
    synced(cloud, docs__deep__a=b"1", docs__b=b"2", gone=b"3")
    gone, top, docs = cloud.stat("gone"), row_url(cloud.stat("")), row_url(cloud.stat("docs"))
    assert "On the remote" in page(client, row_url(gone))
    remote.remove("gone")
    assert "On the remote" not in page(client, row_url(gone))
    cloud.trash("docs/deep/a")
    assert ("Changes inside are owed" in (listing := page(client, top)), "On the remote" in listing) == (True, False)
    assert "To be trashed" in page(client, row_url(cloud.stat("docs/deep")))
    assert "On the remote" in page(client, docs)
    remote.stop()
    assert ("Last seen on" in (listing := page(client, docs)), "On the remote" in listing) == (True, False)


def test_each_count_of_a_drive_links_to_the_operations_that_it_counts(cloud, client, root):
    cloud.write("folder/upload", b"1")
    cloud.write("held.part", b"2")
    drives = page(client, "/office/outbox_files/node/")
    for which, path in {"uploads": "folder/upload", "changes": "folder", "held": "held.part"}.items():
        assert f"?owed={which}&amp;" in drives
        rows = client.get(OPERATIONS, {"owed": which}).context["cl"].result_list
        assert [op.path for op in rows] == [path]


@pytest.mark.parametrize("listed", ["node", "pendingop", "conflict"])
def test_a_file_is_found_by_its_name_in_any_case(cloud, remote, client, root, listed):
    cloud.write("photos/Cat.jpg", b"ours")
    cloud.write("photos/dog.jpg", b"ours")
    for path in ("photos/Cat.jpg", "photos/dog.jpg"):
        remote.write(path, b"theirs")
    testing.drain()
    for each in ("photos/Cat.jpg", "photos/dog.jpg"):
        cloud.write(each, b"again")
    found = page(client, f"/office/outbox_files/{listed}/", q=" cat.JPG ")
    assert ("photos/Cat.jpg" in found, "dog" in found) == (True, False)


def test_a_failed_download_gives_the_cause_on_a_page_of_the_admin(cloud, client, root):
    response = client.get(DOWNLOAD, {"remote": "cloud", "path": "<b>"})
    assert all(text in response.text for text in ("could not be downloaded", "There is no &#x27;&lt;b&gt;", "Log out"))


def test_a_file_that_was_left_in_a_trashed_folder_shows_its_side(cloud, remote, client, root):
    synced(cloud, d__a=b"ours")
    cloud.trash("d")
    remote.write("d/a", b"edited")
    testing.drain()
    url = row_url(Conflict.objects.get())
    remote.stop()
    assert "Theirs:" in page(client, url)
    remote.start()
    assert all(text in page(client, url) for text in ("Theirs:", "Download", "6\xa0bytes"))
