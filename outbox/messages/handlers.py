"""The application's functions: those that read a remote's replies, and those that take its messages in place of a URL.

Each runs in a transaction that also records the message's outcome, so its writes commit exactly once.
"""

import base64
import copy
import inspect
import json
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from outbox.core import db
from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.schema import DAY
from outbox.core.text import dotted_name, storable
from outbox.engine.results import Decision, Failure, Result, result_of
from outbox.errors import InvalidArgument, InvalidRemote
from outbox.models import Message
from outbox.remotes.config import check_name, load_handler
from outbox.transport.network_errors import root_of
from outbox.transport.reply import Reply, headers_of

GONE = 410
# As the `data` of a result: the stored reply is no longer needed.
REPLY_HANDLED = object()
MAX_DELAY = 30 * DAY


@dataclass(frozen=True)
class Delivered:
    """The message is finished, and is not sent again."""


@dataclass(frozen=True)
class Retry:
    """Spend an attempt, and send the message again after `delay` seconds, or after its usual wait."""

    reason: str
    delay: float | None = None

    def __post_init__(self) -> None:
        is_number = isinstance(self.delay, int | float) and math.isfinite(self.delay)
        if self.delay is not None and not (is_number and 0 <= self.delay <= MAX_DELAY):
            raise InvalidArgument(
                f"The delay must be None, or seconds from 0 to {MAX_DELAY:,}, not {self.delay!r:.40}."
            )


@dataclass(frozen=True)
class Park:
    """Leave the message for a person."""

    reason: str


ReplyHandler = TypeVar("ReplyHandler", bound=Callable[[Message, Reply], Delivered | Retry | Park | None])
reply_handlers: dict[str, Callable[[Message, Reply], object]] = {}


def reply_handler(remote: str) -> Callable[[ReplyHandler], ReplyHandler]:
    """Register `handler(message, reply)`, to see each of the remote's replies that is not an outage."""
    check_name(remote)

    def register(handler: ReplyHandler) -> ReplyHandler:
        if inspect.iscoroutinefunction(handler):
            raise InvalidArgument("A reply handler must not be async, because it runs in a transaction.")
        # A module that is imported twice registers an equal function twice.
        if dotted_name(first := reply_handlers.get(remote, handler)) != dotted_name(handler):
            raise InvalidArgument(f"The remote {remote!r} already has a reply handler, {dotted_name(first)}.")
        reply_handlers[remote] = handler
        return handler

    return register


def reads_replies(message: Message) -> bool:
    """The messages of Waybill's other apps, such as verdicts, are not the application's to judge."""
    return message.remote.name in reply_handlers and not message.namespace


def usual_result(reply: Reply) -> Result:
    return result_of(reply, permanent=reply.status == GONE)


def after_request(message: Message, reply: Reply) -> Result:
    """Store a reply and pass it to the handler. If the handler fails, the request then need not be repeated."""
    usual = usual_result(reply)
    if usual.failure not in {None, Failure.REJECTED} or usual.retry_after is not None:
        return usual
    if reply.cause:
        # The body was cut short, so the handler's answer was lost on its way.
        return Result(failure=Failure.OUTAGE, error=reply.problem, reply=reply)
    head = {"status": reply.status, "headers": list(reply.headers.items()), "problem": reply.problem}
    stored = json.dumps(head | {"body": base64.b64encode(reply.body).decode()})
    with borrow():
        db.patiently(lambda: message.write_if_leased(unhandled_reply=stored))
    return _handle_reply(message, reply, usual, usual) if message.unhandled_reply else usual


def with_stored_reply(message: Message) -> Result:
    """Pass a stored reply to its handler again. No request is made, so nothing is learned of the remote."""
    stored = json.loads(message.unhandled_reply or "")
    body, headers = base64.b64decode(stored["body"]), headers_of(stored["headers"])
    reply = Reply(url="", status=stored["status"], headers=headers, body=body, problem=stored["problem"])
    return _handle_reply(message, reply, replace(usual_result(reply), reply=None), Result(failure=Failure.LOCAL))


def _handle_reply(message: Message, reply: Reply, usual: Result, evidence: Result) -> Result:
    def decide() -> Result:
        handler = reply_handlers.get(message.remote.name)
        result = _result_of(handler(_copy(message), reply) if handler else None, usual)
        return replace(result, evidence=evidence, data=REPLY_HANDLED)

    def failed(error: Exception) -> Result:
        text = gettext_noop(
            "The reply handler raised {type}; see the log. The reply is kept for it", type=type(error).__name__
        )
        return Result(failure=Failure.INTERNAL, error=text, reply=usual.reply, evidence=evidence)

    return Result(decision=Decision(decide, failed))


def call_handler(message: Message, path: str) -> Result:
    """For a remote that has a handler in place of a URL."""
    try:
        handler = load_handler(path)
    except InvalidRemote as error:
        return Result(failure=Failure.OUTAGE, error=storable(f"The handler {error.problem}", 300))

    def failed(error: Exception) -> Result:
        # A mail server or a broker that cannot be reached is an outage like any other.
        is_outage = isinstance(root_of(error), ConnectionError | TimeoutError | socket.gaierror)
        text = gettext_noop("The handler raised {type}; see the log", type=type(error).__name__)
        return Result(failure=Failure.OUTAGE if is_outage else Failure.INTERNAL, error=text)

    return Result(decision=Decision(lambda: _result_of(handler(_copy(message)), Result()), failed))


def _copy(message: Message) -> Message:
    """The handler may change or reload what it is given, and that must not touch the lease."""
    other = copy.copy(message)
    other.body = bytes(message.body or b"")
    return other


def _result_of(decision: object, usual: Result) -> Result:
    match decision:
        case None:
            return usual
        case Delivered():
            return Result(reply=usual.reply)
        case Retry(reason, delay):
            return Result(failure=Failure.REJECTED, error=_text(reason), delay=delay, reply=usual.reply)
        case Park(reason):
            return Result(failure=Failure.REJECTED, error=_text(reason), permanent=True, reply=usual.reply)
    raise TypeError(f"A handler must return None, Delivered(), Retry(...) or Park(...), not {type(decision).__name__}.")


def _text(reason: object) -> str:
    return storable(" ".join(str(reason).split()), 500) or gettext_noop("The handler gave no reason")
