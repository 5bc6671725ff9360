"""Giving a remote another name. Its row stays the same, so it keeps its backlog, its keys and its money."""

from contextlib import suppress
from typing import Any

from django.db import IntegrityError
from django.db.models import ManyToOneRel, ProtectedError, QuerySet

from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.leases import Leased, Owed
from outbox.errors import InvalidRemote
from outbox.models import Attempt, AuditEntry, Remote, Tally
from outbox.options import options
from outbox.remotes import config
from outbox.remotes.config import fingerprints


def rename(remote: Remote, name: str, *, actor: object, reason: str) -> None:
    """Rename a locked row. An unused row that the settings have created under the new name is deleted."""
    config.check_name(name)
    if name in options().remotes and remote.source != Remote.Source.SETTINGS:
        # Its backlog would go to the declared URL, and `migrate` would delete its secrets.
        raise InvalidRemote(
            "name",
            gettext_noop(
                "{subject} {name} belongs to another remote, which is declared in the settings.", name=repr(name)
            ),
        )
    if name == remote.name:
        raise InvalidRemote(
            "name", gettext_noop("{subject} must differ from {name}, which it has now.", name=repr(name))
        )
    if other := Remote.objects.select_for_update().filter(name=name).first():
        if other.source != Remote.Source.SETTINGS or not _clear_for_deletion(other, remote):
            raise InvalidRemote(
                "name",
                gettext_noop(
                    "{subject} {name} belongs to another remote, and two histories cannot be merged.", name=repr(name)
                ),
            )
        if other.mode != Remote.Mode.ACTIVE:
            remote.write(mode=other.mode)
        other.delete()
    was = remote.name
    try:
        with write_transaction():
            remote.write(name=name)
    except IntegrityError:
        raise InvalidRemote(
            "name", gettext_noop("{subject} {name} belongs to another remote.", name=repr(name))
        ) from None
    AuditEntry.of(remote, "renamed", actor=actor, reason=reason, was=was).save()


def follow_settings(name: str) -> None:
    """If a name that is new in the settings is a declared remote under another name, rename that remote.

    The URL and the credentials must both match. The same URL alone may be another account of one service.
    """
    declared = options().remotes
    same = fingerprints(declared[name])
    earlier = Remote.objects.filter(source=Remote.Source.SETTINGS, fingerprint__in=same)
    # If several old or new names match, it is not known which was renamed to which.
    if not earlier.exists() or any(fingerprints(declared[other]) == same for other in declared.keys() - {name}):
        return
    with write_transaction():
        rows = list(earlier.order_by("pk").select_for_update())
        if len(rows) == 1 and not Remote.objects.filter(name=name).exists():
            rename(
                rows[0], name, actor="settings", reason=gettext_noop("The same URL and credentials have a new name.")
            )


def _clear_for_deletion(other: Remote, remote: Remote) -> bool:
    """Clear a remote of its polls, snapshots and attempts, so that it can be deleted. False if it has anything else."""
    relations = [each.field for each in Remote._meta.get_fields(include_hidden=True) if isinstance(each, ManyToOneRel)]
    for field in relations:
        model = field.model
        rows: QuerySet[Any] = QuerySet(model).filter(**{field.name: other})
        if model in {Attempt, Tally}:
            rows.update(remote=remote)
        elif issubclass(model, Leased) and not issubclass(model, Owed):
            with suppress(ProtectedError):
                rows.delete()
        if rows.exists():
            return False
    return True
