"""`outbox emit`."""

import json
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from django.core.management.base import CommandError
from django.db import reset_queries, transaction

from outbox.core import parsing, sql
from outbox.errors import InvalidMessage
from outbox.management import arguments, inputs
from outbox.management.subcommands import Group, Subcommands, misuse
from outbox.messages import emitting, payloads, storing
from outbox.models import Message, Remote
from outbox.models.message import JSON
from outbox.options import options as outbox_options
from outbox.remotes import headers, lookup

_PASSED_ON = ("stream", "priority", "not_before", "expires_at", "method", "headers", "content_type")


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
    arguments.add_time(parser, "--expires-at", help="give it up if it has not been sent by this time")
    parser.add_argument("--method", default="POST", help="POST unless given; with another, '' or null is no body")
    parser.add_argument(
        "--header", dest="headers", action="append", default=[], metavar="HEADER", help="'Name: value'; may be repeated"
    )
    parser.add_argument(
        "--content-type", metavar="TYPE", help=f"with {payloads.FORM} a JSON object is encoded; other types go as given"
    )


def emit(command: Subcommands, *, remote: str, payload: str, **options: Any) -> None:
    """Queue a message, or one for each line of a file. If any line is invalid, nothing is queued."""
    row, file = lookup.get_message_remote(remote), inputs.file_named_by(payload)
    by_line = options["lines"] or (file or "").lower().endswith((".jsonl", ".ndjson"))
    if by_line and options["key"] is not None:
        raise misuse("One --key would make every line a repeat of the first. Use --key-from.")
    try:
        options["headers"] = headers.parse("\n".join(options["headers"])) or None
    except ValueError as error:
        raise misuse(f"The headers {error}.") from None
    options["method"] = payloads.clean_method(options["method"])
    given = options["content_type"]
    options["content_type"] = JSON if given is None else payloads.clean_content_type(given)
    drafts = _line_drafts(payload, file, options) if by_line else [_draft(_whole(payload, file, options), options, "")]
    # The checked rows wait in a file, so that slow input holds no lock and long input takes no memory.
    with tempfile.SpooledTemporaryFile(storing.BATCH_BYTES) as spool:
        count = 0
        for batch in storing.batches(drafts):
            pickle.dump([vars(draft) for draft in batch], spool)
            count += 1
        if not count:
            raise CommandError("There are no lines to queue: the input is empty.")
        if row.mode == Remote.Mode.OFF:
            raise CommandError(f"The remote {remote!r} is off. Nothing was queued.")
        spool.seek(0)
        new, repeats = _store(row, (pickle.load(spool) for _ in range(count)))
    command.stdout.write(f"Queued {new}." + (f" {repeats} had been emitted before." if repeats else ""))


@transaction.atomic
def _store(remote: Remote, batches: Iterable[list[dict[str, Any]]]) -> tuple[int, int]:
    """Returns how many messages are new, and how many are repeats."""
    new = total = 0
    for batch in batches:
        drafts = [sql.instance(Message, values) for values in batch]
        new += sum(row.uid == draft.uid for row, draft in zip(storing.store(remote, drafts), drafts, strict=True))
        total += len(drafts)
        # With DEBUG on, Django keeps each statement.
        reset_queries()
    return new, total - new


def _whole(payload: str, file: str | None, options: dict[str, Any]) -> str | bytes:
    limit = outbox_options().max_payload_bytes
    if payloads.is_json(options["content_type"]) or payloads.is_form(options["content_type"]):
        return parsing.trimmed(payload if file is None else inputs.read_text(file, limit=limit))
    return payload if file is None else inputs.read_bytes(file, limit=limit)


def _line_drafts(payload: str, file: str | None, options: dict[str, Any]) -> Iterator[Message]:
    limit = outbox_options().max_payload_bytes
    lines = parsing.lines(payload) if file is None else inputs.read_lines(file, limit=limit)
    return (_draft(line, options, f"Line {number}: ") for number, line in enumerate(lines, start=1) if line)


def _draft(given: str | bytes, options: dict[str, Any], where: str) -> Message:
    try:
        # This refuses a payload that is too large before it is parsed.
        payload: object = payloads.freeze(given.encode() if isinstance(given, str) else given)
        value, content_type = None, options["content_type"]
        if not given and (options["method"] != "POST" or not content_type):
            payload = None
        elif isinstance(given, str) and payloads.is_json(content_type):
            # The text itself is sent, so that no number is rounded.
            value = _parsed(given, where)
            payload = None if value is None else payload
        elif isinstance(given, str) and payloads.is_form(content_type) and given.startswith(("{", "[")):
            payload = value = _parsed(given, where, parse_float=str)
        key, member = options["key"], options["key_from"]
        if member is not None and (key := value.get(member) if isinstance(value, dict) else None) is None:
            raise CommandError(f"{where}The payload has no member {member!r} to take its key from.")
        return emitting.draft(options["path"], payload, key=key, **{name: options[name] for name in _PASSED_ON})
    except InvalidMessage as error:
        raise CommandError(f"{where}{error}") from None


def _parsed(text: str, where: str, **hooks: Any) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse, **hooks)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{where}The payload is not JSON: {_cause(error, text, alone=not where)}") from None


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
