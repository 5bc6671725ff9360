"""Remotes that take several spellings for one name, and those that do not."""

import itertools
import os
from datetime import UTC, datetime, timedelta

import pytest

from outbox.files.backends import backend_for, renaming
from outbox.files.backends.base import Failed, Offline
from outbox.files.backends.spellings import are_one, interim_path
from tests.files import fixtures
from tests.files.calls import put
from tests.files.gateway import Gateway
from tests.files.servers import SERVERS

pytestmark = [pytest.mark.slow, fixtures.ONCE]
gateway, store = fixtures.gateway, fixtures.store_fixture(SERVERS)

NFC, NFD = "caf\xe9", "cafe\u0301"
on_folding = pytest.mark.parametrize(
    ("store", "stored", "other"),
    [("ignores-case", "notes", "Notes"), ("normalises", NFC, NFD), ("folder", "notes", "Notes")],
    indirect=["store"],
)
ignoring_case = pytest.mark.parametrize("store", ["ignores-case"], indirect=True)


@pytest.fixture
def backend(store):
    return backend_for(store.endpoint)


@pytest.fixture
def folding(store, backend, monkeypatch):
    """The back end. A folder is made to behave as Linux does on a disk that ignores letter case."""

    def found(name, folder):
        names = [] if folder is None else renaming.names(folder)
        return next((each for each in names if each.lower() == name.lower()), name)

    def by_one_name(call):
        return lambda name, *rest, dir_fd=None, **more: call(found(name, dir_fd), *rest, dir_fd=dir_fd, **more)

    def by_two_names(call):
        def folded(old, new, *, src_dir_fd=None, dst_dir_fd=None, **more):
            old, new = found(old, src_dir_fd), found(new, dst_dir_fd)
            return call(old, new, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd, **more)

        return folded

    if store.endpoint.url.startswith("file:"):
        monkeypatch.setattr(renaming, "_exclusive_call", lambda: None)
        for name in ("stat", "open", "unlink", "replace", "link"):
            wrap = by_two_names if name in {"replace", "link"} else by_one_name
            monkeypatch.setattr(os, name, wrap(getattr(os, name)))
    return backend


def test_a_remote_that_does_not_fold_keeps_spellings_apart(store, backend):
    names = ["notes", "Notes", NFC, NFD, "1"]
    for name in names:
        store.write(f"a/{name}", b"alike")
    store.write("A/notes", b"alike")
    assert [backend.stored_name(f"a/{name}") for name in [*names, "NOTES"]] == [*names, None]
    before = store.tree()
    for source, target in [("a/notes", "a/Notes"), (f"a/{NFC}", f"a/{NFD}"), ("a/notes", "A/notes"), ("a", "A")]:
        assert not are_one(backend, source, target)
        with pytest.raises(Failed):
            backend.move(source, target)
    assert store.tree() == before
    backend.move("A", "a/inside")
    assert store.tree()["a/inside/notes"] == b"alike"


@pytest.mark.parametrize("store", ["wsgidav"], indirect=True)
def test_a_remote_that_does_not_fold_is_not_listed(store, gateway):
    for name in ("notes.txt", f"\xc9t{NFD}", "\xe9" * 127):
        store.write(name, b"x")
        assert gateway.backend.stored_name(name) == name
    assert not any("Depth: 1" in head for head in gateway.heads)


@on_folding
def test_the_stored_name_is_found_by_any_spelling(store, folding, stored, other):
    store.write(f"{stored}/{stored}", b"x")
    for path in (stored, other, f"{other}/{other}", f"{other}/{stored}"):
        assert folding.stored_name(path) == stored
    assert folding.stored_name(f"{other}/missing") is None
    assert are_one(folding, f"{stored}/{other}", f"{other}/{stored}")


@pytest.mark.parametrize("store", ["normalises"], indirect=True)
def test_a_remote_may_normalise_and_yet_tell_letter_case_apart(store, backend):
    for name in (NFD, NFD.upper()):
        put(backend, name, b"x")
    assert [backend.stored_name(name) for name in (NFD, NFD.upper())] == [NFC, NFC.upper()]
    assert not are_one(backend, NFD, NFD.upper())


@on_folding
@pytest.mark.parametrize("inside", ["", "/file"], ids=["file", "folder"])
def test_a_rename_to_another_spelling_survives_a_stop_before_any_step(store, folding, stored, other, inside):
    final = NFC if stored == NFC else other
    for steps in range(5):
        store.clear()
        store.write(stored + inside, b"only copy")
        calls = itertools.count()

        def ready(calls=calls, steps=steps):
            if next(calls) == steps:
                raise Offline("Stopped")

        try:
            folding.move(stored, other, ready=ready)
        except Offline as stop:
            assert stop.in_doubt == (folding.stat(stored) is None)  # noqa: PT017
            folding.sweep(datetime.now(UTC) + timedelta(days=1))
        folding.move(stored, other, resume=True)
        assert store.tree() == {final: None} | {final + inside: b"only copy"}


@ignoring_case
@pytest.mark.parametrize("lost", range(3))
def test_a_rename_to_another_spelling_survives_a_lost_answer(store, gateway, lost):
    store.write("notes", b"only copy")
    moves = itertools.count()
    gateway.intercept = lambda head: Gateway.LOSE_ANSWER if head.startswith("MOVE") and next(moves) == lost else None
    with pytest.raises(Offline) as caught:
        gateway.backend.move("notes", "Notes")
    assert caught.value.in_doubt
    gateway.backend.move("notes", "Notes", resume=True)
    assert store.tree() == {"Notes": b"only copy"}


@ignoring_case
def test_a_stranger_who_takes_the_name_between_the_steps_loses_nothing(store, backend):
    store.write("notes", b"ours")
    with pytest.raises(Failed) as first:
        backend.move("notes", "Notes", ready=lambda: "notes" in store.tree() or store.write("NOTES", b"theirs"))
    with pytest.raises(Failed) as second:
        backend.move("notes", "Notes", resume=True)
    assert (first.value.in_doubt, second.value.in_doubt) == (True, True)
    assert store.tree() == {"NOTES": b"theirs", interim_path("notes", "Notes"): b"ours"}


@on_folding
def test_another_spelling_of_the_folder_is_the_same_place(store, folding, stored, other):
    store.write(f"{stored}/file", b"only copy")
    folding.move(f"{stored}/file", f"{other}/file", resume=True)
    with pytest.raises(Failed, match="into itself"):
        folding.move(stored, f"{other}/inside")
    assert store.tree() == {stored: None, f"{stored}/file": b"only copy"}
