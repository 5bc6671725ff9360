"""What monitoring and retention need to know about documents."""

from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from outbox.core.english import translated
from outbox.documents.models import Delivery, Document, Envelope, Session
from outbox.documents.models.log import FAILING, STALLED, UNHEALED
from outbox.monitoring.panels import Figure, Lookup, Panel, Trouble
from outbox.monitoring.retention import Trimmer


def _trim(trimmer: Trimmer) -> None:
    """Envelopes are never trimmed, because they are the document's content."""
    trimmer.delete("deliveries", Delivery.objects.filter(at__lt=trimmer.old))
    in_use = Q(opener=Session.Opener.APP, sealed_at=None)
    trimmer.delete("sessions", Session.objects.filter(opened_at__lt=trimmer.old).exclude(in_use))


DOCUMENTS = Panel(
    name="documents",
    title=_("Document envelopes"),
    model=Envelope,
    owed=Envelope.objects.owed,
    remote="document__peer",
    stopped=Q(direction="out", document__state="stalled"),
    leased="document",
    also_tried=[Document],
    troubles=[
        Trouble(
            name="stalled",
            title=_("Stalled documents"),
            rows=lambda: Document.objects.filter(STALLED),
            remote="peer",
            since="changed_at",
            why=lambda document: document.reason,
            advice=_("Nothing can be published to them. Ask the peer's staff to answer, or resume or close them."),
        ),
        Trouble(
            name="failing",
            title=_("Failing documents"),
            rows=lambda: Document.objects.filter(FAILING).exclude(STALLED).exclude(UNHEALED),
            remote="peer",
            since="setback_at",
            why=lambda document: f"{document.get_setback_display()}: {translated(document.last_error)}",
            advice=_("They are still being tried. Check the peer's URL, name and secret, and retry them."),
            # A failed look-up is repeated quickly at first, so eight failures may be only a few seconds' worth.
            alert_after=120,
        ),
        Trouble(
            name="unhealed",
            title=_("Documents that cannot heal"),
            rows=lambda: Document.objects.filter(UNHEALED).exclude(STALLED).select_related("repair"),
            remote="peer",
            since="repair__requested_at",
            why=lambda document: document.repair.last_error if hasattr(document, "repair") else "",
            advice=_("They lack something that the peer has, and are still being tried. Each says what is wrong."),
        ),
    ],
    figures=[
        Figure(
            name="proposed",
            title=_("Unanswered proposals"),
            rows=lambda: Document.objects.filter(state=Document.State.PROPOSED),
            remote="peer",
        ),
        Figure(
            name="undecided",
            title=_("Undecided envelopes"),
            rows=Envelope.objects.undecided,
            remote="document__peer",
        ),
    ],
    lookups=[Lookup(Document), Lookup(Envelope)],
    trim=_trim,
)

PANELS = (DOCUMENTS,)
