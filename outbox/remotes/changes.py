"""Checking new settings for a remote, and working out which columns they change. Nothing here writes."""

import contextlib
from typing import Any

from django.views.decorators.debug import sensitive_variables

from outbox.core.english import gettext_noop
from outbox.core.leases import differing
from outbox.core.schema import setting_name
from outbox.errors import InvalidRemote, UnusableRemote
from outbox.models import Remote
from outbox.options import options
from outbox.remotes import pem, vault
from outbox.remotes.config import (
    HTTP_FIELDS,
    PLAIN_FIELDS,
    SECRET_FIELDS,
    RemoteConfig,
    check_name,
    parse,
    secrets_of,
)
from outbox.remotes.lookup import (
    columns_of,
)
from outbox.transport import guard, signing, urls

# These are cleared when a guarded URL changes its origin. Signing secrets stay, since signatures do not reveal them.
CREDENTIALS = ("username", "token", "password", *HTTP_FIELDS)
# The shortest secret that Standard Webhooks allows.
MIN_SECRET_BYTES = 24


@sensitive_variables()
def plan_changes(remote: Remote, given: dict[str, Any], *, guarded: bool) -> dict[str, Any]:
    """The columns that saving these values would change. Raises InvalidRemote, and writes nothing."""
    check_name(remote.name)
    if remote.is_declared:
        raise InvalidRemote(
            "name",
            gettext_noop(
                "{subject} {name} is declared in {setting}; change it there.",
                name=repr(remote.name),
                setting=setting_name("OUTBOX", "REMOTES"),
            ),
        )
    changes = _url_changes(remote, given, guarded=guarded)
    if guarded and "url" in changes and remote.url and urls.origin(changes["url"]) != urls.origin(remote.url):
        given = dict.fromkeys(CREDENTIALS) | given
    if "username" in given and not given["username"] and remote.username:
        given = {"password": None} | given
    if "client_cert" in given and (not given["client_cert"] or "PRIVATE KEY-----" in str(given["client_cert"])):
        given = {"client_key": None} | given
    try:
        secrets = vault.unseal(remote.sealed_secrets)
    except UnusableRemote:
        # Unreadable secrets are kept unless they are replaced or cleared, because the old key may be restored.
        secrets = None
    config = parse(columns_of(remote.config) | (secrets or {}) | given)
    changes |= differing(remote, {name: getattr(config, name) for name in PLAIN_FIELDS if name != "url"})
    if config.oauth2 and guarded and "oauth2" in given and not remote.is_customers:
        # The guard covers both of a remote's URLs or neither, so it applies while either is from the admin.
        _check_reach(config.url, "url")
        _check_reach(config.oauth2.token_url, "oauth2")
        changes |= differing(remote, {"source": Remote.Source.ADMIN})
    elif config.oauth2 and "oauth2" not in given and remote.source == Remote.Source.ADMIN:
        changes.pop("source", None)
    wanted = secrets_of(config) | _pem_texts(config, guarded=guarded)
    if given.keys() & SECRET_FIELDS and wanted != secrets:
        if secrets is None and "signing_secrets" not in given:
            key = setting_name("SECRET_KEY")
            problem = gettext_noop(
                "{subject} must be given again or removed too, because the stored ones cannot be read "
                "with this {setting}.",
                setting=key,
            )
            raise InvalidRemote("signing_secrets", problem)
        new = set(config.signing_secrets) - set((secrets or {}).get("signing_secrets", ()))
        if any(len(signing.key_of(secret)) < MIN_SECRET_BYTES for secret in new):
            raise InvalidRemote(
                "signing_secrets",
                gettext_noop("{subject} must each hold at least {limit} bytes.", limit=MIN_SECRET_BYTES),
            )
        changes["sealed_secrets"] = vault.seal(wanted)
    return changes


@sensitive_variables()
def _pem_texts(config: RemoteConfig, *, guarded: bool) -> dict[str, str]:
    """A stored remote keeps the text of its certificates, and never a path."""
    if guarded and (paths := [name for name in pem.FIELDS if pem.is_path(getattr(config, name))]):
        raise InvalidRemote(paths[0], gettext_noop("{subject} must be PEM text, which starts with -----BEGIN."))
    return {name: text for name, text in pem.load(config).items() if text}


@sensitive_variables()
def _url_changes(remote: Remote, given: dict[str, Any], *, guarded: bool) -> dict[str, Any]:
    if "url" not in given and remote.pk and not remote.is_withdrawn:
        return {}
    url = given.get("url", remote.url)
    if isinstance(url, str) and url.strip().endswith(f"/{urls.HIDDEN}"):
        raise InvalidRemote(
            "url",
            gettext_noop(
                "{subject} must be given whole, with the path that {hidden} stands for.", hidden=repr(urls.HIDDEN)
            ),
        )
    url = parse({"url": url}).url
    with contextlib.suppress(UnusableRemote):
        if url == remote.whole_url():
            return {}
    if remote.is_customers:
        _check_reach(url, "url", "endpoint_networks")
        return url_columns(url)
    if guarded:
        _check_reach(url, "url")
    return url_columns(url) | {"source": Remote.Source.ADMIN if guarded else Remote.Source.API}


@sensitive_variables()
def url_columns(url: str) -> dict[str, str]:
    public = urls.public(url)
    return {"url": public, "sealed_url": "" if public == url else vault.seal({"url": url})}


def _check_reach(url: str, field: str, allowing: str = "allowed_networks") -> None:
    """Refuse a URL that the guard would always block. A host name is checked later, on each connection."""
    if not urls.is_http(url):
        raise InvalidRemote(field, gettext_noop("{subject} must start with https:// or http://."))
    address = guard.literal_address(urls.origin(url)[1] or "")
    if address and not guard.is_allowed(address, getattr(options(), allowing)):
        problem = gettext_noop(
            "{address} is not a public address, and not in {setting}",
            address=address,
            setting=setting_name("OUTBOX", allowing.upper()),
        )
        raise InvalidRemote(field, gettext_noop("{subject} cannot be used: {error}.", error=problem))
