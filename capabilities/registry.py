"""The remote that decisions are copied to, and whether anything may be sent to it."""

from django.utils.translation import gettext as _

from capabilities.options import options
from outbox import options as outbox_options
from outbox.core.backoff import RetryPolicy
from outbox.core.schema import setting_name
from outbox.engine import reasons
from outbox.models import Remote
from outbox.remotes import lookup

PROJECT = "capabilities.project"
DRIFT = "capabilities.drift"

HOUR = 3600
# Work is never given up. Even a refusal is retried at the longest wait, in case the registry accepts it later.
RETRY = RetryPolicy(base=10, cap=HOUR, jitter=0.2)


def short(did: str) -> str:
    """A DID for a sentence. A did:peer can be a thousand characters long."""
    return did if len(did) <= 80 else f"{did[:40]}…{did[-12:]}"


def why_missing() -> str:
    """Why there is no remote to send to, in a sentence; empty if there is one."""
    name = options().registry
    if not name:
        return _("No registry is set in %(setting)s.") % {"setting": setting_name("CAPABILITIES", "REGISTRY")}
    if name not in outbox_options.options().remotes and not lookup.find_remote(name):
        return _("There is no remote named %(name)r, which %(setting)s names.") % {
            "name": name,
            "setting": setting_name("CAPABILITIES", "REGISTRY"),
        }
    return ""


def why_blocked() -> str:
    """Why nothing can be sent to the registry, in a sentence, or empty if work can be sent. It writes nothing."""
    remote = Remote.objects.filter(name=options().registry).first()
    return why_missing() or (reasons.of_remote(remote) if remote else "")
