"""Write the fixture again: `python -m tests.upgrade.record`, in a clone that has the old commit.

It unpacks that commit, and has its code play story.py.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import ROOT, clean_environment

COMMIT = "656df6f"
FIXTURE = Path(__file__).with_name(f"{COMMIT}.jsonl")


def record():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        environment = clean_environment(PYTHONPATH=folder, DJANGO_SETTINGS_MODULE="tests.settings", no_proxy="*")
        story = [sys.executable, "-P", Path(__file__).with_name("story.py")]
        text = subprocess.check_output(story, cwd=folder, env=environment, text=True, timeout=300)
    assert not any(path in text for path in (tempfile.gettempdir(), f"{ROOT}/", "127.0.0.1")), "It names this machine."
    FIXTURE.write_text(text)


if __name__ == "__main__":
    record()
