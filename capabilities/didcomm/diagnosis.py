"""What Test on the registry's remote does when the transport is DIDComm."""

from capabilities import wire
from capabilities.didcomm import dids, identity, resolver
from capabilities.didcomm.progress import Failed, Progress
from capabilities.options import options
from capabilities.registry import short
from outbox.core.english import gettext_noop
from outbox.models import Remote
from outbox.remotes.actions import RemoteCheck


def diagnose(remote: Remote) -> RemoteCheck:
    """Check our published keys, and then ask the registry for its list, which changes nothing."""
    resolver.forget()
    did, notes = options().did, []
    try:
        published = resolver.document_of(did, Progress(remote.config.timeout))
    except Failed as failure:
        # The registry may be able to read it, even if this machine cannot.
        notes.append(
            gettext_noop("Our own DID document could not be checked. {error}.", error=str(failure).rstrip("."))
        )
    else:
        if missing := identity.missing_key(published):
            text = gettext_noop(
                "Our DID document does not have {what}. `capabilities did-document` prints one to publish."
            )
            return RemoteCheck(ok=False, status=None, text=text.format(what=missing))
        if dids.party_of(published).endpoint:
            notes.append(
                gettext_noop("Our DID document names a DIDComm service. It must be the registry's own mediator.")
            )
    answer = wire.ask(remote, "list", {"status": "enabled"})
    for acknowledge in answer.acknowledgements:
        acknowledge()
    if answer.error or not answer.reply:
        text = gettext_noop("The registry refused to list its modules: {error}.") if answer.code else "{error}."
        said = [text.format(error=answer.error.rstrip("."))]
    else:
        text = gettext_noop(
            "The registry answered over DIDComm in {ms} ms. Only a decision can show whether it lets {did} write."
        )
        said = [text.format(ms=int(answer.reply.seconds * 1000), did=short(did))]
    return RemoteCheck(
        ok=not answer.error, status=answer.reply.status if answer.reply else None, text=" ".join(said + notes)
    )
