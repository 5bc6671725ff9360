"""Safeguards to break, in the soak's own processes, to show that it notices."""

import uuid
from collections.abc import Callable
from typing import NamedTuple

from capabilities import wire
from capabilities.kinds import drift, projections
from escrow import crossings, ledger
from escrow.kinds.orders import Orders
from outbox import api
from outbox.documents import protocol, transport, visits
from outbox.engine.results import Result
from outbox.files import steps, sweeping
from outbox.messages import handlers, queue
from outbox.transport.client import Client
from tests.soak.project.haste import change


class Break(NamedTuple):
    apply: Callable[[], None]
    violation: str
    # The kind of work that shows it. A soak with the break runs no other.
    work: str


BREAKS = {}


def causes(violation, work):
    def register(function):
        BREAKS[function.__name__.removeprefix("break_")] = Break(function, violation, work)
        return function

    return register


def wrap(owner, name, wrapper):
    """Have calls go to `wrapper`, with the real function first."""
    real = getattr(owner, name)
    change(owner, **{name: lambda *arguments, **options: wrapper(real, *arguments, **options)})


@causes("message lost", "messages")
def break_messages():
    """A message that got no reply counts as delivered."""

    wrap(handlers, "usual_result", lambda real, reply: real(reply) if reply.status else Result(reply=reply))


@causes("stream out of order", "messages")
def break_streams():
    """Every message passes for the head of its stream."""
    change(queue, ITS_HEAD="m.id")


@causes("snapshot stale", "snapshots")
def break_snapshots():
    """A snapshot that fails is sent again later, and not dropped."""

    def post(real, client, path, body, *, webhook_id, **options):
        reply = real(client, path, body, webhook_id=webhook_id, **options)
        if webhook_id.startswith("snap_") and reply.error:
            api.emit("board", path, body)
        return reply

    wrap(Client, "post", post)


def _forget_transfers(purpose):
    def post(real, book, name, change, external_id, **options):
        suffix = uuid.uuid4().hex if book.purpose == purpose else ""
        return real(book, name, change, external_id + suffix, **options)

    wrap(ledger.Book, "post", post)


@causes("money moved twice", "escrow")
def break_crossings():
    """A crossing that is offered again is decided again."""

    def act(real, crossing, *rest):
        crossing.verdict = None
        return real(crossing, *rest)

    wrap(crossings, "_act_on_terms", act)
    _forget_transfers("chips")


@causes("money moved twice", "escrow")
def break_orders():
    """An order's handler runs each time that its verdict is sent."""

    def perform(real, kind, task, client):
        task[0].verdict = None
        return real(kind, task, client)

    wrap(Orders, "perform", perform)
    _forget_transfers("orders")


@causes("registry differs", "modules")
def break_modules():
    """A decision counts as applied whatever the registry has answered, and drift is never mended."""
    wrap(projections, "_confirmed", lambda real, answer, *rest: wire.TaskResult(reply=answer.reply))
    wrap(drift, "_judge", lambda real, *rest: False)


@causes("files differ", "files")
def break_files():
    """An operation that fails counts as done."""

    def run(real, step, backend):
        return steps.Applied() if isinstance(result := real(step, backend), steps.StepFailed) else result

    wrap(steps.Step, "run", run)


@causes("blob leaked", "files")
def break_blobs():
    """The blobs that a rollback or a crash leaves are never swept."""
    wrap(sweeping, "sweep", lambda real: 0)


@causes("document logs differ", "documents")
def break_documents():
    """Envelopes that got no answer count as admitted."""

    def send(real, link, request):
        receipt = real(link, request)
        if receipt.error and isinstance(request, protocol.Parcel):
            return transport.Receipt(answers=[protocol.Admit()] * len(request.envelopes))
        return receipt

    wrap(visits, "_send", send)
