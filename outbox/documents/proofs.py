"""Proofs that we wrote an envelope, gave an answer or agreed to a document.

The peer keeps them, and returns them when we have been restored from a backup. Both sides have the remote's secret,
so they are signed with SECRET_KEY, which only we have.
"""

from dataclasses import replace

from django.core.signing import BadSignature, Signer

from outbox.documents.models import Document, Envelope
from outbox.documents.protocol import Answer, Final, Update


def _signer(*facts: object) -> Signer:
    # Only the last fact may be free text, and no fact has a line break.
    return Signer(salt="\n".join(map(str, ["outbox.documents", *facts])))


def _signed_value(signer: Signer, proof: str) -> str | None:
    try:
        return signer.unsign(proof)
    except BadSignature:
        return None


def _for_document(document: Document) -> Signer:
    return _signer("document", document.uid, document.node, document.peer_node, document.title)


def of_document(document: Document) -> str:
    return _for_document(document).sign(f"{document.proposed_here:d}.{document.ack_timeout}")


def recover_document(document: Document, proof: str) -> bool:
    """If the proof is ours, give the unsaved document what it records, and return True."""
    if value := _signed_value(_for_document(document), proof):
        proposed_here, document.ack_timeout = map(int, value.split("."))
        document.proposed_here = bool(proposed_here)
    return bool(value)


def update_of(envelope: Envelope) -> Update:
    """The envelope as it is sent, with its sender's proof."""
    proof = _signer("envelope", envelope.hash, envelope.uid).sign("") if envelope.is_ours else envelope.proof
    chain = {"position": envelope.position, "previous": envelope.previous, "hash": envelope.hash}
    return Update(**chain, update=bytes(envelope.update), id=envelope.uid, proof=proof)  # type: ignore[arg-type]


def is_our_update(update: Update) -> bool:
    return _signed_value(_signer("envelope", update.hash, update.id), update.proof) is not None


def _for_answer(digest: str, answer: Final) -> Signer:
    return _signer("answer", digest, type(answer).__name__, getattr(answer, "reason", ""))


def answer_of(envelope: Envelope) -> Answer:
    """The envelope's answer as it is sent, with its recipient's proof."""
    if not isinstance(answer := envelope.answer, Final):
        return answer
    return replace(answer, proof=envelope.proof if envelope.is_ours else _for_answer(envelope.hash, answer).sign(""))


def is_our_answer(digest: str, answer: Final) -> bool:
    return _signed_value(_for_answer(digest, answer), answer.proof) is not None
