"""Committing single messages at given moments, in a sender's own process. It talks through files in its folder."""

import json
import time
from pathlib import Path

from tests.support.processes import until

MOMENTS, COMMITS = "moments.json", "commits.json"


def write(path, value):
    """Whole or not at all, since another process is watching for it."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.rename(path)


def read(path):
    until(path.exists, 180)
    return json.loads(path.read_text())


def commit_on_cue(transaction, send):
    """Message 0 goes at once, to show that all is up. The rest go at the moments that are then given."""
    with transaction():
        send(0)
    commits = {}
    for number, moment in enumerate(read(Path(MOMENTS)), 1):
        time.sleep(max(moment - time.time(), 0))
        with transaction():
            send(number)
            # Read just before the commit, so that its cost counts for every sender.
            commits[number] = time.time()
    write(Path(COMMITS), list(commits.items()))
