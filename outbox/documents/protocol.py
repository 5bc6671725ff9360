"""What two peers say to each other, whatever carries it."""

import hashlib
import re
from dataclasses import dataclass
from uuid import UUID

from outbox.documents.errors import InvalidDocument

__all__ = ["Hello", "LateAnswer", "Parcel", "Proposal", "Refusal", "Seal", "Update"]

MAX_UPDATE_BYTES = 1024 * 1024
MAX_PARCEL = 100
# Of a title, and of a reason.
MAX_CHARACTERS = 200
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def one_line(text: str) -> str:
    return _CONTROL.sub(" ", text[:MAX_CHARACTERS]).strip()


def clean_title(title: object) -> str:
    text = title.strip() if isinstance(title, str) else ""
    if not 0 < len(text) <= MAX_CHARACTERS or _CONTROL.search(text):
        raise InvalidDocument(f"A title must be 1 to {MAX_CHARACTERS} characters of text, with no control characters.")
    return text


@dataclass(frozen=True)
class Admit:
    """Yes, to a proposal or to an envelope."""


@dataclass(frozen=True)
class Reject:
    """No, for good. The peer is told the first 200 characters of the reason, as one line."""

    reason: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise InvalidDocument(f"A reason must be text, not {type(self.reason).__name__}.")
        object.__setattr__(self, "reason", one_line(self.reason))


@dataclass(frozen=True)
class Later:
    """No answer yet. The envelope is kept."""


Final = Admit | Reject
Answer = Admit | Reject | Later


@dataclass(frozen=True, kw_only=True)
class Hello:
    """Asks whether the peer is there."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """An envelope as it is sent."""

    position: int
    previous: str
    hash: str
    update: bytes


@dataclass(frozen=True, kw_only=True)
class Parcel:
    """Envelopes of one document, in order. The receiver answers the first of them, and as many more as it can."""

    session: UUID
    document: UUID
    envelopes: tuple[Update, ...]


@dataclass(frozen=True, kw_only=True)
class Proposal:
    session: UUID
    document: UUID
    title: str


@dataclass(frozen=True, kw_only=True)
class LateAnswer:
    session: UUID
    document: UUID
    position: int
    hash: str
    answer: Final


@dataclass(frozen=True, kw_only=True)
class Seal:
    session: UUID


Frame = Proposal | LateAnswer | Seal
Request = Hello | Parcel | Frame


class Refusal(Exception):
    """A request that is not taken. Nothing of it is stored."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message


def digest(document: UUID, sender: str, position: int, previous: str, update: bytes) -> str:
    head = f"waybill-envelope-1\n{document}\n{sender}\n{position}\n{previous}\n"
    return hashlib.sha256(head.encode() + update).hexdigest()
