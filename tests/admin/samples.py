"""Rows of every app, in the states that their pages and actions care about.

To cover another app, add a function to SAMPLES and its actions and addresses to ACTIONS and VIEWS.
"""

import uuid
from unittest import mock

from django.apps import apps

from capabilities import api as modules
from escrow import api as escrow
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Order
from outbox import api
from outbox.core.leases import from_now
from outbox.documents import api as documents
from outbox.documents import hooks
from outbox.engine import bulk_actions
from outbox.files.api import drive
from outbox.files.models import PendingOp
from outbox.models import BulkAction
from outbox.models.heartbeat import Cluster
from outbox.testing import Response, drain
from outbox.transport.signing import new_secret
from outbox.webhooks import api as webhooks
from outbox.webhooks import catalogue
from tests.documents.support import deliver, stall
from tests.host.urls import office
from tests.support.helpers import emit

SECRETS = {"token": "the-stored-token", "signing_secrets": [new_secret(), new_secret()]}


def outbox_rows(fixture):
    crm = fixture("crm")
    api.save_remote("stored", actor="ada", url=crm.url, **SECRETS)
    api.save_remote("paused", actor="ada", url=crm.url, username="me", password="the-stored-password")
    api.save_remote("unused", actor="ada", url=crm.url)
    api.set_mode("paused", "paused", actor="ada", reason="A rest")
    for answer, remote in ((200, "crm"), (410, "stored"), (500, "crm")):
        # It echoes what it was sent, as a careless remote does.
        crm.script(Response(answer, body=SECRETS if remote == "stored" else {}))
        emit(remote=remote, stream=answer)
        api.flush()
    emit(stream=500), emit(remote="paused")
    api.push_snapshot("crm", "/stock", {})
    Cluster(id=uuid.uuid4(), name="waybill", host="web-1", pid=7).beat()


def escrow_rows(fixture):
    casino = fixture("casino")
    fixture("settings").ESCROW |= {"REVIEW_ABOVE": 100}

    @escrow.order_handler("casino", pending_path=ORDERS_PENDING_PATH, claim_path=ORDERS_CLAIM_PATH, accepts=["placed"])
    def handle(ticket):
        assert ticket.guid != "failing"
        ticket.credit("ada", 1, reason="A gift")
        return escrow.Verdict("placed")

    casino.instead["settled"] = 410
    for guid, amount in (("unheard", 5), ("large", 500), ("flagged", 1)):
        casino.offer("cashout", "ada", amount, guid=guid)
    casino.crossings[""] = {"guid": "", "state": "pending"}
    casino.order(guid="placed"), casino.order(guid="failing")
    drain(housekeeping=True)
    casino.offer("buyin", "ada", 1, guid="flagged")
    drain(housekeeping=True)
    placed = Order.objects.get(guid="placed")
    Order.objects.create(
        remote=placed.remote, feed=placed.feed, guid="again", state="review", original=placed, offer=placed.offer
    )


def capabilities_rows(fixture):
    listener, _ = fixture("listener"), fixture("polls")
    modules.enable("git-trust", "0.1", actor="ada")
    drain(housekeeping=True)
    listener.default = 500
    modules.enable("polls", "1.0", actor="ada", config={"quorum": 3}, reason="A vote")
    drain(housekeeping=True)


def files_rows(fixture):
    settings, folder = fixture("settings"), fixture("tmp_path") / "cloud"
    settings.OUTBOX |= {"STAGING_DIR": folder.with_name("staging")}
    folder.mkdir()
    fixture("declare")("cloud", URL=folder.as_uri())
    (folder / "report").write_bytes(b"theirs")
    cloud = drive("cloud")
    cloud.write("report", b"ours")
    drain(housekeeping=True)
    cloud.write("held.part", b"1"), cloud.write("folder/due", b"2")
    PendingOp.objects.filter(kind="mkdir").update(last_error="HTTP 403", due_at=from_now(60))


def documents_rows(fixture):
    paris = fixture("paris")
    stall(paris.propose("Stalled"), paris, fixture("clock"))
    waiting = paris.propose("Waiting")
    paris.publish(waiting, b"theirs"), documents.publish(waiting, b"ours")
    deliver()
    with mock.patch.dict(hooks.registry, gate=lambda envelope: documents.Later()):
        paris.publish(waiting, b"undecided")
    failing = documents.propose("paris", title="Failing")
    type(failing).objects.filter(pk=failing.pk).update(last_error="HTTP 500", due_at=from_now(86_400))


def webhooks_rows(fixture):
    fixture("settings").OUTBOX |= {"ENDPOINT_NETWORKS": ["127.0.0.1"]}
    fixture("monkeypatch").setattr(catalogue, "registry", {})
    webhooks.register_event("invoice.paid")
    for _ in range(2):
        endpoint = webhooks.add_endpoint("acme", fixture("crm").url, events=["*"], actor="ada")
    webhooks.pause_endpoint(endpoint, actor="ada")
    webhooks.publish("acme", "invoice.paid", {})


def bulk_action_rows(fixture):
    retry = {"function": "outbox.messages.actions.retry", "permission": "outbox.retry_message"}
    action = BulkAction(
        name="Retry now", subject_type="outbox.message", actor="ada", actor_id=uuid.uuid4(), total=1, **retry
    )
    bulk_actions.start(action, [[(emit(remote="paused").pk, None)]], "ada")


# Documents first, since they move the clock. The bulk action is last, so that no drain runs it.
SAMPLES = [documents_rows, outbox_rows, escrow_rows, capabilities_rows, files_rows, webhooks_rows, bulk_action_rows]

# Which groups may take each action. An administrator may take all.
ACTIONS = {
    "outbox.message": dict.fromkeys(("retry", "reschedule", "replay", "discard"), "operator"),
    "outbox.remote": dict.fromkeys(("pause", "resume", "test", "send_test", "rotate", "retire"), "operator")
    | {"switch_off": "", "rename": "", "remove": ""},
    "outbox.bulkaction": {"stop": "operator"},
    "escrow.account": {"correct": "treasurer"},
    "escrow.crossing": dict.fromkeys(("approve", "decline", "retry", "abandon", "dismiss"), "treasurer"),
    "escrow.order": {"retry": "operator treasurer", "approve": "treasurer", "decline": "treasurer"},
    "escrow.badrow": {"dismiss": "treasurer"},
    "capabilities.moduledecision": {"retry": "operator governor"},
    "outbox_documents.document": dict.fromkeys(("resume", "retry", "close"), "operator"),
    "outbox_documents.envelope": dict.fromkeys(("admit", "reject"), "operator"),
    "outbox_files.pendingop": dict.fromkeys(("retry", "release"), "operator"),
    "outbox_files.conflict": dict.fromkeys(("keep_both", "keep_ours", "keep_theirs"), "operator"),
    "outbox_webhooks.endpoint": dict.fromkeys(("pause", "enable", "recover", "send_test"), "operator")
    | {"open_portal": "", "remove": ""},
}
# Which groups may use each of our own admin URLs, by its name.
VIEWS = {
    "capabilities_moduledecision_enable": "governor",
    "capabilities_moduledecision_disable": "governor",
    "capabilities_moduledecision_check": "operator governor",
    "outbox_files_node_download": "operator treasurer",
}
# Values for the URL parameters that are not a row's key.
ARGUMENTS = {"<slug:slug>": "polls"}
# What a person would fill in, on whichever form asks for it.
ANSWERS = {
    "reason": "Because",
    "path": "/",
    "not_before": "2099-01-01T00:00",
    "name": "renamed",
    "secret": new_secret(),
    "amount": "1",
    "token": "0" * 32,
    "slug": "polls",
    "version": "2.0",
    "config": '{"quorum": 5}',
}
# Text that only our own code writes, and reads back.
STRUCTURED = {
    "sealed_secrets",
    "sealed_url",
    "lease",
    "subject_type",
    "namespace",
    "job",
    "permission",
    "outbox.remote.url",
    "outbox.remote.name",
    "capabilities.moduledecision.slug",
}


def our_models():
    return [model for app in apps.get_app_configs() if hasattr(app, "outbox_groups") for model in app.get_models()]


def pages():
    """Each page of a host's own admin site, which has only our pages."""
    return list(office._registry.values())
