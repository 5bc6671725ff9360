import os
import shutil
import sys
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError
from django.template.defaultfilters import filesizeformat
from tqdm import tqdm

from outbox.core.parsing import local_path, trimmed
from outbox.files import api, availability, names, tree
from outbox.files.management import copying
from outbox.files.models import Conflict, PendingOp
from outbox.files.reader import Reader
from outbox.management import arguments
from outbox.management.subcommands import Group, Subcommands
from outbox.remotes.lookup import get_remote


class Command(Subcommands):
    help = "Put, get, list, move and remove a remote's files. Changes are queued, and the cluster carries them out."

    def add_subcommands(self, group: Group) -> None:
        parsers = {run: group.add(run.__name__, run) for run in (put, get, ls, mv, rm, status)}
        for run, parser in parsers.items():
            nargs = "?" if run is status else None
            parser.add_argument("remote", type=trimmed, nargs=nargs, metavar="REMOTE", help="the drive's remote")
        parsers[put].add_argument("source", type=_source, metavar="SOURCE", help="a file or a folder on this machine")
        becomes = "the new path; with a slash at the end, the folder to put it in"
        parsers[put].add_argument("path", nargs="?", metavar="PATH", help=becomes)
        parsers[ls].add_argument("path", nargs="?", default="", metavar="PATH", help="a folder; the root by default")
        for run in (get, mv, rm):
            parsers[run].add_argument("path", metavar="PATH", help="a file or a folder on the drive")
        here = "its path on this machine; with a slash at the end, the folder to put it in; - for standard output"
        parsers[get].add_argument("destination", nargs="?", default="./", metavar="DESTINATION", help=here)
        parsers[mv].add_argument("new", metavar="NEW", help=becomes)
        for run in (ls, status):
            arguments.add_json(parsers[run])


def _source(text: str) -> Path:
    # A shell variable that is not set would otherwise put the whole of the current folder.
    if not text:
        raise ArgumentTypeError("it is empty; write . for the current folder")
    return local_path(text)


def put(command: Subcommands, *, remote: str, source: Path, path: str | None, **options: Any) -> None:
    """Queue a file or a whole tree. Files of the same names are replaced, unless they are unchanged."""
    row = get_remote(api.drive(remote).name)
    folders = copying.scan(row, source, names.split(_into(path, Path(os.path.normpath(source.absolute())).name)))
    with _bar(sum(file.size for folder in folders for file in folder.files)) as bar:
        copied = copying.put(row, folders, bar.update, is_tree=source.is_dir())
    _report(command, "Queued", copied)
    if copied.held:
        command.stdout.write(f"Held for a transient name, until it is renamed or staff release it: {copied.held:,}.")


def get(command: Subcommands, *, remote: str, path: str, destination: str, **options: Any) -> None:
    """Download a file or a whole tree, with its queued changes. Files of the same names are replaced."""
    drive = api.drive(remote)
    if destination == "-":
        with drive.open(path) as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        return
    if not destination:
        raise CommandError("The destination is empty; write ./ for the current folder.")
    row, target = get_remote(remote), local_path(destination)
    if not (node := Reader(row).find(names.split(path), fresh=True)):
        raise CommandError(f"There is no {path!r}.")
    # Unlike Path.is_dir before Python 3.14, this does not raise for a name that is too long.
    if destination.endswith("/") or (os.path.isdir(target) and not node.is_folder):  # noqa: PTH112
        target /= node.name
    with _bar(None if node.is_folder else node.size) as bar:
        download = copying.Download(row, bar.update)
        download.get(node, path, target)
    _report(command, "Downloaded", download.copied)


def _bar(total: int | None) -> Any:
    return tqdm(total=total, unit="B", unit_scale=True, file=sys.stderr, disable=None, leave=False)


def _report(command: Subcommands, verb: str, copied: copying.Copied) -> None:
    command.stdout.write(f"{verb} {copied.files:,} file{'s' * (copied.files != 1)}, {_size(copied.size)}.")
    if copied.unchanged:
        command.stdout.write(f"Skipped {copied.unchanged:,} unchanged file{'s' * (copied.unchanged != 1)}.")


def _into(path: str | None, name: str) -> str:
    return names.join(path or "", name) if not path or path.endswith("/") else path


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
    copying.list_first(get_remote(remote), names.split(new)[:-1])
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
