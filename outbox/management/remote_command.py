"""`outbox remote`."""

import getpass
import sys
from collections.abc import Callable
from typing import Any

from django.core.management.base import CommandError
from django.views.decorators.debug import sensitive_variables

from outbox import api
from outbox.core import parsing
from outbox.errors import InvalidRemote
from outbox.management import arguments, inputs
from outbox.management.subcommands import Group, Subcommands, actor, misuse
from outbox.models import Remote
from outbox.monitoring import naming
from outbox.options import options as outbox_options
from outbox.remotes import lookup, pem
from outbox.remotes.actions import add_remote
from outbox.remotes.config import CLEANERS
from outbox.transport import signing

# This is far longer than any secret.
_MAX_INPUT = 64 * 1024
# The secrets that take a line of standard input each, in this order, and those that take a whole file.
_LINES = ("url", "token", "password", "headers", "signing_secrets")
_DOCUMENTS = ("oauth2", *pem.FIELDS)
_URL_HELP = "https://..., or for a drive also s3://... or file:///...; - reads it from standard input"
_SETTINGS = {
    "token": ("TOKEN", "the bearer token; - reads it from standard input, which keeps it out of `ps`"),
    "username": ("NAME", "for basic auth"),
    "password": ("PASSWORD", "for basic auth; - reads it from standard input"),
    "signing_secrets": ("SECRETS", "whsec_..., with commas between; - reads standard input; 'new' makes one"),
    "headers": ("HEADER", "'Name: value', for every request; repeat it for more; - reads one from standard input"),
    "oauth2": (
        "JSON",
        "an object with TOKEN_URL, CLIENT_ID, CLIENT_SECRET and SCOPE; or @FILE, or - for standard input",
    ),
    "client_cert": ("FILE", "for mutual TLS: a PEM file, whose text is stored; or the text"),
    "client_key": ("FILE", "the client certificate's key, in the same way"),
    "ca_bundle": ("FILE", "the authorities to trust for this remote, in the same way"),
    "timeout": ("SECONDS", "for a whole request"),
    "concurrency": ("N", "requests in flight at once"),
    "rate_limit": ("N", "messages a second"),
    "retry_base": ("SECONDS", "the first wait before a retry"),
    "retry_cap": ("SECONDS", "the longest wait"),
    "retry_attempts": ("N", "attempts before a message is parked"),
}


def add_to(parent: Group) -> None:
    alone = parent.add("remote", show, about="List, add, change, pause and test remotes, and rotate their secrets.")
    alone.set_defaults(as_json=False)
    group = parent.beneath(alone)
    arguments.add_json(group.add("list", show))
    runs: dict[str, Callable[..., None]] = {
        "add": add,
        "set": change,
        "rename": rename,
        "delete": delete,
        "pause": pause,
        "resume": resume,
        "off": switch_off,
        "test": check,
        "send-test": send_test,
        "rotate": rotate,
        "retire": retire,
    }
    parsers = {name: group.add(name, run) for name, run in runs.items()}
    for parser in parsers.values():
        arguments.add_remote(parser)
    for name, url in (("add", "url"), ("set", "--url")):
        parsers[name].add_argument(url, metavar="URL", help=_URL_HELP)
        for field, (metavar, text) in _SETTINGS.items():
            if field == "headers":
                parsers[name].add_argument("--header", dest=field, action="append", metavar=metavar, help=text)
            else:
                parsers[name].add_argument(_flag(field), metavar=metavar, help=text)
    parsers["rename"].add_argument("name", metavar="NEW_NAME", help="the name to give it")
    parsers["send-test"].add_argument("path", nargs="?", default="/", metavar="PATH", help="beneath its URL (/)")
    parsers["rotate"].add_argument("--secret", help="whsec_..., if the receiver made it; - reads standard input")
    for name in parsers.keys() - {"test"}:
        arguments.add_reason(parsers[name])


def _flag(field: str) -> str:
    return "--header" if field == "headers" else f"--{field.replace('_', '-')}"


def show(command: Subcommands, *, as_json: bool, **options: Any) -> None:
    """List the remotes."""
    for name in outbox_options().remotes:
        lookup.get_remote(name)
    rows = [[row.name, row.mode, row.source, row.public_url] for row in naming.own().order_by("name")]
    command.table(["name", "mode", "source", "url"], rows, as_json=as_json)


def add(command: Subcommands, *, remote: str, **options: Any) -> None:
    """Add a remote. Its secrets are stored encrypted."""
    if lookup.find_remote(remote):
        raise CommandError(f"There is already a remote named {remote!r}. Change it with `outbox remote set`.")
    # A withdrawn remote can be added again.
    _save(command, api.save_remote if Remote.objects.filter(name=remote).exists() else add_remote, remote, options)


def change(command: Subcommands, *, remote: str, **options: Any) -> None:
    """Change the settings that are given. An empty value clears one."""
    _save(command, api.save_remote, lookup.get_row(remote).name, options)


@sensitive_variables()
def _save(command: Subcommands, save: Callable[..., Remote], name: str, options: dict[str, Any]) -> None:
    values = {field: options[field] for field in CLEANERS if options[field] is not None}
    if not values:
        raise misuse("Give at least one setting. --help lists them.")
    values |= _read_inputs(values)
    made, listed = None, parsing.words(values.get("signing_secrets", ""))
    if "new" in listed:
        made = listed[listed.index("new")] = signing.new_secret()
        values["signing_secrets"] = listed
    try:
        save(name, actor=actor(), reason=options["reason"], **values)
    except InvalidRemote as error:
        subject = {"name": "The name", "url": "The URL"}.get(error.field) or _flag(error.field)
        raise CommandError(f"{subject} {error.problem}.") from None
    command.stdout.write(f"Saved {name}." + (f" Its signing secret, shown only now: {made}" if made else ""))


@sensitive_variables()
def _read_inputs(values: dict[str, Any]) -> dict[str, str]:
    """The text of the values that are given as `-` or `@FILE`, and of all the headers."""
    headers = values.get("headers", [])
    if headers.count(inputs.STDIN) > 1:
        raise misuse("Only one header can be read from standard input.")
    piped = [field for field in _LINES if inputs.STDIN in (headers if field == "headers" else [values.get(field)])]
    files = {field: file for field in _DOCUMENTS if (file := inputs.file_named_by(values.get(field, "")))}
    if bool(piped) + list(files.values()).count(inputs.STDIN) > 1:
        raise misuse("JSON or PEM text takes all of standard input. Give the other values as files or arguments.")
    read = _read_secrets(piped) | {field: inputs.read_text(file, limit=pem.MAX_BYTES) for field, file in files.items()}
    if empty := [field for field in files if not parsing.trimmed(read[field])]:
        raise CommandError(f"The input for {_flag(empty[0])} is empty.")
    if headers:
        read["headers"] = "\n".join(read["headers"] if each == inputs.STDIN else each for each in headers)
    return read


def rename(command: Subcommands, *, remote: str, name: str, reason: str, **options: Any) -> None:
    """Give it another name. It keeps its history, its backlog and its money."""
    try:
        api.rename_remote(remote, name, actor=actor(), reason=reason)
    except InvalidRemote as error:
        raise CommandError(f"The {error}") from None
    command.stdout.write(f"{remote} is now named {name}.")


def delete(command: Subcommands, *, remote: str, reason: str, **options: Any) -> None:
    """Delete a remote that is owed nothing and holds no money, with its messages and attempts."""
    api.delete_remote(remote, actor=actor(), reason=reason)
    command.stdout.write(f"Deleted {remote}.")


def pause(command: Subcommands, **options: Any) -> None:
    """Keep queueing its work, but send nothing."""
    _set_mode(command, Remote.Mode.PAUSED, **options)


def resume(command: Subcommands, **options: Any) -> None:
    """Make it active again."""
    _set_mode(command, Remote.Mode.ACTIVE, **options)


def switch_off(command: Subcommands, **options: Any) -> None:
    """Queue nothing more for it. What is queued stays."""
    _set_mode(command, Remote.Mode.OFF, **options)


def _set_mode(command: Subcommands, mode: str, *, remote: str, reason: str, **options: Any) -> None:
    changed = api.set_mode(remote, mode, actor=actor(), reason=reason)
    command.stdout.write(f"{remote} {'is now' if changed else 'was already'} {mode}.")


def check(command: Subcommands, *, remote: str, **options: Any) -> None:
    """GET its URL with its credentials. Exits 1 if it does not answer, or refuses them."""
    finding = api.check_remote(remote, actor=actor())
    if not finding.ok:
        raise CommandError(finding.text)
    command.stdout.write(finding.text)


def send_test(command: Subcommands, *, remote: str, path: str, reason: str, **options: Any) -> None:
    """Queue a test message, ahead of its backlog."""
    command.stdout.write(f"Queued {api.send_test(remote, path, actor=actor(), reason=reason).key}.")


@sensitive_variables()
def rotate(command: Subcommands, *, remote: str, secret: str | None, reason: str, **options: Any) -> None:
    """Add a signing secret. Requests are signed with the old ones too, until you retire them."""
    given = _read_secrets(["secret"])["secret"] if secret == inputs.STDIN else secret
    try:
        new = api.rotate_secret(remote, given, actor=actor(), reason=reason)
    except InvalidRemote as error:
        raise CommandError(f"The {error}") from None
    if secret is None:
        command.stdout.write(f"Its new signing secret, shown only now: {new}")
    command.stdout.write(f"Once the receiver uses the new secret, run `outbox remote retire {remote}`.")


def retire(command: Subcommands, *, remote: str, reason: str, **options: Any) -> None:
    """Remove all of its signing secrets but the newest."""
    command.stdout.write(f"{api.retire_secrets(remote, actor=actor(), reason=reason)} retired.")


@sensitive_variables()
def _read_secrets(fields: list[str]) -> dict[str, str]:
    """Prompt for each secret on a terminal. From a pipe, read a line for each; signing secrets take the rest."""
    if not fields:
        return {}
    if sys.stdin and sys.stdin.isatty():
        lines = [_ask(field) for field in fields]
    else:
        text = inputs.read_text(inputs.STDIN, limit=_MAX_INPUT)
        lines = [line for line in parsing.split_lines(text) if parsing.trimmed(line)]
    if "signing_secrets" in fields:
        lines[len(fields) - 1 :] = [" ".join(lines[len(fields) - 1 :])]
    if len(lines) > len(fields):
        raise CommandError(f"Standard input has more than one line for {_flag(fields[-1])}.")
    found = dict(zip(fields, lines, strict=False))
    if missing := [field for field in fields if not found.get(field, "").strip()]:
        raise CommandError(f"Standard input has nothing for {_flag(missing[0])}.")
    return found


def _ask(field: str) -> str:
    try:
        return getpass.getpass(f"{field.replace('_', ' ').capitalize()}: ")
    except EOFError:
        return ""
