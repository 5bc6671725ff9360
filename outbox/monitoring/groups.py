"""The ready-made groups, which `migrate` makes.

An app takes part by naming, on its `AppConfig`, the permissions that each group gets:

    outbox_groups = {"operator": ["retry_order"], "treasurer": ["correct_account"]}

Every group may also view each model of such an app. A permission of another app is written with its label.
"""

import itertools
from collections.abc import Iterator

from django.apps import AppConfig, apps
from django.core.exceptions import ImproperlyConfigured

from outbox.core.db import write_transaction
from outbox.models import ReadyGroup

GROUPS = ("viewer", "operator", "treasurer", "governor")


def _apps() -> dict[AppConfig, dict[str, list[str]]]:
    return {app: app.outbox_groups for app in apps.get_app_configs() if hasattr(app, "outbox_groups")}


def declared() -> dict[str, set[str]]:
    """Each group's permissions, as `app_label.codename`."""
    found: dict[str, set[str]] = {group: set() for group in GROUPS}
    for app, grants in _apps().items():
        if unknown := grants.keys() - found.keys():
            raise ImproperlyConfigured(f"{app.name} names the group {min(unknown)!r}. Use {', '.join(GROUPS)}.")
        models = [model._meta for model in app.get_models()]
        views = [f"view_{model.model_name}" for model in models if "view" in model.default_permissions]
        for group, names in found.items():
            names.update(name if "." in name else f"{app.label}.{name}" for name in [*views, *grants.get(group, ())])
    return found


def sync_groups() -> None:
    """Create each group once and grant each permission once, so that the host's later changes are kept."""
    from django.contrib.auth.models import Group

    wanted = declared()
    permissions = _permissions(set().union(*wanted.values()))
    with write_transaction():
        records = {record.role: record for record in ReadyGroup.objects.select_for_update()}
        for role, names in wanted.items():
            if not (record := records.get(role)):
                free = (name for name in _names(role) if not Group.objects.filter(name__iexact=name).exists())
                made = Group.objects.create(name=next(free))
                record = ReadyGroup.objects.create(role=role, group_id=made.pk, group_name=made.name)
            # Leave a group alone once the host has deleted or renamed it.
            group = Group.objects.filter(pk=record.group_id, name=record.group_name).first()
            if group and (new := (names & permissions.keys()) - set(record.granted)):
                group.permissions.add(*(permissions[name] for name in new))
                record.granted = sorted({*record.granted, *new})
                record.save()


def _names(role: str) -> Iterator[str]:
    """The group's name, and then others in case the host has a group of that name."""
    return itertools.chain([f"Waybill {role}"], (f"Waybill {role} {number}" for number in itertools.count(2)))


def _permissions(names: set[str]) -> dict[str, int]:
    from django.contrib.auth.management import create_permissions
    from django.contrib.auth.models import Permission

    def stored() -> dict[str, int]:
        rows = Permission.objects.values_list("content_type__app_label", "codename", "pk")
        return {f"{label}.{codename}": pk for label, codename, pk in rows}

    # Django creates an app's permissions in that app's `post_migrate`, which may run after ours.
    for label in {name.partition(".")[0] for name in names - stored().keys()}:
        create_permissions(apps.get_app_config(label), verbosity=0)
    return stored()
