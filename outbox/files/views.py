"""Serving a storage's files to visitors."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import SuspiciousFileOperation
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.utils.translation import gettext as _
from django.views.decorators.http import require_safe

from outbox.core import log
from outbox.errors import UnknownRemote, UnusableRemote
from outbox.files import discovery, links, names, responses, tree
from outbox.files.backends import backend_for
from outbox.files.backends.base import Failed
from outbox.files.backends.s3 import S3
from outbox.files.errors import InvalidPath, IsAFolder, NotFound, StagingError, Unavailable
from outbox.files.saved import SavedFiles
from outbox.files.storage import WriteBehindStorage
from outbox.models import Remote

__all__ = ["serve"]

# Seconds for which a cached file is served without asking the drive. The application's own changes show at once.
MAX_AGE = 60
# S3's limit on the life of a presigned URL.
MAX_PRESIGNED = 7 * 86_400


@transaction.non_atomic_requests
@login_not_required
@require_safe
def linked_file(request: HttpRequest, remote: str, path: str) -> HttpResponseBase:
    """The target of `storage.url()`. The link must be signed, unless the file is in a public storage."""
    try:
        place = names.split(path)
    except InvalidPath:
        raise Http404 from None
    storage = links.storage_at(remote, place) or WriteBehindStorage(remote)
    if storage.public:
        return _respond(request, storage, place, lasting=storage.expires, audience="public")
    query = request.GET
    left = links.seconds_left(remote, path, query.get("expires", ""), query.get("signature", ""))
    if left is None or left <= 0:
        return _plain(403, _("This link is not valid.") if left is None else _("This link has expired."))
    return _respond(request, storage, place, lasting=left)


def serve(request: HttpRequest, storage: Any, name: str) -> HttpResponseBase:
    """The response for a file of a `WriteBehindStorage`, for a view of yours that has checked who is asking."""
    try:
        place = storage.path_on_drive(name or "")
    except (InvalidPath, SuspiciousFileOperation):
        raise Http404 from None
    return _respond(request, storage, place, lasting=storage.expires)


def _respond(
    request: HttpRequest, storage: WriteBehindStorage, path: Sequence[str], *, lasting: float, audience: str = "private"
) -> HttpResponseBase:
    headers = responses.content_headers(path[-1] if path else "", trusted=storage.trusted)
    try:
        files = storage.files()
        # A presigned URL is valid for one method.
        may_redirect = storage.redirect and request.method == "GET"
        if isinstance(storage.redirect, str) and not storage.trusted and headers["Content-Type"] in responses.RISKY:
            # At a public URL the other server chooses the type.
            may_redirect = False
        if may_redirect and (url := _direct_url(files, path, storage.redirect, headers, lasting)):
            return HttpResponseRedirect(url, headers={"Cache-Control": "no-store"})
        opened = files.read_for_visitor(path, max_age=MAX_AGE)
    except (NotFound, IsAFolder, UnknownRemote):
        raise Http404 from None
    except (Unavailable, StagingError) as error:
        log.warning("files.not_served", remote=storage.remote, error=str(error))
        return _plain(503, _("This file is not available just now."), **{"Retry-After": "30"})
    # A name may get new content, so a browser asks each time, and is told 304.
    return responses.file_response(request, opened, headers | {"Cache-Control": f"{audience}, no-cache"})


def _direct_url(
    files: SavedFiles, path: Sequence[str], base: bool | str, headers: dict[str, str], lasting: float
) -> str:
    """Where the drive itself serves a file, or "" if it does not, is down, or may not have these bytes there."""
    remote = files.remote
    node = tree.at(remote.pk, files.resolve(path))
    if not node or node.is_folder or node.is_owed or remote.is_down or remote.mode == Remote.Mode.OFF:
        return ""
    if len(paths := discovery.possible_paths(node.pk)) != 1:
        return ""
    if isinstance(base, str):
        return f"{base.rstrip('/')}/{quote(paths[0])}"
    try:
        backend = backend_for(remote.get_endpoint())
        if not isinstance(backend, S3):
            return ""
        return backend.bucket.presigned_url(
            backend.bucket.prefix + paths[0],
            min(max(int(lasting), 1), MAX_PRESIGNED),
            ResponseContentType=headers["Content-Type"],
            ResponseContentDisposition=headers["Content-Disposition"],
        )
    except (Failed, UnusableRemote):
        return ""


def _plain(status: int, sentence: str, **headers: str) -> HttpResponse:
    headers["Cache-Control"] = "no-store"
    return HttpResponse(f"{sentence}\n", status=status, content_type="text/plain; charset=utf-8", headers=headers)
