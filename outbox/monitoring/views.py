from django.contrib.auth.decorators import login_not_required
from django.db import Error, transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_variables
from django.views.decorators.http import require_safe

from outbox.core.db import UNAVAILABLE
from outbox.models import Alert
from outbox.monitoring import metrics, status
from outbox.options import options


@transaction.non_atomic_requests
@login_not_required
@never_cache
@require_safe
def health(request: HttpRequest) -> JsonResponse:
    """200 while every job has a fresh heartbeat, otherwise 503. It is public, so it names nothing.

    With `?alerts`, it is also 503 while an alert is open. That is not the default, because a probe would then restart
    workers for a remote's fault.
    """
    try:
        healthy = status.is_healthy() and not ("alerts" in request.GET and Alert.objects.open().exists())
    except Error:
        healthy = False
    return JsonResponse({"ok": healthy}, status=200 if healthy else 503)


@transaction.non_atomic_requests
@login_not_required
@never_cache
@require_safe
@sensitive_variables()
def scrape(request: HttpRequest) -> HttpResponse:
    """Prometheus text, for the bearer of OUTBOX['METRICS_TOKEN']."""
    if not options().metrics_token:
        return _plain(404, "Metrics are off.")
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    if scheme.lower() != "bearer" or not constant_time_compare(token.strip(), options().metrics_token):
        return _plain(401, "Send the metrics token as a bearer token.", **{"WWW-Authenticate": "Bearer"})
    try:
        return HttpResponse(metrics.text(), content_type=metrics.CONTENT_TYPE)
    except UNAVAILABLE:
        return _plain(503, "The database is unavailable.")


def _plain(code: int, sentence: str, **headers: str) -> HttpResponse:
    return HttpResponse(f"{sentence}\n", status=code, content_type="text/plain; charset=utf-8", headers=headers)
