"""The tutorial, followed from top to bottom in an empty folder."""

import re
import shlex

import pytest

from tests.support.processes import Folder, free_port, until
from tests.test_docs import APP_FILE, DOCS, FENCE

pytestmark = [pytest.mark.slow, pytest.mark.only_on("sqlite")]

# The package is installed already, and test_embedding.py visits the admin.
SKIPPED = ("pip install", "python manage.py createsuperuser", "python manage.py runserver")
SERVERS = ("manage.py qcluster", "crm.py")


def test_the_tutorial_delivers_its_messages(tmp_path):
    page = (DOCS / "tutorial.md").read_text().replace("8001", str(free_port()))
    servers, said = {}, {}
    with Folder(tmp_path, []) as folder:
        for _indent, language, text in FENCE.findall(page):
            if language == "python":
                with (tmp_path / APP_FILE.match(text)[1]).open("a") as file:
                    file.write(text)
            elif language == "text":
                until(lambda shown=text: shown in servers["crm.py"].output)
            else:
                for line in text.splitlines():
                    if line.startswith(SKIPPED):
                        continue
                    command = line.replace("django-admin", "-m django").removeprefix("python ")
                    if command in SERVERS:
                        servers[command] = folder.start(*shlex.split(command))
                    else:
                        # `status` exits with 1 until the cluster has started.
                        said[command] = folder.manage(*shlex.split(command), check="status" not in command).stdout
        assert re.search(r"(?m)^crm +\w+ +(1 +0|0 +1) ", said["manage.py outbox status"]), said
        until(lambda: '"name":"bob"' in servers["crm.py"].output)
        cluster = servers["manage.py qcluster"]
        assert (cluster.stop(), "Traceback" in cluster.output) == (0, False)
