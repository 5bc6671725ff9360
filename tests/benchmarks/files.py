"""Files: memory, a slow upload, the cost of a long queue, and small files beside rclone. See docs/performance.md."""

import argparse
import contextlib
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from tests.files.servers import PASSWORD, SERVERS, USERNAME, find_program
from tests.support import postgres
from tests.support.processes import until
from tests.support.project import Project

PRELUDE = """
import hashlib, os, resource, time
from outbox.engine.budget import Budget
from outbox.files.api import drive
from outbox.files.drain import drain
cloud = drive("cloud")
cloud.listdir()
"""
LARGE = """
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
cloud.write("warm", b"up")
drain(Budget(60))
before, chunk, digest = peak(), os.urandom(2**20), hashlib.sha256()
cloud.write("large", (digest.update(chunk) or chunk for _ in range(1024)))
assert drain(Budget(600)) == {"synced": 1}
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
OWED = "outbox_files_pendingop WHERE finished_at IS NULL"
SMALL_FILES = 2000


@contextlib.contextmanager
def project_on(remote, server=None, settings=""):
    with tempfile.TemporaryDirectory() as folder, Project(folder, server and server.new_database()) as project:
        ours = f'INSTALLED_APPS += ["outbox.files"]\nOUTBOX["STAGING_DIR"] = "{folder}/staging"\n'
        project.configure({"cloud": remote}, ours + "DATABASES['default']['CONN_MAX_AGE'] = 600\n" + settings)
        yield project


def memory():
    for name, kind in SERVERS.items():
        if not kind.missing:
            with kind() as store, project_on(store.settings) as project:
                print(f"1 GiB written, uploaded and read back on {name}: {project.run(PRELUDE + LARGE):.0f} MiB added")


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


def slow_upload():
    seen, impatient = [], 'Q_CLUSTER = {**Q_CLUSTER, "timeout": 5, "retry": 10}\n'
    with SERVERS["rclone"]() as store, slow_link(store.port, 2**20, seen) as port:
        remote = store.settings | {"URL": store.url.replace(str(store.port), str(port))}
        store.mkdir(".waybill/uploads")
        with project_on(remote, settings=impatient) as project:
            project.run(PRELUDE + "cloud.write('slow', bytes(45 * 2**20))")
            project.cluster()
            until(lambda: not project.count(OWED), 300)
            tries = project.query("SELECT outcome, duration_ms / 1000 FROM outbox_attempt")
        assert len(store.tree()["slow"]) == 45 * 2**20
    print(f"A slow upload, with a task timeout of 5 s: {seen.count(b'PUT ')} PUT; tries and their seconds: {tries}")


def long_queue(name, server):
    costs = []
    for count in (2000, 20_000):
        with SERVERS["folder"]() as store, project_on(store.settings, server) as project:
            costs.append(project.run(PRELUDE + QUEUE.format(count=count), timeout=1800))
    print(f"{name}: {costs[0]:.2f} ms an operation of 2,000; {costs[1]:.2f} of 20,000: {costs[1] / costs[0]:.2f}x")


def small_files(runs):
    with tempfile.TemporaryDirectory() as source:
        for number in range(SMALL_FILES):
            Path(source, str(number // 100)).mkdir(exist_ok=True)
            Path(source, str(number // 100), str(number)).write_bytes(b"x" * 1000)
        times = [(*_ours(source), _rclones(source, 4), _rclones(source, 16)) for _ in range(runs)]
    accepted, arrived, stock, tuned = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"{SMALL_FILES:,} small files: `files put` returns in {accepted:.1f} s, and all are there in {arrived:.1f} s")
    print(f"{SMALL_FILES:,} small files: `rclone copy` takes {stock:.1f} s, or {tuned:.1f} s with 16 transfers")


def _ours(source):
    with SERVERS["apache"]() as store, project_on(store.settings) as project:
        project.cluster()
        project.wait_until_beating()
        started = time.monotonic()
        project.manage("files", "put", "cloud", source, "tree")
        accepted = time.monotonic() - started
        until(lambda: not project.count(OWED), 600)
        arrived = time.monotonic() - started
        assert sum(map(bool, store.tree().values())) == SMALL_FILES
    return accepted, arrived


def _rclones(source, transfers):
    rclone = [find_program("rclone"), "--config", "/dev/null"]
    password = subprocess.run([*rclone, "obscure", PASSWORD], capture_output=True, text=True, check=True).stdout
    with SERVERS["apache"]() as store:
        login = ["--webdav-url", store.url, "--webdav-user", USERNAME, "--webdav-pass", password.strip()]
        started = time.monotonic()
        subprocess.run([*rclone, "copy", source, ":webdav:tree", *login, "--transfers", str(transfers)], check=True)
        seconds = time.monotonic() - started
        assert sum(map(bool, store.tree().values())) == SMALL_FILES
    return seconds


def main():
    parts = ["memory", "slow", "queue", "small"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if "memory" in arguments.only:
        memory()
    if "slow" in arguments.only:
        slow_upload()
    if "queue" in arguments.only:
        long_queue("SQLite", None)
        with postgres.Postgres(fsync=True) as server:
            long_queue("PostgreSQL", server)
    if "small" in arguments.only:
        small_files(arguments.runs)


if __name__ == "__main__":
    main()
