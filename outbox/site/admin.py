"""The standalone site's login, and its pages for users and groups, which write to the audit log."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.forms import AdminPasswordChangeForm
from django.contrib.auth import admin as stock
from django.contrib.auth.models import Group, User
from django.db import transaction
from django.http import HttpRequest

from outbox.admin.base import ModelAdmin
from outbox.models import AuditEntry
from outbox.site.logins import LoginForm


class _Audited(ModelAdmin):
    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        AuditEntry.of(obj, "added", actor=request.user, **_privileges(obj)).save()
        return super().log_addition(request, obj, message)

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        fields = [name for each in message for name in each.get("changed", {}).get("fields", ())]
        AuditEntry.of(obj, "changed", actor=request.user, fields=fields, **_privileges(obj)).save()
        return super().log_change(request, obj, message)

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        AuditEntry.objects.bulk_create(AuditEntry.of(row, "deleted", actor=request.user) for row in queryset)
        return super().log_deletions(request, queryset)


def _privileges(row: User | Group) -> dict[str, Any]:
    if isinstance(row, Group):
        return {"permissions": sorted(row.permissions.values_list("codename", flat=True))}
    return {
        "staff": row.is_active and row.is_staff,
        "superuser": row.is_superuser,
        "groups": sorted(row.groups.values_list("name", flat=True)),
        "permissions": sorted(row.user_permissions.values_list("codename", flat=True)),
    }


class OwnPasswordForm(AdminPasswordChangeForm):
    def save(self, commit: bool = True) -> Any:
        with transaction.atomic():
            AuditEntry.of(self.user, "changed", actor=self.user, fields=["password"]).save()
            return super().save(commit)


admin.site.login_form = LoginForm
for model, page in ((User, stock.UserAdmin), (Group, stock.GroupAdmin)):
    admin.site.unregister(model)
    admin.site.register(model, type(page.__name__, (_Audited, page), {}))
