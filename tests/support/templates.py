"""SQLite databases that have been migrated already, since migrating takes longer than many a test."""

import atexit
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

_made = {}


def copy_template(name, target, make):
    """`make(folder)` is called once for each name, and returns the path of a migrated database."""
    if name not in _made:
        folder = tempfile.mkdtemp(prefix="waybill-template-")
        atexit.register(shutil.rmtree, folder)
        _made[name] = make(Path(folder))
    target.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(_made[name])) as source, closing(sqlite3.connect(target)) as copy:
        source.backup(copy)
