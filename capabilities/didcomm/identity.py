"""Our own DID's keys, and the document that publishes them."""

from collections.abc import Mapping
from typing import Any

from joserfc.jwk import OKPKey

from capabilities import keys
from capabilities.didcomm import dids
from capabilities.options import options
from outbox.core.english import gettext_noop


def _agreement_key() -> tuple[str, keys.AgreementKey]:
    ours = options()
    key = ours.agreement_key or dids.derived_key(ours.required_signing_key)
    return ours.agreement_key_id or f"{ours.did}#{key.public}", key


def party() -> dids.Party:
    name, key = _agreement_key()
    return dids.Party(did=options().did, keys={name: dids.wrap(key.secret)})


def document() -> dict[str, Any]:
    ours, (name, key) = options(), _agreement_key()
    signing = {ours.key_id.partition("#")[2]: ours.required_signing_key.public}
    return dids.document(ours.did, signing=signing, agreement={name.partition("#")[2]: key.public})


def missing_key(published: Mapping[str, Any]) -> str:
    """Which of our keys a published document lacks, as a phrase. Empty if it has both."""
    ours, (name, key) = options(), _agreement_key()
    found = dids.party_of(published).keys.get(name)
    if found is None or found.thumbprint() != dids.wrap(key.secret).thumbprint():
        return gettext_noop(
            "the key {key} as #{fragment} under keyAgreement", key=key.public, fragment=name.partition("#")[2]
        )
    signing_key, method = ours.required_signing_key, dids.methods(published, ours.proof_purpose).get(ours.key_id, {})
    raw = keys.decode(signing_key.public)[2:]
    match method:
        case {"publicKeyMultibase": public} if public == signing_key.public:
            return ""
        case {"publicKeyBase58": public} if public == keys.encode(raw)[1:]:
            return ""
        case {"publicKeyJwk": {"x": x}} if x == OKPKey.import_key(signing_key.secret).as_dict(private=False)["x"]:
            return ""
    return gettext_noop(
        "the key {key} as #{fragment} under {proof_purpose}",
        key=signing_key.public,
        fragment=ours.key_id.partition("#")[2],
        proof_purpose=ours.proof_purpose,
    )
