"""The step that moves a file or a folder to the trash, and leaves whatever someone else has changed in it."""

import itertools
from datetime import timedelta
from functools import cached_property

from outbox.core.english import gettext_noop
from outbox.files import matching, names, sides
from outbox.files.availability import check_root
from outbox.files.backends.base import Entry, Failed
from outbox.files.contents import RemoteFile
from outbox.files.models import Node
from outbox.files.results import Applied, Collision, Outdated
from outbox.files.sides import Choice
from outbox.files.steps import STILL_IN_DOUBT, Step

# The most conflicts that one trash of a folder reports.
MAX_SPARED = 100
# Servers report times in whole seconds, and their clocks may differ from ours.
SKEW = timedelta(seconds=2)


class TrashStep(Step):
    def _act(self) -> Applied:
        entry = self.backend.stat(self.op.source)
        if entry is None:
            check_root(self.backend)
            return Applied(was_gone=not self.is_repeat)
        if self.choice:
            return self._trash_side(self.choice)
        spared: dict[str, Entry] = {}
        pieces = self._unchanged(self.op.source, entry, spared, listed=True)
        reported = itertools.islice(spared.items(), MAX_SPARED)
        spared_sides = {path: sides.as_found(self.backend, path, each) for path, each in reported}
        for piece in pieces:
            self._trash_piece(piece)
            # From here on the trash is half done, whatever happens to the next piece.
            self.is_repeat = self.in_doubt = True
        return Applied(spared=spared, spared_sides=spared_sides)

    def _trash_side(self, choice: Choice) -> Applied:
        has_begun = self.is_repeat and self.backend.stat(self.op.target)
        if not has_begun and (change := choice.change(self.backend, self.op.source)):
            raise Failed(STILL_IN_DOUBT) if self.may_still_apply else Outdated(change)
        self._trash_piece(self.op.source)
        return Applied()

    def _trash_piece(self, source: str) -> None:
        target = self.op.target + source.removeprefix(self.op.source)

        def check() -> Applied | None:
            self._wait_if_copying(source, target)
            done = not self.backend.stat(source) or (self.is_repeat and self.backend.stat(target))
            return Applied() if done else None

        try:
            self._change(lambda: self._move(source, target), check, target)
        except Collision as collision:
            raise Failed(
                gettext_noop("There is a file in the place of the folder {folder}", folder=collision.folder)
            ) from None

    def _listing(self, path: str, folder: Node | None) -> dict[str, Entry]:
        """A folder's entries, under the spellings that our nodes have for them."""
        entries = {each.name: each for each in self.backend.listdir(path) or ()}
        known = self._names_in.get(folder.pk, set()) if folder else set()
        matches = matching.stored_as(self.backend, path, known, entries)
        entries |= matching.hidden(self.backend, path, known - entries.keys() - matches.keys())
        for name, entry in matches.items():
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
        """The largest subtrees that nobody has changed since the trash was requested. Adds the rest to `spared`."""
        node = self.node if path == self.op.source else self.contents.get(path)
        if node and node.is_folder != entry.is_folder:
            unchanged = False
        elif entry.is_folder:
            before, listed = len(spared), node.listed if node else listed
            inside = [(names.join(path, name), each) for name, each in self._listing(path, node).items()]
            pieces = [piece for each in inside for piece in self._unchanged(*each, spared, listed=listed)]
            return [path] if len(spared) == before else pieces
        elif node:
            unchanged = self._is_baseline(RemoteFile(self.backend, path, entry), node)
        else:
            # We have no node for it. If its folder was never listed, only its time shows whether it is new.
            asked_at = self.op.created_at.astimezone()
            unchanged = not listed and entry.modified_at is not None and entry.modified_at < asked_at - SKEW
        if not unchanged:
            spared[path] = entry
        return [path] if unchanged else []
