import threading

from capabilities import api
from capabilities.jobs import JOBS
from capabilities.kinds.base import ACKNOWLEDGER
from capabilities.models import ModuleDecision
from outbox.core.budget import Budget
from outbox.models import AuditEntry
from outbox.testing import Response
from tests.support.helpers import in_background

PROJECT, DRIFT = JOBS
DID = "did:web:club.example"
POLLS = {"capability": "polls", "version": "1.0", "title": "Member Polls", "specs": ["polls/*"]}
QUORUM = {"properties": {"quorum": {"type": "integer", "minimum": 1}}}


def enable(slug="git-trust", version="0.1", **options):
    return api.enable(slug, version, actor="ada", **options)


def disable(slug="git-trust", **options):
    return api.disable(slug, actor="bob", **options)


def decision(slug="git-trust"):
    return ModuleDecision.objects.get(slug=slug)


def project():
    return PROJECT.run(Budget(30))


def compare():
    return DRIFT.run(Budget(30))


def acknowledged():
    """Wait until every recorded reply has been acknowledged."""
    for thread in threading.enumerate():
        if thread.name == ACKNOWLEDGER:
            thread.join()


def audited():
    entries = AuditEntry.objects.filter(subject_type="capabilities.moduledecision").order_by("pk")
    return list(entries.values_list("action", flat=True))


def writes(registry):
    return [task for task, _payload in registry.heard if task != "list"]


def reply(kind, payload, status=200, **members):
    """An answer in the request's thread. `kind` is a type, or None for that of a success."""

    def answer(request):
        sent = request.json()
        document = {"type": kind or f"{sent['type']}#response", "threadId": sent["id"], "payload": payload}
        return Response(status, body=document | members)

    return answer


def error(code, status=422, *, retryable=False, **payload):
    kind = "https://trusttasks.org/spec/trust-task-error/0.5"
    return reply(kind, {"code": code, "retryable": retryable, **payload}, status)


def meanwhile(action, answer):
    """A response that is computed at once, but sent only after the action has run."""

    def delayed(request):
        response = answer(request)
        with in_background(action):
            pass
        return response

    return delayed
