"""Files under real processes and a real WebDAV server."""

import signal

import pytest

from tests.files.fixtures import stores  # noqa: F401
from tests.support.processes import until

pytestmark = pytest.mark.slow

PRELUDE = "from outbox.files.api import drive\ncloud = drive('cloud')\n"
OFFLINE = """
for n in range(30):
    cloud.write(f"work/{n % 3}/{n}.txt", f"draft {n}")
cloud.write("work/0/0.txt.tmp", "edited")
cloud.rename("work/0/0.txt.tmp", "work/0/0.txt")
cloud.rename("work/1", "one")
cloud.trash("work/2")
cloud.write("kept.txt", "revised")
cloud.rename("kept.txt", "one/kept.txt")
cloud.trash("unwanted.txt")
from tests.files.support import view
print(json.dumps({path: data and data.decode() for path, data in view(cloud).items()}))
"""
# The worker dies once the server has the file under its real name, and before we know.
DYING = """
import os
from outbox.core.budget import Budget
from outbox.files import kinds, outcomes
cloud.write("last.txt", "the only copy")
outcomes.finish = lambda *arguments: os.kill(os.getpid(), 9)
kinds.drain(Budget(30))
"""


def test_an_offline_tree_and_a_killed_upload_arrive_under_qcluster_alone(project, stores):  # noqa: F811
    store, staging = stores("wsgidav"), project.path / "staging"
    store.write("kept.txt", b"first")
    store.write("unwanted.txt", b"unwanted")
    settings = f'INSTALLED_APPS += ["outbox.files"]\nOUTBOX["STAGING_DIR"] = {str(staging)!r}\n'
    project.configure({"cloud": store.settings}, settings)
    assert project.spawn(PRELUDE + "cloud.listdir()" + DYING).wait() == -signal.SIGKILL
    assert store.tree()["last.txt"] == b"the only copy"
    store.stop()
    # As if its lease had run out.
    expire = "from outbox.files.models import *\nPendingOp.objects.update(due_at=Remote.objects.get().created_at)\n"
    written = project.run(PRELUDE + expire + OFFLINE)
    assert len(written) == 25
    assert (written["work/0/0.txt"], written["one/kept.txt"], written["one/1.txt"]) == ("edited", "revised", "draft 1")

    cluster = project.cluster()
    until(lambda: project.count("outbox_remote WHERE down_since IS NOT NULL"))
    store.start()
    until(lambda: not project.count("outbox_files_pendingop WHERE finished_at IS NULL"))
    assert {path: data and data.decode() for path, data in store.tree().items()} == written
    until(lambda: not list(staging.iterdir()))
    assert (project.count("outbox_files_conflict"), "Traceback" in cluster.output) == (0, False), cluster.output
