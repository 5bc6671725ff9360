"""Verifying the log of a did:webvh with the did-webvh library, which is given no way to make requests itself."""

import asyncio
from collections.abc import Callable
from typing import Any

from did_webvh.core.file_utils import read_str
from did_webvh.core.resolver import DidResolver, HistoryResolver
from did_webvh.verify import WebvhVerifier

from capabilities.didcomm.progress import Failed
from outbox.core.english import gettext_noop


class _Files(HistoryResolver):  # type: ignore[misc]
    def __init__(self, fetch: Callable[[str], bytes]) -> None:
        self._fetch = fetch

    def resolve_entry_log(self, did: str) -> Any:
        lines = self._fetch("did.jsonl").decode("utf-8-sig").split("\n")
        if not (log := "\n".join(filter(None, map(str.strip, lines)))):
            # The library would never return.
            raise Failed(gettext_noop("It is not valid: its log is empty"), permanent=True)
        return read_str(log)

    def resolve_witness_log(self, did: str) -> Any:
        return read_str(self._fetch("did-witness.json").decode("utf-8-sig"))


def resolve(did: str, fetch: Callable[[str], bytes]) -> Any:
    """The latest document. `fetch` gets a file of the DID's by its name. An invalid log raises ValueError."""
    try:
        result = asyncio.run(DidResolver(WebvhVerifier()).resolve(did, _Files(fetch)))
    except Failed:
        raise
    except Exception as error:
        # The library lets errors of many types through when a log is malformed.
        raise ValueError(gettext_noop("its log cannot be read ({type})", type=type(error).__name__)) from None
    if (result.document_metadata or {}).get("deactivated"):
        raise ValueError(gettext_noop("it has been deactivated"))
    if result.document is None:
        details = result.serialize()["didResolutionMetadata"].get("problemDetails") or {}
        raise ValueError(
            gettext_noop("its log does not verify ({error})", error=details.get("detail") or details.get("title"))
        )
    return result.document
