"""Snapshots of a changing stock: from a provider in the cluster, and pushed by the application."""

import os
import time

from outbox import api
from outbox.transport.signing import new_secret
from tests.soak.project import journal
from tests.soak.work.base import Violation, Work

PATHS = PROVIDED, PUSHED = "/provided", "/pushed"


class Snapshots(Work):
    name = "snapshots"
    jobs = ("outbox.push",)
    fault_rate = 0.25

    def __init__(self):
        self.arrivals = []

    def install(self):
        api.snapshot_provider("board", PROVIDED, interval=1)(self.build)

    def build(self):
        changes = journal.read(self.name)
        return {"changes": len(changes), "stock": stock_after(changes), "built_at": time.time(), "pid": os.getpid()}

    def ask(self, rng):
        journal.note(self.name, item=f"item {rng.randrange(30)}", count=rng.randrange(1000))

    def between(self, rng, *, quiet):
        api.push_snapshot("board", PUSHED, self.build())

    def serve(self, soak):
        self.soak = soak
        self.receive(soak, "board", self.answer, SIGNING_SECRETS=[new_secret()])

    def answer(self, request):
        facts = {"path": request.path, "sent_at": int(request.headers["webhook-timestamp"])}
        self.arrivals.append(request.json() | facts)
        return 200

    def heard(self):
        # In the order in which they were signed: what the network does to them from there is no fault of the sender.
        arrivals = sorted(self.arrivals, key=lambda each: (each["sent_at"], each["built_at"]))
        return [each | {"was_frozen": each["pid"] in self.soak.chaos.ever_frozen} for each in arrivals]

    def check(self, asked, stored, heard):
        newest, seen = {}, set()
        for each in heard:
            path, built_at = each["path"], each["built_at"]
            if each["changes"] > len(asked) or each["stock"] != stock_after(asked[: each["changes"]]):
                yield Violation("snapshot wrong", f"{path} of {built_at} is not the stock after {each['changes']}")
            if (path, built_at) in seen:
                yield Violation("snapshot stale", f"{path} of {built_at} was sent again")
            elif path not in newest or built_at > newest[path]["built_at"]:
                newest[path] = each
            # No sender can help being frozen between its last look at its lease and its request.
            elif not each["was_frozen"]:
                yield Violation("snapshot stale", f"{path} of {built_at} was sent after a newer one")
            seen.add((path, built_at))
        for path in PATHS:
            if newest.get(path, {}).get("changes") != len(asked):
                yield Violation("snapshot missing", f"{path} has not come since the last change")

    def count(self, asked, stored, heard):
        return {path.lstrip("/"): sum(each["path"] == path for each in heard) for path in PATHS}


def stock_after(changes):
    return {change["item"]: change["count"] for change in changes}
