"""`outbox emit`."""

import json
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from django.core.management.base import CommandError
from django.db import transaction

from outbox import remotes
from outbox.errors import InvalidMessage
from outbox.management.subcommands import Subcommands, add_subcommand
from outbox.messages import emitting
from outbox.models import Message, Remote


def add_to(group: Any) -> None:
    parser = add_subcommand(group, "emit", emit)
    parser.add_argument("remote")
    parser.add_argument("path")
    parser.add_argument("payload", help="JSON; or @FILE to read it from a file, or - from standard input")
    parser.add_argument("--lines", action="store_true", help="a message for each line; implied by .jsonl and .ndjson")
    key = parser.add_mutually_exclusive_group()
    key.add_argument("--key", help="makes a repeat change nothing")
    key.add_argument("--key-from", metavar="MEMBER", help="take each key from this member of its payload")
    parser.add_argument("--stream", help="send in order with the others of this stream")
    parser.add_argument("--priority", type=int, default=0, help="higher goes first")
    parser.add_argument("--not-before", type=datetime.fromisoformat, metavar="TIME", help="as 2030-01-31T09:00+01:00")


def emit(command: Subcommands, *, remote: str, payload: str, **options: Any) -> None:
    """Queue a message, or one for each line of a file: all of them or none."""
    row = remotes.get_http_remote(remote)
    file = payload.removeprefix("@") if payload == "-" or payload.startswith("@") else ""
    text = _read(file) if file else payload
    if options["lines"] or file.lower().endswith((".jsonl", ".ndjson")):
        if options["key"] is not None:
            raise CommandError("One --key would make every line a repeat of the first. Use --key-from.")
        # Not splitlines(), which also splits at characters that a JSON string may hold.
        lines = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
        drafts = [_draft(line, options, f"Line {number}: ") for number, line in lines if line.strip()]
    else:
        drafts = [_draft(text, options, "")]
    if row.mode == Remote.Mode.OFF:
        raise CommandError(f"The remote {remote!r} is off. Nothing was queued.")
    with transaction.atomic():
        stored = emitting.store(row, drafts)
    new = sum(message.uid == draft.uid for message, draft in zip(stored, drafts, strict=True))
    repeats = f" {len(stored) - new} had been emitted before." if new < len(stored) else ""
    command.stdout.write(f"Queued {new}.{repeats}")


def _read(file: str) -> str:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise CommandError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError as error:
        raise CommandError(f"{file} is not Unicode text ({error}). Save it as UTF-8.") from None


def _draft(text: str, options: dict[str, Any], where: str) -> Message:
    try:
        value = json.loads(text, parse_constant=_refuse)
        # The text itself is sent, so that no number is rounded.
        body = text.strip().encode()
    except (ValueError, RecursionError) as error:
        hint = " For a message on each line, add --lines." if not where and "Extra data" in str(error) else ""
        raise CommandError(f"{where}The payload is not JSON: {error}.{hint}") from None
    key, member = options["key"], options["key_from"]
    if member is not None and (key := value.get(member) if isinstance(value, dict) else None) is None:
        raise CommandError(f"{where}The payload has no member {member!r} to take its key from.")
    try:
        return emitting.draft(
            options["path"], body, key=key, **{name: options[name] for name in ("stream", "priority", "not_before")}
        )
    except InvalidMessage as error:
        raise CommandError(f"{where}{error}") from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not allowed")
