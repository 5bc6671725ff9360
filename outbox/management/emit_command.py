"""`outbox emit`."""

import json
import os
from typing import Any, NoReturn

from django.core.management.base import CommandError
from django.db import transaction

from outbox.core import parsing
from outbox.errors import InvalidMessage
from outbox.management import arguments, inputs
from outbox.management.subcommands import Group, Subcommands, misuse
from outbox.messages import emitting, storing
from outbox.models import Message, Remote
from outbox.options import options as outbox_options
from outbox.remotes import lookup


def add_to(group: Group) -> None:
    parser = group.add("emit", emit)
    arguments.add_remote(parser)
    parser.add_argument("path", metavar="PATH", help="beneath the remote's URL, as /hooks/orders")
    parser.add_argument("payload", metavar="JSON", help="the payload; or @FILE, or - for standard input")
    parser.add_argument("--lines", action="store_true", help="a message for each line; implied by .jsonl and .ndjson")
    key = parser.add_mutually_exclusive_group()
    key.add_argument("--key", help="an idempotency key: a repeat with the same key is ignored")
    key.add_argument("--key-from", metavar="MEMBER", help="take each key from this member of its payload")
    parser.add_argument("--stream", help="send in order with the others of this stream")
    priority = arguments.number(int, -emitting.MAX_PRIORITY, emitting.MAX_PRIORITY)
    parser.add_argument("--priority", type=priority, default=0, metavar="N", help="higher goes first (0)")
    arguments.add_time(parser, "--not-before", help="do not send it before this time")


def emit(command: Subcommands, *, remote: str, payload: str, **options: Any) -> None:
    """Queue a message, or one for each line of a file. If any line is invalid, nothing is queued."""
    row, file = lookup.get_http_remote(remote), inputs.file_named_by(payload)
    by_line = options["lines"] or (file or "").lower().endswith((".jsonl", ".ndjson"))
    if by_line and options["key"] is not None:
        raise misuse("One --key would make every line a repeat of the first. Use --key-from.")
    limit = None if by_line else outbox_options().max_payload_bytes
    text = payload if file is None else inputs.read_text(file, limit=limit)
    if by_line:
        lines = enumerate(parsing.lines(text), start=1)
        drafts = [_draft(line, options, f"Line {number}: ") for number, line in lines if line]
        if not drafts:
            raise CommandError("There are no lines to queue: the input is empty.")
    else:
        drafts = [_draft(parsing.trimmed(text), options, "")]
    if row.mode == Remote.Mode.OFF:
        raise CommandError(f"The remote {remote!r} is off. Nothing was queued.")
    with transaction.atomic():
        stored = storing.store(row, drafts)
    new = sum(message.uid == draft.uid for message, draft in zip(stored, drafts, strict=True))
    repeats = f" {len(stored) - new} had been emitted before." if new < len(stored) else ""
    command.stdout.write(f"Queued {new}.{repeats}")


def _draft(text: str, options: dict[str, Any], where: str) -> Message:
    try:
        value = json.loads(text, parse_constant=_refuse)
        # The text itself is sent, so that no number is rounded.
        body = text.encode()
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{where}The payload is not JSON: {_cause(error, text, alone=not where)}") from None
    key, member = options["key"], options["key_from"]
    if member is not None and (key := value.get(member) if isinstance(value, dict) else None) is None:
        raise CommandError(f"{where}The payload has no member {member!r} to take its key from.")
    try:
        return emitting.draft(
            options["path"], body, key=key, **{name: options[name] for name in ("stream", "priority", "not_before")}
        )
    except InvalidMessage as error:
        raise CommandError(f"{where}{error}") from None


def _cause(error: Exception, text: str, *, alone: bool) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply."
    if not isinstance(error, json.JSONDecodeError):
        return f"{error}."
    if not text:
        return "it is empty."
    near = repr(text[error.pos : error.pos + 20]) if error.pos < len(text) else "the end"
    cause = f"{error.msg.removesuffix(' at')} at {near}"
    if not alone:
        return f"{cause}, column {error.colno}. Each line must be a whole JSON value."
    if os.path.isfile(text):  # noqa: PTH113 (Path raises on a long name)
        return f"it is the name of a file. To read that, write @{text}"
    hint = " For a message on each line, add --lines." if error.msg == "Extra data" and error.lineno > 1 else ""
    return f"{cause}, line {error.lineno}, column {error.colno}.{hint}"


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not allowed")
