from django.contrib.auth.decorators import login_not_required
from django.db import Error, transaction
from django.http import HttpRequest, JsonResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from outbox import status


@transaction.non_atomic_requests
@login_not_required
@never_cache
@require_safe
def health(request: HttpRequest) -> JsonResponse:
    """200 while every job has a fresh heartbeat, otherwise 503. It is public, so it says no more."""
    try:
        healthy = status.is_healthy()
    except Error:
        healthy = False
    return JsonResponse({"ok": healthy}, status=200 if healthy else 503)
