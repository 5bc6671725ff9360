"""Short ways to call a back end."""

import io
import random
from datetime import UTC, datetime

from outbox.files.backends.base import TRASH, UPLOADS
from outbox.files.backends.objects import PART_SIZE

# Two parts on S3.
LARGE = random.Random(1).randbytes(PART_SIZE + 100_000)


def put(backend, path, content, *, replacing=None):
    return backend.put(path, io.BytesIO(content), len(content), lambda: replacing)


def read(backend, path):
    content = bytearray()
    return backend.read(path, content.extend), bytes(content)


def leftovers(store):
    """Temporary files, and S3's unfinished uploads."""
    files = sorted(path for path in store.tree(private=True) if path.startswith(f"{UPLOADS}/"))
    return files + [upload["UploadId"] for upload in getattr(store, "uploads", list)()]


def every_call(backend):
    return [
        lambda: backend.stat("a"),
        lambda: backend.listdir(""),
        lambda: backend.listdir("a"),
        lambda: read(backend, "a"),
        lambda: put(backend, "b", b"new"),
        lambda: backend.mkdir("c"),
        lambda: backend.move("a", "d"),
        lambda: backend.delete(f"{TRASH}/e"),
        lambda: backend.sweep(datetime.now(UTC)),
    ]
