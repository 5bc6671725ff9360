"""A trust registry on the fake remote, a module with settings, and a page that requires `git-trust`."""

from django.contrib import admin
from django.core.exceptions import BadRequest, PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.utils.translation import gettext_lazy as _

from capabilities import api
from capabilities.fakes import Registry
from capabilities.models import ModuleDecision
from capabilities.options import options
from capabilities.transport import PATH
from outbox.admin.base import may
from outbox.admin.refusals import staff_view
from outbox.site.demo.fakes import remote
from outbox.site.identity import DEMO
from outbox.transport.fakes import Request, Response

POLLS = {
    "capability": "polls",
    "version": "1.0",
    "title": "Member Polls",
    "description": "A sample module with a setting. To change its quorum, disable it and enable it again.",
    "specs": ["polls/*"],
    "vocabulary": {"actions": ["poll.vote"]},
}
SIGNERS = {"Owl": "lantern-club", "Fox": "lantern-club/website", "Elk": "lantern-club/ledger"}

_registry = Registry(DEMO["REGISTRY_DID"])


def _land_all() -> None:
    while _registry.late:
        _registry.land()


_FAULTS = {
    "refuse": (_registry.refuse, _("Refuses each enable and disable. The projection fails, and is still retried.")),
    "relent": (_registry.relent, _("Stops refusing. Retry a failed projection, and it converges.")),
    "lag": (_registry.lag, _("Hangs up on the next enable or disable, and delays it until you press Land.")),
    "land": (_land_all, _("Carries out delayed requests, even after a later decision. A check finds the drift.")),
    "forget": (_registry.forget, _("Forgets every enabled module. Check drift now restores them.")),
}


def install() -> None:
    api.register_module(POLLS, config_schema={"properties": {"quorum": {"type": "integer", "minimum": 1}}})


def start(url: str) -> None:
    remote.routes[PATH] = _registry
    if options().uses_didcomm:
        _start_mediator()
    if ModuleDecision.objects.exists():
        api.check_drift(actor="demo", reason="The fake registry starts empty each time.")
    else:
        api.enable("polls", "1.0", actor="demo", config={"quorum": 5})


def _start_mediator() -> None:
    from capabilities.didcomm import envelopes, fake_dids, fakes

    own = fake_dids.mediator_party()
    mediator = fakes.Mediator(fakes.Agent(_registry, fake_dids.registry_party(own)), own)

    def answer(request: Request) -> Response:
        # Test messages go to this path too.
        is_didcomm = request.headers.get("Content-Type") == envelopes.MEDIA_TYPE
        return mediator(request) if is_didcomm else Response(body={"ok": True})

    remote.routes["/"] = answer


def step() -> None:
    """Do nothing, because staff make the decisions."""


def registry(request: HttpRequest) -> HttpResponse:
    if not may(request, "change_remote"):
        raise PermissionDenied
    if request.method == "POST":
        if request.POST.get("fault") not in _FAULTS:
            raise BadRequest
        _FAULTS[request.POST["fault"]][0]()
        return redirect("demo-registry")
    context = {
        "title": _("The fake registry"),
        "faults": {name: meaning for name, (_fault, meaning) in _FAULTS.items()},
        "has_signers": api.is_enabled("git-trust"),
        "registry": _registry,
        "enabled": sorted(_registry.enabled),
    }
    return render(request, "demo_registry.html", admin.site.each_context(request) | context)


@api.module_required("git-trust")
def signers(request: HttpRequest) -> HttpResponse:
    context = {"title": _("Commit signers"), "signers": SIGNERS}
    return render(request, "demo_signers.html", admin.site.each_context(request) | context)


urlpatterns = [
    path("demo/registry/", staff_view(admin.site, registry), name="demo-registry"),
    path("demo/signers/", staff_view(admin.site, signers), name="demo-signers"),
]
