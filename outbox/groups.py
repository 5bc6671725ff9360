"""The ready-made groups, which `migrate` makes.

An app takes part by naming, on its `AppConfig`, the permissions that each group gets:

    outbox_groups = {"operator": ["retry_order"], "treasurer": ["correct_account"]}

Every group may also view each model of such an app. A permission of another app is written with its label.
"""

from django.apps import AppConfig, apps
from django.core.exceptions import ImproperlyConfigured

__all__ = ["GROUPS", "declared"]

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
