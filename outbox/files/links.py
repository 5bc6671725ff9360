"""The URLs of a drive's files: signed links for visitors, and the admin's download."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from django.apps import apps
from django.conf import settings
from django.contrib.admin.sites import all_sites
from django.core import signing
from django.core.exceptions import ImproperlyConfigured
from django.core.files.storage import storages
from django.core.signals import setting_changed
from django.db.models import FileField
from django.dispatch import receiver
from django.urls import NoReverseMatch, reverse
from django.utils.module_loading import import_string

from outbox.core import clock
from outbox.files import names
from outbox.files.backends.spellings import fold

if TYPE_CHECKING:
    from outbox.files.storage import WriteBehindStorage

DOWNLOAD = "outbox_files_node_download"
ADD_THE_VIEW = 'Add path("files/", include("outbox.files.urls")) to your URLs, or give the storage a base_url.'
_SALT = "outbox.files.links"


def download_url(site_name: str, remote: str, path: str) -> str:
    """Return "" if that site has no such page. The path goes in the query, because browsers rewrite URL paths."""
    try:
        return f"{reverse(f'{site_name}:{DOWNLOAD}')}?{urlencode({'remote': remote, 'path': path})}"
    except NoReverseMatch:
        return ""


def view_url(remote: str, path: str) -> str:
    """Return "" if the project's URLs do not include the view."""
    try:
        return reverse("outbox_files:file", args=[remote, path])
    except NoReverseMatch:
        return ""


def url_for(storage: "WriteBehindStorage", place: Sequence[str]) -> str:
    remote, path = storage.remote, names.join(*place)
    if url := view_url(remote, path):
        if storage.public and (owner := storage_at(remote, place)) and owner.public:
            return url
        # Rounded down, so that a link stays the same for a while, and browsers can use their copies.
        now = int(clock.now().timestamp())
        expires = now - now % max(storage.expires // 4, 1) + storage.expires
        signature = signing.Signer(salt=_SALT).signature(_signed_text(remote, path, expires))
        return f"{url}?{urlencode({'expires': expires, 'signature': signature})}"
    for site in sorted(all_sites, key=lambda site: (site.name != "admin", site.name)):
        if url := download_url(site.name, remote, path):
            return url
    raise ImproperlyConfigured(f"No view serves the storage's files. {ADD_THE_VIEW}")


def seconds_left(remote: str, path: str, expires: str, signature: str) -> float | None:
    """For how much longer a link lasts, or None if we did not sign it."""
    text = _signed_text(remote, path, expires)
    try:
        is_ours = signing.Signer(salt=_SALT).unsign(f"{text}:{signature}") == text
    except signing.BadSignature:
        return None
    return int(expires) - clock.now().timestamp() if is_ours else None


def _signed_text(remote: str, path: str, expires: int | str) -> str:
    return urlencode({"remote": remote, "path": path, "expires": expires})


def storage_at(remote: str, path: Sequence[str]) -> "WriteBehindStorage | None":
    """The storage whose options apply to a file. That is the innermost one, and of several there, the strictest."""
    # Such a path may lead into a private storage: some servers take a backslash for a slash, and a conflict renames.
    if any("\\" in name or names.is_in_conflict(name) for name in path):
        return None
    folded = [fold(name) for name in path]
    # The server may ignore spelling, so another spelling must not lead round a private storage inside a public one.
    around = [
        each
        for each in _declared()
        if each.remote == remote and [fold(name) for name in each.folder] == folded[: len(each.folder)]
    ]
    found = max(around, key=lambda each: (len(each.folder), not each.public, not each.trusted), default=None)
    return found if found and found.folder == list(path[: len(found.folder)]) else None


@functools.cache
def _declared() -> list["WriteBehindStorage"]:
    return [*(storages[alias] for alias in our_aliases()), *field_storages()]  # type: ignore[list-item]


@receiver(setting_changed)
def _forget_declared(**kwargs: Any) -> None:
    _declared.cache_clear()


def our_aliases() -> list[str]:
    """The keys of `STORAGES` that use a drive."""
    from outbox.files.storage import WriteBehindStorage

    def is_ours(backend: str) -> bool:
        try:
            return issubclass(import_string(backend), WriteBehindStorage)
        except (ImportError, TypeError, ImproperlyConfigured):
            # Another storage that this process cannot load is no concern of ours.
            return False

    return [alias for alias, config in settings.STORAGES.items() if is_ours(config.get("BACKEND", ""))]


def field_storages() -> list["WriteBehindStorage"]:
    from outbox.files.storage import WriteBehindStorage

    fields = (field for model in apps.get_models() for field in model._meta.fields if isinstance(field, FileField))
    # Not `isinstance`, which would load the lazy default storage. That one is in STORAGES.
    return [field.storage for field in fields if issubclass(type(field.storage), WriteBehindStorage)]  # type: ignore[misc]
