from django.contrib import admin
from django.core.exceptions import BadRequest, PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.translation import gettext as _

from outbox.admin.base import may
from outbox.site.demo.fakes import Behaviour, remote


def fake_remote(request: HttpRequest) -> HttpResponse:
    if not may(request, "change_remote"):
        raise PermissionDenied
    if request.method == "POST":
        if request.POST.get("behaviour") not in Behaviour.values:
            raise BadRequest
        remote.become(Behaviour(request.POST["behaviour"]))
        return redirect("demo")
    context = {"title": _("The fake remote"), "behaviours": Behaviour.choices, "current": remote.behaviour}
    return render(request, "demo.html", admin.site.each_context(request) | context)
