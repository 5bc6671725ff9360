"""What two peers say to each other, whatever carries it."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from uuid import UUID

from outbox.documents.errors import InvalidDocument

__all__ = ["Compare", "Fetch", "Hello", "LateAnswer", "Parcel", "Proposal", "Refusal", "Seal", "Update"]

MAX_UPDATE_BYTES = 1024 * 1024
MAX_PARCEL = 100
# The most documents or envelopes in the reply to a query.
MAX_PAGE = 200
# The longest title or reason.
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
class _Proven:
    # Set only between peers: a proof, for whoever gives the answer, that the answer is theirs.
    proof: str = field(default="", kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Admit(_Proven):
    """Accept a proposal or an envelope."""


@dataclass(frozen=True)
class Reject(_Proven):
    """Refuse it permanently. The peer is told the first 200 characters of the reason, as one line."""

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
    id: str = ""
    proof: str = ""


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
    proof: str = ""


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


@dataclass(frozen=True, kw_only=True)
class Summary:
    """How far one side has got with a document, in its own terms: `node` is its name, and `proof` is its proof."""

    document: UUID
    title: str
    node: str
    peer_node: str
    proof: str
    peer_proof: str
    # The position of its last envelope that the other side has taken, and that of the last which it has received.
    sent: int
    received: int
    # The hash and the id of the last envelope that it has received.
    hash: str
    id: str
    # How many of its own envelopes await an answer, and for how many of the other side's it still owes one.
    awaiting: int
    undecided: int


@dataclass(frozen=True, kw_only=True)
class Compare:
    """Asks for a Listing of the shared documents."""

    after: int
    # The newest shared document. It proves that the sender is a peer, if the recipient has lost all of them.
    newest: Summary | None = None


@dataclass(frozen=True, kw_only=True)
class Listing:
    documents: tuple[Summary, ...]
    # The `after` of the next page, or 0 on the last page.
    next: int


@dataclass(frozen=True, kw_only=True)
class Fetch:
    """Asks for a Page of the envelopes that one node has sent."""

    document: UUID
    sender: str
    after: int


@dataclass(frozen=True, kw_only=True)
class Copy:
    envelope: Update
    answer: Answer


@dataclass(frozen=True, kw_only=True)
class Page:
    copies: tuple[Copy, ...]
    more: bool
    closed: bool


Query = Compare | Fetch
Found = Listing | Page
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


def new_id(digest: str) -> str:
    """An envelope's id starts with the start of its original hash, so `has_moved` can tell if the hash has changed."""
    return digest[:16] + secrets.token_hex(8)


def default_id(digest: str) -> str:
    """The id to use for an envelope that never had one, or that came back with no proof of its id."""
    return digest[:32]


def has_moved(uid: str, digest: str) -> bool:
    return uid[:16] != digest[:16]
