import base64
import hashlib
import json
import uuid
from datetime import UTC, datetime

from django.apps import apps
from standardwebhooks import Webhook

from outbox.core import log
from outbox.core.budget import Budget
from outbox.documents import api, protocol
from outbox.documents.jobs import JOBS
from outbox.documents.models import Envelope, Repair
from tests.support.helpers import fresh, seconds_until


def deliver():
    with log.correlated():
        return JOBS[0].run(Budget(30))


def publish(document, count):
    return [api.publish(document, b"%d" % number) for number in range(count)]


def asked(peer, kind):
    return [request for request in peer.requests if isinstance(request, kind)]


def seen(peer):
    return [envelope for parcel in asked(peer, protocol.Parcel) for envelope in parcel.envelopes]


def wait_of(row):
    """Its wait as it was set, however long ago that was."""
    return round((_waiting(row).due_at - fresh(row).tried_at).total_seconds())


def _waiting(row):
    """An envelope waits for its own answer, and otherwise for its document."""
    row = fresh(row)
    return row.document if isinstance(row, Envelope) and (row.line == "ready" or row.last_error) else row


def skip_to(clock, row):
    clock.shift(seconds_until(_waiting(row).due_at) + 0.01)


def stall(document, peer, clock):
    peer.gate = api.Later()
    envelope = api.publish(document, b"unread")
    for _ in range(5):
        deliver()
        skip_to(clock, envelope)
    deliver()
    assert fresh(document).state == "stalled"
    return envelope


def everything():
    """But for repairs, which a refusal may start."""
    models = apps.get_app_config("outbox_documents").get_models()
    return {model: list(model.objects.values()) for model in models if model is not Repair}


def events(caplog):
    return [record.event for record in caplog.records if hasattr(record, "event")]


class Stranger:
    """A peer written from the manual alone, with the reference library for signatures."""

    def __init__(self, client, name, secret):
        self.client, self.name, self.secret = client, name, secret
        self.session = str(uuid.uuid4())

    def headers(self, body, *, id=None, at=None):
        id, at = id or f"doc_{uuid.uuid4().hex}", at or datetime.now(UTC)
        return {
            "Waybill-From": self.name,
            "Waybill-To": "berlin",
            "webhook-id": id,
            "webhook-timestamp": str(int(at.timestamp())),
            "webhook-signature": Webhook(self.secret).sign(id, at, body.decode()),
        }

    def body(self, kind, **fields):
        if kind == "envelopes" and "envelopes" not in fields:
            fields["envelopes"] = [{name: fields.pop(name) for name in ("position", "previous", "hash", "update")}]
        return json.dumps({"type": kind, "from": self.name, "to": "berlin", "session": self.session} | fields).encode()

    def raw(self, kind, body, headers):
        return self.client.post(f"/documents/v1/{kind}", body, content_type="application/json", headers=headers)

    def post(self, kind, **fields):
        body = self.body(kind, **fields)
        response = self.raw(kind, body, headers := self.headers(body))
        if response.status_code != 401:
            Webhook(self.secret).verify(response.content, dict(response.headers))
            assert response["webhook-id"] == "re_" + headers["webhook-id"]
        return response.status_code, response.json()

    def send(self, *envelopes):
        """The answers, or else the status and the refusal."""
        status, fields = self.post("envelopes", document=envelopes[0]["document"], envelopes=envelopes)
        return [each["answer"] for each in fields["answers"]] if status == 200 else (status, fields)

    def propose(self, title="Theirs"):
        uid = str(uuid.uuid4())
        assert self.post("proposal", document=uid, title=title) == (200, {"answer": "admitted"})
        return uid

    def envelope(self, document, position, previous, update):
        head = f"waybill-envelope-1\n{document}\n{self.name}\n{position}\n{previous}\n"
        return {
            "document": str(document),
            "position": position,
            "previous": previous,
            "hash": hashlib.sha256(head.encode() + update).hexdigest(),
            "update": base64.b64encode(update).decode(),
        }

    def chain(self, document, *updates):
        envelopes = []
        for position, update in enumerate(updates, start=1):
            envelopes.append(self.envelope(document, position, envelopes[-1]["hash"] if envelopes else "", update))
        return envelopes
