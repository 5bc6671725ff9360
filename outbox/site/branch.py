"""The demo's peer: a standalone site with a gate of its own, which stops when the demo does.

It is not in the demo package, whose import needs Django to be set up.
"""

from typing import TYPE_CHECKING, Any

import django
from django.core.management import call_command

from outbox.site.child import stop_when_orphaned

if TYPE_CHECKING:
    from outbox.documents.models import Envelope

NODE = "branch"
STOCK, CONTRACT = "Stock book", "Contract"
CONTRABAND = "a dragon's egg"
REMINDER = b"Please read the clause above."


def _judge(envelope: "Envelope") -> Any:
    """It replies to each line of the stock book, and reads the contract only when it is reminded."""
    from outbox.documents import api

    document, update = envelope.document, bytes(envelope.update)
    if document.title == CONTRACT and update != REMINDER:
        return api.Later()
    if CONTRABAND.encode() in update:
        return api.Reject("The branch has nowhere to keep that.")
    for undecided in document.envelopes.undecided().exclude(pk=envelope.pk):
        api.decide(undecided, api.Admit())
    if document.title == STOCK and document.state == "active":
        api.publish(document, update.replace(b"Sent", b"Received", 1))
    return api.Admit()


def _run() -> None:
    stop_when_orphaned()
    django.setup()
    from outbox.documents import api

    api.gate(_judge)
    call_command("up")


if __name__ == "__main__":
    _run()
