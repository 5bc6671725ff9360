"""The application's two hooks: one judges proposals, and the gate judges envelopes."""

from collections.abc import Callable
from typing import Any, TypeVar

from outbox.core.text import dotted_name
from outbox.documents.errors import InvalidDocument
from outbox.documents.models import Document, Envelope
from outbox.documents.protocol import Admit, Answer, Final

G = TypeVar("G", bound=Callable[[Envelope], Answer])
P = TypeVar("P", bound=Callable[[Document], Final])

registry: dict[str, Callable[[Any], Any]] = {}


def proposal_hook(hook: P) -> P:
    """Decorate the function that answers a peer's proposal with Admit() or Reject(reason)."""
    _register("proposal hook", hook)
    return hook


def gate(hook: G) -> G:
    """Decorate the function that answers a peer's envelope with Admit(), Reject(reason) or Later()."""
    _register("gate", hook)
    return hook


def _register(name: str, hook: Callable[[Any], Any]) -> None:
    if name in registry and dotted_name(registry[name]) != dotted_name(hook):
        raise InvalidDocument(f"{dotted_name(registry[name])} is already the {name}.")
    registry[name] = hook


def has_gate() -> bool:
    return "gate" in registry


def judge_proposal(document: Document) -> Final:
    answer: Final = _ask("proposal hook", document, Final, "Admit() or Reject(reason)")
    return answer


def judge_envelope(envelope: Envelope) -> Answer:
    answer: Answer = _ask("gate", envelope, Answer, "Admit(), Reject(reason) or Later()")
    return answer


def _ask(name: str, row: Document | Envelope, allowed: Any, wanted: str) -> Any:
    answer = registry[name](row) if name in registry else Admit()
    if not isinstance(answer, allowed):
        raise InvalidDocument(f"The {name} must return {wanted}, not {answer!r}.")
    return answer
