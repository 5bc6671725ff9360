"""Trust Task documents: building our requests, and interpreting the registry's replies."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from capabilities.options import options
from capabilities.transport import Exchange
from outbox.core import clock
from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.core.uuids import uuid7
from outbox.engine.results import Failure, Result
from outbox.models import Remote
from outbox.transport.reply import MAX_RETRY_AFTER, Cause, Reply

FAMILY = "governance/capability/"
ERROR_TYPE = "https://trusttasks.org/spec/trust-task-error/"
MAX_ERROR_LENGTH = 400
# How long a request that a mediator stores stays valid. It must be well within the hour that the drift check allows.
LIFETIME = timedelta(minutes=5)

_TRANSIENT = {"expired", "internalError", "unavailable"}
_UNSUPPORTED = {"unsupportedType", "unsupportedVersion"}
# The codes of this family, which some registries put at the start of the message of a `taskFailed`.
OWN_CODES = {"alreadyEnabled", "notEnabled", "unknownCapability", "configInvalid"}


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """The result of one task. A success has a payload and no error."""

    payload: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    # The registry's code in camel case, however it was spelled.
    code: str = ""
    permanent: bool = False
    # Whether the error says more about the registry than about this task.
    is_outage: bool = False
    # Whether the task may have been carried out despite the error, or may still be.
    unsure: bool = False
    # Whether the registry confirmed a disable just before this enable.
    cleared: bool = False
    # Seconds that the registry asks us to wait before the next request.
    retry_after: float = 0.0
    reply: Reply | None = field(default=None, repr=False)
    # What the transport wants called once this has been recorded.
    acknowledgements: tuple[Callable[[], None], ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, result: Result) -> "TaskResult":
        if isinstance(result.data, TaskResult):
            return result.data
        return cls(error=result.error, unsure=result.failure in {Failure.INTERNAL, Failure.LOST})

    def as_result(self) -> Result:
        reply, failure = self.reply, Failure.REJECTED if self.error else None
        if self.error and reply and reply.cause is Cause.LOCAL:
            failure = Failure.LOCAL
        elif self.error and self.is_outage:
            failure = Failure.OUTAGE
        permanent = self.permanent and failure is Failure.REJECTED and not (reply and reply.retry_after)
        retry_after = None if permanent else self.retry_after or None
        return Result(
            failure=failure, error=self.error, permanent=permanent, retry_after=retry_after, reply=reply, data=self
        )

    def as_unsure(self, why: str) -> "TaskResult":
        return replace(self, payload={}, error=why, unsure=True)


def type_of(task: str) -> str:
    return f"https://trusttasks.org/spec/{FAMILY}{task}/0.1"


def timestamp(ahead: timedelta = timedelta()) -> str:
    """By this machine's clock, like every time that another party checks, and not by the database's."""
    return (datetime.now(UTC) + ahead).strftime("%Y-%m-%dT%H:%M:%SZ")


def new_id() -> str:
    """A request's id. It starts with the time, so any process can tell the request's age from a reply."""
    return uuid7(int(clock.now().timestamp() * 1000)).urn


def age_of(request_id: str) -> float | None:
    """Seconds since `new_id` made this id, or None if it is not of that form."""
    found = re.fullmatch(r"urn:uuid:([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f-]{21}", request_id)
    return clock.now().timestamp() - int(found[1] + found[2], 16) / 1000 if found else None


def document_for(task: str, payload: dict[str, Any]) -> dict[str, Any]:
    ours, now = options(), timestamp()
    document = {
        "id": new_id(),
        "type": type_of(task),
        "issuer": ours.did,
        "recipient": ours.registry_did,
        "issuedAt": now,
        "payload": payload,
    }
    if ours.uses_didcomm:
        document["expiresAt"] = timestamp(LIFETIME)
    return ours.required_signing_key.sign(document, key_id=ours.key_id, created=now, purpose=ours.proof_purpose)


def ask(remote: Remote, task: str, payload: dict[str, Any]) -> TaskResult:
    endpoint, request = remote.get_endpoint(), document_for(task, payload)
    exchange = options().transport().exchange(remote, request)
    answer = judge(request, exchange)
    return replace(
        answer,
        error=one_line(endpoint.redact(answer.error), MAX_ERROR_LENGTH),
        retry_after=answer.retry_after or (exchange.reply and exchange.reply.retry_after) or 0.0,
        reply=exchange.reply,
        acknowledgements=(exchange.acknowledge,) if exchange.acknowledge else (),
    )


def judge(request: dict[str, Any], exchange: Exchange) -> TaskResult:
    document = exchange.document if isinstance(exchange.document, dict) else {}
    kind, thread, payload = document.get("type"), document.get("threadId"), document.get("payload")
    payload = payload if isinstance(payload, dict) else {}
    code = payload.get("code")
    failure = isinstance(kind, str) and kind.startswith(ERROR_TYPE) and isinstance(code, str) and code.strip()
    if not failure and exchange.problem:
        is_outage = exchange.reply.is_outage if exchange.reply else not exchange.permanent
        return TaskResult(
            error=exchange.problem,
            permanent=exchange.permanent,
            is_outage=is_outage if exchange.is_outage is None else exchange.is_outage,
            unsure=not exchange.permanent if exchange.unsure is None else exchange.unsure,
        )
    if not failure and kind != f"{request['type']}#response":
        return TaskResult().as_unsure(gettext_noop("The reply is not a Trust Task document of the expected type"))
    answer = _failure(payload) if failure else TaskResult(payload=payload)
    # A registry that could not parse the request cannot name its thread. Accept such an error, unless its code is about
    # the module.
    unread = failure and thread is None and answer.code not in OWN_CODES
    return (
        answer
        if unread or thread == request["id"]
        else TaskResult().as_unsure(gettext_noop("The reply belongs to another request"))
    )


def _failure(payload: dict[str, Any]) -> TaskResult:
    message = payload["message"].strip() if isinstance(payload.get("message"), str) else ""
    known = re.fullmatch(rf"(?:{FAMILY}\w+:)?(\w+)", payload["code"])
    code = _camel(known[1]) if known else payload["code"]
    # The specification's own library puts "task failed: " before the reason.
    start, colon, rest = message.removeprefix("task failed: ").partition(":")
    if code == "taskFailed" and colon and _camel(start) in OWN_CODES:
        code, message = _camel(start), rest.strip()
    said = f"{code}: {message}" if message else code
    if code in _UNSUPPORTED:
        said = gettext_noop(
            "The registry is too old, or does not take this task over {transport}. It said {error}",
            transport=options().transport_title,
            error=said,
        )
    elif code == "permissionDenied" and "unauthenticated" in message and not options().uses_didcomm:
        said = gettext_noop(
            "The registry takes decisions only from a proven DID. Set TRANSPORT to DIDComm. It said {error}", error=said
        )
    elif code == "expired":
        said = gettext_noop(
            "The request arrived too late, or this machine's clock is wrong. The registry said {error}", error=said
        )
    transient = code in _TRANSIENT or payload.get("retryable") is True
    return TaskResult(
        error=said,
        code=code,
        permanent=not transient,
        is_outage=code == "unavailable",
        unsure=code == "internalError",
        retry_after=_seconds_until(payload.get("retryAfter")),
    )


def _camel(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def _seconds_until(value: Any) -> float:
    try:
        moment = datetime.fromisoformat(value.upper())
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    except (AttributeError, ValueError, OverflowError):
        return 0.0
    return min(max(seconds, 0.0), MAX_RETRY_AFTER)
