"""Sample files, on a drive that is a folder beside the demo's data. Now and then someone else writes there too."""

import itertools
import random
import secrets
from pathlib import Path

from django.conf import settings

from outbox.api import save_remote
from outbox.core import clock
from outbox.files.api import drive
from outbox.site.demo.fakes import Behaviour, remote

REMOTE = "archive"
NOTES = "notes.txt"
RECEIPTS_KEPT = 20
_steps = itertools.count()


def _folder(name: str = "archive") -> Path:
    return Path(settings.WAYBILL_DATA_DIR, name)


def install() -> None:
    pass


def start(url: str) -> None:
    _mount(True)
    _folder().mkdir(exist_ok=True)
    save_remote(REMOTE, actor="demo", url=_folder().as_uri())
    archive = drive(REMOTE)
    archive.listdir()
    archive.mkdir("receipts")
    archive.write("downloads/catalogue.pdf.part", b"Half of a download. It is held until it is renamed or released.\n")


def _mount(mounted: bool) -> None:
    """Move the folder away while the demo's fake remote is down, like a share that has been unmounted."""
    here, there = (_folder("unmounted"), _folder())[:: 1 if mounted else -1]
    if here.exists() and not there.exists():
        here.rename(there)


def step() -> None:
    count, archive, now = next(_steps), drive(REMOTE), f"{clock.now():%H:%M:%S}"
    is_up = remote.behaviour != Behaviour.DOWN
    _mount(is_up)
    if count % 5 == 0:
        archive.write(f"receipts/{clock.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}.txt", f"Paid at {now}.\n")
        if is_up and len(receipts := archive.listdir("receipts")) > RECEIPTS_KEPT:
            archive.trash(f"receipts/{receipts[0]}")
    if count % 15 == 0:
        archive.write("stock.csv", f"item,count\nlanterns,{random.randrange(50)}\nropes,{random.randrange(200)}\n")
    if count % 600 == 0 and is_up:
        # Someone else saves the notes just as we do.
        draft = _folder("their draft")
        draft.write_text(f"Their notes, saved at {now}.\n")
        draft.replace(_folder() / NOTES)
        archive.write(NOTES, f"Our notes, saved at {now}.\n")
