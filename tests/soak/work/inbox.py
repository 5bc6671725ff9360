"""Someone else's webhooks, sent to the application until it acknowledges them, and now and then again or forged."""

import contextlib
import http.client
import json
from collections import Counter
from datetime import UTC, datetime

from standardwebhooks import Webhook

from outbox import api
from outbox.models import Message
from tests.soak.project import INBOX_SECRET, journal
from tests.soak.work.base import Violation, Work


def handle(message):
    if message.json()["fails"] and message.attempts == 1:
        return api.Retry("Not yet")
    return journal.note("inbox handled", id=message.json()["id"])


class Inbox(Work):
    name = "inbox"
    callers = 0

    def __init__(self):
        self.sent, self.acknowledged, self.forged = [], [], []

    def owed(self):
        return [Message.objects.owed().filter(remote__name="inbox.billing")]

    def stored(self):
        return {"handled": [each["id"] for each in journal.read("inbox handled")]}

    def serve(self, soak):
        self.home = soak.home

    def stir(self, rng):
        if rng.random() > 0.3:
            return
        if rng.random() < 0.1:
            self.forged.append(self.post(f"forged {len(self.forged)}", "whsec_" + "B" * 32))
            return
        if not self.sent or (self.sent[-1] in self.acknowledged[-1:] and rng.random() < 0.8):
            self.sent.append(f"evt_{len(self.sent)}")
        if self.post(self.sent[-1], INBOX_SECRET) == 200:
            self.acknowledged.append(self.sent[-1])

    def post(self, event_id, secret):
        """Returns the status, or None if the application is dead or too slow."""
        now, body = datetime.now(UTC), json.dumps({"id": event_id, "fails": event_id.endswith("3")})
        headers = {"webhook-id": event_id, "webhook-timestamp": str(int(now.timestamp()))}
        headers["webhook-signature"] = Webhook(secret).sign(event_id, now, body)
        if not (port := self.home.port()):
            return None
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=0.5)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("POST", "/outbox/in/billing", body, headers)
            return connection.getresponse().status

    def heard(self):
        return {"sent": list(self.sent), "acknowledged": list(self.acknowledged), "forged": list(self.forged)}

    def check(self, asked, stored, heard):
        handled = Counter(stored["handled"])
        yield from (Violation("request lost", each) for each in set(heard["acknowledged"]) - handled.keys())
        yield from (Violation("request handled twice", each) for each, count in handled.items() if count > 1)
        yield from (Violation("request unasked", each) for each in handled.keys() - set(heard["sent"]))

    def count(self, asked, stored, heard):
        return {
            "handled": len(stored["handled"]),
            "repeats": len(heard["acknowledged"]) - len(set(heard["acknowledged"])),
            "forgeries refused": heard["forged"].count(401),
        }
