"""Charges whose replies a handler stores, and mail that a handler takes in place of a URL."""

import random
import time
from collections import Counter

from outbox import api
from outbox.models import Message
from outbox.testing import PaymentAPI
from tests.soak.project import HOME, journal
from tests.soak.work.base import Violation, Work

HANDLED = "handled"
chance = random.SystemRandom()


def handle(message, **facts):
    """Write, and then sometimes fail or dawdle, so that kills find the transaction open."""
    if chance.random() < 0.05:
        return api.Retry("Not this time")
    journal.note(HANDLED, name=message.key, **facts)
    time.sleep(chance.choice([0, 0, 0.05]))
    if chance.random() < 0.05:
        raise RuntimeError("On purpose")
    return None


def store_charge(message, reply):
    return handle(message, charge=reply.json()["id"])


class Handlers(Work):
    name = "handlers"
    jobs = ("outbox.drain",)
    pace, fault_rate = 0.6, 0.1

    def install(self):
        api.reply_handler("payments")(store_charge)

    def ask(self, rng):
        name, remote = f"{rng.getrandbits(64):016x}", rng.choice(["payments", "mail"])
        form = {"amount": rng.randrange(1, 9999), "description": name}
        api.emit(remote, "/v1/charges", form, key=name, content_type="application/x-www-form-urlencoded")
        journal.note(self.name, name=name, remote=remote)

    def owed(self):
        return [Message.objects.owed().filter(remote__name__in=["payments", "mail"])]

    def stored(self):
        return {HANDLED: journal.read(HANDLED)}

    def serve(self, soak):
        self.payments = PaymentAPI()
        self.receive(soak, "payments", self.payments)
        soak.remotes[HOME]["mail"] = {"HANDLER": f"{__name__}.handle", "RETRY": soak.remotes[HOME]["payments"]["RETRY"]}

    def heard(self):
        return list(self.payments.charges.values())

    def check(self, asked, stored, heard):
        wanted, handled = {each["name"] for each in asked}, Counter(each["name"] for each in stored[HANDLED])
        for name in sorted(wanted | handled.keys()):
            if handled[name] != (name in wanted):
                yield Violation("handler's writes not once", f"those for {name} were committed {handled[name]} times")
        kept = {(each["name"], each["charge"]) for each in stored[HANDLED] if "charge" in each}
        for name, charge in sorted(kept ^ {(each["description"], each["id"]) for each in heard}):
            yield Violation("reply lost", f"{charge}, for {name}, is known to one side alone")

    def count(self, asked, stored, heard):
        return {"replies stored": len(heard), "taken by a handler": len(stored[HANDLED]) - len(heard)}
