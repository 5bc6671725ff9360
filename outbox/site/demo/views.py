from django.contrib import admin
from django.core.exceptions import BadRequest, PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.translation import gettext as _

from outbox.admin.base import may
from outbox.site.demo.fakes import Mood, remote


def practice(request: HttpRequest) -> HttpResponse:
    if not may(request, "change_remote"):
        raise PermissionDenied
    if request.method == "POST":
        if request.POST.get("mood") not in Mood.values:
            raise BadRequest
        remote.become(Mood(request.POST["mood"]))
        return redirect("demo")
    context = {"title": _("The fake remote"), "moods": Mood.choices, "current": remote.mood}
    return render(request, "demo.html", admin.site.each_context(request) | context)
