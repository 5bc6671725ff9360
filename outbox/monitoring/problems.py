"""What is wrong with remotes now. The overview, the list of remotes and `outbox status` all ask here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from django.db.models import Q, QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from outbox.core.leases import from_now
from outbox.core.times import moment
from outbox.models import Remote
from outbox.monitoring import failing, naming, panels
from outbox.options import options

# The most remotes that are named for each state.
NAMED = 5
# A Retry-After that ends within this many seconds is ordinary pacing.
BRIEF_WAIT = 60

# The worst first.
STATES = {
    "down": gettext_lazy("Down"),
    "failing": gettext_lazy("Failing"),
    "stranded": gettext_lazy("Off or withdrawn, with a backlog"),
    "waiting": gettext_lazy("Asked us to wait"),
}
_MORE = {
    "down": ngettext_lazy("%(count)d more remote is down", "%(count)d more remotes are down", "count"),
    "failing": ngettext_lazy("%(count)d more remote is failing", "%(count)d more remotes are failing", "count"),
    "stranded": ngettext_lazy(
        "%(count)d more remote is off or withdrawn, and has a backlog",
        "%(count)d more remotes are off or withdrawn, and have a backlog",
        "count",
    ),
    "waiting": ngettext_lazy(
        "%(count)d more remote has asked us to wait", "%(count)d more remotes have asked us to wait", "count"
    ),
}


@dataclass(frozen=True, kw_only=True)
class Problem:
    state: str
    text: str
    # None for the line that counts the remotes that are not named.
    remote: Remote | None = None
    note: str = ""
    since: datetime | None = None


def state_of(remote: Remote, *, is_failing: bool) -> str:
    """One word for it: off, paused, withdrawn, down, waiting, failing or active."""
    if remote.mode != Remote.Mode.ACTIVE:
        return remote.mode
    states = {
        "withdrawn": remote.is_withdrawn,
        "down": remote.is_down,
        "waiting": remote.is_waiting,
        "failing": is_failing,
    }
    return next((state for state, holds in states.items() if holds), "active")


class Survey:
    """The states of some remotes. By default, of all but customers' endpoints."""

    def __init__(self, remotes: QuerySet[Remote] | None = None) -> None:
        self.remotes = naming.own() if remotes is None else remotes

    @cached_property
    def failures(self) -> Mapping[int, failing.Failures]:
        return failing.among(self.remotes)

    def in_state(self, state: str) -> QuerySet[Remote]:
        active = self.remotes.filter(mode=Remote.Mode.ACTIVE)
        if state == "down":
            return active.filter(down_since__isnull=False)
        if state == "failing":
            return active.filter(pk__in=list(self.failures))
        if state == "waiting":
            return active.filter(down_since=None, held_until__gt=from_now(BRIEF_WAIT))
        return self._stranded()

    def _stranded(self) -> QuerySet[Remote]:
        is_withdrawn = Q(source=Remote.Source.SETTINGS) & ~Q(name__in=list(options().remotes))
        stopped = self.remotes.filter(Q(mode=Remote.Mode.OFF) | is_withdrawn)
        if not stopped.exists():
            return stopped.none()
        is_owed = Q(pk__in=[])
        for panel in panels.registry.values():
            if panel.owed:
                is_owed |= Q(pk__in=panel.with_remote(panel.owed()).values("remote_pk"))
        return stopped.filter(is_owed)

    def problems(self) -> Iterator[Problem]:
        for state in STATES:
            remotes = self.in_state(state)
            first = list(remotes.order_by("name")[:NAMED])
            yield from (self._problem(state, remote) for remote in first)
            if len(first) == NAMED and (rest := remotes.count() - NAMED) > 0:
                yield Problem(state=state, text=_MORE[state] % {"count": rest})

    def _problem(self, state: str, remote: Remote) -> Problem:
        since = None
        if state == "down":
            text, note, since = _("%(remote)s is down"), remote.last_error, remote.down_since
        elif state == "failing":
            text, note = _("%(remote)s is failing"), self.failures[remote.pk].describe(remote)
        elif state == "waiting":
            text, note = _("%(remote)s has asked us to wait"), _("It is sent nothing until %(time)s.")
            note %= {"time": moment(remote.held_until)}
        elif remote.is_withdrawn:
            text = _("%(remote)s is no longer in the settings, and has a backlog")
            note = _("Nothing is sent. Declare it again, or discard what it is owed.")
        else:
            text = _("%(remote)s is off, and has a backlog")
            note = _("Nothing is sent. Resume it, or discard what it is owed.")
        return Problem(state=state, text=text % {"remote": remote.name}, remote=remote, note=note, since=since)
