"""`outbox remote`."""

import getpass
import sys
from collections.abc import Callable
from typing import Any

from django.core.management.base import CommandError
from django.views.decorators.debug import sensitive_variables

from outbox import api, remotes
from outbox.errors import InvalidRemote
from outbox.management.subcommands import Subcommands, actor, add_subcommand
from outbox.models import Remote
from outbox.options import options as outbox_options
from outbox.remote_config import CLEANERS, SECRET_FIELDS
from outbox.transport import signing

_HELP = {
    "username": "for basic auth",
    "token": "the bearer token; - reads it from standard input, which keeps it out of `ps`",
    "password": "for basic auth; - reads it from standard input",
    "signing_secrets": "whsec_..., with commas between; - reads them from standard input; 'new' makes one",
    "timeout": "seconds for a whole request",
    "concurrency": "messages in flight at once",
    "rate_limit": "messages a second",
    "retry_base": "seconds before the first retry",
    "retry_cap": "the longest wait, in seconds",
    "retry_attempts": "attempts before a message is parked",
}


def add_to(group: Any) -> None:
    parser = add_subcommand(group, "remote", show)
    actions = parser.add_subparsers(metavar="action")
    add_subcommand(actions, "list", show)
    adding, changing = add_subcommand(actions, "add", add), add_subcommand(actions, "set", change)
    for each, url in ((adding, "url"), (changing, "--url")):
        each.add_argument("name")
        each.add_argument(url)
        for name, text in _HELP.items():
            each.add_argument(f"--{name.replace('_', '-')}", help=text)
    steps: dict[str, Callable[..., None]] = {
        "pause": pause,
        "resume": resume,
        "off": switch_off,
        "send-test": send_test,
        "rotate": rotate,
        "retire": retire,
    }
    for name, run in steps.items():
        each = add_subcommand(actions, name, run)
        each.add_argument("name")
        each.add_argument("--reason", default="", help="for the audit log")
        if run is send_test:
            each.add_argument("path", nargs="?", default="/")
        if run is rotate:
            each.add_argument("--secret", help="whsec_..., if the receiver made it; - reads it from standard input")
    add_subcommand(actions, "test", check).add_argument("name")


def show(command: Subcommands, **options: Any) -> None:
    """List remotes; or add, set, pause, resume, switch off or test one, or rotate its secret."""
    for name in outbox_options().remotes:
        remotes.get_remote(name)
    rows = Remote.objects.order_by("name")
    command.table(
        ["REMOTE", "MODE", "SET IN", "URL"], [[row.name, row.mode, row.source, row.config.url] for row in rows]
    )


def add(command: Subcommands, *, name: str, **options: Any) -> None:
    """Add a remote. Its secrets are stored encrypted."""
    if remotes.find_remote(name):
        raise CommandError(f"There is already a remote named {name!r}. Change it with `outbox remote set`.")
    _save(command, name, options)


def change(command: Subcommands, *, name: str, **options: Any) -> None:
    """Change the settings that are given. An empty value clears one."""
    _save(command, remotes.get_row(name).name, options)


@sensitive_variables()
def _save(command: Subcommands, name: str, options: dict[str, Any]) -> None:
    values = {field: options[field] for field in CLEANERS if options[field] is not None}
    if not values:
        raise CommandError("Give at least one setting. --help lists them.")
    for field in SECRET_FIELDS:
        if values.get(field) == "-":
            values[field] = _read_secret(field)
    made, listed = None, values.get("signing_secrets", "").replace(",", " ").split()
    if "new" in listed:
        made = listed[listed.index("new")] = signing.new_secret()
        values["signing_secrets"] = listed
    try:
        api.save_remote(name, actor=actor(), **values)
    except InvalidRemote as error:
        raise CommandError(f"The {error.field.replace('_', '-')} {error.problem}.") from None
    command.stdout.write(f"Saved {name}." + (f" Its signing secret, shown only now: {made}" if made else ""))


def pause(command: Subcommands, **options: Any) -> None:
    """Queue and hold its work."""
    _set_mode(command, Remote.Mode.PAUSED, **options)


def resume(command: Subcommands, **options: Any) -> None:
    """Make it active again."""
    _set_mode(command, Remote.Mode.ACTIVE, **options)


def switch_off(command: Subcommands, **options: Any) -> None:
    """Queue nothing more for it. What is queued stays."""
    _set_mode(command, Remote.Mode.OFF, **options)


def _set_mode(command: Subcommands, mode: str, *, name: str, reason: str, **options: Any) -> None:
    changed = api.set_mode(name, mode, actor=actor(), reason=reason)
    command.stdout.write(f"{name} {'is now' if changed else 'was already'} {mode}.")


def check(command: Subcommands, *, name: str, **options: Any) -> None:
    """GET its URL with its credentials. Exits 1 if it does not answer, or refuses them."""
    finding = api.check_remote(name, actor=actor())
    if not finding.ok:
        raise CommandError(finding.text)
    command.stdout.write(finding.text)


def send_test(command: Subcommands, *, name: str, path: str, reason: str, **options: Any) -> None:
    """Queue a test message, ahead of its backlog."""
    command.stdout.write(f"Queued {api.send_test(name, path, actor=actor(), reason=reason).key}.")


@sensitive_variables()
def rotate(command: Subcommands, *, name: str, secret: str | None, reason: str, **options: Any) -> None:
    """Add a signing secret. The old ones sign too, until you retire them."""
    new = api.rotate_secret(name, _read_secret("secret") if secret == "-" else secret, actor=actor(), reason=reason)
    if secret is None:
        command.stdout.write(f"Its new signing secret, shown only now: {new}")
    command.stdout.write(f"Once the receiver uses the new secret, run `outbox remote retire {name}`.")


def retire(command: Subcommands, *, name: str, reason: str, **options: Any) -> None:
    """Sign with its newest secret alone."""
    command.stdout.write(f"{api.retire_secrets(name, actor=actor(), reason=reason)} retired.")


@sensitive_variables()
def _read_secret(field: str) -> str:
    read = sys.stdin.read if field == "signing_secrets" else sys.stdin.readline
    secret = getpass.getpass(f"{field}: ") if sys.stdin.isatty() else read()
    if not secret.strip():
        raise CommandError(f"Standard input held no {field}.")
    return secret
