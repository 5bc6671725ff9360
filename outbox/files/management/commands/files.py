import contextlib
import os
import sys
from argparse import ArgumentTypeError
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError
from django.template.defaultfilters import filesizeformat
from tqdm import tqdm

from outbox.core.parsing import local_path, trimmed
from outbox.files import api, availability, names, tree
from outbox.files.drives import writable
from outbox.files.models import Conflict, PendingOp
from outbox.management import arguments, inputs
from outbox.management.subcommands import Group, Subcommands
from outbox.remotes.lookup import get_remote


class Command(Subcommands):
    help = "Put, list, move and remove the files of a remote. Changes are queued, and the cluster carries them out."

    def add_subcommands(self, group: Group) -> None:
        parsers = {run: group.add(run.__name__, run) for run in (put, ls, mv, rm, status)}
        for run, parser in parsers.items():
            nargs = "?" if run is status else None
            parser.add_argument("remote", type=trimmed, nargs=nargs, metavar="REMOTE", help="the drive's remote")
        parsers[put].add_argument("source", type=_source, metavar="SOURCE", help="a file or a folder on this machine")
        becomes = "the new path; with a slash at the end, the folder to put it in"
        parsers[put].add_argument("path", nargs="?", metavar="PATH", help=becomes)
        parsers[ls].add_argument("path", nargs="?", default="", metavar="PATH", help="a folder; the root by default")
        for run in (mv, rm):
            parsers[run].add_argument("path", metavar="PATH", help="a file or a folder on the drive")
        parsers[mv].add_argument("new", metavar="NEW", help=becomes)
        for run in (ls, status):
            arguments.add_json(parsers[run])


def _source(text: str) -> Path:
    # A shell variable that is not set would otherwise put the whole of the current folder.
    if not text:
        raise ArgumentTypeError("it is empty; write . for the current folder")
    return local_path(text)


def put(command: Subcommands, *, remote: str, source: Path, path: str | None, **options: Any) -> None:
    """Queue a file or a whole tree. Files of the same names are replaced."""
    drive, row = api.drive(remote), get_remote(remote)
    top = names.split(_into(path, Path(os.path.normpath(source.absolute())).name))
    # Check everything first, so that a bad name or an unreadable file does not leave half of a tree queued.
    items = [(file, [*top, *inside]) for file, inside in _walk(source)]
    for _, place in items:
        if place or not source.is_dir():
            writable(row, place)
    total = sum(file.stat().st_size for file, _ in items if file.is_file())
    _list_first(drive, top[:-1])
    held = 0
    with tqdm(total=total, unit="B", unit_scale=True, file=sys.stderr, disable=None, leave=False) as bar:
        for file, place in items:
            if file.is_dir():
                node = drive.mkdir(names.join(*place))
                if node.is_on_remote:
                    _list_first(drive, place)
            else:
                with inputs.reading(file), file.open("rb") as content:
                    node = drive.write(names.join(*place), _counted(content, bar))
            held += node.held and not node.is_on_remote
    files = sum(file.is_file() for file, _ in items)
    command.stdout.write(f"Queued {files:,} file{'s' * (files != 1)}, {_size(total)}.")
    if held:
        command.stdout.write(f"Held for a transient name, until it is renamed or staff release it: {held:,}.")


def _into(path: str | None, name: str) -> str:
    return names.join(path or "", name) if not path or path.endswith("/") else path


def _list_first(drive: api.Drive, folder: list[str]) -> None:
    """List a folder, so that a write replaces the files in it. Replacing an unseen file would be a conflict."""
    with contextlib.suppress(api.Unavailable, api.NotFound):
        drive.listdir(names.join(*folder))


def _walk(path: Path, inside: tuple[str, ...] = ()) -> Iterator[tuple[Path, tuple[str, ...]]]:
    with inputs.reading(path):
        path.stat()
        if inside and path.is_symlink() and path.is_dir():
            raise CommandError(f"{str(path)!r} is a link to a folder. Put that folder by itself.")
        if not (path.is_dir() or path.is_file()):
            raise CommandError(f"{str(path)!r} is neither a file nor a folder.")
        if path.is_file():
            path.open("rb").close()
        children = sorted(path.iterdir()) if path.is_dir() else []
    yield path, inside
    for child in children:
        yield from _walk(child, (*inside, child.name))


def _counted(content: Any, bar: Any) -> Iterator[bytes]:
    while chunk := content.read(1024 * 1024):
        bar.update(len(chunk))
        yield chunk


def _size(count: int) -> str:
    return filesizeformat(count).replace("\xa0", " ")


def ls(command: Subcommands, *, remote: str, path: str, as_json: bool, **options: Any) -> None:
    """List a folder, with what is owed for each name."""
    drive, failure = api.drive(remote), None
    try:
        nodes = drive.scandir(path)
    except api.NotAFolder:
        nodes = [drive.stat(path)]
    except api.Unavailable as error:
        nodes, failure = [drive.stat(f"{path}/{name}") for name in error.known], error
    owed: dict[int, list[str]] = {}
    for op in PendingOp.objects.owed().filter(node__parent__in={node.parent_id for node in nodes}).order_by("pk"):
        owed.setdefault(op.node_id, []).append(f"{op.kind} (held)" if op.is_held else op.kind)
    rows = [
        [None if node.is_folder else node.size, owed.get(node.pk, []), node.name + "/" * node.is_folder]
        for node in nodes
    ]
    command.table(["size", "owed", "name"], rows, as_json=as_json)
    if failure:
        raise CommandError(f"There may be more. {failure}")


def mv(command: Subcommands, *, remote: str, path: str, new: str, **options: Any) -> None:
    """Queue the move of a file or a folder. A file replaces a file."""
    drive = api.drive(remote)
    new = _into(new or "/", drive.stat(path).name)
    _list_first(drive, names.split(new)[:-1])
    drive.rename(path, new)
    command.stdout.write("Queued.")


def rm(command: Subcommands, *, remote: str, path: str, **options: Any) -> None:
    """Queue the move of a file or a whole folder to the remote's trash."""
    api.drive(remote).trash(path)
    command.stdout.write("Queued.")


def status(command: Subcommands, *, remote: str | None, as_json: bool, **options: Any) -> None:
    """Show what each drive owes."""
    used = tree.roots().select_related("remote").order_by("remote__name")
    rows: list[list[object]] = []
    for row in [get_remote(remote)] if remote else [root.remote for root in used]:
        pending = api.Pending.of(row)
        failing, conflicts = (model.objects.needing_attention().filter(remote=row) for model in (PendingOp, Conflict))
        trouble = (
            "down" if row.is_down else "full" if availability.is_full(row) else "throttled" if row.is_waiting else ""
        )
        counts = [pending.uploads, pending.changes, pending.held, pending.staged_bytes]
        state = f"{trouble}: {row.last_error}" if trouble else row.mode
        rows.append([row.name, *counts, failing.count(), conflicts.count(), state])
    columns = ["remote", "uploads", "changes", "held", "staged_bytes", "failing", "conflicts", "state"]
    command.table(columns, rows, as_json=as_json)
