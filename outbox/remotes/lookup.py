"""Finding and locking remotes, for every kind of work."""

from typing import Any

from django.db.models import Q

from outbox.core import clock, sql
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.leases import differing
from outbox.core.schema import setting_name
from outbox.core.text import is_storable
from outbox.errors import InvalidMessage, InvalidRemote, OutboxError, UnknownRemote, UnusableRemote
from outbox.models import Remote
from outbox.options import options
from outbox.remotes import renaming
from outbox.remotes.config import PLAIN_FIELDS, RemoteConfig, check_name, fingerprints
from outbox.transport import urls

# The job that sends messages.
DRAIN = "outbox.drain"


def find_remote(name: str | Remote) -> Remote | None:
    """The remote as it is now. One that is declared in settings gets its row on first use."""
    name = name.name if isinstance(name, Remote) else name
    try:
        check_name(name)
        remote = sql.select(Remote, "WHERE name = %s", [name])[0]
    except InvalidRemote:
        return None
    except IndexError:
        if name not in options().remotes:
            return None
        renaming.follow_settings(name)
        Remote.objects.bulk_create([Remote(name=name, **declared_columns(name))], ignore_conflicts=True)
        return Remote.objects.get(name=name)
    return None if remote.is_withdrawn else remote


def get_remote(name: str | Remote) -> Remote:
    if remote := find_remote(name):
        return remote
    raise UnknownRemote(
        gettext_noop(
            "There is no remote named {name}. Declare it in {setting}, or add it with `outbox remote "
            "add` or in the admin.",
            name=repr(str(name)),
            setting=setting_name("OUTBOX", "REMOTES"),
        )
    )


def get_row(name: str) -> Remote:
    """Like `get_remote`, but also finds one that has been withdrawn from settings and may still be owed."""
    return Remote.objects.filter(name=name).first() or get_remote(name)


def pk_of(remote: str | Remote) -> int:
    """The primary key of a remote that is given as a row or by its name."""
    return remote.pk if isinstance(remote, Remote) else get_row(remote).pk


def get_message_remote(name: str | Remote) -> Remote:
    """A remote that takes messages: over HTTP, or through its handler."""
    remote = get_remote(name)
    if not (remote.config.handler or urls.is_http(remote.config.url)):
        raise InvalidMessage(
            gettext_noop("The remote {name} holds files: its URL is not http(s).", name=repr(remote.name))
        )
    return remote


def get_http_remote(name: str | Remote) -> Remote:
    return with_url(get_message_remote(name), InvalidMessage)


def with_url(remote: Remote, error: type[OutboxError] = UnusableRemote) -> Remote:
    """Return the remote, for work that is not a message, unless it has a handler."""
    if remote.config.handler:
        raise error(
            gettext_noop(
                "The remote {name} has a HANDLER and no URL, so it takes only what is emitted to it.",
                name=repr(remote.name),
            )
        )
    return remote


def accepting(name: object) -> str:
    """An SQL condition that matches the remote if it takes messages and is not off, or "" if it cannot match.

    The condition has one parameter, which is the name.
    """
    if not isinstance(name, str) or not is_storable(name):
        return ""
    if declared := options().remotes.get(name):
        return "name = %s AND mode <> 'off'" if declared.handler or urls.is_http(declared.url) else ""
    return "name = %s AND mode <> 'off' AND source <> 'settings' AND substr(url, 1, 4) = 'http'"


def is_enabled(remote: str | Remote) -> bool:
    """Whether the remote is known, and not off."""
    found = find_remote(remote)
    return found is not None and found.mode != Remote.Mode.OFF


def lock(pk: int) -> Remote:
    for remote in sql.take(Remote, "WHERE id = %s", [pk], wait=True):
        return remote
    raise Remote.DoesNotExist("The remote has been deleted.")


def note_success(remote: Remote) -> None:
    """Record that a request other than a message has succeeded: the remote is not in an outage."""
    with write_transaction():
        # Skip a locked row. Whoever holds the lock is most likely recording a reply from the remote too.
        for locked in sql.take(Remote, "WHERE id = %s", [remote.pk]):
            locked.write(last_success_at=clock.now())


def columns_of(config: RemoteConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in PLAIN_FIELDS} | {"url": urls.public(config.url)}


def declared_columns(name: str) -> dict[str, Any]:
    """The row of a remote that is declared in settings. It holds no secret."""
    config = options().remotes[name]
    return columns_of(config) | {
        "source": Remote.Source.SETTINGS,
        "sealed_secrets": "",
        "sealed_url": "",
        "fingerprint": fingerprints(config)[0],
    }


def copy_declared(*, take_over: bool = False) -> None:
    """Bring the rows of declared remotes up to date, so that a later rename in settings is recognised.

    This is one query, and one more if anything has changed. A stored remote whose name is now declared keeps its row,
    with its secrets, unless `take_over` is set.
    """
    if not (declared := options().remotes):
        return
    rows = _declared_rows()
    # This takes two passes. A rename can free a name that another declared remote has been renamed to.
    for name in [*declared, *declared]:
        if name not in rows and {row.fingerprint for row in rows.values()} & set(fingerprints(declared[name])):
            renaming.follow_settings(name)
            rows = _declared_rows()
    changed = []
    for name in declared:
        row, columns = rows.get(name), declared_columns(name)
        if row is None or ((take_over or row.source == Remote.Source.SETTINGS) and differing(row, columns)):
            changed.append(Remote(name=name, **columns))
    Remote.objects.bulk_create(changed, update_conflicts=True, unique_fields=["name"], update_fields=list(columns))


def _declared_rows() -> dict[str, Remote]:
    """The rows of remotes that are declared, or once were, by name."""
    rows = Remote.objects.filter(Q(source=Remote.Source.SETTINGS) | Q(name__in=list(options().remotes)))
    return {row.name: row for row in rows}
