"""What people do to remotes, in the admin, by command or in the settings."""

from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from outbox import remote_config, vault
from outbox.engine import log
from outbox.engine.db import write_transaction
from outbox.errors import InvalidRemote, UnusableRemote
from outbox.models import AuditEntry, Remote
from outbox.models.logs import name_of
from outbox.options import options
from outbox.remote_config import SECRET_FIELDS
from outbox.remotes import columns_of, get_http_remote, get_remote, get_row, hurry, lock, probe_now
from outbox.transport import guard, signing, urls
from outbox.transport.client import client_for

CREDENTIALS = ("username", *SECRET_FIELDS)
# Each lengthens every request.
MAX_SIGNING_SECRETS = 5
# What a healthy server that takes only POSTs may say to a GET.
_ALIVE = {400, 404, 405, 406, 415, 422, 501}


def set_mode(remote: str | Remote, mode: str, *, actor: object, reason: str = "") -> bool:
    """Make a remote active, paused or off. Returns whether that changed it."""
    if mode not in Remote.Mode.values:
        raise InvalidRemote("mode", f"must be one of {', '.join(Remote.Mode.values)}, not {mode!r}")
    pk = remote.pk if isinstance(remote, Remote) else get_row(remote).pk
    with write_transaction():
        row = lock(pk)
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
    and stored credentials do not follow it to another origin.
    """
    with write_transaction():
        remote = Remote.objects.select_for_update(no_key=True).filter(name=name).first() or Remote(name=name)
        changes = plan_changes(remote, values, guarded=guarded)
        adding = remote.pk is None
        if adding:
            remote = Remote.objects.create(name=name, **changes)
        elif changes:
            # A Retry-After binds only the server that sent it, and a pace only the limit that set it.
            lifted = {
                hold: None for cause, hold in (("url", "held_until"), ("rate_limit", "paced_until")) if cause in changes
            }
            remote.write(**changes, **lifted)
            hurry(remote)
        else:
            return remote
        detail = {"secrets" if key == "sealed_secrets" else key: value for key, value in changes.items()}
        if "secrets" in detail:
            detail["secrets"] = sorted(vault.unseal(remote.sealed_secrets))
        AuditEntry.of(remote, "added" if adding else "changed", actor=actor, reason=reason, **detail).save()
    return remote


@sensitive_variables()
def plan_changes(remote: Remote, given: dict[str, Any], *, guarded: bool) -> dict[str, Any]:
    """The columns that saving these values would change. Raises InvalidRemote, and writes nothing."""
    remote_config.check_name(remote.name)
    if remote.is_declared:
        raise InvalidRemote("name", f"{remote.name!r} is declared in OUTBOX['REMOTES']; change it there")
    try:
        secrets = vault.unseal(remote.sealed_secrets)
    except UnusableRemote:
        # They stay as they are, in case the old key turns up, unless they are replaced or dropped.
        secrets = None
    url = remote_config.parse({"url": given.get("url", remote.url)}).url
    if guarded and (url != remote.url or remote.is_withdrawn):
        _check_reach(url)
        if remote.url and urls.origin(url) != urls.origin(remote.url):
            given = dict.fromkeys(CREDENTIALS) | given
    if "username" in given and not given["username"] and remote.username:
        given = {"password": None} | given
    config = remote_config.parse(columns_of(remote.config) | (secrets or {}) | given)

    changes = {name: value for name, value in columns_of(config).items() if value != getattr(remote, name)}
    if "url" in changes or remote.is_withdrawn:
        changes["source"] = Remote.Source.ADMIN if guarded else Remote.Source.API
    wanted = {name: getattr(config, name) for name in SECRET_FIELDS} | {"signing_secrets": [*config.signing_secrets]}
    if given.keys() & SECRET_FIELDS and {name: value for name, value in wanted.items() if value} != secrets:
        changes["sealed_secrets"] = vault.seal(wanted)
    return changes


@sensitive_variables()
def rotate_secret(remote: str | Remote, secret: str | None = None, *, actor: object, reason: str = "") -> str:
    """Add a signing secret, or a new random one, and return it. The old ones sign too, until they are retired."""
    try:
        [new] = remote_config.CLEANERS["signing_secrets"](signing.new_secret() if secret is None else secret)
    except ValueError:
        raise InvalidRemote("secret", f"must be {signing.PREFIX} followed by base64") from None
    with write_transaction():
        row = lock(get_remote(remote).pk)
        old = [each for each in row.endpoint().signing_secrets if each != new]
        if len(old) >= MAX_SIGNING_SECRETS:
            raise InvalidRemote("secret", f"cannot join {len(old)} others; retire the old ones first")
        _sign_with(row, [new, *old], "rotated its secret", actor, reason)
    return str(new)


@sensitive_variables()
def retire_secrets(remote: str | Remote, *, actor: object, reason: str = "") -> int:
    """End a rotation: sign with the newest secret alone. Returns how many were dropped."""
    with write_transaction():
        row = lock(get_remote(remote).pk)
        secrets = row.endpoint().signing_secrets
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
    """What came of testing a remote."""

    ok: bool
    # None where no reply came.
    status: int | None
    text: str


def check_remote(remote: str | Remote, *, actor: object) -> RemoteCheck:
    """GET the remote's URL with its credentials, here and now. It sends none of its work, whatever its mode."""
    # Refused before the request, which could not be taken back.
    name_of(actor)
    row = get_http_remote(remote)
    reply = client_for(row.endpoint()).request("GET", "", limit=0)
    ok = reply.ok or reply.status in _ALIVE
    if reply.status is None:
        text = _("The remote %(name)s did not answer: %(error)s.")
    elif reply.status in {401, 403, 407}:
        text = _("The remote %(name)s answered %(error)s in %(ms)d ms. Check its credentials.")
    elif reply.ok:
        text = _("The remote %(name)s answered HTTP %(status)d in %(ms)d ms.")
    elif ok:
        text = _("The remote %(name)s is reachable: it answered a plain GET with %(error)s in %(ms)d ms.")
    else:
        text = _("The remote %(name)s answered in %(ms)d ms, with %(error)s.")
    text %= {"name": row.name, "error": reply.error.rstrip("."), "status": reply.status, "ms": reply.seconds * 1000}
    AuditEntry.of(row, "tested", actor=actor, found=text).save()
    if ok:
        probe_now(row)
    return RemoteCheck(ok=ok, status=reply.status, text=text)


def _check_reach(url: str) -> None:
    """Refuse at once what could never be reached. A name is judged when it is dialled."""
    if not urls.is_http(url):
        raise InvalidRemote("url", "must start with https:// or http://")
    address = guard.literal_address(urls.origin(url)[1] or "")
    if address and not guard.is_allowed(address, options().allowed_networks):
        raise InvalidRemote("url", f"cannot be used: {guard.BlockedAddress(address)}")


def sync_remotes() -> None:
    """Copy declared remotes to their rows, and move stored secrets to the current SECRET_KEY."""
    for name, config in options().remotes.items():
        with write_transaction():
            lock(get_remote(name).pk).write(source=Remote.Source.SETTINGS, sealed_secrets="", **columns_of(config))
    for pk in Remote.objects.exclude(sealed_secrets="").values_list("pk", flat=True):
        with write_transaction():
            remote = lock(pk)
            try:
                remote.write(sealed_secrets=vault.reseal(remote.sealed_secrets))
            except UnusableRemote as error:
                log.warning("remote.unusable", remote=remote.name, error=str(error))
