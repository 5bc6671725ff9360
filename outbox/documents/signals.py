"""Sent after the commit, once for each change and never for a repeat."""

from django.dispatch import Signal

__all__ = ["document_admitted", "document_closed", "document_stalled", "envelope_admitted", "envelope_answered"]

# sender=Document, document=
document_admitted = Signal()
document_stalled = Signal()
document_closed = Signal()

# sender=Envelope, envelope=. We have admitted one of the peer's; the peer has answered one of ours.
envelope_admitted = Signal()
envelope_answered = Signal()
