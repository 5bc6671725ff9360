"""A step is one attempt at an operation. It runs on a thread, and writes nothing to the database but its lease.

Servers disagree on status codes, so after a refusal a step checks what is on the remote, and decides from that.
The same check lets a repeat recognise that an earlier attempt succeeded.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from posixpath import basename, dirname
from typing import cast

from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.leases import LEASE_MARGIN
from outbox.files import matching, sides, staging
from outbox.files.availability import check_root, diagnose
from outbox.files.backends.base import Backend, BadSource, Entry, Failed, Full, LocalFault, Offline
from outbox.files.backends.common import local_or
from outbox.files.backends.spellings import are_one, fold, interim_path
from outbox.files.contents import LARGE, RemoteFile, Write
from outbox.files.errors import StagingError
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.results import (
    Applied,
    Collision,
    Finished,
    Outdated,
    SameFile,
    SameName,
    SourceGone,
    StepFailed,
    StepResult,
    Superseded,
)
from outbox.files.sides import Choice

Kind, Cause = PendingOp.Kind, Conflict.Cause

# After this many attempts, an operation that is no longer wanted is not sent again, so that the doubt about it can end.
MAX_UNWANTED_ATTEMPTS = 10
UNREADABLE_ATTEMPTS = 3
STILL_IN_DOUBT = gettext_noop("An earlier request got no answer, and the remote may still be carrying it out")


@dataclass(kw_only=True)
class Step:
    op: PendingOp
    node: Node
    # What the access hooks are asked about.
    touched: Sequence[Node]
    timeout: float
    # An earlier attempt has started, and its outcome is not known.
    is_repeat: bool
    # An earlier request got no answer, and may still be running. No refusal of a repeat proves that it is not.
    may_still_apply: bool
    # Repeating it keeps failing, and the application has changed the node since.
    superseded: bool
    # For a trash or a repeat, all that we know to be in the folder, by remote path.
    contents: Mapping[str, Node]
    # For a trash that settles a conflict.
    choice: Choice | None
    # Other nodes whose remote paths are spellings of the source, and of the target, by those paths.
    like_source: Mapping[str, Node]
    like_target: Mapping[str, Node]

    def run(self, backend: Backend) -> StepResult:
        self.backend, self.in_doubt, self.unanswered = backend, self.is_repeat, False
        self.recent = cast(Backend, matching.RecentListings(backend, self.op.remote_id))
        try:
            return self._carry_out()
        except (Collision, Outdated, SameFile, SameName, Superseded) as result:
            return result
        except StagingError as error:
            return StepFailed(error=local_or(BadSource, error)(str(error)), in_doubt=self.is_repeat)
        except OSError as error:
            # A library may open a file of its own, outside any request.
            if local_or(Failed, error) is not LocalFault:
                raise
            return StepFailed(error=LocalFault(str(error.strerror)), in_doubt=self.in_doubt or self.may_still_apply)
        except Failed as error:
            in_doubt = self.in_doubt or self.may_still_apply
            return StepFailed(error=diagnose(backend, error), in_doubt=in_doubt, unanswered=self.unanswered)

    def _carry_out(self) -> Finished:
        self._check_spellings()
        try:
            return self._act()
        except Collision as collision:
            if collision.theirs:
                path = collision.folder or self.op.target
                collision.theirs = self._as_stored(path, collision.theirs)
                collision.side = sides.as_found(self.backend, path, collision.theirs)
            raise

    def _act(self) -> Finished:
        if self.op.blob:
            return self._upload()
        return self._mkdir() if self.op.kind == Kind.MKDIR else self._rename()

    def _as_stored(self, path: str, entry: Entry) -> Entry:
        return replace(entry, name=self.recent.stored_name(path) or basename(path))

    def _check_spellings(self) -> None:
        """Raise if the remote treats the source or the target as the path of another node."""
        source, target = self.op.source, self.op.target
        for path, node in self.like_source.items():
            if are_one(self.backend, source, path) and (entry := self.backend.stat(source)):
                raise SameFile(node.pk, self._as_stored(source, entry), self.is_repeat)
        for path, node in self.like_target.items():
            if are_one(self.recent, target, path) and not are_one(self.backend, source, path):
                if self.is_repeat and self._was_already_applied():
                    return
                # A late mkdir does no harm. Any other late request could take a name that the merge has freed.
                is_in_doubt = self.may_still_apply and self.op.kind != Kind.MKDIR
                raise Failed(STILL_IN_DOUBT) if is_in_doubt else SameName(node.pk)

    def _was_already_applied(self) -> bool:
        """Whether what the target leads to is an earlier attempt's work, and the other node's file has gone."""
        if self.op.kind == Kind.RENAME:
            return not self.backend.stat(self.op.source)
        entry = self.backend.stat(self.op.target) if self.op.blob else None
        return entry is not None and self._is_ours(RemoteFile(self.backend, self.op.target, entry))

    def _is_ours(self, file: RemoteFile) -> bool:
        return self._compare(file, self.node, lambda: file.has_content(self.op.size, self.op.sha256))

    def _is_baseline(self, file: RemoteFile, node: Node) -> bool:
        return self._compare(file, node, lambda: file.is_baseline_of(node))

    def _compare(self, file: RemoteFile, node: Node, is_same: Callable[[], bool]) -> bool:
        """A new version that stays unreadable counts as someone else's, so both are kept and the work goes on."""
        try:
            return is_same()
        except Failed as error:
            may_be_ours = self.may_still_apply or file.entry.version == node.base_version
            if isinstance(error, Offline) or may_be_ours or self.op.attempts < UNREADABLE_ATTEMPTS:
                raise
            return False

    def keep_lease(self, *, margin: float) -> bool:
        """Renew the lease unless it outlasts another request by `margin` seconds. False if it has been lost."""
        length = self.timeout + LEASE_MARGIN
        if self.op.lease_outlasts(self.timeout + margin, length=length):
            return True
        with borrow():
            return self.op.renew(length)

    def _about_to_change(self) -> None:
        self.in_doubt = True
        self._check_lease()

    def _check_lease(self) -> None:
        if not self.keep_lease(margin=0):
            raise LocalFault(gettext_noop("Another worker has taken over the lease"), in_doubt=True)

    def _change(self, act: Callable[[], Applied], check: Callable[[], Finished | None], target: str) -> Finished:
        """Call `act`. If it is refused, `check` returns a result if the change is done anyway, or raises a Collision.

        If it does neither, a folder may be missing, so create the folders and call `act` once more.
        """
        # The caller has already checked that the change is not done.
        if self.superseded and (self.op.blob or not self._has_begun(target)):
            if not self.may_still_apply:
                raise Superseded
            if self.op.attempts > MAX_UNWANTED_ATTEMPTS:
                raise Failed(STILL_IN_DOUBT)
        for is_last in (False, True):
            try:
                return act()
            except Failed as error:
                may_have_acted = error.in_doubt and (self.in_doubt or not self.op.blob)
                if isinstance(error, Offline | Full):
                    self.in_doubt = may_have_acted or self.is_repeat
                    self.unanswered = may_have_acted and isinstance(error, Offline)
                    raise
                # The remote has answered, so a check can tell what this request did, unless a move is half done.
                if may_have_acted and not self.op.blob and self._has_begun(target):
                    self.in_doubt = True
                    raise
                if found := check():
                    return found
                self.in_doubt = False
                if is_last or not self._make_folders(dirname(target)):
                    raise
        raise AssertionError

    def _has_begun(self, target: str) -> bool:
        """Whether the remote shows signs of a half-done move."""
        if self._interim():
            return True
        return bool(self.backend.stat(target)) and not are_one(self.backend, self.op.source, target)

    def _interim(self) -> str:
        """The temporary path of a half-done rename between two spellings, or "" if there is none."""
        source, target = self.op.source, self.op.target
        if self.op.kind == Kind.RENAME and fold(source) == fold(target):
            return path if self.backend.stat(path := interim_path(source, target)) else ""
        return ""

    def _make_folders(self, path: str) -> bool:
        """Create a missing folder and its parents. Returns whether the change is worth sending again."""
        if not path:
            check_root(self.backend)
            return False
        if entry := self.backend.stat(path):
            if not entry.is_folder:
                raise Collision(Cause.TAKEN, entry, folder=path)
            # Another thread may have made it just now.
            return self.op.size <= LARGE
        self._make_folders(dirname(path))
        self._check_lease()
        try:
            self.backend.mkdir(path)
        except Failed:
            if not self.backend.stat(path):
                raise
        return True

    def _upload(self) -> Finished:
        op, replacing = self.op, self.op.kind == Kind.REVISION

        def check() -> Applied | None:
            found = self._check_target()
            return found if isinstance(found, Applied) else None

        def ready() -> Entry | None:
            found = self._check_target() if replacing else None
            if isinstance(found, Applied):
                raise Failed(gettext_noop("The remote already has this content"))
            self._about_to_change()
            return found

        def put() -> Applied:
            with staging.open_blob(staging.Blob.of(op)) as file:
                return Applied(entry=self.backend.put(op.target, file, op.size, ready))

        if self.is_repeat:
            # If an earlier upload finished after this one, it could undo a later write or restore a trashed file.
            self.backend.cancel_uploads(op.target, self._check_lease)
        if (self.is_repeat or op.size > LARGE) and (applied := check()):
            return applied
        try:
            return self._change(put, check, op.target)
        except StagingError:
            # A restored database may owe a blob that was uploaded and deleted after the backup was made.
            with contextlib.suppress(Collision, Failed):
                if applied := check():
                    return applied
            raise

    def _check_target(self) -> Applied | Entry | None:
        """Return Applied if our bytes are at the target, or else the entry that we may replace. Raises a Collision."""
        op, entry = self.op, self.backend.stat(self.op.target)
        if entry is None:
            # An earlier request of ours may have removed the old file, and not yet put the new one in its place.
            if op.kind == Kind.CREATE or self.may_still_apply:
                return None
            check_root(self.backend)
            raise Collision(Cause.LOST, None)
        file = RemoteFile(self.backend, op.target, entry)
        # On a repeat, check for our bytes first: a large file may have kept its version when we replaced it.
        if self.is_repeat and self._is_ours(file):
            return Applied(entry=entry)
        if op.kind == Kind.REVISION and self._is_baseline(file, self.node):
            return entry
        if self._is_ours(file):
            return Applied(entry=entry)
        if self.may_still_apply and file.may_be_start_of(op.size, self._read_blob):
            raise Failed(STILL_IN_DOUBT)
        raise Collision(Cause.TAKEN if op.kind == Kind.CREATE else Cause.CHANGED, entry)

    def _read_blob(self, write: Write) -> None:
        with staging.open_blob(staging.Blob.of(self.op)) as file:
            write(file.read())

    def _mkdir(self) -> Finished:
        def check() -> Applied | None:
            entry = self.backend.stat(self.op.target)
            if entry and not entry.is_folder:
                raise Collision(Cause.TAKEN, entry)
            return Applied(adopted=not self.is_repeat) if entry else None

        def make() -> Applied:
            self._about_to_change()
            self.backend.mkdir(self.op.target)
            return Applied()

        # Check first, because some servers report success for a folder that already existed.
        return check() or self._change(make, check, self.op.target)

    def _rename(self) -> Finished:
        source, target = self.op.source, self.op.target

        def without_source() -> Finished | None:
            if interim := self._interim():
                # If someone has taken the name meanwhile, an ordinary rename from here will find the conflict.
                is_taken = self.backend.stat(target) and not self.may_still_apply
                return Applied(name=basename(interim)) if is_taken else None
            if self._is_node(self.backend.stat(source)):
                return None
            check_root(self.backend)
            if self._is_node(self.backend.stat(target)):
                return Applied()
            if self.may_still_apply:
                raise Failed(STILL_IN_DOUBT)
            return SourceGone()

        def check() -> Finished | None:
            if (found := without_source()) or not (entry := self.backend.stat(target)):
                return found
            if are_one(self.backend, source, target):
                # The new name is only another spelling of the file that is being renamed.
                return Applied() if self.backend.stored_name(target) == basename(target) else None
            self._wait_if_copying(source, target)
            if self.is_repeat and self._has_arrived(entry):
                return Applied()
            raise Collision(Cause.TAKEN, entry)

        return without_source() or self._change(lambda: self._move(source, target), check, target)

    def _wait_if_copying(self, source: str, target: str) -> None:
        """Between storages, a server moves by copying and then deleting. Meanwhile both paths exist."""
        if not self.may_still_apply or not (old := self.backend.stat(source)) or not (new := self.backend.stat(target)):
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
        """Whether our move has succeeded, though someone has since reused the old name."""
        source, target = self.op.source, self.op.target
        if not self.node.is_folder:
            return self._is_baseline(RemoteFile(self.backend, target, entry), self.node)
        ours = {fold(node.remote_name) for node in self.contents.values() if node.remote_parent_id == self.node.pk}
        here, there = ({fold(e.name) for e in self.backend.listdir(path) or ()} & ours for path in (source, target))
        return len(there) > len(here)

    def _is_node(self, entry: Entry | None) -> bool:
        return entry is not None and entry.is_folder == self.node.is_folder

    def _move(self, source: str, target: str) -> Applied:
        return Applied(versions=self.backend.move(source, target, resume=self.is_repeat, ready=self._about_to_change))
