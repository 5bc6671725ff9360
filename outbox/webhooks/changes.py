"""Publishing the saves and deletes of a model."""

from collections.abc import Callable, Sequence
from typing import Any

from django.apps import apps
from django.core.exceptions import FieldError
from django.db.models import BinaryField, Model
from django.db.models.signals import post_save, pre_delete
from django.utils.text import format_lazy
from django.utils.translation import gettext_lazy as _

from outbox.messages.emitting import Name
from outbox.webhooks import catalogue
from outbox.webhooks.errors import InvalidEvent
from outbox.webhooks.publishing import publish

_DESCRIPTIONS = {
    "created": _("The {thing} was created."),
    "updated": _("The {thing} was changed."),
    "deleted": _("The {thing} was deleted."),
}


def publish_changes(
    model: type[Model], name: str, *, tenant: str | Callable[[Any], Name | None], fields: Sequence[str]
) -> None:
    """Publish `<name>.created`, `.updated` and `.deleted`, with only these fields. Call it in `AppConfig.ready()`.

    `tenant` is a lookup such as "shop__slug", or a function of the row. A row whose tenant is None publishes nothing.
    """
    watched = _check(model, fields, tenant)
    for verb, description in _DESCRIPTIONS.items():
        if f"{name}.{verb}" not in catalogue.registry:
            text = format_lazy(description, thing=model._meta.verbose_name)
            catalogue.register_event(f"{name}.{verb}", description=text)

    def send(verb: str, instance: Model, using: str) -> None:
        # Read the row, because the instance may hold an F() expression, or changes that were not saved.
        rows = model._base_manager.using(using).filter(pk=instance.pk)
        by_tenant: dict[Any, Any]
        if callable(tenant):
            stored = type(instance)._base_manager.using(using).filter(pk=instance.pk).first()
            by_tenant = {tenant(stored): row for row in rows.values(*fields)} if stored else {}
        else:
            by_tenant = {row[tenant]: row for row in rows.values(*fields, tenant)}
        for owner, row in by_tenant.items():
            if owner not in {None, ""}:
                data = {field: row[field] for field in fields}
                publish(owner, f"{name}.{verb}", data, stream=f"{name}:{instance.pk}"[:255])

    def saved(instance: Model, created: bool, raw: bool, using: str, update_fields: Any, **kwargs: Any) -> None:
        if not raw and (update_fields is None or watched & update_fields):
            send("created" if created else "updated", instance, using)

    def deleting(instance: Model, using: str, **kwargs: Any) -> None:
        send("deleted", instance, using)

    # A signal's sender is the class that was used, which may be a proxy or a child. Deleting a child signals for both.
    for sender in (each for each in apps.get_models() if issubclass(each, model)):
        post_save.connect(saved, sender, weak=False, dispatch_uid=f"webhooks {name}")
        if sender._meta.concrete_model is model._meta.concrete_model:
            pre_delete.connect(deleting, sender, weak=False, dispatch_uid=f"webhooks {name}")


def _check(model: type[Model], fields: Sequence[str], tenant: object) -> set[str]:
    """Returns each name by which `update_fields` can refer to one of the fields."""
    columns = [field for field in model._meta.concrete_fields if not isinstance(field, BinaryField)]
    known = {name: {field.name, field.attname} for field in columns for name in (field.name, field.attname)}
    if isinstance(fields, str) or not fields:
        raise InvalidEvent(f"List the fields of {model.__name__} that customers may see.")
    if unknown := [name for name in fields if name not in known]:
        raise InvalidEvent(f"{model.__name__} has no field {unknown[0]!r} to publish. Choose from {', '.join(known)}.")
    if not callable(tenant):
        try:
            model._base_manager.values(str(tenant))
        except FieldError as error:
            raise InvalidEvent(f"The tenant must be a function or a lookup on {model.__name__}. {error}") from None
    return set().union(*(known[name] for name in fields))
