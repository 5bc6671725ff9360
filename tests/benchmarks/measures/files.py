"""Files: memory, a slow upload, the cost of a long queue, and small files beside rclone."""

import contextlib
import functools
import socket
import subprocess
import threading
import time
from pathlib import Path

from tests.benchmarks.report import Goal
from tests.files.servers import PASSWORD, SERVERS, USERNAME
from tests.support.processes import find_program, until

PRELUDE = """
import hashlib, os, resource, time
from outbox.core.budget import Budget
from outbox.files.api import drive
from outbox.files.kinds import drain
cloud = drive("cloud")
cloud.listdir()
"""
LARGE = """
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
cloud.write("warm", b"up")
drain(Budget(60))
before, chunk, digest = peak(), os.urandom(2**20), hashlib.sha256()
cloud.write("large", (digest.update(chunk) or chunk for _ in range({mebibytes})))
assert drain(Budget(600)) == {{"synced": 1}}
with cloud.open("large") as file:
    assert hashlib.file_digest(file, "sha256").digest() == digest.digest()
print(peak() - before)
"""
# A tenth are folders. Each is made before its files are queued, as `files put` does it.
QUEUE = """
with transaction.atomic():
    for n in range({count} * 9 // 10):
        cloud.write(f"{{n // 9}}/{{n}}", b"x" * 1000)
started = time.perf_counter()
assert drain(Budget(3600)) == {{"synced": {count}}}
print(1000 * (time.perf_counter() - started) / {count})
"""
PACER = "--webdav-pacer-min-sleep"
OWED = "outbox_files_pendingop WHERE finished_at IS NULL"


def _project(rig, remote, settings=""):
    staging = f'OUTBOX["STAGING_DIR"] = "{rig.folder()}/staging"\n'
    return rig.project({"cloud": remote}, staging + settings, apps=("outbox.files",))


def memory(rig):
    """The memory that a file of 1 GiB adds, on each kind of store"""
    size = rig.scaled(1024)
    for name, kind in SERVERS.items():
        # PHP's own web server keeps a whole request body in memory.
        if not kind.missing and name != "sabredav":
            with kind() as store, rig.part() as part:
                added = _project(part, store.settings).run(PRELUDE + LARGE.format(mebibytes=size), timeout=900)
            rig.row(f"Memory added by writing, uploading and reading back {size:,} MiB: {name}", [added], " MiB")


@contextlib.contextmanager
def slow_link(port, rate, seen):
    """A relay that passes on `rate` bytes a second, and notes the start of each piece."""

    def relay(source, target):
        with contextlib.suppress(OSError):
            while piece := source.recv(16384):
                seen.append(piece[:4])
                target.sendall(piece)
                time.sleep(len(piece) / rate)
            target.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listening.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listening:
        threading.Thread(target=accept, daemon=True).start()
        yield listening.getsockname()[1]


def slow_upload(rig):
    """An upload of 45 s, with a task timeout of 5 s"""
    size, seen = rig.scaled(45, least=8), []
    with SERVERS["rclone"]() as store, slow_link(store.port, 2**20, seen) as port, rig.part() as part:
        remote = store.settings | {"URL": store.url.replace(str(store.port), str(port))}
        store.mkdir(".waybill/uploads")
        project = _project(part, remote, 'Q_CLUSTER = {**Q_CLUSTER, "timeout": 5, "retry": 10}\n')
        project.run(PRELUDE + f"cloud.write('slow', bytes({size} * 2**20))")
        project.cluster()
        until(lambda: not project.count(OWED), 300 + size)
        assert len(store.tree()["slow"]) == size * 2**20
        for what, count in (("`PUT`s", seen.count(b"PUT ")), ("Attempts", project.count("outbox_attempt"))):
            rig.row(f"{what} for an upload of {size} s, with a task timeout of 5 s", [count], "", goal=Goal("≤", 1))


def long_queue(rig):
    """The cost of a file operation in a queue of 20,000, against 2,000"""

    def cost(count):
        with SERVERS["folder"]() as store, rig.part() as part:
            return _project(part, store.settings).run(PRELUDE + QUEUE.format(count=count), timeout=1800)

    few = 10 * rig.scaled(200, least=1)
    long, short = rig.in_turns({"long": lambda: cost(10 * few), "short": lambda: cost(few)}).values()
    rig.row(f"A file operation in a queue of {10 * few:,}", long, " ms", against=f"a queue of {few:,}", theirs=short)
    rig.row(f"A file operation in a queue of {few:,}", short, " ms", goal=Goal("<", 3))


def small_files(rig):
    """2,000 small files to Apache, beside `rclone copy` (needs rclone 1.63 or later)"""
    _require_unpaced_rclone()
    source, count = rig.folder(), rig.scaled(2000)
    for number in range(count):
        Path(source, str(number // 100)).mkdir(exist_ok=True)
        Path(source, str(number // 100), str(number)).write_bytes(b"%1000d" % number)
    trials = {
        f"`rclone copy`, not paced, {each} transfers": functools.partial(_rclones, source, count, each)
        for each in (4, 16)
    }
    times = rig.in_turns({"Waybill": lambda: _ours(rig, source, count)} | trials)
    accepted, arrived = zip(*times.pop("Waybill"), strict=True)
    rig.row(f"{count:,} small files, until `files put` returns", accepted, " s")
    goal = Goal("≤", 2)
    for label, theirs in times.items():
        rig.row(
            f"{count:,} small files, until all have arrived", arrived, " s", against=label, theirs=theirs, goal=goal
        )


def _require_unpaced_rclone():
    """Without this flag, rclone sleeps for 10 ms before each request, and is no fair peer."""
    rclone = find_program("rclone")
    if not rclone or PACER not in subprocess.run([rclone, "help", "flags"], capture_output=True, text=True).stdout:
        raise RuntimeError(
            f"This measure needs rclone 1.63 or later first on PATH, for {PACER}. Debian 12's is older. "
            "Get it from rclone.org, or with `micromamba create -p DIR -c conda-forge rclone`."
        )


def _ours(rig, source, count):
    with SERVERS["apache"]() as store, rig.part() as part:
        project = _project(part, store.settings)
        project.cluster()
        project.wait_until_beating()
        started = time.monotonic()
        project.manage("files", "put", "cloud", source, "tree")
        accepted = time.monotonic() - started
        until(lambda: not project.count(OWED), 600)
        arrived = time.monotonic() - started
        assert sum(map(bool, store.tree().values())) == count
    return accepted, arrived


def _rclones(source, count, transfers):
    rclone = [find_program("rclone"), "--config", "/dev/null"]
    password = subprocess.run([*rclone, "obscure", PASSWORD], capture_output=True, text=True, check=True).stdout
    with SERVERS["apache"]() as store:
        login = ["--webdav-url", store.url, "--webdav-user", USERNAME, "--webdav-pass", password.strip()]
        pace = ["--transfers", str(transfers), PACER, "0"]
        started = time.monotonic()
        subprocess.run([*rclone, "copy", source, ":webdav:tree", *login, *pace], check=True)
        seconds = time.monotonic() - started
        assert sum(map(bool, store.tree().values())) == count
    return seconds
