"""What staff do to remotes, in the admin, by command or in the settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.db import IntegrityError
from django.views.decorators.debug import sensitive_variables

from outbox.core import log
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.leases import differing
from outbox.core.schema import setting_name
from outbox.engine.actions import hurry, probe_now
from outbox.errors import InvalidRemote, UnusableRemote
from outbox.models import AuditEntry, Remote
from outbox.models.logs import name_of
from outbox.remotes import renaming, vault
from outbox.remotes.changes import MIN_SECRET_BYTES, plan_changes, url_columns
from outbox.remotes.config import (
    CLEANERS,
    load_handler,
)
from outbox.remotes.lookup import (
    copy_declared,
    get_message_remote,
    get_remote,
    lock,
    note_success,
    pk_of,
)
from outbox.transport import signing, urls
from outbox.transport.client import client_for

# Each secret adds a signature to every request.
MAX_SIGNING_SECRETS = 5
# The statuses with which a healthy server that takes only POSTs may answer a GET.
_POST_ONLY_STATUSES = {400, 404, 405, 406, 415, 422, 501}


def set_mode(remote: str | Remote, mode: str, *, actor: object, reason: str = "") -> bool:
    """Make a remote active, paused or off. Returns whether that changed it."""
    if mode not in Remote.Mode.values:
        raise InvalidRemote("mode", f"must be one of {', '.join(Remote.Mode.values)}, not {mode!r}")
    pk = pk_of(remote)
    with write_transaction():
        row = lock(pk)
        if row.source == Remote.Source.DELETED:
            raise InvalidRemote("remote", gettext_noop("{subject} has been deleted."))
        if row.mode == mode:
            return False
        action = {"active": "resumed", "paused": "paused", "off": "switched off"}[mode]
        AuditEntry.of(row, action, actor=actor, reason=reason, was=row.mode).save()
        row.write(mode=mode)
        if mode == Remote.Mode.ACTIVE:
            hurry(row)
    return True


@sensitive_variables()
def save_remote(name: str, *, actor: object, reason: str = "", guarded: bool = False, **values: Any) -> Remote:
    """Create a remote, or change the settings that are given. None or "" clears one.

    `guarded` is for a URL from someone other than the operator: it may reach only public addresses,
    stored credentials do not follow it to another origin, and no file is read for a certificate.
    """
    with write_transaction():
        remote = Remote.objects.select_for_update(no_key=True).filter(name=name).first()
        if remote is None:
            return add_remote(name, actor=actor, reason=reason, guarded=guarded, **values)
        if changes := plan_changes(remote, values, guarded=guarded):
            # A Retry-After applies only to the URL that sent it, and a rate limit's wait only to that limit.
            lifted = {
                hold: None for cause, hold in (("url", "held_until"), ("rate_limit", "paced_until")) if cause in changes
            }
            remote.write(**changes, **lifted)
            hurry(remote)
            _audit_changes(remote, "changed", changes, actor, reason)
    return remote


@sensitive_variables()
def add_remote(name: str, *, actor: object, reason: str = "", guarded: bool = False, **values: Any) -> Remote:
    """Like `save_remote`, but it never changes a remote that exists."""
    changes = plan_changes(Remote(name=name), values, guarded=guarded)
    try:
        with write_transaction():
            remote = Remote.objects.create(name=name, **changes)
            _audit_changes(remote, "added", changes, actor, reason)
    except IntegrityError:
        raise InvalidRemote(
            "name", gettext_noop("{subject} {name} belongs to another remote.", name=repr(name))
        ) from None
    return remote


def _audit_changes(remote: Remote, action: str, changes: dict[str, Any], actor: object, reason: str) -> None:
    detail = {name: value for name, value in changes.items() if not name.startswith("sealed_")}
    if "sealed_secrets" in changes:
        detail["secrets"] = sorted(vault.unseal(remote.sealed_secrets))
    AuditEntry.of(remote, action, actor=actor, reason=reason, **detail).save()


def rename_remote(remote: str | Remote, name: str, *, actor: object, reason: str = "") -> Remote:
    """Give a stored or withdrawn remote another name. It keeps its history, its backlog and its money."""
    pk = pk_of(remote)
    with write_transaction():
        row = lock(pk)
        if row.is_declared:
            setting = setting_name("OUTBOX", "REMOTES")
            raise InvalidRemote(
                "name",
                gettext_noop(
                    "{subject} {name} is declared in {setting}; rename it there first.",
                    name=repr(row.name),
                    setting=setting,
                ),
            )
        if row.source in {Remote.Source.CUSTOMER, Remote.Source.DELETED}:
            raise InvalidRemote(
                "name", gettext_noop("{subject} of a customer's endpoint, or of a deleted remote, cannot be changed.")
            )
        renaming.rename(row, name, actor=actor, reason=reason)
        hurry(row)
    return row


@sensitive_variables()
def rotate_secret(remote: str | Remote, secret: str | None = None, *, actor: object, reason: str = "") -> str:
    """Add a signing secret, or a new random one, and return it. The old ones sign too, until they are retired."""
    try:
        [new] = CLEANERS["signing_secrets"](signing.new_secret() if secret is None else secret)
    except ValueError:
        raise InvalidRemote(
            gettext_noop("secret"),
            gettext_noop("{subject} must be {prefix} followed by base64.", prefix=signing.PREFIX),
        ) from None
    if len(signing.key_of(new)) < MIN_SECRET_BYTES:
        raise InvalidRemote(
            "secret", gettext_noop("{subject} must hold at least {limit} bytes.", limit=MIN_SECRET_BYTES)
        )
    with write_transaction():
        row = lock(get_remote(remote).pk)
        old = [each for each in row.get_endpoint().signing_secrets if each != new]
        if len(old) >= MAX_SIGNING_SECRETS:
            raise InvalidRemote(
                "secret",
                gettext_noop("{subject} cannot join {count} others; retire the old ones first.", count=len(old)),
            )
        _sign_with(row, [new, *old], "rotated its secret", actor, reason)
    return str(new)


@sensitive_variables()
def retire_secrets(remote: str | Remote, *, actor: object, reason: str = "") -> int:
    """End a rotation: sign with the newest secret alone. Returns how many were dropped."""
    with write_transaction():
        row = lock(get_remote(remote).pk)
        secrets = row.get_endpoint().signing_secrets
        _sign_with(row, list(secrets[:1]), "retired its old secrets", actor, reason)
    return len(secrets[1:])


@sensitive_variables()
def _sign_with(remote: Remote, secrets: list[str], action: str, actor: object, reason: str) -> None:
    if changes := plan_changes(remote, {"signing_secrets": secrets}, guarded=False):
        remote.write(**changes)
        AuditEntry.of(remote, action, actor=actor, reason=reason, signing=len(secrets)).save()
        hurry(remote)


@dataclass(frozen=True, kw_only=True)
class RemoteCheck:
    """The result of testing a remote."""

    ok: bool
    # None where no reply came.
    status: int | None
    text: str


# Apps add tests of their own here, for remotes that a plain GET says nothing about. Each returns None for the others.
# The first that returns a result counts, so one that needs a request to recognise its remotes goes last.
remote_tests: list[Callable[[Remote], RemoteCheck | None]] = []


def check_remote(remote: str | Remote, *, actor: object) -> RemoteCheck:
    """Test the remote with its credentials, here and now. It sends none of its work, whatever its mode."""
    # Validate the actor first, because the request cannot be undone.
    name_of(actor)
    row = get_remote(remote)
    if row.config.handler:
        return _check_handler(row, actor)
    check = next(filter(None, (test(row) for test in remote_tests)), None) or _check_by_get(get_message_remote(row))
    AuditEntry.of(row, "tested", actor=actor, found=check.text).save()
    if check.ok:
        note_success(row)
        probe_now(row)
    return check


def _check_by_get(row: Remote) -> RemoteCheck:
    reply = client_for(row.get_endpoint()).request("GET", "", limit=0)
    ok = reply.ok or reply.status in _POST_ONLY_STATUSES
    if reply.status is None:
        text = gettext_noop("The remote {name} did not answer: {error}.")
    elif reply.status in {401, 403, 407}:
        text = gettext_noop("The remote {name} answered {error} in {ms} ms. Check its credentials.")
    elif reply.ok:
        text = gettext_noop("The remote {name} answered HTTP {status} in {ms} ms.")
    elif ok:
        text = gettext_noop("The remote {name} is reachable: it answered a plain GET with {error} in {ms} ms.")
    else:
        text = gettext_noop("The remote {name} answered in {ms} ms, with {error}.")
    text = text.format(name=row.name, error=reply.error.rstrip("."), status=reply.status, ms=int(reply.seconds * 1000))
    return RemoteCheck(ok=ok, status=reply.status, text=text)


def _check_handler(remote: Remote, actor: object) -> RemoteCheck:
    """The handler is not called, because it would act on what it was given."""
    said = {"name": remote.name, "handler": remote.config.handler}
    try:
        load_handler(remote.config.handler)
        ok, text = True, gettext_noop("The handler of {name}, {handler}, can be imported. It was not called.", **said)
    except InvalidRemote as error:
        ok, text = False, gettext_noop("The handler of {name}", name=remote.name) + f" {error.problem}."
    AuditEntry.of(remote, "tested", actor=actor, found=text).save()
    return RemoteCheck(ok=ok, status=None, text=text)


@sensitive_variables()
def sync_remotes() -> None:
    """Copy declared remotes to their rows, and encrypt what is secret in the others with the current SECRET_KEY."""
    # A row that an older release wrote has the whole URL of a declared remote.
    for pk, url in Remote.objects.filter(source=Remote.Source.SETTINGS, fingerprint="").values_list("pk", "url"):
        Remote.objects.filter(pk=pk).update(url=urls.public(url))
    copy_declared(take_over=True)
    for row in Remote.objects.exclude(source=Remote.Source.SETTINGS):
        try:
            if _resealed(row):
                with write_transaction():
                    remote = lock(row.pk)
                    remote.write(**_resealed(remote))
        except UnusableRemote as error:
            log.warning("remote.unusable", remote=row.name, error=str(error))


@sensitive_variables()
def _resealed(remote: Remote) -> dict[str, Any]:
    """The columns that change. If the secrets do not open, this may be the wrong key to encrypt the URL with too."""
    url = {"sealed_url": vault.reseal(remote.sealed_url)} if remote.sealed_url else url_columns(remote.url)
    return differing(remote, url | {"sealed_secrets": vault.reseal(remote.sealed_secrets)})
