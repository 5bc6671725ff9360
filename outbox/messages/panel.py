"""What the console is told about messages."""

from django.utils.translation import gettext_lazy as _

from outbox.models import Message, StreamLock
from outbox.models.message import PARKED
from outbox.panels import Panel, Trouble
from outbox.retention import Trimmer


def _trim(trimmer: Trimmer) -> None:
    trimmer.update("payloads", Message.objects.filter(finished_at__lt=trimmer.old, body__isnull=False), body=None)
    trimmer.delete("messages", Message.objects.filter(finished_at__lt=trimmer.forgotten))
    trimmer.delete("stream_locks", StreamLock.objects.filter(locked_at__lt=trimmer.old))


PANEL = Panel(
    name="messages",
    title=_("Messages"),
    model=Message,
    owed=Message.objects.owed,
    stopped=PARKED,
    troubles=[
        Trouble(
            name="parked",
            title=_("Parked messages"),
            rows=lambda: Message.objects.needing_attention().defer("body"),
            since="tried_at",
            advice=_("They are not sent again by themselves. Mend the cause and retry them, or discard them."),
        )
    ],
    trim=_trim,
)
