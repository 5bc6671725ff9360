"""Carrying one operation out on the remote. This runs on a thread, and changes no row but for its lease.

Servers disagree on status codes, so after a refusal we look at what is there and decide from that. The same
look lets a repeat recognise its own work.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial
from posixpath import basename, dirname

from outbox.core.connections import borrow
from outbox.core.leases import LEASE_MARGIN, from_now
from outbox.files import matching, names, sides, staging
from outbox.files.availability import check_root, diagnose
from outbox.files.backends.base import Backend, BadSource, Entry, Failed, Full, LocalFault, Offline
from outbox.files.backends.common import local_or
from outbox.files.backends.spellings import are_one, fold, interim_path
from outbox.files.contents import LARGE, RemoteFile, Write
from outbox.files.errors import StagingError
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.sides import Choice
from outbox.files.step_results import (
    Clash,
    Gone,
    Landed,
    Outdated,
    Result,
    SameFile,
    SameName,
    Setback,
    Settled,
    Withdrawn,
)

Kind, Cause = PendingOp.Kind, Conflict.Cause

# After this many attempts, an operation that is no longer wanted is not sent again, so that the doubt about it can end.
MAX_UNWANTED_ATTEMPTS = 10
STILL_IN_DOUBT = "An earlier request got no answer, and the remote may still be carrying it out"
# The most conflicts that one trash of a folder reports.
MAX_SPARED = 100
# Servers tell times to the second, by a clock of their own.
SKEW = timedelta(seconds=2)


@dataclass(kw_only=True)
class Step:
    op: PendingOp
    node: Node
    # What the access hooks are asked about.
    touched: Sequence[Node]
    timeout: float
    # It has been started before, and what came of that is not known.
    replay: bool
    # An earlier request got no answer, and may still be running. No refusal of a repeat proves that it is not.
    may_land: bool
    # Repeating it keeps failing, and callers now want something else.
    superseded: bool
    # For a trash or a repeat, all that we know to be in the folder, by remote path.
    contents: Mapping[str, Node]
    # For a trash that settles a conflict.
    choice: Choice | None
    # Other nodes whose remote paths are spellings of the source, and of the target, by those paths.
    like_source: Mapping[str, Node]
    like_target: Mapping[str, Node]

    def run(self, backend: Backend) -> Result:
        self.backend, self.unsettled, self.unanswered = backend, self.replay, False
        try:
            return self._carry_out()
        except (Clash, Outdated, SameFile, SameName, Withdrawn) as turned_back:
            return turned_back
        except StagingError as error:
            return Setback(error=local_or(BadSource, error)(str(error)), unsettled=self.replay)
        except OSError as error:
            # A library may open a file of its own, outside any request.
            if local_or(Failed, error) is not LocalFault:
                raise
            return Setback(error=LocalFault(str(error.strerror)), unsettled=self.unsettled or self.may_land)
        except Failed as error:
            unsettled = self.unsettled or self.may_land
            return Setback(error=diagnose(backend, error), unsettled=unsettled, unanswered=self.unanswered)

    def _carry_out(self) -> Settled:
        self._check_spellings()
        try:
            if self.op.blob:
                return self._upload()
            if self.op.kind == Kind.MKDIR:
                return self._mkdir()
            return self._rename() if self.op.target_folder_id else self._trash()
        except Clash as clash:
            if clash.theirs:
                path = clash.folder or self.op.target
                clash.theirs = self._as_stored(path, clash.theirs)
                clash.side = sides.on_remote(self.backend, path, clash.theirs)
            raise

    def _as_stored(self, path: str, entry: Entry) -> Entry:
        return replace(entry, name=self.backend.stored_name(path) or basename(path))

    def _check_spellings(self) -> None:
        """Raise if the remote takes the source or the target for the path of another node."""
        source, target = self.op.source, self.op.target
        for path, node in self.like_source.items():
            if are_one(self.backend, source, path) and (entry := self.backend.stat(source)):
                raise SameFile(node.pk, self._as_stored(source, entry), self.replay)
        for path, node in self.like_target.items():
            if are_one(self.backend, target, path) and not are_one(self.backend, source, path):
                raise SameName(node.pk)

    def keep_lease(self, *, margin: float) -> bool:
        """Renew the lease unless it outlasts another request by `margin` seconds. False if it has been lost."""
        if self.op.due_at and self.op.due_at > from_now(self.timeout + margin):
            return True
        with borrow():
            return self.op.renew(self.timeout + LEASE_MARGIN)

    def _about_to_change(self) -> None:
        self.unsettled = True
        self._hold_on()

    def _hold_on(self) -> None:
        if not self.keep_lease(margin=0):
            raise Offline("Another worker has taken it over", unsettled=True)

    def _change(self, act: Callable[[], Landed], look: Callable[[], Settled | None], target: str) -> Settled:
        """Act. If that is refused, `look` says whether it is done or raises a Clash; or a folder is missing."""
        # The caller has looked, and found it not done.
        if self.superseded and (self.op.blob or not self._has_begun(target)):
            if not self.may_land:
                raise Withdrawn
            if self.op.attempts > MAX_UNWANTED_ATTEMPTS:
                raise Failed(STILL_IN_DOUBT)
        for is_last in (False, True):
            try:
                return act()
            except Failed as error:
                in_doubt = error.unsettled and (self.unsettled or not self.op.blob)
                if isinstance(error, Offline | Full):
                    self.unsettled = in_doubt or self.replay
                    self.unanswered = in_doubt and isinstance(error, Offline)
                    raise
                # The remote has answered, so a look settles this request, unless a move is half done.
                if in_doubt and not self.op.blob and self._has_begun(target):
                    self.unsettled = True
                    raise
                if found := look():
                    return found
                self.unsettled = False
                if is_last or not self._make_folders(dirname(target)):
                    raise
        raise AssertionError

    def _has_begun(self, target: str) -> bool:
        """Whether the remote shows signs of a half-done move."""
        if self._interim():
            return True
        return bool(self.backend.stat(target)) and not are_one(self.backend, self.op.source, target)

    def _interim(self) -> str:
        """The path that a rename between two spellings has left its file at, if it has."""
        source, target = self.op.source, self.op.target
        if self.op.kind == Kind.RENAME and fold(source) == fold(target):
            return path if self.backend.stat(path := interim_path(source, target)) else ""
        return ""

    def _make_folders(self, path: str) -> bool:
        """Make a folder that someone has removed, or one of our own. True if another try may work."""
        if not path:
            check_root(self.backend)
            return False
        if entry := self.backend.stat(path):
            if not entry.is_folder:
                raise Clash(Cause.TAKEN, entry, folder=path)
            # Another thread may have made it just now.
            return self.op.size <= LARGE
        self._make_folders(dirname(path))
        self._hold_on()
        try:
            self.backend.mkdir(path)
        except Failed:
            if not self.backend.stat(path):
                raise
        return True

    def _upload(self) -> Settled:
        op, replacing = self.op, self.op.kind == Kind.REVISION

        def look() -> Landed | None:
            found = self._judge_target()
            return found if isinstance(found, Landed) else None

        def ready() -> Entry | None:
            found = self._judge_target() if replacing else None
            if isinstance(found, Landed):
                raise Failed("It is there already")
            self._about_to_change()
            return found

        def put() -> Landed:
            with staging.open_blob(staging.Blob.of(op)) as file:
                return Landed(entry=self.backend.put(op.target, file, op.size, ready))

        if self.replay:
            # An earlier try that landed after this one could undo a later write, or bring back what was trashed.
            self.backend.call_off(op.target, self._hold_on)
        if (self.replay or op.size > LARGE) and (landed := look()):
            return landed
        try:
            return self._change(put, look, op.target)
        except StagingError:
            # A restored database may owe bytes that were uploaded, and let go of, after its backup.
            with contextlib.suppress(Clash, Failed):
                if landed := look():
                    return landed
            raise

    def _judge_target(self) -> Landed | Entry | None:
        """Landed if our bytes are at the target; otherwise what we may replace there. Raises a Clash."""
        op, entry = self.op, self.backend.stat(self.op.target)
        if entry is None:
            # An earlier request of ours may have removed the old file, and not yet put the new one in its place.
            if op.kind == Kind.CREATE or self.may_land:
                return None
            check_root(self.backend)
            raise Clash(Cause.LOST, None)
        file = RemoteFile(self.backend, op.target, entry)
        # On a repeat, ours first: a large file may have kept its version.
        if self.replay and file.holds(op.size, op.sha256):
            return Landed(entry=entry)
        if op.kind == Kind.REVISION and file.is_baseline_of(self.node):
            return entry
        if file.holds(op.size, op.sha256):
            return Landed(entry=entry)
        if self.may_land and file.may_be_start_of(op.size, self._read_blob):
            raise Failed(STILL_IN_DOUBT)
        raise Clash(Cause.TAKEN if op.kind == Kind.CREATE else Cause.CHANGED, entry)

    def _read_blob(self, write: Write) -> None:
        with staging.open_blob(staging.Blob.of(self.op)) as file:
            write(file.read())

    def _mkdir(self) -> Settled:
        def look() -> Landed | None:
            entry = self.backend.stat(self.op.target)
            if entry and not entry.is_folder:
                raise Clash(Cause.TAKEN, entry)
            return Landed(adopted=not self.replay) if entry else None

        def make() -> Landed:
            self._about_to_change()
            self.backend.mkdir(self.op.target)
            return Landed()

        # Looked at first, since some servers say that they have made a folder that was there.
        return look() or self._change(make, look, self.op.target)

    def _rename(self) -> Settled:
        source, target = self.op.source, self.op.target

        def without_source() -> Settled | None:
            if interim := self._interim():
                # If someone has taken the name meanwhile, an ordinary rename from here will find the conflict.
                return Landed(name=basename(interim)) if self.backend.stat(target) and not self.may_land else None
            if self._is_node(self.backend.stat(source)):
                return None
            check_root(self.backend)
            if self._is_node(self.backend.stat(target)):
                return Landed()
            if self.may_land:
                raise Failed(STILL_IN_DOUBT)
            return Gone()

        def look() -> Settled | None:
            if (found := without_source()) or not (entry := self.backend.stat(target)):
                return found
            if are_one(self.backend, source, target):
                # What has the new name is the very file that is being renamed.
                return Landed() if self.backend.stored_name(target) == basename(target) else None
            self._wait_if_copying(source, target)
            if self.replay and self._has_arrived(entry):
                return Landed()
            raise Clash(Cause.TAKEN, entry)

        return without_source() or self._change(lambda: self._move(source, target), look, target)

    def _wait_if_copying(self, source: str, target: str) -> None:
        """Between storages, a server moves by copying and then deleting. Meanwhile both paths exist."""
        if not self.may_land or not (old := self.backend.stat(source)) or not (new := self.backend.stat(target)):
            return
        if old.is_folder and new.is_folder:
            here, there = ({e.name: e.size for e in self.backend.listdir(path) or ()} for path in (source, target))
            shared = here.keys() & there.keys()
            is_copy = all(there[name] <= here[name] for name in shared) if shared else not (here and there)
        else:
            read = partial(self.backend.read, source)
            is_copy = not old.is_folder and RemoteFile(self.backend, target, new).may_be_start_of(old.size, read)
        if is_copy:
            raise Failed(STILL_IN_DOUBT)

    def _has_arrived(self, entry: Entry) -> bool:
        """Whether what has the new name is ours, and someone has used the old one again."""
        source, target = self.op.source, self.op.target
        if not self.node.is_folder:
            return RemoteFile(self.backend, target, entry).is_baseline_of(self.node)
        ours = {fold(node.remote_name) for node in self.contents.values() if node.remote_parent_id == self.node.pk}
        here, there = ({fold(e.name) for e in self.backend.listdir(path) or ()} & ours for path in (source, target))
        return len(there) > len(here)

    def _is_node(self, entry: Entry | None) -> bool:
        return entry is not None and entry.is_folder == self.node.is_folder

    def _move(self, source: str, target: str) -> Landed:
        return Landed(versions=self.backend.move(source, target, resume=self.replay, ready=self._about_to_change))

    def _trash(self) -> Landed:
        entry = self.backend.stat(self.op.source)
        if entry is None:
            check_root(self.backend)
            return Landed()
        if self.choice:
            return self._trash_side(self.choice)
        spared: dict[str, Entry] = {}
        pieces = self._unchanged(self.op.source, entry, spared, listed=True)
        reported = itertools.islice(spared.items(), MAX_SPARED)
        spared_sides = {path: sides.on_remote(self.backend, path, each) for path, each in reported}
        for piece in pieces:
            self._trash_piece(piece)
            # From here on the trash is half done, whatever the next piece comes to.
            self.replay = self.unsettled = True
        return Landed(spared=spared, spared_sides=spared_sides)

    def _trash_side(self, choice: Choice) -> Landed:
        has_begun = self.replay and self.backend.stat(self.op.target)
        if not has_begun and (change := choice.change(self.backend, self.op.source)):
            raise Failed(STILL_IN_DOUBT) if self.may_land else Outdated(change)
        self._trash_piece(self.op.source)
        return Landed()

    def _trash_piece(self, source: str) -> None:
        target = self.op.target + source.removeprefix(self.op.source)

        def look() -> Landed | None:
            self._wait_if_copying(source, target)
            done = not self.backend.stat(source) or (self.replay and self.backend.stat(target))
            return Landed() if done else None

        try:
            self._change(lambda: self._move(source, target), look, target)
        except Clash as clash:
            raise Failed(f"There is a file in the place of the folder {clash.folder}") from None

    def _listing(self, path: str, folder: Node | None) -> dict[str, Entry]:
        """A folder's entries, under the spellings that our nodes have for them."""
        entries = {each.name: each for each in self.backend.listdir(path) or ()}
        known = self._names_in.get(folder.pk, set()) if folder else set()
        for name, entry in matching.stored_as(self.backend, path, known, entries).items():
            if entry.name in entries and entry.name not in known:
                entries[name] = entries.pop(entry.name)
        return entries

    @cached_property
    def _names_in(self) -> dict[int | None, set[str]]:
        found: dict[int | None, set[str]] = {}
        for node in self.contents.values():
            found.setdefault(node.remote_parent_id, set()).add(node.remote_name)
        return found

    def _unchanged(self, path: str, entry: Entry, spared: dict[str, Entry], *, listed: bool) -> list[str]:
        """The largest pieces of this path that nobody has changed since the trash was asked for."""
        node = self.node if path == self.op.source else self.contents.get(path)
        if node and node.is_folder != entry.is_folder:
            unchanged = False
        elif entry.is_folder:
            before, listed = len(spared), node.listed if node else listed
            inside = [(names.join(path, name), each) for name, each in self._listing(path, node).items()]
            pieces = [piece for each in inside for piece in self._unchanged(*each, spared, listed=listed)]
            return [path] if len(spared) == before else pieces
        elif node:
            unchanged = RemoteFile(self.backend, path, entry).is_baseline_of(node)
        else:
            # New to us. In a folder that was never listed, only its time can tell whether it came since.
            asked_at = self.op.created_at.astimezone()
            unchanged = not listed and entry.modified_at is not None and entry.modified_at < asked_at - SKEW
        if not unchanged:
            spared[path] = entry
        return [path] if unchanged else []
