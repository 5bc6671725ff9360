"""Read-only queries about modules."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.http import Http404

from capabilities import catalogue
from capabilities.errors import InvalidArgument
from capabilities.models import ModuleDecision
from outbox.core.text import is_storable

View = TypeVar("View", bound=Callable[..., Any])

STATUSES = ("all", "enabled", "available")


@dataclass(frozen=True, kw_only=True)
class Listing:
    """One module, with or without a decision."""

    slug: str
    # The version that was decided on, or else the newest.
    version: str
    # Empty where that version has left the catalogue.
    manifest: Mapping[str, Any]
    decision: ModuleDecision | None

    @property
    def title(self) -> str:
        return str(self.manifest.get("title") or self.slug)

    @property
    def enabled(self) -> bool:
        return self.decision is not None and self.decision.enabled

    @property
    def state(self) -> str | None:
        """The state of its projection, or None if it has no decision."""
        return self.decision.state if self.decision else None

    @property
    def why(self) -> str:
        return self.decision.why if self.decision else ""


def list_modules(status: str = "all") -> list[Listing]:
    """The modules by slug: `all`, those that are `enabled`, or those that are `available` to be."""
    if status not in STATUSES:
        raise InvalidArgument(f"The status must be one of {', '.join(STATUSES)}, not {status!r:.80}.")
    decided = {decision.slug: decision for decision in ModuleDecision.objects.all()}
    newest = {module.slug: module.version for module in catalogue.served()}
    listings = []
    for slug in sorted(newest | decided):
        decision = decided.get(slug)
        version = decision.version if decision else newest[slug]
        module = catalogue.modules.get((slug, version))
        listing = Listing(slug=slug, version=version, manifest=module.manifest if module else {}, decision=decision)
        if {"all": True, "enabled": listing.enabled, "available": slug in newest and not listing.enabled}[status]:
            listings.append(listing)
    return listings


def find_decision(slug: object) -> ModuleDecision | None:
    usable = isinstance(slug, str) and is_storable(slug)
    return ModuleDecision.objects.filter(slug=slug).first() if usable else None


def is_enabled(slug: str) -> bool:
    """Whether we have enabled the module, even if the registry does not have that decision yet."""
    decision = find_decision(slug)
    return decision is not None and decision.enabled


async def ais_enabled(slug: str) -> bool:
    """`is_enabled` for async code."""
    return await sync_to_async(is_enabled)(slug)


def module_required(slug: str) -> Callable[[View], View]:
    """Decorate a view, so that it is a 404 unless the module is enabled."""
    if not isinstance(slug, str):
        raise InvalidArgument('Give the module\'s slug: @module_required("git-trust").')

    def check() -> None:
        if not is_enabled(slug):
            raise Http404(f"The module {slug} is not enabled.")

    def decorate(view: View) -> View:
        def gated(*args: Any, **kwargs: Any) -> Any:
            check()
            return view(*args, **kwargs)

        async def gated_async(*args: Any, **kwargs: Any) -> Any:
            await sync_to_async(check)()
            return await view(*args, **kwargs)

        return cast(View, functools.wraps(view)(gated_async if iscoroutinefunction(view) else gated))

    return decorate
