"""The outcomes of an attempt. Delays are seconds from when the outcome is recorded."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Done:
    """The work is no longer owed."""

    name: ClassVar[str] = "done"
    error: ClassVar[str] = ""


@dataclass(frozen=True, kw_only=True)
class Retry:
    """It failed, and the attempt is spent."""

    name: ClassVar[str] = "retry"
    error: str
    delay: float


@dataclass(frozen=True, kw_only=True)
class Wait:
    """It could not be done yet, through no fault of its own: the attempt is given back."""

    name: ClassVar[str] = "wait"
    error: str
    delay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Refused:
    """Trying again will not help; a person must look."""

    name: ClassVar[str] = "refused"
    error: str


Outcome = Done | Retry | Wait | Refused
